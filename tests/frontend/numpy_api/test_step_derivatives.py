"""Derivatives of library steps, against finite differences of the library itself."""

import numpy as np
import pytest
from numpy import linalg
from scipy import fft as scipy_fft
from scipy import linalg as scipy_linalg
from scipy import signal, stats
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, pdist, squareform

from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit import TraceError, grad, jvp

SHIFT = 5 * np.eye(4)  # makes either triangle of a random matrix that of a positive definite one
SHAPES = {"beta": ["a", "b"], "gamma": ["a"], "lognorm": ["s"], "t": ["df"]}
SPARSE = csr_array(np.triu(normal(3, 4)))


def spectrum(z):
    return np.stack([z.real, z.imag])


def singular_vectors(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return (u * s**2) @ vh


def joined(*arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def least_squares(a, b):
    x, residuals, _, singular = linalg.lstsq(a, b)
    return joined(x, residuals, singular)


def filtered(function):
    def in_every_mode(a):
        pairs = [(a, a[:2, 1:]), (a[1:3, :3], a[1:] ** 2), (a[:, 1:], np.eye(2))]
        return joined(*[function(*pair, mode=mode) for pair in pairs for mode in ("full", "same", "valid")])

    return in_every_mode


def densities(distribution, *names):
    def of_everything(a):
        shapes, loc, scale = np.exp(a[1, : len(names)]), a[2] / 9 - 1, 3 + a[3, 0] / 9
        return joined(
            distribution.logpdf(np.tanh(a) / 2, *shapes, loc, scale),
            distribution.pdf(a * 3, **dict(zip(names, shapes)), scale=scale),
            distribution(*shapes, loc=loc[0], scale=2).logpdf(0.3),
        )

    return of_everything


def masses(a):
    counts, chance = np.arange(4), 1 / (1 + np.exp(a))
    return joined(
        stats.poisson.logpmf(counts, np.exp(a)),
        stats.binom(2, chance).pmf(k=counts),
        stats.bernoulli.logpmf(counts % 2, p=chance),
    )


FUNCTIONS = {
    **{
        name: filtered(getattr(signal, name))
        for name in "convolve convolve2d correlate correlate2d fftconvolve".split()
    },
    **{name: densities(getattr(stats, name)) for name in "norm cauchy expon laplace logistic uniform".split()},
    **{name: densities(getattr(stats, name), *shapes) for name, shapes in SHAPES.items()},
    "masses": masses,
    "multivariate normal": lambda a: joined(
        stats.multivariate_normal.logpdf(a[1:], a[0], a + SHIFT),
        stats.multivariate_normal(a[0, :2], np.exp(a[1, :2])).pdf(a[2, :2]),
        stats.multivariate_normal.logpdf(a[0], cov=a.T + SHIFT),
        stats.multivariate_normal.logpdf(a[0], a[1, 0], np.exp(a[2, 0])),
    ),
    "distances": lambda a: joined(
        *[cdist(a, a[1:], metric) for metric in ("euclidean", "sqeuclidean", "cityblock")],
        squareform(squareform(pdist(a)) ** 2),
    ),
    "placed": lambda a: joined(
        scipy_linalg.toeplitz(a[0], a[1, 1:]),
        scipy_linalg.block_diag(a[1:], [[2.0]], a[0]),
        scipy_linalg.circulant(a[2]) + scipy_linalg.hankel(a[3]),
    ),
    "scipy decompositions": lambda a: joined(
        scipy_linalg.eigh(a, lower=False)[1] ** 2 + scipy_linalg.eigvalsh(a) + scipy_linalg.svd(a)[0] ** 2,
        scipy_linalg.pinv(a[1:]) + scipy_linalg.svdvals(a[1:]),
        scipy_linalg.norm(a) + scipy_linalg.norm(a[0], 2) + scipy_linalg.norm(a * 1j + 1, axis=0, keepdims=True),
    ),
    "vector products": lambda a: linalg.outer(a[0], linalg.cross(a[1, 1:], a[2, :3])),
    "lstsq": lambda a: joined(least_squares(a[:, :2], a[0]), least_squares(a[:3], a[1:, :2])),
    "polyfit": lambda a: joined(np.polyfit(a[0], a[1], 2), np.polyfit(np.arange(4), a[:, 1:], 1)),
    "bincount": lambda a: np.bincount(np.argmax(a, 0), a[0] ** 2, 6) + np.bincount([5, 0, 5], weights=a[1, 1:]),
    "partition": lambda a: np.partition(a, 2, axis=0) + np.partition(a, 1) * np.partition(a, 5, None)[5],
    "unwrap": lambda a: np.unwrap(a * 4, axis=0),
    "weighted cov": lambda a: np.cov(a, aweights=np.exp(a[0]), fweights=[1, 2, 0, 3]),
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
    with pytest.raises(TraceError, match=r"test_step_derivatives\.py:\d+ .*`signm` has no derivative"):
        grad(lambda a: scipy_linalg.signm(a).real.sum())(normal(2, 2))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.unwrap(x, period=x[0]), "`unwrap` has no derivative with respect to `period`"),
        (lambda x: np.quantile(x, 0.3, method="hazen"), "`quantile` has no derivative with `method='hazen'`"),
        (lambda x: scipy_linalg.toeplitz(x * 1j).real, "`toeplitz` has no derivative for complex128"),
    ],
)
def test_a_refusal_names_what_lacks_a_derivative(function, words):
    with pytest.raises(TraceError, match=f"{words}.*custom_vjp"):
        grad(lambda x: function(x).sum())(np.arange(1.0, 5))


