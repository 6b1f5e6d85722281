"""Chooses among the configurations of a large product by timing them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tracejit.codegen.cuda.gemm import library_candidates
from tracejit.codegen.cuda.kernel import CudaKernel, choosing_for
from tracejit.codegen.cuda.tiles import WORTH_TIMING, estimated_work, ranked_tiles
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

    The cache keeps the winner, and so the choice. With symbols, it serves every size that has the same candidates.
    """

    first: CudaKernel
    candidates: list[Compilable]
    trials: Trials

    @property
    def sizes(self) -> tuple[tuple[str, int], ...]:
        return self.first.sizes

    @property
    def values(self) -> Mapping[str, int]:
        return self.first.values

    def for_launch(self, launch: Launch) -> CudaKernel:
        return self.first.for_launch(launch)

    @property
    def description(self) -> str:
        return "\n".join(["the fastest of", *[candidate.description for candidate in self.candidates]])

    def compile(self, fetch: Fetch = compile_now) -> Code:
        codes = [fetch(candidate) for candidate in self.candidates]
        times = {number: time for number, time in enumerate(self.trials(codes)) if time is not None}
        return codes[min(times, key=times.__getitem__)]


def tuned(launch: Launch, target: CudaTarget, trials: Trials, may_leave_graph: bool) -> CudaKernel | TunedKernel:
    """Return the code for a launch. The library is tried only if it `may_leave_graph`, which a loop's body may not."""
    product = launch.kernel.product
    with choosing_for(launch):
        work = estimated_work(product) if product else -1
        best = ranked_tiles(product, target)[:_CANDIDATES] if product and work >= WORTH_TIMING else []
    if not best:
        return CudaKernel(launch, target)
    own = [CudaKernel(launch, target, tiles) for tiles in best]
    # The library's algorithms are for one shape, at which alone their bits were compared.
    is_open = may_leave_graph and work >= _WORTH_A_LIBRARY and not launch.sizes
    return TunedKernel(own[0], [*own, *(library_candidates(launch, target, _CANDIDATES) if is_open else [])], trials)
