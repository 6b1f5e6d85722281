"""Every row of the table, against NumPy and against finite differences."""

import numpy as np
import pytest

import tracejit
from tests.cases import CASES, Data
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit import tree
from tracejit.ir.ops import FUNCTIONS

OTHER_DTYPES = {"f": ["float32"], "i": ["int8", "int64"], "u": ["uint32"], "b": ["bool"]}
DTYPE_CASES = [(case, dtype) for case in CASES for kind in case.kinds for dtype in OTHER_DTYPES[kind]]
SMOOTH = [case for case in CASES if case.smooth]
STEP = 1e-6


def agrees(case, dtype, device=None):
    check(case.function, *case.arguments(dtype), reference=case.reference, exact=case.exact, device=device)


@pytest.mark.parametrize("case", [case for case in CASES if "f" in case.kinds], ids=str)
def test_values(case, device):
    agrees(case, np.float64, device)


@pytest.mark.parametrize(("case", "dtype"), DTYPE_CASES, ids=str)
def test_dtypes(case, dtype, device):
    agrees(case, dtype, device)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_interpreter(case):
    with interpreting():
        agrees(case, np.float64 if "f" in case.kinds else np.int64)


def objective(function, case):
    """A scalar function of the case's floating-point arguments, curved even where the case is linear."""

    def scalar(varied):
        remaining = iter(varied)
        results = function(*[next(remaining) if isinstance(a, Data) else x for a, x in zip(case.args, arguments)])
        return sum(np.sum(np.sin(0.3 * leaf + 1) * weights) for leaf, weights in zip(tree.leaves(results), all_weights))

    arguments = case.arguments()
    point = [value for value, argument in zip(arguments, case.args) if isinstance(argument, Data)]
    all_weights = [normal(*np.shape(leaf)) for leaf in tree.leaves(in_numpy(case.reference, *case.arguments()))]
    return scalar, point


def directions(point, seed):
    return [normal(*x.shape, seed=seed + number) for number, x in enumerate(point)]


def moved(point, direction, step):
    return [np.asarray(x + step * d) for x, d in zip(point, direction)]


def inner(first, second):
    return sum(np.sum(a * b) for a, b in zip(first, second))


def test_the_objective_depends_on_its_point():
    def is_flat(case):
        reference, point = objective(case.reference, case)
        return in_numpy(reference, moved(point, directions(point, 10), 0.5)) == in_numpy(reference, point)

    assert [str(case) for case in SMOOTH if is_flat(case)] == ["empty"]


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_gradient(case, device):
    (scalar, point), (reference, _) = objective(case.function, case), objective(case.reference, case)
    gradient = strict(tracejit.grad(scalar), device)(point)
    assert [(g.shape, g.dtype) for g in gradient] == [(x.shape, x.dtype) for x in point]
    for seed in (10, 20, 30):
        direction = directions(point, seed)
        ahead, behind = (in_numpy(reference, moved(point, direction, step)) for step in (STEP, -STEP))
        assert inner(gradient, direction) == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5, abs=1e-6)
    with interpreting():
        assert_same(gradient, tracejit.grad(scalar)(point), looseness=1000)


@pytest.mark.parametrize(
    ("case", "device"),
    [*[(case, "cpu") for case in SMOOTH], *[(case, "cuda") for case in SMOOTH[::4]]],  # the emulator is slow
    ids=str,
    indirect=["device"],
)
def test_second_gradient(case, device):
    scalar, point = objective(case.function, case)
    first, direction = tracejit.grad(scalar), directions(point, 40)
    curvature = strict(tracejit.grad(lambda x: inner(first(x), direction)), device)(point)
    with interpreting():
        ahead, behind = (first(moved(point, direction, step)) for step in (STEP, -STEP))
    for actual, a, b in zip(curvature, ahead, behind):
        np.testing.assert_allclose(actual, (a - b) / (2 * STEP), rtol=1e-4, atol=1e-6 * (1 + np.abs(a).max(initial=0)))


def test_the_table_reaches_every_scalar_function():
    internal = {"scale", "stop_gradient", "scramble", "bits_differ", "position"}  # no NumPy function is just these
    assert set(FUNCTIONS) - internal <= {case.name for case in CASES}


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.1, 1e-40, -1e30, 1e30, np.inf, -np.inf, np.nan]
UFUNC_CASES = [
    case for case in CASES if isinstance(case.function, np.ufunc) and case.name != "matmul" and " " not in case.name
]


@pytest.mark.parametrize("case", UFUNC_CASES, ids=str)
def test_special_values(case, device):
    ufunc = case.function
    for dtype in ["float32", "float64"] * ("f" in case.kinds) + ["int32", "uint64"] * ("i" in case.kinds):
        if dtype.startswith("float"):
            values = np.array(SPECIAL, dtype)
        else:
            limits = np.iinfo(dtype)
            values = np.array([0, 1, 2, 7, 31, 32, 64, limits.max, limits.min, *[-1, -7] * (limits.min < 0)], dtype)
        args = (
            [values]
            if ufunc.nin == 1
            else [values[:, None], np.abs(values // 2) if ufunc is np.power and dtype == "int32" else values]
        )
        actual, expected = strict(ufunc, device)(*args), in_numpy(ufunc, *args)
        # Which zero is the greater depends on the processor, in NumPy too.
        if expected.dtype.kind != "f" or (case.exact and case.name not in ("maximum", "minimum", "fmax", "fmin")):
            assert_same(actual, expected, exact=True)
        else:
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
            np.testing.assert_array_max_ulp(np.nan_to_num(actual), np.nan_to_num(expected), 4)
