"""What the table's rows do not show of the derivatives of dense and banded linear algebra."""

import numpy as np
import pytest
from numpy import linalg
from scipy import linalg as scipy_linalg
from scipy import sparse
from scipy.sparse.linalg import cg, matrix_power, spsolve

from tests.frontend.numpy_api.test_step_derivatives import slope
from tests.linalg_cases import rotating, spread
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import TraceError, grad, jvp, vmap

MATRIX, BANDS, SPARSE = np.eye(4) + 0.1, np.ones((3, 4)) + [[0], [3], [0]], sparse.eye(4, format="csr") * 2
# Each is a function of a vector of four numbers.
BUILDING_BLOCKS = {
    "dgtsv": lambda x: scipy_linalg.lapack.dgtsv(BANDS[0, 1:], BANDS[1], BANDS[2, 1:], x)[3],
    "solve_banded": lambda x: scipy_linalg.solve_banded((1, 1), BANDS, x),
    "lu_solve": lambda x: scipy_linalg.lu_solve(scipy_linalg.lu_factor(MATRIX), x),
    "lu_factor": lambda x: scipy_linalg.lu_solve(scipy_linalg.lu_factor(MATRIX * x), np.ones(4)),
    "expm": lambda x: scipy_linalg.expm(MATRIX * x),
    "eigvals": lambda x: linalg.eigvals(MATRIX * x).real,
    "spectral radius": lambda x: np.abs(linalg.eigvals(rotating(MATRIX[1:, 1:] * x[1:]))).max(),
    "pinv": lambda x: linalg.pinv(MATRIX * x, rcond=1e-8),
    "cond": lambda x: linalg.cond(MATRIX * x),
    "sparse product": lambda x: SPARSE @ x,
    "spsolve": lambda x: spsolve(SPARSE, x),
    "cg": lambda x: cg(SPARSE, x)[0],
}


@pytest.mark.parametrize("name", BUILDING_BLOCKS)
def test_a_building_block_of_simulations_compiles_under_grad(name):
    def loss(x):
        return np.sum(BUILDING_BLOCKS[name](x) ** 2)

    x = np.linspace(0.1, 0.9, 4)
    with interpreting():
        assert strict(grad(loss))(x) @ normal(4) == pytest.approx(slope(loss, x, normal(4)), rel=1e-6)
        single = strict(grad(loss))(x.astype(np.float32))
        assert_same(single, grad(loss)(x).astype(np.float32), looseness=10)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a: linalg.eigvalsh(a + a.conj().T)[0],
        lambda a: linalg.svd(a, compute_uv=False)[0],
        lambda a: np.abs(linalg.cholesky(a @ a.conj().T)).sum(),
    ],
)
def test_the_gradient_with_respect_to_a_complex_matrix(loss):
    z, direction = (normal(3, 3, seed=n) + 1j * normal(3, 3, seed=n + 1) for n in (1, 3))
    with interpreting():
        gradient = grad(loss)(z)
        assert np.sum(gradient * direction).real == pytest.approx(slope(loss, z, direction), rel=1e-6)


