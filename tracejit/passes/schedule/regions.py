"""Makes steps of a plan from loops and branches. A body is planned once, on views of the memory outside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import ArrayType, Graph, Node, Value
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.plan import Boundary, Launch, LibraryCall, Loop, Plan, PlanStep, View
from tracejit.ir.sizes import maximum, same
from tracejit.ir.updates import updated_operand
from tracejit.passes.schedule.alternation import Alternation, alternation, copied_back, spare_for

Planner = Callable[[Boundary], Plan]  # of a segment, or of the body of a loop or branch
Copier = Callable[[View, View], View]  # adds the step that copies a view to another, and returns that


def overwritten_operands(node: Node, in_place: Collection[Value] = ()) -> dict[int, int]:
    """Return the position of the operand whose memory each result takes over, by the result's position.

    The results that are `in_place` come first, if several are updates of one operand.
    """
    if isinstance(node.op, Scan):
        return {position: position for position in range(node.op.carried)}
    found = {n: position for n, y in enumerate(node.outputs) if y in in_place and (position := updated_operand(y))}
    for branch in node.op.regions:
        positions = {value: position for position, value in enumerate(branch.inputs, 1)}
        for result, value in enumerate(branch.outputs):
            if (position := positions.get(_first_occupant(value))) and position not in found.values():
                found.setdefault(result, position)
    return found


def _first_occupant(value: Value) -> Value:
    """Return the value whose memory this one has taken over, if all that can run in place does."""
    while (node := value.node) is not None:
        taken = overwritten_operands(node) if isinstance(node.op, Scan | Cond) else {0: updated_operand(value)}
        if (position := taken.get(node.outputs.index(value))) is None:
            break
        value = node.inputs[position]
    return value


class _Walked(NamedTuple):
    """A view in a loop's first iteration, and how far it moves."""

    view: View
    step: int = 0

    def after(self, iterations: int) -> _Walked:
        return self._replace(view=self.view._replace(offset=self.view.offset + iterations * self.step))


def loops_for(
    node: Node, taken: dict[int, int], operands: Sequence[View], results: Sequence[View], planner: Planner, copy: Copier
) -> list[Loop]:
    """Return the steps of a `Scan` or `Cond`. The results that have not `taken` an operand have memory of their own."""
    op, written = node.op, tuple(view.buffer for view in results)
    fresh = [position for position in range(len(results)) if position not in taken]
    skipped = isinstance(op, Cond)  # the choice is no input of a body

    def boundary(graph: Graph, walked: list[_Walked]) -> Boundary:
        ordered = Graph(graph.inputs, graph.nodes, tuple(graph.outputs[position] for position in [*fresh, *taken]))
        strides, count = tuple(each.view.strides for each in walked), len(graph.inputs)
        return Boundary(ordered, strides[:count], strides[count:], tuple(n - skipped for n in taken.values()))

    if isinstance(op, Cond):
        walked = [*map(_Walked, [*operands[1:], *[results[position] for position in fresh]])]
        bodies = {choice: planner(boundary(op.branches[choice], walked)) for choice in (True, False)}
        return [
            _loop("cond", body, walked, 1, operands[0], written, node.source, choice)
            for choice, body in bodies.items()
            if body.launches
        ]
    assert isinstance(op, Scan)
    carried, shared, sequences = op.parts(operands)
    walked = [*map(_Walked, carried + shared), *[_by_rows(x, op.reverse) for x in (*sequences, *results[op.carried :])]]
    name, flag = ("while_loop", operands[0]) if op.length is None else ("scan", None)
    body = planner(plain := boundary(op.body, walked))
    if (found := alternation(plain, copied_back(body, carried), node.source)) is None:
        return [_loop(name, body, walked, op.length, flag, written, node.source)]

    spares = [copy(carried[position], spare_for(carried[position])) for position in found.spare_inputs]
    walked[len(operands) : len(operands)] = map(_Walked, spares)
    spares += (outputs := [spare_for(carried[position]) for position in found.spare_outputs])
    walked, written = [*walked, *map(_Walked, outputs)], (*written, *[view.buffer for view in spares])
    cycle = _Cycle(found, planner, walked, written)
    rounds, rest = (None, 0) if op.length is None else divmod(op.length, cycle.period)
    strided = [each._replace(step=each.step * cycle.period) for each in walked]
    loops = [_loop(name, cycle.whole(is_tested=flag is not None), strided, rounds, flag, written, node.source)]
    if rounds is not None and not same(rest, 0):
        last = [each.after(rounds * cycle.period) for each in walked]
        loops.append(_loop(name, cycle.single(), last, rest, None, written, node.source))
    return loops


