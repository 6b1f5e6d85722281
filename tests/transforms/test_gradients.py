"""The interface of grad, value_and_grad and vjp, and derivatives whose exact values are known."""

import math
import statistics
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support import assert_same, normal, strict
from tracejit import TraceError, grad, jvp, nn, scan, value_and_grad, vjp

X = np.array([1.0, 2.0, 3.0])
X.flags.writeable = False


def test_exact_polynomials_of_python_integers():
    assert grad(lambda a, b, c, d: a + b * c * d, (0, 1, 2, 3))(1, 2, 3, 4) == (1, 12, 8, 6)

    def y(a, b):
        return a * a + a * b

    assert grad(y, (0, 1))(2, 3) == (7, 2)
    assert grad(grad(y), (0, 1))(2, 3) == (2, 1)
    assert value_and_grad(lambda a, b: (a**2 + a + b + 3) ** 2 + b, (0, 1))(2, 3) == (147, (120, 25))


def test_exact_product_of_integer_matrices():
    a, b, ones = np.arange(6).reshape(2, 3), np.arange(12).reshape(3, 4), np.ones((2, 4))
    assert_same(vjp(np.matmul, a, b)[1](ones), (ones @ b.T, a.T @ ones), exact=True)
    assert_same(grad(lambda a, b: (a @ b).sum(), (0, 1))(a, b), (ones @ b.T, a.T @ ones), exact=True)


def test_exact_exponential():
    assert_same(grad(lambda x: np.sum(np.exp(x) * (np.exp(x) + 1)))(X), 2 * np.exp(2 * X) + np.exp(X))


def test_untouched_and_unused_inputs():
    assert_same(vjp(lambda x, unused: x, X, X)[1](np.ones(3)), (np.ones(3), np.zeros(3)), exact=True)
    assert_same(grad(lambda x: 1.0)(X), np.zeros(3), exact=True)


@pytest.mark.parametrize(
    ("mode", "expected"), [("constant", [1, 1, 1]), ("edge", [3, 1, 2]), ("reflect", [1, 3, 2]), ("wrap", [2, 2, 2])]
)
def test_padding_has_its_true_adjoint(mode, expected):
    assert grad(lambda x: np.pad(x, (2, 1), mode).sum())(X).tolist() == expected


def test_check_values_of_regularisers():
    x = np.full((5, 2), 0.5)
    assert_same(value_and_grad(lambda x: np.sum(x**2) / (2 * len(x)))(x), (np.float64(0.25), np.full((5, 2), 0.1)))
    assert_same(value_and_grad(lambda x: np.sum(abs(x - 1)) / len(x))(x), (np.float64(1), np.full((5, 2), -0.2)))


def test_check_values_of_a_1d_network():
    def loss(w, x):
        o = nn.relu(nn.max_pool(nn.conv(x, w, padding="valid"), 1)).reshape(len(x), -1)
        return (o.T @ o)[0, 0] / 5

    value, gradient = value_and_grad(loss)(np.full((1, 1, 20), 0.001), np.linspace(0, 100, 100).reshape(5, 1, 20))
    assert value == pytest.approx(1.3264973, abs=1e-7)
    assert gradient[0, 0, [0, -1]] == pytest.approx([113.457810, 151.841649], abs=1e-6)


def test_check_values_of_a_regression():
    x = np.linspace(0, 1, 100)

    def loss(w, b):
        return np.mean((nn.relu(w * x + b) - x - 0.5) ** 2)

    @strict
    def step(w, b):
        value, (dw, db) = value_and_grad(loss, (0, 1))(w, b)
        return value, w - 1e-6 * dw, b - 1e-6 * db

    w = b = 0.1
    assert step(w, b)[0] == pytest.approx(0.7913636, abs=1e-7)
    for _ in range(100):
        _, w, b = step(w, b)
    assert (w, b) == pytest.approx((0.10010029, 0.10016998), abs=1e-8)


