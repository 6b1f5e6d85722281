"""Cuts a routine for a GPU into phases, each of which is a launch: one thread, or a thread for each iteration."""

from __future__ import annotations

from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import TRUE, Buffer, Load, Rewriter, Role, accesses
from tracejit.ir.graph import ArrayType, has_sizes
from tracejit.ir.index import Index, Variable
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.routines import (
    MOST_ITERATIONS,
    Assign,
    Body,
    For,
    Register,
    Require,
    Spread,
    SwapBuffers,
    While,
    assignments,
    expressions_of,
    instructions,
    operands_of,
    registers_in,
    rewritten,
    stored_buffers,
)
from tracejit.ir.sizes import Size, same
from tracejit.passes.routines import costs
from tracejit.passes.routines.builder import RoutineBuilder, number
from tracejit.passes.routines.parallel import Independence
from tracejit.passes.routines.reductions import Reductions
from tracejit.passes.routines.splitting import in_terms, interleaved

_LAUNCH_WORK = 1 << 11  # additions that one thread makes in the time of the launches around a parallel loop
_MOST_THREADS = 1 << 18  # about as many as a large card holds at once
_MOST_PARTS = 1 << 11  # of a reduction, which one thread combines
_MOST_PRIVATE = 1 << 8  # elements, beyond which a thread's scratch arrays limit the threads to `_MOST_PARTS`


@choice
def _is_parallel(loop: object, independence: Independence) -> bool:
    if not isinstance(loop, For) or (reductions := independence.of(loop)) is None or reductions.tallies:
        return False
    is_unbounded = same(loop.variable.extent, MOST_ITERATIONS)
    if reductions.float_terms and is_unbounded:
        return False
    return costs.most_trips(loop) * costs.work_of(loop.body) >= _LAUNCH_WORK


def is_better_nested(body: Body) -> bool:
    """Return whether a routine would run a parallel loop on one thread, as in a sweep within a time loop."""
    independence = Independence(body)
    serial = tuple(each for each in body if not _is_parallel(each, independence))
    return any(_is_parallel(each, independence) for each in instructions(serial))


@choice
def thread_work(body: Body) -> int | None:
    """Return the most work of one thread in a phase, or None if that is unknown or too much to do without polling."""
    loops = [each for each in instructions(body) if isinstance(each, For | While)]
    if any(isinstance(each, While) or same(each.variable.extent, MOST_ITERATIONS) for each in loops):
        return None

    def of_loop(loop: For | While) -> int:
        assert isinstance(loop, For)
        return (1 if loop.spread else loop.variable.extent) * costs.scalar_cost(loop.body, of_loop)

    return work if (work := costs.scalar_cost(body, of_loop)) <= POLLED_WORK else None


def phases(body: Body, builder: RoutineBuilder, flag: Load | None) -> list[Body]:
    """Return the bodies of a routine's launches. A parallel one ends with its only loop that is spread."""
    independence, spread = Independence(body), list[Body]()
    if any(isinstance(each, SwapBuffers) for each in body):
        return [body]
    for each in body:
        is_parallel = isinstance(each, For) and _is_parallel(each, independence)
        spread.append(_on_threads(each, independence, builder) if is_parallel and isinstance(each, For) else (each,))
    parts: list[Body] = [()]
    for each in [each for group in spread for each in group]:
        if isinstance(each, For) and each.spread:
            parts += [(each,), ()]
        else:
            parts[-1] = (*parts[-1], each)
    if len(parts) == 1:
        return parts
    parts = _through_memory(parts)
    if flag is not None:  # a check that fails ends only its own launch
        parts = [(*parts[0], Assign(flag, TRUE)), *[(Require(flag), *part) for part in parts[1:] if part]]
    return [part for part in parts if part]


def _on_threads(loop: For, independence: Independence, builder: RoutineBuilder) -> Body:
    reductions, private = independence.of(loop), independence.private(loop)
    assert reductions is not None
    is_light = not any(has_sizes(x.type.shape) for x in private) and sum(x.type.size for x in private) <= _MOST_PRIVATE

    def spread(loop: For, reductions: Reductions) -> Body:
        most, extent = _MOST_THREADS if is_light and not reductions.registers else _MOST_PARTS, loop.variable.extent
        return interleaved(
            builder, loop, reductions, most if type(extent) is Size else min(most, extent), Spread.THREADS
        )

    if reductions.float_terms:
        return in_terms(builder, loop, reductions, spread)
    return spread(_collapsed(loop, independence), reductions)


def _collapsed(outer: For, independence: Independence) -> For:
    """Return one loop for a nest of independent ones, if the outer only prepares values and hands on the reductions."""
    place = next((n for n, each in enumerate(outer.body) if not isinstance(each, Assign)), None)
    if place is None or not isinstance(inner := outer.body[place], For) or (own := independence.of(inner)) is None:
        return outer
    before, after, reductions = outer.body[:place], outer.body[place + 1 :], independence.of(outer)
    assert reductions is not None
    handed = {x.value: x.target for x in after if isinstance(x, Assign) and x.target in reductions.registers}
    taken = [x for x in before if isinstance(x, Assign) and handed.get(x.target) is x.value]
    prepared = [operand for each in before if each not in taken for operand in operands_of(each)]
    is_nest = (
        len(handed) == len(after) == len(taken) == len(own.registers) == len(reductions.registers)
        and not (own.tallies or stored_buffers(before))
        and stored_buffers(inner.body).isdisjoint(access.buffer for access in accesses(prepared))
        and {*reductions.registers, *own.registers}.isdisjoint(registers_in(prepared))
        and all(loop.iterations is number(loop.variable.extent) for loop in (outer, inner))
    )
    if not is_nest:
        return outer
    inner = _collapsed(inner, independence)
    both = Index.of(variable := Variable(outer.variable.extent * inner.variable.extent))
    rewrite = Rewriter({outer.variable: both // inner.variable.extent, inner.variable: both % inner.variable.extent})
    return For(variable, number(variable.extent), rewritten((*before, *inner.body, *after), rewrite))


def _through_memory(parts: list[Body]) -> list[Body]:
    """Return the phases with each register that they share stored by those that assign it, and loaded by the later."""
    used = [{x: None for x in expressions_of(part) if isinstance(x, Register)} for part in parts]
    homes: dict[Register, Load] = {}
    result = []
    for place, part in enumerate(parts):
        loads = [Assign(register, homes[register]) for register in used[place] if register in homes]
        leaving = [register for register in assignments(part) if any(register in later for later in used[place + 1 :])]
        homes |= {x: Load(Buffer(ArrayType((), x.dtype), Role.LOCAL, ()), ()) for x in leaving if x not in homes}
        result.append((*loads, *part, *[Assign(homes[register], register) for register in leaving]))
    return result
