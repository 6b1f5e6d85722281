"""Scatters on the GPU, whose stores run at once however they collide."""

import numpy as np
import pytest

import tracejit
from tests.support import check, normal, strict

F4 = np.float32


def assign(x, index, part):
    x[index] = part


def add_at(x, index, part):
    np.add.at(x, index, part)


def arguments(shape, count, dtype):
    """Small whole numbers, whose sums are exact. A third of the indices are the same."""
    rng = np.random.default_rng(count)
    index = np.where(rng.random(count) < 1 / 3, 0, rng.integers(-shape[0], shape[0], count))
    return rng.integers(-3, 4, shape).astype(dtype), index, rng.integers(-3, 4, (count, *shape[1:])).astype(dtype)


@pytest.mark.parametrize(
    ("function", "shape", "count", "dtype"),
    [
        (assign, (300, 12), 1000, F4),
        (assign, (9000,), 60, np.int8),
        (assign, (1,), 60, F4),
        (add_at, (200, 40), 1000, F4),
        (add_at, (9,), 60, np.float16),
        (add_at, (7,), 5000, np.int64),
        (add_at, (300, 5), 100, np.uint32),
        (np.minimum.at, (7,), 600, np.int32),
        (np.maximum.at, (20,), 60, np.float64),
    ],
)
def test_colliding_stores(cuda, function, shape, count, dtype):
    check(lambda *args: function(*args), *arguments(shape, count, dtype), device=cuda, exact=True)


def test_a_product_starts_from_the_element(cuda):
    x, index = np.array([2.0**-100, 2.0**100, 0], F4), np.arange(60) % 3
    factors = np.repeat(np.array([2.0**90, 2.0**90, 2.0**-90, 2.0**-90, *[-1] * 16], F4), 3)
    check(lambda *args: np.multiply.at(*args), x, index, factors, device=cuda, exact=True)


def test_masks_views_and_several_indices(cuda):
    def program(x, y, rows, columns, part):
        chosen = part > 0
        np.add.at(x.T[::2], (rows[chosen], columns[chosen]), part[chosen])
        y[rows[chosen]] = part[chosen]
        return tracejit.vmap(tracejit.grad(lambda row, index: (row[index] ** 2).sum()))(x[:2], columns.reshape(2, -1))

    rng = np.random.default_rng(0)
    args = normal(5, 8), normal(4), rng.integers(0, 4, 50), rng.integers(0, 5, 50), normal(50)
    check(program, *args, device=cuda, reference=strict(program, "cpu"))


def test_a_bad_index_leaves_the_argument_alone(cuda):
    x, index, part = arguments((9,), 60, np.float16)
    compiled = strict(add_at, cuda)
    compiled(x, index, part)
    index[-1], before = 9, x.copy()
    with pytest.raises(IndexError):
        compiled(x, index, part)
    assert x.tobytes() == before.tobytes()


@pytest.mark.parametrize("function", [assign, add_at])
def test_the_work_is_linear_even_if_all_indices_are_equal(cuda, emulator, function):
    if emulator is None:
        pytest.skip("only the emulator counts instructions")
    work = []
    for count in (8192, 65_536):
        x, index, part = arguments((200,), count, F4)
        compiled = strict(function, cuda)
        for indices in (index, index * 0):
            before = emulator.instructions
            check(function, x, indices, part, compiled=compiled, exact=True)
            work.append((emulator.instructions - before) / count)
    assert max(work) <= 1.25 * work[0] < 16  # instructions of a warp, for each index


def test_the_gradient_of_an_embedding_repeats(cuda):
    gradient = strict(tracejit.grad(lambda table, index, weights: (table[index] * weights).sum()), cuda)
    table, index, _ = arguments((30, 32), 600, F4)
    weights, expected = normal(600, 32, dtype=F4), np.zeros(table.shape)
    np.add.at(expected, index, weights)
    first = gradient(table, index, weights)
    np.testing.assert_allclose(first, expected, atol=1e-5)
    gradient(table, index[::-1].copy(), weights)
    assert gradient(table, index, weights).tobytes() == first.tobytes()
