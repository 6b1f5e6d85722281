"""ATen's elementwise operators, reductions and products."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tracejit import nn
from tracejit.interop.aten.table import AtenTable, axes_of, converted
from tracejit.interop.operators import arithmetic
from tracejit.interop.operators.values import Operator, array
from tracejit.ir.dtypes import is_float, working_dtype
from tracejit.ir.sizes import maximum
from tracejit.nn.arguments import widened

implements = AtenTable()


def _pointwise(function: Operator) -> Operator:
    """Return a function that computes in its result's dtype, or in float32 if that is a 16-bit float."""

    def promoting(*operands: Any, dtype: np.dtype, **options: Any) -> Any:
        return function(*[converted(x, working_dtype(dtype)) for x in operands], **options)

    return promoting


def _scaled(x: Any, alpha: Any) -> Any:
    return x if type(alpha) is int and alpha == 1 else x * converted(alpha, x.dtype)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // arithmetic.divisor(b)
    return arithmetic.truncating_divide(a, b) if rounding_mode else a / b


def _rounded(function: Operator) -> Operator:
    return lambda x: function(x) if is_float(x.dtype) else x


def _gelu_backward(cotangent: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return cotangent * (0.5 + 0.5 * arithmetic.erf(x * 0.5**0.5) + x * np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)
    gain, cubic = math.sqrt(2 / math.pi), 0.044715
    odd = np.tanh(gain * (x + cubic * x * x * x))
    return cotangent * (0.5 + 0.5 * odd + 0.5 * gain * x * (1 - odd * odd) * (1 + 3 * cubic * x * x))


_NAMED_AS_IN_NUMPY = (
    "abs cos cosh exp exp2 expm1 log log10 log1p log2 reciprocal sin sinh sqrt tan tanh maximum minimum "
    "fmax fmin hypot copysign logaddexp bitwise_and bitwise_or bitwise_xor bitwise_not"
).split()
_POINTWISE: dict[str, Any] = {
    **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY},
    **{name: getattr(np, f"arc{name[1:]}") for name in "acos acosh asin asinh atan atan2 atanh".split()},
    **{name: _rounded(getattr(np, name)) for name in ("ceil", "floor", "trunc")},
    **{"mul": np.multiply, "neg": np.negative, "div": _divide, "true_divide": _divide},
    "round.default": _rounded(np.rint),
    **{"relu": nn.relu, "sigmoid": nn.sigmoid, "silu": nn.silu, "erf": arithmetic.erf},
    **dict.fromkeys(("clamp", "clamp_min"), arithmetic.clip),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), np.left_shift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), np.right_shift),
    "clamp_max": np.minimum,
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "prims.fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: x if x.dtype.kind == "b" else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "pow": lambda a, b: a**b if is_float(a.dtype) else arithmetic.integer_power(a, b),
    "fmod": lambda a, b: np.fmod(a, arithmetic.divisor(b)),
    "remainder": lambda a, b: a % arithmetic.divisor(b),
    "hardtanh": lambda x, low=-1, high=1: arithmetic.clip(x, low, high),
    "elu": arithmetic.elu,
    "leaky_relu": nn.leaky_relu,
    "gelu": lambda x, approximate="none": nn.gelu(x, approximate == "tanh"),
    "gelu_backward": _gelu_backward,
    "silu_backward": lambda cotangent, x: cotangent * (s := nn.sigmoid(x)) * (1 + x * (1 - s)),
    "sigmoid_backward": lambda cotangent, y: cotangent * (1 - y) * y,
    "tanh_backward": lambda cotangent, y: cotangent * (1 - y * y),
    "threshold_backward": lambda cotangent, x, threshold: np.where(x <= threshold, 0, cotangent),
}
for _name, _function in _POINTWISE.items():
    implements(_name)(_pointwise(_function))


def _compare(ufunc: Any, a: Any, b: Any, *, common: np.dtype) -> Any:
    return ufunc(converted(a, common), converted(b, common))


for _name, _ufunc in zip("eq ne lt le gt ge".split(), "equal not_equal less less_equal greater greater_equal".split()):
    implements(_name)(functools.partial(_compare, getattr(np, _ufunc)))
for _name in "isnan isinf signbit logical_not logical_and logical_or logical_xor".split():
    implements(_name)(functools.partial(lambda ufunc, *operands: ufunc(*operands), getattr(np, _name)))

