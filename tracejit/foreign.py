"""Other libraries' arrays in main memory, seen as NumPy's without a copy.

No such library is imported here: whoever holds one of its arrays has loaded it already.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np

DLPACK_UNSIGNED, DLPACK_BFLOAT = 1, 4
DLPACK_CPU, DLPACK_CUDA, DLPACK_MANAGED = 1, 2, 13
_IN_MAIN_MEMORY = (1, 3, 11)  # plain, and page-locked for CUDA or ROCm
_VERSION_HEADER_BYTES, _FLAGS_OFFSET = 32, 24
_READ_ONLY, _IS_COPY = 1, 2  # flags of a versioned capsule
_NUMPY_TYPES = (np.ndarray, np.generic)
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow")
FOR_MODULES = 'For a PyTorch module, use torch.compile(module, backend="tracejit").'

_writes_are_undone: ContextVar[bool] = ContextVar("undoing", default=False)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    if _capsule_name(capsule) == b"dltensor_versioned":
        return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + _VERSION_HEADER_BYTES)
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def capsule_of(dlpack_array: Any, **options: Any) -> Any:
    """Export an array by DLPack 1.0, or by the older protocol if that is all that it knows."""
    try:
        return dlpack_array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return dlpack_array.__dlpack__(**options)


def allows_writes(capsule: Any) -> bool:
    """Return whether a capsule says that it holds the array's own memory, which may be written.

    One before 1.0 cannot.
    """
    if _capsule_name(capsule) != b"dltensor_versioned":
        return False
    return not _flags_of(capsule).value & (_READ_ONLY | _IS_COPY)


def mark_as_copy(capsule: Any) -> None:
    """Say in a capsule that it holds a copy of the array, if its version can."""
    if _capsule_name(capsule) == b"dltensor_versioned":
        _flags_of(capsule).value |= _IS_COPY


def _flags_of(capsule: Any) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + _FLAGS_OFFSET)


def is_immutable(x: Any) -> bool:
    """Return whether it belongs to a library whose arrays never change, whatever their capsules and interfaces say."""
    return any(base.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for base in type(x).__mro__)


class NeedsAutograd(TypeError):
    """Raised for a tensor that needs PyTorch's gradients.

    To go on would cut a tensor off from PyTorch's gradients without a word.
    """


def is_dlpack_type(kind: type) -> bool:
    """Return whether it is the type of another library's arrays, on any device."""
    return not issubclass(kind, _NUMPY_TYPES) and any("__dlpack__" in vars(base) for base in kind.__mro__)


def is_tensor(x: Any) -> bool:
    """Return whether x is a PyTorch tensor."""
    return issubclass(type(x), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_module(x: Any) -> bool:
    """Return whether x is a PyTorch module."""
    return issubclass(type(x), getattr(sys.modules.get("torch.nn"), "Module", ()))


def require_detached(tensor: Any) -> None:
    if getattr(tensor, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise NeedsAutograd(
            "a PyTorch tensor requires grad, and autograd cannot follow it here. To keep its gradient, wrap the "
            "function with tracejit.to_torch and pass the tensor as an argument. To go without, detach "
            "it outside the function, or call under torch.no_grad()."
        )


def note_write(tensor: Any) -> None:
    """Advance a tensor's version, so that autograd knows that what it has saved has changed."""
    if not _writes_are_undone.get():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


@contextmanager
def undoing_writes() -> Iterator[None]:
    """Return the context for a caller that puts back whatever is written in it, so that autograd need not be told."""
    token = _writes_are_undone.set(True)
    try:
        yield
    finally:
        _writes_are_undone.reset(token)


def is_lazy(x: Any) -> bool:
    """Return whether it is a tensor whose memory holds the conjugates or the negatives of its values."""
    return is_tensor(x) and (x.is_conj() or x.is_neg())


def memory_of(tensor: Any) -> np.ndarray:
    """Return the bytes that a tensor's storage holds."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def as_numpy(x: Any) -> Any:
    """Return `host_view(x)` if there is one, and otherwise `x`."""
    return x if not is_dlpack_type(type(x)) or (view := host_view(x)) is None else view


def host_view(dlpack_array: Any) -> np.ndarray | None:
    """Return a NumPy view of a DLPack array.

    None if it is on a GPU, and a BufferError if NumPy cannot see it for another reason.

    That of a lazy tensor is a read-only copy.
    """
    try:
        return _view_of_tensor(dlpack_array) if is_tensor(dlpack_array) else _view_by_dlpack(dlpack_array)
    except (NeedsAutograd, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        name = repr(type(dlpack_array).__name__)[1:-1]  # with its control characters escaped
        raise BufferError(f"this {name} cannot be seen as a NumPy array ({reason}).") from None


def _view_of_tensor(tensor: Any) -> np.ndarray | None:
    """Return a NumPy view of a PyTorch tensor.

    PyTorch's own conversion is several times quicker than its DLPack, which also overlooks the negative bit.
    """
    if tensor.is_cuda:
        return None
    require_detached(tensor)
    if tensor.is_conj() or tensor.is_neg():
        return _read_only(_view_of_tensor(tensor.resolve_conj().resolve_neg()))
    torch = sys.modules["torch"]
    return tensor.view(torch.int16).numpy().view(bfloat16_type()) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def _view_by_dlpack(dlpack_array: Any) -> np.ndarray | None:
    device = dlpack_array.__dlpack_device__()[0] if hasattr(dlpack_array, "__dlpack_device__") else _IN_MAIN_MEMORY[0]
    if device in (DLPACK_CUDA, DLPACK_MANAGED):
        return None
    if device not in _IN_MAIN_MEMORY:
        raise BufferError("it is neither in main memory nor on an NVIDIA GPU")
    capsule = capsule_of(dlpack_array)
    tensor, writeable = tensor_in(capsule), allows_writes(capsule) and not is_immutable(dlpack_array)
    if is_bfloat16 := (tensor.code, tensor.bits) == (DLPACK_BFLOAT, 16):
        tensor.code = DLPACK_UNSIGNED
    view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    view = view.view(bfloat16_type()) if is_bfloat16 else view
    return view if writeable else _read_only(view)


def _read_only(array: Any) -> np.ndarray:
    array.flags.writeable = False
    return array


def bfloat16_type() -> type:
    try:
        return (sys.modules.get("ml_dtypes") or importlib.import_module("ml_dtypes")).bfloat16
    except ImportError:
        raise BufferError("NumPy knows bfloat16 only through the package ml_dtypes, which is not installed") from None
