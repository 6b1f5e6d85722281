"""Turns launches and loops into the nodes of a CUDA graph.

A loop is a conditional node, whose body holds a few iterations. The arguments of its kernels are those of its first
pass. To each argument that moves, the kernel adds a cursor: a word in device memory, which is advanced after each pass.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracejit.ir.executable import ABSOLUTE, Addresses
from tracejit.ir.index import round_up, volume
from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.plan import Launch, LibraryCall, Loop, View
from tracejit.runtime.cuda.arrays import DeviceArray, to_gpu
from tracejit.runtime.cuda.control import WARP, control_kernel
from tracejit.runtime.cuda.graph import Conditional, Extent, KernelNode, Node
from tracejit.runtime.cuda.launch import KernelCall, LoadedCubin

SCRATCH = -2  # the base address of the kernels' scratch memory comes just before the zero
_UNROLLED_NODES = 32  # in one pass of a scan, over which the cost of going round is spread
_LAUNCH_SECONDS, _POINTS_PER_SECOND, _TERMS_PER_POINT = 2e-6, 2e11, 100  # of a fast card, roughly
_ROW_WORDS = 4  # as the `advance` kernel reads them


def expected_seconds(step: Launch | LibraryCall | Loop) -> float:
    """Estimate how long a step keeps the GPU busy. It is infinite if there is no bound, or if the host has a part."""
    if isinstance(step, Launch):
        kernel = step.kernel
        terms = volume(kernel.product.depth) if kernel.product else 0
        points = volume(kernel.axes + kernel.inner) * (1 + terms / _TERMS_PER_POINT)
        if kernel.chain and kernel.chain.feature:  # its points are the terms of its second product
            points /= min(kernel.chain.feature.extent, _TERMS_PER_POINT)
        return _LAUNCH_SECONDS + points / _POINTS_PER_SECOND
    if isinstance(step, LibraryCall) or step.count is None:
        return math.inf
    return max(step.count, 1) * iteration_seconds(step)


def iteration_seconds(loop: Loop) -> float:
    return sum(map(expected_seconds, loop.body.launches)) + _LAUNCH_SECONDS * (loop.flag is not None)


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

    def __init__(self, kernels: Mapping[Kernel | Loop, LoadedCubin], constants: Mapping[Buffer, int]) -> None:
        self._kernels, self._constants = kernels, constants
        self._tables: list[DeviceArray] = []

    def nodes(self, steps: Sequence[Launch | LibraryCall | Loop], frame: GraphFrame) -> list[Node]:
        """Return the nodes for steps whose `expected_seconds` are finite."""
        nodes: list[Node] = []
        for step in steps:
            if isinstance(step, Launch):
                nodes.append(self._launch(step, frame))
            else:
                assert isinstance(step, Loop) and step.count is not None
                bases = [frame.of(step.arena), *map(frame.of_view, step.views)]
                nodes += self.loop(step, step.count, bases, step.flag and frame.of_view(step.flag))
        return nodes

    def _launch(self, launch: Launch, frame: GraphFrame) -> KernelNode:
        kernel, places = self._kernels[launch.kernel], [frame.of(*argument) for argument in launch.arguments]
        cursors = [(ABSOLUTE, place.cursor) for place in places] if any(place.cursor for place in places) else []
        call = KernelCall(kernel, [*[place[:2] for place in places], (SCRATCH, 0), *cursors])
        written = {access.buffer for access in launch.kernel.writes}
        reads, writes = list[Extent](), [Extent(SCRATCH, 0, kernel.code.scratch_bytes)]
        for parameter, (buffer, _) in zip(launch.parameters, launch.arguments):
            (writes if parameter in written else reads).append(frame.extent(buffer))
        return KernelNode(call, reads, writes)

    def loop(self, loop: Loop, count: int, bases: Sequence[GraphAddress], flag: GraphAddress | None) -> list[Node]:
        """Return the nodes for up to `count` iterations. `bases` are the body's in the first: its arena and views."""
        addresses, moves = Addresses(loop.body, self._constants), moves_of(loop)

        def unrolled(starts: Sequence[GraphAddress], iterations: int) -> list[Node]:
            frames = ([start.moved(n * move) for start, move in zip(starts, moves)] for n in range(iterations))
            return [node for each in frames for node in self.nodes(loop.body.launches, GraphFrame(addresses, each))]

        # A flag is tested before every iteration, and an inner loop goes round often enough by itself.
        is_plain = flag is None and all(isinstance(step, Launch) for step in loop.body.launches)
        length = max(_UNROLLED_NODES // max(len(loop.body.launches), 1), 1) if is_plain else 1
        passes, peeled = divmod(count, length)
        if flag is None and passes <= 1:
            return unrolled(bases, count)
        starts = [base.moved(peeled * move) for base, move in zip(bases, moves)]
        table, starts = self._cursors(starts, [length * move for move in moves])
        body, tested = unrolled(starts, length), flag or GraphAddress(ABSOLUTE)

        def advance(condition: int, carries_on: bool) -> KernelCall:
            before, after = (condition, table.address, carries_on, passes), (tested.cursor, loop.runs_if)
            arguments = [*[(ABSOLUTE, word) for word in before], tested[:2], *[(ABSOLUTE, word) for word in after]]
            return KernelCall(control_kernel("advance", len(table) // WARP), arguments)

        def nodes(condition: int) -> tuple[KernelCall, list[Node]]:
            return advance(condition, False), [*body, KernelNode(advance(condition, True))] if passes > 1 else body

        return [*unrolled(bases, peeled), Conditional(passes > 1, nodes)]

    def _cursors(
        self, starts: Sequence[GraphAddress], strides: Sequence[int]
    ) -> tuple[DeviceArray, list[GraphAddress]]:
        """Return the table that `advance` works on, and `starts` with a new cursor for each that has a stride."""
        moving = [position for position, stride in enumerate(strides) if stride]
        rows = np.zeros((round_up(max(len(moving), 1), WARP), _ROW_WORDS), np.int64)
        for row, position in zip(rows, moving):
            row[2:] = strides[position], starts[position].cursor
        self._tables.append(table := to_gpu(rows))
        cursors = {position: table.address + row * table.strides[0] for row, position in enumerate(moving)}
        return table, [start._replace(cursor=cursors.get(n, start.cursor)) for n, start in enumerate(starts)]
