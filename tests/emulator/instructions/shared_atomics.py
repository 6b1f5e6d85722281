"""Atomic sums and extremes of integers in shared memory, whose old values are not used."""

import numpy as np

from ..access import AFTER_READ, AFTER_WRITE, PROBLEMS, READ_UNWRITTEN, SEVERAL_WARPS, WRITTEN
from ..errors import Fault
from ..memory import SHARED_START
from ..operands import TYPES
from .registry import instruction

FUNCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}


@instruction(r"atom(?:\.relaxed)?(?:\.(?:cta|gpu))?\.shared\.(add|min|max)\.([su](?:32|64))")
def shared_atomic(operands, operation, kind):
    """The destination is left unwritten. Plain accesses need a barrier on either side."""
    _, address, source = operands.expect(3)
    locate, read, dtype = operands.address(address), operands.reader(source, kind), TYPES[kind]

    def step(registers, batch):
        threads, (data, state, stamps) = batch.threads, batch.shared.arrays
        offsets = np.broadcast_to(locate(registers), batch.size)[threads].astype(np.int64) - SHARED_START
        if ((offsets < 0) | (offsets > data.shape[1] - dtype.itemsize) | (offsets % dtype.itemsize > 0)).any():
            raise Fault("out-of-bounds or misaligned atomic access to shared memory", "ILLEGAL_ADDRESS")
        blocks = threads // batch.block_size
        epochs, (writers, readers) = batch.shared.epochs[blocks], stamps[blocks, offsets].T
        problems = {
            READ_UNWRITTEN: state[blocks, offsets] != WRITTEN,
            AFTER_WRITE: (writers >= epochs) & (writers != epochs + SEVERAL_WARPS),
            AFTER_READ: readers >= epochs,
        }
        for problem, is_met in problems.items():
            if is_met.any():
                raise Fault(f"{PROBLEMS[problem]}: {batch.describe(threads[is_met.argmax()])}")
        stamps[blocks, offsets, 0] = epochs + SEVERAL_WARPS
        terms = np.broadcast_to(read(registers), batch.size)[threads]
        FUNCTIONS[operation].at(data.view(dtype), (blocks, offsets // dtype.itemsize), terms)

    return step
