"""What timing needs of the GPU that tracejit runs on, asked of its driver directly."""

import time
from functools import cache
from statistics import median
from typing import Any

_LEGACY_STREAM = 1  # where tracejit queues its work
# A round trip to an idle card takes microseconds. One that waits for another process's time slice takes far longer.
_QUIET_SECONDS = 3e-4


def _call(function: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


@cache
def _primary_context() -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))


def _in_context(function: str, *arguments: Any) -> Any:
    _call("cuCtxPushCurrent", _primary_context())
    try:
        return _call(function, *arguments)
    finally:
        _call("cuCtxPopCurrent")


def name() -> str:
    return _call("cuDeviceGetName", 256, _call("cuDeviceGet", 0)).partition(b"\0")[0].decode()


def wait(_: object = None) -> None:
    _in_context("cuCtxSynchronize")


def copy(target: int, source: int, size: int) -> None:
    """Queue a copy between two addresses on the device."""
    _in_context("cuMemcpyDtoDAsync", target, source, size, _LEGACY_STREAM)


def allocate(size: int) -> int:
    """Return the address of new memory on the device, filled with ones."""
    address = int(_in_context("cuMemAlloc", size))
    _in_context("cuMemsetD8Async", address, 1, size, _LEGACY_STREAM)
    return address


def free(address: int) -> None:
    _in_context("cuMemFree", address)


@cache
def _probed_byte() -> int:
    return allocate(1)


def _round_trip_seconds() -> float:
    start = time.perf_counter()
    _in_context("cuMemsetD8Async", _probed_byte(), 0, 1, _LEGACY_STREAM)
    wait()
    return time.perf_counter() - start


def becomes_quiet(seconds: float) -> bool:
    """Wait for the work that other processes have queued, and return whether it ended within `seconds`."""
    deadline = time.monotonic() + seconds
    while median(_round_trip_seconds() for _ in range(9)) > _QUIET_SECONDS:
        if time.monotonic() > deadline:
            return False
    return True
