"""The derivatives of the spline interpolation of `scipy.ndimage`, with respect to images and to coordinates.

Each function is the spline filter, and then a weighted sum of the coefficients around each point. Where the result
jumps, as it does at the edge of a constant border, rounding decides which side a point is on. So SciPy is asked.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, for_each_axis, gathered, held
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.signals.linear_operators import LinearOperator, on_axis
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape
from tracejit.ir.ops.library import Library, Routine

derivative_of = Registry()

_MARGIN = 12  # samples that SciPy adds around an image, in the modes that its spline filter lacks
_SHORT_AXIS = 64  # beyond this length, one end of an axis has no effect on the other's coefficients
_REFLECTING = ("reflect", "grid-mirror", "nearest")


@dataclass(frozen=True)
class _SplineFilter(LinearOperator):
    """The map from samples along one axis to the coefficients of the spline through them."""

    order: int
    mode: str
    is_transposed: bool = False

    name = "spline_filter1d"

    def apply(self, x: np.ndarray) -> np.ndarray:
        (axis,), solve = self.axes, importlib.import_module("scipy.ndimage").spline_filter1d
        if not self.is_transposed:
            return solve(x, self.order, axis, x.dtype, self.mode)
        if (count := x.shape[axis]) <= _SHORT_AXIS:  # where SciPy's filter is only nearly symmetric
            matrix = solve(np.eye(count), self.order, 0, float, self.mode)
            return np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
        if self.mode in (*_REFLECTING, "grid-wrap"):
            return solve(x, self.order, axis, x.dtype, self.mode)
        # A mirrored period has each sample twice, but the first and last once.
        counts = on_axis(np.pad(np.full(count - 2, 2.0), 1, constant_values=1), axis, x.ndim)
        return solve(x / counts, self.order, axis, x.dtype, self.mode) * counts

    def adjoint(self, y: Any) -> Any:
        return replace(self, is_transposed=not self.is_transposed)(y)


def _coefficients(x: Any, axes: Sequence[int], order: int, mode: str) -> Any:
    for axis in axes if order > 1 else ():
        x = _SplineFilter((axis - x.ndim,), order, mode)(x)
    return x


@derivative_of("scipy.ndimage.spline_filter")
@by_composition
def _spline_filter(result: Any, input: Any, order: Any = 3, output: Any = None, mode: str = "mirror") -> Any:
    return _coefficients(as_array(input, result.dtype), range(result.ndim), constant_option("order", order), mode)


@derivative_of("scipy.ndimage.spline_filter1d")
@by_composition
def _spline_filter_1d(
    result: Any, input: Any, order: Any = 3, axis: int = -1, output: Any = None, mode: str = "mirror"
) -> Any:
    axes = [normalize_axis_index(axis, result.ndim)]
    return _coefficients(as_array(input, result.dtype), axes, constant_option("order", order), mode)


@dataclass(frozen=True)
class _Resample(Routine):
    """The routine that calls a function of ndimage on an image and a geometry, for a result like its first operand."""

    name: str
    options: tuple[tuple[str, Any], ...]

    def run(self, like: np.ndarray, image: np.ndarray, *geometry: np.ndarray) -> np.ndarray:
        function, output = getattr(importlib.import_module("scipy.ndimage"), self.name), np.zeros(like.shape)
        try:
            return function(image, *geometry, output=output, prefilter=False, **dict(self.options))
        except (ValueError, OverflowError, RuntimeError):  # the step itself has failed in the same way
            return output


def _probe(name: str, shape: Shape, geometry: list[Any], image: Any, **options: Any) -> Any:
    """Return what a function of ndimage makes of an image of our own, which shows where it takes its samples."""
    operands = [as_value(False, BOOL, shape), *[held(as_array(x, float)).read() for x in (image, *geometry)]]
    routine = _Resample(name, tuple(options.items()))
    return Tracer.holding(Library(name, routine, (ArrayType(shape, np.dtype(float)),))(*operands))


def _basis(t: Any, order: int) -> Any:
    """Return the weights of the `order + 1` coefficients around a point that is `t` past a knot, along a first axis."""
    weights: list[Any] = [1 - t, t]
    for degree in range(2, order + 1):
        rising = [0, *[(t + (degree - 1 - n)) * weight for n, weight in enumerate(weights)]]
        falling = [*[((n + 1) - t) * weight for n, weight in enumerate(weights)], 0]
        weights = [(a + b) * (1 / degree) for a, b in zip(rising, falling)]
    return np.stack(weights)


def _folded(index: Any, count: int, mode: str) -> Any:
    """Return the index within an axis that a mode repeats at `index`."""
    if mode in ("nearest", "grid-constant") or count == 1:
        return np.clip(index, 0, as_array(count - 1))
    if mode == "grid-wrap":
        return index % as_array(count)
    repeats_ends = mode in _REFLECTING
    period = as_array(2 * count - 2 * (not repeats_ends))
    return np.minimum(index % period, period - repeats_ends - index % period)


def _taps(place: Any, count: int, order: int, mode: str) -> tuple[Any, Any]:
    """Return the indices and the weights of the coefficients around each place on an axis, along a first axis."""
    if mode in ("nearest", "grid-constant"):
        place = np.clip(place, -order - 1.0, as_array(count + order, float))
    place = place if order % 2 else place + 0.5
    knot = np.floor(place)
    if order == 1 and mode in ("constant", "wrap"):  # at either end the slope is the one inside
        knot = np.clip(knot, 0, as_array(max(count - 2, 0), float))
    return knot.astype(INT64) + on_axis(counting(order + 1) - order // 2, 0, place.ndim + 1), _basis(
        place - knot, order
    )


def _spline_values(x: Any, places: list[Any], order: int, mode: str, cval: Any) -> Any:
    """Return the spline with coefficients `x` at some places on its first axes. Its other axes come last."""
    rank, rest = len(places), (None,) * (x.ndim - len(places))
    indices, product, is_inside = [], None, None
    for axis, (place, count) in enumerate(zip(places, x.shape)):
        spread = (*[None] * axis, slice(None), *[None] * (rank - 1 - axis))
        index, weights = (y[spread] for y in _taps(place, count, order, mode))
        indices.append(_folded(index, count, mode))
        product = weights if product is None else product * weights
        is_inside = index == indices[-1] if is_inside is None else is_inside & (index == indices[-1])
    assert product is not None and is_inside is not None
    samples = gathered(x, *indices)
    if mode == "grid-constant":
        samples = np.where(is_inside[(..., *rest)], samples, cval)
    return (samples * product[(..., *rest)]).sum(tuple(range(rank)))


def _interpolated(
    x: Any,
    places: list[Any],
    probe: Callable[..., Any],
    output: Any = None,
    order: Any = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Return an image at some places on its first axes. `probe` makes the same call on another image of those axes."""
    x, order, rank = as_array(x), constant_option("order", order), len(places)
    x, plane, rest = as_array(x, np.result_type(x.dtype, float)), x.shape[:rank], (..., *[None] * (x.ndim - rank))
    if order == 0:
        numbers = probe((counting(math.prod(plane)) + 1).reshape(plane), order=0, mode=mode).astype(INT64)
        return np.where((numbers > 0)[rest], gathered(x.reshape(math.prod(plane), *x.shape[rank:]), numbers - 1), cval)
    if mode == "wrap":  # whose period is one short of the extent, so the result jumps at each end
        for axis, count in enumerate(plane):
            found = probe(np.broadcast_to(on_axis(counting(count), axis, rank), plane), order=1, mode=mode)
            period = as_array(max(count - 1, 1), float)
            places[axis] = places[axis] - period * np.rint(held(places[axis] - found) / period)
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            widths = [(_MARGIN, _MARGIN)] * rank + [(0, 0)] * (x.ndim - rank)
            x = np.pad(x, widths, "edge") if mode == "nearest" else np.pad(x, widths, constant_values=cval)
            places = [place + _MARGIN for place in places]
        x = _coefficients(x, range(rank), order, mode)
    values = _spline_values(x, places, order, mode, cval)
    if mode != "constant":
        return values
    return np.where((probe(np.ones_like(x, float, shape=plane), order=0, mode=mode) > 0)[rest], values, cval)


