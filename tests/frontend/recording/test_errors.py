"""A mistake raises what NumPy would, at the user's line, and leaves what NumPy would leave."""

import pickle
import traceback

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict

MISTAKES = {
    "broadcast": lambda x: x + np.ones(4),
    "matmul": lambda x: x @ x,
    "reshape": lambda x: x.reshape(5),
    "axis": lambda x: x.sum(axis=2),
    "index": lambda x: x[2],
    "computed index": lambda x: x[(x[0] * 0 + 9).astype(int)],
    "float index": lambda x: x[0.5],
    "cast": lambda x: np.add(x, 1, out=np.zeros((2, 3), int)),
    "bitwise": lambda x: x & x,
    "attribute": lambda x: x.lenght,
    "function": lambda x: np.summ(x),
    "name": lambda x: missing,  # noqa: F821
    "key": lambda x: {}["missing"],
    "concatenate": lambda x: np.concatenate([x, x.T]),
    "memory": lambda x: x[0, 0] + np.ones((1 << 25, 1 << 25)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    mistake = MISTAKES[name]

    def function(x, state):
        x += 1
        state["calls"] += 1
        return mistake(x)

    with pytest.raises(Exception) as expected:
        mistake(normal(2, 3))
    kind = next(kind for kind in expected.type.__mro__ if not kind.__name__.startswith("_"))
    compiled, x, state = strict(function), normal(2, 3), {"calls": 0}
    for _ in range(2):
        with pytest.raises(kind) as caught:
            compiled(x, state)
        report, line = "".join(traceback.format_exception(caught.value)), mistake.__code__.co_firstlineno
        assert name == "memory" or f"test_errors.py:{line} " in report or f'test_errors.py", line {line},' in report
    assert_same((x, state), (normal(2, 3) + 1 + 1, {"calls": 2}))


def test_the_users_own_error_carries_real_values():
    class RateError(Exception):
        pass

    def function(x, rate):
        if rate < 0:
            raise RateError(rate)
        return x * rate

    compiled = strict(function)
    compiled(normal(2), 1.0)
    with pytest.raises(RateError) as caught:
        compiled(normal(2), -1.0)
    assert_same(caught.value.args, (-1.0,))


def test_an_array_that_has_become_read_only():
    @strict
    def increment(x):
        x += 1

    increment(x := np.zeros(2))
    x.flags.writeable = False
    for target in (x, tracejit.freeze(x)):
        with pytest.raises(ValueError, match="read-only"):
            increment(target)
    assert_same(x, np.ones(2))


def test_missing_arguments():
    with pytest.raises(TypeError, match="missing 1 required"):
        strict(lambda x, y: x)(normal(2))


def test_a_refusal_can_be_pickled():
    with pytest.raises(tracejit.TraceError) as caught:
        strict(lambda x: np.load(__file__))(normal(2))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "kind"), [(lambda x: x if x else -x, ValueError), (lambda x: np.sum(x, axes=0), TypeError)]
)
def test_a_mistake_is_not_taken_for_a_refusal(mistake, kind):
    with pytest.raises(kind, match=r"test_errors\.py"):
        strict(mistake)(np.ones(3))


def index_then_broadcast(x, rows):
    return (x[rows[0]] + x + np.ones(4)).sum()


def loop_then_broadcast(x, rows):
    total = 0.0
    for i in range(len(rows)):
        total = total + x[rows[i]]
    return (total + x + np.ones(4)).sum()


@pytest.mark.parametrize("function", [index_then_broadcast, loop_then_broadcast])
def test_a_derivative_raises_the_first_of_two_mistakes_although_only_the_data_show_it(function):
    gradient = strict(tracejit.grad(function))
    for row, kind in (3, IndexError), (2, ValueError), (-4, IndexError):
        with pytest.raises(kind, match=r"test_errors\.py"):
            gradient(np.ones(3), np.full(40, row))
