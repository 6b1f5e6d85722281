"""A program knows a complex array as a real one with a last axis of 2. Its caller sees views of the same memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.ir.dtypes import complex_dtype, is_complex, part_dtype
from tracejit.ir.ops.complex import as_pairs, from_pairs
from tracejit.ir.plan import Boundary


def _retyped(array: Any, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Return a view of a device array, with the same owner and stream."""
    view = object.__new__(type(array))
    vars(view).update(vars(array), dtype=dtype, itemsize=dtype.itemsize, shape=shape, strides=strides)
    view.ndim, view.size = len(shape), array.nbytes // dtype.itemsize
    return view


def _argument(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return as_pairs(array)
    dtype = part_dtype(array.dtype)
    return _retyped(array, dtype, (*array.shape, 2), (*array.strides, dtype.itemsize))


def _result(pairs: Any) -> Any:
    if isinstance(pairs, np.ndarray):
        return from_pairs(pairs)
    return _retyped(pairs, complex_dtype(pairs.dtype), pairs.shape[:-1], pairs.strides[:-1])


def with_complex_arrays(program: Callable[..., list[Any]], boundary: Boundary) -> Callable[..., list[Any]]:
    """Wrap a program so that it takes and returns complex arrays.

    `boundary` is the one that was traced, and `program` was built from its real form.
    """
    graph = boundary.graph
    inputs, outputs = (
        [position for position, value in enumerate(values) if is_complex(value.dtype)]
        for values in (graph.inputs, graph.outputs[: len(boundary.result_strides)])
    )
    if not inputs and not outputs:
        return program

    def run(*given: Any) -> list[Any]:
        arguments = list(given)
        for position in inputs:
            arguments[position] = _argument(arguments[position])
        results = program(*arguments)
        for position in outputs:
            results[position] = _result(results[position])
        return results

    return run
