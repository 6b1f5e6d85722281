"""Makes one step of many small draws, so that the loop around them runs natively.

Draws whose parameters are known early can all be made ahead, in the same order. A generator fills an array element
by element, so a run of equal draws also gives the same numbers as one draw of them all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.library.calls import CallStep
from tracejit.frontend.library.patterns import FixedPart, Leaf, NestedPart
from tracejit.frontend.library.routines import CallRoutine, routine_for
from tracejit.frontend.library.steps import TOKEN
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Graph, Node, Value, building
from tracejit.ir.ops.library import Library, Routine, routine_of

_MOST_BYTES = 128 << 10  # of a batch, which should still be in the cache when it is used
_MOST_KINDS, _FEWEST_REPEATS = 8, 4
# Where `size` comes among the arguments of each method that keeps nothing between the elements of one call.
SIZE_POSITIONS = {
    **dict.fromkeys(("random", "random_sample", "standard_normal", "standard_exponential"), 0),
    **dict.fromkeys(("exponential", "poisson"), 1),
    **dict.fromkeys(("normal", "uniform", "lognormal", "laplace", "integers", "randint"), 2),
}


class _Kind(NamedTuple):
    """Draws that are alike: which of a batch's they are, and their operands among its own."""

    function: Callable[..., list[Any]]
    operands: tuple[int, ...]
    members: tuple[int, ...]


@dataclass(frozen=True)
class _DrawBatch(Routine):
    """Consecutive draws, made in one step.

    Each result of each kind of draw is stacked, with a row for each draw.
    """

    kinds: tuple[_Kind, ...]
    order: tuple[int, ...]  # the kind of each draw

    def run(self, token: np.ndarray, *operands: np.ndarray) -> list[Any]:
        draws = [partial(function, token, *[operands[n] for n in given]) for function, given, _ in self.kinds]
        results = [draws[kind]() for kind in self.order]
        stacks = [[*zip(*map(results.__getitem__, kind.members))][:-1] for kind in self.kinds]
        return [*map(np.array, itertools.chain(*stacks)), token]


def _step_of(node: Node) -> Any:
    routine = routine_of(node.op) if node.op.is_library else None
    return routine.step if isinstance(routine, CallRoutine) else None


def _repeated(step: CallStep, count: int) -> CallStep | None:
    """Return the draw that gives what `count` of these would, if there is one."""
    call, outcome = step.call, step.outcome
    owner, _, name = getattr(getattr(call.function, "method", None), "__qualname__", "").partition(".")
    if owner not in ("Generator", "RandomState") or not isinstance(outcome, Leaf) or call.copied:
        return None
    if outcome.type.dtype.kind != "f" and outcome.type.dtype != INT64:  # narrow integers share words within a call
        return None
    whole, (token, *arguments) = outcome.type.with_shape((count, *outcome.type.shape)), call.arguments.parts
    keywords, size = dict(zip(call.keywords.keys or (), call.keywords.parts)), FixedPart(whole.shape, whole.shape)
    if name in ("rand", "randn"):
        arguments = [*map(FixedPart.of, whole.shape)]
    elif name not in SIZE_POSITIONS:
        return None
    elif SIZE_POSITIONS[name] < len(arguments):
        arguments[SIZE_POSITIONS[name]] = size
    else:
        keywords["size"] = size
    call = call._replace(
        arguments=NestedPart(tuple, (token, *arguments)),
        keywords=NestedPart(dict, tuple(keywords.values()), tuple(keywords)),
    )
    return replace(step, call=call, outcome=Leaf(0, np.ndarray, whole), types=(whole,))


def _kind(node: Node) -> tuple:
    return node.op, node.inputs[1:]


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """Find consecutive draws whose operands all precede the first of them."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    run: list[Node] = []
    kinds: set[tuple] = set()
    size = 0.0
    for node in graph.nodes:
        if (step := _step_of(node)) is None or not step.draws:
            continue
        own_size = math.inf if step.formulas else sum(y.type.size * y.dtype.itemsize for y in node.outputs)
        latest = max((positions[value.node] for value in node.inputs[1:] if value.node), default=-1)
        is_early = bool(run) and node.inputs[0] is run[-1].outputs[-1] and latest < positions[run[0]]
        if not (is_early and size + own_size <= _MOST_BYTES and len(kinds | {_kind(node)}) <= _MOST_KINDS):
            if run and len(run) >= _FEWEST_REPEATS * len(kinds):
                yield run
            run, kinds, size = [], set(), 0
        run.append(node)
        kinds.add(_kind(node))
        size += own_size
    if run and len(run) >= _FEWEST_REPEATS * len(kinds):
        yield run


def _batched(run: list[Node], copies: dict[Value, Value]) -> dict[Node, tuple[Sequence[Value], int]]:
    """Add the step for `run`. Gives, for each draw, the stacks that hold its results, and its row."""
    operands = [run[0].inputs[0], *dict.fromkeys(value for node in run for value in node.inputs[1:])]
    numbers: dict[tuple, int] = {}
    order = tuple(numbers.setdefault(_kind(node), len(numbers)) for node in run)
    groups = [[n for n, kind in enumerate(order) if kind == number] for number in numbers.values()]
    types = [[v.type.with_shape((len(group), *v.shape)) for v in run[group[0]].outputs[:-1]] for group in groups]
    if len(groups) == 1 and (whole := _repeated(_step_of(run[0]), len(run))):
        op = Library("draws", routine_for(whole), (*whole.types, *[value.type for value in run[0].outputs[1:]]))
        *stacks, token = op.results(*[copies.get(value, value) for value in run[0].inputs])
        stacks = [ops.broadcast(stack, type.shape) for stack, type in zip(stacks, types[0])]
    else:
        kinds = tuple(
            _Kind(op.routine.run, tuple(operands.index(value) - 1 for value in given), tuple(group))
            for (op, given), group in zip(numbers, groups)
        )
        op = Library("draws", _DrawBatch(kinds, order), (*itertools.chain(*types), TOKEN))
        *stacks, token = op.results(*[copies.get(value, value) for value in operands])
    copies[run[-1].outputs[-1]] = token
    firsts = itertools.accumulate(map(len, types), initial=0)
    return {run[n]: (stacks[first:], row) for group, first in zip(groups, firsts) for row, n in enumerate(group)}


def batch_draws(graph: Graph) -> Graph:
    runs = {run[0]: run for run in _runs(graph)}
    if not runs:
        return graph
    copies: dict[Value, Value] = {}
    drawn: dict[Node, tuple[Sequence[Value], int]] = {}
    with building() as builder:
        for node in graph.nodes:
            builder.source = node.source
            if node in runs:
                drawn = _batched(runs[node], copies)
            if node in drawn:
                stacks, row = drawn[node]
                for value, stack in zip(node.outputs[:-1], stacks):
                    part = ops.Slice(ops.Section.along(stack.shape, 0, row, 1))(stack)
                    copies[value] = ops.reshape(part, value.shape)
            else:
                copies.update(zip(node.outputs, builder.add(node.op, tuple(copies.get(v, v) for v in node.inputs))))
        return builder.finish(graph.inputs, [copies.get(value, value) for value in graph.outputs])
