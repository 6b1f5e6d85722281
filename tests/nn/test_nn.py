"""The corners of `nn`. The table of operations covers its ordinary values and gradients."""

import re

import numpy as np
import pytest

from tests import references
from tests.support import ROOT, assert_same, normal
from tracejit import compile, grad, nn, optim, value_and_grad

IMAGES, FILTERS = normal(2, 4, 5, 6), normal(6, 4, 3, 3)


def slope_of(function, *point):
    return grad(lambda x: function(x).sum())(np.array(point, float))


def test_kinks():
    assert slope_of(nn.relu, -1, 0, 1).tolist() == [0, 0, 1]
    assert slope_of(nn.leaky_relu, -1, 0, 1).tolist() == [0.01, 0.01, 1]
    assert grad(grad(grad(nn.sigmoid)))(0.0) == -0.125


def test_activations_of_special_values():
    x = np.array([-np.inf, -800, 0, 800, np.inf, np.nan], np.float32)
    assert_same(nn.relu(x), np.maximum(x, 0), exact=True)
    assert_same(nn.leaky_relu(x, 0.5), np.where(x > 0, x, x / 2), exact=True)
    assert_same(nn.sigmoid(x), np.array([0, 0, 0.5, 1, 1, np.nan], np.float32), exact=True)
    assert slope_of(nn.sigmoid, -800, 800).tolist() == [0, 0]


@pytest.mark.parametrize("activation", [nn.relu, nn.leaky_relu, nn.sigmoid])
def test_a_scalar_gives_a_scalar(activation):
    assert type(activation(np.float32(-1))) is np.float32


def test_masked_and_huge_logits():
    logits = np.array([[-np.inf, 0, 1e4]])
    assert nn.softmax(logits).tolist() == [[0, 0, 1]]
    assert nn.log_softmax(logits).tolist() == [[-np.inf, -1e4, 0]]
    for targets in ([1], [[0, 1, 0]]):
        value, gradient = value_and_grad(lambda x, t: nn.softmax_cross_entropy(x, t).sum())(logits, np.array(targets))
        assert (value, gradient.tolist()) == (1e4, [[0, -1, 1]])


def test_cross_entropy_gradient_is_softmax_less_targets():
    logits, targets = normal(5, 3), np.eye(3)[[0, 2, 1, 1, 0]]
    gradient = grad(lambda x: nn.softmax_cross_entropy(x, targets).sum())(logits)
    assert_same(gradient, references.softmax(logits) - targets)


def test_the_first_maximum_takes_the_gradient_and_overlaps_add():
    assert slope_of(lambda x: nn.max_pool(x.reshape(1, 1, 2, 2), 2), 0, 7, 7, 7).tolist() == [0, 1, 0, 0]
    assert slope_of(lambda x: nn.max_pool(x[None, None], 3, stride=1), 1, 5, 5, 2, 0).tolist() == [0, 2, 1, 0, 0]


def test_padding_never_wins_a_maximum():
    assert nn.max_pool(np.array([[[-9, -8, -7, -6]]]), 3, padding=1).tolist() == [[[-8, -6]]]


def test_ceil_mode_counts_padding_but_not_overhang():
    x = np.array([[[1.0, 2, 3, 4]]])
    assert nn.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True).tolist() == [[[1, 3, 2]]]
    assert nn.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_padding=False).tolist() == [[[1.5, 3, 4]]]
    # A last window that would start in the padding is dropped.
    assert nn.max_pool(x[..., :3], 2, padding=1, ceil_mode=True).tolist() == [[[1, 3]]]


def test_cover_all_keeps_a_last_window_of_padding():
    assert nn.max_pool(np.array([[[1.0, 2, 3]]]), 2, padding=1, cover_all=True).tolist() == [[[1, 3, -np.inf]]]


def test_running_statistics_take_the_unbiased_variance():
    running = np.zeros(4), np.ones(4)
    nn.batch_norm_train(IMAGES, np.ones(4), np.zeros(4), running=running)
    assert_same(running, (0.1 * IMAGES.mean((0, 2, 3)), 0.9 + 0.1 * IMAGES.var((0, 2, 3), ddof=1)))
    nn.batch_norm_train(IMAGES[:1, :, 0, 0], np.ones(4), np.zeros(4), running=running, momentum=1)
    assert_same(running, (IMAGES[0, :, 0, 0], np.zeros(4)))


