"""A plan on the GPU: one launch for each call, over the shared arena and pooled results.

A library step ends a graph, and the next begins after it. So does a loop that has a library step or may run for long.
The host drives that in slices, between which Ctrl-C can arrive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from tracejit.ir.executable import Addresses, Executable, iterations
from tracejit.ir.expressions import Buffer
from tracejit.ir.index import round_up
from tracejit.ir.plan import UNBROKEN_SECONDS, Launch, Loop, Plan, PlanStep
from tracejit.ir.size_classes import estimate
from tracejit.ir.sizes import maximum, named, same, substituted, value_of
from tracejit.runtime.constants import Device, prepare_constants
from tracejit.runtime.copies import duplicate, store_changes
from tracejit.runtime.cuda import interrupts, memory
from tracejit.runtime.cuda.arrays import DeviceArray, allocator, copy_span, download, span_of, to_gpu, upload
from tracejit.runtime.cuda.cublas import LoadedGemm
from tracejit.runtime.cuda.driver import ALIGNMENT, HOME_STREAM, gpu
from tracejit.runtime.cuda.graph import GraphNode, launcher
from tracejit.runtime.cuda.launch import NUMBERS, Bases, LoadedCubin
from tracejit.runtime.cuda.library import LocatedCall, library_step, locator
from tracejit.runtime.cuda.nodes import (
    TICKS_PER_SECOND,
    GraphAddress,
    GraphFrame,
    NodeBuilder,
    expected_ticks,
    iteration_ticks,
    moves_of,
)
from tracejit.runtime.cuda.words import ScalarInputs, mailbox, stop_word
from tracejit.runtime.formulas import Formulas, Numbers
from tracejit.runtime.loader import Kernels, code_for
from tracejit.runtime.steps import Observer, Piece

_SLICE_SECONDS = 0.02  # as estimated for a fast card
_AT_ONCE = nullcontext()

LoadedKernel = LoadedCubin | LoadedGemm


class _SlicedLoop:
    """A loop that the host drives. `run` does up to `length` iterations, and `finish` those that are left over.

    There is no `finish` if the host has to begin each iteration.
    """

    def __init__(
        self, loop: Loop, length: int, run: Piece, finish: Piece | None, addresses: Addresses, formulas: Formulas
    ) -> None:
        self._loop, self._length, self._run, self._finish = loop, length, run, finish
        views = loop.views if loop.flag is None else (*loop.views, loop.flag)
        self._views = [locator(view, addresses, formulas) for view in views]
        self._slot, start = addresses.of(loop.arena)
        self._sizes = formulas.getter([start, 0 if loop.count is None else loop.count, *moves_of(loop)])

    def __call__(self, bases: Bases, stream: int) -> None:
        loop, length, views = self._loop, self._length, [find(bases) for find in self._views]
        arena, limit, *moves = self._sizes(bases[NUMBERS])
        count, flag = None if loop.count is None else limit, None if loop.flag is None else views[-1]
        first = [bases[self._slot] + arena, *[view.address for view in views]]  # the body's, and then the flag's
        if self._finish is None:
            starts = iterations(loop, lambda: flag is not None and bool(download(flag, stream)), count)
        else:
            starts = _slice_starts(loop, count, length, flag, stream)
        for start in starts:
            interrupts.deliver_overdue()
            piece = self._finish if self._finish and count is not None and count - start < length else self._run
            piece([*[base + start * move for base, move in zip(first, [*moves, 0])], *bases[NUMBERS:]], stream)


def _slice_starts(loop: Loop, count: int | None, length: int, flag: DeviceArray | None, stream: int) -> Iterator[int]:
    """Yield the first iteration of each slice, once the slice before has ended. A slice tests the flag by itself."""
    for start in itertools.count(0, length) if count is None else range(0, count, length):
        if start and flag is None:
            gpu().call("cuStreamSynchronize", stream)
        elif start and flag is not None and bool(download(flag, stream)) != loop.runs_if:
            return
        yield start


def _in_turn(pieces: Sequence[Piece], bases: Bases, stream: int) -> None:
    for piece in pieces:
        interrupts.deliver_overdue()
        piece(bases, stream)


def _may_write(step: PlanStep, buffer: Buffer) -> bool:
    if isinstance(step, Launch):
        written = {access.buffer for access in step.kernel.writes}
        return any(p in written and given is buffer for p, (given, _) in zip(step.parameters, step.arguments))
    return any(given is buffer for given, _ in step.arguments)


class _Pieces:
    """Cuts a program's steps into pieces, each a function of the base addresses and a stream."""

    def __init__(
        self, kernels: Kernels[LoadedKernel], constants: Mapping[Buffer, DeviceArray], symbols: Sequence[str]
    ) -> None:
        self._gemms = {kernel: loaded for kernel, loaded in kernels.items() if isinstance(loaded, LoadedGemm)}
        self._constants = {buffer: array.address for buffer, array in constants.items()}
        self._symbols, self.formulas = symbols, Formulas(symbols)
        self._builder = NodeBuilder(kernels, self._constants, self.formulas)

    def sequence(
        self, plan: Plan, steps: Sequence[PlanStep], observer: Observer | None = None, posted: Buffer | None = None
    ) -> Piece:
        """Return the piece that runs some of a plan's steps. It sends `posted` to the mailbox once that is written."""
        addresses = Addresses(plan, self._constants)
        frame, pieces, nodes = GraphFrame(addresses), list[Piece](), list[GraphNode]()
        last_write = max((n for n, step in enumerate(steps) if posted and _may_write(step, posted)), default=None)
        for number, step in enumerate(steps):
            if observer is None and self.fits_a_graph(step):
                nodes += self._builder.nodes([step], frame)
            else:
                pieces += [launcher(nodes)] if nodes else []
                pieces.append(self._alone(step, addresses, observer))
                nodes = []
            if posted and number == last_write:
                nodes.append(mailbox().node(frame.extent(posted)))
        pieces += [launcher(nodes)] if nodes else []
        return pieces[0] if len(pieces) == 1 else partial(_in_turn, pieces)

    def fits_a_graph(self, step: PlanStep) -> bool:
        if isinstance(step, Launch):
            return step.kernel not in self._gemms and expected_ticks(step) is not None
        return _is_short(expected_ticks(step))

    def _alone(self, step: PlanStep, addresses: Addresses, observer: Observer | None) -> Piece:
        if isinstance(step, Loop):
            return _SlicedLoop(step, *self._slices(step, observer), addresses, self.formulas)
        if isinstance(step, Launch) and step.kernel in self._gemms:
            places = [addresses.of(*each) for each in step.arguments]
            offsets = self.formulas.getter([offset for _, offset in places])
            piece: Piece = partial(_multiply, self._gemms[step.kernel], [slot for slot, _ in places], offsets)
        elif isinstance(step, Launch):
            piece = launcher(self._builder.nodes([step], GraphFrame(addresses)))
            piece = partial(stop_word().watch, piece) if expected_ticks(step) is None else piece
        else:
            piece = partial(library_step, LocatedCall(step, addresses, self.formulas, self._symbols))
        return observer(step, piece) if observer else piece

    def _slices(self, loop: Loop, observer: Observer | None) -> tuple[int, Piece, Piece | None]:
        """Return the length of a loop's slices, the piece for one, and the piece for the last if that is shorter."""
        ticks = None if observer else iteration_ticks(loop)
        if ticks is None or not _is_short(ticks):
            return 1, self.sequence(loop.body, loop.body.launches, observer), None
        length = math.ceil(_SLICE_SECONDS * TICKS_PER_SECOND / estimate(ticks, most=TICKS_PER_SECOND))
        bases = [*map(GraphAddress, range(1 + len(loop.views)))]
        flag, left = loop.flag and GraphAddress(len(bases)), 0 if loop.count is None else loop.count % length
        whole, rest = ([] if same(n, 0) else self._builder.loop(loop, n, bases, flag) for n in (length, left))
        return length, launcher(whole), launcher(rest)


