"""Gives each temporary a layout, and packs the right operand of products.

A product writes its columns innermost, which for a convolution is channels-last. Every other kernel
follows the largest buffer that it reads, so that wish spreads through maps, pools and reductions.
Conversions happen inside the loads and stores at the program's edges.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir.arithmetic import (
    WARPGROUP_LINE,
    Arithmetic,
    arithmetic,
    constant_weights,
    contiguous_last,
    left_matrix,
    multiplications,
    packs_by_depth,
    rejoined,
    rounded_to_tf32,
    split,
)
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import (
    Access,
    Buffer,
    Expression,
    Load,
    Rewriter,
    Role,
    accesses,
    every,
    literal,
    select,
    within,
)
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import (
    Index,
    Quotient,
    Remainder,
    Variable,
    ceil_divide,
    dense_strides,
    position,
    round_up,
    unravel,
    volume,
)
from tracejit.ir.locality import contiguous_axis, rough_stride
from tracejit.ir.loops import Kernel, Product, Statement, Step, single
from tracejit.ir.size_classes import all_at_least
from tracejit.ir.sizes import Size, same
from tracejit.ir.target import CpuTarget, CudaTarget, Target
from tracejit.passes.kernels.narrow_operands import in_words
from tracejit.passes.kernels.temporaries import element_of_temporary, packing_sources, temporary

_ROWS_WORTH_PACKING = 1024
_WORTH_MIRRORING = 96  # rows, and terms of each sum
_MOST_REPEATS = 4  # of each element of packed weights. More, and they are only the scales of groups
_ROWS_WORTH_WGMMA = 512
_WORTH_A_LAUNCH = 1 << 27  # multiply-adds
_POINTS_WORTH_REARRANGING = 1 << 18
_LEAST_REUSE = 16
_MOST_REARRANGED = 4


def assign_layouts(kernels: list[Kernel]) -> None:
    products = [kernel.product for kernel in kernels if kernel.product]
    operands = accesses(operand for product in products for operand in (product.left, product.right))
    merged = {read.buffer: pair for read in operands if (pair := _merged_axes(read))}
    for kernel in kernels:
        for target in kernel.writes:
            if target.buffer.strides is None:
                order, pair = _axis_order(kernel, target.indices), merged.get(target.buffer)
                if pair and pair[1] == order[-1]:
                    order = [*[axis for axis in order if axis not in pair], *pair]
                target.buffer.strides = dense_strides(target.buffer.type.shape, order)


def _merged_axes(read: Access) -> tuple[int, int] | None:
    """Return two axes that a read walks as one, as it does attention's heads. Side by side, they need no division."""
    atoms = [index.atom for index in read.indices]
    for inner, atom in enumerate(atoms):
        if isinstance(atom, Remainder) and (outer := Quotient(atom.numerator, atom.divisor)) in atoms:
            return atoms.index(outer), inner
    return None


@choice
def _axis_order(kernel: Kernel, coordinates: Sequence[Index]) -> list[int]:
    order = list(range(len(coordinates)))
    if chain := kernel.chain:
        return sorted(order, key=lambda axis: chain.feature in coordinates[axis].variables)
    if product := kernel.product:
        across = [a for a, index in zip(kernel.axes, product.coordinates) if product.column in index.variables]
        return sorted(order, key=lambda axis: not coordinates[axis].variables.isdisjoint(across))
    # Sizes are compared only among reads that could be the largest, and that disagree.
    spans = {read.variables for read in kernel.reads}
    reads = [read for read in kernel.reads if not any(read.variables < other for other in spans)]
    orders = {read: _order_like(read.offset, coordinates) for read in reads}
    if len({*map(tuple, orders.values())}) < 2:
        return next(iter(orders.values()), order)
    return orders[max(reads, key=lambda read: (volume(read.variables), read.buffer.type.size))]


