"""Running results on the GPU: one coalesced pass along any axis, with NumPy's answers at overflow."""

import numpy as np
import pytest

from tests.oracle import check_kernels
from tests.support import check, normal, strict

F4 = np.float32


def whole(*shape, dtype=F4):
    """Their sums are exact, so a misplaced element cannot hide in a tolerance."""
    return np.random.default_rng(shape).integers(-5, 6, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1_100_000,), 0), ((7, 5001), 1), ((3000, 17), 1), ((9000, 32), 0), ((999, 37), 0), ((5, 2000, 3), 1)],
    ids=["two levels of tiles", "misaligned rows", "short rows", "three levels", "odd columns", "a middle axis"],
)
def test_a_sum_is_one_coalesced_pass(cuda, emulator, shape, axis):
    def running(x):
        return x.cumsum(axis)

    compiled, x = strict(running, cuda), whole(*shape)
    assert [kernel.kind for kernel in compiled.explain(x).kernels] == ["running"]
    check(running, x, compiled=compiled, exact=True)
    if emulator is not None:
        emulator.memory.sectors.clear()
    check(running, x[::-1].copy(), compiled=compiled, exact=True)  # the earlier launch's totals must not be taken
    if emulator is not None:
        assert emulator.memory.sectors.total() <= 1.25 * 2 * x.nbytes / 32


@pytest.mark.parametrize(
    ("ufunc", "dtype"), [(np.maximum, F4), (np.minimum, np.int8), (np.logical_or, bool), (np.multiply, np.uint64)]
)
def test_other_operations(cuda, ufunc, dtype):
    x = (normal(2, 4500) + np.linspace(0, 9, 4500)) * (-1 if ufunc is np.minimum else 1)
    x = x > 8 if dtype is bool else x.astype(np.int64).astype(dtype) | 1 if ufunc is np.multiply else x.astype(dtype)
    if dtype is F4:
        x[1, 4000] = np.nan
    check(lambda x: ufunc.accumulate(x[:, ::-1], 1)[:, ::-1] + ufunc.accumulate(x, 1), x, device=cuda, exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_overflows_and_vanishes_where_numpys_does(cuda, dtype):
    limits = np.finfo(dtype)
    large, small = 2.0 ** (limits.maxexp - 8), 2.0 ** (8 - limits.maxexp)
    factors = [
        [small, large, large, small, small, large],  # parts overflow and vanish, but the whole does neither
        [large, large, small, small, small, small],
        [small, small, large, large, large, large],
        [large, large, 1, 0, 1, 1],
        [small, small, 1, np.inf, 1, 1],
        [2, 0, large, large, large, 1],
        [2, np.inf, small, small, small, 1],
        [2, np.nan, 0, 1, 1, 1],
        [large, limits.smallest_subnormal, large, 3, 1, 1],
    ]
    spreads = [np.arange(6) + 21, np.arange(6) * 5 + 3060, np.arange(6) * 1500 + 7]
    x = np.random.default_rng(0).choice(np.array([-1, 1], dtype), (len(spreads), len(factors), 9000))
    for rows, places in zip(x, spreads):
        rows[:, places] *= np.array(factors, dtype)
    check(lambda x: x.cumprod(-1), x, device=cuda, exact=True)


def test_rounding_is_small_and_repeats(cuda):
    x = normal(20_000, dtype=F4)
    both = strict(lambda x: (x.cumsum(), (1 + x / 100).cumprod()), cuda)
    sums, products = both(x)
    np.testing.assert_allclose(sums, x.cumsum(dtype=float), atol=1e-4)
    np.testing.assert_allclose(products, (1 + x / 100).cumprod(dtype=float), rtol=1e-4)
    both(-x)
    assert [result.tobytes() for result in both(x)] == [sums.tobytes(), products.tobytes()]


def test_the_printed_source_agrees(cuda):
    assert check_kernels(lambda x: (x.cumsum(1), np.argsort(x, 0)), normal(5, 40, dtype=F4), device=cuda) == 2
