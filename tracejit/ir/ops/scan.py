"""`Scan`, the loop over a closed graph, with all of its rules. It serves both `scan` and `while_loop`.

In forward mode a loop carries its tangents along. In reverse mode it becomes two loops: itself, which also stacks what
the derivative needs of each iteration, and a linear loop over those stacks, whose transpose runs the other way. A
while loop has no stacks, and writes to a tape instead (see `LoopTape`).

Whether a carried value is batched, has a tangent or has a mask can change from one iteration to the next. So each rule
transforms the body again, with more of the carried values marked, until the marks no longer grow.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TypeVar

import numpy as np

from tracejit.ir.graph import BOOL, INT64, ArrayType, Builder, Graph, Node, Value, building, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.compound import (
    Batched,
    Batcher,
    Control,
    Linearizer,
    LoopTape,
    Pusher,
    RegionDerivative,
    Transposer,
)
from tracejit.ir.ops.constants import full
from tracejit.ir.ops.indexing import Gather, Scatter
from tracejit.ir.ops.library import Tangents
from tracejit.ir.ops.masks import Mask, Masked, Masks, nothing
from tracejit.ir.ops.movement import move_axis
from tracejit.ir.ops.reduction import Reduce
from tracejit.ir.ops.region_rules import (
    MaskedBody,
    as_tangents,
    close_tapes,
    flatten_masks,
    input_like,
    joint_graph,
    linear_outputs,
    masked_input,
    open_tapes,
    regroup_masks,
    select_examples,
    spread,
    varies,
    widest_reach,
    with_zeros,
)
from tracejit.ir.ops.residuals import linear_region
from tracejit.ir.ops.selection import Reach
from tracejit.ir.regions import free_values, graph_of, remade, types_of

T = TypeVar("T")

_ROW = ArrayType((), INT64)  # the number of a row of a tape
_FEW = 4  # elements of an array for each iteration, up to which it is better saved whole than read by read


@dataclass(frozen=True)
class Scan(Control):
    """A loop: (*carried, *shared, *sequences) -> (*carried, *stacked).

    `body` has the same form, with one row for each sequence and each stack. With `reverse` the last row goes first.
    Without a `length` there are no rows, and the loop runs for as long as the first carried value is true.
    If it `halts`, the carried value at `flag` is a boolean. Once that is false it may stop, and no other result counts.
    """

    body: Graph = field(repr=False)
    length: int | None
    carried: int
    shared: int
    reverse: bool = False
    halts: bool = False

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def is_while(self) -> bool:
        """Whether its first carried value says when it ends."""
        return self.length is None

    @property
    def flag(self) -> int:
        """The position of the first carried value, not counting the one that says when a while loop ends."""
        return int(self.is_while)

    def parts(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Split a list with an entry for each operand into those of the carried, the shared and the sequences."""
        middle = self.carried + self.shared
        return [*operands[: self.carried]], [*operands[self.carried : middle]], [*operands[middle:]]

    def stacked(self, row: ArrayType) -> ArrayType:
        """Return the type of a stack with one such row for each iteration."""
        assert self.length is not None
        return row.with_shape((self.length, *row.shape))

    def infer(self, *operands: ArrayType) -> list[ArrayType]:
        carried, shared, rows = self.parts([value.type for value in self.body.inputs])
        results = [value.type for value in self.body.outputs]
        assert [*operands] == [*carried, *shared, *map(self.stacked, rows)] and results[: self.carried] == carried
        assert all(type == ((), BOOL) for type in carried[: self.flag + self.halts])
        return [*carried, *map(self.stacked, results[self.carried :])]

    def evaluate(self, *operands: np.ndarray) -> list[np.ndarray]:
        carried, shared, sequences = self.parts(operands)
        stacks = [np.empty(*self.stacked(value.type)) for value in self.body.outputs[self.carried :]]
        iterations = itertools.count() if self.length is None else range(self.length)[:: -1 if self.reverse else 1]
        for iteration in iterations:
            if self.length is None and not carried[0]:
                break
            results = interpret(self.body, [*carried, *shared, *[sequence[iteration, ...] for sequence in sequences]])
            carried = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :]):
                stack[iteration] = row
        return [*carried, *stacks]

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        flags, count = [*is_batched], self.carried
        while True:
            body, results = batcher.region(self.body, flags, flags[:count])
            # If the examples may stop at different iterations, none of the carried values can be shared.
            carried = [True] * count if self.length is None and results[0] else results[:count]
            if carried == flags[:count]:
                break
            flags[:count] = carried
        loop = replace(self, body=body, halts=False)
        first, shared, sequences = self.parts(
            [batcher.stack(x, old) if new else x for x, old, new in zip(operands, is_batched, flags)]
        )
        if self.length is None and flags[0]:
            batcher.diverge()
            return _until_all_end(loop, first, shared), results
        sequences = [move_axis(x, 0, 1) if flag else x for x, flag in zip(sequences, self.parts(flags)[2])]
        found = loop.results(*first, *shared, *sequences)
        stacks = [move_axis(y, 0, 1) if flag else y for y, flag in zip(found[count:], results[count:])]
        return [*found[:count], *stacks], results

    def linearize_node(self, node: Node, tangents: Tangents, linearizer: Linearizer) -> Tangents:
        count = self.carried
        if self.length == 0:
            return [*tangents[:count], *[None] * (len(node.outputs) - count)]
        varied = [tangent is not None for tangent in tangents]
        steady = [count <= n < count + self.shared and linearizer.is_steady(x) for n, x in enumerate(node.inputs)]
        while True:
            derivative = linearizer.region(self.body, varied, steady)
            moving = [tangent is not None for tangent in derivative.outputs]
            carried = [before or after for before, after in zip(varied, moving[:count])]
            if carried == varied[:count]:
                break
            varied[:count] = carried
        moving[:count] = carried
        if not any(moving):
            return [None] * len(moving)
        carried_count, shared_count, _ = map(sum, self.parts(varied))
        form = replace(self, carried=carried_count, shared=shared_count, halts=False)
        rule = self._tangents_alongside if linearizer.forward else self._tangent_loop
        return spread(
            rule(node, form, derivative, with_zeros(tangents, node.inputs, varied), moving, linearizer), moving
        )

    def _tangents_alongside(
        self,
        node: Node,
        form: Scan,
        derivative: RegionDerivative,
        given: list[Value],
        moving: list[bool],
        linearizer: Linearizer,
    ) -> list[Value]:
        """Return the `moving` results' tangents, from one loop that carries both the values and their tangents.

        `form` says how many of the `given` tangents are carried and how many are shared.
        """
        joint, count, middle = (
            joint_graph(self.body, derivative, moving),
            len(node.outputs),
            self.carried + form.carried,
        )
        inputs = _interleaved(self.parts(self.body.inputs), form.parts(derivative.inputs))
        values, changes = joint.outputs[:count], joint.outputs[count:]
        outputs = values[: self.carried] + changes[: form.carried] + values[self.carried :] + changes[form.carried :]
        body = remade(Graph(tuple(inputs), joint.nodes, outputs))
        both = replace(self, body=body, carried=middle, shared=self.shared + form.shared)
        results = both.results(*_interleaved(self.parts(node.inputs), form.parts(given)))
        linearizer.supersede(node, results[: self.carried] + results[middle : count + form.carried])
        return [*results[self.carried : middle], *results[count + form.carried :]]

    def _tangent_loop(
        self,
        node: Node,
        form: Scan,
        derivative: RegionDerivative,
        given: list[Value],
        moving: list[bool],
        linearizer: Linearizer,
    ) -> list[Value]:
        """Return the `moving` results' tangents, from a loop that saves residuals and a linear one that reads them."""
        (carried, shared, rows), outside = self.parts(self.body.inputs), dict(zip(self.body.inputs, node.inputs))
        bulky = [x for x in shared if not linearizer.is_steady(outside[x]) and not self._may_read_all(x)]
        linear, free = linear_region(self.body, derivative, moving, carried, rows, bulky)
        same = {*shared, *[array for tape in derivative.tapes for array in tape.full]}
        saved = [value for value in free if value not in same and value not in rows]
        if self.length is None:
            derivative = self._with_tape(derivative, saved, linearizer)
            outside |= self._save(node, derivative, [], linearizer)
            rows, own = [Value(_ROW), Value(_ROW)], derivative.tapes[-1]
            outside.update(zip(rows, (outside[own.before[0]], outside[own.after[0]])))
            linear, same = _reading(linear, saved, own.full, rows[0]), same | {*own.full}
            form, free = Replay(form.body, None, form.carried, form.shared), free_values(linear)
        else:
            outside |= self._save(node, derivative, saved, linearizer)
            rows = [value for value in free if value not in same]
        shared = [value for value in free if value in same]
        inputs = _interleaved(([], shared, rows), form.parts(derivative.inputs))
        operands = _interleaved(([], [outside[x] for x in shared], [outside[x] for x in rows]), form.parts(given))
        body = remade(Graph(tuple(inputs), linear.nodes, linear.outputs))
        # With its products taken out, a weight's gradient is one product over all iterations, not a sum of thin ones.
        return linearizer.hoist(replace(form, body=body, shared=len(shared) + form.shared), operands)

    def _may_read_all(self, shared: Value) -> bool:
        """Return whether the loop has about as many iterations as an array has elements, or more."""
        return self.length is not None and shared.type.size <= _FEW * self.length

    def _with_tape(self, derivative: RegionDerivative, saved: list[Value], linearizer: Linearizer) -> RegionDerivative:
        """Return the derivative of a while loop's body with one more tape, to which it writes a row of `saved`."""
        capacity = linearizer.capacity(self.body)
        types = [value.type.with_shape((capacity, *value.shape)) for value in saved]
        row, arrays = Value(_ROW), [*map(Value, types)]
        with building(Builder(current_builder().source, [*derivative.joint])) as builder:
            after = [row + 1, *[Scatter(accumulate=False)(array, x, row) for array, x in zip(arrays, saved)]]
        tape = LoopTape(self.body, [row, *arrays], after, [*map(Value, types)])
        return derivative._replace(joint=builder.nodes, tapes=[*derivative.tapes, tape])

    def _save(
        self, node: Node, derivative: RegionDerivative, stacked: list[Value], linearizer: Linearizer
    ) -> dict[Value, Value]:
        """Add the loop that also carries the derivative's tapes, and stacks some values.

        Return what stands outside the loop for each of those values, and for those of the tapes.
        """
        count, tapes, body = self.carried, derivative.tapes, self.body
        before, after = [x for tape in tapes for x in tape.before], [x for tape in tapes for x in tape.after]
        saving = Builder(nodes=derivative.primal).finish(
            [*body.inputs[:count], *before, *body.inputs[count:]],
            [*body.outputs[:count], *after, *body.outputs[count:], *stacked],
        )
        # Without tapes it has the operands of the original, so the two become one when the graph is simplified.
        loop = replace(self, body=remade(saving), carried=count + len(before), halts=self.halts and not tapes)
        opened, end = open_tapes(tapes, linearizer), len(node.outputs) + len(before)
        results = loop.results(*node.inputs[:count], *opened, *node.inputs[count:])
        linearizer.supersede(node, results[:count] + results[loop.carried : end])
        found = dict(zip([*before, *after, *stacked], [*opened, *results[count : loop.carried], *results[end:]]))
        return found | close_tapes(tapes, opened, results[count:], linearizer)

    def transpose_node(
        self,
        node: Node,
        cotangents: Sequence[Masked | None],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        transposer: Transposer,
    ) -> Sequence[Masked | None]:
        body, carried = self.body, self.carried
        linear, wanted = ([True] * carried + [*flags[carried:]] for flags in (is_linear, has_mask))
        fixed = [not flag for flag in linear]
        _, summed, _ = (list(compress(*pair)) for pair in zip(self.parts(body.inputs), self.parts(linear)))
        _, shared, sequences = (list(compress(*pair)) for pair in zip(self.parts(node.inputs), self.parts(fixed)))
        # A shared operand is seeded with its sum so far, so that an iteration adds to just the elements that it read.
        seeded = [*body.outputs[:carried], *summed, *compress(body.outputs[carried:], cotangents[carried:])]
        count = carried + len(summed)
        middle = count + len(shared) + len(sequences)

        def iteration(inputs: Sequence[Masked]) -> list[Masked]:
            coefficients, seeds = inputs[count:middle], [*inputs[:count], *inputs[middle:]]
            return transposer.region(body, coefficients, linear, wanted, seeded, seeds)

        first = [
            *cotangents[:carried],
            *map(transposer.take_sum, compress(self.parts(node.inputs)[1], linear[carried:])),
        ]
        operands = [
            given or (full(0, x.type), nothing(x.shape) if flag else None)
            for given, x, flag in zip(first, seeded, compress(wanted, linear))
        ]
        operands += [*[(x, None) for x in shared + sequences], *filter(None, cotangents[carried:])]
        backward = replace(self, carried=count, shared=len(shared), reverse=not self.reverse)
        return spread(_masked_scan(backward, iteration, operands, transposer.masks), linear)

    def push_node(
        self, operands: Sequence[Masked], is_linear: Sequence[bool], pusher: Pusher
    ) -> tuple[list[Masked], list[bool]]:
        flags, count = [*is_linear], self.carried
        while True:
            results = linear_outputs(self.body, flags, pusher)
            carried = [before or after for before, after in zip(flags, results[:count])]
            if carried == flags[:count]:
                break
            flags[:count] = carried
        results[:count] = carried

        def iteration(inputs: Sequence[Masked]) -> list[Masked]:
            return as_tangents(*pusher.region(self.body, inputs, flags), results)

        return _masked_scan(self, iteration, as_tangents(operands, is_linear, flags), pusher.masks), results


