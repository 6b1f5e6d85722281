"""Diagonals, triangles and grids. Patterns are computed from positions, so they take no memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.extents import are_all_equal, as_extent, as_shape, as_size, run_length
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import Diagonal
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.numpy_api import creation
from tracejit.frontend.numpy_api.shapes import flatten, reshape, transpose
from tracejit.frontend.operands import as_array, as_result, python_type, shape_of, specimen, supported
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType
from tracejit.ir.sizes import same, value_of

implements = Registry()

# The bounds within which every element of an `arange`, and its distance from the start, is exact.
_EXACT_UP_TO = {np.dtype(kind): 2**bits for kind, bits in (("i8", 62), ("i4", 30), ("f8", 52), ("f4", 23))}


def counting(extent: int) -> Any:
    if (extent := as_extent(extent)) < 0:
        raise ValueError("negative dimensions are not allowed")
    return Tracer.holding(ops.Iota(ArrayType((extent,), INT64))())


@implements(np.arange, creates=True)
def arange(*args: Any, **options: Any) -> Any:
    if (run := _integer_run(args, options)) is None:
        bounds = [x.concrete("the length of `arange`") if type(x) is Tracer else x for x in args]
        return call_library("arange", np.arange, *bounds, **options)
    start, step, count, dtype = run
    np.empty(value_of(count), dtype)  # an impossible size fails as it does in NumPy
    value = counting(count).read()
    value = value if step == 1 else value * step
    return Tracer.holding(ops.cast(value if same(start, 0) else value + start, dtype))


def _integer_run(args: tuple, options: dict[str, Any]) -> tuple[int, int, int, np.dtype] | None:
    """Return the start, step, count and dtype of an `arange` of integers that its dtype holds exactly."""
    kinds = [x.dtype.type if type(x) is Tracer and not x.ndim else python_type(x) for x in args]
    are_integers = all(kind is int or issubclass(kind, np.signedinteger) for kind in kinds)
    if not (1 <= len(args) <= 3 and are_integers) or options.keys() - {"dtype"}:
        return None
    dtype = INT64 if options.get("dtype") is None else np.dtype(options["dtype"])
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if dtype not in _EXACT_UP_TO or not (step := operator.index(step)):
        return None
    start, stop, limit = as_size(start), as_size(stop), _EXACT_UP_TO[dtype]
    if not all(-limit < bound < limit for bound in (start, stop, step)):
        return None
    return start, step, run_length(start, stop, step), dtype


def _offsets(rows: Any, columns: Any) -> Any:
    """Return each element's diagonal."""
    return counting(rows if columns is None else columns) - counting(rows)[:, None]


@implements(np.eye, creates=True)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return as_array(_offsets(N, M) == as_size(k), supported(dtype))


@implements(np.tri, creates=True)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return as_array(_offsets(N, M) <= as_size(k), supported(dtype))


implements(np.identity, creates=True)(lambda n, dtype=None: eye(n, dtype=dtype))


