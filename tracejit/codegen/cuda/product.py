"""The template for matmul and for convolution in all three modes, as an implicit matrix product.

A block owns a tile of the result. It walks the depth with several tiles of each operand in flight to shared
memory, and then runs the epilogue on the sums in its registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.codegen.cuda import instructions, tensor_cores
from tracejit.codegen.cuda.engines import Engine, FmaEngine, TensorEngine, Tiles
from tracejit.codegen.cuda.operands import Matrix, Operand, digits
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.vectors import Vector, intrinsic, joined, loop
from tracejit.ir.dtypes import is_half
from tracejit.ir.index import Index, Variable, ceil_divide, round_up, volume
from tracejit.ir.loops import Buffer, Expression, Kernel, Product, Rewriter, accesses, evaluated, widened
from tracejit.ir.target import CudaTarget

_TENSOR_TILES = [
    Tiles(128, 128, 32, 2, 4, 3, True),
    Tiles(128, 64, 32, 2, 2, 3, True),
    Tiles(64, 64, 32, 2, 2, 4, True),
    Tiles(128, 32, 32, 4, 1, 3, True),
    Tiles(32, 32, 32, 2, 2, 4, True),
]
_FMA_TILES = [
    Tiles(128, 128, 16, 16, 16, 3, False),
    Tiles(128, 64, 16, 16, 16, 3, False),
    Tiles(64, 64, 16, 16, 16, 3, False),
    Tiles(128, 32, 16, 16, 8, 3, False),
    Tiles(32, 32, 16, 8, 8, 3, False),
]
_MOST_SUMS_BYTES = 256  # for one thread
_STAGING_COST = 40  # of an element, in multiply-adds


def ranked_tiles(product: Product, target: CudaTarget) -> list[Tiles]:
    """Return the configurations that fit the card, the most promising first."""
    itemsize, half = product.result.type.dtype.itemsize, is_half(product.left.dtype)
    tensor = (half or (product.precision == "fast" and itemsize == 4)) and target.capability >= (8, 0)

    def fits(tiles: Tiles) -> bool:
        staged = tiles.stages * (tiles.rows + tiles.columns + 16) * (tiles.depth + 4) * itemsize
        return (
            staged <= target.shared_bytes and tiles.rows * tiles.columns * itemsize <= _MOST_SUMS_BYTES * tiles.threads
        )

    def time(tiles: Tiles) -> float:
        blocks = ceil_divide(volume(product.rows), tiles.rows) * ceil_divide(product.column.extent, tiles.columns)
        waves = ceil_divide(blocks * volume(product.batch), target.multiprocessors)
        return waves * (tiles.rows * tiles.columns + _STAGING_COST * (tiles.rows + tiles.columns))

    ranked = sorted(filter(fits, _TENSOR_TILES if tensor else _FMA_TILES), key=time)
    # The same memory holds 16-bit operands twice as deep.
    return [t._replace(depth=2 * t.depth) if tensor and half and volume(product.depth) > t.depth else t for t in ranked]


def _contiguous_last(variables: Sequence[Variable], *operands: Expression) -> list[Variable]:
    """Return the variables with the contiguous one last.

    The order of a flattened axis is free, so the variable that memory runs along goes innermost.
    """

    def merit(variable: Variable) -> list[bool]:
        strides = [[read.offset.stride(variable) for read in accesses([operand])] for operand in operands]
        return [variable.extent >= 8 and 1 in found for found in strides]

    return sorted(variables, key=merit)


class ProductTemplate:
    def __init__(self, kernel: Kernel, tiles: Tiles, target: CudaTarget, aligned: frozenset[Buffer]) -> None:
        product = kernel.product
        assert product is not None
        self._kernel, self._product, self._tiles = kernel, product, tiles
        self._asynchronous = target.capability >= (8, 0)
        left = Rewriter(dict(zip(product.left_axes, product.left_index)))(product.left)
        self._rows, depth = _contiguous_last(product.rows, left), _contiguous_last(product.depth, left, product.right)
        self._depth = depth
        columns = product.column.extent
        readable = round_up(columns, target.panel_width(left.dtype, columns)) if product.packed else columns
        left, right = (left, product.right) if tiles.tensor else (widened(left), widened(product.right))
        matrices = (
            Matrix(left, self._rows, volume(self._rows), depth, kernel.dynamic_bounds),
            Matrix(right, [product.column], readable, depth, kernel.dynamic_bounds),
        )
        self._operands = [Operand(m, size, tiles.depth, aligned) for m, size in zip(matrices, tiles)]
        self._grid = [*product.batch, *[operand.tile for operand in self._operands]]
        self.blocks, self.threads = volume(self._grid), tiles.threads

    def emit(self, scope: CudaScope) -> None:
        builder, tiles, operands = scope.builder, self._tiles, self._operands
        scope = scope.enter(self._grid, scope.block)
        rings = [scope.shared.take(operand.dtype, operand.elements * tiles.stages) for operand in operands]
        engine = (TensorEngine if tiles.tensor else FmaEngine)(scope, tiles, *operands)
        # A limit on the outermost variable of the depth ends the walk early. Others are only masks.
        outermost, blocks = self._depth[0], operands[0].block
        limit = self._kernel.dynamic_bounds.get(outermost)
        count = scope.count(blocks, limit and (limit * volume(self._depth[1:]) + tiles.depth - 1) // tiles.depth)

        def slots(block: Vector) -> list:
            stage = block.like(builder.urem(block.value, block.constant(tiles.stages).value))
            return [ring + stage * operand.elements for ring, operand in zip(rings, operands)]

        def fetch(block: Vector) -> None:
            with builder.if_then((block < count).value):
                for operand, slot in zip(operands, slots(block)):
                    operand.stage(scope.bind(operand.block, block), slot, tiles.threads, self._asynchronous)
            if self._asynchronous:
                tensor_cores.commit_copies(builder)  # even an empty group, so that the waits below can count

        with loop(builder, scope.number(0), tiles.stages - 1) as block:
            fetch(block)
        with loop(builder, scope.number(0), count) as block:
            if self._asynchronous:
                tensor_cores.wait_for_copies(builder, leaving=tiles.stages - 2)
            # This block has arrived for every thread, and all are done with the slot that is filled next.
            instructions.barrier(builder)
            fetch(block + (tiles.stages - 1))
            engine.multiply(*slots(block))
        self._epilogue(scope, engine)

    def _epilogue(self, scope: CudaScope, engine: Engine) -> None:
        product, tiles = self._product, self._tiles
        lanes = engine.run if product.column.extent % engine.run == 0 else 1
        row, column = Variable(volume(self._rows)), product.column
        kernel = replace(self._kernel, product=None).rewritten(Rewriter(digits(self._rows, Index.of(row))))
        (total,) = [read for read in kernel.reads if read.buffer is product.result]
        roots = evaluated(kernel.statements)
        changing = {product.result, *[access.buffer for access in kernel.writes]}

        def line(variable: Variable, side: int, position: Vector, lanes: int) -> tuple[CudaScope, Vector | None]:
            """Return a row or a run of columns, clamped into the result, with what depends on it alone worked out."""
            counter, valid = scope.counters[self._operands[side].tile] * tiles[side] + position, None
            if variable.extent % tiles[side]:
                valid, counter = counter < variable.extent, intrinsic("smin", counter, variable.extent - lanes)
            inside = scope.spread(variable, counter, lanes, lanes)
            inside.hoist(roots, changing)
            return inside, valid

        scope.hoist(roots, changing)
        rows = [line(row, 0, position, 1) for position in engine.rows]
        for number in range(0, len(engine.columns), lanes):
            across, column_valid = line(column, 1, engine.columns[number], lanes)
            for (down, row_valid), sums in zip(rows, engine.sums):
                inside = across.bind(row, down.counters[row])
                inside.values.update(down.values | {total: joined([s.get() for s in sums[number : number + lanes]])})
                stores = [(statement, inside.evaluate(statement.value)) for statement in kernel.statements]
                inside.store_if(both(row_valid, column_valid), stores)
