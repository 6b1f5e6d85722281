"""Rolled loops over large arrays: their results, and that no iteration copies an array or makes a needless pass."""

import numpy as np
import pytest

import tracejit
from tests.support import check, normal, strict
from tracejit.ir.index import volume
from tracejit.ir.observers import observing_passes
from tracejit.ir.plan import Launch, Loop, Plan

SHAPE = 30, 40


def rolled(u, v, steps):
    for _ in range(steps):
        u = (np.roll(u, 1) + u) / 2
    return u


def stencil(u, v, steps):
    for _ in range(steps):
        u[0] = u[1]
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + v[1:-1, 1:-1]) / 4
        u[:, 0] = u[:, 1]


def swapped(u, v, steps):
    u, v = u.copy(), v.copy()
    for _ in range(steps):
        v[1:-1] = (u[:-2] + u[2:]) / 2
        u, v = v, u
    return u, v


def leapfrog(u, v, steps):
    for _ in range(steps):
        u, v = v, np.roll(v, 1, 0) - np.roll(u, 1, 1) / 2
    return u + 0, v + 0


def until_done(u, v, steps):
    done = u[0, 0] * 0
    while done < steps:
        u, v = v, np.roll(v, 1, 0) - np.roll(u, 1, 1) / 2
        done += 1
    return u + 0, v + 0


def with_stacks(u, v, steps):
    def step(u, number):
        return np.roll(u, 1) / 2 + number, u[0]

    return tracejit.scan(step, u, v[:steps, 0], reverse=True)


def planned(function, *args):
    plans = []
    with observing_passes(lambda _, program: plans.append(program) if type(program) is Plan else None):
        strict(function).explain(*args)
    return plans[-1]


def passes(plan):
    """Return how many launches go over most of an array, counting one round of a while loop and no branch."""
    loops = [step for step in plan.launches if type(step) is Loop and step.runs_if]
    sizes = [volume(step.kernel.axes) for step in plan.launches if type(step) is Launch]
    return sum(size >= 1000 for size in sizes) + sum((loop.count or 1) * passes(loop.body) for loop in loops)


@pytest.mark.parametrize("function", [rolled, stencil, swapped, leapfrog, with_stacks])
def test_an_iteration_is_one_pass(function):
    fewer, more = (passes(planned(function, normal(*SHAPE), normal(*SHAPE), steps)) for steps in (12, 24))
    assert more - fewer == 12


@pytest.mark.parametrize("function", [rolled, stencil, swapped, leapfrog, until_done, with_stacks])
def test_a_loop_may_end_in_any_phase(function):
    compiled = strict(function)
    for steps in range(12, 16):
        check(function, normal(*SHAPE), normal(*SHAPE, seed=1), steps, compiled=compiled)


def test_arrays_alternate_on_a_gpu(cuda):
    check(until_done, normal(*SHAPE), normal(*SHAPE, seed=1), 13, device=cuda)


def test_a_spare_has_the_layout_of_its_array():
    check(stencil, normal(*SHAPE[::-1]).T[::-1], normal(*SHAPE), 13)


def test_arrays_alternate_around_a_library_step():
    def smooth(u, steps):
        for _ in range(steps):
            u = np.fft.irfft(np.fft.rfft(u)) / 2 + np.roll(u, 1) / 2
        return u

    check(smooth, normal(1024), 13, looseness=8)


def decay(x, steps):
    for step in range(steps):
        x *= 0.5
        x += step


def test_elementwise_iterations_share_a_pass():
    assert passes(planned(decay, normal(1 << 13), 35)) == 3
    compiled = strict(decay)
    for steps in (35, 21, 12):
        check(decay, normal(1 << 13), steps, compiled=compiled, exact=True)


def test_a_shift_that_changes_needs_no_library_step():
    def shifted(x, shifts):
        for i in range(len(shifts)):
            x = np.roll(x, shifts[i], axis=1) + np.roll(x, -i) / 2
        return x

    arguments = normal(3, 5), np.arange(-9, 9, dtype=np.int8)
    assert not strict(shifted).explain(*arguments).library_steps
    check(shifted, *arguments)
