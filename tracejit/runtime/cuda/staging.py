"""Page-locked memory, through which uploads pass.

An upload from pageable memory may wait for all that its stream holds, and one from the caller's page-locked memory is
read after the call has returned. A copy in memory of our own has neither fault.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import deque

from tracejit.ir.index import round_up
from tracejit.runtime.cuda.driver import gpu

_SEGMENT_BYTES = 4 << 20
_MOST_SEGMENTS = 16  # the host waits once it is this far ahead of the GPU
_ALIGNMENT = 256


class PageLocked:
    """A block of page-locked host memory, which kernels can also reach. The context must be current."""

    def __init__(self, size: int) -> None:
        device = gpu()
        self.address = int(device.call("cuMemHostAlloc", size, device.api.CU_MEMHOSTALLOC_DEVICEMAP))
        weakref.finalize(self, device.release, ("cuMemFreeHost", self.address)).atexit = False
        self.device_address = int(device.call("cuMemHostGetDevicePointer", self.address, 0))


class _RingSegment(PageLocked):
    """A part of the ring, filled from its start. Once it is full, `drained` follows the last copy out of it."""

    def __init__(self) -> None:
        super().__init__(_SEGMENT_BYTES)
        device = gpu()
        self.used, self.drained = 0, device.new_event()
        weakref.finalize(self, device.release, ("cuEventDestroy", self.drained)).atexit = False


_ring: deque[_RingSegment] = deque()  # the one that is being filled comes last


def _reserve(size: int, stream: int) -> int:
    """Return the address of `size` bytes that no queued copy reads."""
    if not _ring or _ring[-1].used + size > _SEGMENT_BYTES:
        _turn(stream)
    segment = _ring[-1]
    address = segment.address + segment.used
    segment.used += round_up(size, _ALIGNMENT)
    return address


def _turn(stream: int) -> None:
    """Close the last segment, and open the oldest if its copies are done or the ring may not grow."""
    device = gpu()
    if _ring:
        device.call("cuEventRecord", _ring[-1].drained, stream)
    if len(_ring) == _MOST_SEGMENTS or (_ring and device.is_done("cuEventQuery", _ring[0].drained)):
        device.call("cuEventSynchronize", _ring[0].drained)
        _ring[0].used = 0
        _ring.rotate(-1)
    else:
        _ring.append(_RingSegment())


def upload(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy of `size` bytes between two addresses. The source has been read when this returns.

    The context must be current, and the stream must follow all our earlier work.
    """
    for start in range(0, size, _SEGMENT_BYTES):
        length = min(size - start, _SEGMENT_BYTES)
        ctypes.memmove(staged := _reserve(length, stream), source + start, length)
        gpu().call("cuMemcpyHtoDAsync", target + start, staged, length, stream)


def release_staging() -> None:
    with gpu().current():
        _ring.clear()
