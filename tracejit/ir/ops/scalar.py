"""Elementwise ops: one table of scalar functions with their derivatives, and casts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tracejit.ir.dtypes import bits_differ, is_complex, is_inexact, working_dtype
from tracejit.ir.graph import BOOL, ArrayType, Node, Op, Value, current_builder
from tracejit.ir.ops.complex import from_parts
from tracejit.ir.ops.constants import full

# rule(tangent, result, *operands): what one operand's tangent adds to the result's.
TangentRule = Callable[..., Value]


@dataclass(frozen=True)
class ScalarFunction:
    """A row of the table of scalar functions: its NumPy form, its derivatives and its cost."""

    evaluate: Callable[..., Any]
    rules: Sequence[TangentRule | None]  # None where the function is piecewise constant
    cost: int  # roughly, in additions
    predicate: bool

    @property
    def is_approximate(self) -> bool:
        """Whether a kernel may round it otherwise than NumPy does."""
        return self.cost >= _POLYNOMIAL


FUNCTIONS: dict[str, ScalarFunction] = {}
_MAPS: dict[str, Map] = {}
# Each is holomorphic, a selection or piecewise constant, so its rules hold for complex operands as they stand.
TAKE_COMPLEX = frozenset(
    "add subtract negative multiply divide reciprocal scale where maximum minimum sqrt stop_gradient exp exp2 expm1 "
    "log log2 log10 log1p power sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh rint "
    "less less_equal equal not_equal".split()
)


@dataclass(frozen=True, eq=False)
class Map(Op):
    """A scalar function over operands of one shape and, a condition aside, one dtype.

    There is one object for each name, so hashing and comparing the commonest op runs no Python code.
    """

    name: str

    def __new__(cls, name: str) -> Map:
        return _MAPS.get(name) or _MAPS.setdefault(name, super().__new__(cls))

    def __getnewargs__(self) -> tuple[str]:
        return (self.name,)

    def infer(self, *operands: ArrayType) -> ArrayType:
        last, function = operands[-1], FUNCTIONS[self.name]
        alike = operands[1:] if self.name == "where" else operands
        assert len(operands) == len(function.rules) and alike.count(last) == len(alike), (self, operands)
        assert alike is operands or operands[0] == (last.shape, BOOL), (self, operands)
        assert last.dtype.kind != "c" or self.name in TAKE_COMPLEX, (self, operands)
        return ArrayType(last.shape, BOOL) if function.predicate else last

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.name].evaluate(*operands)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        if self.name == "where" and all(tangents[1:]):
            return [self(node.inputs[0], *filter(None, tangents))]
        parts = [
            rule(tangent, node.outputs[0], *node.inputs)
            for rule, tangent in zip(FUNCTIONS[self.name].rules, tangents)
            if rule is not None and tangent is not None
        ]
        return [reduce(Map("add"), parts) if parts else None]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        # The Jacobian is diagonal, so it is its own transpose.
        rule = FUNCTIONS[self.name].rules[position]
        assert rule is not None
        return rule(cotangent, None, *node.inputs)

    def batch(self, *operands: Value) -> Value:
        return self(*operands)


@dataclass(frozen=True)
class Cast(Op):
    """The op that converts each element to another dtype."""

    dtype: np.dtype

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape, self.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return (x if self.dtype.kind in "bc" else x.real).astype(self.dtype)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        return [self(tangents[0]) if tangents[0] and is_inexact(self.dtype) else None]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return cast(cotangent, node.inputs[0].dtype)

    def batch(self, x: Value) -> Value:
        return self(x)


def cast(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Value) -> Value:
    """Return a 16-bit float as float32, and anything else as it is."""
    return cast(x, working_dtype(x.dtype))


def apply(name: str, *operands: Value | float) -> Value:
    """Map(name), where Python numbers take the type of the last operand that is a Value."""
    values: Any = operands
    for operand in operands:
        if type(operand) is not Value:
            like = [value for value in values if type(value) is Value][-1].type
            values = tuple([value if type(value) is Value else full(value, like) for value in values])
            break
    return current_builder().add(_MAPS[name], values)[0]


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    return apply("where", condition, chosen, otherwise)


def scale(weight: Value, factor: Value | float) -> Value:
    """Return weight * factor, except that a weight of zero gives zero whatever the factor."""
    return apply("scale", weight, factor)


def _define(
    name: str,
    *rules: TangentRule | None,
    cost: int = 1,
    predicate: bool = False,
    evaluate: Callable[..., Any] | None = None,
) -> None:
    FUNCTIONS[name] = ScalarFunction(evaluate or getattr(np, name), rules, cost, predicate)
    _MAPS[name] = Map(name)


def _by(partial: Callable[..., Value]) -> TangentRule:
    """Return the rule for a partial derivative given as partial(result, *operands).

    It is rounded to 16 bits only once it is scaled: 1 / x overflows float16 long before tangent / x does.
    """

    def rule(tangent: Value, *values: Value | None) -> Value:
        if tangent.dtype.itemsize > 2:
            return tangent * partial(*values)
        return cast(widen(tangent) * partial(*[value and widen(value) for value in values]), tangent.dtype)

    return rule


def _same(tangent: Value, *_: Value) -> Value:
    return tangent


def _share(tangent: Value, wins: Value, left: Value, right: Value) -> Value:
    """Return one operand's share of the tangent of a maximum or minimum. Tied operands get half each."""
    return where(wins, tangent, where(apply("equal", left, right), tangent * 0.5, 0))


