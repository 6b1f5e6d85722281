"""What a kernel's addresses say about the order of its loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir.index import ZERO, Index, Variable, round_up, variables_of, volume
from tracejit.ir.loops import Apply, Kernel, Rewriter, Role
from tracejit.ir.ops import FUNCTIONS

PRODUCTS_PER_ADDITION = 16  # terms that a register tile sums in the time that a loop nest takes over one
_TYPICAL_LANES = 8
_SCATTERED = 8  # the cost of an access that moves one element at a time, against a contiguous one
_MERGING_LANES = 16  # and of ending a reduction that is spread over the lanes


def point_cost(kernel: Kernel) -> int:
    """The work of one innermost iteration, in additions."""
    functions = [FUNCTIONS.get(e.name) if isinstance(e, Apply) else None for e in kernel.expressions]
    return sum(function.cost if function else 1 for function in functions)


def kernel_work(kernel: Kernel) -> int:
    """The work of all its iterations, in additions."""
    products = volume(kernel.axes + kernel.product.depth) // PRODUCTS_PER_ADDITION if kernel.product else 0
    return volume(kernel.axes + kernel.inner) * point_cost(kernel) + products


def rough_stride(offset: Index, variable: Variable) -> int:
    """How far `offset` jumps when `variable` moves it, even through a division."""
    return sum(abs(factor) for atom, factor in offset.terms.items() if variable in variables_of(atom))


def _offsets(kernel: Kernel) -> list[Index]:
    return [a.offset for a in kernel.reads + kernel.writes if a.buffer.role is not Role.LOCAL]


def in_memory_order(kernel: Kernel, variables: Sequence[Variable]) -> tuple[Variable, ...]:
    """Sort loop variables, outermost first, to follow the access that touches the most elements. A store wins a tie."""
    offsets = sorted(reversed(_offsets(kernel)), key=lambda offset: -volume(offset.variables))
    return tuple(sorted(variables, key=lambda variable: [-rough_stride(o, variable) for o in offsets]))


def contiguous_axis(kernel: Kernel) -> Variable | None:
    """The axis that is cheapest to spread over the lanes of a vector or a warp."""
    offsets = _offsets(kernel)

    def cost(variable: Variable) -> float:
        total = 1.0 + _MERGING_LANES / max(volume(kernel.inner), 1) * (variable in kernel.inner)
        for offset in offsets:
            stride = 2 if offset.wrap(variable) else offset.stride(variable)
            each = 1 if stride in (0, 1) else 2 if stride in (-1, 2) else _SCATTERED * (1 + (stride is None))
            total += each * volume(offset.variables) / volume(kernel.axes + kernel.inner)
        return total * round_up(variable.extent, _TYPICAL_LANES) / variable.extent

    candidates = kernel.axes if kernel.ordered else kernel.axes + kernel.inner
    # The lanes must agree on how long each loop is.
    bounding = {variable for limit in kernel.dynamic_bounds.values() for variable in limit.variables}
    return min((variable for variable in reversed(candidates) if variable not in bounding), key=cost, default=None)


def coalesced(kernel: Kernel) -> Kernel:
    """Merge loops that every index walks as one. The kernel must be flat."""
    while pair := _mergeable_pair(kernel):
        outer, inner = pair
        merged = Variable(outer.extent * inner.extent)
        axes, swept = (
            tuple(merged if v is inner else v for v in group if v is not outer) for group in (kernel.axes, kernel.inner)
        )
        kernel = kernel.rewritten(Rewriter({outer: ZERO, inner: Index.of(merged)}), axes=axes, inner=swept)
        if outer in kernel.dynamic_bounds:
            dynamic_bounds = dict(kernel.dynamic_bounds)
            dynamic_bounds[merged] = dynamic_bounds.pop(outer) * inner.extent
            kernel = replace(kernel, dynamic_bounds=dynamic_bounds)
    return kernel


def _mergeable_pair(kernel: Kernel) -> tuple[Variable, Variable] | None:
    indices = [index for expression in kernel.expressions for index in expression.indices]
    indices += kernel.dynamic_bounds.values()

    def walks_as_one(index: Index, outer: Variable, inner: Variable) -> bool:
        stride = index.stride(inner)
        return stride is not None and index.stride(outer) == stride * inner.extent

    for group in (kernel.axes,) if kernel.ordered else (kernel.axes, kernel.inner):
        for outer in group:
            for inner in group:
                mergeable = outer is not inner and inner not in kernel.dynamic_bounds
                if mergeable and all(walks_as_one(index, outer, inner) for index in indices):
                    return outer, inner
    return None
