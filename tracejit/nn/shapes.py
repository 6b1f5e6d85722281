"""Operators that rearrange or encode without arithmetic."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracejit.frontend.core.extents import as_extent
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array
from tracejit.nn.arguments import class_numbers, like, operator_function, per_axis, spatial_rank


@operator_function
def reorg(x: Any, stride: Any = 2) -> Any:
    """Fold each block of pixels into channels: out[n, (a * s + b) * C + c, i, j] = x[n, c, s * i + a, s * j + b]."""
    x = as_array(x)
    strides = per_axis("stride", stride, spatial_rank(x))
    if any(map(operator.mod, x.shape[2:], strides)):
        raise ValueError(f"the sides of x, of shape {x.shape}, must be multiples of the stride {strides}.")
    sides = [extent // step for extent, step in zip(x.shape[2:], strides)]
    blocks = x.reshape(*x.shape[:2], *[extent for pair in zip(sides, strides) for extent in pair])
    moved = blocks.transpose(0, *range(3, blocks.ndim, 2), 1, *range(2, blocks.ndim, 2))
    folded = moved.reshape(x.shape[0], x.shape[1] * int(np.prod(strides)), *sides)
    return Tracer.holding(folded.read(), like(x, folded.shape))


@operator_function
def reshape(x: Any, shape: Any) -> Any:
    """Return np.reshape, except that a 0 keeps x's extent at that position, so (0, -1) flattens each example."""
    x, extents = as_array(x), [as_extent(extent) for extent in shape]
    if 0 in extents[x.ndim :]:
        raise ValueError(f"the shape {tuple(extents)} keeps an axis that x, of shape {x.shape}, does not have.")
    return x.reshape([extent or x.shape[axis] for axis, extent in enumerate(extents)])


@operator_function
def one_hot(labels: Any, classes: int, *, dtype: Any = np.float32) -> Any:
    """Return a new last axis, with 1 at each label and 0 elsewhere."""
    labels, classes = as_array(labels), as_extent(classes)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, not {labels.dtype}.")
    if classes < 1:
        raise ValueError(f"classes must be positive, but is {classes}.")
    numbers: Any = Tracer.holding(class_numbers("label", labels, classes))
    return (numbers[..., None] == counting(classes)).astype(dtype)
