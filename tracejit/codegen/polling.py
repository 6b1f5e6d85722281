"""Lets a signal end a routine: its long loops spend fuel, and poll when that has run out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tracejit.codegen.routines import RoutineEmitter
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import StackSlot, Vector, intrinsic, loop
from tracejit.ir.expressions import walk
from tracejit.ir.locality import cost_of
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.routines import Body, For, Instruction, Register, While, bodies_of, instructions, operands_of
from tracejit.ir.sizes import Size

_SHORT_WORK = 1 << 16  # additions, up to which a loop is counted as a part of the iteration around it
_LIGHT_WORK = 1 << 8  # additions for each element, up to which one pass over an array need not poll


class Fuel:
    """The work that a thread may still do before it calls `poll` with what it has done."""

    def __init__(self, scope: Scope, poll: Callable[[Vector | int], None]) -> None:
        self._poll, self._left = poll, StackSlot(scope.number(POLLED_WORK))

    def spend(self, work: Vector | int) -> None:
        self._left.set(left := self._left.get() - work)
        with left.builder.if_then((left < 0).value, likely=False):
            self._poll(POLLED_WORK)
            self._left.set(left.constant(POLLED_WORK))

    def owe(self, work: Vector) -> None:
        """Spend without polling, which is left to the next `spend`."""
        self._left.set(self._left.get() - work)

    def settle(self) -> None:
        """Report the work since the last poll, so that many short launches add up."""
        self._poll(POLLED_WORK - self._left.get())


def _short_work(instruction: Instruction) -> int | None:
    """Return an instruction's work in additions, or None if it is or holds a loop that has to count its own."""
    inner = [_short_work(each) for body in bodies_of(instruction) for each in body]
    if isinstance(instruction, While) or None in inner:
        return None
    work = 1 + cost_of(walk(operands_of(instruction))) + sum(filter(None, inner))
    if not isinstance(instruction, For):
        return work
    extent = instruction.variable.extent
    return None if type(extent) is Size or extent * work > _SHORT_WORK else extent * work


def _own_work(body: Body) -> int:
    """Return the work in one run of a body, apart from that of its long loops."""
    total = 1
    for each in body:
        if (work := _short_work(each)) is None:
            work = 0 if isinstance(each, For | While) else sum(map(_own_work, bodies_of(each)))
        total += work
    return total


class PollingEmitter(RoutineEmitter):
    """An emitter whose long loops spend fuel, and look for signals when it has run out.

    An innermost counted loop spends it in large batches of iterations, so that the loop itself stays as it is.
    """

    def __init__(
        self, body: Body, scope: Scope, given: Mapping[Register, Vector], fail: Callable[[], None], fuel: Fuel
    ) -> None:
        super().__init__(body, scope, given, fail)
        self.fuel = fuel

    @contextmanager
    def counting(self, instruction: For, count: Vector) -> Iterator[Vector]:
        builder, work = self.builder, _own_work(instruction.body)
        loops = [each for each in instructions(instruction.body) if isinstance(each, For | While)]
        if (is_short := _short_work(instruction) is not None) or None in map(_short_work, loops):
            with loop(builder, 0, count) as counter:
                yield counter
                if not is_short:
                    self.fuel.spend(work)
            return
        if instruction.is_ragged and work <= _LIGHT_WORK:  # batches or unrolling would cost more than a short row does
            self.fuel.owe(count * work)
            with loop(builder, 0, count, rolled=True) as counter:
                yield counter
            return
        with loop(builder, 0, count, batch := max(POLLED_WORK // work, 1), rolled=True) as start:
            stop = intrinsic("smin", start + batch, count)
            self.fuel.spend((stop - start) * work)
            with loop(builder, start, stop) as counter:
                yield counter

    def begin_iteration(self, instruction: For | While) -> None:
        self.fuel.spend(_own_work(instruction.body))
