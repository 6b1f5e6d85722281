"""What shares a kernel. Each program is also run, since a fusion that is counted must be right too."""

import numpy as np
import pytest

import tracejit
from tests import references
from tests.support import assert_same, check, normal, strict, unrolling
from tracejit import nn


def kernels(function, *args):
    return strict(function).explain(*args).kernels


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def adam(weights, first, second, gradient):
    first *= 0.9
    first += 0.1 * gradient
    second[...] = 0.999 * second**2 + 0.001 * gradient**2
    weights -= 1e-3 * first / (np.sqrt(second) + 1e-8)


ONE_KERNEL = {
    "chain": (lambda x, y: np.tanh(x * 2 + y) ** 2 * np.exp(x), [(33, 70), (70,)]),
    "movement": (lambda x: np.pad(x.T[::-1, 1:], 2).reshape(-1) * 2, [(33, 70)]),
    "several outputs": (lambda x: (np.exp(x), np.exp(x) + 1, np.sin(x)), [(33, 70)]),
    "producer and consumer of a reduction": (lambda x, y: np.sqrt(((x - y) ** 2).sum(1)) + 1, [(33, 70), (70,)]),
    "sibling reductions": (lambda x: (x.sum(0), (x * x).sum(0), x.max(0)), [(33, 70)]),
    "a stored value and its sum": (lambda x: (y := np.exp(x), y.sum(1)), [(33, 70)]),
    "softmax": (softmax, [(1024, 1000)]),
    "softmax of short rows": (softmax, [(500, 3)]),
    "softmax of a vector": (softmax, [(5000,)]),
    "softmax of long rows": (softmax, [(4, 50_000)]),
    "softmax over channels": (lambda x: softmax(x, 1), [(2, 21, 30, 40)]),
    "layer norm": (layer_norm, [(4, 33, 70), (70,)]),
    "matmul epilogue": (lambda x, w, b: np.tanh(x @ w + b), [(33, 70), (70, 20), (20,)]),
    "epilogue through a reshape": (lambda x, w, b: (x @ w).reshape(3, 11, 20) * b, [(33, 70), (70, 20), (20,)]),
    "matmul prologue": (lambda x, w: np.maximum(x, 0) @ w.T, [(33, 70), (20, 70)]),
    "optimiser": (adam, [(33, 70)] * 4),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name):
    function, shapes = ONE_KERNEL[name]
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert len(kernels(function, *args)) == 1
    check(function, *args)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("channels", "features", "size"), [(8, 32, 3), (3, 7, 5), (40, 20, 1)])
def test_inference_block_is_one_kernel(frozen, channels, features, size):
    def block(x, parameters, nn=nn):
        w, b, *statistics = parameters
        return nn.leaky_relu(nn.batch_norm(nn.conv(x, w, b, padding=size // 2), *statistics), 0.1)

    x = normal(2, channels, 13, 14)
    parameters = [normal(features, channels, size, size), *[normal(features, seed=n) ** 2 + 0.1 for n in range(5)]]
    parameters = tracejit.freeze(parameters) if frozen else parameters
    (kernel,) = kernels(block, x, parameters)
    assert (kernel.kind, kernel.operations) == ("conv", ("conv", "batch_norm", "leaky_relu"))
    assert_same(strict(block)(x, parameters), block(x, parameters, references))


def test_a_residual_add_is_an_epilogue():
    def residual(x, first, second):
        return nn.relu(nn.conv(nn.relu(nn.conv(x, first, padding=1)), second, padding=1) + x)

    found = kernels(residual, normal(1, 16, 9, 9), normal(16, 16, 3, 3), normal(16, 16, 3, 3, seed=1))
    assert [kernel.kind for kernel in found] == ["conv", "conv"]


def test_the_backward_pass_fuses_as_the_forward_does():
    def step(w1, w2, x):
        g1, g2 = tracejit.grad(lambda w1, w2: (np.tanh(np.tanh(x @ w1) @ w2) ** 2).sum(), (0, 1))(w1, w2)
        w1 -= 0.1 * g1
        w2 -= 0.1 * g2

    # Two products forward and three backward. Every activation, derivative and update is an epilogue.
    assert [k.kind for k in kernels(step, normal(30, 40), normal(40, 20), normal(50, 30))] == ["matmul"] * 5


def test_the_gradient_of_softmax_is_one_kernel():
    weights = normal(33, 70, seed=1)
    assert len(tracejit.grad(lambda x: (nn.softmax(x) * weights).sum()).explain(normal(33, 70)).kernels) == 1


@unrolling()
def test_a_long_loop_compiles_few_kernels():
    def relax(rows):
        for row in range(1, len(rows)):
            rows[row] += 0.5 * rows[row - 1]

    distinct = [len({kernel.source for kernel in kernels(relax, normal(rows, 41))}) for rows in (100, 700)]
    assert distinct[0] == distinct[1] <= 5
    check(relax, normal(700, 41), exact=True)


def test_the_report_says_why_two_things_did_not_fuse():
    report = strict(lambda x: (y := np.exp(x) + np.sin(x), y + y.T)).explain(normal(9, 9))
    assert len(report.kernels) == 2
    assert "reads elements that other iterations write" in str(report)
    assert "test_fusion.py" in report.kernels[0].description
    assert "@numba.njit" in report.kernels[0].source
    assert "exp" in report.graph


def test_a_short_reduction_unrolls_into_a_longer_one():
    def mean_distances(points, others):
        return np.sqrt(((points[:, None] - others) ** 2).sum(-1)).mean(1)

    args = normal(50, 3), normal(70, 3, seed=1)
    assert len(kernels(mean_distances, *args)) == 1
    check(mean_distances, *args)
    check(lambda x: (x.max(-1).sum(1), np.prod(x, -1).min(0)), normal(9, 20, 4))


def test_a_small_operand_is_rearranged_once_rather_than_gathered_often(device):
    def distances(points, others):
        return ((points[:, None] - others) ** 2).sum(-1)

    def dense(x, w):
        return w @ x.transpose(2, 0, 1).ravel()

    for function, args in [
        (distances, (normal(90, 37), normal(203, 37))),
        (dense, (normal(7, 7, 90), normal(60, 4410))),
    ]:
        assert [kernel.operations for kernel in kernels(function, *args)[:-1]] == [("pack",)]
        check(function, *args, device=device)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((12, 32, 14, 13), (32, 1, 6, 6), {"stride": 2, "padding": 2, "output_size": (29, 25)}),
        ((12, 64, 14, 13), (64, 1, 4, 5), {"stride": (2, 3), "padding": (0, 1), "groups": 2, "output_size": (31, 37)}),
        ((20, 32, 1, 1), (32, 24, 5, 5), {}),
    ],
    ids=str,
)
def test_a_thin_transposed_convolution_is_a_matmul_and_a_fold(x, w, options, device):
    def layer(x, w, nn=nn):
        return nn.conv_transpose(x, w, **options)

    x, w = normal(*x), normal(*w)
    assert "Fold" in strict(layer).explain(x, w).graph.title()
    check(layer, x, w, reference=lambda x, w: layer(x, w, references), device=device)
