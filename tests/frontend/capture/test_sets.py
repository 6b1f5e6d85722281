"""Only the answer to `in` is guarded, so what else a set holds, and which of its members is asked for, cost nothing."""

import enum
from fractions import Fraction

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Solver:
    pass


SOLVER = Solver()
MEMBERS = {-1, None, float("inf"), (1, 2.5), "auto", float, np.float32, np.dtype("i2"), np.sum, Fraction(1, 2)}
LIMITS = {-1, None, np.float32(4), float, float("nan")}
MEMBERS |= {Mode.FAST, Solver, SOLVER, np.tanh, frozenset({1}), ...}


@pytest.mark.parametrize("kind", [set, frozenset])
def test_any_key_is_found_as_python_finds_it(kind):
    members, x = kind(MEMBERS), normal(2)
    compiled = strict(lambda x, key: x * 2 if key in members else x)
    with interpreting():
        for key in (
            *MEMBERS - {frozenset({1})},
            -1.0,
            0.5,
            3,
            (1, 2),
            int,
            np.dtype("f4"),
            np.mean,
            Mode.SLOW,
            Solver(),
        ):
            assert_same(compiled(x, key), x * 2 if key in members else x)


def test_a_derivative_may_ask_too():
    unlimited = {-1, None, float("inf")}
    gradient = tracejit.grad(lambda x, limit: x * 2 if limit in unlimited and x.dtype not in MEMBERS else x)
    with interpreting():
        assert [gradient(np.float64(1), limit) for limit in (None, 4, np.inf)] == [2, 1, 2]


@pytest.mark.parametrize(
    "test",
    [
        lambda x, rate: rate in MEMBERS,
        lambda x, rate: rate in {-1, 0, None},
        lambda x, rate: (len(x), rate) in {(3, -1), (9, 0.5)},
        lambda x, rate: x[0] * rate in LIMITS,
        lambda x, rate: (x[0] * rate).astype(np.float32) in {-1, 0.1, "a", 1e80},
        lambda x, rate: int(x[0] * rate) in {-1, 0.5, 1e30, 1j},
    ],
)
def test_a_new_number_needs_no_trace_unless_the_answer_changes(test):
    def function(x, rate):
        return x * rate if test(x, rate) else x + rate

    compiled = strict(function)
    with interpreting():
        for rate in (0.1, 2.25, 7.0, -1.0, 3.5, -1.0):
            check(function, np.ones(3), rate, compiled=compiled)
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize(
    ("use", "traces"),
    [
        (lambda seen, x: "on" in seen, 2),
        (lambda seen, x: x[0] in seen, 5),
        (lambda seen, x: len(seen), 2),
        (lambda seen, x: len(set(seen) & {"on", 1}), 5),
        (lambda seen, x: len([item for item in seen if item is not float]), 5),
    ],
)
def test_a_set_that_changes_is_never_stale(use, traces):
    seen, x = {float}, np.ones(2)
    compiled = strict(lambda x: x * use(seen, x))
    with interpreting():
        for item in (None, 1, "on", np.dtype("f4"), 1):
            seen ^= {item}
            assert_same(compiled(x), x * use(seen, x))
    assert compiled.cache_info().misses == traces


def test_a_loop_that_asks_a_set_is_rolled():
    def function(kinds):
        total = 0
        for kind in kinds:
            if kind in LIMITS or kind not in {0, 1, 2}:
                total += kind
        return total

    compiled = strict(function)
    with interpreting():
        for seed in range(3):
            check(function, np.random.default_rng(seed).integers(-2, 6, 400), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_an_array_is_unhashable():
    with interpreting(), pytest.raises(TypeError, match="unhashable"):
        strict(lambda x: x in MEMBERS)(normal(2))
