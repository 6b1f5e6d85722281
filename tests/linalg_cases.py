"""The table's rows for dense, banded and sparse linear algebra. `test_library_table.py` checks their derivatives."""

import numpy as np
from numpy import linalg
from scipy import linalg as scipy_linalg
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse import linalg as solvers

from tests.cases import Case, real, unit
from tracejit import tree


def in_parts(function):
    """Return the function with each result as real numbers."""
    return lambda *args: [part for y in tree.leaves(function(*args)) for part in (y.real, y.imag)[: 1 + is_complex(y)]]


def is_complex(x):
    return x.dtype.kind == "c"


def of_reals(name, function, *args):
    return [Case(name, in_parts(function), *args)]


def of_complex(name, function, *args):
    """Each argument of the row has the real and the imaginary parts of one of the function's."""
    joined = in_parts(lambda *pairs: function(*[x[0] + 1j * x[1] for x in pairs]))
    return [Case(f"complex {name}", joined, *[type(a)((2, *a.shape), a.low, a.high) for a in args])]


def of_both(name, function, *args):
    return of_reals(name, function, *args) + of_complex(name, function, *args)


def shifted(a):
    """Return a matrix of which either triangle is that of a positive definite one."""
    return a + 5 * np.eye(a.shape[-1])


def dominant(bands, row):
    return bands + 9 * (np.arange(bands.shape[-2]) == row)[:, None]


def with_spectrum(a):
    """Return a matrix near one whose singular values are 9, 5, 1.5 and 0.5."""
    return a / 9 + np.eye(*a.shape[-2:]) * [9, 5, 1.5, 0.5, 0][: a.shape[-1]]


def rotating(a):
    """Return a real matrix with two complex eigenvalues and a real one."""
    return a + np.array([[0, 5, 0], [-3, 0, 0], [0, 0, 4]])


def spread(a):
    """Return a real matrix with real eigenvalues."""
    return a + np.diag([-6.0, 1, 7])


def with_lapack(name, *args):
    return getattr(lapack, ("z" if is_complex(args[-1]) else "d") + name)(*args)[-2]


def solves_with_structure(a, b):
    kinds = "pos", "sym", "her", "diagonal", "tridiagonal", "lower triangular"
    a = shifted(a - np.diag(np.diag(a) - np.diag(a).real))
    return [scipy_linalg.solve(a, b, lower=n % 2 == 1, assume_a=kind) for n, kind in enumerate(kinds)]


def banded_cholesky(lower):
    def factor_and_solution(bands, b):
        factor = scipy_linalg.cholesky_banded(dominant(bands, 0 if lower else 2), lower=lower)
        return factor, scipy_linalg.cho_solve_banded((factor, lower), b)

    return factor_and_solution


def lu_solves(a, b):
    factors = scipy_linalg.lu_factor(shifted(a)[[2, 0, 1]])
    return [scipy_linalg.lu_solve(factors, b[:, 0] if trans == 1 else b, trans) for trans in range(3)]


