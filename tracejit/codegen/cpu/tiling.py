"""The tiles of a product, and how they are sized at run time when its extents are symbolic.

A tile's extents are then symbolic too, and come from the same arithmetic as for constant extents. So no choice of
tiles needs a guard, and the blocks of the depth, which fix the rounding, are the same in every kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, round_up, volume
from tracejit.ir.loops import Product
from tracejit.ir.sizes import Size, exact_quotient, lowest, maximum, minimum, same

ROWS_TO_STREAM = 5  # whose products take as long as reading the right operand
_SHORTEST_TASK, _LONG_TASK = 20_000, 100_000  # cycles
_TASKS_PER_THREAD = 4


@dataclass
class Tiling:
    """A split of loops into tiles: variable = start + local, with the starts written in terms of `tiles`.

    On any one call at most one axis is cut: those inside it stay whole and those outside are fixed. A tile is
    thus a run in row-major order.
    """

    tiles: list[Variable] = field(default_factory=list)
    locals: list[Variable] = field(default_factory=list)
    mapping: dict[Variable, Index] = field(default_factory=dict)
    dynamic_bounds: dict[Variable, Index] = field(default_factory=dict)

    def start(self, variable: Variable) -> Index:
        return self.mapping[variable].substitute(dict.fromkeys(self.locals, ZERO))

    def local(self, variable: Variable) -> Variable | None:
        return next((local for local in self.locals if local in self.mapping[variable].terms), None)


class Footprint(NamedTuple):
    """The part of one of the left operand's axes that a tile sees."""

    start: Index
    local: Variable
    inside: Index  # where a point of the tile lies in it


class ProductTiling(NamedTuple):
    rows: Tiling
    columns: Tiling
    depth: Tiling

    @property
    def mapping(self) -> dict[Variable, Index]:
        return self.rows.mapping | self.columns.mapping | self.depth.mapping

    def local(self, variable: Variable) -> Variable | None:
        """Return the position within a tile, for a variable of the rows or of the depth."""
        return (self.rows if variable in self.rows.mapping else self.depth).local(variable)

    def boxes(self, product: Product) -> list[Footprint]:
        boxes, locals = [], {*self.rows.locals, *self.depth.locals}
        for index in product.left_index:
            index = index.substitute(self.mapping)
            moving = Index(0, {atom: factor for atom, factor in index.terms.items() if atom in locals})
            boxes.append(
                Footprint(index - moving + moving.low, Variable(moving.high - moving.low + 1), moving - moving.low)
            )
        return boxes


def is_symbolic(variables: Iterable[Variable]) -> bool:
    return any(type(variable.extent) is Size for variable in variables)


def has_symbolic_loops(product: Product) -> bool:
    return is_symbolic([*product.batch, *product.rows, product.column, *product.depth])


def share_of(total: int, parts: int) -> int:
    """Return the largest of so many even parts, in a form that is known to be positive."""
    return maximum(ceil_divide(total, parts), 1)


def even_tiles(
    axes: Sequence[Variable],
    points: int,
    multiples: Mapping[Variable, int] | None = None,
    overhang: bool = False,
    units: Mapping[Variable, int] | None = None,
) -> Tiling:
    """Return tiles of about `points`, evenly sized.

    A cut axis keeps a multiple of its entry in `multiples`. With `overhang` so does a whole one, and it ends early.
    A point is as long as an axis's entry in `units`.
    """
    tiling, inside = Tiling(), 1
    for variable in reversed(axes):
        multiple, unit = (multiples or {}).get(variable, 1), (units or {}).get(variable, 1)
        size = extent = share_of(variable.extent, multiple) * multiple if overhang else variable.extent
        if lowest((wanted := maximum(points // inside, 1) * unit) - extent) < 0:
            size = share_of(extent, share_of(extent, wanted) * multiple) * multiple
            size = size if overhang or multiple == 1 else minimum(size, extent)
        inside *= extent // unit
        which, local = Variable(1 if same(size, extent) else share_of(variable.extent, size)), Variable(size)
        tiling.mapping[variable] = Index.of(which) * size + Index.of(local)
        tiling.tiles[:0] = [which] * (not same(which.extent, 1))
        tiling.locals[:0] = [local] * (not same(size, 1))
        if exact_quotient(variable.extent, size) is None:
            tiling.dynamic_bounds[local] = Index.of(which) * -size + variable.extent
    return tiling


def column_tilings(column: Variable, width: int) -> list[Tiling]:
    """Return the ways worth trying to share out a product's panels, narrowest first."""
    panels = ceil_divide(column.extent, width)
    shares = {ceil_divide(panels, parts) for parts in range(1, min(panels, 8) + 1)} | {1, 2, 4, 8, 16, 32}
    return [even_tiles([column], share * width, {column: width}) for share in sorted(shares) if share <= panels]


def elapsed(tasks: int, cycles: float, threads: int, tail: float = 0.3) -> float:
    """Return the cycles that pass for tasks of `cycles` each.

    Threads never finish quite together, but a `tail` of a task apart, so more and shorter tasks end sooner.
    """
    threads = threads if tasks * cycles > 2 * _SHORTEST_TASK else 1
    return (ceil_divide(tasks, threads) + tail * (threads > 1)) * cycles


class TileLimits(NamedTuple):
    """The bounds within which tiles are sized at run time. Rows are counted in whatever unit the template cuts."""

    fewest_rows: int  # below which the columns are shared out instead
    most_rows: int
    most_panels: int


def balanced(
    product: Product,
    rows: int,
    cut: Callable[[int], Tiling],
    width: int,
    limits: TileLimits,
    cycles: int,
    threads: int,
) -> tuple[Tiling, Tiling]:
    """Return the largest tiles of rows and of columns that leave each thread a few tasks, if `cycles` are worth that.

    `cut` gives tiles of so many of the `rows`.
    """
    tasks = threads * minimum(cycles // (threads * _LONG_TASK) + 1, _TASKS_PER_THREAD) if threads > 1 else 1
    tasks = share_of(minimum(tasks, cycles // _SHORTEST_TASK + 1), volume(product.batch))
    panels = share_of(product.column.extent, width)
    fewest_shares = share_of(panels, limits.most_panels)
    points = maximum(ceil_divide(rows, share_of(tasks, fewest_shares)), limits.fewest_rows)
    row_tiles = cut(minimum(points, limits.most_rows))
    share = share_of(panels, maximum(ceil_divide(tasks, volume(row_tiles.tiles)), fewest_shares))
    return row_tiles, _column_tiles(product.column, panels, share, width)


def _column_tiles(column: Variable, panels: int, share: int, width: int) -> Tiling:
    if same(panels, 1):
        return even_tiles([column], width)
    which, local = Variable(share_of(panels, share)), Variable(share * width)
    start = Index.of(which) * local.extent
    tiles = [which] * (not same(which.extent, 1))
    return Tiling(tiles, [local], {column: start + Index.of(local)}, {local: start * -1 + column.extent})


def odd_multiple(size: int, unit: int) -> int:
    """Return the least odd multiple of `unit` that is no smaller. Such a pitch spreads over the cache's sets."""
    return round_up(size + unit, 2 * unit) - unit
