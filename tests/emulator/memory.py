"""Global, shared and local memory, each byte with a shadow that says whether it has been written.

The high bits of a generic address number a window, and each allocation has a window to itself for ever.
So no overrun lands in a neighbour, and no stale pointer comes back to life.
"""

import itertools
from collections import Counter
from functools import cached_property

import numpy as np

from . import access
from .errors import Fault

WINDOW_BITS = 38
SHARED_WINDOW, LOCAL_WINDOW = 1, 2
FIRST_GLOBAL_WINDOW = 1024  # above every host address
# Mid-window, so that an underrun is blamed on the right allocation, and aligned to no more than the driver promises.
GLOBAL_START = (1 << (WINDOW_BITS - 1)) + 256
SHARED_START = 1024  # recent GPUs reserve the first kilobyte


class Allocation:
    def __init__(self, address, size):
        self.address = address
        self.size = size
        self.data = np.zeros(size, np.uint8)
        self.state = np.zeros(size, np.uint8)
        self.is_table = False
        self.last_write = None  # (stream, time)
        self.last_reads = {}  # stream: time

    def __str__(self):
        return f"the {self.size}-byte allocation at {self.address:#x}"

    @cached_property
    def stamps(self):
        """Which block last used each byte, and how."""
        return np.zeros(self.size, np.uint32)

    def access(self, action, addresses, threads, values, alignment):
        return access.access_plain(
            self.data, self.state, self.address, self.size, 0, action, addresses, threads, values, alignment
        )

    def describe(self, address):
        return f"offset {address - self.address} of {self} in global memory"


class GlobalMemory:
    """Tests may read or clear `sectors`.

    It counts the 32-byte sectors of each warp's "load" and "store" instructions, before any cache.
    """

    def __init__(self):
        self.allocations = {}
        self.windows = itertools.count(FIRST_GLOBAL_WINDOW)
        self.newest_window = 0
        self.used = 0
        self.touched = {}  # allocation: whether it was written; emptied by whoever checks stream order
        self.sectors = Counter()
        self.stamps = range(1)  # those of the latest launch

    def begin_launch(self, blocks):
        self.stamps = range(self.stamps.stop, self.stamps.stop + access.READ_BY_BLOCK + 2 * blocks)

    def record(self, allocation, batch, action, strength, addresses, threads, width):
        """Counts the sectors of a kernel's access, and returns the first race and the thread that met it."""
        if allocation.is_table:
            return access.FINE, 0
        self.sectors["store" if action == access.STORE else "load"] += access.count_sectors(addresses, threads)
        launch = self.stamps.start, batch.first_block, batch.block_size
        return access.find_race(
            allocation.stamps, allocation.address, *launch, action, strength, addresses, threads, width
        )

    def allocate(self, size):
        self.newest_window = window = next(self.windows)
        self.allocations[window] = allocation = Allocation((window << WINDOW_BITS) + GLOBAL_START, size)
        self.used += size
        return allocation.address

    def allocate_table(self, initial, size):
        """A module's variable. Tables do not count as used, so that a memory limit is exact."""
        allocation = self.find(self.allocate(size))
        allocation.data[: len(initial)] = np.frombuffer(initial, np.uint8)
        allocation.state[:] = access.WRITTEN
        allocation.is_table = True
        self.used -= size
        return allocation.address

    def free(self, address):
        allocation = self.find(address)
        if address != allocation.address:
            raise Fault(f"{address:#x} is not the start of {allocation}", "INVALID_VALUE")
        del self.allocations[address >> WINDOW_BITS]
        self.used -= 0 if allocation.is_table else allocation.size

    def find(self, address, status="INVALID_VALUE"):
        window = address >> WINDOW_BITS
        if window in self.allocations:
            return self.allocations[window]
        if FIRST_GLOBAL_WINDOW <= window <= self.newest_window:
            raise Fault(f"use after free of {address:#x}", status)
        raise Fault(f"out-of-bounds access: {address:#x} is in no allocation", status)

    def span(self, address, size, writing):
        """Views of the data and the shadow of a range that the host is about to read or write."""
        allocation = self.find(address)
        offset = address - allocation.address
        if offset < 0 or offset + size > allocation.size:
            raise Fault(f"out-of-bounds access: {size} bytes at {allocation.describe(address)}", "INVALID_VALUE")
        self.touched[allocation] = writing or self.touched.get(allocation, False)
        return allocation.data[offset : offset + size], allocation.state[offset : offset + size]

    def write(self, address, content):
        data, state = self.span(address, content.size, writing=True)
        data[:], state[:] = content, access.WRITTEN

    def read(self, address, size):
        data, state = self.span(address, size, writing=False)
        if not state.all():
            place = self.find(address).describe(address + int(state.argmin()))
            raise Fault(f"read of unwritten memory: {place}", "INVALID_VALUE")
        return data

    def forget(self, address, size):
        if size:
            self.span(address, size, writing=True)[1][:] = access.UNWRITTEN


