"""Makes steps of a plan from loops and branches. A body is planned once, on views of the memory outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Graph, Node
from tracejit.ir.loops import Buffer
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.plan import Boundary, Loop, Plan, View

Planner = Callable[[Boundary], Plan]


def overwritten_operands(node: Node) -> dict[int, int]:
    """Return the position of the operand whose memory each result takes over, by the result's position."""
    if isinstance(node.op, Scan):
        return {position: position for position in range(node.op.carried)}
    found: dict[int, int] = {}
    for branch in node.op.regions:
        positions = {value: position for position, value in enumerate(branch.inputs, 1)}
        for result, value in enumerate(branch.outputs):
            while isinstance(value.op, ops.Update | ops.Scatter):
                value = value.operands[0]
            if value in positions and positions[value] not in found.values():
                found.setdefault(result, positions[value])
    return found


class _Walked(NamedTuple):
    """A view in a loop's first iteration, and how far it moves."""

    view: View
    step: int = 0


def loops_for(node: Node, operands: Sequence[View], results: Sequence[View], planner: Planner) -> list[Loop]:
    """The results lie where `overwritten_operands` says, and the others in memory of their own."""
    op, taken = node.op, overwritten_operands(node)
    fresh = [position for position in range(len(results)) if position not in taken]
    skipped = isinstance(op, Cond)  # the choice is no input of a body

    def loop(name: str, graph: Graph, walked: list[_Walked], count: int | None, runs_if: bool = True) -> Loop:
        views, steps = zip(*walked)
        ordered = Graph(graph.inputs, graph.nodes, tuple(graph.outputs[position] for position in [*fresh, *taken]))
        strides, written = tuple(view.strides for view in views), tuple(n - skipped for n in taken.values())
        body = planner(Boundary(ordered, strides[: len(graph.inputs)], strides[len(graph.inputs) :], written))
        flag = operands[0] if skipped or count is None else None
        arena = Buffer(ArrayType((body.arena_bytes,), np.dtype(np.uint8)), strides=(1,))
        return Loop(
            name, body, views, steps, count, flag, runs_if, arena, tuple(y.buffer for y in results), node.source
        )

    if isinstance(op, Cond):
        walked = [*map(_Walked, [*operands[1:], *[results[position] for position in fresh]])]
        branches = [loop("cond", op.branches[choice], walked, 1, choice) for choice in (True, False)]
        return [branch for branch in branches if branch.body.launches]
    assert isinstance(op, Scan)
    carried, shared, sequences = op.parts(operands)
    walked = [*map(_Walked, carried + shared), *[_by_rows(x, op.reverse) for x in (*sequences, *results[op.carried :])]]
    return [loop("while_loop" if op.length is None else "scan", op.body, walked, op.length)]


def _by_rows(view: View, reverse: bool) -> _Walked:
    (length, *shape), (step, *strides) = view.shape, view.strides
    first = View(view.buffer, view.offset + reverse * (length - 1) * step, tuple(shape), tuple(strides))
    return _Walked(first, 0 if length == 1 or 0 in shape else -step if reverse else step)
