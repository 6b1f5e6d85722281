"""A plan with its kernels loaded: tables that native calls walk without the GIL, and library steps between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit.ir.executable import ABSOLUTE, ARENA, Addresses, Executable, iterations
from tracejit.ir.loops import Buffer
from tracejit.ir.ops.complex import from_pairs
from tracejit.ir.ops.library import OnPairs, routine_of
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan, View
from tracejit.runtime.constants import Device, prepare_constants
from tracejit.runtime.memory import aligned_bytes, allocator, give_back_arena, take_arena
from tracejit.runtime.pool import ThreadPool
from tracejit.runtime.steps import InPieces, LaunchRun, Observer, Part, Piece, in_batches, observed
from tracejit.runtime.tables import Kernels, Tables

_NO_ARENA = aligned_bytes(0)
_THREADED_FROM = 8192  # elements, below which BLAS and LAPACK keep to one thread

_ArrayTuple = tuple[np.ndarray, ...]


def _window(array: np.ndarray, view: View) -> np.ndarray:
    """Return `view` of an array that need not be contiguous.

    A complex array is seen as real, so the dtypes may differ.
    """
    dtype, reaches = view.buffer.type.dtype, [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    lowest = np.flip(array, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))
    count = sum(map(abs, reaches)) // array.itemsize + 1
    memory = as_strided(lowest.view(f"V{array.itemsize}"), (count,), (array.itemsize,))
    offset = view.offset * dtype.itemsize - sum(min(reach, 0) for reach in reaches)
    return np.ndarray(view.shape, dtype, memory, offset, [stride * dtype.itemsize for stride in view.strides])


class _Views:
    """The ndarrays that steps read and write. A loop uses few distinct ones, so each is made once in a call."""

    def __init__(self, addresses: Addresses, constants: dict[Buffer, np.ndarray]) -> None:
        self._addresses, self._constants = addresses, constants
        self._numbers: dict[tuple, int] = {}
        self._makers: list[Callable[[_ArrayTuple], np.ndarray]] = []
        self._read_only: list[int] = []

    def number(self, view: View, is_read: bool, is_complex: bool) -> int:
        """Return a view's position in what `make` returns.

        With `is_complex`, its last axis holds the parts of one number.
        """
        address = self._addresses.of(view.buffer, view.offset) if all(view.shape) else None
        key = address, view.shape, view.strides, view.buffer.type.dtype, is_read, is_complex
        if key not in self._numbers:
            self._numbers[key] = len(self._makers)
            self._read_only += [len(self._makers)] * is_read
            make = self._maker(view)
            self._makers.append((lambda arrays: from_pairs(make(arrays))) if is_complex else make)
        return self._numbers[key]

    def _maker(self, view: View) -> Callable[[_ArrayTuple], np.ndarray]:
        buffer, shape, dtype = view.buffer, view.shape, view.buffer.type.dtype
        if 0 in shape:
            return lambda _: np.empty(shape, dtype)
        (position, start), itemsize = self._addresses.of(buffer), dtype.itemsize
        offset, strides = view.offset * itemsize, tuple(stride * itemsize for stride in view.strides)
        if position == ABSOLUTE:
            array = self._constants[buffer]
            fixed = np.ndarray(shape, dtype, array, offset, strides) if array.flags.forc else _window(array, view)
            return lambda _: fixed

        def make(arrays: _ArrayTuple) -> np.ndarray:
            array = arrays[position]
            if position != ARENA and not array.flags.forc:
                return _window(array, view)
            return np.ndarray(shape, dtype, array, start + offset, strides)

        return make

    def make(self, arrays: _ArrayTuple) -> list[np.ndarray]:
        views = [make(arrays) for make in self._makers]
        for number in self._read_only:
            views[number].setflags(False)  # type: ignore[call-arg]  # a keyword takes twice as long
        return views


@cache
def _step_maker(operands: int, results: int, takes_out: bool, needs_cores: bool) -> Callable[..., Piece]:
    """Generate the function that makes a step.

    make(evaluate, rest, *numbers) gives step(views). Written out, it costs a third of what loops would.
    """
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
    paired, routine = (False,) * len(used), routine_of(op)
    if isinstance(routine, OnPairs) and all(v.strides[-1] == 1 for v, both in zip(used, routine.paired) if both):
        op, paired, routine = routine.op, routine.paired, routine_of(routine.op)
    numbers = [views.number(view, place < count, paired[place]) for place, view in enumerate(used)]
    takes_out = routine is not None and routine.takes_out and call.results[0].is_dense()
    needs_cores = pool.threads > 1 and any(math.prod(view.shape) >= _THREADED_FROM for view in call.operands)
    make = _step_maker(count, len(call.results), takes_out, needs_cores)
    return make(routine.run if routine and takes_out else op.evaluate, needs_cores and pool.rest, *numbers)


class _Sequence:
    """A run of steps, compiled to one Python function.

    `run(arena, *inputs, *outputs)` does all of `steps`, which are a plan's launches or its set-up.
    """

    def __init__(
        self,
        plan: Plan,
        steps: Sequence[Launch | LibraryCall | Loop],
        kernels: Kernels,
        constants: dict[Buffer, np.ndarray],
        pool: ThreadPool,
        observer: Observer | None = None,
    ) -> None:
        self._tables = Tables(kernels, constants)
        addresses = self._tables.addresses(plan)
        parts, views = in_batches(steps, observer, with_loops=True), _Views(addresses, constants)

        def piece(part: Part) -> Piece:
            if isinstance(part, LibraryCall):
                return _library_step(part, views, pool)
            if isinstance(part, Loop):
                body = _Sequence(part.body, part.body.launches, kernels, constants, pool, observer)
                return _loop_in_python(part, body, views)
            return pool.runner(self._tables.table(part.steps, addresses, plan.arena_bytes))

        pieces = [observed(part, piece(part), observer) for part in parts]
        self.arena_bytes = plan.arena_bytes + self._tables.scratch_bytes * pool.threads
        self.run = pieces[0] if [*map(type, parts)] == [LaunchRun] else InPieces(parts, pieces, views.make)


def _loop_in_python(loop: Loop, body: _Sequence, views: _Views) -> Piece:
    """Return a function that runs a loop from Python, for a body that has a library step."""

    def every_iteration(view: View, step: int) -> View:
        return view._replace(shape=(loop.count or 0, *view.shape), strides=(step, *view.strides)) if step else view

    numbers = [views.number(every_iteration(*pair), False, False) for pair in zip(loop.views, loop.steps)]
    moving = [(position, number) for position, number in enumerate(numbers) if loop.steps[position]]
    flag = 0 if loop.flag is None else views.number(loop.flag, True, False)

    def run(made: list[np.ndarray]) -> None:
        arena, arrays = take_arena(body.arena_bytes), [made[number] for number in numbers]
        for iteration in iterations(loop, lambda: bool(made[flag])):
            for position, number in moving:
                arrays[position] = made[number][iteration, ...]
            body.run(arena, *arrays)
        give_back_arena(arena)

    return run


def _empty_constant(buffer: Buffer) -> np.ndarray:
    return aligned_bytes(buffer.type.size * buffer.type.dtype.itemsize)


class Program:
    """An executable on the CPU. `run(*inputs)` returns its results."""

    def __init__(
        self, executable: Executable, kernels: Kernels, pool: ThreadPool, observer: Observer | None = None
    ) -> None:
        """Bind an executable to its loaded kernels.

        An observer does not see the set-up.
        """
        plan = executable.plan

        def set_up(each: Plan, launches: Sequence[Launch], constants: dict[Buffer, np.ndarray]) -> None:
            setup = _Sequence(each, launches, kernels, constants, pool)
            setup.run(arena := take_arena(setup.arena_bytes))
            give_back_arena(arena)

        constants = prepare_constants(executable, Device("cpu", _empty_constant, np.asarray, set_up))
        self.run = _entry(plan, _Sequence(plan, plan.launches, kernels, constants, pool, observer))


def _entry(plan: Plan, sequence: _Sequence) -> Callable[..., list[np.ndarray]]:
    """Return `run(*inputs)`, for inputs of the plan's types and strides.

    Written out flat, it packs no argument lists.
    """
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
