"""The scratch memory and the products of a chain on the CPU.

Rows lie along the vector lanes, a panel of them at a time. So reductions along a row need no shuffle, a first product's
result is already packed for the second, and an operand that runs along the columns is only ever broadcast from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tracejit.codegen.chain_parts import ChainParts
from tracejit.codegen.cpu.microkernel import DepthLoop, multiply, tile_height
from tracejit.codegen.cpu.nominal import nominal
from tracejit.codegen.cpu.prefetch import Prefetcher
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import largest, run_nest, scratch
from tracejit.codegen.cpu.tiling import odd_multiple
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, intrinsic, loop
from tracejit.ir.expressions import TRUE, Expression, Read, Rewriter, Role, accesses, literal
from tracejit.ir.index import Index, Variable, ceil_divide, position, volume
from tracejit.ir.locality import rough_stride
from tracejit.ir.loops import Kernel, Statement, Step, single
from tracejit.ir.sizes import Size, exact_quotient, same

PIECE = 128  # terms of a first product that are summed in registers


class BlockedLoop(NamedTuple):
    """A loop as blocks of one length, of which the last may end early."""

    whole: Variable
    block: Variable
    local: Variable

    @staticmethod
    def of(whole: Variable, length: int, may_shrink: bool = False) -> BlockedLoop:
        length = min(length, whole.extent) if may_shrink and type(whole.extent) is not Size else length
        return BlockedLoop(whole, Variable(ceil_divide(whole.extent, length)), Variable(length))

    @property
    def length(self) -> int:
        return self.local.extent

    @property
    def padded(self) -> int:
        return self.block.extent * self.length

    @property
    def mapping(self) -> dict[Variable, Index]:
        return {self.whole: Index.of(self.block) * self.length + Index.of(self.local)}

    @property
    def bounds(self) -> dict[Variable, Index]:
        is_even = exact_quotient(self.whole.extent, self.length) is not None
        return {} if is_even else {self.local: Index.of(self.block) * -self.length + self.whole.extent}

    def trips(self, scope: CpuScope) -> Vector | int:
        """Return the length of the scope's block."""
        return scope.count(self.local, self.bounds.get(self.local))


def fill(scope: CpuScope, target: Read, value: Expression, blocked: Sequence[BlockedLoop], *loops: Variable) -> None:
    """Copy a value to `target`, over the present block of each `blocked` loop and all of `loops`."""
    rewrite = Rewriter({whole: index for each in blocked for whole, index in each.mapping.items()})
    bounds = {local: bound for each in blocked for local, bound in each.bounds.items()}
    axes = [*loops, *[each.local for each in blocked]]
    run_nest(scope, single(rewrite(target), rewrite(value), axes, dynamic_bounds=bounds))


def run_finish(
    scope: CpuScope,
    parts: ChainParts,
    found: Mapping[Any, Expression],
    blocked: Sequence[BlockedLoop],
    *loops: Variable,
) -> None:
    """Store the results of reductions, which are `found` in scratch memory, and all that is made from them."""
    mapping = {whole: index for each in blocked for whole, index in each.mapping.items()}
    bounds = {local: bound for each in blocked for local, bound in each.bounds.items()}
    stores = [Statement(s.target, s.target) for s in parts.kernel.statements if s.combine] + parts.finish
    place, value = Rewriter(mapping), Rewriter(mapping, replacing=found)
    stores = [Statement(place(s.target), value(s.value)) for s in stores if s.target.buffer.role is not Role.LOCAL]
    for features in ([], [parts.feature]) if parts.feature else ([],):
        chosen = tuple(s for s in stores if (parts.feature in s.target.variables) == bool(features))
        if chosen:
            axes = (*loops, *[each.local for each in blocked], *features)
            run_nest(scope, Kernel(axes, (), (Step(False, chosen),), dynamic_bounds=bounds))


def clear(scope: CpuScope, target: Read, *loops: Variable) -> None:
    run_nest(scope, single(target, literal(0, target.dtype), loops))


def array(scope: CpuScope, dtype: np.dtype, *axes: Variable) -> Read:
    """Return the element of a new row-major array in scratch memory."""
    return Read(scratch(scope, dtype, volume(axes)), position(axes), TRUE)


