"""Compiled functions as objects: their metadata and types, and how they and their results travel between processes."""

import copy
import inspect
import os
import pickle
import subprocess
import sys
import typing

import numpy as np
import pytest

import tracejit
from tests.support import ROOT, assert_same, interpreting, normal, strict
from tracejit import nn, optim
from tracejit.jit.options import Options

DUPLICATES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "oldest pickle": lambda x: pickle.loads(pickle.dumps(x, 2)),
    "newest pickle": lambda x: pickle.loads(pickle.dumps(x, -1)),
}


@pytest.fixture(params=DUPLICATES)
def duplicate(request):
    with interpreting():
        yield DUPLICATES[request.param]


def energy(x: np.ndarray, *, power: int = 3) -> float:
    """The sum of the powers."""
    return (x**power).sum()


@tracejit.grad
def slope(x):
    return np.sin(x).sum()


nameless = strict(lambda x: x + 1)


class Model:
    scale = 2.0

    @strict
    def forward(self, x: np.ndarray) -> np.ndarray:
        """Scaled."""
        return x * self.scale

    @classmethod
    @strict
    def shared(cls, x):
        return x * cls.scale

    @staticmethod
    @strict
    def negate(x):
        return -x


TRANSFORMS = ("compile", "grad", "value_and_grad", "jacobian", "hessian", "vmap")


def metadata(function):
    names = [getattr(function, key) for key in ("__name__", "__qualname__", "__module__", "__doc__")]
    return *names, inspect.signature(function), typing.get_type_hints(function)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_function_keeps_its_metadata_and_its_meaning(duplicate, name):
    original, x = getattr(tracejit, name)(energy), normal(2, 2)
    expected = original(x)
    twin = duplicate(original)
    assert metadata(original) == metadata(twin) == metadata(energy)
    assert twin.cache_info().misses == 0
    assert_same(twin(x), expected)


def test_what_has_an_importable_name_goes_by_it(duplicate):
    for function in (slope, nameless, Model.forward, Model.negate, nn.conv, optim.adam):
        assert duplicate(function) is function


def test_anything_else_takes_its_options_along(duplicate):
    twin = duplicate(tracejit.compile(energy, device="cuda", strict=True, precision="fast", debug_nans=True))
    assert twin.options == Options(strict=True, device="cuda", precision="fast", debug_nans=True)


def with_nothing_saved(x):
    return energy(x), None


def twice(_, cotangent):
    return (np.full(3, 2 * cotangent),)


def test_a_custom_derivative_keeps_its_rules(duplicate):
    (original := tracejit.custom_vjp(energy)).defvjp(with_nothing_saved, twice)
    twin = duplicate(original)
    assert metadata(twin) == metadata(energy)
    assert_same(tracejit.grad(lambda x: twin(x))(normal(3)), np.full(3, 2.0))


def test_methods(duplicate):
    model, x = Model(), normal(3)
    model.scale = 3.0
    assert metadata(model.forward) == metadata(Model.forward.__wrapped__.__get__(model))
    results = [duplicate(method)(x) for method in (model.forward, Model.shared, model.negate)]
    assert_same(results, [3 * x, 2 * x, -x])


def test_an_operator_looks_like_its_definition():
    assert (nn.conv.__name__, nn.conv.__module__) == ("conv", "tracejit.nn.convolution")
    assert nn.conv.__doc__ and list(inspect.signature(nn.conv).parameters)[:3] == ["x", "w", "b"]


def test_a_closure_says_why_it_does_not_pickle():
    with pytest.raises((pickle.PicklingError, AttributeError), match="local object"):
        pickle.dumps(strict(lambda x: x))


def test_what_functions_take_and_give(duplicate):
    x = normal(3)
    frozen = duplicate(tracejit.freeze({"layers": [x]}))
    assert tracejit.tree.is_frozen(frozen["layers"][0])
    assert_same(frozen["layers"], (x,))
    assert_same(duplicate(tracejit.vjp(np.sin, x)[1])(x), (x * np.cos(x),))
    assert duplicate(nameless.cache_info()) == nameless.cache_info()


def test_a_report(duplicate):
    report = strict(energy).explain(normal(3))
    twin = duplicate(report)
    assert (str(twin), twin.kernels[0].source) == (str(report), report.kernels[0].source)


def test_measurements():
    for measured in (nameless.profile(normal(3)), tracejit.benchmark(np.negative, normal(3))):
        assert str(pickle.loads(pickle.dumps(measured))) == str(measured)


