"""Splits a loop into independent parts, each of which reduces its own iterations, and a loop that combines those."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tracejit.ir.expressions import Apply, Buffer, Expression, Literal, Load, Rewriter, literal, select
from tracejit.ir.graph import BOOL, INT64, ArrayType
from tracejit.ir.index import Index, Lookup, Variable, ceil_divide
from tracejit.ir.routines import Assign, Body, For, If, Instruction, Register, Spread, rewritten
from tracejit.passes.routines.builder import RoutineBuilder, applied, number
from tracejit.passes.routines.reductions import Reductions, RunningBest

Finish: TypeAlias = Callable[[For, Reductions], Body]  # gives the instructions for a loop that a split has made
_NOTHING = Reductions({}, {}, ())


def as_it_is(loop: For, reductions: Reductions) -> Body:
    return (loop,)


def integer(name: str, *operands: Expression | int) -> Expression:
    return applied(name, INT64, [x if isinstance(x, Expression) else number(x) for x in operands])


def in_chunks(
    builder: RoutineBuilder, loop: For, reductions: Reductions, tasks: Expression, most: int, unit: int, finish: Finish
) -> Body:
    """Return a loop as up to `most` tasks, each with a run of whole `unit`s of its iterations."""
    count, parts, size = (builder.register(INT64) for _ in range(3))
    part, inner, start, length = Variable(most), Variable(loop.variable.extent), *map(builder.register, (INT64, INT64))
    units = integer(
        "floor_divide", integer("add", count, integer("multiply", parts, unit)), integer("multiply", parts, unit)
    )
    before = Assign(count, loop.iterations), Assign(parts, tasks), Assign(size, integer("multiply", units, unit))
    first = Assign(start, integer("multiply", size, number(Index.of(part))))
    ends = first, Assign(length, integer("minimum", size, integer("subtract", count, start)))
    partials = _Partials(builder, reductions, part)
    body = partials.renamed(loop, Index.of(Lookup(start, loop.variable.extent)) + Index.of(inner))
    task: Body = *ends, *partials.around(finish(For(inner, length, body), reductions.renamed(partials.own)))
    after = partials.combined(parts)
    for tally in reductions.tallies:
        task, adding = _tallied(builder, tally, task, part, parts)
        after += adding
    return *before, For(part, parts, task, spread=Spread.THREADS), *after


def interleaved(builder: RoutineBuilder, loop: For, reductions: Reductions, parts: int, spread: Spread) -> Body:
    """Return a loop as so many parts, of which each takes one iteration in turn."""
    part, inner = Variable(parts), Variable(ceil_divide(loop.variable.extent, parts))
    count, length = builder.register(INT64), builder.register(INT64)
    iteration, partials = Index.of(inner) * parts + Index.of(part), _Partials(builder, reductions, part, True)
    rounds = integer("floor_divide", integer("add", count, number(Index.of(part) * -1 + (parts - 1))), parts)
    if isinstance(loop.iterations, Literal) and loop.iterations.number % parts == 0:  # so no part needs a mask
        rounds = number(int(loop.iterations.number) // parts)
    each = Assign(length, rounds), *partials.around((For(inner, length, partials.renamed(loop, iteration)),))
    whole = For(part, number(parts), each, spread=spread)
    return Assign(count, loop.iterations), whole, *partials.combined(number(parts))


def in_terms(builder: RoutineBuilder, loop: For, reductions: Reductions, finish: Finish) -> Body:
    """Return a loop as one that finds the terms of each iteration, and one that adds them in order."""
    part, count = Variable(loop.variable.extent), builder.register(INT64)
    partials = _Partials(builder, reductions, part)
    terms = For(part, count, partials.around(partials.renamed(loop, Index.of(part))))
    return Assign(count, loop.iterations), *finish(terms, _NOTHING), *partials.combined(count)


def in_blocks(builder: RoutineBuilder, loop: For, size: int, finish: Callable[[For], Body]) -> Body:
    """Return a loop as one over blocks of its iterations."""
    block, inner, count = Variable(ceil_divide(loop.variable.extent, size)), Variable(size), builder.register(INT64)
    start = Index.of(block) * size
    length = integer("minimum", integer("subtract", count, number(start)), size)
    body = finish(For(inner, length, rewritten(loop.body, Rewriter({loop.variable: start + Index.of(inner)}))))
    return Assign(count, loop.iterations), For(
        block, integer("floor_divide", integer("add", count, size - 1), size), body
    )


def _tells_ties_apart(selection: RunningBest) -> bool:
    """Return whether it matters which of two equal keys is taken. Among floats, the two zeros are equal."""
    return selection.key.dtype.kind not in "biu" or len(selection.members) > 1 + len(selection.constants)


def _tallied(
    builder: RoutineBuilder, tally: Buffer, body: Body, part: Variable, parts: Expression
) -> tuple[Body, Body]:
    """Return a task's body, which adds to a copy of an array, and the instructions that add up the copies."""
    (shape, dtype), zero, own = tally.type, literal(0, tally.type.dtype), Index.of(part)
    copies, clearing, adding = (
        builder.scratch(ArrayType((part.extent, *shape), dtype)),
        list[Instruction](),
        list[Instruction](),
    )
    with builder.nested(clearing), builder.loops(shape) as index:
        builder.assign(copies.element((own, *index)), zero)
    with builder.nested(adding), builder.loop(part.extent, parts) as row, builder.loops(shape) as index:
        total, term = Load(tally, index), copies.element((row, *index))
        builder.add(
            If(Apply("not_equal", BOOL, (term, zero)), (Assign(total, Apply("add", dtype, (total, term))),), ())
        )
    moved = Rewriter(on_access=lambda x: copies.element((own, *x.coordinates)) if x.buffer is tally else x)
    return (*clearing, *rewritten(body, moved)), tuple(adding)