def _is_short(ticks: int | None) -> bool:
    return ticks is not None and ticks <= UNBROKEN_SECONDS * TICKS_PER_SECOND


def _multiply(
    gemm: LoadedGemm, slots: Sequence[int], offsets: Callable[[Numbers], Sequence[int]], bases: Bases, stream: int
) -> None:
    gemm.launch([*zip(slots, offsets(bases[NUMBERS]))], bases, stream)


class CudaProgram:
    """An executable on the GPU.

    With `keep_results` they stay on the device. Otherwise they come back as NumPy arrays. The result `awaited` is a
    count that the caller reads at once, so it comes back as a number while the later kernels are still running.
    """

    def __init__(
        self,
        executable: Executable,
        kernels: Kernels[LoadedKernel],
        written: Sequence[int],
        keep_results: bool,
        observer: Observer | None = None,
        awaited: int | None = None,
    ) -> None:
        plan = executable.plan
        self._inputs, self._written, self._keep_results = plan.inputs, written, keep_results
        self._scalars: dict[tuple[int, ...], ScalarInputs] = {}  # by the positions of the inputs that are on the host
        self._awaited = awaited if keep_results else None
        scratch, needs = round_up(plan.arena_bytes, 256), [0]
        for launch in (step for each in plan.plans() for step in each.setup + each.launches):
            if isinstance(launch, Launch):
                needs.append(substituted(code_for(launch, kernels).code.scratch_bytes, dict(launch.sizes)))
        arena_bytes = scratch + maximum(*dict.fromkeys(needs))
        memory.release_excess()

        def set_up(each: Plan, launches: Sequence[Launch], constants: dict[Buffer, DeviceArray]) -> None:
            pieces, arena = _Pieces(kernels, constants, plan.symbols), memory.arena_address(value_of(arena_bytes))
            run = pieces.sequence(each, launches)
            numbers = pieces.formulas.evaluate(*[value_of(named(name)) for name in plan.symbols])
            run([arena, numbers, arena + value_of(scratch), 0], HOME_STREAM)

        with gpu().current():
            self._constants = prepare_constants(executable, Device(gpu(), lambda b: allocator(b)(), to_gpu, set_up))
            self._pieces = _Pieces(kernels, self._constants, plan.symbols)
            posted = None if self._awaited is None else plan.outputs[self._awaited]
            self._run = self._pieces.sequence(plan, plan.launches, observer, posted)
            self._writes_in_pieces = bool(written) and not all(map(self._pieces.fits_a_graph, plan.launches))
            formulas = self._pieces.formulas
            self._allocators = [allocator(buffer, formulas) for buffer in plan.outputs]
            self._copiers = [allocator(buffer, formulas) for buffer in plan.inputs]
            if self._awaited is not None:
                count = self._allocators[self._awaited]()
                self._allocators[self._awaited] = lambda numbers: count
        self._symbols, self._memory = len(plan.symbols), formulas.getter([arena_bytes, scratch])
        # For the latest sizes: their values, the call's numbers, its bytes of arena, and where scratch memory starts.
        self._latest: tuple[Any, Numbers, int, int] = (None, (), arena_bytes, scratch)
        self._evaluate = formulas.evaluate if plan.symbols else None

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the program. The values of its symbols come after its inputs."""
        known, numbers, arena_bytes, scratch = self._latest
        if self._evaluate:
            inputs, values = inputs[: -self._symbols], inputs[-self._symbols :]
            if values != known:
                arena_bytes, scratch = self._memory(numbers := self._evaluate(*values))
                self._latest = values, numbers, arena_bytes, scratch
        with gpu().current():
            # Everything is allocated first, so running out of memory leaves the arguments as they were.
            outputs = [allocate(numbers) for allocate in self._allocators]
            arena = memory.arena_address(arena_bytes)
            bases: Bases = [arena]
            unready = []
            for position, x in enumerate(inputs):
                if type(x) is DeviceArray and x.is_ready:
                    bases.append(x.address)
                else:
                    bases.append(0)
                    unready.append(position)
            for output in outputs:
                bases.append(output.address)
            bases += numbers, arena + scratch, 0
            if unready or self._writes_in_pieces:
                return self._call_with(unready, inputs, outputs, bases)
            self._start(bases, HOME_STREAM)
            return self._results(outputs, HOME_STREAM)

    def _call_with(self, unready: list[int], inputs: Sequence[Any], outputs: list[Any], bases: Bases) -> list[Any]:
        """Finish a call of which some inputs have to be copied, belong to other streams, or are written in pieces."""
        on_host = tuple([position for position in unready if type(inputs[position]) is not DeviceArray])
        if (scalars := self._scalars.get(on_host)) is None:
            scalars = ScalarInputs({n: self._inputs[n] for n in on_host if n not in self._written})
            self._scalars[on_host] = scalars
        streams, copies, must_wait = [], [], False
        for position in unready:
            x = inputs[position]
            if type(x) is DeviceArray:
                streams.append(x.stream)
                must_wait |= x.is_on_unknown_stream
            if position in scalars.addresses:
                bases[1 + position] = scalars.addresses[position]
            elif type(x) is DeviceArray and not x.address % ALIGNMENT:
                bases[1 + position] = x.address
            else:
                is_compared = position in self._written and type(x) is not DeviceArray
                copies.append(
                    (position, duplicate(x) if is_compared else x, copy := self._copiers[position](bases[NUMBERS]))
                )
                bases[1 + position] = copy.address
        device, returning = gpu(), [each for each in copies if each[0] in self._written]
        stream = device.borrow(streams)
        try:
            scalars.send(inputs, stream)
            for _, source, copy in copies:
                (copy_span if type(source) is DeviceArray else upload)(copy, source, stream)
            with interrupts.postponing() if returning or self._writes_in_pieces else _AT_ONCE:
                self._start(bases, stream)
                for position, source, copy in returning:
                    _write_back(inputs[position], source, copy, stream)
            if must_wait:
                device.call("cuStreamSynchronize", stream)
            return self._results(outputs, stream)
        finally:
            device.give_back(streams)

    def _start(self, bases: Bases, stream: int) -> None:
        if self._awaited is not None:
            mailbox().clear(stream)
        self._run(bases, stream)

    def _results(self, outputs: list[Any], stream: int) -> list[Any]:
        if self._awaited is not None:
            outputs[self._awaited] = mailbox().wait(stream)
        return outputs if self._keep_results else [download(array, stream) for array in outputs]


def _write_back(original: Any, uploaded: Any, copy: DeviceArray, stream: int) -> None:
    """Copy a written argument back to where it came from.

    Only the array's own elements: what lies in its gaps may be another argument, written by the same call.
    """
    if type(original) is not DeviceArray:
        store_changes(original, uploaded, download(copy, stream))
    elif span_of(original)[1] == original.nbytes:
        copy_span(original, copy, stream)
    else:
        merged = download(original, stream)
        merged[...] = download(copy, stream)
        copy_span(original, merged, stream)
