"""Complex numbers, against NumPy."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.cases import CASES, Data
from tests.frontend.numpy_api.test_functions import FUNCTIONS
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit import pipeline, tree
from tracejit.runtime.pairs import with_complex_arrays

DTYPES = [np.complex64, np.complex128]


def numbers(*shape, dtype=np.complex128, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)).astype(dtype)


def edges(dtype):
    """Every pair of parts from among the awkward floats."""
    limits = np.finfo(dtype)
    sizes = [0.0, limits.smallest_subnormal * 3, 0.5, 1.0, 2.5, np.log(limits.max) + 0.2, limits.max * 0.9, np.inf]
    parts = [*sizes, *[-size for size in sizes], np.nan]
    return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)


def split(results):
    return tree.map_leaves(lambda z: np.stack([z.real, z.imag]) if np.iscomplexobj(z) else z, results)


def agree(function, *args, device=None, **tolerances):
    theirs = [x.copy(order="K") if isinstance(x, np.ndarray) else x for x in args]
    actual, expected = strict(function, device)(*args), in_numpy(function, *theirs)
    assert tree.map_leaves(type, actual) == tree.map_leaves(type, expected)
    assert_same(split(actual), split(expected), **tolerances)
    assert_same(split(list(args)), split(theirs), **tolerances)


def arithmetic(z, w):
    return {
        "sums": (z + w, z - w, -z, z.conj()),
        "products": (z * w, z * 2.5, 1j * z, z * w.real, z**2, z**3, z**7, z**0),
        "quotients": (z / w, z / 3, 1 / z, np.reciprocal(z), z**-2, z**-1),
        "modulus": abs(z),
        "order": (z == w, z != w, z < w, z >= w, np.maximum(z, w), np.minimum(z, w)),
        "tests": (np.isnan(z), np.isinf(z), np.isfinite(z), z.astype(bool), np.logical_and(z, w)),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_has_numpys_bits(dtype, device):
    awkward = edges(dtype)
    z = np.concatenate([numbers(200, dtype=dtype), awkward, awkward])
    w = np.concatenate([numbers(200, dtype=dtype, seed=1), np.random.default_rng(0).permutation(awkward), awkward])
    agree(arithmetic, z, w, device=device, exact=True)


def test_scalars_have_numpys_bits():
    def on_elements(z):
        return [(z[k] * z[k + 1], z[k] / z[k + 1], abs(z[k])) for k in range(5)]

    agree(on_elements, numbers(6), exact=True)


ELEMENTARY = [np.exp, np.log, np.sqrt, np.sin, np.cos, np.sinh, np.cosh, np.sign, np.angle]


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementary_functions_are_within_four_ulp_in_each_part(dtype, device):
    circle = np.exp(1j * normal(50)) * (1 + 1e-3 * normal(50, seed=1))
    z = np.concatenate([numbers(300) * 3, circle, 1 + 1e-5 * numbers(20), edges(dtype)]).astype(dtype)
    results, limits = strict(lambda z: [function(z) for function in ELEMENTARY], device)(z), np.finfo(dtype)
    for function, actual in zip(ELEMENTARY, results):
        expected = in_numpy(function, z)
        assert actual.dtype == expected.dtype
        got, want = split(actual), split(expected)
        slack = 4 * limits.smallest_subnormal
        np.testing.assert_allclose(got, want, 4 * limits.eps, slack, err_msg=function.__name__)


def test_zeros_beside_a_nan_have_numpys_sign():
    functions = [np.exp, np.sin, np.cos, np.sinh, np.cosh, lambda z: z**0.5]
    z = edges(np.complex128)
    for function, actual in zip(functions, strict(lambda z: [each(z) for each in functions])(z)):
        got, want = split(actual), split(in_numpy(function, z))
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
        np.testing.assert_array_equal(got[np.isinf(want)], want[np.isinf(want)])


def test_an_infinity_in_a_product_of_real_and_complex_becomes_nan_where_numpys_does(device):
    def products(x, z):
        return x @ z, z.T @ x.T, x @ z[:, 0], x[0] @ z, z.T @ x[0], x[0] @ z[:, 0], np.einsum("ij,jk", x, z)

    compiled = strict(products, device)
    for infinite in "x", "z.real", "z.imag":
        x, z = normal(3, 4), numbers(4, 5)
        z[0, 1] = 2
        {"x": x, "z.real": z.real, "z.imag": z.imag}[infinite][0, 0] = np.inf
        for actual, expected in zip(compiled(x, z), in_numpy(products, x, z)):
            np.testing.assert_allclose(split(np.asarray(actual)), split(np.asarray(expected)), 1e-12)


def test_rarer_functions_run_in_numpy(device):
    def rarer(z, w):
        return np.tan(z), np.arcsin(z), np.log10(z), z**w, 2**z, z.prod(axis=0), z.max(), z.argmin(axis=1)

    agree(rarer, numbers(3, 4), numbers(4, seed=1), device=device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_and_products(dtype, device):
    def sums(z, w, x):
        statistics = z.sum(), z.mean(axis=0), z.var(axis=1), z.std(), np.linalg.norm(z), np.cumsum(z, axis=1)
        return statistics, z @ w, z @ x, x.T @ w, np.vdot(z[0], z[1]), np.outer(z[0], w[0])

    z, w = numbers(5, 7, dtype=dtype), numbers(7, 3, dtype=dtype)
    agree(sums, z, w, w.real.copy(), device=device)


def interpret_parts(boundary, *_):
    return with_complex_arrays(pipeline.interpreted(pipeline.optimize(boundary)), boundary)


def agree_or_raise(function, *args):
    """A formula that is only meant for real numbers must not be applied to complex ones."""
    with warnings.catch_warnings(), mock.patch.object(pipeline, "build", interpret_parts):
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        try:
            in_numpy(function, *[x.copy() for x in args])
        except (TypeError, ValueError, tracejit.TraceError):
            with pytest.raises((TypeError, ValueError, tracejit.TraceError)):
                strict(function)(*args)
        else:
            agree(function, *args, looseness=4)


@pytest.mark.parametrize("case", [c for c in CASES if "f" in c.kinds and c.reference is c.function], ids=str)
def test_the_table_of_operations(case):
    arguments = [
        np.asarray(x + 0.5j * normal(*x.shape, seed=seed)) if isinstance(kind, Data) else x
        for seed, (x, kind) in enumerate(zip(case.arguments(), case.args))
    ]
    agree_or_raise(case.function, *arguments)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_long_tail_of_functions(name):
    agree_or_raise(FUNCTIONS[name], numbers(4, 5, dtype=np.complex64))


def test_moving_and_indexing(device):
    def moved(z, rows):
        total = np.zeros((3, 6), complex)
        np.add.at(total, rows, z)
        z[rows[:2], 1] = 2 - 1j
        z[abs(z) > 2] = 0
        joined = np.concatenate([z.T, z.real.T]), np.pad(z, 1, constant_values=1j), np.array([z[0, 0], 1, z[1, 1].imag])
        return total, z[rows], joined, np.where(z.imag > 0, z, 1.0), np.round(z, 1), z * (np.arange(6) - 2j), z[:0]

    agree(moved, numbers(4, 6), np.array([2, 0, 2, 1]), device=device, exact=True)


@pytest.mark.parametrize("view", [np.transpose, lambda z: z[::-2, 1:], lambda z: z[1, 2, ...]])
def test_strided_arguments_are_written_in_place(view, device):
    def rotate(z):
        z *= 1j
        return z + 1

    ours, theirs = numbers(5, 4), numbers(5, 4)
    actual, expected = strict(rotate, device)(view(ours)), rotate(view(theirs))
    assert actual.strides == expected.strides
    assert_same((actual, ours), (expected, theirs), exact=True)


def test_parts_are_views(device):
    def through_parts(z, x):
        real = z.real
        real[1:] += x[1:]
        z[0].imag = x[0]
        z.imag *= 2
        z.T.real.T[2, ::2] = 7
        z += 1
        return real, np.imag(z)[1], x.real, x.imag

    agree(through_parts, numbers(3, 4), normal(3, 4), device=device, exact=True)
    z = numbers(3)
    assert np.shares_memory(strict(lambda z: z.imag)(z), z)


def test_python_numbers_are_weak_and_change_freely():
    def phases(z, x, c, t):
        pair = complex(x[0], x[1])
        return z * c, x * c.imag, z * np.exp(-1j * t), z * (2j * t), z * pair, pair * 2, pair.real, z[0].item()

    compiled = strict(phases)
    for c, t in ((1 + 2j, 0.5), (-3j, 0.25)):
        arguments = numbers(3, dtype=np.complex64), normal(3, dtype=np.float32), c, t
        actual, expected = compiled(*arguments), phases(*arguments)
        assert list(map(type, actual)) == list(map(type, expected))
        assert_same(split(actual), split(expected))
    assert compiled.cache_info().misses == 1


def test_dropping_the_imaginary_part_warns_or_raises_as_in_numpy():
    def store(x, z):
        x[:] = z

    with pytest.warns(np.exceptions.ComplexWarning):
        agree(store, normal(3), numbers(3), exact=True)
    for wrong in (lambda x: store(x, 1j), lambda x: np.add(x, 1j, out=x), lambda x: np.floor(x * 1j)):
        with pytest.raises(TypeError):
            strict(wrong)(normal(3))


def test_device_arrays(device):
    z = tracejit.to_device(numbers(3, 2), device)

    def double(z):
        z *= 2
        return z.conj()

    assert_same(np.asarray(strict(double)(z)), 2 * numbers(3, 2).conj(), exact=True)
    assert_same(np.asarray(z), 2 * numbers(3, 2), exact=True)


def test_updates_in_a_loop_stay_in_place(monkeypatch):
    def sweep(z):
        for row in range(1, len(z)):
            z[row] += 0.5j * z[row - 1]

    plans, make_plan = [], pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    z = numbers(60, 50)
    agree(sweep, z, exact=True)
    written = sum(np.prod([axis.extent for axis in launch.kernel.axes]) for launch in plans[0].launches)
    assert written < 16 * z.size
    assert len(plans[0].distinct_launches()) < 16


LOSSES = {
    "arithmetic": lambda z: (abs(z * z.conj() ** 2 / (z + 3)) + (1 / z).imag + np.angle(z)).sum(),
    "elementary": lambda z: sum(f(z).imag.sum() for f in (*ELEMENTARY, np.tan, np.arcsinh, np.arccos, np.arctanh)),
    "products": lambda z: np.linalg.norm(z @ z.T.conj() @ z) + z.var() + z.prod().real + (z**z).real.sum(),
    "selection": lambda z: np.where(z.real > 0, z, z.imag)[[0, 0, 1]].cumsum().mean().imag,
}


def differences(loss, x, direction):
    steps = 1e-6 * direction * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients(name):
    loss, z = LOSSES[name], numbers(2, 3)

    def of_reals(x):
        waves = np.zeros(x.shape, complex)
        waves.real, waves.imag = x, np.sin(3 * x)
        return loss(waves * np.exp(1j * x))

    with interpreting():
        actual = tracejit.grad(loss)(z), tracejit.grad(of_reals)(z.real)
    np.testing.assert_allclose(actual[0], differences(loss, z, 1) - 1j * differences(loss, z, 1j), 1e-6, 1e-7)
    np.testing.assert_allclose(actual[1], differences(of_reals, z.real, 1), 1e-6, 1e-7)


def test_compiled_gradient_and_complex_results(device):
    z = numbers(2, 3)
    with interpreting():
        expected = tracejit.grad(LOSSES["arithmetic"])(z)
    assert_same(split(strict(tracejit.grad(LOSSES["arithmetic"]), device)(z)), split(expected))
    assert_same(split(tracejit.vjp(lambda z: z * z, z)[1](z)), split((2 * z * z,)))
    with pytest.raises(TypeError, match="complex128"):
        tracejit.grad(np.sum)(z)


def test_of_two_nans_the_first_is_chosen():
    def choose(x, y):
        chosen = np.maximum(x, y), np.fmax(x, y), np.fmin(x, y), np.clip(x, y, None), np.clip(x, None, y)
        return [part for each in (*chosen, np.clip(x, y, y)) for part in (each.real, each.imag)]

    values = np.array([complex(np.nan, 1), complex(2, np.nan), complex(np.nan, np.nan), 3 + 4j, -1j])
    with interpreting():
        check(choose, values[:, None], values, exact=True)


def test_products_of_a_stored_matrix_and_a_vector(device):
    def products(a, stack, x, y):
        return (
            a @ x,
            y @ a,
            stack @ x,
            np.einsum("bij,bi->jb", stack, a[:2, :5]),
            np.einsum("ij,j->j", a, x),
            a @ a[0].real,
        )

    shapes = [(5, 19), (2, 5, 19), (19,), (5,)]
    arrays = [normal(*shape) + 1j * normal(*shape, seed=1) for shape in shapes]
    for actual, expected in zip(strict(products, device)(*arrays), products(*arrays)):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13, strict=True)
