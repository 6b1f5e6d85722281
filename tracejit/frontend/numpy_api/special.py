"""scipy.special, known by name so that SciPy is never imported here.

A function with a short and accurate formula is compiled, and fuses. The others run in SciPy as library steps, and have
a derivative if `special_derivatives` has it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit import migrations
from tracejit.frontend.core import strides
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.steps import call_step
from tracejit.frontend.library.tangents import NoDerivative, require_options, require_real
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, held
from tracejit.frontend.numpy_api.special_derivatives import SLOPES, psi, series_slope, step
from tracejit.frontend.operands import as_array, as_value, is_weak, shape_of, specimen
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.ops import apply, where

implements, derivative_of = Registry(), Registry()


def _exp(x: Value) -> Value:
    return apply("exp", x)


def _log(x: Value) -> Value:
    return apply("log", x)


def _logit(p: Value) -> Value:
    """Return log(p / (1 - p)).

    Near a half the odds round to 1, so there the logarithm is of their exact distance from it.
    """
    central = p > 0.25
    return where(central, apply("log1p", (2 * p - 1) / (1 - p)), _log(p / (1 - p)))


def _log_expit(x: Value) -> Value:
    negative = x < 0
    rest = apply("log1p", _exp(where(negative, x, -x)))
    return where(negative, x - rest, -rest)


def _ndtr(x: Value) -> Value:
    """Return the normal distribution function.

    The tail magnifies the rounding of the argument, so float32 would lose digits that SciPy keeps.
    """
    return ops.cast(apply("erfc", ops.cast(x, np.dtype(float)) * -math.sqrt(0.5)) * 0.5, x.dtype)


def _times_logarithm(name: str) -> Callable[[Value, Value], Value]:
    """Return the traced form of `xlogy` or `xlog1py`.

    Zero times an infinite or undefined logarithm is zero, unless y is NaN.
    """
    return lambda x, y: where(apply("equal", y, y), ops.scale(x, apply(name, y)), y)


def _entr(x: Value) -> Value:
    return where(x < 0, -math.inf, ops.scale(x, -_log(x)))


def _huber(delta: Value, residual: Value) -> Value:
    size = apply("absolute", residual)
    return where(delta < 0, math.inf, where(size <= delta, 0.5 * residual * residual, delta * (size - 0.5 * delta)))


def _ufunc(name: str, *operands: Value) -> Any:
    if len({x.dtype for x in operands if x.dtype.kind != "i"}) > 1 or operands[-1].dtype.kind != "f":
        refuse(f"`{name}` compiles only for real operands. Call it outside the function.")
    return step(name, *operands)


SPECIAL_UFUNCS: dict[str, Callable[..., Any]] = {
    "logit": _logit,
    "log_expit": _log_expit,
    "ndtr": _ndtr,
    "xlogy": _times_logarithm("log"),
    "xlog1py": _times_logarithm("log1p"),
    "entr": _entr,
    "huber": _huber,
    **{name: partial(_ufunc, name) for name in SLOPES},
}


def _real(x: Any, name: str) -> Any:
    x = as_array(x)
    if x.dtype.kind not in "iuf":
        refuse(f"`{name}` of {x.dtype} cannot be compiled. Convert it to float32 or float64.")
    return x


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = held(np.max(x, axis, keepdims=True))
    return np.where(np.isfinite(peak), peak, 0)


@implements("scipy.special.logsumexp")
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    given = [x if is_weak(x) else _real(x, "logsumexp") for x in ([a] if b is None else [a, b])]
    dtype = np.result_type(*map(specimen, given), 1.0)
    shape = ops.broadcast_shapes((1,), *map(shape_of, given))
    a, *weights = (np.broadcast_to(as_array(x, dtype), shape) for x in given)
    if 0 in shape and len(shape) > 1 and not isinstance(axis, int):  # where SciPy raises
        refuse("`logsumexp` over several axes of an empty array cannot be compiled.")
    if 0 in shape:
        nothing = np.sum(a, axis, keepdims=keepdims) - math.inf
        return (nothing, np.sign(nothing)) if return_sign else nothing
    peak = _finite_peak(np.where(weights[0] == 0, -math.inf, a) if weights else a, axis)
    gaps: Any = a - peak
    # The largest terms are 1. Summed apart from the others, they cannot round those away.
    leading = (gaps == 0).astype(dtype)
    terms = np.exp(gaps) - leading
    if weights:
        terms, leading = (Tracer.holding(ops.scale(as_array(weights[0]).read(), x.read())) for x in (terms, leading))
    rest, count = (np.sum(x, axis, keepdims=keepdims) for x in (terms, leading))
    total = rest + count
    # A sum of impossible terms stays -inf however they move, so its slope must not be that of log(0).
    is_empty = np.max(a, axis, keepdims=keepdims) == -math.inf
    size = np.log((abs(total) if return_sign else total) + is_empty.astype(dtype))
    size = np.where(count == 1, np.where(rest > -0.5, np.log1p(rest + (count - 1)), size), size)
    result = size + np.where(is_empty, -math.inf, peak.reshape(size.shape))
    return (result, np.sign(total)) if return_sign else result


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Any:
    x = _real(x, "softmax")
    powers = np.exp(x - held(np.max(x, axis, keepdims=True)))
    return powers / np.sum(powers, axis, keepdims=True)


@implements("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Any:
    x = _real(x, "log_softmax")
    gaps = x - _finite_peak(x, axis)
    return gaps - np.log(np.sum(np.exp(gaps), axis, keepdims=True))


@implements("scipy.special.polygamma")
def polygamma(n: int, x: Any) -> Any:
    if not isinstance(n, int) or n < 0 or (x := as_array(x)).dtype != np.float64:
        refuse("`polygamma` compiles for a fixed whole order and float64 values. Call it outside the function.")
    order = int(n)
    value = step("zeta", order + 1, x.read()) * ((-1.0) ** (order + 1) * math.factorial(order))
    return Tracer.holding(value if order else psi(x.read()), strides.compact(x.shape, x.element_strides))


implements("scipy.special.softplus")(lambda x: np.logaddexp(0, x))


def _in_double(name: str, *operands: Any) -> Any:
    """Return a function that `SLOPES` has, of real arrays that broadcast."""
    require_real(*operands)
    shape = ops.broadcast_shapes(*map(shape_of, operands))
    return Tracer.holding(step(name, *[as_value(x, np.dtype(float), shape) for x in operands]))


@derivative_of("scipy.special.polygamma")
@by_composition
def _polygamma(result: Any, n: Any, x: Any) -> Any:
    n = held(as_array(n, float))
    higher = (1 - 2 * ((n + 1) % 2)) * _in_double("gamma", n + 1) * _in_double("zeta", n + 1, x)
    return np.where(n == 0, _in_double("psi", x), higher)


@derivative_of("scipy.special.zeta")
@by_composition
def _zeta(result: Any, x: Any, q: Any = None) -> Any:
    return _in_double("zeta", x, 1 if q is None else q)


@derivative_of("scipy.special.multigammaln")
@by_composition
def _multigammaln(result: Any, a: Any, d: Any) -> Any:
    return _in_double("gammaln", as_array(a)[..., None] - np.arange(constant_option("d", d)) / 2).sum(-1)


@derivative_of("scipy.special.factorial")
@by_composition
def _factorial(result: Any, n: Any, exact: bool = False, extend: str = "zero") -> Any:
    return np.where((as_array(n) >= 0) | (extend != "zero"), _in_double("gamma", as_array(n) + 1), 0)


@derivative_of("scipy.special.comb")
@by_composition
def _combinations(result: Any, N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    return np.where(result != 0, _in_double("binom", as_array(N) + k - 1 if repetition else N, k), 0)


def _spherical_bessel(name: str, result: Any, n: Any, z: Any, derivative: Any = False) -> Any:
    require_options({"derivative": derivative}, derivative=(False,))
    return _in_double(name, as_array(n).astype(int), z)


for _name in "spherical_jn", "spherical_yn", "spherical_in", "spherical_kn":
    derivative_of(f"scipy.special.{_name}")(by_composition(partial(_spherical_bessel, _name)))


@derivative_of("scipy.special.lambertw")
def _lambert(result: Any, d: Any, z: Any, *args: Any, **options: Any) -> Any:
    d.ignore(args, options)
    return d(z) * (np.exp(-result) / (1 + result))


@derivative_of("scipy.special.sph_harm_y")
def _spherical_harmonic(result: Any, d: Any, n: Any, m: Any, theta: Any, phi: Any, *, diff_n: int = 0) -> Any:
    """Return the tangent of a spherical harmonic. Its slope in the polar angle mixes the orders on either side."""
    require_options({"diff_n": diff_n}, diff_n=(0,))
    harmonic, (n, m, polar, azimuth) = sys.modules["scipy.special"].sph_harm_y, map(as_array, (n, m, theta, phi))

    def beside(side: int) -> Any:
        other = call_step("sph_harm_y", harmonic, (n, m + side, polar, azimuth), {}, harmless=4)
        return np.sqrt(np.maximum((n - side * m) * (n + side * m + 1), 0)) * np.exp(-1j * side * azimuth) * other

    change = 1j * m * result * d(phi)
    if not d.varies(theta):
        return change
    factor = np.where(np.sin(polar) < 0, -0.5, 0.5) * (abs(m) <= n)  # SciPy takes the angle to lie between 0 and pi
    return change + (beside(1) - beside(-1)) * factor * d(theta)


@derivative_of(np.i0)
def _i0(result: Any, d: Any, x: Any) -> Any:
    """Return the tangent of NumPy's Bessel function, which has to do without SciPy."""
    return d(x) * Tracer.holding(series_slope("i0", (0,), as_value(x, np.dtype(float))))


