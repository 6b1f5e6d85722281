"""The extents of a library step's results, as formulas over its operands.

A step holds no symbolic size, so one routine serves all sizes. Its types have `ANY` for an extent that varies. For each
of those in its results it has a *formula*: a Python expression such as `item0.shape[-1] // 2 + 1`. A formula is only a
guess, made from the runs seen so far, and the step compares it with the real extent on every call.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from tracejit.ir.graph import ArrayType, Shape
from tracejit.ir.sizes import Size, maximum, minimum

ANY = -1
FROM_DATA = "+0"  # in the place of a formula, if nothing predicts the extent. It is 0 if the step fails

_OF_ONE = ("{0} - 1", "{0} + 1", "{0} // 2 + 1", "2 * {0} - 2", "{0} * ({0} - 1) // 2")
_OF_TWO = ("min({0}, {1})", "max({0}, {1})", "{0} + {1} - 1", "{0} - {1} + 1", "{0} + {1}", "{0} * {1}")
_LEAST_TELLING = 5  # a smaller extent is more likely a constant than what some formula gives
_MOST_TERMS = 8  # that are tried in pairs

# What a formula sees of an operand: an array's type, the value of an integer argument, or nothing.
Item = ArrayType | int | None


class Sample(NamedTuple):
    """One run of a step."""

    items: tuple[Item, ...]
    shapes: tuple[Shape, ...]  # of its results


def without_sizes(array: ArrayType) -> ArrayType:
    if Size not in map(type, array.shape):
        return array
    return array.with_shape([ANY if type(n) is Size else n for n in array.shape])


@lru_cache(maxsize=4096)
def _compiled(formula: str) -> CodeType:
    return compile(formula, "<tracejit step>", "eval")


def evaluate(formula: str, items: Sequence[Any]) -> int:
    """Return a formula's value, which is symbolic if the items' sizes are."""
    names = {f"item{number}": item for number, item in enumerate(items)}
    return eval(_compiled(formula), {"min": minimum, "max": maximum}, names)


def own_formulas(number: int, type: ArrayType) -> list[str]:
    """Return the formulas of a result that has the shape of an operand."""
    return [f"item{number}.shape[{axis}]" for axis, n in enumerate(type.shape, -len(type.shape)) if n == ANY]


def reads_only_shapes(formula: str) -> bool:
    return formula != FROM_DATA and not re.search(r"item\d+\b(?!\.)", formula)


def filled(types: Sequence[ArrayType], extents: Sequence[int]) -> list[ArrayType]:
    """Return the types with the next of `extents` in the place of each `ANY`."""
    remaining = iter(extents)
    return [type.with_shape([next(remaining) if n == ANY else n for n in type.shape]) for type in types]


def _terms(items: Sequence[Item]) -> Iterator[str]:
    """Yield the sizes that a step is given. Axes count from the end, where those of a `vmap` do not move them."""
    yield from (f"item{number}" for number, item in enumerate(items) if isinstance(item, int))
    arrays = [(f"item{number}", len(item.shape)) for number, item in enumerate(items) if type(item) is ArrayType]
    yield from (f"{name}.shape[{axis}]" for name, rank in arrays for axis in range(-rank, 0))
    yield from (f"{name}.size" for name, rank in arrays if rank > 1)


def _candidates(items: Sequence[Item], extent: int, has_evidence: bool) -> Iterator[str]:
    terms = list(_terms(items))
    varying = [term for term in terms if type(evaluate(term, items)) is Size]
    yield from varying
    if extent >= _LEAST_TELLING:
        yield from (form.format(term) for form in _OF_ONE for term in varying)
    yield str(extent)
    if has_evidence:  # with one run, some formula would fit by chance
        yield from terms
        yield from (form.format(term) for form in _OF_ONE for term in terms)
        yield from (form.format(*pair) for form in _OF_TWO for pair in itertools.permutations(terms[:_MOST_TERMS], 2))


def guess(samples: Sequence[Sample], items: Sequence[Item], result: int, axis: int) -> str | None:
    """Return the simplest formula that gives one extent of every sample, or None. The last sample is of `items`."""
    for formula in _candidates(items, samples[-1].shapes[result][axis], len(samples) > 1):
        if all(evaluate(formula, each.items) == each.shapes[result][axis] for each in samples):
            return formula
    return None
