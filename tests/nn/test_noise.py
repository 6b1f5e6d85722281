"""Dropout and rrelu: their arithmetic, and the numbers that they draw."""

import numpy as np
import pytest
import scipy.stats

import tracejit
from tests.support import assert_same, normal, run_python, strict
from tracejit import grad, nn, value_and_grad

X = normal(7, 143, dtype=np.float32)


def slopes(rng, size):
    return nn.rrelu(np.zeros(size), 0, 0.5, rng=rng, return_r=True)[1] * 2


def test_draws_are_fresh_on_each_call_and_follow_the_seed(device):
    dropped = strict(lambda x, rng: nn.dropout(x, rng=rng), device)
    first, second = ([dropped(X, rng) for _ in range(3)] for rng in map(np.random.default_rng, (5, 5)))
    assert_same(first, second, exact=True)
    assert np.mean((first[0] == 0) == (first[1] == 0)) == pytest.approx(0.5, abs=0.06)
    assert dropped.cache_info().misses == 1


def test_a_captured_generator_and_the_global_one_advance():
    rng = np.random.default_rng(0)
    captured, shared = strict(lambda x: nn.dropout(x, rng=rng)), strict(lambda x: nn.dropout(x))
    assert not np.array_equal(captured(X), captured(X))
    rng = np.random.default_rng(1)
    assert_same(captured(X), nn.dropout(X, rng=np.random.default_rng(1)), exact=True)
    np.random.seed(3)
    first, second = shared(X), shared(X)
    np.random.seed(3)
    assert np.array_equal(shared(X), first) and not np.array_equal(first, second)


def test_devices_layouts_and_plain_numpy_draw_the_same(cuda):
    def both(x, rng):
        return nn.dropout(x, 0.3, rng=rng), nn.rrelu(x, rng=rng)

    expected = both(X, np.random.default_rng(9))
    for device, x in [("cpu", X), ("cpu", np.asfortranarray(X)), (cuda, X)]:
        assert_same(strict(both, device)(x, np.random.default_rng(9)), expected, exact=True)
    code = "import numpy as np, tracejit; print(tracejit.nn.dropout(np.ones(64), rng=np.random.default_rng(9)))"
    assert run_python(code, TRACEJIT_DISABLE=1).stdout == run_python(code).stdout


def test_slopes_are_uniform_and_independent():
    rng = np.random.default_rng(0)
    first, second = slopes(rng, 1 << 18), slopes(rng, 1 << 18)
    assert first.min() >= 0 and first.max() < 1
    assert scipy.stats.kstest(first, "uniform").pvalue > 1e-3
    for other in (second, *[np.roll(first, lag) for lag in (1, 2, 16, 1024, 1 << 16)]):
        assert scipy.stats.chisquare(np.histogram2d(first, other, 16)[0].ravel()).pvalue > 1e-4


def test_dropout_drops_its_ratio_and_keeps_the_mean():
    dropped, ones = strict(lambda x, ratio: nn.dropout(x, ratio, rng=rng)), np.ones(100_000)
    rng = np.random.default_rng(0)
    for ratio in (0.0, 0.2, 0.8):
        y = dropped(ones, ratio)
        assert np.mean(y == 0) == pytest.approx(ratio, abs=0.005)
        assert np.unique(y[y != 0]).tolist() == [1 / (1 - ratio)]
    assert dropped.cache_info().misses == 1


@pytest.mark.parametrize("noise", [nn.dropout, nn.rrelu])
def test_both_gradients_use_the_forward_draw(noise, device):
    def half_square(x, rng):
        y = noise(x, rng=rng)
        return (y * y).sum() / 2, y

    def slope(x, rng):
        gradient, y = grad(half_square, has_aux=True)(x, rng)
        return gradient.sum(), (gradient, y)

    compiled = strict(grad(slope, has_aux=True), device)
    curvature, (gradient, y) = compiled(X, np.random.default_rng(2))
    assert_same(gradient, y * y / X)
    assert_same(curvature, np.square(y / X))
    assert "Temporaries take 0 bytes" in compiled.explain(X, np.random.default_rng(2)).summary()  # no stored mask


def test_rrelu_returns_the_slopes_that_it_used():
    y, r = nn.rrelu(X, rng=np.random.default_rng(0), return_r=True)
    assert (r.shape, r.dtype) == (X.shape, X.dtype) and 1 / 8 <= r.min() < r.max() <= np.float32(1 / 3)
    assert_same(y, np.where(X >= 0, X, r * X), exact=True)
    assert_same(nn.rrelu(X, r=r), y, exact=True)


def test_outside_training_nothing_is_drawn_and_given_slopes_are_ignored():
    rng = np.random.default_rng(0)
    y, r = nn.rrelu(X, rng=rng, r=np.zeros_like(X), train=False, return_r=True)
    assert_same((y, r), (np.where(X >= 0, X, np.float32(11 / 48) * X), np.full_like(X, 11 / 48)), exact=True)
    assert_same(nn.dropout(X, rng=rng, train=False), X, exact=True)
    assert rng.random() == np.random.default_rng(0).random()


def test_rrelu_selects_on_x_and_its_slopes_get_no_gradient():
    x, r = np.array([-2.0, -1, 0, 1]), np.array([0, 0.25, 0.25, 0.25])
    _, (by_x, by_r) = value_and_grad(lambda x, r: nn.rrelu(x, r=r).sum(), (0, 1))(x, r)
    assert (by_x.tolist(), by_r.tolist()) == ([0, 0.25, 1, 1], [0, 0, 0, 0])


def test_explain_draws_nothing():
    rng = np.random.default_rng(0)
    tracejit.compile(lambda x: nn.dropout(x, rng=rng), strict=True).explain(X)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.dropout(X, 1.0), ValueError, "is 1.0"),
        (lambda: nn.dropout(X, -0.1), ValueError, "is -0.1"),
        (lambda: nn.dropout(X, rng=7), TypeError, "Generator"),
        (lambda: nn.rrelu(X, 0.2, 0.2), ValueError, "lower < upper"),
        (lambda: nn.rrelu(X, 0.2, 1.0, r=X), ValueError, "upper is 1.0"),
        (lambda: nn.rrelu(X, -0.1), ValueError, "lower is -0.1"),
        (lambda: nn.rrelu(X.astype(int)), TypeError, "int64"),
        (lambda: nn.rrelu(X, r=X[0]), ValueError, r"\(7, 143\).*\(143,\)"),
        (lambda: nn.rrelu(X, r=X.astype(float)), TypeError, "float32.*float64"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=rf"test_noise\.py:\d+.*{message}"):
        call()
