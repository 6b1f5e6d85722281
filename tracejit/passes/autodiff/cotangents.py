"""The running sums of a backward pass. Each step costs what its forward step read or wrote, never a whole array."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cached_property
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.graph import Node, Value, current_builder
from tracejit.ir.ops import Section
from tracejit.passes.graph.repeats import find_sites

Box = tuple[tuple[int, int], ...]  # the least and greatest position along each axis

_DENSE_SHARE = 4  # a slice with at least one element in this many is worth a pass over the whole array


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

    __slots__ = ("array", "overwritten")

    def __init__(self, array: Value) -> None:
        self.array = array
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
    """The running cotangent of each value in a backward pass."""

    def __init__(self, nodes: Sequence[Node], linear: set[Value]) -> None:
        self._linear = linear
        self._totals: dict[Value, _Total] = {}
        self._nodes = nodes

    @cached_property
    def _looping(self) -> Container[Node]:
        with assuming(present_values()):  # either way to add is right, so this is not worth a guard
            return find_sites(self._nodes)

    def __contains__(self, value: Value) -> bool:
        return value in self._totals

    def has_running(self, value: Value) -> bool:
        """Return whether a value has a total that elements can be added to. It may borrow one, as `_running` says."""
        return self._running(value) is not None

    def take(self, value: Value) -> Value:
        return self._totals.pop(value).settled()

    def add(self, value: Value, part: Value) -> None:
        if _scatters_into_zeros(part):
            if (total := self._running(value)) is None:
                self._totals[value] = _Total(part)
            else:
                total.array = part.op(total.settled(), *part.operands[1:])  # type: ignore[misc]
        elif (total := self._totals.get(value)) is None:
            self._totals[value] = _Total(part)
        else:
            total.array = total.settled() + part

    def add_at(self, node: Node, value: Value, section: Section, part: Value) -> None:
        """Add `part` to a section of a value's cotangent, on behalf of the forward `node`."""
        if (total := self._running(value)) is None:
            self._totals[value] = _Total(ops.Pad(section, value.shape)(part))
        elif self._is_worth_padding(node, total, part):
            total.array = total.settled() + ops.Pad(section, value.shape)(part)
        elif part.type.size:
            total.add_at(section, part)

    def _is_worth_padding(self, node: Node, total: _Total, part: Value) -> bool:
        """Return whether to pad a part to the whole array rather than add it in place.

        Outside a loop, large slices are better padded, since their sum then fuses into whatever reads it.
        """
        is_large = _DENSE_SHARE * part.type.size > total.array.type.size
        return is_large and not total.overwritten and node not in self._looping

    def through_update(self, node: Node) -> None:
        """Pass the running cotangent from an update's result to its base, without the overwritten section."""
        assert isinstance(node.op, ops.Update)
        (base, part), section, total = node.inputs, node.op.section, self._totals.pop(node.outputs[0])
        if part in self._linear:
            self.add(part, total.read(section))
        if base in self._linear:
            if part.type.size:
                total.clear(section)
            if base in self._totals:
                self.add(base, total.settled())
            else:
                self._totals[base] = total

    def _running(self, value: Value) -> _Total | None:
        """Return the total that a few more elements can be added to, if there is one yet.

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
            self._totals[value] = total
        return total


def _scatters_into_zeros(part: Value) -> bool:
    if not isinstance(part.op, ops.Scatter) or not part.op.accumulate:
        return False
    return isinstance(base := part.operands[0].op, ops.Full) and not any(base.bits)
