"""The template for a kernel with a running result: a scan in one pass over memory, along any axis.

A block takes a tile of some rows. It evaluates their terms in the order of memory, so that accesses coalesce, and puts
them in shared memory. There each thread takes a run of one row. The threads of a row are a team, which scans the runs'
totals, and looks back for those of earlier tiles. The results then leave in the order of memory again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from tracejit.codegen.cuda.instructions import WARP, WORD, barrier
from tracejit.codegen.cuda.prefixes import LookBack, Monoid, State, Tile, scan_team
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.vectors import StackSlot, Vector, call, constant, intrinsic, select
from tracejit.ir.collectives import Running
from tracejit.ir.index import Index, Variable, ceil_divide, power_of_two, volume
from tracejit.ir.loops import FALSE, Kernel, is_masked

_THREADS = 256
_LONGEST_RUN = 16


def _runs_across(kernel: Kernel) -> bool:
    """Return whether memory is contiguous along the last parallel axis, rather than along the inner one."""

    def scattered(variable: Variable) -> int:
        accesses = kernel.reads + kernel.writes
        return sum(volume(a.variables) for a in accesses if a.offset.stride(variable) not in (-1, 0, 1))

    return bool(kernel.axes) and scattered(kernel.axes[-1]) < scattered(kernel.inner[0])


class ScanTemplate:
    def __init__(self, kernel: Kernel) -> None:
        (running,), (inner,) = kernel.collectives, kernel.inner
        assert isinstance(running, Running)
        self._kernel, self._running, self._across = kernel, running, _runs_across(kernel)
        rows, least_width = volume(kernel.axes), min(WARP, power_of_two(kernel.axes[-1].extent)) if self._across else 1
        self._team = min(power_of_two(ceil_divide(inner.extent, _LONGEST_RUN)), _THREADS // least_width)
        self._tile = Variable(ceil_divide(inner.extent, self._team * _LONGEST_RUN))
        self._run = ceil_divide(inner.extent, self._team * self._tile.extent)
        self.threads = max(WARP, min(_THREADS, power_of_two(rows) * self._team))
        self._width, self._length = self.threads // self._team, self._team * self._run
        self._strip = Variable(ceil_divide(rows, self._width))
        self.blocks = self._strip.extent * self._tile.extent
        # Odd distances spread a warp over the banks, whether its threads take runs or rows.
        self._run_pitch = self._run | 1
        self._row_pitch = self._team * self._run_pitch | self._across

    def _elements(self, scope: CudaScope) -> Iterator[tuple[CudaScope, Vector | None, Vector]]:
        """Yield this thread's points in the order of memory: each one's scope, whether it exists, and its slot.

        One past the end is clamped into the loops. Its term can only reach results that are not stored.
        """
        kernel, thread = self._kernel, Variable(self.threads)
        scope = scope.bind(thread, scope.thread)
        for trip in range(self._run):
            number = Index.of(thread) + trip * self.threads
            row, place = number // self._length, number % self._length
            if self._across:
                row, place = number % self._width, number // self._width
            slot = row * self._row_pitch + place + place // self._run * (self._run_pitch - self._run)
            inside, exists = scope, None
            positions = Index.of(self._strip) * self._width + row, Index.of(self._tile) * self._length + place
            for variables, position in zip((kernel.axes, kernel.inner), positions):
                counter, count = scope.first(position), volume(variables)
                if position.high >= count:
                    exists, counter = both(exists, counter < count), intrinsic("smin", counter, count - 1)
                inside = inside.enter(variables, counter)
            yield inside, exists, scope.first(slot)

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
        tile = Tile(number, self._tile.extent, strip * self._width + row, self._strip.extent * self._width)
        looks = [LookBack(scope, m, tile, self._team, self.threads) if tile.tiles > 1 else None for m in monoids]

        loaded = [(slot, [inside.evaluate(operand) for operand in staged]) for inside, _, slot in self._elements(scope)]
        for slot, values in loaded:
            for memory, value in zip(tiles, values):
                (memory + slot).store(value)
        barrier(builder)
        run = [memory + (row * self._row_pitch + member * self._run_pitch) for memory in tiles]

        def terms() -> list[State]:
            return [tuple((memory + step).load() for memory in run) for step in range(self._run)]

        def prefix(stage: int, state: State) -> State:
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

        stores = []
        for inside, exists, slot in self._elements(scope):
            inside.values[running] = (tiles[0] + slot).load()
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


def _fraction_and_exponent(x: Vector) -> State:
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

    def combine(earlier: Sequence[Vector], later: Sequence[Vector]) -> State:
        fraction = earlier[0] * later[0]
        carries = abs(fraction) >= 2
        return select(carries, fraction * 0.5, fraction), earlier[1] + later[1] + carries.convert(WORD)

    return Monoid((one, constant(one.builder, 0, WORD)), combine)


def _first_escape(one: Vector) -> Monoid:
    return Monoid((one,), lambda earlier, later: (select(earlier[0].equal(1), later[0], earlier[0]),))