def address(scope: CpuScope, element: Read) -> Pointer:
    """Return where an element lies, with each loop that the scope is not inside at its start."""
    outside = dict.fromkeys(element.variables - scope.counters.keys(), Index())
    return scope.pointers[element.buffer] + scope.first(element.offset.substitute(outside))


def step(element: Read, variable: Variable) -> int:
    return element.offset.terms.get(variable, 0)


class Streamed:
    """An operand that runs along the columns, of which one block of columns by one piece of its width is staged."""

    def __init__(self, scope: CpuScope, value: Expression, columns: BlockedLoop, width: Variable) -> None:
        self._value, self._columns, self.pieces = value, columns, BlockedLoop.of(width, PIECE, may_shrink=True)
        self._leaders = largest(accesses([value]))
        outer, inner = columns, self.pieces
        for read in self._leaders:  # keeping its own order makes staging a contiguous copy
            if 0 < nominal(rough_stride(read.offset, outer.whole)) < nominal(rough_stride(read.offset, inner.whole)):
                outer, inner = inner, outer
        pitch = odd_multiple(inner.length, 16) if inner.length > 16 else inner.length
        buffer = scratch(scope, value.dtype, outer.length * pitch)
        self.element = Read(buffer, Index.of(outer.local) * pitch + Index.of(inner.local), TRUE)
        self._is_staged = False

    def each_piece(
        self, scope: CpuScope, outer: Sequence[Variable], tiles: int
    ) -> Iterator[tuple[CpuScope, list[Prefetcher]]]:
        """Yield the scope in which each piece is staged, and what prefetches the next over so many register tiles."""
        order, blocked = [*outer, self._columns.block, self.pieces.block], [self._columns, self.pieces]
        with scope.loops({self.pieces.block: self.pieces.block.extent}) as inside:
            if self._is_staged:
                yield inside, []
                return
            self._is_staged = same(self.pieces.block.extent, 1)  # so another product finds it there
            fill(inside, self.element, self._value, blocked)
            ahead = inside.enter(order, inside.first(position(order)) + 1)
            rewrite, loops = Rewriter(self._columns.mapping | self.pieces.mapping), [each.local for each in blocked]
            yield inside, [Prefetcher(ahead, rewrite(read), loops, tiles) for read in self._leaders]


class BroadcastOperand(NamedTuple):
    """The operand of a product that is broadcast, and how far it moves for each line of the result."""

    start: Pointer
    step: int


# merge(before, sum, lane) gives what a vector of the result becomes.
Merge = Callable[[Pointer, Vector, int], Vector]


def added(before: Pointer, total: Vector, lane: int) -> Vector:
    return before.load(total.lanes) + total


def multiply_lines(
    scope: CpuScope,
    lines: BlockedLoop,
    factor: BroadcastOperand,
    panel: Pointer,
    width: int,
    depth: Sequence[DepthLoop],
    result: BroadcastOperand,
    merge: Merge,
    prefetchers: Sequence[Prefetcher] = (),
) -> None:
    """Run the register tile over the present block of `lines`. It may also compute lines past an early end."""
    lanes, height = scope.target.lanes(panel.dtype), line_height(scope, panel.dtype, width, lines.length)

    def tile(first: Vector, count: int) -> None:
        start, corner = factor.start + first * factor.step, (result.start + first * result.step).anchored()
        sums = iter(multiply(scope, [start + line * factor.step for line in range(count)], panel, width, depth))
        for line in range(count):
            for lane in range(0, width, lanes):
                place = corner + (line * result.step + lane)
                place.store(merge(place, next(sums), lane))

    whole, count = lines.length // height * height, scope.number(lines.trips(scope))
    with loop(scope.builder, 0, intrinsic("smin", count, whole), height) as first:
        for prefetcher in prefetchers:
            prefetcher.advance()
        tile(first, height)
    if whole < lines.length:
        with scope.builder.if_then((count > whole).value):
            tile(scope.number(whole), lines.length - whole)


def line_height(scope: CpuScope, dtype: np.dtype, width: int, lines: int) -> int:
    """Return the height of a register tile. One that divides the lines halves the code, if it has sums enough."""
    most, vectors = tile_height(scope.target, dtype, width, lines), width // scope.target.lanes(dtype)
    return next((n for n in range(most, 0, -1) if lines % n == 0 and n * vectors >= 16), most)


@contextmanager
def when(condition: Vector) -> Iterator[None]:
    with condition.builder.if_then(condition.value):
        yield
