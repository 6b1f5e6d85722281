"""Chooses the template that spreads a kernel over the GPU's threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tracejit.codegen.cuda.atomics import AtomicTemplate, atomic_update
from tracejit.codegen.cuda.chain import ChainTemplate
from tracejit.codegen.cuda.chain_engines import ChainTiles
from tracejit.codegen.cuda.chain_forms import ChainForm
from tracejit.codegen.cuda.maps import MapTemplate, is_map
from tracejit.codegen.cuda.product import ProductTemplate
from tracejit.codegen.cuda.routine import RoutineThreads
from tracejit.codegen.cuda.scans import ScanTemplate
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.cuda.sorts import SortTemplate
from tracejit.codegen.cuda.teams import TeamTemplate
from tracejit.codegen.cuda.tiles import Tiles, ranked_tiles
from tracejit.codegen.cuda.transposes import TransposeTemplate, transposed_axes
from tracejit.ir.collectives import Running
from tracejit.ir.expressions import Buffer
from tracejit.ir.loops import Kernel
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.target import CudaTarget

Configuration = Tiles | ChainTiles


class Template(Protocol):
    """A way to run a kernel as `blocks` blocks of `threads` threads."""

    blocks: int
    threads: int

    def emit(self, scope: CudaScope) -> None:
        """Emit the code of one thread."""


def configurations(kernel: Kernel, target: CudaTarget) -> Sequence[Configuration]:
    """Return the ways to tile a kernel's products, if it has any, the most promising first."""
    if kernel.chain:
        return ChainForm(kernel, target).ranked_tiles()
    return ranked_tiles(kernel.product, target) if kernel.product else []


def choose_template(
    kernel: Kernel, tiles: Configuration | None, target: CudaTarget, aligned: frozenset[Buffer]
) -> Template:
    """Return the template for a kernel. `tiles` is one of its `configurations`, if it has any."""
    if isinstance(kernel, RoutineKernel):
        return RoutineThreads(kernel)
    if isinstance(tiles, ChainTiles):
        return ChainTemplate(kernel, tiles, target, aligned)
    if tiles:
        return ProductTemplate(kernel, tiles, target, aligned)
    if collectives := kernel.collectives:
        return ScanTemplate(kernel) if isinstance(collectives[0], Running) else SortTemplate(kernel)
    if update := atomic_update(kernel):
        return AtomicTemplate(kernel, update)
    if axes := transposed_axes(kernel):
        return TransposeTemplate(kernel, *axes)
    return MapTemplate(kernel, aligned) if is_map(kernel) else TeamTemplate(kernel, target, aligned)
