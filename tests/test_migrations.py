"""What a release has pickled still opens, and works."""

import pickle
import zipfile

import numpy as np
import pytest

import tracejit
from tests.oracle import imported
from tests.stored import functions
from tests.stored.record import PULLED_BACK, TRACED, X
from tests.support import ROOT, assert_same, strict

SLOPE = 2 * np.tanh(X) * (1 - np.tanh(X) ** 2)


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*.zip")), ids=lambda path: path.stem)
def stored(request):
    with zipfile.ZipFile(request.param) as archive:
        yield lambda name: pickle.loads(archive.read(f"{name}.pickle"))


def test_a_compiled_function_keeps_its_options(stored):
    compiled = stored("compiled")
    assert_same(compiled(X), functions.energy(X))
    assert (compiled.options.strict, compiled.options.precision) == (True, "highest")
    assert_same(stored("method")(X), 2 * X)


def test_transformed_functions(stored):
    for name, function in stored("transformed").items():
        assert_same(function(X), getattr(tracejit, name)(functions.energy)(X))
    assert_same(stored("transformed")["grad"](X), SLOPE)


def test_frozen_arrays_and_library_functions(stored):
    frozen = stored("frozen")
    assert_same([frozen["w"], frozen["more"][0]], [X, X[0]], exact=True)
    assert not frozen["w"].flags.writeable
    assert stored("operator") is tracejit.nn.relu and stored("optimiser") is tracejit.optim.adam


@pytest.mark.parametrize("name", PULLED_BACK)
def test_pullbacks(stored, name):
    result, pullback = tracejit.vjp(getattr(functions, name), X)
    assert_same(stored("pullbacks")[name](result), pullback(result))


@pytest.mark.parametrize("name", TRACED)
def test_reports(stored, name):
    report = stored("reports")[name]
    assert report.summary().startswith(f"{name}: ") and report.graph.startswith("graph(")
    assert name in str(report) and "<svg" in report.html()
    assert len(report.library_steps) == len(strict(getattr(functions, name)).explain(X).library_steps)
    kernel = report.kernels[0]
    assert callable(imported(kernel.source).kernel) and "define" in kernel.llvm


def test_a_report_for_the_gpu(stored, cuda):
    product = stored("cuda_report").kernels[0]
    assert product.kind == "matmul" and "@cuda.jit" in product.source and ".entry" in product.ptx


def test_measurements_and_errors(stored):
    assert "solve" in str(stored("profile"))
    assert stored("benchmark").speedup > 0
    assert stored("cache_info").misses == 1
    error = stored("error")
    assert type(error) is tracejit.TraceError and "`open`" in str(error)


def test_a_function_for_pytorch(stored):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    stored("torch")(x).backward()
    assert_same(x.grad.numpy(), SLOPE)
