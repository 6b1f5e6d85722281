"""A zero cancels an infinite slope where a selection left that element out, and nowhere else."""

import numpy as np
import pytest
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

from tests.support import assert_same, in_numpy, interpreting, normal, strict
from tracejit import cond, grad, hessian, jacobian, jvp, nn, scan, vjp, vmap, while_loop

KEEP = np.array([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], bool)
PICKS = np.array([2, 0, 2])
POSITIVE = 1 + abs(normal(3, 4))


def assigned(x, keep, picks):
    x = x.copy()
    x[~keep] = 0
    x[0, :1] = 0
    return x


def in_a_loop(x, keep, picks):
    out = np.zeros(14)
    for n in range(14):
        out[n] = out[n - 1] / 2 + np.where(keep.ravel()[n % 9], x.ravel()[n % 9], 0) + x[picks[n % 3], 3]
    return out[:-1]


def scattered(x, keep, picks):
    out = x.copy()
    out[picks] = x[::-1] * 2
    np.add.at(out, picks[:1], x[1:2])
    return out[1:]


def counted(x, keep, picks):
    def step(state):
        return state[0] + 1, state[1] + np.where(keep[state[0]], x[state[0]], 0)

    return while_loop(lambda state: state[0] < 3, step, (0, np.zeros(4)))[1]


# Each sums some elements with positive weights, so it keeps zeros at zero.
SELECTIONS = {
    "where": lambda x, keep, picks: np.where(keep, x, 0),
    "both sides": lambda x, keep, picks: np.where(keep, x, 2 * x),
    "known mask": lambda x, keep, picks: np.where(np.tri(3, 4, dtype=bool), x, 0),
    "two masks": lambda x, keep, picks: np.where(keep[0], np.where(keep, 0, x), 0) + np.where(keep[::-1], x, 0),
    "boolean index": lambda x, keep, picks: x[keep].sum(keepdims=True),
    "sum": lambda x, keep, picks: x.sum(0, where=keep),
    "assignment": assigned,
    "slices": lambda x, keep, picks: x[1:, ::2] + x[:2, 1:3],
    "transposed slice": lambda x, keep, picks: x.T.ravel()[2:9:3],
    "rows": lambda x, keep, picks: x[picks],
    "labels": lambda x, keep, picks: (x + x.sum(0))[picks[::-1], np.arange(3)],
    "triangle": lambda x, keep, picks: x[np.triu_indices(3, 1)],
    "joined": lambda x, keep, picks: np.pad(np.concatenate([x, np.where(keep, x, 0)]), 1)[3:],
    "running sum": lambda x, keep, picks: np.where(keep, x.cumsum(1), 0),
    "windows": lambda x, keep, picks: np.where(keep[:, :3], sliding_window_view(x, 2, 1).sum(-1), 0),
    "strided windows": lambda x, keep, picks: nn.avg_pool(x[None, None], 2),
    "scatter": scattered,
    "product": lambda x, keep, picks: np.where(keep.any(1)[:, None], x @ POSITIVE.T, 0),
    "loop": in_a_loop,
    "cond": lambda x, keep, picks: cond(keep[0, 1], lambda: x[0], lambda: x[2] * 2),
    "mapped cond": lambda x, keep, picks: vmap(lambda r, k: cond(k, lambda: r * 2, lambda: np.zeros(4)))(x, keep[:, 0]),
    "scanned mask": lambda x, keep, picks: scan(lambda c, r: (np.where(r[1], c + r[0], c), None), x[1], (x, keep))[0],
    "masked scan": lambda x, keep, picks: np.where(keep, scan(lambda c, r: (c * 2 + r, c), np.zeros(4), x)[1], 0),
    "shared in scan": lambda x, keep, picks: scan(lambda c, n: (c + x[n], None), np.zeros(4), picks)[0][1:],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_exactly_the_elements_that_are_left_out_are_safe(name):
    def loss(x, keep, picks):
        return (SELECTIONS[name](np.sqrt(x), keep, picks) ** 2).sum()

    def derivatives(x, keep, picks):
        def along(x):
            return (grad(loss)(x, keep, picks) * POSITIVE).sum()

        forward = jvp(lambda x: loss(x, keep, picks), (x,), (POSITIVE,))[1]
        return grad(loss)(x, keep, picks), forward, grad(along)(x), hessian(loss)(x, keep, picks)

    with interpreting():
        derivatives = strict(derivatives)
        expected = derivatives(POSITIVE, KEEP, PICKS)
        used = expected[0] != 0
        for poison in (0, -1):
            assert_same(derivatives(np.where(used, POSITIVE, poison), KEEP, PICKS), expected)
        assert_same(derivatives(np.zeros((3, 4)), KEEP, PICKS)[0], np.where(used, np.nan, 0))


@pytest.mark.parametrize("select", [*SELECTIONS.values(), counted], ids=[*SELECTIONS, "while_loop"])
def test_exactly_the_tangents_that_are_left_out_are_safe(select):
    def tangent(x, keep, picks):
        return jvp(lambda x: np.cbrt(select(x**3, keep, picks)), (x,), (POSITIVE,))[1]

    with interpreting():
        tangent = strict(tangent)
        moves = tangent(POSITIVE, KEEP, PICKS) != 0
        assert_same(tangent(np.zeros((3, 4)), KEEP, PICKS), np.where(moves, np.nan, 0))


def test_masks_compile(device):
    def derivatives(x, keep, picks):
        def select(x):
            y = np.where(keep, scan(lambda c, r: (c + np.sqrt(r), c), np.zeros(4), x)[1], 0)
            return np.sqrt(sliding_window_view(y.cumsum(1), 2, 1)[picks])

        return grad(lambda x: select(x).sum())(x), jvp(select, (x,), (keep * 1.0,))[1]

    x = np.where(normal(3, 4) > 0.5, 0, POSITIVE)
    with interpreting():
        expected = strict(derivatives)(x, KEEP, PICKS)
    assert_same(strict(derivatives, device)(x, KEEP, PICKS), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sqrt(x) ** 2,
        lambda x: np.cbrt(x**3),
        lambda x: np.exp(np.log(x)),
        lambda x: np.cos(np.sqrt(x)),
        lambda x: np.where(x < 1, np.sqrt(x), 0) ** 2,
        lambda x: np.maximum(np.sqrt(x), -1) ** 2,
        lambda x: np.log(1 + np.exp(x + 1000)),
    ],
)
def test_any_other_zero_times_infinity_is_nan(function):
    x = np.zeros(1)
    with interpreting():
        found = grad(lambda x: function(x).sum())(x), jvp(function, (x,), (x + 1,))[1], jacobian(function)(x)[0]
    assert np.isnan(found).all()


