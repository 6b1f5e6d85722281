"""Arenas and result arrays. Both are recycled, since first touching a page costs more than filling it.

Everything is allocated by NumPy before a kernel runs, so a failure is a MemoryError with nothing written.
The lists here change only by single appends and pops, which are atomic.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from tracejit.ir.graph import ArrayType, Shape

_RECYCLED_FROM = 256 << 10  # malloc reuses smaller blocks by itself
_MOST_SPARE_BYTES = 256 << 20
_BYTE = np.dtype(np.uint8)

_arenas: list[np.ndarray] = []
_spare: defaultdict[int, list[_PooledMemory]] = defaultdict(list)  # by size
_leased: dict[int, tuple[_PooledMemory, weakref.ref]] = {}


def aligned_bytes(size: int, alignment: int = 64) -> np.ndarray:
    if size >= 2**62:
        raise MemoryError(f"unable to allocate {size} bytes")
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def take_arena(size: int) -> np.ndarray:
    """Take an arena from the pool.

    Every program shares these, so there is one for each call in flight, as large as the largest need.
    """
    try:
        if (arena := _arenas.pop()).size >= size:
            return arena
        del arena
    except IndexError:
        pass
    return aligned_bytes(size)


give_back_arena = _arenas.append


class _PooledMemory:
    held_bytes = 0  # by all of them, spare or not

    def __init__(self, size: int) -> None:
        self.size = 0
        self.memory, self.size = aligned_bytes(size).data, size
        _PooledMemory.held_bytes += size

    def __del__(self) -> None:
        type(self).held_bytes -= self.size


def _release(watcher: weakref.ref) -> None:
    block = _leased.pop(id(watcher))[0]
    _spare[block.size].append(block)
    if _PooledMemory.held_bytes > _MOST_SPARE_BYTES:
        _trim(block.size)


def _trim(wanted: int) -> None:
    """Free pooled blocks down to the limit. Those of the size `wanted` go last."""
    shelves = sorted(_spare.copy().items(), key=lambda shelf: shelf[0] == wanted)
    excess = sum(size * len(blocks) for size, blocks in shelves) - _MOST_SPARE_BYTES
    for size, blocks in shelves:
        with contextlib.suppress(IndexError):
            while excess > 0:
                blocks.pop()
                excess -= size


def release_spare() -> None:
    """Free every arena and block that no call or result is using."""
    _arenas.clear()
    for blocks in _spare.copy().values():
        blocks.clear()


def _recycled(shape: Shape, dtype: np.dtype, strides: tuple[int, ...], size: int) -> np.ndarray:
    try:
        block = _spare[size].pop()
    except IndexError:
        block = _PooledMemory(size)
    # Every view of the result keeps `lease` alive, so the block comes back only when the last is gone.
    lease = np.frombuffer(block.memory, _BYTE)
    watcher = weakref.ref(lease, _release)
    _leased[id(watcher)] = block, watcher
    return np.ndarray(shape, dtype, lease, 0, strides)


def _block_size(size: int) -> int:
    """Round up, so that ever new shapes leave no trail of blocks. Pages that are never touched cost nothing."""
    return (size - 1 | (1 << (size - 1).bit_length() - 3) - 1) + 1  # to an eighth of the next power of two


def allocator(type: ArrayType, strides: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """Make results with these strides, which are in elements and dense."""
    size, byte_strides = (type.size * type.dtype.itemsize, tuple(step * type.dtype.itemsize for step in strides))
    if size >= _RECYCLED_FROM:
        return partial(_recycled, type.shape, type.dtype, byte_strides, _block_size(size))
    if np.ndarray(type.shape, type.dtype, None, 0, byte_strides if size else None).flags.c_contiguous:
        return partial(np.empty, type.shape, type.dtype)
    return lambda: np.ndarray(type.shape, type.dtype, None, 0, byte_strides)


def allocate(shape: Shape, dtype: np.dtype, byte_strides: tuple[int, ...], size: int) -> np.ndarray:
    """Make one result of `size` bytes, with dense strides."""
    if size >= _RECYCLED_FROM:
        return _recycled(shape, dtype, byte_strides, _block_size(size))
    return np.ndarray(shape, dtype, None, 0, byte_strides if size else None)
