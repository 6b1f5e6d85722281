"""The template for a kernel that takes its inner loop in sorted order: a stable sort in one block's shared memory.

Each thread holds a few elements of a row, finds their ranks, and trades them through shared memory for those that sort
to its places. A long row is a block's, and is ranked one digit at a time, from the lowest. Short rows share a block,
and an element's rank is the count of those that precede it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np

from tracejit.codegen.cuda.instructions import WARP, WORD, agreeing, barrier, count_bits, warp_barrier
from tracejit.codegen.cuda.prefixes import Monoid, scan_team
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, loop, select
from tracejit.ir.collectives import DIGIT_BITS, LONGEST_SORTED, Sorted
from tracejit.ir.index import ceil_divide, power_of_two, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size, same

_THREADS = 512
_FEWEST_ITEMS = 8  # of a thread, before a row gets more warps. Each warp has its own counters to clear and scan.
_LONGEST_COUNTED = 64
_COUNTING_THREADS = 256
_LENGTH_CLASSES = _LONGEST_COUNTED, 256, 1024, LONGEST_SORTED  # the longest row of each, for a symbolic length


class SortTemplate:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._sorted = kernel, cast(list[Sorted], kernel.collectives)
        self._length, self._rows = kernel.inner[0].extent, volume(kernel.axes)
        is_short_enough = self._length <= LONGEST_SORTED
        assert is_short_enough
        self._counts = self._length <= _LONGEST_COUNTED
        longest, elements = self._length, self._length * self._rows
        if type(longest) is Size:
            longest = next(bound for bound in _LENGTH_CLASSES if self._length <= bound)
        wanted = _COUNTING_THREADS if type(elements) is Size else min(elements, _COUNTING_THREADS)
        wanted = wanted if self._counts else ceil_divide(longest, _FEWEST_ITEMS)
        self.threads = max(WARP, min(_THREADS, power_of_two(wanted)))
        self._items = ceil_divide(longest, self.threads)
        self._rows_per_block = self.threads // self._length if self._counts else 1
        self.blocks = ceil_divide(self._rows, self._rows_per_block)
        self._passes = ceil_divide(self._sorted[0].bits, DIGIT_BITS)
        self._digit_bits = ceil_divide(self._sorted[0].bits, self._passes)

    def emit(self, scope: CudaScope) -> None:
        kernel, key, thread = self._kernel, self._sorted[0].key, scope.thread.convert(WORD)
        widest = max(operand.dtype.itemsize for value in self._sorted for operand in value.operands)
        self._exchange = scope.shared.take(np.dtype(f"u{max(widest, 4)}"), self.threads * self._items)
        # A warp holds adjacent elements, so that ranking them in turn is stable.
        slots = [(thread & -WARP) * self._items + (thread & WARP - 1) + WARP * item for item in range(self._items)]
        points: list[tuple[CudaScope, Vector | None]] = []
        if self._counts:
            row = scope.quotient(thread, self._length)
            start, number = row * self._length, scope.block * self._rows_per_block + row.convert(scope.index_dtype)
            inside = scope.enter(kernel.axes, intrinsic("smin", number, self._rows - 1))
            inside = inside.bind(kernel.inner[0], (thread - start).convert(scope.index_dtype))
            points.append((inside, (row < self._rows_per_block) & (number < self._rows)))
        else:
            scope, is_whole = scope.enter(kernel.axes, scope.block), same(self._length, self.threads * self._items)
            for slot in slots:
                counter = slot if is_whole else intrinsic("smin", slot, self._length - 1)
                inside = scope.bind(kernel.inner[0], counter.convert(scope.index_dtype))
                points.append((inside, None if is_whole else slot < self._length))
        last = 2 ** (8 * key.dtype.itemsize) - 1  # which keeps what does not exist at the end
        keys = [at.evaluate(key) if exists is None else select(exists, at.evaluate(key), last) for at, exists in points]

        if self._counts:
            targets, sources = [select(row < self._rows_per_block, self._count(scope, keys[0], start), thread)], slots
        elif self._passes == 1:
            targets, sources = self._rank(scope, keys), slots
        else:
            targets, sources = slots, self._origins(scope, keys, slots)
        moved = [self._moved([at.evaluate(s.value) for at, _ in points], targets, sources) for s in self._sorted]
        for (inside, exists), values in zip(points, zip(*moved)):
            inside.values.update(zip(self._sorted, values))
            inside.store_if(exists, [(s, inside.evaluate(s.value)) for s in kernel.statements])

    def _moved(self, values: Sequence[Vector], targets: Sequence[Vector], sources: Sequence[Vector]) -> list[Vector]:
        """Put the values in the slots `targets`, and return what the block has put in the slots `sources`."""
        memory = replace(self._exchange, dtype=values[0].dtype)
        barrier(memory.builder)
        for value, slot in zip(values, targets):
            (memory + slot).store(value)
        barrier(memory.builder)
        return [(memory + slot).load() for slot in sources]

    def _count(self, scope: CudaScope, key: Vector, start: Vector) -> Vector:
        """Return the slot that this thread's key sorts to, in the row that begins at the slot `start`."""
        thread, memory = scope.thread.convert(WORD), replace(self._exchange, dtype=key.dtype)
        (memory + thread).store(key)
        barrier(scope.builder)
        start = intrinsic("smin", start, self.threads - self._length)

        def precedes(position: Vector | int) -> Vector:
            other = (memory + start + position).load()
            return ((other < key) | (other.equal(key) & (thread - start > position))).convert(WORD)

        if type(self._length) is not Size:
            return sum(map(precedes, range(self._length)), start)
        slot = StackSlot(start)
        with loop(scope.builder, thread.constant(0), self._length) as position:
            slot.set(slot.get() + precedes(position))
        return slot.get()

    def _origins(self, scope: CudaScope, keys: Sequence[Vector], slots: Sequence[Vector]) -> list[Vector]:
        """Return the slots of the keys that sort to `slots`."""
        columns = [[*map(StackSlot, column)] for column in (keys, slots)]
        with loop(scope.builder, constant(scope.builder, 0, WORD), self._passes) as number:
            shift = (number * self._digit_bits).convert(keys[0].dtype)
            ranks = self._rank(scope, [key.get() >> shift for key in columns[0]])
            for column in columns:
                for held, value in zip(column, self._moved([held.get() for held in column], ranks, slots)):
                    held.set(value)
        return [origin.get() for origin in columns[1]]

    def _rank(self, scope: CudaScope, keys: Sequence[Vector]) -> list[Vector]:
        """Return the slot that each key sorts to by its lowest digit.

        Each warp counts its own digits, and ballots tell a thread which others have the same one. A scan of the counts,
        by digit and then by warp, gives where each warp's keys with each digit begin.
        """
        builder, thread, warps = scope.builder, scope.thread.convert(WORD), self.threads // WARP
        radix, lane = max(1 << self._digit_bits, WARP), thread & WARP - 1
        pitch = radix + 2  # which spreads the scan's accesses over the banks
        counters = scope.shared.take(WORD, warps * pitch)
        own = counters + (thread >> 5) * pitch
        for start in range(0, radix, WARP):
            (own + lane + start).store(lane.constant(0))
        digits, ranks = [key.convert(WORD) & (1 << self._digit_bits) - 1 for key in keys], []
        for digit in digits:
            peers = reduce(operator.and_, [agreeing(digit, bit) for bit in range(self._digit_bits)])
            warp_barrier(builder)
            earlier = (own + digit).load()
            warp_barrier(builder)
            (own + digit).store(earlier + count_bits(peers))
            ranks.append(earlier + count_bits(peers & (lane.constant(1) << lane) - 1))
        barrier(builder)
        first = thread * (radix // WARP)
        counter = counters + ((first >> warps.bit_length() - 1) + (first & warps - 1) * pitch)
        places = [counter + (number // warps + number % warps * pitch) for number in range(radix // WARP)]
        counts, addition = [place.load() for place in places], Monoid.of("add", WORD, builder)
        (offset,), _ = scan_team(scope, addition, (reduce(operator.add, counts),), self.threads, self.threads)
        for place, count in zip(places, counts):
            place.store(offset)
            offset = offset + count
        barrier(builder)
        return [rank + (own + digit).load() for rank, digit in zip(ranks, digits)]
