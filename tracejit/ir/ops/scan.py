"""`Scan`, the loop over a closed graph, with all of its rules. It serves both `scan` and `while_loop`.

In forward mode a loop carries its tangents along. In reverse mode it becomes two loops: itself, which also stacks what
the derivative needs of each iteration, and a linear loop over those stacks, whose transpose runs the other way.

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

from tracejit.errors import TraceError
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Value, building, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.compound import Batched, Batcher, Control, Linearization, Linearizer, Pusher, Transposer
from tracejit.ir.ops.constants import full
from tracejit.ir.ops.indexing import Gather
from tracejit.ir.ops.library import Tangents
from tracejit.ir.ops.masks import Mask, Masked, Masks, nothing
from tracejit.ir.ops.movement import Concat, Movement, Pad, move_axis
from tracejit.ir.ops.reduction import Reduce
from tracejit.ir.ops.region_rules import (
    MaskedBody,
    as_tangents,
    flatten_masks,
    input_like,
    linear_outputs,
    masked_input,
    regroup_masks,
    select_examples,
    spread,
    tangent_graph,
    varies,
    widest_reach,
    with_zeros,
)
from tracejit.ir.ops.scalar import FUNCTIONS, Cast, Map
from tracejit.ir.ops.selection import Reach
from tracejit.ir.regions import dependents, free_values, graph_of, remade, types_of

T = TypeVar("T")

_CHEAP = 8  # the most that a scalar function may cost, in additions, to be computed again rather than stacked


@dataclass(frozen=True)
class Scan(Control):
    """A loop: (*carried, *shared, *sequences) -> (*carried, *stacked).

    `body` has the same form, with one row for each sequence and each stack. With `reverse` the last row goes first.
    Without a `length` there are no rows, and the loop runs for as long as the first carried value is true.
    If it `halts`, its first carried value is a flag too. Once that is false it may stop, and no other result counts.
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
        assert (self.length is not None and not self.halts) or carried[0] == ((), BOOL)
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
        forward = linearizer.forward or self.length is None
        while True:
            derivative = linearizer.region(self.body, varied, forward)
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
        given = with_zeros(tangents, node.inputs, varied)
        if forward:
            return spread(self._tangents_alongside(node, form, derivative, given, moving), moving)
        # With its products taken out, a weight's gradient is one product over all iterations, not a sum of thin ones.
        return spread(linearizer.hoist(*self._tangent_loop(node, form, derivative, given, moving)), moving)

    def _tangents_alongside(
        self, node: Node, form: Scan, derivative: Linearization, given: list[Value], moving: list[bool]
    ) -> list[Value]:
        """Return the `moving` results' tangents, from one loop that carries both the values and their tangents.

        `form` says how many of the `given` tangents are carried and how many are shared.
        """
        inputs = _interleaved(self.parts(self.body.inputs), form.parts(derivative.inputs))
        nodes, outputs = [*self.body.nodes, *derivative.coefficients], self.body.outputs
        body = tangent_graph(inputs, nodes, outputs, derivative, moving, outputs[: self.carried])
        both = replace(self, body=remade(body), carried=self.carried + form.carried, shared=self.shared + form.shared)
        return [*both.results(*_interleaved(self.parts(node.inputs), form.parts(given)))[self.carried :]]

    def _tangent_loop(
        self, node: Node, form: Scan, derivative: Linearization, given: list[Value], moving: list[bool]
    ) -> tuple[Scan, list[Value]]:
        """Add the loop that stacks what the derivative needs, and return the linear loop with its operands."""
        nodes = [*self.body.nodes, *derivative.coefficients]
        linear = tangent_graph(derivative.inputs, self._recomputed(nodes), self.body.outputs, derivative, moving)
        (_, shared, rows), (_, shared_operands, sequences) = self.parts(self.body.inputs), self.parts(node.inputs)
        saved = [value for value in free_values(linear) if value not in {*shared, *rows}]
        # The stacking loop has the operands of the original, so the two become one when the graph is simplified.
        saving = Builder(nodes=nodes).finish(self.body.inputs, [*self.body.outputs[: self.carried], *saved])
        stacks = [*replace(self, body=remade(saving)).results(*node.inputs)[self.carried :]]
        inputs = _interleaved(([], shared, rows + saved), form.parts(derivative.inputs))
        body = remade(Graph(tuple(inputs), linear.nodes, linear.outputs))
        operands = _interleaved(([], shared_operands, sequences + stacks), form.parts(given))
        return replace(form, body=body, shared=self.shared + form.shared), operands

    def _recomputed(self, nodes: Sequence[Node]) -> list[Node]:
        """Return the nodes that the linear loop computes again instead of reading their results from a stack.

        They are cheap, and their operands take no more room in the stacks than their results would.
        """
        carried, shared, rows = self.parts(self.body.inputs)
        changing = dependents(Graph((), tuple(nodes), ()), carried + rows)
        # For each value, what has to be stacked in order to compute it again.
        needs: dict[Value, frozenset[Value]] = dict.fromkeys([*shared, *rows], frozenset())
        states, found = set(carried), []
        for node in nodes:
            result = node.outputs[0]
            stacked = frozenset().union(*[needs.get(value, {value}) for value in node.inputs])
            if result in changing:
                # The carried values are nearly always stacked anyway, so they are left out of the sum.
                sizes = [value.type.size for value in stacked]
                others = sum(value.type.size for value in stacked - states)
                if not _is_cheap(node) or max([others, *sizes]) > result.type.size:
                    continue
            needs |= dict.fromkeys(node.outputs, stacked)
            found.append(node)
        return found

    def transpose_node(
        self,
        node: Node,
        cotangents: Sequence[Masked | None],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        transposer: Transposer,
    ) -> Sequence[Masked | None]:
        if self.length is None:
            raise TraceError(
                "`while_loop` has no reverse-mode derivative, since the number of its iterations is not known. "
                "Use scan with a fixed length, jvp, or a plain Python loop.",
                node.source,
            )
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

        first = [*cotangents[:carried], *[None] * len(summed)]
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


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, Map):
        return FUNCTIONS[node.op.name].cost <= _CHEAP
    return isinstance(node.op, Cast | Movement | Pad | Gather | Concat)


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