def _triangle(keeps: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def implementation(m: Any, k: Any = 0) -> Any:
        m = as_array(m)
        if m.ndim == 0:
            raise TypeError("a triangle needs an array of at least one dimension")
        kept = keeps(_offsets(m.shape[-min(m.ndim, 2)], m.shape[-1]), as_size(k))
        return np.where(kept, m, m.dtype.type(0))

    return implementation


implements(np.tril)(_triangle(operator.le))
implements(np.triu)(_triangle(operator.ge))


def _from_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda arr, *args, **kwargs: tuple(
        map(as_array, function(np.broadcast_to(0, shape_of(arr)), *args, **kwargs))
    )


_function: Any
for _function in (np.triu_indices_from, np.tril_indices_from, np.diag_indices_from):
    implements(_function)(_from_shape(_function))


def writable_diagonal(a: Any, first: int, second: int, offset: int = 0) -> Any:
    """Return a writable view of a diagonal, with the diagonal's axis last."""
    a = transpose(a, (first, second, *[axis for axis in range(a.ndim) if axis not in (first, second)]))
    a = a[max(-offset, 0) :, max(offset, 0) :]
    a = a[: (count := min(a.shape[:2])), :count]
    seen = a.viewed(Diagonal(), a.shape[1:], (sum(a.element_strides[:2]), *a.element_strides[2:]))
    return transpose(seen, (*range(1, seen.ndim), 0))


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = as_array(a)
    np.diagonal(specimen(a), 0, axis1, axis2)
    return writable_diagonal(a, axis1 % a.ndim, axis2 % a.ndim, operator.index(offset)).read_only()


@implements(np.trace)
def trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    v, k = as_array(v), operator.index(k)
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return diagonal(v, k)
    by_column = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(_offsets(by_column.shape[0], None) == k, by_column, v.dtype.type(0))


implements(np.diagflat)(lambda v, k=0: diag(flatten(v), k))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    a = creation.target(a)
    if a.ndim < 2 or (a.ndim > 2 and not are_all_equal(a.shape)):
        raise ValueError("array must be at least 2-d, and beyond that all dimensions must be of equal length")
    if wrap and a.shape[0] > a.shape[1]:
        a.flat[:: a.shape[1] + 1] = val
        return
    while a.ndim > 1:
        a = writable_diagonal(a, 0, 1)
    a.flat[:] = val


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    left = reshape(a, [size for extent in outer for size in (extent, 1)])
    right = reshape(b, [size for extent in inner for size in (1, extent)])
    return reshape(left * right, list(map(operator.mul, outer, inner)))[()]


@implements(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        np.cross(np.zeros(a.shape[-1]), np.zeros(b.shape[-1]))  # some versions allow no plane vectors
        if a.shape[-1] == b.shape[-1]:
            return as_array(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
        refuse("`cross` of a 2-vector and a 3-vector cannot be compiled. Give both three components.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(np.stack([as_array(part) for part in parts], -1), -1, axisc)


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = as_array(x)
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    factors = creation.full((x.size, x.size if N is None else N), 1, np.promote_types(x.dtype, int))
    factors[:, 1:] = x[:, None]
    powers = np.cumprod(factors, 1)
    return powers if increasing else powers[:, ::-1].copy()


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m = as_array(m)
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(operator.index(k) % 4):
        m = np.swapaxes(np.flip(m, second), first, second)
    return m[...]


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    kind = type(np.meshgrid(*[[0]] * len(xi), copy=copy, sparse=sparse, indexing=indexing))  # type: ignore[call-overload]
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [reshape(x, [-1 if axis == place else 1 for axis in range(len(xi))]) for x, place in zip(xi, places)]
    grids = lines if sparse else broadcast_arrays(*lines)
    return kind(grid.copy() if copy else grid for grid in grids)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [as_array(x) for x in args]
    shape = ops.broadcast_shapes(*[a.shape for a in arrays])
    return tuple(a if a.shape == shape else np.broadcast_to(a, shape) for a in arrays)


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    lines = [as_array(x, None if isinstance(x, np.ndarray) or len(x) else INT64) for x in args]
    if any(line.ndim != 1 for line in lines):
        raise ValueError("Cross index must be 1 dimensional")
    lines = [np.nonzero(line)[0] if line.dtype == bool else line for line in lines]
    return tuple(
        line[(None,) * place + (...,) + (None,) * (len(lines) - 1 - place)] for place, line in enumerate(lines)
    )


def _integers(x: Any) -> Any:
    if (a := as_array(x)).dtype.kind not in "biu":
        raise TypeError("only int indices permitted")
    return as_array(a, INT64).read()


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    flat, extents = _integers(indices), as_shape(shape)
    if order not in ("C", "F") or not extents or any(extent < 1 for extent in extents):
        refuse("this form of `unravel_index` cannot be compiled.")
    size, direction, coordinates = math.prod(extents), -1 if order == "C" else 1, []
    message = f"index {{}} is out of bounds for array with size {size}"
    current_trace().check((flat < 0) | (flat >= size), flat, ValueError, message)
    for extent in extents[::direction]:
        coordinates.append(as_result(ops.apply("remainder", flat, extent)))
        flat = ops.apply("floor_divide", flat, extent)
    return tuple(coordinates[::direction])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    coordinates, extents = [_integers(x) for x in multi_index], as_shape(dims)
    if len(coordinates) != len(extents):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(extents)}")
    flat = 0
    for value, extent in zip(coordinates, extents):
        current_trace().check((value < 0) | (value >= extent), value, ValueError, "invalid entry in coordinates array")
        flat = flat * extent + Tracer.holding(value)
    return flat
