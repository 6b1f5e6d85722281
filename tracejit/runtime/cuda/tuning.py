"""Runs the candidates for a kernel on stand-in data, to check them against each other and to time them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from tracejit.errors import DeviceError
from tracejit.ir.dtypes import is_float
from tracejit.ir.executable import Code
from tracejit.ir.expressions import Buffer
from tracejit.ir.gemm import SYMBOL
from tracejit.ir.plan import Launch
from tracejit.ir.sizes import parse, substituted, value_of
from tracejit.runtime.cuda.cublas import LoadedGemm
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.cuda.launch import KernelCall, LoadedCubin
from tracejit.runtime.cuda.memory import Allocation

_ROUNDS = 3
_RUNS = 3  # in a round
_PERIOD = 65_521  # elements of random data, which then repeat. It is prime, so that no two rows are alike
_COMPARED_BYTES = 1 << 21  # at each end of a result
_LEAD = 8  # elements, by multiples of which a stand-in is shifted, so that it is aligned as the real buffer is


@cache
def _pattern(dtype: np.dtype) -> np.ndarray:
    """Return random elements. Integers may be indices, which kernels clamp, so any are safe."""
    generator = np.random.default_rng(0)
    return (generator.standard_normal(_PERIOD) if is_float(dtype) else generator.integers(0, 4096, _PERIOD)).astype(
        dtype
    )


class _StandIn:
    """Memory in place of a buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self._dtype, (low, high) = buffer.type.dtype, map(value_of, buffer.reach)
        lead = -(low // _LEAD) * _LEAD
        self._size = (lead + high + 1) * self._dtype.itemsize
        self._memory = Allocation(self._size)
        self.address = self._memory.address + lead * self._dtype.itemsize
        self.fill()

    def fill(self) -> None:
        device, start, pattern = gpu(), self._memory.address, _pattern(self._dtype)
        done = min(pattern.nbytes, self._size)
        device.call("cuMemcpyHtoDAsync", start, pattern.ctypes.data, done, HOME_STREAM)
        while done < self._size:
            device.call("cuMemcpyDtoDAsync", start + done, start, min(done, self._size - done), HOME_STREAM)
            done *= 2

    def sample(self) -> bytes:
        ends = np.empty((2, size := min(self._size, _COMPARED_BYTES)), np.uint8)
        for end, offset in zip(ends, (0, self._size - size)):
            gpu().call("cuMemcpyDtoHAsync", end.ctypes.data, self._memory.address + offset, size, HOME_STREAM)
        gpu().call("cuStreamSynchronize", HOME_STREAM)
        return ends.tobytes()


def trials(launch: Launch, codes: Sequence[Code]) -> list[float | None]:
    """Return each candidate's time in milliseconds, or None if its result has other bits than the first one's.

    So whichever is chosen, the program's results are the same.
    """
    stored = {access.buffer for access in launch.kernel.writes}
    with gpu().current():
        memory = {buffer: _StandIn(buffer) for buffer in dict.fromkeys(buffer for buffer, _ in launch.arguments)}
        results = {
            memory[b]: None for parameter, (b, _) in zip(launch.parameters, launch.arguments) if parameter in stored
        }
        row = [(0, memory[b].address + value_of(offset) * b.type.dtype.itemsize) for b, offset in launch.arguments]
        runs = {n: run for n, code in enumerate(codes) if (run := _prepared(code, [*row, (0, 0)], launch.values))}
        samples = []
        for run in runs.values():
            for result in results:
                result.fill()
            run()
            samples.append([result.sample() for result in results])
        times = {n: time for n, time, sample in zip(runs, _times([*runs.values()]), samples) if sample == samples[0]}
    return [*map(times.get, range(len(codes)))]


def _prepared(code: Code, arguments: list[tuple[int, int]], values: Mapping[str, int]) -> Callable[[], object] | None:
    """Return a function that launches a candidate, or None if it is an algorithm that the library cannot run."""
    if code.symbol != SYMBOL:
        passed = [(0, parse(text, values) % 2**64) for text in code.sizes]
        grid = [substituted(size, values) for size in (code.tasks, code.shared_bytes)]
        return partial(KernelCall(LoadedCubin(code), [*passed, *arguments], grid).launch, [0], HOME_STREAM)
    try:
        (run := partial(LoadedGemm(code).launch, arguments, [0], HOME_STREAM))()
    except DeviceError:
        return None
    return run


def _times(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Return the time of each one's quickest round, since another process on the card may hold up any one."""
    device = gpu()
    events = [device.call("cuEventCreate", 0) for _ in range(_ROUNDS * len(runs) + 1)]
    for event, run in zip(events, [runs[0], *[*runs] * _ROUNDS]):  # the first round only keeps the card busy
        for _ in range(_RUNS):
            run()
        device.call("cuEventRecord", event, HOME_STREAM)
    device.call("cuEventSynchronize", events[-1])
    elapsed = [device.call("cuEventElapsedTime", *pair) / _RUNS for pair in itertools.pairwise(events)]
    device.release(*[("cuEventDestroy", event) for event in events])
    return [min(elapsed[number :: len(runs)]) for number in range(len(runs))]
