"""A plan with its kernels loaded: tables that native calls walk without the GIL, and library steps between them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit.ir.loops import Buffer
from tracejit.ir.plan import Launch, LibraryCall, Plan, View
from tracejit.runtime.loader import LoadedCode
from tracejit.runtime.memory import aligned_bytes, allocator, give_back_arena, take_arena
from tracejit.runtime.pool import ThreadPool
from tracejit.runtime.steps import InPieces, Piece, Stretch, constants_of, cut

_ABSOLUTE = -1
_NO_ARENA = aligned_bytes(0)
_THREADED_FROM = 8192  # elements, below which BLAS and LAPACK keep to one thread

# Of each buffer: a position among a call's arrays, of which the arena is the first; a byte offset; the item size.
_Places = dict[Buffer, tuple[int, int, int]]
_Arrays = tuple[np.ndarray, ...]


def _table(stretch: Stretch, places: _Places, scratch_bytes: int, scratch_offset: int) -> list[int]:
    """Its layout is given beside `walk` in codegen/cpu/scheduler.py."""
    words = [max((len(launch.arguments) for launch in stretch.launches), default=0), scratch_bytes, scratch_offset]
    for launch, kernel in zip(stretch.launches, stretch.kernels, strict=True):
        tasks = -kernel.tasks if kernel.tasks > 1 and getattr(launch, "alone", False) else kernel.tasks
        words += kernel.address, tasks, len(launch.arguments)
        for buffer, offset in launch.arguments:
            position, start, itemsize = places[buffer]
            words += position, start + offset * itemsize
    words.append(0)
    return words


def _window(array: np.ndarray, view: View) -> np.ndarray:
    """`view` of an array that need not be contiguous, and starts at its buffer's first element."""
    low, high = view.buffer.reach
    lowest = array[(*[slice(None, None, -1 if stride < 0 else 1) for stride in array.strides], ...)]
    memory = as_strided(lowest.view(f"V{array.itemsize}"), (high - low + 1,), (array.itemsize,))
    strides = [stride * array.itemsize for stride in view.strides]
    return np.ndarray(view.shape, array.dtype, memory, (view.offset - low) * array.itemsize, strides)


def _viewer(view: View, places: _Places, constants: dict[Buffer, np.ndarray]) -> Callable[[_Arrays], np.ndarray]:
    """Makes a new ndarray for `view` from a call's arrays."""
    buffer, shape, dtype = view.buffer, view.shape, view.buffer.type.dtype
    if 0 in shape:
        return lambda _: np.empty(shape, dtype)
    position, start, itemsize = places[buffer]
    offset, strides = view.offset * itemsize, tuple(stride * itemsize for stride in view.strides)
    if position == _ABSOLUTE:
        array = constants[buffer]
        fixed = np.ndarray(shape, dtype, array, offset, strides) if array.flags.forc else _window(array, view)
        return lambda _: fixed[...]
    if position and (0, buffer.type.shape, buffer.strides) == view[1:]:
        return lambda arrays: arrays[position][...]

    def look(arrays: _Arrays) -> np.ndarray:
        array = arrays[position]
        if position and not array.flags.forc:
            return _window(array, view)
        return np.ndarray(shape, dtype, array, start + offset, strides)

    return look


def _library_step(call: LibraryCall, places: _Places, constants: dict[Buffer, np.ndarray], pool: ThreadPool) -> Piece:
    operands, results = ([_viewer(view, places, constants) for view in side] for side in (call.operands, call.results))
    evaluate = call.op.evaluate
    needs_cores = pool.threads > 1 and any(math.prod(view.shape) >= _THREADED_FROM for view in call.operands)

    def step(*arrays: np.ndarray) -> None:
        if needs_cores:
            pool.rest()
        given = [look(arrays) for look in operands]
        for array in given:
            array.setflags(False)
        values = evaluate(*given)
        for look, value in zip(results, values if type(values) is list else [values]):
            look(arrays)[...] = value

    return step


class _Sequence:
    """`run(arena, *inputs, *outputs)` does all of `launches`."""

    def __init__(
        self,
        plan: Plan,
        launches: Sequence[Launch | LibraryCall],
        kernels: Sequence[LoadedCode],
        places: _Places,
        constants: dict[Buffer, np.ndarray],
        pool: ThreadPool,
    ) -> None:
        distinct = set(kernels)
        scratch = max((kernel.scratch_bytes for kernel in distinct), default=0)
        parts = cut(launches, iter(kernels))
        pieces = [
            _library_step(part, places, constants, pool)
            if isinstance(part, LibraryCall)
            else pool.runner(_table(part, places, scratch, plan.arena_bytes))
            for part in parts
        ]
        self.arena_bytes = plan.arena_bytes + scratch * pool.threads
        self.run = pieces[0] if [*map(type, parts)] == [Stretch] else InPieces(parts, pieces)
        self._pointed_to = distinct, [constants[buffer] for buffer in constants_of(launches)] if constants else []


class Program:
    def __init__(self, plan: Plan, kernels: Sequence[LoadedCode], pool: ThreadPool) -> None:
        """`kernels` has one for each `Launch`, and none for a library step."""
        self._allocators = [allocator(buffer.type, buffer.strides or ()) for buffer in plan.outputs]
        constants = {
            buffer: aligned_bytes(buffer.type.size * buffer.type.dtype.itemsize) if buffer.data is None else buffer.data
            for buffer in constants_of(plan.setup + plan.launches)
        }
        starts = {buffer: (number, 0) for number, buffer in enumerate(plan.inputs + plan.outputs, 1)}
        starts |= {buffer: (0, offset) for buffer, offset in plan.offsets.items()}
        starts |= {buffer: (_ABSOLUTE, array.ctypes.data) for buffer, array in constants.items()}
        places = {buffer: (*start, buffer.type.dtype.itemsize) for buffer, start in starts.items()}
        first = sum(type(launch) is not LibraryCall for launch in plan.setup)
        if plan.setup:
            setup = _Sequence(plan, plan.setup, kernels[:first], places, constants, pool)
            setup.run(arena := take_arena(setup.arena_bytes))
            give_back_arena(arena)
        self._sequence = _Sequence(plan, plan.launches, kernels[first:], places, constants, pool)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The inputs must have the types and strides that the plan was made for."""
        outputs, sequence = [*map(operator.call, self._allocators)], self._sequence
        arena = take_arena(sequence.arena_bytes) if sequence.arena_bytes else _NO_ARENA
        sequence.run(arena, *inputs, *outputs)
        if sequence.arena_bytes:
            give_back_arena(arena)
        return outputs
