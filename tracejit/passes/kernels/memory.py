"""Separates the kernels that run once, binds kernels to buffers, and packs temporaries into one arena."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tracejit.ir.assumptions import has_symbols
from tracejit.ir.expressions import TRUE, Buffer, Expression, Read, Rewriter, Role
from tracejit.ir.index import round_up
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Launch, PlanStep
from tracejit.ir.sizes import Size, maximum, named, value_of

ALIGNMENT = 64


def _separate(kernels: list[Kernel], allows_symbols: bool) -> tuple[list[Kernel], list[Kernel], set[Buffer]]:
    """Return the kernels that depend on no input, the rest, and the buffers that the first write."""
    writers = Counter(buffer for kernel in kernels for buffer in {access.buffer for access in kernel.writes})
    first, rest, results = [], [], set[Buffer]()
    for kernel in kernels:
        written = {access.buffer for access in kernel.writes if access.buffer.role is not Role.LOCAL}
        read = {access.buffer for access in kernel.reads} - written - results
        fixed = all(buffer.role in (Role.CONSTANT, Role.LOCAL) for buffer in read)
        fixed = fixed and (allows_symbols or not (has_symbols() and kernel.symbols))
        if fixed and all(buffer.role is Role.TEMPORARY and writers[buffer] == 1 for buffer in written):
            results |= written
            first.append(kernel)
        else:
            rest.append(kernel)
    return first, rest, results


def separate_setup(kernels: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that compute constants from constants, and the rest. Their results are marked constant."""
    setup, rest, results = _separate(kernels, allows_symbols=False)
    for buffer in results:
        buffer.role = Role.CONSTANT
    return setup, rest


def separate_preamble(kernels: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that would be setup if sizes were constant, and the rest.

    They run first in each call. Like the setup they are neither fused nor split, so every sum keeps its order.
    """
    return _separate(kernels, allows_symbols=True)[:2] if has_symbols() else ([], kernels)


def bind(kernel: Kernel) -> Launch:
    """Make a parameter of each buffer and constant offset."""
    parameters: dict[tuple[Buffer, int], Buffer] = {}

    def bound(read: Read) -> Expression:
        if read.buffer.role is Role.LOCAL:
            return read
        start = read.offset.constant
        parameter = parameters.setdefault((read.buffer, start), Buffer(read.buffer.type, Role.INPUT))
        if read.mask is not TRUE:
            parameter.span = read.buffer.reach[0] - start, read.buffer.reach[1] - start
        return Read(parameter, read.offset - start, read.mask)

    kernel = kernel.rewritten(Rewriter(on_access=bound))
    sizes = tuple([(name, named(name)) for name in kernel.symbols]) if has_symbols() else ()
    return Launch(kernel, tuple(parameters.values()), tuple(parameters), sizes=sizes)


def plan_arena(launches: Sequence[PlanStep]) -> tuple[dict[Buffer, int], int]:
    """Return each temporary's offset, and the arena's size. Memory is reused as soon as its buffer is dead.

    Packing that starts at the first step may leave gaps at the peak. So it also tries to start there.
    """
    lives: dict[Buffer, _Lifetime] = {}
    for number, launch in enumerate(launches):
        for buffer, _ in launch.arguments:
            if buffer.role is Role.TEMPORARY:
                known = lives.get(buffer)
                lives[buffer] = _Lifetime(
                    known.first if known else number, number, known.size if known else _bytes(buffer)
                )
    changes = [0] * (len(launches) + 1)
    for first, last, size in lives.values():
        changes[first] += value_of(size)
        changes[last + 1] -= value_of(size)
    alive = [*accumulate(changes)]
    packed = _packed(lives, 0, len(launches))
    if value_of(packed[1]) <= max(alive):
        return packed
    return min(packed, _packed(lives, alive.index(max(alive)), len(launches)), key=lambda each: value_of(each[1]))


class _Lifetime(NamedTuple):
    """The first and last step that use a buffer, and its size in bytes."""

    first: int
    last: int
    size: int


def _packed(lives: dict[Buffer, _Lifetime], start: int, steps: int) -> tuple[dict[Buffer, int], int]:
    """Place the buffers of one step side by side, and then those of the later steps, and those of the earlier ones."""
    is_symbolic = has_symbols() and any(type(buffer.type.size) is Size for buffer in lives)
    arena = _SlotArena() if is_symbolic else _Arena()
    born, dying = defaultdict(list), defaultdict(list)
    for buffer, life in lives.items():
        born[life.first].append(buffer)
        dying[life.last].append(buffer)
    at_start = [buffer for buffer, life in lives.items() if life.first <= start <= life.last]
    offsets = {buffer: arena.take(lives[buffer].size) for buffer in at_start}
    for order, entering, leaving in (range(start, steps), born, dying), (range(start, -1, -1), dying, born):
        for number in order:
            for buffer in entering.get(number, ()):
                if buffer not in offsets:
                    offsets[buffer] = arena.take(lives[buffer].size)
            for buffer in leaving.get(number, ()):
                arena.give_back(offsets[buffer], lives[buffer].size)
        arena.keep_first([lives[buffer].size for buffer in at_start])
    return arena.placed(offsets)


def _bytes(buffer: Buffer) -> int:
    return round_up(buffer.type.size * buffer.type.dtype.itemsize, ALIGNMENT)


class _Arena:
    """An allocator that uses best fit over a sorted list of gaps, which never touch one another."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove((start, stop))
            if start + size < stop:
                bisect.insort(self._gaps, (start + size, stop))
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        stop, place = start + size, bisect.bisect(self._gaps, (start, start))
        if place < len(self._gaps) and self._gaps[place][0] == stop:
            stop = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, stop))

    def keep_first(self, sizes: Sequence[int]) -> None:
        """Free everything but the first buffers that were taken, which have these sizes."""
        self._gaps = [(sum(sizes), self.size)] if sum(sizes) < self.size else []

    def placed(self, offsets: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
        return offsets, self.size


class _SlotArena:
    """An allocator for sizes that cannot be compared: a row of slots, each as large as its largest buffer.

    The present sizes say which buffers suit each other. Any choice is right, so it needs no guard.
    """

    def __init__(self) -> None:
        self._sizes: list[dict[int, None]] = []  # of each slot's buffers
        self._present: list[int] = []  # the largest of them on this call
        self._free: list[int] = []

    def take(self, size: int) -> int:
        def misfit(slot: int) -> tuple[bool, int]:
            room = self._present[slot] - value_of(size)
            return room < 0, abs(room)

        if not self._free:
            self._sizes.append({size: None})
            self._present.append(value_of(size))
            return len(self._sizes) - 1
        self._free.remove(slot := min(self._free, key=misfit))
        self._sizes[slot][size], self._present[slot] = None, max(self._present[slot], value_of(size))
        return slot

    def give_back(self, slot: int, size: int) -> None:
        self._free.append(slot)

    def keep_first(self, sizes: Sequence[int]) -> None:
        self._free = [*range(len(sizes), len(self._sizes))]

    def placed(self, slots: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
        starts = [*accumulate([maximum(*sizes) for sizes in self._sizes], initial=0)]
        return {buffer: starts[slot] for buffer, slot in slots.items()}, starts[-1]