@dataclass(frozen=True)
class Replay(Scan):
    """The linear loop of a while loop, with an iteration for each row that the loop wrote to its tape.

    In place of sequences it takes the first row and the one after the last. The body is given the present row for both.
    It exists only to be transposed, and going backwards it becomes an ordinary while loop.
    """

    @property
    def is_while(self) -> bool:
        return False

    def stacked(self, row: ArrayType) -> ArrayType:
        return row

    def results(self, *operands: Value) -> tuple[Value, ...]:
        if not self.reverse:
            return super().results(*operands)
        first, shared, (start, stop) = self.parts(operands)

        def iteration(_: Value, after: Value, *inputs: Value) -> list[Value]:
            row = after - 1
            return [inputs[-1] < row, row, *inline(self.body, [*inputs[:-1], row, row])]

        operands = (start < stop, stop, *first, *shared, start)
        body = graph_of(iteration, types_of(operands), current_builder().source)
        return Scan(body, None, self.carried + 2, self.shared + 1).results(*operands)[2:]


def _until_all_end(loop: Scan, first: list[Value], shared: list[Value]) -> Sequence[Value]:
    """Return the results of a `while` loop whose body has a flag for each example.

    It runs until every flag is false, and an example that has ended keeps its values.
    """
    some = Reduce("maximum", (0,))

    def iteration(_: Value, *inputs: Value) -> list[Value]:
        new = [select_examples(inputs[0], after, before) for after, before in zip(inline(loop.body, inputs), inputs)]
        return [some(new[0]), *new]

    operands = [some(first[0]), *first, *shared]
    body = graph_of(iteration, types_of(operands), current_builder().source)
    return replace(loop, body=body, carried=loop.carried + 1).results(*operands)[1:]


