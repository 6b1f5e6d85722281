"""A plan on the GPU: one launch for each call, over the shared arena and pooled results.

A library step ends a graph, and the next begins after it. So does a loop that has a library step or may run for long.
The host drives that in slices, between which Ctrl-C can arrive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from tracejit.ir.executable import Addresses, Executable, iterations
from tracejit.ir.index import round_up
from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.plan import UNBROKEN_SECONDS, Launch, LibraryCall, Loop, Plan
from tracejit.runtime.constants import Device, prepare_constants
from tracejit.runtime.copies import duplicate, store_changes
from tracejit.runtime.cuda import interrupts, memory
from tracejit.runtime.cuda.arrays import DeviceArray, allocator, copy_span, download, span_of, to_gpu, upload
from tracejit.runtime.cuda.cublas import LoadedGemm
from tracejit.runtime.cuda.driver import ALIGNMENT, HOME_STREAM, gpu
from tracejit.runtime.cuda.graph import Node, launcher
from tracejit.runtime.cuda.launch import LoadedCubin
from tracejit.runtime.cuda.library import library_step, located
from tracejit.runtime.cuda.nodes import (
    SCRATCH,
    GraphAddress,
    GraphFrame,
    NodeBuilder,
    expected_seconds,
    iteration_seconds,
    moves_of,
)
from tracejit.runtime.cuda.words import Scalars, mailbox
from tracejit.runtime.steps import Observer, Piece

_SLICE_SECONDS = 0.02  # as estimated for a fast card
_AT_ONCE = nullcontext()

Step = Launch | LibraryCall | Loop
Loaded = LoadedCubin | LoadedGemm


def _bases_of_body(loop: Loop, addresses: Addresses, bases: list[int]) -> list[int]:
    """Return the base addresses of a loop's body in its first iteration. Its flag's comes after those of its views."""
    slot, start = addresses.of(loop.arena)
    views = loop.views if loop.flag is None else (*loop.views, loop.flag)
    return [bases[slot] + start, *[located(view, addresses, bases).address for view in views], *bases[SCRATCH:]]


def _in_slices(
    loop: Loop, length: int, run: Piece, finish: Piece | None, addresses: Addresses, bases: list[int], stream: int
) -> None:
    """Drive a loop, of which `run` does up to `length` iterations, and `finish` those that are left over."""
    first, moves = _bases_of_body(loop, addresses, bases), moves_of(loop)
    flag = None if loop.flag is None else located(loop.flag, addresses, bases)
    moves += [0] * (len(first) - len(moves))
    if finish is None:
        starts = iterations(loop, lambda: flag is not None and bool(download(flag, stream)), loop.count)
    else:
        starts = _slice_starts(loop, length, flag, stream)
    for start in starts:
        interrupts.deliver_overdue()
        piece = finish if finish and loop.count is not None and loop.count - start < length else run
        piece([base + start * move for base, move in zip(first, moves)], stream)


def _slice_starts(loop: Loop, length: int, flag: DeviceArray | None, stream: int) -> Iterator[int]:
    """Yield the first iteration of each slice, once the slice before has ended. A slice tests the flag by itself."""
    for start in itertools.count(0, length) if loop.count is None else range(0, loop.count, length):
        if start and flag is None:
            gpu().call("cuStreamSynchronize", stream)
        elif start and flag is not None and bool(download(flag, stream)) != loop.runs_if:
            return
        yield start


def _in_turn(pieces: Sequence[Piece], bases: list[int], stream: int) -> None:
    for piece in pieces:
        interrupts.deliver_overdue()
        piece(bases, stream)


def _may_write(step: Step, buffer: Buffer) -> bool:
    if isinstance(step, Launch):
        written = {access.buffer for access in step.kernel.writes}
        return any(p in written and given is buffer for p, (given, _) in zip(step.parameters, step.arguments))
    return any(given is buffer for given, _ in step.arguments)


class _Pieces:
    """Cuts a program's steps into pieces, each a function of the base addresses and a stream."""

    def __init__(self, kernels: Mapping[Kernel | Loop, Loaded], constants: Mapping[Buffer, int]) -> None:
        cubins = {kernel: loaded for kernel, loaded in kernels.items() if isinstance(loaded, LoadedCubin)}
        self._gemms = {kernel: loaded for kernel, loaded in kernels.items() if isinstance(loaded, LoadedGemm)}
        self._builder, self._constants = NodeBuilder(cubins, constants), constants

    def sequence(
        self, plan: Plan, steps: Sequence[Step], observer: Observer | None = None, posted: Buffer | None = None
    ) -> Piece:
        """Return the piece that runs some of a plan's steps. It sends `posted` to the mailbox once that is written."""
        addresses = Addresses(plan, self._constants)
        frame, pieces, nodes = GraphFrame(addresses), list[Piece](), list[Node]()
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

    def fits_a_graph(self, step: Step) -> bool:
        if isinstance(step, Launch):
            return step.kernel not in self._gemms
        return expected_seconds(step) <= UNBROKEN_SECONDS

    def _alone(self, step: Step, addresses: Addresses, observer: Observer | None) -> Piece:
        if isinstance(step, Loop):
            return partial(_in_slices, step, *self._slices(step, observer), addresses)
        if isinstance(step, Launch) and step.kernel in self._gemms:
            piece: Piece = partial(self._gemms[step.kernel].launch, [addresses.of(*each) for each in step.arguments])
        elif isinstance(step, Launch):
            piece = launcher(self._builder.nodes([step], GraphFrame(addresses)))
        else:
            piece = partial(library_step, step, addresses)
        return observer(step, piece) if observer else piece

    def _slices(self, loop: Loop, observer: Observer | None) -> tuple[int, Piece, Piece | None]:
        """Return the length of a loop's slices, the piece for one, and the piece for the last if that is shorter.

        There is none of the last kind if the host has to begin each iteration.
        """
        seconds = math.inf if observer else iteration_seconds(loop)
        if seconds > UNBROKEN_SECONDS:
            return 1, self.sequence(loop.body, loop.body.launches, observer), None
        length, bases = math.ceil(_SLICE_SECONDS / seconds), [*map(GraphAddress, range(1 + len(loop.views)))]
        flag = loop.flag and GraphAddress(len(bases))
        whole, rest = (
            self._builder.loop(loop, n, bases, flag) if n else [] for n in (length, (loop.count or 0) % length)
        )
        return length, launcher(whole), launcher(rest)


