"""The template for a kernel with a running result: a scan in one pass over memory, along any axis.

A block takes a tile of some rows. It evaluates their terms in the order of memory, so that accesses coalesce, and puts
them in shared memory. There each thread takes a run of one row. The threads of a row are a team, which scans the runs'
totals, and looks back for those of earlier tiles. The results then leave in the order of memory again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cuda.instructions import WARP, WORD, barrier
from tracejit.codegen.cuda.prefixes import LookBack, Monoid, ScanState, Tile, scan_team
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import tile_counter
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, call, constant, intrinsic, select
from tracejit.ir.assumptions import choice
from tracejit.ir.collectives import Running
from tracejit.ir.expressions import FALSE, Expression, is_masked
from tracejit.ir.index import Index, Variable, ceil_divide, power_of_two, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size, lowest, minimum, same

_THREADS = 256
_LONGEST_RUN = 16
_SMALL_TEAM = 16


@choice
def _runs_across(kernel: Kernel) -> bool:
    """Return whether memory is contiguous along the last parallel axis, rather than along the inner one."""

    def scattered(variable: Variable) -> int:
        accesses = kernel.reads + kernel.writes
        return sum(volume(a.variables) for a in accesses if a.offset.stride(variable) not in (-1, 0, 1))

    return bool(kernel.axes) and scattered(kernel.axes[-1]) < scattered(kernel.inner[0])


def _largest_team(columns: int) -> int:
    """Return the most threads that share a row.

    A last strip of a few columns would fetch whole sectors for them, so up to two warps' worth stay together.
    """
    return _THREADS // (power_of_two(columns) if columns < 2 * WARP else WARP)


@choice
def _team_size(running: Running, length: int, rows: int, columns: int) -> int:
    largest, wanted = _largest_team(columns), ceil_divide(length, _LONGEST_RUN)
    is_exact = running.dtype.kind != "f" or running.combine in ("maximum", "minimum")
    if is_exact and type(length) is Size:  # any team gives the same bits, so two classes are enough
        return min(_SMALL_TEAM, largest) if not same(rows, 1) and wanted <= _SMALL_TEAM else largest
    return power_of_two(minimum(wanted, largest))


class _Element(NamedTuple):
    """A point of a tile. A condition of None always holds."""

    scope: CudaScope
    exists: Vector | None  # within the kernel's loops
    has_slot: Vector | None
    is_term: Vector | None  # and not the padding of its run
    slot: Vector  # in shared memory


class ScanTemplate:
    def __init__(self, kernel: Kernel) -> None:
        (running,), (inner,) = kernel.collectives, kernel.inner
        assert isinstance(running, Running)
        self._kernel, self._running, self._across = kernel, running, _runs_across(kernel)
        rows, columns = volume(kernel.axes), kernel.axes[-1].extent if self._across else 1
        self._team = _team_size(running, inner.extent, rows, columns)
        tiles = ceil_divide(inner.extent, self._team * _LONGEST_RUN)
        if type(tiles) is Size and self._team < _largest_team(columns) and tiles <= 1:
            tiles = 1
        # A run has `_run` slots. A symbolic one fills only the first `_terms`, and leaves the rest neutral.
        self._tile, self._terms = tile_counter(tiles, 1), ceil_divide(inner.extent, self._team * tiles)
        if type(tiles) is Size and tiles >= _LONGEST_RUN:  # then no shorter run would cover the row
            self._terms = _LONGEST_RUN
        self._run = _LONGEST_RUN if type(self._terms) is Size else self._terms
        self.threads = _THREADS if type(rows) is Size else max(WARP, min(_THREADS, power_of_two(rows) * self._team))
        self._width, self._length = self.threads // self._team, self._team * self._run
        # Rows that interleave in memory stay in one tile if they fit, though that may leave some teams idle.
        self._interleaved = self._width if type(columns) is Size else min(columns, self._width)
        self._rows = self._width - self._width % self._interleaved
        self._strip = tile_counter(rows, self._rows)
        self.blocks = self._strip.count * self._tile.count
        # Odd distances spread a warp over the banks, whether its threads take runs or rows.
        self._run_pitch = self._run | 1
        self._row_pitch = self._team * self._run_pitch | self._across

    def _elements(self, scope: CudaScope) -> Iterator[_Element]:
        """Yield this thread's points, in the order of memory.

        One past the end is clamped into the loops. Its term can only reach results that are not stored.
        """
        kernel, thread, interleaved = self._kernel, Variable(self.threads), self._interleaved
        scope, size = scope.bind(thread, scope.thread), self._rows * self._length
        for start in range(0, size, self.threads):
            number = Index.of(thread) + start
            row = number // (interleaved * self._length) * interleaved + number % interleaved
            place = number // interleaved % self._length
            slot = row * self._row_pitch + place + place // self._run * (self._run_pitch - self._run)
            in_tile = scope.first(number) < size if number.high >= size else None
            is_term = None
            if type(self._terms) is Size:
                is_term = scope.first(place % self._run) < self._terms
                place = place // self._run * self._terms + place % self._run
            inside, exists = scope, both(in_tile, is_term)
            along = Index.of(self._tile) * (self._team * self._terms) + place
            for variables, position in (kernel.axes, Index.of(self._strip) * self._rows + row), (kernel.inner, along):
                counter, count = scope.first(position), volume(variables)
                if lowest(count - position.high) <= 0:
                    exists, counter = both(exists, counter < count), intrinsic("smin", counter, count - 1)
                inside = inside.enter(variables, counter)
            yield _Element(inside, exists, in_tile, is_term, scope.first(slot))

    def emit(self, scope: CudaScope) -> None:
        running, builder = self._running, scope.builder
        order = [self._tile, self._strip] if self._across else [self._strip, self._tile]
        scope = scope.enter(order, scope.block)
        row, member = scope.thread >> self._team.bit_length() - 1, scope.thread & self._team - 1
        staged = running.operands[: 1 if running.restart is FALSE else 2]
        tiles = [scope.shared.take(operand.dtype, self._width * self._row_pitch) for operand in staged]
        is_guarded = running.combine == "multiply" and running.dtype.kind == "f"
        plain = Monoid.of(running.combine, running.dtype, builder)
        monoids = [_scaled_product(*plain.identity), _first_escape(*plain.identity)] if is_guarded else [plain]
        if running.restart is not FALSE:
            plain, monoids = plain.segmented(), [monoid.segmented() for monoid in monoids]
        strip, number = scope.counters[self._strip], scope.counters[self._tile]
        tile = Tile(number, self._tile.count, strip * self._width + row, self._strip.count * self._width)
        looks = [None if same(tile.tiles, 1) else LookBack(scope, m, tile, self._team, self.threads) for m in monoids]

        run = [memory + (row * self._row_pitch + member * self._run_pitch) for memory in tiles]
        self._stage(scope, staged, tiles, plain.identity)
        if self._rows < self._width:
            with builder.if_then((row >= self._rows).value):
                for memory, step in itertools.product(run, range(self._run)):
                    (memory + step).store(constant(builder, 0, memory.dtype))
        barrier(builder)

        def terms() -> list[ScanState]:
            return [tuple((memory + step).load() for memory in run) for step in range(self._run)]

        def prefix(stage: int, state: ScanState) -> ScanState:
            before, total = scan_team(scope, monoids[stage], state, self._team, self.threads)
            look_back = looks[stage]
            return monoids[stage].combine(look_back.prefix(total), before) if look_back else before

        if is_guarded:
            scaled = reduce(monoids[0].combine, [(*_fraction_and_exponent(x), *flag) for x, *flag in terms()])
            fraction, exponent, *flag = prefix(0, scaled)
            start = _with_exponent(fraction, exponent)
            end, *_ = reduce(plain.combine, terms(), (start, *flag))
            escape, *_ = prefix(1, (select(_is_ordinary(end), 1, abs(end)), *scaled[2:]))
            carry = (select(escape.equal(1), start, fraction * escape), *flag)
        else:
            carry = prefix(0, reduce(plain.combine, terms()))
        for step, term in enumerate(terms()):
            carry = plain.combine(carry, term)
            (run[0] + step).store(carry[0])
        barrier(builder)
        self._finish(scope, tiles[0])

    def _stage(
        self, scope: CudaScope, operands: Sequence[Expression], tiles: Sequence[Pointer], neutral: ScanState
    ) -> None:
        """Put a tile of each operand in shared memory. All loads are issued before any is waited for."""
        loaded = [(element, [*map(element.scope.evaluate, operands)]) for element in self._elements(scope)]
        for (_, _, has_slot, is_term, slot), values in loaded:
            with nullcontext() if has_slot is None else scope.builder.if_then(has_slot.value):
                for memory, value, nothing in zip(tiles, values, neutral):
                    (memory + slot).store(value if is_term is None else select(is_term, value, nothing))

    def _finish(self, scope: CudaScope, tile: Pointer) -> None:
        """Run the kernel's statements, with the running results that lie in `tile`."""
        stores = []
        for inside, exists, has_slot, _, slot in self._elements(scope):
            inside.values[self._running] = (tile + (slot if has_slot is None else select(has_slot, slot, 0))).load()
            self._read_targets(inside, exists)
            stores.append((inside, exists, [(s, inside.evaluate(s.value)) for s in self._kernel.statements]))
        for inside, exists, results in stores:
            inside.store_if(exists, results)

    def _read_targets(self, scope: CudaScope, exists: Vector | None) -> None:
        """Read each masked target only where it is stored to. Elsewhere it is another block's."""
        for target, value, _ in self._kernel.statements:
            if is_masked(value) and target in self._kernel.reads:
                old, is_stored = StackSlot(constant(scope.builder, 0, target.dtype)), scope.evaluate(value.operands[0])
                for child in target.children:
                    scope.evaluate(child)
                with scope.builder.if_then((is_stored if exists is None else is_stored & exists).value):
                    old.set(scope.nested().evaluate(target))
                scope.values[target] = old.get()