DENSE = [
    *of_both("expm", scipy_linalg.expm, unit(2, 3, 3)),
    *of_reals("eig of real roots", lambda a: (linalg.eig(spread(a)), linalg.eigvals(spread(a.T))), unit(3, 3)),
    *of_both("eig", lambda a: (linalg.eig(rotating(a)), linalg.eigvals(rotating(a[0]))), unit(2, 3, 3)),
    *of_reals("scipy eig", lambda a: [scipy_linalg.eig(f(a), left=True) for f in (spread, rotating)], unit(3, 3)),
    *of_complex("scipy eigvals", lambda a, b: scipy_linalg.eigvals(rotating(a), shifted(b)), unit(3, 3), unit(3, 3)),
    *of_complex("eigh", lambda a: (linalg.eigh(a), linalg.eigh(a, "U"), linalg.eigvalsh(a)), real(3, 3)),
    *of_complex(
        "generalised eigh",
        lambda a, b: (
            [scipy_linalg.eigh(a, shifted(b), lower=lower) for lower in (True, False)],
            scipy_linalg.eigvalsh(a, shifted(b)),
            scipy_linalg.eigvalsh(a, subset_by_index=[0, 1]),
        ),
        real(3, 3),
        unit(3, 3),
    ),
    *of_complex("svd", lambda a: [linalg.svd(x, full_matrices=False) for x in (a[:, :3], a[:2], a[:, :2])], real(3, 4)),
    *of_complex("hermitian svd", lambda a: linalg.svd(a, hermitian=True), real(3, 3)),
    *of_complex(
        "cholesky",
        lambda a, b: (
            linalg.cholesky(shifted(a)),
            scipy_linalg.cho_solve(scipy_linalg.cho_factor(shifted(a)), b),
        ),
        unit(3, 3),
        real(3),
    ),
    *of_complex("qr", lambda a: (linalg.qr(a), linalg.qr(a.T), linalg.qr(a.T, "r")), real(2, 3)),
    *of_reals(
        "scipy qr", lambda a: (scipy_linalg.qr(a, pivoting=True)[:2], scipy_linalg.qr(a.T, mode="r")), real(3, 4)
    ),
    *of_both("lu_solve", lu_solves, unit(3, 3), real(3, 2)),
    *of_complex("lu_factor", lambda a: [scipy_linalg.lu_factor(x)[0] for x in (a, a.T)], real(3, 4)),
    *of_reals(
        "lu",
        lambda a: (
            scipy_linalg.lu(a),
            scipy_linalg.lu(a.mT, permute_l=True),
            scipy_linalg.lu(a[0], p_indices=True)[1:],
        ),
        real(2, 3, 4),
    ),
    *of_complex("solve with structure", solves_with_structure, unit(3, 3), real(3)),
    *of_complex(
        "triangular solve",
        lambda a, b: (
            scipy_linalg.solve_triangular(shifted(a), b, "C", lower=True),
            scipy_linalg.solve_triangular(a[0], b[:, 0], unit_diagonal=True),
        ),
        unit(2, 3, 3),
        real(3, 2),
    ),
    *of_reals(
        "dense drivers", lambda a, b: [with_lapack(x, shifted(a), b) for x in ("gesv", "posv")], unit(3, 3), real(3)
    ),
    *of_both("truncated pinv", lambda a: linalg.pinv(with_spectrum(a), rcond=0.3), unit(5, 4)),
    *of_complex("pinv of low rank", lambda a, b: linalg.pinv(a @ b, 1e-8), real(3, 2), real(2, 4)),
    *of_reals(
        "scipy pinv",
        lambda a: (scipy_linalg.pinv(with_spectrum(a), atol=3), scipy_linalg.pinvh(with_spectrum(a[:, :3]), rtol=0.3)),
        unit(3, 4),
    ),
    *of_complex("truncated lstsq", lambda a, b: linalg.lstsq(with_spectrum(a), b, 0.3)[::3], unit(5, 4), real(5, 2)),
    *of_complex("scipy lstsq", lambda a, b: scipy_linalg.lstsq(a, b)[:2], real(4, 2), real(4)),
    *of_both(
        "cond",
        lambda a: [linalg.cond(shifted(a), p) for p in (None, -2, 1, -1, np.inf, -np.inf, "fro", "nuc")],
        real(3, 3),
    ),
]
BANDED = [
    *of_both("solve_banded", lambda a, b: scipy_linalg.solve_banded((2, 1), dominant(a, 1), b), real(4, 6), real(6, 2)),
    *of_complex(
        "solveh_banded",
        lambda a, b: (
            scipy_linalg.solveh_banded(dominant(a, 2), b),
            scipy_linalg.solveh_banded(dominant(a[:2], 0), b, lower=True),
        ),
        unit(3, 5),
        real(5),
    ),
    *of_reals("cholesky_banded", banded_cholesky(lower=True), unit(3, 5), real(5)),
    *of_complex("cholesky_banded", banded_cholesky(lower=False), unit(3, 4), real(4, 2)),
    *of_both(
        "banded drivers",
        lambda a, b: (
            with_lapack("gtsv", a[0, 1:], a[1] + 5, a[2, 1:], b),
            with_lapack("ptsv", a[0].real + 5, a[1, 1:], b),
            with_lapack("gbsv", 1, 1, dominant(a, 2), b),
            with_lapack("pbsv", dominant(a, 3), b),
        ),
        unit(4, 5),
        real(5),
    ),
]

PATTERN = sparse.csr_array(np.array([[4.0, 0, 1, 0], [0, 0, 0, 0], [2, 0, 5, 1], [0, 1, 0, 3]]))  # with 7 entries
DIFFERENCES = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(4, 5), format="csr")
ROWS, COLUMNS = np.array([0, 3, 1, 3, 2, 0, 2]), np.array([0, 1, 1, 1, 2, 3, 0])  # with one position twice


