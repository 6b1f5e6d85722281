import os

import pytest

from tests.support import careful_emulator, verifying
from tracejit.jit import ledger
from tracejit.runtime import compilers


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


@pytest.fixture(scope="session")
def emulator():
    return careful_emulator()


@pytest.fixture
def cuda(request, emulator):
    if "monkeypatch" in request.fixturenames:  # other processes would compile without the test's patches
        request.getfixturevalue("monkeypatch").setattr(compilers, "_MOST_PROCESSES", 0)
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
