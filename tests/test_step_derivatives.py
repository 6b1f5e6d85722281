"""Derivatives of library steps, against finite differences of the library itself."""

import numpy as np
import pytest
from numpy import linalg
from scipy import fft as scipy_fft
from scipy import linalg as scipy_linalg
from scipy.sparse import csr_array

from tests.support import assert_same, interpreting, normal, strict
from tracejit import TraceError, grad

SHIFT = 5 * np.eye(4)  # makes either triangle of a random matrix that of a positive definite one
SPARSE = csr_array(np.triu(normal(3, 4)))


def spectrum(z):
    return np.stack([z.real, z.imag])


def singular_vectors(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return (u * s**2) @ vh


FUNCTIONS = {
    "solve": lambda a: linalg.solve(a + SHIFT, a[0]) + linalg.solve(SHIFT, a) + linalg.solve(a, np.ones((4, 1))),
    "stacked solve": lambda a: (
        linalg.solve(np.stack([a, a.T]) + SHIFT, a[1]) + linalg.solve(a, np.stack([a.T] * 2))[0, 0]
    ),
    "listed solve": lambda a: linalg.solve([[a[0, 0], 3.0], [2, a[1, 1]]], [a[0, 1], 1]),
    "inv": lambda a: linalg.inv(a + SHIFT) + scipy_linalg.inv(a.T + SHIFT) + linalg.matrix_power(a + SHIFT, -3),
    "cholesky": lambda a: linalg.cholesky(a + SHIFT) + 2 * linalg.cholesky(a + SHIFT, upper=True),
    "stacked cholesky": lambda a: linalg.cholesky(np.stack([a, a.T]) + SHIFT),
    "scipy cholesky": lambda a: scipy_linalg.cholesky(a + SHIFT) + scipy_linalg.cholesky(a.T + SHIFT, lower=True),
    "cho_solve": lambda a: scipy_linalg.cho_solve(scipy_linalg.cho_factor(a + SHIFT), a[0]),
    "scipy solve": lambda a: scipy_linalg.solve(a + SHIFT, a[0]) + scipy_linalg.solve(a + SHIFT, a, assume_a="pos"),
    "triangular": lambda a: scipy_linalg.solve_triangular(a + SHIFT, a, "T", lower=True),
    "unit triangular": lambda a: scipy_linalg.solve_triangular(a, a[1], unit_diagonal=True),
    "determinants": lambda a: linalg.det(a) + linalg.slogdet(np.stack([a, a + SHIFT]))[1],
    "eigh": lambda a: linalg.eigh(a)[1] ** 2 * linalg.eigh(a)[0] + linalg.eigvalsh(a, "U"),
    "svd": lambda a: singular_vectors(a[:3]) + singular_vectors(a[:, :3]).T + linalg.svdvals(a),
    "vector norms": lambda a: np.stack([linalg.norm(a, order, 0) for order in (None, 1, 3, -1, 0.5, np.inf, -np.inf)]),
    "matrix norms": lambda a: np.stack([linalg.norm(a[1:], order) for order in (1, -1, 2, -2, np.inf, "nuc", "fro")]),
    "sort": lambda a: np.sort(a, axis=0) + np.sort(a, axis=None)[:4] + np.median(a, axis=1) * np.median(a[1:, 1:]),
    "quantiles": lambda a: np.percentile(a, [20, 100], axis=1) + np.quantile(a, 0.3 + a[0, 0] ** 2 / 99, keepdims=True),
    "interp": lambda a: np.interp(a * 2, np.arange(4) - 1.5 + a[0] / 9, a[1]) + np.interp(0.2, [0, 1], a[2, :2]),
    "sparse": lambda a: SPARSE @ a[0] + SPARSE.dot(a).T + (a[:, :3] @ SPARSE)[:, 1:] + a[1] @ SPARSE.T,
    "pinv": lambda a: linalg.pinv(a[:3]) + linalg.pinv(a[:, :3]).T,
    "qr": lambda a: linalg.qr(a[:, :3])[0] + linalg.qr(a)[1][:, 1:],
    "fft": lambda a: spectrum(np.fft.fft(a, 6)[:, :3] + np.fft.ifft(a * 1j, 3, norm="ortho")),
    "fft2": lambda a: spectrum(np.fft.ifft2(a) + scipy_fft.fftn(a, norm="forward") + np.fft.fftshift(a)),
    "rfft": lambda a: spectrum(np.fft.rfft(a, 5, axis=0).T + np.fft.rfft2(a)),
    "irfft": lambda a: np.fft.irfft(a + 1j * a.T)[:, :5] + np.fft.irfft2(a * (1 + 2j), (4, 5)),
    "complex solve": lambda a: spectrum(linalg.solve(a + 1j * a.T + SHIFT, a[0]) + linalg.inv(a + 2j * SHIFT)),
}


def slope(function, a, direction, step=1e-6):
    return (function(a + step * direction) - function(a - step * direction)) / (2 * step)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name):
    def loss(a):
        result = FUNCTIONS[name](a)
        return np.sum(np.sin(result) * normal(*result.shape, seed=1))

    a, direction = normal(4, 4, seed=2), normal(4, 4, seed=3)
    with interpreting():
        gradient = grad(loss)
        assert np.sum(gradient(a) * direction) == pytest.approx(slope(loss, a, direction), rel=1e-6)
        curvature = grad(lambda a: np.sum(gradient(a) * direction))(a)
        np.testing.assert_allclose(curvature, slope(gradient, a, direction), rtol=1e-5, atol=1e-6)


def test_a_gaussian_likelihood(device):
    def loss(scale, y):
        factor = linalg.cholesky(scale * SHIFT + 1)
        return linalg.norm(linalg.solve(factor, y)) ** 2 + 2 * np.log(np.diag(factor)).sum()

    inverse, y = linalg.inv(2 * SHIFT + 1), normal(4)
    expected = np.trace(inverse @ SHIFT) - y @ inverse @ SHIFT @ inverse @ y, 2 * inverse @ y
    assert_same(strict(grad(loss, (0, 1)), device)(np.float64(2), y), expected, looseness=10)


def test_a_step_without_a_derivative_raises_and_names_the_line():
    with pytest.raises(TraceError, match=r"test_step_derivatives\.py:\d+ .*`expm` has no derivative"):
        grad(lambda a: scipy_linalg.expm(a).sum())(normal(2, 2))


def test_the_values_of_a_sparse_matrix_have_no_derivative():
    with pytest.raises(TraceError, match="has no derivative"):
        grad(lambda values: (csr_array((values, [0, 1], [0, 1, 2])) @ values).sum())(normal(2))


def test_a_step_whose_derivative_is_not_needed_may_have_none():
    def loss(x):
        return np.where(x > np.nanmedian(x), x, 0).sum() + x[np.argsort(x)[0]]

    assert_same(grad(loss)(np.array([3.0, 1.0, 2.0])), np.array([1.0, 1.0, 0.0]))
