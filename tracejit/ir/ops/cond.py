"""`Cond`, the branch between two closed graphs, with all of its rules.

Under `vmap`, if the examples choose differently, all go both ways and each keeps its own result. The derivative is
another branch. It computes again what it needs, except that in a loop it has residuals, as the loop's body has.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np

from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Value, building, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.compound import Batched, Batcher, Control, Linearizer, Pusher, RegionDerivative, Transposer
from tracejit.ir.ops.constants import full
from tracejit.ir.ops.library import Tangents
from tracejit.ir.ops.masks import Mask, Masked, Masks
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
    widest_reach,
)
from tracejit.ir.ops.residuals import linear_region
from tracejit.ir.ops.scalar import apply
from tracejit.ir.ops.selection import Reach
from tracejit.ir.regions import graph_of, remade, types_of


@dataclass(frozen=True)
class Cond(Control):
    """A branch: (choice, *operands) -> branches[choice](*operands), where the choice is a boolean scalar."""

    branches: tuple[Graph, Graph] = field(repr=False)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.branches

    def infer(self, choice: ArrayType, *operands: ArrayType) -> list[ArrayType]:
        first, second = ([value.type for value in branch.inputs + branch.outputs] for branch in self.branches)
        assert choice == ((), BOOL) and first == second and first[: len(self.branches[0].inputs)] == [*operands]
        return first[len(operands) :]

    def evaluate(self, choice: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
        return interpret(self.branches[bool(choice)], operands)

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        (choice, *given), (choice_is_batched, *flags) = operands, is_batched
        if not choice_is_batched:
            results = [any(pair) for pair in zip(*[batcher.region(branch, flags)[1] for branch in self.branches])]
            first, second = (batcher.region(branch, flags, results)[0] for branch in self.branches)
            return Cond((first, second)).results(*operands), results
        batcher.diverge()
        is_isolated = self.has_rule_per_example
        if is_isolated:
            given, flags = [*map(batcher.stack, given, flags)], [True] * len(given)
        sides = []
        for side, branch in enumerate(self.branches):
            arguments = _constant_unless(choice if side else apply("invert", choice), given) if is_isolated else given
            sides.append([*map(batcher.stack, *batcher.inline(branch, arguments, flags))])
        return [select_examples(choice, chosen, otherwise) for otherwise, chosen in zip(*sides)], [True] * len(sides[0])

    def linearize_node(self, node: Node, tangents: Tangents, linearizer: Linearizer) -> Tangents:
        varied, given = [tangent is not None for tangent in tangents[1:]], [*filter(None, tangents)]
        steady = [*map(linearizer.is_steady, node.inputs[1:])]
        derivatives = [linearizer.region(branch, varied, steady) for branch in self.branches]
        moving = [any(pair) for pair in zip(*[derivative.outputs for derivative in derivatives])]
        if not any(moving):
            return [None] * len(moving)
        if linearizer.forward:
            both = _cond_of([joint_graph(*pair, moving) for pair in zip(self.branches, derivatives)])
            results = both.results(*node.inputs, *given)
            linearizer.supersede(node, results[: len(moving)])
            return spread(results[len(moving) :], moving)
        linear = [
            linear_region(branch, derivative, moving, [x for x, flag in zip(branch.inputs, steady) if not flag])
            for branch, derivative in zip(self.branches, derivatives)
        ]
        outside = self._save(node, derivatives, [free for _, free in linear], linearizer)
        operands = list(dict.fromkeys(own[x] for own, (_, free) in zip(outside, linear) for x in free))

        def side(graph: Graph, free: list[Value], own: dict[Value, Value]) -> Graph:
            def build(*inputs: Value) -> list[Value]:
                inside = dict(zip(operands, inputs))
                arguments = [*[inside[own[x]] for x in free], *inputs[len(operands) :]]
                return inline(replace(graph, inputs=(*free, *graph.inputs)), arguments)

            return graph_of(build, types_of(operands + given), current_builder().source)

        first, second = (side(*pair, own) for pair, own in zip(linear, outside))
        return spread(Cond((first, second)).results(node.inputs[0], *operands, *given), moving)

    def _save(
        self, node: Node, derivatives: list[RegionDerivative], needs: list[list[Value]], linearizer: Linearizer
    ) -> list[dict[Value, Value]]:
        """Return, for each side, what stands outside the branch for the values that it `needs`.

        Those that it computes are further results of a copy of the branch, which also hands on the tapes.
        """
        tapes = [tape for derivative in derivatives for tape in derivative.tapes]
        outside = [dict(zip(branch.inputs, node.inputs[1:])) for branch in self.branches]
        arrays = {array for tape in tapes for array in tape.full}
        saved = [[x for x in free if x not in own and x not in arrays] for free, own in zip(needs, outside)]
        if not any(saved) and not tapes:
            return outside
        # The sides share the results that they can. One that only the other side needs is zero.
        slots = [_by_type(values) for values in saved]
        keys, before, sides = [*(slots[0] | slots[1])], [x for tape in tapes for x in tape.before], []
        for branch, derivative, own in zip(self.branches, derivatives, slots):
            written = {x: y for tape in derivative.tapes for x, y in zip(tape.before, tape.after)}
            with building(Builder(current_builder().source, derivative.primal)) as builder:
                residuals = [own.get(key) or full(0, key[0]) for key in keys]
            outputs = [*branch.outputs, *map(written.get, before, before), *residuals]
            sides.append(builder.finish([*branch.inputs, *before], outputs))
        opened, count = open_tapes(tapes, linearizer), len(node.outputs)
        results = _cond_of(sides).results(*node.inputs, *opened)
        linearizer.supersede(node, results[:count])
        closed, found = (
            close_tapes(tapes, opened, results[count:], linearizer),
            dict(zip(keys, results[count + len(before) :])),
        )
        return [own | closed | {x: found[key] for key, x in mine.items()} for own, mine in zip(outside, slots)]

    def transpose_node(
        self,
        node: Node,
        cotangents: Sequence[Masked | None],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        transposer: Transposer,
    ) -> Sequence[Masked | None]:
        fixed = [(x, None) for x, flag in zip(node.inputs[1:], is_linear[1:]) if not flag]
        # An operand is seeded with its sum so far, so that a side adds to just the elements that it read.
        sums = [transposer.take_sum(x) if flag else None for x, flag in zip(node.inputs[1:], is_linear[1:])]

        def transposed(branch: Graph, inputs: Sequence[Masked]) -> list[Masked]:
            coefficients, seeds = inputs[: len(fixed)], inputs[len(fixed) :]
            seeded = [*compress(branch.outputs, cotangents), *compress(branch.inputs, sums)]
            return transposer.region(branch, coefficients, is_linear[1:], has_mask[1:], seeded, seeds)

        sides = [partial(transposed, branch) for branch in self.branches]
        operands = [*fixed, *filter(None, cotangents), *filter(None, sums)]
        return spread(_masked_cond(node.inputs[0], sides, operands, transposer.masks), is_linear)

    def push_node(
        self, operands: Sequence[Masked], is_linear: Sequence[bool], pusher: Pusher
    ) -> tuple[list[Masked], list[bool]]:
        (choice, _), flags = operands[0], is_linear[1:]
        results = [any(pair) for pair in zip(*[linear_outputs(branch, flags, pusher) for branch in self.branches])]

        def pushed(branch: Graph, inputs: Sequence[Masked]) -> list[Masked]:
            return as_tangents(*pusher.region(branch, inputs, flags), results)

        sides = [partial(pushed, branch) for branch in self.branches]
        return _masked_cond(choice, sides, operands[1:], pusher.masks), results


def _cond_of(sides: Sequence[Graph]) -> Cond:
    return Cond((remade(sides[0]), remade(sides[1])))


def _by_type(values: Sequence[Value]) -> dict[tuple[ArrayType, int], Value]:
    """Return the values by their type, and their number among those of that type."""
    counts, found = Counter[ArrayType](), {}
    for value in values:
        found[value.type, counts[value.type]] = value
        counts[value.type] += 1
    return found


def _constant_unless(taken: Value, operands: Sequence[Value]) -> list[Value]:
    """Return the batched operands, held constant for the examples that have not `taken` this side.

    No derivative can then leave a side that its example does not take, whatever a custom rule there makes of zero.
    """
    return [select_examples(taken, x, apply("stop_gradient", x)) if is_inexact(x.dtype) else x for x in operands]


def _masked_cond(choice: Value, sides: Sequence[MaskedBody], operands: Sequence[Masked], masks: Masks) -> list[Masked]:
    """Build a branch between two bodies whose inputs and outputs have masks, and return its results."""
    builders = [Builder(current_builder().source) for _ in sides]
    inputs = [[input_like(*operand) for operand in operands] for _ in sides]
    results = []
    for builder, side, given in zip(builders, sides, inputs):
        with building(builder):
            results.append(side(given))
    pattern = [masked_input(value.type, _joint_reach(first, second)) for (value, first), (_, second) in zip(*results)]
    graphs = []
    for builder, given, found in zip(builders, inputs, results):
        with building(builder):
            own = Masks()
            graphs.append(builder.finish(flatten_masks(given, given, own), flatten_masks(found, pattern, own)))
    cond = Cond((graphs[0], graphs[1]))
    return regroup_masks(cond.results(choice, *flatten_masks(operands, inputs[0], masks)), pattern)


def _joint_reach(*masks: Mask | None) -> Reach | None:
    """Return the reach of a result that has these masks on the two sides.

    What one side leaves out altogether is followed as far as a selection between the sides would be.
    """
    is_unused = any(mask is not None and isinstance(mask.kept, np.ndarray) and not mask.kept.any() for mask in masks)
    return Reach.CONVOLUTIONS if is_unused else widest_reach(*masks)
