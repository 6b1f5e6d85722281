"""The template for matmul and for convolution in all three modes, as an implicit matrix product.

A block owns a tile of the result. It walks the depth with several tiles of each operand in flight to shared memory.
The sums then pass through shared memory too, so that the epilogue's accesses are wide and coalesce.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tracejit.codegen.cuda import tensor_cores
from tracejit.codegen.cuda.engines import ENGINES, Engine, ThreadTile, outer_product, read, write
from tracejit.codegen.cuda.instructions import barrier
from tracejit.codegen.cuda.operands import Matrix, Operand, digits
from tracejit.codegen.cuda.scope import CudaScope, both, widest_lanes
from tracejit.codegen.cuda.sizes import is_multiple, is_ragged
from tracejit.codegen.cuda.tiles import Tiles
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, fma, intrinsic, joined, loop, select
from tracejit.ir.arithmetic import Arithmetic, arithmetic, contiguous_last, left_matrix, packs_by_depth
from tracejit.ir.expressions import Buffer, Rewriter, Role, accesses, widened
from tracejit.ir.index import ZERO, Index, Variable, round_up, volume
from tracejit.ir.loops import Kernel, evaluated
from tracejit.ir.sizes import Size
from tracejit.ir.target import CudaTarget

_BAND = 8  # rows of tiles that are walked together, column by column, so that their operands stay in the L2 cache
_EPILOGUE_TRIPS = 4  # whose loads are in flight together


def _epilogue_lanes(length: int, widest: int) -> int:
    """Return how many neighbours of a line a thread stores at once. A symbolic length has only two classes."""
    if type(length) is not Size:
        return math.gcd(widest, length)
    return widest if is_multiple(length, widest) else math.gcd(widest, *length.terms.values())


class ProductTemplate:
    def __init__(self, kernel: Kernel, tiles: Tiles, target: CudaTarget, aligned: frozenset[Buffer]) -> None:
        product = kernel.product
        assert product is not None
        self._kernel, self._product, self._tiles = kernel, product, tiles
        self._method, self._asynchronous = arithmetic(product, target), target.capability >= (8, 0)
        left, right, columns = left_matrix(product), product.right, product.column.extent
        self._is_prepared = product.packed and packs_by_depth(product, target)
        self._rows = contiguous_last(product.rows, left)
        self._depth = depth = product.depth if self._is_prepared else contiguous_last(product.depth, left, right)
        if tiles.engine == "fma":
            left, right = widened(left), widened(right)
        matrices = [Matrix(left, self._rows, depth, kernel.dynamic_bounds)]
        if self._is_prepared:
            flat = Variable(round_up(volume(depth), tiles.depth))
            flattened = Rewriter(dict.fromkeys(depth, ZERO) | {depth[-1]: Index.of(flat)})
            matrices += [Matrix(flattened(part), [product.column], [flat], {}) for part in accesses([right])]
        else:
            panel = target.panel_width(left.dtype, columns) if product.packed else 1
            matrices.append(Matrix(right, [product.column], depth, kernel.dynamic_bounds, panel))
        is_grouped = tiles.engine == "wgmma"
        self._operands = [
            Operand(matrices[0], tiles.rows, tiles.depth, aligned, is_grouped and self._method is Arithmetic.HALF),
            *[Operand(matrix, tiles.columns, tiles.depth, aligned, is_grouped) for matrix in matrices[1:]],
        ]
        self.blocks = volume(product.batch) * math.prod(operand.tile.count for operand in self._operands[:2])
        self.threads = tiles.threads

    def _placed(self, scope: CudaScope) -> CudaScope:
        """Return the scope in which the block knows its tile."""
        down, across = (operand.tile for operand in self._operands[:2])
        is_banded = type(across.count) is Size or across.count > _BAND
        if is_banded and type(down.count) is Size:  # the last band has the rows that are left
            number = Variable(down.count * across.count)
            scope = scope.enter([*self._product.batch, number], scope.block)
            top = scope.quotient(scope.counters[number], _BAND * across.count) * _BAND
            rest, height = (
                scope.counters[number] - top * across.count,
                intrinsic("smin", scope.number(down.count) - top, _BAND),
            )
            column = rest.like(scope.builder.udiv(rest.value, height.value))
            scope = scope.bind(across, column).bind(down, top + rest - column * height)
        else:
            member = Variable(math.gcd(down.count, _BAND) if is_banded else 1)
            band = Variable(down.count // member.extent)
            scope = scope.enter([*self._product.batch, band, across, member], scope.block)
            scope = scope.bind(down, scope.counters[band] * member.extent + scope.counters[member])
        for operand in self._operands[2:]:
            scope = scope.bind(operand.tile, scope.counters[across])
        return scope

    def emit(self, scope: CudaScope) -> None:
        builder, tiles, operands = scope.builder, self._tiles, self._operands
        scope = self._placed(scope)
        # Swizzled tiles must start at multiples of 1,024 bytes, so the left ring, which may be padded, comes last.
        rings = [scope.shared.take(o.dtype, o.elements * tiles.stages) for o in reversed(operands)][::-1]
        engine = ENGINES[tiles.engine](scope, tiles, self._method, operands)
        # A limit on the outermost variable of the depth ends the walk early. Others are only masks.
        limit = self._kernel.dynamic_bounds.get(self._depth[0])
        steps = Variable(operands[0].block.count)
        count = scope.count(steps, limit and (limit * volume(self._depth[1:]) + tiles.depth - 1) // tiles.depth)
        ahead = tiles.stages - (tiles.engine == "wgmma")  # which is still reading a tile while the next is fetched
        last = intrinsic("smax", scope.number(count) - 1, 0)

        def slots(block: Vector) -> list[Pointer]:
            stage = block.like(builder.urem(block.value, block.constant(tiles.stages).value))
            return [ring + stage * operand.elements for ring, operand in zip(rings, operands)]

        def fetch(block: Vector) -> None:
            with builder.if_then((block <= last).value):
                self._stage(scope, block, slots(block))
            if self._asynchronous:
                tensor_cores.commit_copies(builder)  # even an empty group, so that the waits below can count

        def await_tile(block: Vector, leaving: int) -> None:
            if self._asynchronous:
                tensor_cores.wait_for_copies(builder, leaving)
            if self._asynchronous and any(operand.has_prologue for operand in operands):
                with builder.if_then((block <= last).value):
                    self._finish(scope, block, slots(block))
            if tiles.engine == "wgmma":
                tensor_cores.publish_shared(builder)
            barrier(builder)

        with loop(builder, scope.number(0), ahead) as block:
            fetch(block)
        await_tile(scope.number(0), leaving=ahead - 1)
        engine.prepare(rings)
        with loop(builder, scope.number(0), count, rolled=True) as block:
            engine.multiply(slots(block))
            await_tile(block + 1, leaving=ahead - 2)  # after which all are done with the slot that is filled next
            fetch(block + ahead)
            engine.prepare(slots(intrinsic("smin", block + 1, last)))
        sums = engine.finish()
        if self._method is Arithmetic.SPLIT:
            sums = self._guarded(scope, engine, sums, rings, count)
        else:
            barrier(builder)
        self._epilogue(scope, engine, sums, replace(rings[-1], dtype=sums[0][0].dtype))

    def _stage(self, scope: CudaScope, block: Vector, slots: Sequence[Pointer]) -> None:
        for operand, slot in zip(self._operands, slots):
            operand.stage(scope.bind(operand.block, block), slot, self.threads, self._asynchronous)

    def _finish(self, scope: CudaScope, block: Vector, slots: Sequence[Pointer]) -> None:
        for operand, slot in zip(self._operands, slots):
            operand.finish(scope.bind(operand.block, block), slot, self.threads)

    def _guarded(
        self, scope: CudaScope, engine: Engine, sums: ThreadTile, slots: Sequence[Pointer], count: Vector | int
    ) -> ThreadTile:
        """Return the sums of split TF32, with the direct sum in place of each that is not finite.

        The parts of an infinite or huge operand give NaN, or an infinity of either sign, whatever the direct sum is.
        """
        builder, (left, *right), probe = scope.builder, self._operands, sums[0][0].constant(0)
        for total in (total for row in sums for total in row):
            probe = fma(total, 0, probe)
        results, parts = engine.zeros(), accesses([self._product.right])
        write(results, sums)

        def column_at(column: Vector, depth: Vector) -> Vector:
            loaded = [operand.at(slot, column, depth).load() for operand, slot in zip(right, slots[1:])]
            return (
                replace(scope, values=dict(zip(parts, loaded))).evaluate(self._product.right)
                if right[1:]
                else loaded[0]
            )

        with builder.if_then(tensor_cores.any_thread(probe.not_equal(probe)).value):
            direct = engine.zeros()
            with loop(builder, scope.number(0), count) as block:
                self._stage(scope, block, slots)
                tensor_cores.commit_copies(builder)
                tensor_cores.wait_for_copies(builder, leaving=0)
                self._finish(scope, block, slots)
                barrier(builder)
                with loop(builder, scope.number(0), self._tiles.depth, rolled=True) as depth:
                    downs = [left.at(slots[0], row, depth).load() for row in engine.rows]
                    write(direct, outer_product(downs, [column_at(c, depth) for c in engine.columns], read(direct)))
                barrier(builder)
            pairs = zip(sums, read(direct))
            write(results, [[select(abs(a) < math.inf, a, b) for a, b in zip(*rows)] for rows in pairs])
        return read(results)

    def _epilogue(self, scope: CudaScope, engine: Engine, sums: ThreadTile, memory: Pointer) -> None:
        """Run the kernel's statements on the sums. `memory` is the start of shared memory, which is free by now."""
        product, tiles = self._product, self._tiles
        row, column = Variable(volume(self._rows)), product.column
        kernel = replace(self._kernel, product=None).rewritten(
            Rewriter(digits(self._rows, [v.extent for v in self._rows], Index.of(row)))
        )
        (total,) = [access for access in kernel.reads if access.buffer is product.result]
        roots, changing = evaluated(kernel.statements), {product.result, *[access.buffer for access in kernel.writes]}

        # Neighbouring threads take neighbouring elements of the first result.
        stored = next(access for access in self._kernel.writes if access.buffer.role is not Role.LOCAL)
        by_columns = stored.offset.stride(column) != 1 and stored.offset.stride(self._rows[-1]) == 1
        sides = [(row, tiles.rows, self._operands[0].tile), (column, tiles.columns, self._operands[1].tile)]
        (outer, lines, outer_tile), (inner, length, inner_tile) = sides[::-1] if by_columns else sides
        lanes = _epilogue_lanes(self._rows[-1].extent if by_columns else column.extent, widest_lanes(stored.dtype))
        pitch = length + (4 if by_columns else 8)
        scope.shared.size = max(scope.shared.size, lines * pitch * memory.dtype.itemsize)
        run = 1 if by_columns else engine.run
        for down, values in zip(engine.rows, sums):
            for number in range(0, len(values), run):
                across = engine.columns[number]
                place = memory + (across * pitch + down if by_columns else down * pitch + across)
                place.store(joined(values[number : number + run]), aligned=True)
        barrier(scope.builder)

        def clamped(variable: Variable, counter: Vector, size: int, lanes: int) -> tuple[Vector, Vector | None]:
            if not is_ragged(variable.extent, size):
                return counter, None
            return intrinsic("smin", counter, variable.extent - lanes), counter < variable.extent

        line, chunk = Variable(self.threads * lanes // length), Variable(length // lanes)
        scope = scope.enter([line, chunk], scope.thread)
        along = scope.counters[chunk] * lanes
        start, is_inside = clamped(inner, scope.counters[inner_tile] * length + along, length, lanes)
        scope = scope.spread(inner, start, lanes, lanes)
        scope.hoist(roots, changing)
        trips, piece = min(_EPILOGUE_TRIPS, lines // line.extent), min(lanes, widest_lanes(memory.dtype))
        with loop(scope.builder, scope.number(0), lines, trips * line.extent, rolled=True) as first:
            pending = []
            for trip in range(trips):
                which = first + scope.counters[line] + trip * line.extent
                counter, is_valid = clamped(outer, scope.counters[outer_tile] * lines + which, lines, 1)
                inside, place = scope.bind(outer, counter), memory + (which * pitch + along)
                pieces = [(place + offset).load(piece, aligned=True) for offset in range(0, lanes, piece)]
                inside.values[total] = joined([each.shuffle([lane]) for each in pieces for lane in range(piece)])
                stores = [(statement, inside.evaluate(statement.value)) for statement in kernel.statements]
                pending.append((inside, both(is_inside, is_valid), stores))
            for inside, condition, stores in pending:
                inside.store_if(condition, stores)
