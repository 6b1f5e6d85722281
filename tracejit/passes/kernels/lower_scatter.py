"""Scatters as kernels. On a CPU, stores that may collide run in order. On a GPU they run at once, with the same result.

| On a GPU                    | Method                                                                        |
|-----------------------------|-------------------------------------------------------------------------------|
| A few stores                | In order                                                                      |
| Integer sums and extremes   | In any order, by atomic instructions                                          |
| Assignments                 | An integer maximum finds each element's last store, and only that one is made |
| The rest, and sparse tables | A stable sort by element, and a running result over each element's stores     |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracejit.ir.collectives import Running, is_atomic
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import (
    TRUE,
    Apply,
    ElementAt,
    Expression,
    Load,
    Position,
    Rewriter,
    cast,
    every,
    literal,
    masked,
    select,
    size_value,
    widened,
    within,
)
from tracejit.ir.graph import BOOL, Shape
from tracejit.ir.index import Coordinates, Index, Variable, fresh_axes, position, ravel, unravel, volume
from tracejit.ir.loops import Kernel, single
from tracejit.ir.sizes import maximum
from tracejit.passes.kernels.lower_sort import (
    Column,
    applied,
    bits_for,
    counting_dtype,
    looked_up,
    positions,
    sort_rows,
)
from tracejit.passes.kernels.temporaries import LoadAt, element_of_temporary, temporary

_MOST_IN_ORDER = 16
_SPARSEST_TABLE = 8  # elements for each store, beyond which going through them all costs more than sorting


class ScatterLoops(NamedTuple):
    """The loops `if mask: place(picks) = combine(place(picks), term)`, or without `combine`, `= term`.

    Only stores at the same point of `axes` can collide.
    """

    axes: tuple[Variable, ...]
    inner: tuple[Variable, ...]
    picks: Coordinates
    extents: Shape  # of the picks
    place: LoadAt
    term: Expression
    mask: Expression
    combine: str | None
    initial: Expression | None = None  # what every element holds beforehand, if that is known

    def in_order(self) -> Kernel:
        target = self.place(self.picks)
        value = applied(self.combine, target, self.term) if self.combine else self.term
        return single(target, masked(self.mask, value, target), self.axes, inner=self.inner, ordered=True)


def lower_at_once(scatter: ScatterLoops) -> list[Kernel]:
    """Return kernels for a GPU, whose work is at most n log n however many of the n stores collide."""
    count = volume(scatter.inner)
    if (scatter.combine and is_atomic(scatter.combine, scatter.term.dtype)) or count <= _MOST_IN_ORDER:
        return [scatter.in_order()]
    table = _PickedElements(scatter)
    if not scatter.combine and table.size <= _SPARSEST_TABLE * count:
        return _last_stores(scatter, table)
    return _sorted_stores(scatter, table)


class _PickedElements:
    """Numbers the elements that the inner loops may pick. Each point of `rows` picks in its own way."""

    def __init__(self, scatter: ScatterLoops) -> None:
        self._picks, self._inner = scatter.picks, scatter.inner
        self._moving = [n for n, pick in enumerate(scatter.picks) if not pick.variables.isdisjoint(scatter.inner)]
        self._extents = [scatter.extents[n] for n in self._moving]
        self.size, self.number = math.prod(self._extents), ravel([self._picks[n] for n in self._moving], self._extents)
        # A mask that differs between stores that collide decides which of them count. Any other is left to the end.
        is_uniform = scatter.mask.variables.isdisjoint(scatter.inner)
        self.counts: Expression = TRUE if is_uniform else scatter.mask
        self.allowed: Expression = scatter.mask if is_uniform else TRUE
        self.rows = tuple(axis for axis in scatter.axes if axis in self.number.variables | self.counts.variables)
        self.row, self.shape = tuple(map(Index.of, self.rows)), tuple(axis.extent for axis in self.rows)

    def at(self, value: Expression) -> ElementAt:
        """Return `value` as a function of a row's coordinates and the number of an iteration."""
        variables, extents = self.rows + self._inner, [variable.extent for variable in self._inner]
        return lambda index: Rewriter(dict(zip(variables, (*index[:-1], *unravel(index[-1], extents)))))(value)

    def picks(self, number: Index) -> Coordinates:
        digits = dict(zip(self._moving, unravel(number, self._extents)))
        return tuple(digits.get(n, pick) for n, pick in enumerate(self._picks))


