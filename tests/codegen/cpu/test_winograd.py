"""Convolutions that are large enough to be done in fewer multiplications. GEOMETRIES sets how many are drawn."""

import itertools
import os
import random

import numpy as np
import pytest

import tracejit
from tests import references
from tests.support import interpreting, normal, run_python
from tracejit import nn, vjp
from tracejit.codegen.cpu import templates, toom_cook

TOLERANCE = 2e-5  # of the largest result


@pytest.fixture
def schemes(monkeypatch, tmp_path):
    """What was chosen for each product compiled, as (outputs, taps) for each window."""
    chosen, choose = [], templates.choose_scheme

    def recording(*arguments):
        scheme = choose(*arguments)
        chosen.append(scheme and [window.algorithm[:2] for window in scheme.windows])
        return scheme

    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(templates, "choose_scheme", recording)
    return chosen


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    assert np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max()


def test_every_algorithm_correlates():
    for outputs, taps in itertools.product(range(2, toom_cook.MOST_POINTS), repeat=2):
        if outputs + taps - 1 <= toom_cook.MOST_POINTS:
            algorithm = toom_cook.algorithm(outputs, taps)
            left, right, result = (second @ first for first, second in algorithm[2:5])
            x, w = normal(algorithm.points), normal(taps, seed=1)
            np.testing.assert_allclose(result @ ((left @ x) * (right @ w)), np.correlate(x, w), atol=1e-12)


def three_ways(name, x, w, options):
    """The operator and both of its gradients, against the interpreter in float64."""

    def both_ways(x, w, cotangent):
        y, pullback = vjp(lambda x, w: getattr(nn, name)(np.maximum(x, -1), w, **options), x, w)
        return nn.leaky_relu(y), *pullback(cotangent)

    with interpreting():
        cotangent = normal(*getattr(nn, name)(x, w, **options).shape, dtype=np.float32, seed=1)
        expected = tracejit.compile(both_ways, strict=True)(*[a.astype(float) for a in (x, w, cotangent)])
    for actual, wanted in zip(tracejit.compile(both_ways, strict=True)(x, w, cotangent), expected):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("name", "x", "w", "options"),
    [
        ("conv", (2, 37, 23, 18), (50, 37, 3, 3), {"padding": 1}),
        ("conv", (9, 150, 14, 13), (40, 150, 3, 3), {"padding": ((0, 2), (1, 0))}),
        ("conv", (2, 48, 17, 19), (64, 48, 1, 7), {"padding": "same"}),
        ("conv", (2, 64, 20, 20), (80, 32, 5, 5), {"groups": 2}),
        ("conv", (4, 48, 26, 25), (96, 48, 4, 4), {"stride": 2, "padding": 1}),
        ("conv_transpose", (4, 96, 13, 12), (96, 48, 6, 6), {"stride": 2}),
        ("conv", (3, 32, 500), (48, 32, 5), {}),
        ("conv", (1, 32, 9, 10, 11), (32, 32, 3, 3, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_all_three_modes_take_the_short_cut(schemes, name, x, w, options):
    three_ways(name, normal(*x, dtype=np.float32), normal(*w, dtype=np.float32), options)
    assert len(schemes) == 3 and all(schemes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GEOMETRIES", 12))))
def test_random_geometries(seed):
    rng = random.Random(seed)
    rank, name = rng.choice([1, 2, 2, 2, 3]), rng.choice(["conv", "conv", "conv_transpose"])
    sizes = [rng.choice([1, 2, 3, 3, 3, 4, 5, 7, 11][: 12 - 2 * rank + (rank < 3)]) for _ in range(rank)]
    groups, inputs, outputs = rng.choice([1, 1, 1, 2]), rng.choice([8, 19, 32, 75, 140]), rng.choice([9, 24, 50, 96])
    strides, dilations = ([rng.choice([1] * ones + [2]) for _ in sizes] for ones in (3, 8))
    longest = {1: 400, 2: 24, 3: 6}[rank]
    sides = [(size - 1) * gap + rng.randint(1, longest) for size, gap in zip(sizes, dilations)]
    padding = [(rng.randrange(size), rng.randrange(size)) for size in sizes]
    x = normal(rng.choice([1, 2, 3, 9]), groups * inputs, *sides, dtype=np.float32)
    if rng.random() < 0.5:
        x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
    channels = (groups * outputs, inputs) if name == "conv" else (groups * inputs, outputs)
    options = {"stride": strides, "dilation": dilations, "padding": padding, "groups": groups}
    three_ways(name, x, normal(*channels, *sizes, dtype=np.float32), options)


X, W = normal(1, 70, 21, 22, dtype=np.float32), normal(45, 70, 3, 3, dtype=np.float32)


def test_frozen_weights_and_stale_scratch_memory(schemes):
    """What an earlier call left beyond a ragged tile must not reach the next one's results."""
    w = tracejit.freeze(W)
    convolve = tracejit.compile(lambda x: nn.conv(x, w, padding=1), strict=True)
    assert np.isnan(convolve(np.full_like(X, np.nan))).all()
    assert_close(convolve(X), references.conv(X.astype(float), W, padding=1))
    assert all(schemes)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, "highest"), (np.float64, "default")])
def test_exact_convolutions_keep_an_infinity_to_its_windows(schemes, dtype, precision):
    x, w = X.astype(dtype), np.abs(W).astype(dtype)
    x[0, 0, 9, 9] = np.inf
    y = tracejit.compile(lambda x, w: nn.conv(x, w), strict=True, precision=precision)(x, w)
    assert np.isposinf(y[..., 7:10, 7:10]).all() and np.count_nonzero(~np.isfinite(y)) == 9 * len(w)
    assert schemes == [None]


def test_threads_do_not_change_the_bits():
    code = """
import hashlib, numpy as np, tracejit
from tests.support import normal
x, w = normal(3, 70, 29, 30, dtype=np.float32), normal(45, 70, 3, 3, dtype=np.float32)
differentiate = tracejit.grad(lambda x, w: np.square(tracejit.nn.conv(x, w)).sum(), (0, 1))
uneven = x * np.exp(2 * normal(3, 1, 29, 30, dtype=np.float32))  # many results are near the guard's limit
uneven[..., -1] *= 30
faint = w * np.where(np.arange(45) == 20, 1e-33, 1).astype(np.float32)[:, None, None, None]  # one unsafe panel
gradients = *differentiate(x, w), *differentiate(uneven, w), *differentiate(x, faint)
print(hashlib.sha256(b"".join(gradient.tobytes() for gradient in gradients)).hexdigest())
"""
    assert len({run_python(code, TRACEJIT_NUM_THREADS=threads).stdout for threads in (1, 3, 16)}) == 1
