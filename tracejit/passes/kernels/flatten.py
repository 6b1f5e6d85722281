"""Turns coordinates into offsets, keeps a kernel's private values out of memory, and orders its loops."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tracejit.ir.expressions import TRUE, Buffer, Expression, Load, Read, Rewriter, Role, accesses
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import ZERO, position, volume
from tracejit.ir.locality import coalesced, in_memory_order
from tracejit.ir.loops import Kernel, Step


def flatten(kernels: list[Kernel]) -> list[Kernel]:
    users = Counter(buffer for k in kernels for buffer in {access.buffer for access in k.reads + k.writes})
    private = {buffer for buffer, count in users.items() if count == 1 and buffer.role is Role.TEMPORARY}
    # An index that is looked up must show which loops it varies with, which a private value's address does not.
    indices = [index for kernel in kernels for expression in kernel.expressions for index in expression.indices]
    private -= {access.buffer for access in accesses(value for index in indices for value in index.lookups())}
    return [_flattened(_without_dead_stores(kernel, private), private) for kernel in kernels]


def _without_dead_stores(kernel: Kernel, private: set[Buffer]) -> Kernel:
    read = {access.buffer for access in kernel.reads}
    steps = [
        Step(inner_loops, tuple(s for s in statements if s.target.buffer in read or s.target.buffer not in private))
        for inner_loops, statements in kernel.steps
    ]
    return replace(kernel, steps=tuple(step for step in steps if step.statements) or kernel.steps)


def _flattened(kernel: Kernel, private: set[Buffer]) -> Kernel:
    if product := kernel.product:
        axes = (*product.batch, *product.rows, product.column)
        kernel = kernel.rewritten(Rewriter(dict(zip(kernel.axes, product.coordinates))), axes=axes, whole=None)
    elif not kernel.chain:
        inner = kernel.inner if kernel.ordered else in_memory_order(kernel, kernel.inner)
        kernel = replace(kernel, axes=in_memory_order(kernel, kernel.axes), inner=inner)

    # Fusion only lets a point read what the same point wrote, so a row of storage is enough.
    row = position(kernel.inner)
    places: dict[Buffer, Read] = {}
    for step in kernel.steps:
        for target, value, combine in step.statements:
            if target.buffer in private:
                size, offset = (volume(kernel.inner), row) if step.inner_loops and not combine else (1, ZERO)
                places[target.buffer] = Read(Buffer(ArrayType((size,), value.dtype), Role.LOCAL), offset, TRUE)
    if product:
        places[product.result] = Read(product.result, ZERO, TRUE)

    def flat(load: Load) -> Expression:
        return places.get(load.buffer) or Read(load.buffer, load.offset, load.mask)

    kernel = kernel.rewritten(Rewriter(on_access=flat))
    return kernel if product or kernel.chain else coalesced(kernel)
