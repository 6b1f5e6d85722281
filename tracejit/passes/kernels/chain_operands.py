"""Stores the operands of a chain that its blocks could not just copy, tile by tile, from where they lie.

Every block reads the whole of each operand that runs along the columns, so computing or transposing it once is cheaper.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.expressions import Dot, Expression, Load, Rewriter, replaced, unwidened, widened
from tracejit.ir.index import Index, Variable
from tracejit.ir.loops import Chain, Kernel, Statement, single
from tracejit.passes.kernels.temporaries import element_of_temporary, packing_sources

_ROWS_WORTH_COPYING = 256


def copy_chain_operands(kernels: list[Kernel]) -> list[Kernel]:
    result = []
    for kernel in kernels:
        copied = _with_copies(kernel, kernel.chain) if kernel.chain else []
        result += copied if kernel.chain and copied[1:] and kernel.chain.row.extent >= _ROWS_WORTH_COPYING else [kernel]
    return result


def _with_copies(kernel: Kernel, chain: Chain) -> list[Kernel]:
    copies: dict[Kernel, Variable] = {}  # each with the axis that it has innermost
    sources = packing_sources(kernel)

    def plain(operand: Expression, width: Variable) -> Expression:
        if chain.row in operand.variables or (isinstance(operand, Load) and operand.offset.stride(width) == 1):
            return operand
        for copy, own in copies.items():
            renamed, ((target, value, _),) = Rewriter({own: Index.of(width)}), copy.statements
            if own.extent == width.extent and renamed(value) is operand:
                return renamed(target)
        axes = [*[v for v in kernel.axes + kernel.inner if v in operand.variables and v is not width], width]
        target = element_of_temporary(axes, operand.dtype)
        copies[single(target, operand, axes, sources=sources)] = width
        return target

    def in_dot(x: Expression) -> Expression:
        return Dot(x.depth, tuple(plain(operand, x.depth) for operand in x.operands)) if isinstance(x, Dot) else x

    def rewritten(statement: Statement) -> Statement:
        term = replaced(statement.value, in_dot)
        if statement.combine and chain.feature and chain.feature in term.variables:
            weight, operand = term.operands
            term = term.rebuilt((weight, widened(plain(unwidened(operand), chain.feature))), ())
        return statement._replace(value=term)

    steps = tuple(step._replace(statements=tuple(map(rewritten, step.statements))) for step in kernel.steps)
    return [*copies, replace(kernel, steps=steps)]
