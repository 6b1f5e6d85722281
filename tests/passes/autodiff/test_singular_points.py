"""Derivatives at removable points, zeros, edges and extreme scales, where a plain formula fails."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from tests.support import assert_same, interpreting, normal, strict
from tracejit import grad, hessian, jvp


def logistic(x):
    return 1 / (1 + mpmath.exp(-x))


# The function, the same in mpmath, and the points.
CASES = {
    "sinc": (np.sinc, mpmath.sincpi, [0, 1e-3, 0.6, 0.7]),
    "rgamma": (special.rgamma, mpmath.rgamma, [0, -1, -4, -2.5, 3]),
    "j1": (special.j1, mpmath.j1, [0, 1e-9]),
    "i1": (special.i1, lambda x: mpmath.besseli(1, x), [0, -1e-9]),
    "i0e": (special.i0e, lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), [-41, 3, 1e12]),
    "i1e": (special.i1e, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), [-41, 1e-9, 1e12]),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [11, 1e9]),
    "dawsn": (special.dawsn, lambda x: mpmath.sqrt(mpmath.pi) / 2 * mpmath.exp(-x * x) * mpmath.erfi(x), [-11, 1e9]),
    "log_ndtr": (special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), [-20, 0, 50]),
    "gammainc": (lambda x: special.gammainc(2.0, x), lambda x: 1 - (1 + x) * mpmath.exp(-x), [0, 1e-30, 2]),
    "betainc": (lambda x: special.betainc(2.0, 3.0, x), lambda x: 6 * x**2 - 8 * x**3 + 3 * x**4, [0, 1e-30, 1]),
    "binom": (lambda p: stats.binom.pmf(1, 3, p), lambda p: 3 * p * (1 - p) ** 2, [0, 1e-30, 0.4, 1]),
    "bernoulli": (lambda p: stats.bernoulli.pmf(0, p), lambda p: 1 - p, [0, 1]),
    "poisson": (lambda mu: stats.poisson.pmf(1, mu), lambda mu: mu * mpmath.exp(-mu), [0, 1e-30, 2]),
    "gamma": (lambda x: stats.gamma.pdf(x, 2), lambda x: x * mpmath.exp(-x), [0, 1e-30]),
    "beta": (lambda x: stats.beta.pdf(x, 2, 3), lambda x: 12 * x * (1 - x) ** 2, [0, 1]),
    "logaddexp": (lambda x: np.logaddexp(x, 0), lambda x: mpmath.log1p(mpmath.exp(x)), [-1000, 0, 1000]),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), logistic, [-1000, 1, 1000]),
}


@pytest.mark.parametrize("name", CASES)
def test_three_derivatives(name):
    function, exact, points = CASES[name]

    def derivatives(x):
        first = grad(lambda x: function(x).sum())
        second = grad(lambda x: first(x).sum())
        return first(x), second(x), jvp(second, (x,), (np.ones_like(x),))[1]

    with interpreting():
        found = strict(derivatives)(np.array(points, float))
    with mpmath.workdps(120):
        expected = [[float(mpmath.diff(exact, x, order, h=1e-20)) for x in points] for order in (1, 2, 3)]
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-30)


def test_the_fourth_derivative_of_sinc():
    with interpreting():
        assert grad(grad(grad(grad(np.sinc))))(0.0) == pytest.approx(np.pi**4 / 5)


def test_infinite_slopes_are_not_zero():
    with interpreting():
        assert grad(special.entr)(0.0) == np.inf
        assert grad(lambda p: stats.binom.logpmf(1, 3, p))(0.0) == np.inf
        assert grad(lambda p: stats.binom.pmf(np.array([-1, 0.5, 4]), 3, p).sum())(0.0) == 0


def test_a_term_of_logsumexp_without_weight_is_left_out():
    def function(a):
        return special.logsumexp(a, b=np.array([1.0, 0.0, 2.0]))

    a = np.array([1.0, 900.0, 2.0])
    with interpreting():
        assert jvp(function, (a,), (np.ones(3),))[1] == pytest.approx(1)
        assert grad(function)(a)[1] == 0 and np.isfinite(hessian(function)(a)).all()


def test_impossible_states_in_logsumexp():
    def likelihood(emissions, impossible):
        alpha, moves = np.array([0, impossible, impossible]), np.where(np.eye(3) + np.eye(3, k=1), 0, impossible)
        for row in emissions:
            alpha = special.logsumexp(alpha[:, None] + moves, 0) + row
        return special.logsumexp(alpha)

    with interpreting():
        for derivative in grad(likelihood), hessian(likelihood):
            assert_same(derivative(normal(3, 3), -np.inf), derivative(normal(3, 3), -1e3))
        assert np.isnan(grad(lambda p: np.exp(special.logsumexp(np.log(p))))(np.zeros(2))).all()


@pytest.mark.parametrize("diagonal", [[1e-200, 1e-200, 1], [1e200, 1e100, 1e100], np.float32([1e-25, -1e-25, 2])])
def test_the_gradient_of_a_determinant_that_is_out_of_range(diagonal):
    a = np.diag(diagonal)
    with interpreting():
        found = grad(np.linalg.det)(a)
    np.testing.assert_allclose(found, np.diag(np.roll(a.diagonal(), 1) * np.roll(a.diagonal(), 2)), rtol=1e-6)


@pytest.mark.parametrize("size", [1e-24, 1e24])
def test_singular_vectors_at_an_extreme_scale(size):
    gradient, a = grad(lambda m: (abs(np.linalg.svd(m)[0]) * normal(3, 3, seed=1)).sum()), normal(3, 3)
    with interpreting():
        np.testing.assert_allclose(gradient((a * size).astype(np.float32)) * size, gradient(a), atol=1e-4)


def test_eigenvalues_that_only_rounding_has_split_count_as_repeated():
    def logarithm(a):
        values, vectors = np.linalg.eigh(a)
        return ((vectors * np.log(values)) @ vectors.T)[1, 0]

    rotation = np.linalg.qr(normal(3, 3))[0]
    with interpreting():
        assert np.isnan(grad(logarithm)((rotation * [2, 2, 3]) @ rotation.T)[1, 0])
