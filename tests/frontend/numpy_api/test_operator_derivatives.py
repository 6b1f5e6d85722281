"""What the table's rows for linear operators, distributions and special functions leave out: options and far ends."""

import numpy as np
import pytest
from numpy.polynomial import chebyshev, legendre
from scipy import fft, integrate, ndimage, signal, special, stats

from tests.operator_cases import SECTIONS, TRACED
from tests.support import assert_same, check, interpreting, normal, run_python, strict
from tracejit import TraceError, grad, hessian, jvp, vjp

MODES = "reflect constant nearest mirror wrap grid-wrap grid-constant".split()


def assert_adjoint(function, x):
    """The tangent of a function that is linear is the function itself, and the cotangent is its transpose."""
    direction, weights = normal(*x.shape, seed=1), normal(*function(x).shape, seed=2)
    with interpreting():
        tangent, cotangent = strict(lambda x: (jvp(function, (x,), (direction,))[1], vjp(function, x)[1](weights)[0]))(
            x
        )
    np.testing.assert_allclose(tangent, function(direction), rtol=1e-10, atol=1e-11)
    assert np.sum(cotangent * direction) == pytest.approx(np.sum(tangent * weights), rel=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_filters_in_each_mode(mode):
    def filtered(x):
        wide = (
            ndimage.gaussian_filter(x, (2, 0.6), (1, 0), mode=mode),
            ndimage.uniform_filter(x, 8, mode=mode, origin=2),
        )
        return np.stack([*wide, ndimage.convolve(x, normal(2, 7), mode=mode, origin=(0, -2), axes=(1, 0))])

    assert_adjoint(filtered, normal(3, 5))


@pytest.mark.parametrize("mode", MODES)
def test_interpolation_in_each_mode_and_order(mode):
    points = np.concatenate([normal(20) * 9, np.arange(-9, 14, 0.5)])[None]  # ties and edges among them

    def interpolated(x):
        return np.stack([ndimage.map_coordinates(x, points, order=order, mode=mode) for order in range(6)])

    assert_adjoint(interpolated, normal(5))


def test_a_point_that_rounding_puts_outside_has_no_slope():
    extents = [(n, m) for n in range(2, 40) for m in range(n, 60) if (m - 1) * ((n - 1) / (m - 1)) > n - 1]
    old, new = extents[0]
    assert_adjoint(lambda x: ndimage.zoom(x, new / old, order=1), normal(old))


@pytest.mark.parametrize("name", ["dctn", "idctn", "dstn", "idstn"])
def test_cosine_transforms_of_each_type_and_norm(name):
    scalings = [(None, None), ("ortho", None), ("forward", True), ("ortho", False)]

    def transformed(x):
        function = getattr(fft, name)
        return np.stack(
            [function(x, type, 5, 0, norm, orthogonalize=flag) for type in (1, 2, 3, 4) for norm, flag in scalings]
        )

    assert_adjoint(transformed, normal(4, 2))


def test_sizes_and_numbers_may_change_and_float32_stays():
    def loss(x, sigma):
        return np.sum(signal.sosfilt(SECTIONS, ndimage.gaussian_filter(x, sigma)) ** 2)

    gradient = strict(grad(loss))
    for count in range(5, 10):
        x, sigma = normal(count, dtype=np.float32), count / 4
        matrix = signal.sosfilt(SECTIONS, ndimage.gaussian_filter1d(np.eye(count), sigma))
        assert_same(gradient(x, sigma), (2 * matrix @ (x @ matrix)).astype(np.float32))
    assert gradient.cache_info().misses == 2


@pytest.mark.parametrize("case", TRACED, ids=str)
def test_quadrature_and_series_are_no_library_steps(case):
    with interpreting():
        check(case.function, *case.arguments(np.float32), looseness=1e9 if case.name == "cumulative_simpson" else 10)
    assert not strict(case.function).explain(*case.arguments()).library_steps


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_quadrature_has_scipys_types(count):
    def integrals(y, x):
        rules = integrate.trapezoid, integrate.simpson, integrate.cumulative_trapezoid, integrate.cumulative_simpson
        return [(rule(y, x=x, axis=0), rule(y[:, 0], dx=2)) for rule in rules]

    for dtype in np.float32, np.int64:
        with interpreting():
            check(integrals, (np.arange(2 * count).reshape(-1, 2) * 3).astype(dtype), np.arange(count, dtype=dtype))


def test_simpsons_rule_has_a_derivative_in_single_precision():
    y, x = normal(6), np.arange(6.0) ** 1.5
    with interpreting():
        gradient = grad(lambda y, x: integrate.simpson(y, x=x), (0, 1))
        assert_same(gradient(np.float32(y), np.float32(x)), tuple(map(np.float32, gradient(y, x))))


def test_quadrature_raises_as_scipy_does():
    with pytest.raises(ValueError, match="strictly increasing"), interpreting():
        strict(lambda x: integrate.cumulative_simpson(x, x=x))(np.array([0.0, 2, 1]))
    with pytest.raises(ValueError, match="power of 2"):
        strict(lambda y: integrate.romb(y))(normal(4))


def test_a_long_series_is_a_step_with_a_derivative():
    c, x = normal(45), np.linspace(-0.9, 0.9, 4)
    with interpreting():
        slopes = strict(grad(lambda x: chebyshev.chebval(x, c).sum()))(x)
    np.testing.assert_allclose(slopes, chebyshev.chebval(x, chebyshev.chebder(c)), 1e-11)
    assert [step.operation for step in strict(lambda x: legendre.legval(x, c)).explain(x).library_steps] == ["legval"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.log(special.gammainc(a * np.r_[1e-3, 1, 40, 3e3], [0.5, 1e-9, 9, 3.1e3])),
        lambda a: np.log(special.gammaincc(a * np.r_[1e-3, 1, 40], [2, 300, 90])),
        lambda a: np.log(
            special.betainc(a * np.r_[0.01, 500, 2, 3], np.r_[2, 400, 0.1, 3] / a, [0.3, 0.55, 0.99, 1e-8])
        ),
        lambda a: stats.t.logcdf([-40, -1.5, 0, 0.3, 8], a * 3) + stats.t.cdf(a, np.inf),
        lambda a: special.hyp1f1(a * np.r_[1, -2, 3], 2.5 * a, [-30, 4, 0]) + special.hyp2f1(a, -1, 3 * a, -7),
        lambda a: stats.truncnorm.logsf(40.1, 40 * a, np.inf) + stats.truncnorm.ppf([0, 0.3], -1 / a, np.inf / a),
        lambda a: stats.f.logsf([0.1, 1e18], 3 * a, 2 / a) + stats.invgauss.logsf([1e-4, 300], 0.2 * a),
        lambda a: stats.gumbel_r.logcdf(-30 * a) / 1e13 + stats.weibull_min.logsf(40, 2 * a) / 1e3,
        lambda a: special.ellipk(a - 1) + special.spence(a) + special.boxcox(3, a - 1) + stats.genpareto.sf(2, a - 1),
        lambda a: stats.gamma.cdf([-1, 0, np.inf], 2 * a) + stats.binom.cdf([-1, 4, 5], 4, a / 2),
    ],
)
def test_slopes_in_the_tails_and_where_closed_forms_fail(function):
    with interpreting():
        _, slope = strict(lambda a: jvp(function, (a,), (np.float64(1),)))(np.float64(1))
    ahead, behind = (function(np.float64(1 + step)) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: stats.gamma.cdf([0, 1], t[0] / 2, scale=t[1]) + stats.gamma.pdf([0, 1], 1.5 * t[0], scale=t[1]),
        lambda t: stats.weibull_min.logsf([0, 1], t[0], scale=t[1]) + stats.lognorm.cdf([0, 1], t[0], scale=t[1]),
        lambda t: stats.expon.logpdf([0, 1], scale=t[1]) + stats.expon.pdf([0, 1], scale=t[0]),
        lambda t: np.diff(stats.norm.cdf([-np.inf, 0, np.inf], *t)) + stats.norm.pdf(np.inf, *t),
        lambda t: special.binom(t[0], 2) + special.poch(t[0] - 2, 3 * t[1]) + special.beta(t[0] / 2, -t[1] / 4),
        lambda t: np.array([0, 2.0]) ** t[0] * t[1],
    ],
)
def test_two_orders_at_an_end_of_the_support_or_at_a_pole(function):
    def loss(t):
        return np.sum(function(t) * np.array([1, 2]))

    point, steps = np.array([1.0, 2]), 1e-4 * np.eye(2)
    with interpreting():
        slopes, curvature = strict(lambda t: (grad(loss)(t), hessian(loss)(t)))(point)

    def differences(f):
        return lambda t: np.array([f(t + step) - f(t - step) for step in steps]) / 2e-4

    np.testing.assert_allclose(slopes, differences(loss)(point), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(curvature, differences(differences(loss))(point), rtol=1e-5, atol=1e-6)


def test_a_long_convolution_is_transposed_by_transforms():
    x = normal(3000)
    gradient = strict(grad(lambda x: signal.fftconvolve(x, x).sum()))
    np.testing.assert_allclose(gradient(x), np.full_like(x, 2 * x.sum()))
    assert [step.operation for step in gradient.explain(x).library_steps].count("fftconvolve") > 1


def test_a_series_that_cannot_be_summed_gives_nan():
    with interpreting():
        assert np.isnan(strict(grad(lambda a: special.hyp1f1(a, 1.5, 40.0)))(np.float64(-60.5)))


def test_a_refusal_names_the_family():
    with pytest.raises(TraceError, match=r"`rice\.cdf` has no derivative.*custom_vjp"):
        grad(lambda x: stats.rice.cdf(x, 1).sum())(np.ones(2))


def test_numpys_bessel_function_needs_no_scipy():
    code = """
import sys, numpy as np, tracejit
sys.modules["scipy.special"] = None
print(float(tracejit.grad(np.i0)(np.float64(2))))
"""
    assert float(run_python(code).stdout) == pytest.approx(special.i1(2), rel=1e-14)


def test_impossible_terms_of_a_running_log_sum_have_no_slope():
    with interpreting():
        curvature = strict(hessian(lambda x: np.logaddexp.accumulate(x)[-1]))(np.array([-np.inf, 900, -np.inf, 900]))
    np.testing.assert_allclose(curvature, np.outer([0, 1, 0, -1], [0, 1, 0, -1]) / 4, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: signal.filtfilt([1, 1], [2, 1], x, method="gust"), "with `method='gust'`"),
        (lambda x: signal.detrend(x, bp=np.argsort(x)[:1]), "when `bp` is not a constant"),
        (lambda x: special.jv(x, 2.0), "with respect to `v`"),
        (lambda x: special.gamma(x * 1j).real, "for complex128"),
        (lambda x: stats.poisson(x).entropy(), "with respect to `mu`"),
        (lambda x: signal.resample(x, 5, window="hann"), "with `window='hann'`"),
        (lambda x: stats.vonmises.cdf(1, x), "with respect to `kappa`"),
        (lambda x: np.nanquantile(x, 0.3, method="inverted_cdf"), "with `method='inverted_cdf'`"),
        (lambda x: integrate.simpson(x.astype(np.float16)), "for these arguments of float16"),
    ],
)
def test_a_refusal_names_the_option_or_dtype(function, words):
    with pytest.raises(TraceError, match=f"has no derivative {words}"):
        grad(lambda x: function(x).sum())(np.arange(1.0, 9))


def test_a_generalised_normal_that_is_normal_has_its_curvature_at_the_centre():
    with interpreting():
        assert hessian(lambda x: stats.gennorm.logpdf(x, 2.0))(0.0) == -2


@pytest.mark.parametrize("x", [0.0, 3.0, -150.0, 250.0, 1e100, -1e100])
def test_students_curvature_holds_far_out_in_the_tails(x):
    expected = -5 * ((4 - x * x) / (4 + x * x)) / (4 + x * x)
    with interpreting():
        assert hessian(lambda x: stats.t.logpdf(x, 4.0))(x) == pytest.approx(expected, rel=1e-12, abs=0)
