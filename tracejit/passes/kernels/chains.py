"""Keeps the large result of a matrix product out of memory.

If everything that is made from it, element by element, ends in reductions along one of its two axes or in further
products, each of those computes the tiles that it needs. Attention is the best-known case, and an MLP's hidden layer
and the logits of a loss are others. A product with any other use is stored as usual.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.arithmetic import left_matrix
from tracejit.ir.dtypes import is_float, is_half
from tracejit.ir.expressions import (
    TRUE,
    Access,
    Apply,
    Buffer,
    Dot,
    Expression,
    Load,
    Position,
    Rewriter,
    Role,
    accesses,
    every,
    literal,
    select,
    walk,
    widened,
    within,
)
from tracejit.ir.graph import BOOL, Graph, Value
from tracejit.ir.index import ZERO, Coordinates, Index, Lookup, Variable, ravel, variables_of, volume
from tracejit.ir.loops import Chain, Kernel, Product, Statement, single
from tracejit.ir.sizes import maximum, minimum, same
from tracejit.ir.target import Target
from tracejit.passes.kernels.chain_limits import SHORTEST_SIDE, ChainLimits, Dimensions, chain_limits
from tracejit.passes.kernels.sweeps import Sweep, merge_sweeps, recombined
from tracejit.passes.kernels.temporaries import element_of_temporary

_SHORT_SWEEP = 1024
_MOST_EXPRESSIONS = 128
_MOST_MAPS = 8  # through which an element is followed back
_WORTH_PLANNING_WHOLE, _FEW_PRODUCTS = 1 << 21, 4
_AS_ATTENTION = 1, 7  # the repeats and the reductions of its scores in a training step


class _Formula(NamedTuple):
    """The element of a buffer at `coordinates`, each of which is a variable or zero."""

    coordinates: Coordinates
    value: Expression
    position: int  # of the kernel that would have stored it
    anchors: Mapping[Buffer, Index]  # for each product in it, the number of the element that it takes
    sources: tuple[Source, ...]
    written: Expression | None = None  # the value before any other was inlined into it, unless it is a product


def chain_products(kernels: list[Kernel], target: Target, precision: str) -> list[Kernel]:
    """Replace the consumers of large products with kernels that compute them tile by tile."""
    limits = chain_limits(target)
    products = {k.writes[0].buffer: k.product for k in kernels if k.product and _is_plain(k)}
    unstored = {buffer for buffer, x in products.items() if limits.is_worth_chaining(_dimensions(x), x.precision)}
    while unstored:
        inliner = _Inliner(kernels, limits)
        items, refused = inliner.run(unstored)
        if not refused:
            chained = merge_sweeps(items, inliner.expanded, limits, precision)
            reductions = Counter(buffer for item in items if isinstance(item, Sweep) for buffer in item.anchors)
            repeats = _repeats(chained, {buffer: products[buffer] for buffer in unstored})
            refused = {
                buffer
                for buffer, count in repeats.items()
                if not limits.is_worth_recomputing(_dimensions(products[buffer]), count, reductions[buffer])
            }
            if not refused:
                return _without_unused(chained, inliner.inlined)
        unstored -= refused
    return kernels


def _repeats(kernels: list[Kernel], products: Mapping[Buffer, Product]) -> dict[Buffer, int]:
    """Return how many more times than once each product is computed. Two chains over a stack are expected to join."""
    chains: dict[Variable, list[Chain]] = defaultdict(list)
    for kernel in kernels:
        for depth in {dot.depth for dot in _dots(*kernel.expressions)} if kernel.chain else ():
            chains[depth] += [kernel.chain] if kernel.chain else []
    found = {}
    for buffer, product in products.items():
        own = chains[product.depth[0]]
        joins = bool(product.batch) and sum(chain.feature is not None for chain in own) > 1
        found[buffer] = max(len(own) - 1 - joins, 0)
    return found


def has_long_chains(graph: Graph, target: Target) -> bool:
    """Return whether what is made from a large product is computed again layers later, as by a backward pass.

    A chain lies within one segment, so such a graph has to be planned whole.
    """
    limits, count = chain_limits(target), 0
    made_from: dict[Value, int] = {}  # the number of the earliest such product in each value
    for node in graph.nodes:
        earliest = min([made_from[x] for x in node.inputs if x in made_from], default=None)
        if earliest is not None and count - earliest > _FEW_PRODUCTS:
            return True
        if isinstance(op := node.op, ops.Contract):
            extents, size = op.extents(*[x.shape for x in node.inputs]), node.outputs[0].type.size
            depth = math.prod(extent for label, extent in extents.items() if label not in op.result)
            sides = [[extents[label] for label in op.result if label not in other] for other in (op.left, op.right)]
            product = Dimensions(depth, minimum(*[maximum(1, *side) for side in sides]), size, node.inputs[0].dtype)
            if product.outgrows(depth, _WORTH_PLANNING_WHOLE) and limits.is_worth_recomputing(product, *_AS_ATTENTION):
                made_from[node.outputs[0]], count = count, count + 1
        elif earliest is not None and isinstance(op, ops.Map | ops.Cast | ops.Reshape | ops.Transpose):
            made_from[node.outputs[0]] = earliest
    return False


def _is_plain(kernel: Kernel) -> bool:
    """Return whether a product is of floats, sums over one loop, and gives each of its other loops an axis."""
    product = kernel.product
    if product is None or kernel.dynamic_bounds or len(product.depth) != 1 or not is_float(product.left.dtype):
        return False
    return all(isinstance(index.atom, Variable) for index in product.coordinates)


def _dimensions(product: Product) -> Dimensions:
    side = minimum(maximum(1, *[row.extent for row in product.rows]), product.column.extent)
    return Dimensions(product.depth[0].extent, side, product.result.type.size, product.left.dtype)


class _Inliner:
    """Writes the formulas of stored values into the kernels that read them."""

    def __init__(self, kernels: list[Kernel], limits: ChainLimits) -> None:
        self._kernels, self._limits = kernels, limits
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        for position, kernel in enumerate(kernels):
            for buffer in {access.buffer for access in kernel.writes}:
                self._writers[buffer].append(position)
        self._maps: dict[Buffer, _Formula] = {}  # of values that are stored, but could be computed where they are read
        self._unstored: dict[Buffer, _Formula] = {}
        self.inlined: set[Buffer] = set()

    def run(self, large: set[Buffer]) -> tuple[list[Kernel | Sweep], set[Buffer]]:
        """Return the program without the `large` products, and those of them that have to be stored after all."""
        items: list[Kernel | Sweep] = []
        refused: set[Buffer] = set()
        total_of_parts = None
        for position, kernel in enumerate(self._kernels):
            if position == total_of_parts:
                continue
            kernel, picks = self._without_picks(kernel, position)
            items += picks
            used = [read.buffer for read in kernel.reads if read.buffer in self._unstored]
            products = {product for buffer in used for product in self._unstored[buffer].anchors}
            written, formula = kernel.writes[0].buffer, self._formula(kernel, position)
            if not all(self._holds(self._unstored[buffer], position) for buffer in used):
                refused |= products
            elif used and (kernel.product or kernel.inner):
                if kernel.whole and (sweep := self._sweep(replace(kernel.whole, sources=kernel.sources), position)):
                    items.append(sweep)
                    total_of_parts = position + 1
                elif sweep := self._sweep(kernel, position):
                    items.append(sweep)
                elif (stages := _by_rows(kernel)) and (sweep := self._sweep(stages[0], position)):
                    items += [sweep, stages[1]]
                else:
                    refused |= products
            elif formula and (used or written in large):
                self._unstored[written] = formula
            elif used:
                refused |= products
            else:
                items.append(kernel)
                if formula and not kernel.product:
                    self._maps[written] = formula
        return items, refused

    def _without_picks(self, kernel: Kernel, position: int) -> tuple[Kernel, list[Sweep]]:
        """Return a kernel that reads no product at computed indices, and sweeps that find those elements for it.

        A sum of its own would round otherwise than the tiles do, and could exceed its row's maximum.
        """
        sweeps: list[Sweep] = []

        def is_pick(read: Access) -> bool:
            is_computed = read.buffer in self._unstored and _picked_axis(read) is not None
            return is_computed and self._holds(self._unstored[read.buffer], position)

        def element(read: Load) -> Expression:
            if not is_pick(read):
                return read
            if written := (formula := self._unstored[read.buffer]).written:
                return rewrite(_element(formula._replace(value=written), read))
            picking = _as_maximum(read, [v for v in kernel.axes + kernel.inner if v in read.variables], kernel.sources)
            if not (picking and (sweep := self._sweep(picking, position))):
                return read
            sweeps.append(replace(sweep, picks=True))
            return picking.writes[0]

        if kernel.product or not any(map(is_pick, kernel.reads)):
            return kernel, []
        rewrite = Rewriter(on_access=element)
        return kernel.rewritten(rewrite), sweeps

    def _holds(self, formula: _Formula, position: int) -> bool:
        """Return whether nothing that a formula reads has been overwritten by the end of the kernel at `position`."""
        writers = (self._writers[read.buffer] for read in accesses([formula.value]))
        return all(bisect.bisect(each, formula.position) == bisect.bisect(each, position) for each in writers)

    def _formula(self, kernel: Kernel, position: int) -> _Formula | None:
        """Return what a kernel stores, if it alone fills a temporary and is a map or a plain matrix product."""
        (target, value, _), *others = kernel.statements
        buffer, product = target.buffer, kernel.product
        if others or kernel.inner or kernel.dynamic_bounds or len(self._writers[buffer]) > 1:
            return None
        counters = [index.atom for index in target.indices if index != ZERO]
        if buffer.role is not Role.TEMPORARY or counters != [*kernel.axes] or volume(kernel.axes) != buffer.type.size:
            return None
        if product is None:
            inlined = self._substituted(value)
            if len(list(walk([inlined]))) > _MOST_EXPRESSIONS:
                return None
            return _Formula(target.indices, inlined, position, *self._origins(kernel), value)
        places = dict(zip(kernel.axes, product.coordinates))
        coordinates = tuple(index.substitute(places) for index in target.indices)
        dot = Dot(product.depth[0], (left_matrix(product), product.right))
        return _Formula(coordinates, dot, position, {buffer: ravel(coordinates, buffer.type.shape)}, kernel.sources)

    def _origins(self, kernel: Kernel) -> tuple[dict[Buffer, Index], tuple[Source, ...]]:
        """Return the anchors and the sources that a kernel has once the values that are not stored are inlined."""
        anchors: dict[Buffer, Index] = {}
        sources: list[Source] = []
        product = kernel.product
        for read in accesses([left_matrix(product), product.right]) if product else kernel.reads:
            if formula := self._unstored.get(read.buffer):
                places = _places(formula, read.indices)
                anchors |= {buffer: index.substitute(places).recombined() for buffer, index in formula.anchors.items()}
                sources += formula.sources
        return anchors, (*dict.fromkeys([*sources, *kernel.sources]),)

    def _substituted(self, value: Expression) -> Expression:
        def element(read: Load) -> Expression:
            return _element(self._unstored[read.buffer], read) if read.buffer in self._unstored else read

        return Rewriter(on_access=element)(value)

    def expanded(self, read: Load, position: int) -> Expression:
        """Return an element in terms of buffers that no map stores, as far as that is short and holds at `position`."""

        def element(inner: Load) -> Expression:
            formula = self._maps.get(inner.buffer)
            if formula is None or not self._holds(formula, position):
                return inner
            self.inlined.add(inner.buffer)
            return _element(formula, inner)

        value: Expression = read
        for _ in range(_MOST_MAPS):
            deeper = Rewriter(on_access=element)(value)
            if deeper is value or len(list(walk([deeper]))) > _MOST_EXPRESSIONS:
                break
            value = deeper
        return value

    def _sweep(self, kernel: Kernel, position: int) -> Sweep | None:
        """Return a reduction or a product as a sweep over tiles, if it can be one."""
        (target, value, combine), *others = kernel.statements
        if others or kernel.ordered or (kernel.dynamic_bounds and not kernel.product):
            return None
        feature, axes, inner = None, list(kernel.axes), list(kernel.inner)
        if product := kernel.product:
            present = every(within(n - Index.of(v) - 1, maximum(n.high, 1)) for v, n in kernel.dynamic_bounds.items())
            factors = [select(present, x, literal(0, x.dtype)) for x in (left_matrix(product), product.right)]
            factors = [_without_broadcasts(self._substituted(factor)) for factor in factors]
            operand, weight = sorted(factors, key=lambda factor: bool(_dots(factor)))
            axes, inner = [*product.batch, *product.rows, product.column], list(product.depth)
            features = [variable for variable in axes if variable not in weight.variables]
            if _dots(operand) or len(features) != 1 or features[0] not in operand.variables:
                return None
            if not self._limits.holds(features[0].extent, volume(inner), operand.dtype):
                return None
            axes.remove(feature := features[0])
            target = Rewriter(dict(zip(kernel.axes, product.coordinates)))(target)
            value, combine = Apply("multiply", target.dtype, (widened(weight), widened(operand))), "add"
            rows = [variable for variable in axes if variable not in operand.variables]
        else:
            value, rows = _without_broadcasts(self._substituted(value)), axes
        dots = _dots(value)
        row = max((variable for variable in rows if _is_row(variable, inner, dots)), key=_extent, default=None)
        columns = [variable for variable in inner if all(variable in dot.variables for dot in dots)]
        if not (row and columns and combine) or is_half(value.dtype) or not 0 < len(dots) <= self._limits.most_dots:
            return None
        column = max(columns, key=_extent)
        # Only the rows are shared out, so a few rows with a long sweep would leave most of the machine idle.
        fills = volume(inner) <= maximum(2 * volume(axes), _SHORT_SWEEP) or volume(axes) >= self._limits.enough_rows
        if not fills or minimum(row.extent, column.extent) < SHORTEST_SIDE:
            return None
        value = self._without_outer_values(value, row, column, position)
        if any(_is_beyond_tiles(read, row, column) for read in accesses([value])):
            return None
        batch = tuple(variable for variable in axes if variable is not row)
        inner = [*[variable for variable in inner if variable is not column], column]
        statement = Statement(target, value, combine).rewritten(Rewriter(on_access=recombined))
        return Sweep(batch, row, feature, tuple(inner), (statement,), position, *self._origins(kernel))

    def _without_outer_values(self, term: Expression, row: Variable, column: Variable, position: int) -> Expression:
        """Inline the masks and biases that vary along both axes, but are made of things that do not."""

        def is_large(read: Expression) -> bool:
            return {row, column} <= read.variables

        def element(read: Load) -> Expression:
            if not is_large(read):
                return read
            value = self.expanded(read, position)
            parts = accesses([value])
            is_made = not any(is_large(part) and part.buffer.type.size >= row.extent * column.extent for part in parts)
            return value if is_made else read

        return Rewriter(on_access=element)(term)


def _picked_axis(read: Access) -> int | None:
    """Return the axis along which a read takes a computed element, or the one on the diagonal."""
    computed = [axis for axis, index in enumerate(read.indices) if index.lookups()]
    repeated = [axis for axis, index in enumerate(read.indices) if index.terms and index in read.indices[:axis]]
    return found[0] if len(found := computed or repeated) == 1 else None


def _as_maximum(pick: Load, axes: list[Variable], sources: tuple[Source, ...]) -> Kernel | None:
    """Return a reduction along the rows that finds an element which is picked from each."""
    if (axis := _picked_axis(pick)) is None or pick.mask is not TRUE:
        return None
    coordinates = list(pick.indices)
    column = Variable(pick.buffer.type.shape[axis])
    if volume([*axes, column]) > pick.buffer.type.size:
        return None
    is_picked = Apply("equal", BOOL, (Position(Index.of(column)), Position(coordinates[axis])))
    coordinates[axis] = Index.of(column)
    term = select(is_picked, Load(pick.buffer, tuple(coordinates)), literal(-math.inf, pick.dtype))
    return single(
        element_of_temporary(axes, pick.dtype), term, axes, inner=[column], combine="maximum", sources=sources
    )


def _by_rows(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """Return a reduction over several axes as one over the last of them, and one of its results."""
    (target, value, combine), *others = kernel.statements
    if others or not combine or kernel.ordered or kernel.dynamic_bounds or len(kernel.inner) < 2:
        return None
    *rows, column = kernel.inner
    axes = (*kernel.axes, *rows)
    partial = element_of_temporary(axes, value.dtype)
    first = single(partial, value, axes, inner=[column], combine=combine, sources=kernel.sources)
    return first, single(target, partial, kernel.axes, inner=rows, combine=combine, sources=kernel.sources[-1:])


def _without_broadcasts(value: Expression) -> Expression:
    """Drop the indices along which an argument has a stride of zero. `flatten` would, once the tiles rely on them."""

    def element(read: Load) -> Expression:
        if not any(repeats := [same(stride, 0) for stride in read.buffer.strides or ()]):
            return read
        coordinates = tuple(ZERO if is_repeated else index for index, is_repeated in zip(read.indices, repeats))
        return select(read.mask, Load(read.buffer, coordinates), literal(0, read.dtype))

    return Rewriter(on_access=element)(value)


def _extent(variable: Variable) -> int:
    return variable.extent


def _dots(*values: Expression) -> list[Dot]:
    return [expression for expression in walk(values) if isinstance(expression, Dot)]


def _is_row(variable: Variable, inner: Iterable[Variable], dots: list[Dot]) -> bool:
    """Return whether just one operand of each product varies with `variable`, and that one with no inner axis."""
    for dot in dots:
        own = [operand for operand in dot.operands if variable in operand.variables]
        if len(own) != 1 or not own[0].variables.isdisjoint(inner):
            return False
    return True


def _is_beyond_tiles(read: Access, row: Variable, column: Variable) -> bool:
    """Return whether a product chooses from a table for each row or column, which spare lanes would overrun."""
    counted = [atom for index in read.indices for atom in index.terms if not isinstance(atom, Lookup)]
    return bool(_dots(read)) and any(not {row, column}.isdisjoint(variables_of(atom)) for atom in counted)


def _places(formula: _Formula, coordinates: Coordinates) -> dict[Variable, Index]:
    return {own.atom: index for own, index in zip(formula.coordinates, coordinates) if isinstance(own.atom, Variable)}


def _element(formula: _Formula, read: Load) -> Expression:
    return select(read.mask, Rewriter(_places(formula, read.coordinates))(formula.value), literal(0, read.dtype))


def _without_unused(kernels: list[Kernel], inlined: set[Buffer]) -> list[Kernel]:
    """Drop the maps that all their readers have inlined."""
    kept, read = [], set[Buffer]()
    for kernel in reversed(kernels):
        if (written := kernel.writes[0].buffer) in read or written not in inlined:
            kept.append(kernel)
            read.update(access.buffer for access in kernel.reads)
    return kept[::-1]
