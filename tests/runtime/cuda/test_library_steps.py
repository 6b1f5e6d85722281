"""Library steps on the GPU: through the real CuPy on a card, and through a stand-in on the emulator."""

import importlib.util
import sys

import numpy as np
import pytest
import scipy.fft

import tracejit
from tests.runtime.cuda import cupy_stand_in
from tests.support import assert_same, check, has_real_gpu, normal, run_python, strict
from tracejit.runtime.cuda import library
from tracejit.runtime.cuda.driver import gpu


@pytest.fixture
def trips(cuda, emulator, monkeypatch):
    """The names of the steps that have gone through the host, with CuPy installed and taking arrays of any size."""
    if emulator is None:
        cupy = pytest.importorskip("cupy")
    else:
        cupy, cupyx = cupy_stand_in.modules(emulator)
        monkeypatch.setitem(sys.modules, "cupyx", cupyx)
    names, through_host = [], library._through_host
    monkeypatch.setattr(library, "_cupy", lambda: cupy)
    monkeypatch.setattr(library, "_FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(library, "_through_host", lambda op, *rest: names.append(op.name) or through_host(op, *rest))
    return names


def agrees(function, *args):
    """As `check`, with complex results compared as pairs of real numbers."""

    def paired(x):
        x = np.asarray(x)
        return np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x

    results = strict(function, "cuda")(*args), function(*args)
    assert_same(*(tracejit.tree.map_leaves(paired, each) for each in results), looseness=16)


def test_steps_stay_on_the_device_at_any_size(trips):
    def function(x, a):
        return np.fft.irfft(np.fft.rfft(x)), np.linalg.solve(a, x), np.partition(x, 2)[2]

    compiled = strict(function, "cuda")
    for size in (4, 6, 8):
        check(function, normal(size), regular(size), compiled=compiled, looseness=16)
    assert (trips, compiled.cache_info().misses) == ([], 2)


def spectrum(*shape, dtype=np.complex128):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(dtype)


def regular(*shape, dtype=np.float64):
    return (normal(*shape, shape[-1]) + shape[-1] * np.eye(shape[-1])).astype(dtype)


def transforms(x, z):
    return [
        np.fft.fft(x),
        np.fft.fft(z[::-1, 1:], 9, 0, "ortho"),
        np.fft.ifft2(z.T, norm="forward"),
        np.fft.fftn(z, (4, 5, 6), (2, 0, 1)),
        np.fft.ifftn(z, axes=(0, 2)),
        np.fft.rfft(x.ravel()[1:]),
        np.fft.rfft(x, n=3, axis=1),
        np.fft.rfft2(x),
        np.fft.rfftn(x, (4, 5, 6), (1, 2, 0), "ortho"),
        np.fft.rfftn(x, (3, -1), (0, 1)),
        *(np.fft.irfft(z, n) for n in (None, 6, 7, 15, 16)),
        np.fft.irfft(x, axis=0),
        np.fft.irfft2(z),
        np.fft.irfftn(z, (7, 4), (2, 0), "forward"),
        scipy.fft.rfft2(x, workers=2),
        scipy.fft.ifftn(z, axes=1),
    ]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_fourier_transforms_stay_on_the_device(trips, dtype):
    z = spectrum(4, 5, 6, dtype=dtype)
    agrees(transforms, z.imag.copy(), z)
    assert not trips


def test_integers_are_transformed_and_solved_in_double_precision(trips):
    agrees(lambda a: (np.fft.fft2(a), np.fft.rfft(a), np.linalg.inv(a)), regular(6, dtype=np.int16))
    assert not trips


def general(a, b):
    solve = np.linalg.solve
    solved = [solve(a, b), solve(a[0], b), solve(a[0].T, b[0, :, 0]), solve(a, b[0]), solve(a, b[0, :, 0]), solve(a, a)]
    return [*solved, np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a[1]), np.linalg.svdvals(b[0])]


