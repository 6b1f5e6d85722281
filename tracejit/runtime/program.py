"""A plan with its kernels loaded: tables that native calls walk without the GIL, and library steps between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit.ir.index import dense_strides
from tracejit.ir.loops import Buffer
from tracejit.ir.ops.complex import from_pairs
from tracejit.ir.ops.library import OnPairs
from tracejit.ir.plan import Launch, LibraryCall, Plan, View
from tracejit.runtime.loader import LoadedCode
from tracejit.runtime.memory import aligned_bytes, allocator, give_back_arena, take_arena
from tracejit.runtime.pool import ThreadPool
from tracejit.runtime.steps import Batch, InPieces, Observer, Piece, constants_of, in_batches, observed

_ABSOLUTE = -1
_NO_ARENA = aligned_bytes(0)
_THREADED_FROM = 8192  # elements, below which BLAS and LAPACK keep to one thread

# Of each buffer: a position among a call's arrays, of which the arena is the first; a byte offset; the item size.
_Places = dict[Buffer, tuple[int, int, int]]
_Arrays = tuple[np.ndarray, ...]


def _table(batch: Batch, places: _Places, scratch_bytes: int, scratch_offset: int) -> list[int]:
    """Its layout is given beside `walk` in codegen/cpu/scheduler.py."""
    words = [max((len(launch.arguments) for launch in batch.launches), default=0), scratch_bytes, scratch_offset]
    for launch, kernel in zip(batch.launches, batch.kernels, strict=True):
        tasks = -kernel.tasks if kernel.tasks > 1 and launch.alone else kernel.tasks
        words += kernel.address, tasks, len(launch.arguments)
        for buffer, offset in launch.arguments:
            position, start, itemsize = places[buffer]
            words += position, start + offset * itemsize
    words.append(0)
    return words


def _window(array: np.ndarray, view: View) -> np.ndarray:
    """`view` of an array that need not be contiguous. A complex array is seen as real, so the dtypes may differ."""
    dtype, reaches = view.buffer.type.dtype, [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    lowest = np.flip(array, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))
    count = sum(map(abs, reaches)) // array.itemsize + 1
    memory = as_strided(lowest.view(f"V{array.itemsize}"), (count,), (array.itemsize,))
    offset = view.offset * dtype.itemsize - sum(min(reach, 0) for reach in reaches)
    return np.ndarray(view.shape, dtype, memory, offset, [stride * dtype.itemsize for stride in view.strides])


class _Views:
    """The ndarrays that steps read and write. A loop uses few distinct ones, so each is made once in a call."""

    def __init__(self, places: _Places, constants: dict[Buffer, np.ndarray]) -> None:
        self._places, self._constants = places, constants
        self._numbers: dict[tuple, int] = {}
        self._makers: list[Callable[[_Arrays], np.ndarray]] = []
        self._read_only: list[int] = []

    def number(self, view: View, is_read: bool, is_complex: bool) -> int:
        """Its place in what `make` returns. With `is_complex`, its last axis holds the parts of one number."""
        position, start, itemsize = self._places[view.buffer] if all(view.shape) else (0, 0, 0)
        key = (
            position,
            start + view.offset * itemsize,
            view.shape,
            view.strides,
            view.buffer.type.dtype,
            is_read,
            is_complex,
        )
        if key not in self._numbers:
            self._numbers[key] = len(self._makers)
            self._read_only += [len(self._makers)] * is_read
            make = self._maker(view)
            self._makers.append((lambda arrays: from_pairs(make(arrays))) if is_complex else make)
        return self._numbers[key]

    def _maker(self, view: View) -> Callable[[_Arrays], np.ndarray]:
        buffer, shape, dtype = view.buffer, view.shape, view.buffer.type.dtype
        if 0 in shape:
            return lambda _: np.empty(shape, dtype)
        position, start, itemsize = self._places[buffer]
        offset, strides = view.offset * itemsize, tuple(stride * itemsize for stride in view.strides)
        if position == _ABSOLUTE:
            array = self._constants[buffer]
            fixed = np.ndarray(shape, dtype, array, offset, strides) if array.flags.forc else _window(array, view)
            return lambda _: fixed

        def make(arrays: _Arrays) -> np.ndarray:
            array = arrays[position]
            if position and not array.flags.forc:
                return _window(array, view)
            return np.ndarray(shape, dtype, array, start + offset, strides)

        return make

    def make(self, arrays: _Arrays) -> list[np.ndarray]:
        views = [make(arrays) for make in self._makers]
        for number in self._read_only:
            views[number].setflags(False)  # type: ignore[call-arg]  # a keyword takes twice as long
        return views


@cache
def _step_maker(operands: int, results: int, takes_out: bool, needs_cores: bool) -> Callable[..., Piece]:
    """make(evaluate, rest, *numbers) gives step(views). Written out, it costs a third of what loops would."""
    names = [f"number{place}" for place in range(operands + results)]
    given = [f"views[{name}]" for name in names[:operands]]
    stored = [f"views[{name}][...]" for name in names[operands:]]
    if takes_out:
        given.append(f"out=views[{names[operands]}]")
        stored[0] = "_"
    source = f"""def make(evaluate, rest, {", ".join(names)}):
        def step(views):
            {"rest()" * needs_cores}
            values = evaluate({", ".join(given)})
            [{", ".join(stored)}] = values if type(values) is list else [values]
        return step"""
    exec(compile(source, "<tracejit step>", "exec"), namespace := {})  # type: ignore[var-annotated]
    return namespace["make"]


def _library_step(call: LibraryCall, views: _Views, pool: ThreadPool) -> Piece:
    op, used, count = call.op, call.operands + call.results, len(call.operands)
    paired, function = (False,) * len(used), getattr(op, "function", None)
    if isinstance(function, OnPairs) and all(v.strides[-1] == 1 for v, both in zip(used, function.paired) if both):
        op, paired, function = function.op, function.paired, getattr(function.op, "function", None)
    numbers = [views.number(view, place < count, paired[place]) for place, view in enumerate(used)]
    takes_out = getattr(function, "takes_out", False) and _is_dense(call.results[0])
    needs_cores = pool.threads > 1 and any(math.prod(view.shape) >= _THREADED_FROM for view in call.operands)
    make = _step_maker(count, len(call.results), takes_out, needs_cores)
    return make(function if takes_out else op.evaluate, needs_cores and pool.rest, *numbers)


def _is_dense(view: View) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, dense_strides(view.shape)))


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
        observer: Observer | None = None,
    ) -> None:
        distinct = set(kernels)
        scratch = max((kernel.scratch_bytes for kernel in distinct), default=0)
        parts, views = in_batches(launches, iter(kernels), observer), _Views(places, constants)
        pieces = [
            _library_step(part, views, pool)
            if isinstance(part, LibraryCall)
            else pool.runner(_table(part, places, scratch, plan.arena_bytes))
            for part in parts
        ]
        pieces = [observed(part, piece, observer) for part, piece in zip(parts, pieces)]
        self.arena_bytes = plan.arena_bytes + scratch * pool.threads
        self.run = pieces[0] if [*map(type, parts)] == [Batch] else InPieces(parts, pieces, views.make)
        self._pointed_to = distinct, [constants[buffer] for buffer in constants_of(launches)] if constants else []


class Program:
    def __init__(
        self, plan: Plan, kernels: Sequence[LoadedCode], pool: ThreadPool, observer: Observer | None = None
    ) -> None:
        """`kernels` has one for each `Launch`, and none for a library step. An observer does not see the set-up."""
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
        self.run = _entry(plan, _Sequence(plan, plan.launches, kernels[first:], places, constants, pool, observer))


def _entry(plan: Plan, sequence: _Sequence) -> Callable[..., list[np.ndarray]]:
    """`run(*inputs)`, for inputs of the plan's types and strides. Written out flat, it packs no argument lists."""
    inputs = "".join(f"x{number}, " for number in range(len(plan.inputs)))
    outputs = "".join(f"y{number}, " for number in range(len(plan.outputs)))
    namespace: dict[str, Any] = {"sequence": sequence, "walk": sequence.run, "arena": _NO_ARENA}
    namespace |= {"take_arena": take_arena, "give_back_arena": give_back_arena}
    lines = [f"def run({inputs}):"]
    for number, buffer in enumerate(plan.outputs):
        namespace[f"allocate{number}"] = allocator(buffer.type, buffer.strides or ())
        lines.append(f"y{number} = allocate{number}()")
    call = [f"walk(arena, {inputs}{outputs})"]
    lines += (
        [f"arena = take_arena({sequence.arena_bytes})", *call, "give_back_arena(arena)"]
        if sequence.arena_bytes
        else call
    )
    exec("\n    ".join([*lines, f"return [{outputs}]"]), namespace)
    return namespace.pop("run")
