"""Loops whose iterations are not all alike, although their bodies are traced only a few times."""

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain
from tests.support import assert_same, strict

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

BODIES = {
    "beyond uint8": (lambda c, x: (c + 200) // 2 + x, 100, "u1"),
    "beyond float16": (lambda c, x: c * 1e-6 + x, 1e6, "f2"),
    "rounded once": (lambda c, x: c * c + (x - 1), 0.1, "f4"),
    "an integer beside floats": (lambda c, x: (c - 16777216) / 2 + x, 16777217, "f4"),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_turn_of_a_scan_has_its_python_number(name, length, reverse, device):
    body, init, dtype = BODIES[name]

    def program(c, xs):
        return c.scan(lambda carry, x: (new := body(carry, x), {"new": new}), init, xs, reverse=reverse)

    xs = np.arange(1, length + 1).astype(dtype)
    assert_same(strict(lambda xs: program(tracejit, xs), device)(xs), program(Plain, xs), exact=True)


@pytest.mark.parametrize("name", BODIES)
def test_the_first_turn_of_a_while_loop_has_its_python_number(name):
    body, init, dtype = BODIES[name]

    def program(c, x, iterations):
        return c.while_loop(lambda s: s[0] < iterations, lambda s: (s[0] + 1, body(s[1], x[0])), (0, init))[1]

    compiled, x = strict(lambda *args: program(tracejit, *args)), np.ones(1, dtype)
    for iterations in map(np.array, [1, 2, 4]):
        assert_same(compiled(x, iterations), program(Plain, x, iterations), exact=True)
    assert compiled.cache_info().misses == 1


def test_a_number_that_adapts_later_and_a_long_loop_after_it():
    def program(c, xs):
        return c.scan(lambda s, x: ((s[0] * 0.5 + x, s[0]), s[1] * s[1] + x), (0.1, 0.3), xs)

    xs, compiled = np.zeros(20_000, np.float32), strict(lambda xs: program(tracejit, xs))
    assert_same(compiled(xs), program(Plain, xs), exact=True)
    assert len(compiled.explain(xs).kernels) < 20


def test_a_gradient_goes_through_the_first_turn():
    def loss(rate, xs):
        return tracejit.scan(lambda c, x: (0.5 * c * rate + x, None), 3.0, xs)[0]

    gradient = strict(tracejit.grad(loss))(np.float32(2), np.ones(3, np.float32))
    assert gradient == 3 * 3 * 4 / 8 + 2 * 2 / 4 + 1 / 2


step = 0


@pytest.mark.parametrize("construct", ["scan", "while_loop", "vmap"])
def test_a_counter_that_only_matters_after_some_turns(construct):
    def program(xs):
        global step
        count = step = 0

        def in_a_cell(c, x):
            nonlocal count
            count += 1
            return c, x * (count > 5)

        def in_a_global(state):
            global step
            step += 1
            return state[0] + 1, state[1] + (step > 5)

        if construct == "while_loop":
            return tracejit.while_loop(lambda state: state[0] < 8, in_a_global, (0, xs[0] * 0))[1]
        return (tracejit.scan(in_a_cell, xs[0], xs) if construct == "scan" else tracejit.vmap(in_a_cell)(xs, xs))[
            1
        ].sum()

    assert strict(program)(np.ones(8)) == 3


def test_an_array_written_in_place_leaves_the_loop_whole():
    def program(xs):
        total = np.zeros(2)

        def iteration(c, x):
            nonlocal total
            total += x
            return c + total[0], None

        return tracejit.scan(iteration, 0.0, xs)[0]

    compiled, xs = strict(program), np.ones(100)
    assert compiled(xs) == 5050 and "Scan(" in compiled.explain(xs).graph


def test_a_python_counter_is_raised_to_a_power():
    first_beyond = strict(lambda limit: tracejit.while_loop(lambda n: n**3 < limit, lambda n: n + 1, 0))
    assert [first_beyond(np.array(limit)) for limit in (0, 27, 28, 10**12)] == [0, 3, 4, 10_000]
    assert first_beyond.cache_info().misses == 1
    assert strict(lambda x: str(int(x[0]) ** 8))(np.array([-1000])) == str(10**24)
