"""Runs the printed source of a kernel beside its tuned form, on the same random memory.

`python -m tests.oracle` does so for every kernel in the table of operations, in every dtype and on both devices.
"""

import sys
import types
from unittest import mock

import numpy as np

import tracejit
from tests.cases import CASES
from tests.emulator.memory import GlobalMemory
from tests.emulator.program import Module
from tests.emulator.scheduler import launch as emulate
from tests.support import assert_same, careful_emulator, has_real_gpu
from tracejit import pipeline
from tracejit.codegen.choice import choose_kernels
from tracejit.codegen.cpu.machine import host_target
from tracejit.codegen.source.function import flat_arrays
from tracejit.codegen.source.modules import cpu_module, cuda_module
from tracejit.ir.dtypes import is_float, is_half
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType
from tracejit.ir.observers import observing_passes
from tracejit.ir.plan import Launch, Plan
from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.loader import Counts

DTYPES = {"f": ["float64", "float32"], "i": ["int64", "int8"], "u": ["uint32"], "b": ["bool"]}
_agreed = set()


def launches_of(function, args, device):
    """One launch of each kernel that a call would run, those that prepare constants included."""
    plans = []
    with observing_passes(lambda name, program: plans.append(program) if isinstance(program, Plan) else None):
        tracejit.compile(function, strict=True, device=device).explain(*args)
    return list(plans[-1].distinct_launches().values()) if plans else []


def imported(source):
    module = types.ModuleType("kernel_source")
    exec(compile(source, "<kernel source>", "exec"), vars(module))
    return module


def random_contents(dtype, count, generator):
    """Floats of both signs, and integers that are small enough to serve as indices."""
    if is_float(dtype):
        return generator.normal(0.5, 1, count).astype(dtype)
    return generator.integers(0 if dtype.kind in "bu" else -2, 2 if dtype.kind == "b" else 9, count).astype(dtype)


def run_tuned(launch, device, memory, starts):
    """`memory` has a flat array for each buffer, in which the buffer starts at `starts`."""
    inputs = {b: Buffer(ArrayType(array.shape, array.dtype), Role.INPUT, (1,)) for b, array in memory.items()}
    arguments = tuple((inputs[buffer], starts[buffer] + offset) for buffer, offset in launch.arguments)
    plan = Plan(tuple(inputs.values()), (), (), (Launch(launch.kernel, launch.parameters, arguments),), ())
    executable = choose_kernels(plan, host_target() if device == "cpu" else gpu().target)
    pipeline.load_program(executable, Counts(), range(len(inputs)))(*memory.values())


def run_source(module, device, memory, places):
    """`places` has the buffer, first element and length of each parameter."""
    memory = {buffer: array.view(np.uint16) if is_half(array.dtype) else array for buffer, array in memory.items()}
    if device == "cpu":
        module.kernel(*[memory[buffer][start : start + length] for buffer, start, length in places])
    elif has_real_gpu():
        copies = {buffer: module.cuda.to_device(array) for buffer, array in memory.items()}
        module.kernel[module.BLOCKS, module.THREADS](*[copies[b][start : start + n] for b, start, n in places])
        for buffer, copy in copies.items():
            copy.copy_to_host(memory[buffer])
    else:
        run_emulated(module, memory, places)


def run_emulated(module, memory, places):
    """The emulator has too little of the driver for numba's own launcher, so it is given the function's PTX."""
    import numba

    from tracejit.codegen.cuda.compiler import row_stack_restored

    signature = tuple(numba.from_dtype(memory[buffer].dtype)[::1] for buffer, _, _ in places)
    h100 = types.SimpleNamespace(compute_capability=(9, 0))
    with row_stack_restored(), mock.patch("numba.cuda.dispatcher.get_current_device", return_value=h100):
        ptx, _ = module.cuda.compile_ptx(module.kernel.py_func, signature, cc=h100.compute_capability)
    card = GlobalMemory()
    (kernel,) = Module(ptx, card).kernels.values()
    addresses = {buffer: card.allocate(array.nbytes) for buffer, array in memory.items()}
    for buffer, array in memory.items():
        card.write(addresses[buffer], array.view(np.uint8))
    words = []
    for buffer, start, length in places:  # numba's array: two owners, size, item size, address, extent and stride
        size = memory[buffer].itemsize
        words += 0, 0, length, size, addresses[buffer] + start * size, length, size
    emulate(kernel, card, module.BLOCKS, module.THREADS, words, 0)
    for buffer, array in memory.items():
        array.view(np.uint8)[:] = card.read(addresses[buffer], array.nbytes)


def check_launch(launch, device):
    source = cpu_module(launch) if device == "cpu" else cuda_module(launch)
    if source in _agreed:
        return
    reaches = {buffer: list(buffer.reach) for buffer, _ in launch.arguments}
    parameters = list(zip(launch.arguments, flat_arrays(launch).values()))
    for (buffer, offset), array in parameters:
        reaches[buffer] += offset + array.origin, offset + array.origin + array.length
    starts = {buffer: -(min(ends) // 64 * 64) for buffer, ends in reaches.items()}  # which keeps the alignment
    generator = np.random.default_rng(0)
    tuned = {b: random_contents(b.type.dtype, starts[b] + max(ends) + 1, generator) for b, ends in reaches.items()}
    plain = {buffer: array.copy() for buffer, array in tuned.items()}
    run_tuned(launch, device, tuned, starts)
    places = [(b, starts[b] + offset + array.origin, array.length) for (b, offset), array in parameters]
    run_source(imported(source), device, plain, places)
    try:
        assert_same(list(plain.values()), list(tuned.values()))
    except AssertionError as error:
        raise AssertionError(f"{error}\n\n{source}") from None
    _agreed.add(source)


def check_kernels(function, *args, device="cpu"):
    """Every kernel of this call agrees with its source. Returns how many there are."""
    launches = launches_of(function, args, device)
    for launch in launches:
        check_launch(launch, device)
    return len(launches)


def main(devices):
    careful_emulator()
    failures = 0
    for device in devices:
        _agreed.clear()
        for case in CASES:
            for dtype in [dtype for kind in case.kinds for dtype in DTYPES[kind]]:
                try:
                    check_kernels(case.function, *case.arguments(dtype), device=device)
                except Exception as error:
                    failures += 1
                    print(f"{case} in {dtype} on {device}: {type(error).__name__}: {error}", flush=True)
        print(f"{device}: {len(_agreed)} distinct kernels agree with their source", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["cpu", "cuda"]))
