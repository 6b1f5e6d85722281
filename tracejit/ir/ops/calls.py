"""The ops for a function that brings its own derivative, such as a norm or a user's `custom_vjp`.

They exist only while derivatives may still be taken. Simplification replaces each by its body.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, ArrayType, Graph, Node, Value, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.compound import Batched, Batcher, Compound, Transposer
from tracejit.ir.ops.constants import full, or_zeros
from tracejit.ir.ops.masks import ELEMENTWISE, Mask, Masked, by_stack
from tracejit.ir.ops.recomputing import Recall
from tracejit.ir.ops.scalar import apply, cast
from tracejit.ir.ops.selection import Select
from tracejit.ir.regions import dependents


@dataclass(frozen=True)
class Call(Compound):
    """A call of `body`, whose derivative is `tangent` instead of what the chain rule would make of the body.

    `tangent` maps (*operands, *results, *operand tangents) to the results' tangents.
    """

    name: str
    body: Graph = field(repr=False)
    tangent: Graph = field(repr=False)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.body, self.tangent

    def infer(self, *operands: ArrayType) -> list[ArrayType]:
        assert operands == tuple(value.type for value in self.body.inputs)
        return [value.type for value in self.body.outputs]

    def evaluate(self, *operands: np.ndarray) -> list[np.ndarray]:
        return interpret(self.body, operands)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        filled = [or_zeros(tangent, x) for tangent, x in zip(tangents, node.inputs)]
        return inline(self.tangent, [*node.inputs, *node.outputs, *filled], keep_sources=False)

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        # A result and its tangent have one type, so each is batched if the other is.
        wanted: Sequence[bool] = ()
        while True:
            body, results = batcher.region(self.body, is_batched, wanted)
            tangent, wanted = batcher.region(self.tangent, [*is_batched, *results, *is_batched], results)
            if wanted == results:
                return replace(self, body=body, tangent=tangent).results(*operands), results


@dataclass(frozen=True)
class Length(Call):
    """A call whose results are a norm or deviation, and its square.

    The square has no kink at zero, so powers of the length are differentiated through it.
    """


@dataclass(frozen=True)
class CustomRule(Call):
    """A call that attaches a user's backward rule to results that have already been computed.

    It returns its first operands as they are, with tangents that also follow those of the next `arguments` operands.
    With `per_example`, the rule runs for each example of a `vmap` even if they share its operands.
    """

    arguments: int
    per_example: bool = False

    @property
    def has_rule_per_example(self) -> bool:
        return self.per_example

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        count = len(node.outputs)
        return super().jvp(node, tangents) if any(tangents[count : count + self.arguments]) else tangents[:count]


@dataclass(frozen=True)
class LinearCall(Call):
    """A call that is linear in all but its first `coefficients` operands, and whose transpose is a user's rule.

    `transposed` maps (*coefficients, *cotangents of the results) to the cotangents of the other operands. Unless the
    rule `is_additive`, one call of it on a sum of cotangents cannot stand for a call on each. It treats each position
    along the first `stacked` axes separately.
    """

    transposed: Graph = field(repr=False)
    coefficients: int
    is_additive: bool = False
    stacked: int = 0

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.body, self.tangent, self.transposed

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        # Each example has a cotangent of its own for every linear operand, so those that are shared are broadcast.
        count, results = self.coefficients, [True] * len(self.body.outputs)
        linear = [*map(batcher.stack, operands[count:], is_batched[count:])]
        flags = [*is_batched[:count], *[True] * len(linear)]
        body, _ = batcher.region(self.body, flags, results)
        tangent, _ = batcher.region(self.tangent, [*flags, *results, *flags], results)
        transposed, _ = batcher.region(self.transposed, [*flags[:count], *results], flags[count:])
        op = replace(self, body=body, tangent=tangent, transposed=transposed, stacked=self.stacked + 1)
        return op.results(*operands[:count], *linear), results

    def transpose_node(
        self,
        node: Node,
        cotangents: Sequence[Masked | None],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        transposer: Transposer,
    ) -> Sequence[Masked | None]:
        """Return the operands' cotangents by the user's rule. The parameters are those of `Control.transpose_node`.

        The rule has the last word on an element that the masks left out, unless all that it makes of it is NaN.
        """
        count, masks = self.coefficients, transposer.masks
        seeds = [given[0] if given else full(0, y.type) for given, y in zip(cotangents, node.outputs)]
        # What the rule computes from its residuals is computed now, even if the forward pass has done the same.
        recall = Recall(len(current_builder().nodes))
        residuals = [recall(x) if x.shape and is_inexact(x.dtype) else x for x in node.inputs[:count]]
        parts = inline(self.transposed, [*residuals, *seeds])
        seed_masks = [mask for _, mask in filter(None, cotangents)]
        if not all(seed_masks):
            return [*[None] * count, *[(part, None) for part in parts]]
        given = [*filter(None, seed_masks)]
        reach = max(mask.reach for mask in given)
        varying = dependents(self.transposed, self.transposed.inputs[count:])
        mixes_elements = any(
            inner.outputs[0] in varying and not isinstance(inner.op, (*ELEMENTWISE, Select))
            for inner in self.transposed.nodes
        )

        def with_mask(part: Value) -> Masked:
            kept = [masks.value(mask, mask.kept.shape) for mask in given]
            kept = [
                by_stack(x, self.stacked, part.shape) if mixes_elements or x.shape != part.shape else x for x in kept
            ]
            used = reduce(operator.or_, kept)
            part = masks.guarded(part, Mask(used | apply("equal", part, part), reach))
            return part, Mask(used | cast(part, BOOL), reach)

        return [*[None] * count, *map(with_mask, parts)]
