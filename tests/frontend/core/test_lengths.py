"""Sizes that come from the data, and library steps on sizes that change."""

import copy
import functools
import math

import numpy as np
import pytest
import scipy.signal

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn

SIZES = (20, 29, 37, 24, 43, 32)


def labels(x):
    return abs(x * len(x) / 2).astype(int)


def selections(x):
    table = np.outer(x, x)
    return (
        x[x > 0],
        np.concatenate([np.sort(x[x > 0])[::-1], x[x < 0], x]),
        np.nonzero(table > 0),
        table[x > 0].T @ x[x > 0],
    )


def steps_that_count(x):
    values, where, counts = np.unique(labels(x), return_inverse=True, return_counts=True)
    return values * counts, where, np.bincount(labels(x), x), np.repeat(x, labels(x))


def computed_bounds(x):
    count, cache = (x > 0).sum(), np.zeros(100)
    cache[count : count + len(x)] = x
    return cache[: count + len(x)], np.sort(x)[-count:], np.ones((count, 2)), np.arange(len(x[x > 0]))


def arithmetic_on_a_length(x):
    n = len(values := np.unique(labels(x)))
    return n, values.shape, values.sum() / n, 1 / n, math.log(n), np.float32(n), max(n, 3) % 2, values[n // 2]


def one_after_another(x):
    for _ in range(3):
        x = np.sort(x[x > x.min()]) * 2
    return x[x > 0]


def writes(x):
    x[0] = 5
    chosen = np.sort(x[x > 0])
    x[: len(chosen)] = chosen
    x[1:].sort()


def around_regions(x):
    mask = x > 0
    rows = tracejit.vmap(lambda row: np.percentile(np.sort(row[mask]), [10, 60]))(np.outer(x, x))
    return rows, tracejit.scan(lambda total, item: (total + item, total), x[0], x[mask])


def steps_of_known_shapes(x):
    n, spectrum = len(x), np.fft.rfft(x * np.hanning(len(x)))
    matrix, grid = np.outer(x, x) + np.eye(n), np.sort(x[1:])
    return (
        np.fft.irfft(spectrum, n),
        abs(spectrum) * np.fft.rfftfreq(n),
        np.linalg.solve(matrix, x),
        np.interp(x, grid, grid**2),
        np.partition(x, n // 2)[n // 2] + np.median(x),
        np.histogram(x, 6),
        scipy.signal.convolve(x, x[2:]),
    )


@pytest.mark.parametrize(
    "function",
    [
        selections,
        steps_that_count,
        computed_bounds,
        arithmetic_on_a_length,
        one_after_another,
        writes,
        around_regions,
        steps_of_known_shapes,
    ],
)
def test_the_second_trace_serves_every_length(function):
    compiled = strict(function)
    with interpreting():
        for size in SIZES:
            check(function, normal(size), compiled=compiled, looseness=64)
    assert compiled.cache_info().misses == 2


def through_a_selection(x):
    chosen = np.sort(np.log(x)[x > 0])
    return (chosen * np.arange(len(chosen))).sum() + np.median(x[x < 0]) + (np.repeat(x, labels(x)) ** 2).sum()


def through_steps(x):
    factor = np.linalg.cholesky(np.outer(x, x) + np.eye(len(x)))
    signal = np.fft.irfft(np.fft.rfft(x) ** 2, len(x))
    return factor.sum() + (signal**2).sum() + np.percentile(x, 30) + np.linalg.svdvals(np.stack([x, x * x])).sum()


@pytest.mark.parametrize("function", [through_a_selection, through_steps])
def test_a_gradient_is_that_of_constant_sizes(function):
    compiled = strict(tracejit.grad(function))
    with interpreting():
        for size in SIZES[:4]:
            assert_same(compiled(normal(size)), strict(tracejit.grad(function))(normal(size)), exact=True)
    assert compiled.cache_info().misses == 2


def test_ignored_labels_cost_no_trace():
    def loss(logits, targets):
        return nn.softmax_cross_entropy(logits[targets >= 0], targets[targets >= 0]).mean()

    compiled, logits = strict(tracejit.grad(loss)), normal(8, 3)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(3)[1]
    for ignored in (1, 2, 3):
        kept = np.arange(8) >= ignored
        assert_same(compiled(logits, np.where(kept, 1, -100)), shares * kept[:, None] / kept.sum())
    assert compiled.cache_info().misses == 1


def test_stages_hand_their_values_on(device):
    def function(x):
        return np.unique(x[x > 0]) * 2

    compiled = strict(function, device)
    for x in ([1, 1, 2, 0, 0], [1, 2, 2, 3, 0], [4, 3, 2, 1, 1], [0, 0, 0, 0, 7]):
        x = np.array(x)
        assert_same(np.asarray(compiled(tracejit.to_device(x, device))), function(x))
    assert compiled.cache_info().misses == 3


def stopping(x, positions, total, generator):
    total += generator.normal(size=total.shape)
    try:
        x = x[positions]
    except IndexError:
        x = -x
    chosen = np.sort(x[x > 0])
    noise = generator.random(len(chosen))
    total[0] = len(np.unique(chosen.astype(int)))
    return chosen + noise if len(chosen) > 3 else chosen * noise, generator.random()


def test_a_program_that_stops_between_stages_has_changed_nothing():
    compiled, ours = strict(stopping), [np.zeros(2), np.random.default_rng(0)]
    theirs = copy.deepcopy(ours)
    with interpreting():
        for positive, last in [(4, 7), (5, 7), (6, 7), (3, 7), (1, 7), (0, 7), (6, 8), (2, 7), (7, 7), (0, 7)]:
            x, positions = positive - np.arange(8.0), np.array([*range(7), last])
            assert_same(compiled(x, positions, *ours), stopping(x, positions, *theirs))
            assert_same(ours[0], theirs[0])
    assert compiled.cache_info().misses == 5  # the first, the long, the short, 1 and 0


def test_a_wrong_guess_at_a_shape_is_noticed():
    def function(x):
        return np.unique(x), np.linalg.svd(np.stack([x, x * x, x**3]), compute_uv=False)

    compiled = strict(function)
    with interpreting():
        for x in (
            normal(5),
            normal(6),
            normal(7),
            normal(2),
            np.array([1.0, 2, 2, 3]),
            np.array([4.0, 4, 5, 5, 5, 6, 7]),
        ):
            check(function, x, compiled=compiled, looseness=64)
    assert compiled.cache_info().misses == 4


def test_draws_take_their_sizes_on_each_call():
    def function(x, generator):
        return x + generator.normal(size=x.shape), generator.permutation(x), generator.choice(x, len(x) // 2)

    compiled, ours, theirs = strict(function), np.random.default_rng(0), np.random.default_rng(0)
    with interpreting():
        for size in SIZES:
            assert_same(compiled(normal(size), ours), function(normal(size), theirs))
    assert compiled.cache_info().misses == 2


def test_independent_lengths_share_a_stage_and_a_nan_is_followed_through_it():
    def function(x):
        roots = np.sqrt(x + 5)
        return np.concatenate([roots[roots < 2.2], roots[~(roots < 2.3)]])

    compiled = tracejit.compile(function, strict=True, debug_nans=True)
    with interpreting():
        for size in SIZES[:2]:
            check(function, normal(size), compiled=compiled)
        with pytest.raises(FloatingPointError, match="`sqrt` made a NaN"):
            compiled(np.append(normal(20), -6))
    assert "in 2 stages" in compiled.explain(normal(20)).summary()


@pytest.mark.parametrize("select", [np.unique, lambda x: np.sort(x[x > 0])])
def test_explain_names_the_line_that_pins_a_length(select):
    def total(x):
        chosen = select(x)
        return list(chosen)

    compiled, line = strict(total), total.__code__.co_firstlineno + 2
    with interpreting():
        for count in (3, 4, 5):
            check(total, x := (np.arange(9.0) - 8 + count).clip(0), compiled=compiled)
    report = " ".join(str(compiled.explain(x)).split())
    assert f"test_lengths.py:{line} return list(chosen) The program holds while the size from the data" in report


@functools.cache
def ramp(length):
    return np.arange(float(length))


def test_a_cached_function_takes_a_length():
    def weighted(x):
        return x[x > 0] * ramp(len(x[x > 0]))

    compiled = strict(weighted)
    with interpreting():
        for count in (3, 4, 5, 0, 3):
            check(weighted, np.arange(9.0) - 8 + count, compiled=compiled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(2), np.flatnonzero(np.tanh(x))),
        lambda x: (x.sum(), np.sort(x[x > x.mean()]), (x / x.sum()).std()),
        lambda x: (np.diff(x[x > 0]).std(), np.exp(x).sum(), np.diff(x[x < 0]).std()),
    ],
    ids=["beside the count", "in two stages", "between two counts"],
)
def test_sums_have_the_same_bits_in_stages_as_in_a_first_trace(function):
    staged, generator = strict(function), np.random.default_rng(0)
    for rows in 116, 120, 121, 122:
        x = generator.standard_normal((rows, 9, 4), np.float32)
        assert [y.tobytes() for y in staged(x)] == [y.tobytes() for y in strict(function)(x)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x * x).mean(), np.flatnonzero(np.round(x)), x[x > 0]),
        lambda x: (x[x > 0].sum(), x[x > 0].cumsum()),
        lambda x: np.convolve(x, np.ones(len(x) // 9 + 1, np.float32) / 3, "same"),
    ],
)
def test_a_first_call_has_the_bits_of_a_later_one(function):
    warm = strict(function)
    for n in 300, 330, 350:
        warm(normal(n, dtype=np.float32))
    for n in 50, 400:
        x = normal(n, dtype=np.float32, seed=1)
        assert_same(warm(x), strict(function)(x), exact=True)
