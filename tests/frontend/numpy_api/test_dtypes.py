"""NumPy 2's rules for dtypes, scalars, spellings and mistakes. NumPy itself gives each expected outcome."""

import inspect
import itertools
import operator

import numpy as np
import pytest

import tracejit
from tests.support import check, in_numpy, interpreting, normal, strict


def arguments(function):
    """A function below asks for its arguments by name."""
    available = {
        "x": normal(3, 4),
        "single": normal(3, 4, dtype=np.float32),
        "i": np.arange(-5, 7).reshape(3, 4),
        "u": np.array([0, 3, 200, 255], np.uint8),
        "small": np.zeros(3, np.int8),
        "mask": normal(3, 4, seed=1) > 0,
        "zero_d": np.array(1.5),
        "empty": np.zeros((0, 3)),
        "rate": 0.25,
        "count": 2,
    }
    return [available[name] for name in inspect.signature(function).parameters]


def source(function):
    return inspect.getsourcelines(function)[0][0].strip()


def behaves_like_numpy(function, make_arguments):
    try:
        in_numpy(function, *make_arguments())
    except (TypeError, ValueError, ArithmeticError) as error:
        with pytest.raises(type(error)):
            strict(function)(*make_arguments())
    else:
        check(function, *make_arguments())


ARRAYS = [np.array([0, 1, 5], code) for code in "?bBiQfd"]
SCALARS = [True, 3, -1, 300, 0.5, np.int8(3), np.uint64(3), np.float32(0.5), np.float64(0.5), np.array(2), [1, 2, 3]]


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow lt eq and_ iadd itruediv".split())
def test_promotion(name):
    combine = getattr(operator, name)
    with interpreting():
        for left, right in itertools.product(ARRAYS, ARRAYS + SCALARS):
            behaves_like_numpy(lambda a, b: combine(a, b), lambda a=left, b=right: (a.copy(), b))


def stored(array, key, value):
    array[key] = value


