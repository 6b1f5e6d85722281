"""Losses."""

from __future__ import annotations

from typing import Any

from tracejit.frontend.operands import as_array, as_result, as_value
from tracejit.frontend.trace import current_trace
from tracejit.ir import ops
from tracejit.ir.graph import INT64
from tracejit.nn.activations import log_softmax
from tracejit.nn.arguments import floating, operator_function


@operator_function
def softmax_cross_entropy(logits: Any, targets: Any) -> Any:
    """-sum(targets * log_softmax(logits)) over the classes, which lie along axis 1 (or a vector's only axis).

    `targets` has the logits' shape, or holds a class number for each row.
    """
    logits, targets = floating("logits", logits), as_array(targets)
    if logits.ndim == 0:
        raise ValueError("logits must have shape (N, classes), but is a scalar.")
    axis = min(1, logits.ndim - 1)
    classes, total = logits.shape[axis], ops.Reduce("add", (axis,))
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    logarithms = log_softmax(logits, axis).read()
    if targets.shape == logits.shape:
        # A class with no weight adds nothing, even if its logit is -inf.
        return as_result(-total(ops.scale(as_value(targets, logits.dtype), logarithms)))
    if targets.shape != rows:
        raise ValueError(
            f"targets must have the logits' shape {logits.shape}, or shape {rows} and hold class numbers, "
            f"but has shape {targets.shape}."
        )
    if targets.dtype.kind not in "iu":
        raise TypeError(f"targets of shape {rows} are class numbers and must be integers, not {targets.dtype}.")
    labels = as_value(targets, INT64)
    message = f"target {{}} is out of bounds for {classes} classes"
    current_trace().check((labels < 0) | (labels >= classes), labels, IndexError, message)
    chosen = ops.apply("equal", total.positions(logits.shape), total.spread(labels, logits.shape))
    return as_result(-total(ops.where(chosen, logarithms, 0)))
