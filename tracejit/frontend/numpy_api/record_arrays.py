"""The functions that make record arrays, other than `np.zeros` and `np.empty`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend import records
from tracejit.frontend.core.extents import as_shape
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse_opaque
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.operands import as_array

implements = Registry()


def _require_separate_fields(dtype: np.dtype) -> None:
    if not records.has_separate_fields(dtype):
        refuse_opaque(f"a record array of dtype {dtype} cannot be compiled.")


@implements(np.recarray, creates=True)
def recarray(shape: Any, dtype: Any = None, *, formats: Any = None, names: Any = None, aligned: bool = False) -> Any:
    dtype = np.recarray(0, dtype, formats=formats, names=names, aligned=aligned).dtype
    _require_separate_fields(dtype)
    return records.zeroed(as_shape(shape), dtype, np.recarray)


@implements(np.rec.fromarrays)
def fromarrays(
    arrayList: Any, dtype: Any = None, *, formats: Any = None, names: Any = None, aligned: bool = False
) -> Any:
    arrays = [*map(as_array, arrayList)]
    if formats is None and dtype is None:
        formats = [array.dtype for array in arrays]
    dtype = np.recarray(0, dtype, formats=formats, names=names, aligned=aligned).dtype
    _require_separate_fields(dtype)
    if len(dtype) != len(arrays):
        raise ValueError("mismatch between the number of fields and the number of arrays")
    shape = arrays[0].shape[: arrays[0].ndim - dtype[0].ndim]
    result = records.zeroed(shape, dtype, np.recarray)
    for number, (name, array) in enumerate(zip(dtype.names, arrays)):
        if array.shape[: array.ndim - dtype[name].ndim] != shape:
            raise ValueError(f'array-shape mismatch in array {number} ("{name}")')
        result[name] = array
    return result


def view(a: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace the method `view`. Runs of an array's elements may be seen as records, whose fields all have its dtype."""
    dtype: Any = (
        np.dtype(args[0]) if len(args) == 1 and not kwargs and isinstance(args[0], np.dtype | list) else a.dtype
    )
    offsets = [dtype.fields[name][1] for name in dtype.names] if dtype.fields and dtype.names else []
    is_uniform = records.has_separate_fields(dtype) and all(dtype[n] == a.dtype for n in range(len(dtype)))
    if not is_uniform or any(n % a.itemsize for n in (*offsets, dtype.itemsize)) or a.python_type is not np.ndarray:
        return call_library("view", a.python_type.view, a, *args, **kwargs)
    count = dtype.itemsize // a.itemsize
    if not a.ndim or a.element_strides[-1] != 1 or a.shape[-1] % count:
        return call_library("view", np.ndarray.view, a, dtype)
    places: dict[records.FieldPath, slice] = {
        (name,): slice(offset // a.itemsize, None, count) for name, offset in zip(dtype.names or (), offsets)
    }
    outline, origin = records.outline_of((*a.shape[:-1], a.shape[-1] // count)), (np.ndarray.view, (a, dtype))
    return records.RecordArray(records.Records(dtype, np.ndarray, outline, lambda path: a[..., places[path]], origin))