OTHER_FORMS = {
    "lu_solve by keyword": lambda a: scipy_linalg.lu_solve(lu_and_piv=scipy_linalg.lu_factor(a[0]), b=a[1]),
    "cho_solve of a stack": lambda a: scipy_linalg.cho_solve(c_and_lower=scipy_linalg.cho_factor(a), b=a[0]),
    "cho_solve with flags that differ": lambda a: scipy_linalg.cho_solve((a, np.array([True, False, True])), a[0]),
    "pinv with ranks": lambda a: scipy_linalg.pinv(a, return_rank=True)[0],
    "det with options": lambda a: scipy_linalg.det(a[0], False),
    "solve that divides": lambda a: scipy_linalg.solve(a[0, :1, :1], a[1, 0]),
    "empty lu": lambda a: scipy_linalg.lu(a[0, :0, :0])[1].sum() + a,
    "real driver of complex arrays": lambda a: scipy_linalg.lapack.dgesv(a[0] + 1j * a[1], a[2])[2],
    "sparse power": lambda a: matrix_power(A=sparse.csr_array(a[0]), power=3) @ a[1],
}


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_of_a_call(name):
    def loss(a):
        return np.sum(OTHER_FORMS[name](a) ** 2)

    a, direction = normal(3, 3, 3) + 6 * np.eye(3), normal(3, 3, 3, seed=1)
    with interpreting():
        assert np.sum(grad(loss)(a) * direction) == pytest.approx(slope(loss, a, direction), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_pseudoinverse_has_a_derivative_at_any_scale(scale):
    a = normal(4, 3).astype(np.float32)
    with interpreting():
        found = grad(lambda a: (linalg.pinv(a * scale) * scale).sum())(a)
        assert_same(found, grad(lambda a: linalg.pinv(a).sum())(a), looseness=10)


def test_eigenvalues_may_be_real_on_one_call_and_complex_on_the_next():
    def loss(a):
        values, vectors = linalg.eig(a)
        return np.abs(vectors[0] * values).sum()

    matrices, direction = np.stack([f(normal(3, 3) / 2) for f in (spread, rotating, spread)]), normal(3, 3, seed=1)
    with interpreting():
        gradient = grad(loss)
        found = np.stack([*map(gradient, matrices)])
        np.testing.assert_allclose((found * direction).sum((1, 2)), [slope(loss, a, direction) for a in matrices], 1e-6)
        assert_same(vmap(gradient)(matrices), found, looseness=100)


def test_repeated_eigenvalues_spoil_only_their_own_vectors():
    def leading(a):
        values, vectors = linalg.eig(a)
        return vectors[0, np.argmax(values)].real ** 2

    a = np.array([[1.0, 0, 2], [0, 1, 1], [0, 0, 4]])
    with interpreting():
        assert_same(grad(lambda a: (linalg.eigvals(a) ** 2).sum().real)(a), 2 * a.T)
        assert np.isnan(grad(lambda a: linalg.eig(a)[1][1, 0].real)(a)).any()
        direction = np.triu(normal(3, 3))
        assert np.sum(grad(leading)(a) * direction) == pytest.approx(slope(leading, a, direction), rel=1e-6)


def test_a_localised_eigenvector_keeps_an_accurate_derivative():
    """Its first element, which fixes its phase, is far below the rounding error."""

    def density(a):
        return np.sum(np.abs(linalg.eigh(a)[1][:, -1]) ** 2 * np.arange(12))

    a, direction = np.diag(np.arange(12.0) * 9) + np.eye(12, k=-1) * (1 + 1j), normal(12, 12) * (1 - 2j)
    with interpreting():
        assert jvp(density, (a,), (direction,))[1] == pytest.approx(slope(density, a, direction, 1e-5), rel=1e-6)


def test_a_cutoff_leaves_two_derivatives_at_repeated_singular_values():
    def loss(a):
        return np.sum(np.sin(linalg.pinv(a, 0.01)) * normal(4, 4))

    a, direction = np.diag([2.0, 2, 0, 0]), normal(4, 4, seed=1)
    with interpreting():
        gradient = grad(loss)
        assert np.sum(gradient(a) * direction) == pytest.approx(slope(loss, a, direction), rel=1e-6)
        np.testing.assert_allclose(jvp(gradient, (a,), (direction,))[1], slope(gradient, a, direction), atol=1e-7)


def test_cond_agrees_with_numpy():
    def numbers(a):
        return [linalg.cond(x, p) for x in (a, a[0], a[1].astype(int)) for p in (None, -2, 1, -np.inf, "fro")]

    with interpreting():
        check(numbers, np.stack([normal(3, 3), np.diag([2, 1, 0]), np.zeros((3, 3))]).astype(np.float32))


def test_a_banded_gradient_takes_memory_in_proportion_to_the_rows():
    def loss(bands, b):
        factor = scipy_linalg.cholesky_banded(bands[:2])
        return scipy_linalg.cho_solve_banded((factor, False), scipy_linalg.solve_banded((1, 1), bands, b)).sum()

    compiled = strict(grad(loss, (0, 1)))
    for rows in (300, 400, 200_000):  # whose square would not fit in memory
        bands = np.repeat([[-1.0], [3], [-1]], rows, 1)
        np.testing.assert_allclose([x[..., rows // 2].max() for x in compiled(bands, np.ones(rows))], [-1, 1])
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a: linalg.qr(a[:, :2], "complete")[0], "`qr` has no derivative for the complete `q`"),
        (
            lambda a: scipy_linalg.eig(rotating(a), np.eye(3))[1].real,
            "`eig` has no derivative for complex vectors with `b`",
        ),
        (lambda a: scipy_linalg.lapack.dgesv(a, a)[0], "dgesv` has no derivative for the factors"),
    ],
)
def test_a_refusal_names_what_lacks_a_derivative(function, words):
    with pytest.raises(TraceError, match=words):
        grad(lambda a: function(a).sum())(normal(3, 3) / 2)
