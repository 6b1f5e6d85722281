"""Library steps that are linear in their last operand, and are differentiated by their adjoints."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array
from tracejit.ir.graph import Node, Value
from tracejit.ir.ops.library import Library, Routine, Tangents


@dataclass(frozen=True)
class LinearOperator(Routine):
    """A linear map along some `axes` of an array, which keeps its shape and dtype. Call it with (*coefficients, x).

    A subclass gives the map in NumPy or SciPy, and its adjoint and its variation with a coefficient as traced code.
    Those are written with linear operators again, so any order of derivative can be taken.
    """

    axes: tuple[int, ...]  # counted from the end, so that a batch may add others in front

    name: ClassVar[str]

    def apply(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """Return the map of the last operand, which is not empty."""
        raise NotImplementedError

    def adjoint(self, *args: Any, **kwargs: Any) -> Any:
        """Return the transposed map of the last operand. Complex coefficients are not conjugated."""
        raise NotImplementedError

    def variation(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result's tangent, given the tangent of the first coefficient, the result and the operands.

        The map is piecewise constant in any other coefficient.
        """
        raise NotImplementedError

    def __call__(self, *operands: Any) -> Any:
        values = [as_array(x).read() for x in operands]
        stacked = len(values[-1].shape) + min(self.axes)
        return Tracer.holding(Library(self.name, self, (values[-1].type,), _tangent, _transposed, stacked)(*values))

    def run(self, *operands: np.ndarray) -> np.ndarray:
        x = operands[-1]
        with np.errstate(all="ignore"):
            return np.asarray(self.apply(*operands), x.dtype) if x.size else np.empty_like(x)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        return None if any(is_batched[:-1]) else self.run


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    op: Any = node.op
    terms = [] if tangents[-1] is None else [op(*node.inputs[:-1], tangents[-1])]
    if len(tangents) > 1 and tangents[0] is not None:
        terms.append(op.routine.variation(*map(Tracer.holding, (tangents[0], *node.outputs, *node.inputs))).read())
    return [reduce(operator.add, terms) if terms else None]


def _transposed(node: Node, cotangent: Value, position: int) -> Value:
    op: Any = node.op
    assert position == len(node.inputs) - 1
    return op.routine.adjoint(*map(Tracer.holding, (*node.inputs[:-1], cotangent))).read()


def on_axis(line: Any, axis: int, rank: int) -> Any:
    """Return a vector with the shape that lays it along an axis of an array with `rank` axes."""
    return line[(slice(None), *[None] * (rank - 1 - axis % rank))]


def padded_along(x: Any, axis: int, before: int, after: int, mode: str = "constant") -> Any:
    """Return `np.pad` of one axis."""
    return np.pad(x, [(before, after) if other == axis % x.ndim else (0, 0) for other in range(x.ndim)], mode)  # type: ignore[call-overload]


def correlated(x: Any, weights: Any, axes: tuple[int, ...]) -> Any:
    """Return the weighted sum of each window that lies within `x`. The weights have an axis for each of `axes`."""
    return np.tensordot(sliding_window_view(x, weights.shape, axes), weights, weights.ndim)
