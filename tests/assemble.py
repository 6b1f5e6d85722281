"""Assembles every kernel of the GPU benchmark for each kind of card, and fails if one spills or does not fit.

    python -m tests.assemble [--cards sm_90 ...] [--only NAME ...]

Some workloads are assembled a second time, with symbolic sizes. It needs the `cuda` extra, but no GPU.
"""

import argparse
import itertools
import sys

import numpy as np
import pytest

import tracejit
from benchmarks.gpu.workloads import WORKLOADS
from tests.codegen.cuda.test_assembly import TARGETS, kernels_for
from tracejit.codegen.cuda.compiler import assemble
from tracejit.ir.sizes import substituted
from tracejit.runtime.loader import Counts, fetch

# The extents that change, by the start of a workload's name.
CHANGING = {
    "matmul-bf16": {4096},
    "matmul-f32-701": {701, 513, 1001},
    "conv3x3-tf32-128to256-52x52-n32": {32, 52},
    "attention-bf16-nn-causal-grad": {2048},
    "softmax-16384": {16384, 4096},
    "cross-entropy": {2048, 50257},
    "columnsum": {16384, 8192},
    "cumsum": {1 << 26},
    "top50": {256, 50257},
    "embedding-grad": {16384},
}


def arguments(program):
    def arranged(array):
        has_channels = array.ndim == 4 and program.has_images
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if has_channels else array

    weights, state = program.weights(), {name: arranged(value) for name, value in program.state().items()}
    return [tracejit.freeze(weights) if weights else state, *map(arranged, program.inputs())]


def faults(kernel, target):
    assembled = assemble(kernel.ptx, target.capability)
    if assembled.spilled_bytes:
        yield f"spills {assembled.spilled_bytes} bytes"
    if "serialized" in assembled.log:
        yield "has its wgmma serialised"
    shared = substituted(fetch(kernel._code, Counts()).shared_bytes, kernel._code.values)
    if shared > target.shared_bytes:
        yield f"needs {shared} bytes of shared memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of workloads' names")
    options, total, failed = parser.parse_args(), 0, 0
    for workload in (each for each in WORKLOADS if any(part in each.name for part in options.only)):
        program, args = workload.program, arguments(workload.program)
        generic = [extents for start, extents in CHANGING.items() if workload.name.startswith(start)]
        for card, changing in itertools.product(options.cards, [(), *generic]):
            with pytest.MonkeyPatch.context() as patch:
                found = kernels_for(patch, TARGETS[card], program.in_tracejit(), args, program.precision, changing)
            for kernel in {kernel._code.description: kernel for kernel in found}.values():
                total += 1
                for fault in faults(kernel, TARGETS[card]):
                    failed += 1
                    print(f"{workload.name} on {card}: a kernel {fault}: {kernel.description}", flush=True)
    print(f"{total} kernels, {failed} faults")
    return int(bool(failed) or not total)


if __name__ == "__main__":
    sys.exit(main())
