"""Turns launches and loops into the nodes of a CUDA graph.

A loop is a conditional node, whose body holds a few iterations. The arguments of its kernels are those of its first
pass. To each argument that moves, the kernel adds a cursor: a word in device memory, which is advanced after each pass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.executable import ABSOLUTE, STOP_WORD, Addresses
from tracejit.ir.expressions import Buffer
from tracejit.ir.index import round_up, volume
from tracejit.ir.plan import Launch, LibraryCall, Loop, PlanStep, View
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import Size, maximum, minimum, parse, same, substituted
from tracejit.runtime.cuda.arrays import DeviceArray, to_gpu
from tracejit.runtime.cuda.control import STORED_WORDS, WARP, control_kernel
from tracejit.runtime.cuda.graph import Conditional, Extent, GraphNode, KernelNode
from tracejit.runtime.cuda.launch import SCRATCH, Computed, KernelCall, LaunchArgument, LaunchNumber, LoadedCubin
from tracejit.runtime.cuda.words import stop_word
from tracejit.runtime.formulas import Formulas
from tracejit.runtime.loader import Kernels, code_for

_UNROLLED_NODES = 32  # in one pass of a scan, over which the cost of going round is spread
# Times are integers, so that they may be symbolic. A tick is what a fast card takes over a term of a product, roughly.
TICKS_PER_SECOND, _LAUNCH_TICKS, _POINT_TICKS = 20 * 10**12, 40 * 10**6, 100
_THREAD_TICKS = 40_000  # of an addition by one thread
_ROW_WORDS = 4  # as the `advance` kernel reads them


def expected_ticks(step: PlanStep) -> int | None:
    """Estimate how long a step keeps the GPU busy. Return None if there is no bound, or if the host has a part."""
    if isinstance(step, Launch):
        kernel = step.kernel
        if isinstance(kernel, RoutineKernel):
            work = kernel.thread_work
            return None if work is None else _LAUNCH_TICKS + _THREAD_TICKS * substituted(work, dict(step.sizes))
        terms = volume(kernel.product.depth) if kernel.product else 0
        ticks = volume(kernel.axes + kernel.inner) * (_POINT_TICKS + terms)
        if kernel.chain and kernel.chain.feature:  # its points are the terms of its second product
            ticks //= minimum(kernel.chain.feature.extent, _POINT_TICKS)
        return _LAUNCH_TICKS + substituted(ticks, dict(step.sizes))
    if isinstance(step, LibraryCall) or step.count is None or (each := iteration_ticks(step)) is None:
        return None
    return maximum(step.count, 1) * each


def iteration_ticks(loop: Loop) -> int | None:
    ticks = [each for each in map(expected_ticks, loop.body.launches) if each is not None]
    return sum(ticks) + _LAUNCH_TICKS * (loop.flag is not None) if len(ticks) == len(loop.body.launches) else None


class GraphAddress(NamedTuple):
    """An offset in bytes from a base address, plus the cursor at the address `cursor` unless that is null."""

    slot: int
    offset: int = 0
    cursor: int = 0

    def moved(self, distance: int) -> GraphAddress:
        return GraphAddress(self.slot, self.offset + distance, self.cursor)


class GraphFrame:
    """Where a plan's buffers lie within a graph. Without `bases`, its base addresses are the graph's own."""

    def __init__(self, addresses: Addresses, bases: Sequence[GraphAddress] | None = None) -> None:
        self._addresses, self._bases = addresses, bases

    def of(self, buffer: Buffer, offset: int = 0) -> GraphAddress:
        slot, start = self._addresses.of(buffer, offset)
        if self._bases is None or slot == ABSOLUTE:
            return GraphAddress(slot, start)
        return self._bases[slot].moved(start)

    def of_view(self, view: View) -> GraphAddress:
        return self.of(view.buffer, view.offset) if all(view.shape) else GraphAddress(ABSOLUTE)

    def extent(self, buffer: Buffer) -> Extent:
        (slot, start, _), (low, high), itemsize = self.of(buffer), buffer.reach, buffer.type.dtype.itemsize
        return Extent(slot, start + low * itemsize, start + (high + 1) * itemsize)


def moves_of(loop: Loop) -> list[int]:
    """Return how many bytes each base address of a loop's body moves in an iteration: its arena's, then its views'."""
    return [0, *[step * view.buffer.type.dtype.itemsize for view, step in zip(loop.views, loop.steps)]]


