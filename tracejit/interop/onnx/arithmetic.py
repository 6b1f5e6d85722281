"""ONNX's elementwise operators, reductions and products."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tracejit import nn
from tracejit.frontend.core.trace import refuse
from tracejit.interop.onnx.graphs import dtype_of
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators import arithmetic
from tracejit.interop.operators.indexing import along, pad
from tracejit.interop.operators.values import Operator, array, contents, in_float32, positions
from tracejit.ir.dtypes import is_float
from tracejit.nn.arguments import constant, widened

implements = OnnxTable()


def _alike(function: Operator) -> Operator:
    """Return a function of inputs that must have one dtype, where NumPy would convert them."""

    def checked(*inputs: Any, **attributes: Any) -> Any:
        if len({x.dtype for x in inputs if x is not None}) > 1:
            raise TypeError(f"its inputs must have one type, not {' and '.join(str(x.dtype) for x in inputs)}.")
        return function(*inputs, **attributes)

    return checked


def _folded(ufunc: Any) -> Operator:
    return lambda *inputs: functools.reduce(ufunc, inputs)


def _divide(a: Any, b: Any) -> Any:
    return a / b if is_float(a.dtype) else arithmetic.truncating_divide(a, b)


def _mod(a: Any, b: Any, fmod: int = 0) -> Any:
    return (np.fmod if fmod else np.remainder)(a, arithmetic.divisor(b))


_ELEMENTWISE: dict[str, Any] = {
    **{name: getattr(np, name.lower()) for name in "Abs Add Ceil Cos Cosh Equal Exp Expm1 Floor Greater".split()},
    **{name: getattr(np, name.lower()) for name in "IsNaN Less Log Log1p Sign Sin Sinh Sqrt Tan Tanh".split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "Acos Acosh Asin Asinh Atan Atanh".split()},
    **{name: getattr(np, f"logical_{name.lower()}") for name in "And Not Or Xor".split()},
    **{f"Bitwise{name}": getattr(np, f"bitwise_{name.lower()}") for name in "And Not Or Xor".split()},
    **{"GreaterOrEqual": np.greater_equal, "LessOrEqual": np.less_equal, "Round": np.rint, "Neg": np.negative},
    **{"Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Mod": _mod, "Reciprocal": np.reciprocal},
    **{"Sum": in_float32(_folded(np.add)), "Max": _folded(np.maximum), "Min": _folded(np.minimum)},
    "Mean": in_float32(lambda *inputs: functools.reduce(np.add, inputs) / len(inputs)),
    "BitShift": lambda x, y, direction: {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y),
    "Clip": lambda x, min=None, max=None: arithmetic.clip(x, min, max),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "MatMul": arithmetic.product,
}
for _name, _function in _ELEMENTWISE.items():
    implements(_name)(_alike(_function))

# Recurrent layers name these too, and give `alpha` and `beta` in this order.
ACTIVATIONS: dict[str, Any] = {
    "Relu": nn.relu,
    "Sigmoid": nn.sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: nn.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: np.where(x > alpha, x, 0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Elu": lambda x, alpha=1.0: arithmetic.elu(x, alpha),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: arithmetic.elu(x, alpha, gamma),
    "Softplus": arithmetic.softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Gelu": lambda x, approximate="none": nn.gelu(x, {"none": False, "tanh": True}[approximate]),
}
for _name, _function in ACTIVATIONS.items():
    implements(_name)(in_float32(_function))

implements("Where")(lambda condition, x, y: _alike(functools.partial(np.where, condition))(x, y))
implements("Erf")(lambda x: array(arithmetic.erf(widened(x) if is_float(x.dtype) else x.astype(float)), x.dtype))
implements("CastLike")(lambda x, like, saturate=1, round_mode="up": array(x, like.dtype))
implements("Cast")(lambda x, to, saturate=1, round_mode="up": array(x, dtype_of(to)))
implements("Det")(in_float32(lambda x: np.linalg.det(x)))


@implements("BitCast")
def bit_cast(x: Any, to: int) -> Any:
    if (dtype := dtype_of(to)).itemsize != x.dtype.itemsize:
        raise TypeError(f"{x.dtype} and {dtype} differ in size.")
    return (
        x != 0 if dtype.kind == "b" else x.astype(np.uint8).view(dtype) if x.dtype.kind == "b" else x.copy().view(dtype)
    )


@implements("IsInf")
def is_inf(x: Any, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@implements("Pow")
def power(base: Any, exponent: Any) -> Any:
    if is_float(base.dtype):
        return array(widened(base) ** array(exponent, widened(base).dtype), base.dtype)
    if is_float(exponent.dtype):
        return array(base.astype(float) ** exponent.astype(float), base.dtype)
    return arithmetic.integer_power(base, array(exponent, base.dtype))


@implements("Gemm")
@_alike
def gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    if not a.ndim or b.ndim != 2:
        raise ValueError(f"it cannot multiply shapes {a.shape} and {b.shape}.")
    return arithmetic.product(a.mT if transA and a.ndim > 1 else a, b.T if transB else b, c, alpha, beta)


implements("Einsum")(_alike(in_float32(lambda *inputs, equation: np.einsum(equation.replace(" ", ""), *inputs))))


def _total(x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    return x.sum(axes, x.dtype, keepdims=keepdims)


def _as_float(x: Any) -> Any:
    return x if is_float(x.dtype) else x.astype(float)


_REDUCTIONS: dict[str, Operator] = {
    "Sum": _total,
    "SumSquare": lambda x, *where: _total(x * x, *where),
    "L1": lambda x, *where: _total(np.abs(x), *where),
    "L2": lambda x, *where: np.sqrt(_total(np.square(_as_float(x)), *where)),
    "LogSum": lambda x, *where: np.log(_total(_as_float(x), *where)),
    "LogSumExp": lambda x, *where: arithmetic.log_sum_exp(_as_float(x), *where),
    "Mean": lambda x, axes, keepdims: x.mean(axes, keepdims=keepdims),
    "Prod": lambda x, axes, keepdims: x.prod(axes, x.dtype, keepdims=keepdims),
    "Max": arithmetic.extreme,
    "Min": functools.partial(arithmetic.extreme, largest=False),
}


def _reduce(function: Operator, x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    chosen = contents(() if axes is None else axes) or ([] if noop_with_empty_axes else range(x.ndim))
    return array(function(widened(x), tuple(chosen), bool(keepdims)), x.dtype)


def _position(function: Operator, x: Any, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if select_last_index:
        return array(x.shape[axis] - 1) - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


def _running(function: Operator, start: int, x: Any, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
    (axis,) = contents(axis)
    y = np.flip(x, axis) if reverse else x
    if exclusive and x.shape[axis]:
        y = pad(y[along(y, axis, slice(-1))], [(int(n == axis % x.ndim), 0) for n in range(x.ndim)], value=start)
    y = array(function(widened(y), axis), x.dtype)
    return np.flip(y, axis) if reverse else y


def _softmax(x: Any, axis: int) -> Any:
    if x.dtype != np.float16:
        return nn.softmax(x, axis)
    # It rounds each step as the standard's definition does, unless the sum would overflow.
    powers = widened(np.exp(x - constant(x.max(axis, keepdims=True))))
    total = powers.sum(axis, keepdims=True)
    return array(powers / np.where(total > np.finfo(x.dtype).max, total, widened(array(total, x.dtype))), x.dtype)


@in_float32
def _log_softmax(x: Any, axis: int) -> Any:
    shifted = x - constant(x.max(axis, keepdims=True))
    return shifted - arithmetic.log_sum_exp(shifted, [axis], keepdims=True)


def _hardmax(x: Any, axis: int) -> Any:
    return array(positions(x.shape, axis) == np.argmax(x, axis, keepdims=True), x.dtype)


def _along_axis(function: Operator, x: Any, axis: int = -1) -> Any:
    return x if 0 in x.shape else function(x, axis)


def _from_axis_on(function: Operator, x: Any, axis: int = 1) -> Any:
    if not -x.ndim <= axis < x.ndim:
        refuse(f"it has no axis {axis}.")
    if axis % x.ndim == x.ndim - 1:
        return _along_axis(function, x)
    return _along_axis(function, x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


for _name, _function in _REDUCTIONS.items():
    implements(f"Reduce{_name}")(functools.partial(_reduce, _function))
for _name, _function in {"Softmax": _softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}.items():
    implements(_name)(functools.partial(_from_axis_on, _function))
    implements(_name, since=13)(functools.partial(_along_axis, _function))
implements("ArgMax")(functools.partial(_position, np.argmax))
implements("ArgMin")(functools.partial(_position, np.argmin))
implements("CumSum")(functools.partial(_running, np.cumsum, 0))
implements("CumProd")(functools.partial(_running, np.cumprod, 1))
