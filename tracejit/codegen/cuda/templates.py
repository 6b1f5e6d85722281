"""Chooses the template that spreads a kernel over the GPU's threads."""

from __future__ import annotations

from typing import Protocol

from tracejit.codegen.cuda.product import ProductTemplate
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.cuda.teams import TeamTemplate
from tracejit.codegen.cuda.tiles import Tiles
from tracejit.codegen.cuda.transposes import TransposeTemplate, transposed_axes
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
    if tiles:
        return ProductTemplate(kernel, tiles, target, aligned)
    axes = transposed_axes(kernel)
    return TransposeTemplate(kernel, *axes) if axes else TeamTemplate(kernel, aligned)
