"""A branch on a value is a guard: checked on every call, with another path compiled when it is first taken."""

import math
import warnings
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict, unrolling
from tracejit import pipeline
from tracejit.ir import ops


def clipped(x, log):
    x += 1
    log["calls"] += 1.0
    if (norm := np.sqrt((x * x).sum())) > 3:
        x *= 3 / norm
    return x[0] > 0 and x[1] > 0, x[: int(abs(x[2])) + 1].sum()


def halvings(x):
    count = 0
    while x.max() > 1:
        x = x / 2
        count += 1
    return x, count


def test_each_path_is_compiled_once(device):
    compiled = strict(clipped, device)
    for _ in range(2):
        for start in ([0.0, 0.0, 0.0], [-9.0, 1.0, 1.0], [0.0, 0.0, 1.25], [-1.5, 0.0, 1.25]):
            check(clipped, np.array(start), {"calls": 0.0}, compiled=compiled)
    assert compiled.cache_info()[:2] == (5, 3)  # the length of the slice is a symbol, and no path


USES = {
    "truth of a float": lambda x: 1 if x[0] else 2,
    "or": lambda x: x[0] > 0 or x[1],
    "any": lambda x: (any(x > 1), all(x > -5), 0.0 in x),
    "int": lambda x: (int(x[0]), round(x[1]), round(x[2], 1), int(np.argmax(x))),
    "range": lambda x: sum(x[i] for i in range((x > 0).sum())),
    "list index": lambda x: ["a", "b", "c"][x.argmin()],
    "dict key": lambda x: {0: x, 1: -x}.get(x.argmax(), 0.0),
    "size": lambda x: np.ones((x > 0).sum()),
    "sorted": lambda x: sorted(x),
}


@pytest.mark.parametrize("name", USES)
def test_python_may_use_values(name):
    compiled = strict(USES[name])
    with interpreting():
        for x in ([0.0, 2.5, -1.26], [-3.7, 0.5, 9.0], [1.5, 1.25, 3.0], [0.0, 2.4, -1.0]):
            check(USES[name], np.array(x), compiled=compiled)


def test_errors_come_in_order_and_keep_earlier_writes():
    def function(x, i):
        x += 1
        assert x[0] > 0, "not positive"
        y = x[i[0]]
        while y < 3:  # which would never end on the clamped index
            y = y * 2
        return int(x[2]) + y

    compiled = strict(function)
    with interpreting():
        for _ in range(2):
            for start, i, error in (
                ([-5.0, 0, -9], 7, AssertionError),
                ([1.0, 0, -9], 7, IndexError),
                ([1.0, 0, math.nan], 0, ValueError),
                ([1.0, 0, math.inf], 0, OverflowError),
            ):
                with pytest.raises(error):
                    compiled(x := np.array(start), np.array([i]))
                assert_same(x, np.array(start) + 1)
            check(function, np.ones(3), np.array([1]), compiled=compiled)


def test_gradients_follow_the_path():
    gradient = tracejit.grad(lambda x: (halvings(x)[0] ** 2).sum())
    for scale, factor in ((0.5, 2), (3, 2 / 16), (0.75, 2)):
        assert_same(gradient(x := np.array([scale, 0.25])), factor * x)
    assert gradient.cache_info().misses == 2


def counting_runs(runs):
    def build(boundary, *_):
        program = pipeline.interpreted(boundary)
        return lambda *inputs: runs.append(None) or program(*inputs)

    return mock.patch.object(pipeline, "build", build)


@unrolling()
def test_a_failed_guard_says_which_trace_to_try():
    compiled, runs = strict(halvings), []
    counts = np.random.default_rng(0).permutation(40)
    with counting_runs(runs):
        for count in counts:
            check(halvings, np.array([2.0**count]), compiled=compiled)
        for count in counts:
            runs.clear()
            check(halvings, np.array([2.0**count]), compiled=compiled)
            assert len(runs) <= 3
    assert compiled.cache_info().misses == 40


def rounding_sums_up():
    """Compiled sums come out a little larger than NumPy's."""
    evaluate = ops.Reduce.evaluate

    def larger(op, x):
        return evaluate(op, x) * (1 + 1e-15) if op == ops.Reduce("add", op.axes) else evaluate(op, x)

    def build(boundary, *_):
        return mock.patch.object(ops.Reduce, "evaluate", larger)(pipeline.interpreted(boundary))

    return mock.patch.object(pipeline, "build", build)


def test_a_guard_may_fail_on_the_call_that_traced_it():
    def either(x):
        x += 1
        return "above" if x.sum() > 2 else "level"

    def asserted(x):
        x += 1
        assert x.sum() <= 2
        return "level"

    def many(x):
        x += 1
        return "".join("a" if (x * 2**n).sum() > 2 * 2**n else "" for n in range(9)) or "level"

    for function, expected in ((either, "above"), (asserted, "level"), (many, "level")):
        compiled, x = strict(function), np.zeros(2)
        with rounding_sums_up():
            assert compiled(x) == expected
        assert_same(x, np.ones(2))


def test_a_refusal_on_one_path_leaves_the_others_compiled():
    def function(x):
        if x[0] > 0:
            open(__file__).close()
        return x + 1

    for compiled in (strict(function), tracejit.compile(function)):
        with interpreting(), warnings.catch_warnings(action="error"):
            for _ in range(5):
                with pytest.raises((tracejit.TraceError, tracejit.FallbackWarning)):
                    compiled(np.ones(1))
                check(function, -np.ones(1), compiled=compiled)


def test_guards_see_long_runs_of_updates():
    def function(x):
        before = x.copy()
        for i in range(1, 40):
            row = x[i - 1]
            if row[0] > x[i, 0]:
                x[i] = row
            x.T[i, 0] += 1
        return bool((x != before).any()), int(before[5, 0] * 100), int(x.sum())

    with interpreting():
        check(function, normal(100, 100))
