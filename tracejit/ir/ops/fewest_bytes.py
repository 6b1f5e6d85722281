"""Chooses the fewest bytes to keep, from which elementwise work can make again the arrays that are needed later.

Arrays that elementwise work connects have equally many elements, so the choice never depends on a size. It is a minimum
cut, in which a value's capacity is the width of its element.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from tracejit.ir.graph import Op, Value
from tracejit.ir.ops.constants import Full
from tracejit.ir.ops.movement import Broadcast, Reshape, Transpose
from tracejit.ir.ops.scalar import FUNCTIONS, Cast, Map

_DEAREST = 40  # in additions, for a function that is still computed again: a polynomial, but no call of a library

_Vertex = tuple[Value, bool]  # a value as its users see it, or else as it is made from its operands


def is_whole_view(value: Value) -> bool:
    """Return whether a value shows all the elements of its operand, and has no memory of its own."""
    return isinstance(value.op, Reshape | Transpose)


def stops_gradient(op: Op | None) -> bool:
    """Return whether an op's result has to be kept, and not its operand, which may lack the next derivative."""
    return op is Map("stop_gradient")


def is_light(value: Value) -> bool:
    """Return whether a value takes about as long to compute from its operands as to store and load."""
    op = value.op
    if stops_gradient(op):
        return False
    if op is Map("power"):  # which simplification turns into products
        return _number(value.operands[1]) in range(5)
    return FUNCTIONS[op.name].cost <= _DEAREST if isinstance(op, Map) else isinstance(op, Cast) or is_whole_view(value)


def _number(value: Value) -> Any:
    """Return the number that fills an array, or None. The derivative of a power has `exponent - 1`."""
    if value.op is Map("subtract") and all(isinstance(x.op, Full) for x in value.operands):
        return _number(value.operands[0]) - _number(value.operands[1])
    return value.op.number if isinstance(value.op, Full) else None


def worth_recomputing(needed: Iterable[Value], is_at_hand: Callable[[Value], bool]) -> set[Value]:
    """Return the values to compute again, so that those which are kept instead of the `needed` ones take least memory.

    What `is_at_hand` costs nothing to keep, and nor does a broadcast. Of equal choices, this one computes least.
    """
    network = _Network(is_at_hand)
    for value in needed:
        while network.augment((value, True)):
            pass
    return {value for value, is_used in network.cut_off if not is_used}


class _Network:
    """A flow from the needed values, against the direction of the data, to those that cannot be computed again."""

    def __init__(self, is_at_hand: Callable[[Value], bool]) -> None:
        self._is_at_hand = is_at_hand
        self._flows: dict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)  # into each vertex, by where from
        self.cut_off: set[_Vertex] = set()  # from which no more can flow

    def _exits(self, vertex: _Vertex) -> Iterator[tuple[_Vertex, float]]:
        value, is_used = vertex
        if not is_used:
            yield from [((operand, True), math.inf) for operand in value.operands]
        elif not (isinstance(value.op, Broadcast | Full) or self._is_at_hand(value)):
            capacity = math.inf if is_whole_view(value) else value.dtype.itemsize
            yield (value, False), capacity - self._flows[value, False].get(vertex, 0)
        yield from self._flows[vertex].items()

    def augment(self, start: _Vertex) -> bool:
        """Send more along a shortest path from `start`, and return whether there was one."""
        came_from: dict[_Vertex, tuple[_Vertex, float]] = {start: (start, math.inf)}
        pending = deque([] if start in self.cut_off else [start])
        while pending:
            value, is_used = vertex = pending.popleft()
            if not is_used and not is_light(value):
                path = [vertex]
                while path[-1] != start:
                    path.append(came_from[path[-1]][0])
                amount = min(came_from[each][1] for each in path)
                for later, earlier in pairwise(path):
                    if self._flows[earlier].get(later):
                        self._flows[earlier][later] -= amount
                    else:
                        self._flows[later][earlier] = self._flows[later].get(earlier, 0) + amount
                return True
            for other, room in self._exits(vertex):
                if room > 0 and other not in came_from and other not in self.cut_off:
                    came_from[other] = vertex, room
                    pending.append(other)
        self.cut_off.update(came_from)
        return False
