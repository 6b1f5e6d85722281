"""Splits long reductions into parts that run in parallel and are merged in a fixed order.

The parts depend on shapes alone, so a result has the same bits whatever the number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.graph import ArrayType
from tracejit.ir.index import Index, Variable, ceil_divide, position, round_up, volume
from tracejit.ir.locality import contiguous_axis
from tracejit.ir.loops import TRUE, Buffer, Kernel, Read, Rewriter, Statement, Step
from tracejit.ir.target import Parallelism

_LONG_COLUMN = 1 << 11  # a column brings its neighbours into the cache with it
_SHORTEST_PART = 64
_WIDE = 256  # rows this long are each read as a stream of their own when summed down


def _reduces_columns(kernel: Kernel) -> bool:
    return contiguous_axis(kernel) in kernel.axes


def has_long_rows(kernel: Kernel, wanted: Parallelism) -> bool:
    """Return whether sweeping the inner axes within one task would idle the other cores or overflow the cache."""
    length = volume(kernel.inner)
    if length <= _LONG_COLUMN:
        return False
    return _reduces_columns(kernel) or (length > wanted.long_row and volume(kernel.axes) < wanted.rows)


def is_splittable(kernel: Kernel) -> bool:
    inner_loops = [step.inner_loops for step in kernel.steps]
    return inner_loops[0] and not any(inner_loops[1:]) and not kernel.ordered and not kernel.dynamic_bounds


def split_reductions(kernels: list[Kernel], wanted: Parallelism) -> list[Kernel]:
    return [piece for kernel in kernels for piece in _split(kernel, wanted)]


def _part_length(kernel: Kernel, wanted: Parallelism) -> int:
    """How much of the reduction one part should cover."""
    rows, length = volume(kernel.axes), volume(kernel.inner)
    axis = contiguous_axis(kernel)
    if rows * length < 4 * wanted.part_elements or (
        axis not in kernel.axes and (rows >= wanted.rows or length <= _LONG_COLUMN)
    ):
        return length
    streamed = any(volume(read.variables) == rows * length and not read.offset.lookups() for read in kernel.reads)
    if wanted.streams and axis in kernel.axes and axis.extent >= _WIDE and streamed:
        return wanted.streams if length > 4 * wanted.streams else length
    return (
        max(_SHORTEST_PART, wanted.part_elements // rows, length // wanted.most_parts)
        if length > 4 * _SHORTEST_PART
        else length
    )


def _split(kernel: Kernel, wanted: Parallelism) -> list[Kernel]:
    if not is_splittable(kernel):
        return [kernel]
    whole, *rest = kernel.inner
    share = ceil_divide(_part_length(kernel, wanted), volume(rest))
    within = Variable(share if rest or share < _SHORTEST_PART else round_up(share, _SHORTEST_PART))
    part = Variable(ceil_divide(whole.extent, within.extent))
    if part.extent == 1:
        return [kernel]

    start = Index.of(part) * within.extent
    rewrite = Rewriter({whole: start + Index.of(within)})
    axes = (part, *kernel.axes)
    place = position(axes)
    partials, merges = [], []
    for statement in kernel.steps[0].statements:
        if statement.combine:
            partial = Read(Buffer(ArrayType((volume(axes),), statement.value.dtype), strides=(1,)), place, TRUE)
            merges.append(Statement(statement.target, partial, statement.combine))
            statement = statement._replace(target=partial)
        partials.append(statement.rewritten(rewrite))
    summing, finishing = kernel.stages or (kernel.sources, kernel.sources)
    first = Kernel(
        axes,
        tuple(variable for variable in (within, *rest) if variable.extent > 1),
        (Step(True, tuple(partials)),),
        summing,
        dynamic_bounds={within: start * -1 + whole.extent} if whole.extent % within.extent else {},
        group=kernel.group,
    )
    steps = Step(True, tuple(merges)), *kernel.steps[1:]
    return [first, *_split(replace(kernel, inner=(part,), steps=steps, sources=finishing, stages=()), wanted)]
