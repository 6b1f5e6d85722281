"""Random programs with Python state do what plain Python does, and the checker notices when one does not.

`python -m tests.stateful_programs SEED 1 --shrink` prints a short form of a program that fails here.
"""

import copy
import functools
import warnings

import pytest

import tracejit
from tests.stateful_programs.__main__ import run
from tests.stateful_programs.compare import PLAIN, compare
from tests.stateful_programs.generate import generate
from tests.stateful_programs.shrink import shrink
from tests.support import interpreting


def differences(outcomes):
    return {seed: outcome.difference for seed, outcome in outcomes.items() if outcome.difference}


@pytest.mark.parametrize("start", range(0, 200, 50))
def test_traced_programs_agree_with_python(start):
    with interpreting():
        outcomes = {seed: compare(generate(seed)) for seed in range(start, start + 50)}
    assert not differences(outcomes)
    assert sum(outcome.refusal is None for outcome in outcomes.values()) > 25


def test_compiled_programs_agree_with_python():
    assert not differences({seed: compare(generate(seed)) for seed in range(200, 208)})


def test_programs_are_valid_and_repeatable():
    for seed in range(300, 330):
        outcome = compare(source := generate(seed), PLAIN)
        assert source == generate(seed) and outcome.difference is None
        assert not outcome.errors & {"NameError", "UnboundLocalError", "RecursionError"}


PROGRAM = """
import random
import numpy as np

class Counter:
    calls = 0

table, items, unused = np.zeros((2, 3)), [1.0], 5

@entry
def step(i):
    Counter.calls += 1
    print("row", i)
    return [table[i], items, 0.5, random.random() < 2]

first = []
first.append(step(0))
first.append(step(2))
"""


def spoiled(fault):
    """Names for a program in which `fault(function, argument)` makes each call."""
    return PLAIN | {"entry": lambda function: functools.wraps(function)(lambda i: fault(function, i))}


def replacing(position, change):
    def fault(function, i):
        result = function(i)
        result[position] = change(result[position])
        return result

    return fault


def warning_then_copying(function, i):
    warnings.warn("it runs in NumPy", tracejit.FallbackWarning, stacklevel=1)
    return copy.deepcopy(function(i))


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (replacing(0, copy.copy), "first[0][0]"),
        (replacing(1, copy.copy), "first[0][1]"),
        (replacing(2, lambda x: x + 1e-4), "first[0][2]"),
        (replacing(3, int), "first[0][3]"),
        (lambda function, i: (print(), function(i))[1], "stdout"),
        (lambda function, i: (function.__globals__["random"].random(), function(i))[1], "<random>"),
        (lambda function, i: (function(i), setattr(function.__globals__["Counter"], "calls", 0))[0], "Counter.calls"),
        (lambda function, i: function(i % 2), "Python raises IndexError"),
        (warning_then_copying, "first[0][0]"),
    ],
)
def test_the_checker_notices_a_fault(fault, place):
    assert compare(PROGRAM, spoiled(lambda function, i: function(i))).difference is None
    assert place in compare(PROGRAM, spoiled(fault)).difference


def test_a_difference_survives_shrinking():
    source, outcome = shrink(PROGRAM, spoiled(lambda function, i: copy.deepcopy(function(i))))
    assert outcome.difference and "step(0)" in source
    assert not any(word in source for word in ("print", "Counter", "step(2)"))


def test_a_run_counts_refusals_by_cause(capsys):
    agreed = PROGRAM.replace("step(2)", "step(0)")
    refused = agreed.replace('print("row", i)', "np.shares_memory(table, table)")
    with interpreting():
        assert not run(enumerate([agreed, refused]), shrinks=False)
    assert "1 refused: " in (output := capsys.readouterr().out)
    assert "1 agreed compiled (50.0%), 1 refused (50.0%), 0 differed" in output