# A running product of floats is not associative: a part of it may overflow where the whole does not, and once the whole
# has overflowed or vanished it never comes back. So a first scan keeps the exponent apart, which gives each run its
# start if nothing has escaped yet. A second finds the first run that ends at zero, infinity or NaN.


def _is_ordinary(x: Vector) -> Vector:
    return (abs(x) > 0) & (abs(x) < math.inf)


def _fraction_and_exponent(x: Vector) -> ScanState:
    """Return x as a fraction of size 1 to 2, and a power of two. Zero, infinity and NaN are their own fractions."""
    limits, is_subnormal = np.finfo(x.dtype), abs(x) < np.finfo(x.dtype).tiny
    bits = select(is_subnormal, x * 2.0**64, x).view(f"i{x.dtype.itemsize}")
    exponent = (bits >> limits.nmant & 2 * limits.maxexp - 1) - (limits.maxexp - 1)
    fraction = (bits - (exponent << limits.nmant)).view(x.dtype)
    return select(_is_ordinary(x), fraction, x), exponent.convert(WORD) - is_subnormal.convert(WORD) * 64


def _with_exponent(fraction: Vector, exponent: Vector) -> Vector:
    name = "__nv_ldexpf" if fraction.dtype.itemsize == 4 else "__nv_ldexp"
    return fraction.like(call(fraction.builder, name, fraction.value.type, [fraction.value, exponent.value]))


def _scaled_product(one: Vector) -> Monoid:
    """Return the product of fractions and exponents. An exponent may wrap round, but only after an escape."""

    def combine(earlier: Sequence[Vector], later: Sequence[Vector]) -> ScanState:
        fraction = earlier[0] * later[0]
        carries = abs(fraction) >= 2
        return select(carries, fraction * 0.5, fraction), earlier[1] + later[1] + carries.convert(WORD)

    return Monoid((one, constant(one.builder, 0, WORD)), combine)


def _first_escape(one: Vector) -> Monoid:
    return Monoid((one,), lambda earlier, later: (select(earlier[0].equal(1), later[0], earlier[0]),))
