"""What a kernel's addresses say about the order of its loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cmp_to_key
from typing import Any

from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Apply, Expression, Rewriter, Role, Within, accesses
from tracejit.ir.index import ZERO, Index, Variable, variables_of, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.ops import FUNCTIONS
from tracejit.ir.size_classes import cheapest
from tracejit.ir.sizes import same

PRODUCTS_PER_ADDITION = 16  # terms that a register tile sums in the time that a loop nest takes over one
LONG_FORMULA = 256  # operations
_TYPICAL_LANES = 8
_SCATTERED = 8  # the cost of an access that moves one element at a time, against a contiguous one
_MERGING_LANES = 16  # and of ending a reduction that is spread over the lanes
_EXTENT_CLASSES = (*range(1, 16), 16, 32, 64, 256, 2048)  # the least of each


def cost_of(expressions: Iterable[Expression]) -> int:
    """Return the work of evaluating each once, in additions."""
    functions = [FUNCTIONS.get(e.name) if isinstance(e, Apply) else None for e in expressions]
    return sum(function.cost if function else 1 for function in functions)


def point_cost(kernel: Kernel) -> int:
    """Return the work of one innermost iteration, in additions."""
    return cost_of(kernel.expressions)


def is_long(kernel: Kernel) -> bool:
    """Return whether a kernel holds a long formula. Tests do not count, since symbolic sizes add some."""
    operations = [e for e in kernel.expressions if type(e) is Apply and e.variables and e.dtype.kind != "b"]
    return len(operations) > LONG_FORMULA


def varying_cost(expressions: Iterable[Expression]) -> int:
    """Return the work of the expressions that vary with some loop, without tests of bounds. Give children first.

    The order of a sum may rest on it, since it leaves out what differs between symbolic and constant sizes.
    """
    tests: set[Expression] = set()
    total = 0
    for expression in expressions:
        name = expression.name if isinstance(expression, Apply) else None
        if isinstance(expression, Within) or (name == "bitwise_and" and tests.issuperset(expression.operands)):
            tests.add(expression)
        elif expression.variables and not (name == "where" and expression.operands[0] in tests):
            # A division by a constant size may have become a product.
            is_scaling = name == "divide" and not expression.operands[1].variables
            total += 1 if is_scaling else cost_of([expression])
    return max(total, 1)  # a sum of a constant still adds


def kernel_work(kernel: Kernel) -> int:
    """Return the work of all its iterations, in additions."""
    products = volume(kernel.axes + kernel.product.depth) // PRODUCTS_PER_ADDITION if kernel.product else 0
    return volume(kernel.axes + kernel.inner) * point_cost(kernel) + products


def rough_stride(offset: Index, variable: Variable) -> int:
    """Return how far `offset` jumps when `variable` moves it, even through a division."""
    return sum(abs(factor) for atom, factor in offset.terms.items() if variable in variables_of(atom))


def _offsets(kernel: Kernel) -> list[Index]:
    """Return the offsets that decide the order of the loops.

    That order is how a sum of floats rounds. So only what leads to the sums counts, not what is fused beside them.
    """
    if any(s.combine in ("add", "multiply") and s.value.dtype.kind not in "biu" for s in kernel.statements):
        terms = [s.value for s in kernel.statements if s.combine or s.target.buffer.role is Role.LOCAL]
        summed = [a for a in accesses(terms) if a.buffer.role is not Role.LOCAL]
        if any(not a.variables.isdisjoint(kernel.inner) for a in summed):
            return [a.offset for a in summed]
    return [a.offset for a in kernel.reads + kernel.writes if a.buffer.role is not Role.LOCAL]


@choice
def in_memory_order(kernel: Kernel, variables: Sequence[Variable]) -> tuple[Variable, ...]:
    """Sort loop variables, outermost first, to follow the access that touches the most elements. A store wins a tie."""
    offsets = _offsets(kernel)[::-1]
    strides = {variable: [rough_stride(offset, variable) for offset in offsets] for variable in variables}

    def compare(first: Variable, second: Variable) -> int:
        # Sizes are compared only where the answer decides something.
        found = [(o, a, b) for o, a, b in zip(offsets, strides[first], strides[second]) if not same(a, b)]
        found = [each for each in found if not any(each[0].variables < other.variables for other, _, _ in found)]
        answers = [(offset, -1 if a > b else int(a < b)) for offset, a, b in found]
        answers = [(offset, answer) for offset, answer in answers if answer]
        if len({answer for _, answer in answers}) < 2:
            return answers[0][1] if answers else 0
        return max(answers, key=lambda each: volume(each[0].variables))[1]

    return tuple(sorted(variables, key=cmp_to_key(compare)))


@choice
def contiguous_axis(kernel: Kernel) -> Variable | None:
    """Return the axis that is cheapest to spread over the lanes of a vector or a warp.

    It fixes the order of a sum, so it depends on the classes of the extents alone.
    """
    loops, offsets = kernel.axes + kernel.inner, _offsets(kernel)
    # The lanes must agree on how long each loop is.
    bounding = {variable for limit in kernel.dynamic_bounds.values() for variable in limit.variables}
    candidates = [v for v in reversed(kernel.axes if kernel.ordered else loops) if v not in bounding]
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    weights = {variable: [_access_cost(offset, variable) for offset in offsets] for variable in candidates}

    def costs(*sizes: Any) -> list[Any]:
        extents = dict(zip(loops, sizes))
        shares = [1 / math.prod([extents[v] for v in loops if v not in offset.variables]) for offset in offsets]
        merging = _MERGING_LANES / math.prod([extents[v] for v in kernel.inner])
        return [
            sum(map(operator.mul, weights[v], shares), 1.0 + merging * (v in kernel.inner))
            * (-(-extents[v] // _TYPICAL_LANES) * _TYPICAL_LANES / extents[v])
            for v in candidates
        ]

    return candidates[cheapest(costs, [variable.extent for variable in loops], _EXTENT_CLASSES)]


def _access_cost(offset: Index, variable: Variable) -> int:
    stride = 2 if offset.wrap(variable) else offset.stride(variable)
    return 1 if stride in (0, 1) else 2 if stride in (-1, 2) else _SCATTERED * (1 + (stride is None))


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
