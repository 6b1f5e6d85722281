"""Sparse products as kernels, and what the table's rows do not show of the derivatives of sparse matrices."""

import pickle
from functools import reduce

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as solvers

from tests.frontend.numpy_api.test_step_derivatives import slope
from tests.linalg_cases import PATTERN, diffusion, with_values
from tests.support import assert_same, interpreting, normal, strict
from tracejit import TraceError, grad, jvp, scan, stop_gradient, vjp, vmap


def random_matrix(rows, columns, seed=0, dtype=float):
    dense = normal(rows, columns, seed=seed) * 5
    return sparse.csr_array(np.where(dense > 2, dense, 0).astype(dtype))


def test_products_are_kernels(device):
    def products(a, x):
        return a @ x[:, 0], x.T @ a.T, (a @ x)[:, 1] @ a

    compiled, a, x = strict(products, device), random_matrix(9, 7), normal(7, 3)
    assert_same(compiled(a, x), products(a, x))
    assert not compiled.explain(a, x).library_steps


@pytest.mark.parametrize(
    ("a", "dtype"),
    [
        (random_matrix(5, 4, dtype=np.int8), np.int32),
        (sparse.csc_matrix(random_matrix(5, 4, dtype=bool)), np.float32),
        (random_matrix(5, 4) * 1j, np.float32),
        (random_matrix(5, 4, dtype=bool), bool),
        (sparse.csr_array((5, 4)), np.float32),
        (sparse.csr_array((0, 4)), float),
        (sparse.csr_array(([1.0, 2, 4], np.array([3, 0, 3]), np.array([0, 3])), shape=(1, 4)), float),
    ],
)
def test_products_have_scipys_dtypes(a, dtype):
    def products(a, x):
        return a @ x, a.dot(x[:, 0]), x.T @ a.T, a.T.shape, a.T.format, a.T.T.data

    x = (normal(4, 2) * 9).astype(dtype)
    with interpreting():
        assert_same(strict(products)(a, x), products(a, x))


def test_a_complex_product_is_a_kernel():
    a, x = random_matrix(5, 4) * (1 + 2j), normal(4) * (3 - 1j)
    np.testing.assert_allclose((compiled := strict(lambda a, x: a @ x + 1))(a, x), a @ x + 1)
    assert not compiled.explain(a, x).library_steps


@pytest.mark.parametrize(
    ("a", "is_left"),
    [
        (random_matrix(5, 5), False),
        (random_matrix(5, 5) * 1j, True),
        (random_matrix(5, 5).tocoo(), True),
        (random_matrix(5, 5).todia(), True),
        (sparse.eye_array(1 << 16, format="csr"), True),
    ],
)
def test_a_lone_product_is_left_to_scipy_unless_a_kernel_is_quicker(a, is_left):
    x = normal(a.shape[0])
    with interpreting():
        compiled = strict(lambda a, x: a.T @ x)
        assert_same(compiled(a, x), a.T @ x)
        assert_same(compiled(a, x[:, None]), a.T @ x[:, None])
    assert compiled.cache_info().misses == (1 if is_left else 2)


def test_the_pattern_changes_without_a_trace_and_the_shape_with_one():
    compiled = strict(lambda a, x: a @ x + 1)
    for shapes, traces in ([(9, 7)] * 3, 1), ([(8, 6), (12, 9), (7, 5)], 2):
        for seed, shape in enumerate(shapes):
            a, x = random_matrix(*shape, seed), normal(shape[1])
            assert_same(compiled(a, x), a @ x + 1)
        assert compiled.cache_info().misses == traces
    with pytest.raises(ValueError, match="dimension mismatch"):
        compiled(a, normal(6))


def test_a_corrupt_pattern_stays_within_the_arrays(device):
    """The emulator reports an access out of bounds, and on the CPU ones this far out would crash."""
    compiled, a = strict(lambda a, x: (a @ x, x @ a), device), random_matrix(6, 6)
    a.indices[::2], a.indices[1], a.indptr[2:4] = 2**31 - 1, -(2**31), (2**31 - 1, -(2**31))
    assert np.isfinite(compiled(a, normal(6))).all()
    a.indptr = a.indptr[:-1]
    with pytest.raises(TraceError, match="do not fit each other"):
        compiled(a, normal(6))