# The slopes that hold for complex numbers too, as slope(result, z).
_COMPLEX_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "erf": lambda y, z: np.exp(-z * z) * (2 / math.sqrt(math.pi)),
    "erfc": lambda y, z: np.exp(-z * z) * (-2 / math.sqrt(math.pi)),
    "erfi": lambda y, z: np.exp(z * z) * (2 / math.sqrt(math.pi)),
    "erfcx": lambda y, z: 2 * z * y - 2 / math.sqrt(math.pi),
    "dawsn": lambda y, z: 1 - 2 * z * y,
    "wofz": lambda y, z: 2j / math.sqrt(math.pi) - 2 * z * y,
    "expi": lambda y, z: np.exp(z) / z,
    "exp1": lambda y, z: -np.exp(-z) / z,
}


def _other_form(name: str, result: Any, d: Any, *operands: Any, **options: Any) -> Any:
    """Return the tangent of a ufunc that is traced in its usual form, for complex operands or with rarer options."""
    if options:
        raise NoDerivative(f"with `{next(iter(options))}`")
    if name not in _COMPLEX_SLOPES:
        raise NoDerivative(f"for {np.result_type(*[as_array(x).dtype for x in operands])}")
    return d(operands[0]) * _COMPLEX_SLOPES[name](result, as_array(operands[0]))


for _name in {*SPECIAL_UFUNCS, *_COMPLEX_SLOPES}:
    derivative_of.setdefault(f"scipy.special.{_name}", partial(_other_form, _name))


__getattr__ = migrations.finder(__name__)
