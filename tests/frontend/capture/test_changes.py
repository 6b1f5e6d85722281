"""Whatever a function changes, it changes once on every call."""

import dataclasses
import gc
import types

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict

SCENES = []


def scene(build):
    """It returns a function of one array, and a function that reports the state around it."""
    SCENES.append(build)
    return build


@scene
def optimizer():
    class Adam:
        def __init__(self):
            self.weights, self.moments, self.count, self.rate = {"w": np.ones(3)}, {}, 0, 0.1

        def step(self, x):
            self.count += 1
            self.rate *= 0.9
            for name, weights in self.weights.items():
                self.moments[name] = 0.9 * self.moments.get(name, np.zeros_like(x)) + 0.1 * x
                weights -= self.rate * self.moments[name] / (1 - 0.9**self.count)
            self.last = x.sum()

    adam = Adam()
    return adam.step, lambda: vars(adam)


@scene
def nonlocals():
    total, count = np.zeros(3), 0

    def function(x):
        nonlocal total, count
        total, count = total + x, count + 1
        return total / count

    return function, lambda: (total, count)


@scene
def module_globals():
    source = "def function(x):\n    global count, last\n    count += 1\n    last = x * count"
    exec(source, variables := {"count": 0})
    return variables["function"], lambda: (variables["count"], variables["last"])


@scene
def class_attributes():
    class Counted:
        calls, temporary = 0, 1

        def __call__(self, x):
            type(self).calls += 1
            if hasattr(Counted, "temporary"):
                del Counted.temporary
            return x * self.calls

    return Counted(), lambda: (Counted.calls, hasattr(Counted, "temporary"))


@scene
def function_attributes():
    def function(x):
        function.calls = getattr(function, "calls", 0) + 1
        return x * function.calls

    return function, lambda: function.calls


@scene
def logs():
    losses, record = [], types.SimpleNamespace(rows=[])

    def function(x):
        losses.append(float(x.sum()))
        record.rows.extend([x * 2, {"largest": x.max()}])

    return function, lambda: (losses, record.rows)


@dataclasses.dataclass(slots=True)
class Buffers:
    front: np.ndarray
    back: np.ndarray


@scene
def swapped_buffers():
    buffers, table = Buffers(np.zeros(3), np.ones(3)), {"a": 1.0, "b": 2.0}

    def function(x):
        buffers.back[:] = buffers.front + x
        buffers.front, buffers.back = buffers.back, buffers.front
        key = next(iter(table))
        table[key] = table.pop(key) * 2

    return function, lambda: (buffers, list(table.items()))


@pytest.mark.parametrize("build", SCENES, ids=lambda build: build.__name__)
def test_state_follows_numpy_and_the_traces_settle(build):
    (ours, our_state), (theirs, their_state) = build(), build()
    compiled = strict(ours)
    with interpreting():
        for seed in range(8):
            assert_same(compiled(normal(3, seed=seed)), theirs(normal(3, seed=seed)))
            assert_same(our_state(), their_state())
    assert compiled.cache_info().misses <= 3


def test_a_log_that_is_also_read():
    def function(x, losses):
        losses.append(x.sum())
        return losses[0] + len(losses)

    compiled, losses = strict(function), []
    with interpreting():
        for seed in range(4):
            check(function, normal(3, seed=seed), losses, compiled=compiled)


def test_identity_survives():
    def function(x, box):
        box["view"], box["new"] = x[1:], x + 1
        return x, box, box["new"]

    x, box = normal(3), {}
    same, same_box, new = strict(function)(x, box)
    assert same is x and same_box is box and new is box["new"] and box["view"].base is x


def test_results_are_never_overwritten():
    compiled = strict(lambda x: (x + 1, np.zeros(2), [1]))
    first = compiled(np.zeros(2))
    first[1][:], first[2][0] = 5, 5
    assert_same(compiled(np.ones(2)), (np.full(2, 2.0), np.zeros(2), [1]))
    assert_same(first[0], np.ones(2))


def add_then_read(a, b):
    a += 1
    return b * 2


def test_one_array_passed_twice():
    compiled, x = strict(add_then_read), normal(3)
    for args in ((x, normal(3)), (x, x), (x, normal(3))):
        check(add_then_read, *args, compiled=compiled)


def test_overlapping_arguments():
    compiled, ours, theirs = tracejit.compile(add_then_read), np.arange(6.0), np.arange(6.0)
    assert_same(compiled(ours[:3], ours[3:]), add_then_read(theirs[:3], theirs[3:]))
    assert_same(compiled(ours[::2], ours[1::2]), add_then_read(theirs[::2], theirs[1::2]))
    assert_same(compiled(ours[:3], ours[1:4]), add_then_read(theirs[:3], theirs[1:4]))
    with pytest.warns(tracejit.FallbackWarning, match="overlaps"):
        assert_same(compiled(ours[:3], ours.view(int)[1:4]), add_then_read(theirs[:3], theirs.view(int)[1:4]))
    with pytest.raises(tracejit.TraceError, match="a \\+= 1"):
        strict(add_then_read)(ours[:3], ours.view(int)[1:4])
    assert_same(ours, theirs)


def test_printing_happens_on_every_call(capsys):
    compiled = strict(lambda x: print("shape", x.shape, sep="="))
    compiled.explain(normal(2))
    compiled(normal(2))
    compiled(normal(2))
    assert capsys.readouterr().out == "shape=(2,)\n" * 2


@pytest.mark.filterwarnings("error")
def test_copies_are_not_finalized():
    class Resource:
        def __del__(self):
            print(self.unread + 1, file=self)

        def write(self, text):
            pass

    resource = Resource()
    resource.unread = 1
    strict(lambda resource: None)(resource)
    gc.collect()
