import copy

import numpy as np
import pytest

from tests.support import assert_same, interpreting, normal, plan_of, strict, unrolling
from tracejit import grad, optim


def loss(weights, x, rows):
    x = x[rows]  # which is tested, so that every write waits for that
    for w in weights:
        x = np.tanh(x @ w)
    return (x * x).sum()


def in_place(weights, state, x, rows):
    optim.adam(weights, grad(loss)(weights, x, rows), state)


def untested(weights, state, x, rows):
    for w, gradient in zip(weights, grad(loss)(weights, x, slice(None))):
        w -= 0.1 * gradient


def returning(weights, state, x, rows):
    return [w - 0.1 * gradient for w, gradient in zip(weights, grad(loss)(weights, x, rows))]


def reads_old_weights(weights, state, x, rows):
    old = [w.copy() for w in weights]
    in_place(weights, state, x, rows)
    return old[3].sum() * weights[5].sum(), old[-1]


def arguments(width):
    weights = [normal(width, width, seed=seed) / width**0.5 for seed in range(16)]
    return weights, optim.adam_state(weights), normal(4, width), np.array([2, 0, 3])


@unrolling()
@pytest.mark.parametrize("step", [in_place, untested, returning])
def test_gradients_do_not_wait_for_one_another(step):
    args = arguments(256)
    assert plan_of(step, *args).arena_bytes < 3 * args[0][0].nbytes


@unrolling()
@pytest.mark.parametrize("step", [untested, returning, reads_old_weights])
def test_early_updates_give_the_same(step):
    ours, theirs = arguments(8), arguments(8)
    with interpreting():
        expected = strict(step)(*theirs)
    assert_same((strict(step)(*ours), ours), (expected, theirs), looseness=1000)


@unrolling()
def test_a_step_that_fails_updates_nothing():
    step, (*args, rows) = strict(in_place), arguments(8)
    step(*args, rows)
    before = copy.deepcopy(args)
    with pytest.raises(IndexError):
        step(*args, rows + 2)
    assert_same(args, before, exact=True)
