import os

import pytest

from tests.emulator import install
from tests.support import has_real_gpu
from tracejit import pipeline
from tracejit.ir.verify import verify
from tracejit.runtime.cuda import memory, program


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's own cache alone."""
    os.environ["TRACEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def verified_graphs(monkeypatch):
    """Every graph that any test traces is verified, before and after it is simplified."""
    optimize = pipeline.optimize

    def checked(boundary):
        verify(boundary.graph)
        optimized = optimize(boundary)
        verify(optimized.graph)
        return optimized

    monkeypatch.setattr(pipeline, "optimize", checked)


@pytest.fixture(scope="session")
def emulator():
    """The emulated device, or None where there is a real GPU."""
    if has_real_gpu():
        return None
    device, allocate, arena_address = install(), memory.Allocation.__init__, program._arena_address

    # Recycled memory would hide a kernel that reads what this call never wrote.
    def forgetting(allocation, size):
        allocate(allocation, size)
        device.forget(allocation.address, allocation.size)

    def fresh_arena(size):
        device.forget(address := arena_address(size), size)
        return address

    memory.Allocation.__init__, program._arena_address = forgetting, fresh_arena
    return device


@pytest.fixture
def cuda(emulator):
    yield "cuda"
    if emulator is not None:
        faults, emulator.faults[:] = list(emulator.faults), []
        assert not faults


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
