"""Chooses among the configurations of a large product by timing them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tracejit.codegen.cuda.kernel import CudaKernel
from tracejit.codegen.cuda.product import ranked_tiles
from tracejit.ir.executable import Code, Fetch, compile_now
from tracejit.ir.index import volume
from tracejit.ir.plan import Launch
from tracejit.ir.target import CudaTarget

_CANDIDATES = 3
_WORTH_TIMING = 1 << 28  # multiply-adds


@dataclass(frozen=True)
class TunedKernel:
    """The fastest of a product's best few configurations. The cache keeps the winner, and so the choice."""

    candidates: list[CudaKernel]
    time: Callable[[Code], float]

    @property
    def description(self) -> str:
        return "\n".join(candidate.description for candidate in self.candidates)

    def compile(self, fetch: Fetch = compile_now) -> Code:
        return min((candidate.compile() for candidate in self.candidates), key=self.time)


def tuned(launch: Launch, target: CudaTarget, time: Callable[[Code], float]) -> CudaKernel | TunedKernel:
    product = launch.kernel.product
    if product is None or volume(launch.kernel.axes + product.depth) < _WORTH_TIMING:
        return CudaKernel(launch, target)
    return TunedKernel([CudaKernel(launch, target, t) for t in ranked_tiles(product, target)[:_CANDIDATES]], time)
