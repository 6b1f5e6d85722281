"""ATen's operators that make tensors, view them, and gather or scatter their elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import with_numbers
from tracejit.frontend.dispatch import dispatch
from tracejit.interop.aten.table import AtenTable, axes_of, converted, natural
from tracejit.interop.operators import indexing
from tracejit.interop.operators.indexing import along, element_subscript, scattered
from tracejit.interop.operators.values import array, counting, full, positions
from tracejit.ir.dtypes import is_float
from tracejit.ir.index import ceil_divide
from tracejit.ir.sizes import maximum
from tracejit.nn.arguments import widened

implements = AtenTable()


@implements("full")
def filled(size: Sequence[int], value: Any, *, dtype: np.dtype) -> Any:
    return np.broadcast_to(converted(value, dtype), tuple(size))


implements("empty.memory_format", "empty_strided", "empty_permuted", "zeros", "_efficientzerotensor")(
    lambda size, *_, dtype: full(size, 0, dtype)
)
implements("new_empty", "new_empty_strided", "new_zeros")(lambda _, size, *rest, dtype: full(size, 0, dtype))
implements("empty_like", "zeros_like", "zero")(lambda x, *, dtype: full(x.shape, 0, dtype))
implements("ones")(lambda size, *, dtype: full(size, 1, dtype))
implements("new_ones")(lambda _, size, *, dtype: full(size, 1, dtype))
implements("ones_like")(lambda x, *, dtype: full(x.shape, 1, dtype))
implements("new_full")(lambda _, size, value, *, dtype: filled(size, value, dtype=dtype))
implements("full_like", "fill", "copy")(lambda x, value, *_, dtype: filled(x.shape, value, dtype=dtype))
implements("scalar_tensor")(lambda value, *, dtype: converted(value, dtype))
implements("alias", "detach", "clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")(lambda x, *_: x)
implements("prims.iota")(lambda length, *, start, step, **_: counting(length) * array(step) + array(start))


@implements("arange")
def arange(*bounds: Any, dtype: np.dtype) -> Any:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(x, int) for x in (start, stop, step)):
        return dispatch(np.arange, *with_numbers([start, stop, step]))
    if dtype == np.int64:  # PyTorch rounds the bounds first
        return arange(int(start), int(stop), int(step), dtype=dtype)
    start, stop, step = with_numbers([start, stop, step])
    counts = counting(math.ceil((stop - start) / step))
    return start + counts * float(step) if is_float(dtype) else int(start) + counts * int(step)


implements("view.default", "_unsafe_view")(lambda x, size: x.reshape(size))
implements("permute")(lambda x, dims: x.transpose(dims))
implements("transpose")(lambda x, first, second: x.swapaxes(first, second) if x.ndim else x)
implements("t")(lambda x: x.T)
implements("unsqueeze")(lambda x, dim: np.expand_dims(x, dim))
implements("select.int")(lambda x, dim, index: x[along(x, dim, index)])
implements("diagonal")(lambda x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2))
implements("flip")(lambda x, dims: np.flip(x, tuple(dims)) if x.ndim else x)
implements("repeat")(lambda x, repeats: np.tile(x, with_numbers(repeats)))
implements("tril")(lambda x, diagonal=0: np.tril(x, diagonal))
implements("triu")(lambda x, diagonal=0: np.triu(x, diagonal))
implements("stack")(lambda tensors, dim=0, *, dtype: np.stack([converted(x, dtype) for x in tensors], dim))
implements("unbind")(lambda x, dim=0: [x[along(x, dim, index)] for index in range(x.shape[dim])])
implements("roll")(lambda x, shifts, dims=(): np.roll(x, with_numbers((*shifts,)), (*dims,) or None))


@implements("squeeze")
def squeeze(x: Any, dim: Any = None) -> Any:
    return np.squeeze(x, tuple(axis for axis in (() if dim == [] else axes_of(x, dim)) if x.shape[axis] == 1))


@implements("expand")
def expand(x: Any, size: Sequence[int], *, implicit: bool = False) -> Any:
    return np.broadcast_to(x, tuple(x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))))


@implements("prims.broadcast_in_dim")
def broadcast_in_dim(x: Any, shape: Sequence[int], dims: Sequence[int]) -> Any:
    return np.broadcast_to(np.expand_dims(x, tuple(set(range(len(shape))) - set(dims))), tuple(shape))


@implements("slice.Tensor")
def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[along(x, dim, slice(start, end, step))]


@implements("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Any, lengths: Sequence[int], dim: int = 0) -> list[Any]:
    return [sliced(x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


@implements("split.Tensor")
def split(x: Any, length: int, dim: int = 0) -> list[Any]:
    count = ceil_divide(x.shape[dim], length) if x.shape[dim] else 1
    return [sliced(x, dim, number * length, (number + 1) * length) for number in range(count)]


@implements("unfold")
def unfold(x: Any, dim: int, size: int, step: int) -> Any:
    return dispatch(np.lib.stride_tricks.sliding_window_view, x, size, dim)[along(x, dim, slice(None, None, step))]


@implements("cat")
def concatenate(tensors: Sequence[Any], dim: int = 0, *, dtype: np.dtype) -> Any:
    parts = [converted(x, dtype) for x in tensors if x.shape != (0,)]  # which fits beside any shape
    return np.concatenate(parts, dim) if parts else tensors[0]


def _offsets(size: Sequence[int], stride: Sequence[int], start: int | None) -> Any:
    steps = (positions(size, axis) * array(step) for axis, step in enumerate(stride))
    return functools.reduce(np.add, steps, array(start or 0))


@implements("as_strided")
def as_strided(x: Any, size: Any, stride: Any, start: int | None = None, *, order: Sequence[int]) -> Any:
    return x.transpose(order).reshape(-1)[_offsets(size, stride, start)]


@implements("as_strided_scatter")
def as_strided_scatter(x: Any, part: Any, size: Any, stride: Any, start: Any = None, *, order: Sequence[int]) -> Any:
    memory = scattered(x.transpose(order).reshape(-1), _offsets(size, stride, start), part)
    return memory.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


@implements("slice_scatter")
def slice_scatter(x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return scattered(x, along(x, dim, slice(start, end, step)), part)


implements("select_scatter")(lambda x, part, dim, index: scattered(x, along(x, dim, index), part))


@implements("diagonal_scatter")
def diagonal_scatter(x: Any, part: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    steps = counting(part.shape[-1])
    subscript = ..., steps + array(maximum(-offset, 0)), steps + array(maximum(offset, 0))
    return np.moveaxis(scattered(np.moveaxis(x, (dim1, dim2), (-2, -1)), subscript, part), (-2, -1), (dim1, dim2))


@implements("slice_backward")
def slice_backward(cotangent: Any, size: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    return slice_scatter(full(size, 0, cotangent.dtype), cotangent, dim, start, end, step)


def _padded(mode: str, x: Any, sides: Sequence[int], value: Any = 0) -> Any:
    pairs = [*zip(sides[::2], sides[1::2]), *[(0, 0)] * (x.ndim - len(sides) // 2)]
    return indexing.pad(x, pairs[::-1], mode, converted(value, x.dtype))


implements("constant_pad_nd")(functools.partial(_padded, "constant"))


@implements("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_backward(cotangent: Any, x: Any, sides: Sequence[int]) -> Any:
    for axis, before in zip(range(-1, -x.ndim - 1, -1), sides[::2]):
        sources = np.clip(counting(cotangent.shape[axis]) - array(before), 0, array(x.shape[axis] - 1))
        (shape := [*cotangent.shape])[axis] = x.shape[axis]
        cotangent = scattered(
            full(shape, 0, widened(cotangent).dtype), along(x, axis, sources)[:-1], widened(cotangent), "add"
        )
    return cotangent


def _subscript(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x != 0 if x.dtype == np.uint8 else x for x in indices)


implements("index.Tensor", "_unsafe_index")(lambda x, indices: x[_subscript(indices)])
implements("embedding")(lambda table, indices, *_: table[natural(indices)])
implements("index_select")(lambda x, dim, index: np.take(x, natural(index).reshape(-1), dim))
implements("gather")(lambda x, dim, index, sparse_grad=False: x[element_subscript(x, natural(index), dim)])


@implements("index_put", "_unsafe_index_put")
def index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    return scattered(x, _subscript(indices), converted(values, x.dtype), "add" if accumulate else None)


@implements("index_add")
def index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    subscript = along(x, dim, natural(index).reshape(-1))[:-1]
    return scattered(widened(x), subscript, widened(source) * converted(alpha, widened(x).dtype), "add")


@implements("embedding_dense_backward")
def embedding_backward(cotangent: Any, indices: Any, count: int, padding: int, by_frequency: bool) -> Any:
    cotangent = widened(cotangent)
    if by_frequency:
        cotangent = cotangent / scattered(full([count], 0, cotangent.dtype), indices, 1, "add")[indices][..., None]
    cotangent = cotangent if padding < 0 else np.where((indices == padding)[..., None], 0, cotangent)
    return scattered(full([count, cotangent.shape[-1]], 0, cotangent.dtype), indices, cotangent, "add")


@implements("scatter.src", "scatter.value")
def scatter(x: Any, dim: int, index: Any, source: Any, combine: str | None = None) -> Any:
    source = converted(source, x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    return scattered(x, element_subscript(x, natural(index), dim), source, combine)


implements("scatter_add")(lambda x, dim, index, source: scatter(widened(x), dim, index, source, "add"))


@implements("scatter_reduce")
def scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    combine = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    x = widened(x)
    if not include_self:
        x = scatter(x, dim, index, source if combine in ("max", "min") else int(combine == "mul"))
    result = scatter(x, dim, index, source, combine)
    if reduce != "mean":
        return result
    counts = np.maximum(scatter(full(x.shape, int(include_self), x.dtype), dim, index, 1, "add"), 1)
    return result / counts if is_float(x.dtype) else result // counts


@implements("topk")
def top_k(x: Any, count: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Any, Any]:
    return indexing.top_k(widened(x), count, dim, largest)


@implements("sort")
def sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Any, Any]:
    return top_k(x, x.shape[dim], dim, descending)
