"""Running results, statistics that skip NaN or take weights, and calculus on samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import creation, reductions, special
from tracejit.frontend.numpy_api.complex_numbers import conjugated
from tracejit.frontend.numpy_api.masks import is_selected, shared
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.shapes import along, flatten, reshape
from tracejit.frontend.operands import as_array, as_mask, is_weak, shape_of, specimen, supported
from tracejit.ir import ops
from tracejit.ir.dtypes import working_dtype

implements = Registry()


def accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None, *, out: Any = None) -> Any:
    a = as_array(array)
    if ufunc not in reductions.COMBINES:
        refuse(f"this `{ufunc.__name__}.accumulate` cannot be compiled. Call it outside the function.")
    dtype = supported(ufunc.accumulate(np.zeros((1,) * a.ndim, a.dtype), axis, dtype).dtype)
    running = ops.Cumulative(reductions.COMBINES[ufunc], normalize_axis_index(axis or 0, a.ndim))
    value = ops.cast(running(ops.widen(ops.cast(a.read(), dtype))), dtype)
    return reductions.delivered(Tracer.holding(value, strides.compact(a.shape, a.element_strides)), out)


def _running(ufunc: np.ufunc, prepare: Callable[[Any], Any] = as_array) -> Callable[..., Any]:
    def implementation(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        a = prepare(a)
        return accumulate(ufunc, flatten(a) if axis is None or a.ndim == 0 else a, axis or 0, dtype)

    return implementation


def _running_from(ufunc: Any) -> Callable[..., Any]:
    def implementation(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        x = np.atleast_1d(as_array(x))
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        result, axis = accumulate(ufunc, x, axis or 0, dtype), normalize_axis_index(axis or 0, x.ndim)
        widths = [(int(other == axis), 0) for other in range(x.ndim)]
        return np.pad(result, widths, constant_values=ufunc.identity) if include_initial else result

    return implementation


def _without_nan(a: Any, number: float) -> Any:
    a = as_array(a)
    return a if a.dtype.kind in "biu" else np.where(np.isnan(a), number, a).astype(a.dtype, copy=False)


implements(np.cumsum)(_running(np.add))
implements(np.cumprod)(_running(np.multiply))
implements(np.nancumsum)(_running(np.add, lambda a: _without_nan(a, 0)))
implements(np.nancumprod)(_running(np.multiply, lambda a: _without_nan(a, 1)))
implements(np.cumulative_sum)(_running_from(np.add))
implements(np.cumulative_prod)(_running_from(np.multiply))
implements(np.nansum)(lambda a, axis=None, dtype=None, **options: np.sum(_without_nan(a, 0), axis, dtype, **options))
implements(np.nanprod)(lambda a, axis=None, dtype=None, **options: np.prod(_without_nan(a, 1), axis, dtype, **options))


def _present(a: Any, where: Any) -> Any:
    return ~np.isnan(a) if where is True else ~np.isnan(a) & as_mask(where)


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=_present(as_array(a), where))


def _spread_without_nan(statistic: Callable[..., Any]) -> Callable[..., Any]:
    def implementation(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
    ) -> Any:
        a = as_array(a)
        present = as_array(_present(a, where))
        result = statistic(_without_nan(a, 0), axis, dtype, ddof=ddof, keepdims=keepdims, where=present)
        if a.dtype.kind in "biu":
            return result
        return np.where(np.sum(present, axis, keepdims=keepdims) > ddof, result, math.nan)[()]

    return implementation


implements(np.nanvar)(_spread_without_nan(np.var))
implements(np.nanstd)(_spread_without_nan(np.std))


def _extreme_without_nan(extreme: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def implementation(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        a = as_array(a)
        result = extreme(_without_nan(a, worst), axis, keepdims=keepdims)
        if a.dtype.kind in "biu":
            return result
        return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), math.nan, result).astype(a.dtype)[()]

    return implementation


def _position_without_nan(position: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def implementation(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        a = as_array(a)
        found = position(_without_nan(a, worst), axis, keepdims=keepdims)
        missing = as_array(np.all(np.isnan(a), axis)).read()
        current_trace().check(missing, missing, ValueError, "All-NaN slice encountered")
        return found

    return implementation


nanmax = implements(np.nanmax)(_extreme_without_nan(np.max, -math.inf))
nanmin = implements(np.nanmin)(_extreme_without_nan(np.min, math.inf))
implements(np.nanargmax)(_position_without_nan(np.argmax, -math.inf))
implements(np.nanargmin)(_position_without_nan(np.argmin, math.inf))


def _log_sum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a, np.logaddexp.resolve_dtypes((as_array(a).dtype,) * 2 + (None,))[-1])
    if a.ndim == 0:
        refuse("`logaddexp.reduce` of a scalar cannot be compiled.")
    return special.logsumexp(as_array(a, working_dtype(a.dtype)), axis, keepdims=keepdims).astype(a.dtype)


_COMPOSED: dict[Any, Callable[..., Any]] = {np.fmax: nanmax, np.fmin: nanmin, np.logaddexp: _log_sum}


def reduce(ufunc: Any, a: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    if ufunc in _COMPOSED and dtype is None and options.keys() <= {"keepdims"}:
        return _COMPOSED[ufunc](a, axis, **options)
    return reductions.reduce(ufunc, a, axis, dtype, **options)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        return (
            (mean, creation.full(mean.shape, number_of(a.size) / number_of(max(mean.size, 1)), mean.dtype)[()])
            if returned
            else mean
        )
    weights = as_array(weights)
    are_selected_alike = (
        is_selected(a) and is_selected(weights) and a.ndim == weights.ndim == 1 and shared([a, weights])
    )
    if not are_selected_alike and weights.shape != a.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        axes = normalize_axis_tuple(axis, a.ndim)
        if weights.shape != ops.permute(a.shape, axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        shape = [extent if other in axes else 1 for other, extent in enumerate(a.shape)]
        weights = reshape(np.transpose(weights, ops.inverse(axes)), shape)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind in "biu"))
    total = np.sum(weights, axis, dtype, keepdims=keepdims)
    vanishes = as_array(total == 0).read()
    current_trace().check(vanishes, vanishes, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    mean = np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total
    return (mean, creation.full(mean.shape, total, dtype)[()]) if returned else mean


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [as_array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError("an argument of `cov` has more than 2 dimensions")
    if not all(x.size for x in given) or (not rowvar and any(x.ndim == 2 and x.shape[0] == 1 for x in given)):
        refuse("`cov` of fewer than two observations cannot be compiled.")
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    dtype = np.result_type(*[x.dtype for x in given], np.float64) if dtype is None else dtype
    rows = np.concatenate([np.atleast_2d(as_array(x if rowvar else x.T, dtype)) for x in given])
    lost = int(not bias) if ddof is None else int(ddof)
    if fweights is not None or aweights is not None:
        return _weighted_covariance(rows, lost, fweights, aweights)
    freedom = number_of(rows.shape[1] - lost)
    centred = rows - np.mean(rows, 1, keepdims=True)
    return np.squeeze(centred @ conjugated(centred.T) * (1 / freedom if freedom > 0 else math.inf))


def _weighted_covariance(rows: Any, lost: int, fweights: Any, aweights: Any) -> Any:
    counts, trust = (
        creation.full(rows.shape[1], 1.0) if x is None else as_array(x, float) for x in (fweights, aweights)
    )
    if not counts.shape == trust.shape == rows.shape[1:] or rows.dtype not in (np.float64, np.complex128):
        refuse("this form of `cov` cannot be compiled.")
    for wrong, kind, message in (
        (counts != np.round(counts), TypeError, "fweights must be integer"),
        (counts < 0, ValueError, "fweights cannot be negative"),
        (trust < 0, ValueError, "aweights cannot be negative"),
    ):
        current_trace().check(value := as_array(wrong).read(), value, kind, message)
    weights = counts * trust
    mean, total = average(rows, 1, weights, keepdims=True), weights.sum()
    freedom, centred = total - lost * (weights * trust).sum() / total if lost else total, rows - mean
    return np.squeeze(centred @ conjugated((centred * weights).T) * (1 / np.maximum(freedom, 0.0)))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.dtype.kind == "c":
        refuse("`corrcoef` of complex numbers cannot be compiled.")
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    place = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = as_array(x)
        dx = reshape(np.diff(x), (-1, *[1] * (y.ndim - 1 - place))) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(np.multiply(dx, along(y, place, np.s_[1:]) + along(y, place, np.s_[:-1])) / 2.0, axis)


@implements(np.ediff1d)
def ediff1d(ary: Any) -> Any:
    flat = flatten(ary)
    return flat[1:] - flat[:-1]


def _parabola_slope(values: list[Any], near: Any, far: Any, at: int) -> Any:
    """Return the slope of the parabola through three points, `near` and then `far` apart, at the point numbered
    `at`.
    """
    first, second, third = values
    before, after = (second - first) / near, (third - second) / far
    return before + (after - before) * ((-near, near, near + 2 * far)[at] / (near + far))


def _slopes(f: Any, axis: int, spacing: Any, order: int) -> Any:
    """Return the slopes of samples along an axis.

    `spacing` is a scalar, or the gaps between the samples. The ends are selected, so that it all fuses.
    """
    count, trailing = f.shape[axis], (None,) * (f.ndim - 1 - axis)

    def run(start: int, length: int = 1) -> Any:
        return along(f, axis, slice(start, start + length))

    if np.ndim(specimen(spacing)):
        near, far = spacing[:-1, *trailing], spacing[1:, *trailing]
        middle = _parabola_slope([run(start, count - 2) for start in range(3)], near, far, 1)
        gaps = [spacing[position] for position in (0, order - 1, -order, -1)]
    else:
        middle, gaps = (run(2, count - 2) - run(0, count - 2)) / (2.0 * spacing), [spacing] * 4
    if order == 1:
        first, last = (run(1) - run(0)) / gaps[0], (run(count - 1) - run(count - 2)) / gaps[3]
    else:
        first = _parabola_slope([run(start) for start in range(3)], gaps[0], gaps[1], 0)
        last = _parabola_slope([run(count - 3 + start) for start in range(3)], gaps[2], gaps[3], 2)
    position, padded = counting(count)[:, *trailing], np.pad(middle, [(int(n == axis),) * 2 for n in range(f.ndim)])
    slopes = np.empty_like(f)
    slopes[...] = np.where(position == 0, first, np.where(position == count - 1, last, padded))
    return slopes


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    if f.dtype == bool or f.ndim == 0:
        refuse("`gradient` of booleans or of a scalar cannot be compiled.")
    f, axes = _inexact(f), normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    spacings = [x if is_weak(x) else _inexact(as_array(x)) for x in varargs or [1.0]]
    spacings *= len(axes) if len(spacings) == 1 and not np.ndim(specimen(spacings[0])) else 1
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    results, order = [], 1 if edge_order == 1 else 2
    for place, spacing in zip(axes, spacings):
        if shape_of(spacing) not in ((), (f.shape[place],)):
            raise ValueError("distances must be scalars, or match the length of the corresponding dimension")
        if f.shape[place] <= order:
            raise ValueError("Shape of array too small to calculate a numerical gradient")
        gaps = np.diff(spacing) if np.ndim(specimen(spacing)) else spacing
        results.append(_slopes(f, place, gaps, order))
    return results[0] if len(results) == 1 else tuple(results)


def _inexact(a: Any) -> Any:
    return as_array(a, float) if a.dtype.kind in "iu" else a


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):
        refuse("`polyval` at a polynomial cannot be compiled.")
    x = as_array(x)
    total = np.zeros_like(x)
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total
