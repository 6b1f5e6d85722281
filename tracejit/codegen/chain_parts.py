"""The loops and reductions of a kernel with a `Chain`, by the part that each plays."""

from __future__ import annotations

from tracejit.ir.expressions import Apply, Expression, unrounded
from tracejit.ir.loops import Kernel


def is_exponential(x: Expression) -> bool:
    """Return whether a term is an exponential, however it is rounded."""
    return isinstance(inner := unrounded(x), Apply) and inner.name == "exp"


class ChainParts:
    """A chain's running `maximum` if it has one, the `totals` of its rows, and the sums that are further `products`.

    The columns are swept once for each point of `outer`.
    """

    def __init__(self, kernel: Kernel) -> None:
        assert kernel.chain is not None
        self.kernel, self.chain = kernel, kernel.chain
        self.row, self.feature, (*self.outer, self.column) = kernel.chain.row, kernel.chain.feature, kernel.inner
        self.batch = [variable for variable in kernel.axes if variable not in (self.row, self.feature)]
        *earlier, last = [step.statements for step in kernel.steps if step.inner_loops]
        self.maximum = earlier[0][0] if earlier else None
        self.beside = earlier[0][1:] if earlier else ()  # totals that do not depend on the maximum
        self.totals = [statement for statement in last if self.feature not in statement.value.variables]
        self.products = [statement for statement in last if statement not in self.totals]
        self.finish = [statement for step in kernel.steps if not step.inner_loops for statement in step.statements]