def test_persistent_spectral_norm_converges_and_holds_its_vectors_constant():
    w, u = normal(3, 5, 2), normal(5)
    left, values, right = np.linalg.svd(w.transpose(1, 0, 2).reshape(5, 6))
    total = compile(value_and_grad(lambda w: nn.spectral_norm(w, u, axis=1, persistent=True).sum()), strict=True)
    for _ in range(200):
        value, gradient = total(w)
    assert abs(u @ left[:, 0]) == pytest.approx(1)
    assert value == pytest.approx(w.sum() / values[0])
    direction = np.outer(left[:, 0], right[0]).reshape(5, 3, 2).transpose(1, 0, 2)
    np.testing.assert_allclose(gradient, 1 / values[0] - w.sum() / values[0] ** 2 * direction, atol=1e-8)


def test_reshape_keeps_an_extent_for_each_zero():
    assert_same(nn.reshape(IMAGES, (0, -1, 0, 3)), IMAGES.reshape(2, 8, 5, 3))


def test_one_hot():
    assert_same(nn.one_hot(np.array([[2, 0]]), 3), np.array([[[0, 0, 1], [1, 0, 0]]], np.float32))


def test_a_power_law_without_power_or_scale_is_constant():
    x = np.array([np.nan, -np.inf, 2])
    assert nn.power_law(x, 0).tolist() == [1, 1, 1]
    assert nn.power_law(x, 2, scale=0, shift=3).tolist() == [9, 9, 9]
    assert slope_of(lambda x: nn.power_law(x, 0.5, scale=0), 1, 2).tolist() == [0, 0]


def test_certain_predictions_cost_nothing():
    certain = np.array([[0.0, 1]])
    assert nn.binary_cross_entropy(certain, certain).tolist() == [0]
    assert nn.cross_entropy(certain, certain).tolist() == nn.cross_entropy(certain, np.array([1])).tolist() == [0]


def test_convolution_has_the_dtype_of_x_and_gradients_their_own():
    x, bias = IMAGES.astype(np.float32), normal(6)
    assert nn.conv(x, FILTERS, bias).dtype == np.float32
    gradients = grad(lambda *arrays: nn.conv(*arrays).sum(), (0, 1, 2))(x, FILTERS, bias)
    assert [gradient.dtype for gradient in gradients] == [np.float32, np.float64, np.float64]


def test_batch_norm_with_a_large_mean():
    x, weights = (20_000 + normal(16, 3, 8, 8)).astype(np.float32), normal(16, 3, 8, 8, seed=1)
    scale, bias = np.ones(3), np.zeros(3)
    y, mean, var = nn.batch_norm_train(x, scale, bias)
    expected = references.batch_norm_train(x.astype(float), scale, bias)
    np.testing.assert_allclose(y, expected[0], atol=1e-2)
    np.testing.assert_allclose(var, expected[2], rtol=1e-3)
    np.testing.assert_allclose(nn.batch_norm(x, scale, bias, mean, var), y, atol=1e-5)
    gradient = grad(lambda x: np.sum(nn.batch_norm_train(x, scale, bias)[0] * weights))
    np.testing.assert_allclose(gradient(x), gradient(x.astype(float)), atol=1e-2)


def test_a_bias_before_batch_norm_has_no_gradient_though_the_mean_is_rounded():
    x, ones = (1 + 0.01 * normal(4, 500)).astype(np.float32), np.ones(500, np.float32)
    weights = normal(4, 500, dtype=np.float32, seed=1)
    gradient = grad(lambda x: np.sum(nn.batch_norm_train(x, ones, ones)[0] * weights))(x)
    assert np.abs(gradient.sum(0)).max() < 1e-6 * np.abs(gradient).max()


