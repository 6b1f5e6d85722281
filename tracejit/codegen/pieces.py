"""Cuts a long formula into pieces, and gives a numbered *row* of memory to each value that passes between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from tracejit.ir.expressions import Apply, Expression, Literal, Position, is_masked, walk
from tracejit.ir.locality import cost_of

_PIECE_COST = 64  # in additions


class _Leaves:
    """The expressions that no piece computes, since they are known or need more than their operands."""

    def __init__(self, known: Container[Expression]) -> None:
        self._known = known

    def __contains__(self, x: object) -> bool:
        return type(x) is not Apply or is_masked(x) or type(x.operands[0]) is Position or x in self._known


def operations_of(roots: Sequence[Expression], known: Container[Expression]) -> tuple[Expression, ...]:
    """Return the arithmetic that the roots need, operands first."""
    return tuple(walk(roots, _Leaves(known)))


def _cut(operations: Sequence[Expression]) -> Iterator[list[Expression]]:
    piece: list[Expression] = []
    cost = 0
    for operation in operations:
        if cost >= _PIECE_COST:
            yield piece
            piece, cost = [], 0
        piece.append(operation)
        cost += cost_of([operation])
    yield piece


class PieceLayout:
    """The pieces of some operations, and the rows of their `leaves`, their `results` and what passes between them.

    A row is used again once the piece that last reads it has ended, so there are `count` of them.
    """

    def __init__(self, operations: Sequence[Expression], roots: Sequence[Expression]) -> None:
        own, self.pieces = set(operations), list(_cut(operations))
        self.leaves = [*{x: None for e in operations for x in e.operands if x not in own and type(x) is not Literal}]
        self.results = [root for root in dict.fromkeys(roots) if root in own]
        last_use = {x: number for number, piece in enumerate(self.pieces) for e in piece for x in e.operands}
        last_use |= dict.fromkeys(self.results, len(self.pieces))
        self.width = max(e.dtype.itemsize for e in (*operations, *self.leaves))  # of the widest element
        self.rows: dict[Expression, int] = {}
        self.count, free, dying = 0, list[int](), defaultdict(list)
        for number, values in enumerate([self.leaves, *self.pieces], -1):
            for value in (value for value in values if last_use[value] > number):
                self.rows[value], self.count = (free.pop(), self.count) if free else (self.count, self.count + 1)
                dying[last_use[value]].append(self.rows[value])
            free += dying.pop(number, ())
