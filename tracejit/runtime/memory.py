"""Arenas and result arrays. Both are recycled, since first touching a page costs more than filling it.

Everything is allocated by NumPy before a kernel runs, so a failure is a MemoryError with nothing written.
The lists here change only by single appends and pops, which are atomic.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from tracejit.ir.graph import ArrayType

_RECYCLED_FROM = 256 << 10  # malloc reuses smaller blocks by itself
_MOST_SPARE_BYTES = 256 << 20

_arenas: list[np.ndarray] = []
_spare: deque[_Block] = deque()
_leased: set[_Block] = set()


def aligned_bytes(size: int, alignment: int = 64) -> np.ndarray:
    if size >= 2**62:
        raise MemoryError(f"unable to allocate {size} bytes")
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def take_arena(size: int) -> np.ndarray:
    """Every program shares these, so there is one for each call in flight, as large as the largest need."""
    try:
        if (arena := _arenas.pop()).size >= size:
            return arena
        del arena
    except IndexError:
        pass
    return aligned_bytes(size)


give_back_arena = _arenas.append


class _Block:
    watcher: weakref.ref | None = None

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_bytes(size).data

    def release(self, _: object) -> None:
        self.watcher = None
        _leased.discard(self)
        _spare.append(self)
        if self.size > _MOST_SPARE_BYTES or len(_spare) > 1:
            with contextlib.suppress(IndexError):
                while sum(spare.size for spare in list(_spare)) > _MOST_SPARE_BYTES:
                    _spare.popleft()


def _spare_block(size: int) -> _Block:
    for block in reversed(list(_spare)):
        if block.size == size:
            try:
                _spare.remove(block)
            except ValueError:  # another thread took it first
                continue
            return block
    return _Block(size)


def _recycled(type: ArrayType, strides: tuple[int, ...], size: int) -> np.ndarray:
    # Every view of the result keeps `lease` alive, so the block comes back only when the last is gone.
    block = _spare_block(size)
    lease = np.frombuffer(block.memory, np.uint8)
    block.watcher = weakref.ref(lease, block.release)
    _leased.add(block)
    return np.ndarray(type.shape, type.dtype, lease, 0, strides)


def allocator(type: ArrayType, strides: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """Makes results with these strides, which are in elements and dense."""
    size, byte_strides = (type.size * type.dtype.itemsize, tuple(step * type.dtype.itemsize for step in strides))
    if size >= _RECYCLED_FROM:
        return partial(_recycled, type, byte_strides, size)
    if np.ndarray(type.shape, type.dtype, None, 0, byte_strides if size else None).flags.c_contiguous:
        return partial(np.empty, type.shape, type.dtype)
    return lambda: np.ndarray(type.shape, type.dtype, None, 0, byte_strides)
