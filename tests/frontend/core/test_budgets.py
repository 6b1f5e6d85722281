"""What costs too much is noticed, and its cause is named."""

from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict, unrolling
from tracejit import pipeline
from tracejit.frontend.core import trace
from tracejit.frontend.rolling import long_loops
from tracejit.ir import evaluator, ops
from tracejit.ir.graph import ArrayType, Value, building


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting():
        yield


def test_the_budget_is_at_least_what_is_promised():
    assert trace.MOST_OPERATIONS >= 250_000


@unrolling()
def test_a_long_loop_is_refused_from_its_first_turns(monkeypatch):
    monkeypatch.setattr(trace, "MOST_OPERATIONS", 1000)
    monkeypatch.setattr(long_loops, "_SAMPLE", 50)

    def counted(x, steps):
        for _ in range(steps):
            x = x + 1
        return x

    def stopped(x, steps):
        for step in range(10**9):
            if step == steps:
                break
            x = x + 1
        return x

    for function, most in ((counted, 200), (stopped, 1001)):
        check(function, np.zeros(1), 900)
        with (
            mock.patch.object(trace, "user_source", wraps=trace.user_source) as operations,
            pytest.warns(tracejit.FallbackWarning, match="1,000 operations.*tracejit.scan, or decorate a function"),
        ):
            assert_same(tracejit.compile(function)(np.zeros(1), 5000), np.array([5000.0]))
        assert operations.call_count <= most


@unrolling()
def test_numbers_of_one_dtype_share_an_input():
    def function(x, step):
        for turn in range(50):
            x = x * (1 - step) + turn * step
        return x, np.float32(2) * step * x.astype(np.float32)

    with mock.patch.object(pipeline, "build", wraps=pipeline.build) as build:
        compiled = strict(function)
        for step in (0.1, 0.25):
            check(function, normal(3), step, compiled=compiled)
    (boundary, *_), _ = build.call_args
    assert sorted(value.shape for value in boundary.graph.inputs) == [(), (3,), (51,)]


def test_evaluating_a_loop_takes_linear_time_and_bounded_memory(monkeypatch):
    monkeypatch.setattr(evaluator, "_FIRST_BUDGET", 1 << 16)
    start, steps = np.zeros(1 << 14), 300
    with building() as builder, mock.patch.object(evaluator, "evaluate", wraps=evaluator.evaluate) as evaluate:
        values = evaluator.Evaluator(builder.nodes, lambda _: start)
        x = total = Value(ArrayType(start.shape, start.dtype))
        memory = set()
        for step in range(steps):
            element = ops.Section.box([step], [1])
            x = ops.Update(element)(x, ops.Slice(element)(x) + 1)
            total = total + 1
            assert [part[0] for part in values.arrays([ops.Slice(element)(v) for v in (x, total)])] == [1, step + 1]
            memory.add(values._arrays[x].ctypes.data if x in values._arrays else None)
        assert sum(array.nbytes for array in values._arrays.values() if all(array.strides)) < 40 * start.nbytes
    assert evaluate.call_count < 10 * steps
    assert len(memory) < 10
    assert not start.any()


def of_three_types(x):
    total = 0
    for i in range(len(x)):
        if x[i] > 0.5:
            total = total + x[i]
        elif x[i] > 0.4:
            total = 0.5
    return total


def hashed(x):
    digest = 7
    for i in range(len(x)):
        digest = digest * 31 + int(x[i] * 9)
    return digest % 1000


@pytest.mark.parametrize("function", [of_three_types, hashed])
def test_an_unrolled_path_that_only_this_data_takes_is_refused_early(function, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_SWINGS", 20)
    x = np.random.default_rng(0).random(100)
    with pytest.raises(tracejit.TraceError, match=r"20 steps that depend on the data.*is unrolled"):
        strict(function)(x)
    assert strict(function)(np.sort(x)) == function(np.sort(x))


def test_a_derivative_follows_any_unrolled_path(monkeypatch):
    monkeypatch.setattr(trace, "_MOST_SWINGS", 5)
    x = np.tile([0.7, 0.1], 20)
    np.testing.assert_array_equal(tracejit.grad(of_three_types)(x), x > 0.5)


def test_a_loop_goes_on_in_python_once_its_integer_is_large():
    def factorial(x, count):
        product = 1
        for i in range(1, count):
            product *= i
            if i == 900:
                break
        return x * (product % 1009)

    assert strict(factorial)(np.ones(1), 1000) == factorial(1, 1000)