def with_values(values):
    return sparse.csr_array((values, PATTERN.indices, PATTERN.indptr), shape=(4, 4))


def diffusion(k):
    """Return a positive definite matrix, if k is real."""
    return sparse.eye_array(5) + DIFFERENCES.T @ sparse.diags_array(np.exp(k)) @ DIFFERENCES


def products(values, x):
    a = with_values(values)
    return a @ x[:, 0], a.T @ x, x.T @ a, PATTERN @ x, PATTERN.T.dot(x[:, 1])


def other_formats(values, x):
    entries = sparse.coo_array((values, (ROWS, COLUMNS)), shape=(4, 4))
    bands = sparse.dia_array((values[:6].reshape(2, 3), [0, -1]), shape=(4, 4))
    blocks = sparse.bsr_array((values[:4].reshape(2, 1, 2), [1, 0], [0, 1, 1, 2, 2]), shape=(4, 4))
    return entries @ x, x @ bands, blocks @ x, sparse.csc_matrix((values, (ROWS, COLUMNS))) * x, (-2 * entries).data


def arithmetic(values, x):
    a, b = with_values(values), sparse.diags_array([x[1:], 2.0, x[:2]], offsets=[-1, 0, 2], shape=(4, 4))
    mixed = (a * x[0] - b.T / (3 + x[1])).conj() + a.multiply(np.outer(x, x)) + b.tocsr() * x
    return mixed.toarray(), (a @ b).sum(0), (a + b).diagonal(-1), (a - b).trace(), sparse.triu(a, 1) @ x, b.mean()


def structured(values, x):
    a, b = with_values(values), sparse.spdiags(np.stack([x[:2], x[2:]]), [0, 1], 2, 2)
    blocks = sparse.block_array([[a, None], [sparse.csr_array(x[None]), b.tocsr()[:1]]], format="csr")
    return (
        blocks[[4, 0, 2]][:, 1:].toarray(),
        sparse.kron(b, a @ a) @ np.tile(x, 2),
        sparse.kronsum(b, a).diagonal(),
        sparse.csr_matrix(PATTERN) * x + sparse.csr_matrix(a) ** 2 * x,
        sparse.block_diag([a, b]) @ values[:6],
    )


def direct_solves(values, b):
    a = with_values(values) + 3 * sparse.eye_array(4)
    return (
        solvers.spsolve(a, b[:, 0]),
        solvers.spsolve(a.T, b),
        solvers.spsolve_triangular(sparse.tril(a, format="csr"), b),
        solvers.spsolve_triangular(sparse.triu(a, format="csc"), b[:, 1], lower=False, unit_diagonal=True),
    )


def conjugate_gradients(k, b):
    a = diffusion(k)
    jacobi = sparse.diags_array(1 / a.diagonal())
    return solvers.cg(a, b, b / 2, rtol=0, atol=1e-13, M=jacobi)[0], solvers.minres(a, b, rtol=1e-14, shift=k[0] / 9)[0]


def krylov_solves(values, b):
    a = with_values(values) + 3 * sparse.eye_array(4)
    methods = solvers.bicg, solvers.bicgstab, solvers.qmr
    return [method(a, b, rtol=1e-13)[0] for method in methods], solvers.gmres(a.toarray(), b, rtol=1e-13, restart=4)[0]


def least_squares(values, b):
    a = with_values(values)  # whose second row is empty
    return solvers.lsqr(a, b, atol=0, btol=0)[0], solvers.lsmr(a[:, 1:], b, 1 + b[0].real / 9, 0, 0, maxiter=99)[0]


SPARSE = [
    *of_complex("lsqr", least_squares, real(7), real(4)),
    *of_both("sparse products", products, real(7), real(4, 2)),
    *of_reals("sparse formats", other_formats, real(7), real(4)),
    *of_complex("sparse arithmetic", arithmetic, real(7), real(4)),
    *of_reals("sparse blocks", structured, real(7), real(4)),
    *of_complex("spsolve", direct_solves, unit(7), real(4, 2)),
    *of_reals("spsolve", lambda k, b: solvers.spsolve(diffusion(k).tocsc(), b), real(4), real(5)),
    *of_reals("cg", conjugate_gradients, real(4), real(5)),
    *of_complex("krylov", krylov_solves, unit(7), real(4)),
]
LINALG = [*DENSE, *BANDED, *SPARSE]
