"""The library calls that can also be written in the graph's own ops, which is how a GPU runs them.

Each form takes the call's arguments, with graph values for its arrays. NumPy has accepted those arguments once, so they
need no checks. What NumPy leaves unspecified, the order of ties and the order within a partition, is a stable sort's.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.calls import CallStep, Raised
from tracejit.frontend.library.extents import reads_only_shapes
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES, FLOAT64, is_complex
from tracejit.ir.graph import INT64, ArrayType, Value

_forms = Registry()


class _Declined(Exception):
    """This call has to stay a library step."""


def decompose_step(step: CallStep, operands: Sequence[Value]) -> list[Value] | None:
    """Return the results of a step as ops on its operands, or None if it has no such form."""
    call, form = step.call, _forms.get(step.call.function)
    if form is None or isinstance(step.outcome, Raised) or len(step.types) != 1:
        return None
    if not all(map(reads_only_shapes, step.formulas)):
        return None
    result_type = step.types_for([x.type for x in operands])[0]
    args, kwargs = call.arguments.build(operands), call.keywords.build(operands)
    try:
        bound = inspect.signature(form).bind(result_type, *args, **kwargs)
    except TypeError:  # an option that the form does not know
        return None
    try:
        result, *tests = form(*bound.args, **bound.kwargs)
    except _Declined:
        return None
    if not step.checked:
        return [result]
    return [result, tests[0] & operands[-1] if step.gated else tests[0]] if tests else None


def _fixed(option: Any) -> Any:
    if any(type(leaf) is Value for leaf in tree.leaves(option)):
        raise _Declined
    return option


def _array(x: Any) -> Value:
    if type(x) is not Value and (x := np.array(_fixed(x))).dtype in DTYPES:
        x = ops.constant(x)
    if type(x) is not Value or is_complex(x.dtype) or not x.type.size:
        raise _Declined
    return x


def _sort(
    gives_positions: bool,
    result: ArrayType,
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
) -> list[Value]:
    x = _array(a)
    x = ops.reshape(x, (x.type.size,)) if axis is None else x
    if not x.shape or x.shape != result.shape:
        raise _Declined
    axis = int(_fixed(axis) or 0) % len(x.shape)
    return [ops.Sort(axis, 0, x.shape[axis], gives_positions)(x)]


def _partition(
    gives_positions: bool, result: ArrayType, a: Any, kth: Any, axis: Any = -1, kind: Any = None, order: Any = None
) -> list[Value]:
    """Return a sort, and whether `kth` is in range."""
    (ordered,) = _sort(gives_positions, result, a, axis)
    length, ranks = result.shape[int(axis or 0)], ops.cast(_array(kth), INT64)
    is_inside = (ranks >= -length) & (ranks < length)
    return [ordered, ops.Reduce("minimum", (0,))(ops.reshape(is_inside, (is_inside.type.size,)))]


_forms(np.sort, np.ndarray.sort)(partial(_sort, False))
_forms(np.argsort, np.ndarray.argsort)(partial(_sort, True))
_forms(np.partition, np.ndarray.partition)(partial(_partition, False))
_forms(np.argpartition, np.ndarray.argpartition)(partial(_partition, True))


@_forms(np.searchsorted, np.ndarray.searchsorted)
def _searchsorted(result: ArrayType, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> list[Value]:
    row, values = _array(a), _array(v)
    if sorter is not None or side not in ("left", "right") or values.shape != result.shape:
        raise _Declined
    try:
        dtype = np.promote_types(row.dtype, values.dtype)
    except TypeError:  # bfloat16 has no common dtype with some others
        raise _Declined from None
    found = ops.SearchSorted(side)(ops.cast(row, dtype), ops.reshape(ops.cast(values, dtype), (result.size,)))
    return [ops.reshape(found, result.shape), ops.constant(np.array(True))]


@_forms(np.bincount)
def _bincount(result: ArrayType, x: Any, weights: Any = None, minlength: Any = 0) -> list[Value]:
    """Return the counts, and whether these labels give as many bins as those that were traced."""
    if (labels := _array(x)).dtype.kind not in "biu":
        raise _Declined
    labels = ops.cast(labels, INT64)
    if weights is None:
        terms = ops.full(1, ArrayType(labels.shape, np.dtype(np.int32) if labels.type.size < 2**31 else INT64))
    else:
        terms = ops.cast(_array(weights), FLOAT64)
    counts = ops.Scatter(accumulate=True)(ops.full(0, terms.type.with_shape(result.shape)), terms, labels)
    least, greatest = (ops.Reduce(extreme, (0,))(labels) for extreme in ("minimum", "maximum"))
    last = ops.apply("maximum", greatest, int(_fixed(minlength) or 0) - 1)
    return [ops.cast(counts, result.dtype), (least >= 0) & ops.apply("equal", last, result.size - 1)]
