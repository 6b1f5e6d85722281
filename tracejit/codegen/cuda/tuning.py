"""Chooses among the configurations of a large product by timing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracejit.codegen.cuda.gemm import library_candidates
from tracejit.codegen.cuda.kernel import CudaKernel
from tracejit.codegen.cuda.tiles import WORTH_TIMING, ranked_tiles
from tracejit.ir.arithmetic import multiplications
from tracejit.ir.executable import Code, Compilable, Fetch, compile_now
from tracejit.ir.plan import Launch
from tracejit.ir.target import CudaTarget

_CANDIDATES = 3
_WORTH_A_LIBRARY = 1 << 32  # multiply-adds. Its call cuts the program's graph in two

# Runs candidates on the GPU, and returns the time of each that agrees with the first.
Trials = Callable[[Sequence[Code]], Sequence[float | None]]


@dataclass(frozen=True)
class TunedKernel:
    """The fastest of a product's best few configurations, and of cuBLASLt's.

    The cache keeps the winner, and so the choice.
    """

    candidates: list[Compilable]
    trials: Trials

    @property
    def description(self) -> str:
        return "\n".join(["the fastest of", *[candidate.description for candidate in self.candidates]])

    def compile(self, fetch: Fetch = compile_now) -> Code:
        codes = [fetch(candidate) for candidate in self.candidates]
        times = {code: time for code, time in zip(codes, self.trials(codes)) if time is not None}
        return min(times, key=times.__getitem__)


def tuned(launch: Launch, target: CudaTarget, trials: Trials, may_leave_graph: bool) -> CudaKernel | TunedKernel:
    """Return the code for a launch. The library is tried only if it `may_leave_graph`, which a loop's body may not."""
    product = launch.kernel.product
    if product is None or multiplications(product) < WORTH_TIMING:
        return CudaKernel(launch, target)
    candidates: list[Compilable] = [CudaKernel(launch, target, t) for t in ranked_tiles(product, target)[:_CANDIDATES]]
    if may_leave_graph and multiplications(product) >= _WORTH_A_LIBRARY:
        candidates += library_candidates(launch, target, _CANDIDATES)
    return TunedKernel(candidates, trials)
