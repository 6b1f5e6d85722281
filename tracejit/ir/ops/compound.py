"""The base classes of ops that hold regions or have several results, and what their rules may ask of a pass.

A simple op's rule maps values to values. The rule of a loop, a branch or a call must also transform the graphs that the
op holds, which only the pass can do. So the pass hands itself to the rule as one of the protocols below. That keeps
every rule in its op's class, and `ir` imports nothing from `passes`.

| Rule             | Called by                       | Is given     |
|------------------|---------------------------------|--------------|
| `batch_node`     | `passes.graph.batch`            | `Batcher`    |
| `linearize_node` | `passes.autodiff.differentiate` | `Linearizer` |
| `transpose_node` | `passes.autodiff.differentiate` | `Transposer` |
| `push_node`      | `passes.autodiff.forward`       | `Pusher`     |
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tracejit.ir.graph import ArrayType, Graph, Node, Op, Value, current_builder
from tracejit.ir.ops.library import Tangents
from tracejit.ir.ops.masks import Masked, Masks

if TYPE_CHECKING:
    from tracejit.ir.ops.scan import Scan

Batched = tuple[Sequence[Value], Sequence[bool]]  # values, and which of them have a first axis of examples


class Linearization(NamedTuple):
    """The derivative of a graph at a point: linear `nodes` from input tangents to output tangents.

    The nodes' other operands are values of the graph under construction, or results of `coefficients`. Those are
    computed from such values, and belong to no graph until a user of the derivative places them.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value | None]
    coefficients: dict[Node, None]  # an ordered set, in which each node follows its operands


class LoopTape(NamedTuple):
    """The arrays in which a while loop saves its residuals, a row for each iteration, however often it is entered.

    The loops and branches around it hand them on. `before` and `after` are the first free row and then the arrays, as
    a region is given them and as it leaves them. `full` stands for the arrays once the whole nest has run.
    """

    loop: Graph  # its body
    before: list[Value]
    after: list[Value]
    full: list[Value]


class RegionDerivative(NamedTuple):
    """The derivative of a closed graph, from the tangents `inputs` to the tangents `outputs`.

    `joint` is the graph's nodes, each followed by those of its derivative. A loop or branch that the derivative runs in
    an extended form is there only in that form, so an array that it updates in place is not needed twice.
    """

    inputs: list[Value]
    joint: list[Node]
    linear: list[Node]  # those of them that depend on tangents
    outputs: list[Value | None]
    tapes: list[LoopTape]
    repeated: Container[Node]  # those that a checkpoint leaves to the backward pass, whatever they cost

    @property
    def primal(self) -> list[Node]:
        """The nodes that depend on no tangent."""
        linear = set(self.linear)
        return [node for node in self.joint if node not in linear]


class Batcher(Protocol):
    """The `vmap` pass, as a rule sees it. A value is *batched* if it has a first axis of `size` examples."""

    @property
    def size(self) -> int: ...

    def stack(self, x: Value, is_batched: bool) -> Value:
        """Return `x` as a batched value, by broadcasting it if the examples share it."""

    def diverge(self) -> None:
        """Note that the examples go different ways in the node, so that its results are selected for each."""

    def inline(self, graph: Graph, arguments: Sequence[Value], is_batched: Sequence[bool]) -> Batched:
        """Add `graph` for all the examples to the current builder, and return its outputs."""

    def region(self, graph: Graph, is_batched: Sequence[bool], forced: Sequence[bool] = ()) -> tuple[Graph, list[bool]]:
        """Return the closed `graph` for all the examples, and which of its outputs are batched.

        The leading outputs that are `forced` come out batched even if the examples share them.
        """


