"""Chooses the tiles of a chain on the CPU. Only the length of a block of columns has a part in rounding."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.codegen.chain_parts import ChainParts
from tracejit.codegen.cpu.chain_tiles import (
    PIECE,
    BlockedLoop,
)
from tracejit.ir.expressions import Dot, Expression, walk
from tracejit.ir.index import Variable, ceil_divide, round_up, volume
from tracejit.ir.loops import CHAIN_ROWS, Kernel
from tracejit.ir.sizes import Size, maximum, minimum
from tracejit.ir.target import CpuTarget

MOST_ROWS = 256  # of a task, which share each staged block
_TASKS_PER_THREAD = 4


class ChainLayout:
    """How a chain is cut into tasks, panels of rows and blocks of columns, and what is computed in each tile."""

    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        self.parts = parts = ChainParts(kernel)
        self.across = ChainParts(parts.chain.across) if parts.chain.across else None
        products = parts.products + (self.across.products if self.across else [])
        self.factors = {x.operands[0]: x.operands[1] for x in parts.chain.deferred}  # by the element that holds a sum
        self.weights = {statement: statement.value.operands[0] for statement in products}
        self.reductions = [*([parts.maximum] if parts.maximum else []), *parts.beside, *parts.totals]
        self.terms = [*[statement.value for statement in self.reductions], *self.weights.values()]
        self.dots = [x for x in walk(self.terms) if isinstance(x, Dot)]
        self.width = _panel_width([*self.dots, *self.weights.values()], parts.row.extent, target)
        # A deep product repays a larger block, since its other operand no longer stays in the cache.
        side = CHAIN_ROWS if all(dot.depth.extent <= PIECE for dot in self.dots) else 2 * CHAIN_ROWS
        self.columns, self.panels = BlockedLoop.of(parts.column, side), BlockedLoop.of(parts.row, self.width)
        self.slot = Variable(MOST_ROWS // self.width)  # a panel's place among the task's
        blocks, most = ceil_divide(parts.row.extent, side), MOST_ROWS // side
        if not self.across and target.threads > 1:
            most = minimum(volume(parts.batch) * blocks // (_TASKS_PER_THREAD * target.threads), most)
        self.group = Variable(ceil_divide(blocks, maximum(most, 1)))
        self.blocks_of_rows = blocks
        self.task_axes = [*parts.batch] if self.across else [*parts.batch, self.group]


def _panel_width(results: Sequence[Expression], rows: int, target: CpuTarget) -> int:
    """Return how many rows a panel has: as many as a register tile, or half if that saves much padding."""
    lanes, vectors = min(target.lanes(x.dtype) for x in results), target.registers // 8
    whole = lanes * vectors
    is_wasteful = vectors > 2 and type(rows) is not Size and 8 * round_up(rows, whole) > 9 * round_up(rows, whole // 2)
    return whole // 2 if is_wasteful else whole
