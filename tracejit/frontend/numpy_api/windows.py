"""Overlapping views, and the one-dimensional convolutions that are sums over them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tracejit.frontend.core import strides as layouts
from tracejit.frontend.core.extents import as_shape
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.complex_numbers import conjugated
from tracejit.frontend.numpy_api.overlaps import start_of
from tracejit.frontend.numpy_api.products import dot
from tracejit.frontend.numpy_api.shapes import broadcast_to, reshape, transpose
from tracejit.frontend.operands import as_array, specimen
from tracejit.ir import ops
from tracejit.ir.graph import Shape
from tracejit.ir.index import dense_strides

implements = Registry()


def _windows(a: Any, size: int, step: int = 1) -> Any:
    """Return the windows along the last axis, which becomes two."""
    window, stride = ops.Window((size,), (step,)), a.element_strides[-1]
    shape = (*a.shape[:-1], (a.shape[-1] - size) // step + 1, size)
    return a.viewed(window, shape, (*a.element_strides[:-1], stride * step, stride))


@implements(sliding_window_view)
def sliding_windows(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Any:
    a, sizes = as_array(x), as_shape(window_shape)
    sliding_window_view(specimen(a), tuple(specimen(sizes)), axis)
    is_writable = a.writable and bool(writeable)
    for size, place in zip(sizes, normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim, None, True)):
        a = np.moveaxis(_windows(np.moveaxis(a, place, -1), size), -2, place)
    return a.with_writable(is_writable)


def _stepped(a: Any, start: int, steps: list[tuple[int, int]]) -> Any:
    """Return the last axis replaced by one for each (count, step), beginning at `start`. None if it is too short."""
    start += sum((count - 1) * step for count, step in steps if step < 0)
    span = 1 + sum((count - 1) * abs(step) for count, step in steps)
    if start < 0 or start + span > a.shape[-1]:
        return None
    a = a[..., start : start + span]
    for count, step in steps[:-1]:
        span -= (count - 1) * abs(step)
        a = _windows(a, span, abs(step))
    a = a[..., :: abs(steps[-1][1])] if steps else a[..., 0]
    return a[(..., *[slice(None, None, -1 if step < 0 else 1) for _, step in steps])]


def _strided(a: Any, starts: Shape, moves: dict[int, tuple[int, int]]) -> Any:
    """Return a strided view.

    `moves` gives each new axis its count and stride. Each steps along the coarsest axis of `a` that it can.
    """
    steps: list[dict[int, tuple[int, int]]] = [{} for _ in a.shape]
    for new, (count, stride) in sorted(moves.items(), key=lambda move: -abs(move[1][1])):
        fitting = [axis for axis, own in enumerate(a.element_strides) if a.shape[axis] > 1 and own and not stride % own]
        if not fitting:
            return None
        axis = max(fitting, key=lambda axis: abs(a.element_strides[axis]))
        steps[axis][new] = count, stride // a.element_strides[axis]
    for start, own in zip(starts, steps):
        if (a := _stepped(np.moveaxis(a, 0, -1), start, list(own.values()))) is None:
            return None
    return transpose(a, ops.inverse([new for own in steps for new in own]))


def _memory(a: Tracer) -> tuple[Any, int] | None:
    """Return all of the storage as a vector, and where `a` starts in it."""
    shape, strides = a.storage.value.shape, a.storage.strides
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    whole = transpose(Tracer(a.storage, (), shape, strides, np.ndarray, a.writable), order)
    if (start := start_of(a)) is None:
        return None
    return (reshape(whole, -1), start) if layouts.is_contiguous(whole.shape, whole.element_strides) else None


@implements(as_strided)
def strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Any:
    a, found = as_array(x), None
    shape, size = a.shape if shape is None else as_shape(shape), a.dtype.itemsize
    if strides is None:  # NumPy describes a contiguous array without strides, which then means dense ones
        is_dense = layouts.is_contiguous(a.shape, a.element_strides)
        strides = [step * size for step in dense_strides(shape)] if is_dense else a.strides
    if len(strides) != len(shape) or any(extent < 0 for extent in shape):
        raise ValueError(f"the strides {strides} do not match the shape {shape}")
    if 0 in shape:
        return Tracer.holding(ops.full(0, a.read().type.with_shape(shape)))
    steps = as_shape(strides)
    moves = {axis: (count, step // size) for axis, (count, step) in enumerate(zip(shape, steps)) if count > 1 and step}
    if not any(step % size for step in steps):
        found = _strided(a, (0,) * a.ndim, moves)
        if found is None and (memory := _memory(a)):
            found = _strided(memory[0], (memory[1],), moves)
    if found is None:
        refuse("`as_strided` compiles only if it stays on the elements of one array. Use sliding_window_view.")
    found = found[(*[slice(None) if axis in moves else None for axis in range(len(shape))], ...)]
    found = found if found.shape == shape else broadcast_to(found, shape)
    return found.with_writable(a.writable and bool(writeable))


def _correlated(long: Any, short: Any, mode: str, lead: int) -> Any:
    """Return the correlation of two vectors.

    `lead` is the padding before the longer vector in mode "same".
    """
    np.correlate([0], [0], mode)  # type: ignore[call-overload]
    extra = short.size - 1
    widths = {"valid": (0, 0), "same": (lead, extra - lead), "full": (extra, extra)}.get(mode)
    if widths is None:
        refuse(f"mode={mode!r} cannot be compiled. Spell it out as 'valid', 'same' or 'full'.")
    windows = _windows(np.pad(long, widths), short.size)
    if (long.dtype.kind in "biu" and short.dtype.kind in "biu") or widths == (0, 0):
        return dot(windows, short)
    return _with_exact_ends(dot(windows, short), windows, short, widths)


def _with_exact_ends(sums: Any, windows: Any, taps: Any, widths: tuple[int, int]) -> Any:
    """Correct the ends of a correlation.

    Padding takes no part in NumPy's sums, whereas zero times an infinite tap would be NaN.
    """
    if taps.known and np.isfinite(taps.concrete("convolve")).all():
        return sums
    real = _windows(np.pad(np.ones_like(sums, bool, shape=sums.size + taps.size - 1 - sum(widths)), widths), taps.size)
    for end in (np.s_[: widths[0]], np.s_[sums.size - widths[1] :]):
        exact = np.sum(windows[end] * np.where(real[end], taps, taps.dtype.type(0)), 1)
        sums[end] = np.where(np.isfinite(taps).all(), sums[end], exact)  # which rounds as it does for constant taps
    return sums


def _vectors(name: str, *operands: Any) -> list[Any]:
    arrays = [as_array(x) for x in operands]
    if any(a.ndim != 1 or not a.size for a in arrays):
        raise ValueError(f"`{name}` needs two vectors that are not empty, not shapes {[a.shape for a in arrays]}")
    return arrays


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _vectors("convolve", np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v)))
    long, short = (v, a) if v.size > a.size else (a, v)
    return _correlated(long, short[::-1], mode, short.size // 2)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vectors("correlate", a, v)
    if a.size >= v.size:
        return _correlated(a, conjugated(v), mode, v.size // 2)
    return _correlated(conjugated(v)[::-1], a[::-1], mode, (a.size - 1) // 2)
