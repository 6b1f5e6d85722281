"""The loops that move bytes and keep their shadow state, compiled because they visit every byte of every access.

Each takes one address per thread (or one for all), the threads that take part, and a row of `values` per thread.
Each returns the first problem and the thread that met it.
"""

import numba
import numpy as np

UNWRITTEN, WRITTEN, IN_FLIGHT = range(3)
LOAD, STORE, BEGIN_COPY, END_COPY = range(4)
FINE, OUT_OF_BOUNDS, MISALIGNED, READ_UNWRITTEN, COPY_PENDING, AFTER_WRITE, AFTER_READ = range(7)
BLOCK_WROTE, BLOCK_READ, NOT_READ_ONLY = range(7, 10)
# Volatile, atomic, acquiring and releasing accesses are STRONG, as PTX calls them. ld.global.nc is READ_ONLY.
WEAK, STRONG, READ_ONLY = range(3)
SECTOR_BITS = 5
PROBLEMS = {
    OUT_OF_BOUNDS: "out-of-bounds access",
    MISALIGNED: "misaligned access",
    READ_UNWRITTEN: "read of unwritten memory",
    COPY_PENDING: "access to cp.async data that has not been waited for",
    AFTER_WRITE: "missing barrier: race with another warp's write",
    AFTER_READ: "missing barrier: race with another warp's read",
    BLOCK_WROTE: "race with another block's write",
    BLOCK_READ: "race with another block's read",
    NOT_READ_ONLY: "one launch both writes this memory and reads it with ld.global.nc",
}
# A stamp is a block's epoch plus a warp's number. The epoch advances by EPOCH at each barrier.
EPOCH = 64
SEVERAL_WARPS = EPOCH - 1
# A global byte is stamped with the launch's first stamp plus one of these. Block b adds 2 * b to the last two.
READ_BY_SEVERAL, READ_AS_CONSTANT, READ_BY_BLOCK, WRITTEN_BY_BLOCK = range(4)


@numba.njit(cache=True)
def access_plain(data, state, start, size, stride, action, addresses, threads, values, alignment):
    """Global memory (stride 0) or local memory (each thread has `stride` bytes to itself)."""
    width = values.shape[1]
    for thread in threads:
        address = addresses[thread if len(addresses) > 1 else 0]
        if address < start or address - start > size - width:
            return OUT_OF_BOUNDS, thread
        if address & (alignment - 1):
            return MISALIGNED, thread
        first = address - start + thread * stride
        for byte in range(width):
            place = numba.uint64(first + byte)
            if action == STORE:
                data[place] = values[thread, byte]
                state[place] = WRITTEN
            elif state[place] == WRITTEN:
                values[thread, byte] = data[place]
            else:
                return READ_UNWRITTEN, thread
    return FINE, 0


@numba.njit(cache=True)
def find_race(stamps, start, launch, first_block, block_size, action, strength, addresses, threads, width):
    """Stamps accesses to global memory, which are in bounds. Stamps below `launch` are from earlier launches."""
    for thread in threads:
        first = addresses[thread if len(addresses) > 1 else 0] - start
        own = 2 * (first_block + numba.uint32(thread) // numba.uint32(block_size))
        for byte in range(width):
            place = numba.uint64(first + byte)
            old = numba.int64(stamps[place]) - launch
            was_written = old >= WRITTEN_BY_BLOCK and old & 1
            if (action == STORE and old == READ_AS_CONSTANT) or (strength == READ_ONLY and was_written):
                return NOT_READ_ONLY, thread
            if strength == STRONG or old == own + WRITTEN_BY_BLOCK or old == READ_AS_CONSTANT:
                continue
            if was_written:
                return BLOCK_WROTE, thread
            is_private = old < 0 or old == own + READ_BY_BLOCK
            if action == STORE:
                if not is_private:
                    return BLOCK_READ, thread
                stamps[place] = launch + own + WRITTEN_BY_BLOCK
            elif strength == READ_ONLY:
                stamps[place] = launch + READ_AS_CONSTANT
            else:
                stamps[place] = launch + (own + READ_BY_BLOCK if is_private else READ_BY_SEVERAL)
    return FINE, 0


@numba.njit(cache=True)
def count_sectors(addresses, threads):
    """The distinct 32-byte sectors of each warp, summed. An aligned access lies in one sector."""
    seen = np.empty(32, np.int64)
    total, count, warp = 0, 0, -1
    for thread in threads:
        if thread >> 5 != warp:
            count, warp = 0, thread >> 5
        sector = numba.int64(addresses[thread if len(addresses) > 1 else 0]) >> SECTOR_BITS
        position = count - 1
        while position >= 0 and seen[position] != sector:
            position -= 1
        if position < 0:
            seen[count] = sector
            count += 1
            total += 1
    return total


@numba.njit(cache=True)
def access_shared(data, state, stamps, epochs, start, block_size, action, addresses, threads, values):
    """Shared memory, with a row per block. `stamps` says who last wrote (0) and read (1) each byte, and when."""
    width = values.shape[1]
    for thread in threads:
        address = addresses[thread if len(addresses) > 1 else 0]
        if address < start or address - start > data.shape[1] - width:
            return OUT_OF_BOUNDS, thread
        if address & (width - 1):
            return MISALIGNED, thread
        block = numba.uint32(thread) // numba.uint32(block_size)
        epoch = epochs[block]
        stamp = epoch + ((thread - block * block_size) >> 5)
        for byte in range(width):
            place = numba.uint64(address - start + byte)
            writer, reader = stamps[block, place, 0], stamps[block, place, 1]
            if action == END_COPY:
                # The bytes could have landed at any moment until now, so other warps still need a barrier.
                state[block, place], stamps[block, place, 0] = WRITTEN, stamp
            elif state[block, place] == IN_FLIGHT:
                return COPY_PENDING, thread
            elif writer >= epoch and writer != stamp:
                return AFTER_WRITE, thread
            elif action == LOAD:
                if state[block, place] == UNWRITTEN:
                    return READ_UNWRITTEN, thread
                values[thread, byte] = data[block, place]
                stamps[block, place, 1] = stamp if reader < epoch or reader == stamp else epoch + SEVERAL_WARPS
            elif reader >= epoch and reader != stamp:
                return AFTER_READ, thread
            else:
                data[block, place], stamps[block, place, 0] = values[thread, byte], stamp
                state[block, place] = WRITTEN if action == STORE else IN_FLIGHT
    return FINE, 0
