"""Compiled code draws the numbers that NumPy would have, and leaves each generator where NumPy would have."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.random import PCG64, Generator, RandomState, default_rng, rand
from scipy import stats

import tracejit
from tests.support import assert_same, interpreting, normal, strict
from tracejit import nn

SHARED = default_rng(0)


def seed_everything():
    np.random.seed(3)
    random.seed(4)
    SHARED.bit_generator.state = default_rng(5).bit_generator.state
    return default_rng(6)


def run_thrice(function, make_arguments):
    rng, results = seed_everything(), []
    for call in range(3):
        arguments = make_arguments(call)
        results += [function(*arguments, rng), arguments]
    return results, np.random.randn(), random.gauss(0, 1), SHARED.random(), rng.random()


def check_draws(function, make_arguments=lambda call: [normal(4, seed=call)], device=None):
    compiled = strict(function, device)
    assert_same(run_thrice(compiled, make_arguments), run_thrice(function, make_arguments))
    return compiled


def unused(x, rng):
    np.random.rand(2)
    rng.normal(size=3)
    return x + np.random.rand(4) + rng.normal()


def shuffled(x, rng):
    rng.shuffle(x)
    np.random.shuffle(x[1:])
    order = list(range(4))
    random.shuffle(order)
    return rng.permutation(x), x[np.random.permutation(4)], np.array(order), rng.choice(x, 2, replace=False)


def reseeded(x, rng):
    before = np.random.randn()
    np.random.seed(7)
    return before + np.random.randn(4)


def filled(x, rng):
    rng.standard_normal(out=x)


def partly_constant(x, rng):
    own = default_rng(1)
    return own.normal(size=4), own.normal(x), own.random(), [RandomState(2).rand() for _ in range(40)]


def large(x, rng):
    for _ in range(3):
        x = x + rng.standard_normal((4, 6000)).sum(1) + rng.random((9000, 4), np.float32).max(0)
    return x


def walk(x, rng):
    for _ in range(30):
        x = x + 0.1 * rng.standard_normal(4) + np.random.normal(x, 0.1)
    return x


DRAWS = {
    "global": lambda x, rng: (x + np.random.rand(4), rand(), np.random.randn(), np.random.ranf(), SHARED.random(2)),
    "integers": lambda x, rng: (x[np.random.randint(4)], rng.integers(9), np.random.randint(9), rng.poisson(3.0, 2)),
    "traced parameters": lambda x, rng: (rng.normal(x, abs(x)), rng.random(), rng.choice(4, p=x * x / (x @ x))),
    "standard library": lambda x, rng: (x * random.random(), random.gauss(0, 1), random.sample(range(9), 2)),
    "distributions": lambda x, rng: (stats.norm.rvs(x), stats.expon(2).rvs(3, random_state=rng)),
    "seeded by a draw": lambda x, rng: Generator(PCG64(rng.integers(99))).normal(size=2) * isinstance(rng, Generator),
    **{function.__name__: function for function in (unused, shuffled, reseeded, filled, partly_constant)},
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_stream(name):
    with interpreting():
        assert check_draws(DRAWS[name]).cache_info().misses == 1


@pytest.mark.parametrize("function", [unused, large, walk])
def test_draws_run_between_kernels(function, device):
    check_draws(function, device=device)


REPEATED = [
    lambda x, rng: (rng.random(), rng.standard_normal(3, dtype=np.float32)[0], rng.random(dtype=np.float32)),
    lambda x, rng: (np.random.randn(), np.random.rand(1, 2)[0, 1], np.random.randn(3)[2], np.random.random()),
    lambda x, rng: (rng.normal(x, 2)[1], rng.uniform(1, high=2), rng.normal(0, 1, size=2)[1], np.random.uniform(x)[0]),
    lambda x, rng: (rng.integers(5), np.random.randint(2, 9), rng.integers(5, dtype=np.int8), rng.poisson(3.5)),
    lambda x, rng: (rng.exponential(2), rng.laplace(), np.random.lognormal(), rng.gamma(2), random.gauss(0, 1)),
]


@pytest.mark.parametrize("draws", REPEATED)
def test_draws_in_a_loop_are_made_together(draws):
    def alternating(x, rng):
        return np.array([draws(x, rng) for _ in range(9)])

    with interpreting():
        assert len(check_draws(alternating).explain(normal(4), default_rng()).library_steps) <= 2


RUNS = {
    "float32": lambda x, rng: rng.standard_normal(3, dtype=np.float32),
    "gauss": lambda x, rng: np.random.randn(3),
    "rand": lambda x, rng: np.random.rand(),
    "array parameters": lambda x, rng: rng.normal(x, 2),
    "size": lambda x, rng: np.random.uniform(1, 2, (2, 1)),
    "integers": lambda x, rng: rng.integers(5, size=3),
    "randint": lambda x, rng: np.random.randint(2, 9),
    "bytes": lambda x, rng: rng.integers(5, dtype=np.int8),
    "poisson": lambda x, rng: rng.poisson(3.5),
}


@pytest.mark.parametrize("name", RUNS)
def test_equal_draws_in_a_row_follow_the_stream(name):
    with interpreting():
        check_draws(lambda x, rng: np.array([RUNS[name](x, rng) for _ in range(9)]))


def test_a_seed_or_a_scale_may_change_without_a_trace():
    def function(seed, scale, rng):
        return default_rng(seed).normal(0, scale, 3), rng.integers(seed + 1)

    with interpreting():
        assert check_draws(function, lambda call: [call, 0.5 + call]).cache_info().misses == 2


def test_a_failed_guard_does_not_draw_twice():
    def function(x, rng):
        x += np.random.randn(4) + random.random()
        return rng.normal(x) if x[0] > 0 else x * rng.random()

    assert check_draws(function, lambda call: [np.full(4, [9.0, -9.0, 9.0][call])]).cache_info().misses == 2


def test_an_error_in_a_draw_leaves_the_others_drawn_once():
    compiled, rng = strict(lambda scale, rng: np.random.rand() + rng.random() + rng.normal(0, scale)), default_rng(0)
    compiled(np.ones(2), rng)
    rng = seed_everything()
    expected = rng.random(2)[1], np.random.rand(2)[1]
    rng = seed_everything()
    with pytest.raises(ValueError, match=r"test_draws\.py.*scale < 0"):
        compiled(-np.ones(2), rng)
    assert (rng.random(), np.random.rand()) == expected


def test_the_global_generator_may_be_an_argument_on_one_call_only():
    def function(generator):
        return [(np.random.rand(), generator.rand(), np.random.mtrand._rand.rand()) for _ in range(2)]

    def run(function):
        np.random.seed(0)
        return function(np.random.mtrand._rand), function(RandomState(1))

    with interpreting():
        assert run(strict(function)) == run(function)


def test_a_generator_without_a_seed_is_fresh():
    compiled = strict(lambda: default_rng().random(2))
    assert len({compiled().tobytes() for _ in range(3)}) == 3


def test_a_generator_made_in_the_function_can_be_kept():
    def function(model):
        model.rng = default_rng(8)
        return model.rng.random(2)

    compiled, ours, theirs = strict(function), SimpleNamespace(), SimpleNamespace()
    for _ in range(2):
        assert_same((compiled(ours), ours.rng.random()), (function(theirs), theirs.rng.random()))


def test_a_generator_on_an_object_may_be_replaced():
    compiled, model = strict(lambda model: model.rng.normal() + model.draw()), SimpleNamespace()
    for seed in range(2):
        model.rng, model.draw = default_rng(seed), RandomState(seed).rand
        assert compiled(model) == default_rng(seed).normal() + RandomState(seed).rand()
    assert compiled.cache_info().misses == 1


def test_dropout_takes_its_key_in_turn():
    def function(x, rng):
        return nn.dropout(x, rng=rng), rng.random(3), nn.dropout(x, rng=rng), rng.random()

    check_draws(function, lambda call: [normal(32)])


def test_draws_are_constants_to_a_gradient():
    gradient = tracejit.grad(lambda x, rng: (x * rng.normal(size=3)).sum())
    assert_same(gradient(normal(3), default_rng(1)), default_rng(1).normal(size=3))
