"""Subscripts: random ones against NumPy, and what happens when they are wrong."""

import random
from contextlib import nullcontext

import numpy as np
import pytest

import tracejit
from tests.support import check, interpreting, normal, strict


def random_item(rng, extent):
    def indices(*shape):
        return np.array([rng.randrange(-extent, extent) for _ in range(np.prod(shape, dtype=int))], int).reshape(shape)

    def bound():
        return rng.choice([None, rng.randint(-extent - 1, extent + 1)])

    return rng.choice(
        [
            slice(None),
            slice(bound(), bound(), rng.choice([None, 2, -1, -2])),
            slice(bound(), None, rng.choice([None, 3, -1])),
            rng.randrange(-extent, extent),
            indices(),
            indices(3).astype(np.int8),
            indices(2, 1),
            indices(3, 2).T,
            indices(3).tolist(),
            indices(1),
        ]
    )


def random_subscript(seed):
    """An array and a key for it. The key's arrays and integers reach the function as arguments."""
    rng = random.Random(seed)
    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
    items = [random_item(rng, extent) for extent in shape]
    start = rng.randint(0, len(items))
    match rng.randrange(3):
        case 0:
            items[start : rng.randint(start, len(items))] = [...]
        case 1:
            del items[start:]
    for _ in range(rng.randrange(3)):
        items.insert(rng.randint(0, len(items)), None)
    return np.array(normal(*shape, seed=seed), order=rng.choice("CF")), tuple(items)


def read(x, key, new):
    return x[key]


def store(x, key, new):
    x[key] = new


def add(x, key, new):
    x[key] += new


def write_to_result(x, key, new):
    """Whether the write reaches `x`, or the selection, tells views from copies."""
    selected = x[key]
    selected += new
    flat = selected.reshape(-1)
    flat *= 2
    return selected


def add_at(x, key, new):
    np.add.at(x, key, new)


@pytest.mark.parametrize("action", [read, store, add, write_to_result, add_at])
@pytest.mark.parametrize(("mode", "seeds"), [(interpreting, range(300)), (nullcontext, range(300, 308))])
def test_random_subscripts(action, mode, seeds):
    for seed in seeds:
        x, key = random_subscript(seed)
        new = normal(*np.shape(x[key]), seed=seed + 1)
        if any(np.isfortran(item) for item in key if isinstance(item, np.ndarray)):
            new = normal(*x.shape, seed=seed + 1)[key]  # NumPy does not say which of several stores to a cell wins
        with mode():
            check(action, x, key, new, exact=True)


def test_gradients_of_random_subscripts():
    for seed in range(100):
        x, key = random_subscript(seed)
        weights, expected = normal(*np.shape(x[key])), np.zeros(x.shape)
        np.add.at(expected, key, weights)
        with interpreting():
            gradient = tracejit.grad(lambda x, key, weights: np.sum(x[key] * weights))(x, key, weights)
        np.testing.assert_allclose(gradient, expected)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: x[[i[0], 0]],
        lambda x, i: x[[]],
        lambda x, i: (x[0, i[0, ...]], x[0, i[0, ...], ...]),
        lambda x, i: np.take(x, []),
        lambda x, i: x[np.ix_([0, 2], [1, 3])],
        lambda x, i: x[[True, False, True]],
        lambda x, i: x[x.argmax(0), np.arange(4)],
        lambda x, i: x[:0][i[:0]],
        lambda x, i: (x.item(5), x.item(1, 2), x.item((2, -1))),
    ],
)
def test_other_selections(select):
    with interpreting():
        check(select, normal(3, 4), np.array([2, -1]), exact=True)


@pytest.mark.parametrize("wrong", [3, -4, 2**40])
def test_an_index_out_of_range_names_the_line_and_stores_nothing(wrong):
    def update(x, total, index):
        total += 1
        x[index] = 0

    compiled, x, total = strict(update), np.ones(3), np.zeros(2)
    with pytest.raises(IndexError, match=rf"test_indexing.py:\d+ .*x\[index\] = 0.*index {wrong} is out of bounds"):
        compiled(x, total, np.array([0, wrong]))
    assert x.all() and total.tolist() == [1, 1]
    check(update, x, total, np.array([0, -3]), compiled=compiled)


def test_a_changing_integer_index_is_checked_on_every_call():
    compiled, x = strict(lambda x, row: x[row] * 2), normal(3, 4)
    for row in (0, 1, -1, 2):
        np.testing.assert_array_equal(compiled(x, row), x[row] * 2)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        compiled(x, 3)


@pytest.mark.parametrize("key", [3, (0, 4), (0, 0, 0), 1.0, "a", [0.0], (..., ...), [True, False], ([0, 1], [0, 1, 2])])
def test_wrong_subscripts(key):
    with pytest.raises(IndexError):
        strict(lambda x: x[key])(normal(3, 4))


@pytest.mark.parametrize("key", [0, (0, 0), [0, 1], np.s_[:, :2]])
def test_storing_the_wrong_shape(key):
    with pytest.raises(ValueError):
        strict(store)(normal(3, 4), key, normal(5))
