"""A plan on the GPU: one graph launch for each call, over the shared arena and pooled results."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.ir.index import round_up
from tracejit.ir.loops import Buffer, Role
from tracejit.ir.plan import Launch, Plan
from tracejit.runtime.cuda.arrays import DeviceArray, copy_span, download, empty_like, span_of, to_gpu
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.cuda.launch import Graph, LoadedCubin
from tracejit.runtime.cuda.memory import Allocation

_ALIGNMENT = 16  # which the kernels assume of every array's first element
_ABSOLUTE, _ARENA, _FIRST_ARRAY = range(3)  # positions among a launch's base addresses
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


class CudaProgram:
    """With `keep_results` they stay on the device. Otherwise they come back as NumPy arrays."""

    def __init__(self, plan: Plan, kernels: Sequence[LoadedCubin], written: Sequence[int], keep_results: bool) -> None:
        self._outputs, self._written, self._keep_results = plan.outputs, written, keep_results
        self._scratch = round_up(plan.arena_bytes, 256)
        self._arena_bytes = self._scratch + max((kernel.code.scratch_bytes for kernel in kernels), default=0)
        used = [buffer for launch in plan.setup + plan.launches for buffer, _ in launch.arguments]
        first = len(plan.setup)
        with gpu().current():
            constants = {
                buffer: _empty(buffer) if buffer.data is None else to_gpu(buffer.data)
                for buffer in dict.fromkeys(used)
                if buffer.role is Role.CONSTANT
            }
            places = {buffer: (_ABSOLUTE, array.address) for buffer, array in constants.items()}
            places |= {buffer: (_ARENA, offset) for buffer, offset in plan.offsets.items()}
            places |= {buffer: (slot, 0) for slot, buffer in enumerate(plan.inputs + plan.outputs, _FIRST_ARRAY)}
            setup = self._graph_of(plan.setup, kernels[:first], places)
            setup.launch([0, _arena_address(self._arena_bytes)], HOME_STREAM)
        self._graph = self._graph_of(plan.launches, kernels[first:], places)
        self._constants = [constants[b] for launch in plan.launches for b, _ in launch.arguments if b in constants]

    def _graph_of(self, launches: Sequence[Launch], kernels: Sequence[LoadedCubin], places: dict) -> Graph:
        rows = [
            [(places[b][0], places[b][1] + offset * b.type.dtype.itemsize) for b, offset in launch.arguments]
            for launch in launches
        ]
        return Graph(kernels, [[*row, (_ARENA, self._scratch)] for row in rows])

    def __call__(self, *inputs: Any) -> list[Any]:
        device = gpu()
        with device.current():
            # Everything is allocated first, so running out of memory leaves the arguments as they were.
            outputs = [_empty(buffer) for buffer in self._outputs]
            placed = [x if type(x) is DeviceArray and not x.address % _ALIGNMENT else empty_like(x) for x in inputs]
            bases = [0, _arena_address(self._arena_bytes), *[array.address for array in placed + outputs]]
            streams = [x.stream for x in inputs if type(x) is DeviceArray and x.stream != HOME_STREAM]
            with device.borrowing(streams) as stream:
                for original, copy in zip(inputs, placed):
                    if copy is not original:
                        copy_span(copy, original, stream)
                self._graph.launch(bases, stream)
                for position in self._written:
                    _write_back(inputs[position], placed[position], stream)
                if any(map(_must_wait_for, inputs)):
                    device.call("cuStreamSynchronize", stream)
                return outputs if self._keep_results else [download(array, stream) for array in outputs]


def _must_wait_for(array: Any) -> bool:
    """Whether its owner, once the call returns, could reuse its memory while the GPU is still at work there.

    DLPack does not name the owner's stream. Only an upload from pageable memory has read its source on return.
    """
    if type(array) is DeviceArray:
        return type(array.base) is _CAPSULE
    return gpu().is_page_locked(array.ctypes.data)


def _write_back(original: Any, copy: DeviceArray, stream: int) -> None:
    """Only the array's own elements: what lies in its gaps may be another argument, written by the same call."""
    if copy is original:
        return
    if type(original) is not DeviceArray:
        original[...] = download(copy, stream)
    elif span_of(original)[1] == original.nbytes:
        copy_span(original, copy, stream)
    else:
        merged = download(original, stream)
        np.copyto(merged, download(copy, stream))
        copy_span(original, merged, stream)