class _Partials:
    """The results of the parts of a loop: a register in each part, and an array of them all."""

    def __init__(self, builder: RoutineBuilder, reductions: Reductions, part: Variable, is_mixed: bool = False) -> None:
        """Name the results. If the order `is_mixed`, a part's iterations do not all come after the last part's."""
        self._builder, self._reductions, self._part = builder, reductions, part
        keys = [each.key for each in reductions.selections if is_mixed and _tells_ties_apart(each)]
        self._constants = {x: value for each in reductions.selections for x, value in each.constants.items()}
        # The last iteration that improved each key. Of equal keys the earliest counts, whichever part has it.
        self._stamps = {key: builder.register(INT64) for key in keys}
        self.own = {x: builder.register(x.dtype) for x in (*reductions.registers, *self._stamps.values())}
        self._arrays = {
            x: builder.scratch(ArrayType((part.extent,), x.dtype)) for x in self.own if x not in self._constants
        }

    def _element(self, register: Register, part: Variable) -> Load:
        element = self._arrays[register].element((Index.of(part),))
        assert isinstance(element, Load)
        return element

    def renamed(self, loop: For, iteration: Index) -> Body:
        """Return the loop's body for a part."""
        body = rewritten(loop.body, Rewriter({loop.variable: iteration}, replacing=self.own))
        for key, stamp in self._stamps.items():
            old, last = self._builder.register(key.dtype), self.own[stamp]
            is_new = Apply("not_equal", BOOL, (old, self.own[key]))
            body = Assign(old, self.own[key]), *body, Assign(last, select(is_new, number(iteration), last))
        return body

    def around(self, body: Body) -> Body:
        """Return a part's instructions, between the first values of its results and their stores."""
        # Only -0.0 leaves every float as it is.
        first: dict[Register, Expression] = {x: literal(-0.0, x.dtype) for x in self._reductions.sums}
        first |= dict.fromkeys(self._stamps.values(), number(-1))
        stores = [Assign(self._element(x, self._part), self.own[x]) for x in self._arrays]
        return *[Assign(own, first.get(x, x)) for x, own in self.own.items()], *body, *stores

    def combined(self, count: Expression) -> Body:
        """Return the instructions that take the parts' results into the loop's own registers."""
        sums, latches, selections, _ = self._reductions
        part, body = Variable(self._part.extent), list[Instruction]()
        found = {register: self._element(register, part) for register in self._arrays} | self._constants
        body += [Assign(x, Apply("add", x.dtype, (x, found[x]))) for x in sums]
        body += [Assign(x, select(Apply("equal", BOOL, (found[x], value)), value, x)) for x, value in latches.items()]
        before, after = [Assign(stamp, number(-1)) for stamp in self._stamps.values()], list[Instruction]()
        for key, is_maximum, _, constants in [each for each in selections if not _tells_ties_apart(each)]:
            before.append(Assign(old := self._builder.register(key.dtype), key))
            body.append(Assign(key, Apply("maximum" if is_maximum else "minimum", key.dtype, (key, found[key]))))
            after += [Assign(x, select(Apply("equal", BOOL, (key, old)), x, new)) for x, new in constants.items()]
        for selection in filter(_tells_ties_apart, selections):
            key, members, is_taken = selection.key, selection.members, self._builder.register(BOOL)
            improves = selection.improves(found[key], key)
            if (stamp := self._stamps.get(key)) is not None:
                tests = Apply("equal", BOOL, (found[key], key)), Apply("less", BOOL, (found[stamp], stamp))
                improves = Apply("bitwise_or", BOOL, (improves, Apply("bitwise_and", BOOL, tests)))
                members = (*members, stamp)
            body += [Assign(is_taken, improves), *[Assign(x, select(is_taken, found[x], x)) for x in members]]
        return (*before, For(part, count, tuple(body)), *after) if body else ()
