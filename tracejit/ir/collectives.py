"""The expressions of the loop IR whose value at one iteration depends on the other iterations of the inner loop.

A kernel that has any is ordered and has one inner variable. It stores to no element twice, so once the collectives are
known its iterations may run at once. Only the GPU's kernels have them: a CPU carries a running result in a buffer, and
leaves sorting to NumPy.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tracejit.ir.expressions import Expression, LoopCollective
from tracejit.ir.index import Coordinates, Index

LONGEST_SORTED = 4096  # iterations of a loop that has a `Sorted`, whose keys must fit in a block's shared memory
DIGIT_BITS = 8  # of a key, that one pass of a radix sort orders by


@dataclass(eq=False)
class Running(LoopCollective):
    """`term`, combined with its values at the earlier iterations, back to the latest at which `restart` is true."""

    combine: str
    term: Expression
    restart: Expression
    iteration: Index = field()

    def __post_init__(self) -> None:
        self.name, self.dtype, self.operands = f"{self.combine}.accumulate", self.term.dtype, (self.term, self.restart)

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Running(self.combine, operands[0], operands[1], indices[0])


@dataclass(eq=False)
class Sorted(LoopCollective):
    """The `value` of the iteration that takes this one's place when all are sorted stably by `key`.

    The key is an unsigned integer below 2**bits, and is the same for every `Sorted` of a kernel.
    """

    bits: int
    key: Expression
    value: Expression
    iteration: Index = field()

    def __post_init__(self) -> None:
        self.name, self.dtype, self.operands = f"sorted_by_{self.bits}_bits", self.value.dtype, (self.key, self.value)

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Sorted(self.bits, operands[0], operands[1], indices[0])


def is_atomic(combine: str, dtype: np.dtype) -> bool:
    """Return whether a GPU runs the iterations of a scatter that accumulates like this at once, with no collective."""
    return combine in ("add", "maximum", "minimum") and dtype.kind in "iu" and dtype.itemsize >= 4
