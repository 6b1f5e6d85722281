"""The optimisers against their formulas."""

import copy

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict
from tracejit import grad, optim, tree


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
        (lambda p: optim.sgd([p["w"], np.float16([1])], [p["w"], np.ones(1)], rate=1), TypeError, "float16.*sgd_state"),
        (lambda p: optim.clip_by_norm(p, 0), ValueError, "limit"),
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


HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
STATES = {"sgd": optim.sgd_state, "adam": optim.adam_state, "adamw": optim.adam_state}


@HALVES
@pytest.mark.parametrize("name", STATES)
def test_small_steps_add_up_in_16_bit_parameters(name, dtype, device):
    update = strict(lambda *trees: getattr(optim, name)(*trees, rate=1e-4, weight_decay=0.1), device)
    params = {"narrow": np.ones(3, dtype), "wide": np.ones(3, np.float32)}
    state, slopes = STATES[name](params), {key: np.ones_like(x) for key, x in params.items()}
    for _ in range(60):
        update(params, slopes, state)
    assert (params["wide"] < 0.995).all()
    assert_same(state["master"], {"narrow": params["wide"], "wide": None}, exact=True)
    assert_same(params["narrow"], params["wide"].astype(dtype), exact=True)


@HALVES
def test_an_assignment_between_steps_replaces_the_copy(dtype):
    w = np.ones(2, dtype)
    state = optim.sgd_state(w)
    optim.sgd(w, np.ones_like(w), state, rate=2**-14)
    w[0] = 4
    optim.sgd(w, np.ones_like(w), state, rate=2**-14)
    assert state["master"].tolist() == [4 - 2**-14, 1 - 2**-13]


@pytest.mark.parametrize("wrap", [strict, lambda function: function])
def test_a_state_that_was_saved_without_copies_gains_them(wrap):
    params, update = [np.ones(2, np.float16)], wrap(lambda *trees: optim.adam(*trees, rate=1e-4))
    state = {"step": np.array(0), "mean": [np.zeros(2, np.float32)], "square": [np.zeros(2, np.float32)]}
    for _ in range(10):
        update(params, [np.ones(2, np.float16)], state)
    assert_same(state["master"], [np.full(2, 0.999, np.float32)])
    assert_same(params, [np.full(2, 0.999, np.float16)], exact=True)


def test_adamw_decays_the_parameters_and_not_the_gradients(device):
    params, plain = parameters(), parameters()
    states = optim.adam_state(params), optim.adam_state(plain)
    update = strict(lambda *trees: optim.adamw(*trees, rate=0.1, weight_decay=0.5), device)
    for step in range(3):
        update(params, gradients(step), states[0])
        for x in tree.leaves(plain):
            x *= 0.95
        optim.adam(plain, gradients(step), states[1], rate=0.1)
    assert_same(params, plain)


def test_clip_by_norm(device):
    clip = strict(lambda grads, limit: optim.clip_by_norm(grads, limit), device)
    grads = {"a": np.float16([3, 0]), "b": [np.float32([-4]), None]}
    halved = {"a": np.float16([1.5, 0]), "b": [np.float32([-2]), None]}
    for limit, expected in (2.5, halved), (5.0, grads), (np.inf, grads):
        assert_same(clip(grads, limit), (expected, np.float64(5)), exact=True)


def test_clipping_huge_zero_and_no_gradients():
    assert_same(optim.clip_by_norm(np.float32([3e30, 4e30]), 1)[0], np.float32([0.6, 0.8]))
    assert_same(optim.clip_by_norm(np.zeros(2), 1), (np.zeros(2), np.float64(0)), exact=True)
    assert optim.clip_by_norm([None], 1) == ([None], 0)
