"""Cuts loops into tiles, for tasks and for the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, round_up, volume

_SHORTEST_TASK = 20_000  # cycles


@dataclass
class Tiling:
    """A split of loops into tiles: variable = start + local, with the starts written in terms of `tiles`.

    At most one axis is cut: those inside it stay whole and those outside are fixed. A tile is thus a run
    in row-major order, and only its outermost loop can end early.
    """

    tiles: list[Variable] = field(default_factory=list)
    locals: list[Variable] = field(default_factory=list)
    mapping: dict[Variable, Index] = field(default_factory=dict)
    dynamic_bounds: dict[Variable, Index] = field(default_factory=dict)

    def start(self, variable: Variable) -> Index:
        return self.mapping[variable].substitute(dict.fromkeys(self.locals, ZERO))

    def local(self, variable: Variable) -> Variable | None:
        return next((local for local in self.locals if local in self.mapping[variable].terms), None)


def tile(
    axes: Sequence[Variable], points: int, multiples: dict[Variable, int] | None = None, overhang: bool = False
) -> Tiling:
    """Return tiles of about `points`, evenly sized.

    A cut axis keeps a multiple of its entry in `multiples`. With `overhang` so does a whole one, and it ends early.
    """
    tiling, whole = Tiling(), True
    for variable in reversed(axes):
        multiple = (multiples or {}).get(variable, 1)
        wanted = max(1, points // volume(tiling.locals)) if whole else 1
        extent = round_up(variable.extent, multiple) if overhang else variable.extent
        size = min(round_up(ceil_divide(extent, ceil_divide(extent, wanted)), multiple), extent)
        whole = whole and size == extent
        which, local = Variable(ceil_divide(variable.extent, size)), Variable(size)
        tiling.mapping[variable] = Index.of(which) * size + Index.of(local)
        tiling.tiles[:0] = [which] * (which.extent > 1)
        tiling.locals[:0] = [local] * (size > 1)
        if variable.extent % size:
            tiling.dynamic_bounds[local] = Index.of(which) * -size + variable.extent
    return tiling


def column_tilings(column: Variable, width: int) -> list[Tiling]:
    """Return the ways worth trying to share out a product's panels, narrowest first."""
    panels = ceil_divide(column.extent, width)
    shares = {ceil_divide(panels, parts) for parts in range(1, min(panels, 8) + 1)} | {1, 2, 4, 8, 16, 32}
    return [tile([column], share * width, {column: width}) for share in sorted(shares) if share <= panels]


def elapsed(tasks: int, cycles: float, threads: int) -> float:
    """Return the cycles that pass for tasks of `cycles` each.

    Threads never finish quite together, so more and shorter tasks end sooner.
    """
    threads = threads if tasks * cycles > 2 * _SHORTEST_TASK else 1
    return (ceil_divide(tasks, threads) + 0.3 * (threads > 1)) * cycles
