"""The tables that native code walks (codegen/cpu/walker.py), in 64-bit words.

A table is the thread pool, the scratch bytes for each thread, the scratch's offset in the first array, and a block.
The blocks of its loops follow.
A block is the value that its flag must have, the most arguments of a row, the number of moves, the moves, and the rows.
A move is a position among the bases, and the bytes to add to that base after each iteration.
A row is a kernel's address, its tasks, the number of arguments, the work of a task, and the arguments.
The last has no kernel.
An argument is a position among the bases and a byte offset. Position -1 has the base 0. A row with -n
arguments is a small loop's: its kernel takes the bases as they are, and does n iterations.
A loop's row has the kernel 1, its count for tasks, and as arguments its block, its flag, and its own bases from -1 on.
The values of a kernel's symbols are further arguments, at position -1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.executable import ABSOLUTE, Addresses
from tracejit.ir.expressions import Buffer
from tracejit.ir.index import ceil_divide
from tracejit.ir.locality import kernel_work
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import POLLED_WORK, Launch, Loop, Plan
from tracejit.ir.sizes import Size, maximum, minimum, named, same, substituted
from tracejit.runtime.formulas import Formulas
from tracejit.runtime.loader import Kernels, LoadedCode, code_for

_LOOP, _ENDLESS = 1, -1
_MOST_ITERATIONS_AT_ONCE = 1024
_ALWAYS = np.ones(1, np.uint8)  # the flag of a loop that has none
_LEAST_WORK = 64  # of a row, in additions, so that an empty loop too reaches the clock


class _BlockAddress(NamedTuple):
    """A word that is the address of a block, which is known once the table has been laid out."""

    words: list[Any]


class LaunchTable:
    """A table whose words may be sizes. `filled(numbers)` is the table for one call."""

    def __init__(self, words: list[Any], formulas: Formulas) -> None:
        words, links = list(words), []
        for position, word in enumerate(words):  # which grows as it goes
            if type(word) is _BlockAddress:
                links.append(position)
                words[position] = 8 * len(words)
                words += word.words
        holes = [position for position, word in enumerate(words) if type(word) is Size]
        self._places = np.array([formulas.place(words[position]) for position in holes], np.intp)
        for position in holes:
            words[position] = 0
        self._words, self._holes, self._links = np.array(words, np.int64), np.array(holes, np.intp), links

    def filled(self, numbers: np.ndarray) -> np.ndarray:
        words = self._words.copy()
        words[self._holes] = numbers[self._places]
        if self._links:
            words[self._links] += words.ctypes.data
        return words


class Tables:
    """The maker of a program's native tables. It keeps alive the code and the constants that they point to."""

    def __init__(self, kernels: Kernels[LoadedCode], constants: Mapping[Buffer, np.ndarray]) -> None:
        self._kernels, self._constants = kernels, constants
        self._work: dict[Kernel, int] = {}
        self._costs: dict[tuple, tuple[int, int]] = {}  # the tasks of a launch and the work of each
        self._needs: dict[int, None] = {}  # of scratch memory, by the rows so far

    @property
    def scratch_bytes(self) -> int:
        """What each thread needs for the rows that have been made."""
        return maximum(0, *self._needs)

    def addresses(self, plan: Plan) -> Addresses:
        return Addresses(plan, {buffer: array.ctypes.data for buffer, array in self._constants.items()})

    def words(self, steps: Sequence[Launch | Loop], addresses: Addresses, scratch_offset: int) -> list[Any]:
        """Return a table without its first word."""
        rows = self._rows(steps, addresses)
        return [self.scratch_bytes, scratch_offset, *_block(rows)]

    def _rows(self, steps: Sequence, addresses: Addresses) -> list[list[int]]:
        rows = []
        for step in steps:
            rows += [self._launch(step, addresses)] if type(step) is Launch else self._loop(step, addresses)
        return rows

    def _launch(self, launch: Launch, addresses: Addresses) -> list[int]:
        loaded = code_for(launch, self._kernels)
        if (work := self._work.get(launch.kernel)) is None:
            work = self._work[launch.kernel] = kernel_work(launch.kernel)
        sizes, key = dict(launch.sizes), (work, loaded.code.tasks, loaded.code.scratch_bytes, launch.sizes)
        if key not in self._costs:
            work, tasks, scratch_bytes = (substituted(size, sizes) for size in key[:3])
            self._costs[key] = tasks, _LEAST_WORK + minimum(work // maximum(tasks, 1), 1 << 40)
            self._needs[scratch_bytes] = None
        tasks, work = self._costs[key]
        row = [
            loaded.address,
            tasks,
            len(launch.arguments) + len(sizes),
            work,
        ]
        for buffer, offset in launch.arguments:
            row += addresses.of(buffer, offset)
        for size in sizes.values():
            row += ABSOLUTE, size
        return row

    def _loop(self, loop: Loop, addresses: Addresses) -> list[list[int]]:
        def base(buffer: Buffer, offset: int, step: int = 0) -> tuple[int, int, int]:
            """Return a buffer as an argument, and the bytes by which it moves."""
            return *addresses.of(buffer, offset), step * buffer.type.dtype.itemsize

        def row(rows: list[list[int]], count: int, skipped: int = 0, at_once: int = 1) -> list[int]:
            moves = [(position, step * at_once) for position, (*_, step) in enumerate(bases) if not same(step, 0)]
            arguments = [flag or (ABSOLUTE, _ALWAYS.ctypes.data, 0), (ABSOLUTE, 0, 0), *bases]
            words = [word for position, offset, step in arguments for word in (position, offset + skipped * step)]
            block: Any = _BlockAddress(_block(rows, loop.runs_if, moves))
            return [_LOOP, count, 1 + len(arguments), _LEAST_WORK, ABSOLUTE, block, *words]

        bases = [base(view.buffer, view.offset, step) for view, step in zip(loop.views, loop.steps)]
        flag, count = loop.flag and base(*loop.flag[:2]), _ENDLESS if loop.count is None else loop.count
        if loop not in self._kernels:
            bases.insert(0, base(loop.arena, 0))
            return [row(self._rows(loop.body.launches, self.addresses(loop.body)), count)]
        # Its kernel is called for a limited number of iterations, so that the walker gets to look for signals.
        bases += [base(buffer, 0) for buffer in loop.body.constants()]
        bases += [(ABSOLUTE, named(name), 0) for name in loop.symbols]
        address, work = self._kernels[loop].address, _iteration_work(loop)
        self._needs[self._kernels[loop].code.scratch_bytes] = None
        at_once = minimum(_MOST_ITERATIONS_AT_ONCE, ceil_divide(POLLED_WORK, work))
        runs, rest = (_ENDLESS, 0) if loop.count is None else divmod(count, at_once)
        found = [row([[address, 1, -at_once, work * at_once]], runs, 0, at_once)] if not same(runs, 0) else []
        if same(rest, 0):
            return found
        return [*found, row([[address, 1, -rest, work * rest]], minimum(rest, 1), count - rest)]


def _iteration_work(loop: Loop) -> int:
    """Return the work in one iteration of a small loop, in which there are only launches and loops with a count."""
    steps: Sequence[Any] = loop.body.launches
    return 1 + sum(
        substituted(kernel_work(s.kernel), dict(s.sizes)) if type(s) is Launch else s.count * _iteration_work(s)
        for s in steps
    )


def _block(rows: list[list[int]], runs_if: bool = True, moves: Sequence[tuple[int, int]] = ()) -> list[int]:
    most = max([0, *[row[2] for row in rows if type(row[2]) is not Size]])
    return [runs_if, most, len(moves), *chain(*moves), *chain.from_iterable(rows), 0, 0, 0, _LEAST_WORK]
