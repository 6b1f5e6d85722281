"""Graph to routine: a `Scan` with the loops and branches inside it, as instructions."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.expressions import FALSE, TRUE, Apply, Buffer, Expression, Load, Role, cast, literal, select
from tracejit.ir.graph import BOOL, INT64, Graph, Node, Value
from tracejit.ir.index import Index, Variable
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.plan import View
from tracejit.ir.ranges import IntegerRange, Ranges
from tracejit.ir.routines import MOST_ITERATIONS, Body, For, If, Instruction, Locate, Require, While
from tracejit.ir.sizes import assume_at_most, lowest, maximum, minimum, same, value_of
from tracejit.ir.updates import nested_updates
from tracejit.passes.graph.element_loops import is_single, reused_operand
from tracejit.passes.routines import flags
from tracejit.passes.routines.arrays import RegionValues, only_element
from tracejit.passes.routines.builder import LazyArray, RoutineBuilder, applied, number
from tracejit.passes.routines.order import reads_first, without_dead_code
from tracejit.passes.routines.promotion import promoted
from tracejit.passes.routines.results import ArrayMove, fits_registers, move_arrays, move_scalars
from tracejit.passes.routines.simplify import simplified

_UINT64 = np.dtype(np.uint64)
_LOOSEST = 1 << 26  # a greater bound on a count comes from a dtype, and says nothing about the work
_CLAMPS = ops.Map("minimum"), ops.Map("maximum")
_INT64_RANGE = -(1 << 63), (1 << 63) - 1


def updated_in_place(node: Node, staying: Collection[Value]) -> list[int]:
    """Return the positions of the carried values whose results take over their operands' memory."""
    assert isinstance(node.op, Scan)
    results = enumerate(node.outputs[: node.op.carried])
    return [position for position, y in results if not fits_registers(y.type) or (y in staying and not is_single(y))]


class LoweredLoop(NamedTuple):
    """A lowered loop, before it is spread over a target."""

    body: Body
    builder: RoutineBuilder  # which numbers any further registers
    flag: Load | None
    places: dict[Buffer, tuple[Buffer, int]]  # the argument of each parameter
    clearing: Body  # zeroes the results that a failed check leaves unwritten
    sources: tuple[Source, ...]


def lower_routine(
    node: Node, operands: Sequence[View], results: Sequence[View], staying: Collection[Value]
) -> LoweredLoop:
    """Return the routine that runs a loop. Each result that is not `updated_in_place` has memory of its own.

    The `staying` results are updates of arguments, and it stores only to the elements that those change.
    """
    op, lowering = node.op, _RoutineLowering({update for value in staying for update in nested_updates(value)})
    assert isinstance(op, Scan)
    places: dict[Buffer, tuple[Buffer, int]] = {}

    def parameter(value: Value, view: View, is_writable: bool) -> LazyArray:
        places[buffer := Buffer(value.type, Role.INPUT, view.strides)] = view.buffer, view.offset
        return LazyArray.of(buffer, is_writable)

    graph, in_place = Graph(node.inputs, (node,), node.outputs), updated_in_place(node, staying)
    values, ranges, arrays = lowering.values_of(graph, Ranges()), Ranges(), []
    for position, (value, view) in enumerate(zip(node.inputs, operands)):
        if isinstance(value.op, ops.Full | ops.SizeValue) and position not in in_place:
            assert value.node is not None
            array = values.lower(value.node, [])
        else:
            array = parameter(value, view, position in in_place)
            values.ranges.known |= {value: ranges.of(Value(value.type))} if _is_integer(value) else {}
        arrays.append(LazyArray.uniform(lowering.scalar(array, value)) if is_single(value) else array)
    homes = [
        arrays[position] if position in in_place else parameter(value, view, True)
        for position, (value, view) in enumerate(zip(node.outputs, results))
    ]
    flag = homes[op.flag].element(()) if op.halts else None
    assert flag is None or isinstance(flag, Load)
    found = lowering.scan(values, node, arrays, [op.flag] if op.halts else [], homes[op.carried :], op.halts)
    for home, array, value in zip(homes, found, node.outputs):
        lowering.builder.store(home, array, value.type)

    builder, clearing = lowering.builder, list[Instruction]()
    with builder.nested(clearing):
        for position, (home, value) in enumerate(zip(homes, node.outputs) if op.halts else ()):
            if position not in (*in_place, op.flag):
                builder.store(home, LazyArray.uniform(literal(0, value.dtype)), value.type)
    body = promoted(without_dead_code(simplified(without_dead_code(tuple(builder.body)))), builder)
    return LoweredLoop(body, builder, flag, places, tuple(clearing), (*lowering.sources, node.source))


