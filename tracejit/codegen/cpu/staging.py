"""What every template for products does around its arithmetic: copy a tile of each operand in, and the sums out.

Padding, a change of layout and any fused prologue happen in the copy, once per element rather than once per window.
The copies and the epilogue are ordinary loop nests.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tracejit.codegen.cpu.dots import joined_terms
from tracejit.codegen.cpu.lanes import transposing_axis
from tracejit.codegen.cpu.microkernel import poll_if_long
from tracejit.codegen.cpu.nest import LoopNest
from tracejit.codegen.cpu.nominal import nominal, nominal_volume, with_nominal_sizes
from tracejit.codegen.cpu.prefetch import Prefetcher
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import ProductTiling, is_symbolic, odd_multiple
from tracejit.codegen.vectors import Vector
from tracejit.ir.expressions import TRUE, Access, Buffer, Expression, Read, Rewriter, Role, accesses, literal
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, position, volume, weighted_sum
from tracejit.ir.locality import PRODUCTS_PER_ADDITION, coalesced, contiguous_axis, in_memory_order
from tracejit.ir.loops import Kernel, Product, single
from tracejit.ir.sizes import Size, exact_quotient, lowest, same

_COLUMNS_WORTH_TRANSPOSING = 64
_ALIASING_BYTES = 256  # a pitch that is a multiple of this would use few of the cache's sets
_FAR_ALIASING_BYTES = 1024  # and of this, too few to hold a line for each term of a block


def backward_axes(product: Product) -> dict[Variable, int]:
    """Return the axes that run backwards through the left operand.

    Each with its extent, since it must stay whole: a ragged block would start before the left operand does.
    """
    return {v: v.extent for v in product.depth if any(index.terms.get(v, 0) < 0 for index in product.left_index)}


def is_read_in_place(product: Product, term: Variable | None) -> bool:
    """Return whether the register tile can read the left operand where it lies, as quickly as a copy."""
    left, words = product.left, term.extent if term else 1
    if not isinstance(left, Read) or left.mask is not TRUE or (term and not left.offset.is_contiguous(term)):
        return False
    for axis, index in zip(product.left_axes, product.left_index):
        if (stride := left.offset.stride(axis)) is None or exact_quotient(stride, words) is None:
            return False
        is_aliasing = type(stride) is Size or (stride and stride * left.dtype.itemsize % _FAR_ALIASING_BYTES == 0)
        if is_aliasing and not index.variables.isdisjoint(product.depth):
            return False
    return True


def largest(candidates: list[Access]) -> list[Access]:
    """Return the candidate that covers the most elements, if there is any."""
    return sorted(candidates, key=lambda access: -nominal_volume(access.variables))[:1]


def scratch(scope: CpuScope, dtype: np.dtype, count: int, role: Role = Role.TEMPORARY) -> Buffer:
    buffer = Buffer(ArrayType((count,), dtype), role)
    scope.pointers[buffer] = scope.scratch.take(dtype, count)
    return buffer


def run_nest(scope: CpuScope, kernel: Kernel) -> None:
    """Emit a map over a tile, with its loops in the order that suits memory."""
    kernel = replace(kernel, axes=tuple(variable for variable in kernel.axes if not same(variable.extent, 1)))
    model, originals = with_nominal_sizes(kernel)
    if model is kernel:
        kernel = coalesced(replace(kernel, axes=in_memory_order(kernel, kernel.axes)))
        axis = contiguous_axis(kernel)
    else:
        model = replace(model, axes=in_memory_order(model, model.axes))
        kernel = replace(kernel, axes=tuple(originals[variable] for variable in model.axes))
        axis = (found := contiguous_axis(model)) and originals[found]
    # A block is transposed in registers as it is read, so the lanes follow the store.
    along = next((v for v in kernel.axes if kernel.writes[0].offset.is_contiguous(v)), None)
    if transposing_axis(kernel, along) and not any(along in end.variables for end in kernel.dynamic_bounds.values()):
        axis = along
    LoopNest(kernel, axis, scope.target, in_tile=True).emit(scope.nested())


def _clear(scope: CpuScope, buffer: Buffer, dynamic_bounds: Mapping[Variable, Index]) -> None:
    """Zero the buffer if any of the loops that fill it is going to stop early."""
    if dynamic_bounds:
        short = [scope.first(limit) < variable.extent for variable, limit in dynamic_bounds.items()]
        with scope.builder.if_then(reduce(operator.or_, short).value):
            element = Variable(buffer.type.size)
            run_nest(scope, single(Read(buffer, Index.of(element), TRUE), literal(0, buffer.type.dtype), [element]))


def viewed(scope: CpuScope, buffer: Buffer, dtype: np.dtype, start: Vector | int = 0) -> Buffer:
    """Return the same memory, from one of its elements on, as elements of any dtype."""
    view = Buffer(ArrayType((buffer.type.size * buffer.type.dtype.itemsize // dtype.itemsize,), dtype))
    scope.pointers[view] = replace(scope.pointers[buffer] + start, dtype=dtype)
    return view


def _copy_words(
    scope: CpuScope,
    place: Read,
    value: Expression,
    term: Variable,
    axes: Sequence[Variable],
    bounds: Mapping[Variable, Index],
) -> None:
    """Store at each `place` the word whose parts are `value` at each `term`."""
    runs = [read.offset for read in largest(accesses([value])) if read.offset.is_contiguous(term)]
    along = next((v for v in axes for offset in runs if same(offset.terms.get(v, 0), term.extent)), None)
    if along is None:
        run_nest(scope, single(place, joined_terms(value, term, place.dtype), axes, dynamic_bounds=bounds))
        return
    # The source has whole words already, so they are copied as they lie, and then transposed if they must be.
    others, words = [variable for variable in axes if variable is not along], place
    if not place.offset.is_contiguous(along):
        pitch = odd_multiple(along.extent, 16)
        words = Read(
            scratch(scope, place.dtype, volume(others) * pitch), position(others) * pitch + Index.of(along), TRUE
        )
    merged = Variable(along.extent * term.extent)
    rewrite = Rewriter({along: Index.of(merged) // term.extent, term: Index.of(merged) % term.extent})
    narrow = Read(viewed(scope, words.buffer, value.dtype), words.offset * term.extent + Index.of(term), TRUE)
    ends = {merged if v is along else v: limit * (term.extent if v is along else 1) for v, limit in bounds.items()}
    run_nest(scope, single(rewrite(narrow), rewrite(value), [*others, merged], dynamic_bounds=ends))
    if words is not place:
        run_nest(scope, single(place, words, axes, dynamic_bounds=bounds))


class Stager:
    def __init__(
        self, kernel: Kernel, tiles: ProductTiling, width: int, term: Variable | None = None, in_place: bool = False
    ) -> None:
        """Plan the copies, which leave out the left operand's if it may be read `in_place`.

        With a `term`, the product is one of words, through whose parts that counts.
        """
        assert kernel.product is not None
        self._kernel, self._product, self._dtype = kernel, kernel.product, kernel.product.result.type.dtype
        self._term, self._at_first_term = term, Rewriter({term: ZERO} if term else {})
        self.reads_panels = self._product.packed and isinstance(self._product.right, Read)  # with no need of a copy
        self.reads_in_place = in_place and is_read_in_place(self._product, term)
        self._tiles, self._width, self.boxes = tiles, width, tiles.boxes(kernel.product)
        self._rows, self._columns, self._depth = tiles
        starts = [box.start + Index.of(box.local) for box in self.boxes]
        self._left = Rewriter(dict(zip(self._product.left_axes, starts)))(self._product.left)
        (self.column,) = self._columns.locals
        self.panel = Variable(ceil_divide(self.column.extent, width))
        self.task_axes = [*self._product.batch, *self._rows.tiles, *self._columns.tiles]
        self.left_bounds = {
            box.local: box.start * -1 + axis.extent
            for axis, box in zip(self._product.left_axes, self.boxes)
            if lowest(axis.extent - box.start.high - box.local.extent) < 0
        }

    def poll(self, scope: CpuScope) -> None:
        """Poll for signals before each block of the depth, if the task is a long one."""
        block = volume([*self._rows.locals, self.column, *self._depth.locals]) // PRODUCTS_PER_ADDITION
        block += volume(box.local for box in self.boxes) + volume([self.column, *self._depth.locals])  # staging
        poll_if_long(scope, block, volume(self._depth.tiles))

    def left(self, scope: CpuScope, channel: Variable | None = None) -> Read:
        """Stage the left operand's tile, and return it in terms of the boxes.

        It keeps the source's own axis order if it can, which makes staging a contiguous copy.
        A caller that reads whole vectors along a `channel` gets that innermost, and zeros beyond ragged ends.
        """
        boxes, order = self.boxes, [box.local for box in self.boxes]
        for leader in largest(accesses([left := self._at_first_term(self._left)])):
            model, originals = with_nominal_sizes(single(leader, left, order))
            order = [originals[variable] for variable in in_memory_order(model, model.axes)]
        order.sort(key=lambda variable: not same(variable.extent, 1))
        # The register tile wants either its terms or its rows side by side. A wide tile can afford to see to that.
        is_wide = nominal(self.column.extent) >= _COLUMNS_WORTH_TRANSPOSING
        inward = {channel} if channel else set(self._depth.locals * is_wide)
        inner = {box.local for box in boxes if not inward.isdisjoint(box.inside.variables)}
        # Rows of a symbolic extent are read more slowly side by side than after a transposition.
        rows = [] if channel or is_symbolic(self._rows.locals) else self._rows.locals[-1:]
        beside = {box.local for box in boxes if box.inside.variables.intersection(rows)}
        wanted = order if order[-1] in inner | beside else sorted(order, key=inner.__contains__)
        # A copy can transpose in registers only if its source has no masks. Otherwise that takes a second one.
        first = wanted if all(read.operands == (TRUE,) for read in accesses([self._left])) else order
        place = self._laid_out(scope, first)
        if channel:
            _clear(scope, place.buffer, self.left_bounds)
        self._copy(scope, place, self._left, first, self.left_bounds)
        if first != wanted:
            source, place = place, self._laid_out(scope, wanted)
            run_nest(scope, single(place, source, wanted))
        return place

    def left_in_place(self, scope: CpuScope) -> Read:
        """Return the left operand's tile where it lies, in terms of the boxes."""
        left = self._at_first_term(self._left)
        inside = Index(0, {box.local: left.offset.terms.get(box.local, 0) for box in self.boxes})
        view = viewed(scope, left.buffer, self._dtype, scope.first(left.offset - inside))
        return Read(view, inside // self._term.extent if self._term else inside, TRUE)

    def _copy(
        self,
        scope: CpuScope,
        place: Read,
        value: Expression,
        axes: Sequence[Variable],
        bounds: Mapping[Variable, Index],
    ) -> None:
        if self._term and value.dtype != place.dtype:
            _copy_words(scope, place, value, self._term, axes, bounds)
        else:
            run_nest(scope, single(place, value, axes, dynamic_bounds=bounds))

    def windows(self, image: Read) -> Read:
        """Return what `left` staged, in terms of the tile's rows and depth."""
        return Rewriter({box.local: box.inside for box in self.boxes})(image)

    def depth_counts(self, scope: CpuScope) -> dict[Variable, Vector | int]:
        """Return, for each variable of the depth, its loop in this block and how many terms that has."""
        depth, counts = self._depth, {}
        for variable in self._product.depth:
            local, limit = depth.local(variable) or Variable(1), self._kernel.dynamic_bounds.get(variable)
            counts[local] = scope.count(local, depth.dynamic_bounds.get(local), limit and limit - depth.start(variable))
        return counts

    def _laid_out(self, scope: CpuScope, order: Sequence[Variable]) -> Read:
        strides, size = dict[Variable, int](), 1
        for variable in reversed(order):
            if type(size) is not Size:
                size += 16 * (size * self._dtype.itemsize % _ALIASING_BYTES == 0)
            elif all(type(stride) is int and stride < 16 for stride in strides.values()):  # none inside it is padded
                size = odd_multiple(size, 16)
            strides[variable], size = size, size * variable.extent
        return Read(scratch(scope, self._dtype, size), weighted_sum(map(Index.of, strides), strides.values()), TRUE)

    def right(self, scope: CpuScope, padded: Sequence[Variable] = ()) -> Read:
        """Return where the panels start, in terms of the panel and the depth.

        Beyond the ends of `padded` they hold zeros.
        """
        ragged = {variable: limit for variable, limit in self._depth.dynamic_bounds.items() if variable in padded}
        if not self.reads_panels or ragged:
            return self.staged_panels(scope, self._product.right, self._depth.locals, ragged)
        return self.packed_panels(scope, self._product.right)

    def packed_panels(self, scope: CpuScope, weights: Expression) -> Read:
        """Return where the panels of a packed buffer start."""
        start = self._at_first_term(self._in_panels(weights, ZERO))
        if self._term:
            return Read(viewed(scope, start.buffer, self._dtype), start.offset // self._term.extent, TRUE)
        return start

    def _in_panels(self, value: Expression, lane: Index) -> Expression:
        """Return a part of the right operand in terms of the panel and the block's depth."""
        column = self._columns.start(self._product.column) + Index.of(self.panel) * self._width + lane
        return Rewriter(self._depth.mapping | {self._product.column: column})(value)

    def staged_panels(
        self, scope: CpuScope, value: Expression, depth: Sequence[Variable], cleared: Mapping[Variable, Index]
    ) -> Read:
        """Copy a part of the right operand that varies with this much `depth`, and return where panels start."""
        column, width, dtype = self._product.column, self._width, self._dtype if self._term else value.dtype
        pitch = odd_multiple(volume(depth), 1) * width
        buffer = scratch(scope, dtype, self.panel.extent * pitch)
        _clear(scope, buffer, cleared)
        line = Index.of(self.panel) * pitch + position(depth) * width
        # Whole panels first, then the ragged one. Its spare lanes are zeroed, lest they hold slow subnormals.
        whole, rest = divmod(column.extent, width)
        ahead = self._columns.start(column) // width * -1 + whole
        last = Variable(width if type(rest) is Size else rest)

        def stage(value: Expression, lane: Variable, mapping: dict[Variable, Index], *loops: Variable) -> None:
            place = Read(buffer, line.substitute(mapping) + Index.of(lane), TRUE)
            bounds = dict(self._depth.dynamic_bounds if depth else {})
            bounds |= {variable: ahead for variable in loops if lowest(ahead.low - variable.extent) < 0}
            if lane is last and type(rest) is Size:
                bounds[lane] = Index(rest)
            value = Rewriter(mapping)(self._in_panels(value, Index.of(lane)))
            self._copy(scope, place, value, [*loops, *depth, lane], bounds)

        if not same(whole, 0):
            with scope.builder.if_then((scope.first(ahead) > 0).value):
                stage(value, Variable(width), {}, self.panel)
        if not same(rest, 0):
            with scope.builder.if_then((scope.first(ahead) < self.panels(scope)).value):
                stage(literal(0, dtype), Variable(width), {self.panel: ahead})
                stage(value, last, {self.panel: ahead})
        return Read(buffer, line, TRUE)

    def panels(self, scope: CpuScope) -> Vector | int:
        """Return how many panels this task has."""
        limit = self._columns.dynamic_bounds.get(self.column)
        return scope.count(self.panel, limit and (limit + self._width - 1) // self._width)

    def _span(self, lane: Variable | None) -> tuple[Variable, dict[Variable, Index], dict[Variable, Index]]:
        """Return the loop over the task's columns, or with a `lane` one panel's, and its mapping and dynamic bounds."""
        if lane is None:
            return self.column, self._tiles.mapping, self._rows.dynamic_bounds | self._columns.dynamic_bounds
        column, dynamic_bounds = self._product.column, dict(self._rows.dynamic_bounds)
        start = self._columns.start(column) + Index.of(self.panel) * self._width
        if exact_quotient(column.extent, self._width) is None:
            dynamic_bounds[lane] = start * -1 + column.extent
        return lane, self._tiles.mapping | {column: start + Index.of(lane)}, dynamic_bounds

    def epilogue(self, scope: CpuScope, total: Read, lane: Variable | None = None) -> None:
        """Emit the epilogue.

        `total` is the sum, in terms of the tile's rows and of its column or a `lane` of the current panel.
        """
        column, mapping, dynamic_bounds = self._span(lane)
        self.finish(scope, total, mapping, [*self._rows.locals, column], dynamic_bounds)

    def finish(
        self,
        scope: CpuScope,
        total: Read,
        mapping: Mapping[Variable, Index],
        axes: Sequence[Variable],
        bounds: Mapping[Variable, Index],
    ) -> None:
        """Emit the epilogue over any loops, in terms of which `mapping` gives the product's rows and column."""

        def found(read: Read) -> Expression:
            return total if read.buffer is self._product.result else read

        tiled = replace(self._kernel, product=None, dynamic_bounds={}).rewritten(Rewriter(mapping, found))
        run_nest(scope, replace(tiled, axes=tuple(axes), dynamic_bounds=bounds))

    def epilogue_arrays(self) -> list[Access]:
        """Return what the epilogue reads or writes element by element."""
        points = nominal_volume([*self._product.rows, self._product.column])
        touched = accesses(root for statement in self._kernel.statements for root in statement[:2])
        return [a for a in touched if a.buffer.role is not Role.LOCAL and nominal_volume(a.variables) >= points]

    def for_epilogue(
        self, scope: CpuScope, iterations: int, last: Vector, lane: Variable | None = None
    ) -> list[Prefetcher]:
        """Return prefetchers for the epilogue's arrays.

        They do nothing unless this block is the `last`.
        """
        column, mapping, _ = self._span(lane)
        variables, rewrite = [*self._rows.locals, column], Rewriter(mapping)
        return [
            Prefetcher(scope, rewrite(access), variables, iterations, last) for access in self.epilogue_arrays()[:3]
        ]

    def for_next_block(self, scope: CpuScope, block: Vector, iterations: int) -> list[Prefetcher]:
        """Return prefetchers for what the next block stages. It may be the next task's first."""
        product, depth = self._product, self._depth
        first = scope.first(position(self.task_axes) * volume(depth.tiles))
        ahead = scope.enter([*self.task_axes, *depth.tiles], first + block + 1)
        regions = [] if self.reads_in_place else [(self._left, [box.local for box in self.boxes])]
        if not product.packed:
            regions.append((Rewriter(self._tiles.mapping)(product.right), [*depth.locals, self.column]))
        elif not self.reads_panels:
            lane = Variable(self._width)
            regions.append((self._in_panels(product.right, Index.of(lane)), [self.panel, *depth.locals, lane]))
        return [
            Prefetcher(ahead, self._at_first_term(read), variables, iterations)
            for operand, variables in regions
            for read in largest(accesses([operand]))
        ]
