"""Faults that array compilers are known for. Each must compile, and give what NumPy gives."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, in_numpy, normal, strict

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.25, -6.0])
SMALLEST = np.iinfo(np.int64).min
FACTOR = 3.0


def holed():
    x = normal(4, 21)
    x[0, 0], x[1, 10], x[2, 20], x[3] = np.nan, np.nan, np.nan, -np.inf
    return x


def pooled(x):
    wide = np.pad(x, 1, constant_values=-np.inf)
    return np.max([wide[i : i + 3 : 2, j : j + 6 : 2] for i in range(3) for j in range(3)], axis=0)


def shifted_onto_itself(line, square):
    line[3:] -= line[:-3]
    line[...] = line[::-1]
    square += square.T


def written_through_views(x):
    earlier, last_row, column = x - 1, x[-1], x.T[2]
    column *= 50
    x.ravel()[1::4] = 7
    return earlier, last_row * 2


EXACT = {
    "false identities": (lambda x: (0.0 * x + 2, x - x, x / x, x != x), SPECIAL),
    "every rounding": (
        lambda a, b: (a * a - b * b, a + 2.0**60 - 2.0**60, a.astype("f4").astype("f8"), a * (1 + 2.0**-52)),
        normal(33),
        normal(33),
    ),
    "NaN in extremes": (lambda x: (x.max(1), x.min(1), x.argmax(1), np.maximum(x, 1), np.maximum(1, x)), holed()),
    "division and rounding": (
        lambda x, d: (x // d, x % d, np.rint(x), np.trunc(x)),
        np.array([0.7, 1.0, -0.5, 4.5, -5.5, 3.0, -2.0]),
        np.array([0.1, 0.2, 3.0, -0.3, 0.55, 0.06, np.inf]),
    ),
    "integer division": (
        lambda a, b: (a // b, a % b),
        np.array([11, 11, -11, -11, 5, 0, SMALLEST]),
        np.array([3, -3, 3, -3, 0, 0, -1]),
    ),
    "narrow integers wrap": (
        lambda a, b: ((a + b) // 3, (a - b) * 0.25, 2.0 - -a, a + b < b),
        np.array([200, 1, 128, 0], np.uint8),
        np.array([100, 7, 128, 255], np.uint8),
    ),
    "empty and 0-d": (
        lambda e, s: (e + s, e.sum(0), e.prod(0), e.sum(1), e.T @ e, s * s, s.sum()),
        np.empty((0, 2)),
        np.array(-2.5),
    ),
    "padded pooling": (pooled, -1 - normal(3, 6) ** 2),
    "overlapping stores": (shifted_onto_itself, normal(45), normal(6, 6)),
    "stores through views": (written_through_views, normal(4, 3)),
}
CLOSE = {
    "cube roots": (np.cbrt, np.array([-64.0, -0.3, 0.0, 5.0])),
    "promotion": (
        lambda f, i, b: (f / 3.0, f**3, np.float64(2) * f, i + f, i / 4, i - 1, i.sum(), i.mean(), b + b, b.sum()),
        normal(3, dtype=np.float32),
        np.array([4, -9, 6], np.int32),
        np.array([False, True, True]),
    ),
    "a long float32 sum": (lambda x: (x.sum(), np.mean(x * x)), np.full(2_500_000, 0.3, np.float32)),
    "windows wider than the data": (
        lambda x, taps: (np.convolve(x, taps, "same"), np.pad(x, (5, 2), "reflect")),
        normal(3),
        normal(5),
    ),
}


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_results_are_numpys(name):
    function, *args = copy.deepcopy((EXACT | CLOSE)[name])
    compiled = strict(function)
    for _ in range(2):
        check(function, *args, compiled=compiled, exact=name in EXACT)


def test_variance_survives_a_large_mean():
    x = (normal(3, 80) + 30_000).astype(np.float32)
    for got, want in zip(strict(lambda x: (x.var(1), x.std()))(x), (x.var(1, float), x.std(dtype=float))):
        np.testing.assert_allclose(got, want, rtol=2e-3)


def test_equal_scalars_are_not_confused():
    def zeros(x, zero):
        return 1 / (x * zero), 1 / (x * 0.0), 1 / (x * -0.0), 1 / (0.0 + -(x - x))

    for function, x, scalars in (
        (zeros, np.array([2.0, -5.0]), (-0.0, 0.0, -0.0)),
        (lambda x, one: x + one, np.array([False, True]), (True, 1, 1.0, True)),
    ):
        compiled = strict(function)
        for scalar in scalars:
            check(function, x, scalar, compiled=compiled, exact=True)


def test_layouts_are_not_confused():
    def function(x):
        return x[-1:] - x * 3, x.reshape(-1)[2:5] * 2, x.sum(0)

    compiled, base = strict(function), normal(4, 6)
    swapped = base[:2, :3].astype(base.dtype.newbyteorder())
    for x in (base[:2, :3].copy(), base[::-2, ::-2], np.broadcast_to(base[0, :3], (2, 3))):
        assert_same(compiled(x), function(x))
    compiled = strict(lambda x: x * 5 + 1)
    for x in (base[:2, :3].copy(), swapped):
        assert_same(compiled(x), x * 5 + 1)
    masked = np.ma.masked_less(base[:2, :3].copy(), 0)
    assert compiled(masked).tolist() == (masked * 5 + 1).tolist()


def test_arguments_that_share_memory(device):
    def function(a, b):
        a -= 4
        return a * b

    compiled = strict(function, device)
    for pick in (lambda m: (m[:4], m[5:]), lambda m: (m[:4],) * 2, lambda m: (m[:4], m[2:6])):
        ours, theirs = normal(9), normal(9)
        assert_same((compiled(*pick(ours)), ours), (function(*pick(theirs)), theirs))


def test_results_share_no_memory():
    compiled, x = strict(lambda x: (x * 1.0, x - 3, x - 3)), normal(5)
    arrays = [x, *compiled(x), *compiled(x)]
    assert not any(np.shares_memory(a, b) for place, a in enumerate(arrays) for b in arrays[:place])


def test_captured_state_is_current(monkeypatch):
    table = normal(3)

    def function(x):
        return FACTOR * x - 2 * table

    compiled = strict(function)
    check(function, normal(3), compiled=compiled)
    monkeypatch.setitem(globals(), "FACTOR", -0.5)
    table[2] = 100
    check(function, normal(3), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_draws_follow_the_seed_even_when_guards_fail():
    def function(x):
        noise = np.random.rand(3)
        return x + noise if noise[0] > 0.5 else x - np.random.rand(3)

    def stream(function):
        np.random.seed(5)
        return [function(np.ones(3)) for _ in range(8)], np.random.rand()

    state = np.random.get_state()
    try:
        assert_same(stream(compiled := strict(function)), stream(function), exact=True)
    finally:
        np.random.set_state(state)
    assert compiled.cache_info().misses == 2


def test_changing_floats_and_long_loops_cost_no_more_kernels():
    def relaxed(x, target, rate, steps):
        for _ in range(steps):
            x = x * 0.99 + target * rate
        return x

    compiled = strict(relaxed)
    for turn in range(50):
        check(relaxed, normal(4), normal(4, seed=1), 0.97**turn, 1200, compiled=compiled, exact=True)
    _, misses, *kernels = compiled.cache_info()
    assert misses == 1
    assert sum(kernels) <= 6


def test_numpys_errors_are_kept():
    compiled = strict(lambda table, rows: table[rows] + 1)
    assert_same(compiled(np.arange(4.0), np.array([-4, 3])), np.array([1.0, 4.0]))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        compiled(np.arange(4.0), np.array([0, 4]))
    with pytest.raises(ValueError, match="read-only"):
        strict(lambda x: x.__iadd__(1))(locked := np.frombuffer(bytes(16)))
    assert not locked.any()


def spread(x):
    deviations = x - x.mean()
    return deviations / deviations.max() if x[0] > 0 else deviations


def test_threads_may_race_through_the_first_call():
    compiled, gate = strict(spread), threading.Barrier(4)

    def work(seed):
        gate.wait(60)
        for turn in range(6):
            check(spread, normal(50_000, seed=10 * seed + turn), compiled=compiled)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert compiled.cache_info().misses == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_and_copies_of_a_function_that_has_run():
    compiled, x = strict(spread), normal(300_000)
    check(spread, x, compiled=compiled)
    child = multiprocessing.get_context("fork").Process(target=lambda: check(spread, x * 2, compiled=compiled))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    for function in (compiled, pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled)):
        check(spread, x, compiled=function)


def overwritten(x):
    y = x * 3
    squares = (y * y).sum()
    y[0] = 1
    y[1:] *= x[:2]
    return squares + y.sum()


GRADIENTS = {
    "repeated indices": (lambda x: (x[[1, 1, -2, 0]] * [1.0, 2, 4, 8]).sum(), [5.0, 6, 7], [8, 7, 0]),
    "broadcasting": (lambda x: (x + np.ones((4, 2))).sum(), [[0.0, 1]], [[4, 4]]),
    "the branch not taken": (lambda x: np.where(x > 2, np.log(x), -x).sum(), [-1.0, 0, 4], [-1, -1, 0.25]),
    "powers of zero": (lambda x: (x ** np.arange(4.0)).sum(), [0.0] * 4, [0, 1, 0, 0]),
    "a norm at zero": (lambda x: np.linalg.norm(x) ** 2 - x.sum(), [0.0, 0], [-1, -1]),
    "tied maxima": (lambda x: x.max(1).sum(), [[3.0, 3], [1, 2]], [[0.5, 0.5], [0, 1]]),
    "a maximum with itself": (lambda x: np.maximum(x, x).sum(), [1.0, -2], [1, 1]),
    "a third derivative": (tracejit.grad(tracejit.grad(lambda t: np.exp(3 * t))), 0.0, 27),
    "an inner closure": (lambda a: a * tracejit.grad(lambda b: a * b**3)(a), 2.0, 96),
    "assignment": (overwritten, [1.0, 2, 4], [18 + 6, 36 + 3 + 12, 72 + 6]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    function, x, expected = GRADIENTS[name]
    np.testing.assert_allclose(in_numpy(tracejit.grad(function), np.array(x)), expected, rtol=1e-12)
