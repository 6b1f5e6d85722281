"""The rules of `scipy.integrate` that integrate samples, traced so that they fuse.

A call that SciPy would reject is refused here, and so reaches SciPy, which raises.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.numpy_api.derivatives import by_composition
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.signals.linear_operators import padded_along
from tracejit.frontend.operands import as_array, as_operand, shape_of, specimen, traced_within
from tracejit.ir.dtypes import is_half

implements, derivative_of = Registry(), Registry()


def _require(condition: bool) -> None:
    if not condition:
        refuse("this form of integration over samples cannot be compiled. Call it outside the function.")


def _samples(y: Any, axis: int, least: int) -> Any:
    """Return the samples with their axis last."""
    y = as_array(y)
    _require(-y.ndim <= axis < y.ndim and y.dtype != bool and not is_half(y.dtype) and y.shape[axis] >= least)
    return np.moveaxis(y, axis, -1)


def _gaps(x: Any, y: Any, axis: int) -> Any:
    """Return the gaps between the points `x` along the last axis, for samples whose axis has been moved there."""
    x = as_array(x)
    _require(x.ndim in (1, y.ndim) and x.dtype.kind in "iuf" and not is_half(x.dtype))
    x = x if x.ndim == 1 else np.moveaxis(x, axis, -1)
    _require(x.shape[-1] == y.shape[-1])
    return x[..., 1:] - x[..., :-1]


def _areas(y: Any, x: Any, dx: Any, axis: int) -> Any:
    """Return the areas of the trapezoids along the last axis."""
    if x is None and (rank := len(shape_of(dx))):
        _require(rank <= y.ndim)
        dx = np.moveaxis(as_array(dx)[(None,) * (y.ndim - rank)], axis, -1)
    return (as_operand(dx) if x is None else _gaps(x, y, axis)) * (y[..., 1:] + y[..., :-1]) / 2.0


@implements("scipy.integrate.trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = _samples(y, axis, 0)
    if x is not None and 1 < (x := as_array(x)).ndim < y.ndim:
        x = x[(None,) * (y.ndim - x.ndim)]
    areas, dtype = _areas(y, x, dx, axis), y.dtype if y.dtype.kind in "fc" else np.dtype(float)
    _require(areas.dtype.kind == dtype.kind)
    return np.sum(areas, -1, dtype)


@implements("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    _require(initial is None or (np.isscalar(initial) and initial == 0))
    totals = np.moveaxis(np.cumsum(_areas(_samples(y, axis, 1), x, dx, axis), -1), -1, axis)
    return totals if initial is None else padded_along(totals, axis, 1, 0)


def _quotient(a: Any, b: Any) -> Any:
    """Return a / b, or 0 where points coincide."""
    return np.where(b != 0, a / b, 0)


def _is_single(*arrays: Any) -> bool:
    return any(x is not None and as_array(x).dtype in (np.float32, np.complex64) for x in arrays)


@implements("scipy.integrate.simpson")
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    _require(not _is_single(y, x, dx))  # whose result has another dtype in each release of SciPy
    y = _samples(y, axis, 1)
    _require(x is not None or (not shape_of(dx) and not np.iscomplexobj(specimen(dx))))
    gaps, count = None if x is None else _gaps(x, y, axis), y.shape[-1]
    if count == 2:
        return 0.5 * (as_operand(dx) if gaps is None else gaps[..., 0][()]) * (y[..., 1][()] + y[..., 0][()])
    end = 2 * ((count - 1) // 2)
    first, middle, last = (y[..., start : start + end : 2] for start in range(3))
    if gaps is None:
        total = np.sum(first + 4.0 * middle + last, -1)
        total, near = total * (as_operand(dx) / 3.0), as_array(dx, float)
        far = near
    else:
        gaps = as_array(gaps, float)
        left, right = gaps[..., 0:end:2], gaps[..., 1:end:2]
        width, ratio = left + right, _quotient(left, right)
        inner = first * (2 - _quotient(1, ratio)) + middle * (width * _quotient(width, left * right))
        total = np.sum(width / 6 * (inner + last * (2 - ratio)), -1)
    if count % 2:
        return total
    # The interval that is left over lies under the parabola through the last three samples.
    if gaps is not None:
        far, near = gaps[..., -2], gaps[..., -1]
    rest = (
        _quotient(near * (2 * near + 3 * far), 6 * (near + far)) * y[..., -1]
        + _quotient(near * (near + 3 * far), 6 * far) * y[..., -2]
        - _quotient(near**3, 6 * far * (near + far)) * y[..., -3]
    )
    return total + rest


def _under_parabola(near: Any, far: Any, first: Any, second: Any, third: Any) -> Any:
    """Return the integral over the gap `near` of the parabola through three samples that are `near` and `far` apart."""
    share = near / (near + far)
    bend = share * (near / far)
    return near / 6 * ((3 - share) * first + (3 + bend + share) * second - bend * third)


def _floating(x: Any) -> Any:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else as_array(x, float)


def _per_line(option: Any, y: Any, axis: int) -> Any:
    """Return a scalar, or an array with one element for each line of samples, along the last axis."""
    option = _floating(option)
    _require(option.ndim in (0, y.ndim))
    option = np.moveaxis(option, axis, -1) if option.ndim else option
    _require(not option.ndim or option.shape == (*y.shape[:-1], 1))
    return np.broadcast_to(option, (*y.shape[:-1], 1))


@implements("scipy.integrate.cumulative_simpson")
def cumulative_simpson(y: Any, *, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    y = _samples(_floating(y), axis, 1)
    if (count := y.shape[-1]) < 3:
        areas = _areas(y, x, dx, axis)
    else:
        if x is None:
            gaps = np.broadcast_to(_per_line(dx, y, axis), (*y.shape[:-1], count - 1))
        else:
            gaps = _gaps(_floating(x), y, axis)
            _require(gaps.ndim == 1 or gaps.shape[:-1] == y.shape[:-1])
            is_unordered = (gaps <= 0).read()
            current_trace().check(is_unordered, is_unordered, ValueError, "Input x must be strictly increasing.")
        left, right = (1.0, 1.0) if x is None else (gaps[..., :-1], gaps[..., 1:])
        samples = y[..., :-2], y[..., 1:-1], y[..., 2:]
        ahead = padded_along(_under_parabola(left, right, *samples), -1, 0, 1)
        behind = padded_along(_under_parabola(right, left, *samples[::-1]), -1, 1, 0)
        # Each pair of gaps shares a parabola, and a last one that is left over takes that of the samples before it.
        places = counting(count - 1)
        areas = np.where((places % 2 == 0) & (places[::-1] > 0), ahead, behind)
        areas = areas * gaps if x is None else areas
    totals = np.cumsum(areas if count < 3 else areas.copy(), -1)
    if initial is not None:
        start = _per_line(initial, y, axis)
        _require(np.can_cast(start.dtype, totals.dtype, "same_kind"))
        totals = np.concatenate([start, (totals + start).astype(totals.dtype)], -1)
    return np.moveaxis(totals, -1, axis)


@implements("scipy.integrate.romb")
def romb(y: Any, dx: Any = 1.0, axis: int = -1, show: Any = False) -> Any:
    y = _samples(y, axis, 2)
    step = int(y.shape[-1]) - 1
    _require(not show and not step & (step - 1))
    width = step * as_array(dx, float)
    row = [(y[..., 0] + y[..., -1]) / 2.0 * width]
    while step > 1:
        earlier, row = row, [0.5 * (row[0] + width * np.sum(y[..., step // 2 :: step], -1))]
        for order, coarse in enumerate(earlier, 1):
            row.append(row[-1] + (row[-1] - coarse) / (4.0**order - 1))
        step, width = step // 2, width / 2
    return row[-1]


@derivative_of("scipy.integrate.simpson")
@by_composition
def _simpson_in_double(result: Any, y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    if not _is_single(y, x, dx):
        _left_to_scipy(result, None, y, x, dx)
    y, x, dx = (None if a is None else as_array(a) * np.float64(1) for a in (y, x, dx))
    return simpson(y, x, dx=dx, axis=axis)


@derivative_of(*[name for name in implements if not str(name).endswith(".simpson")])
def _left_to_scipy(result: Any, d: Any, *args: Any, **options: Any) -> Any:
    dtypes = sorted({str(x.dtype) for x in traced_within([args, options]) if type(x) is Tracer})
    raise NoDerivative("with `show`" if options.get("show") else f"for these arguments of {' and '.join(dtypes)}")