def test_each_example_may_have_its_own_pattern():
    def products(values, indices, starts, x):
        a = sparse.csr_array((values, indices, starts), shape=(4, 5))
        return a @ x, a.T @ (a @ x)

    indices, starts = np.array([[0, 4, 2], [1, 1, 3]]), np.array([[0, 1, 1, 2, 3], [0, 0, 3, 3, 3]])
    arguments = normal(2, 3), indices, starts, normal(2, 5, 2)
    with interpreting():
        assert_same(vmap(products)(*arguments), tuple(map(np.stack, zip(*map(products, *arguments)))))


def test_an_entry_that_scipy_drops_has_its_derivative():
    def loss(q):
        a = (sparse.eye_array(4) + sparse.diags_array(q, offsets=1)).tocsr()
        return solvers.spsolve(a, np.arange(1.0, 5)).sum() + (a @ np.ones(4))[0]

    with interpreting():
        assert_same(grad(loss)(np.zeros(3)), np.array([-1.0, -3, -4]))


@pytest.mark.parametrize("form", ["loop", "scan"])
def test_a_matrix_is_assembled_once_for_many_steps(form):
    def in_loop(k, dense=False):
        a, u = diffusion(k), np.arange(5.0)
        for _ in range(70):
            u = (np.linalg.solve(a.toarray(), u) if dense else solvers.spsolve(a, u)) + a @ u / 99 + 1
        return (u**2).sum()

    def in_scan(k):
        a = diffusion(k)
        return (
            scan(lambda u, _: (solvers.spsolve(a, u) + a @ u / 99 + 1, ()), np.arange(5.0), np.arange(70))[0] ** 2
        ).sum()

    k, direction, loss = normal(4) - 2, normal(4, seed=1), in_loop if form == "loop" else in_scan
    expected = (in_loop(k + 1e-4 * direction, True) - in_loop(k - 1e-4 * direction, True)) / 2e-4
    with interpreting():
        assert grad(loss)(k) @ direction == pytest.approx(expected, rel=1e-5)
        assert jvp(loss, (k,), (direction,))[1] == pytest.approx(expected, rel=1e-5)


def test_a_loop_that_assembles_its_matrix_has_second_derivatives():
    def loss(k):
        return (scan(lambda u, dt: (solvers.spsolve(diffusion(k * dt), u), ()), normal(5), normal(3))[0] ** 2).sum()

    k, direction = normal(4), normal(4, seed=1)
    with interpreting():
        gradient = grad(loss)
        expected = slope(gradient, k, direction)
        np.testing.assert_allclose(grad(lambda k: gradient(k) @ direction)(k), expected, 1e-6)
        np.testing.assert_allclose(jvp(gradient, (k,), (direction,))[1], expected, 1e-6)


def test_a_minibatch_may_start_anywhere():
    a, w = random_matrix(9, 4), normal(4)
    gradient = strict(grad(lambda w, start: np.sin(a[start : start + 3, :] @ w).sum()))
    with interpreting():
        for start in range(4):
            batch = a[start : start + 3]
            assert_same(gradient(w, start), np.cos(batch @ w) @ batch)


def test_a_few_rows_cost_no_more_than_their_entries():
    """The square of the longer side would not fit in memory, nor would a block of columns for all the rows."""
    a, w = sparse.eye_array(size := 200_000, format="csr") * 2, np.ones((3, size))
    with interpreting():
        assert_same(grad(lambda w, a: (a[:3, :3] @ w).sum())(w, a), 2 * w)
        gradient = grad(lambda x, a: (a * x)[:3].toarray().sum())(w[0], a)
    assert_same(gradient, 2.0 * (np.arange(size) < 3))


def test_a_matrix_may_be_a_long_sum():
    def loss(weights):
        a = first = PATTERN * weights[0]
        for _ in range(250):
            a += PATTERN * weights[1]
        a -= first * 3
        return solvers.spsolve(a + sparse.eye_array(4), np.ones(4))[0] + first.sum()

    weights = np.array([0.1, 0.01])
    with interpreting():
        assert grad(loss)(weights).sum() == pytest.approx(slope(loss, weights, np.ones(2), 1e-8), rel=1e-5)


def test_a_constant_matrix_may_be_used_in_ways_that_have_no_derivative():
    def loss(x, a):
        a = a * stop_gradient(x[0] / x[0])  # whose tangents are followed, though they are zero
        degrees = np.asarray((a + a.T).sum(1)).ravel()  # of an np.matrix
        for _ in range(30):  # which written out has 2 ** 30 terms
            a = a + a.T
        return degrees @ x + a.diagonal() @ x

    a = sparse.csr_matrix(PATTERN)
    with interpreting():
        assert_same(grad(loss)(normal(4), a), (PATTERN + PATTERN.T).sum(1) + 2.0**30 * a.diagonal())


