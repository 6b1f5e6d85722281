"""The loop IR, shared by every back end: a kernel is a loop nest of statements over scalar `expressions`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tracejit import migrations
from tracejit.errors import Source
from tracejit.ir.expressions import (
    Access,
    Buffer,
    Dot,
    Expression,
    Load,
    LoopCollective,
    Read,
    Rewriter,
    Role,
    Within,
    accesses,
    cached_property,
    walk,
)
from tracejit.ir.index import Coordinates, Index, Variable
from tracejit.ir.sizes import symbols_of


class Statement(NamedTuple):
    """An assignment, target = value. With `combine`, the value is first reduced over the kernel's inner axes."""

    target: Access
    value: Expression
    combine: str | None = None

    def rewritten(self, rewrite: Rewriter) -> Statement:
        return Statement(rewrite(self.target), rewrite(self.value), self.combine)


def evaluated(statements: Iterable[Statement]) -> list[Expression]:
    """Return what statements evaluate: their values, and the masks and looked-up indices of their targets."""
    return [root for statement in statements for root in (statement.value, *statement.target.children)]


class Step(NamedTuple):
    """Statements that run together: at each point, every value is computed before any is stored."""

    inner_loops: bool  # whether they loop over the inner axes
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class Product:
    """The sum over `depth` of left * right, at each point of `batch`, `rows` and `column`.

    `left` is written over `left_axes` of its own, to be taken at `left_index`. The overlapping windows of
    a convolution thus share one image, which a back end can stage once instead of copying each window.
    The kernel's statements, its epilogue, find the sum in `result`, which is float32 for 16-bit operands.
    """

    batch: tuple[Variable, ...]
    rows: tuple[Variable, ...]
    column: Variable
    depth: tuple[Variable, ...]
    left_axes: tuple[Variable, ...]
    left_index: Coordinates
    left: Expression
    right: Expression
    result: Buffer
    coordinates: Coordinates  # the kernel's axes in terms of the product's; `flatten` applies them
    precision: str  # "highest" asks for the direct sum, "default" for its accuracy, and "fast" for neither
    packed: bool = False  # `right` reads, or widens, a buffer laid out [..., panel, *depth, column in panel]
    in_words: bool = False  # the last of `depth` and of `left_axes` counts through the terms of one dot instruction
    symmetric: bool = False  # it has one loop of rows, and exchanging that with the column leaves each sum as it is


CHAIN_ROWS = 64  # neighbouring rows of a chain that have the same `live` columns


@dataclass(frozen=True)
class Chain:
    """How to tile a kernel whose reductions recompute matrix products, which their terms hold as `Dot`s.

    The statements say what the kernel computes. This adds what a back end needs to compute it in tiles of `row` by
    column, which is the last inner axis. One operand of each `Dot` varies with no inner axis, and the other not with
    `row`. A term that varies with `feature` is weight * operand, where the weight does not vary with `feature` and the
    operand not with `row`, so its sum is a second matrix product.

    There may be two steps of reductions. The first then begins with a maximum m of x, and the terms of the second
    depend on that step only by a factor exp(x - m). So both fit in one sweep, which rescales its sums as m grows.
    """

    row: Variable
    feature: Variable | None
    precision: str
    weighs: bool = False  # its exponentials only weigh the terms of products, so they need not be exact themselves
    deferred: tuple[Expression, ...] = ()  # results sum * factor, whose factor the program applied to each term
    usual: tuple[Expression, ...] = ()  # tests of indices that hold throughout most tiles
    live: tuple[Expression, ...] = ()  # a start and a stop, for each row, of the columns that can change its results
    across: Kernel | None = None  # a chain over the same tiles, with rows and columns exchanged, which runs with this


