"""Packs the leaves of a tree into one array for each dtype, has those combined, and unpacks the results.

One rank may run a function in NumPy while another runs it compiled, so real and traced leaves are packed by one rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit import foreign, tree
from tracejit.distributed.transfers import Transfer
from tracejit.errors import printable, user_source
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects import journal
from tracejit.frontend.effects.collectives import collective
from tracejit.frontend.operands import as_array, python_type
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES, is_inexact, working_dtype
from tracejit.ir.graph import INT64, ArrayType, Shape, Value
from tracejit.runtime.cuda.arrays import to_gpu
from tracejit.runtime.devices import device_view

_PYTHON_NUMBERS = {"b": bool, "i": int, "f": float, "c": complex}


def _scalar_type(leaf: Any, dtype: np.dtype) -> type | None:
    """Return the type of the result for a scalar leaf. None for an array."""
    if issubclass(kind := python_type(leaf), np.generic):
        return dtype.type
    return _PYTHON_NUMBERS[dtype.kind] if issubclass(kind, int | float | complex) else None


def _is_numeric(leaf: Any) -> bool:
    kind = python_type(leaf)
    return kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic | int | float | complex)


class Real:
    """Leaves outside any trace."""

    def read(self, leaf: Any) -> Any:
        """Return a leaf as an array, or None unless it is an array or a number."""
        if (on_device := device_view(leaf)) is not None:
            return np.asarray(on_device)
        leaf = foreign.as_numpy(leaf)
        return np.asarray(leaf, INT64 if type(leaf) is int else None) if _is_numeric(leaf) else None

    def pack(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        flat = [part.reshape(-1) for part in parts] or [np.empty(0, dtype)]
        return flat[0].astype(dtype, copy=False) if len(flat) == 1 else np.concatenate(flat, dtype=dtype)

    def exchange(self, transfer: Transfer, bucket: np.ndarray) -> np.ndarray:
        return journal.perform_now(transfer, bucket)

    def unpack(self, bucket: np.ndarray, start: int, shape: Shape, divisor: int, dtype: np.dtype) -> np.ndarray:
        """Return one leaf's part of a bucket.

        A copy unless it is the whole bucket, which a small part would otherwise keep alive.
        """
        part = bucket[start : start + math.prod(shape)].reshape(shape)
        with np.errstate(all="ignore"):
            if divisor > 1:
                part /= divisor
            return part.astype(dtype, copy=part.size < bucket.size)

    def copy(self, x: np.ndarray) -> np.ndarray:
        return x.copy()

    def like(self, leaf: Any, x: np.ndarray) -> Any:
        if (scalar := _scalar_type(leaf, x.dtype)) is not None:
            return scalar(x[()])
        return x if device_view(leaf) is None else to_gpu(x)


class Traced:
    """The packing of buckets inside a trace.

    The kernels that make the leaves store them in the bucket, and those that use the results read them from it.
    """

    def read(self, leaf: Any) -> Any:
        refuse_if_poison(leaf)
        is_numeric = _is_numeric(leaf) or (isinstance(leaf, np.ndarray) and not issubclass(type(leaf), np.ndarray))
        return as_array(leaf, INT64 if python_type(leaf) is int else None).read() if is_numeric else None

    def pack(self, parts: Sequence[Value], dtype: np.dtype) -> Value:
        flat = [ops.reshape(ops.cast(part, dtype), (part.type.size,)) for part in parts]
        return ops.concat(flat, 0) if flat else ops.full(0, ArrayType((0,), dtype))

    def exchange(self, transfer: Transfer, bucket: Value) -> Value:
        return collective(transfer, bucket)

    def unpack(self, bucket: Value, start: int, shape: Shape, divisor: int, dtype: np.dtype) -> Value:
        part = ops.reshape(ops.Slice(ops.Section.box([start], [math.prod(shape)]))(bucket), shape)
        return ops.cast(part / divisor if divisor > 1 else part, dtype)

    def copy(self, x: Value) -> Value:
        return x

    def like(self, leaf: Any, x: Value) -> Any:
        return Tracer.holding(x, None, _scalar_type(leaf, x.dtype) or np.ndarray)


Side = Any  # a `Real` with arrays, or a `Traced` with values


class _BucketedLeaf(NamedTuple):
    number: int
    array: Any


def _paths(numbered: Any) -> dict[int, str]:
    """Return the paths of a tree whose leaves are numbers."""
    paths, pending = {}, [("tree", numbered)]
    while pending:
        path, node = pending.pop()
        if (branches := tree.branches(node)) is None:
            paths[node] = path
        else:
            pending += [(f"{path}[{key!r}]", branch) for key, branch in branches.items()]
    return paths


def _result_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    if kind == "mean" and not is_inexact(dtype):
        return np.dtype(np.float64)
    return INT64 if kind == "sum" and dtype.kind == "b" else dtype


def _by_dtype(leaves: Sequence[_BucketedLeaf], kind: str) -> dict[np.dtype, list[_BucketedLeaf]]:
    """Group leaves into buckets by dtype.

    There is always a bucket, so that ranks with nothing to send still meet. 16-bit floats are summed in float32.
    """
    buckets: dict[np.dtype, list[_BucketedLeaf]] = {}
    for leaf in leaves:
        dtype = _result_dtype(kind, leaf.array.dtype)
        buckets.setdefault(dtype if kind == "max" else working_dtype(dtype), []).append(leaf)
    return buckets or {INT64: []}


def _survey(given: list[Any], paths: dict[int, str], side: Side, call: str) -> tuple[list[_BucketedLeaf], list[str]]:
    """Return the numeric leaves and a line about every leaf, by path, since a dict's order may differ between ranks."""
    leaves, lines = [], []
    for number, path in sorted(paths.items(), key=lambda entry: entry[1]):
        if (leaf := given[number]) is None or issubclass(type(leaf), str | bytes):
            lines.append(f"{path} = {leaf!r}")
            continue
        if (array := side.read(leaf)) is not None and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if array is None or array.dtype not in DTYPES:
            found = f"a {python_type(leaf).__name__}" if array is None else f"of dtype {array.dtype}"
            raise TypeError(
                f"{user_source().describe()}: in {call}, {printable(f'{path} is {found}')}. Use arrays, numbers, "
                "strings and None, nested in tuples, lists, dicts, named tuples or dataclasses."
            )
        leaves.append(_BucketedLeaf(number, array))
        lines.append(f"{path} of {array.dtype.name}{list(array.shape)}")
    return leaves, lines


