"""The callable that `compile` returns: its cache, its manners as an object, and `freeze`."""

import contextlib
import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, normal, strict


@strict
def double(x):
    """Twice x."""
    return x * 2


class Model:
    def __init__(self):
        self.weights = np.ones(3)
        self.bound = strict(self.plain)

    def plain(self, x):
        return x * self.weights

    @strict
    def forward(self, x):
        return x * self.weights

    @strict
    @classmethod
    def name(cls):
        return cls.__name__

    @staticmethod
    @strict
    def negate(x):
        return -x


def test_one_trace_for_each_signature():
    compiled = strict(lambda x: x + 1)
    for x in [normal(2, 3), normal(3, 2).T, normal(2, 3, dtype=np.float32), normal(3)] * 2:
        check(compiled.function, x, compiled=compiled)
    assert compiled.cache_info()[:2] == (4, 4)


def test_it_looks_like_the_function():
    assert (double.__name__, double.__doc__, str(inspect.signature(double))) == ("double", "Twice x.", "(x)")


def test_methods_look_like_methods():
    model, x = Model(), normal(3)
    assert_same((model.forward(x), Model.forward(model, x=x), model.negate(x), model.name()), (x, x, -x, "Model"))
    assert model.forward.explain(x).kernels
    assert model.forward == model.forward != Model().forward
    assert model.forward.__self__ is model
    assert (model.forward.__name__, str(inspect.signature(model.forward))) == ("forward", "(x)")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copying(duplicate):
    model, x = Model(), normal(3)
    model.bound(x)
    other = duplicate(model)
    other.weights *= 2
    assert_same((other.bound(x), duplicate(other.forward)(x), model.bound(x)), (x * 2, x * 2, x))
    assert duplicate(double) is double


def test_disabling(monkeypatch):
    monkeypatch.setenv("TRACEJIT_DISABLE", "1")
    compiled = strict(lambda x: x if x.sum() > 0 else -x)
    assert_same(compiled(-np.ones(2)), np.ones(2))
    assert compiled.cache_info() == (0, 0, 0, 0)
    assert_same(tracejit.grad(lambda x: (x * x).sum())(np.ones(2)), np.full(2, 2.0))


@pytest.mark.parametrize("refused", [False, True])
def test_arguments_are_not_kept_alive(refused):
    compiled = strict(lambda model, xs: model.plain(xs[0]) + (np.random.rand() if refused else 1))
    model, x = Model(), normal(3)
    del model.bound
    references = [weakref.ref(item) for item in (model, model.weights, x)]
    gc.disable()
    try:
        with contextlib.suppress(tracejit.TraceError):
            compiled(model, [x])
        del model, x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_threads_racing_on_the_first_call():
    compiled, barrier = strict(lambda x, rate: x * rate), threading.Barrier(6)

    def work(number):
        barrier.wait()
        for _ in range(50):
            for x in (normal(3, seed=number), normal(4, seed=number)):
                assert_same(compiled(x, float(number)), x * number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert compiled.cache_info().misses == 2


def test_freeze_is_a_snapshot():
    original = {"layers": [normal(3), normal(3, seed=1)], "rate": 0.5}
    frozen = tracejit.freeze(original)
    compiled = strict(lambda x, tree: x * tree["layers"][0] * tree["rate"] + len(tree))
    expected = compiled.function(normal(3), original)
    original["layers"][0][:] = 0
    for tree in (frozen, pickle.loads(pickle.dumps(frozen)), frozen):
        assert_same(compiled(normal(3), tree), expected)
    with pytest.raises(TypeError):
        frozen["rate"] = 1
    with pytest.raises(ValueError):
        frozen["layers"][0].flags.writeable = True


def test_a_frozen_array_that_is_gone_matches_nothing():
    compiled, bias = strict(lambda x, bias: x * 1 if bias is None else x + bias), tracejit.freeze(np.ones(3))
    compiled(normal(3), bias)
    reference = weakref.ref(bias)
    del bias
    gc.collect()
    assert reference() is None
    assert_same(compiled(normal(3), None), normal(3))