class CudaProgram:
    """An executable on the GPU.

    With `keep_results` they stay on the device. Otherwise they come back as NumPy arrays. The result `awaited` is a
    count that the caller reads at once, so it comes back as a number while the later kernels are still running.
    """

    def __init__(
        self,
        executable: Executable,
        kernels: Mapping[Kernel | Loop, Loaded],
        written: Sequence[int],
        keep_results: bool,
        observer: Observer | None = None,
        awaited: int | None = None,
    ) -> None:
        plan = executable.plan
        self._inputs, self._written, self._keep_results = plan.inputs, written, keep_results
        self._scratch = round_up(plan.arena_bytes, 256)
        self._arena_bytes = self._scratch + max((kernel.code.scratch_bytes for kernel in kernels.values()), default=0)
        self._allocators = [*map(allocator, plan.outputs)]
        self._copiers = [*map(allocator, plan.inputs)]
        self._scalars: dict[tuple[int, ...], Scalars] = {}  # by the positions of the inputs that are on the host
        self._awaited = awaited if keep_results else None
        memory.release_excess()

        def pieces(constants: dict[Buffer, DeviceArray]) -> _Pieces:
            return _Pieces(kernels, {buffer: array.address for buffer, array in constants.items()})

        def set_up(each: Plan, launches: Sequence[Launch], constants: dict[Buffer, DeviceArray]) -> None:
            arena = memory.arena_address(self._arena_bytes)
            pieces(constants).sequence(each, launches)([arena, arena + self._scratch, 0], HOME_STREAM)

        with gpu().current():
            self._constants = prepare_constants(executable, Device(gpu(), lambda b: allocator(b)(), to_gpu, set_up))
            self._pieces = pieces(self._constants)
            posted = None if self._awaited is None else plan.outputs[self._awaited]
            self._run = self._pieces.sequence(plan, plan.launches, observer, posted)
            self._writes_in_pieces = bool(written) and not all(map(self._pieces.fits_a_graph, plan.launches))
            if self._awaited is not None:
                self._allocators[self._awaited] = itertools.repeat(self._allocators[self._awaited]()).__next__

    def __call__(self, *inputs: Any) -> list[Any]:
        with gpu().current():
            # Everything is allocated first, so running out of memory leaves the arguments as they were.
            outputs = [allocate() for allocate in self._allocators]
            arena = memory.arena_address(self._arena_bytes)
            bases, unready = [arena], []
            for position, x in enumerate(inputs):
                if type(x) is DeviceArray and x.is_ready:
                    bases.append(x.address)
                else:
                    bases.append(0)
                    unready.append(position)
            for output in outputs:
                bases.append(output.address)
            bases += arena + self._scratch, 0
            if unready or self._writes_in_pieces:
                return self._call_with(unready, inputs, outputs, bases)
            self._start(bases, HOME_STREAM)
            return self._results(outputs, HOME_STREAM)

    def _call_with(self, unready: list[int], inputs: Sequence[Any], outputs: list[Any], bases: list[int]) -> list[Any]:
        """Finish a call of which some inputs have to be copied, belong to other streams, or are written in pieces."""
        on_host = tuple([position for position in unready if type(inputs[position]) is not DeviceArray])
        if (scalars := self._scalars.get(on_host)) is None:
            scalars = Scalars({n: self._inputs[n] for n in on_host if n not in self._written})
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
                copies.append((position, duplicate(x) if is_compared else x, copy := self._copiers[position]()))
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

    def _start(self, bases: list[int], stream: int) -> None:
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
