"""Small programs from TinyFlow's and Chainer's users, with the values that they are known to give."""

import numpy as np
import pytest

from tests import references
from tests.support import assert_same, normal, strict
from tracejit import grad, nn, optim, value_and_grad


def test_regularisers_and_losses(device):
    x = np.full((5, 2), 0.5)
    value, gradient = strict(value_and_grad(lambda x: nn.l2_loss(x).mean()), device)(x)
    assert_same((value, gradient), (np.float64(0.25), np.full((5, 2), 0.1)))
    value, gradient = strict(value_and_grad(lambda x: nn.l1_loss(x, 1).mean()), device)(x)
    assert_same((value, gradient), (np.float64(1), np.full((5, 2), -0.2)))


def test_one_dimensional_network(device):
    def loss(w, x):
        outputs = nn.reshape(nn.relu(nn.max_pool(nn.conv(x, w, padding="valid"), 1)), (0, -1))
        return (outputs.T @ outputs / 5).sum()

    x = np.linspace(0, 100, 100).reshape(5, 1, 20)
    value, gradient = strict(value_and_grad(loss), device)(np.full((1, 1, 20), 0.001), x)
    assert value == pytest.approx(1.3264973, abs=1e-7)
    assert gradient[0, 0] == pytest.approx(np.linspace(113.457810, 151.841649, 20), abs=1e-6)


def test_three_dimensional_network(device):
    def loss(w, x, rng):
        pooled = nn.max_pool(nn.conv(x, w), 2, stride=1)
        outputs = nn.reshape(nn.dropout(nn.relu(pooled), 0.5, rng=rng), (0, -1))
        return (outputs.T @ outputs / 5).sum(), outputs

    def step(w, x, rng):
        gradient, outputs = grad(loss, has_aux=True)(w, x, rng)
        optim.sgd(w, gradient, rate=1e-6)
        return outputs

    x, w = np.linspace(0, 100, 135).reshape(5, 1, 3, 3, 3), np.full((1, 1, 2, 2, 2), 0.001)
    # x rises, so while the weights add up to more than 0 the last window is the largest.
    windows, expected = x[:, 0, 1:, 1:, 1:].reshape(5, 8), w.flatten()
    compiled, rng = strict(step, device), np.random.default_rng(0)
    for _ in range(20):
        factors = 2 * (compiled(w, x, rng)[:, 0] != 0)
        expected -= 1e-6 * 2 / 5 * (factors**2 * (windows @ expected)) @ windows
    assert_same(w.ravel(), expected, looseness=10)
    assert w.max() < 0.0005


def test_regression(device):
    x, line = np.linspace(0, 1, 100), {"w": np.array(0.1), "b": np.array(0.1)}

    def step(line):
        value, gradient = value_and_grad(lambda p: np.mean((nn.relu(p["w"] * x + p["b"]) - x - 0.5) ** 2))(line)
        optim.sgd(line, gradient, rate=1e-6)
        return value

    compiled = strict(step, device)
    losses = [compiled(line) for _ in range(100)]
    assert losses[0] == pytest.approx(0.7913636, abs=1e-7)
    assert (line["w"], line["b"]) == pytest.approx((0.10010029, 0.10016998), abs=1e-8)


def test_transposed_convolution_with_a_long_stride(device):
    x, w = normal(10, 1, 5, 10), normal(1, 3, 10, 10)
    y = strict(lambda x, w: nn.conv_transpose(x, w, stride=5, padding=5), device)(x, w)
    assert y.shape == (10, 3, 20, 45)
    assert_same(y, references.conv_transpose(x, w, stride=5, padding=5))


@pytest.mark.parametrize("stride", [1, 2])
def test_transposed_convolution_and_batch_norm_are_one_kernel(stride, device):
    def layer(nn, x, w, statistics):
        y = nn.conv_transpose(x, w, stride=stride, padding=1, output_size=(7 * stride, 7 * stride))
        return nn.batch_norm(y, *statistics)

    x, w = np.arange(392.0).reshape(2, 4, 7, 7), 0.01 * np.arange(108.0).reshape(4, 3, 3, 3)
    statistics = 0.1 * np.arange(3) + np.arange(1, 5)[:, None]
    compiled = strict(lambda *arrays: layer(nn, *arrays), device)
    assert_same(compiled(x, w, statistics), layer(references, x, w, statistics))
    # Kernels that only prepare the three factors, or change a layout, do not count.
    kernels = [k for k in compiled.explain(x, w, statistics).kernels if k.kind != "copy" and "[2," in k.description]
    assert [(kernel.kind, kernel.operations) for kernel in kernels] == [("conv", ("conv_transpose", "batch_norm"))]


def test_fused_upsampling_is_enlarging_then_convolving(device):
    def upsampled(x, w, b):
        w = np.pad(w.swapaxes(0, 1), [(0, 0), (0, 0), (1, 1), (1, 1)])
        w = w[..., 1:, 1:] + w[..., :-1, 1:] + w[..., 1:, :-1] + w[..., :-1, :-1]
        return nn.conv_transpose(x, w, b, stride=2, padding=1, output_size=(2 * x.shape[2], 2 * x.shape[3]))

    x, w, b = normal(2, 3, 4, 5), normal(6, 3, 3, 3), normal(6)
    expected = references.conv(x.repeat(2, 2).repeat(2, 3), w[..., ::-1, ::-1], b, padding=1)
    assert_same(strict(upsampled, device)(x, w, b), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap", "mean", "maximum", "minimum"])
def test_padded_transposed_convolution(mode, device):
    def layer(nn, x, w):
        return nn.conv_transpose(np.pad(x, [(0, 0), (0, 0), (2, 1), (1, 2)], mode), w, stride=2)

    x, w = normal(2, 3, 4, 5), normal(3, 2, 3, 3)
    assert_same(strict(lambda x, w: layer(nn, x, w), device)(x, w), layer(references, x, w))


def test_stamping(device):
    rows, columns = np.abs(np.mgrid[-7:8, -7:8])
    octant = [(0, 5), (1, 5), (2, 5), (3, 4)]
    ring = 255.0 * sum((np.minimum(rows, columns) == a) & (np.maximum(rows, columns) == b) for a, b in octant)
    assert np.count_nonzero(ring) == 28
    points, places = np.zeros((1, 1, 20, 24)), [(1, 2), (10, 12), (12, 22)]
    points[0, 0][tuple(zip(*places))] = 1
    stamped = strict(lambda points, stamp: nn.conv_transpose(points, stamp[None, None], padding=7), device)
    for stamp in (ring, np.exp(-(rows**2 + columns**2) / 9)):
        expected = sum(np.pad(stamp, [(row, 19 - row), (column, 23 - column)]) for row, column in places)
        assert_same(stamped(points, stamp)[0, 0], expected[7:-7, 7:-7])
