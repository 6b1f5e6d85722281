"""Seeded programs of nested loops, branches, maps and derivatives, against the Python that they stand for.

TRACEJIT_TEST_SEEDS=5000 makes the run longer.
"""

import os
from contextlib import contextmanager

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain, arguments, function_of, program
from tests.support import interpreting, strict
from tracejit import tree

SEEDS = range(int(os.environ.get("TRACEJIT_TEST_SEEDS", 40)))
SIZES = 3, 2, 5, 3, 9


@contextmanager
def drawn(seed):
    """The program's size, the real thing and the reference. A failure shows its text."""
    size = SIZES[seed % len(SIZES)]
    function = function_of(text := program(seed, size), size)

    def reference(*args):
        with interpreting():  # which only the derivatives in it need
            return function(Plain, *args)

    try:
        yield size, lambda *args: function(tracejit, *args), reference
    except Exception as error:
        error.add_note(f"n = {size}\n{text}")
        raise


def assert_close(actual, expected, tolerance=1e-8):
    for got, want in zip(tree.leaves(actual), tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def check_values(seed, device):
    with drawn(seed) as (size, real, reference):
        compiled = strict(real, device)
        for data in seed, seed + 2:
            ours, theirs = arguments(data, size), arguments(data, size)
            assert_close((compiled(*ours), ours), (reference(*theirs), theirs))


def on_copies(function):
    return lambda *args: function(*[x.copy() for x in args])


def check_gradient(seed, device):
    with drawn(seed) as (size, real, reference):
        args, directions = arguments(seed, size), arguments(seed + 1, size)

        def slopes(args, directions):
            loss = on_copies(lambda *args: real(*args)[0])
            gradients = tracejit.grad(loss, tuple(range(len(args))))(*args)
            return sum((g * v).sum() for g, v in zip(gradients, directions)), tracejit.jvp(loss, args, directions)[1]

        backwards, forwards = strict(slopes, device)(args, directions)
        assert_close(backwards, forwards)
        ends = [reference(*[x + step * v for x, v in zip(args, directions)])[0] for step in (1e-7, -1e-7)]
        assert_close(forwards, (ends[0] - ends[1]) / 2e-7, 1e-4)


def check_mapping(seed, device):
    with drawn(seed) as (size, real, reference):
        examples, shared = arguments(seed, size, 3), arguments(seed, size)
        axes = tuple(0 if (seed % 31 + 1) >> place & 1 else None for place in range(5))
        args = [own if axis == 0 else same for own, same, axis in zip(examples, shared, axes)]
        each = [on_copies(reference)(*[x[n] if axis == 0 else x for x, axis in zip(args, axes)]) for n in range(3)]
        expected = [np.stack(column) for column in zip(*map(tree.leaves, each))]
        assert_close(strict(tracejit.vmap(on_copies(real), axes), device)(*args), expected)


each_check = pytest.mark.parametrize("check", [check_values, check_gradient, check_mapping])


@each_check
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
def test_on_the_cpu(check, seed):
    check(seed, "cpu")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 16])
def test_on_cuda(seed, cuda):
    check_values(seed, cuda)
