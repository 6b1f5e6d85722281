"""The convolution of two long signals, as a library step that uses Fourier transforms and is linear in each."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tracejit.frontend.core.tracer import Tracer
from tracejit.ir.graph import Node, Value
from tracejit.ir.ops.library import Library, Routine, Tangents


@dataclass(frozen=True)
class _FullConvolution(Routine):
    """The routine that convolves two arrays along their last `rank` axes."""

    rank: int

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not (a.size and b.size):  # an empty batch
            extents = [m + n - 1 for m, n in zip(a.shape[-self.rank :], b.shape[-self.rank :])]
            return np.zeros((*np.broadcast_shapes(a.shape[: -self.rank], b.shape[: -self.rank]), *extents), a.dtype)
        a, b = (x[(None,) * (max(a.ndim, b.ndim) - x.ndim)] for x in (a, b))
        convolve = importlib.import_module("scipy.signal").fftconvolve
        with np.errstate(all="ignore"):
            return np.asarray(convolve(a, b, axes=range(-self.rank, 0)), a.dtype)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return self.run


def full_convolution(rank: int, a: Value, b: Value) -> Value:
    """Return the full convolution along the last `rank` axes of two arrays. Their dtypes and other axes are equal."""
    extents = [m + n - 1 for m, n in zip(a.shape[-rank:], b.shape[-rank:])]
    type = a.type.with_shape((*a.shape[:-rank], *extents))
    return Library("fftconvolve", _FullConvolution(rank), (type,), _tangent, _transposed)(a, b)


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    pairs = (tangents[0], node.inputs[1]), (node.inputs[0], tangents[1])
    return [reduce(operator.add, [node.op(a, b) for a, b in pairs if a is not None and b is not None])]


def _transposed(node: Node, cotangent: Value, position: int) -> Value:
    """Return the correlation of the cotangent with the other operand, where that lies wholly within it."""
    rank: int = node.op.routine.rank  # type: ignore[attr-defined]
    other: Any = Tracer.holding(node.inputs[1 - position])
    full: Any = Tracer.holding(full_convolution(rank, cotangent, np.flip(other, tuple(range(-rank, 0))).read()))
    inside = [slice(n - 1, m) for n, m in zip(other.shape[-rank:], cotangent.shape[-rank:])]
    return full[(..., *inside)].read()
