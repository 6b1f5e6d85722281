"""Chooses the template that spreads a kernel over the GPU's threads."""

from __future__ import annotations

from typing import Protocol

from tracejit.codegen.cuda.atomics import AtomicTemplate, atomic_update
from tracejit.codegen.cuda.chain import ChainTemplate
from tracejit.codegen.cuda.maps import MapTemplate, is_map
from tracejit.codegen.cuda.product import ProductTemplate
from tracejit.codegen.cuda.scans import ScanTemplate
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.cuda.sorts import SortTemplate
from tracejit.codegen.cuda.teams import TeamTemplate
from tracejit.codegen.cuda.tiles import Tiles
from tracejit.codegen.cuda.transposes import TransposeTemplate, transposed_axes
from tracejit.ir.collectives import Running
from tracejit.ir.loops import Buffer, Kernel
from tracejit.ir.target import CudaTarget


class Template(Protocol):
    """A way to run a kernel as `blocks` blocks of `threads` threads."""

    blocks: int
    threads: int

    def emit(self, scope: CudaScope) -> None:
        """Emit the code of one thread."""


def choose_template(kernel: Kernel, tiles: Tiles | None, target: CudaTarget, aligned: frozenset[Buffer]) -> Template:
    """Return the template for a kernel. `tiles` is the configuration of its product, if it has one."""
    if kernel.chain:
        return ChainTemplate(kernel, target, aligned)
    if tiles:
        return ProductTemplate(kernel, tiles, target, aligned)
    if collectives := kernel.collectives:
        return ScanTemplate(kernel) if isinstance(collectives[0], Running) else SortTemplate(kernel)
    if update := atomic_update(kernel):
        return AtomicTemplate(kernel, update)
    if axes := transposed_axes(kernel):
        return TransposeTemplate(kernel, *axes)
    return MapTemplate(kernel, aligned) if is_map(kernel) else TeamTemplate(kernel, target, aligned)
