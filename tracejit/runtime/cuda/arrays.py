"""Arrays on the GPU: ours, other libraries' seen without a copy, and copies to and from NumPy."""

from __future__ import annotations

import datetime
import math
import sys
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tracejit.errors import DeviceError
from tracejit.foreign import (
    DLPACK_BFLOAT,
    DLPACK_CPU,
    DLPACK_CUDA,
    allows_writes,
    capsule_of,
    is_immutable,
    is_tensor,
    mark_as_copy,
    require_detached,
    tensor_in,
)
from tracejit.ir.dtypes import bfloat16_type, is_bfloat16
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import Shape
from tracejit.ir.index import dense_strides, reach
from tracejit.ir.sizes import symbols_of
from tracejit.runtime.cuda import staging
from tracejit.runtime.cuda.driver import ALIGNMENT, HOME_STREAM, gpu
from tracejit.runtime.cuda.memory import Allocation
from tracejit.runtime.formulas import Formulas, Numbers

_UNNAMED_STREAM = -1  # by which a DLPack consumer says that it orders its work itself
_CAPSULE = type(vars(datetime)["datetime_CAPI"])  # which has no name before Python 3.13
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT16_TYPESTR = "<V2"  # as ml_dtypes and PyTorch spell it. Two plain bytes have no byte order: "|V2"


