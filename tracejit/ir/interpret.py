"""Runs a graph in NumPy. This is the meaning of the IR, and the oracle for the back ends."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracejit.ir.graph import Graph, Node, Value


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        results = node.op.evaluate(*operands)
    arrays = [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
    assert [(a.shape, a.dtype) for a in arrays] == [value.type for value in node.outputs], node.op
    return arrays


def interpret(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The graph's outputs. They may be views of the arguments or of each other."""
    arrays: dict[Value, np.ndarray] = dict(zip(graph.inputs, arguments, strict=True))
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    kept = set(graph.outputs)
    for node in graph.nodes:
        arrays.update(zip(node.outputs, evaluate(node, [arrays[value] for value in node.inputs])))
        for value in set(node.inputs) - kept:
            if last_use[value] is node:
                del arrays[value]
    return [arrays[value] for value in graph.outputs]