implements("where.self")(lambda mask, a, b, *, dtype: np.where(mask, converted(a, dtype), converted(b, dtype)))
implements("masked_fill")(lambda x, mask, value: np.where(mask, converted(value, x.dtype), x))


def _total(method: str, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Any:
    x = widened(converted(x, dtype))
    return getattr(x, method)(axes_of(x, dim), x.dtype, keepdims=keepdim)


def _truth(function: Operator, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return function(x, () if dim == [] else axes_of(x, dim), keepdims=keepdim)


def _extreme(largest: bool, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return arithmetic.extreme(x, axes_of(x, dim), keepdim, largest)


def _position(largest: bool, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return (np.argmax if largest else np.argmin)(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme_and_position(largest: bool, *arguments: Any) -> tuple[Any, Any]:
    return _extreme(largest, *arguments), _position(largest, *arguments)


for _name in "sum", "prod", "mean":
    implements(_name)(functools.partial(_total, _name))
for _name, _is_largest in ("max", True), ("min", False):
    implements(f"a{_name}", f"{_name}.default")(functools.partial(_extreme, _is_largest))
    implements(f"arg{_name}")(functools.partial(_position, _is_largest))
    implements(f"{_name}.dim")(functools.partial(_extreme_and_position, _is_largest))
implements("any")(functools.partial(_truth, np.any))
implements("all")(functools.partial(_truth, np.all))
implements("cumsum")(lambda x, dim, *, dtype: np.cumsum(wide := widened(converted(x, dtype)), dim, wide.dtype))
implements("cumprod")(lambda x, dim, *, dtype: np.cumprod(wide := widened(converted(x, dtype)), dim, wide.dtype))


@implements("logsumexp")
def log_sum_exp(x: Any, dim: Any, keepdim: bool = False, *, dtype: np.dtype) -> Any:
    return arithmetic.log_sum_exp(converted(x, working_dtype(dtype)), axes_of(x, dim), keepdim)


@implements("var_mean.correction")
def variance_and_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    x, axes, lost = widened(x), axes_of(x, dim), 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = maximum(count - lost, 0) if type(lost) is int else np.maximum(array(count) - lost, 0)
    squares = np.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
    return squares / converted(freedom, x.dtype), x.mean(axes, keepdims=keepdim)


implements("var.correction")(lambda *arguments, **options: variance_and_mean(*arguments, **options)[0])


@implements("linalg_vector_norm")
def vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Any:
    x, axes = np.abs(converted(x, working_dtype(dtype))), axes_of(x, dim)
    if abs(ord) == math.inf:
        return arithmetic.extreme(x, axes, keepdim, ord > 0)
    if ord == 0:
        return (x != 0).sum(axes, keepdims=keepdim)
    total = array((x**ord).sum(axes, keepdims=keepdim))
    return np.sqrt(total) if ord == 2 else total ** (1 / ord)


implements("mm.default", "bmm.default", "mv", "dot")(lambda a, b: arithmetic.product(a, b))


@implements("addmm.default", "baddbmm.default", "addmv")
def add_product(c: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not is_float(a.dtype):  # PyTorch rounds the factors first
        alpha, beta = int(alpha), int(beta)
    return arithmetic.product(a, b, c, alpha, beta)


def _over_lists(function: Operator, *operands: Any, dtypes: list[np.dtype], **options: Any) -> list[Any]:
    """Apply a function to each tensor of some lists, as optimisers do. An operand that is no list serves them all."""
    return [
        function(*[x[place] if type(x) is list else x for x in operands], dtype=dtype, **options)
        for place, dtype in enumerate(dtypes)
    ]


for _name in "abs add clamp_max clamp_min div maximum minimum mul neg pow reciprocal rsqrt sign sqrt sub".split():
    implements(f"_foreach_{_name}")(functools.partial(_over_lists, implements[_name]))
implements("_foreach_norm")(
    functools.partial(_over_lists, lambda x, ord=2, _=None, *, dtype: vector_norm(x, ord, dtype=dtype))
)
for _name, _function in {
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
}.items():
    implements(f"_foreach_{_name}.Scalar", f"_foreach_{_name}.ScalarList")(
        functools.partial(_over_lists, _pointwise(_function))
    )
