"""Runs a grid, some thousands of threads at a time, in lock-step.

Arithmetic is always done for every thread of the batch. When only some threads run a basic block, the others get
their old registers back at its end, so only memory accesses and collectives need to know who is active.
"""

import numpy as np

from .errors import Fault
from .memory import LocalMemory, SharedMemory

WARP = 32
BATCH_THREADS = 8192
BATCH_SHARED_BYTES = 1 << 21
STEP_LIMIT = 200_000_000
ZERO, ONE = np.zeros(1, np.uint32), np.ones(1, np.uint32)
UNUSED_AXES = {
    f"%{name}.{axis}": value
    for name, value in [("tid", ZERO), ("ctaid", ZERO), ("ntid", ONE), ("nctaid", ONE)]
    for axis in "yz"
}


class Batch:
    """Consecutive thread blocks that run together."""

    def __init__(self, kernel, memory, first_block, blocks, block_size, dynamic_shared):
        self.memory = memory
        self.first_block = first_block
        self.block_size = block_size
        self.size = blocks * block_size
        self.shared = SharedMemory(blocks, block_size, kernel.static_shared, dynamic_shared)
        self.local = LocalMemory(self.size, kernel.local_size)
        self.everyone = self.active = np.ones(self.size, bool)
        self.all_threads = self.active_threads = np.arange(self.size)

    def activate(self, mask):
        if mask is not self.active:
            self.active = mask
            self.active_threads = self.all_threads if mask is self.everyone else None

    @property
    def threads(self):
        """The indices of the active threads."""
        if self.active_threads is None:
            self.active_threads = self.active.nonzero()[0]
        return self.active_threads

    def whole_groups(self, mask, size):
        """The part of `mask` that consists of complete warps or thread blocks."""
        return mask if mask is self.everyone else mask.reshape(-1, size).all(axis=1).repeat(size)

    def require_whole_groups(self, size, problem):
        if self.active is not self.everyone:
            stranded = self.active & ~self.whole_groups(self.active, size)
            if stranded.any():
                raise Fault(f"{problem} ({self.describe(stranded.argmax())} did)")

    def describe(self, thread):
        return f"thread {thread % self.block_size} of block {self.first_block + thread // self.block_size}"


def launch(kernel, memory, grid, block_size, arguments, dynamic_shared=0):
    """Runs the kernel on a one-dimensional grid, and returns how many instructions its warps executed."""
    if block_size % WARP:
        raise Fault("blocks that end in a partial warp are not emulated", "NOT_SUPPORTED")
    initial = kernel.registers.copy()
    for slot, argument in zip(kernel.parameter_slots, arguments, strict=True):
        initial[slot] = np.array([argument], np.uint64)
    shared_size = kernel.static_shared + dynamic_shared
    stride = max(1, min(BATCH_THREADS // block_size, BATCH_SHARED_BYTES // max(shared_size, 1)))
    executed = 0
    memory.begin_launch(grid)
    with np.errstate(all="ignore"):
        for first in range(0, grid, stride):
            batch = Batch(kernel, memory, first, min(stride, grid - first), block_size, dynamic_shared)
            registers = initial.copy()
            for name, value in special_registers(batch, grid).items():
                registers[kernel.special_slots[name]] = value
            executed += run(kernel, registers, batch) * (batch.size // WARP)
    return executed


def special_registers(batch, grid):
    index = batch.all_threads.astype(np.uint32)
    block = index // batch.block_size if batch.size > batch.block_size else ZERO
    return {
        "%tid.x": index - block * batch.block_size,
        "%ctaid.x": block + batch.first_block,
        "%ntid.x": ONE * batch.block_size,
        "%nctaid.x": ONE * grid,
        "%laneid": index & (WARP - 1),
        "%dynamic_smem_size": ONE * batch.shared.dynamic_size,
        **UNUSED_AXES,
    }


def run(kernel, registers, batch):
    waiting = {kernel.entry: batch.everyone}
    executed = 0
    while waiting:
        block, mask = take_next(waiting, batch)
        batch.activate(mask)
        # Threads that have exited never look at their registers again.
        saved = [(slot, registers[slot]) for slot in block.outputs] if waiting else ()
        try:
            for step in block.steps:
                step(registers, batch)
        except Fault as fault:
            text = " ".join(block.texts[block.steps.index(step)].split())
            raise Fault(f"{fault}, at `{text}` in {kernel.name}", fault.status) from None
        for slot, old in saved:
            registers[slot] = np.where(mask, registers[slot], old)
        for destination, threads in successors(block, mask, registers):
            if destination in waiting:
                joined = waiting[destination] | threads
                waiting[destination] = batch.everyone if joined.all() else joined
            elif destination is not None:
                waiting[destination] = threads
        executed += len(block.steps) + 1
        if executed > STEP_LIMIT:
            raise Fault(f"{kernel.name} seems to loop for ever", "LAUNCH_TIMEOUT")
    return executed


def take_next(waiting, batch):
    """Removes and returns the earliest block that can run: letting stragglers catch up is what rejoins threads."""
    if len(waiting) == 1:
        return waiting.popitem()
    order = sorted(waiting, key=lambda block: block.position)
    for block in order:
        if block.gathers is None:
            return block, waiting.pop(block)
        ready = batch.whole_groups(waiting[block], WARP if block.gathers == "warp" else batch.block_size)
        if ready.any():
            rest = waiting.pop(block) & ~ready
            if rest.any():
                waiting[block] = rest
            return block, ready
    # No group can be completed. A collective may name only part of its warp; otherwise the instruction will fault.
    block = min(order, key=lambda block: block.gathers == "block")
    return block, waiting.pop(block)


def successors(block, mask, registers):
    if block.condition is None:
        return [(block.following, mask)]
    condition = block.condition(registers)
    if len(condition) == 1:
        return [(block.taken if condition[0] else block.following, mask)]
    taken = condition & mask
    count = np.count_nonzero(taken)
    if count == 0:
        return [(block.following, mask)]
    if count == np.count_nonzero(mask):
        return [(block.taken, mask)]
    return [(block.taken, taken), (block.following, mask ^ taken)]
