"""Which products a device gains by keeping out of memory, and how large a chain it can hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracejit.ir.dtypes import FLOAT32, working_dtype
from tracejit.ir.size_classes import all_at_least
from tracejit.ir.sizes import maximum
from tracejit.ir.target import CudaTarget, Target

SHORTEST_SIDE = 32
_SHALLOW = 128  # terms
_TERMS_PER_PASS = 20  # that a CPU sums in the time that it takes to store or load their result
_BYTES_PER_TERM = 1 << 19  # of a result that is so large that saving it is worth a slower program


class Dimensions(NamedTuple):
    """The size of a matrix product, or of a stack of them."""

    depth: int
    side: int  # the shorter one of its result
    elements: int
    dtype: np.dtype  # of its operands

    @property
    def bytes(self) -> int:
        return self.elements * working_dtype(self.dtype).itemsize

    def outgrows(self, deepest: int, least_elements: int) -> bool:
        """Return whether the result is large, and at least twice as large as each operand."""
        wanted = maximum(2 * self.depth, SHORTEST_SIDE)
        return all_at_least((deepest, self.depth), (self.side, wanted), (self.elements, least_elements))


class CpuLimits:
    """A tile stays in the cache, so a chain may be of any width, and only its arithmetic has a cost."""

    most_dots = 4
    reduces_beside_maximum = True  # whether a sweep with a running maximum can take reductions that ignore it
    most_sums_bytes = 1 << 30
    enough_rows = 1024  # to give many cores a task each
    worth_skipping = 1 << 17  # elements of masked tiles, which repay the kernels that check the operands

    def is_worth_chaining(self, product: Dimensions, precision: str) -> bool:
        """Return whether to compute a product where it is used, if that is in one sweep."""
        beyond_cache = (1 << 25) // working_dtype(product.dtype).itemsize
        is_shallow = product.depth <= 2 * _SHALLOW
        return product.outgrows(product.depth, 1 << 18 if is_shallow else beyond_cache)

    def is_worth_recomputing(self, product: Dimensions, repeats: int, reductions: int) -> bool:
        """Return whether to do so even if sweeps compute it so many more times, for so many reductions in all."""
        is_quick = repeats * product.depth <= reductions * _TERMS_PER_PASS
        return is_quick or product.bytes >= maximum(product.depth, _SHALLOW) * _BYTES_PER_TERM

    def holds(self, features: int, columns: int, dtype: np.dtype) -> bool:
        """Return whether a second product suits a chain. One that is no smaller than the first should begin its own."""
        return 2 * features <= columns


@dataclass(frozen=True)
class CudaLimits:
    """A tile stays in registers, and its operands in shared memory."""

    target: CudaTarget

    most_dots = 2
    reduces_beside_maximum = False
    most_sums_bytes = 512
    enough_rows = 4096
    worth_skipping = 1 << 24
    least_bytes_for_direct_sums = 1 << 28  # without tensor cores, recomputing takes longer than storing

    def is_worth_chaining(self, product: Dimensions, precision: str) -> bool:
        if not product.outgrows(_SHALLOW, 0) or not self.holds(product.depth, product.side, product.dtype):
            return False
        if self.target.capability < (8, 0) or (precision == "highest" and product.dtype == FLOAT32):
            return product.bytes >= self.least_bytes_for_direct_sums
        return product.elements >= 1 << 14

    def is_worth_recomputing(self, product: Dimensions, repeats: int, reductions: int) -> bool:
        return product.depth <= _SHALLOW

    def holds(self, features: int, columns: int, dtype: np.dtype) -> bool:
        lines = 192  # in shared memory, that the smallest tiles may need
        most_bytes = min(self.most_sums_bytes, self.target.shared_bytes // lines)
        return features <= _SHALLOW and features * working_dtype(dtype).itemsize <= most_bytes


ChainLimits = CpuLimits | CudaLimits


def chain_limits(target: Target) -> ChainLimits:
    return CudaLimits(target) if isinstance(target, CudaTarget) else CpuLimits()
