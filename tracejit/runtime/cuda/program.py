"""A plan on the GPU: one graph launch for each call, over the shared arena and pooled results.

A library step ends a graph: its operands go to the host, and its results come back for the next graph.
So does a loop, which the host drives.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracejit.ir.executable import Addresses, Executable, iterations
from tracejit.ir.index import round_up
from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan
from tracejit.runtime.copies import duplicate, store_changes
from tracejit.runtime.cuda.arrays import DeviceArray, copy_span, download, empty_like, span_of, to_gpu
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.cuda.launch import CudaGraph, LoadedCubin
from tracejit.runtime.cuda.library import library_step, located
from tracejit.runtime.cuda.memory import Allocation
from tracejit.runtime.steps import Observer, Part, Piece, in_batches, observed

_ALIGNMENT = 16  # which the kernels assume of every array's first element
_SCRATCH = -2  # the base address of the kernels' scratch memory comes just before the zero
_CAPSULE = type(vars(datetime)["datetime_CAPI"])  # which has no name before Python 3.13

# Calls are ordered on the device, so one arena serves every program and thread.
_arena: Allocation | None = None


def _arena_address(size: int) -> int:
    global _arena
    if _arena is None or _arena.size < size:
        _arena = None  # so that its memory can go towards the next
        _arena = Allocation(size)
    return _arena.address


def _empty(buffer: Buffer) -> DeviceArray:
    (shape, dtype), strides = buffer.type, buffer.strides or ()
    allocation = Allocation(buffer.type.size * dtype.itemsize)
    return DeviceArray(allocation.address, shape, dtype, tuple(step * dtype.itemsize for step in strides), allocation)


def _loop(loop: Loop, body: Piece, addresses: Addresses, bases: list[int], stream: int) -> None:
    """Run a loop of launches.

    Only a loop with a flag waits for the device between its iterations.
    """
    slot, start = addresses.of(loop.arena)
    first = [bases[slot] + start, *[located(view, addresses, bases).address for view in loop.views], *bases[_SCRATCH:]]
    moves = [0, *[step * view.buffer.type.dtype.itemsize for view, step in zip(loop.views, loop.steps)], 0, 0]
    flag = None if loop.flag is None else located(loop.flag, addresses, bases)
    for iteration in iterations(loop, lambda: flag is not None and bool(download(flag, stream))):
        body([base + iteration * move for base, move in zip(first, moves)], stream)


def _in_turn(pieces: Sequence[Piece], bases: list[int], stream: int) -> None:
    for piece in pieces:
        piece(bases, stream)


class CudaProgram:
    """An executable on the GPU.

    With `keep_results` they stay on the device. Otherwise they come back as NumPy arrays.
    """

    def __init__(
        self,
        executable: Executable,
        kernels: Mapping[Kernel | Loop, LoadedCubin],
        written: Sequence[int],
        keep_results: bool,
        observer: Observer | None = None,
    ) -> None:
        plan = executable.plan
        self._outputs, self._written, self._keep_results = plan.outputs, written, keep_results
        self._kernels = kernels
        self._scratch = round_up(plan.arena_bytes, 256)
        self._arena_bytes = self._scratch + max((kernel.code.scratch_bytes for kernel in kernels.values()), default=0)
        with gpu().current():
            constants = {
                buffer: _empty(buffer) if buffer.data is None else to_gpu(buffer.data)
                for buffer in plan.constants(with_setup=True)
            }
            self._addresses = {buffer: array.address for buffer, array in constants.items()}
            for each in plan.plans():
                self._sequence(each, each.setup, None)(self._bases([]), HOME_STREAM)
        self._run = self._sequence(plan, plan.launches, observer)
        self._constants = [constants[buffer] for buffer in plan.constants(with_setup=False)]

    def _bases(self, arrays: Sequence[DeviceArray]) -> list[int]:
        arena = _arena_address(self._arena_bytes)
        return [arena, *[array.address for array in arrays], arena + self._scratch, 0]

    def _sequence(self, plan: Plan, steps: Sequence[Launch | LibraryCall | Loop], observer: Observer | None) -> Piece:
        """Return a function of the base addresses and a stream."""
        addresses = Addresses(plan, self._addresses)

        def piece(part: Part) -> Piece:
            if isinstance(part, LibraryCall):
                return partial(library_step, part, addresses)
            if isinstance(part, Loop):
                return partial(_loop, part, self._sequence(part.body, part.body.launches, observer), addresses)
            return self._graph_of(part.steps, addresses).launch

        pieces = [observed(part, piece(part), observer) for part in in_batches(steps, observer, with_loops=False)]
        return pieces[0] if len(pieces) == 1 else partial(_in_turn, pieces)

    def _graph_of(self, launches: Sequence[Launch], addresses: Addresses) -> CudaGraph:
        rows = [[addresses.of(*argument) for argument in launch.arguments] for launch in launches]
        return CudaGraph([self._kernels[launch.kernel] for launch in launches], [[*row, (_SCRATCH, 0)] for row in rows])

    def __call__(self, *inputs: Any) -> list[Any]:
        device = gpu()
        with device.current():
            # Everything is allocated first, so running out of memory leaves the arguments as they were.
            outputs = [_empty(buffer) for buffer in self._outputs]
            placed = [x if type(x) is DeviceArray and not x.address % _ALIGNMENT else empty_like(x) for x in inputs]
            bases = self._bases(placed + outputs)
            streams = [x.stream for x in inputs if type(x) is DeviceArray and x.stream != HOME_STREAM]
            uploaded = list(inputs)
            for position in self._written:
                if type(inputs[position]) is not DeviceArray:
                    uploaded[position] = duplicate(inputs[position])
            with device.borrowing(streams) as stream:
                for original, copy in zip(uploaded, placed):
                    if copy is not original:
                        copy_span(copy, original, stream)
                self._run(bases, stream)
                for position in self._written:
                    _write_back(inputs[position], uploaded[position], placed[position], stream)
                if any(map(_must_wait_for, inputs)):
                    device.call("cuStreamSynchronize", stream)
                return outputs if self._keep_results else [download(array, stream) for array in outputs]


def _must_wait_for(array: Any) -> bool:
    """Return whether its owner, once the call returns, could reuse its memory while the GPU is still at work there.

    DLPack does not name the owner's stream. Only an upload from pageable memory has read its source on return.
    """
    if type(array) is DeviceArray:
        return type(array.base) is _CAPSULE
    return gpu().is_page_locked(array.ctypes.data)


def _write_back(original: Any, uploaded: Any, copy: DeviceArray, stream: int) -> None:
    """Copy a written argument back to the host.

    Only the array's own elements: what lies in its gaps may be another argument, written by the same call.
    """
    if copy is original:
        return
    if type(original) is not DeviceArray:
        store_changes(original, uploaded, download(copy, stream))
    elif span_of(original)[1] == original.nbytes:
        copy_span(original, copy, stream)
    else:
        merged = download(original, stream)
        np.copyto(merged, download(copy, stream))
        copy_span(original, merged, stream)
