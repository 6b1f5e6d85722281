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

from tracejit.ir import ops
from tracejit.ir.graph import Node, Value
from tracejit.ir.ops import apply, scale, where
from tracejit.ir.ops.library import Library, Routine, Tangents, UnknownTangent

_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(math.tau)
NEAR_EDGE = 1e-3  # of the support of a distribution
_TERMS = 14  # of an asymptotic series


@dataclass(frozen=True)
class InSciPy(Routine):
    """The routine that calls the ufunc of scipy.special with this name."""

    name: str

    def run(self, *operands: np.ndarray) -> np.ndarray:
        function = getattr(importlib.import_module("scipy.special"), self.name)
        return np.asarray(function(*operands), operands[-1].dtype)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return self.run


def step(name: str, *operands: Value | float) -> Value:
    like = [operand for operand in operands if isinstance(operand, Value)][-1].type
    values = [operand if isinstance(operand, Value) else ops.full(operand, like) for operand in operands]
    return Library(name, InSciPy(name), (like,), _tangent)(*values)


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    assert isinstance(node.op, Library)
    name, (result,) = node.op.name, node.outputs
    terms = [
        tangent * slope(result, *node.inputs) if slope else UnknownTangent(name, result.type, node.source)(tangent)
        for slope, tangent in zip(SLOPES[name], tangents, strict=True)
        if tangent is not None
    ]
    return [reduce(ops.Map("add"), terms)]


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


# The partial derivatives as slope(result, *operands), or None where there is no closed form.
SLOPES: dict[str, tuple[Callable[..., Value] | None, ...]] = {
    "gammaln": (lambda y, x: psi(x),),
    "loggamma": (lambda y, x: psi(x),),
    "gamma": (lambda y, x: y * psi(x),),
    "rgamma": (_rgamma_slope,),
    "psi": (lambda y, x: step("zeta", 2, x),),
    "zeta": (None, lambda y, s, q: -s * step("zeta", s + 1, q)),
    "betaln": (lambda y, a, b: psi(a) - psi(a + b), lambda y, a, b: psi(b) - psi(a + b)),
    "beta": (lambda y, a, b: y * (psi(a) - psi(a + b)), lambda y, a, b: y * (psi(b) - psi(a + b))),
    "gammainc": (None, _gamma_density),
    "gammaincc": (None, lambda *values: -_gamma_density(*values)),
    "betainc": (None, None, _beta_density),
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
    "jv": (None, _neighbours("jv", 0.5, -0.5)),
    "yv": (None, _neighbours("yv", 0.5, -0.5)),
    "iv": (None, _neighbours("iv", 0.5, 0.5)),
    "ive": (None, lambda y, n, x: _neighbours("ive", 0.5, 0.5)(y, n, x) - apply("sign", x) * y),
    "kv": (None, _neighbours("kv", -0.5, -0.5)),
}
