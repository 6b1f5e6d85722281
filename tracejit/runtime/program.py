"""A plan with its kernels loaded: tables that native calls walk without the GIL, and library steps between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit.ir.executable import ARENA, Addresses, Executable, iterations
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import Shape, has_sizes
from tracejit.ir.ops.complex import from_pairs
from tracejit.ir.ops.library import Library, OnPairs, routine_of
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan, PlanStep, View
from tracejit.ir.sizes import Size, named, same, substituted, value_of
from tracejit.ir.specialize import specialized
from tracejit.runtime.constants import Device, prepare_constants
from tracejit.runtime.formulas import Formulas, Numbers
from tracejit.runtime.loader import Kernels, LoadedCode
from tracejit.runtime.memory import aligned_bytes, allocate, allocator, give_back_arena, take_arena
from tracejit.runtime.pool import ThreadPool
from tracejit.runtime.steps import InPieces, LaunchRun, Observer, Part, Piece, in_batches, observed
from tracejit.runtime.tables import LaunchTable, Tables

_NO_ARENA = aligned_bytes(0)
_THREADED_FROM = 8192  # elements, below which BLAS and LAPACK keep to one thread

_ArrayTuple = tuple[np.ndarray, ...]


_Maker = Callable[[_ArrayTuple], np.ndarray]


def _window(array: np.ndarray, shape: Shape, dtype: np.dtype, offset: int, strides: Shape) -> np.ndarray:
    """Return a view of an array that need not be contiguous. The offset and the strides are in bytes.

    A complex array is seen as real, so the dtypes may differ.
    """
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    lowest = np.flip(array, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))
    count = sum(map(abs, reaches)) // array.itemsize + 1
    memory = as_strided(lowest.view(f"V{array.itemsize}"), (count,), (array.itemsize,))
    return np.ndarray(shape, dtype, memory, offset - sum(min(reach, 0) for reach in reaches), strides)


class _CallSizes(NamedTuple):
    """The sizes of one call: the values of the symbols, and every number that follows from them in two forms."""

    sizes: tuple[int, ...]
    numbers: Numbers
    words: np.ndarray


_Binder = Callable[[_CallSizes], Piece]


class _Views:
    """The ndarrays that steps read and write. A loop uses few distinct ones, so each is made once in a call."""

    def __init__(self, addresses: Addresses, constants: dict[Buffer, np.ndarray], formulas: Formulas) -> None:
        self._addresses, self._constants, self._formulas = addresses, constants, formulas
        self._numbers: dict[tuple, int] = {}
        self._makers: list[Callable[[Numbers], _Maker]] = []
        self._read_only: list[int] = []

    def number(self, view: View, is_read: bool, is_complex: bool) -> int:
        """Return a view's position in what `bound` makes.

        With `is_complex`, its last axis holds the parts of one number.
        """
        address = self._addresses.of(view.buffer, view.offset) if all(view.shape) else None
        key = address, view.shape, view.strides, view.buffer.type.dtype, is_read, is_complex
        if key not in self._numbers:
            self._numbers[key] = len(self._makers)
            self._read_only += [len(self._makers)] * is_read
            self._makers.append(self._maker(view, is_complex))
        return self._numbers[key]

    def _maker(self, view: View, is_complex: bool) -> Callable[[Numbers], _Maker]:
        dtype, rank = view.buffer.type.dtype, len(view.shape)
        position, start = (ARENA, 0) if 0 in view.shape else self._addresses.of(view.buffer)
        constant = self._constants.get(view.buffer)
        in_bytes = [n * dtype.itemsize for n in (view.offset, *view.strides)]
        layout = self._formulas.getter([start, *view.shape, *in_bytes])

        def bind(numbers: Numbers) -> _Maker:
            sizes = layout(numbers)
            start, shape, offset, strides = sizes[0], sizes[1 : rank + 1], sizes[rank + 1], sizes[rank + 2 :]

            def make(arrays: _ArrayTuple) -> np.ndarray:
                array = arrays[position] if constant is None else constant
                if position != ARENA and not array.flags.forc:
                    return _window(array, shape, dtype, offset, strides)
                return np.ndarray(shape, dtype, array, offset if array is constant else start + offset, strides)

            plain: _Maker = (lambda _: np.empty(shape, dtype)) if 0 in shape else make
            return (lambda arrays: from_pairs(plain(arrays))) if is_complex else plain

        return bind

    def bound(self, numbers: Numbers) -> Callable[[_ArrayTuple], list[np.ndarray]]:
        """Return the function that makes every view from a call's arrays."""
        makers, read_only = [bind(numbers) for bind in self._makers], self._read_only

        def make_all(arrays: _ArrayTuple) -> list[np.ndarray]:
            views = [make(arrays) for make in makers]
            for number in read_only:
                views[number].setflags(False)  # type: ignore[call-arg]  # a keyword takes twice as long
            return views

        return make_all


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


