"""Gathers, scatters, sorts and padding along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.interop.operators.values import array, full, positions
from tracejit.ir.dtypes import is_float
from tracejit.ir.sizes import maximum

COMBINING = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def along(x: Any, axis: int, item: Any) -> tuple[Any, ...]:
    """Return the subscript that applies `item` to one axis."""
    return (*[slice(None)] * normalize_axis_index(axis, x.ndim), item, ...)


def element_subscript(x: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    """Return the subscript that takes `indices` along one axis, and each index's own position along the others."""
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} need as many axes as the data, of shape {x.shape}.")
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(indices if place == axis else positions(indices.shape, place) for place in range(x.ndim))


def scattered(x: Any, subscript: Any, updates: Any, combine: str | None = None) -> Any:
    """Return a copy of x with the updates stored in it, or combined with what is there."""
    result = x.copy("K")
    if combine is None:
        result[subscript] = updates
    elif combine == "mean":
        wide, divide = (np.float64, np.divide) if is_float(x.dtype) else (np.int64, np.floor_divide)
        counts = scattered(full(x.shape, 1, wide), subscript, 1, "add")
        return array(divide(scattered(array(x, wide), subscript, array(updates, wide), "add"), counts), x.dtype)
    else:
        COMBINING[combine].at(result, subscript, updates)
    return result


def order(x: Any, axis: int, descending: bool) -> Any:
    """Return the positions that sort x. Equal elements keep their order, and NaN counts as the largest."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    last = array(x.shape[axis] - 1)
    return last - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def top_k(x: Any, count: int, axis: int, largest: bool) -> tuple[Any, Any]:
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"{count} elements cannot be chosen from an axis of {x.shape[axis]}.")
    indices = order(x, axis, largest)[along(x, axis, slice(count))]
    return np.take_along_axis(x, indices, axis), indices


def pad(x: Any, pairs: Sequence[tuple[int, int]], mode: str = "constant", value: Any = 0) -> Any:
    """Return x with cells added before and after each axis, or removed where a number is negative."""
    if any(side < 0 for pair in pairs for side in pair):
        added = [(maximum(before, 0), maximum(after, 0)) for before, after in pairs]
        if mode == "constant":  # which may remove more than x has
            x, added = pad(x, added, mode, value), []
        x = x[tuple(slice(maximum(-a, 0), n - maximum(-b, 0)) for (a, b), n in zip(pairs, x.shape, strict=True))]
        pairs = added
    if not pairs:
        return x
    if mode != "constant":
        return np.pad(x, pairs, mode)  # type: ignore[call-overload]
    if (value := array(value, x.dtype).reshape(())).known:
        return np.pad(x, pairs, constant_values=value.concrete("padding").item())
    return np.where(np.pad(full(x.shape, True, bool), pairs), np.pad(x, pairs), value)


def lowest(dtype: np.dtype) -> Any:
    return -np.inf if is_float(dtype) else np.iinfo(dtype).min
