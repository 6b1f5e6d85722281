"""The arithmetic of a chain's products, for one tile.

Every engine keeps a tile in the layout of a tensor core's sums. A warp has slabs of 16 rows. In each block of 8 columns
of a slab, a thread has two neighbours in one row and the same two in the row 8 further down. The weights of a second
product thus never leave the registers.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda import tensor_cores
from tracejit.codegen.cuda.engines import read, write
from tracejit.codegen.cuda.instructions import WARP, WORD, computed, exchange, half_name, shuffle
from tracejit.codegen.cuda.panels import Panel
from tracejit.codegen.cuda.scope import CudaScope, widest_lanes
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, fma, loop, select
from tracejit.ir.arithmetic import SPLIT_SCALE, Arithmetic
from tracejit.ir.dtypes import FLOAT32, is_half, working_dtype

SLAB = 16
_SPLIT_BLOCKS = 2  # of 8 columns that are summed together in split TF32, which needs spare registers for each

Slab = list[Vector]  # a thread's elements, by block of 8 columns, then row, then column
Staged = Mapping[Panel, Pointer]


class ChainTiles(NamedTuple):
    """A block's share of a chain: the slabs of all its warps, by `columns` at a time."""

    warps: int
    slabs: int
    columns: int
    stages: int
    warpgroups: bool = False  # whether it multiplies by wgmma
    holds_rows: bool = True  # whether 16-bit operands that every tile uses stay in registers

    @property
    def rows(self) -> int:
        return self.warps * self.slabs * SLAB

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def sums(self) -> int:
        """The elements of a tile that one thread holds."""
        return self.slabs * self.columns // 2

    def is_lighter(self, other: Any) -> bool:
        """Return whether it needs fewer registers for the same sums, whose order the number of columns decides."""
        return self.columns == other.columns and (self.slabs, self.holds_rows) < (other.slabs, other.holds_rows)


class FirstProduct(NamedTuple):
    """A product that gives a tile, from a panel of the block's rows and a panel of the tile's columns."""

    method: Arithmetic
    rows: Panel
    columns: Panel
    is_swapped: bool  # whether `rows` is the right operand


class SecondProduct(NamedTuple):
    """A product of a tile of weights with a panel of its columns."""

    method: Arithmetic
    columns: Panel
    splits_weights: bool  # whether float32 weights meet bfloat16, as two parts each

    @property
    def gain(self) -> float:
        """The factor by which its sums are too large. Numbers are scaled before they are split, so no part is lost."""
        return SPLIT_SCALE**2 if self.method is Arithmetic.SPLIT else SPLIT_SCALE if self.splits_weights else 1


def _packed(pair: Sequence[Vector], dtype: np.dtype) -> Vector:
    """Return two float32 rounded to 16 bits each, in one word."""
    return computed(f"cvt.rn.{half_name(dtype)}x2.f32 $0, $1, $2;", WORD, pair[1], pair[0])


def is_spoilt(values: Sequence[Vector]) -> Vector:
    """Return whether any of some floats is NaN or infinite. Huge ones may count too."""
    totals = deque(values)
    while len(totals) > 1:
        first, second = totals.popleft(), totals.popleft()
        totals.append(first + second.convert(first.dtype))
    return ~(abs(totals[0]) < math.inf)


def _half_fragments(product: SecondProduct, weights: Slab) -> list[list[list[Vector]]]:
    """Return the weights as left operands of 16-bit floats, by step of the depth and then by part."""
    dtype, pairs = product.columns.dtype, list(zip(weights[::2], weights[1::2]))
    if product.splits_weights:
        pairs = [(a * SPLIT_SCALE, b * SPLIT_SCALE) for a, b in pairs]
        highs = [[x.view(WORD) & -(1 << 16) for x in pair] for pair in pairs]
        parts = [
            [_packed([x - high.view(FLOAT32) for x, high in zip(*each)], dtype) for each in zip(pairs, highs)],
            [computed("prmt.b32 $0, $1, $2, 0x7632;", WORD, *pair) for pair in highs],
        ]
    else:
        parts = [[_packed(pair, dtype) for pair in pairs]]
    return [[part[start : start + 4] for part in parts] for start in range(0, len(pairs), 4)]


