"""PyTorch, which is imported only when it is needed, and results as its tensors."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from tracejit.ir.dtypes import is_bfloat16
from tracejit.runtime.cuda.arrays import DeviceArray


def pytorch() -> Any:
    try:
        return sys.modules.get("torch") or importlib.import_module("torch")
    except ModuleNotFoundError as error:
        raise ImportError("to_torch needs PyTorch. Install it with `pip install torch`.") from error


def as_tensor(array: Any) -> Any:
    """Return an array as a tensor, without a copy."""
    torch = pytorch()
    if type(array) is DeviceArray:
        return torch.from_dlpack(array)
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)