def test_batch_norm_of_one_sample_gives_the_bias():
    y, _, var = nn.batch_norm_train(normal(1, 3), np.ones(3), np.arange(3.0))
    assert (y.tolist(), var.tolist()) == ([[0, 1, 2]], [0, 0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv(IMAGES[:, :3], FILTERS), ValueError, r"\(2, 3, 5, 6\).*\(6, 4, 3, 3\)"),
        (lambda: nn.conv(IMAGES, FILTERS[0]), ValueError, r"\(4, 3, 3\)"),
        (lambda: nn.conv(IMAGES, FILTERS, np.ones(4)), ValueError, r"\(6,\).*\(4,\)"),
        (lambda: nn.conv(IMAGES, FILTERS, dilation=3), ValueError, r"\(7, 7\).*\(5, 6\)"),
        (lambda: nn.conv(IMAGES, FILTERS, stride=0), ValueError, "stride"),
        (lambda: nn.conv(IMAGES, FILTERS, padding=(1, 1, 1)), ValueError, "2 spatial axes"),
        (lambda: nn.conv(IMAGES, FILTERS, padding="full"), ValueError, "'full'"),
        (lambda: nn.conv(IMAGES.astype(int), FILTERS), TypeError, "int64"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS), ValueError, r"\(2, 4, 5, 6\).*\(6, 4, 3, 3\)"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], groups=3), ValueError, "groups=3"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4, 0]), ValueError, r"\(4, 3, 3\)"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], np.ones((4, 1))), ValueError, r"\(4,\).*\(4, 1\)"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4].astype(int)), TypeError, "int64"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], dilation=0), ValueError, "dilation"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], padding=4), ValueError, r"\(-1, 0\)"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], output_size=(7,)), ValueError, "2 spatial axes"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], stride=2, output_size=13), ValueError, r"\(11, 13\)"),
        (lambda: nn.conv_transpose(IMAGES, FILTERS[:4], stride=2, output_size=11), ValueError, r"\(11, 13\)"),
        (lambda: nn.reorg(IMAGES), ValueError, r"\(2, 4, 5, 6\)"),
        (lambda: nn.reshape(IMAGES, (-1, -1)), ValueError, "unknown dimension"),
        (lambda: nn.reshape(IMAGES, (0, 7)), ValueError, "240"),
        (lambda: nn.one_hot(np.array([3]), 3), IndexError, "label 3"),
        (lambda: nn.l2_loss(normal(2, 1), normal(2)), ValueError, r"\(2, 1\).*\(2,\)"),
        (lambda: nn.spectral_norm(FILTERS, normal(4)), ValueError, r"\(6,\).*\(4,\)"),
        (lambda: nn.max_pool(IMAGES[0, 0], 2), ValueError, r"\(5, 6\)"),
        (lambda: nn.max_pool(IMAGES, 2, padding=2), ValueError, "less than size"),
        (lambda: nn.batch_norm_train(IMAGES, np.ones(5), np.ones(4)), ValueError, r"scale.*\(4,\).*\(5,\)"),
        (lambda: nn.softmax_cross_entropy(normal(2, 3), np.array([0, 3])), IndexError, "target 3"),
        (lambda: nn.softmax_cross_entropy(normal(2, 3), np.array([0, -1])), IndexError, "target -1"),
        (lambda: nn.softmax_cross_entropy(normal(2, 3), np.zeros(2)), TypeError, "integers"),
        (lambda: nn.softmax_cross_entropy(normal(2, 3), np.zeros((2, 1), int)), ValueError, r"\(2, 1\)"),
    ],
)
def test_mistakes_name_the_line_and_the_shapes(call, error, message):
    with pytest.raises(error, match=rf"test_nn\.py:\d+.*{message}"):
        call()


@pytest.mark.parametrize("module", [nn, optim])
def test_the_reference_lists_every_operator(module):
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in module.__all__ if not re.search(rf"[` ]{name}\(", text)] == []


def test_max_pool_gives_padding_no_gradient_even_in_a_tie():
    slope = grad(lambda x: nn.max_pool(x, 3, stride=2, padding=1).sum())(np.full((1, 1, 3, 4), -np.inf))
    assert slope[0, 0].tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
