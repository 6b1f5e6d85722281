"""What the pools keep and give back, when the driver is called, and which GPU is used."""

import gc
import itertools
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.runtime.cuda.support import WAITS, calls_during, counts_calls, total
from tests.support import assert_same, normal, run_python, strict
from tracejit import foreign, to_device
from tracejit.runtime import memory as host_memory
from tracejit.runtime.cuda import memory
from tracejit.runtime.cuda.driver import gpu

MEGABYTE = 1 << 20


def centre(x):
    return (x - x.mean(0)) @ x.T


@pytest.fixture
def small_pool(cuda, monkeypatch):
    monkeypatch.setattr(memory, "_USUAL_SPARE_BYTES", MEGABYTE)
    gc.collect()
    tracejit.empty_cache()
    with gpu().current():
        yield
    monkeypatch.undo()
    tracejit.empty_cache()


@counts_calls
def test_a_growing_arena_leaves_no_trail(small_pool, emulator):
    before = emulator.memory.used
    for size in np.linspace(4, 8, 40):
        memory.arena_address(int(size * MEGABYTE))
    assert emulator.memory.used - before <= 9 * MEGABYTE


@counts_calls
def test_sizes_that_recur_come_to_be_kept(small_pool, emulator):
    def cycle():
        for size in (2, 3, 4, 5):
            memory.Allocation(size * MEGABYTE)

    for _ in range(3):
        cycle()
    assert not calls_during(emulator, cycle)


def test_empty_cache_frees_all_but_what_is_in_use(cuda, emulator):
    compiled, x = strict(centre), to_device(host := normal(9, 5), cuda)
    result = compiled(x)
    gc.collect()
    tracejit.empty_cache()
    before = emulator and (emulator.memory.used, len(emulator.page_locked))
    compiled(x), to_device(np.ones(1 << 16), cuda)
    tracejit.empty_cache()
    assert emulator is None or (emulator.memory.used, len(emulator.page_locked)) == before
    assert_same([np.asarray(result), np.asarray(compiled(x))], [centre(host)] * 2)


def test_empty_cache_frees_the_cpus_pools():
    compiled, x = strict(centre), normal(300, 5)
    kept, _ = compiled(x), compiled(x).sum()
    pooled = [*map(weakref.ref, itertools.chain(host_memory._arenas, *host_memory._spare.values()))]
    tracejit.empty_cache()
    assert pooled and not any(block() is not None for block in pooled)
    assert_same([kept, compiled(x)], [centre(x)] * 2)
    with pytest.raises(tracejit.TraceError, match=r"test_memory\.py.*empty_cache"):
        strict(lambda x: tracejit.empty_cache())(x)


@counts_calls
def test_the_collector_never_calls_the_driver(cuda, emulator):
    """It may run while another library is capturing a graph."""
    held = [strict(centre)]
    held[0](to_device(normal(9, 5), cuda))
    assert not calls_during(emulator, lambda: (held.clear(), gc.collect()))
    assert calls_during(emulator, tracejit.empty_cache)["cuGraphExecDestroy"]


@counts_calls
def test_reusing_exported_memory_does_not_stop_the_host(cuda, emulator):
    double, x = strict(lambda x: x * 2), to_device(np.ones(5), cuda)
    double(x)
    tracejit.empty_cache()
    calls = calls_during(emulator, lambda: [double(x).__cuda_array_interface__ for _ in range(4)])
    assert (total(calls, WAITS), calls["cuCtxRecordEvent"]) == (0, 3)


def test_dlpack_copies_on_request(cuda):
    x = to_device(host := normal(3, 4).T, cuda)
    assert_same(np.from_dlpack(x, device="cpu"), host, exact=True)
    capsule = x.__dlpack__(max_version=(1, 0), copy=True)
    tensor = foreign.tensor_in(capsule)
    assert tensor.device_type == foreign.DLPACK_CUDA and tensor.data != x.address
    for options in ({"dl_device": (foreign.DLPACK_CPU, 0), "copy": False}, {"dl_device": (foreign.DLPACK_CUDA, 7)}):
        with pytest.raises(BufferError):
            x.__dlpack__(**options)


RANK = """
import numpy as np
import tracejit
from tests.emulator import install

(device := install()).count = 4
print(tracejit.to_device(np.ones(3), "cuda").__dlpack_device__()[1], device.ordinal)
"""


@counts_calls
def test_the_ranks_on_a_host_take_the_gpus_in_turn(cuda):
    assert run_python(RANK, MPI_LOCALRANKID=6).stdout == "2 2\n"


def test_empty_cache_frees_what_library_steps_have_left_with_cupy(cuda, monkeypatch):
    cupy = mock.Mock()
    with gpu().current(), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        memory.release_excess()
        cupy.get_default_memory_pool().free_all_blocks.assert_not_called()
        memory.release_spare()
        cupy.get_default_memory_pool().free_all_blocks.assert_called_once()
