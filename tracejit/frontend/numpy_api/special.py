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
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import implements
from tracejit.frontend.numpy_api.special_derivatives import SLOPES, psi, step
from tracejit.frontend.operands import as_array, is_weak, shape_of, specimen
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.ops import apply, where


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


def _ufunc(name: str, *operands: Value) -> Value:
    if len({operand.dtype for operand in operands}) > 1 or operands[0].dtype.kind != "f":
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


def _held(x: Any) -> Any:
    """Return a shift that cancels, and so needs no derivative."""
    x = as_array(x)
    return Tracer.holding(apply("stop_gradient", x.read()), x.element_strides)


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = _held(np.max(x, axis, keepdims=True))
    return np.where(np.isfinite(peak), peak, 0)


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


def softmax(x: Any, axis: Any = None) -> Any:
    x = _real(x, "softmax")
    powers = np.exp(x - _held(np.max(x, axis, keepdims=True)))
    return powers / np.sum(powers, axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    x = _real(x, "log_softmax")
    gaps = x - _finite_peak(x, axis)
    return gaps - np.log(np.sum(np.exp(gaps), axis, keepdims=True))


def polygamma(n: int, x: Any) -> Any:
    if not isinstance(n, int) or n < 0 or (x := as_array(x)).dtype != np.float64:
        refuse("`polygamma` compiles for a fixed whole order and float64 values. Call it outside the function.")
    order = int(n)
    value = step("zeta", order + 1, x.read()) * ((-1.0) ** (order + 1) * math.factorial(order))
    return Tracer.holding(value if order else psi(x.read()), strides.compact(x.shape, x.element_strides))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (logsumexp, softmax, log_softmax, polygamma)},
    "softplus": lambda x: np.logaddexp(0, x),
}


def recognise(function: Any) -> None:
    """Register the implementation of one of SciPy's functions, now that traced code has reached it."""
    name = getattr(function, "__name__", "")
    is_known = name in _FUNCTIONS and function is getattr(sys.modules.get("scipy.special"), name, None)
    if is_known and function not in implements:
        implements(function)(_FUNCTIONS[name])


__getattr__ = migrations.finder(__name__)