def _unless_zero(tested: Value, value: Value) -> Value:
    return where(apply("equal", tested, 0), 0, value)


def _power_by_base(y: Value, x: Value, exponent: Value) -> Value:
    return scale(exponent, apply("power", x, exponent - 1))


def _power_by_exponent(y: Value, x: Value, exponent: Value) -> Value:
    """Return y * log(x). A power that is zero stays so as the exponent moves, and no derivative may see log(0)."""
    return y * apply("log", where(apply("equal", y, 0), 1, x))


def _over_squared_length(x: Value, y: Value) -> Value:
    """Return x / (x^2 + y^2), without the squares that could overflow."""
    length = apply("hypot", x, y)
    return x / length / length


def _softmax_share(x: Value, other: Value) -> Value:
    """Return exp(x) / (exp(x) + exp(other)). It is not taken from logaddexp's result, which rounds the gap away."""
    gap = other - x
    equal_infinities = apply("equal", x, other) & apply("not_equal", gap, gap)
    return sigmoid(where(equal_infinities, 0, -gap))


def sigmoid(x: Value) -> Value:
    """Return 1 / (1 + exp(-x)). The exponent is never positive, so neither the value nor any derivative overflows."""
    wide = widen(x)
    negative = wide < 0
    small = apply("exp", where(negative, wide, -wide))
    return cast(where(negative, small, 1) / (1 + small), x.dtype)


def _sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def _arcsinh_slope(y: Value, x: Value) -> Value:
    return 1 / (_sqrt(1 + x * x) if is_complex(x.dtype) else apply("hypot", x, 1))


def _multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return a * b + c, rounded once where the processor can.

    NumPy has no such function, but where it fuses at all, it is the real part of a complex product.
    """
    left, right = from_parts(a, c), from_parts(b, np.full_like(b, -1))
    return (left.ravel() * right.ravel()).real.reshape(a.shape)


def _position(index: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return the position on an axis that a subscript stands for, or -1 if it is out of range."""
    return np.where((index < -extent) | (index >= extent), -1, np.where(index < 0, index + extent, index))


