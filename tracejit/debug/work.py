"""How much arithmetic a launch does, and how much memory it touches.

Both are counted from the loop IR, so they are the same on every device and know nothing of tiles, caches or Winograd.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.assumptions import assuming
from tracejit.ir.collectives import Running
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import Access, Apply, Buffer, Dot, Expression, Role, accesses, walk
from tracejit.ir.index import Index, Lookup, Quotient, Variable
from tracejit.ir.loops import Kernel, evaluated
from tracejit.ir.plan import Launch, LibraryCall
from tracejit.ir.routines import MOST_ITERATIONS, For, RoutineKernel, bodies_of, operands_of, targets_of
from tracejit.ir.sizes import same, value_of

_FLOPS = {"cast": 0, "where": 0, "multiply_add": 2}  # any other function with a floating-point result counts as one


class Work(NamedTuple):
    flops: int
    bytes: int


class _Argument(NamedTuple):
    """Where a kernel's parameter lies on one launch. It holds integers, since a plan's symbols are not its kernels'."""

    first: int  # the position of the first argument in the same buffer
    offset: int  # from that argument
    buffer_size: int


def bytes_of(call: LibraryCall) -> int:
    views = call.operands + call.results
    counts = [math.prod(n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides)) for view in views]
    return sum(value_of(count) * view.buffer.type.dtype.itemsize for count, view in zip(counts, views))


class WorkCounter:
    """A counter of the arithmetic and memory traffic of launches.

    A loop launches few kernels at few extents, many times each.
    """

    def __init__(self) -> None:
        self._counted: dict[tuple, Work] = {}

    def __call__(self, launch: Launch) -> Work:
        """Return a launch's work at the present values of its plan's symbols."""
        buffers = [buffer for buffer, _ in launch.arguments]
        firsts = [buffers.index(buffer) for buffer in buffers]
        offsets = [value_of(offset) for _, offset in launch.arguments]
        gaps = [offset - offsets[first] for offset, first in zip(offsets, firsts)]
        places = [*map(_Argument, firsts, gaps, [value_of(buffer.type.size) for buffer in buffers])]
        key = launch.kernel, launch.sizes, *places
        if key not in self._counted:
            with assuming(launch.values):
                if isinstance(launch.kernel, RoutineKernel):
                    self._counted[key] = _work_of_routine(launch.kernel)
                else:
                    loops = _Loops(launch.kernel)
                    moved = _bytes(launch.kernel, dict(zip(launch.parameters, places)), loops)
                    self._counted[key] = Work(int(_flops(launch.kernel, loops)), int(moved))
        return self._counted[key]


def _work_of_routine(kernel: RoutineKernel) -> Work:
    """Return a routine's work with both sides of each branch, and the most iterations that the sizes allow, or one."""
    flops, touched = 0, Counter[tuple[Buffer, bool]]()
    pending = [(instruction, 1) for instruction in kernel.plain]
    while pending:
        instruction, times = pending.pop()
        for each in walk(operands_of(instruction)):
            if isinstance(each, Apply) and is_float(each.dtype):
                flops += times * _FLOPS.get(each.name, 1)
            elif isinstance(each, Access):
                touched[each.buffer, False] += times
        touched.update({(each.buffer, True): times for each in targets_of(instruction) if isinstance(each, Access)})
        if isinstance(instruction, For) and not same(instruction.variable.extent, MOST_ITERATIONS):
            times *= value_of(instruction.variable.extent)
        pending += [(inner, times) for body in bodies_of(instruction) for inner in body]
    moved = [(buffer.type, count) for (buffer, _), count in touched.items() if buffer.role is not Role.LOCAL]
    return Work(flops, sum(min(count, value_of(type.size)) * type.dtype.itemsize for type, count in moved))


