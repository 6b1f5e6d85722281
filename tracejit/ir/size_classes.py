"""Integers that stand for a whole class of sizes, for cost models and other heuristics that compute with them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from tracejit.ir.assumptions import choice
from tracejit.ir.sizes import Monomial, Operation, Size, lowest, value_of

_RATIO = 16  # between the ends of a class
_LARGEST = 1 << 40
_MOST_WIDENED = 3  # sizes whose classes `cheapest` tries in every combination


@choice
def size_class(size: int, most: int = _LARGEST, ratio: int = _RATIO) -> int:
    """Return the geometric middle of a size's class, or `most` for all from there on.

    The classes lie between the powers of `ratio`, and 0 and 1 have their own. Constant sizes are rounded too, so a
    choice that changes the order of a sum may rest on this.
    """
    if size >= most:
        return most
    low, value = 1, value_of(size)
    while low * ratio <= value:
        low *= ratio
    if value < 2:
        return int(size)
    is_inside = max(low, 2) <= size < low * ratio  # which leaves the guards
    assert is_inside
    return min(max(round(low * ratio**0.5), 2), most)


def estimate(size: int, most: int = _LARGEST, ratio: int = _RATIO) -> int:
    """Return a constant size as it is, and a symbolic one's class. It is for choices that change nothing but speed."""
    return size_class(size, most, ratio) if type(size) is Size else size


@choice
def cheapest(costs: Callable[..., Sequence[Any]], sizes: Sequence[int], classes: Sequence[int]) -> int:
    """Return the position of the least of `costs(*sizes)`, with each size rounded down to one of `classes` as a float.

    The guards span all the neighbouring classes that have the same answer. To find those, `costs` is given arrays.
    """
    own = {size: max(bisect.bisect(classes, value_of(size)) - 1, 0) for size in sizes}
    symbolic = [size for size in own if type(size) is Size]
    if not symbolic:
        found = costs(*[float(classes[own[size]]) for size in sizes])
        return min(range(len(found)), key=found.__getitem__)
    # The others keep to the classes around their own, which bounds the work.
    tried = {size: range(own[size], own[size] + 1) for size in own}
    for place, size in enumerate(symbolic):
        first = max(bisect.bisect(classes, lowest(size)) - 1, 0)
        tried[size] = range(first if place < _MOST_WIDENED else max(own[size] - 1, first), len(classes))
    grids = dict(zip(symbolic, np.ix_(*[np.array(classes, float)[tried[size]] for size in symbolic])))
    found = costs(*[grids.get(size, float(classes[own[size]])) for size in sizes])
    answers = np.argmin(np.broadcast_arrays(*found, *grids.values())[: len(found)], axis=0)
    box = [slice(at := own[size] - tried[size].start, at + 1) for size in symbolic]
    answer = int(answers[tuple(box)].item())
    for upwards, (place, size) in itertools.product((True, False), enumerate(symbolic)):
        while (box[place].stop < len(tried[size])) if upwards else box[place].start:
            wider = slice(box[place].start - (not upwards), box[place].stop + upwards)
            if (answers[(*box[:place], wider, *box[place + 1 :])] != answer).any():
                break
            box[place] = wider
    for size, part in zip(symbolic, box):
        span = tried[size][part]
        is_inside = (not span.start or size >= classes[span.start]) and (
            span.stop == len(classes) or size < classes[span.stop]
        )
        assert is_inside
    return answer


@choice
def all_at_least(*pairs: tuple[int, int]) -> bool:
    """Return whether a >= b for every pair (a, b). If not, at most one of them leaves a guard."""
    failing = [(a, b) for a, b in pairs if value_of(a - b) < 0]
    return all(a >= b for a, b in sorted(failing, key=lambda pair: type(pair[0] - pair[1]) is Size) or pairs)


@lru_cache(maxsize=4096)  # nested operations repeat their operands
def divides_by_size(size: int) -> bool:
    """Return whether a size has a quotient by another."""
    factors = {factor for monomial in size.terms for factor in monomial} if type(size) is Size else set()
    return any(
        type(factor.operands[1]) is Size if factor.name == "//" else any(map(divides_by_size, factor.operands))
        for factor in factors
        if isinstance(factor, Operation)
    )


def changes_sign(size: int) -> bool:
    """Return whether a size is negative or not according to remainders alone, so that a guard would test parity."""
    if type(size) is not Size:
        return False
    trend, low, high = _trend(size)
    return not any(trend.values()) and math.ceil(low) < 0 <= high


@lru_cache(maxsize=4096)
def _trend(size: int) -> tuple[dict[Monomial, Fraction], Fraction, Fraction]:
    """Return a size's terms if its divisions by constants were exact, and the least and most that it adds to those."""
    terms = size.terms if type(size) is Size else {(): size}
    trend: dict[Monomial, Fraction] = defaultdict(Fraction)
    low = high = Fraction(terms.get((), 0))
    for monomial, factor in terms.items():
        match monomial:
            case (Operation(name="//", operands=(numerator, divisor)),) if type(divisor) is int:
                inner, least, most = _trend(numerator)
                ends = [end * factor / divisor for end in (least - divisor + 1, most)]
                low, high = low + min(ends), high + max(ends)
                for key, x in inner.items():
                    trend[key] += x * factor / divisor
            case (_, *_):
                trend[monomial] += factor
    return trend, low, high
