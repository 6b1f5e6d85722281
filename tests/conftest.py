import gc
import os
from contextlib import nullcontext

import pytest

from tests.emulator.assembler import assembling_new_instructions
from tests.support import careful_emulator, verifying
from tracejit.jit import ledger
from tracejit.runtime import compilers


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="assemble every emulated kernel, and compile in parallel")


def pytest_configure():
    gc.set_threshold(100_000)  # most tests then need only the collection between them


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """A collection passes over only what the current test has made, and not the millions of objects before it."""
    gc.collect()
    gc.freeze()
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's own cache alone."""
    os.environ["TRACEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def verified_passes():
    """Every graph, kernel and plan that any test makes is verified after each pass."""
    with verifying():
        yield


@pytest.fixture(scope="session", autouse=True)
def stopped_clock():
    """Compiling seems to cost nothing, so whether a function compiles never depends on the machine's load."""
    ledger.clock = lambda: 0.0


@pytest.fixture(scope="session", autouse=True)
def no_compiling_processes(pytestconfig):
    """The tests fill the cores already, so starting a process to help would only add to the work."""
    if not pytestconfig.getoption("thorough"):
        compilers._MOST_PROCESSES = 0


@pytest.fixture(scope="session")
def emulator():
    return careful_emulator()


@pytest.fixture
def cuda(request, emulator):
    if "monkeypatch" in request.fixturenames:  # other processes would compile without the test's patches
        request.getfixturevalue("monkeypatch").setattr(compilers, "_MOST_PROCESSES", 0)
    with assembling_new_instructions() if emulator and not request.config.getoption("thorough") else nullcontext():
        yield "cuda"
    if emulator is not None:
        faults, emulator.faults[:] = list(emulator.faults), []
        assert not faults


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that need the `cuda` extra, so that `-m "not gpu"` can leave them out."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "emulator" in item.fixturenames or any(type(p) is str and p.startswith("cuda") for p in parameters.values()):
            item.add_marker("gpu")
