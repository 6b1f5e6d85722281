"""The loops that move bytes and keep their shadow state, compiled because they visit every byte of every access.

Each takes one address per thread (or one for all), the threads that take part, and a row of `values` per thread.
Each returns the first problem and the thread that met it.
"""

import numba

UNWRITTEN, WRITTEN, IN_FLIGHT = range(3)
LOAD, STORE, BEGIN_COPY, END_COPY = range(4)
FINE, OUT_OF_BOUNDS, MISALIGNED, READ_UNWRITTEN, COPY_PENDING, AFTER_WRITE, AFTER_READ = range(7)
PROBLEMS = {
    OUT_OF_BOUNDS: "out-of-bounds access",
    MISALIGNED: "misaligned access",
    READ_UNWRITTEN: "read of unwritten memory",
    COPY_PENDING: "access to cp.async data that has not been waited for",
    AFTER_WRITE: "missing barrier: race with another warp's write",
    AFTER_READ: "missing barrier: race with another warp's read",
}
# A stamp is a block's epoch plus a warp's number. The epoch advances by EPOCH at each barrier.
EPOCH = 64
SEVERAL_WARPS = EPOCH - 1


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
