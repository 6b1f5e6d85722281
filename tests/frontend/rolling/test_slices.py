"""Slices that move or grow keep a loop rolled, and mean what they do in NumPy."""

import itertools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit.jit import building


@contextmanager
def recordings():
    made, trace = [], building.trace
    with mock.patch.object(building, "trace", lambda *args: made.append(trace(*args)) or made[-1]):
        yield made


def check_rolled(function, *args, **options):
    with recordings() as made:
        check(function, *args, looseness=16, **options)
    assert [each.unrolled for each in made if each.unrolled or not each.rolled] == []
    return made


def medians(x, a):
    out = np.zeros_like(x)
    for i in range(3, len(x) - 3):
        out[i] = np.median(x[i - 3 : i + 4]) + x[i + 3 : i - 3 : -2][1]
    return out


def window_is_a_view(x, a):
    for i in range(len(x) - 3):
        window = x[i : i + 4]
        x[i + 1] += 1
        window[::-1][:2] *= window[1]
        window[[0, 2]] += a[i, i : i + 2]
        a[i : i + 2, i + 1 : i + 4].T[1] = window[2:]
        x[i : i + 4] /= np.abs(window).max()


def trailing_means(x, a):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = x[max(0, i - 4) : i + 1].mean() + x[i : min(i + 3, len(x))].std() + max(x[: i + 1])
    return out


def ragged_batches(x, a):
    rows, w = np.concatenate([a, a, a[:9] * 2]), x.copy()
    out = np.zeros(len(rows))
    for start in range(0, len(rows), 3):
        batch = rows[start : start + 3]
        errors = np.tanh(batch @ w) - 1
        w -= 0.01 * batch.T @ errors / len(batch)
        out[start : start + 3] = errors * batch.shape[0]
    return w, out


def substitution(x, a):
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = x[i] - a[i, :i] @ y[:i] / 8
    for i in range(len(x) - 1, -1, -1):
        y[i] -= np.dot(a[i, i + 1 :], y[i + 1 :]) / 8
    return y


def elimination(x, a):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot], k:] = a[[pivot, k], k:]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def reflections(x, a):
    for k in range(len(a) - 1):
        v = a[k:, k].copy()
        v[0] += np.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        a[k:, k:] -= 2 * v[:, None] * (v @ a[k:, k:])