def _is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu"


def _is_read(value: Value | None) -> bool:
    """Return whether an integer is an element of an array, apart from conversions and clamps."""
    while value is not None and (isinstance(value.op, ops.Cast) or value.op in _CLAMPS):
        value = value.operands[0]
    return value is not None and isinstance(value.op, ops.Gather)


def _read_only(array: LazyArray) -> LazyArray:
    return replace(array, is_writable=False)


def _row(array: LazyArray, row: Index) -> LazyArray:
    return replace(array, element=lambda index: array.element((row, *index)), is_writable=False)


def _ranges_inside(inputs: Sequence[Value], operands: Sequence[Value], outside: Ranges) -> Ranges:
    ranges = Ranges()
    ranges.known = {value: outside.of(operand) for value, operand in zip(inputs, operands) if _is_integer(value)}
    return ranges


def _less(left: Expression, right: Expression) -> Expression:
    return Apply("less", BOOL, (left, right))


def _advanced(start: Expression, step: int, iterations: Expression) -> Expression:
    return applied("add", INT64, [start, applied("multiply", INT64, [iterations, number(step)])])


class _Counting(NamedTuple):
    """How a loop without a length counts: its most iterations, and the test of its body that this replaces."""

    iterations: Expression
    test: Value
    most: int  # that the sizes allow
    is_ragged: bool