def _grid(shape: Shape) -> list[Any]:
    """Return the positions along each axis, with shapes that broadcast."""
    lines = [as_array(counting(extent), float) for extent in shape]
    return [
        line[(None,) * axis + (slice(None),) + (None,) * (len(shape) - 1 - axis)] for axis, line in enumerate(lines)
    ]


def _vector(option: Any, count: int) -> Any:
    return np.stack([as_array(item, float) for item in for_each_axis(option, count)])


def _transformed_grid(matrix: Any, offset: Any, shape: Shape) -> list[Any]:
    grid = _grid(shape)
    return [sum((matrix[row, n] * line for n, line in enumerate(grid)), offset[row]) for row in range(matrix.shape[0])]


@derivative_of("scipy.ndimage.map_coordinates")
@by_composition
def _map_coordinates(result: Any, input: Any, coordinates: Any, *args: Any, **options: Any) -> Any:
    coordinates = as_array(coordinates, float)
    probe = partial(_probe, "map_coordinates", result.shape, [coordinates])
    return _interpolated(input, [coordinates[n] for n in range(as_array(input).ndim)], probe, *args, **options)


@derivative_of("scipy.ndimage.shift")
@by_composition
def _shift(result: Any, input: Any, shift: Any, *args: Any, **options: Any) -> Any:
    shift = _vector(shift, result.ndim)
    places = [line - shift[axis] for axis, line in enumerate(_grid(result.shape))]
    return _interpolated(input, places, partial(_probe, "shift", result.shape, [shift]), *args, **options)


