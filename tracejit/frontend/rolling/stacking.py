"""The NumPy functions that can be given a list's items as one array, with a row for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.frontend.numpy_api.creation import array
from tracejit.frontend.rolling.patterns import Irregular

# Each begins by making an array of so many of its leading arguments.
_CONVERTING = {
    1: "array asarray asanyarray ascontiguousarray atleast_1d atleast_2d copy transpose reshape ravel squeeze flip "
    "sum prod mean average std var median percentile quantile min max amin amax ptp argmin argmax any all "
    "nansum nanmean nanstd nanmin nanmax cumsum cumprod diff sort argsort unique count_nonzero histogram bincount "
    "clip round cov shape size ndim",
    2: "dot outer convolve correlate corrcoef polyfit allclose isclose append searchsorted",
    3: "interp where",
}
_LEADING = {getattr(np, name): count for count, names in _CONVERTING.items() for name in names.split()}
_MAKERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)


def _stack(rows: Any, axis: int = 0) -> Any:
    return array(np.moveaxis(rows, 0, axis), order="C")


def _concatenate(rows: Any, axis: int | None = 0) -> Any:
    if axis is None:
        return rows.flatten()
    if rows.ndim < 2:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis, (count, *shape) = normalize_axis_index(axis, rows.ndim - 1), rows.shape
    shape[axis] *= count
    return array(np.moveaxis(rows, 0, axis).reshape(shape), order="C")


_JOINING: dict[Any, Callable[..., Any]] = {
    np.stack: _stack,
    np.concatenate: _concatenate,
    np.vstack: lambda rows: _concatenate(rows[(slice(None), *[None] * (3 - rows.ndim))]),
    np.hstack: lambda rows: _concatenate(rows, 1 if rows.ndim > 2 else None),
    np.column_stack: lambda rows: (
        _concatenate(rows, 1) if rows.ndim > 2 else _stack(rows.reshape(rows.shape[0], -1), 1)
    ),
}


def takes_as_array(function: Any, place: int) -> bool:
    """Return whether a list at this place among a function's arguments can be given as an array."""
    if isinstance(function, np.ufunc):
        return place < function.nin
    return place < (1 if function in _JOINING or function is np.linalg.norm else _LEADING.get(function, 0))


def called_with_array(function: Any, args: tuple, kwargs: dict, call: Callable[..., Any], is_dense: bool) -> Any:
    """Return what a function gives for a list, whose place in `args` an array has taken. `call` calls the function.

    Raise `Irregular` if that may differ. `is_dense` says whether the list's own arrays are row-major.
    """
    if function in _JOINING:
        has_axis = function in (np.stack, np.concatenate)
        if kwargs.keys() - {"axis"} or len(args) + len(kwargs) > 1 + has_axis or not (is_dense or args[0].ndim < 3):
            raise Irregular("is joined in another layout or dtype")
        return _JOINING[function](*args, **kwargs)
    if function in _MAKERS:
        dtype = args[1] if args[1:] else kwargs.get("dtype")
        # A list's numbers are converted one by one, and that may raise.
        is_plain = (
            dtype is None or np.can_cast(args[0].dtype, dtype) or np.dtype(dtype).kind == args[0].dtype.kind == "f"
        )
        if not is_plain or kwargs.get("copy") is False:
            raise Irregular("is converted to another dtype")
    return call(*args, **kwargs)
