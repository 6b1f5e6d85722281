"""Losses. Each gives one value per row, for the caller to sum or average."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, as_result, as_value
from tracejit.ir import ops
from tracejit.nn.activations import log_softmax
from tracejit.nn.arguments import class_numbers, floating, operator_function


@operator_function
def softmax_cross_entropy(logits: Any, targets: Any, *, ignore_index: Any = None) -> Any:
    """Return -sum(targets * log_softmax(logits)) over the classes, which lie along axis 1 (or a vector's only axis).

    `targets` has the logits' shape, or holds a class number for each row. A row whose class number is `ignore_index`
    gives 0 and has no gradient, whatever its logits are.
    """
    logits = floating("logits", logits)
    axis, targets = _class_axis("logits", logits), as_array(targets)
    if ignore_index is None:
        return _surprise(log_softmax(logits, axis), targets, axis)
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    if targets.dtype.kind not in "iu" or targets.shape != rows:
        raise ValueError(
            f"ignore_index needs integer class numbers of shape {rows}, "
            f"but targets is {targets.dtype} of shape {targets.shape}."
        )
    ignored = as_array(targets == ignore_index)
    logarithms = log_softmax(np.where(np.expand_dims(ignored, axis), 0, logits), axis)
    losses = _surprise(logarithms, as_array(np.where(ignored, 0, targets)), axis)
    return np.where(ignored, 0, losses)[()]


@operator_function
def cross_entropy(probabilities: Any, targets: Any) -> Any:
    """Return -sum(targets * log(probabilities)) over the classes, with targets as in `softmax_cross_entropy`."""
    probabilities = floating("probabilities", probabilities)
    return _surprise(np.log(probabilities), as_array(targets), _class_axis("probabilities", probabilities))


@operator_function
def binary_cross_entropy(probabilities: Any, targets: Any) -> Any:
    """Return -(t * log(p) + (1 - t) * log(1 - p)), summed over each row. A term with no weight adds nothing."""
    p = floating("probabilities", probabilities)
    t = _matching(p, targets)
    terms = ops.scale(t.read(), as_array(np.log(p)).read()) + ops.scale((1 - t).read(), as_array(np.log1p(-p)).read())
    return -_row_sums(Tracer.holding(terms))


@operator_function
def l1_loss(x: Any, targets: Any = None) -> Any:
    """Return sum(abs(x - targets)) over each row. Without targets it is the l1 regulariser."""
    return _row_sums(np.abs(_residuals(x, targets)))


@operator_function
def l2_loss(x: Any, targets: Any = None) -> Any:
    """Return sum((x - targets) ** 2) / 2 over each row. Without targets it is the l2 regulariser."""
    return _row_sums(np.square(_residuals(x, targets))) / 2


def _matching(x: Any, targets: Any) -> Any:
    """Return the targets, once their shape is checked.

    Broadcasting (N,) against (N, 1) would give a plausible but meaningless loss.
    """
    targets = as_array(targets, x.dtype)
    if targets.shape not in (x.shape, ()):
        raise ValueError(f"targets must be one number or have the predictions' shape {x.shape}, not {targets.shape}.")
    return np.broadcast_to(targets, x.shape)


def _residuals(x: Any, targets: Any) -> Any:
    x = floating("x", x)
    return x if targets is None else x - _matching(x, targets)


def _row_sums(terms: Any) -> Any:
    return terms.sum(tuple(range(1, terms.ndim)))


def _class_axis(name: str, x: Any) -> int:
    if x.ndim == 0:
        raise ValueError(f"{name} must have shape (N, classes), but is a scalar.")
    return min(1, x.ndim - 1)


def _surprise(log_probabilities: Any, targets: Any, axis: int) -> Any:
    logarithms, shape = log_probabilities.read(), log_probabilities.shape
    total, rows = ops.Reduce("add", (axis,)), shape[:axis] + shape[axis + 1 :]
    if targets.ndim == len(shape) and targets.shape == shape:
        # A class with no weight adds nothing, even if its logit is -inf.
        return as_result(-total(ops.scale(as_value(targets, logarithms.dtype), logarithms)))
    if targets.shape != rows:
        raise ValueError(
            f"targets must have the predictions' shape {shape}, or shape {rows} and hold class numbers, "
            f"but has shape {targets.shape}."
        )
    if targets.dtype.kind not in "iu":
        raise TypeError(f"targets of shape {rows} are class numbers and must be integers, not {targets.dtype}.")
    labels = class_numbers("target", targets, shape[axis])
    chosen = ops.apply("equal", total.positions(shape), total.spread(labels, shape))
    return as_result(-total(ops.where(chosen, logarithms, 0)))