def _last_stores(scatter: ScatterLoops, table: _PickedElements) -> list[Kernel]:
    dtype = counting_dtype(volume(scatter.inner))
    latest, (axes, index) = temporary((*table.shape, table.size), dtype), fresh_axes((*table.shape, table.size))
    entry, iteration = latest((*table.row, table.number)), cast(Position(position(scatter.inner)), dtype)
    noted = masked(table.counts, applied("maximum", entry, iteration), entry)
    element, number = fresh_axes((table.size,))
    last = latest((*table.row, *number))
    term = table.at(scatter.term)((*table.row, looked_up(last, volume(scatter.inner))))
    is_stored = every([table.allowed, applied("less", literal(-1, dtype), last)])
    return [
        single(latest(index), literal(-1, dtype), axes),
        single(entry, noted, table.rows, inner=scatter.inner, ordered=True),
        _stores(scatter.place(table.picks(*number)), term, is_stored, element + scatter.axes),
    ]


def _sorted_stores(scatter: ScatterLoops, table: _PickedElements) -> list[Kernel]:
    count, at = volume(scatter.inner), table.at
    shape, dtype = (*table.shape, count), np.dtype(np.uint32 if table.size < 2**32 else np.uint64)
    # What the mask leaves out sorts after every element.
    key = select(table.counts, cast(Position(table.number), dtype), size_value(table.size, dtype))
    bits = bits_for(maximum(table.size - (table.counts is TRUE), 1))
    # A single term travels with its key, and a row of terms is fetched afterwards.
    travels = scatter.term.variables <= {*table.rows, *scatter.inner}
    keys, carried = temporary(shape, dtype), temporary(shape, scatter.term.dtype if travels else counting_dtype(count))
    columns = Column(at(key), keys), Column(at(scatter.term) if travels else positions(count), carried)
    kernels = sort_rows(shape, columns, bits)

    inner = Variable(count)
    step, index = Index.of(inner), (*table.row, Index.of(inner))
    term = carried(index) if travels else at(scatter.term)((*table.row, looked_up(carried(index), count)))
    target = scatter.place(table.picks(looked_up(keys(index), table.size)))
    is_first, is_last = (_differs(keys, table.row, step, step + side, count) for side in (-1, 1))
    is_counted = TRUE if table.counts is TRUE else applied("less", keys(index), table.size)
    is_stored = every([table.allowed, is_last, is_counted])
    if not scatter.combine:
        return [*kernels, _stores(target, term, is_stored, (inner, *scatter.axes))]
    old = widened(scatter.initial or target)
    if scatter.combine == "multiply" and is_float(term.dtype):  # where it overflows depends on where it starts
        factor = element_of_temporary((inner, *scatter.axes), old.dtype)
        first = select(is_first, applied("multiply", old, widened(term)), widened(term))
        kernels.append(single(factor, first, (inner, *scatter.axes)))
        value: Expression = Running("multiply", factor, is_first, step)
    else:
        value = applied(scatter.combine, old, Running(scatter.combine, widened(term), is_first, step))
    return [*kernels, _stores(target, cast(value, target.dtype), is_stored, scatter.axes, [inner])]


def _stores(
    target: Load, value: Expression, mask: Expression, axes: Sequence[Variable], inner: Sequence[Variable] = ()
) -> Kernel:
    """Return the kernel that stores where `mask` is true, which is at most once for each element.

    Elsewhere the element may be another thread's, so it must not be read, as `masked` would. That value is needed only
    by statements that fuse, and none joins an ordered kernel.
    """
    stored = Apply("masked", value.dtype, (mask, value, literal(0, value.dtype)))
    return single(target, stored, axes, inner=inner, ordered=True)


def _differs(keys: LoadAt, row: Coordinates, step: Index, other: Index, count: int) -> Expression:
    same = every([within(other, count), applied("equal", keys((*row, step)), keys((*row, other)))])
    return Apply("invert", BOOL, (same,))
