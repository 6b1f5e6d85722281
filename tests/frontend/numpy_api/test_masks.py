"""What a mask selects compiles to fixed shapes, so one trace serves every mask."""

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit import tree


def stored(x, y):
    x[x > 0] = np.sqrt(x[x > 0])
    y[x < 0] += x[x < 0] * 2
    y[~(x < 1)] = x[~(x < 1)]
    return x, y


def stored_through_views(x, y):
    inner, rows = x[1:, ::-1], y[:, 0] > 0
    inner[inner > 0] **= 2
    x[rows] = y[0]
    x[rows, 1] -= y[rows][:, 2]
    y[:, x[0] > 0] /= x[:, :1] ** 2 + 1
    cube = y.reshape(3, 2, 5)
    cube[1, :, x[2] > 0] = x[:2].T[x[2] > 0]
    return x, y


def changed_in_place(x, y):
    part = x[y > 0]
    part *= part
    np.log1p(part, out=part)
    part[part > 0.5] = 0.5
    rows = x[y[:, 0] > 0]
    rows[:, 1] += rows.T[0]
    return part.sum(), part[part < 0.3].sum(), rows.sum(0), x


def by_position(x, y):
    chosen = np.where(y > 0)
    x[chosen] = x[chosen] * y[chosen]
    i, j = np.nonzero(x[:-1] > 0)
    y[i + 1, j] -= x[i, j]
    (rows,) = np.where(x[:, 0] > 0)
    y[rows // 2] = x[rows]
    np.add.at(x, (np.flatnonzero(y[:, 1] > 0) % 2, 0), y[y[:, 1] > 0, 2])
    return x, y, np.argwhere(y > 0).sum(0)


def unchosen_indices_are_wild(x, y):
    positions, valid = (y * 4).astype(int), abs(y) < 1
    x[valid] = y[0][positions[valid]]
    return x, (2 ** positions[positions > 0]).sum()


def summed(x, y):
    part, rows = x[y > 0], x[y[:, 0] > 0]
    return [
        (part.sum(), part.prod(), part.any(), (part > 0).all(), np.log(x[x > 0]).sum(), part.max(initial=0)),
        (np.sum(rows, 0), rows.sum(), rows.sum(keepdims=True), rows.max(1).sum(), x[:, y[0] > 0].sum(1)),
        (part @ y[y > 0], rows.T @ np.log(abs(rows)), np.tanh(rows @ y.T).sum(0), part.cumsum().sum()),
        (np.where(part > 0, part, 1).sum(), part.clip(0, 1).astype(np.float32).sum(dtype=float) > 1),
    ]


def averaged(x, y):
    part, rows = x[y > 0], x[y[:, 0] > 0]
    return part.mean(), part.var(), np.std(part, ddof=1), np.mean(rows, axis=0), rows.std(0), (part > 0).mean()


def counted(x, y):
    part, rows = x[y > 0], x[y[:, 0] > 0]
    return len(part), part.size, rows.shape, rows.size / x.size, np.count_nonzero(part > 0), np.vdot(part, part.ravel())


def with_a_single_boolean(x, y):
    element = x[0, 0, ...]
    element[y[0, 1] > 0] += 1
    return x[y[0, 1] > 0].sum(0), x[True]


def extremes(x, y):
    part, rows = x[y > 0], x[y[:, 0] > 0]
    return part.max(), np.min(part), part.argmax(), rows.min(0), rows.argmin(0), (part - part.mean()).max()


FOR_ANY_MASK = [
    stored,
    stored_through_views,
    changed_in_place,
    by_position,
    unchosen_indices_are_wild,
    summed,
    averaged,
    counted,
    with_a_single_boolean,
]


def arguments(seed):
    x, y = normal(6, 5, seed=seed), normal(6, 5, seed=seed + 100)
    y[:2, 0] = 0.5, 0.7
    return x, y


@pytest.mark.parametrize("function", [*FOR_ANY_MASK, extremes])
def test_one_trace_serves_every_mask(function):
    compiled = strict(function)
    with interpreting():
        for seed in range(6):
            check(function, *arguments(seed), compiled=compiled)
        for sign in (1, -1) if function in FOR_ANY_MASK else (1,):
            check(function, *[sign * abs(a) for a in arguments(0)], compiled=compiled)
    assert compiled.cache_info().misses == 1


@pytest.mark.parametrize("function", [stored, by_position, averaged, extremes])
def test_compiled(function, device):
    check(function, *arguments(1), device=device)


@pytest.mark.parametrize("function", [stored, stored_through_views, changed_in_place, by_position, averaged, extremes])
def test_gradients(function):
    def scalar(pair):
        leaves = tree.leaves(function(pair[0] * 1, pair[1] * 1))
        return sum(np.sum(np.sin(leaf + np.arange(np.size(leaf)).reshape(np.shape(leaf)))) for leaf in leaves)

    point, direction = np.array(arguments(2)), normal(2, 6, 5)
    with interpreting():
        gradient = tracejit.grad(scalar)(point)
    ahead, behind = (in_numpy(scalar, point + step * direction) for step in (1e-6, -1e-6))
    assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_what_is_not_chosen_leaks_into_no_derivative():
    def loss(w, x, rows):
        return np.sum((np.sqrt(x[rows] * w - 2) @ w) ** 2)

    def derivatives(function, *args):
        first = tracejit.grad(function, (0, 1))
        return first(*args), tracejit.grad(lambda *a: sum(g.sum() for g in first(*a)), (0, 1))(*args)

    w, x, rows = np.array([1.0, 1.5]), np.array([[3.0, 4], [np.nan, -1], [5, 6], [np.inf, 0]]), np.arange(4) % 2 == 0
    with interpreting():
        actual, expected = derivatives(loss, w, x, rows), derivatives(lambda w, x: loss(w, x, ...), w, x[rows])
    for (by_w, by_x), (wanted_w, wanted_x) in zip(actual, expected):
        assert_same([by_w, by_x[rows]], [wanted_w, wanted_x])
        assert not by_x[~rows].any()


@pytest.mark.parametrize("extreme", [np.max, np.min, np.argmax])
def test_an_extreme_of_nothing_raises_after_the_earlier_writes(extreme):
    def function(x):
        x += 1
        return extreme(x[x > 9])

    x = np.zeros(3)
    with pytest.raises(ValueError, match=r"test_masks.py:\d+ .*(zero-size|empty)"):
        strict(function)(x)
    assert x.tolist() == [1, 1, 1]


def test_stored_values_must_be_as_many_as_the_chosen():
    def store(x, values):
        x[x > 0] = values

    compiled = strict(store)
    check(store, np.array([[1.0, -1], [2, 3]]), normal(3), compiled=compiled)
    check(store, np.array([[-1.0, 1], [2, 3]]), normal(3), compiled=compiled)
    with pytest.raises(ValueError, match="cannot assign 3 input values to the 4"):
        compiled(np.ones((2, 2)), normal(3))


def with_shared_memory(x):
    rows = x[x[:, 0] > 0]
    column = rows.T[1]
    column += 1
    rows[0] *= 2
    column *= column
    return rows, column


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[x > 0], x[:, x[0] > 0], x[x > 9], np.nonzero(x > 0), np.argwhere(x < 0)),
        lambda x: (x[x > 0][::-1] + np.ones(x[x > 0].shape), x[x > 0][:, None] * x[x < 0], list(x[x > 1])),
        lambda x: x[np.ix_(x[:, 0] > 0, x[0] > 0)],
        with_shared_memory,
    ],
)
def test_a_length_that_is_needed_is_guarded(function):
    compiled, x = strict(function), arguments(0)[1]
    with interpreting():
        for argument in (x, x[::-1] * 1.01, x + 0.4, x):
            check(function, argument.copy(), compiled=compiled)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0), (0, 2, 1)], ids=str)
def test_a_selection_has_the_layout_that_decides_whether_a_reshape_is_a_view(order):
    def overwrite_flat(x, mask):
        selections = [x[mask], x[:, mask], x[..., mask], x[mask] + 1, x[mask][mask[mask]], x[x[..., 0] > 0]]
        for selection in selections:
            selection.reshape(-1)[::2] = 9
        return selections

    with interpreting():
        check(overwrite_flat, normal(4, 4, 4).transpose(order), np.array([True, False, True, True]))


def test_rows_that_are_looked_up_by_pairs_take_memory_for_the_chosen_pairs_alone():
    def distances(frames, near):
        first, second = np.nonzero(near)
        return np.linalg.norm(frames[:, first] - frames[:, second], axis=-1).mean(axis=1)

    frames, compiled = normal(20, 30, 3), strict(distances)
    with interpreting():
        for k in (1, 2, 3, 4):
            check(distances, frames, np.eye(30, k=k, dtype=bool), compiled=compiled)
    assert compiled.cache_info().misses <= 2
    assert "20,900" not in compiled.explain(frames, np.eye(30, k=1, dtype=bool)).graph
