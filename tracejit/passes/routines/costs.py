"""Estimates the time of a routine's loops, as scalar code and as vectors. The unit is a scalar addition."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tracejit.ir.divergence import Divergence, is_cheap, is_uniform
from tracejit.ir.expressions import TRUE, Apply, Expression, Literal, Load, walk
from tracejit.ir.locality import cost_of
from tracejit.ir.routines import (
    MOST_ITERATIONS,
    Body,
    For,
    If,
    Instruction,
    Locate,
    Require,
    While,
    as_index,
    bodies_of,
    operands_of,
    targets_of,
)
from tracejit.ir.sizes import Size, same

GUESSED_TRIPS = 16  # of a loop that the data ends
_TYPICAL_LENGTH = 128  # of a symbolic loop that fills a vector
_VECTOR = 3  # an operation on all the lanes, which are two registers
_GATHERED, _SCATTERED = 4, 6  # for each lane
_BRANCH = 3  # with its share of mispredictions
_DIVERGENCE = 2  # the longest of the lanes' loops over the mean
_DIVISIONS = "floor_divide", "remainder", "fmod"
_DIVISION = 10
_LIBRARY = 40  # the least cost of a function that takes one lane at a time


def most_trips(loop: For | While) -> int:
    """Return a loop's iterations if the sizes decide them, and otherwise a guess."""
    is_guessed = isinstance(loop, While) or loop.condition is not TRUE or same(loop.variable.extent, MOST_ITERATIONS)
    return GUESSED_TRIPS if is_guessed or not isinstance(loop, For) or loop.is_ragged else loop.variable.extent


def typical_trips(loop: For | While, lanes: int) -> int:
    """Return a number for a loop's iterations. A symbolic one is only long or short, so it costs one guard."""
    trips = most_trips(loop)
    return trips if type(trips) is not Size else _TYPICAL_LENGTH if trips >= lanes else lanes // 4


def is_counted_by_sizes(loop: For) -> bool:
    return (index := as_index(loop.iterations)) is not None and not index.terms


def _computed(instruction: Instruction) -> Iterable[Expression]:
    roots = [*operands_of(instruction), *targets_of(instruction)]
    return [each for each in walk(roots) if isinstance(each, Apply | Load)]


def _divides(expression: Expression) -> bool:
    if not (isinstance(expression, Apply) and expression.name in _DIVISIONS and expression.dtype.kind in "iu"):
        return False
    return not (isinstance(divisor := expression.operands[1], Literal) and int(divisor.number).bit_count() == 1)


def _scalar(expression: Expression) -> int:
    is_integer = expression.dtype.kind in "biu"
    return _DIVISION if _divides(expression) else 1 if is_integer else cost_of([expression])


def scalar_cost(body: Body, of_loop: Callable[[For | While], int]) -> int:
    """Return the time of one run of a body, given that of each loop in it."""
    total = 1
    for each in body:
        total += sum(map(_scalar, _computed(each))) + isinstance(each, Locate | Require)
        if isinstance(each, If):
            total += _BRANCH + sum(scalar_cost(side, of_loop) for side in bodies_of(each)) // 2
        elif isinstance(each, For | While):
            total += of_loop(each)
    return total


def work_of(body: Body) -> int:
    """Return the time of one run of a body as scalar code, which may be a symbolic size."""
    return scalar_cost(body, lambda loop: most_trips(loop) * work_of(loop.body))


def vector_cost(body: Body, divergence: Divergence, lanes: int) -> int:
    """Return the time of one run of a body for all the lanes."""

    def operation(expression: Expression, is_stored: bool) -> int:
        if is_uniform(divergence.stride(expression)):
            return _scalar(expression)
        if isinstance(expression, Load):
            is_whole = divergence.is_side_by_side(expression)
            return _VECTOR if is_whole else lanes * (_SCATTERED if is_stored else _GATHERED)
        is_serial = _scalar(expression) >= _LIBRARY or (_divides(expression) and not divergence.usually(expression))
        return (_scalar(expression) + 2) * lanes if is_serial else _VECTOR * _scalar(expression)

    total = 1
    for each in body:
        total += sum(operation(x, x in targets_of(each)) for x in _computed(each))
        diverges = not all(is_uniform(divergence.stride(x)) for x in operands_of(each))
        inner = [vector_cost(side, divergence, lanes) for side in bodies_of(each)]
        if isinstance(each, For | While):
            total += typical_trips(each, lanes) * (_DIVERGENCE * (inner[0] + 2 * _VECTOR) if diverges else inner[0])
        elif isinstance(each, If) and diverges:
            total += sum(inner) + sum(_VECTOR if is_cheap(side) else _VECTOR + _BRANCH for side in bodies_of(each))
        elif isinstance(each, If):
            total += _BRANCH + sum(inner) // 2
        elif isinstance(each, Locate | Require):
            total += 2 * _VECTOR if diverges else 1
    return total
