"""NVVM's own output, against NumPy. libdevice relies on exact rounding, so it is a stern test of the arithmetic."""

import math

import numpy as np
import pytest

from tests.emulator.support import compile_elementwise, run

COUNT = 2048
UNARY = (
    "exp exp2 expm1 log log2 log10 log1p tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh erf cbrt".split()
)
BINARY = ["atan2", "pow", "hypot", "fmod", "copysign"]
EXACT = ["sqrt", "floor", "ceil", "trunc", "rint", "fabs"]


def float_arguments(dtype):
    """Every pair of special values, then moderate numbers, then random bit patterns."""
    limits, generator = np.finfo(dtype), np.random.default_rng(0)
    special = [0, limits.smallest_subnormal, limits.tiny / 3, limits.tiny, 0.5, 1, 2, 3, 1e6, 1e22, limits.max, np.inf]
    special = np.array([*special, *[-value for value in special], np.nan], dtype)
    pairs = np.reshape(np.meshgrid(special, special), (2, -1))
    moderate = (generator.normal(size=(2, 700)) * 10 ** generator.uniform(-1, 2, (2, 700))).astype(dtype)
    patterns = generator.integers(0, 256, (2, COUNT * limits.bits // 8), np.uint8).view(dtype)
    return np.hstack([pairs, moderate, np.where(np.isnan(patterns), np.nan, patterns)])[:, :COUNT]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY + BINARY + EXACT)
def test_libdevice(name, dtype):
    call = f"libdevice.{name}{'f' * (dtype == np.float32)}({'a, b' if name in BINARY else 'a'})"
    inputs = float_arguments(dtype)
    result = run(compile_elementwise(call, dtype, dtype), inputs, inputs[0], grid=COUNT // 256, block_size=256)
    reference = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
    with np.errstate(all="ignore"):
        expected = reference(*inputs[: 1 + (name in BINARY)].astype(np.float64)).astype(dtype)
    units = 0 if name in [*EXACT, "fmod", "copysign"] else 4
    limits = np.finfo(dtype)
    if name == "hypot":  # libdevice's error of one unit takes the largest number to infinity
        result, expected = np.minimum(result, limits.max), np.minimum(expected, limits.max)
    np.testing.assert_allclose(result, expected, rtol=units * limits.eps, atol=units * limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    "expression",
    [
        "(a * b + a - b) ^ (~a & b)",
        "a // T(7) + a % T(10) + b // T(8)",
        "a // (b | T(1)) + a % (b | T(1))",
        "(a << (b & T(7))) + (a >> (b & T(7))) + ((a >> T(2)) & T(15))",
        "max(a, b) - min(a, T(3)) + T(a < b)",
    ],
)
def test_integer_arithmetic(expression, dtype):
    expression = expression.replace("T(", f"np.{dtype}(")
    a, b = np.random.default_rng(0).integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, (2, 256), dtype)
    expected = eval(expression, {"np": np, "a": a, "b": b, "max": np.maximum, "min": np.minimum})
    np.testing.assert_array_equal(run(compile_elementwise(expression, dtype, dtype), [a, b], a, grid=4), expected)
