"""The ways in which a CPU loop nest rearranges its work, each at shapes that leave ragged ends."""

import numpy as np
import pytest

from tests.support import check, normal, strict

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@each_dtype
@pytest.mark.parametrize("length", [3, 6, 75])
def test_extremes_see_a_nan_or_an_infinity_at_every_position(dtype, length):
    x, marked = normal(length, length, dtype=dtype), np.eye(length, dtype=bool)
    rows = [x, *[np.where(marked, value, x) for value in (np.nan, np.inf, -np.inf)], np.full_like(x, -np.inf)]
    check(lambda x: (x.max(1), x.min(1)), np.concatenate(rows), exact=True)


@each_dtype
def test_an_exponential_does_not_depend_on_its_neighbours(dtype):
    reach = np.log(np.finfo(dtype).max)
    x = np.linspace(-reach, reach, 1 << 16, dtype=dtype)
    beside_extremes, exp = x.copy(), strict(np.exp)
    beside_extremes[::2] = -np.inf
    np.testing.assert_array_equal(exp(x)[1::2], exp(beside_extremes)[1::2])


@each_dtype
@pytest.mark.parametrize("rows", [2, 7, 101])
def test_rows_that_run_side_by_side(dtype, rows):
    def step(points, others, total):
        total += points @ others[0]
        return ((points[:, None] - others) ** 2).sum(-1), abs(points[:, None] - others).max(-1)

    check(step, normal(rows, 37, dtype=dtype), normal(83, 37, dtype=dtype), normal(rows, dtype=dtype))


@pytest.mark.parametrize("rows", [9, 16, 71])
def test_long_rows_are_reduced_in_bands(rows):
    x = normal(rows, 1031)
    x[rows - 1, 5] = np.nan
    check(lambda x, weights: (x.sum(0), x.max(0), weights @ x, x[::-1].prod(0)), x, normal(rows))


@pytest.mark.parametrize("length", [100, 600, 2100, 20_000])
def test_sums_of_equal_terms_do_not_drift(length):
    x = np.full((17, length), 0.1, np.float32)
    sums, squares = strict(lambda x: (x.sum(1), (x * x).sum(1)))(x)
    np.testing.assert_allclose(sums, x.astype(float).sum(1), rtol=4e-7)
    np.testing.assert_allclose(squares, np.square(x.astype(float)).sum(1), rtol=4e-7)


@pytest.mark.parametrize("offset", [0, 1])
def test_stores_that_bypass_the_cache_need_no_alignment(offset):
    def fill(out, x):
        out[:] = x * 2

    size = (3 << 20) + 5
    memory = np.zeros(size + 16)
    start = -memory.ctypes.data // 8 % 8 + offset
    check(fill, memory[start : start + size], np.arange(size, dtype=float), exact=True)
    assert not memory[:start].any() and not memory[start + size :].any()


@each_dtype
def test_a_wide_product_with_ragged_panels_rows_and_blocks(dtype):
    check(lambda a, b: np.maximum(a @ b, 0), normal(31, 281, dtype=dtype), normal(281, 773, dtype=dtype))
