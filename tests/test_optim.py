"""The optimisers against their formulas."""

import copy

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict
from tracejit import grad, optim


def parameters():
    return {"w": normal(5, 3), "more": [normal(3)]}


def gradients(step):
    return {"more": [normal(3, seed=step)], "w": normal(5, 3, seed=step)}


def flat(arrays):
    return np.concatenate([arrays["w"].ravel(), arrays["more"][0]])


def test_sgd_with_momentum_and_decay(device):
    params, expected, velocity = parameters(), flat(parameters()), 0
    state = optim.sgd_state(params)
    update = strict(lambda *trees, rate: optim.sgd(*trees, rate=rate, momentum=0.9, weight_decay=0.01), device)
    for step in range(1, 5):
        update(params, gradients(step), state, rate=0.1 / step)
        velocity = 0.9 * velocity + flat(gradients(step)) + 0.01 * expected
        expected = expected - 0.1 / step * velocity
    assert_same(flat(params), expected)
    assert update.cache_info().misses == 1


def test_adam(device):
    params, expected, mean, square = parameters(), flat(parameters()), 0, 0
    state, update = optim.adam_state(params), strict(lambda *trees: optim.adam(*trees), device)
    for step in range(1, 6):
        update(params, gradients(step), state)
        mean = 0.9 * mean + 0.1 * flat(gradients(step))
        square = 0.999 * square + 0.001 * flat(gradients(step)) ** 2
        expected = expected - 1e-3 * (mean / (1 - 0.9**step)) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    assert_same(flat(params), expected)
    assert (state["step"], update.cache_info().misses) == (5, 1)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_update_is_the_epilogue_of_the_weight_gradient(name):
    update, options = getattr(optim, name), {"rate": 0.1} | ({"momentum": 0.9} if name == "sgd" else {})

    def step(w, state, x):
        update(w, grad(lambda w: np.tanh(x @ w).sum())(w), state, **options)

    w, x = normal(40, 50, dtype=np.float32), normal(30, 40, dtype=np.float32)
    kernels = strict(step).explain(w, getattr(optim, f"{name}_state")(w), x).kernels
    assert kernels[-1].kind == "matmul" and name in kernels[-1].operations
    assert sum("[40,50]" in kernel.description.replace(" ", "") for kernel in kernels) == 1


def test_a_parameter_without_a_gradient_is_left_alone():
    params = parameters()
    optim.sgd(params, {"w": None, "more": [np.ones(3)]}, rate=1)
    assert_same(params, {"w": normal(5, 3), "more": [normal(3) - 1]})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: optim.sgd(p, gradients(0), rate=1, momentum=0.9), TypeError, "sgd_state"),
        (lambda p: optim.sgd(p, {"w": p["w"]}, rate=1), ValueError, "'more'"),
        (lambda p: optim.sgd(p, {"w": normal(5, 3), "more": [normal(1)]}, rate=1), ValueError, r"\(3,\).*\(1,\)"),
        (lambda p: optim.sgd(tracejit.freeze(p), gradients(0), rate=1), ValueError, "frozen"),
        (lambda p: optim.sgd([1.0], [1.0], rate=1), TypeError, "in place"),
        (lambda p: optim.adam(p, gradients(0), optim.sgd_state(p)), TypeError, "adam_state"),
        (lambda p: optim.adam(p, gradients(0), optim.adam_state(p), beta2=1), ValueError, "beta2"),
    ],
)
def test_mistakes_change_nothing(call, error, message):
    params = parameters()
    before = copy.deepcopy(params)
    with pytest.raises(error, match=rf"test_optim\.py:\d+.*{message}"):
        call(params)
    assert_same(params, before, exact=True)