Pair = namedtuple("Pair", "left right")


@dataclass
class Layer:
    weight: np.ndarray
    bias: float


@pytest.mark.parametrize("wrap", [lambda function: function, strict], ids=["alone", "inside compile"])
def test_nested_arguments_keep_their_structure_and_dtypes(wrap):
    def loss(scale, model):
        layer, pair = model["layer"], model["pairs"][0]
        return scale * (np.sum(layer.weight * pair.left) + layer.bias), {"left": pair.left * 2}

    single = X.astype(np.float32)
    gradient, aux = wrap(grad(loss, -1, has_aux=True))(2, {"layer": Layer(single, 0.5), "pairs": [Pair(X, None)]})
    assert_same(gradient, {"layer": Layer(2 * single, np.float64(2)), "pairs": [Pair(2 * X, None)]}, exact=True)
    assert_same(aux, {"left": 2 * X})


def test_gradients_are_fresh_and_writable():
    cotangent = np.ones(3)
    arrays = [*grad(lambda a, b: (a + b).sum(), (0, 1))(X, X), *vjp(np.add, X, X)[1](cotangent), cotangent]
    for array in arrays:
        array += 1
    assert all(array.tolist() == [2, 2, 2] for array in arrays)


def test_nesting_keeps_variables_apart():
    assert grad(lambda a: a * grad(lambda b: a + b)(1.0))(1.0) == 1
    assert grad(lambda a: a * grad(lambda b: a * b * b)(a))(2.0) == 24
    assert grad(lambda a: grad(lambda b: (b * b, b**3), has_aux=True)(a)[1])(2.0) == 12
    assert grad(grad(grad(lambda a: a**4)))(2) == 48
    assert grad(lambda a: vjp(np.sin, a)[1](a)[0])(1.0) == pytest.approx(math.cos(1) - math.sin(1))


def test_a_pullback_outlives_its_arguments_and_result():
    x = X.copy()
    y, pullback = vjp(lambda x: x * np.exp(x), x)
    x[:] = y[:] = 0
    for scale in (1, 2):
        assert_same(pullback([scale] * 3), (scale * (X + 1) * np.exp(X),))
    assert_same(grad(lambda cotangent: pullback(cotangent)[0].sum())(X), (X + 1) * np.exp(X))


def test_cotangents_are_matched_by_key():
    _, pullback = vjp(lambda x: {"twice": 2 * x, "thrice": 3 * x, "best": x.argmax()}, X)
    assert_same(pullback({"best": None, "thrice": 0 * X, "twice": X}), (2 * X,))
    for wrong in ({"twice": X, "other": X, "best": 0}, (X, X, 0), X, {"twice": 1.0, "thrice": X, "best": 0}):
        with pytest.raises(ValueError, match="cotangent must match"):
            pullback(wrong)


def doubled(a, b):
    b *= 2
    return np.sum(a * b)


def test_a_write_to_an_argument_reaches_the_caller():
    b = X.copy()
    assert_same(grad(doubled, 1)(X, b), 2 * X)
    assert_same(b, 2 * X)


@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_a_write_to_an_argument_with_two_names_is_refused(argnums):
    x = X.copy()
    with pytest.raises(TraceError, match=r"b \*= 2.*another name"):
        grad(doubled, argnums)(x, x)
    assert_same(x, X)


