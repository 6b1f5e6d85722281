"""Code that is written to the array API standard gets NumPy's own namespace from a traced array."""

import importlib
import re

import numpy as np
import pytest

import tracejit
from tests.differences import check_derivatives
from tests.frontend.numpy_api.array_api_calls import DISCRETE, SMOOTH, arguments
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import tree

CALLS = SMOOTH | DISCRETE


def function_of(rows):
    """Return a function of the table's arrays that returns the value of each row."""
    listed = "".join(f"({row}), " for row in rows)
    variables = {}
    exec(f"def calls(x, v, a, s, k, b):\n    xp = x.__array_namespace__()\n    return [{listed}]", variables)
    return variables["calls"]


def in_parts(result):
    """Return the leaves of a result, each complex one as its two parts."""
    leaves = tree.leaves(result)
    return [part for x in leaves for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]


@pytest.mark.parametrize("group", CALLS)
def test_each_function_agrees_with_numpy(group):
    function, args = function_of(CALLS[group]), arguments().values()
    with interpreting():
        results = strict(function)(*args)
    for row, actual, expected in zip(CALLS[group], results, function(*args), strict=True):
        assert tree.map_leaves(type, actual) == tree.map_leaves(type, expected), row
        assert_same(in_parts(actual), in_parts(expected), looseness=4)


@pytest.mark.parametrize("group", SMOOTH)
def test_each_smooth_function_has_its_gradient(group):
    function, (*smooth, k, b) = function_of(SMOOTH[group]), arguments().values()

    def loss(*arrays):
        return sum(np.sin(part + n).sum() for n, part in enumerate(in_parts(function(*arrays, k, b))))

    with interpreting():
        gradients = tracejit.grad(loss, (0, 1, 2, 3))(*smooth)
    steps = [1e-6 * normal(*x.shape, seed=5) for x in smooth]
    above, below = (loss(*[x + sign * step for x, step in zip(smooth, steps)]) for sign in (1, -1))
    assert sum(map(np.vdot, gradients, steps)) == pytest.approx((above - below) / 2, rel=1e-6)


def test_the_table_calls_every_function_of_the_standard():
    standard = pytest.importorskip("array_api_strict")
    called = set(re.findall(r"xp\.([\w.]+)\(", " ".join(row for rows in CALLS.values() for row in rows)))
    for prefix, module in (("", standard), ("linalg.", standard.linalg), ("fft.", standard.fft)):
        functions = {name for name in module.__all__ if type(getattr(module, name)) is type(function_of)}
        assert {prefix + name for name in functions if "strict" not in name} <= called


def standardized(x):
    xp = x.__array_namespace__(api_version="2023.12")
    scale = xp.std(xp.astype(x, xp.float64, device=x.device), axis=1, correction=1, keepdims=True)
    shifted = xp.asarray(x, device=x.device) + xp.ones_like(x, device=x.device) * xp.finfo(scale[0, 0]).eps
    return xp.reshape(xp.exp(shifted / scale), (-1,), copy=True)


def test_portable_code_is_all_kernels(device):
    check(standardized, normal(3, 5), device=device)
    assert not strict(standardized).explain(normal(3, 5)).library_steps


def test_the_namespace_is_numpy_itself():
    def function(x, scalar):
        spaces = [value.__array_namespace__() for value in (x, x[0], x[x > 0], scalar, max(x[0], x[1]))]
        devices = scalar.device, x[0].device, x.to_device("cpu") is x, hasattr(float(x[0]), "__array_namespace__")
        return [xp is np for xp in spaces], len(set(spaces)), spaces[0].__name__, devices

    with interpreting():
        check(function, normal(3), np.float32(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.__array_namespace__(api_version="1999.01"),
        lambda x: x.to_device("gpu"),
        lambda x: np.zeros_like(x, device="gpu"),
        lambda x: np.reshape(x.T, -1, copy=False),
        lambda x: np.var(x, ddof=1, correction=1),
        lambda x: np.fft.hfft(x, norm="none"),
    ],
)
def test_a_wrong_keyword_is_numpys_error(function):
    with interpreting(), pytest.raises(ValueError, match=r"[Vv]ersion|[Dd]evice|copy|ddof|norm"):
        tracejit.grad(lambda x: function(x).sum())(normal(2, 3))


def test_copy_decides_what_a_write_reaches():
    def function(x):
        for number, copy in enumerate((True, False, None)):
            np.reshape(x, -1, copy=copy)[number] = 7
            np.from_dlpack(x, copy=copy)[1, number] = 8

    with interpreting():
        check(function, normal(2, 3))


def test_the_writeable_flag_is_guarded():
    compiled, x = strict(lambda x: (x[1:].flags.writeable, (x + 1).flags["W"])), normal(3)
    with interpreting():
        assert compiled(x) == (True, True)
        x.flags.writeable = False
        assert compiled(x) == (False, True)


@pytest.mark.parametrize("package", ["scipy._lib", "sklearn.externals"])
def test_array_api_compat_is_traced_through(package):
    pytest.importorskip(package)
    if importlib.util.find_spec(f"{package}.array_api_compat") is None:
        pytest.skip("this release keeps no copy there")
    compat = importlib.import_module(f"{package}.array_api_compat")

    def function(x):
        xp = compat.array_namespace(x, 1.0)
        inside = xp.clip(xp.asarray(x, device=compat.device(x)), min=-0.5, max=0.5)
        return inside * xp.std(x, correction=1) + xp.sort(x, descending=True) + xp.sum(xp.unique_counts(x).values)

    def factor(x):
        return compat.array_namespace(x).linalg.cholesky(x @ x.T + np.eye(2), upper=True)

    with interpreting():
        function(normal(4))  # which fills its caches
        check_derivatives(function, function, normal(4))
        check_derivatives(factor, factor, normal(2, 2))


def test_opt_einsum_is_traced_through():
    opt_einsum = pytest.importorskip("opt_einsum")

    def function(x):
        return opt_einsum.contract("ij,kj,kl->il", x, x, x)

    with interpreting():
        check_derivatives(function, function, normal(3, 4))


def test_rosenbrocks_function_is_compiled():
    optimize = pytest.importorskip("scipy.optimize")

    def function(x, p):
        return optimize.rosen(x), optimize.rosen_der(x), optimize.rosen_hess(x), optimize.rosen_hess_prod(x, p)

    x, p = normal(5), normal(5, seed=1)
    with interpreting():
        for point in (x, x.astype(np.float32), np.arange(5)):
            check(function, point, p)
        check(lambda x: (optimize.rosen(x), optimize.rosen_der(x)), normal(2, 3))
        assert_same(tracejit.grad(optimize.rosen)(x), optimize.rosen_der(x))
        assert_same(tracejit.hessian(optimize.rosen)(x), optimize.rosen_hess(x))
    assert not strict(lambda x: optimize.rosen_der(x)).explain(x).library_steps
