"""Loops and branches as conditional nodes, and the slices in which the host drives those that may run for long."""

import numpy as np
import pytest

from tests.runtime.cuda.support import LAUNCHES, WAITS, calls_during, check_on_device, counts_calls, total
from tests.support import normal, strict, without_routines
from tracejit import cond, scan, to_device, while_loop
from tracejit.runtime.cuda import program


@pytest.fixture(autouse=True)
def _nested_plans():
    with without_routines():
        yield


def decay(state, xs, reverse=False):
    return scan(lambda state, x: (0.5 * state + x, state * x), state, xs, reverse=reverse)


def by_rows(state, xs):
    return scan(lambda state, rows: decay(state, rows), state, xs)


def gated(state, xs, flags):
    def step(state, row):
        x, flag = row
        state = cond(flag, lambda: np.tanh(np.outer(state, x) @ x), lambda: state - np.outer(x, x).sum(0))
        return state, state

    return scan(step, state, (xs, flags))


def halve(x):
    return while_loop(lambda c: c[0].sum() > 1, lambda c: (c[0] / 2, c[1] + 1), (x, np.int64(0)))


@pytest.mark.parametrize(("length", "reverse"), [(3, False), (70, False), (96, True)])
def test_a_scan_reads_and_fills_every_row(cuda, length, reverse):
    compiled = strict(function := lambda state, xs: decay(state, xs, reverse))
    held = [check_on_device(function, normal(4), normal(length, 4, seed=n), compiled=compiled) for n in range(2)]
    assert held[0][1].address != held[1][1].address


def test_an_inner_scan_moves_with_the_outer_one(cuda):
    check_on_device(by_rows, normal(3), normal(3, 66, 3))


def test_a_branch_in_a_scan_tests_each_iterations_flag(cuda):
    check_on_device(gated, normal(40), normal(5, 40) / 9, np.array([1, 0, 0, 1, 0], bool))


def test_a_while_loop_runs_as_often_as_each_call_needs(cuda):
    compiled = strict(halve)
    for start in (100.0, 0.1, 1.0):
        check_on_device(halve, np.full(4, start), compiled=compiled)


def test_a_while_loop_in_a_scan(cuda):
    check_on_device(lambda xs: scan(lambda n, x: (n + halve(x)[1], halve(x)[0]), np.int64(0), xs), normal(3, 4) + 5)


@pytest.mark.parametrize("length", [40, 41])
def test_long_loops_are_cut_into_slices(cuda, monkeypatch, length):
    """Between them Ctrl-C can arrive."""
    monkeypatch.setattr(program, "UNBROKEN_SECONDS", 3e-5)
    monkeypatch.setattr(program, "_SLICE_SECONDS", 1.9e-5)
    check_on_device(decay, normal(4), normal(length, 4))
    check_on_device(halve, np.full(4, 1e4))


@counts_calls
def test_an_endless_loop_can_be_interrupted(cuda, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    compiled, x = strict(halve), to_device(np.full(4, np.inf), cuda)
    monkeypatch.setattr(program, "_SLICE_SECONDS", 1e-4)
    compiled(to_device(np.ones(4), cuda))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "download", interrupt)
        compiled(x)
    check_on_device(halve, np.full(4, 9.0), compiled=compiled)


@counts_calls
@pytest.mark.parametrize(
    ("function", "args", "waits"),
    [
        (decay, (normal(4), normal(130, 4)), 0),
        (gated, (normal(40), normal(5, 40), np.ones(5, bool)), 0),
        (halve, (np.full(4, 1e9),), 1),
    ],
)
def test_the_host_launches_a_loop_once(cuda, emulator, function, args, waits):
    compiled, args = strict(function), to_device(args, cuda)
    compiled(*args)
    calls = calls_during(emulator, compiled, *args)
    assert total(calls, LAUNCHES) <= 1 + 2 * waits and total(calls, WAITS) == waits


@pytest.mark.parametrize("is_sliced", [False, True])
def test_the_count_and_the_strides_of_a_loop_change(cuda, monkeypatch, is_sliced):
    if is_sliced:
        monkeypatch.setattr(program, "UNBROKEN_SECONDS", 3e-5)
        monkeypatch.setattr(program, "_SLICE_SECONDS", 1.9e-5)
    compiled = strict(decay)
    for length, width in (20, 5), (21, 7), (70, 9), (3, 13), (32, 11), (21, 7):
        check_on_device(decay, normal(width), normal(length, width), compiled=compiled)
    assert compiled.cache_info().misses == 2
