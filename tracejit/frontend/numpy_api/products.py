"""Matrix products, all as one contraction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.extents import as_shape
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import convolutions
from tracejit.frontend.numpy_api.shapes import flatten
from tracejit.frontend.numpy_api.shortcuts import plain_product
from tracejit.frontend.operands import as_array, as_result, supported
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.ops.complex import join, parts

implements = Registry()


def _contract(a: Tracer, left: Sequence[int], b: Tracer, right: Sequence[int], result: Sequence[int]) -> Any:
    """Return the contraction of two labelled operands.

    A label of the result may have extent 1 on one side. It is dropped there, rather than broadcast.
    """
    first, second = dict(zip(left, a.shape)), dict(zip(right, b.shape))
    for label in set(left) & set(right):
        if first[label] != second[label]:
            if label not in result or 1 not in (first[label], second[label]):
                raise ValueError(
                    f"shapes {a.shape} and {b.shape} not aligned: {first[label]} (dim {list(left).index(label)}) "
                    f"!= {second[label]} (dim {list(right).index(label)})"
                )
            del (first if first[label] == 1 else second)[label]
    dtype = supported(np.result_type(a.dtype, b.dtype))
    operands = [ops.reshape(ops.cast(x.read(), dtype), [*sizes.values()]) for x, sizes in ((a, first), (b, second))]
    product = convolutions.contract(ops.Contract(tuple(first), tuple(second), tuple(result)), *operands)
    if dtype.kind == "c" and math.prod(extent for label, extent in first.items() if label not in result) > 1:
        free = [extent for label, extent in (first | second).items() if (label in first) != (label in second)]
        product = _with_nans_of_blas(product, of_vectors=math.prod(free) == 1)
    return as_result(product)


def _with_nans_of_blas(product: Value, of_vectors: bool) -> Value:
    """Return a complex product with NaN where NumPy's BLAS gives it.

    A BLAS may end a complex product by multiplying by 1 + 0j or by 1j, whose zero turns infinity into NaN.
    """
    (real, imaginary), (spoils_real, spoils_imaginary) = parts(product), _blas_spoils(of_vectors)
    zeros = [ops.apply("stop_gradient", part) * 0 for part in (imaginary, real)]
    return join(real + zeros[0] if spoils_real else real, imaginary + zeros[1] if spoils_imaginary else imaginary)


@cache
def _blas_spoils(of_vectors: bool) -> tuple[bool, bool]:
    """Return, for each part of a product whose direct sum is infinite in both, whether NumPy gives NaN."""
    shape = (2,) if of_vectors else (2, 2)
    with np.errstate(all="ignore"):
        product = np.ravel(np.full(shape, complex(np.inf, 0)) @ np.full(shape, 1 + 1j))[0]
    return math.isnan(product.real), math.isnan(product.imag)


def matmul(a: Any, b: Any, out: Any = None, **rest: Any) -> Any:
    if rest:
        refuse(f"`matmul` with {', '.join(rest)} cannot be compiled. Leave that argument out.")
    if out is None and (plain := plain_product(a, b)) is not None:
        return plain
    a, b = as_array(a), as_array(b)
    if 0 in (a.ndim, b.ndim):
        raise ValueError("matmul: an operand has no dimensions. Use * to multiply by a scalar.")
    # Unlike `dot`, it has no loop for bfloat16, whose product is float32.
    *_, dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))
    a, b = as_array(a, dtype), as_array(b, dtype)
    rank = max(a.ndim, b.ndim, 2) - 2
    rows, depth, columns = [rank] * (a.ndim > 1), [rank + 1], [rank + 2] * (b.ndim > 1)
    left = [*range(rank - max(a.ndim - 2, 0), rank), *rows, *depth]
    right = [*range(rank - max(b.ndim - 2, 0), rank), *depth, *columns]
    result = _contract(a, left, b, right, [*range(rank), *rows, *columns])
    if out is None:
        return result
    if result.shape != np.shape(out[0]):
        raise ValueError(f"matmul: the result has shape {result.shape}, but the output has {np.shape(out[0])}")
    np.copyto(out[0], result)
    return out[0]


def vector_product(ufunc: np.ufunc, a: Any, b: Any, axis: Any = None, **rest: Any) -> Any:
    """Trace np.vecdot, np.matvec or np.vecmat."""
    a, b, name = as_array(a), as_array(b), ufunc.__name__
    if rest or name not in ("vecdot", "matvec", "vecmat") or (axis is not None and name != "vecdot"):
        refuse(f"this form of `{name}` cannot be compiled. Write it with @ or einsum.")
    if axis is not None:
        a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    rows, columns = name == "matvec", name == "vecmat"
    if a.ndim <= rows or b.ndim <= columns:
        raise ValueError(f"{name}: an operand does not have enough dimensions")
    product = matmul(a if rows else a.conj()[..., None, :], b if columns else b[..., None])
    return product[..., slice(None) if rows else 0, slice(None) if columns else 0][()]


implements(np.linalg.matmul)(lambda x1, x2: matmul(x1, x2))
implements(np.linalg.vecdot)(lambda x1, x2, *, axis=-1: vector_product(np.vecdot, x1, x2, axis))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    mine, theirs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    mine, theirs = (normalize_axis_tuple(as_shape(mine), a.ndim), normalize_axis_tuple(as_shape(theirs), b.ndim))
    if len(mine) != len(theirs):
        raise ValueError("shape-mismatch for sum")
    right = [mine[theirs.index(axis)] if axis in theirs else a.ndim + axis for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *right) if label not in mine]
    return as_array(_contract(a, range(a.ndim), b, right, kept))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    if (plain := plain_product(a, b)) is not None:
        return plain
    a, b = as_array(a), as_array(b)
    if 0 in (a.ndim, b.ndim):
        return a * b
    result = tensordot(a, b, (-1, max(b.ndim - 2, 0)))
    return result if result.ndim else result[()]


implements(np.inner)(lambda a, b: dot(a, np.swapaxes(as_array(b), -1, -2) if np.ndim(a) and np.ndim(b) > 1 else b))
implements(np.vdot)(lambda a, b: np.dot(flatten(a).conj(), flatten(b)))
implements(np.outer)(lambda a, b: flatten(a)[:, None] * flatten(b))
