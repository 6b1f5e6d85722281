"""The derivatives of the linear filters of `scipy.ndimage`."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.numpy_api import duals
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, for_each_axis, weighted
from tracejit.frontend.numpy_api.signals.linear_operators import LinearOperator, correlated, padded_along
from tracejit.frontend.operands import as_array, shape_of

derivative_of = Registry()

# What `np.pad` calls each of the filters' modes.
_PADDINGS = {
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    "mirror": "reflect",
    "nearest": "edge",
}
_NEGLIGIBLE_SIGMA = 1e-15  # SciPy leaves an axis alone up to this


def _filter(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that files composition(x, ...) as the rule of a function whose first argument is an image."""

    def register(composition: Callable[..., Any]) -> Callable[..., Any]:
        def of_call(result: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
            return composition(as_array(input, result.dtype), *args, **kwargs)

        derivative_of(f"scipy.ndimage.{name}")(by_composition(of_call))
        return composition

    return register


def _axes(x: Any, axes: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axes is None else constant_option("axes", axes), x.ndim)


def _with_border(apply: Callable[[Any, str], Any], x: Any, axes: tuple[int, ...], mode: str, cval: Any) -> Any:
    """Return apply(x, mode), which fills the border with zeros, with what a border of `cval` adds to that."""
    if _PADDINGS[mode] != "constant":
        return apply(x, mode)
    if type(cval) is not Tracer and cval == 0:
        return apply(x, "constant")
    ones = np.ones_like(x, shape=[extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])
    return apply(x, "constant") + weighted(apply(ones, "nearest") - apply(ones, "constant"), cval).astype(x.dtype)


def correlation(x: Any, weights: Any, axes: tuple[int, ...], origins: list[int], mode: str, cval: Any) -> Any:
    """Return `ndimage.correlate` along some axes, without conjugating the weights."""
    weights = as_array(weights, x.dtype)

    def apply(image: Any, mode: str) -> Any:
        for axis, extent, origin in zip(axes, weights.shape, origins):
            before = extent // 2 + origin
            image = padded_along(image, axis, before, extent - 1 - before, _PADDINGS[mode])
        return correlated(image, weights, axes)

    return _with_border(apply, x, axes, mode, cval) if x.size else x


def convolution(x: Any, weights: Any, axes: tuple[int, ...], origins: list[int], mode: str, cval: Any) -> Any:
    """Return `ndimage.convolve` along some axes."""
    weights = as_array(weights)
    mirrored = [extent % 2 - 1 - origin for extent, origin in zip(weights.shape, origins)]
    return correlation(x, np.flip(weights), axes, mirrored, mode, cval)


def _conjugate_correlation(x: Any, weights: Any, *rest: Any) -> Any:
    return correlation(x, as_array(weights).conj(), *rest)


def _along_one_axis(
    apply: Callable[..., Any],
    x: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    return apply(x, weights, _axes(x, axis), [constant_option("origin", origin)], mode, cval)


def _along_axes(
    apply: Callable[..., Any],
    x: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    axes = _axes(x, axes)
    origins = for_each_axis(constant_option("origin", origin), len(axes))
    # SciPy lays the weights along the axes in increasing order, and the origins too if every axis has one.
    origins = origins if len(axes) == x.ndim else [origins[axes.index(axis)] for axis in sorted(axes)]
    reaches = [extent // 2 + abs(origin) for extent, origin in zip(shape_of(weights), origins)]
    if _PADDINGS[mode] == "symmetric" and any(1 < x.shape[n] <= reach // 4 for n, reach in zip(sorted(axes), reaches)):
        # SciPy then reads beyond the image.
        raise NoDerivative(f"with `mode={mode!r}` and weights that reach four times across the image")
    return apply(x, weights, tuple(sorted(axes)), origins, mode, cval)


for _name, _apply in ("correlate", _conjugate_correlation), ("convolve", convolution):
    _filter(_name)(partial(_along_axes, _apply))
    _filter(f"{_name}1d")(partial(_along_one_axis, _apply))


def _stencil(x: Any, taps: tuple[int, int, int], axis: int, mode: str, cval: Any) -> Any:
    return correlation(x, np.array(taps), (axis,), [0], mode, cval)


def _edges(middle: int, x: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    axis, modes = normalize_axis_index(axis, x.ndim), for_each_axis(mode, x.ndim)
    x = _stencil(x, (-1, 0, 1), axis, modes[axis], cval)
    for other in range(x.ndim):
        x = x if other == axis else _stencil(x, (1, middle, 1), other, modes[other], cval)
    return x


_filter("prewitt")(partial(_edges, 1))
_filter("sobel")(partial(_edges, 2))


@_filter("laplace")
def _laplace(x: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Any:
    axes = _axes(x, axes)
    terms = [_stencil(x, (1, -2, 1), axis, own, cval) for axis, own in zip(axes, for_each_axis(mode, len(axes)))]
    return reduce(operator.add, terms) if terms else x


@dataclass(frozen=True)
class _SlidingFilter(LinearOperator):
    """A filter along one axis whose width is known only when it runs. A constant border is zero.

    Its transpose is the mirrored filter, with what that spreads beyond the ends added back where the border came from.
    """

    mode: str
    is_transposed: bool = field(default=False, kw_only=True)

    def window(self, *args: Any, **kwargs: Any) -> tuple[int, int] | None:
        """Return how far the filter reaches before and after a sample. None if SciPy rejects the coefficients."""
        raise NotImplementedError

    def slide(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """Return the filter of (x, mode, is_mirrored, *coefficients)."""
        raise NotImplementedError

    def apply(self, *operands: np.ndarray) -> np.ndarray:
        coefficients, x, (axis,) = [*map(float, operands[:-1])], operands[-1], self.axes
        if not np.isfinite(coefficients).all() or (window := self.window(*coefficients)) is None:
            return np.full_like(x, np.nan)
        if not self.is_transposed or self.mode == "constant":
            return self.slide(x, self.mode, self.is_transposed, *coefficients)
        (before, _), count = window, x.shape[axis]
        spread = np.moveaxis(self.slide(padded_along(x, axis, *window), "constant", True, *coefficients), axis, 0)
        sources = padded_along(np.arange(count), 0, *window, _PADDINGS[self.mode])
        inside = spread[before : before + count]
        for border in slice(before), slice(before + count, None):
            np.add.at(inside, sources[border], spread[border].copy())
        return np.moveaxis(inside, 0, axis)

    def adjoint(self, *operands: Any) -> Any:
        return replace(self, is_transposed=not self.is_transposed)(*operands)


@dataclass(frozen=True)
class _GaussianFilter(_SlidingFilter):
    """A Gaussian filter of (sigma, truncate, x), differentiated `order` times along the axis and `degree` in sigma."""

    order: int
    radius: int | None
    degree: int = 0

    name = "gaussian_filter1d"

    def window(self, sigma: float, truncate: float) -> tuple[int, int] | None:
        radius = int(truncate * sigma + 0.5) if self.radius is None else self.radius
        return (0, 0) if sigma <= _NEGLIGIBLE_SIGMA else (radius, radius) if radius >= 0 else None

    def slide(self, x: np.ndarray, mode: str, is_mirrored: bool, sigma: float, truncate: float) -> np.ndarray:
        if sigma <= _NEGLIGIBLE_SIGMA:
            return np.zeros_like(x) if self.degree else x.copy()
        radius, _ = self.window(sigma, truncate) or (0, 0)
        offsets = np.arange(-radius, radius + 1.0) * (1 if is_mirrored else -1)
        weights = duals.partial_derivative(partial(self._weights, offsets), [0] * self.degree, np.float64(sigma))
        size = abs(weights).max() or 1  # SciPy takes any weights that are small enough for symmetric ones
        filtered = importlib.import_module("scipy.ndimage").correlate1d(x, weights / size, self.axes[0], mode=mode)
        filtered *= size
        return filtered

    def _weights(self, offsets: np.ndarray, sigma: Any) -> Any:
        rate = -1 / (sigma * sigma)
        bell = duals.exp(rate * (offsets * offsets / 2))
        previous, current = 0.0, bell / bell.sum()
        for count in range(self.order):
            previous, current = current, (current * offsets + previous * count) * rate
        return current

    def variation(self, change: Any, y: Any, *operands: Any) -> Any:
        return replace(self, degree=self.degree + 1)(*operands) * as_array(change, y.dtype)


@dataclass(frozen=True)
class _UniformFilter(_SlidingFilter):
    """The moving average of (size, x)."""

    origin: int

    name = "uniform_filter1d"

    def window(self, size: float) -> tuple[int, int] | None:
        before = int(size) // 2 + self.origin
        return (0, 0) if size < 2 else (before, int(size) - 1 - before) if 0 <= before < int(size) else None

    def slide(self, x: np.ndarray, mode: str, is_mirrored: bool, size: float) -> np.ndarray:
        before, after = self.window(size) or (0, 0)
        width = before + after + 1
        origin = (after if is_mirrored else before) - width // 2
        return importlib.import_module("scipy.ndimage").uniform_filter1d(x, width, self.axes[0], None, mode, 0, origin)


def _slid(make: Callable[..., _SlidingFilter], coefficients: list[Any], x: Any, axis: int, mode: str, cval: Any) -> Any:
    axis, coefficients = normalize_axis_index(axis, x.ndim), [as_array(given, float) for given in coefficients]
    return _with_border(lambda y, mode: make((axis - x.ndim,), mode)(*coefficients, y), x, (axis,), mode, cval)


@_filter("gaussian_filter1d")
def _gaussian_1d(
    x: Any,
    sigma: Any,
    axis: int = -1,
    order: Any = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
) -> Any:
    make = partial(_GaussianFilter, order=constant_option("order", order), radius=constant_option("radius", radius))
    return _slid(make, [sigma if radius is None else abs(sigma), truncate], x, axis, mode, cval)


@_filter("gaussian_filter")
def _gaussian(
    x: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    axes = _axes(x, axes)
    for axis, width, count, own, cut in zip(axes, *[for_each_axis(y, len(axes)) for y in (sigma, order, mode, radius)]):
        if type(width) is Tracer or width > _NEGLIGIBLE_SIGMA:
            x = _gaussian_1d(x, np.maximum(width, 0), axis, count, None, own, cval, truncate, radius=cut)
    return x


def _gaussian_derivatives(
    order: int, x: Any, sigma: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, **options: Any
) -> list[Any]:
    """Return the smoothed derivative of some order along each axis."""
    axes = _axes(x, options.pop("axes", None))
    widths = for_each_axis(sigma, len(axes))
    if len(axes) < x.ndim:
        widths = [widths[axes.index(axis)] if axis in axes else 0 for axis in range(x.ndim)]
    return [
        _gaussian(x, widths, [order * (other == axis) for other in range(x.ndim)], None, own, cval, **options)
        for axis, own in zip(axes, for_each_axis(mode, len(axes)))
    ]


@_filter("gaussian_laplace")
def _gaussian_laplace(x: Any, *args: Any, **options: Any) -> Any:
    return reduce(operator.add, _gaussian_derivatives(2, x, *args, **options) or [x])


@_filter("gaussian_gradient_magnitude")
def _gaussian_gradient_magnitude(x: Any, *args: Any, **options: Any) -> Any:
    if x.dtype.kind == "c":
        raise NoDerivative(f"for {x.dtype}")
    if len(_axes(x, options.get("axes"))) < x.ndim:  # SciPy then smooths along the others too
        raise NoDerivative("when `axes` leaves some out")
    slopes = _gaussian_derivatives(1, x, *args, **options)
    return np.linalg.norm(np.stack(slopes), axis=0) if slopes else x


@_filter("uniform_filter1d")
def _uniform_1d(
    x: Any, size: Any, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    make = partial(_UniformFilter, origin=constant_option("origin", origin))
    return _slid(make, [as_array(size).astype(int)], x, axis, mode, cval)


@_filter("uniform_filter")
def _uniform(
    x: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    axes = _axes(x, axes)
    for axis, width, own, shift in zip(axes, *[for_each_axis(y, len(axes)) for y in (size, mode, origin)]):
        x = _uniform_1d(x, width, axis, None, own, cval, shift)
    return x
