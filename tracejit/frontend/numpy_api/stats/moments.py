"""The means, variances and entropies of the families of `scipy.stats`, as functions of their shape parameters.

SciPy gives every value. These are only differentiated, so each may be off by a constant.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.numpy_api.stats.families import Form, bounded, log_normal_mass, special

_gamma, _gammaln, _betaln, _psi, _poch, _entr = (
    partial(special, name) for name in ("gamma", "gammaln", "betaln", "psi", "poch", "entr")
)


class Moments(NamedTuple):
    """What summarises a family at location 0 and scale 1. None where there is no closed form that always holds."""

    mean: Form | None = None
    variance: Form | None = None
    entropy: Form | None = None


def _from_powers(expected: Form, entropy: Form | None = None) -> Moments:
    """Return the moments of a family whose k-th power has the mean expected(k, *shapes)."""
    return Moments(partial(expected, 1), lambda *shapes: expected(2, *shapes) - expected(1, *shapes) ** 2, entropy)


def _constant(*shapes: Any) -> float:
    return 0.0


def _gamma_entropy(a: Any) -> Any:
    return a + _gammaln(a) + (1 - a) * _psi(a)


def _beta_entropy(a: Any, b: Any) -> Any:
    return _betaln(a, b) + (1 - a) * _psi(a) + (1 - b) * _psi(b) + (a + b - 2) * _psi(a + b)


def _fisher_entropy(dfn: Any, dfd: Any) -> Any:
    a, b = dfn / 2, dfd / 2
    return np.log(b / a) + _beta_entropy(a, b) + 2 * (_psi(a + b) - _psi(b))


def _student_entropy(df: Any) -> Any:
    half = bounded(df) / 2
    return (half + 0.5) * (_psi(half + 0.5) - _psi(half)) + np.log(half) / 2 + _betaln(half, 0.5)


def _weibull_entropy(c: Any) -> Any:
    return -np.euler_gamma / c - np.log(c)


def _truncated_power(k: int, a: Any, b: Any) -> Any:
    """Return the mean of the first or second power of a truncated normal variable."""
    mass = log_normal_mass(a, b) + math.log(math.tau) / 2
    low, high = (np.exp(-end * end / 2 - mass) * (end if k == 2 else 1) for end in map(bounded, (a, b)))
    return k - 1 + low - high


_GAMMA = Moments(lambda a: a, lambda a: a, _gamma_entropy)
_PARETO = Moments(lambda c: 1 / (c - 1), lambda c: c / ((c - 1) ** 2 * (c - 2)), lambda c: 1 / c - np.log(c))

MOMENTS: dict[str, Moments] = {
    "bernoulli": Moments(lambda p: p, lambda p: p * (1 - p), lambda p: _entr(p) + _entr(1 - p)),
    "beta": Moments(lambda a, b: a / (a + b), lambda a, b: a * b / ((a + b) ** 2 * (a + b + 1)), _beta_entropy),
    "betabinom": Moments(
        lambda n, a, b: n * a / (a + b), lambda n, a, b: n * a * b * (a + b + n) / ((a + b) ** 2 * (a + b + 1))
    ),
    "binom": Moments(lambda n, p: n * p, lambda n, p: n * p * (1 - p)),
    "chi": _from_powers(
        lambda k, df: 2 ** (k / 2) * _poch(df / 2, k / 2), lambda df: _gamma_entropy(df / 2) - _psi(df / 2) / 2
    ),
    "chi2": Moments(lambda df: df, lambda df: 2 * df, lambda df: _gamma_entropy(df / 2)),
    "erlang": _GAMMA,
    "f": Moments(
        lambda dfn, dfd: dfd / (dfd - 2),
        lambda dfn, dfd: 2 * dfd**2 * (dfn + dfd - 2) / (dfn * (dfd - 2) ** 2 * (dfd - 4)),
        _fisher_entropy,
    ),
    "fisk": _from_powers(lambda k, c: 1 / np.sinc(k / c), lambda c: -np.log(c)),
    "gamma": _GAMMA,
    "genextreme": Moments(entropy=lambda c: -np.euler_gamma * c),
    "gennorm": Moments(
        _constant, lambda beta: _poch(1 / beta, 2 / beta), lambda beta: 1 / beta + _gammaln(1 + 1 / beta)
    ),
    "genpareto": Moments(lambda c: 1 / (1 - c), lambda c: 1 / ((1 - c) ** 2 * (1 - 2 * c)), lambda c: c),
    "geom": Moments(lambda p: 1 / p, lambda p: (1 - p) / p**2, lambda p: (_entr(p) + _entr(1 - p)) / p),
    "invgamma": Moments(
        lambda a: 1 / (a - 1), lambda a: 1 / ((a - 1) ** 2 * (a - 2)), lambda a: _gamma_entropy(a) - 2 * _psi(a)
    ),
    "invgauss": Moments(lambda mu: mu, lambda mu: mu**3),
    "invweibull": _from_powers(lambda k, c: _gamma(1 - k / c), lambda c: np.euler_gamma / c - np.log(c)),
    "lognorm": Moments(lambda s: np.exp(s * s / 2), lambda s: np.expm1(s * s) * np.exp(s * s), np.log),
    "lomax": _PARETO,
    "nakagami": _from_powers(
        lambda k, nu: _poch(nu, k / 2) / nu ** (k / 2), lambda nu: _gamma_entropy(nu) - (_psi(nu) + np.log(nu)) / 2
    ),
    "nbinom": Moments(lambda n, p: n * (1 - p) / p, lambda n, p: n * (1 - p) / p**2),
    "pareto": _PARETO,
    "poisson": Moments(lambda mu: mu, lambda mu: mu),
    "powerlaw": _from_powers(lambda k, a: a / (a + k), lambda a: -1 / a - np.log(a)),
    "reciprocal": _from_powers(
        lambda k, a, b: (b**k - a**k) / (k * np.log(b / a)), lambda a, b: np.log(a * b) / 2 + np.log(np.log(b / a))
    ),
    "skewnorm": _from_powers(lambda k, a: 1 if k == 2 else a * np.sqrt(2 / math.pi / (1 + a * a))),
    "t": Moments(_constant, lambda df: 2 / (df - 2), _student_entropy),
    "triang": Moments(lambda c: c / 3, lambda c: c * (c - 1) / 18, _constant),
    "truncnorm": _from_powers(_truncated_power, lambda a, b: log_normal_mass(a, b) + _truncated_power(2, a, b) / 2),
    "weibull_max": _from_powers(lambda k, c: (-1) ** k * _gamma(1 + k / c), _weibull_entropy),
    "weibull_min": _from_powers(lambda k, c: _gamma(1 + k / c), _weibull_entropy),
    "wrapcauchy": Moments(entropy=lambda c: np.log1p(-c * c)),
}
