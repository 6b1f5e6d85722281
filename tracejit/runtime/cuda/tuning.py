"""Runs the candidates for a kernel on stand-in data."""

from __future__ import annotations

import itertools

from tracejit.ir.executable import Code
from tracejit.ir.plan import Launch
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.cuda.launch import CudaGraph, LoadedCubin
from tracejit.runtime.cuda.memory import Allocation

_TIMED_RUNS = 5


def time_kernel(launch: Launch, code: Code) -> float:
    """Return milliseconds for the quickest of a few runs, since another process on the card may hold up any one.

    The buffers are stand-ins. Indices are clamped, so any contents are safe.
    """
    device, kernel = gpu(), LoadedCubin(code)
    buffers = list(dict.fromkeys(buffer for buffer, _ in launch.arguments))
    with device.current():
        memory = [Allocation(b.type.dtype.itemsize * (b.reach[1] - b.reach[0] + 4)) for b in buffers]
        for block in memory:
            device.call("cuMemsetD8Async", block.address, 0x3C, block.size, HOME_STREAM)  # zeros would run faster
        bases = [m.address - b.reach[0] // 4 * 4 * b.type.dtype.itemsize for m, b in zip(memory, buffers)]
        arguments = [(buffers.index(b), offset * b.type.dtype.itemsize) for b, offset in launch.arguments]
        graph = CudaGraph([kernel], [[*arguments, (0, 0)]])
        events = [device.call("cuEventCreate", 0) for _ in range(_TIMED_RUNS + 1)]
        for event in events:  # the first run only warms up
            graph.launch(bases, HOME_STREAM)
            device.call("cuEventRecord", event, HOME_STREAM)
        device.call("cuEventSynchronize", events[-1])
        elapsed = min(device.call("cuEventElapsedTime", *pair) for pair in itertools.pairwise(events))
        device.release(*[("cuEventDestroy", event) for event in events])
    return elapsed
