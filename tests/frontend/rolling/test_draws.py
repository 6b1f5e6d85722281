"""Loops that draw random numbers are rolled, and leave the generator where NumPy would."""

import copy
import random

import numpy as np
import pytest

import tracejit
from tests.frontend.rolling.outcomes import assert_rolled, assert_unrolled, traces_of
from tests.support import assert_same, normal, strict


def darts(x, rng):
    hits = 0
    for _ in range(len(x)):
        if rng.random() ** 2 + rng.random() ** 2 < 1:
            hits += 1
    return hits


def metropolis(x, rng):
    position = rng.random()
    for i in range(len(x) - 1, 0, -2):
        proposal = position + rng.normal(0, 0.5) + x[rng.integers(len(x))]
        if rng.random() < np.exp(position**2 - proposal**2):
            position = proposal
        x[i] = position
    return rng.random()


def nested(x, rng):
    for i in range(len(x)):
        for _ in range(13):
            x[i] += rng.standard_normal(3)[1]


def seeded(x, _):
    rng = np.random.default_rng(5)
    first = rng.random()
    for i in range(len(x)):
        x[i] += rng.normal() + first


def rejection(x, rng):
    before = [rng.random() for _ in range(5)]
    for i in range(len(x)):
        while (v := rng.normal(x[i])) < 0:
            pass
        x[i] = v if x[i] > 0 else rng.uniform()
    after = [rng.random() for _ in range(5)]
    return sum(before) if x.sum() > 1 else sum(after), after[0]


def epochs(x, rng):
    for _ in range(14):
        x -= 0.1 * tracejit.grad(lambda x: np.sum(np.sin(x[rng.permutation(len(x))[:4]])))(x) + rng.normal(size=2000)[3]


def next_numbers(args):
    return args[0], copy.deepcopy(args[1]).random()


def calls(sizes=(20, 20, 31, 40), make=np.random.default_rng):
    return [(normal(n, seed=seed), make(seed)) for seed, n in enumerate(sizes)]


def has_steps_in_loops(recording):
    return any(x.op.is_library for node in recording.boundary.graph.nodes for y in node.op.regions for x in y.nodes)


@pytest.mark.parametrize("function", [darts, metropolis, nested, seeded], ids=lambda f: f.__name__)
def test_the_same_draws_in_every_iteration_are_made_ahead(function):
    recordings = traces_of(function, *calls(), state=next_numbers)
    assert all(each.rolled and not each.unrolled and not has_steps_in_loops(each) for each in recordings)
    assert len(recordings) <= 3


def test_python_generators():
    assert_rolled(darts, *calls(make=random.Random), state=next_numbers)


@pytest.mark.parametrize("function", [rejection, epochs], ids=lambda f: f.__name__)
def test_other_draws_stay_in_the_loop(function):
    recording = traces_of(function, *calls((20, 20)), state=next_numbers, is_compiled=True)[0]
    assert has_steps_in_loops(recording) and not recording.unrolled


def test_on_the_gpu(cuda):
    for function in metropolis, rejection:
        ours, theirs = calls([13])[0], calls([13])[0]
        assert_same(strict(function, cuda)(*ours), function(*theirs))
        assert_same(next_numbers(ours), next_numbers(theirs))


def test_gradients():
    def path(x, rng, is_sometimes):
        total = 0.0
        for v in x:
            if not is_sometimes or v > 0:
                total += v * rng.normal()
        return total

    x = normal(14)
    for is_sometimes, check in (False, assert_rolled), (True, assert_unrolled):
        rng, expected = np.random.default_rng(0), np.zeros(14)
        chosen = x > (0 if is_sometimes else -np.inf)
        expected[chosen] = rng.normal(size=chosen.sum())
        assert_same(tracejit.grad(path)(x, ours := np.random.default_rng(0), is_sometimes), expected)
        assert ours.random() == rng.random()
        check(tracejit.grad(path), (x, rng, is_sometimes), state=next_numbers)