def _exchanged(leaves: list[_BucketedLeaf], transfer: Transfer, kind: str, divisor: int, side: Side) -> dict[int, Any]:
    """Exchange the leaves with the other ranks.

    Every bucket is packed before any is sent, so that no step comes between a leaf's kernel and its bucket.
    """
    groups, results = _by_dtype(leaves, kind), {}
    packed = [side.pack([leaf.array for leaf in members], dtype) for dtype, members in groups.items()]
    for members, bucket in zip(groups.values(), [side.exchange(transfer, bucket) for bucket in packed]):
        start = 0
        for number, x in members:
            results[number] = side.unpack(bucket, start, x.shape, divisor, _result_dtype(kind, x.dtype))
            start += math.prod(x.shape)
    return results


def combine(nested: Any, kind: str, root: int, size: int, side: Side) -> Any:
    """Broadcast or reduce a tree over all ranks.

    `kind` is "broadcast", or an op of `all_reduce`.
    """
    given: list[Any] = []

    def numbered(leaf: Any) -> int:
        given.append(leaf)
        return len(given) - 1

    call = f"broadcast(root={root})" if kind == "broadcast" else f"all_reduce(op={kind!r})"
    layout = tree.map_leaves(numbered, nested)
    leaves, lines = _survey(given, _paths(layout), side, call)
    if size == 1:
        results = {leaf.number: side.copy(leaf.array) for leaf in leaves}
    else:
        transfer = Transfer("sum" if kind == "mean" else kind, root, (call, *lines), user_source())
        results = _exchanged(leaves, transfer, kind, size if kind == "mean" else 1, side)
    return tree.map_leaves(lambda n: side.like(given[n], results[n]) if n in results else given[n], layout)