class WarpArithmetic:
    """The engine in which each warp multiplies by itself, on tensor cores or by direct sums.

    For each tile it is told to `begin`, gives each slab of each `first` product, takes weights by `add`, and `end`s.
    The panels of split TF32 come multiplied by SPLIT_SCALE. Where an infinite or huge number spoils a first product,
    the direct sum takes its place. A spoilt second product must be done again by `add_directly`.
    """

    def __init__(
        self,
        scope: CudaScope,
        tiles: ChainTiles,
        firsts: Sequence[FirstProduct],
        seconds: Sequence[SecondProduct],
        resident: Staged,
    ) -> None:
        self._scope, self._tiles, self._firsts, self._seconds, self._resident = scope, tiles, firsts, seconds, resident
        self.group, self.member = scope.thread >> 2 & 7, scope.thread & 3
        self._corner = (scope.thread >> 5) * SLAB
        self._starts = range(0, tiles.rows, tiles.warps * SLAB)
        self.rows = [self._corner + self.group + (start + half) for start in self._starts for half in (0, 8)]
        self._held = {
            product: [self._row_fragments(product, depth) for depth in self._steps(product.rows)]
            for product in firsts
            if product.method is Arithmetic.HALF and tiles.holds_rows
        }
        # By second product, then by slab.
        self.sums = [
            [[*map(StackSlot, self._zeros(product.columns, product.columns.width))] for _ in self._starts]
            for product in seconds
        ]
        self._staged: Staged = {}
        self._results: list[list[Slab]] = []  # of the first products, by product and then by slab
        self._weights: list[list[Slab]] = []

    def _zeros(self, panel: Panel, columns: int) -> Slab:
        return [constant(self._scope.builder, 0, working_dtype(panel.dtype))] * (columns // 2)

    def _steps(self, panel: Panel) -> range:
        return range(0, panel.width, 16 if is_half(panel.dtype) else 8)

    def _matrices(
        self, panel: Panel, start: Pointer, corner: Vector, further: int, depth: int, is_left: bool
    ) -> list[Vector]:
        """Return this thread's part of 16 lines, one step deep: one left fragment, or two right ones.

        They are four matrices of 8 lines by half a step, in the order that leaves each fragment in adjacent registers.
        """
        if panel.dtype.itemsize == 8:
            order = [(n % 2, n // 2) if is_left else (n // 2, n % 2) for n in range(4)]
            line = corner + self.group
            return [panel.at(start, line, self.member, further + 8 * a, depth + 4 * b).load() for a, b in order]
        thread = self._scope.thread
        lower, deeper = (thread >> bit & 1 for bit in ((3, 4) if is_left else (4, 3)))
        line, along = corner + lower * 8 + (thread & 7), deeper * widest_lanes(panel.dtype)
        return tensor_cores.load_matrices(panel.at(start, line, along, further, depth))

    def _row_fragments(self, product: FirstProduct, depth: int) -> list[list[Vector]]:
        start = self._resident[product.rows]
        return [self._matrices(product.rows, start, self._corner, row, depth, is_left=True) for row in self._starts]

    def begin(self, here: CudaScope, staged: Staged) -> None:
        """Start on the tile that `here` is at, whose panels lie at `staged`."""
        self._staged, self._weights = staged, [[] for _ in self._seconds]
        self._results = [self._first(product, here, staged[product.columns]) for product in self._firsts]

    def first(self, number: int, slab: int) -> Slab:
        """Return a slab of a first product. They are asked for by slab, and then by number."""
        return self._results[number][slab]

    def _first(self, product: FirstProduct, here: CudaScope, start: Pointer) -> list[Slab]:
        if product.method is Arithmetic.FMA:
            return self._first_directly(product, start)
        steps, origin = self._steps(product.rows), self._scope.number(0)

        def left(step: int) -> list[list[list[Vector]]]:
            slabs = self._held[product][step] if product in self._held else self._row_fragments(product, steps[step])
            return [self._parts(product.method, fragment) for fragment in slabs]

        def right(step: int, first: int) -> list[Vector]:
            return self._matrices(product.columns, start, origin, first, steps[step], is_left=False)

        sums = [self._zeros(product.rows, self._tiles.columns) for _ in self._starts]
        sums = self._multiplied(product, left, right, len(steps), sums)
        return self._mended(product, here, sums) if product.method is Arithmetic.SPLIT else sums

    def _mended(self, product: FirstProduct, here: CudaScope, scaled: list[Slab]) -> list[Slab]:
        """Return a product in split TF32 at its true size, with the direct sum for each element that is not finite."""
        builder, slots = here.builder, [[StackSlot(x * SPLIT_SCALE**-2) for x in slab] for slab in scaled]
        with (
            builder.if_then(is_spoilt([x for slab in scaled for x in slab]).value, likely=False),
            loop(builder, here.number(0), self._tiles.columns // 4, rolled=True) as iteration,
        ):
            column = (iteration >> 1) * 8 + self.member * 2 + (iteration & 1)
            sums = [StackSlot(scaled[0][0].constant(0)) for _ in self.rows]
            with loop(builder, here.number(0), product.rows.width, rolled=True) as depth:
                across = product.columns.element(here, column, depth)
                for total, row in zip(sums, self.rows):
                    total.set(fma(product.rows.element(here, row, depth), across, total.get()))
            for slab, block, half, neighbour in np.ndindex(len(slots), self._tiles.columns // 8, 2, 2):
                slot = slots[slab][4 * block + 2 * half + neighbour]
                is_kept = iteration.not_equal(2 * block + neighbour) | (abs(slot.get()) < math.inf)
                slot.set(select(is_kept, slot.get(), sums[2 * slab + half].get()))
        return read(slots)

    def add(self, number: int, slab: int, weights: Slab) -> None:
        """Add a slab of a second product to its sums. 16-bit weights come as float32, and are rounded here."""
        self._weights[number].append(weights)

    def add_directly(self, number: int, slab: int, weights: Slab, here: CudaScope) -> None:
        """Do as `add` does by direct sums, with no gain and no `end`. This is slow, but needs few registers."""
        product, slots, conversions = self._seconds[number], self.sums[number][slab], here.conversions
        with loop(here.builder, here.number(0), self._tiles.columns, rolled=True) as column:
            pair, owner = weights[:4:2], here.thread & WARP - 4 | column >> 1 & 3
            for block, half, neighbour in np.ndindex(self._tiles.columns // 8, 2, 2):
                is_wanted = (column & ~6).equal(8 * block + neighbour)
                pair[half] = select(is_wanted, weights[4 * block + 2 * half + neighbour], pair[half])
            pair = [shuffle(weight, "idx", owner) for weight in pair]
            if product.method is Arithmetic.HALF and not product.splits_weights:
                pair = [conversions.widen(conversions.narrow(weight, product.columns.dtype)) for weight in pair]
            for block, neighbour in np.ndindex(product.columns.width // 8, 2):
                x = product.columns.element(here, column, self.member * 2 + (8 * block + neighbour))
                x = conversions.widen(x) if is_half(x.dtype) else x
                for weight, slot in zip(pair, slots[4 * block + neighbour :: 2]):
                    slot.set(fma(weight, x, slot.get()))

    def end(self) -> None:
        """Finish the tile, so that the sums hold it."""
        for product, slots, weights in zip(self._seconds, self.sums, self._weights):
            sums = self._second(product, weights, self._staged[product.columns], read(slots))
            write(slots, sums)

    def _second(self, product: SecondProduct, weights: Sequence[Slab], start: Pointer, sums: list[Slab]) -> list[Slab]:
        panel, thread = product.columns, self._scope.thread
        if product.method is Arithmetic.FMA:
            return self._second_directly(panel, weights, start, sums)
        if product.method is Arithmetic.HALF:
            fragments = [_half_fragments(product, slab) for slab in weights]
        else:
            # A thread has columns 2t and 2t + 1 where the instruction expects t and t + 4. The panel is read to match.
            if product.method is Arithmetic.SPLIT:
                weights = [[weight * SPLIT_SCALE for weight in slab] for slab in weights]
            blocks = [[slab[first : first + 4] for first in range(0, len(slab), 4)] for slab in weights]
            fragments = [[self._parts(product.method, [a, c, b, d]) for a, b, c, d in slab] for slab in blocks]

        def right(step: int, first: int) -> list[Vector]:
            if product.method is Arithmetic.HALF:
                row = panel.at(start, thread & 15, thread >> 1 & 8, 16 * step, first)
                return tensor_cores.load_matrices(row, transposed=True)
            places = [(self.member * 2 + line, first + column) for column in (0, 8) for line in (0, 1)]
            return [panel.at(start, line, self.group, 8 * step, column).load() for line, column in places]

        return self._multiplied(
            product, lambda step: [slab[step] for slab in fragments], right, len(fragments[0]), sums
        )

    def _parts(self, method: Arithmetic, fragment: list[Vector]) -> list[list[Vector]]:
        """Return a fragment as the tensor cores take it. In split TF32 they cut off the high part themselves."""
        if method in (Arithmetic.HALF, Arithmetic.DOUBLE):
            return [fragment]
        numbers = [x.view(FLOAT32) for x in fragment]
        if method is Arithmetic.TF32:
            return [[tensor_cores.to_tf32(x, self._scope.capability) for x in numbers]]
        lows = [x - (x.view(WORD) & -(1 << 13)).view(FLOAT32) for x in numbers]
        return [[x.view(WORD) for x in part] for part in (numbers, lows)]

    def _multiplied(
        self,
        product: FirstProduct | SecondProduct,
        left: Callable[[int], list[list[list[Vector]]]],
        right: Callable[[int, int], list[Vector]],
        steps: int,
        sums: list[Slab],
    ) -> list[Slab]:
        """Return the sums plus a product. `left` gives the parts of each slab at a step, and `right` 16 columns.

        In split TF32, the products of low parts are summed apart. Their order does not depend on which way round the
        tile is, so every kernel recomputes the same bits.
        """
        method, dtype, columns = product.method, product.columns.dtype, 2 * len(sums[0])
        is_split = method is Arithmetic.SPLIT
        crossings = [(0, 1), (1, 0)][:: -1 if isinstance(product, FirstProduct) and product.is_swapped else 1]
        main, cross = ([self._zeros(product.columns, columns) for _ in sums] for _ in range(2))
        main = main if is_split else [list(slab) for slab in sums]

        def multiply(a: list[Vector], b: list[Vector], slab: Slab, block: slice) -> None:
            if method is Arithmetic.DOUBLE:
                slab[block] = tensor_cores.multiply_doubles(a, b, slab[block], self._scope.capability)
            else:
                slab[block] = tensor_cores.multiply(dtype, a, b, slab[block])

        together = 8 * _SPLIT_BLOCKS if is_split else columns
        for start in range(0, columns, together):
            for step in range(steps):
                slabs = left(step)
                for first in range(start, min(start + together, columns), 16):
                    quad = right(step, first)
                    for place, fragment in (first // 2, quad[:2]), (first // 2 + 4, quad[2:]):
                        b, block = self._parts(method, fragment), slice(place, place + 4)
                        for a, own, crossed in zip(slabs, main, cross):
                            for part in a[:1] if is_split else a:
                                multiply(part, b[0], own, block)
                            for ours, theirs in crossings if is_split else ():
                                multiply(a[ours], b[theirs], crossed, block)
        if not is_split:
            return main
        joined = [[m + c for m, c in zip(*slabs)] for slabs in zip(main, cross)]
        if isinstance(product, FirstProduct):
            return joined
        return [[a + b for a, b in zip(*each)] for each in zip(sums, joined)]  # tensor cores would truncate a long sum

    def _first_directly(self, product: FirstProduct, start: Pointer) -> list[Slab]:
        rows, columns, lanes = product.rows, product.columns, widest_lanes(product.rows.dtype)
        slots = [[*map(StackSlot, self._zeros(rows, self._tiles.columns))] for _ in self._starts]
        with loop(self._scope.builder, self._scope.number(0), rows.width, lanes, rolled=True) as depth:
            downs = [rows.at(self._resident[rows], row, depth).load(lanes, aligned=True) for row in self.rows]
            for first, neighbour in np.ndindex(self._tiles.columns // 8, 2):
                across = columns.at(start, self.member * 2 + neighbour, depth, 8 * first).load(lanes, aligned=True)
                for number, down in enumerate(downs):
                    slot = slots[number // 2][4 * first + 2 * (number % 2) + neighbour]
                    for lane in range(lanes):
                        slot.set(fma(down.shuffle([lane]), across.shuffle([lane]), slot.get()))
        return read(slots)

    def _second_directly(self, panel: Panel, weights: Sequence[Slab], start: Pointer, sums: list[Slab]) -> list[Slab]:
        """Add a tile's terms to the second product's sums, without tensor cores.

        The four threads that share a row pass their weights round. A tile is summed apart, for accuracy.
        """
        slots = [[*map(StackSlot, self._zeros(panel, panel.width))] for _ in sums]
        passed = [[*map(StackSlot, slab)] for slab in weights]
        with loop(self._scope.builder, self._scope.number(0), 4, rolled=True) as iteration:
            owner = self.member ^ iteration ^ iteration >> 1  # a Gray code, so that each iteration is one exchange
            for block, neighbour, first in np.ndindex(panel.lines // 8, 2, panel.width // 8):
                place = panel.at(start, owner * 2 + neighbour, self.member * 2, 8 * block, 8 * first)
                pair = place.load(2, aligned=True)
                for slab, half, lane in np.ndindex(len(sums), 2, 2):
                    weight = passed[slab][4 * block + 2 * half + neighbour].get()
                    slot = slots[slab][4 * first + 2 * half + lane]
                    slot.set(fma(weight, pair.shuffle([lane]), slot.get()))
            for slot in (slot for slab in passed for slot in slab):
                slot.set(select((iteration & 1).equal(0), exchange(slot.get(), 1), exchange(slot.get(), 2)))
        return [[total + slot.get() for total, slot in zip(*each)] for each in zip(sums, slots)]


class WarpgroupArithmetic(WarpArithmetic):
    """The engine for 16-bit floats on Hopper, whose tensor cores multiply while the threads map what they have done."""

    _committed: int  # groups of products so far in this tile, each of one slab of one product

    def _descriptors(self, panel: Panel, start: Pointer, line: Vector | int = 0) -> list[Vector]:
        """Return a descriptor for each step along the lines from `line` on, which is a multiple of 8."""
        first, size = tensor_cores.descriptor(start + line * panel.pitch, 16), panel.dtype.itemsize
        places = [divmod(depth, panel.pitch) for depth in self._steps(panel)]
        return [first + ((piece * panel.lines * panel.pitch + rest) * size >> 4) for piece, rest in places]

    def _commit(self) -> None:
        tensor_cores.commit_products(self._scope.builder)
        self._committed += 1

    def begin(self, here: CudaScope, staged: Staged) -> None:
        self._staged, self._results, self._committed = staged, [[] for _ in self._firsts], 0
        unset = Vector(self._scope.builder, ir.Constant(ir.FloatType(), ir.Undefined), FLOAT32)
        for slab, first in enumerate(self._starts):
            for product, results in zip(self._firsts, self._results):
                if product in self._held:
                    lefts = [step[slab] for step in self._held[product]]
                else:
                    line = (self._scope.thread >> 7) * 64 + first
                    lefts = [[each] for each in self._descriptors(product.rows, self._resident[product.rows], line)]
                rights = self._descriptors(product.columns, staged[product.columns])
                sums = tensor_cores.begin_products([unset] * (self._tiles.columns // 2))
                for step, (left, right) in enumerate(zip(lefts, rights)):
                    sums = tensor_cores.start_product(product.rows.dtype, left, right, sums, adds=step > 0)
                results.append(sums)
                self._commit()

    def first(self, number: int, slab: int) -> Slab:
        later = self._committed - (slab * len(self._firsts) + number + 1)
        return tensor_cores.await_products(self._results[number][slab], leaving=later)

    def add(self, number: int, slab: int, weights: Slab) -> None:
        panel, slots = self._seconds[number].columns, self.sums[number][slab]
        steps, line_bytes = _half_fragments(self._seconds[number], weights), panel.pitch * panel.dtype.itemsize
        first = tensor_cores.descriptor(self._staged[panel], panel.lines * line_bytes)
        sums = tensor_cores.begin_products([slot.get() for slot in slots])
        for step, parts in enumerate(steps):
            for part in parts:
                right = first + (16 * step * line_bytes >> 4)
                sums = tensor_cores.start_product(panel.dtype, part, right, sums, transposed=(False, True))
        write([slots], [sums])
        self._commit()

    def end(self) -> None:
        if slots := [slot for product in self.sums for slab in product for slot in slab]:
            write([slots], [tensor_cores.await_products([slot.get() for slot in slots], leaving=0)])
