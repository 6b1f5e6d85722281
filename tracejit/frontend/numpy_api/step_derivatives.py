"""The derivatives of library steps that sort, select and interpolate. `library.tangents` has the form of a rule."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit import migrations
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import NoDerivative, require_options
from tracejit.frontend.numpy_api.derivatives import gathered
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, shape_of
from tracejit.ir.graph import INT64, Shape

derivative_of = Registry()


def _in_order(change: Any, a: Any, axis: Any) -> tuple[Any, Shape]:
    """Return `change`, in the order that sorts `a` along `axis` (which may be several), as columns; and the
    other axes.
    """
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    others = tuple(extent for number, extent in enumerate(a.shape) if number not in axes)
    shape = math.prod(a.shape[number] for number in axes), math.prod(others)
    a, change = (np.moveaxis(x, axes, range(len(axes))).reshape(shape) for x in (a, change))
    return gathered(change, np.argsort(a, 0, kind="stable"), counting(shape[1])), others


@derivative_of(np.sort)
def _sort(result: Any, d: Any, a: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    require_options(options, descending=(None, False))
    columns, others = _in_order(d(a), as_array(a), axis)
    return np.moveaxis(columns.reshape(columns.shape[0], *others), 0, axis or 0)


@derivative_of(np.partition)
def _partition(result: Any, d: Any, a: Any, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    """Return the tangent of `np.partition`.

    The order within each part is the library's own, so elements are matched by their ranks.
    """
    columns, others = _in_order(d(a), as_array(a), axis)
    lines = np.moveaxis(result, axis or 0, 0).reshape(columns.shape)
    ranks = np.argsort(np.argsort(lines, 0, kind="stable"), 0)
    return np.moveaxis(
        gathered(columns, ranks, counting(ranks.shape[1])).reshape(ranks.shape[0], *others), 0, axis or 0
    )


@derivative_of(np.median)
def _median(result: Any, d: Any, a: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    columns, _ = _in_order(d(a), as_array(a), axis)
    if not (count := columns.shape[0]):
        return columns.mean(0).reshape(result.shape)
    return (columns[(count - 1) // 2] * 0.5 + columns[count // 2] * 0.5).reshape(result.shape)


def _quantile(whole: int, result: Any, d: Any, a: Any, q: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    given = dict(zip(("out", "overwrite_input", "method"), args), **options)
    require_options(given, method=("linear",), weights=(None,))
    ordered, change = (_in_order(x, as_array(a), axis)[0] for x in (as_array(a), d(a)))
    last = ordered.shape[0] - 1
    place, moved = (x.reshape(-1, 1) * (as_array(last, float) / whole) for x in (as_array(q, float), d(q)))
    below = np.clip(np.floor(place), 0, max(last - 1, 0)).astype(INT64)
    (low, high), (dlow, dhigh) = ([gathered(x, below[:, 0] + n) for n in (0, min(last, 1))] for x in (ordered, change))
    return (dlow + (place - below) * (dhigh - dlow) + moved * (high - low)).reshape(result.shape)


derivative_of(np.quantile)(partial(_quantile, 1))
derivative_of(np.percentile)(partial(_quantile, 100))


@derivative_of(np.interp)
def _interp(result: Any, d: Any, x: Any, xp: Any, fp: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("left", "right", "period"), args), **options)
    require_options(given, left=(None,), right=(None,), period=(None,))
    if shape_of(xp)[0] < 2:
        raise NoDerivative("for a single point")
    (dx, dxp, dfp), (x, xp, fp) = map(d, (x, xp, fp)), (as_array(x, float), as_array(xp, float), as_array(fp))
    after = np.clip(np.searchsorted(xp, x, side="right"), 1, xp.shape[0] - 1)
    (x0, x1), (f0, f1), (dx0, dx1), (df0, df1) = ([gathered(y, after - n) for n in (1, 0)] for y in (xp, fp, dxp, dfp))
    inside = (x >= x0) & (x <= x1) & (x1 > x0)
    width = np.where(inside, x1 - x0, 1)
    share = np.where(inside, (x - x0) / width, x >= x1)
    return df0 + share * (df1 - df0) + np.where(inside, (f1 - f0) / width, 0) * (dx - dx0 - share * (dx1 - dx0))


__getattr__ = migrations.finder(__name__)
