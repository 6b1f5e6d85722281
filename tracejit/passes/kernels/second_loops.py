"""Lets a reduction that needs another's result be split along with it, so that the two read their input once.

Each part runs the second inner loop with its own result of the first, and the merge corrects for the difference.
That is possible for the moments about a mean, and for the position of an extreme.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import Access, Apply, Expression, accesses, cast, literal, select, widened
from tracejit.ir.graph import BOOL
from tracejit.ir.loops import Kernel, Statement

# partial(value, combine) has each part reduce `value`, and returns where the merge finds the result.
Partial = Callable[[Expression, str], Access]


class Moment(NamedTuple):
    """The sum of (term - centre) ** order, where the first loop sums `term` and `centre` is a multiple of that sum.

    A centre of any other kind may be finite where a part's mean is not, and nothing could correct for that.
    """

    first: Statement
    centre: Expression
    order: int

    def merged(self, partial: Partial, count: Expression) -> Expression:
        """Return a part's contribution, by the formula of Chan, Golub and LeVeque. It has `count` terms."""
        term, dtype = self.first.value, self.centre.dtype

        def apply(name: str, *operands: Expression) -> Expression:
            return Apply(name, dtype, operands)

        mean = apply("divide", partial(term, "add"), cast(count, dtype))
        deviation, is_centred = apply("subtract", term, mean), Apply("equal", BOOL, (mean, self.centre))
        shift = select(is_centred, literal(0, dtype), apply("subtract", mean, self.centre))  # both may have overflowed
        residue = partial(deviation, "add")  # of the rounding of the part's mean
        linear = apply("add", residue, apply("multiply", cast(count, dtype), shift))
        if self.order == 1:
            return linear
        squares = partial(apply("multiply", deviation, deviation), "add")
        moved = apply("add", squares, apply("multiply", shift, apply("add", residue, linear)))
        overflowed = Apply("equal", BOOL, (squares, literal(math.inf, dtype)))
        return select(overflowed, squares, apply("maximum", moved, literal(0, dtype)))


class FirstPosition(NamedTuple):
    """The least `position` at which `element` attains `extreme`, which the first loop finds."""

    first: Statement
    element: Expression
    extreme: Expression
    position: Expression
    nowhere: Expression

    def merged(self, partial: Partial, count: Expression) -> Expression:
        """Return a part's position, if its extreme is the whole's."""
        assert self.first.combine is not None
        own = cast(partial(self.first.value, self.first.combine), self.element.dtype)
        found = partial(select(_attains(self.element, own), self.position, self.nowhere), "minimum")
        return select(_attains(own, self.extreme), found, self.nowhere)


def _attains(element: Expression, extreme: Expression) -> Expression:
    equal = Apply("equal", BOOL, (element, extreme))
    if element.dtype.kind in "biu":
        return equal
    return Apply("bitwise_or", BOOL, (equal, Apply("not_equal", BOOL, (element, element))))


def corrections(kernel: Kernel) -> dict[Statement, Moment | FirstPosition] | None:
    """Return how to merge each statement of a kernel's second inner loop, or None unless all can be."""
    _, second, *others = [number for number, step in enumerate(kernel.steps) if step.inner_loops]
    earlier = [statement for step in kernel.steps[:second] for statement in step.statements]
    written = [statement.target.buffer for statement in earlier]
    if others or len(set(written)) < len(written):
        return None

    def is_unchanged(*values: Expression) -> bool:
        return not any(access.buffer in written for access in accesses(values))

    definitions: dict[Expression, Expression] = {s.target: s.value for s in earlier if not s.combine}
    firsts = [statement for statement in earlier if statement.combine and is_unchanged(statement.value)]
    found: dict[Statement, Moment | FirstPosition] = {}
    for statement in kernel.steps[second].statements:
        for first in firsts:
            moment = _as_moment(statement, first)
            if moment and _unscaled(moment.centre, definitions) is first.target:
                found[statement] = moment
            elif (place := _as_position(statement, first, definitions)) and is_unchanged(place.position):
                found[statement] = place
        if statement not in found:
            return None
    return found


def _as_moment(statement: Statement, first: Statement) -> Moment | None:
    if statement.combine != "add" or first.combine != "add" or first.value.dtype.kind != "f":
        return None
    deviation, order = statement.value, 1
    if isinstance(deviation, Apply) and deviation.name == "multiply" and len(set(deviation.operands)) == 1:
        deviation, order = deviation.operands[0], 2
    match deviation:
        case Apply("subtract", _, (term, centre)) if term is first.value:
            return Moment(first, centre, order)
    return None


def _is_constant(x: Expression) -> bool:
    """Return whether a value is made of literals and sizes alone."""
    return not x.variables and not accesses([x])


def _unscaled(value: Expression, definitions: dict[Expression, Expression]) -> Expression:
    """Return what `value` is a constant multiple of."""
    match definitions.get(value, value):
        case Apply("multiply" | "divide", _, (x, factor)) if _is_constant(factor):
            return _unscaled(x, definitions)
        case Apply("multiply", _, (factor, x)) if _is_constant(factor):
            return _unscaled(x, definitions)
        case Apply("cast", dtype, (x,)) if is_float(dtype):
            return _unscaled(x, definitions)
        case other:
            return other


def _as_position(
    statement: Statement, first: Statement, definitions: dict[Expression, Expression]
) -> FirstPosition | None:
    if statement.combine != "minimum" or first.combine not in ("maximum", "minimum"):
        return None
    match statement.value:
        case Apply("where", _, (condition, position, nowhere)) if _is_constant(nowhere):
            equal = condition.operands[0] if isinstance(condition, Apply) and condition.name != "equal" else condition
            if len(equal.operands) != 2 or condition is not _attains(*equal.operands):
                return None
            element, extreme = equal.operands
            # The extreme of 16-bit floats is found in float32, and both casts are exact.
            is_result = definitions.get(extreme, extreme) is cast(first.target, element.dtype)
            if is_result and first.value is widened(element):
                return FirstPosition(first, element, extreme, position, nowhere)
    return None