class Linearizer(Protocol):
    """The linearisation pass, as a rule sees it."""

    @property
    def forward(self) -> bool:
        """Whether the derivative will only be run forwards, so that it need not be one that can be transposed."""

    def is_steady(self, value: Value) -> bool:
        """Return whether an operand is the same in every iteration of the loops around the node."""

    def region(self, graph: Graph, varied: Sequence[bool], steady: Sequence[bool]) -> RegionDerivative:
        """Return the derivative of the closed `graph` with respect to its `varied` inputs."""

    def supersede(self, node: Node, results: Sequence[Value]) -> None:
        """Note that a node which the rule has added gives the results of `node` too, as these."""

    def capacity(self, loop: Graph) -> int:
        """Return how many rows the tape of the while loop with this body has."""

    def open_tape(self, types: Sequence[ArrayType]) -> list[Value]:
        """Return the first free row and the arrays of a tape, with these types, as the node is given them."""

    def close_tape(self, loop: Graph, before: list[Value], after: list[Value]) -> list[Value]:
        """Hand on a tape that the node has written to, and return its arrays as they are in the end."""

    def hoist(self, loop: Scan, operands: Sequence[Value]) -> list[Value]:
        """Return the results of `loop`, with the work that does not wait for the previous iteration moved out."""


class Transposer(Protocol):
    """The transposition pass, as a rule sees it."""

    masks: Masks

    def take_sum(self, value: Value) -> Masked | None:
        """Remove and return the cotangent so far of an array, if any, so that the rule can add to it in place."""

    def region(
        self,
        graph: Graph,
        coefficients: Sequence[Masked],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        seeded: Sequence[Value],
        seeds: Sequence[Masked],
    ) -> list[Masked]:
        """Add the transpose of the closed `graph` to the current builder, and return its linear inputs' cotangents.

        `coefficients` are its other inputs, and `seeds` are the cotangents of its values `seeded`. Masks are computed
        only for the inputs that `has_mask` marks.
        """


class Pusher(Protocol):
    """The forward-mode pass, as a rule sees it."""

    masks: Masks

    def region(
        self, graph: Graph, arguments: Sequence[Masked], is_linear: Sequence[bool]
    ) -> tuple[list[Masked], list[bool]]:
        """Add the linear `graph` to the current builder. Return its outputs, and which of them are tangents."""


class Compound(Op):
    """An op that holds regions or has several results, and so is batched as a whole node."""

    def results(self, *operands: Value) -> tuple[Value, ...]:
        """Add a node of this op to the current builder, and return all of its results."""
        return current_builder().add(self, operands)

    @property
    def has_rule_per_example(self) -> bool:
        """Whether it holds a backward rule that is not additive, so that examples cannot share one call of the rule."""
        return False

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        """Return the results for many examples. At least one operand is batched."""
        raise NotImplementedError


class Control(Compound):
    """A loop or a branch. Its regions are closed graphs, and stay regions until the program is planned."""

    foldable = False  # the interpreter would take far longer than the program

    @property
    def has_rule_per_example(self) -> bool:
        inner = [node.op for region in self.regions for node in region.nodes]
        return any(isinstance(op, Compound) and op.has_rule_per_example for op in inner)

    def linearize_node(self, node: Node, tangents: Tangents, linearizer: Linearizer) -> Tangents:
        """Return the tangents of the results, as `jvp` does for a simple op."""
        raise NotImplementedError

    def transpose_node(
        self,
        node: Node,
        cotangents: Sequence[Masked | None],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        transposer: Transposer,
    ) -> Sequence[Masked | None]:
        """Return the cotangents of the operands that `is_linear` marks, given those of the results.

        The operands that `has_mask` marks need their cotangents' masks too.
        """
        raise NotImplementedError

    def push_node(
        self, operands: Sequence[Masked], is_linear: Sequence[bool], pusher: Pusher
    ) -> tuple[list[Masked], list[bool]]:
        """Apply this linear op to tangents that have masks. Return the results, and which of them are tangents."""
        raise NotImplementedError


@dataclass(frozen=True)
class Parameter(Op):
    """An input of a region that is being traced, which stands for any value of its operand's type.

    The operand is a sample for the tracer to compute with. No such node is left in a finished graph.
    """

    region: Any = field(repr=False)

    foldable = False

    def infer(self, sample: ArrayType) -> ArrayType:
        return sample

    def evaluate(self, sample: np.ndarray) -> np.ndarray:
        return sample