@lru_cache(maxsize=1024)
def _dense_byte_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(step * itemsize for step in dense_strides(shape))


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
        self.strides = _dense_byte_strides(shape, self.itemsize) if strides is None else strides
        self.ndim, self.size = len(shape), math.prod(shape)
        self.base, self._owner = None if type(owner) is Allocation else owner, owner
        # DLPack does not name the owner's stream, on which the memory may be reused as soon as a call returns.
        self.stream, self.is_on_unknown_stream = stream, type(owner) is _CAPSULE
        # Whether a kernel can be given it with nothing to copy or to wait for.
        self.is_ready = stream == HOME_STREAM and not address % ALIGNMENT and not self.is_on_unknown_stream
        if not writeable:
            self.flags.writeable = False

    @cached_property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(writeable=True)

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
            self._owner.mark_exported()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._mark_exported()  # this protocol never tells us which stream the consumer uses
        dense = self.strides == _dense_byte_strides(self.shape, self.itemsize)
        interface = self._interface() | {"stream": self.stream, "strides": None if dense else self.strides}
        return interface if self.size else interface | {"data": (0, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, gpu().ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device == (DLPACK_CPU, 0) and copy is not False:
            capsule = _capsule(self.__array__(), dl_device, max_version)
        elif dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a device array can be exported only on its own GPU, or as a copy in main memory.")
        elif copy:
            capsule = copy_of(self).__dlpack__(stream=stream, max_version=max_version)
        else:
            return self._export(stream, max_version)
        mark_as_copy(capsule)
        return capsule

    def _export(self, stream: int | None, max_version: Any) -> Any:
        if stream not in (None, 0, self.stream):
            self._mark_exported()
            if stream != _UNNAMED_STREAM:
                with gpu().current():
                    gpu().order(self.stream, stream)
        stand_in = self.address_map()
        stand_in.flags.writeable = self.flags.writeable
        return _capsule(stand_in, self.__dlpack_device__(), max_version)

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
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __format__(self, form: str) -> str:
        return format(self.__array__(), form)

    def __str__(self) -> str:
        return str(self.__array__())

    def __repr__(self) -> str:
        return f"DeviceArray({np.array2string(self.__array__(), separator=', ', prefix=' ' * 12)}, dtype={self.dtype})"

    def __reduce__(self) -> tuple:
        return to_gpu, (self.__array__(),)


def _capsule(array: np.ndarray, device: tuple[int, int], max_version: Any) -> Any:
    """Return a DLPack capsule for the memory at an array's addresses on `device`.

    NumPy builds it, since its deleter must be native code. What NumPy cannot know is then put right.
    """
    as_bits = is_bfloat16(array.dtype)
    capsule = (array.view(np.uint16) if as_bits else array).__dlpack__(max_version=max_version)
    tensor = tensor_in(capsule)
    (tensor.device_type, tensor.device_id), tensor.code = device, DLPACK_BFLOAT if as_bits else tensor.code
    return capsule


def span_of(array: Any) -> tuple[int, int]:
    """Return the bytes that an array's elements lie within, as (offset from its first element, size)."""
    if not array.size:
        return 0, 0
    low, high = reach(array.shape, array.strides)
    return low, high - low + array.itemsize


def _allocator_like(array: Any, formulas: Formulas | None = None) -> Callable[..., DeviceArray]:
    """Return a function that makes empty arrays with these strides, whose first elements are aligned.

    If the shape or the strides are symbolic, it takes a call's numbers.
    """
    offset, size = span_of(array)
    lead = -offset + offset % 256
    size += lead + offset
    fields, new = vars(DeviceArray(0, array.shape, array.dtype, array.strides, None)), object.__new__

    def allocate(numbers: Numbers = ()) -> DeviceArray:
        made = new(DeviceArray)  # a call makes one for each result, and `__init__` would take five times as long
        made.__dict__ = fields.copy()
        made._owner = allocation = Allocation(size)
        made.address = allocation.address + lead
        return made

    if formulas is None or not symbols_of([*array.shape, *array.strides]):
        return allocate
    shape, strides, counts = map(formulas.getter, (array.shape, array.strides, (array.size, size, lead)))

    def allocate_for(numbers: Numbers) -> DeviceArray:
        made = new(DeviceArray)
        made.__dict__ = fields.copy()
        made.shape, made.strides, (made.size, length, skipped) = shape(numbers), strides(numbers), counts(numbers)
        made._owner = allocation = Allocation(length)
        made.address = allocation.address + skipped
        return made

    return allocate_for


def allocator(buffer: Buffer, formulas: Formulas | None = None) -> Callable[..., DeviceArray]:
    """Return a function that makes arrays for a buffer, from a call's numbers. It needs the context to be current."""
    (shape, dtype), strides = buffer.type, buffer.strides or ()
    array = DeviceArray(0, shape, dtype, tuple(step * dtype.itemsize for step in strides), None)
    return _allocator_like(array, formulas)


def empty_like(array: Any) -> DeviceArray:
    return _allocator_like(array)()


def host_like(array: Any) -> np.ndarray:
    """Return an empty NumPy array with the same strides."""
    offset, size = span_of(array)
    return np.ndarray(array.shape, array.dtype, np.empty(size, np.uint8), -offset, array.strides if size else None)


def copy_span(target: Any, source: Any, stream: int) -> None:
    """Copy between arrays of the same strides, gaps included. A host array is done with when this returns."""
    offset, size = (0, source.nbytes) if type(source) is np.ndarray and source.flags.forc else span_of(source)
    if type(source) is not DeviceArray:
        staging.upload(target.address + offset, source.ctypes.data + offset, size, stream)
    elif type(target) is not DeviceArray:
        if size:
            gpu().call("cuMemcpyDtoHAsync", target.ctypes.data + offset, source.address + offset, size, stream)
        gpu().call("cuStreamSynchronize", stream)
    elif size:
        gpu().call("cuMemcpyDtoDAsync", target.address + offset, source.address + offset, size, stream)


def upload(target: DeviceArray, source: np.ndarray, stream: int) -> None:
    """Copy a NumPy array of any strides. What lies in the target's gaps is lost."""
    if source.strides != target.strides:
        source, original = host_like(target), source
        source[...] = original
    copy_span(target, source, stream)


def download(array: DeviceArray, stream: int) -> np.ndarray:
    copy_span(host := host_like(array), array, stream)
    return host


def copy_of(array: DeviceArray) -> DeviceArray:
    """Return a copy with the same strides."""
    with gpu().current():
        copy = empty_like(array)
        with gpu().borrowing([array.stream]) as stream:
            copy_span(copy, array, stream)
    return copy


def to_gpu(array: np.ndarray) -> DeviceArray:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    array = array.astype(dtype, order="K", copy=not array.flags.forc)
    with gpu().current():
        copy_span(placed := empty_like(array), array, HOME_STREAM)
    return placed


def view_of(x: Any) -> DeviceArray:
    """Return a view of any library's GPU array."""
    if type(x) is DeviceArray:
        return x
    if is_tensor(x):
        return _from_tensor(x)
    if "stream" in (interface := getattr(x, "__cuda_array_interface__", {})) or not hasattr(x, "__dlpack__"):
        view = _from_interface(interface, x, interface.get("stream"))
    else:
        capsule = capsule_of(x, stream=HOME_STREAM)
        view = _from_capsule(capsule, writeable=not interface["data"][1] if interface else allows_writes(capsule))
    if is_immutable(x):
        view.flags.writeable = False
    if view.size:
        attribute = gpu().api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with gpu().current():
            _require_our_gpu(gpu().call("cuPointerGetAttribute", attribute, view.address))
    return view


def _require_our_gpu(ordinal: int) -> None:
    if ordinal != gpu().ordinal:
        raise DeviceError(
            f"an array is on GPU {ordinal}, and this process uses GPU {gpu().ordinal}. Move the array there, "
            "or choose the GPU with CUDA_VISIBLE_DEVICES."
        )


def _from_tensor(tensor: Any) -> DeviceArray:
    """Return a view of a PyTorch tensor. Its array interface is slow, names no stream, and hides the lazy bits."""
    require_detached(tensor)
    if tensor.is_neg() or tensor.is_conj():
        held, resolve = ("negatives", "resolve_neg") if tensor.is_neg() else ("conjugates", "resolve_conj")
        raise DeviceError(f"this tensor's memory holds the {held} of its values. Call {resolve}() first.")
    _require_our_gpu(ordinal := tensor.get_device())
    dtype, stream = _dtype_named(tensor.dtype), _stream_finder(sys.modules["torch"])(ordinal)
    # PyTorch leaves any stride on an axis of one element, which would make a new signature of a dense tensor.
    strides = None if tensor.is_contiguous() else tuple([step * dtype.itemsize for step in tensor.stride()])
    view = DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, strides, tensor, stream or HOME_STREAM)
    if view.size and not view.address:
        raise DeviceError("this tensor has no memory of its own. Pass a plain, dense tensor.")
    return view


@cache
def _dtype_named(torch_dtype: Any) -> np.dtype:
    name = str(torch_dtype).removeprefix("torch.")
    if name != "bfloat16" and name not in np.sctypeDict:
        raise DeviceError(f"a tensor holds {name}, which NumPy does not have. Convert it to another dtype.")
    return _bfloat16() if name == "bfloat16" else np.dtype(name)


def _stream_finder(torch: Any) -> Callable[[int], int]:
    """Return the function that gives the handle of PyTorch's current stream on a device.

    The public way builds a `Stream`, which takes longer than all the rest of a view.
    """
    quick = getattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream", None)
    return quick or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)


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
