"""The standard forms of the families of `scipy.stats`, in functions that have derivatives.

SciPy gives every value. These are only differentiated, so a logarithm here need hold only within the support.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.numpy_api.derivatives import weighted
from tracejit.frontend.numpy_api.special_derivatives import NEAR_EDGE

Form = Callable[..., Any]  # of the standardised point and the shape parameters

_LOG_2, _LOG_PI, _LOG_ROOT_TAU = math.log(2), math.log(math.pi), math.log(math.tau) / 2
_FAR = 1e10  # stands for an infinite bound, or for infinitely many degrees of freedom


def special(name: str, *operands: Any) -> Any:
    """Return a function of `scipy.special`, which `scipy.stats` has imported."""
    return getattr(sys.modules["scipy.special"], name)(*operands)


_gammaln, _betaln, _gammainc, _betainc, _log_ndtr = (
    partial(special, name) for name in ("gammaln", "betaln", "gammainc", "betainc", "log_ndtr")
)


class StandardForm(NamedTuple):
    """A family of distributions of one variable, at location 0 and scale 1. A discrete one has a mass for a density.

    `cdf` is the distribution function, give or take a constant, and is needed only for its shape parameters. `logcdf`
    and `logsf` are given where they stay accurate further into a tail, and either then implies `cdf`. Where the density
    is a power of the distance from an edge, the slope of its logarithm is infinite or cancels to noise. `near_edge`
    says whether the point is that close, and gives the density by powers.
    """

    shapes: str
    logpdf: Form
    support: Callable[..., tuple[Any, Any]] = lambda *shapes: (-math.inf, math.inf)
    cdf: Form | None = None
    logcdf: Form | None = None
    logsf: Form | None = None
    near_edge: Callable[..., tuple[Any, Any]] | None = None


def _positive(*shapes: Any) -> tuple[float, float]:
    return 0, math.inf


def _unit(*shapes: Any) -> tuple[float, float]:
    return 0, 1


def _xlog(count: Any, x: Any) -> Any:
    return weighted(count, np.log(x))


def _xlog_rest(count: Any, x: Any) -> Any:
    return weighted(count, np.log1p(-x))


def _normal(z: Any) -> Any:
    return -z * z / 2 - _LOG_ROOT_TAU


def _gamma(z: Any, a: Any) -> Any:
    return _xlog(a - 1, z) - z - _gammaln(a)


def _gamma_edge(z: Any, a: Any) -> tuple[Any, Any]:
    return (z >= 0) & (z < NEAR_EDGE), z ** (a - 1) * np.exp(-z - _gammaln(a))


def _beta(z: Any, a: Any, b: Any) -> Any:
    return _xlog(a - 1, z) + _xlog_rest(b - 1, z) - _betaln(a, b)


def _beta_edge(z: Any, a: Any, b: Any) -> tuple[Any, Any]:
    gap = np.minimum(z, 1 - z)
    return (gap >= 0) & (gap * (a + b) < NEAR_EDGE), weighted(z ** (a - 1) * (1 - z) ** (b - 1), np.exp(-_betaln(a, b)))


def _power_edge(power: Form, rest: Form) -> Callable[..., tuple[Any, Any]]:
    """Return the `near_edge` of a density that is z ** power * exp(rest)."""
    return lambda z, *shapes: ((z >= 0) & (z < NEAR_EDGE), z ** power(*shapes) * np.exp(rest(z, *shapes)))


def _from_zero(shapes: str, power: Form, rest: Form, **tails: Any) -> StandardForm:
    """Return a family on the positive numbers whose density is z ** power * exp(rest)."""

    def logpdf(z: Any, *given: Any) -> Any:
        return _xlog(power(*given), z) + rest(z, *given)

    return StandardForm(shapes, logpdf, _positive, near_edge=_power_edge(power, rest), **tails)


def _student(z: Any, df: Any) -> Any:
    df = bounded(df)
    is_far = z * z > 1e4 * df  # where the second derivative would go on to square z * z, and overflow
    near, far = np.where(is_far, 0, z), np.where(is_far, abs(z), 1)
    spread = np.where(is_far, 2 * np.log(far) - np.log(df) + np.log1p(df / far / far), np.log1p(near * near / df))
    return -_betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * spread


def _fisher(z: Any, dfn: Any, dfd: Any) -> Any:
    return dfn / 2 * np.log(dfn / dfd) - (dfn + dfd) / 2 * np.log1p(dfn / dfd * z) - _betaln(dfn / 2, dfd / 2)


def _fisher_cdf(z: Any, dfn: Any, dfd: Any) -> Any:
    """Return the distribution function by its nearer tail, since the share of the farther one rounds to 1."""
    is_low = dfn * z < dfd
    near, far = np.where(is_low, dfn, dfd), np.where(is_low, dfd, dfn)
    return np.where(is_low, 1, -1) * _betainc(near / 2, far / 2, np.where(is_low, dfn * z, dfd) / (dfn * z + dfd))


def bounded(x: Any) -> Any:
    """Return x, with a large constant in the place of an infinity."""
    return np.where(abs(x) < _FAR, x, np.sign(x) * _FAR)


def log_normal_mass(low: Any, high: Any) -> Any:
    """Return the logarithm of the normal probability between two points, from the tail that has it accurately."""
    low, high = bounded(low), bounded(high)
    outer, inner = _log_ndtr(np.where(low > 0, -high, low)), _log_ndtr(np.where(low > 0, -low, high))
    return inner + np.log(-np.expm1(outer - inner))


def _truncated_cdf(z: Any, a: Any, b: Any) -> Any:
    side, mass = np.where(a > 0, -1.0, 1.0), log_normal_mass(a, b)
    return side * (np.exp(_log_ndtr(side * z) - mass) - np.exp(_log_ndtr(side * bounded(a)) - mass))


def _log_growth(z: Any, c: Any) -> Any:
    """Return log(1 + c * z) / c. A series takes over where that tends to z."""
    u, series = c * z, 0
    for n in range(12, 0, -1):
        series = 1 / n - u * series
    return np.where(abs(u) < 0.03, z * series, np.log1p(u) / c)


def _inverse_gaussian_terms(z: Any, mu: Any) -> tuple[Any, Any]:
    """Return the normal score of a point, and the logarithm of what this distribution adds to the normal one."""
    root = np.sqrt(z)
    return (z / mu - 1) / root, 2 / mu + _log_ndtr(-(z / mu + 1) / root)


def _inverse_gaussian_cdf(z: Any, mu: Any) -> Any:
    score, mirrored = _inverse_gaussian_terms(z, mu)
    return special("ndtr", score) + np.exp(mirrored)


def _inverse_gaussian_tail(sign: int, z: Any, mu: Any) -> Any:
    """Return the logarithm of the distribution function, or with a `sign` of -1 of the survival function."""
    score, mirrored = _inverse_gaussian_terms(z, mu)
    normal = _log_ndtr(sign * score)
    return normal + np.log1p(sign * np.exp(mirrored - normal))


def _triangular(z: Any, c: Any) -> Any:
    return np.where((z < c) | (c == 1), np.log(2 * z / c), np.log(2 * (1 - z) / (1 - c)))


_GAMMA = StandardForm("a", _gamma, _positive, cdf=lambda z, a: _gammainc(a, z), near_edge=_gamma_edge)

# By the name of the class, which for `loguniform` is `reciprocal`.
CONTINUOUS: dict[str, StandardForm] = {
    "beta": StandardForm("a b", _beta, _unit, cdf=lambda z, a, b: _betainc(a, b, z), near_edge=_beta_edge),
    "cauchy": StandardForm("", lambda z: -np.log1p(z * z) - _LOG_PI),
    "chi": _from_zero(
        "df",
        lambda df: df - 1,
        lambda z, df: (1 - df / 2) * _LOG_2 - z * z / 2 - _gammaln(df / 2),
        cdf=lambda z, df: _gammainc(df / 2, z * z / 2),
    ),
    "chi2": _from_zero(
        "df",
        lambda df: df / 2 - 1,
        lambda z, df: -df / 2 * _LOG_2 - z / 2 - _gammaln(df / 2),
        cdf=lambda z, df: _gammainc(df / 2, z / 2),
    ),
    "erlang": _GAMMA,
    "expon": StandardForm("", lambda z: -z, _positive, logsf=lambda z: -z),
    "f": _from_zero(
        "dfn dfd",
        lambda dfn, dfd: dfn / 2 - 1,
        _fisher,
        cdf=_fisher_cdf,
    ),
    "fisk": _from_zero(
        "c", lambda c: c - 1, lambda z, c: np.log(c) - 2 * np.log1p(z**c), logsf=lambda z, c: -np.log1p(z**c)
    ),
    "gamma": _GAMMA,
    "genextreme": StandardForm(
        "c",
        lambda z, c: (c - 1) * _log_growth(z, -c) - np.exp(-_log_growth(z, -c)),
        lambda c: (np.where(c < 0, 1 / c, -math.inf), np.where(c > 0, 1 / c, math.inf)),
        logcdf=lambda z, c: -np.exp(-_log_growth(z, -c)),
    ),
    "gennorm": StandardForm(
        "beta",
        lambda z, beta: np.log(beta / 2) - _gammaln(1 / beta) - np.where((z == 0) & (beta == 2), z * z, abs(z) ** beta),
        cdf=lambda z, beta: np.where(z == 0, 0, np.sign(z) / 2 * _gammainc(1 / beta, abs(z) ** beta)),
    ),
    "genpareto": StandardForm(
        "c",
        lambda z, c: -(c + 1) * _log_growth(z, c),
        lambda c: (0, np.where(c < 0, -1 / c, math.inf)),
        logsf=lambda z, c: -_log_growth(z, c),
    ),
    "gumbel_l": StandardForm("", lambda z: z - np.exp(z), logsf=lambda z: -np.exp(z)),
    "gumbel_r": StandardForm("", lambda z: -z - np.exp(-z), logcdf=lambda z: -np.exp(-z)),
    "halfcauchy": StandardForm("", lambda z: _LOG_2 - _LOG_PI - np.log1p(z * z), _positive),
    "halfnorm": StandardForm("", lambda z: _LOG_2 + _normal(z), _positive),
    "invgamma": StandardForm(
        "a", lambda z, a: -(a + 1) * np.log(z) - 1 / z - _gammaln(a), _positive, cdf=lambda z, a: -_gammainc(a, 1 / z)
    ),
    "invgauss": StandardForm(
        "mu",
        lambda z, mu: -1.5 * np.log(z) - _LOG_ROOT_TAU - (z / mu - 1) ** 2 / (2 * z),
        _positive,
        cdf=_inverse_gaussian_cdf,
        logcdf=partial(_inverse_gaussian_tail, 1),
        logsf=partial(_inverse_gaussian_tail, -1),
    ),
    "invweibull": StandardForm(
        "c", lambda z, c: np.log(c) - (c + 1) * np.log(z) - z**-c, _positive, logcdf=lambda z, c: -(z**-c)
    ),
    "laplace": StandardForm("", lambda z: -abs(z) - _LOG_2),
    "logistic": StandardForm("", lambda z: special("log_expit", z) + special("log_expit", -z)),
    "lognorm": StandardForm(
        "s",
        lambda z, s: _normal(np.log(z) / s) - np.log(s * z),
        _positive,
        cdf=lambda z, s: special("ndtr", np.log(z) / s),
        logcdf=lambda z, s: _log_ndtr(np.log(z) / s),
        logsf=lambda z, s: _log_ndtr(-np.log(z) / s),
    ),
    "lomax": StandardForm(
        "c", lambda z, c: np.log(c) - (c + 1) * np.log1p(z), _positive, logsf=lambda z, c: -c * np.log1p(z)
    ),
    "maxwell": _from_zero("", lambda: 2, lambda z: _LOG_2 + _normal(z)),
    "nakagami": _from_zero(
        "nu",
        lambda nu: 2 * nu - 1,
        lambda z, nu: _LOG_2 + nu * (np.log(nu) - z * z) - _gammaln(nu),
        cdf=lambda z, nu: _gammainc(nu, nu * z * z),
    ),
    "norm": StandardForm("", _normal, logcdf=_log_ndtr, logsf=lambda z: _log_ndtr(-z)),
    "pareto": StandardForm(
        "b", lambda z, b: np.log(b) - (b + 1) * np.log(z), lambda b: (1, math.inf), logsf=lambda z, b: -b * np.log(z)
    ),
    "powerlaw": _from_zero("a", lambda a: a - 1, lambda z, a: np.log(a), cdf=lambda z, a: z**a)._replace(support=_unit),
    "rayleigh": _from_zero("", lambda: 1, lambda z: -z * z / 2, logsf=lambda z: -z * z / 2),
    "reciprocal": StandardForm(
        "a b",
        lambda z, a, b: -np.log(z * np.log(b / a)),
        lambda a, b: (a, b),
        cdf=lambda z, a, b: np.log(z / a) / np.log(b / a),
    ),
    "skewnorm": StandardForm(
        "a", lambda z, a: _LOG_2 + _normal(z) + _log_ndtr(a * z), cdf=lambda z, a: -2 * special("owens_t", z, a)
    ),
    "t": StandardForm("df", _student, cdf=lambda z, df: special("stdtr", df, z)),
    "triang": StandardForm(
        "c", _triangular, _unit, cdf=lambda z, c: np.where((z < c) | (c == 1), z * z / c, 1 - (1 - z) ** 2 / (1 - c))
    ),
    "truncnorm": StandardForm(
        "a b",
        lambda z, a, b: _normal(z) - log_normal_mass(a, b),
        lambda a, b: (a, b),
        cdf=_truncated_cdf,
        logcdf=lambda z, a, b: log_normal_mass(a, z) - log_normal_mass(a, b),
        logsf=lambda z, a, b: log_normal_mass(z, b) - log_normal_mass(a, b),
    ),
    "uniform": StandardForm("", np.zeros_like, _unit),
    "vonmises": StandardForm(
        "kappa", lambda z, kappa: kappa * (np.cos(z) - 1) - np.log(math.tau * special("i0e", kappa))
    ),
    "weibull_max": StandardForm(
        "c",
        lambda z, c: np.log(c) + _xlog(c - 1, -z) - (-z) ** c,
        lambda c: (-math.inf, 0),
        logcdf=lambda z, c: -((-z) ** c),
    ),
    "weibull_min": _from_zero("c", lambda c: c - 1, lambda z, c: np.log(c) - z**c, logsf=lambda z, c: -(z**c)),
    "wrapcauchy": StandardForm(
        "c",
        lambda z, c: np.log((1 - c * c) / (math.tau * (1 + c * c - 2 * c * np.cos(z)))),
        lambda c: (0, math.tau),
        cdf=lambda z, c: np.arctan2(c * np.sin(z), 1 - c * np.cos(z)) / math.pi,
    ),
}


def _scaled_beta(shapes: str, as_beta: Form, support: Any, cdf: Form) -> StandardForm:
    """Return a discrete family whose mass is a beta density. `as_beta` gives its point, its shapes and a factor."""

    def logpmf(*args: Any) -> Any:
        *given, factor = as_beta(*args)
        return _beta(*given) + np.log(factor)

    def near_edge(*args: Any) -> tuple[Any, Any]:
        *given, factor = as_beta(*args)
        is_near, density = _beta_edge(*given)
        return is_near, density * factor

    return StandardForm(shapes, logpmf, support, cdf, near_edge=near_edge)


DISCRETE: dict[str, StandardForm] = {
    "bernoulli": _scaled_beta("p", lambda k, p: (p, k + 1, 2 - k, 0.5), _unit, lambda k, p: -p),
    "betabinom": StandardForm(
        "n a b",
        lambda k, n, a, b: _betaln(k + a, n - k + b) - _betaln(a, b) - _betaln(k + 1, n - k + 1) - np.log1p(n),
        lambda n, a, b: (0, n),
    ),
    "binom": _scaled_beta(
        "n p",
        lambda k, n, p: (p, k + 1, n - k + 1, 1 / (n + 1)),
        lambda n, p: (0, n),
        lambda k, n, p: -_betainc(k + 1, n - k, p),
    ),
    "geom": StandardForm(
        "p",
        lambda k, p: np.log(p) + _xlog_rest(k - 1, p),
        lambda p: (1, math.inf),
        cdf=lambda k, p: -((1 - p) ** k),
        logsf=lambda k, p: k * np.log1p(-p),
        near_edge=lambda k, p: (p > 1 - NEAR_EDGE, p * (1 - p) ** (k - 1)),
    ),
    "nbinom": _scaled_beta(
        "n p",
        lambda k, n, p: (p, n + 1, k + 1, n / ((n + k) * (n + k + 1))),
        _positive,
        lambda k, n, p: _betainc(n, k + 1, p),
    ),
    "poisson": StandardForm(
        "mu",
        lambda k, mu: _gamma(mu, k + 1),
        _positive,
        cdf=lambda k, mu: -_gammainc(k + 1, mu),
        near_edge=lambda k, mu: _gamma_edge(mu, k + 1),
    ),
}
