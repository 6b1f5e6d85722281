"""Keeps in a register each element that a loop reads or updates at one fixed place, as in `c[i, j] += ...`.

LLVM does so only for accesses that are sure to happen, and never for those under a mask.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import combinations

from tracejit.ir.expressions import FALSE, TRUE, Buffer, Load, Rewriter
from tracejit.ir.graph import BOOL
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Register,
    SwapBuffers,
    While,
    expressions_of,
    instructions,
    rewritten,
    stored_buffers,
    targets_of,
    with_bodies,
)
from tracejit.ir.sizes import Size, assume_at_most
from tracejit.passes.routines.builder import RoutineBuilder

_MOST_ELEMENTS = 16  # of one buffer, beyond which registers would not hold them


def promoted(body: Body, builder: RoutineBuilder) -> Body:
    """Return the body with the elements promoted in each of its loops, from the innermost outwards."""
    inner = [with_bodies(each, partial(promoted, builder=builder)) for each in body]
    return tuple(
        new for each in inner for new in (_around(each, builder) if isinstance(each, For | While) else (each,))
    )


def _around(loop: For | While, builder: RoutineBuilder) -> Body:
    inside, written = list(instructions((loop,))), stored_buffers(loop.body)
    counters = {each.variable for each in inside if isinstance(each, For)}
    exchanged = {buffer for each in inside if isinstance(each, SwapBuffers) for buffer in each}
    groups: dict[Buffer, list[Load]] = defaultdict(list)
    for expression in expressions_of((loop,)):
        if isinstance(expression, Load) and expression.buffer not in exchanged:
            groups[expression.buffer].append(expression)
    registers: dict[Load, Register] = {}
    for buffer, group in groups.items():
        fixed = [x for x in group if counters.isdisjoint(x.variables) and not x.children and _is_inside(x)]
        if len(fixed) <= _MOST_ELEMENTS and (buffer not in written or (fixed == group and _are_apart(group))):
            registers |= {access: builder.register(access.dtype) for access in fixed}
    if not registers:
        return (loop,)
    stored = {target for each in inside for target in targets_of(each)}
    dirty = {register: builder.register(BOOL) for access, register in registers.items() if access in stored}
    before = [*[Assign(r, access) for access, r in registers.items()], *[Assign(x, FALSE) for x in dirty.values()]]
    after = [If(dirty[r], (Assign(access, r),), ()) for access, r in registers.items() if r in dirty]
    return *before, *_marking(rewritten((loop,), Rewriter(replacing=registers)), dirty), *after


def _is_inside(access: Load) -> bool:
    """Return whether an element exists even if the loop never comes to it."""
    bounds = zip(access.coordinates, access.buffer.type.shape)
    return all(assume_at_most(0, index.low) and assume_at_most(index.high, extent - 1) for index, extent in bounds)


def _are_apart(group: list[Load]) -> bool:
    gaps = [[a - b for a, b in zip(first.coordinates, second.coordinates)] for first, second in combinations(group, 2)]
    return all(any(not x.terms and type(x.constant) is not Size and x.constant for x in each) for each in gaps)


def _marking(body: Body, dirty: dict[Register, Register]) -> Body:
    """Return the body with each assignment of a promoted element noted, since no other element may be stored."""
    found: list[Instruction] = []
    for each in body:
        found.append(with_bodies(each, partial(_marking, dirty=dirty)))
        found += [Assign(dirty[target], TRUE) for target in targets_of(each) if target in dirty]
    return tuple(found)
