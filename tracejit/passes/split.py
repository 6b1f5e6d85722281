"""Splits long reductions into parts that run in parallel and are merged in a fixed order.

The parts depend on shapes alone, so a result has the same bits whatever the number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.graph import ArrayType
from tracejit.ir.index import Index, Variable, ceil_divide, ravel, round_up, volume
from tracejit.ir.locality import contiguous_axis
from tracejit.ir.loops import TRUE, Buffer, Kernel, Read, Rewriter, Statement, Step

_ENOUGH_ROWS = 16
_LONG_ROW = 1 << 17
_LONG_COLUMN = 1 << 11  # a column brings its neighbours into the cache with it
_PART_ELEMENTS = 1 << 14
_SHORTEST_PART = 64
_MOST_PARTS = 128
# Summing down wide rows reads each as a stream of its own, and a prefetcher follows only so many.
_WIDE = 256
_STREAMS = 8


def _reduces_columns(kernel: Kernel) -> bool:
    return contiguous_axis(kernel) in kernel.axes


def has_long_rows(kernel: Kernel) -> bool:
    """Whether sweeping the inner axes within one task would idle the other cores or overflow the cache."""
    length = volume(kernel.inner)
    if length <= _LONG_COLUMN:
        return False
    return _reduces_columns(kernel) or (length > _LONG_ROW and volume(kernel.axes) < _ENOUGH_ROWS)


def is_splittable(kernel: Kernel) -> bool:
    sweeps = [step.sweeps for step in kernel.steps]
    return sweeps[0] and not any(sweeps[1:]) and not kernel.ordered and not kernel.limits


def split_reductions(kernels: list[Kernel]) -> list[Kernel]:
    return [piece for kernel in kernels for piece in _split(kernel)]


def _part_length(kernel: Kernel) -> int:
    """How much of the reduction one part should cover."""
    rows, length = volume(kernel.axes), volume(kernel.inner)
    axis = contiguous_axis(kernel)
    if rows * length < 4 * _PART_ELEMENTS or (rows >= _ENOUGH_ROWS and axis not in kernel.axes):
        return length
    streamed = any(volume(read.variables) == rows * length for read in kernel.reads)
    if axis in kernel.axes and axis.extent >= _WIDE and streamed:
        return _STREAMS if length > 4 * _STREAMS else length
    return max(_SHORTEST_PART, _PART_ELEMENTS // rows, length // _MOST_PARTS) if length > 4 * _SHORTEST_PART else length


def _split(kernel: Kernel) -> list[Kernel]:
    if not is_splittable(kernel):
        return [kernel]
    whole, *rest = kernel.inner
    share = ceil_divide(_part_length(kernel), volume(rest))
    within = Variable(share if rest or share < _SHORTEST_PART else round_up(share, _SHORTEST_PART))
    part = Variable(ceil_divide(whole.extent, within.extent))
    if part.extent == 1:
        return [kernel]

    start = Index.of(part) * within.extent
    rewrite = Rewriter({whole: start + Index.of(within)})
    axes = (part, *kernel.axes)
    place = ravel([Index.of(variable) for variable in axes], [variable.extent for variable in axes])
    partials, merges = [], []
    for statement in kernel.steps[0].statements:
        if statement.combine:
            partial = Read(Buffer(ArrayType((volume(axes),), statement.value.dtype), strides=(1,)), place, TRUE)
            merges.append(Statement(statement.target, partial, statement.combine))
            statement = statement._replace(target=partial)
        partials.append(statement.rewritten(rewrite))
    first = Kernel(
        axes,
        tuple(variable for variable in (within, *rest) if variable.extent > 1),
        (Step(True, tuple(partials)),),
        kernel.sources,
        limits={within: start * -1 + whole.extent} if whole.extent % within.extent else {},
    )
    return [first, *_split(replace(kernel, inner=(part,), steps=(Step(True, tuple(merges)), *kernel.steps[1:])))]
