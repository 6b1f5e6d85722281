"""Chooses the tiles of the direct template, and which of its operands goes into the panels."""

from __future__ import annotations

from dataclasses import replace

from tracejit.codegen.cpu.microkernel import tile_height
from tracejit.codegen.cpu.staging import backward_axes, is_read_in_place, largest
from tracejit.codegen.cpu.tiling import (
    ROWS_TO_STREAM,
    ProductTiling,
    TileLimits,
    Tiling,
    balanced,
    column_tilings,
    elapsed,
    even_tiles,
    has_symbolic_loops,
)
from tracejit.ir.arithmetic import left_matrix
from tracejit.ir.expressions import Rewriter, accesses
from tracejit.ir.index import Index, Variable, round_up, volume
from tracejit.ir.loops import Kernel, Product
from tracejit.ir.sizes import Size, maximum
from tracejit.ir.target import CpuTarget

_BLOCK = 272  # terms between visits to the sums
_FEW_ROWS, _MANY_WEIGHTS = 6, 1 << 18
_WIDE = 96  # registers' worth of columns
_MOST_EXCHANGED = 128  # rows

# Of a tile that is sized at run time: the fewest and most rows.
_PACKED_ROWS, _STAGED_ROWS = (48, 192), (96, 384)

# Cycles per element, for choosing tiles.
_STAGING_COST = 1.0
_LEFT_COST = 2.0  # which is often padded or transposed as well, and comes from another core's cache
_STREAMING_COST = 0.15


def _cached_bytes(target: CpuTarget) -> int:
    """Return how much of an operand the second-level cache can keep. Processors with AVX-512 have the larger ones."""
    return (384 if target.vector_bytes == 64 else 256) << 10


def oriented(kernel: Kernel) -> Kernel:
    """Return a product with its operands exchanged, if that spares transposing a large one for a few rows.

    The large one is then read as it lies. No bit of the result changes.
    """
    product = kernel.product
    assert product is not None
    if product.packed or product.symmetric or len(product.rows) != 1 or type((row := product.rows[0]).extent) is Size:
        return kernel
    others = [size for size in (product.column.extent, volume(product.depth)) if type(size) is not Size]
    is_transposed = any(read.offset.is_contiguous(product.depth[-1]) for read in largest(accesses([product.right])))
    if not is_transposed or row.extent > _MOST_EXCHANGED or any(size < 4 * row.extent for size in others):
        return kernel
    twins = {variable: Variable(variable.extent) for variable in (*product.batch, product.column, *product.depth)}
    exchanged = replace(
        product,
        rows=(product.column,),
        column=row,
        left_axes=tuple(twins.values()),
        left_index=tuple(map(Index.of, twins)),
        left=Rewriter({variable: Index.of(twin) for variable, twin in twins.items()})(product.right),
        right=left_matrix(product),
    )
    return replace(kernel, product=exchanged)


def panel_width(product: Product, target: CpuTarget) -> int:
    """Return how many columns a panel has.

    In 16 registers, four rows of three load less than six rows of two, which pays if it adds little padding.
    """
    dtype, columns = product.result.type.dtype, product.column.extent
    if type(columns) is Size and not product.packed:  # two vectors waste little of any number
        return 2 * target.lanes(dtype)
    if target.registers == 16 and not product.packed and columns >= _WIDE * target.lanes(dtype):
        return 3 * target.lanes(dtype)
    return target.panel_width(dtype, columns)


def choose_direct_tiles(product: Product, term: Variable | None, width: int, target: CpuTarget) -> ProductTiling:
    """Return the tiling with the least estimated time. The depth's blocks, which fix the rounding, never vary."""
    dtype, backwards = product.result.type.dtype, backward_axes(product)
    uncut = volume(product.depth[-len(backwards) :]) if backwards else 0
    depth = even_tiles(product.depth, maximum(_BLOCK, uncut), backwards)
    if has_symbolic_loops(product):
        return ProductTiling(*_tiles_at_run_time(product, volume(depth.locals), width, target), depth)
    blocks, length, all_rows = volume(depth.tiles), volume(product.depth), volume(product.rows)
    if product.packed and all_rows <= _FEW_ROWS and length * product.column.extent >= _MANY_WEIGHTS:
        # A panel to each task makes the weights one stream.
        return ProductTiling(even_tiles(product.rows, _FEW_ROWS), column_tilings(product.column, width)[0], depth)
    is_staged, cached = not is_read_in_place(product, term), _cached_bytes(target) / dtype.itemsize

    def time(tiles: ProductTiling, left: int) -> float:
        rows, columns = volume(tiles.rows.locals), round_up(volume(tiles.columns.locals), width)
        height = tile_height(target, dtype, width, rows)
        task = round_up(rows, height) * columns * length / (2 * target.lanes(dtype)) + rows * columns + 500
        task += left * blocks * (_LEFT_COST if is_staged else 2 * _STREAMING_COST)
        task += columns * length * (_STREAMING_COST + _STAGING_COST * (not product.packed))
        kept = left * is_staged, columns * volume(depth.locals), rows * columns * (blocks > 1) / 2
        tasks = volume([*product.batch, *tiles.rows.tiles, *tiles.columns.tiles])
        threads = target.threads * (1 + product.symmetric)  # half of a symmetric product's tasks are empty
        tail = 0.3 if is_staged else 1.0  # small tiles copy worse than this estimate says
        return elapsed(tasks, task, threads, tail) * max(1.0, max(kept) / cached)

    sizes = [size << power for power in range(10) for size in (6, 8, 9)]
    multiples = dict.fromkeys(product.rows[-1:], tile_height(target, dtype, width, max(all_rows, 1024)))
    columns, candidates = column_tilings(product.column, width), []
    for rows in {volume(t.locals): t for t in (even_tiles(product.rows, size, multiples) for size in sizes)}.values():
        left = volume(box.local for box in ProductTiling(rows, columns[0], depth).boxes(product))
        candidates += [(ProductTiling(rows, share, depth), left) for share in columns]
    return min(candidates, key=lambda candidate: time(*candidate))[0]


def _tiles_at_run_time(product: Product, block: int, width: int, target: CpuTarget) -> tuple[Tiling, Tiling]:
    """Return tiles of rows and columns for symbolic extents. Staging the right operand takes more rows to repay."""
    dtype, rows = product.result.type.dtype, volume(product.rows)
    height, lanes = tile_height(target, dtype, width, rows), target.lanes(dtype)
    block = _BLOCK if type(block) is Size else max(block, _BLOCK // 4)
    most_panels = max(_cached_bytes(target) // (block * width * dtype.itemsize), 1)
    limits = TileLimits(*(_PACKED_ROWS if product.packed else _STAGED_ROWS), most_panels)
    cycles = volume([*product.batch, product.column, *product.depth]) * (rows + ROWS_TO_STREAM) // (2 * lanes)
    multiples = {product.rows[0]: height} if len(product.rows) == 1 else {}

    def cut(points: int) -> Tiling:
        return even_tiles(product.rows, points, multiples, overhang=True)

    return balanced(product, rows, cut, width, limits, cycles, target.threads)
