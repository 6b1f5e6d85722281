"""Cuts loops into tiles, for tasks and for the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, round_up, volume


@dataclass
class Tiling:
    """variable = start + local, with the starts written in terms of `tiles`.

    At most one axis is cut: those inside it stay whole and those outside are fixed. A tile is thus a run
    in row-major order, and only its outermost loop can end early.
    """

    tiles: list[Variable] = field(default_factory=list)
    locals: list[Variable] = field(default_factory=list)
    mapping: dict[Variable, Index] = field(default_factory=dict)
    limits: dict[Variable, Index] = field(default_factory=dict)

    def start(self, variable: Variable) -> Index:
        return self.mapping[variable].substitute(dict.fromkeys(self.locals, ZERO))


def tile(axes: Sequence[Variable], points: int, multiples: dict[Variable, int] | None = None) -> Tiling:
    """Tiles of about `points`, evenly sized. A cut axis keeps a multiple of its entry in `multiples`."""
    tiling, whole = Tiling(), True
    for variable in reversed(axes):
        multiple = (multiples or {}).get(variable, 1)
        wanted = max(1, points // volume(tiling.locals)) if whole else 1
        size = min(
            round_up(ceil_divide(variable.extent, ceil_divide(variable.extent, wanted)), multiple), variable.extent
        )
        whole = whole and size == variable.extent
        which, local = Variable(ceil_divide(variable.extent, size)), Variable(size)
        tiling.mapping[variable] = Index.of(which) * size + Index.of(local)
        tiling.tiles[:0] = [which] * (which.extent > 1)
        tiling.locals[:0] = [local] * (size > 1)
        if variable.extent % size:
            tiling.limits[local] = Index.of(which) * -size + variable.extent
    return tiling
