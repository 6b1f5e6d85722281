"""The ops that give an argument its new contents. They are added once differentiation and batching are over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tracejit.ir.graph import BOOL, ArrayType, Op, Shape, has_sizes
from tracejit.ir.ops.indexing import Gather, Scatter
from tracejit.ir.ops.movement import Linear, Section


@dataclass(frozen=True)
class Store(Op):
    """The op that writes to an argument: (base, part, mask, *indices) -> `base` with `part` stored in a view of it.

    `path` holds the movements that make the view. With `scatter`, the part goes to `indices` in the view.
    The mask is a scalar or has the part's shape. No element of an argument is stored to where the mask is false.
    """

    path: tuple[Op, ...] = ()
    scatter: Scatter | None = None

    foldable = False

    def infer(self, base: ArrayType, part: ArrayType, mask: ArrayType, *indices: ArrayType) -> ArrayType:
        view = self.view_types(base)[-1]
        assert part == (Gather().infer(view, *indices) if self.scatter else view)
        assert mask.dtype == BOOL and mask.shape in ((), part.shape)
        return base

    def view_types(self, base: ArrayType) -> list[ArrayType]:
        """Return the type of the base, and then the type after each step of the path."""
        types = [base]
        for op in self.path:
            types.append(op.infer(types[-1]))  # type: ignore[arg-type]
        return types

    def evaluate(self, base: np.ndarray, part: np.ndarray, mask: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        views = [base.copy()]
        for op in self.path:
            views.append(op.evaluate(views[-1]))
        self._store(views[-1], part, np.broadcast_to(mask, part.shape), indices)
        for outer, inner in reversed(list(pairwise(views))):
            if inner.size and not np.may_share_memory(outer, inner):  # a reshape has had to copy
                outer[...] = inner.reshape(outer.shape)
        return views[0]

    def _store(self, view: np.ndarray, part: np.ndarray, mask: np.ndarray, indices: Sequence[np.ndarray]) -> None:
        if self.scatter is None:
            np.copyto(view, part, where=mask)
            return
        rest = view.shape[len(indices) :]
        positions = [index.reshape(index.shape + (1,) * len(rest)) for index in indices]
        positions += np.indices(rest, sparse=True)
        self.scatter.overwrite(view, part[mask], *[np.broadcast_to(line, part.shape)[mask] for line in positions])


@dataclass(frozen=True)
class Snapshot(Linear):
    """A copy that is really made, so that all its readers agree even if another thread writes to the original."""

    foldable = False

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.copy()


def cover(sections: Sequence[Section], shape: Shape) -> bool:
    """Return whether the sections are known to hold every position of `shape` between them."""
    if has_sizes((*sections, shape)):
        return any(section.covers(shape) for section in sections)
    if sum(math.prod(section.counts) for section in sections) < math.prod(shape):
        return False
    marks = np.zeros(shape, bool)
    for section in sections:
        marks[section.slices] = True
    return bool(marks.all())
