"""What timing needs of the GPU that tracejit runs on, asked of its driver directly."""

from functools import cache
from typing import Any

_LEGACY_STREAM = 1  # where tracejit queues its work


def _call(function: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


@cache
def _primary_context() -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))


def _in_context(function: str, *arguments: Any) -> None:
    _call("cuCtxPushCurrent", _primary_context())
    try:
        _call(function, *arguments)
    finally:
        _call("cuCtxPopCurrent")


def name() -> str:
    return _call("cuDeviceGetName", 256, _call("cuDeviceGet", 0)).partition(b"\0")[0].decode()


def wait(_: object = None) -> None:
    _in_context("cuCtxSynchronize")


def copy(target: int, source: int, size: int) -> None:
    """Queue a copy between two addresses on the device."""
    _in_context("cuMemcpyDtoDAsync", target, source, size, _LEGACY_STREAM)
