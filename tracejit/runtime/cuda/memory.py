"""Device memory, pooled by size, since cuMemAlloc and cuMemFree both stall the GPU."""

from __future__ import annotations

from collections import defaultdict

from tracejit.ir.index import round_up
from tracejit.runtime.cuda.driver import gpu

_SMALLEST = 512
_MOST_SPARE_SIZES = 128

# (address, whether it was exported) by size. Finalizers only append, which needs no lock.
_spare: dict[int, list[tuple[int, bool]]] = defaultdict(list)


def _size_class(size: int) -> int:
    """Return a size, rounded up to one that the pool keeps.

    At most an eighth is wasted.
    """
    return round_up(max(size, 1), max(_SMALLEST, 1 << max(size.bit_length() - 4, 0)))


def release_spare() -> None:
    device = gpu()
    with device.current():
        device.call("cuCtxSynchronize")
        for blocks in list(_spare.values()):
            while blocks:
                device.call("cuMemFree", blocks.pop()[0])


class Allocation:
    """A block of the GPU's memory.

    It is ready for use on the home stream, and returns to the pool when dropped. The context must be current.
    """

    def __init__(self, size: int) -> None:
        self.size, self.address = _size_class(size), 0
        self.is_exported = False  # whether streams other than the home stream may have work queued on it
        self._pool, device = _spare[self.size], gpu()
        if self._pool:
            self.address, was_exported = self._pool.pop()
            if was_exported:
                # The borrower's stream may be unknown, or destroyed by now, and the driver can crash on a dead handle.
                device.call("cuCtxSynchronize")
            return
        if sum(map(bool, _spare.values())) > _MOST_SPARE_SIZES:
            release_spare()
        try:
            self.address = int(device.call("cuMemAlloc", self.size))
        except MemoryError:
            release_spare()
            self.address = int(device.call("cuMemAlloc", self.size))

    def __del__(self) -> None:
        if self.address:
            self._pool.append((self.address, self.is_exported))