SNIPPETS = [
    # Spellings
    lambda x: (np.sum(x, 0, None, None, True), np.max(x, 0, None, True), x.var(0, None, None, 1)),
    lambda x: (np.sum(a=x, axis=1), np.shape(a=x), np.swapaxes(a=x, axis1=0, axis2=1), np.zeros_like(x, subok=False)),
    lambda x, mask: (x.sum(where=mask), x.mean(1, where=mask), x.max(0, where=mask, initial=-9), mask.all(where=mask)),
    lambda i, empty, count: (i.prod(1, initial=count), empty.max(0, initial=0)),
    lambda x: (np.inner(2, x), np.inner(x, 2)),
    lambda x: np.concatenate([x, x], dtype=int, casting="unsafe"),
    # Weak and strong scalars
    lambda single, rate: (single * np.sqrt(2 / np.pi), single * np.exp(rate), single * float(single.sum())),
    lambda single, rate: (np.concatenate([single, rate], None), np.append(single, rate), np.hstack([single[0], 1.0])),
    lambda single, mask, rate: (np.where(mask, rate, single), np.clip(single, -rate, rate), np.dot(single, rate)),
    lambda single, rate: (np.array([single[0, 0], rate]), np.array([single[0], single[1]]), np.full(3, rate)),
    lambda u: (u > 300, u == -1, np.clip(u, -1, 300), np.where(u > 3, u, -1), np.pad(u, 1, constant_values=-1)),
    lambda x: [np.signbit(np.pad(x, 1, constant_values=zero)) for zero in (0.0, -0.0)],
    lambda zero_d: (np.full(3, zero_d * 100, np.int8), np.full(2, 2.5, int)),
    # Scalars and 0-d arrays
    lambda zero_d: (zero_d * 2, zero_d[()], zero_d[...], zero_d.T, zero_d.reshape(()), zero_d.astype(int).round()),
    lambda x: (x[0, 0].reshape(()), np.squeeze(x[0, 0]), np.transpose(x[0, 0]), x[0, 0].reshape(1), np.copy(x[0, 0])),
    lambda x: (isinstance(x.sum(), float), isinstance(x.sum(), np.ndarray), np.isscalar(x.max())),
    lambda empty: (empty.mean(), empty.var(0), empty.max(1), empty.argmax(1), empty.reshape(3, 0)),
    # Python floats that were computed from arrays
    lambda single, zero_d: (float(zero_d) > 1) * 2.0 * single,
    lambda x, zero_d: np.where((float(zero_d) > 1) & (float(zero_d) < 2), x, 0),
    lambda zero_d: (-float(zero_d)) ** 2,
    lambda zero_d: 1 / (float(zero_d) * 0),
    lambda zero_d: (float(zero_d) * 0) ** -1,
    lambda zero_d: (float(zero_d) * 1e300) ** 2,
    lambda x: float(x),
    # A scalar must fit the integer that stores it, except through index arrays
    lambda small, zero_d: stored(small, 0, zero_d * 85),
    lambda small, zero_d: stored(small, 0, zero_d * 86),
    lambda small, zero_d: stored(small, np.s_[:], zero_d * np.nan),
    lambda small, i: stored(small, 0, i.max() * 100),
    lambda small, i: small.fill(i.max() * 100),
    lambda small, i: stored(small, [0, 1], i.max() * 100),
    lambda small, i: stored(small, np.s_[:], i[0, :3] * 100),
    lambda small: stored(small, 0, np.int64(300)),
    lambda u, count: stored(u, 0, count * 200),
    # Mistakes
    lambda x: x + x[:, :3],
    lambda x: x @ x,
    lambda x: x.reshape(5, -1),
    lambda x: x.sum(2),
    lambda x: x.fill(x[0]),
    lambda x: np.add(x, 1, out=x, where=x),
    lambda x: np.array([x[0], x[0, :2]]),
    lambda x: np.concatenate([x, x[0]]),
    lambda x: np.split(x, 2),
    lambda x: x.astype(int, casting="safe"),
    lambda x: len(x.sum()),
    lambda x: x + None,
    lambda i: pow(i, 2, 3),
    lambda i: i**i,
    lambda x, mask: x.max(where=mask),
    lambda mask: -mask,
    lambda empty: empty.max(),
    lambda empty: empty.argmax(0),
]


@pytest.mark.parametrize("function", SNIPPETS, ids=source)
def test_snippets(function):
    behaves_like_numpy(function, lambda: arguments(function))


REFUSED = [
    lambda zero_d: (-float(zero_d)) ** 0.5,
]


@pytest.mark.parametrize("function", REFUSED, ids=source)
def test_refusals_name_the_line_and_fall_back(function):
    with pytest.raises(tracejit.TraceError, match=r"test_dtypes\.py"):
        strict(function)(*arguments(function))
    with pytest.warns(tracejit.FallbackWarning):
        np.testing.assert_array_equal(tracejit.compile(function)(*arguments(function)), function(*arguments(function)))


def test_a_scalar_exponent_of_one_half_is_a_square_root_only_where_numpy_makes_it_one():
    def powers(x, exponent, held):
        scalars = x[0] ** exponent, x[1] ** exponent, x[0] ** held[0]
        return x**exponent, np.power(x, held), x ** held.repeat(4), np.float_power(x, 0.5), *scalars

    compiled = strict(powers)
    for exponent in (0.5, 3.0):
        check(
            powers, np.array([-np.inf, -0.0, 0.0, 1.0]), exponent, np.array([exponent]), compiled=compiled, exact=True
        )


def test_ufunc_at_computes_with_a_python_number_in_its_own_dtype():
    def update(counts, singles, small):
        np.subtract.at(counts, [0, 0, 1], 1)
        np.add.at(singles, [0], 2**-24 - 2**-52)
        np.add.at(small, [0], 300)

    check(update, np.array([0, 2**60], np.uint64), np.array([1 + 2**-23], np.float32), np.ones(1, np.int8), exact=True)
