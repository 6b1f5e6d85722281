"""`max`, `min`, `int` and `math` on values of arrays keep Python's rules, and need no trace for each outcome."""

import itertools
import math

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict

AWKWARD = (0.0, -0.0, 1.5, -2.5, math.nan, math.inf)


def misses(function, rows, dtype=np.float64, **tolerances):
    compiled = strict(function)
    with interpreting():
        for row in rows:
            check(function, np.array(row, dtype), compiled=compiled, **tolerances)
    return compiled.cache_info().misses


def stored(x):
    out = np.zeros(3, np.float32)
    out[0] = max(0, x[0], x[1])
    out[1:] = min(max(x[0], -1), 1)
    x *= min(1.0, x[2])
    return out


EXTREMES = {
    "arguments": lambda x: (max(x[0], x[1], x[2]), min(x[0], x[1], x[2]), abs(x[0])),
    "iterables": lambda x: (max(x), min(x), max(v * 2 for v in x), min([x[1], x[0]], default=None)),
    "Python floats": lambda x: max(float(x[0]), 0.0, float(x[1])),
    "mixed types": lambda x: (max(x[0], 0), min(0.0, x[1], x[2]), {"best": max(0, *x)}),
    "arithmetic": lambda x: (max(x[0], 0) + 1, x / max(x[1], 1e-9), -min(x[2], 0), np.float32(2) * max(x[0], 1.0)),
    "functions": lambda x: (np.sqrt(max(x[0], 0)), math.sqrt(max(0.0, x[1])), float(min(x[2], 1)), max(x[0], 0) > 1),
    "stored": stored,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXTREMES)
def test_extremes_take_one_trace(name, dtype):
    assert misses(EXTREMES[name], itertools.product(AWKWARD, repeat=3), dtype, exact=True) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.array([max(x[0], 0), 1]),
        lambda x: (type(max(x[0], 0)), isinstance(min(x[1], 0), int)),
        lambda x: 1 / max(x[0], 0) if x[0] > 0 else max(0, 1.0, x[1]),
        lambda x: max(x[:1], x[1:]),
        lambda x: max(range(2), key=x.__getitem__),
        lambda x: np.maximum(x, max(x[0], 0)),
    ],
)
def test_other_uses_of_extremes_are_guarded(function):
    misses(function, itertools.product((-1.0, 0.5, 2.0), repeat=2))


def alignment(scores):
    table = np.zeros((4, 4), scores.dtype)
    for i, j in itertools.product(range(1, 4), repeat=2):
        table[i, j] = max(0, table[i - 1, j - 1] + scores[i, j], table[i - 1, j] - 1, table[i, j - 1] - 1)
    return table, int(scores[0, 0]) + 1, math.exp(scores[0, 1])


