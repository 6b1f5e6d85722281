"""Arrays on the GPU: ours, other libraries' seen without a copy, and copies to and from NumPy."""

from __future__ import annotations

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tracejit.errors import DeviceError
from tracejit.foreign import (
    DLPACK_BFLOAT,
    DLPACK_CUDA,
    allows_writes,
    capsule_of,
    is_immutable,
    is_tensor,
    require_detached,
    tensor_in,
)
from tracejit.ir.dtypes import bfloat16_type, is_bfloat16
from tracejit.ir.graph import Shape
from tracejit.ir.index import dense_strides, reach
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.cuda.memory import Allocation

_UNNAMED_STREAM = -1  # by which a DLPack consumer says that it orders its work itself
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT16_TYPESTR = "<V2"  # as ml_dtypes and PyTorch spell it. Two plain bytes have no byte order: "|V2"


class DeviceArray:
    """An array in the GPU's memory. Compute with it in compiled functions; `np.asarray` copies it back."""

    device = "cuda"

    def __init__(
        self,
        address: int,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape | None,
        owner: Any,
        stream: int = HOME_STREAM,
        writeable: bool = True,
    ) -> None:
        self.address, self.shape, self.dtype, self.itemsize = address, shape, dtype, dtype.itemsize
        self.strides = tuple(step * dtype.itemsize for step in dense_strides(shape)) if strides is None else strides
        self.ndim, self.size = len(shape), math.prod(shape)
        self.base, self._owner = None if type(owner) is Allocation else owner, owner
        self.stream, self.flags = stream, SimpleNamespace(writeable=writeable)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def _interface(self) -> dict[str, Any]:
        data = self.address, not self.flags.writeable
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": self.strides, "version": 3}

    def address_map(self) -> np.ndarray:
        """Return an ndarray at this one's addresses, for NumPy's reasoning about them. Reading it would crash."""
        interface = self._interface() | {"data": (self.address or 1, False)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(self.dtype)

    def view_at(self, addresses: np.ndarray) -> DeviceArray:
        """Return the view of this array's memory that `addresses` is of its `address_map`."""
        address = addresses.__array_interface__["data"][0] if addresses.size else self.address
        writeable = self.flags.writeable and addresses.flags.writeable
        view = DeviceArray(address, addresses.shape, addresses.dtype, addresses.strides, self._owner, self.stream)
        view.base, view.flags.writeable = self if self.base is None else self.base, writeable
        return view

    def _mark_exported(self) -> None:
        if type(self._owner) is Allocation:
            self._owner.is_exported = True

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._mark_exported()  # this protocol never tells us which stream the consumer uses
        dense = self.strides == tuple(step * self.itemsize for step in dense_strides(self.shape))
        interface = self._interface() | {"stream": self.stream, "strides": None if dense else self.strides}
        return interface if self.size else interface | {"data": (0, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a device array is exported only in place. Use tracejit.to_device to move it.")
        if stream not in (None, 0, self.stream):
            self._mark_exported()
            if stream != _UNNAMED_STREAM:
                with gpu().current():
                    gpu().order(self.stream, stream)
        # NumPy builds the capsule, whose deleter must be native code. What it cannot know is then put right.
        as_bits = is_bfloat16(self.dtype)
        stand_in = self.address_map().view(np.uint16 if as_bits else self.dtype)
        stand_in.flags.writeable = self.flags.writeable
        capsule = stand_in.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        tensor.device_type, tensor.code = DLPACK_CUDA, DLPACK_BFLOAT if as_bits else tensor.code
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot become a NumPy array without a copy.")
        with gpu().borrowing([self.stream]) as stream:
            array = download(self, stream)
        return array if dtype is None else array.astype(dtype, copy=False)

    def item(self) -> Any:
        return self.__array__().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __len__(self) -> int:
        return len(self.address_map())

    def __format__(self, form: str) -> str:
        return format(self.__array__(), form)

    def __str__(self) -> str:
        return str(self.__array__())

    def __repr__(self) -> str:
        return f"DeviceArray({np.array2string(self.__array__(), separator=', ', prefix=' ' * 12)}, dtype={self.dtype})"

    def __reduce__(self) -> tuple:
        return to_gpu, (self.__array__(),)


def span_of(array: Any) -> tuple[int, int]:
    """Return the bytes that an array's elements lie within, as (offset from its first element, size)."""
    if not array.size:
        return 0, 0
    low, high = reach(array.shape, array.strides)
    return low, high - low + array.itemsize


def empty_like(array: Any) -> DeviceArray:
    """Return an empty array with the same strides, and a first element as aligned as any allocation."""
    offset, size = span_of(array)
    lead = -offset + offset % 256
    allocation = Allocation(lead + offset + size)
    return DeviceArray(allocation.address + lead, array.shape, array.dtype, array.strides, allocation)


def copy_span(target: Any, source: Any, stream: int) -> None:
    """Copy between arrays of the same strides, gaps included. A copy to the host has finished when this returns."""
    (offset, size), device = span_of(source), gpu()
    sides = ["D" if type(array) is DeviceArray else "H" for array in (source, target)]
    addresses = [a.address + offset if type(a) is DeviceArray else byte_bounds(a)[0] for a in (target, source)]
    if size:
        device.call("cuMemcpy{}to{}Async".format(*sides), *addresses, size, stream)
    if sides[1] == "H":
        device.call("cuStreamSynchronize", stream)


def download(array: DeviceArray, stream: int) -> np.ndarray:
    offset, size = span_of(array)
    host = np.ndarray(array.shape, array.dtype, np.empty(size, np.uint8), -offset, array.strides if size else None)
    copy_span(host, array, stream)
    return host


def to_gpu(array: np.ndarray) -> DeviceArray:
    array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="K")
    with gpu().current():
        copy_span(placed := empty_like(array), array, HOME_STREAM)
    return placed


def view_of(x: Any) -> DeviceArray:
    """Return a view of any library's GPU array."""
    if type(x) is DeviceArray:
        return x
    if is_tensor(x):
        require_detached(x)
        torch = sys.modules["torch"]
        if x.is_neg():
            raise DeviceError("this tensor's memory holds the negatives of its values. Call resolve_neg() first.")
        # Its interface names no stream, and refuses a tensor that requires grad.
        view = _from_interface(x.detach().__cuda_array_interface__, x, torch.cuda.current_stream(x.device).cuda_stream)
    elif "stream" in (interface := getattr(x, "__cuda_array_interface__", {})) or not hasattr(x, "__dlpack__"):
        view = _from_interface(interface, x, interface.get("stream"))
    else:
        capsule = capsule_of(x, stream=HOME_STREAM)
        view = _from_capsule(capsule, writeable=not interface["data"][1] if interface else allows_writes(capsule))
    view.flags.writeable &= not is_immutable(x)
    if view.size:
        with (device := gpu()).current():
            ordinal = device.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            if (found := device.call("cuPointerGetAttribute", ordinal, view.address)) != 0:
                raise DeviceError(f"an array is on GPU {found}, and tracejit uses GPU 0. Set CUDA_VISIBLE_DEVICES.")
    return view


def _bfloat16() -> np.dtype:
    if (kind := bfloat16_type()) is None:
        raise DeviceError("a device array holds bfloat16, which NumPy knows only through ml_dtypes. Import that first.")
    return np.dtype(kind)


def _from_interface(interface: dict[str, Any], owner: Any, stream: int | None) -> DeviceArray:
    if interface.get("mask") is not None:
        raise TypeError("a masked device array is not supported. Fill it first.")
    (address, read_only), strides = interface["data"], interface.get("strides")
    shape, typestr = tuple(interface["shape"]), interface["typestr"]
    dtype = _bfloat16() if typestr == _BFLOAT16_TYPESTR else np.dtype(typestr)
    return DeviceArray(address, shape, dtype, strides and tuple(strides), owner, stream or HOME_STREAM, not read_only)


def _from_capsule(capsule: Any, writeable: bool) -> DeviceArray:
    """Return a device array for a DLPack capsule.

    The capsule is kept rather than consumed, so its own destructor hands the memory back.
    """
    tensor = tensor_in(capsule)
    dtype = np.dtype(f"{_DLPACK_KINDS.get(tensor.code, 'V')}{tensor.bits // 8}")
    dtype = _bfloat16() if (tensor.code, tensor.bits) == (DLPACK_BFLOAT, 16) else dtype
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.ndim])
    return DeviceArray(tensor.data + tensor.byte_offset, shape, dtype, strides, capsule, writeable=writeable)
