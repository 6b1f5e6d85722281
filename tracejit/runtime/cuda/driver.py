"""The GPU, through `cuda.bindings`. Every call is checked.

All of our work is ordered on one home stream. A call with another library's arrays runs on that library's stream,
joined to the home stream before and after. So memory that we free can be reused at once, without waiting.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from tracejit import config
from tracejit.errors import DeviceError, missing_cuda_extra
from tracejit.ir.target import CudaTarget

HOME_STREAM = 1  # the legacy default stream, which PyTorch and CuPy use too unless told otherwise
ALIGNMENT = 16  # which the kernels assume of every array's first element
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


class _Current:
    """Makes a context current. One thread at a time submits work, and gets back its own context afterwards."""

    def __init__(self, device: Gpu) -> None:
        self._device, self._lock = device, threading.RLock()

    def __enter__(self) -> None:
        device = self._device
        try:
            self._lock.acquire()
            (status,) = device.api.cuCtxPushCurrent(device.context)
            if status:
                device.fail("cuCtxPushCurrent", status)
        except BaseException:
            with suppress(RuntimeError):  # Ctrl-C may have come while another thread held the lock
                self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._device.api.cuCtxPopCurrent()
        finally:
            self._lock.release()


class Gpu:
    """This process's device, in the primary context that other libraries share.

    It is device 0, except that the MPI ranks on one host take the visible devices in turn.
    """

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise missing_cuda_extra() from None
        self.api, self.is_forked = driver, False
        self._current, self._released = _Current(self), list[tuple[str, Any]]()
        try:
            self.call("cuInit", 0)
            self.ordinal = config.local_rank() % self.call("cuDeviceGetCount")
            self._device = self.call("cuDeviceGet", self.ordinal)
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
        self.context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self._home = driver.CUstream(HOME_STREAM)
        with self.current():
            self._event = self.new_event()
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.call("cuDeviceGetAttribute", attribute, self._device)

    def call(self, name: str, *args: Any) -> Any:
        results = getattr(self.api, name)(*args)
        if results[0]:
            self.fail(name, results[0])
        return results[1] if len(results) > 1 else None

    def fail(self, name: str, status: Any) -> NoReturn:
        """Raise the error for a driver call that has returned `status`."""
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(
                f"the GPU is out of memory ({name}). Use a smaller batch, free other arrays, {_USE_THE_CPU}"
            )
        advice = [text for part, text in _ADVICE.items() if part in status.name]
        raise DeviceError(" ".join([f"the CUDA driver call {name} failed with {status.name}.", *advice]))

    def is_done(self, query: str, handle: Any) -> bool:
        """Return the answer of cuEventQuery or cuStreamQuery."""
        (status,) = getattr(self.api, query)(handle)
        if status and status != self.api.CUresult.CUDA_ERROR_NOT_READY:
            self.fail(query, status)
        return not status

    def handle_of(self, stream: int) -> Any:
        """Return a stream in the form that the bindings take most quickly."""
        return self._home if stream == HOME_STREAM else stream

    def new_event(self) -> Any:
        return self.call("cuEventCreate", self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def current(self) -> _Current:
        """Return the context manager within which this thread may use the driver."""
        return self._current

    def order(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for what `earlier` holds now. The context must be current."""
        if earlier != later:
            self.call("cuEventRecord", self._event, earlier)
            self.call("cuStreamWaitEvent", later, self._event, 0)

    def order_after_all(self, stream: int) -> None:
        """Make a stream wait for what every stream holds now. The context must be current."""
        self.call("cuCtxRecordEvent", self.context, self._event)
        self.call("cuStreamWaitEvent", stream, self._event, 0)

    def borrow(self, streams: Sequence[int]) -> int:
        """Return the stream to work on, once it follows all of `streams` and the home stream."""
        stream, others = _working_stream(streams)
        for other in others:
            self.order(other, stream)
        return stream

    def give_back(self, streams: Sequence[int]) -> None:
        """Make the streams that were borrowed follow the work that has been queued since."""
        stream, others = _working_stream(streams)
        for other in others:
            self.order(stream, other)

    @contextmanager
    def borrowing(self, streams: Sequence[int]) -> Iterator[int]:
        """Make the context current, and borrow `streams`."""
        with self.current():
            stream = self.borrow(streams)
            try:
                yield stream
            finally:
                self.give_back(streams)

    def release(self, *calls: tuple[str, Any]) -> None:
        """Note the calls that destroy some things, which queued work may still use.

        It is for finalizers. They run at any moment, such as within another library's capture, so they call no driver.
        """
        self._released += calls

    def destroy_released(self) -> None:
        """Destroy what has been released, once the work that may use it has ended. The context must be current."""
        if calls := [self._released.pop() for _ in range(len(self._released))]:
            self.call("cuStreamSynchronize", HOME_STREAM)
            for name, handle in calls:
                self.call(name, handle)


def _working_stream(streams: Sequence[int]) -> tuple[int, Sequence[int]]:
    """Return the first of `streams` that is not the home stream, if there is one, and the others with that."""
    if not streams:
        return HOME_STREAM, ()
    stream, *others = dict.fromkeys([*[each for each in streams if each != HOME_STREAM], HOME_STREAM])
    return stream, others


_gpu: Gpu | None = None
_opening = threading.Lock()


def gpu() -> Gpu:
    global _gpu
    if _gpu is None:
        with _opening:
            _gpu = _gpu or Gpu()
    if _gpu.is_forked:
        raise DeviceError(_SPAWN)
    return _gpu


def is_open() -> bool:
    """Return whether this process has used the GPU."""
    return _gpu is not None and not _gpu.is_forked