class _Loops:
    """A kernel's loops, as far as they run on one launch."""

    def __init__(self, kernel: Kernel) -> None:
        self._ragged = {variable: limit for variable, limit in kernel.dynamic_bounds.items() if limit.variables}
        self._shortened = {
            variable: max(min(self._value(limit, {}), variable.extent), 0)
            for variable, limit in kernel.dynamic_bounds.items()
            if not limit.variables
        }

    def points(self, variables: Collection[Variable]) -> int:
        """Return how many values these take together. A ragged loop's limit depends on other loops' counters."""
        ragged = [variable for variable in variables if variable in self._ragged]
        bounding = list({other for variable in ragged for other in self._ragged[variable].variables})
        total = math.prod(self._shortened.get(v, v.extent) for v in variables if v not in ragged + bounding)
        if ragged:
            counters = dict(zip(bounding, np.indices([value_of(variable.extent) for variable in bounding])))
            counts = [
                np.clip(self._value(self._ragged[variable], counters), 0, value_of(variable.extent))
                for variable in ragged
            ]
            total *= int(np.prod(counts, axis=0).sum())
        return total

    def _value(self, index: Index, counters: Mapping[Variable, Any]) -> Any:
        total: Any = value_of(index.constant)
        for atom, factor in index.terms.items():
            if isinstance(atom, Variable):
                part = counters[atom]
            elif isinstance(atom, Lookup):
                part = value_of(atom.extent) - 1
            else:
                part = divmod(self._value(atom.numerator, counters), value_of(atom.divisor))[
                    not isinstance(atom, Quotient)
                ]
            total = total + value_of(factor) * part
        return total

    def reach(self, index: Index) -> tuple[int, int]:
        """Return the least and greatest value that it takes."""
        low, high = index.low, index.high
        for atom, factor in index.terms.items():
            if isinstance(atom, Variable) and atom in self._shortened:
                unused = factor * (atom.extent - max(self._shortened[atom], 1))
                low, high = low - min(unused, 0), high - max(unused, 0)
        return low, high


def _flops(kernel: Kernel, loops: _Loops) -> int:
    everywhere, product = kernel.axes + kernel.inner, kernel.product
    statements = [statement for nest in kernel.nests for statement in nest.statements]
    sums = [s.value for s in statements if s.combine and is_float(s.value.dtype)]
    total = sum(loops.points(term.variables if kernel.chain else everywhere) for term in sums)
    roots = [statement.value for statement in statements]
    if product:
        total += 2 * loops.points(kernel.axes + product.depth)
        roots += product.left, product.right
    # A value is computed once for each point of the loops that it varies with.
    varies: dict[Expression, frozenset[Variable]] = {}
    for expression in walk(roots):
        varies[expression] = expression.variables.union(*[varies[operand] for operand in expression.operands])
        if isinstance(expression, Dot):
            total += 2 * loops.points(varies[expression])
            varies[expression] -= {expression.depth}
        if isinstance(expression, Access) and expression.buffer.role is Role.LOCAL:
            varies[expression] |= set(kernel.axes) - {kernel.chain and kernel.chain.feature}
        if isinstance(expression, Apply | Running) and is_float(expression.dtype):
            total += _FLOPS.get(expression.name, 1) * loops.points(everywhere if kernel.ordered else varies[expression])
    return total


def _fetched(kernel: Kernel) -> Iterator[Access]:
    """Return the reads, less those of what an earlier step has just stored."""
    stored: set[Access] = set()
    if kernel.product:
        yield from accesses([kernel.product.left, kernel.product.right])
    for _, statements in (step for nest in kernel.nests for step in nest.steps):
        roots = evaluated(statements)
        yield from (read for read in accesses(roots) if read not in stored)
        stored.update(statement.target for statement in statements)


def _bytes(kernel: Kernel, places: Mapping[Buffer, _Argument], loops: _Loops) -> int:
    """Return the bytes that a launch moves.

    Each element counts once if it is read and once if it is written, however often that happens.
    """
    total = 0
    for used in (_fetched(kernel), kernel.writes):
        offsets: dict[tuple[int, int, int], set[Index]] = defaultdict(set)
        for access in used:
            if (place := places.get(access.buffer)) is not None:
                offsets[place.first, place.buffer_size, access.buffer.type.dtype.itemsize].add(
                    access.offset + place.offset
                )
        for (_, size, itemsize), indices in offsets.items():
            total += min(_elements(indices, loops), size) * itemsize
    return total


def _elements(offsets: Collection[Index], loops: _Loops) -> int:
    """Return how many distinct elements some accesses touch.

    Windows and shifted slices show the same elements again, and no more of them than their range holds.
    """
    runs: list[tuple[int, int, int, int]] = []  # of offsets whose ranges overlap: the ends, the spacing, the points
    for offset in sorted(offsets, key=loops.reach):
        (low, high), spacing = loops.reach(offset), math.gcd(*offset.terms.values())
        points = loops.points(offset.variables)
        if runs and low <= runs[-1][1]:
            first, last, step, earlier = runs.pop()
            runs.append((first, max(last, high), math.gcd(step, spacing, low - first), earlier + points))
        else:
            runs.append((low, high, spacing, points))
    return sum(min(points, (high - low) // (spacing or 1) + 1) for low, high, spacing, points in runs)