def test_a_write_to_an_integer_argument_is_refused():
    with pytest.raises(TraceError, match="integer array"):
        grad(doubled, 1)(X, np.arange(3))


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: np.where(x > 0, np.log(x), 3 * x), [-1, 0, 2], [3, 3, 0.5]),
        (lambda x: np.where(x < 5, np.exp(x * x), x), [0, 100], [0, 1]),
        (lambda x: np.sqrt(x)[1:], [0, 4], [0, 0.25]),
        (lambda x: x ** np.arange(4), [0, 0, 0, 0], [0, 1, 0, 0]),
        (lambda x: np.maximum(x, 0) + abs(x), [-1, 0, 1], [-1, 0.5, 2]),
        (lambda x: np.clip(x, 1, 2), [0, 1, 2, 3], [0, 1, 1, 0]),
        (np.max, [4, 1, 4], [0.5, 0, 0.5]),
        (np.prod, [0, 2, 3], [6, 0, 0]),
        (np.std, [1, 1], [0, 0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.logaddexp(x, x), [1e20, -np.inf], [1, 1]),
        (lambda x: np.logaddexp(x, 0), [-np.inf, -1e3, 0, np.inf], [0, 0, 0.5, 1]),
        (lambda x: np.arctan2(x, 1e200) * 1e200, [1e200], [0.5]),
        (lambda x: float(x.sum()) ** 2, [1, 2], [6, 6]),
    ],
)
def test_kinks_and_extremes(function, point, expected):
    assert grad(lambda x: np.sum(function(x)))(np.array(point, float)) == pytest.approx(expected)


def test_second_derivatives_at_special_points():
    assert grad(grad(lambda x: np.where(x > 0, np.sqrt(x), x * x)))(-1.0) == 2
    assert grad(grad(lambda x: np.logaddexp(x, 0)))(0.0) == 0.25
    assert grad(grad(lambda x: x**2))(0.0) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grad(np.sin)(X), TypeError, r"shape \(3,\).*sum.*vjp"),
        (lambda: grad(np.argmax)(X), TypeError, "int64"),
        (lambda: grad(np.sum, has_aux=True)(X), TypeError, "pair"),
        (lambda: grad(np.sum, 1)(X), TypeError, "argnums"),
        (lambda: grad(np.sum, (0, 0))(X), ValueError, "twice"),
        (lambda: grad(np.sum)(X > 0), TypeError, "bool"),
        (lambda: grad(lambda x: statistics.NormalDist().cdf(x))(1.0), TraceError, "cannot be compiled|no derivative"),
    ],
)
def test_mistakes_raise_rather_than_give_zeros(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_python_floats_and_branches_keep_their_derivatives():
    assert_same(grad(lambda x: sum(x.tolist()))(X), np.ones(3))
    assert [grad(lambda x: x if x > 0 else -x)(x) for x in (1.0, -2.0)] == [1, -1]
    assert grad(lambda x: math.sin(x))(1.0) == pytest.approx(math.cos(1.0))


def test_gradients_follow_the_layout_of_their_input():
    x = np.asfortranarray(normal(3, 4))
    gradient = grad(lambda x: np.sum(x * x))(x)
    assert_same(gradient, 2 * x)
    assert gradient.flags.f_contiguous


def rebinding(model):
    model["layers"][0].weight = model["layers"][0].weight * 2
    return model["layers"][0].weight.sum()


@pytest.mark.parametrize(
    "loss", [rebinding, lambda model: model["layers"].pop().weight.sum(), lambda model: model.setdefault("new", 1.0)]
)
def test_a_change_to_a_container_that_would_be_lost_is_refused(loss):
    model = {"layers": [Layer(X, 0.5)]}
    for differentiate in grad(loss), lambda model: vjp(loss, model), lambda model: jvp(loss, (model,), (model,)):
        with pytest.raises(TraceError, match="sets or removes the entry"):
            differentiate(model)
    assert_same(model, {"layers": [Layer(X, 0.5)]})


def test_an_empty_scan_inside_a_scan():
    sequences = normal(3, 1, 2)

    def loss(w):
        def encode(_, sequence):
            return None, scan(lambda h, x: (h @ w + x, h), sequence[0], sequence[1:])[0] @ w

        return scan(encode, None, sequences)[1].sum()

    assert_same(grad(loss)(np.eye(2)), np.outer(sequences.sum((0, 1)), np.ones(2)))
