"""Gradients through assignment and loops: their values, their cost, and the zeros that must stay zero."""

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, normal, strict, unrolling
from tracejit.ir import ops
from tracejit.passes import order


def slope(function, x, direction):
    return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6


def assert_gradient(gradient, function, x):
    for seed in (1, 2):
        direction = normal(*x.shape, seed=seed)
        np.testing.assert_allclose(np.vdot(gradient, direction), slope(function, x, direction), 1e-6, 1e-7)


def random_edits(seed):
    """Reads and writes of a few regions, so that they often coincide or overlap."""
    rng = np.random.default_rng(seed)
    regions = [np.s_[1, :3], np.s_[1, 1:], np.s_[:3, 1], np.s_[2, :0:-1], np.s_[3, [0, 2, 0]], np.s_[[0, 1, 3], 2]]
    steps = [(int(rng.integers(8)), *[regions[k] for k in rng.integers(6, size=2)]) for _ in range(10)]

    def edits(x):
        a, total, earlier = x.copy(), 0.0, x
        for kind, target, source in steps:
            if kind == 0:
                a[target] = 0.5
            elif kind == 1:
                a[target] += np.sin(a[source])
            elif kind == 2:
                a[target] = a[source] * x[target]
            elif kind == 3:
                a.T[target] = np.tanh(a.T[target] + earlier[source])
            elif kind == 4:
                a.ravel()[4:7] *= np.cos(a.reshape(2, 8)[0, 5:])
            elif kind == 5:
                earlier = a.copy()
            elif kind == 6:
                total = total + np.sin(a[source]).sum() + a[:, [1, 1]].prod(axis=1)[0]
            else:
                a[1:] = a[:-1] - 0.5 * a[1:]
        return total + np.sin(a + np.arange(4)).sum() + earlier[0, 0]

    return edits


def test_random_reads_and_writes():
    x = normal(4, 4)
    for seed in range(150):
        with interpreting():
            assert_gradient(tracejit.grad(random_edits(seed))(x), random_edits(seed), x)


def test_second_derivatives_of_reads_and_writes():
    x, direction = normal(4, 4), normal(4, 4, seed=3)
    for seed in range(15):
        with interpreting():
            first = tracejit.grad(random_edits(seed))
            second = tracejit.grad(lambda x, first=first: (first(x) * direction).sum())(x)
            np.testing.assert_allclose(second, slope(first, x, direction), 1e-5, 1e-7)


def recurrence(x):
    out = np.zeros_like(x)
    for i in range(1, len(x)):
        out[i] = np.tanh(out[i - 1] + x[i])
    return (out * out).sum()


def in_place(x):
    x = x.copy()
    for i in range(1, len(x)):
        x[i] += np.sin(x[i - 1])
    return x[-1].sum()


def through_other_shapes(x):
    return sum(np.sin(x.ravel()[3 * i] * x.T[[0, 0], i]).sum() for i in range(len(x)))


def at_computed_rows(x):
    rows, out = (abs(x[:, 0]) * 7).astype(int) % len(x), x.copy()
    for i in range(len(x)):
        out[rows[i]] = np.sin(out[rows[i - 1]])
    return out.sum()


def at_repeated_places(x):
    out = x.copy()
    for i in range(1, len(x)):
        out[[i, i - 1, i], [0, 1, 0]] = np.sin(out[i - 1, :3])
    return (out * out).sum()


def stacked(x):
    return np.sin(np.stack([row * row[0] for row in x])).sum()


@pytest.mark.parametrize(
    "loop", [recurrence, in_place, through_other_shapes, at_computed_rows, at_repeated_places, stacked]
)
@unrolling()
def test_the_backward_pass_of_a_loop_is_linear(loop, monkeypatch):
    cuts, cut = [], order.cut
    monkeypatch.setattr(order, "cut", lambda *args, **named: cuts.append(cut(*args, **named)) or cuts[-1])
    assert_gradient(tracejit.grad(loop)(normal(40, 5)), loop, normal(40, 5))
    tracejit.grad(loop).explain(normal(160, 5))
    # A scatter's result is its whole array, which it updates in place.
    steps = [[s for s in each.steps if not any(type(n.op) is ops.Scatter for n in s.nodes)] for each in cuts]
    short, long = (sum(np.prod(view.shape) for step in each for view in step.results) for each in steps)
    assert long < 6 * short  # four times the length: quadratic growth would give 16


MISSING = {
    "where": lambda w, x, known: np.where(known[:, None], np.tanh(x @ w) @ w.T, 0).sum(),
    "assignment": lambda w, x, known: cleared(x @ w, ~known).sum(),
    "subscript": lambda w, x, known: np.sin((x @ w + 1)[[0, 2, 3]]).sum(),
    "slice": lambda w, x, known: np.sin(np.dot(w.T, x.T)[:, 2:4]).sum(),
    "vector": lambda w, x, known: np.sum((x @ w[:, 0]) ** 2, where=known),
}


def cleared(array, rows):
    array[rows] = 0
    return array * array


@pytest.mark.parametrize("name", MISSING)
def test_rows_that_are_left_out_leak_no_nan_through_a_product(name, device):
    w, x, known = normal(3, 2), normal(5, 3), np.array([True, False, True, True, False])
    holed = x.copy()
    holed[1, 0], holed[4] = np.nan, np.inf
    gradient = strict(tracejit.grad(MISSING[name]), device)(w, holed, known)
    assert_gradient(gradient, lambda w: MISSING[name](w, x, known), w)


def test_a_nan_that_is_used_reaches_the_gradient():
    x = np.array([[1.0, np.nan], [2.0, 3.0]])
    with interpreting():
        gradient = tracejit.grad(lambda w: np.where(x[:, 0] < 2, x @ w, 0).sum())(np.ones(2))
    assert_same(gradient, x[0], exact=True)


def test_curvature_where_a_masked_residual_is_zero():
    x, known = normal(4, 2), np.array([True, True, False, True])

    def loss(w):
        return (np.where(known, x @ w, 0) ** 2).sum()

    with interpreting():
        row = tracejit.grad(lambda w: tracejit.grad(loss)(w)[0])(np.zeros(2))
    assert_same(row, 2 * (x[known].T @ x[known])[0])