def test_the_zeros_of_a_direction_hold_their_elements_constant():
    x, first = np.array([4.0, 0.0]), np.array([1.0, 0.0])
    with interpreting():
        assert_same(jacobian(np.sqrt)(x), np.diag([0.25, np.inf]))
        assert_same(jvp(np.sqrt, (x,), (first,))[1], first / 4)
        # These zeros may be links in another chain rule, or be differentiated themselves.
        assert_same(vjp(np.sqrt, x)[1](first)[0], np.array([0.25, np.nan]))
        assert_same(grad(lambda v: jvp(np.sin, (x,), (v,))[1].sum())(first), np.cos(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.maximum(np.log(x), -100),
        lambda x: np.sqrt(x).max(keepdims=True),
        lambda x: nn.relu(np.log(x @ np.eye(2))),
        lambda x: np.sqrt(np.maximum(x @ np.eye(2) - 1, 0)),
        lambda x: np.sqrt(np.clip(x - 1, 0, 9)),
        lambda x: nn.cross_entropy(x[None], np.array([1])),
        lambda x: nn.cross_entropy(x[None], np.array([[0.0, 1.0]])),
    ],
)
def test_extremes_and_weights_of_zero_select(function):
    def derivatives(x):
        def loss(x):
            return function(x).sum()

        return grad(loss)(x), jvp(loss, (x,), (np.ones(2),))[1], hessian(loss)(x), jacobian(grad(loss))(x)

    with interpreting():
        gradient, tangent, *curvatures = strict(derivatives)(np.array([0.0, 4.0]))
    assert gradient[0] == 0 and gradient[1] != 0 and tangent == pytest.approx(gradient[1])
    assert_same(curvatures, [np.diag([0, curvatures[0][1, 1]])] * 2)


def factored(w, m):
    return cond(m[0, 0] > 0, lambda: np.linalg.cholesky(m * w[0, 0, 0, 0])[0, 0], m.sum)


def convolved(w, m):
    return cond(m[0, 0] > 0, lambda: np.sin(nn.conv(np.log(m + np.eye(2)[::-1])[None, None], w)).sum(), m.sum)


@pytest.mark.parametrize("guarded", [factored, convolved])
def test_the_untaken_side_of_a_mapped_cond_leaks_nothing(guarded):
    w, matrices = np.ones((1, 1, 2, 2)), np.stack([4 * np.eye(2), np.zeros((2, 2))])
    with interpreting():
        mapped = grad(lambda w, ms: vmap(guarded, (None, 0))(w, ms).sum(), (0, 1))(w, matrices)
        assert_same(mapped, grad(lambda w, ms: guarded(w, ms[0]) + guarded(w, ms[1]), (0, 1))(w, matrices))
    assert_same(mapped[1][1], np.ones((2, 2)))


def test_what_only_the_untaken_side_reads_leaks_nothing():
    def loss(w, x):
        product = np.sin(np.log(x) @ w)
        return cond(x.min() > 0, product.sum, w.sum)

    with interpreting():
        assert_same(grad(loss)(np.ones(4), -POSITIVE), np.ones(4))


def impossible_states(emissions):
    alpha = np.array([0, -np.inf, -np.inf, -np.inf]) + emissions[0]
    for row in emissions:
        alpha = np.logaddexp(alpha, np.concatenate([[-np.inf], alpha[:-1]])) + row
    return alpha[-1]


