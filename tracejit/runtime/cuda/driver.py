"""The GPU, through `cuda.bindings`. Every call is checked.

All of our work is ordered on one home stream. A call with another library's arrays runs on that library's stream,
joined to the home stream before and after. So memory that we free can be reused at once, without waiting.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tracejit.errors import DeviceError, missing_cuda_extra
from tracejit.ir.target import CudaTarget

HOME_STREAM = 1  # the legacy default stream, which PyTorch and CuPy use too unless told otherwise
_OLDEST_CAPABILITY = (7, 5)
_OLDEST_DRIVER = 13_000
_USE_THE_CPU = 'or use device="cpu".'
_SPAWN = 'CUDA cannot be used in a forked child. Start processes with the "spawn" method.'
# By a part of the status's name.
_ADVICE = {
    "NOT_INITIALIZED": _SPAWN,
    "STREAM_CAPTURE": "A compiled function is a CUDA graph already. Call it outside any other library's capture.",
    **dict.fromkeys(
        ("ILLEGAL", "MISALIGNED", "LAUNCH_FAILED", "ASSERT"),
        "An earlier kernel, of any library, spoiled the GPU for this process. Run under compute-sanitizer to find it.",
    ),
}


class Gpu:
    """Device 0, in the primary context that other libraries share."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise missing_cuda_extra() from None
        self.api, self.process = driver, os.getpid()
        self._lock = threading.RLock()
        try:
            self.call("cuInit", 0)
            self._device = self.call("cuDeviceGet", 0)
        except Exception as error:  # the bindings raise their own kinds when there is no driver to load
            raise DeviceError(
                f"no NVIDIA GPU can be used ({str(error).splitlines()[0]}). Check that `nvidia-smi` works and that "
                f"CUDA_VISIBLE_DEVICES hides nothing, {_USE_THE_CPU}"
            ) from None
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < _OLDEST_CAPABILITY or self.call("cuDriverGetVersion") < _OLDEST_DRIVER:
            raise DeviceError(
                f"tracejit needs compute capability 7.5 (this GPU has {capability}) and a driver for CUDA 13. "
                f"Update the driver, {_USE_THE_CPU}"
            )
        self.name = self.call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        self.target = CudaTarget(
            capability, self._attribute("MULTIPROCESSOR_COUNT"), self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        )
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        with self.current():
            self._event = self.call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.call("cuDeviceGetAttribute", attribute, self._device)

    def call(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self.api, name)(*args)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(
                f"the GPU is out of memory ({name}). Use a smaller batch, free other arrays, {_USE_THE_CPU}"
            )
        if status:
            advice = [text for part, text in _ADVICE.items() if part in status.name]
            raise DeviceError(" ".join([f"the CUDA driver call {name} failed with {status.name}.", *advice]))
        return results[0] if results else None

    def is_page_locked(self, address: int) -> bool:
        """Return whether host memory is page-locked.

        The driver knows no other host memory, and says so with an error that leaves nothing behind.
        """
        ordinal = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self.api.cuPointerGetAttribute(ordinal, address)[0] != self.api.CUresult.CUDA_ERROR_INVALID_VALUE

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current.

        One thread at a time submits work. Its own context, perhaps another GPU's, is restored afterwards.
        """
        with self._lock:
            self.call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self.call("cuCtxPopCurrent")

    def order(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for what `earlier` holds now. The context must be current."""
        if earlier != later:
            self.call("cuEventRecord", self._event, earlier)
            self.call("cuStreamWaitEvent", later, self._event, 0)

    @contextmanager
    def borrowing(self, streams: list[int]) -> Iterator[int]:
        """Choose the stream to work on: the first of `streams`, in order with the others and with the home stream."""
        stream, *others = dict.fromkeys([*streams, HOME_STREAM])
        with self.current():
            for other in others:
                self.order(other, stream)
            try:
                yield stream
            finally:
                for other in others:
                    self.order(stream, other)

    def release(self, *calls: tuple[str, Any]) -> None:
        """Destroy things that queued work may still use. It is for finalizers, which also run in forked children."""
        if os.getpid() == self.process:
            with self.current():
                self.call("cuStreamSynchronize", HOME_STREAM)
                for name, handle in calls:
                    self.call(name, handle)


_gpu: Gpu | None = None
_opening = threading.Lock()


def gpu() -> Gpu:
    global _gpu
    if _gpu is None:
        with _opening:
            _gpu = _gpu or Gpu()
    if os.getpid() != _gpu.process:
        raise DeviceError(_SPAWN)
    return _gpu
