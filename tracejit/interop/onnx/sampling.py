"""ONNX's operators that resample images and signals: resizing, sampling on a grid, and Fourier transforms."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators import values
from tracejit.interop.operators.values import Operator, array, contents, counting, in_float32, positions
from tracejit.interop.operators.windows import Windowing
from tracejit.ir.dtypes import is_float
from tracejit.nn.arguments import widened

implements = OnnxTable()

_ROUNDINGS: dict[str, Operator] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - np.abs(distance), 0)


def _cubic(distance: Any, a: float = -0.75) -> Any:
    """Return the weight of a cell at this distance, by Keys's cubic."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _sources(mode: str, old: Any, count: int, exact: Any, start: Any, end: Any, precision: type) -> Any:
    """Return where each of `count` cells lies among `old` ones. `exact` is their number before it was rounded."""

    def unscaled(places: Any) -> Any:
        return (places * old / exact).astype(precision).astype(float)

    cells = counting(count).astype(float)
    centres = unscaled(cells + 0.5) - 0.5
    match mode:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return centres + old / 2 * (1 - array(count, float) / exact)
        case "pytorch_half_pixel":
            return centres if count > 1 else cells
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "asymmetric":
            return unscaled(cells)
        case "align_corners":
            return cells * (old - 1) / array(count - 1) if count > 1 else cells
        case "tf_crop_and_resize":
            return (start + (cells * (end - start) / array(count - 1) if count > 1 else cells + (end - start) / 2)) * (
                old - 1
            )
    raise ValueError(f"{mode!r} is no way to transform coordinates.")


def _filtered(x: Any, axis: int, places: Any, kernel: Operator, radius: int, scale: float, excludes: bool) -> Any:
    """Return x at these places along an axis. A `scale` below 1 widens the kernel."""
    reach, last = math.ceil(radius / scale), array(x.shape[axis] - 1)
    cells = np.floor(places).astype(np.int64) + (counting(2 * reach) + (1 - reach))[:, None]
    weights = kernel((cells - places) * scale)
    weights = np.where((cells < 0) | (cells > last), 0, weights) if excludes else weights
    weights = (weights / weights.sum(0)).astype(x.dtype).reshape(2 * reach, -1, *[1] * (x.ndim - 1 - axis))
    terms = (np.take(x, np.clip(cells[tap], 0, last), axis) * weights[tap] for tap in range(2 * reach))
    return functools.reduce(np.add, terms)


def _new_sides(olds: list[int], scales: Any, sizes: Any, policy: str) -> list[tuple[int, Any]]:
    """Return each axis's new extent, and that before it was rounded."""
    if sizes is not None and sizes.size and policy == "stretch":
        return [(count, array(count, float)) for count in values.sizes(sizes)]
    if sizes is not None and sizes.size:
        ratios = [new / int(old) for new, old in zip(contents(sizes), olds, strict=True)]
        ratio = {"not_larger": min, "not_smaller": max}[policy](ratios)
        return [(int(ratio * int(old) + 0.5), array(old, float) * ratio) for old in olds]
    sides = []
    for scale, old in zip(contents(scales), olds, strict=True):
        if not 0 < scale < math.inf:
            raise ValueError(f"{scale} is no scale.")
        # A scale is a float32, so 0.7 times 10 is 7 only if their product is rounded to one too.
        top, bottom = scale.as_integer_ratio()
        count = old * top // bottom if bottom <= 1024 else int(np.float32(scale) * np.float32(int(old)))
        sides.append((count, array(old, float) * scale))
    return sides