class NodeBuilder:
    """Makes the nodes of one program's graphs, and owns their cursors. The context must be current."""

    def __init__(self, kernels: Kernels[Any], constants: Mapping[Buffer, int], formulas: Formulas) -> None:
        self._kernels, self._constants, self._formulas = kernels, constants, formulas
        self._sized: dict[tuple, tuple[list[LaunchArgument], list[LaunchNumber], int]] = {}
        self._tables: list[DeviceArray] = []

    def nodes(self, steps: Sequence[PlanStep], frame: GraphFrame) -> list[GraphNode]:
        """Return the nodes for steps whose `expected_ticks` are known."""
        nodes: list[GraphNode] = []
        for step in steps:
            if isinstance(step, Launch):
                nodes.append(self._launch(step, frame))
            else:
                assert isinstance(step, Loop) and step.count is not None
                bases = [frame.of(step.arena), *map(frame.of_view, step.views)]
                nodes += self.loop(step, step.count, bases, step.flag and frame.of_view(step.flag))
        return nodes

    def _number(self, size: int) -> LaunchNumber:
        return Computed(self._formulas.place(size)) if type(size) is Size else size

    def _by_value(self, sizes: Sequence[int]) -> list[LaunchArgument]:
        return [(ABSOLUTE, self._number(size if type(size) is Size else size % 2**64)) for size in sizes]

    def _sizes_of(self, launch: Launch, kernel: LoadedCubin) -> tuple[list[LaunchArgument], list[LaunchNumber], int]:
        """Return the sizes that a launch passes by value, its grid, and its bytes of scratch memory."""
        code, sizes = kernel.code, dict(launch.sizes)
        if (key := (kernel, repr(sizes))) not in self._sized:
            grid = [self._number(substituted(size, sizes)) for size in (code.tasks, code.shared_bytes)]
            passed = self._by_value(
                [stop_word().address if text == STOP_WORD else parse(text, sizes) for text in code.sizes]
            )
            self._sized[key] = passed, grid, substituted(code.scratch_bytes, sizes)
        return self._sized[key]

    def _launch(self, launch: Launch, frame: GraphFrame) -> KernelNode:
        kernel, places = code_for(launch, self._kernels), [frame.of(*argument) for argument in launch.arguments]
        passed, grid, scratch_bytes = self._sizes_of(launch, kernel)
        pointers = [(place.slot, self._number(place.offset)) for place in places]
        cursors = [(ABSOLUTE, place.cursor) for place in places] if any(place.cursor for place in places) else []
        call = KernelCall(kernel, [*passed, *pointers, (SCRATCH, 0), *cursors], grid)
        written = {access.buffer for access in launch.kernel.writes}
        reads, writes = list[Extent](), [Extent(SCRATCH, 0, scratch_bytes)]
        for parameter, (buffer, _) in zip(launch.parameters, launch.arguments):
            (writes if parameter in written else reads).append(frame.extent(buffer))
        return KernelNode(call, reads, writes)

    def loop(self, loop: Loop, count: int, bases: Sequence[GraphAddress], flag: GraphAddress | None) -> list[GraphNode]:
        """Return the nodes for up to `count` iterations. `bases` are the body's in the first: its arena and views."""
        addresses, moves = Addresses(loop.body, self._constants), moves_of(loop)

        def unrolled(starts: Sequence[GraphAddress], iterations: int) -> list[GraphNode]:
            frames = ([start.moved(n * move) for start, move in zip(starts, moves)] for n in range(iterations))
            return [node for each in frames for node in self.nodes(loop.body.launches, GraphFrame(addresses, each))]

        def repeated(firsts: Sequence[GraphAddress], passes: int, length: int) -> list[GraphNode]:
            table, starts, setting = self._cursors(firsts, [length * move for move in moves])
            body, (slot, offset, cursor) = unrolled(starts, length), flag or GraphAddress(ABSOLUTE)
            tests = [*self._by_value([passes]), (slot, self._number(offset)), *self._by_value([cursor, loop.runs_if])]
            repeats = type(passes) is Size or passes > 1

            def advance(condition: int, carries_on: bool) -> KernelCall:
                arguments = [*self._by_value([condition, table.address, carries_on]), *tests]
                return KernelCall(control_kernel("advance", len(table) // WARP), arguments)

            def nodes(condition: int) -> tuple[KernelCall, list[GraphNode]]:
                return advance(condition, False), [*body, KernelNode(advance(condition, True))] if repeats else body

            return [*setting, Conditional(repeats, nodes)]

        # A flag is tested before every iteration, and an inner loop goes round often enough by itself.
        is_plain = flag is None and all(isinstance(step, Launch) for step in loop.body.launches)
        length = max(_UNROLLED_NODES // max(len(loop.body.launches), 1), 1) if is_plain else 1
        passes, peeled = divmod(count, length)
        if flag is None and type(passes) is not Size and passes <= 1:
            return unrolled(bases, count)
        first = repeated(bases, peeled, 1) if type(peeled) is Size else unrolled(bases, peeled)
        return first + repeated([base.moved(peeled * move) for base, move in zip(bases, moves)], passes, length)

    def _cursors(
        self, starts: Sequence[GraphAddress], strides: Sequence[int]
    ) -> tuple[DeviceArray, list[GraphAddress], list[GraphNode]]:
        """Return the table that `advance` works on, and `starts` with a new cursor for each that has a stride.

        If strides are symbolic, the table is written on each call, by the nodes that are returned last.
        """
        moving = [position for position, stride in enumerate(strides) if not same(stride, 0)]
        words = [word for position in moving for word in (0, 0, strides[position], starts[position].cursor)]
        words += [0] * (round_up(max(len(moving), 1), WARP) * _ROW_WORDS - len(words))
        fixed = np.array([0 if type(word) is Size else word for word in words], np.int64)
        self._tables.append(table := to_gpu(fixed.reshape(-1, _ROW_WORDS)))
        setting: list[GraphNode] = []
        for start in range(0, len(words), STORED_WORDS):
            if Size in map(type, part := words[start : start + STORED_WORDS]):
                arguments = self._by_value([table.address + 8 * start, *part])
                setting.append(KernelNode(KernelCall(control_kernel("store"), arguments)))
        cursors = {position: table.address + row * table.strides[0] for row, position in enumerate(moving)}
        return table, [start._replace(cursor=cursors.get(n, start.cursor)) for n, start in enumerate(starts)], setting
