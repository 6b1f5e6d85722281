"""Floating-point arithmetic. The approximate instructions are mostly more accurate here than on hardware."""

import numpy as np

from ..errors import Refusal
from ..rounding import directed_sum, flush, fused_multiply_add, round_to, saturate
from .registry import FLOAT, instruction

NEAREST = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": fused_multiply_add,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
# float64 holds a product of two float32 exactly, but not a sum.
DIRECTED = {
    "add": directed_sum,
    "sub": lambda a, b, mode: directed_sum(a, -b, mode),
    "fma": lambda a, b, c, mode: directed_sum(a * b, c, mode),
}
APPROXIMATE = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
TESTS = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda value: ~np.isnan(value),
    "notanumber": np.isnan,
}


def compute(operands, function, kind, count, flushing=None, saturating=None):
    if (flushing or saturating) and kind != "f32":
        raise Refusal(".ftz and .sat apply only to .f32")
    flushed = (lambda *values: flush(function(*map(flush, values)))) if flushing else function
    final = (lambda *values: saturate(flushed(*values))) if saturating else flushed
    return operands.compute(final, *[kind] * (count + 1))


@instruction(rf"(add|sub|mul)(?:\.(r[nzmp]))?(\.ftz)?(\.sat)?\.{FLOAT}")
@instruction(rf"(fma|div|rcp|sqrt)\.(r[nzmp])(\.ftz)?(\.sat)?\.{FLOAT}")
def rounded(operands, name, mode, flushing, saturating, kind):
    nearest = NEAREST[name]

    def directed(*values):
        wide = [value.astype(np.float64) for value in values]
        if name in DIRECTED:
            return DIRECTED[name](*wide, mode)
        return round_to(nearest(*wide), kind, mode).astype(np.float32)

    if mode in (None, "rn"):
        return compute(operands, nearest, kind, nearest.nin, flushing, saturating)
    if kind == "f64":
        raise Refusal("directed rounding of .f64 arithmetic is not emulated")
    return compute(operands, directed, kind, nearest.nin, flushing, saturating)


@instruction(rf"({'|'.join(APPROXIMATE)})\.approx(\.ftz)?\.(f32)")
@instruction(r"(rsqrt)\.approx()\.(f64)")
def approximate(operands, name, flushing, kind):
    function = APPROXIMATE[name]
    return compute(operands, lambda value: function(value.astype(np.float64)).astype(value.dtype), kind, 1, flushing)


@instruction(r"(rcp|rsqrt)\.approx\.ftz\.f64")
def coarse_seed(operands, name):
    """These read and write only the upper word of a float64."""

    def upper_word(value):
        return flush(np.where(np.isnan(value), value, (value.view(np.uint64) >> 32 << 32).view(np.float64)))

    return operands.compute(lambda value: upper_word(APPROXIMATE[name](upper_word(value))), "f64", "f64")


@instruction(r"div\.(approx|full)(\.ftz)?\.f32")
def approximate_divide(operands, accuracy, flushing):
    def limited(a, b):
        """The reciprocal of so large a divisor is subnormal, and is lost."""
        return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)

    return compute(operands, limited if accuracy == "approx" else np.divide, "f32", 2, flushing)


@instruction(rf"(abs|neg)(\.ftz)?\.{FLOAT}")
def change_sign(operands, name, flushing, kind):
    return compute(operands, np.abs if name == "abs" else np.negative, kind, 1, flushing)


@instruction(rf"copysign\.{FLOAT}")
def copy_sign(operands, kind):
    return compute(operands, lambda sign, magnitude: np.copysign(magnitude, sign), kind, 2)


@instruction(r"(min|max)(\.ftz)?(\.NaN)?\.(f32)")
@instruction(r"(min|max)()()\.(f64)")
def extremum(operands, name, flushing, keeps_nan, kind):
    beats = np.less if name == "min" else np.greater

    def apply(a, b):
        # Unlike NumPy, PTX puts -0 below +0.
        wins = beats(a, b) | (a == b) & (np.signbit(a) == (name == "min"))
        return np.where(wins | np.isnan(a if keeps_nan else b), a, b)

    return compute(operands, apply, kind, 2, flushing)


@instruction(rf"testp\.({'|'.join(TESTS)})\.{FLOAT}")
def classify(operands, test, kind):
    return operands.compute(TESTS[test], "pred", kind)