def _library_step(call: LibraryCall, views: _Views, shared: _Shared) -> _Binder:
    op, used, count, pool = call.op, call.operands + call.results, len(call.operands), shared.pool
    paired, routine = (False,) * len(used), routine_of(op)
    if isinstance(routine, OnPairs) and all(v.strides[-1] == 1 for v, both in zip(used, routine.paired) if both):
        op, paired, routine = routine.op, routine.paired, routine_of(routine.op)
    numbers = [views.number(view, place < count, paired[place]) for place, view in enumerate(used)]
    takes_out = routine is not None and routine.takes_out and call.results[0].is_dense()
    lengths = shared.formulas.getter([0, *[math.prod(view.shape) for view in call.operands]])
    is_symbolic = bool(shared.symbols) and has_sizes(routine if type(op) is Library else op)

    def bind(sized: _CallSizes) -> Piece:
        own: Any = op
        if is_symbolic:
            values = dict(zip(shared.symbols, sized.sizes))
            own = specialized(op, lambda size: substituted(size, values))
        needs_cores = pool.threads > 1 and max(lengths(sized.numbers)) >= _THREADED_FROM
        make = _step_maker(count, len(call.results), takes_out, needs_cores)
        evaluate = routine_of(own).run if takes_out else own.evaluate  # type: ignore[union-attr]
        return make(evaluate, needs_cores and pool.rest, *numbers)

    return bind


class _Shared(NamedTuple):
    """What the sequences of one program have in common."""

    kernels: Kernels[LoadedCode]
    constants: dict[Buffer, np.ndarray]
    pool: ThreadPool
    observer: Observer | None
    symbols: tuple[str, ...]
    formulas: Formulas

    def call(self, sizes: tuple[int, ...]) -> _CallSizes:
        numbers = self.formulas.evaluate(*sizes)
        try:
            return _CallSizes(sizes, numbers, np.array(numbers, np.int64))
        except OverflowError:
            raise MemoryError(f"unable to allocate {max(numbers)} bytes") from None


class _Sequence:
    """A run of steps, which are a plan's launches or its set-up.

    `bound(call)` gives the bytes of the arena, and `run(arena, *inputs, *outputs)`, which does all the steps.
    """

    def __init__(self, plan: Plan, steps: Sequence[PlanStep], shared: _Shared) -> None:
        self._tables = tables = Tables(shared.kernels, shared.constants)
        addresses, pool, observer = tables.addresses(plan), shared.pool, shared.observer
        self._parts = parts = in_batches(steps, observer, with_loops=True)
        self._views, self._observer = _Views(addresses, shared.constants, shared.formulas), observer

        def binder(part: Part) -> _Binder:
            if isinstance(part, LibraryCall):
                return _library_step(part, self._views, shared)
            if isinstance(part, Loop):
                return _loop_in_python(part, self._views, shared)
            table = LaunchTable([pool.address, *tables.words(part.steps, addresses, plan.arena_bytes)], shared.formulas)
            return lambda call: pool.runner(table.filled(call.words))

        self._binders = [*map(binder, parts)]
        arena_bytes = plan.arena_bytes + tables.scratch_bytes * pool.threads
        self._arena_bytes, self.needs_arena = shared.formulas.place(arena_bytes), not same(arena_bytes, 0)
        self._in_pieces = None if [*map(type, parts)] == [LaunchRun] else InPieces(parts, (), tuple)

    def bound(self, call: _CallSizes) -> tuple[int, Piece]:
        pieces = [bind(call) for bind in self._binders]
        if self._observer:
            pieces = [observed(part, piece, self._observer) for part, piece in zip(self._parts, pieces)]
        whole = self._in_pieces
        run = whole.with_pieces(pieces, self._views.bound(call.numbers)) if whole else pieces[0]
        return call.numbers[self._arena_bytes], run


