"""ONNX's operators that make arrays, or change their shape, and those on sequences of arrays."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core.numbers import with_numbers
from tracejit.frontend.core.trace import refuse, run_operation
from tracejit.frontend.dispatch import dispatch
from tracejit.frontend.effects.draws import captured
from tracejit.frontend.library.generators import global_generator
from tracejit.interop.onnx.graphs import dtype_of
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators import indexing
from tracejit.interop.operators.indexing import along
from tracejit.interop.operators.values import array, constant, contents, counting, full, sizes
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float
from tracejit.ir.index import ceil_divide
from tracejit.ir.sizes import maximum
from tracejit.nn.arguments import widened

implements = OnnxTable()

implements("Identity", "OptionalGetElement")(lambda x: x)
implements("Optional")(lambda x=None, type=None: x)
implements("OptionalHasElement")(lambda x=None: x is not None)
implements("Shape")(lambda x, start=0, end=None: array(with_numbers([*x.shape[start:end]]), np.int64))
implements("Size")(lambda x: array(math.prod(x.shape), np.int64))
implements("Transpose")(lambda x, perm=None: np.transpose(x, perm))
implements("Concat")(lambda *inputs, axis: np.concatenate(inputs, axis, casting="no"))
implements("Unsqueeze")(lambda x, axes: np.expand_dims(x, tuple(contents(axes))))
implements("Expand")(lambda x, shape: np.broadcast_to(x, ops.broadcast_shapes(x.shape, tuple(sizes(shape)))))
implements("Tile")(lambda x, repeats: np.tile(x, with_numbers(sizes(repeats))))


@implements("Constant")
def given_constant(**attributes: Any) -> Any:
    ((name, value),) = attributes.items()
    if "string" in name:
        refuse("strings cannot be compiled.")
    return constant(value if type(value) is np.ndarray else np.array(value, np.int64 if "int" in name else np.float32))


@implements("ConstantOfShape")
def constant_of_shape(shape: Any, value: Any = None) -> Any:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    return full(sizes(shape), value[()], value.dtype)


@implements("EyeLike")
def eye_like(x: Any, dtype: int | None = None, k: int = 0) -> Any:
    rows, columns = x.shape
    return dispatch(np.eye, rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@implements("Range")
def arange(start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Any:
    if not (step := contents(delta)[0]):
        raise ValueError("its step is zero.")
    if is_float(dtype := start.dtype):
        start, limit, delta = (widened(x).reshape(()) for x in (start, limit, delta))
        (count,) = sizes(array(np.ceil((limit - start) / delta), np.int64))
        return array(start + counting(maximum(count, 0)).astype(start.dtype) * delta, dtype)
    (first,), (stop,) = sizes(start), sizes(limit)
    return dispatch(np.arange, *with_numbers([first, stop, step])).astype(dtype)


@implements("RandomNormal")
def random_normal(shape: Any, dtype: Any = 1, mean: float = 0, scale: float = 1, seed: float | None = None) -> Any:
    if seed is not None:
        refuse("a seed cannot be compiled. Remove it, and call np.random.seed.")
    numbers = run_operation("RandomNormal", captured(global_generator()).standard_normal, with_numbers((*shape,)))
    return array(numbers * scale + mean, dtype_of(dtype) if type(dtype) is int else dtype)


implements("RandomNormalLike")(lambda x, **attributes: random_normal(x.shape, **{"dtype": x.dtype, **attributes}))


@implements("Reshape")
def reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes(shape))])


@implements("Flatten")
def flatten(x: Any, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@implements("Squeeze")
def squeeze(x: Any, axes: Any = None) -> Any:
    return np.squeeze(x, None if axes is None else tuple(contents(axes)))


def _pieces(x: Any, lengths: list[int], axis: int) -> list[Any]:
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise ValueError(f"an axis of {x.shape[axis]} cannot be split into {lengths}.")
    return [x[along(x, axis, slice(*ends))] for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


@implements("Split")
def split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int) -> Any:
    if not (split := [] if split is None else sizes(split)):
        length = ceil_divide(x.shape[axis], count := num_outputs or outputs)
        split = [*[length] * (count - 1), x.shape[axis] - length * (count - 1)]
    return tuple(_pieces(x, split, axis))


@implements("Slice")
def sliced(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = sizes(starts), sizes(ends)
    axes = range(len(starts)) if axes is None else normalize_axis_tuple(contents(axes), x.ndim)
    items = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        axes, starts, ends, [1] * len(starts) if steps is None else contents(steps), strict=True
    ):
        # Going backwards, a start before the first element is clamped to it, where Python would give nothing.
        items[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[(*items, ...)]


@implements("Pad")
def pad(x: Any, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    pads, axes = sizes(pads), range(x.ndim) if axes is None else normalize_axis_tuple(contents(axes), x.ndim)
    if len(pads) != 2 * len(axes) or mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"{pads} in the mode {mode!r} is no padding for {len(axes)} axes.")
    pairs = dict(zip(axes, zip(pads, pads[len(axes) :])))
    return indexing.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], mode, 0 if value is None else value)


@implements("Trilu")
def triangle(x: Any, k: Any = None, upper: int = 1) -> Any:
    return (np.triu if upper else np.tril)(x, 0 if k is None else sizes(k)[0])


@implements("DepthToSpace")
def depth_to_space(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    images, channels, height, width = x.shape
    channels, block = channels // blocksize**2, (blocksize, blocksize)
    cells, order = {"DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3))}[
        mode
    ]
    x = x.reshape(images, *cells, height, width).transpose(order)
    return x.reshape(images, channels, height * blocksize, width * blocksize)


@implements("SpaceToDepth")
def space_to_depth(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    images, channels, height, width = x.shape
    x = x.reshape(images, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return x.reshape(images, channels * blocksize**2, height // blocksize, width // blocksize)


# A sequence is a Python list, so each of its lengths costs a trace.

implements("SequenceEmpty")(lambda dtype=1: [])
implements("SequenceConstruct")(lambda *inputs: [*inputs])
implements("SequenceLength")(lambda items: np.int64(len(items)))
implements("SequenceAt")(lambda items, position: items[contents(position)[0]])


@implements("SequenceInsert")
def inserted(items: list[Any], x: Any, position: Any = None) -> list[Any]:
    place = len(items) if position is None else contents(position)[0]
    if abs(place) > len(items):
        raise IndexError(f"a sequence of {len(items)} has no position {place}.")
    return [*items[:place], x, *items[place:]]


@implements("SequenceErase")
def erased(items: list[Any], position: Any = None) -> list[Any]:
    del (items := [*items])[-1 if position is None else contents(position)[0]]
    return items


@implements("ConcatFromSequence")
def joined(items: list[Any], axis: int, new_axis: int = 0) -> Any:
    return (np.stack if new_axis else np.concatenate)(items, axis)


@implements("SplitToSequence")
def split_to_sequence(x: Any, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if split is not None and split.ndim:
        return _pieces(x, sizes(split), axis)
    length = 1 if split is None else contents(split)[0]
    whole, rest = divmod(int(x.shape[axis]), length)
    pieces = _pieces(x, [length] * whole + [rest] * bool(rest), axis := normalize_axis_index(axis, x.ndim))
    return pieces if keepdims or split is not None else [np.squeeze(piece, axis) for piece in pieces]
