"""Functions that build a new array from pieces or copies of others."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core import strides
from tracejit.frontend.core.extents import are_all_equal, as_extent, as_shape, as_size
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.shapes import along, flatten, reshape
from tracejit.frontend.operands import as_array, assignable, is_weak, shape_of, specimen, supported, traced_within
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Value, has_sizes
from tracejit.ir.ops.movement import move_axis
from tracejit.ir.sizes import same

implements = Registry()


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = list(arrays)
    parts = [flatten(a) if axis is None else as_array(a) for a in arrays]
    if not parts or any(part.ndim == 0 for part in parts):
        raise ValueError("need at least one array to concatenate, and zero-dimensional ones cannot be")
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    if not are_all_equal([(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts]):
        listed = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"the input array dimensions must match except along axis {axis}, but they are {listed}")
    samples = [specimen(a) if is_weak(a) else np.empty(0, part.dtype) for a, part in zip(arrays, parts)]
    dtype = supported(np.concatenate(samples, None, dtype=dtype, casting=casting).dtype)
    value = ops.concat([ops.cast(part.read(), dtype) for part in parts], axis)
    return Tracer.holding(value, strides.elementwise(value.shape, [(p.shape, p.element_strides) for p in parts]))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    parts = [as_array(a) for a in arrays]
    if not are_all_equal([part.shape for part in parts]):
        raise ValueError(f"all input arrays must have the same shape, not {[part.shape for part in parts]}")
    return concatenate([np.expand_dims(part, axis) for part in parts], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(as_array(a)) for a in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Any:
    return concatenate([np.atleast_2d(as_array(a)) for a in tup], dtype=dtype)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([reshape(a, (a.size, 1)) if a.ndim < 2 else a for a in map(as_array, tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([as_array(arr), as_array(values)], axis)


def _repeated(a: Tracer, outer: list[int], inner: list[int]) -> Any:
    """Return, along each axis, `outer` copies of the whole with each element `inner` times."""
    spaced = ops.reshape(a.read(), [size for extent in a.shape for size in (1, extent, 1)])
    spread = ops.broadcast(spaced, tuple(size for sizes in zip(outer, a.shape, inner) for size in sizes))
    if any(extent < 0 for extent in spread.shape):
        raise ValueError("negative dimensions are not allowed")
    return Tracer.holding(ops.reshape(spread, [m * extent * n for m, extent, n in zip(outer, a.shape, inner)]))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    a, counts = as_array(A), list(as_shape(reps))
    a = reshape(a, (1,) * (len(counts) - a.ndim) + a.shape)
    if all(count == 1 for count in counts):
        return np.copy(a)
    return _repeated(a, [1] * (a.ndim - len(counts)) + counts, [1] * a.ndim)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = flatten(a) if axis is None or not shape_of(a) else as_array(a)
    if shape_of(repeats) and traced_within(repeats):
        if current_trace().differentiates and not as_array(repeats).known:  # a library step would have no derivative
            axis = normalize_axis_index(axis or 0, a.ndim)
            return np.take(a, call_library("repeat", np.repeat, counting(a.shape[axis]), repeats), axis)
        repeats = as_array(repeats).concrete("the length of `repeat`")
    axis, counts = normalize_axis_index(axis or 0, a.ndim), as_shape(repeats)
    if len(counts) != 1:
        return np.take(a, np.repeat(np.arange(a.shape[axis]), counts), axis)
    return _repeated(a, [1] * a.ndim, [counts[0] if other == axis else 1 for other in range(a.ndim)])


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None:
        return reshape(roll(flatten(a), shift, 0), a.shape)
    if type(shift) is Tracer and not np.iterable(axis) and _changes_in_a_loop(shift) and a.size:
        rolled = _rotated(a.read(), ops.cast(shift.read(), INT64), normalize_axis_index(axis, a.ndim))
        return Tracer.holding(rolled, strides.compact(a.shape, a.element_strides))
    rolled = a.read()
    shifts = [*map(as_size, shift)] if np.iterable(shift) else [as_size(shift)]
    for number, which in np.broadcast(range(len(shifts)), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        extent, distance = a.shape[which], shifts[number]
        cut = extent - distance if distance > 0 else -distance
        cut = cut if 0 <= cut <= extent else cut % max(extent, 1)
        pieces = [ops.Section.along(a.shape, int(which), *span) for span in ((cut, extent - cut), (0, cut))]
        rolled = ops.concat([ops.Slice(piece)(rolled) for piece in pieces], int(which))
    return Tracer.holding(rolled, strides.compact(a.shape, a.element_strides))


def _changes_in_a_loop(shift: Tracer) -> bool:
    """Return whether a shift is one integer that no guard could fix."""
    is_integer = not shift.shape and shift.dtype.kind in "iu" and np.can_cast(shift.dtype, INT64)
    return is_integer and any(region.varies(shift.read()) for region in current_trace().open_regions())


def _rotated(x: Value, shift: Value, axis: int) -> Value:
    extent = x.shape[axis]
    places = ops.Iota(ArrayType((extent,), INT64))() - ops.broadcast(ops.apply("remainder", shift, extent), (extent,))
    return move_axis(ops.Gather()(move_axis(x, axis, 0), ops.where(places < 0, places + extent, places)), 0, axis)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n and not (prepend is None and append is None):
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        border = ops.Section.along(a.shape, axis, 0, 1).counts
        a = concatenate([part if part.ndim else np.broadcast_to(part, border) for part in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(along(a, axis, np.s_[1:]), along(a, axis, np.s_[:-1]))
    return a


_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_PAD_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(["edge", "reflect", "symmetric", "wrap", "empty"]),
}


def _border(a: Any, axis: int, width: int, mode: str, option: Any) -> Any:
    """Return what goes before `a` along `axis`, in the modes that compute it from the contents."""
    if mode == "linear_ramp":
        steps = np.arange(width).reshape(-1, *[1] * (a.ndim - 1 - axis))
        return (
            steps * ((along(a, axis, np.s_[:1]).astype(np.result_type(a, np.float64)) - option) / max(width, 1))
            + option
        ).astype(a.dtype)
    statistic = _STATISTICS[mode](along(a, axis, np.s_[:option]), axis, keepdims=True)
    rounded = np.round(statistic) if mode in ("mean", "median") and a.dtype.kind in "iu" else statistic
    return np.repeat(rounded.astype(a.dtype), width, axis)


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    """Return the sizes of the padding before and after each axis."""

    def flat(x: Any) -> list[Any]:
        return [leaf for item in x for leaf in flat(item)] if np.iterable(x) else [x]

    sample = np.asarray(specimen(pad_width))
    places = np.broadcast_to(np.arange(sample.size).reshape(sample.shape), (rank, 2))
    if sample.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    sizes = [*map(as_size, flat(pad_width))]
    if any(size < 0 for size in sizes):
        raise ValueError("index can't contain negative values")
    return [[sizes[place] for place in pair] for pair in places]


def _sources(extent: int, before: int, after: int, mode: Any) -> Value:
    """Return the position that each element of a padded axis is copied from."""
    if extent < 2 or not has_sizes((extent, before, after)):
        return ops.constant(np.pad(np.arange(int(extent)), (int(before), int(after)), mode))
    position = ops.Iota(ArrayType((extent + before + after,), INT64))() - before
    if mode == "edge":
        return ops.apply("minimum", ops.apply("maximum", position, 0), extent - 1)
    period = {"wrap": extent, "reflect": 2 * extent - 2, "symmetric": 2 * extent}[mode]
    position = ops.apply("remainder", position, period)
    return (
        position if mode == "wrap" else ops.where(position < extent, position, period - (mode != "reflect") - position)
    )


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    a = as_array(array)
    if mode not in _PAD_OPTIONS or (mode == "linear_ramp" and a.dtype.kind in "biu"):
        refuse(f"`pad` of {a.dtype} with mode={mode!r} cannot be compiled. Pad outside the function.")
    if options.get("reflect_type") == "even" and mode in ("reflect", "symmetric"):
        del options["reflect_type"]
    if unknown := set(options) - {_PAD_OPTIONS[mode]}:
        refuse(f"`pad` with mode={mode!r} and {unknown.pop()}= cannot be compiled. Pad outside the function.")
    widths = _widths(pad_width, a.ndim)
    shape = tuple(as_extent(extent + sum(pair)) for extent, pair in zip(a.shape, widths))
    padded_axes = [axis for axis, pair in enumerate(widths) if not same(sum(pair), 0)]
    layout = strides.fortran(shape) if strides.is_only_fortran(a.shape, a.element_strides) else None
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        # Gathering, rather than copying borders, makes the derivative the true adjoint.
        for axis in padded_axes:
            moved = ops.move_axis(a.read(), axis, 0)
            sources = _sources(a.shape[axis], widths[axis][0], widths[axis][1], mode)
            a = Tracer.holding(ops.move_axis(ops.Gather()(moved, sources), 0, axis))
        return Tracer.holding(a.read(), layout)
    if mode not in ("constant", "empty"):
        option = next(iter(options.values()), 0 if mode == "linear_ramp" else None)
        pairs = np.broadcast_to(np.asarray(option), (a.ndim, 2))
        for axis in padded_axes:
            if a.shape[axis] == 0:
                raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
            before = _border(a, axis, int(widths[axis][0]), mode, pairs[axis, 0])
            after = np.flip(_border(np.flip(a, axis), axis, int(widths[axis][1]), mode, pairs[axis, 1]), axis)
            a = np.concatenate([before, a, after], axis)
        return Tracer.holding(a.read(), layout)
    constant_values = options.get("constant_values", 0)
    section = ops.Section.box([before for before, _ in widths], a.shape)
    if type(constant_values) in (int, float) and str(constant_values) != "-0.0":  # Pad's fill cannot tell it from 0
        fill = np.pad(np.empty(0, a.dtype), 1, constant_values=constant_values).item(0)
        return Tracer.holding(ops.Pad(section, shape, fill)(a.read()), layout)
    padded, fills = a.read(), np.broadcast_to(as_array(constant_values), (a.ndim, 2))
    for axis in range(a.ndim):
        before, after = (
            assignable(fills[axis, side], a.dtype, ops.Section.along(padded.shape, axis, 0, as_extent(width)).counts)
            for side, width in enumerate(widths[axis])
        )
        padded = ops.concat([before, padded, after], axis)
    return Tracer.holding(padded, layout)
