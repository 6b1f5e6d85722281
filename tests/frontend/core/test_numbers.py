"""Python's numbers keep Python's rules, and may change without a new trace."""

import math

import numpy as np
import pytest

from tests.support import check, interpreting, normal, strict

FLOATS = {
    "arithmetic": lambda x, rate: x * (1 - rate) / rate**2 + abs(-rate) % 0.3,
    "math": lambda x, rate: x * math.sqrt(rate) + math.cos(math.pi * rate) + math.floor(rate * 10),
    "ufuncs": lambda x, rate: x * np.sqrt(rate) + np.maximum(x, rate),
    "conversions": lambda x, rate: x * np.float32(rate) + float(rate) + int(rate * 10) + round(rate, 1),
    "comparisons": lambda x, rate: x * min(rate, 5.0) if rate > 0 and rate != 7 and rate else x,
    "questions": lambda x, rate: (isinstance(rate, float), type(rate), np.isscalar(rate), math.isnan(rate)),
    "arrays": lambda x, rate: (np.full(3, rate), np.array([rate, 1]), np.where(x > 0, x, rate), x.clip(0, rate)),
    "returned": lambda x, rate: {"rate": rate, "half": rate / 2},
}
INTEGERS = {
    "schedule": lambda x, step: x * 0.9**step / (step + 1) * 0.5 ** (step // 3),
    "index": lambda x, step: x[step % 3],
    "warm-up": lambda x, step: x * min(1.0, step / 100) * math.sqrt(step),
    "questions": lambda x, step: (isinstance(step, int), type(step), step + 1, divmod(step, 4)),
}
SIZES = {
    "shapes": lambda x, n: (np.zeros((n, 2)), x[:n], np.arange(n), np.tile(x, n), np.eye(n)),
    "sequences": lambda x, n: ([0] * n, n * (1,), list(range(n)), "abcdef"[n], {1: 2}.get(n), n in (2, 3)),
    "text": lambda x, n: (f"{n:03d}", "%d" % n, str(n), repr([n]), n.bit_length()),  # noqa: UP031
    "powers": lambda x, n: (x**n, 2 ** (2 - n), 1 << n),
    "axes": lambda x, n: x[None].sum(axis=n % 2),
}


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting():
        yield


def misses(function, values, **tolerances):
    compiled = strict(function)
    for value in values:
        check(function, normal(3, dtype=np.float32), value, compiled=compiled, **tolerances)
    return compiled.cache_info().misses


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
@pytest.mark.parametrize("name", FLOATS)
def test_a_float_costs_one_trace(name, kind):
    assert misses(FLOATS[name], map(kind, (0.1, 0.25, 1.0, 3.5))) == 1


@pytest.mark.parametrize("name", INTEGERS)
def test_a_counter_costs_two(name):
    assert misses(INTEGERS[name], range(1, 9)) == 2


@pytest.mark.parametrize("name", SIZES)
def test_an_integer_can_still_be_a_size(name):
    misses(SIZES[name], (1, 2, 3, 4, 2, 1))


def test_each_outcome_of_a_branch_is_traced_once():
    assert misses(lambda x, rate: x * rate if rate > 1 else x - rate, (0.5, 2.0, 0.7, 3.0, math.nan)) == 2


@pytest.mark.parametrize("function", [lambda x, y: x * y, lambda x, y: str(y), lambda x, y: (x > 0) + y])
def test_equal_numbers_are_told_apart(function):
    values = (0.0, -0.0, 0, False, 1, 1.0, True, np.float64(1), np.True_, math.nan, math.inf, -0.0, 1)
    misses(function, values, exact=True)


def test_an_error_that_is_caught_does_not_decide_later_calls():
    def function(x, rate):
        try:
            return x * (1 / rate)
        except ZeroDivisionError:
            return x

    misses(function, (0.0, 2.0, 0.0, 4.0))


def test_errors_are_pythons():
    compiled = strict(lambda x, rate, step: (x + step) * math.sqrt(1 / rate))
    x = np.ones(2, np.int8)
    for step in (1, 2):
        compiled(x, 1.0, step)
    for error, rate, step in ((ZeroDivisionError, 0.0, 1), (ValueError, -1.0, 1), (OverflowError, 1.0, 300)):
        with pytest.raises(error):
            compiled(x, rate, step)


def test_comparing_a_float_with_a_marker_does_not_pin_it():
    compiled = strict(lambda x, rate: x if rate in (None, "auto") else np.exp([x[0] * rate, rate]))
    for rate in (0.5, 0.25):
        np.testing.assert_allclose(compiled(np.ones(2), rate), np.exp([rate, rate]))
    assert compiled.cache_info().misses == 1
