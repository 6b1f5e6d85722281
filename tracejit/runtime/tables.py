"""The tables that native code walks (codegen/cpu/walker.py), in 64-bit words.

A table is the scratch bytes for each thread, the scratch's offset in the first array, and a block.
A block is the value that its flag must have, the most arguments of a row, the number of moves, the moves, and the rows.
A move is a position among the bases, and the bytes to add to that base after each turn.
A row is a kernel's address, its tasks, the number of arguments, its work, and the arguments. The last has no kernel.
An argument is a position among the bases and a byte offset. Position -1 has the base 0.
A loop's row has the kernel 1, its count for tasks, and as arguments its block, its flag, and its own bases from -1 on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.plan import Launch, Loop, Plan
from tracejit.runtime.loader import LoadedCode

ABSOLUTE = -1
_LOOP, _ENDLESS = 1, -1
_LEAST_WORK = 64  # of a row, in elements, so that an empty loop too reaches the clock

# Of each buffer: a position among a call's arrays, of which the arena is the first; a byte offset; the item size.
Places = dict[Buffer, tuple[int, int, int]]


def places_in(plan: Plan, constants: Mapping[Buffer, np.ndarray]) -> Places:
    starts = {buffer: (number, 0) for number, buffer in enumerate(plan.inputs + plan.outputs, 1)}
    starts |= {buffer: (0, offset) for buffer, offset in plan.offsets.items()}
    starts |= {buffer: (ABSOLUTE, array.ctypes.data) for buffer, array in constants.items()}
    return {buffer: (*start, buffer.type.dtype.itemsize) for buffer, start in starts.items()}


class Tables:
    """It must outlive the tables that it makes, since it holds the blocks of their loops."""

    def __init__(self, kernels: Mapping[Kernel, LoadedCode], constants: Mapping[Buffer, np.ndarray]) -> None:
        self._kernels, self._constants = kernels, constants
        self.scratch_bytes = max((kernel.scratch_bytes for kernel in kernels.values()), default=0)
        self._blocks: list[np.ndarray] = []
        self._work: dict[Kernel, int] = {}

    def table(self, steps: Sequence[Launch | Loop], places: Places, scratch_offset: int) -> list[int]:
        return [self.scratch_bytes, scratch_offset, *self._block(steps, places, True, [])]

    def _block(self, steps: Sequence, places: Places, runs_if: bool, moves: list[tuple[int, int]]) -> list[int]:
        rows, most = [], 0
        for step in steps:
            row = self._launch(step, places) if type(step) is Launch else self._loop(step, places)
            rows += row
            most = max(most, row[2])
        return [runs_if, most, len(moves), *[word for move in moves for word in move], *rows, 0, 0, 0, _LEAST_WORK]

    def _launch(self, launch: Launch, places: Places) -> list[int]:
        kernel = self._kernels[launch.kernel]
        if (work := self._work.get(launch.kernel)) is None:
            work = self._work[launch.kernel] = _LEAST_WORK + min(sum(x.type.size for x in launch.parameters), 1 << 40)
        tasks = -kernel.tasks if kernel.tasks > 1 and launch.alone else kernel.tasks
        row = [kernel.address, tasks, len(launch.arguments), work]
        for buffer, offset in launch.arguments:
            position, start, itemsize = places[buffer]
            row += position, start + offset * itemsize
        return row

    def _loop(self, loop: Loop, places: Places) -> list[int]:
        def argument(buffer: Buffer, offset: int) -> tuple[int, int]:
            position, start, itemsize = places[buffer]
            return position, start + offset * itemsize

        moves = [
            (position, step * view.buffer.type.dtype.itemsize)
            for position, (view, step) in enumerate(zip(loop.views, loop.steps), 1)
            if step
        ]
        words = self._block(loop.body.launches, places_in(loop.body, self._constants), loop.runs_if, moves)
        self._blocks.append(block := np.array(words, np.int64))
        address = ABSOLUTE, block.ctypes.data
        flag = address if loop.flag is None else argument(*loop.flag[:2])
        arguments = [
            address,
            flag,
            (ABSOLUTE, 0),
            argument(loop.arena, 0),
            *[argument(*view[:2]) for view in loop.views],
        ]
        count = _ENDLESS if loop.count is None else loop.count
        return [_LOOP, count, len(arguments), _LEAST_WORK, *[word for pair in arguments for word in pair]]