def test_a_triangular_solve_with_another_matrix_has_no_gradient():
    """SciPy's result is then the solution neither for the triangle nor for the whole."""
    with interpreting():
        gradient = grad(lambda b: solvers.spsolve_triangular(PATTERN + sparse.eye_array(4), b).sum())(normal(4))
    assert np.isnan(gradient).all()


def test_values_written_into_a_matrix_have_a_derivative():
    def loss(values, a):
        a.data[:] = values
        b = a + a.T
        b.data[:] = values[0]
        return (a @ np.ones(4) + b @ np.ones(4)).sum() + solvers.spsolve(a + sparse.eye_array(4), np.eye(4)[1])[1]

    with interpreting():
        gradient = grad(loss)(np.full(7, 0.5), PATTERN.copy())
    assert_same(gradient, np.array([1.0 + (PATTERN + PATTERN.T).nnz, 1, 1, 1, 1, 1, 1]))


def test_the_tolerances_of_an_iterative_solve_carry_over():
    a, exact = sparse.csr_array(diffusion(normal(4))), np.linalg.solve(diffusion(normal(4)).toarray(), np.eye(5)[0])

    def gradients(b, guess):
        tiny = grad(lambda b: 1e-30 * solvers.cg(a, b, rtol=0, atol=1e-9)[0][0])(b) * 1e30
        started = grad(lambda b: solvers.cg(a, b, guess, rtol=1e-9, maxiter=1)[0][0])(b)
        at_zero = grad(lambda b: solvers.cg(a, b, rtol=1e-12)[0][0])(b * 0)
        return [tiny, started, at_zero], grad(lambda b: solvers.cg(a, b, maxiter=1)[0][0])(b)

    with interpreting():
        found, unconverged = strict(gradients)(normal(5), solvers.spsolve(a, normal(5)))
    np.testing.assert_allclose(found, [exact] * 3, rtol=1e-7)
    assert np.isnan(unconverged).all()


@pytest.mark.parametrize("name", "bicgstab cgs gcrotmk lgmres tfqmr".split())
def test_a_method_that_breaks_down_on_the_cotangent_still_gives_the_gradient(name):
    a, solver = sparse.csr_array(np.array([[0.0, 2, 0], [1, 3, 0], [0, 1, 4]])), getattr(solvers, name)
    with interpreting():
        gradient = grad(lambda b: solver(a, b, rtol=1e-12)[0][0])(np.array([1.0, 2, 3]))
    np.testing.assert_allclose(gradient, [-1.5, 1, 0], atol=1e-10)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a: (a + a).data, "`add` has no derivative for the `data` of its result"),
        (lambda a: (a @ a).diagonal(), "`diagonal` has no derivative for a sparse matrix that was made by a product"),
        (lambda a: a.multiply(a) @ np.ones(4), "`multiply` has no derivative for two sparse matrices"),
        (lambda a: (a + a).power(2).toarray(), "`power` has no derivative"),
        (lambda a: a[2] @ np.ones(4), "`matmul` has no derivative for a sparse array with other than two axes"),
        (lambda a: solvers.tfqmr(a, np.ones(4), M=np.eye(4))[0], "`tfqmr` has no derivative with `M`"),
        (
            lambda a: reduce(lambda b, _: b + b, range(13), a),
            "`add` has no derivative for a matrix that takes more than 4,096 terms",
        ),
        (lambda a: solvers.lsqr(a + a, np.ones(4), x0=np.ones(4))[0], "`lsqr` has no derivative with `x0`"),
    ],
)
def test_a_refusal_names_what_lacks_a_derivative(function, words):
    with pytest.raises(TraceError, match=rf"test_sparse\.py:\d+ .*{words}"):
        grad(lambda values: function(with_values(values)).sum())(normal(7))


def test_a_pullback_through_a_sparse_solve_can_be_pickled():
    with interpreting():
        _, pullback = vjp(lambda k: solvers.cg(diffusion(k), PATTERN.data[:5], rtol=1e-9)[0], normal(4))
        assert_same(pickle.loads(pickle.dumps(pullback))(normal(5)), pullback(normal(5)))
