"""Batch, layer, group and spectral normalisation."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import as_array
from tracejit.ir import ops
from tracejit.nn.arguments import constant, floating, like, operator_function, updatable, widened


def _with_channels(x: Any) -> Any:
    x = floating("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C, ...), but has shape {x.shape}.")
    return x


def _parameter(name: str, parameter: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Return a parameter with x's dtype, and shaped to broadcast over `axes`."""
    parameter = as_array(parameter, x.dtype)
    kept = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    spread = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    if parameter.shape not in (kept, spread):
        raise ValueError(f"{name} must have shape {kept} for x of shape {x.shape}, but has shape {parameter.shape}.")
    return parameter.reshape(spread)


def _normalized(x: Any, scale: Any, bias: Any, mean: Any, var: Any, eps: Any) -> Any:
    """Normalise x with these statistics.

    Centring first keeps the digits that x * factor - mean * factor would cancel.
    """
    return (x - mean) * (scale / np.sqrt(var + eps)) + bias


@operator_function
def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, var: Any, *, eps: Any = 1e-5) -> Any:
    """Return scale * (x - mean) / sqrt(var + eps) + bias. The four arrays cover x's axes from 1 on: usually (C,)."""
    given = _with_channels(x)
    x = widened(given)
    rank = np.ndim(scale)
    covered = [axis for axis in range(rank) if np.shape(scale)[axis] != 1] if rank == x.ndim else range(1, 1 + rank)
    axes = tuple(axis for axis in range(x.ndim) if axis not in covered)
    named = {"scale": scale, "bias": bias, "mean": mean, "var": var}
    scale, bias, mean, var = (_parameter(name, parameter, x, axes) for name, parameter in named.items())
    return _normalized(x, scale, bias, mean, var, as_array(eps, x.dtype)).astype(given.dtype, copy=False)


@operator_function
def batch_norm_train(
    x: Any, scale: Any, bias: Any, *, eps: Any = 1e-5, axes: Any = None, running: Any = None, momentum: Any = 0.1
) -> tuple[Any, Any, Any]:
    """Normalise by the batch's own statistics over `axes` (all but 1). Returns y, mean and biased variance.

    `running` is a pair of arrays, which move in place by `momentum` towards the mean and the unbiased variance.
    """
    given = _with_channels(x) if axes is None else floating("x", x)
    x = widened(given)
    axes = (0, *range(2, x.ndim)) if axes is None else tuple(sorted(normalize_axis_tuple(axes, x.ndim)))

    def average(values: Any) -> Any:
        return values.mean(axes, keepdims=True)

    def batch_norm_train(x: Any, scale: Any, bias: Any, eps: Any) -> list[Any]:
        mean = average(x)
        # `drift` is the rounding of the mean. Left out of the gradient, a small variance would magnify it.
        var, drift = average(np.square(x - mean)), average(x - mean)
        return [_normalized(x, scale, bias, mean, var, eps), mean, var, drift]

    def tangent(x: Any, scale: Any, bias: Any, eps: Any, *results_and_tangents: Any) -> list[Any]:
        """Return the tangent of batch norm.

        Arranged so that its transpose is one reduction with two results, then one map.
        """
        _, mean, var, drift, dx, dscale, dbias, deps = results_and_tangents
        centred, deviation = x - mean, np.sqrt(var + eps)
        factor = scale / deviation
        dmean = average(dx)
        dvar = 2 * (average(dx * centred) - dmean * drift)
        dfactor = dscale / deviation - (dvar + deps) * (0.5 * factor / (var + eps))
        return [dx * factor + dfactor * centred + (dbias - dmean * factor), dmean, dvar, 0 * dmean]

    parameters = (_parameter("scale", scale, x, axes), _parameter("bias", bias, x, axes), as_array(eps, x.dtype))
    y, mean, var, _ = call_with_tangent(batch_norm_train, tangent, x, *parameters)
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    statistics = [Tracer.holding(ops.reshape(value, kept)) for value in (mean, var)]
    if running is not None:
        _track(running, statistics, x, axes, momentum)
    average_value, variance = (statistic.astype(given.dtype, copy=False) for statistic in statistics)
    return Tracer.holding(ops.cast(y, given.dtype), like(x)), average_value, variance


