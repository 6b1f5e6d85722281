"""A body of a loop, a branch or `vmap` that changes Python state behaves as the plain loop or `if` does."""

import types

import numpy as np
import pytest

import tracejit
from tests.support import strict

BODIES = {
    "scan": lambda body, xs: tracejit.scan(lambda total, x: (total + body(x), None), 0.0, xs)[0],
    "while_loop": lambda body, xs: tracejit.while_loop(
        lambda s: s[0] < len(xs), lambda s: (s[0] + 1, s[1] + body(xs[0])), (0, 0.0)
    )[1],
    "vmap": lambda body, xs: tracejit.vmap(body)(xs).sum(),
}


@pytest.mark.parametrize("construct", BODIES)
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_body_that_counts_in_python_counts_every_turn(construct, is_made_inside):
    class Schedule:
        steps = 0

        def __call__(self, x):
            self.steps += 1
            return x * (1.0 if self.steps <= 5 else 0.5)

    def function(xs, given):
        schedule = Schedule() if is_made_inside else given
        return BODIES[construct](schedule, xs), schedule.steps

    assert strict(function)(np.ones(9), Schedule()) == (7, 9)


def test_a_body_that_takes_from_an_iterator_takes_every_turn():
    def function(xs):
        rates = iter([1.0, 1.0, 1.0, 2.0])
        return BODIES["scan"](lambda x: x * next(rates), xs)

    assert strict(function)(np.ones(4)) == 5


def test_the_side_that_is_not_taken_neither_changes_nor_raises():
    state = types.SimpleNamespace(rate=1.0)

    def back_off():
        state.rate *= 0.5
        return 0.0

    def fail():
        raise ValueError("diverged")

    @strict
    def step(x):
        tracejit.cond(x.sum() > 100, back_off, lambda: 0.0)
        try:
            return tracejit.cond(x.sum() < 0, fail, lambda: x * state.rate)
        except ValueError:
            return -x

    assert [step(np.array([x]))[0] for x in (1.0, 200.0, 1.0, -3.0)] == [1, 100, 0.5, 3]
