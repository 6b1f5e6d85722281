"""Correlation by evaluation and interpolation, which takes outputs + taps - 1 products instead of outputs * taps.

    y = result(left(x) * right(w))    gives    y[o] = sum(x[o + k] * w[k])

The polynomials are evaluated at pairs of opposite points, at infinity, and at zero if a point is still missing. A
pair shares its even and its odd terms, so each transform is a sparse matrix and a round of sums and differences.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracejit.codegen.vectors import Operand, Vector, intrinsic

# For each number of products, the multiples of 1/8 that magnify rounding least. Their powers are exact in float32.
# Four outputs of three taps magnify it half as much as they would at the customary points, 1 and 2.
_POSITIVE_POINTS = {
    3: (0.625,),
    4: (1.0,),
    5: (0.375, 1.25),
    6: (0.625, 1.5),
    7: (0.25, 0.875, 1.75),
    8: (0.5, 1.0, 2.0),
    9: (0.25, 0.625, 1.125, 2.375),
    10: (0.375, 0.875, 1.25, 2.125),
}
MOST_POINTS = max(_POSITIVE_POINTS)

Transform = Sequence[np.ndarray]  # matrices, applied in turn


class Algorithm(NamedTuple):
    outputs: int
    taps: int
    left: Transform
    right: Transform
    result: Transform
    magnification: float  # of rounding errors on random data, against the direct sum's

    def __hash__(self) -> int:
        return hash(self[:2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Algorithm) and self[:2] == other[:2]

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


@cache
def algorithm(outputs: int, taps: int) -> Algorithm:
    count = outputs + taps - 1
    points = [sign * point for point in _POSITIVE_POINTS[count] for sign in (1, -1)] + [0.0] * (1 - count % 2)
    others = [[other for other in points if other != point] for point in points]
    weights = np.array([np.prod(point - np.array(rest)) for point, rest in zip(points, others)] + [1])

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    left = np.array([[*np.atleast_1d(np.poly(rest))[::-1], 0] for rest in others] + [np.poly(points)[::-1]])
    right, result = evaluation(taps), (evaluation(outputs) / weights[:, None]).T
    variances = np.square(result) @ (np.square(left).sum(1) * np.square(right).sum(1))

    plain, scaled = np.eye(count), np.eye(count)
    for pair, point in enumerate(_POSITIVE_POINTS[count]):
        place = np.s_[2 * pair : 2 * pair + 2]
        plain[place, place] = [[1, 1], [1, -1]]
        scaled[place, place] = [[1, point], [1, -point]]
    return Algorithm(
        outputs,
        taps,
        (_cleaned(np.linalg.solve(scaled, left)), scaled),
        (_cleaned(np.linalg.solve(scaled, right)), scaled),
        (plain, _cleaned(result @ np.linalg.inv(plain))),
        float(np.sqrt(variances.max() / taps)),
    )


@cache
def worst_magnifications(outputs: int, taps: int) -> np.ndarray:
    """Return each output's rounding error, over the root mean square of the largest magnitudes in the outputs' windows.

    The error is greatest where one tap holds all of the filter's weight, and some set of inputs dwarfs the others.
    """
    left, right, result = (np.square(second @ first) for first, second in algorithm(outputs, taps)[2:5])
    sets = np.arange(1, 1 << len(left))[:, None] >> np.arange(len(left)) & 1
    windows_reached = sliding_window_view(sets, taps, axis=1).max(2).mean(1)
    variances = np.einsum("op,pk,ps->oks", result, right, left @ sets.T)
    return np.sqrt((variances / windows_reached).max((1, 2)))


def _cleaned(matrix: np.ndarray) -> np.ndarray:
    return np.where(np.abs(matrix) < 1e-12, 0, matrix)


def transformed(line: list[Vector], transform: Transform, operand: Callable[[float], Operand]) -> list[Vector]:
    """Emit one transform of a line of Vectors. `operand` gives each factor."""
    for matrix in transform:
        line = [_combination(row.tolist(), line, operand) for row in matrix]
    return line


def _combination(factors: list[float], terms: list[Vector], operand: Callable[[float], Operand]) -> Vector:
    (factor, total), *rest = sorted(((f, t) for f, t in zip(factors, terms) if f), key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else total * operand(factor)
    for factor, term in rest:
        if abs(factor) == 1:
            total = total + term if factor == 1 else total - term
        else:
            total = intrinsic("fmuladd", term, operand(factor), total)
    return total
