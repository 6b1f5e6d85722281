"""Integers that stand for a whole class of sizes, for cost models and other heuristics that compute with them."""

from __future__ import annotations

from tracejit.ir.assumptions import choice
from tracejit.ir.sizes import Size, value_of

_RATIO = 16  # between the ends of a class
_LARGEST = 1 << 40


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
