"""The second of two joined chains on the CPU, whose sums run down the columns of the first one's tiles."""

from __future__ import annotations

from tracejit.codegen.chain_parts import ChainParts
from tracejit.codegen.cpu.chain_layout import ChainLayout
from tracejit.codegen.cpu.chain_tiles import (
    BlockedLoop,
    BroadcastOperand,
    added,
    address,
    array,
    clear,
    fill,
    multiply_lines,
    run_finish,
    step,
)
from tracejit.codegen.cpu.microkernel import DepthLoop
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.vectors import Vector, intrinsic, loop
from tracejit.ir.expressions import TRUE, Read
from tracejit.ir.index import Index, volume
from tracejit.ir.loops import Statement


class ColumnSums:
    """Products that are summed over the rows of all a task's tiles. Their lanes are features."""

    def __init__(self, form: ChainLayout, parts: ChainParts, scope: CpuScope) -> None:
        assert parts.feature is not None
        self._form, self._parts, self._feature = form, parts, parts.feature
        dtype = max((statement.value.dtype for statement in parts.products), key=lambda each: each.itemsize)
        self._strips = BlockedLoop.of(parts.feature, scope.target.panel_width(dtype, parts.feature.extent))
        strip, lane, columns = self._strips.block, self._strips.local, form.columns
        self._operands = {
            s: array(scope, s.value.dtype, strip, form.slot, form.panels.local, lane) for s in parts.products
        }
        self._loops = [*form.parts.outer, columns.block, columns.local, strip, lane]
        self._sums = {s: array(scope, s.value.dtype, *self._loops) for s in parts.products}

    def start(self, scope: CpuScope) -> None:
        for element in self._sums.values():
            clear(scope, element, *self._loops)

    def stage(self, scope: CpuScope) -> None:
        """Pack a panel's rows of each operand, with zeros beyond their ends."""
        blocked = [self._form.panels, self._strips]
        with scope.loops({self._strips.block: self._strips.block.extent}) as inside:
            for statement, element in self._operands.items():
                if any(each.bounds for each in blocked):
                    clear(inside, element, *[each.local for each in blocked])
                fill(inside, element, statement.value.operands[1], blocked)

    def add(self, scope: CpuScope, span: tuple[Vector, Vector], weights: dict[Statement, Read]) -> None:
        """Add the terms of a block of columns. Rows are summed in the blocks in which the partner alone sums them."""
        form, lanes = self._form, self._strips.length
        per_block = form.columns.length // form.width
        with loop(scope.builder, span[0] & -per_block, span[1], per_block) as start:
            first = intrinsic("smax", start, span[0])
            count = intrinsic("smin", start + per_block, span[1]) - first if per_block > 1 else 1
            with scope.bind(form.slot, first).loops({self._strips.block: self._strips.block.extent}) as here:
                for statement, sums in self._sums.items():
                    tile = weights[statement]
                    depth = [
                        DepthLoop(count, step(tile, form.slot), form.width * lanes, per_block),
                        DepthLoop(form.width, 1, lanes, form.width),
                    ]
                    factor, panel = (
                        BroadcastOperand(address(here, tile), form.width),
                        address(here, self._operands[statement]),
                    )
                    result = BroadcastOperand(address(here, sums), step(sums, form.columns.local))
                    multiply_lines(here, form.columns, factor, panel, lanes, depth, result, added)

    def finish(self, scope: CpuScope) -> None:
        outer, column = self._form.parts.outer, self._form.parts.column
        pitch = volume([self._strips.block, self._strips.local])
        offset = Index.of(self._feature) + Index.of(column) * pitch
        offset += Index(0, {v: step(next(iter(self._sums.values())), v) for v in outer})
        found = {statement.target: Read(sums.buffer, offset, TRUE) for statement, sums in self._sums.items()}
        run_finish(scope, self._parts, found, [], *outer, column)