def test_a_step_whose_derivative_is_not_needed_may_have_none():
    def loss(x):
        return np.where(x > np.quantile(x, 0.5, method="inverted_cdf"), x, 0).sum() + x[np.argsort(x)[0]]

    assert_same(grad(loss)(np.array([3.0, 1.0, 2.0])), np.array([1.0, 1.0, 0.0]))


def test_least_squares_of_deficient_rank():
    def loss(a):
        return np.sum(np.sin(linalg.lstsq(a[:, :2] @ a[:2, 1:], a[3])[0]))

    a, direction = normal(4, 4, seed=2), normal(4, 4, seed=3)
    with interpreting():
        assert np.sum(grad(loss)(a) * direction) == pytest.approx(slope(loss, a, direction), rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_the_normal_distribution_is_compiled(dtype, device):
    def evaluated(x, scale):
        methods = [getattr(stats.norm, name) for name in ("pdf", "logpdf", "cdf", "sf")]
        return [method(x.T, 0.5, scale=scale) for method in methods], stats.norm(x[0, 0], 2).cdf(1), stats.norm.pdf(x)

    x, scale = (normal(4, 5) * 3).astype(dtype), np.array([1.5, 0, -1, np.nan])
    if dtype != np.int32:
        x[0, 1:] = np.inf, -np.inf, np.nan, 30
    compiled = strict(evaluated, device)
    assert_same(results := compiled(x, scale), in_numpy(evaluated, x, scale))
    assert results[0][0].flags.c_contiguous
    assert "library" not in str(compiled.explain(x, scale))


def test_logarithms_of_normal_tails():
    with interpreting():
        check(
            lambda x: (stats.norm.logcdf(x, 1, 2), stats.norm.logsf(x), stats.norm.cdf(x[x > 0]).sum()), normal(9) * 9
        )


@pytest.mark.parametrize("unit", [1, 1 + 2j])
def test_the_determinant_of_a_singular_matrix_has_two_derivatives(unit):
    def loss(a):
        return np.sum(linalg.det(a * unit).real)

    a = np.array([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], np.diag([2.0, 0, 3]), np.zeros((3, 3)), normal(3, 3)])
    a = np.concatenate([a, np.arange(1, 10).reshape(1, 3, 3) / 10])  # rounding hides that this one is singular
    cofactors = np.cross(np.roll(a, -1, 1), np.roll(a, -2, 1))
    with interpreting():
        np.testing.assert_allclose(grad(loss)(a), cofactors * np.real(unit**3), atol=1e-12)
        direction = normal(*a.shape)
        expected = (grad(loss)(a + direction) - grad(loss)(a - direction)) / 2  # the cofactors are quadratic
        np.testing.assert_allclose(grad(lambda a: (grad(loss)(a) * direction).sum())(a), expected, atol=1e-12)
        np.testing.assert_allclose(jvp(grad(loss), (a,), (direction,))[1], expected, atol=1e-12)


def test_vectors_of_repeated_values_have_no_gradient_unless_they_are_unread(device):
    def logarithm(a):
        values, vectors = linalg.eigh(a)
        return ((vectors * np.log(values)) @ vectors.T)[1, 0]

    def rebuilt(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        return ((u * s) @ vh)[2, 1]

    def leading(a):
        return np.sum(linalg.eigh(a)[1][:, -1] ** 2 * np.arange(4))

    def gradients(identity, tall, a):
        return grad(logarithm)(identity), grad(rebuilt)(tall), grad(leading)(a)

    a = np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 4, 1], [0, 0, 1, 5]])
    first, second, third = strict(gradients, device)(np.eye(3), np.array([[2.0, 0], [0, 0], [0, 0]]), a)
    assert np.isnan(first[1, 0]) and np.isnan(second[2, 1])
    assert np.sum(third * normal(4, 4)) == pytest.approx(slope(leading, a, normal(4, 4)), rel=1e-6)
