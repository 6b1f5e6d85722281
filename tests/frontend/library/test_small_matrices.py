"""Linear algebra on small matrices stays inside a loop, and keeps NumPy's results, errors and derivatives."""

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, normal, strict

COUNT = 12


def each(function):
    def over_rows(matrices):
        found = np.zeros((COUNT, *matrices.shape[1:]), matrices.dtype)
        for i in range(COUNT):
            found[i] = function(matrices[i])
        return found

    return over_rows


def definite(size, dtype=np.float64):
    roots = normal(COUNT, size, size, dtype=dtype)
    return roots @ roots.mT + np.eye(size, dtype=dtype)


GENERAL = {
    "inv": np.linalg.inv,
    "solve": lambda a: np.linalg.solve(a, a[0] + 1),
    "solve-many": lambda a: np.linalg.solve(a, a[:, :2] ** 2).sum(1),
    "det": np.linalg.det,
    "slogdet": lambda a: np.stack([*np.linalg.slogdet(a), a[0, 0]]),
}


@pytest.mark.parametrize(
    "name, size, dtype",
    [*[(name, 3, np.float64) for name in GENERAL], ("inv", 1, np.float32), ("solve", 8, np.float32)],
)
def test_elimination_pivots(name, size, dtype):
    matrices, function = normal(COUNT, size, size, dtype=dtype), each(GENERAL[name])
    matrices[3] = np.eye(size)[::-1]
    check(function, matrices, compiled=(compiled := strict(function)), looseness=64)
    assert not compiled.explain(matrices).library_steps


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(upper):
    matrices, function = definite(4), each(lambda a: np.linalg.cholesky(a, upper=upper))
    matrices[5, 3 * upper, 3 * (not upper)] = np.nan
    check(function, matrices, compiled=(compiled := strict(function)), looseness=8)
    assert not compiled.explain(matrices).library_steps


@pytest.mark.parametrize("routine", [np.linalg.inv, np.linalg.cholesky])
def test_numpy_decides_on_a_doubtful_matrix(routine):
    compiled = strict(function := each(routine))
    compiled(matrices := definite(2))
    matrices[7] = [[1, 1], [1, 1 + 2.0**-50]]
    check(function, matrices, compiled=compiled)
    matrices[7] = 1
    with pytest.raises(np.linalg.LinAlgError):
        compiled(matrices)


def test_a_singular_matrix_has_no_determinant():
    matrices = normal(COUNT, 3, 3)
    matrices[4, :, 1] = matrices[5] = 0
    check(each(GENERAL["slogdet"]), matrices, looseness=64)


def test_derivatives_stay_in_the_loop():
    def loss(matrices):
        total = 0.0
        for a in matrices:
            total += np.linalg.solve(a, a[0] ** 2).sum() + np.linalg.cholesky(a).sum()
        return total

    def stacked(matrices):
        return np.linalg.solve(matrices, matrices[:, 0, :, None] ** 2).sum() + np.linalg.cholesky(matrices).sum()

    compiled, matrices = strict(tracejit.grad(loss)), definite(3)
    assert_same(compiled(matrices), tracejit.grad(stacked)(matrices), looseness=256)
    assert not compiled.explain(matrices).library_steps
