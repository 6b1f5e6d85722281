"""Device memory, pooled by size, since cuMemAlloc and cuMemFree both stall the GPU."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from heapq import heappop, heappush

from tracejit.ir.index import round_up
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu

_SMALLEST = 512
_USUAL_SPARE_BYTES = 256 << 20

# The addresses of free blocks, by size. Finalizers only push, which needs no lock. The lowest is taken first, so a
# program's results get the addresses that they had before, in whatever order those were dropped.
_spare: dict[int, list[int]] = defaultdict(list)
_exported: dict[int, list[int]] = defaultdict(list)  # those on which other libraries' streams may still be at work

# Calls are ordered on the device, so one arena serves every program and thread.
_arena: Allocation | None = None

# What may lie spare when the pool has to grow. A size that is asked for again after it was trimmed raises the limit, so
# a program that cycles through many sizes soon stops calling the driver, and one whose sizes only grow hoards nothing.
_allowance = _USUAL_SPARE_BYTES
_trimmed: dict[int, int] = defaultdict(int)  # how many blocks of each size


@lru_cache(maxsize=4096)
def _size_class(size: int) -> int:
    """Return a size, rounded up to one that the pool keeps.

    At most an eighth is wasted.
    """
    return round_up(max(size, 1), max(_SMALLEST, 1 << max(size.bit_length() - 4, 0)))


class Allocation:
    """A block of the GPU's memory.

    It is ready for use on the home stream, and returns to the pool when dropped. The context must be current.
    """

    __slots__ = ("_pool", "address", "size")

    def __init__(self, size: int) -> None:
        self.address = 0
        self.size = size = _size_class(size)
        self._pool = pool = _spare[size]
        self.address = heappop(pool) if pool else _obtain(size)

    def mark_exported(self) -> None:
        """Note that streams other than the home stream may have work queued on it."""
        self._pool = _exported[self.size]

    def __del__(self, push: Callable[..., None] = heappush) -> None:  # which outlives this module's globals
        if self.address:
            push(self._pool, self.address)


def _obtain(size: int) -> int:
    """Return the address of a block, when none of its size is spare."""
    global _allowance
    if _exported[size]:
        _reclaim_exported()
        return heappop(_spare[size])
    if _trimmed[size]:
        _trimmed[size] -= 1
        _allowance += size
    _trim(_allowance)
    try:
        return int(gpu().call("cuMemAlloc", size))
    except MemoryError:
        release_spare()
        return int(gpu().call("cuMemAlloc", size))


def _reclaim_exported() -> None:
    """Make the exported blocks spare, and the home stream wait for whatever is queued on them.

    A borrower's stream may be unknown or destroyed, so it waits for the work of every stream.
    """
    blocks = [(size, pool.pop()) for size, pool in list(_exported.items()) for _ in range(len(pool))]
    gpu().order_after_all(HOME_STREAM)
    for size, address in blocks:
        heappush(_spare[size], address)


def _trim(limit: int) -> None:
    """Give free blocks back to the driver, the largest first, until at most `limit` bytes of them are left."""
    pools = sorted([*_spare.items(), *_exported.items()], key=lambda entry: -entry[0])
    excess, addresses = sum(size * len(pool) for size, pool in pools) - limit, []
    for size, pool in pools:
        while pool and excess > 0:
            addresses.append(pool.pop())
            _trimmed[size] += 1
            excess -= size
    if addresses:
        gpu().call("cuCtxSynchronize")
    for address in addresses:
        gpu().call("cuMemFree", address)


def release_spare(kept_bytes: int = 0) -> None:
    """Give the driver the free blocks beyond `kept_bytes`, and the graphs and modules that have been dropped.

    If none are kept, CuPy's go too, since library steps leave their work there.
    """
    global _allowance
    with (device := gpu()).current():
        device.destroy_released()
        _trim(kept_bytes)
        if not kept_bytes and (find_pool := getattr(sys.modules.get("cupy"), "get_default_memory_pool", None)):
            find_pool().free_all_blocks()
        _allowance = _USUAL_SPARE_BYTES
        _trimmed.clear()


def release_excess() -> None:
    """Give back what the pool would not usually keep, such as the memory on which kernels were tuned."""
    release_spare(_USUAL_SPARE_BYTES)


def arena_address(size: int) -> int:
    """Return the address of the shared arena, which then has at least `size` bytes. The context must be current."""
    global _arena
    if _arena is None or _arena.size < size:
        _arena = None  # so that its memory can go towards the next
        _arena = Allocation(size)
    return _arena.address


def release_arena() -> None:
    global _arena
    with gpu().current():
        _arena = None