def test_dynamic_programming(device):
    compiled = strict(alignment, device)
    for seed in range(3):
        check(alignment, (normal(4, 4, seed=seed) * 3).astype(int), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_gradients_follow_the_winner():
    gradient = tracejit.grad(lambda x: max(x[0], x[1]) + math.sin(x[2]) * min(1.0, x[0]))
    with interpreting():
        assert_same(gradient(np.array([0.5, 0.5, 0.0])), np.array([1.0, 0.0, 0.5]))
        assert_same(gradient(np.array([2.0, 3.0, 0.0])), np.array([0.0, 1.0, 1.0]))


def outcome(function, *args):
    try:
        return in_numpy(function, *args)
    except (ValueError, OverflowError, ZeroDivisionError) as error:
        return type(error).__name__


UNARY = "fabs tanh cbrt degrees radians isnan isinf isfinite atan asinh sqrt sin cos tan asin acos acosh log log2 log10"


@pytest.mark.parametrize(
    ("name", "count"),
    [(name, 1) for name in f"{UNARY} log1p atanh exp exp2 expm1 sinh cosh erf floor ceil trunc".split()]
    + [(name, 2) for name in "copysign atan2 fmod pow log hypot".split()],
)
def test_math_has_pythons_values_and_errors(name, count):
    def function(x):
        return getattr(math, name)(*x)

    compiled = strict(function)
    with interpreting():
        for row in itertools.product((*AWKWARD, 1.0, -1.0, 0.5, 800.0, -math.inf), repeat=count):
            assert_same(outcome(compiled, np.array(row)), outcome(function, np.array(row)))
    assert compiled.cache_info().misses <= 3


def binned(x):
    counts = np.zeros(4)
    for value in x:
        cell = math.floor(value)
        counts[cell % 4] += value - cell
        counts[int(min(max(value, 0), 2)) + 1] += 1
    return counts, round(x[0]) * 3 // 2, x.argmax().item(), int(x[0]) + (float(x[1]) > 0), -int(x[1]) / 2


def test_integers_stay_traced():
    assert misses(binned, [normal(3, seed=seed) * 4 for seed in range(20)]) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (int(x[0]) * 2**40 * int(x[1]), int(x[0]) ** 5, 1 << abs(int(x[1])), int(x[0]) + 2**70),
        lambda x: int(x[0]) // int(x[1]),
        lambda x: np.ones(2, np.uint8) + int(x[0]),
        lambda x: np.ones(2, np.uint8) < int(x[0]),
        lambda x: (np.arange(int(x[1])), np.zeros((int(x[1]), 2)), [0] * int(x[1]), np.roll(x, int(x[1]))),
        lambda x: (np.eye(int(x[1])), np.tile(x, int(x[1])), np.linspace(0, 1, int(x[1])), np.pad(x, int(x[1]))),
    ],
)
def test_integers_keep_pythons_range(function):
    compiled = strict(function)
    with interpreting():
        for row in ([3.0, 2.0], [300.0, 0.0], [-(2.0**40), 3.0], [7.0, 1.0]):
            assert_same(outcome(compiled, np.array(row)), outcome(function, np.array(row)))


def test_an_error_in_the_data_can_be_caught():
    def function(x):
        x += 1
        try:
            return math.log(x[0]) + x[int(x[1])]
        except ValueError:
            return "no logarithm"
        except IndexError:
            return "no such element"

    misses(function, [[1, 0], [-3, 0], [1, 5], [2, -1]])


@pytest.mark.parametrize("dtype", ["u1", "u4", "u8", "i1", "i8"])
def test_a_computed_python_integer_meets_an_array_of_any_width(dtype):
    def scaled(x, signs):
        return x * (len(signs[signs < 0]) - 1)

    compiled, x = strict(scaled), np.arange(3, dtype=dtype)
    assert_same(compiled(x, -np.ones(4)), scaled(x, -np.ones(4)))
    if dtype[0] == "u":
        with pytest.raises(OverflowError):
            compiled(x, np.ones(4))


def test_a_class_method_is_not_given_the_scalar_that_it_is_reached_through():
    def function(x):
        try:
            return x.sum().fromhex("0x1.8p1")
        except TypeError:
            return -1.0

    assert strict(function)(np.ones(2)) == 3.0


SUMS = {
    "computed": lambda x, a: sum(x.tolist()),
    "arguments": lambda x, a: sum([a, 1.0, -a]),
    "both": lambda x, a: sum((float(v) for v in x), start=a),
    "integers": lambda x, a: sum([2, float(x[0]), 1, int(x[1]), float(x[2])]),
    "only integers": lambda x, a: sum([int(x[1]), 3]),
    "then NumPy's": lambda x, a: sum([*x.tolist(), x[0], a, x]),
}


@pytest.mark.parametrize("name", SUMS)
def test_sum_rounds_as_this_python_does(name):
    compiled = strict(SUMS[name])
    for large in 1e16, 0.1, np.inf:
        check(SUMS[name], np.array([large, 1.0, -1e16]), large, compiled=compiled, exact=True)
    assert_same(tracejit.grad(SUMS["computed"])(np.array([1e16, 1.0, 3.0]), 0), np.ones(3), exact=True)
