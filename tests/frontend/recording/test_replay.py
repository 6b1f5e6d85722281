"""What a trace puts off, takes back or does on copies must still come out as it would in NumPy, or be refused."""

import contextlib
import logging
import math
import random
import warnings
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.linalg import blas

import tracejit
from tests.frontend.effects.test_draws import check_draws
from tests.support import assert_same, check, interpreting, normal, run_python, strict
from tracejit.frontend.library import generators


def test_a_bare_except_that_meets_bad_data_first_does_not_shape_the_trace():
    def sign_at(x, positions):
        try:
            return 1 if x[positions][0] > 0 else 2
        except:  # noqa: E722
            return -1

    compiled = strict(sign_at)
    with interpreting():
        for position in (7, 0, 1, 9):
            check(sign_at, np.array([1.0, -1.0]), np.array([position]), compiled=compiled)


def is_true(answer):
    return answer is True


@pytest.mark.parametrize("function", [lambda x: math.isnan(x[0]) is False, lambda x: is_true(float(x[0]) > 0)])
def test_a_boolean_may_be_compared_by_identity(function):
    compiled = strict(function)
    with interpreting():
        for x in (1.0, np.nan, -1.0):
            check(function, np.array([x]), compiled=compiled)


def test_a_routine_that_overwrites_is_known_even_if_it_first_changes_nothing():
    def updated(x, y):
        before = y.copy()
        blas.daxpy(x, y)
        return before

    compiled = strict(updated)
    for x in (np.zeros(3), np.ones(3)):
        check(updated, x, normal(3), compiled=compiled)


def test_a_nan_may_change_the_dtype_of_a_quantile():
    def quartiles(x):
        return np.nanquantile(x, [0.25, 0.75]), np.quantile(x, np.float64(0.5))

    compiled = strict(quartiles)
    with interpreting(), warnings.catch_warnings(action="ignore"):
        for x in ([1, 2], [np.nan, np.nan], [1, np.nan]):
            check(quartiles, np.array(x, np.float32), compiled=compiled)


def test_text_in_a_printed_list_is_escaped(capsys):
    def show(x):
        print([f"{x}", x[0, 0]], f"{x}")

    show(normal(2, 2))
    expected = capsys.readouterr().out
    strict(show)(normal(2, 2))
    assert capsys.readouterr().out == expected


def test_converting_a_swapped_array_makes_a_copy():
    def converted(x):
        x.astype(float, copy=False)[:] = 0
        return x + 1

    with interpreting():
        assert_same(strict(converted)(normal(3).astype(">f8")), normal(3) + 1)


def logs_an_object(x):
    logging.getLogger("tracejit.tests").error("%s", SimpleNamespace(x=x))
    x += 1


def writes_to_what_it_may_pick(x):
    others = [x * 2 for _ in range(9)]
    picked = random.choice([*others, x])
    x += 1
    return picked


REFUSED = {
    "a logged object": logs_an_object,
    "an array that a step may return": writes_to_what_it_may_pick,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_replayed_is_refused(name):
    random.seed(0)
    with pytest.raises(tracejit.TraceError):
        strict(REFUSED[name])(normal(3))


@pytest.mark.filterwarnings("error")
def test_ignored_warnings_stay_ignored(device):
    def median_of_large(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("unheard", stacklevel=1)
            return np.nanmedian(np.where(x > 1, x, np.nan))

    compiled = strict(median_of_large, device)
    for x in ([2.0, 3.0], [0.0, 1.0]):
        check(median_of_large, np.array(x), compiled=compiled)


def test_what_is_picked_from_a_list_is_the_object_itself():
    def grow(bins, rng):
        random.choice(bins).append(1)
        for chosen in random.sample(bins, 2):
            chosen.append(2)
        return random.choice([np.sin, np.cos])(1.0)

    with interpreting():
        check_draws(grow, lambda call: [[[], [0], [0, 0]]])


def test_a_fixed_seed_shuffles_any_list():
    def shuffled(x, rng):
        items = [np.ones(2) * 1, np.ones(2) * 2, "three", np.ones(2) * 4, None]
        default_rng(0).shuffle(items)
        return items

    with interpreting():
        check_draws(shuffled)


def reseeded():
    np.random.seed()
    return np.random.rand()


@pytest.mark.parametrize("draw", [lambda: default_rng().random(), lambda: random.Random().random(), reseeded])
def test_a_branch_does_not_bias_unseeded_draws(draw):
    generators.entropy().bit_generator.state = default_rng(0).bit_generator.state
    compiled = strict(lambda: (True, u) if (u := draw()) < 0.2 else (False, u))
    with interpreting():
        results = [compiled() for _ in range(500)]
    assert all(is_small == (u < 0.2) for is_small, u in results)
    assert len({u for _, u in results}) == 500
    assert 75 < sum(is_small for is_small, _ in results) < 125


def test_unseeded_draws_differ_after_a_fork():
    code = """
import os, numpy as np, tracejit
draw = tracejit.compile(lambda: np.random.default_rng().random(), strict=True)
draw()
if child := os.fork():
    os.waitpid(child, 0)
print(draw(), flush=True)
"""
    assert len(set(run_python(code).stdout.split())) == 2


def test_a_call_that_raises_keeps_its_draws():
    def picky(rng):
        if (u := rng.random()) < 0.6:
            raise ValueError("too small")
        return u

    def accepted(function):
        rng, found = default_rng(0), []
        for _ in range(12):
            with contextlib.suppress(ValueError):
                found.append(function(rng))
        return found, rng.random()

    with interpreting():
        assert accepted(strict(picky)) == accepted(picky)


def test_a_size_that_a_guard_has_ruled_out_is_never_drawn(device):
    def sample(x, rng):
        return rng.permutation(int(x[0])) if x[0] < 10 else None

    compiled, rng = strict(sample, device), default_rng(0)
    compiled(np.array([3.0]), rng)
    before, drawn = rng.bit_generator.state, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generators, "set_state", lambda generator, _: drawn.append(generator.bit_generator.state))
        assert compiled(np.array([1000.0]), rng) is None
    assert drawn == [before]


def test_the_bits_of_a_float_can_be_read():
    check(lambda x: (x.view(np.int64) >> 52, (x.view(np.uint64) ^ np.uint64(1 << 63)).view(float)), normal(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.frombuffer(x.tobytes()).sum(),
        lambda x: float(Fraction(x[0])),
        lambda x: x.view(np.int64).view(float).sum(),
        lambda x: float(str(x[0])),
    ],
)
def test_a_derivative_is_never_lost_in_bits_or_text(function):
    with pytest.raises(tracejit.TraceError):
        tracejit.grad(function)(normal(2))


def test_a_derivative_passes_through_python_floats():
    gradient = tracejit.grad(lambda x: float(x[0]) ** 2 + x[1].item() * 3 + sum(x.tolist()))
    assert_same(gradient(np.array([1.5, 2.0])), np.array([4.0, 4.0]))