@derivative_of("scipy.ndimage.zoom")
@by_composition
def _zoom(result: Any, input: Any, zoom: Any, *args: Any, grid_mode: bool = False, **options: Any) -> Any:
    """Return `ndimage.zoom`, which uses its factors only to choose the result's shape."""
    places = []
    for line, old, new in zip(_grid(result.shape), as_array(input).shape, result.shape):
        if grid_mode:
            places.append((line + 0.5) * (as_array(old, float) / as_array(new, float)) - 0.5)
        else:
            places.append(line * (as_array(old - 1, float) / as_array(max(new - 1, 1), float)))
    probe = partial(_probe, "zoom", result.shape, [_vector(zoom, result.ndim)], grid_mode=grid_mode)
    return _interpolated(input, places, probe, *args, **options)


@derivative_of("scipy.ndimage.affine_transform")
@by_composition
def _affine_transform(
    result: Any, input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, *args: Any, **options: Any
) -> Any:
    matrix, rank = as_array(matrix, float), as_array(input).ndim
    if matrix.ndim == 2 and matrix.shape[1] == rank + 1:
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    offset = _vector(offset, rank)
    if matrix.ndim == 1:
        places = [line * matrix[axis] + offset[axis] for axis, line in enumerate(_grid(result.shape))]
    else:
        places = _transformed_grid(matrix, offset, result.shape)
    probe = partial(_probe, "affine_transform", result.shape, [matrix, offset])
    return _interpolated(input, places, probe, *args, **options)


@derivative_of("scipy.ndimage.rotate")
@by_composition
def _rotate(
    result: Any, input: Any, angle: Any, axes: Any = (1, 0), reshape: bool = True, *args: Any, **options: Any
) -> Any:
    axes = sorted(normalize_axis_tuple([*map(int, constant_option("axes", axes))], result.ndim))
    x, shape = np.moveaxis(as_array(input), axes, (0, 1)), tuple(result.shape[axis] for axis in axes)
    cos, sin = (function(np.deg2rad(as_array(angle, float))) for function in (np.cos, np.sin))
    matrix = as_array([[cos, sin], [-sin, cos]])
    old, new = ((_vector(extents, 2) - 1) / 2 for extents in (x.shape, shape))
    places = _transformed_grid(matrix, old - (matrix * new).sum(1), shape)
    probe = partial(_probe, "rotate", shape, [angle], reshape=reshape)
    return np.moveaxis(_interpolated(x, places, probe, *args, **options), (0, 1), axes)