@implements("Resize", since=11)
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    axes, dtype = range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim), x.dtype
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    box = contents(roi) if is_cropped else [0] * len(axes) + [1] * len(axes)
    sides = _new_sides([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    unchanged = [scale == 1 for scale in contents(scales)] if scales is not None and scales.size else None
    # The float32 0.1 is more than a tenth, so 1 / 0.1 finds cell 10 only if the quotient is rounded to a float32 too.
    precision = np.float32 if unchanged and mode == "nearest" else float
    y, outside = x if mode == "nearest" else widened(x) if is_float(dtype) else x.astype(np.float32), []
    for number, (axis, (count, exact)) in enumerate(zip(axes, sides, strict=True)):
        ends, old = box[number :: len(axes)], array(x.shape[axis], float)
        if ends == [0, 1] and (unchanged[number] if unchanged else count == x.shape[axis]):
            continue
        places = _sources(coordinate_transformation_mode, old, count, exact, ends[0], ends[1], precision)
        outside += [((places < 0) | (places > old - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))] * is_cropped
        if mode == "nearest":
            y = np.take(y, np.clip(_ROUNDINGS[nearest_mode](places), 0, old - 1).astype(np.int64), axis)
        else:
            kernels: dict[str, Any] = {"linear": _triangle, "cubic": functools.partial(_cubic, a=cubic_coeff_a)}
            scale = min(contents(array(exact / old))[0], 1) if antialias else 1
            y = _filtered(y, axis, places, kernels[mode], 1 + (mode == "cubic"), scale, bool(exclude_outside))
    for is_outside in outside:
        y = np.where(is_outside, array(extrapolation_value).astype(y.dtype), y)
    if is_float(y.dtype) and not is_float(dtype):
        y = np.clip(np.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return array(y, dtype)


@implements("Resize", "Upsample")
def upsample(x: Any, scales: Any, mode: str = "nearest") -> Any:
    """Resize as opsets before 11 do, where the nearest cell is the one before when enlarging, and after when not."""
    factors = contents(scales)
    for rounding, bound in ("floor", max), ("ceil", min):
        part = array([bound(factor, 1) for factor in factors], np.float32)
        x = resize(x, None, part, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding)
    return x


def _reflected(x: Any, low: Any, high: Any) -> Any:
    span = high - low
    return np.where(span > 0, high - np.abs((x - low) % (2 * span) - span), low)


@implements("GridSample")
@in_float32
def grid_sample(x: Any, grid: Any, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros") -> Any:
    mode, margin = mode.removeprefix("bi"), 0 if align_corners else 0.5
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]

    def padded(place: Any, last: Any) -> Any:
        place = _reflected(place, -margin + 0 * last, last + margin) if padding_mode == "reflection" else place
        return place if {"zeros": True, "border": False, "reflection": False}[padding_mode] else np.clip(place, 0, last)

    def taps(axis: int) -> list[tuple[Any, Any, Any]]:
        """Return each neighbour's position along a spatial axis, whether it is inside, and its weight."""
        last = array(x.shape[axis] - 1, grid.dtype)
        place = (grid[..., x.ndim - 1 - axis] + 1) / 2 * (last + 2 * margin) - margin
        place = place if mode == "cubic" else padded(place, last)
        cells = [(np.rint(place) if mode == "nearest" else np.floor(place)) + offset for offset in offsets]
        weights = [1 if mode == "nearest" else (_cubic if mode == "cubic" else _triangle)(c - place) for c in cells]
        cells = [padded(cell, last) for cell in cells] if mode == "cubic" else cells
        insides = [(cell >= 0) & (cell <= last) for cell in cells]
        return [(np.where(inside, c, 0).astype(np.int64), inside, w) for c, inside, w in zip(cells, insides, weights)]

    pixels, images, terms = np.moveaxis(x, 1, -1), positions(grid.shape[:-1], 0), []
    for neighbour in itertools.product(*map(taps, range(2, x.ndim))):
        cells, insides, weights = zip(*neighbour)
        found = np.where(functools.reduce(np.logical_and, insides)[..., None], pixels[(images, *cells)], 0)
        terms.append(found if mode == "nearest" else found * functools.reduce(np.multiply, weights)[..., None])
    return array(np.moveaxis(functools.reduce(np.add, terms), -1, 1), x.dtype)


def _complex(x: Any) -> Any:
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transformed(signal: Any, length: int | None, axis: int, inverse: int, onesided: int) -> Any:
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    y = np.take(y, counting(y.shape[axis] // 2 + 1), axis) if onesided else y
    return np.stack([y.real, y.imag], -1)


@implements("DFT", since=20)
@in_float32
def fourier(x: Any, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0) -> Any:
    axis = normalize_axis_index(-2 if axis is None else contents(axis)[0], x.ndim)
    return _transformed(_complex(x), None if length is None else contents(length)[0], axis, inverse, onesided)


implements("DFT")(lambda x, length=None, axis=1, **attributes: fourier(x, length, axis, **attributes))


@implements("STFT")
@in_float32
def short_time_fourier(x: Any, step: Any, window: Any = None, length: Any = None, onesided: int = 1) -> Any:
    length = contents(length)[0] if length is not None else int(x.shape[1] if window is None else window.shape[0])
    frames = Windowing([length], contents(step), [1], [(0, 0)]).windows(_complex(x), 0)
    return _transformed(frames if window is None else frames * window, None, 2, 0, onesided)
