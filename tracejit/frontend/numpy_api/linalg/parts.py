"""Triangles, diagonals and permuted rows of stacks of matrices, for tangent rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.numpy_api.derivatives import gathered, held
from tracejit.frontend.numpy_api.matrices import counting, eye, tri
from tracejit.frontend.operands import as_array
from tracejit.ir import ops


def is_complex(*arrays: Any) -> bool:
    return any(as_array(array).dtype.kind == "c" for array in arrays)


def adjoint(a: Any) -> Any:
    """Return the conjugate transpose."""
    return a.mT.conj()


def triangle(a: Any, lower: Any, strict: bool = False) -> Any:
    """Return one triangle among zeros, which is without the diagonal if it is `strict`. `lower` may be traced."""
    *_, rows, columns = a.shape
    below, above = tri(rows, columns, -strict, bool), ~tri(rows, columns, strict - 1, bool)
    return np.where(np.where(lower, below, above), a, 0)


def diagonal(a: Any) -> Any:
    return np.diagonal(a, 0, -2, -1)


def with_diagonal(a: Any, new: Any) -> Any:
    """Return `a` with another diagonal, from a number or a matrix."""
    return np.where(eye(a.shape[-2], a.shape[-1], dtype=bool), new, a)


def mirrored(a: Any, lower: Any) -> Any:
    """Return the Hermitian matrix that one triangle stands for."""
    half = triangle(a, lower)
    return with_diagonal(half + adjoint(half), a.real)


def largest_magnitude(a: Any) -> Any:
    """Return a constant to divide each matrix by: the largest magnitude in it, or 1 if that is zero."""
    largest = held(abs(a).max((-2, -1), keepdims=True, initial=0))
    return np.where(largest > 0, largest, 1)


def reordered(a: Any, order: Any) -> Any:
    """Return each matrix of a stack with its rows in the `order` that is given for it."""
    stack = ops.broadcast_shapes(a.shape[:-2], order.shape[:-1])
    places = [counting(extent).reshape(-1, *[1] * (len(stack) - axis)) for axis, extent in enumerate(stack)]
    return gathered(np.broadcast_to(a, stack + a.shape[-2:]), *places, order)
