"""The way to arrays on the GPU, which loads the CUDA runtime only when a program has one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.foreign import DLPACK_CUDA, DLPACK_MANAGED

if TYPE_CHECKING:
    from tracejit.runtime.cuda.arrays import DeviceArray


def is_on_gpu(x: Any) -> bool:
    """Return whether `x` is an array of any library that lives on a GPU."""
    kind = type(x)
    if hasattr(kind, "__dlpack_device__"):
        return x.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    return hasattr(kind, "__cuda_array_interface__") or "__cuda_array_interface__" in getattr(x, "__dict__", ())


def device_view(x: Any) -> DeviceArray | None:
    """Return a view of any library's GPU array, or None for anything else."""
    if not is_on_gpu(x):
        return None
    from tracejit.runtime.cuda import arrays

    return arrays.view_of(x)


def to_gpu(array: np.ndarray) -> DeviceArray:
    """Return a copy of an array in the GPU's memory."""
    from tracejit.runtime.cuda import arrays

    return arrays.to_gpu(array)