def _ldexp(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.ldexp(x, exponent.astype(np.int32))


def _scale(weight: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return np.where(weight == 0, weight.dtype.type(0), weight * factor)


def _scale_by_factor(tangent: Value, y: Value, weight: Value, factor: Value) -> Value:
    """Return the tangent of `scale` in its factor.

    A weight of zero leaves out a factor that is not finite. Any other stays, for the derivative in the weight.
    """
    return where(apply("not_equal", weight, 0) | _is_finite(factor), tangent * weight, 0)


def _is_finite(x: Value) -> Value:
    """Return whether each element is finite.

    A logarithm is judged by its operand, so that the gradient of a cross-entropy need not compute it.
    """
    if x.op in (Map("log"), Map("log1p")) and not is_complex(x.dtype):
        return (x.operands[0] > (0 if x.op is Map("log") else -1)) & (x.operands[0] < math.inf)
    return apply("equal", x - x, 0)


def _from_math(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.vectorize(function, otypes=[float])(x).astype(x.dtype)


def _erf_slope(y: Value, x: Value) -> Value:
    return apply("exp", -x * x) * (2 / math.pi**0.5)


def scramble(counter: Any, first_key: Any, second_key: Any) -> Any:
    """Return a keyed permutation of uint32 whose values pass for random. It serves arrays and generated code alike.

    Each round is an xorshift-multiply mixer (the constants are Chris Wellons's "lowbias32"), in which every input bit
    flips each output bit about half the time. Users' seeded results depend on it, so it must never change.
    """

    def mixed(x: Any) -> Any:
        x = (x ^ (x >> 16)) * 0x7FEB352D
        x = (x ^ (x >> 15)) * 0x846CA68B
        return x ^ (x >> 16)

    return mixed(mixed(counter + first_key) ^ second_key)


_DIVISION, _POLYNOMIAL, _LIBRARY = 4, 20, 100

_define("add", _same, _same)
_define("subtract", _same, lambda t, *_: -t)
_define("negative", lambda t, *_: -t)
_define("multiply", _by(lambda y, a, b: b), _by(lambda y, a, b: a))
_define("divide", _by(lambda y, a, b: 1 / b), _by(lambda y, a, b: -y / b), cost=_DIVISION)
_define("reciprocal", _by(lambda y, x: -y * y), cost=_DIVISION)
_define("multiply_add", _by(lambda y, a, b, c: b), _by(lambda y, a, b, c: a), _same, evaluate=_multiply_add)
_define("scale", lambda t, y, a, b: scale(t, b), _scale_by_factor, evaluate=_scale)
_define("where", None, lambda t, y, c, *_: where(c, t, 0), lambda t, y, c, *_: where(c, 0, t))
_define("maximum", lambda t, y, a, b: _share(t, a > b, a, b), lambda t, y, a, b: _share(t, b > a, a, b))
_define("minimum", lambda t, y, a, b: _share(t, a < b, a, b), lambda t, y, a, b: _share(t, b < a, a, b))
_define("absolute", _by(lambda y, x: apply("sign", x)))
_define("copysign", _by(lambda y, a, b: apply("sign", a) * apply("sign", y)), None)
_define("sqrt", _by(lambda y, x: 0.5 / y), cost=_DIVISION)
_define("nextafter", _same, None, cost=_DIVISION)
# The exponents of these two are whole numbers within 4096 of zero, held as floats.
_define("ldexp", lambda t, y, x, n: apply("ldexp", t, n), None, cost=_POLYNOMIAL, evaluate=_ldexp)
_define("exponent", None, cost=_DIVISION, evaluate=lambda x: np.frexp(x)[1].astype(x.dtype))
_define("stop_gradient", None, cost=0, evaluate=lambda x: x)

_define("exp", _by(lambda y, x: y), cost=_POLYNOMIAL)
_define("exp2", _by(lambda y, x: y * math.log(2)), cost=_POLYNOMIAL)
_define("expm1", _by(lambda y, x: apply("exp", x)), cost=_POLYNOMIAL)
_define("log", _by(lambda y, x: 1 / x), cost=_POLYNOMIAL)
_define("log2", _by(lambda y, x: math.log2(math.e) / x), cost=_POLYNOMIAL)
_define("log10", _by(lambda y, x: math.log10(math.e) / x), cost=_POLYNOMIAL)
_define("log1p", _by(lambda y, x: 1 / (1 + x)), cost=_POLYNOMIAL)
_define("tanh", _by(lambda y, x: 1 - y * y), cost=_POLYNOMIAL)
_define("sin", _by(lambda y, x: apply("cos", x)), cost=_POLYNOMIAL)
_define("cos", _by(lambda y, x: -apply("sin", x)), cost=_POLYNOMIAL)
_define("erf", _by(_erf_slope), cost=_POLYNOMIAL, evaluate=_from_math(math.erf))

_define("power", _by(_power_by_base), _by(_power_by_exponent), cost=_LIBRARY)
_define("erfc", _by(lambda y, x: -_erf_slope(y, x)), cost=_LIBRARY, evaluate=_from_math(math.erfc))
_define("cbrt", _by(lambda y, x: 1 / (3 * y * y)), cost=_LIBRARY)
_define("tan", _by(lambda y, x: 1 + y * y), cost=_LIBRARY)
_define("sinh", _by(lambda y, x: apply("cosh", x)), cost=_LIBRARY)
_define("cosh", _by(lambda y, x: apply("sinh", x)), cost=_LIBRARY)
_define("arcsin", _by(lambda y, x: 1 / _sqrt((1 - x) * (1 + x))), cost=_LIBRARY)
_define("arccos", _by(lambda y, x: -1 / _sqrt((1 - x) * (1 + x))), cost=_LIBRARY)
_define("arctan", _by(lambda y, x: 1 / (1 + x * x)), cost=_LIBRARY)
_define("arcsinh", _by(_arcsinh_slope), cost=_LIBRARY)
_define("arccosh", _by(lambda y, x: 1 / (_sqrt(x - 1) * _sqrt(x + 1))), cost=_LIBRARY)
_define("arctanh", _by(lambda y, x: 1 / ((1 - x) * (1 + x))), cost=_LIBRARY)
_define(
    "arctan2",
    _by(lambda y, a, b: _over_squared_length(b, a)),
    _by(lambda y, a, b: -_over_squared_length(a, b)),
    cost=_LIBRARY,
)
_LENGTH_RULES = _by(lambda y, a, b: _unless_zero(y, a / y)), _by(lambda y, a, b: _unless_zero(y, b / y))
_define("hypot", *_LENGTH_RULES, cost=_LIBRARY)
# The same length by the quicker formula that NumPy has for complex arrays.
_define("modulus", *_LENGTH_RULES, cost=_POLYNOMIAL, evaluate=lambda a, b: np.abs(from_parts(a, b)))
_define(
    "logaddexp",
    _by(lambda y, a, b: _softmax_share(a, b)),
    _by(lambda y, a, b: _softmax_share(b, a)),
    cost=2 * _POLYNOMIAL,
)
_define("remainder", _same, _by(lambda y, a, b: -apply("floor_divide", a, b)), cost=_LIBRARY)
_define("fmod", _same, _by(lambda y, a, b: apply("rint", (y - a) / b)), cost=_LIBRARY)
_define("floor_divide", None, None, cost=_LIBRARY)

for _name in ("floor", "ceil", "trunc", "rint", "sign", "invert"):
    _define(_name, None)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
    _define(_name, None, None)
for _name in ("less", "less_equal", "equal", "not_equal"):
    _define(_name, None, None, predicate=True)
# Priced low enough to be recomputed: a stored mask would cost a pass over memory, and could not fuse.
_define("scramble", None, None, None, cost=_DIVISION, evaluate=scramble)
_define("position", None, None, evaluate=_position)
_define("signbit", None, predicate=True)
_define("bits_differ", None, None, predicate=True, evaluate=bits_differ)
