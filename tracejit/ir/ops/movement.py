"""Ops that move elements without computing. All are linear, and their adjoints stay in the set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tracejit.ir.dtypes import is_inexact, working_dtype
from tracejit.ir.graph import ArrayType, Node, Op, Shape, Value, same_shape
from tracejit.ir.index import ZERO, Coordinates, ravel, unravel
from tracejit.ir.ops.constants import full, or_zeros

T = TypeVar("T")


def permute(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


class Section(NamedTuple):
    """The positions start + step * i, for i in range(count), along each axis."""

    starts: Shape
    steps: Shape
    counts: Shape

    @staticmethod
    def box(starts: Sequence[int], counts: Sequence[int]) -> Section:
        return Section(tuple(starts), (1,) * len(counts), tuple(counts))

    @staticmethod
    def along(shape: Shape, axis: int, start: int, count: int) -> Section:
        starts = [start if other == axis else 0 for other in range(len(shape))]
        return Section.box(starts, (*shape[:axis], count, *shape[axis + 1 :]))

    @property
    def slices(self) -> tuple[Any, ...]:
        stops = [start + step * count for start, step, count in zip(*self)]
        return (*[slice(a, b if b >= 0 else None, c) for a, b, c in zip(self.starts, stops, self.steps)], ...)

    def fits(self, shape: Shape) -> bool:
        for start, step, count, extent in zip(*self, shape):
            if count and not (0 <= start < extent and 0 <= start + step * (count - 1) < extent):
                return False
        return len(shape) == len(self.counts)

    def covers(self, shape: Shape) -> bool:
        """Return whether it is the whole of `shape`, in order, whatever the symbols are."""
        return same_shape(self.counts, shape) and not any(self.starts)

    def narrowed(self, part: Section) -> Section:
        """Return the section that `part` picks out of this one."""
        starts = tuple(start + step * skipped for start, step, skipped in zip(self.starts, self.steps, part.starts))
        return Section(starts, tuple(a * b for a, b in zip(self.steps, part.steps)), part.counts)

    def batched(self, size: int) -> Section:
        """Return the same section of each of `size` examples."""
        return Section((0, *self.starts), (1, *self.steps), (size, *self.counts))

    def place(self, coordinates: Coordinates) -> Coordinates:
        return tuple(index * step + start for index, start, step in zip(coordinates, self.starts, self.steps))

    def __repr__(self) -> str:
        return "[" + ", ".join(f"{a}:{a + b * c}" + (f":{b}" if b != 1 else "") for a, b, c in zip(*self)) + "]"


class Linear(Op):
    """The base of ops that are linear in their floating-point operands together, and so are their own derivative."""

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        operands = [or_zeros(t, x) if is_inexact(x.dtype) else x for t, x in zip(tangents, node.inputs)]
        return [self(*operands)]


class Movement(Linear):
    """The base of ops in which each result element is one operand element."""

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        raise NotImplementedError


class StridedMovement(Movement):
    """The base of movements that an offset and strides can express, so that they can be views of dense memory."""


@dataclass(frozen=True)
class Reshape(StridedMovement):
    """The op that gives the same elements another shape, in row-major order."""

    shape: Shape

    def infer(self, x: ArrayType) -> ArrayType:
        assert math.prod(self.shape) == math.prod(x.shape)
        return ArrayType(self.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        # Runs of axes with equal volume are handled apart, so an axis that is kept needs no division.
        result: list = []
        given, wanted = 0, 0
        ends = dict(zip(accumulate(self.shape, lambda a, b: a * b), range(1, len(self.shape) + 1)))
        ends[math.prod(operand_shape)] = len(self.shape)  # the two volumes may be equal sizes of different forms
        for stop, size in enumerate(accumulate(operand_shape, lambda a, b: a * b), 1):
            if size in ends:
                run = slice(given, ends[size])
                result += unravel(ravel(index[run], self.shape[run]), operand_shape[wanted:stop])
                given, wanted = ends[size], stop
        return (*result, *[ZERO] * (len(operand_shape) - wanted))

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return reshape(cotangent, node.inputs[0].shape)

    def batch(self, x: Value) -> Value:
        return reshape(x, (x.shape[0], *self.shape))


@dataclass(frozen=True)
class Transpose(StridedMovement):
    """The op that permutes axes."""

    order: Shape

    def infer(self, x: ArrayType) -> ArrayType:
        assert sorted(self.order) == list(range(len(x.shape)))
        return x.with_shape(permute(x.shape, self.order))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        return permute(index, inverse(self.order))

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Transpose(inverse(self.order))(cotangent)

    def batch(self, x: Value) -> Value:
        return Transpose((0, *[axis + 1 for axis in self.order]))(x)


@dataclass(frozen=True)
class Broadcast(StridedMovement):
    """The op that repeats an array along its unit axes. The rank does not change."""

    shape: Shape

    def infer(self, x: ArrayType) -> ArrayType:
        assert all(old in (1, new) for old, new in zip(x.shape, self.shape, strict=True))
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        return tuple(ZERO if extent == 1 else position for position, extent in zip(index, operand_shape))

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        from tracejit.ir.ops.reduction import Reduce  # each is the other's adjoint

        shape = node.inputs[0].shape
        stretched = tuple(axis for axis, extent in enumerate(shape) if extent != self.shape[axis])
        return reshape(Reduce("add", stretched)(cotangent), shape)

    def batch(self, x: Value) -> Value:
        return Broadcast((x.shape[0], *self.shape))(x)


@dataclass(frozen=True)
class Slice(StridedMovement):
    """The op that takes a strided section."""

    section: Section

    def infer(self, x: ArrayType) -> ArrayType:
        assert self.section.fits(x.shape)
        return ArrayType(self.section.counts, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[self.section.slices]

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        return self.section.place(index)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Pad(self.section, node.inputs[0].shape)(cotangent)

    def batch(self, x: Value) -> Value:
        return Slice(self.section.batched(x.shape[0]))(x)


@dataclass(frozen=True)
class Pad(Linear):
    """The operand at `section` of an array of `shape` that holds `fill` elsewhere."""

    section: Section
    shape: Shape
    fill: float = 0

    def infer(self, x: ArrayType) -> ArrayType:
        assert self.section.fits(self.shape) and x.shape == self.section.counts
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        padded = np.full(self.shape, self.fill, x.dtype)
        padded[self.section.slices] = x
        return padded

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        return [Pad(self.section, self.shape)(or_zeros(tangents[0], node.inputs[0]))]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Slice(self.section)(cotangent)

    def batch(self, x: Value) -> Value:
        return Pad(self.section.batched(x.shape[0]), (x.shape[0], *self.shape), self.fill)(x)


@dataclass(frozen=True)
class Update(Linear):
    """The first operand with the second at `section`. It runs in place when the first is dead."""

    section: Section

    def infer(self, base: ArrayType, part: ArrayType) -> ArrayType:
        assert self.section.fits(base.shape) and part == (self.section.counts, base.dtype)
        return base

    def evaluate(self, base: np.ndarray, part: np.ndarray) -> np.ndarray:
        return self.overwrite(base.copy(), part)

    def overwrite(self, base: np.ndarray, part: np.ndarray) -> np.ndarray:
        base[self.section.slices] = part
        return base

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Slice(self.section)(cotangent) if position else self(cotangent, full(0, node.inputs[1].type))

    def batch(self, base: Value, part: Value) -> Value:
        return Update(self.section.batched(base.shape[0]))(base, part)


@dataclass(frozen=True)
class Concat(Linear):
    """The op that joins arrays along one axis."""

    axis: int
    extents: Shape

    def sections(self, shape: Shape) -> list[Section]:
        starts = accumulate(self.extents, initial=0)
        return [Section.along(shape, self.axis, start, count) for start, count in zip(starts, self.extents)]

    def infer(self, *parts: ArrayType) -> ArrayType:
        shape = Section.along(parts[0].shape, self.axis, 0, sum(self.extents)).counts
        assert parts == tuple(parts[0].with_shape(section.counts) for section in self.sections(shape))
        return parts[0].with_shape(shape)

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        start = sum(self.extents[:position])
        return Slice(Section.along(cotangent.shape, self.axis, start, self.extents[position]))(cotangent)

    def batch(self, *parts: Value) -> Value:
        return concat(parts, self.axis + 1)


@dataclass(frozen=True)
class Window(StridedMovement):
    """The op that shows sliding windows over the last axes: x[..., stride * o + k] at [..., *o, *k]."""

    sizes: Shape
    strides: Shape

    def infer(self, x: ArrayType) -> ArrayType:
        kept = len(x.shape) - len(self.sizes)
        counts = [(n - k) // s + 1 for n, k, s in zip(x.shape[kept:], self.sizes, self.strides, strict=True)]
        assert all(count > 0 for count in counts)
        return x.with_shape((*x.shape[:kept], *counts, *self.sizes))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        rank = len(self.sizes)
        windows = np.lib.stride_tricks.sliding_window_view(x, self.sizes, range(-rank, 0))  # type: ignore[call-overload]
        return windows[(..., *[slice(None, None, step) for step in self.strides], *[slice(None)] * rank)]

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        rank = len(self.sizes)
        moved = [o * s + k for o, s, k in zip(index[-2 * rank : -rank], self.strides, index[-rank:])]
        return (*index[: -2 * rank], *moved)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Fold(self, node.inputs[0].shape)(cotangent)

    def batch(self, x: Value) -> Value:
        return self(x)


@dataclass(frozen=True)
class Fold(Linear):
    """The adjoint of `window`: each element is the sum of the window entries that show it."""

    window: Window
    shape: Shape

    @property
    def overlaps(self) -> Shape:
        """The most windows that can show one element, for each axis."""
        return tuple(-(-size // step) for size, step in zip(self.window.sizes, self.window.strides))

    def infer(self, windows: ArrayType) -> ArrayType:
        assert self.window.infer(windows.with_shape(self.shape)) == windows
        return windows.with_shape(self.shape)

    def evaluate(self, windows: np.ndarray) -> np.ndarray:
        total, rank = np.zeros(self.shape, working_dtype(windows.dtype)), len(self.window.sizes)
        for tap in np.ndindex(*self.window.sizes):
            section = Section(tap, self.window.strides, windows.shape[-2 * rank : -rank])
            total[(..., *section.slices[:-1])] += windows[(..., *tap)]
        return total.astype(windows.dtype, copy=False)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return self.window(cotangent)

    def batch(self, windows: Value) -> Value:
        return Fold(self.window, (windows.shape[0], *self.shape))(windows)


_reshape_to = lru_cache(maxsize=1024)(Reshape)  # long loops reshape their elements again and again


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    return x if same_shape(x.shape, shape) else _reshape_to(shape)(x)


def broadcast(x: Value, shape: Shape) -> Value:
    """Broadcast by NumPy's rule, which adds leading axes."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if same_shape(x.shape, shape) else Broadcast(shape)(x)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """Return `np.broadcast_shapes`, with a guard only on extents that have to be equal."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and extent != result[axis]:
                listed = " ".join(str(tuple(shape)) for shape in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return x if source == destination else Transpose(tuple(order))(x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return Concat(axis, tuple(part.shape[axis] for part in parts))(*parts)
