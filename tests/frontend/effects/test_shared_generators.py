"""Threads that share a generator get each of its numbers once, whatever paths their calls take."""

import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import tracejit
from tests.support import interpreting, strict
from tracejit.frontend.library import locks

KINDS = [np.random.default_rng, np.random.RandomState, random.Random]
needs_numpys_lock = pytest.mark.skipif(not locks.locks_itself(np.random.default_rng()), reason="NumPy is before 2.4")


@pytest.fixture(autouse=True)
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with interpreting():
        yield
    sys.setswitchinterval(before)


def together(*works, calls=100):
    with ThreadPoolExecutor(len(works)) as pool:
        futures = [pool.submit(lambda work=work: [work() for _ in range(calls)]) for work in works]
        return [result for future in futures for result in future.result()]


def branching(rng):
    """It draws a second number only if the first is small."""
    first = rng.random()
    return [first, rng.random()] if first < 0.5 else [first]


def assert_whole_stream(results, fresh):
    numbers = [number for result in results for number in result]
    assert sorted(numbers) == sorted(fresh.random() for _ in numbers)


@pytest.mark.parametrize("kind", KINDS)
def test_calls_that_branch_and_calls_that_do_not(kind):
    rng, compiled, straight = kind(0), strict(branching), strict(lambda rng: [rng.random()])
    results = together(*[lambda: compiled(rng)] * 3, lambda: straight(rng))
    assert_whole_stream(results, kind(0))
    assert all(len(result) == 1 + (result[0] < 0.5) for result in results[:300])
    assert compiled.cache_info().hits > 280


@needs_numpys_lock
def test_plain_numpy_and_a_profile_beside_them():
    rng, compiled = np.random.default_rng(0), strict(branching)
    profiles = iter([lambda: compiled.profile(rng)])
    works = lambda: compiled(rng), lambda: [rng.random()], lambda: [next(profiles, int)()][:0]
    assert_whole_stream(together(*works), np.random.default_rng(0))


def test_two_generators_in_either_order():
    a, b = np.random.default_rng(1), np.random.default_rng(2)
    compiled = strict(lambda first, second: (branching(first), branching(second)))
    results = together(lambda: compiled(a, b), lambda: compiled(b, a)[::-1], lambda: compiled(a, b))
    for seed, column in enumerate(zip(*results), start=1):
        assert_whole_stream(column, np.random.default_rng(seed))


@needs_numpys_lock
def test_a_call_that_is_traced_for_one_use_draws_what_it_traced():
    def catching(rng, table):
        number = rng.random()
        try:
            return [number], table[int(number * 4)]
        except IndexError:
            return [number], -1

    rng, compiled, done = np.random.default_rng(0), strict(catching), threading.Event()

    def drawing():
        return [rng.random() for _ in iter(lambda: done.wait(1e-4), True)]

    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(drawing)
        try:
            results = [compiled(rng, np.arange(2)) for _ in range(10)]
        finally:
            done.set()
    assert all(found == (int(number * 4) if number < 0.5 else -1) for (number,), found in results)
    assert_whole_stream([others.result(), *[numbers for numbers, _ in results]], np.random.default_rng(0))


@needs_numpys_lock
@pytest.mark.parametrize("module", [np.random, random])
def test_tracing_undoes_no_draws_from_a_global_generator(module):
    def tracing():
        strict(lambda x: scipy.special.comb(x, 2))(np.arange(5.0))
        with pytest.raises(ValueError, match="broadcast"):
            tracejit.compile(lambda x: x + np.ones(3))(np.ones(2))
        return []

    module.seed(0)
    results = together(tracing, lambda: [module.random() for _ in range(2000)], calls=10)
    module.seed(0)
    assert_whole_stream(results, module)


@pytest.mark.parametrize("draw", [lambda: random.random(), random.random, lambda: np.random.random()])
def test_a_call_that_raises_draws_once(draw):
    def seeded():
        random.seed(0), np.random.seed(0)
        return draw

    expected = [seeded()(), draw()][1]
    seeded()
    with pytest.raises(ValueError, match="broadcast"):
        tracejit.compile(lambda x: x * draw() + np.ones(3))(np.ones(2))
    assert draw() == expected


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_is_not_locked_out():
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(locks.hold, rng).result()
        if not (child := os.fork()):
            os._exit(not locks.lock_of(rng).acquire(blocking=False))
        pool.submit(locks.release).result()
    assert os.waitpid(child, 0)[1] == 0