class _RoutineLowering:
    def __init__(self, staying: set[Value]) -> None:
        self.builder, self._staying = RoutineBuilder(), staying
        self.sources: dict[Source, None] = {}
        self._constants: dict[ops.Const, Buffer] = {}

    def values_of(self, graph: Graph, ranges: Ranges) -> RegionValues:
        return RegionValues(self.builder, self._constants, graph, ranges, self._staying)

    def scalar(self, array: LazyArray, value: Value) -> Expression:
        return self.builder.evaluated(only_element(array, value))

    def _region(
        self, graph: Graph, inputs: Sequence[LazyArray], ranges: Ranges, required: Collection[int]
    ) -> list[LazyArray]:
        """Write a graph's instructions, and return its outputs.

        The routine may halt if one of the `required` outputs is false. So each check that those depend on is made as
        soon as it is computed, and is a constant from there on.
        """
        values, decided = self.values_of(graph, ranges), flags.implied(graph.outputs[n] for n in required)
        checked = flags.checked_positions(decided)
        # The comparisons of those positions with zero are made by `_locate`.
        made = {test for test in decided if flags.checked_positions({test: decided[test]})}

        def define(value: Value, array: LazyArray) -> None:
            if value in decided:
                if value not in made:
                    self._require(only_element(array, value), decided[value])
                array = LazyArray.uniform(TRUE if decided[value] else FALSE)
            values.define(value, array)

        for value, array in zip(graph.inputs, inputs, strict=True):
            define(value, array)
        for node in reads_first(graph):
            operands = values.operands(node)
            wanted = [position for position, value in enumerate(node.outputs) if decided.get(value)]
            if isinstance(node.op, Scan):
                results = self.scan(values, node, operands, wanted)
            elif isinstance(node.op, Cond):
                results = self._cond(values, node, operands, wanted)
            elif node.outputs[0] in checked:
                results = [self._locate(values, node, operands)]
            else:
                results = [values.lower(node, operands)]
            if node.inputs and not isinstance(node.op, ops.Movement):
                self.sources[node.source] = None
            for value, array in zip(node.outputs, results, strict=True):
                define(value, array)
        return [values.arrays[value] for value in graph.outputs]

    def _require(self, condition: Expression, truth: bool = True) -> None:
        if isinstance(condition, Apply) and condition.name == "equal" and condition.operands[1] is FALSE:
            condition, truth = condition.operands[0], not truth
        if (condition := condition if truth else applied("invert", BOOL, [condition])) is not TRUE:
            self.builder.add(Require(condition))

    def _locate(self, values: RegionValues, node: Node, operands: Sequence[LazyArray]) -> LazyArray:
        """Return a `position` that has to be in range."""
        subscript, extent = map(only_element, operands, node.inputs)
        given, extents = map(values.ranges.of, node.inputs)
        if subscript.dtype != INT64 or not extents.is_natural:
            position: Expression = self.builder.copy(Apply("position", subscript.dtype, (subscript, extent)))
            self._require(_less(position, literal(0, position.dtype)), False)
        elif given.is_natural:
            if not assume_at_most(given.high, extents.low - 1):
                self._require(_less(subscript, extent))
            position = subscript
        else:
            position = register = self.builder.register(INT64)
            self.builder.add(Locate(register, subscript, extent))
        values.ranges.known[node.outputs[0]] = IntegerRange(0, extents.high - 1)
        return LazyArray.uniform(position)

    def _cond(
        self, values: RegionValues, node: Node, operands: list[LazyArray], required: Collection[int]
    ) -> list[LazyArray]:
        builder, inputs, homes = self.builder, [*map(_read_only, operands)], dict[int, LazyArray]()
        for result, value in sorted(enumerate(node.outputs), key=lambda pair: pair[1] not in self._staying):
            if not is_single(value):
                position = reused_operand(node, result)
                is_free = position and not any(home.reads & operands[position].reads for home in homes.values())
                if position and is_free and values.claim(value, operands, position):
                    homes[result] = inputs[position] = operands[position]
                else:
                    homes[result] = builder.scratch(value.type)
        bodies: list[list[Instruction]] = [[], []]
        sides = []
        for side, branch, body in zip((False, True), node.op.regions, bodies):
            known = [flags.value_if(node.inputs[0], side, operand) for operand in node.inputs]
            given = [x if truth is None else LazyArray.uniform(literal(truth, BOOL)) for x, truth in zip(inputs, known)]
            with builder.nested(body):
                ranges = _ranges_inside(branch.inputs, node.inputs[1:], values.ranges)
                sides.append(outputs := self._region(branch, given[1:], ranges, required))
                move_arrays(builder, [ArrayMove(home, outputs[n], node.outputs[n].type) for n, home in homes.items()])
        for result, value in enumerate(node.outputs):
            if result not in homes:
                found = [only_element(outputs[result], value) for outputs in sides]
                if found[0] is found[1]:
                    homes[result] = LazyArray.uniform(found[0])
                    continue
                homes[result] = LazyArray.uniform(register := builder.register(value.dtype))
                for body, expression in zip(bodies, found):
                    with builder.nested(body):
                        builder.assign(register, expression)
        builder.add(If(operands[0].element(()), tuple(bodies[1]), tuple(bodies[0])))
        return [homes[result] for result in range(len(node.outputs))]

    def scan(
        self,
        values: RegionValues,
        node: Node,
        operands: list[LazyArray],
        required: Collection[int],
        stacks: Sequence[LazyArray] | None = None,
        halts: bool = False,
    ) -> list[LazyArray]:
        """Write a loop, and return its results. If it `halts`, a `required` flag may never be false."""
        op, builder = node.op, self.builder
        assert isinstance(op, Scan)
        graph, count = op.body, op.carried
        if stacks is None:
            stacks = [builder.scratch(value.type) for value in node.outputs[count:]]
        # A flag that ends the loop when it is false is the last that the loop computes.
        ending = flags.implied(graph.outputs[:1]) if op.length is None else {}
        last = [n for n in required if n < count and ending.get(graph.outputs[n])]
        always = [
            n for n in required if halts or flags.stays_false(op, n) or (n in last and operands[n].element(()) is TRUE)
        ]
        for position in always:
            self._require(only_element(operands[position], node.inputs[position]))
            operands[position] = LazyArray.uniform(TRUE)

        homes = self._carried_arrays(values, node, operands)
        first = {n: only_element(operands[n], node.inputs[n]) for n in range(count) if n not in homes}
        ranges = _ranges_inside(graph.inputs[count:], node.inputs[count:], values.ranges)
        steps = {
            n: step for n in first if (step := flags.step_of(graph.inputs[n], graph.outputs[n], ranges)) is not None
        }
        counting = self._bound_counters(values, node, operands, steps, ranges)
        variable = Variable(counting.most if counting else MOST_ITERATIONS if op.length is None else op.length)
        counter = Index.of(variable)
        if op.length is None and counting is None:
            steps = {}
        registers = {n: builder.copy(value) for n, value in first.items() if n not in always}
        if counting:  # the counter does the work of this test
            rest = [test for test in flags.conjuncts(graph.outputs[0]) if test is not counting.test]
            graph = Graph(graph.inputs, graph.nodes, (*graph.outputs, *rest))

        body: list[Instruction] = []
        with builder.nested(body):
            scalars: dict[int, Expression] = {n: registers.get(n, TRUE) for n in first}
            scalars |= {n: _advanced(first[n], step, number(counter)) for n, step in steps.items()}
            scalars |= {0: TRUE} if op.length is None else {}
            row = counter * -1 + (op.length - 1) if op.reverse and op.length is not None else counter
            _, shared, sequences = op.parts(operands)
            inputs = [homes.get(n) or LazyArray.uniform(scalars[n]) for n in range(count)]
            inputs += [*map(_read_only, shared), *[_row(sequence, row) for sequence in sequences]]
            outputs = self._region(graph, inputs, ranges, {*always, *last})
            for stack, array, value in zip(stacks, outputs[count:], graph.outputs[count:]):
                builder.store(_row(stack, row), array, value.type)
            move_arrays(builder, [ArrayMove(home, outputs[n], node.inputs[n].type) for n, home in homes.items()])
            following = {n: only_element(outputs[n], node.inputs[n]) for n in registers}
            goes_on: Expression = TRUE
            if counting:
                tests = [array.element(()) for array in outputs[count:]]
                goes_on = following[0] = reduce(lambda a, b: applied("bitwise_and", BOOL, [a, b]), tests, goes_on)
            is_whole = goes_on is TRUE and (counting is not None or op.length is not None)
            skipped = {*steps, *[0] * bool(counting)} if is_whole else ()
            move_scalars(builder, {registers[n]: value for n, value in following.items() if n not in skipped})

        results: dict[int, Expression] = {n: registers.get(n, TRUE) for n in first}
        if op.length is None and counting is None:
            builder.add(While(results[0], tuple(body)))
        else:
            iterations = counting.iterations if counting else number(variable.extent)
            is_ragged = counting is not None and counting.is_ragged
            builder.add(For(variable, iterations, tuple(body), TRUE if is_whole else results[0], None, is_ragged))
            results |= {n: _advanced(first[n], step, iterations) for n, step in steps.items() if is_whole}
        results |= {0: FALSE} if op.length is None else {}
        return [*[homes.get(n) or LazyArray.uniform(results[n]) for n in range(count)], *stacks]

    def _carried_arrays(self, values: RegionValues, node: Node, operands: list[LazyArray]) -> dict[int, LazyArray]:
        """Give each array that a loop carries memory that nothing else reads, and return them by their positions."""
        assert isinstance(node.op, Scan)
        arrays = [position for position in range(node.op.carried) if not is_single(node.inputs[position])]
        for position in arrays:
            if not values.claim(node.outputs[position], operands, position, range(len(operands))):
                operands[position] = self.builder.stored(operands[position], node.inputs[position].type)
        return {position: operands[position] for position in arrays}

    def _bound_counters(
        self, values: RegionValues, node: Node, operands: list[LazyArray], steps: Mapping[int, int], ranges: Ranges
    ) -> _Counting | None:
        """Tell `ranges` the bounds of a loop's counters. For a loop with no length, return the count that one sets."""
        op = node.op
        assert isinstance(op, Scan)
        for position, step in steps.items():
            if op.length is None:
                if counting := self._counting(values, node, operands, position, step, ranges):
                    return counting
            elif lowest(step) >= 0 or lowest(-step) >= 0:
                start, distance = values.ranges.of(node.inputs[position]), step * (op.length - 1)
                ends = (0, distance) if lowest(step) >= 0 else (distance, 0)
                if (bounds := IntegerRange(start.low + ends[0], start.high + ends[1])).lies_in(*_INT64_RANGE):
                    ranges.known[op.body.inputs[position]] = bounds
        return None

    def _counting(
        self,
        values: RegionValues,
        node: Node,
        operands: list[LazyArray],
        position: int,
        step: int,
        ranges: Ranges,
    ) -> _Counting | None:
        """Return how often a loop runs whose counter, at this position, has to stay short of a stop."""
        op = node.op
        assert isinstance(op, Scan)
        if type(step) is not int or not step:
            return None
        if not (limit := flags.limit_of(op.body.outputs[0], op.body.outputs[position], step)):
            return None
        stop = limit.stop
        start, stops = values.ranges.of(node.inputs[position]), ranges.of(stop)
        if stop.node is None and (place := op.body.inputs.index(stop)) >= op.carried:
            outer, end = node.inputs[place], operands[place].element(())
        elif same(*stops):
            outer, end = None, number(stops.low)
        else:
            return None
        # The counter must not wrap as it passes the stop.
        if not IntegerRange(stops.low + min(step + 1, 0), stops.high + max(step - 1, 0)).lies_in(*_INT64_RANGE):
            return None
        entry = flags.limit_of(node.inputs[0], node.inputs[position], step)
        is_tested = entry is not None and (
            entry.stop is outer or (same(*stops) and all(map(same, values.ranges.of(entry.stop), stops)))
        )
        if not is_tested and not IntegerRange(start.low + step, start.high + step).lies_in(*_INT64_RANGE):
            return None
        if step > 0:
            bounds = IntegerRange(start.low, stops.high - 1 if is_tested else maximum(start.high, stops.high - 1))
        else:
            bounds = IntegerRange(stops.low + 1 if is_tested else minimum(start.low, stops.low + 1), start.high)
        ranges.known[op.body.inputs[position]] = bounds

        low, high = (operands[position].element(()), end)[:: 1 if step > 0 else -1]
        count = cast(applied("subtract", INT64, [high, low]), _UINT64)
        if abs(step) > 1:
            one, size = literal(1, _UINT64), literal(abs(step), _UINT64)
            count = Apply("floor_divide", _UINT64, (Apply("subtract", _UINT64, (count, one)), size))
            count = Apply("add", _UINT64, (count, one))
        if not bounds.lies_in(0, MOST_ITERATIONS - 1):
            count = Apply("minimum", _UINT64, (count, literal(MOST_ITERATIONS, _UINT64)))
        count = cast(count, INT64) if is_tested else select(_less(low, high), cast(count, INT64), number(1))
        most = maximum((bounds.high - bounds.low) // abs(step) + 1, 1)
        iterations = self.builder.evaluated(select(operands[0].element(()), count, number(0)))
        if value_of(most) > _LOOSEST:
            return _Counting(iterations, limit.test, MOST_ITERATIONS, False)
        return _Counting(iterations, limit.test, most, _is_read(node.inputs[position]) and _is_read(outer))
