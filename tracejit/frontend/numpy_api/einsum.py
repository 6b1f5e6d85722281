"""`einsum`, as diagonals, sums and contractions of two operands at a time."""

from __future__ import annotations

import itertools
import math
import operator
import string
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.numpy_api import convolutions
from tracejit.frontend.numpy_api.matrices import writable_diagonal
from tracejit.frontend.numpy_api.shapes import transpose
from tracejit.frontend.operands import as_array, as_result, supported
from tracejit.ir import ops
from tracejit.ir.graph import Shape, Value

implements = Registry()

# A label is its letter's place here. The axes of an ellipsis are -1, -2, ... from the right.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    value: Value
    labels: Shape


def _letters(text: str) -> list[Any]:
    text = text.replace(" ", "").replace("...", "*") if "*" not in text else "?"
    if wrong := set(text) - {*_LETTERS, "*"}:
        raise ValueError(f"invalid subscript {wrong.pop()!r} in einstein sum subscripts string")
    return [... if letter == "*" else _LETTERS.index(letter) for letter in text]


def _numbers(sublist: Any) -> list[Any]:
    labels = [label if label is ... else operator.index(label) for label in sublist]
    if not all(label is ... or 0 <= label < len(_LETTERS) for label in labels):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
    return labels


def _spelled_out(labels: list[Any], hidden: int) -> Shape:
    if labels.count(...) > 1:
        raise ValueError("einstein sum subscripts string contains more than one ellipsis in a term")
    if hidden < 0 or (hidden and ... not in labels):
        raise ValueError(
            "the einstein sum subscripts do not match the number of dimensions, and have no '...' to do so"
        )
    return tuple(axis for label in labels for axis in (range(-hidden, 0) if label is ... else [label]))


def _parsed(arguments: tuple) -> tuple[list[Any], list[Shape], Shape]:
    """Return the operands, their labels and the result's."""
    if isinstance(arguments[0], str):
        left, arrow, right = arguments[0].partition("->")
        operands, terms, wanted = arguments[1:], [*map(_letters, left.split(","))], _letters(right) if arrow else None
    else:
        paired = len(arguments) // 2 * 2
        operands, terms = arguments[:paired:2], [*map(_numbers, arguments[1:paired:2])]
        wanted = _numbers(arguments[-1]) if paired < len(arguments) else None
    if len(operands) != len(terms):
        raise ValueError(f"the einstein sum subscripts are for {len(terms)} operands, but {len(operands)} were given")
    arrays = [as_array(x) for x in operands]
    labels = [_spelled_out(term, a.ndim - len(term) + term.count(...)) for a, term in zip(arrays, terms)]
    uses = Counter(label for term in labels for label in term)
    if wanted is None:
        wanted = [..., *sorted(label for label, count in uses.items() if label >= 0 and count == 1)]
    result = _spelled_out(wanted, sum(label < 0 for label in uses))
    if len(set(result)) < len(result) or not uses.keys() >= set(result):
        raise ValueError("each output subscript of an einstein sum must appear once, and in an input too")
    return arrays, labels, result


def _diagonals(a: Any, labels: Shape) -> tuple[Any, Shape]:
    while len(set(labels)) < len(labels):
        pairs = itertools.combinations(range(len(labels)), 2)
        first, second = next((i, j) for i, j in pairs if labels[i] == labels[j])
        if a.shape[first] != a.shape[second]:
            raise ValueError(f"dimensions for collapsing an index don't match in an operand of shape {a.shape}")
        a = writable_diagonal(a, first, second)
        labels = (*[label for axis, label in enumerate(labels) if axis not in (first, second)], labels[first])
    return a, labels


