"""A shift that cancels has no part in a derivative, and any other keeps its part."""

import numpy as np
import pytest

import tracejit
from tests.support import normal, strict

LABELS = np.array([2, 0, 3, 3, 1])


def with_shift(function):
    def shifted(x):
        top = x.max(-1, keepdims=True)
        return np.sum(np.sin(function(x, top, np.exp(x - top))))

    return shifted


CANCELLING = {
    "softmax": lambda x, top, e: e / e.sum(-1, keepdims=True),
    "logsumexp": lambda x, top, e: top[:, 0] + np.log(e.sum(-1)),
    "late division": lambda x, top, e: (e @ x) * (1 / e.sum(-1))[:, None],
    "picked": lambda x, top, e: np.log(e.sum(-1)) - (x - top)[np.arange(5), LABELS],
    "masked": lambda x, top, e: (kept := np.where(np.tri(5, dtype=bool), e, 0)) / kept.sum(-1, keepdims=True),
    "temperature": lambda x, top, e: (hot := np.exp((x - top) / 3)) / hot.sum(-1, keepdims=True),
}
REMAINING = {
    "unnormalised": lambda x, top, e: e,
    "epsilon": lambda x, top, e: e / (e.sum(-1, keepdims=True) + 0.5),
    "other axis": lambda x, top, e: e / e.sum(0),
    "other rows": lambda x, top, e: e / e.sum(-1),
    "transposed": lambda x, top, e: e.T / e.sum(-1, keepdims=True),
    "squared": lambda x, top, e: e * e / e.sum(-1, keepdims=True),
    "contracted": lambda x, top, e: (x @ e) / e.sum(-1, keepdims=True),
    "picked from other rows": lambda x, top, e: np.log(e.sum(-1)) - (x - top)[LABELS, np.arange(5)],
    "floored": lambda x, top, e: (kept := np.maximum(e, 0.3)) / kept.sum(-1, keepdims=True),
    "summed shifts": lambda x, top, e: (x - top).sum(-1) + top[:, 0],
}


@pytest.mark.parametrize("name", CANCELLING | REMAINING)
def test_the_gradient_is_that_of_finite_differences(name):
    function, x = with_shift((CANCELLING | REMAINING)[name]), normal(5, 5)
    steps = 1e-6 * np.eye(25).reshape(25, 5, 5)
    expected = np.reshape([function(x + step) - function(x - step) for step in steps], (5, 5)) / 2e-6
    gradient = strict(tracejit.grad(function))
    np.testing.assert_allclose(gradient(x), expected, atol=1e-7)
    assert ("not_equal" not in str(gradient.explain(x).graph)) == (name in CANCELLING)


def test_second_derivatives():
    function, x, direction = with_shift(CANCELLING["softmax"]), normal(5, 5), normal(5, 5, seed=1)
    gradient = strict(tracejit.grad(function))
    expected = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
    found = strict(tracejit.grad(lambda x: np.sum(tracejit.grad(function)(x) * direction)))(x)
    np.testing.assert_allclose(found, expected, atol=1e-7)