def sparse_rows(x, a):
    data, columns = a.ravel(), (a.ravel() * 99).astype(np.int32) % (2 * len(x)) - len(x)
    starts = np.cumsum((x * 9).astype(np.int32) % 4 * (x > -1) ** 2 * 5 // 4)
    out = np.zeros((len(x) - 1, 2))
    for r in range(len(out)):
        own = slice(starts[r], starts[r + 1])
        out[r] = data[starts[r] : starts[r + 1]].sum(), (data[own] * x[columns[own]]).sum()
    return out


def overlapping(x, a):
    for i in range(1, len(x)):
        x[1 : i + 1] = x[:i]
        x[:i] += x[i - 1 :: -1] / 2
        a[:i, i] = a[i, :i]
        a[i, i:].fill(i)


def loops_over_slices(x, a):
    total = 0.0
    for i in range(len(x)):
        part = x[i:] * 2
        for j, item in enumerate(x[:i]):
            total += item * j
        for j in range(part.size):
            total += part[j] - part[-1]
        if len(part) > 1:
            total += (part[1:] - part[:-1]).max()
    return total


def along_axes(x, a):
    out = np.zeros_like(a)
    for i in range(1, len(a)):
        corner = a[:i, i:]
        out[:i, 0] += corner.sum(1) + corner.argmin(axis=1) + np.cumsum(x[:i])
        out[1, i:] += np.where(corner > 0, corner, x[i:]).mean(axis=0) + corner.var()
        out[2] += a[:i].min(axis=0) + np.count_nonzero(corner < 0) + (corner > 2).any()
        out[:i, :i] += corner @ corner.T
    return out


def padding_is_ignored(x, a):
    y, powers = np.full_like(x, np.nan), np.arange(len(x))[::-1] - 1
    for i in range(len(x)):
        y[i] = x[i] + (y[:i] * np.log(np.abs(y[:i]))).sum() / 99 + (1 ** powers[:i]).sum()
    return y


def places_from_the_data(x, a):
    places, out, best = (np.abs(x) * 99).astype(np.int32) % (len(x) - 3), np.zeros((len(x), 3)), x[:3].copy()
    for i in range(len(x)):
        p = places[i]
        out[i] = np.sort(x[p : p + 3]) + x[p : p + 3] * best
        best = x[p : p + 3] / 2
    return out, best


PROGRAMS = [
    medians,
    window_is_a_view,
    trailing_means,
    ragged_batches,
    substitution,
    elimination,
    reflections,
    sparse_rows,
    overlapping,
    loops_over_slices,
    along_axes,
    padding_is_ignored,
    places_from_the_data,
]


def inputs(n):
    return normal(n), normal(n, n)


@pytest.mark.parametrize("function", PROGRAMS)
def test_programs_stay_rolled_at_constant_and_symbolic_sizes(function):
    compiled = strict(function)
    with interpreting():
        for n in 20, 19:
            check_rolled(function, *inputs(n), compiled=compiled)


@pytest.mark.parametrize("function", PROGRAMS)
def test_compiled_programs(function):
    check_rolled(function, *inputs(20))


def test_on_the_gpu(cuda):
    check_rolled(elimination, *inputs(13), device=cuda)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_bounds_are_clamped_as_in_python(step):
    def function(x, bounds):
        out = np.zeros((len(bounds), len(x) + 3))
        for k in range(len(bounds)):
            i, j = bounds[k]
            out[k, :-3][i:j:step] = x[i:j:step].cumsum()
            out[k, -3:] = len(x[i:j:step]), x[i::step][1:j].sum(), x[:j:step][::-1][:2].sum()
        return out

    bounds = np.array([*itertools.product([-(2**63), *range(-7, 8), 2**63 - 1], repeat=2)])
    check_rolled(function, normal(5), bounds)


def test_a_width_that_changes_is_traced_twice():
    def function(x, w):
        out = np.zeros(len(x) - w + 1)
        for i in range(len(out)):
            out[i] = x[i : i + w] @ np.arange(w)
        return out

    compiled = strict(function)
    with interpreting():
        assert sum(len(check_rolled(function, normal(30), w, compiled=compiled)) for w in (3, 4, 7, 5)) == 2


def stretched(x):
    for i in range(len(x)):
        x[:i] += x[i : i + 1 + (i == 1)][: 1 + (i > 20)]


def sorted_prefixes(x):
    for i in range(len(x)):
        x[:i] = np.sort(x[:i]) + 1


def sorted_to_the_end(x):
    for i in range(len(x)):
        window = x[i : i + 3]
        if i < 5:
            x[0] += np.sort(window)[0]
        x[1] += window.sum()


@pytest.mark.parametrize("function", [stretched, sorted_prefixes, sorted_to_the_end])
def test_what_needs_a_shape_unrolls_the_loop(function):
    with interpreting(), recordings() as made:
        check(function, normal(13))
    assert made[-1].unrolled


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda x, i: x[:i].max(), ValueError),
        (lambda x, i: x[i + 1 :].argmin(), ValueError),
        (lambda x, i: x[:i] @ x[i:], ValueError),
        (lambda x, i: (x[i : i + 3] * x[:3]).sum(), ValueError),
        (lambda x, i: x[i:][3], IndexError),
        (lambda x, i: x[np.arange(15)[: i + 2]].sum(), IndexError),
    ],
)
def test_errors_are_numpys(body, error):
    def function(x):
        total = 0.0
        for i in range(len(x)):
            total += body(x, i)
        return total

    with interpreting(), pytest.raises(error):
        strict(function)(normal(13))


def test_derivatives_and_vmap():
    def loss(x, scale):
        y = x.copy()
        for i in range(1, len(x)):
            y[i:] += np.log(y[:i] ** 2 * scale).mean() * np.sqrt(x[i:] ** 2 + 1) / 9
        return y.sum()

    x, change = normal(13), normal(13, seed=1)
    expected = in_numpy(loss, x + 1e-30j * change, 2 + 1e-30j).imag * 1e30
    by_x, by_scale = tracejit.grad(loss, (0, 1))(x, 2.0)
    assert by_x @ change + by_scale == pytest.approx(expected, rel=1e-9)
    with interpreting():
        assert_same(
            tracejit.vmap(loss, (0, None))(normal(2, 13), 2.0),
            np.array([loss(x, 2.0) for x in normal(2, 13)]),
            looseness=64,
        )


def test_two_mapped_bounds_with_the_same_first_value_are_told_apart():
    def function(x, i, j):
        return x[i:j].sum()

    x, bounds = normal(6), [np.array([1, 0, 2]), np.array([1, 4, 6])]
    with interpreting():
        assert_same(strict(tracejit.vmap(function, (None, 0, 0)))(x, *bounds), np.array([0, x[:4].sum(), x[2:].sum()]))