@dataclass(frozen=True, eq=False)
class Kernel:
    """A loop nest: at each point of `axes`, in any order or at once, its steps run in turn."""

    axes: tuple[Variable, ...]
    inner: tuple[Variable, ...]
    steps: tuple[Step, ...]
    sources: tuple[Source, ...] = ()
    product: Product | None = None
    dynamic_bounds: Mapping[Variable, Index] = field(default_factory=dict)  # loops that may stop before their extent
    ordered: bool = False  # stores may collide, so the inner axes must run one by one, in order
    group: object = None  # by which refusals name it. The parts of a split kernel share one
    stages: tuple[tuple[Source, ...], ...] = ()  # once fused: the sources of its first step, and of what finishes it
    chain: Chain | None = None
    whole: Kernel | None = None  # of a product in parts, until `flatten`: what it and the next kernel compute together
    serial: Variable | None = None  # the last of `axes`, if its points must run one after another
    sequential: bool = False  # its one sum adds the terms one after another, rather than in blocks

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with the expressions first, children before parents, so that pickling does not recurse."""
        return {"expressions": self.expressions, **vars(self)}

    @property
    def is_cumulative(self) -> bool:
        """Whether an iteration needs the others, through a carry or a collective. A scatter's are only ordered."""
        return self.ordered and (len(self.statements) > 1 or bool(self.collectives))

    @property
    def collectives(self) -> list[LoopCollective]:
        return [expression for expression in self.expressions if isinstance(expression, LoopCollective)]

    @property
    def statements(self) -> list[Statement]:
        return [statement for step in self.steps for statement in step.statements]

    @cached_property
    def expressions(self) -> list[Expression]:
        """Every expression of the statements, children first."""
        return list(walk(root for statement in self.statements for root in (statement.target, statement.value)))

    @property
    def nests(self) -> list[Kernel]:
        """This loop nest, and any that runs with it."""
        return [self, self.chain.across] if self.chain and self.chain.across else [self]

    @cached_property
    def writes(self) -> list[Access]:
        return [statement.target for nest in self.nests for statement in nest.statements]

    @cached_property
    def reads(self) -> list[Access]:
        roots = [
            x for nest in self.nests for x in (*evaluated(nest.statements), *(nest.chain.live if nest.chain else ()))
        ]
        return accesses([self.product.left, self.product.right, *roots] if self.product else roots)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The names of the symbols that its loops, indices and private buffers depend on, in order."""
        product, chain = self.product, self.chain
        loops, indices = [*self.axes, *self.inner], [*self.dynamic_bounds.values()]
        roots = [*self.expressions, *[value for index in indices for value in index.lookups()]]
        if product:
            loops += [*product.depth, *product.left_axes]
            indices += product.left_index
            roots += [product.left, product.right]
        numbers = []
        for expression in walk([*roots, *((*chain.usual, *chain.live) if chain else ())]):
            indices += expression.indices
            loops += [expression.depth] if isinstance(expression, Dot) else []
            numbers += [expression.extent] if isinstance(expression, Within) else []
            if isinstance(expression, Load) or (isinstance(expression, Read) and expression.buffer.role is Role.LOCAL):
                numbers += [*expression.buffer.type.shape, *(expression.buffer.strides or ())]
            numbers += expression.buffer.span or () if isinstance(expression, Read) else ()
        numbers += [variable.extent for variable in loops] + [x for index in indices for x in index.numbers()]
        others = [name for nest in self.nests[1:] for name in nest.symbols]
        return tuple(sorted({*others, *[symbol.text for symbol in symbols_of(numbers)]}))

    def rewritten(self, rewrite: Rewriter, **changes: Any) -> Kernel:
        steps = tuple(Step(s.inner_loops, tuple(t.rewritten(rewrite) for t in s.statements)) for s in self.steps)
        product = self.product and replace(
            self.product, left=rewrite(self.product.left), right=rewrite(self.product.right)
        )
        dynamic_bounds = {variable: rewrite.index(limit) for variable, limit in self.dynamic_bounds.items()}
        if chain := self.chain:
            deferred, usual, live = (tuple(map(rewrite, each)) for each in (chain.deferred, chain.usual, chain.live))
            across = chain.across and chain.across.rewritten(rewrite)
            changes = {"chain": replace(chain, deferred=deferred, usual=usual, live=live, across=across), **changes}
        return replace(self, **{"steps": steps, "product": product, "dynamic_bounds": dynamic_bounds, **changes})


def single(target: Access, value: Expression, axes: Iterable[Variable], **options: Any) -> Kernel:
    """Return the kernel of one statement."""
    combine, inner = options.pop("combine", None), tuple(options.pop("inner", ()))
    statement = Statement(target, value, combine if inner else None)
    return Kernel(tuple(axes), inner, (Step(bool(inner), (statement,)),), **options)


__getattr__ = migrations.finder(__name__)