def _interleaved(*forms: tuple[list[Value], ...]) -> list[Value]:
    """Join several (carried, shared, sequences) triples into one list of operands."""
    return [value for parts in zip(*forms) for part in parts for value in part]


def _reading(linear: Graph, saved: list[Value], arrays: list[Value], row: Value) -> Graph:
    """Return a linear body that finds its `saved` values in one row of a tape's arrays."""
    with building(Builder(current_builder().source)) as builder:
        found = [Gather()(array, row) for array in arrays]
        return builder.finish(linear.inputs, inline(replace(linear, inputs=tuple(saved)), found))


def _masked_scan(form: Scan, iteration: MaskedBody, operands: Sequence[Masked], masks: Masks) -> list[Masked]:
    """Build a loop like `form` whose body is `iteration` and whose operands have masks, and return its results."""
    first, shared, sequences = form.parts([(value, _between_iterations(mask)) for value, mask in operands])
    reaches = [widest_reach(mask) for _, mask in first]
    same, rows = [input_like(*x) for x in shared], [_row_input(*x) for x in sequences]
    while True:
        carried = [masked_input(value.type, reach) for (value, _), reach in zip(first, reaches)]
        inputs = [*carried, *same, *rows]
        with building(Builder(current_builder().source)) as builder:
            results = iteration(inputs)
            found = [widest_reach(old, _between_iterations(new)) for (_, old), (_, new) in zip(carried, results)]
            if found == reaches:
                pattern, own = [*carried, *results[form.carried :]], Masks()
                body = builder.finish(flatten_masks(inputs, inputs, own), flatten_masks(results, pattern, own))
                break
        reaches = found
    counts = [len(part) + sum(varies(mask) for _, mask in part) for part in (carried, same)]
    loop = replace(form, body=body, carried=counts[0], shared=counts[1])
    last = regroup_masks(loop.results(*flatten_masks(operands, inputs, masks)), pattern)
    for n, (_, mask) in enumerate(results[: form.carried] if form.length else ()):
        if not varies(mask):  # so it is the same after every iteration
            last[n] = last[n][0], mask
    return last


def _row_input(sequence: Value, mask: Mask | None) -> Masked:
    """Return the body's input for one row of a sequence. If all rows have the same known mask, that is built in."""
    row = sequence.type.with_shape(sequence.shape[1:])
    if mask is not None and isinstance(mask.kept, np.ndarray) and len(mask.kept) and (mask.kept == mask.kept[0]).all():
        return Value(row), Mask(mask.kept[0, ...], mask.reach)
    return masked_input(row, mask and mask.reach)


def _between_iterations(mask: Mask | None) -> Mask | None:
    """Return `mask` with the reach that it keeps from one iteration to the next.

    Following it into products would copy their weights in every iteration. Only a branch's mask repays that.
    """
    return mask if mask is None or mask.reach is Reach.CONVOLUTIONS else mask._replace(reach=Reach.ELEMENTS)