class SharedMemory:
    def __init__(self, blocks, block_size, static_size, dynamic_size):
        self.shape = (blocks, static_size + dynamic_size)
        self.block_size = block_size
        self.dynamic_size = dynamic_size
        self.epochs = np.full(blocks, access.EPOCH)
        self.copies = []  # unfinished cp.async: (addresses, threads, each thread's group number, values)

    @cached_property
    def arrays(self):
        return np.zeros(self.shape, np.uint8), np.zeros(self.shape, np.uint8), np.zeros((*self.shape, 2), np.int32)

    @cached_property
    def committed_groups(self):
        return np.zeros(self.shape[0] * self.block_size, np.int64)

    def pass_barrier(self, blocks):
        self.epochs[blocks] += access.EPOCH

    def access(self, action, addresses, threads, values, alignment):
        return access.access_shared(
            *self.arrays, self.epochs, SHARED_START, self.block_size, action, addresses, threads, values
        )

    def describe(self, address):
        place = f"offset {address - SHARED_START} of {self.shape[1]} bytes of shared memory"
        if address - SHARED_START + 16 > self.shape[1]:
            return f"{place} (too little dynamic shared memory? The launch gave {self.dynamic_size} bytes)"
        return place


class LocalMemory:
    def __init__(self, threads, size):
        self.size = size
        self.data = np.zeros(threads * size, np.uint8)
        self.state = np.zeros(threads * size, np.uint8)

    def access(self, action, addresses, threads, values, alignment):
        return access.access_plain(
            self.data, self.state, 0, self.size, self.size, action, addresses, threads, values, alignment
        )

    def describe(self, address):
        return f"offset {address} of {self.size} bytes of local memory"


def transfer(batch, space, action, addresses, threads, values, alignment=None, strength=access.WEAK):
    """Moves a row of `values` for each of `threads`. A `space` of None means generic addresses."""
    if not len(threads):
        return
    values = values.view(np.uint8)
    region, relative = locate(batch, space, action, addresses, threads[0])
    problem, thread = region.access(action, relative, threads, values, alignment or values.shape[1])
    if problem == access.FINE and isinstance(region, Allocation):
        problem, thread = batch.memory.record(region, batch, action, strength, addresses, threads, values.shape[1])
    if problem == access.FINE:
        return
    if problem == access.OUT_OF_BOUNDS and space not in ("shared", "local") and len(addresses) > 1:
        # Threads nearly always share a window, so that was tried first.
        windows = addresses[threads] >> WINDOW_BITS
        if (windows != windows[0]).any():
            for window in np.unique(windows):
                transfer(batch, space, action, addresses, threads[windows == window], values, alignment, strength)
            return
    place = region.describe(int(relative[thread % len(relative)]))
    status = {access.OUT_OF_BOUNDS: "ILLEGAL_ADDRESS", access.MISALIGNED: "MISALIGNED_ADDRESS"}.get(problem)
    raise Fault(f"{access.PROBLEMS[problem]}: {batch.describe(thread)}, {values.shape[1]} bytes at {place}", status)


def locate(batch, space, action, addresses, thread):
    """The region that one thread's address points into, and all the addresses as that region understands them."""
    if space == "shared":
        return batch.shared, addresses
    if space == "local":
        return batch.local, addresses
    address = int(addresses[thread % len(addresses)])
    window = address >> WINDOW_BITS
    if space is None and window in (SHARED_WINDOW, LOCAL_WINDOW):
        return batch.shared if window == SHARED_WINDOW else batch.local, addresses - (window << WINDOW_BITS)
    allocation = batch.memory.find(address, "ILLEGAL_ADDRESS")
    touched = batch.memory.touched
    touched[allocation] = action == access.STORE or touched.get(allocation, False)
    return allocation, addresses