def _summed(term: _Term, needed: set[int]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    if not axes:
        return term
    return _Term(ops.Reduce("add", axes)(term.value), tuple(label for label in term.labels if label in needed))


def _arranged(term: _Term, labels: Shape, extents: dict[int, int]) -> Value:
    """Return a term, transposed and broadcast."""
    order = tuple(term.labels.index(label) for label in labels if label in term.labels)
    value = term.value if list(order) == sorted(order) else ops.Transpose(order)(term.value)
    value = ops.reshape(value, [extents[label] if label in term.labels else 1 for label in labels])
    return ops.broadcast(value, tuple(extents[label] for label in labels))


def _product(left: _Term, right: _Term, labels: Shape, extents: dict[int, int]) -> _Term:
    if len(labels) == len({*left.labels, *right.labels}):
        return _Term(_arranged(left, labels, extents) * _arranged(right, labels, extents), labels)
    numbered = [*dict.fromkeys(left.labels + right.labels)].index
    contract = ops.Contract(*[tuple(map(numbered, listed)) for listed in (left.labels, right.labels, labels)])
    return _Term(convolutions.contract(contract, left.value, right.value), labels)


def _contracted(terms: list[_Term], result: Shape, extents: dict[int, int]) -> _Term:
    """Contract the terms greedily: next comes the pair that shares a label, shrinks the most, and then takes the least
    work.
    """

    def needed(*excluded: int) -> set[int]:
        return {*result, *(label for n, term in enumerate(terms) if n not in excluded for label in term.labels)}

    def volume(labels: Any) -> int:
        return math.prod(extents[label] for label in labels)

    def cost(pair: tuple[int, int]) -> tuple:
        left, right = (set(terms[number].labels) for number in pair)
        growth = volume((left | right) & needed(*pair)) - volume(left) - volume(right)
        return left.isdisjoint(right), growth, volume(left | right)

    terms = [_summed(term, needed(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        present = terms[first].labels + terms[second].labels
        labels = tuple(
            label for label in dict.fromkeys(result + present) if label in present and label in needed(*pair)
        )
        merged = _product(terms[first], terms[second], labels, extents)
        terms = [merged, *[term for number, term in enumerate(terms) if number not in pair]]
    return terms[0]


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, casting: Any = "safe", optimize: Any = False) -> Any:
    """Trace `np.einsum`.

    The order of contraction is chosen here, whatever `optimize` says.
    """
    arrays, all_labels, result = _parsed(operands)
    reduced = [_diagonals(a, labels) for a, labels in zip(arrays, all_labels)]
    if len(reduced) == 1 and len(result) == len(reduced[0][1]):
        ((a, labels),) = reduced
        return transpose(a, [labels.index(label) for label in result])[()]
    extents: dict[int, int] = {}
    for a, labels in reduced:
        for label, extent in zip(labels, a.shape):
            if extents.setdefault(label, extent) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                listed = " ".join(str(x.shape) for x in arrays)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    samples = [np.empty(0, a.dtype) for a in arrays]
    dtype = supported(np.einsum(",".join("i" * len(samples)) + "->", *samples, dtype=dtype, casting=casting).dtype)
    terms = []
    for a, labels in reduced:
        kept = tuple(label for label, extent in zip(labels, a.shape) if extent == extents[label])
        value = ops.reshape(ops.cast(a.read(), dtype), [extents[label] for label in kept])
        terms.append(_Term(value if len(arrays) == 2 else ops.widen(value), kept))
    value = ops.cast(_arranged(_contracted(terms, result, extents), result, extents), dtype)
    return as_result(value, None if optimize else _layout(reduced, result, extents))


def _layout(operands: list[tuple[Any, Shape]], result: Shape, extents: dict[int, int]) -> Shape:
    """Return the strides of an einsum's result.

    NumPy orders the loops over all labels as it does a ufunc's, and the result's axes follow them.
    """
    summed = sorted(extents.keys() - set(result))
    labels, walks = (*result, *summed), []
    shape = tuple(extents[label] for label in labels)
    for a, own in operands:
        steps = {label: step for label, extent, step in zip(own, a.shape, a.element_strides) if extent != 1}
        walks.append((shape, tuple(steps.get(label, 0) for label in labels)))
    return strides.compact(shape[: len(result)], strides.elementwise(shape, walks)[: len(result)])


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    factors = [as_array(x) for x in arrays]
    chained = 2 < len(factors) < len(_LETTERS) and all(x.ndim == 2 for x in factors[1:-1])
    if len(factors) == 2:
        return np.dot(*factors)
    if not chained or {factors[0].ndim, factors[-1].ndim} - {1, 2}:
        refuse("this form of `multi_dot` cannot be compiled. Use @.")
    if any(a.shape[-1] != b.shape[0] for a, b in itertools.pairwise(factors)):
        raise ValueError(f"shapes {[x.shape for x in factors]} not aligned")
    labels = [[1] if factors[0].ndim == 1 else [0, 1], *[[n, n + 1][: x.ndim] for n, x in enumerate(factors[1:], 1)]]
    return einsum(*[item for pair in zip(factors, labels) for item in pair])
