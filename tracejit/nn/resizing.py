"""Resizing of images, signals and volumes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array
from tracejit.nn.arguments import floating, operator_function, per_axis, spatial_rank, widened


def _interpolated(x: Any, axis: int, count: int, align_corners: bool) -> Any:
    """Return x, sampled linearly at `count` places along an axis. The places are exact fractions of integers."""
    old, new, cells = number_of(x.shape[axis]), number_of(count), counting(count)
    if align_corners:
        places, unit = cells * (old - 1), np.maximum(new - 1, 1)
    else:
        places, unit = np.clip((2 * cells + 1) * old - new, 0, 2 * new * (old - 1)), 2 * new
    weights = (places % unit / unit).astype(x.dtype).reshape(count, *[1] * (x.ndim - 1 - axis))
    before, after = np.take(x, places // unit, axis), np.take(x, -(-places // unit), axis)
    return np.where(weights == 0, before, (1 - weights) * before + weights * after)


@operator_function
def resize(x: Any, size: Any, *, mode: str = "nearest", align_corners: bool = False) -> Any:
    """Return x with these spatial sides, from the "nearest" cell at or before each place, or by "linear" interpolation.

    With `align_corners` the centres of the corner cells stay where they are, and otherwise their outer edges do.
    """
    if mode not in ("nearest", "linear"):
        raise ValueError(f"mode must be 'nearest' or 'linear', for any number of axes, not {mode!r}.")
    if align_corners and mode == "nearest":
        raise ValueError("align_corners needs mode='linear'.")
    x = as_array(x) if mode == "nearest" else floating("x", x)
    sides = per_axis("size", size, spatial_rank(x), may_be_symbolic=True)
    if 0 in x.shape[2:]:
        raise ValueError(f"x, of shape {x.shape}, has no cells to resize.")
    y = x if mode == "nearest" else widened(x)
    for axis, count in enumerate(sides, 2):
        if mode == "nearest":
            y = np.take(y, counting(count) * number_of(x.shape[axis]) // number_of(count), axis)
        else:
            y = _interpolated(y, axis, count, align_corners)
    return y.astype(x.dtype, copy=False)