def _order_like(leader: Index, coordinates: Sequence[Index]) -> list[int]:
    """Return the order of a result's axes in which it follows the access at the offset `leader`."""
    order = list(range(len(coordinates)))
    strides = [min((rough_stride(leader, v) for v in index.variables), default=0) for index in coordinates]
    followers = iter(sorted((axis for axis in order if strides[axis]), key=lambda axis: -strides[axis]))
    return [next(followers) if strides[axis] else axis for axis in order]


def pack_operands(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Add kernels that pack the right operands of products.

    Products stage their operands tile by tile. This lays the right one out in advance where that pays: once and for all
    if it is constant, and once a call if many tiles would each have to transpose it.
    """
    result = []
    for kernel in kernels:
        if kernel.product and isinstance(target, CpuTarget):
            kernel = in_words(replace(kernel, product=_with_symmetry(kernel.product)), target)
        if product := kernel.product:
            if isinstance(target, CpuTarget) and (weights := _narrow_weights(product)):
                result += _packed(kernel, weights, target)
                continue
            reads = accesses([product.right])
            constant = type(product.column.extent) is not Size and all(x.buffer.role is Role.CONSTANT for x in reads)
            # A GPU's tiles may lie either way round, so a long contiguous run of the depth serves it too.
            runs = [v for v in product.depth if v.extent >= 16] if isinstance(target, CudaTarget) else []
            scattered = any(
                read.offset.stride(product.column) not in (0, 1) and 1 not in map(read.offset.stride, runs)
                for read in reads
            )
            if isinstance(target, CudaTarget) and packs_by_depth(product, target):
                is_reused = volume(product.rows) >= _ROWS_WORTH_WGMMA and multiplications(product) >= _WORTH_A_LAUNCH
                result += _packed_by_depth(kernel, target) if constant or is_reused else [kernel]
                continue
            if constant or (scattered and _has_rows_worth_packing(product)):
                result += _packed(kernel, product.right, target)
                continue
        result += [kernel] if product or kernel.chain else _with_rearranged_reads(kernel)
    return result


def _with_symmetry(product: Product) -> Product:
    """Mark a matrix times its own transpose, unless it is too small to repay mirroring half of the result."""
    column, sizes = product.column, (product.column.extent, volume(product.depth))
    if len(product.rows) != 1 or not same(product.rows[0].extent, column.extent):
        return product
    is_mirrored = Rewriter({product.rows[0]: Index.of(column)})(left_matrix(product)) is product.right
    return replace(product, symmetric=is_mirrored and all(type(x) is Size or x >= _WORTH_MIRRORING for x in sizes))


def _narrow_weights(product: Product) -> Expression | None:
    """Return the constant that the right operand widens. Packed in its place, it stays as small as it was."""
    weights = constant_weights(product.right, product.column, product.depth)
    size = volume([product.column, *product.depth])
    if weights is None or type(size) is Size or weights.dtype.itemsize >= product.right.dtype.itemsize:
        return None
    return weights if _MOST_REPEATS * weights.buffer.type.size >= size else None


@choice
def _has_rows_worth_packing(product: Product) -> bool:
    """Return whether packing pays on each call. The width of a panel needs a constant number of columns.

    Words are quicker to transpose as they are staged than their terms are one by one.
    """
    return (
        not product.in_words and type(product.column.extent) is not Size and volume(product.rows) >= _ROWS_WORTH_PACKING
    )


@choice
def _with_rearranged_reads(kernel: Kernel) -> list[Kernel]:
    """Add kernels that copy, with the lanes' axis innermost, what the lanes would gather again and again."""
    loops, axis = kernel.axes + kernel.inner, contiguous_axis(kernel)
    if axis is None:
        return [kernel]
    written = {access.buffer for access in kernel.writes}
    gathered = [
        read
        for read in kernel.reads
        if read.buffer not in written and not read.offset.lookups() and not read.variables.issuperset(loops)
        if read.offset.stride(axis) not in (-1, 0, 1)
        if all_at_least((volume(set(loops) - read.variables), _LEAST_REUSE), (volume(loops), _POINTS_WORTH_REARRANGING))
    ]
    copies: dict[Expression, Load] = {}
    kernels = []
    for read in gathered[:_MOST_REARRANGED]:
        axes = [*[v for v in loops if v in read.variables and v is not axis], axis]
        # Long rows start on cache lines.
        is_long = type(axis.extent) is Size or axis.extent > 64
        shape = (*[v.extent for v in axes[:-1]], round_up(axis.extent, 16) if is_long else axis.extent)
        copies[read] = temporary(shape, read.dtype)((*map(Index.of, axes),))
        kernels.append(single(copies[read], read, axes, sources=packing_sources(kernel)))
    return [*kernels, kernel.rewritten(Rewriter(on_access=lambda read: copies.get(read, read))) if copies else kernel]


def _packed(kernel: Kernel, part: Expression, target: Target) -> list[Kernel]:
    """Lay out the right operand, or a `part` of it, in panels. Whole words stay together."""
    product = kernel.product
    assert product is not None
    width, column = target.panel_width(product.result.type.dtype, product.column.extent), Index.of(product.column)
    batch = [variable for variable in product.batch if variable in part.variables]
    panel, lane = Variable(ceil_divide(product.column.extent, width)), Variable(width)
    axes = [*batch, panel, *product.depth]
    axes.insert(len(axes) - (product.in_words and part is product.right), lane)
    value = Rewriter({product.column: Index.of(panel) * width + Index.of(lane)})(part)
    place = element_of_temporary(axes, part.dtype)
    pack = single(
        place, value, [variable for variable in axes if not same(variable.extent, 1)], sources=packing_sources(kernel)
    )
    packed = Rewriter({panel: column // width, lane: column % width})(place)
    right = Rewriter(replacing={part: packed})(product.right)
    return [pack, replace(kernel, product=replace(product, right=right, packed=True))]


def _packed_by_depth(kernel: Kernel, target: CudaTarget) -> list[Kernel]:
    """Lay the right operand out as [..., column, flattened depth], in TF32 or as its two parts, with zeros after it."""
    product = kernel.product
    assert product is not None
    depth, dtype = contiguous_last(product.depth, left_matrix(product), product.right), product.right.dtype
    used = product.right.variables.union(*[limit.variables for limit in kernel.dynamic_bounds.values()])
    outer = [*[variable for variable in product.batch if variable in used], product.column]
    shape = (*[variable.extent for variable in outer], round_up(volume(depth), WARPGROUP_LINE // dtype.itemsize))
    present = [within(limit - Index.of(v) - 1, max(limit.high, 1)) for v, limit in kernel.dynamic_bounds.items()]
    value, axes, along = select(every(present), product.right, literal(0, dtype)), depth, position(depth)
    if shape[-1] > volume(depth):
        axes = [Variable(shape[-1])]
        along = Index.of(axes[0])
        value = Rewriter(dict(zip(depth, unravel(along % volume(depth), [v.extent for v in depth]))))(value)
        value = select(within(along, volume(depth)), value, literal(0, dtype))
    parts = split(value) if arithmetic(product, target) is Arithmetic.SPLIT else (rounded_to_tf32(value),)
    buffers = [Buffer(ArrayType(shape, dtype), strides=dense_strides(shape)) for _ in parts]
    stores = [Statement(Load(buffer, (*map(Index.of, outer), along)), part) for buffer, part in zip(buffers, parts)]
    pack = Kernel((*outer, *axes), (), (Step(False, tuple(stores)),), packing_sources(kernel))
    loads = [Load(buffer, (*map(Index.of, outer), position(depth))) for buffer in buffers]
    right = rejoined(*loads) if loads[1:] else loads[0]
    return [pack, replace(kernel, product=replace(product, depth=tuple(depth), right=right, packed=True))]
