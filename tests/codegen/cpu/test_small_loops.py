"""Loops that run as one kernel, around the number of iterations that one call of it does."""

import pickle

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain
from tests.support import assert_same, normal, strict
from tracejit.codegen import choice
from tracejit.codegen.cpu.small_loops import SmallLoop
from tracejit.passes.graph import element_loops

WEIGHTS = np.array([0.5, -0.25, 0.125])


def both_ways(c, xs):
    return [c.scan(lambda level, x: (level * 0.5 + x, level), np.float64(1), xs, reverse=way) for way in (False, True)]


def delay_line(c, xs):
    """Its launches differ in shape, one reads a constant, and the carry moves along itself."""

    def iteration(past, x):
        y = x + (past * WEIGHTS).sum()
        return np.concatenate([y[None], past[:-1]]), (y, past.max())

    return c.scan(iteration, np.zeros(3), xs)


def mixed_carry(c, xs):
    """One part is too long for registers, and the others are of every width."""

    def iteration(carry, x):
        wide, count, small, seen = carry
        return (wide * 0.5 + x, count + (x > 0), small + np.int8(3), seen ^ (x > 1)), wide[count % 70]

    return c.scan(iteration, (np.arange(70.0), np.int32(0), np.zeros(5, np.int8), np.False_), xs)


def strided_carry(c, xs):
    grid = np.zeros((4, 6)) + xs[0]
    grid[::2, 1::2] = c.scan(lambda block, x: (block[::-1] * 0.5 + x, None), grid[::2, 1::2], xs)[0]
    return grid, c.scan(lambda block, x: (block.T * 0.5 + x, None), grid[:, :4].T, xs)[0]


def searching(c, xs):
    def iteration(state):
        n, total = state
        return n + 1, total * 0.5 + xs[n]

    return c.while_loop(lambda state: state[0] < len(xs) - 1, iteration, (np.int64(0), np.zeros(2)))


def nested(c, xs):
    def iteration(state, x):
        def settle():
            return c.scan(lambda v, k: (np.sin(v) * k, None), state + x, WEIGHTS)[0]

        state = c.cond(x > 0, settle, lambda: state[::-1] * 0.5)
        return state, state.sum()

    return c.scan(iteration, np.arange(2.0), xs)


@pytest.fixture
def joined(monkeypatch):
    """The small loops that are made. Even the narrowest is one, although it would otherwise be a routine."""
    found = []
    monkeypatch.setattr(element_loops, "_MOST_POINTS", -1)
    monkeypatch.setattr(choice, "SmallLoop", lambda *args: found.append(SmallLoop(*args)) or found[-1])
    return found


@pytest.mark.parametrize("program", [both_ways, delay_line, mixed_carry, strided_carry, searching, nested])
def test_a_small_loop_is_one_kernel_whatever_its_length(program, joined):
    compiled = strict(lambda xs: program(tracejit, xs))
    for call, length in enumerate([2051, 1023, 1024, 1025, 2]):
        xs = normal(2 * length)[::2]
        joined.clear()
        assert_same(compiled(xs), program(Plain, xs))
        assert joined or call > 1  # the second call's kernel serves the other lengths


@pytest.mark.parametrize("program", [both_ways, delay_line, strided_carry, searching, nested])
def test_a_narrow_loop_is_a_routine_instead(program):
    compiled, xs = strict(lambda xs: program(tracejit, xs), "cpu"), normal(60)[::2]
    assert_same(compiled(xs), program(Plain, xs))
    assert "routine" in [kernel.kind for kernel in compiled.explain(xs).kernels]


def test_a_small_loop_is_one_kernel_whatever_its_width(joined):
    def normalising(c, xs):
        def iteration(state, x):
            weights = np.exp(state + x)
            return weights[::-1] / weights.sum(), weights.max()

        return c.scan(iteration, xs[:, 0], xs.T)

    compiled = strict(lambda xs: normalising(tracejit, xs))
    for shape in (30, 5), (31, 6), (7, 1100), (150, 9):
        assert_same(compiled(normal(*shape)), normalising(Plain, normal(*shape)))
    assert [bool(kernel.values) for kernel in joined] == [False, True]


@pytest.mark.parametrize("length", [1, 1023, 1024, 2051])
def test_joining_turns_changes_no_bit(length):
    xs = normal(2 * length)[::2]
    assert_same(strict(lambda xs: both_ways(tracejit, xs))(xs), both_ways(Plain, xs), exact=True)


def test_a_loop_with_much_work_in_a_turn_is_left_to_the_threads(joined):
    def smooth(c, xs):
        return c.scan(lambda level, x: (level * 0.5 + x, None), np.zeros(5000), xs)

    xs = normal(3, 5000)
    assert_same(strict(lambda xs: smooth(tracejit, xs))(xs), smooth(Plain, xs))
    assert not joined


def test_another_process_would_compile_the_same_code(joined):
    strict(lambda xs: nested(tracejit, xs))(normal(5))
    (kernel,) = joined
    copy = pickle.loads(pickle.dumps(kernel))
    assert copy.description == kernel.description
    assert copy.compile()[1:] == kernel.compile()[1:]


def test_loops_that_differ_only_in_their_steps_do_not_share_code():
    compiled = strict(lambda xs: delay_line(tracejit, xs))
    for xs in normal(9), normal(18)[::2], normal(9)[::-1]:
        assert_same(compiled(xs), delay_line(Plain, xs))