def attention_with_a_masked_row(w):
    allowed = np.tri(5, dtype=bool) & (np.arange(5) != 2)[:, None]
    q = normal(5, 3) @ w / 2
    return (nn.softmax(q @ q.T + np.where(allowed, 0, -np.inf)) @ q)[allowed.any(1)].sum()


@pytest.mark.parametrize("loss", [impossible_states, attention_with_a_masked_row])
def test_what_protects_the_gradient_protects_the_hessian(loss):
    x, v = normal(3, 4), normal(3, 4, seed=1)
    with interpreting():
        gradient = grad(loss)
        expected = (gradient(x + 1e-5 * v) - gradient(x - 1e-5 * v)) / 2e-5
        assert np.isfinite(expected).all()
        for product in jvp(gradient, (x,), (v,))[1], grad(lambda x: (gradient(x) * v).sum())(x):
            np.testing.assert_allclose(product, expected, atol=1e-6)


def second_derivatives(function, x):
    """By each order of forward and reverse mode."""

    def by_columns(function):
        return lambda x: vmap(lambda v: jvp(function, (x,), (v,))[1])(np.eye(len(x)))

    with interpreting():
        return [strict(outer(inner(function)))(x) for outer in (by_columns, jacobian) for inner in (by_columns, grad)]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.linalg.norm(x) ** 2, 2 * np.eye(2)),
        (lambda x: np.square(np.linalg.norm(x[None], axis=1, keepdims=True)).sum(), 2 * np.eye(2)),
        (lambda x: np.linalg.norm(x * 1j) ** 2, 2 * np.eye(2)),
        (lambda x: np.linalg.norm(x) ** 3, np.zeros((2, 2))),
        (lambda x: np.std(x) ** 2, np.eye(2) - 0.5),
        (lambda x: (vmap(np.linalg.norm)(x[None]) ** 2).sum(), 2 * np.eye(2)),
        (lambda x: np.hypot(*x) ** 2, 2 * np.eye(2)),
        (lambda x: (abs(x) ** 2).sum(), 2 * np.eye(2)),
        (lambda x: (abs(x * (1 + 1j)) ** 2).sum(), 4 * np.eye(2)),
    ],
)
def test_powers_of_a_length_are_smooth_at_zero(function, expected):
    assert_same(second_derivatives(function, np.zeros(2)), [expected] * 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.cos(np.linalg.norm(x)),
        lambda x: (2 * np.std(x)) ** 2,
        lambda x: np.cos(np.hypot(*x)),
        lambda x: scipy.linalg.norm(x) ** 2,
        lambda x: (cdist(x[None], np.zeros((1, 2))) ** 2).sum(),
        lambda x: (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))).sum(),
    ],
)
def test_other_curvature_at_a_kink_is_nan(function):
    assert np.isnan(np.diagonal(second_derivatives(function, np.zeros(2)), 0, 1, 2)).all()


def test_a_kink_that_nothing_moves_does_no_harm():
    def energy(x):
        return np.exp(-np.linalg.norm((x[:, None] - x)[..., None], axis=-1)).sum()

    expected = 2 / np.e * np.array([[1, -1], [-1, 1]])
    assert_same(second_derivatives(energy, np.array([0.0, 1.0])), [expected] * 4)
    with interpreting():
        assert_same(hessian(lambda x: abs(x).sum())(np.zeros(2)), np.zeros((2, 2)))


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_a_norm_out_of_range_has_no_finite_gradient(size):
    x = np.array([size, size])
    assert not 0 < in_numpy(np.linalg.norm, x) < np.inf
    with interpreting():
        assert not np.isfinite(grad(np.linalg.norm)(x)).any()


def test_ordinary_networks_compute_no_masks():
    def loss(w, x, labels):
        z = np.tanh(np.maximum(nn.max_pool(nn.relu(nn.conv(x, w[0])), 2).reshape(4, -1) @ w[1], 0)) @ w[2]
        return -(z - np.log(np.exp(z).sum(1, keepdims=True)))[np.arange(4), labels].mean()

    weights = [normal(2, 1, 3, 3), normal(8, 5), normal(5, 3)]
    graph = grad(loss).explain(weights, normal(4, 1, 6, 6), np.arange(4) % 3).graph
    assert "scale" not in graph and "Scatter" not in graph


@pytest.mark.parametrize("sigmoid", [nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))])
def test_the_products_of_a_recurrent_network_take_no_masks(sigmoid):
    def loss(w, xs, valid):
        def cell(h, x):
            gate, candidate = np.split(np.concatenate([h, x], 1) @ w, 2, 1)
            return (h := sigmoid(gate) * np.tanh(candidate)), h

        return np.where(valid, scan(cell, xs[0], xs)[1], 0).sum()

    graph = grad(loss).explain(normal(6, 6), normal(5, 2, 3), normal(5, 2, 1) > 0).graph
    assert "Reduce(combine='maximum'" not in graph