def _loop(
    name: str,
    body: Plan,
    walked: Sequence[_Walked],
    count: int | None,
    flag: View | None,
    written: tuple[Buffer, ...],
    source: Source,
    runs_if: bool = True,
) -> Loop:
    views, steps = zip(*walked)
    arena = Buffer(ArrayType((body.arena_bytes,), np.dtype(np.uint8)), strides=(1,))
    return Loop(name, body, views, steps, count, flag, runs_if, arena, written, source)


def _by_rows(view: View, reverse: bool) -> _Walked:
    (length, *shape), (step, *strides) = view.shape, view.strides
    first = View(view.buffer, view.offset + reverse * (length - 1) * step, tuple(shape), tuple(strides))
    return _Walked(first, 0 if length == 1 or 0 in shape else -step if reverse else step)


class _Cycle:
    """The plans for iterations that alternate. Each leaves every carried array in its own slot."""

    def __init__(self, form: Alternation, planner: Planner, walked: list[_Walked], written: Collection[Buffer]) -> None:
        self._form, self._planner, self._phases = form, planner, form.phases()
        self._body, self._steps = planner(form.boundary), [each.step for each in walked]
        self._slots = self._body.inputs + self._body.outputs
        self._views = [View(slot, 0, view.shape, view.strides) for slot, (view, _) in zip(self._slots, walked)]
        self._written = tuple(slot for slot, (view, _) in zip(self._slots, walked) if view.buffer in written)
        self.period = len(self._phases)

    def whole(self, is_tested: bool) -> Plan:
        """Return a period's iterations. If the loop `is_tested`, it may end after any of them."""
        steps, last = self._iteration(self.period - 1), list[Loop]()
        for number in reversed(range(self.period - 1)):
            if is_tested:
                last = [
                    self._settled(number + 1, self._views[0]),
                    self._nested(self._plan(steps, last), self._views[0]),
                ]
            steps = self._iteration(number) + ([] if is_tested else steps)
        return replace(self._plan(steps, last), setup=self._body.setup, refusals=self._body.refusals)

    def single(self) -> Plan:
        """Return one iteration, and the copies that end it."""
        return self._plan(self._iteration(0), [self._settled(1, None)])

    def _iteration(self, number: int) -> list[PlanStep]:
        slots, phase = self._slots, self._phases[number]
        places = {slot: (slots[other], number * step) for slot, other, step in zip(slots, phase, self._steps)}
        return [_rebound(step, places) for step in self._body.launches]

    def _settled(self, number: int, flag: View | None) -> Loop:
        return self._nested(self._planner(self._form.settling(self._phases[number])), flag, runs_if=False)

    def _nested(self, plan: Plan, flag: View | None, runs_if: bool = True) -> Loop:
        name, walked = "scan" if flag is None else "cond", [*map(_Walked, self._views)]
        return _loop(name, plan, walked, 1, flag, self._written, self._form.source, runs_if or flag is None)

    def _plan(self, steps: list[PlanStep], last: list[Loop]) -> Plan:
        """Return the plan of some iterations' steps and the branches after them, which reuse their arena."""
        body, offsets = self._body, {loop.arena: 0 for loop in last}
        size = maximum(body.arena_bytes, *[loop.body.arena_bytes for loop in last])
        return Plan(body.inputs, body.outputs, (), (*steps, *last), (), body.offsets | offsets, size, body.symbols)


def _rebound(step: PlanStep, places: dict[Buffer, tuple[Buffer, int]]) -> PlanStep:
    """Return a step with some buffers replaced, each by another at an offset."""

    def address(buffer: Buffer, offset: int) -> tuple[Buffer, int]:
        other, start = places.get(buffer, (buffer, 0))
        return other, start + offset

    def views(given: Sequence[View]) -> tuple[View, ...]:
        return tuple(View(*address(view.buffer, view.offset), view.shape, view.strides) for view in given)

    if isinstance(step, Launch):
        return step._replace(arguments=tuple(address(*argument) for argument in step.arguments))
    if isinstance(step, LibraryCall):
        return step._replace(operands=views(step.operands), results=views(step.results))
    written, in_place = (tuple(address(buffer, 0)[0] for buffer in each) for each in (step.written, step.in_place))
    flag = step.flag and views([step.flag])[0]
    return replace(step, views=views(step.views), flag=flag, written=written, in_place=in_place)