def symmetric(a):
    values = [np.linalg.eigvalsh(a[0]), np.linalg.eigvalsh(a, "U"), np.linalg.svd(a, compute_uv=False)]
    return [*values, np.linalg.cholesky(a), np.linalg.cholesky(a[0], upper=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_linear_algebra_stays_on_the_device(trips, dtype):
    a = regular(2, 7, dtype=dtype)
    if dtype is np.complex64:
        a += 1j * normal(2, 7, 7, seed=2)
    else:
        agrees(symmetric, a)  # of which each function reads one triangle
    agrees(general, a, normal(2, 7, 3).astype(dtype))
    assert not trips


def test_batched_steps_and_derivatives_stay_on_the_device(trips):
    def function(a, b):
        def loss(a, b):
            return np.fft.irfft(np.fft.rfft(np.linalg.solve(a, b)) ** 2)[0]

        shared, stacked = tracejit.vmap(lambda b: np.linalg.solve(a, b)), tracejit.vmap(np.linalg.solve)
        return tracejit.vmap(lambda b: tracejit.grad(loss)(a[0], b))(b), shared(b), stacked(a, b)

    a, b = regular(3, 4), normal(3, 4)
    assert_same(strict(function, "cuda")(a, b), strict(function, "cpu")(a, b), looseness=16)
    assert not trips


def test_an_answer_that_depends_on_the_algorithm_comes_from_the_host(trips):
    def function(a, z):
        return (
            *np.linalg.eigh(a),
            *np.linalg.svd(a),
            *np.linalg.qr(a),
            np.linalg.eigvalsh(z),
            np.fft.fft2(a, axes=(0, 0)),
        )

    agrees(function, regular(5), spectrum(5, 5))
    assert sorted(trips) == ["eigh", "eigvalsh", "fft2", "qr", "svd"]


@pytest.mark.parametrize("name", ["solve", "inv", "cholesky"])
def test_a_singular_matrix_raises_as_in_numpy_and_changes_nothing(trips, name):
    def function(a, x):
        x += getattr(np.linalg, name)(*[a, a][: 1 + (name == "solve")])

    compiled, x = strict(function), tracejit.to_device(np.zeros((2, 2)), "cuda")
    compiled(np.eye(2), x)
    assert not trips
    with pytest.raises(np.linalg.LinAlgError):
        compiled(np.ones((2, 2)), x)
    assert_same(np.asarray(x), np.eye(2))


def test_singular_and_infinite_operands_give_numpys_very_results(trips):
    x = np.array([1, np.inf, 2, 3, 4, 5.0])
    check(lambda a, x: (*np.linalg.slogdet(a), np.fft.irfft(x)), np.ones((3, 3)), x, device="cuda", exact=True)
    assert sorted(trips) == ["irfft", "slogdet"]


def test_a_failure_of_cupy_warns_and_leaves_the_step_to_the_host(trips, monkeypatch):
    monkeypatch.delattr(library._cupy().fft, "rfftn")
    with pytest.warns(RuntimeWarning, match="test_library_steps.py.*CuPy failed"):
        agrees(lambda x: np.fft.rfft(x), normal(8))
    assert trips == ["rfft"]


def test_a_call_on_another_stream_is_ordered_with_cupy(trips):
    x = tracejit.to_device(normal(8), "cuda")
    with gpu().current():
        stream = int(gpu().call("cuStreamCreate", 1))
        gpu().order(x.stream, stream)
    described = x.__cuda_array_interface__ | {"stream": stream}
    foreign = type("Foreign", (), {"__cuda_array_interface__": described})()
    result = strict(lambda x: np.fft.irfft(np.fft.rfft(x + 1)) * 2)(foreign)
    assert_same(np.asarray(result), 2 * normal(8) + 2, looseness=4)
    assert not trips


def noisy(x, rng):
    return np.fft.irfft2(x) + rng.standard_normal(254), np.linalg.qr(x)[1], np.fft.irfft(x[0])


@pytest.mark.parametrize("has_cupy", [True, False])
def test_explain_says_which_way_each_step_goes(monkeypatch, has_cupy):
    monkeypatch.setattr(library, "_cupy", lambda: has_cupy or None)
    arguments = normal(128, 128), np.random.default_rng(0)
    report = strict(noisy, "cuda").explain(*arguments)
    routes = dict.fromkeys(["standard_normal", "irfft2", "qr", "irfft"], "through the host")
    routes |= {"irfft2": "through CuPy"} if has_cupy else {}
    assert {step.operation: step.route for step in report.library_steps} == routes
    assert f"4 library steps ({4 - has_cupy} through the host" in report.summary()
    assert "draws 2.0 kB on the host for every call" in report.summary()
    assert all(f"({route})" in str(report) and route in report.html() for route in routes.values())
    assert "through" not in str(strict(noisy, "cpu").explain(*arguments))


@pytest.mark.gpu
@pytest.mark.skipif(not (has_real_gpu() and importlib.util.find_spec("jax")), reason="it needs JAX on a real GPU")
def test_jax_arrays_on_the_gpu_are_read_and_never_written():
    program = """
import jax, jax.numpy as jnp, numpy as np, pytest, tracejit
if jax.default_backend() != "gpu":
    raise SystemExit(print("JAX has no GPU"))
def increment(x):
    x += 1
for dtype in jnp.float32, jnp.bfloat16:
    x = jnp.arange(12, dtype=dtype).reshape(3, 4) * 2
    result = tracejit.compile(lambda x: (x + x).sum(0), strict=True)(x)
    assert result.device == "cuda" and jnp.from_dlpack(result).tolist() == [48, 60, 72, 84]
    with pytest.raises((ValueError, tracejit.TraceError), match="read-only"):
        tracejit.compile(increment, strict=True)(x)
    assert x.ravel().tolist() == list(range(0, 24, 2))
"""
    if printed := run_python(program, XLA_PYTHON_CLIENT_PREALLOCATE="false").stdout:
        pytest.skip(printed)
