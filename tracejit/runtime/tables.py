"""The tables that native code walks (codegen/cpu/walker.py), in 64-bit words.

A table is the scratch bytes for each thread, the scratch's offset in the first array, and a block.
A block is the value that its flag must have, the most arguments of a row, the number of moves, the moves, and the rows.
A move is a position among the bases, and the bytes to add to that base after each iteration.
A row is a kernel's address, its tasks, the number of arguments, the work of a task, and the arguments.
The last has no kernel.
An argument is a position among the bases and a byte offset. Position -1 has the base 0. A row with -n
arguments is a small loop's: its kernel takes the bases as they are, and does n iterations.
A loop's row has the kernel 1, its count for tasks, and as arguments its block, its flag, and its own bases from -1 on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tracejit.ir.executable import ABSOLUTE, Addresses
from tracejit.ir.index import ceil_divide
from tracejit.ir.locality import kernel_work
from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.plan import POLLED_WORK, Launch, Loop, Plan
from tracejit.runtime.loader import LoadedCode

_LOOP, _ENDLESS = 1, -1
_MOST_ITERATIONS_AT_ONCE = 1024
_LEAST_WORK = 64  # of a row, in additions, so that an empty loop too reaches the clock

Kernels = Mapping[Kernel | Loop, LoadedCode]  # a small loop is a kernel as a whole


class Tables:
    """The maker of a program's native tables.

    It must outlive the tables that it makes, since it holds the blocks of their loops.
    """

    def __init__(self, kernels: Kernels, constants: Mapping[Buffer, np.ndarray]) -> None:
        self._kernels, self._constants = kernels, constants
        self.scratch_bytes = max((kernel.scratch_bytes for kernel in kernels.values()), default=0)
        self._blocks: list[np.ndarray] = []
        self._work: dict[Kernel, int] = {}

    def addresses(self, plan: Plan) -> Addresses:
        return Addresses(plan, {buffer: array.ctypes.data for buffer, array in self._constants.items()})

    def table(self, steps: Sequence[Launch | Loop], addresses: Addresses, scratch_offset: int) -> list[int]:
        return [self.scratch_bytes, scratch_offset, *_block(self._rows(steps, addresses))]

    def _rows(self, steps: Sequence, addresses: Addresses) -> list[list[int]]:
        rows = []
        for step in steps:
            rows += [self._launch(step, addresses)] if type(step) is Launch else self._loop(step, addresses)
        return rows

    def _launch(self, launch: Launch, addresses: Addresses) -> list[int]:
        kernel = self._kernels[launch.kernel]
        if (work := self._work.get(launch.kernel)) is None:
            work = self._work[launch.kernel] = _LEAST_WORK + min(kernel_work(launch.kernel) // kernel.tasks, 1 << 40)
        tasks = -kernel.tasks if kernel.tasks > 1 and launch.alone else kernel.tasks
        row = [kernel.address, tasks, len(launch.arguments), work]
        for buffer, offset in launch.arguments:
            row += addresses.of(buffer, offset)
        return row

    def _loop(self, loop: Loop, addresses: Addresses) -> list[list[int]]:
        def base(buffer: Buffer, offset: int, step: int = 0) -> tuple[int, int, int]:
            """Return a buffer as an argument, and the bytes by which it moves."""
            return *addresses.of(buffer, offset), step * buffer.type.dtype.itemsize

        def row(rows: list[list[int]], count: int, skipped: int = 0, at_once: int = 1) -> list[int]:
            moves = [(position, step * at_once) for position, (*_, step) in enumerate(bases) if step]
            self._blocks.append(block := np.array(_block(rows, loop.runs_if, moves), np.int64))
            arguments = [address := (ABSOLUTE, block.ctypes.data, 0), flag or address, (ABSOLUTE, 0, 0), *bases]
            words = [word for position, offset, step in arguments for word in (position, offset + skipped * step)]
            return [_LOOP, count, len(arguments), _LEAST_WORK, *words]

        bases = [base(view.buffer, view.offset, step) for view, step in zip(loop.views, loop.steps)]
        flag, count = loop.flag and base(*loop.flag[:2]), _ENDLESS if loop.count is None else loop.count
        if loop not in self._kernels:
            bases.insert(0, base(loop.arena, 0))
            return [row(self._rows(loop.body.launches, self.addresses(loop.body)), count)]
        # Its kernel is called for a limited number of iterations, so that the walker gets to look for signals.
        bases += [base(buffer, 0) for buffer in loop.body.constants()]
        address, work = self._kernels[loop].address, _iteration_work(loop)
        at_once = min(_MOST_ITERATIONS_AT_ONCE, ceil_divide(POLLED_WORK, work))
        runs, rest = (_ENDLESS, 0) if loop.count is None else divmod(count, at_once)
        found = [row([[address, 1, -at_once, work * at_once]], runs, 0, at_once)] if runs else []
        return [*found, row([[address, 1, -rest, work * rest]], 1, count - rest)] if rest else found


def _iteration_work(loop: Loop) -> int:
    """Return the work in one iteration of a small loop, in which there are only launches and loops with a count."""
    steps: Sequence[Any] = loop.body.launches
    return 1 + sum(kernel_work(s.kernel) if type(s) is Launch else s.count * _iteration_work(s) for s in steps)


def _block(rows: list[list[int]], runs_if: bool = True, moves: Sequence[tuple[int, int]] = ()) -> list[int]:
    most = max([0, *[row[2] for row in rows]])
    return [runs_if, most, len(moves), *chain(*moves), *chain.from_iterable(rows), 0, 0, 0, _LEAST_WORK]