def _track(running: Any, statistics: list[Any], x: Any, axes: tuple[int, ...], momentum: Any) -> None:
    if not isinstance(running, tuple | list) or len(running) != 2:
        raise TypeError("running must be a pair of arrays: (running mean, running variance).")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum is the weight of the new batch, from 0 to 1, but is {momentum}.")
    count = math.prod(x.shape[axis] for axis in axes)
    factors = {"the running mean": 1, "the running variance": number_of(count) / number_of(max(count - 1, 1))}
    for (name, factor), average, value in zip(factors.items(), running, statistics):
        _parameter(name, updatable(name, average), x, axes)
        latest = constant(value).reshape(average.shape).astype(average.dtype)
        average[...] = (1 - momentum) * average + momentum * factor * latest


def _over_rms(x: Any, axes: tuple[int, ...], eps: Any) -> Any:
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + as_array(eps, x.dtype))


def _standardized(x: Any, axes: tuple[int, ...], eps: Any) -> Any:
    return _over_rms(x - x.mean(axes, keepdims=True), axes, eps)


def _affine(y: Any, scale: Any, bias: Any, axis: int, dtype: np.dtype) -> Any:
    """Return y * scale + bias, given optional vectors that lie along `axis`."""
    others = tuple(each for each in range(y.ndim) if each != axis)
    if scale is not None:
        y = y * _parameter("scale", scale, y, others)
    if bias is not None:
        y = y + _parameter("bias", bias, y, others)
    return y.astype(dtype, copy=False)


def _with_features(x: Any) -> Any:
    x = floating("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., features), but is a scalar.")
    return x


@operator_function
def layer_norm(x: Any, scale: Any = None, bias: Any = None, *, eps: Any = 1e-5) -> Any:
    """Return scale * (x - mean) / sqrt(var + eps) + bias, with the mean and the biased variance of the last axis."""
    x = _with_features(x)
    return _affine(_standardized(widened(x), (-1,), eps), scale, bias, x.ndim - 1, x.dtype)


@operator_function
def rms_norm(x: Any, scale: Any = None, *, eps: Any = 1e-6) -> Any:
    """Return scale * x / sqrt(mean(x ** 2) + eps), with the mean over the last axis."""
    x = _with_features(x)
    return _affine(_over_rms(widened(x), (-1,), eps), scale, None, x.ndim - 1, x.dtype)


@operator_function
def group_norm(x: Any, groups: int, scale: Any = None, bias: Any = None, *, eps: Any = 1e-5) -> Any:
    """Normalise each example over each group of neighbouring channels. `scale` and `bias` have shape (C,)."""
    x, groups = _with_channels(x), operator.index(groups)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels of x, but is {groups}.")
    grouped = widened(x).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    y = _standardized(grouped, tuple(range(2, grouped.ndim)), eps)
    return _affine(y.reshape(x.shape), scale, bias, 1, x.dtype)


@operator_function
def spectral_norm(w: Any, u: Any, *, eps: Any = 1e-12, axis: int = 0, persistent: bool = False) -> Any:
    """Return w over its largest singular value, estimated by one power iteration from u, of length w.shape[axis].

    Gradients flow through the iteration, unless it is `persistent`: then u is advanced in place, as a constant.
    """
    w, start = floating("w", w), updatable("u", u) if persistent else floating("u", u)
    rows = np.moveaxis(widened(w), axis, 0)
    if start.shape not in (rows.shape[:1], (1, rows.shape[0])):
        raise ValueError(f"u must have shape ({len(rows)},) for w of shape {w.shape}, but has shape {start.shape}.")
    matrix = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))

    def unit(z: Any) -> Any:
        z = z / (np.linalg.norm(z) + eps)
        return constant(z) if persistent else z

    right = unit(start.reshape(-1).astype(matrix.dtype) @ matrix)
    image = matrix @ right
    left = unit(image)
    if persistent:
        start[...] = left
    return (w / (left @ image)).astype(w.dtype, copy=False)