def test_a_device_array(duplicate, cuda):
    twin = duplicate(original := tracejit.to_device(normal(3, 2).T, cuda))
    assert type(twin) is type(original) and twin.address != original.address
    assert_same(np.asarray(twin), normal(3, 2).T)


def overlapping(a, b):
    a += b


def test_errors(duplicate):
    base = np.arange(4.0)[::-1]
    failures = [
        lambda: strict(lambda: os.getpid())(),
        lambda: strict(lambda x: x @ x[1:])(base),
        lambda: strict(overlapping)(base[1:].view(np.int64), base[:-1].view(np.int64)),
        lambda: tracejit.compile(lambda: os.getpid())(),
    ]
    for fail in failures:
        with pytest.raises((tracejit.TraceError, tracejit.FallbackWarning, ValueError)) as caught:
            fail()
        twin = duplicate(caught.value)
        assert (type(twin), str(twin)) == (caught.type, str(caught.value))


def run_script(tmp_path, text):
    (script := tmp_path / "script.py").write_text(text)
    variables = os.environ | {"TRACEJIT_NUM_THREADS": "2"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    run = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


POOLS = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
import numpy as np
import tracejit

@tracejit.compile(strict=True)
def total(x):
    return (x * x).sum()

@tracejit.compile(strict=True)
def refused(x):
    return os.getpid()

if __name__ == "__main__":
    xs = [np.full(1 << 18, number, float) for number in (1, 2)]
    total(xs[0])  # so that the worker threads run before any fork
    for method in ("fork", "spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            sums, slopes = (list(pool.map(function, xs)) for function in (total, tracejit.grad(total)))
            print(sums[1] / sums[0], slopes[1].mean(), type(pool.submit(refused, 1).exception()).__name__)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(total, xs) == [*map(total, xs)])
"""


def test_pools_of_every_kind(tmp_path):
    assert run_script(tmp_path, POOLS) == "4.0 4.0 TraceError\n" * 3 + "True\n"


SENT_AS_CODE = """
import subprocess, sys
import cloudpickle
import tracejit

@tracejit.compile(strict=True, precision="highest")
def power(x, n):
    "By recursion."
    return x * power(x, n - 1) if n else 1.0

class Model:
    @tracejit.compile
    def forward(self, x):
        return power(x, 2)

receiver = '''
import pickle, sys
power, slope, method = pickle.load(sys.stdin.buffer)
print(power(2.0, 3), slope(2.0), method(3.0), power.__name__, power.__doc__, power.precision)
'''
sent = cloudpickle.dumps((power, tracejit.grad(lambda x: power(x, 3)), Model().forward))
subprocess.run([sys.executable, "-c", receiver], input=sent, check=True)
"""


def test_cloudpickle_sends_a_scripts_functions_as_code(tmp_path):
    pytest.importorskip("cloudpickle")
    assert run_script(tmp_path, SENT_AS_CODE) == "8.0 12.0 9.0 power By recursion. highest\n"


TYPED = """
from typing import assert_type
import tracejit

@tracejit.compile
def bare(x: int) -> str: ...

class Model:
    @tracejit.compile(strict=True)
    def method(self, x: int) -> bytes: ...

assert_type(bare(1), str)
assert_type(Model().method(x=1), bytes)
assert_type(bare.cache_info().hits, int)
bare("wrong")  # type: ignore[arg-type]
Model().method()  # type: ignore[call-arg]
"""


def test_a_type_checker_sees_the_signature(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "typed.py").write_text(TYPED)
    # Only the modules that carry the signature are followed, which takes a fraction of the time.
    (tmp_path / "numpy.pyi").write_text("class ufunc: ...\ndef __getattr__(name: str): ...\n")
    (settings := tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nno_site_packages = true\nignore_missing_imports = true\n"
        "warn_unused_ignores = true\ndisable_error_code = empty-body\n[mypy-tracejit.*]\nfollow_imports = skip\n"
        "[mypy-tracejit,tracejit.jit.api,tracejit.jit.compiled,tracejit.frontend.core.wrapper]\n"
        "follow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file", settings, script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_a_pullback_through_a_library_step(duplicate):
    result, pullback = tracejit.vjp(lambda x: np.linalg.solve(x @ x.T + np.eye(3), x[:, 0]), normal(3, 4))
    assert_same(duplicate(pullback)(result), pullback(result))
