"""The derivatives of banded and tridiagonal solves and factors, in time and memory that are linear in the rows.

*Bands* are LAPACK's storage: bands[above + i - j, j] is the element (i, j) of the matrix, and two corners are unused.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.linalg import each_matrix
from tracejit.frontend.library.tangents import require_fixed
from tracejit.frontend.numpy_api.derivatives import constant_option
from tracejit.frontend.numpy_api.linalg.solves import converted, factors_only, unless_failed
from tracejit.frontend.numpy_api.linalg.systems import MatrixSystem
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir import ops
from tracejit.ir.graph import Value, current_builder
from tracejit.ir.regions import graph_of

derivative_of = Registry()


def _padded(x: Any, *widths: tuple[int, int]) -> Any:
    """Return x with zeros before and after each of its last axes."""
    return np.pad(x, [*[(0, 0)] * (x.ndim - len(widths)), *widths])


def _used(bands: Any, above: int) -> Any:
    """Return the mask of the elements that lie in the matrix."""
    rows = counting(bands.shape[-2])[:, None] + counting(bands.shape[-1]) - above
    return (rows >= 0) & (rows < bands.shape[-1])


def _transposed(bands: Any, above: int) -> Any:
    """Return the bands of the transpose, with zeros in the corners."""
    *stack, count, size = bands.shape
    # Read with rows that are one shorter, each padded row lies one place further right than the one before.
    flat = _padded(bands, (0, count)).reshape(*stack, count * (size + count))[..., : count * (size + count - 1)]
    return flat.reshape(*stack, count, size + count - 1)[..., ::-1, above : above + size]


def _hermitian(half: Any, lower: bool) -> Any:
    """Return the bands of the Hermitian matrix that those of one triangle stand for."""
    other = _transposed(half, 0 if lower else half.shape[-2] - 1).conj()
    upper, below = (other, half) if lower else (half, other)
    return np.concatenate([upper[..., :-1, :], below[..., :1, :].real, below[..., 1:, :]], -2)


@dataclass(frozen=True)
class Banded(MatrixSystem):
    """A system whose matrix has so many bands below and above its diagonal."""

    below: int
    above: int

    def run(self, bands: np.ndarray, b: np.ndarray) -> np.ndarray:
        return each_matrix("solve_banded", bands, b, before=[(self.below, self.above)])

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return Banded(self.above, self.below)(_transposed(coefficients[0], self.above), cotangent)

    def product(self, da: Any, x: Any) -> Any:
        near = sliding_window_view(_padded(x, (self.below, self.above), (0, 0)), da.shape[-2], -2)
        return (_transposed(da, self.above).mT[..., None, :] * near).sum(-1)


def _banded(below: Any, above: Any) -> Banded:
    return Banded(*map(operator.index, constant_option("l_and_u", [below, above])))


@derivative_of("scipy.linalg.solve_banded")
def _solve_banded(x: Any, d: Any, l_and_u: Any, ab: Any, b: Any, *args: Any, **options: Any) -> Any:
    below, above = constant_option("l_and_u", l_and_u)
    return _banded(below, above).change_of_solution(as_array(ab), d(ab), x, d(b))


def _change_with_half(half: Any, change: Any, lower: Any, x: Any, db: Any) -> Any:
    require_fixed(lower=lower)
    system = _banded(*[half.shape[-2] - 1] * 2)
    return system.change_of_solution(_hermitian(half, lower), _hermitian(change, lower), x, db)


@derivative_of("scipy.linalg.solveh_banded")
def _solve_hermitian(x: Any, d: Any, ab: Any, b: Any, *args: Any, lower: Any = False, **options: Any) -> Any:
    return _change_with_half(as_array(ab), d(ab), args[2] if args[2:] else lower, x, d(b))


@derivative_of("scipy.linalg.cho_solve_banded")
def _cholesky_solve(x: Any, d: Any, cb_and_lower: Any, b: Any, *args: Any, **options: Any) -> Any:
    given, lower = cb_and_lower
    require_fixed(lower=lower)
    own, width = (as_array(given), d(given)), as_array(given).shape[-2] - 1
    other = [_transposed(part, 0 if lower else width).conj() for part in own]
    (left, dleft), (right, dright) = (own, other) if lower else (other, own)
    columns, sides = (y[..., None] if d(b).ndim == 1 else y for y in (x, d(b)))
    between = _banded(width, 0).change_of_solution(left, dleft, _banded(0, width).product(right, columns), sides)
    return _banded(0, width).change_of_solution(right, dright, columns, between).reshape(x.shape)


def _cholesky_column(*values: Value) -> list[Value]:
    """Return the tangents of what earlier columns take from the next block, and of one column of the lower factor."""
    taken, column, change = map(Tracer.holding, values)
    rest, pivot = change - taken[..., 0], column[..., :1].real
    first = rest[..., :1].real / (2 * pivot)
    found: Any = np.concatenate([first, (rest[..., 1:] - column[..., 1:] * first) / pivot], -1)
    taken = taken + found[..., None] * column.conj()[..., None, :] + column[..., None] * found.conj()[..., None, :]
    return [_padded(taken[..., 1:, 1:], (0, 1), (0, 1)).read(), found.read()]


@derivative_of("scipy.linalg.cholesky_banded")
def _cholesky(result: Any, d: Any, ab: Any, overwrite_ab: Any = False, lower: Any = False, *_: Any, **__: Any) -> Any:
    """Return the tangent of a banded Cholesky factor, by a loop over its columns.

    The unused corner is a copy of the argument's.
    """
    require_fixed(lower=lower)
    *stack, count, size = result.shape
    parts = [np.where(_used(x, 0), x, 0) if lower else _transposed(x, count - 1).conj() for x in (result, d(ab))]
    sequences = [as_value(np.moveaxis(part, -1, 0), result.dtype) for part in parts]
    zeros, row = as_value(0, result.dtype, (*stack, count, count)), sequences[0].type.with_shape((*stack, count))
    body = graph_of(_cholesky_column, [zeros.type, row, row], current_builder().source)
    change = np.moveaxis(Tracer.holding(ops.Scan(body, size, 1, 0).results(zeros, *sequences)[1]), 0, -1)
    change = change if lower else _transposed(change, 0).conj()
    return np.where(_used(result, 0 if lower else count - 1), change, d(ab))


def _tridiagonal(below: Any, middle: Any, above: Any) -> Any:
    return np.stack([_padded(above, (1, 0)), middle, _padded(below, (0, 1))])


@derivative_of("scipy.linalg.lapack.?gtsv")
def _tridiagonal_driver(result: Any, tangent: Any, /, dl: Any, d: Any, du: Any, b: Any, *_: Any, **__: Any) -> Any:
    *_, x, info = result
    bands, change = (_tridiagonal(*converted(x, *parts)) for parts in ((dl, d, du), map(tangent, (dl, d, du))))
    return factors_only(
        3, unless_failed(info, Banded(1, 1).change_of_solution(bands, change, x, *converted(x, tangent(b))))
    )


@derivative_of("scipy.linalg.lapack.?ptsv")
def _definite_tridiagonal_driver(result: Any, tangent: Any, /, d: Any, e: Any, b: Any, *_: Any, **__: Any) -> Any:
    *_, x, info = result
    pairs = converted(x, d, e), converted(x, tangent(d), tangent(e))
    half, change = (np.stack([middle, _padded(below, (0, 1))]) for middle, below in pairs)
    return factors_only(2, unless_failed(info, _change_with_half(half, change, True, x, *converted(x, tangent(b)))))


@derivative_of("scipy.linalg.lapack.?gbsv")
def _banded_driver(result: Any, d: Any, kl: Any, ku: Any, ab: Any, b: Any, *args: Any, **options: Any) -> Any:
    system, (*_, x, info) = _banded(kl, ku), result
    bands, change, db = converted(x, ab, d(ab), d(b))  # whose first rows are room for the factors
    change = system.change_of_solution(bands[system.below :], change[system.below :], x, db)
    return factors_only(2, unless_failed(info, change))


@derivative_of("scipy.linalg.lapack.?pbsv")
def _definite_banded_driver(
    result: Any, d: Any, ab: Any, b: Any, lower: Any = False, *args: Any, **options: Any
) -> Any:
    _, x, info = result
    half, change, db = converted(x, ab, d(ab), d(b))
    return factors_only(1, unless_failed(info, _change_with_half(half, change, lower, x, db)))
