"""The whole programs of the benchmark compile as they are written, and do what they do in NumPy."""

import pytest

from benchmarks.science import APPLICATIONS
from benchmarks.timing import largest_error
from benchmarks.whole_programs import WholeProgram, outcome
from tests.support import strict
from tracejit import tree

ON_CUDA = "heat", "lu", "conjugate-gradients", "ising", "mandelbrot", "kalman"


def check_two_calls(name, device):
    """The second call starts from the arguments that the first left."""
    program = WholeProgram(name, small=True)
    function, ours, theirs = program.application.function, program.inputs(), program.inputs()
    compiled = strict(function, device)
    for _ in range(2):
        actual, expected = compiled(*ours), function(*theirs)
        assert tree.map_leaves(type, actual) == tree.map_leaves(type, expected)
        largest_error(outcome(actual, ours), outcome(expected, theirs), program)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_a_program_agrees_with_numpy(name):
    check_two_calls(name, "cpu")


@pytest.mark.parametrize("name", ON_CUDA)
def test_a_program_agrees_with_numpy_on_cuda(name, cuda):
    check_two_calls(name, cuda)
