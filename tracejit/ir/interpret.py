"""Runs a graph in NumPy. This is the meaning of the IR, and the oracle for the back ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tracejit.ir.assumptions import has_symbols
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.specialize import specialized


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    op, types = node.op, [value.type for value in node.outputs]
    if has_symbols():
        op, types = specialized((op, types))
    with np.errstate(all="ignore"):
        results = op.evaluate(*operands)
    arrays = [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
    assert [(a.shape, a.dtype) for a in arrays] == types, op
    return arrays


Evaluate = Callable[[Node, Sequence[np.ndarray]], list[np.ndarray]]
_stand_in: ContextVar[Evaluate] = ContextVar("evaluate", default=evaluate)


@contextmanager
def evaluating(stand_in: Evaluate) -> Iterator[None]:
    """Make `interpret` call `stand_in` in place of `evaluate` within the block, for the nodes of regions too."""
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def interpret(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the graph's outputs. They may be views of the arguments or of each other."""
    arrays: dict[Value, np.ndarray] = dict(zip(graph.inputs, arguments, strict=True))
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    kept, compute = set(graph.outputs), _stand_in.get()
    for node in graph.nodes:
        arrays.update(zip(node.outputs, compute(node, [arrays[value] for value in node.inputs])))
        for value in set(node.inputs) - kept:
            if last_use[value] is node:
                del arrays[value]
    return [arrays[value] for value in graph.outputs]
