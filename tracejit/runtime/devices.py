"""The way to arrays on the GPU, which loads the CUDA runtime only when a program has one."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.foreign import DLPACK_CUDA, DLPACK_MANAGED, is_tensor

if TYPE_CHECKING:
    from tracejit.runtime.cuda.arrays import DeviceArray

_ARRAYS = "tracejit.runtime.cuda.arrays"


@cache
def _arrays() -> Any:
    return importlib.import_module(_ARRAYS)


def is_on_gpu(x: Any) -> bool:
    """Return whether `x` is an array of any library that lives on a GPU."""
    if is_tensor(x):
        return x.is_cuda
    kind = type(x)
    if hasattr(kind, "__dlpack_device__"):
        return x.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    return hasattr(kind, "__cuda_array_interface__") or "__cuda_array_interface__" in getattr(x, "__dict__", ())


def may_have_gpu_arrays() -> bool:
    """Return whether this package's GPU arrays, or numba's, can exist in this process."""
    driver = sys.modules.get("tracejit.runtime.cuda.driver")
    return (driver is not None and driver.is_open()) or "numba.cuda" in sys.modules


def device_view(x: Any) -> DeviceArray | None:
    """Return a view of any library's GPU array, or None for anything else."""
    if type(x).__module__ == _ARRAYS:  # every call asks this of each of its device arrays
        return x
    if not is_on_gpu(x):
        return None
    return _arrays().view_of(x)


def to_gpu(array: np.ndarray) -> DeviceArray:
    """Return a copy of an array in the GPU's memory."""
    return _arrays().to_gpu(array)


def release_spare() -> None:
    """Give the GPU's driver all the memory that no array or program is using, if this process has used a GPU."""
    if _ARRAYS not in sys.modules:
        return
    from tracejit.runtime.cuda import driver, memory, staging

    if driver.is_open():
        staging.release_staging()
        memory.release_arena()
        memory.release_spare()
