"""The functions of scipy.special that run in SciPy, and their derivatives.

A slope is never patched with a constant at an awkward point, since the next derivative would see that constant. Where
one formula fails, another takes over that holds in a whole neighbourhood.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from tracejit.frontend.numpy_api.series import SeriesSlope
from tracejit.ir import ops
from tracejit.ir.graph import Node, Value
from tracejit.ir.ops import apply, scale, where
from tracejit.ir.ops.library import Library, Routine, Tangents

_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(math.tau)
NEAR_EDGE = 1e-3  # of the support of a distribution
_TERMS = 14  # of an asymptotic series
_RESULTS = {"airy": 4, "ellipj": 4, "fresnel": 2, "shichi": 2, "sici": 2}  # of the functions that have several

Slope = Callable[..., Any]  # a partial derivative, as slope(result, *operands)


@dataclass(frozen=True)
class InSciPy(Routine):
    """The routine that calls the ufunc of scipy.special with this name."""

    name: str

    def run(self, *operands: np.ndarray) -> Any:
        results = getattr(importlib.import_module("scipy.special"), self.name)(*operands)
        return [np.asarray(x, operands[-1].dtype) for x in (results if type(results) is tuple else [results])]

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return self.run


def step(name: str, *operands: Value | float) -> Any:
    """Return the result of a function of scipy.special, or a tuple if it has several."""
    like = [operand for operand in operands if isinstance(operand, Value)][-1].type
    values = [operand if isinstance(operand, Value) else ops.full(operand, like) for operand in operands]
    results = Library(name, InSciPy(name), (like,) * _RESULTS.get(name, 1), _tangent).results(*values)
    return results if name in _RESULTS else results[0]


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    assert isinstance(node.op, Library)
    name, terms = node.op.name, []
    for slope, tangent in zip(SLOPES[name], tangents, strict=True):
        if tangent is None:
            continue
        if isinstance(slope, str):
            terms.append(node.op.unknown_tangents(node, [tangent], f"with respect to `{slope}`"))
        elif name in _RESULTS:
            terms.append([tangent * each for each in slope(node.outputs, *node.inputs)])
        else:
            terms.append([tangent * slope(*node.outputs, *node.inputs)])
    return [reduce(ops.Map("add"), parts) for parts in zip(*terms)]


def series_slope(name: str, positions: tuple[int, ...], *operands: Value) -> Value:
    """Return a partial derivative that only a series gives."""
    return Library(name, SeriesSlope(name, positions), (operands[-1].type,), _series_tangent)(*operands)


def _series_tangent(node: Node, tangents: Tangents) -> Tangents:
    routine: SeriesSlope = node.op.routine  # type: ignore[attr-defined]
    terms = [
        tangent * series_slope(routine.name, tuple(sorted((*routine.positions, position))), *node.inputs)
        for position, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return [reduce(ops.Map("add"), terms)]


def _by_series(name: str, position: int) -> Slope:
    return lambda y, *operands: series_slope(name, (position,), *operands)


def _opposite(*slopes: Slope) -> tuple[Slope, ...]:
    """Return the slopes of a constant less the function that has these."""
    return tuple(lambda *values, slope=slope: -slope(*values) for slope in slopes)


def _of_inverse(*slopes: Slope) -> tuple[Slope, ...]:
    """Return the slopes of the inverse, in its last operand, of the function that has these."""

    def by(slope: Slope | None, x: Value, *operands: Value) -> Value:
        *parameters, y = operands
        return (1 if slope is None else -slope(y, *parameters, x)) / slopes[-1](y, *parameters, x)

    return tuple(partial(by, slope) for slope in (*slopes[:-1], None))


def psi(x: Value) -> Value:
    return step("psi", x)


def _exp(x: Value) -> Value:
    return apply("exp", x)


def _log(x: Value) -> Value:
    return apply("log", x)


def _gamma_density(y: Value, a: Value, x: Value) -> Value:
    """Return the density of the gamma distribution.

    Near zero it is written with a power, since the derivatives of the logarithm would cancel or be infinite.
    """
    usual = _exp((a - 1) * _log(x) - x - step("gammaln", a))
    return where(x < NEAR_EDGE, apply("power", x, a - 1) * _exp(-x) * step("rgamma", a), usual)


def _beta_density(y: Value, a: Value, b: Value, x: Value) -> Value:
    total = step("betaln", a, b)
    usual = _exp((a - 1) * _log(x) + (b - 1) * apply("log1p", -x) - total)
    powers = apply("power", x, a - 1) * apply("power", 1 - x, b - 1)
    return where(apply("minimum", x, 1 - x) * (a + b) < NEAR_EDGE, scale(powers, _exp(-total)), usual)


def _rgamma_slope(y: Value, x: Value) -> Value:
    """Return the slope of 1 / gamma(x).

    The reflection formula has no pole where gamma has.
    """
    whole = apply("rint", x)
    angle, sign = (x - whole) * math.pi, 1 - 2 * apply("remainder", whole, 2)
    reflected = sign * step("gamma", 1 - x) * (apply("cos", angle) - apply("sin", angle) * psi(1 - x) / math.pi)
    return where(x < 0.5, reflected, -y * psi(x))


def _over_gamma(y: Value, x: Value, numerator: Value) -> Value:
    """Return the slope in x of y = numerator / gamma(x). At a pole of gamma, y is 0 and its slope is not."""
    is_near_pole = apply("absolute", x - apply("minimum", apply("rint", x), 0)) < NEAR_EDGE
    return where(is_near_pole, numerator * _rgamma_slope(y, x), -y * psi(x))


def _beta_slope(y: Value, a: Value, b: Value) -> Value:
    return y * psi(a) + _over_gamma(y, a + b, step("gamma", a) * step("gamma", b))


def _binomial_slope(y: Value, n: Value, k: Value) -> Value:
    """Return the slope of n! / (k! (n - k)!) with respect to the k in k! alone."""
    return _over_gamma(y, k + 1, step("poch", n - k + 1, k))


def _log_ndtr_slope(y: Value, x: Value) -> Value:
    return where(x > 0, _exp(-0.5 * x * x - y) / _ROOT_TAU, math.sqrt(2 / math.pi) / step("erfcx", x * -math.sqrt(0.5)))


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """Evaluate a polynomial.

    The constant term comes first.
    """
    return reduce(lambda total, number: total * x + number, coefficients[-2::-1], ops.full(coefficients[-1], x.type))


def _gaussian_tail(x: Value, sign: int) -> Value:
    """Return the sum of (2n - 1)!! * (sign / (2 x^2))^n from n = 1 on.

    The closed forms that it replaces cancel to noise.
    """
    return polynomial([0, *[float(math.prod(range(1, 2 * n, 2))) for n in range(1, _TERMS)]], 0.5 * sign / x / x)


def _erfcx_slope(y: Value, x: Value) -> Value:
    return where(x > 10, _gaussian_tail(x, -1) * (2 / _ROOT_PI), 2 * x * y - 2 / _ROOT_PI)


def _dawsn_slope(y: Value, x: Value) -> Value:
    return where(apply("absolute", x) > 10, -_gaussian_tail(x, 1), 1 - 2 * x * y)


def _scaled_bessel_slope(order: int, y: Value, x: Value) -> Value:
    """Return the slope of i0e and i1e.

    Far out, the difference cancels to noise, so it is Hankel's expansion that is differentiated.
    """
    near = step("i1e", x) if order == 0 else (step("i0e", x) + step("ive", 2, x)) * 0.5
    size, sign = apply("absolute", x), apply("sign", x)
    terms = [math.prod(((2 * k + 1) ** 2 - 4 * order**2) / (8 * k + 8) for k in range(n)) for n in range(_TERMS)]
    far = polynomial([-(n + 0.5) * term / _ROOT_TAU for n, term in enumerate(terms)], 1 / size)
    return where(size > 40, far / size / apply("sqrt", size) * (1 if order else sign), near - sign * y)


def _neighbours(name: str, below: float, above: float) -> Callable[..., Value]:
    """Return the derivative rule of a Bessel function.

    A Bessel function's derivative is a mean of those one order below and above.
    """
    return lambda y, order, x: step(name, order - 1, x) * below + step(name, order + 1, x) * above


def _like(n: Value, x: Value) -> Value:
    return ops.cast(n, x.dtype)


def _whole(n: Value) -> Value:
    """Return an order as it is read by a function that takes only whole ones."""
    return apply("trunc", n) if n.dtype.kind == "f" else n


def _spherical(name: str, below: int, above: int) -> Slope:
    def slope(y: Value, n: Value, x: Value) -> Value:
        order = _like(n, x)
        lower = scale(order, step(name, apply("maximum", n - 1, 0), x))
        return (lower * below + step(name, n + 1, x) * (order + 1) * above) / (2 * order + 1)

    return slope


def _student_density(y: Value, df: Value, t: Value) -> Value:
    return _exp(-step("betaln", df * 0.5, 0.5) - (df + 1) * 0.5 * apply("log1p", t * t / df)) / apply("sqrt", df)


def _expn_slope(y: Value, n: Value, x: Value) -> Value:
    return where(n < 1, -y * (1 + 1 / x), -step("expn", n - 1, x))


def _spence_slope(y: Value, x: Value) -> Value:
    gap = 1 - x
    return where(apply("absolute", gap) < 0.05, -polynomial([1 / n for n in range(1, 17)], gap), _log(x) / gap)


def _first_elliptic_slope(k: Value, m: Value, rest: Value) -> Value:
    """Return the slope of the complete elliptic integral K(m), where rest = 1 - m. Near 0 its closed form cancels."""
    closed = (step("ellipe", m) / rest - k) / (2 * m)
    return where(apply("absolute", m) < 0.25, step("hyp2f1", 1.5, 1.5, 2, m) * (math.pi / 8), closed)


def _second_elliptic_slope(e: Value, m: Value) -> Value:
    closed = (e - step("ellipk", m)) / (2 * m)
    return where(apply("absolute", m) < 0.25, step("hyp2f1", 0.5, 1.5, 2, m) * (-math.pi / 8), closed)


def _amplitude_slope(phi: Value, m: Value) -> Value:
    return apply("sqrt", 1 - m * apply("sin", phi) * apply("sin", phi))


def _ratio_series(sign: int, x: Value) -> Value:
    """Return sin(x) / x, or with a `sign` of 1 sinh(x) / x."""
    series = polynomial([sign**n / math.factorial(2 * n + 1) for n in range(10)], x * x)
    return where(apply("absolute", x) < 1, series, apply("sinh" if sign > 0 else "sin", x) / x)


def _exprel_slope(x: Value) -> Value:
    series = polynomial([(n + 1) / math.factorial(n + 2) for n in range(20)], x)
    return where(apply("absolute", x) < 1, series, (_exp(x) * (x - 1) + 1) / x / x)


def _box_cox(logarithm: str, start: int) -> tuple[Slope, Slope]:
    def by_power(y: Value, x: Value, power: Value) -> Value:
        size = apply(logarithm, x)
        return size * size * _exprel_slope(size * power)

    return lambda y, x, power: apply("power", x + start, power - 1), by_power


def _of_polynomial(slope: Callable[..., Value]) -> Slope:
    """Return the slope of an orthogonal polynomial, given as slope(degree, *operands) for any degree but 0."""
    return lambda y, n, *operands: where(apply("equal", n, 0), 0, slope(n, *operands))


def _legendre_slope(y: Value, n: Value, x: Value) -> Value:
    return _gegenbauer_slope(y, apply("maximum", n, -1 - n), ops.full(0.5, x.type), x)


def _second_chebyshev_slope(y: Value, n: Value, x: Value) -> Value:
    slope = _gegenbauer_slope(y, apply("maximum", n, -2 - n), ops.full(1, x.type), x)
    return where(apply("equal", n, -1), 0, where(n < -1, -slope, slope))


_gegenbauer_slope = _of_polynomial(lambda n, alpha, x: 2 * alpha * step("eval_gegenbauer", n - 1, alpha + 1, x))


@_of_polynomial
def _jacobi_slope(n: Value, a: Value, b: Value, x: Value) -> Value:
    return (_like(n, x) + a + b + 1) * 0.5 * step("eval_jacobi", n - 1, a + 1, b + 1, x)


@_of_polynomial
def _chebyshev_slope(n: Value, x: Value) -> Value:
    degree = apply("absolute", n)
    return _like(degree, x) * step("eval_chebyu", degree - 1, x)


_GAMMAINC = _by_series("gammainc", 0), _gamma_density
_BETAINC = _by_series("betainc", 0), _by_series("betainc", 1), _beta_density
_STDTR = _by_series("stdtr", 0), _student_density

# The slope in each operand, or the operand's name where there is none.
SLOPES: dict[str, tuple[Slope | str, ...]] = {
    "gammaln": (lambda y, x: psi(x),),
    "loggamma": (lambda y, x: psi(x),),
    "gamma": (lambda y, x: y * psi(x),),
    "rgamma": (_rgamma_slope,),
    "psi": (lambda y, x: step("zeta", 2, x),),
    "zeta": (_by_series("zeta", 0), lambda y, s, q: -s * step("zeta", s + 1, q)),
    "betaln": (lambda y, a, b: psi(a) - psi(a + b), lambda y, a, b: psi(b) - psi(a + b)),
    "beta": (_beta_slope, lambda y, a, b: _beta_slope(y, b, a)),
    "poch": (lambda y, z, m: y * psi(z + m) + _over_gamma(y, z, step("gamma", z + m)), lambda y, z, m: y * psi(z + m)),
    "binom": (
        lambda y, n, k: y * psi(n + 1) + _binomial_slope(y, n, n - k),
        lambda y, n, k: _binomial_slope(y, n, k) - _binomial_slope(y, n, n - k),
    ),
    "gammasgn": (lambda y, x: 0,),
    "gammainc": _GAMMAINC,
    "gammaincc": _opposite(*_GAMMAINC),
    "gammaincinv": _of_inverse(*_GAMMAINC),
    "gammainccinv": _of_inverse(*_opposite(*_GAMMAINC)),
    "betainc": _BETAINC,
    "betaincc": _opposite(*_BETAINC),
    "betaincinv": _of_inverse(*_BETAINC),
    "stdtr": _STDTR,
    "stdtrit": _of_inverse(*_STDTR),
    "owens_t": (
        lambda y, h, a: _exp(-0.5 * h * h) * apply("erf", a * h * math.sqrt(0.5)) * (-0.5 / _ROOT_TAU),
        lambda y, h, a: _exp(-0.5 * h * h * (1 + a * a)) / (1 + a * a) / math.tau,
    ),
    "hyp1f1": (
        *[_by_series("hyp1f1", position) for position in range(2)],
        lambda y, a, b, x: scale(a / b, step("hyp1f1", a + 1, b + 1, x)),
    ),
    "hyp2f1": (
        *[_by_series("hyp2f1", position) for position in range(3)],
        lambda y, a, b, c, x: scale(a * b / c, step("hyp2f1", a + 1, b + 1, c + 1, x)),
    ),
    "ellipk": (lambda y, m: _first_elliptic_slope(y, m, 1 - m),),
    "ellipkm1": (lambda y, p: -_first_elliptic_slope(y, 1 - p, p),),
    "ellipe": (_second_elliptic_slope,),
    "ellipkinc": (lambda y, phi, m: 1 / _amplitude_slope(phi, m), "m"),
    "ellipeinc": (lambda y, phi, m: _amplitude_slope(phi, m), "m"),
    "ellipj": (lambda y, u, m: (y[1] * y[2], -y[0] * y[2], -m * y[0] * y[1], y[2]), "m"),
    "airy": (lambda y, x: (y[1], x * y[0], y[3], x * y[2]),),
    "fresnel": (lambda y, x: (apply("sin", x * x * (math.pi / 2)), apply("cos", x * x * (math.pi / 2))),),
    "sici": (lambda y, x: (_ratio_series(-1, x), apply("cos", x) / x),),
    "shichi": (lambda y, x: (_ratio_series(1, x), apply("cosh", x) / x),),
    "spence": (_spence_slope,),
    "expn": ("n", _expn_slope),
    "exp10": (lambda y, x: y * math.log(10),),
    "round": (lambda y, x: 0,),
    "exprel": (lambda y, x: _exprel_slope(x),),
    "boxcox": _box_cox("log", 0),
    "boxcox1p": _box_cox("log1p", 1),
    "erfi": (lambda y, x: _exp(x * x) * (2 / _ROOT_PI),),
    "erfcx": (_erfcx_slope,),
    "erfinv": (lambda y, x: _exp(y * y) * (_ROOT_PI / 2),),
    "erfcinv": (lambda y, x: _exp(y * y) * (-_ROOT_PI / 2),),
    "ndtri": (lambda y, x: _exp(0.5 * y * y) * _ROOT_TAU,),
    "log_ndtr": (_log_ndtr_slope,),
    "dawsn": (_dawsn_slope,),
    "expi": (lambda y, x: _exp(x) / x,),
    "exp1": (lambda y, x: -_exp(-x) / x,),
    "rel_entr": (lambda r, x, y: _log(x / y) + 1, lambda r, x, y: -scale(x, 1 / y)),
    "kl_div": (lambda r, x, y: _log(x / y), lambda r, x, y: 1 - scale(x, 1 / y)),
    "j0": (lambda y, x: -step("j1", x),),
    "j1": (lambda y, x: (step("j0", x) - step("jv", 2, x)) * 0.5,),
    "y0": (lambda y, x: -step("y1", x),),
    "y1": (lambda y, x: step("y0", x) - y / x,),
    "i0": (lambda y, x: step("i1", x),),
    "i1": (lambda y, x: (step("i0", x) + step("iv", 2, x)) * 0.5,),
    "i0e": (partial(_scaled_bessel_slope, 0),),
    "i1e": (partial(_scaled_bessel_slope, 1),),
    "k0": (lambda y, x: -step("k1", x),),
    "k1": (lambda y, x: -step("k0", x) - y / x,),
    "jv": ("v", _neighbours("jv", 0.5, -0.5)),
    "yv": ("v", _neighbours("yv", 0.5, -0.5)),
    "iv": ("v", _neighbours("iv", 0.5, 0.5)),
    "ive": ("v", lambda y, n, x: _neighbours("ive", 0.5, 0.5)(y, n, x) - apply("sign", x) * y),
    "kv": ("v", _neighbours("kv", -0.5, -0.5)),
    "kve": ("v", lambda y, n, x: _neighbours("kve", -0.5, -0.5)(y, n, x) + y),
    "k0e": (lambda y, x: y - step("k1e", x),),
    "k1e": (lambda y, x: y - step("k0e", x) - y / x,),
    "yn": ("n", lambda y, n, x: _neighbours("yn", 0.5, -0.5)(y, _whole(n), x)),
    "kn": ("n", lambda y, n, x: _neighbours("kn", -0.5, -0.5)(y, _whole(n), x)),
    "spherical_jn": ("n", _spherical("spherical_jn", 1, -1)),
    "spherical_yn": ("n", _spherical("spherical_yn", 1, -1)),
    "spherical_in": ("n", _spherical("spherical_in", 1, 1)),
    "spherical_kn": ("n", _spherical("spherical_kn", -1, -1)),
    "eval_legendre": ("n", _legendre_slope),
    "eval_chebyt": ("n", _chebyshev_slope),
    "eval_chebyu": ("n", _second_chebyshev_slope),
    "eval_gegenbauer": ("n", "alpha", _gegenbauer_slope),
    "eval_jacobi": ("n", "alpha", "beta", _jacobi_slope),
    "eval_laguerre": ("n", _of_polynomial(lambda n, x: -step("eval_genlaguerre", n - 1, 1, x))),
    "eval_genlaguerre": ("n", "alpha", _of_polynomial(lambda n, a, x: -step("eval_genlaguerre", n - 1, a + 1, x))),
    "eval_hermite": ("n", _of_polynomial(lambda n, x: 2 * _like(n, x) * step("eval_hermite", n - 1, x))),
    "eval_hermitenorm": ("n", _of_polynomial(lambda n, x: _like(n, x) * step("eval_hermitenorm", n - 1, x))),
}
