"""Splits long reductions into parts that run in parallel and are merged in a fixed order.

The parts depend on shapes alone, so a result has the same bits whatever the number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import TRUE, Apply, Buffer, Expression, Position, Read, Rewriter, size_value
from tracejit.ir.graph import INT64, ArrayType
from tracejit.ir.index import Index, Variable, ceil_divide, position, round_up, volume
from tracejit.ir.locality import coalesced, contiguous_axis
from tracejit.ir.loops import Kernel, Statement, Step
from tracejit.ir.size_classes import all_at_least
from tracejit.ir.sizes import Size, exact_quotient, maximum, minimum, same
from tracejit.ir.target import Parallelism
from tracejit.passes.kernels.second_loops import corrections

_LONG_COLUMN = 1 << 11  # a column brings its neighbours into the cache with it
_SHORTEST_PART = 64
_SEQUENTIAL_PART = 128  # rows of a matrix, beside which a part's own row of sums is little to write and read
_WIDE = 256  # rows this long are each read as a stream of their own when summed down
_TEAM_COLUMN = 256  # the shortest part of a column that keeps a block of threads busy
_BUSY_COLUMNS, _BUSY_ROWS = 1 << 16, 1 << 11  # parts of each that fill a large GPU


def _reduces_columns(kernel: Kernel) -> bool:
    return contiguous_axis(kernel) in kernel.axes


@choice
def has_long_rows(kernel: Kernel, parallelism: Parallelism) -> bool:
    """Return whether sweeping the inner axes within one task would idle the other cores or overflow the cache."""
    length = volume(kernel.inner)
    if type(length) is not Size and length <= _LONG_COLUMN:
        return False
    if _reduces_columns(kernel):
        return length > _LONG_COLUMN
    return all_at_least((length, parallelism.long_row + 1), (parallelism.rows - 1, volume(kernel.axes)))


def _inner_loops(kernel: Kernel) -> list[int]:
    return [number for number, step in enumerate(kernel.steps) if step.inner_loops]


def is_splittable(kernel: Kernel, parallelism: Parallelism) -> bool:
    if not kernel.steps[0].inner_loops or kernel.ordered or kernel.dynamic_bounds or kernel.chain or kernel.serial:
        return False
    return len(_inner_loops(kernel)) == 1 or (parallelism.teams and corrections(kernel) is not None)


def split_reductions(kernels: list[Kernel], parallelism: Parallelism) -> list[Kernel]:
    return [piece for kernel in kernels for piece in _split(kernel, parallelism)]


@choice
def _part_length(kernel: Kernel, parallelism: Parallelism) -> int:
    """Return how much of the reduction one part should cover."""
    rows, length = volume(kernel.axes), volume(kernel.inner)
    is_large, is_long = (rows * length, 4 * parallelism.part_elements), (length, 4 * _SHORTEST_PART + 1)
    even = maximum(_SHORTEST_PART, parallelism.part_elements // rows, length // parallelism.most_parts)
    if not _reduces_columns(kernel):
        return even if all_at_least((parallelism.rows - 1, rows), is_large, (length, _LONG_COLUMN + 1)) else length
    if not all_at_least((length, 4 * (parallelism.streams or _SHORTEST_PART) + 1), is_large):
        return length
    axis, loops = contiguous_axis(kernel), {*kernel.axes, *kernel.inner}
    streamed = any(read.variables == loops and not read.offset.lookups() for read in kernel.reads)
    if parallelism.streams and streamed and axis and axis.extent >= _WIDE:
        return parallelism.streams
    return even if all_at_least(is_long) else length


@choice
def _part_length_for_teams(kernel: Kernel, parallelism: Parallelism) -> int:
    """Return how much of the reduction one part should cover, where a block of threads shares each part.

    A part with two inner loops is kept short enough to stay in registers between them.
    """
    rows, length, rereads = volume(kernel.axes), volume(kernel.inner), len(_inner_loops(kernel)) > 1
    if length <= _LONG_COLUMN:
        return length
    if _reduces_columns(kernel):
        parts = _LONG_COLUMN if rereads else minimum(ceil_divide(_BUSY_COLUMNS, rows), _LONG_COLUMN)
        return maximum(ceil_divide(length, parts), _TEAM_COLUMN) if rows < _BUSY_COLUMNS // 4 else length
    if not all_at_least((length, 2 * parallelism.part_elements + 1), (_BUSY_ROWS // 2 - 1, rows)):
        return length
    even = maximum(rows * length // _BUSY_ROWS, parallelism.part_elements // 2)
    return minimum(even, parallelism.part_elements) if rereads else even


@choice
def _is_vector_times_matrix(kernel: Kernel) -> bool:
    """Return whether a sum down columns is a deep product, whose terms a BLAS too would add one after another."""
    if len(kernel.inner) != 1 or len(kernel.steps[0].statements) != 1:
        return False
    _, term, combine = kernel.steps[0].statements[0]
    is_product = combine == "add" and isinstance(term, Apply) and term.name == "multiply" and term.dtype.char in "fd"
    axis = contiguous_axis(kernel)
    is_scaled = any(x.variables and axis not in x.variables for x in term.operands)
    return is_product and is_scaled and volume(kernel.inner) > 2 * _SEQUENTIAL_PART


def _split(kernel: Kernel, parallelism: Parallelism) -> list[Kernel]:
    if not is_splittable(kernel, parallelism):
        return [kernel]
    length = (_part_length_for_teams if parallelism.teams else _part_length)(kernel, parallelism)
    if same(length, volume(kernel.inner)):
        return [kernel]
    is_sequential = same(length, parallelism.streams or 0) and _is_vector_times_matrix(kernel)
    length = _SEQUENTIAL_PART if is_sequential else length
    outer, (whole, *rest) = list[Variable](), kernel.inner
    while parallelism.teams and volume(rest) >= 2 * length:
        outer, (whole, *rest) = [*outer, whole], rest
    share = ceil_divide(length, volume(rest))
    within = Variable(share if rest or share < _SHORTEST_PART else round_up(share, _SHORTEST_PART))
    part = Variable(ceil_divide(whole.extent, within.extent))
    if part.extent == 1:
        return [kernel]

    start = Index.of(part) * within.extent
    # A CPU's parts always have a bound. It keeps them out of the lanes, which must not depend on a remainder.
    is_loop = within.extent != 1
    is_ragged = is_loop and (not parallelism.teams or exact_quotient(whole.extent, within.extent) is None)
    rewrite, left = Rewriter({whole: start + Index.of(within) if is_loop else start}), start * -1 + whole.extent
    axes = (*outer, part, *kernel.axes)
    partials: dict[tuple[Expression, str], Read] = {}

    def partial(value: Expression, combine: str) -> Read:
        result = Read(Buffer(ArrayType((volume(axes),), value.dtype), strides=(1,)), position(axes), TRUE)
        return partials.setdefault((value, combine), result)

    steps, (_, *second) = list(kernel.steps), _inner_loops(kernel)
    statements = steps[0].statements
    steps[0] = Step(True, tuple(s._replace(value=partial(s.value, s.combine)) for s in statements if s.combine))
    # Reductions of one value share a partial result, so they must share its statement too.
    loops = [[*dict.fromkeys(s._replace(target=partial(s.value, s.combine)) if s.combine else s for s in statements)]]
    if second:
        known, found = len(partials), corrections(kernel) or {}
        terms = Position(left * volume(rest)), size_value(within.extent * volume(rest), INT64)
        count = Apply("minimum", INT64, terms) if is_ragged else terms[1]
        steps[second[0]] = Step(True, tuple(s._replace(value=c.merged(partial, count)) for s, c in found.items()))
        loops.append([Statement(target, *reduction) for reduction, target in list(partials.items())[known:]])
    summing, finishing = (not second and kernel.stages) or (kernel.sources, kernel.sources)
    first = Kernel(
        axes,
        (within, *rest) if is_loop else tuple(rest),
        tuple(Step(True, tuple(statement.rewritten(rewrite) for statement in loop)) for loop in loops),
        summing,
        dynamic_bounds={within: left} if is_ragged else {},
        group=kernel.group,
        sequential=is_sequential,
    )
    merge = replace(kernel, inner=(*outer, part), steps=tuple(steps), sources=finishing, stages=())
    return [first, *_split(coalesced(merge) if outer else merge, parallelism)]
