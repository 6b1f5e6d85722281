"""Prefixes under an associative operation: among the threads of a team, and among the blocks of a grid.

The order in which states are combined depends on positions alone, never on timing, so floats repeat bit for bit.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.codegen import scalars
from tracejit.codegen.cuda.instructions import WARP, WORD, assembly, barrier, from_words, shuffle, to_words
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, select
from tracejit.ir.graph import BOOL, INT64
from tracejit.ir.index import ceil_divide
from tracejit.ir.ops import neutral
from tracejit.ir.sizes import Size

ScanState = tuple[Vector, ...]

_LEAST_CAPACITY_BITS = 14


def choose(condition: Vector, chosen: ScanState, otherwise: ScanState) -> ScanState:
    return tuple(select(condition, first, second) for first, second in zip(chosen, otherwise))


class Monoid(NamedTuple):
    """An associative operation on tuples of scalars. It need not commute, so the earlier operand comes first."""

    identity: ScanState
    combine: Callable[[ScanState, ScanState], ScanState]

    @staticmethod
    def of(name: str, dtype: np.dtype, builder: ir.IRBuilder) -> Monoid:
        """Return the monoid of a scalar function: add, multiply, maximum or minimum."""
        return Monoid((constant(builder, neutral(name, dtype), dtype),), lambda a, b: (scalars.apply(name, *a, *b),))

    def segmented(self) -> Monoid:
        """Return the monoid whose states end with a flag, at which all that came before is forgotten."""

        def combine(earlier: ScanState, later: ScanState) -> ScanState:
            return *choose(later[-1], later[:-1], self.combine(earlier[:-1], later[:-1])), earlier[-1] | later[-1]

        return Monoid((*self.identity, constant(self.identity[0].builder, False, BOOL)), combine)


def scan_team(
    scope: CudaScope, monoid: Monoid, state: ScanState, team: int, threads: int
) -> tuple[ScanState, ScanState]:
    """Return the combined states of the team's earlier members, and those of all its members.

    A team is `team` adjacent threads, a power of two, of the block's `threads`, all of which must take part.
    """
    width, thread = min(team, WARP), scope.thread.convert(WORD)
    if team == 1:
        return monoid.identity, state
    lane = thread & width - 1
    for distance in (1 << step for step in range(width.bit_length() - 1)):
        earlier = tuple(shuffle(part, "up", distance) for part in state)
        state = choose(lane >= distance, monoid.combine(earlier, state), state)
    before = choose(lane > 0, tuple(shuffle(part, "up", 1) for part in state), monoid.identity)
    if team == width:
        return before, tuple(shuffle(part, "idx", (thread | width - 1) & WARP - 1) for part in state)

    memory, warp, warps = [scope.shared.take(part.dtype, threads // WARP) for part in state], thread >> 5, team // WARP
    with scope.builder.if_then(lane.equal(WARP - 1).value):
        for pointer, part in zip(memory, state):
            (pointer + warp).store(part)
    barrier(scope.builder)
    states = [tuple((pointer + (warp & -warps) + other).load() for pointer in memory) for other in range(warps)]
    *partials, total = itertools.accumulate(states, monoid.combine)
    start = monoid.identity
    for other, partial in enumerate(partials):
        start = choose((warp & warps - 1) > other, partial, start)
    return monoid.combine(start, before), total


class Tile(NamedTuple):
    """Where a team stands: it has tile `number` of `tiles` along row `row` of `rows`."""

    number: Vector
    tiles: int
    row: Vector
    rows: int


def _variable(builder: ir.IRBuilder, words: int) -> Vector:
    """Return the address of a new variable of the module, whose 64-bit words are zero at first."""
    module, kind = builder.module, ir.ArrayType(ir.IntType(64), words)
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("totals"), addrspace=1)
    variable.linkage, variable.initializer, variable.align = "internal", ir.Constant(kind, None), 8
    return Vector(builder, builder.ptrtoint(variable, ir.IntType(64)), INT64)


def _capacity(entries: int) -> int:
    """Return a constant that is no less, and serves a wide class of a symbolic number."""
    if type(entries) is not Size:
        return entries
    return next(bound for bound in (1 << bits for bits in itertools.count(_LEAST_CAPACITY_BITS, 4)) if entries <= bound)


class LookBack:
    """Gives each team the combined totals of its row's earlier tiles, in the same launch that computes them.

    The totals form a tree with one child for each member of a team. Every tile publishes its own, and a node's last
    tile publishes the node's. At each level, the members fetch the earlier siblings of the tile's ancestor. A block
    thus waits only for blocks with lower numbers, which the GPU has started before it.

    Totals are published in a variable of the module, as 64-bit entries of one word and one tag. Every launch rewrites
    every entry with a tag one higher, so nothing has to be cleared, but two launches must not overlap. Where sizes
    are symbolic a launch rewrites only some, so the tag is a count of launches, which each one's last block raises.

    Create it before a barrier that precedes `prefix`, since it reads the tag that `prefix` needs.
    """

    def __init__(self, scope: CudaScope, monoid: Monoid, tile: Tile, team: int, threads: int) -> None:
        self._scope, self._monoid, self._tile, self._team, self._threads = scope, monoid, tile, team, threads
        self._words = sum(ceil_divide(part.dtype.itemsize, 4) for part in monoid.identity)
        nodes = [tile.tiles]
        while nodes[-1] > team:
            nodes.append(ceil_divide(nodes[-1], team))
        *self._starts, total = itertools.accumulate(nodes, initial=0)
        scope.scratch.take(WORD, 1)  # the runtime never overlaps launches that have scratch memory
        entries = total * tile.rows * self._words
        self._board, self._shared_tag = _variable(scope.builder, _capacity(entries)), None
        if type(entries) is Size:
            self._shared_tag = self._count_launch()
        else:
            self._tag = to_words(self._fetch(self._address(0, tile.number))[0])[1] + 1

    def _count_launch(self) -> Pointer:
        """Put the launch's tag in shared memory. The halves of one word count launches and their blocks."""
        scope, builder = self._scope, self._scope.builder
        counter, tag = _variable(builder, 1), scope.shared.take(WORD, 1)
        blocks = self._tile.tiles * (self._tile.rows * self._team // self._threads)

        def add(number: int) -> Vector:
            operands = counter.value, constant(builder, number, INT64).value
            return assembly(builder, "atom.relaxed.gpu.global.add.u64 $0, [$1], $2;", [INT64], *operands)[0]

        with builder.if_then(scope.thread.equal(0).value):
            earlier_blocks, launches = to_words(add(1))
            tag.store(launches + 1)
            with builder.if_then(earlier_blocks.equal(blocks - 1).value):
                add(2**32 - blocks)
        return tag

    def _address(self, level: int, node: Vector) -> Vector:
        place = (node + self._starts[level]) * self._tile.rows + self._tile.row
        return self._board + place.convert(INT64) * (8 * self._words)

    def _fetch(self, address: Vector) -> list[Vector]:
        text, builder = "ld.relaxed.gpu.global.u64 $0, [$1];", self._scope.builder
        return [assembly(builder, text, [INT64], (address + 8 * word).value)[0] for word in range(self._words)]

    def _publish(self, address: Vector, state: ScanState) -> None:
        for number, word in enumerate(word for part in state for word in to_words(part)):
            operands = address + 8 * number, from_words([word, self._tag], INT64)
            assembly(word.builder, "st.relaxed.gpu.global.u64 [$0], $1;", [], *[x.value for x in operands])

    def _await(self, address: Vector, is_needed: Vector, entries: Sequence[Vector]) -> ScanState:
        """Return the state at `address`, fetching it again until `entries` are this launch's."""
        builder, slots = self._scope.builder, [*map(StackSlot, entries)]
        test, retry, done = (builder.append_basic_block(name) for name in ("test", "retry", "done"))
        builder.branch(test)
        builder.position_at_end(test)
        words, tags = zip(*[to_words(slot.get()) for slot in slots])
        is_stale = reduce(operator.or_, [tag.not_equal(self._tag) for tag in tags])
        builder.cbranch((is_needed & is_stale).value, retry, done)
        builder.position_at_end(retry)
        for slot, entry in zip(slots, self._fetch(address)):
            slot.set(entry)
        builder.branch(test)
        builder.position_at_end(done)
        remaining, identity = iter(words), self._monoid.identity
        parts = [
            from_words([next(remaining) for _ in range(ceil_divide(x.dtype.itemsize, 4))], x.dtype) for x in identity
        ]
        return choose(is_needed, tuple(parts), identity)

    def prefix(self, total: ScanState) -> ScanState:
        """Publish this tile's total, and return those of the earlier tiles combined."""
        scope, monoid, team = self._scope, self._monoid, self._team
        if self._shared_tag is not None:
            self._tag = self._shared_tag.load()
        member, bits = scope.thread & team - 1, team.bit_length() - 1
        is_publisher = member.equal(0)
        with scope.builder.if_then(is_publisher.value):
            self._publish(self._address(0, self._tile.number), total)
        nodes = [self._tile.number >> bits * level for level in range(len(self._starts))]
        needed = [member < (node & team - 1) for node in nodes]
        addresses = [
            self._address(level, select(is_needed, (node & -team) + member, node))
            for level, (node, is_needed) in enumerate(zip(nodes, needed))
        ]
        before = monoid.identity
        # The upper levels are usually ready, so all are fetched before any is waited for.
        for level, entries in enumerate([*map(self._fetch, addresses)]):
            sibling = self._await(addresses[level], needed[level], entries)
            before = monoid.combine(scan_team(scope, monoid, sibling, team, self._threads)[1], before)
            if level + 1 < len(nodes):
                is_publisher = is_publisher & (nodes[level] & team - 1).equal(team - 1)
                with scope.builder.if_then(is_publisher.value):
                    self._publish(self._address(level + 1, nodes[level + 1]), monoid.combine(before, total))
        return before
