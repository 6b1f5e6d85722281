"""Programs that keep state the way people write them, and arguments that share memory."""

import dataclasses
import itertools
from collections import deque

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting():
        yield


class Dense:
    def __init__(self, inputs, outputs):
        self.weights, self.seen, self.slopes = normal(inputs, outputs), None, {}

    def __call__(self, x):
        self.seen = x
        return x @ self.weights

    def backward(self, slope):
        self.slopes["weights"] = self.seen.T @ slope
        return slope @ self.weights.T


class Trainer:
    def __init__(self):
        self.layers, self.losses, self.steps, self.best = [Dense(3, 4), Dense(4, 1)], [], 0, float("inf")

    @property
    def rate(self):
        return 0.1 / (1 + self.steps)

    def step(self, x):
        for layer in self.layers:
            x = layer(x)
        loss, slope = np.mean(x**2), 2 * x / len(x)
        for layer in reversed(self.layers):
            slope = layer.backward(slope)
            layer.weights = layer.weights - self.rate * layer.slopes["weights"]
        self.steps += 1
        self.losses.append(float(loss))
        self.best = min(self.best, loss)


def test_a_network_that_caches_on_itself():
    ours, theirs, step = Trainer(), Trainer(), strict(Trainer.step)
    for seed in range(8):
        step(ours, normal(2, 3, seed=seed))
        theirs.step(normal(2, 3, seed=seed))
    assert_same(*[(net.losses, net.steps, net.best, [*map(vars, net.layers)]) for net in (ours, theirs)])
    assert step.cache_info().misses <= 3


def test_only_the_methods_that_are_used_are_guarded():
    class Model:
        def used(self, x):
            return x + 1

        def unused(self, x):
            return x

    compiled = strict(lambda model, x: (model.used(x), vars(type(model))["used"](model, x)))
    for method, expected, misses in (("none", 1, 1), ("unused", 1, 1), ("used", -1, 2)):
        if method != "none":
            setattr(Model, method, lambda self, x: x - 1)
        assert_same(compiled(Model(), np.zeros(1)), (np.full(1, float(expected)),) * 2)
        assert compiled.cache_info().misses == misses


def smoothed(x, window):
    window.append(x * 2)
    return np.stack(window).mean(0), sum(window) / len(window), list(deque(x, maxlen=2))


def improvement(x, history):
    change = x.sum() - history[-1] if history else x.sum()
    history.append(x.sum())
    return change / len(history), np.mean(history[-3:]), history[-1]


@pytest.mark.parametrize(("function", "make"), [(smoothed, lambda: deque(maxlen=3)), (improvement, list)])
def test_a_history_that_is_read_settles(function, make):
    compiled, ours, theirs = strict(function), make(), make()
    for seed in range(12):
        assert_same(compiled(normal(3, seed=seed), ours), function(normal(3, seed=seed), theirs))
    assert_same(list(ours), list(theirs))
    assert compiled.cache_info().misses <= 4


def test_early_stopping():
    @dataclasses.dataclass
    class Watch:
        best: float = np.inf
        waited: int = 0
        kept: np.ndarray = None

    def watch(state, x):
        if (loss := (x * x).sum()) < state.best:
            state.best, state.waited, state.kept = loss, 0, x.copy()
        else:
            state.waited += 1
        return state.waited > 2

    compiled, state = strict(watch), Watch()
    for seed in range(12):
        check(watch, state, normal(3, seed=seed), compiled=compiled)


def shifted(a, b):
    a += 10
    return a.sum() * b, b


VIEWS = [
    lambda m: m,
    lambda m: m[1:],
    lambda m: m[::-1, 1:5:2].T,
    lambda m: m[2],
    lambda m: m[:, None, 3],
    lambda m: m[1, 3, ...],
    lambda m: m.ravel("K")[5:17].reshape(2, 2, 3)[:, ::-1, 1:],
]


@pytest.mark.filterwarnings("ignore::tracejit.RetraceWarning")
@pytest.mark.parametrize("order", "CF")
def test_arguments_may_overlap(order):
    compiled = strict(shifted)
    for first, second in itertools.product(VIEWS, repeat=2):
        ours, theirs = (normal(4, 6).copy(order) for _ in range(2))
        for _ in range(2):
            assert_same(compiled(first(ours), second(ours)), shifted(first(theirs), second(theirs)))
        assert_same(ours, theirs)


def test_an_overlap_is_noticed_whenever_it_comes():
    compiled, ours, theirs = strict(shifted), np.arange(9.0), np.arange(9.0)
    for start in (5, 5, 3, 1, 4, 3, 5):
        assert_same(compiled(ours[:4], ours[start : start + 4]), shifted(theirs[:4], theirs[start : start + 4]))
    assert compiled.cache_info().misses == 3
    with pytest.raises(tracejit.TraceError, match="overlaps"):
        compiled(ours[:4], ours.view(np.int64)[2:6])
    assert_same(ours, theirs)


def test_byte_swapped_arrays_keep_their_order_where_numpy_does():
    x = np.arange(4.0).astype(np.dtype(float).newbyteorder())
    check(lambda x, y: (y * x + x[1:2], np.sqrt(x), x.sum(), 2 - x, x[0], x.astype(int), x), x, np.ones(4))
    for function in (np.copy, lambda x: x[1:], lambda x: x.__iadd__(1), lambda x: np.add(x, 1, out=x)):
        check(function, x)


def test_an_aux_result_may_be_a_strided_argument():
    x = normal(4, 10)[:, ::5]
    assert_same(tracejit.grad(lambda x: (x.sum(), (x[1], x)), has_aux=True)(x)[1], (x[1], x))


def test_a_class_keeps_annotations_that_stand_in_its_dictionary():
    """`from __future__ import annotations` puts them there in every version of Python."""
    kind = type("Settings", (), {"__annotations__": {"rate": "float"}, "rate": 2.0, "__module__": __name__})
    members = dict(vars(kind))
    check(lambda x: x * kind.rate, np.ones(2))
    assert vars(kind) == members
