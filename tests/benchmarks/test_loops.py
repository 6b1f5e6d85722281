"""The benchmark's loops compile as they are written, give Python's results, and are traced twice for all data."""

import pytest

from benchmarks.loops import APPLICATIONS
from benchmarks.timing import largest_error
from benchmarks.whole_programs import LoopProgram, outcome
from tests.support import strict
from tracejit import tree


def check_new_data(name, device, calls):
    application, program = APPLICATIONS[name], LoopProgram(name, small=True)
    compiled = strict(application.function, device)
    for call in range(calls):
        sizes = [size + call * (size > 9) for size in application.small_sizes]
        ours, theirs = (application.make(*sizes, seed=call) for _ in range(2))
        actual, expected = compiled(*ours), application.function(*theirs)
        assert tree.map_leaves(type, actual) == tree.map_leaves(type, expected)
        largest_error(outcome(actual, ours), outcome(expected, theirs), program)
    assert compiled.cache_info().misses <= 2


@pytest.mark.parametrize("name", APPLICATIONS)
def test_a_loop_agrees_with_python(name):
    check_new_data(name, "cpu", 4)


@pytest.mark.parametrize("name", ["knapsack", "cutoff-forces", "sparse-product", "fractal", "jacobi"])
def test_a_loop_agrees_with_python_on_cuda(name, cuda):
    check_new_data(name, cuda, 2)