def _loop_in_python(loop: Loop, views: _Views, shared: _Shared) -> _Binder:
    """Return what runs a loop from Python, for a body that has a library step."""

    def every_iteration(view: View, step: int) -> View:
        return view._replace(shape=(loop.count or 0, *view.shape), strides=(step, *view.strides)) if step else view

    body = _Sequence(loop.body, loop.body.launches, shared)
    numbers = [views.number(every_iteration(*pair), False, False) for pair in zip(loop.views, loop.steps)]
    moving = [(position, number) for position, number in enumerate(numbers) if loop.steps[position]]
    flag = 0 if loop.flag is None else views.number(loop.flag, True, False)
    count = None if loop.count is None else shared.formulas.place(loop.count)

    def bind(call: _CallSizes) -> Piece:
        (arena_bytes, run_body), length = body.bound(call), None if count is None else call.numbers[count]

        def run(made: list[np.ndarray]) -> None:
            arena, arrays = take_arena(arena_bytes), [made[number] for number in numbers]
            again = run_body.repeated(arena, *arrays) if isinstance(run_body, InPieces) and not moving else None
            for iteration in iterations(loop, lambda: bool(made[flag]), length):
                if again:
                    again()
                    continue
                for position, number in moving:
                    arrays[position] = made[number][iteration, ...]
                run_body(arena, *arrays)
            give_back_arena(arena)

        return run

    return bind


def _empty_constant(buffer: Buffer) -> np.ndarray:
    return aligned_bytes(buffer.type.size * buffer.type.dtype.itemsize)


class Program:
    """An executable on the CPU. `run(*inputs, *sizes)` returns its results."""

    def __init__(
        self, executable: Executable, kernels: Kernels[LoadedCode], pool: ThreadPool, observer: Observer | None = None
    ) -> None:
        """Bind an executable to its loaded kernels.

        An observer does not see the set-up.
        """
        plan = executable.plan

        def set_up(each: Plan, launches: Sequence[Launch], constants: dict[Buffer, np.ndarray]) -> None:
            shared = _Shared(kernels, constants, pool, None, plan.symbols, Formulas(plan.symbols))
            setup = _Sequence(each, launches, shared)
            arena_bytes, run = setup.bound(shared.call(tuple(value_of(named(name)) for name in plan.symbols)))
            run(arena := take_arena(arena_bytes))
            give_back_arena(arena)

        constants = prepare_constants(executable, Device("cpu", _empty_constant, np.asarray, set_up))
        shared = _Shared(kernels, constants, pool, observer, plan.symbols, Formulas(plan.symbols))
        self.run = _entry(plan, _Sequence(plan, plan.launches, shared), shared)


def _entry(plan: Plan, sequence: _Sequence, shared: _Shared) -> Callable[..., list[np.ndarray]]:
    """Return `run(*inputs, *sizes)`, for inputs of the plan's types and strides.

    Written out flat, it packs no argument lists. It keeps the tables of the latest sizes.
    """
    inputs = "".join(f"x{number}, " for number in range(len(plan.inputs)))
    outputs = "".join(f"y{number}, " for number in range(len(plan.outputs)))
    sizes = "".join(f"{name}, " for name in plan.symbols)
    namespace: dict[str, Any] = {"sequence": sequence, "arena": _NO_ARENA, "allocate": allocate}
    namespace |= {"take_arena": take_arena, "give_back_arena": give_back_arena}

    def spelled(numbers: Iterable[int]) -> str:
        return "".join(f"numbers[{shared.formulas.place(n)}], " if type(n) is Size else f"{n}, " for n in numbers)

    lines = []
    for number, buffer in enumerate(plan.outputs):
        (shape, dtype), strides = buffer.type, buffer.strides or ()
        if has_sizes((shape, strides)):
            namespace[f"dtype{number}"], steps = dtype, spelled(step * dtype.itemsize for step in strides)
            size = spelled([buffer.type.size * dtype.itemsize])
            lines.append(f"y{number} = allocate(({spelled(shape)}), dtype{number}, ({steps}), {size})")
        else:
            namespace[f"allocate{number}"] = allocator(buffer.type, strides)
            lines.append(f"y{number} = allocate{number}()")
    call = f"walk(arena, {inputs}{outputs})"
    if plan.symbols:

        def bind(*values: int) -> tuple:
            latest[0] = bound = values, (sized := shared.call(values)).numbers, *sequence.bound(sized)
            return bound

        latest: list[tuple] = [((), (), 0, None)]
        namespace |= {"latest": latest, "bind": bind}
        found = "sizes, numbers, arena_bytes, walk = "
        lines = [f"{found}latest[0]", f"if sizes != ({sizes}): {found}bind({sizes})", *lines]
    else:
        namespace["arena_bytes"], namespace["walk"] = sequence.bound(shared.call(()))
    lines += ["arena = take_arena(arena_bytes)", call, "give_back_arena(arena)"] if sequence.needs_arena else [call]
    exec("\n    ".join([f"def run({inputs}{sizes}):", *lines, f"return [{outputs}]"]), namespace)
    return namespace.pop("run")
