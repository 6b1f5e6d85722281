"""What cannot be compiled is refused by line, and then runs in NumPy exactly once."""

import os
import pathlib
import time
import warnings
from time import perf_counter

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict

PATH = pathlib.Path(__file__)


REFUSED = {
    "time": lambda x: x + time.time(),
    "imported clock": lambda x: x + perf_counter(),
    "environment": lambda x: x + len(os.environ.get("HOME", "")),
    "open": lambda x: open(__file__).close(),
    "path": lambda x: x + len(PATH.read_text()),
    "NumPy's files": lambda x: np.loadtxt(["1 2"]) * x[0],
    "identity": lambda x: id(x + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_line(name):
    function = REFUSED[name]
    line = function.__code__.co_firstlineno
    with pytest.raises(tracejit.TraceError, match=f"test_fallback.py:{line} "):
        strict(function)(normal(3))
    compiled = tracejit.compile(function)
    with pytest.warns(tracejit.FallbackWarning, match=f"test_fallback.py:{line} ") as caught:
        for size in (3, 3, 1):
            compiled(normal(size))
    ours = [warning for warning in caught if warning.category is tracejit.FallbackWarning]
    assert [(warning.filename, warning.lineno) for warning in ours] == [(__file__, line)]


@pytest.mark.filterwarnings("ignore::tracejit.FallbackWarning")
def test_effects_happen_once_or_not_at_all(capsys):
    def function(x, log, generator):
        x += 1
        log.append(len(x))
        print("called")
        return x + generator.normal() + 0 * time.time()

    ours, theirs = ((np.zeros(2), [], np.random.default_rng(1)) for _ in range(2))
    with pytest.raises(tracejit.TraceError):
        strict(function)(*ours)
    compiled = tracejit.compile(function)
    for _ in range(6):
        assert_same(compiled(*ours), function(*theirs))
    assert_same(ours[:2], theirs[:2])
    assert capsys.readouterr().out == "called\n" * 12
    assert compiled.cache_info().misses <= 2


def test_a_refusal_cannot_be_swallowed():
    def function(x):
        try:
            return x + time.time()
        except Exception:
            return x

    with pytest.raises(tracejit.TraceError):
        strict(function)(normal(2))


def test_a_refusal_holds_only_for_the_calls_that_reach_it():
    compiled = tracejit.compile(lambda x, noisy: x + time.time() if noisy else x + 1)
    with pytest.warns(tracejit.FallbackWarning):
        compiled(normal(2), True)
    assert compiled.explain(normal(2), False).kernels


def test_a_warning_made_an_error_is_raised_every_time():
    compiled = tracejit.compile(REFUSED["time"])
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(tracejit.FallbackWarning):
            compiled(normal(2))


def test_a_seeded_generator_is_a_constant():
    def function(x, seed):
        return x + np.random.default_rng(seed).normal(size=3)

    compiled = strict(function)
    for seed in (0, 1, 2, 0):
        assert_same(compiled(normal(3), seed), function(normal(3), seed))


def test_attributes_of_a_compiled_function_fall_back():
    @tracejit.compile
    def function(x):
        function.calls += 1

    function.calls = 0
    with pytest.warns(tracejit.FallbackWarning):
        function(normal(2))
    assert function.calls == 1


def test_a_result_that_cannot_be_rebuilt_falls_back():
    def function(x):
        yield x + 1

    with pytest.warns(tracejit.FallbackWarning, match="test_fallback.py:.*generator"):
        assert_same(list(tracejit.compile(function)(np.zeros(2))), [np.ones(2)])
