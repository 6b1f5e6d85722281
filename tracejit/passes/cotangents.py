"""The running sums of a backward pass. Each step costs what its forward step read or wrote, never a whole array."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Node, Value, current_builder
from tracejit.ir.ops import Section

Box = tuple[tuple[int, int], ...]  # the least and greatest position along each axis

_DENSE_SHARE = 4  # a slice with at least one element in this many is worth a pass over the whole array
_LOOP_VISITS = 12


class Zeros(IntEnum):
    """Why a cotangent has zeros. A product pays to keep NaN out of them only where the user put them there."""

    INCIDENTAL = 0
    UNREAD = 1  # its value was used through one subscript alone; this holds back to the nearest product
    MASKED = 2


class _Overwritten(NamedTuple):
    section: Section
    source: Source
    reach: Box  # of this section and all that are listed before it


def _box(section: Section) -> Box:
    ends = [(start, start + step * (count - 1)) for start, step, count in zip(*section)]
    return tuple([(first, last) if first <= last else (last, first) for first, last in ends])


def _apart(first: Box, second: Box) -> bool:
    return any([high < other_low or other_high < low for (low, high), (other_low, other_high) in zip(first, second)])


class _Total:
    """A cotangent: `array`, but zero in the sections that a later update has `overwritten`.

    They are cleared only when they are needed, which is never in a loop that fills a buffer or updates `a[i] += b`.
    """

    __slots__ = ("array", "overwritten", "zeros")

    def __init__(self, array: Value, zeros: Zeros) -> None:
        self.array, self.zeros = array, zeros
        self.overwritten: list[_Overwritten] = []

    def settled(self) -> Value:
        if self.overwritten:
            builder, asking = current_builder(), current_builder().source
            for section, source, _ in self.overwritten:
                builder.source = source
                self.array = ops.Update(section)(self.array, ops.full(0, self.array.type.with_shape(section.counts)))
            builder.source, self.overwritten = asking, []
        return self.array

    def _settle_around(self, section: Section) -> None:
        if self.overwritten and not _apart(_box(section), self.overwritten[-1].reach):
            self.settled()

    def read(self, section: Section) -> Value:
        self._settle_around(section)
        return ops.Slice(section)(self.array)

    def clear(self, section: Section) -> None:
        reach = _box(section)
        if self.overwritten:
            reach = tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(reach, self.overwritten[-1].reach)])
        self.overwritten.append(_Overwritten(section, current_builder().source, reach))

    def add_at(self, section: Section, part: Value) -> None:
        if self.overwritten and self.overwritten[-1].section == section:
            self.overwritten.pop()
            self._settle_around(section)
            if part.operands == (self.array,) and part.op == ops.Slice(section):
                return
        else:
            part = self.read(section) + part
        self.array = ops.Update(section)(self.array, part)


class Cotangents:
    def __init__(self, nodes: Sequence[Node], linear: set[Value]) -> None:
        self._linear = linear
        self._totals: dict[Value, _Total] = {}
        visits = Counter({id(node.source): node.source for node in nodes if type(node.op) is ops.Slice}.values())
        self._looping = {source for source, count in visits.items() if count >= _LOOP_VISITS}

    def __contains__(self, value: Value) -> bool:
        return value in self._totals

    def take(self, value: Value) -> tuple[Value, Zeros]:
        total = self._totals.pop(value)
        return total.settled(), total.zeros

    def add(self, value: Value, part: Value, zeros: Zeros) -> None:
        if _scatters_into_zeros(part):
            if (total := self._running(value, zeros)) is None:
                self._totals[value] = _Total(part, max(zeros, Zeros.UNREAD))
            else:
                total.array = part.op(total.settled(), *part.operands[1:])  # type: ignore[misc]
        elif (total := self._totals.get(value)) is None:
            self._totals[value] = _Total(part, zeros)
        else:
            total.array, total.zeros = total.settled() + part, min(total.zeros, zeros)

    def add_at(self, value: Value, section: Section, part: Value, zeros: Zeros) -> None:
        if (total := self._running(value, zeros)) is None:
            self._totals[value] = _Total(ops.Pad(section, value.shape)(part), max(zeros, Zeros.UNREAD))
        elif self._is_worth_padding(total, part):
            total.array = total.settled() + ops.Pad(section, value.shape)(part)
        elif part.type.size:
            total.add_at(section, part)

    def _is_worth_padding(self, total: _Total, part: Value) -> bool:
        """Outside a loop, large slices are better padded, since their sum then fuses into whatever reads it."""
        is_large = _DENSE_SHARE * part.type.size > total.array.type.size
        return is_large and not total.overwritten and current_builder().source not in self._looping

    def through_update(self, node: Node) -> None:
        """The running array passes from the result to the base, without its overwritten section."""
        assert isinstance(node.op, ops.Update)
        (base, part), section, total = node.inputs, node.op.section, self._totals.pop(node.outputs[0])
        if part in self._linear:
            self.add(part, total.read(section), total.zeros)
        if base in self._linear:
            if part.type.size:
                total.clear(section)
            if base in self._totals:
                self.add(base, total.settled(), total.zeros)
            else:
                self._totals[base] = total

    def _running(self, value: Value, zeros: Zeros) -> _Total | None:
        """The total that a few more elements can be added to, if there is one yet.

        A reshape or transpose borrows that of its operand, and returns it through its own adjoint. Otherwise a loop
        over `a.ravel()[i]` or `a[:, indices]` would start a whole array of zeros in each iteration.
        """
        owner, moves = value, []
        while owner not in self._totals and isinstance(owner.op, ops.Reshape | ops.Transpose):
            moves.append(owner.op)
            (owner,) = owner.operands
        if (total := self._totals.pop(owner, None)) is not None:
            for move in reversed(moves):
                total.array = move(total.settled())
            total.zeros = Zeros.MASKED if min(total.zeros, zeros) is Zeros.MASKED else Zeros.INCIDENTAL
            self._totals[value] = total
        return total


def _scatters_into_zeros(part: Value) -> bool:
    if not isinstance(part.op, ops.Scatter) or not part.op.accumulate:
        return False
    return isinstance(base := part.operands[0].op, ops.Full) and not any(base.bits)


def without_dead_operand(node: Node, cotangent: Value, position: int) -> Node:
    """The product `node`, with zero for each NaN or infinity of one operand that meets only zero cotangents.

    Such an element spoils every result that it reaches, so a finite loss uses none of them. Finite elements stay,
    since the derivative in the cotangent needs them.
    """
    op, operand = node.op, node.inputs[position]
    assert isinstance(op, ops.Contract)
    labels = (op.left, op.right)[position]
    used = ops.cast(cotangent, BOOL)
    if others := tuple(axis for axis, label in enumerate(op.result) if label not in labels):
        used = ops.Reduce("maximum", others)(used)
    shared = [label for label in op.result if label in labels]
    used = ops.Transpose(tuple(shared.index(label) for label in labels if label in shared))(used)
    used = ops.reshape(used, [extent if label in shared else 1 for label, extent in zip(labels, operand.shape)])
    is_finite = ops.apply("equal", operand - operand, 0)
    inputs = list(node.inputs)
    inputs[position] = ops.where(ops.broadcast(used, operand.shape) | is_finite, operand, 0)
    return Node(op, tuple(inputs), node.source)
