"""Device arrays, other libraries' arrays, streams, memory and errors."""

import ctypes
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests.support import assert_same, check, has_real_gpu, normal, run_python, strict
from tracejit import foreign, to_device
from tracejit.runtime.cuda.driver import gpu

without_gpu = pytest.mark.skipif(has_real_gpu(), reason="it is about the lack of a GPU, or counts the emulator's calls")


def step(state, x, rate):
    state["w"] -= rate * np.tanh(x @ state["w"]).sum(0)
    return state["w"].sum()


def test_data_stays_on_the_device(cuda):
    host, x = {"w": normal(6, 5)}, normal(4, 6)
    state, compiled = to_device(host, cuda), strict(step)
    for rate in (0.1, 0.2, 0.3):
        total = compiled(state, x, rate)
        assert (total.device, total.shape, total.dtype) == ("cuda", (), np.float64)
        assert float(total) == pytest.approx(step(host, x, rate))
    assert_same(to_device(state, "cpu"), host)
    assert compiled.cache_info().misses == 1


@without_gpu
def test_a_call_is_one_graph_launch_and_nothing_else(cuda, emulator):
    compiled, x = strict(lambda x: np.tanh(x @ x).sum(0) @ x), to_device(normal(9, 9), cuda)
    emulator.calls.clear()
    results = [compiled(x) for _ in range(3)]
    assert emulator.calls["cuGraphInstantiateWithFlags"] + emulator.calls["cuGraphInstantiate"] == 1
    assert len({result.address for result in results}) == 3
    del results
    compiled(x)
    emulator.calls.clear()
    compiled(x)
    assert emulator.calls.keys() == {"cuCtxPushCurrent", "cuGraphLaunch", "cuCtxPopCurrent"}


def test_results_are_never_overwritten(cuda):
    double = strict(lambda x: x * 2)
    results = [double(to_device(np.full(5, n), cuda)) for n in range(4)]
    assert [np.asarray(result)[0] for result in results] == [0, 2, 4, 6]


def test_gradients_follow_their_inputs(cuda):
    x = normal(7)
    value, pullback = tracejit.vjp(np.sin, to_device(x, cuda))
    (gradient,) = pullback(np.ones(7))
    assert value.device == gradient.device == "cuda"
    assert_same(np.asarray(gradient), np.cos(x))


def test_interleaved_host_arguments_are_both_written(cuda):
    def bump(even, odd):
        even += 1
        odd *= 2

    x = np.arange(10.0)
    strict(bump, cuda)(x[::2], x[::-2])
    assert x.tolist() == [1, 2, 3, 6, 5, 10, 7, 14, 9, 18]


def test_a_bad_index_raises_and_changes_nothing(cuda):
    def bump(x, index):
        x[index] += 1

    x = to_device(np.zeros(5), cuda)
    with pytest.raises(IndexError, match=r"test_runtime\.py.*index 99 "):
        strict(bump)(x, np.array([1, 99]))
    assert not np.asarray(x).any()


def test_device_arrays_convert_print_and_pickle(cuda):
    host = np.asfortranarray(normal(2, 3))
    x = to_device(host, cuda)
    assert_same(np.asarray(pickle.loads(pickle.dumps(x))), host, exact=True)
    assert (len(x), str(x), f"{to_device(np.array(0.25), cuda):.1%}") == (2, str(host), "25.0%")
    assert np.asarray(to_device(np.zeros((0, 3)), cuda)).shape == (0, 3)


class Described:
    """Another library's view of part of an array."""

    def __init__(self, array, start=0, count=None, step=1, stream=None):
        interface = array.__cuda_array_interface__
        self.owner, self.__cuda_array_interface__ = array, interface | {"stream": stream}
        if count is not None:
            data = interface["data"][0] + start * array.itemsize, False
            self.__cuda_array_interface__ |= {"data": data, "shape": (count,), "strides": (step * array.itemsize,)}


class Packed:
    """Another library's array that speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None, max_version=None):
        return self._array.__dlpack__(stream=stream, max_version=max_version)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def increment(x):
    x += 1
    return x


@pytest.mark.parametrize("wrap", [Described, Packed])
def test_other_libraries_arrays_are_used_in_place(cuda, wrap):
    x = to_device(np.asfortranarray(np.arange(12.0).reshape(3, 4)), cuda)
    theirs = wrap(x)
    assert strict(increment)(theirs) is theirs
    assert np.asarray(x).ravel().tolist() == list(range(1, 13))


class OfJax(Packed):
    """JAX has no `__cuda_array_interface__` for bfloat16, or for a layout that is not row-major."""

    __module__ = "jaxlib._jax"


class DerivedFromJax(OfJax):
    pass


class DescribedByTensorflow(Described):
    __module__ = "tensorflow.python.framework.ops"


class OldPacked(Packed):
    """Before DLPack 1.0, a capsule could not say whether its memory may be written."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


class FlaggedReadOnly(Packed):
    flag = 1

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        ctypes.c_uint64.from_address(ctypes.addressof(foreign.tensor_in(capsule)) - 8).value |= self.flag
        return capsule


class FlaggedAsCopy(FlaggedReadOnly):
    flag = 2


@pytest.mark.parametrize(
    "wrap", [OfJax, DerivedFromJax, DescribedByTensorflow, OldPacked, FlaggedReadOnly, FlaggedAsCopy]
)
@pytest.mark.parametrize(("dtype", "order"), [(bfloat16, "C"), (np.float32, "F")])
def test_read_only_arrays_are_read_and_never_written(cuda, wrap, dtype, order):
    x, other = (to_device(np.ones((2, 3), dtype, order), cuda) for _ in range(2))
    assert np.asarray(strict(lambda x: x + x)(wrap(x))).tolist() == [[2] * 3] * 2
    compiled = strict(increment)
    compiled(Packed(other))
    with pytest.raises((ValueError, tracejit.TraceError), match="read-only"):
        compiled(wrap(x))
    assert np.asarray(x).tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(("start", "count", "step"), [(1, 40, 1), (3, 8, 5), (42, 20, -2), (4, 8, 1)])
def test_misaligned_and_strided_views(cuda, start, count, step):
    host = np.arange(48, dtype=np.float32)
    x = to_device(host, cuda)
    strict(increment)(Described(x, start, count, step))
    host[start::step][:count] += 1
    assert_same(np.asarray(x), host, exact=True)


def test_overlapping_device_arguments_are_refused(cuda):
    x = to_device(np.zeros(16), cuda)
    with pytest.raises(tracejit.TraceError, match="overlaps"):
        tracejit.compile(lambda a, b: increment(a) + b)(Described(x, 0, 8), Described(x, 4, 8))
    assert not np.asarray(x).any()


def test_work_is_ordered_with_the_arrays_own_stream(cuda):
    """The emulator faults on any access that streams leave unordered."""
    x, other, device = to_device(np.ones(64, np.int32), cuda), to_device(np.ones(64, np.int32), cuda), gpu()
    with device.current():
        first, second = (int(device.call("cuStreamCreate", 1)) for _ in range(2))
        for array, stream in ((x, first), (other, second)):
            array.__dlpack__(stream=stream)
            device.call("cuMemsetD8Async", array.address, 0, array.nbytes, stream)
    result = strict(lambda a, b: increment(a) + b + 1)(Described(x, stream=first), Described(other, stream=second))
    with device.current():
        device.call("cuMemsetD8Async", other.address, 1, other.nbytes, second)
    assert np.asarray(result).tolist() == [2] * 64


def test_lent_memory_is_reused_after_the_borrowers_stream_is_destroyed(cuda):
    """CuPy destroys a stream with its Python object, and the work queued there carries on."""
    tracejit.empty_cache()
    x, device = to_device(np.ones(64), cuda), gpu()
    address = x.address
    with device.current():
        x.__dlpack__(stream=(stream := int(device.call("cuStreamCreate", 1))))
        device.call("cuMemsetD8Async", address, 0, x.nbytes, stream)
        device.call("cuStreamDestroy", stream)
    del x
    reused = to_device(np.full(64, 2.0), cuda)
    assert reused.address == address and np.asarray(reused).tolist() == [2] * 64


@pytest.mark.parametrize("export", [lambda x: x.__cuda_array_interface__, lambda x: x.__dlpack__(stream=-1)])
def test_memory_lent_to_an_unnamed_stream_is_reused_only_after_its_work(cuda, export):
    tracejit.empty_cache()
    x, device = to_device(np.ones(64), cuda), gpu()
    address = x.address
    export(x)
    with device.current():
        device.call("cuStreamSynchronize", x.stream)
        device.call("cuMemsetD8Async", address, 0, x.nbytes, int(device.call("cuStreamCreate", 1)))
    del x
    reused = to_device(np.full(64, 2.0), cuda)
    assert reused.address == address and np.asarray(reused).tolist() == [2] * 64


def is_idle(emulator):
    """Whether the host has waited for all the work that was queued."""
    return all(emulator.timeline.finished.get(stream, 0) >= time for stream, time in emulator.timeline.issued.items())


@without_gpu
@pytest.mark.parametrize(("wrap", "waits"), [(Described, False), (Packed, True)])
def test_a_call_waits_for_an_array_that_came_by_dlpack(cuda, emulator, wrap, waits):
    """JAX would reuse a dropped array's memory on a stream of its own, under the running kernel."""
    double, x = strict(lambda x: x * 2), to_device(np.ones(8), cuda)
    for _ in range(2):
        double(wrap(x))
    assert is_idle(emulator) == waits


@pytest.mark.skipif(not has_real_gpu(), reason="it needs a real GPU")
def test_a_page_locked_array_can_be_refilled_at_once(cuda):
    torch, add = pytest.importorskip("torch"), strict(np.add)
    x, batch = to_device(np.zeros(1 << 24, np.float32), cuda), torch.ones(1 << 24).pin_memory().numpy()
    for number in range(3):
        batch[-1] = number
        result = add(x, batch)
        batch[-1] = -1
        assert np.asarray(result)[-1] == number


def test_a_torch_tensor_runs_on_torchs_current_stream(cuda, monkeypatch):
    class Tensor(Packed):
        is_cuda, dtype, shape, lazy_bit, ordinal = True, "torch.float64", (4,), None, 0

        def is_neg(self):
            return self.lazy_bit == "neg"

        def is_conj(self):
            return self.lazy_bit == "conj"

        def get_device(self):
            return self.ordinal

        def is_contiguous(self):
            return False

        def stride(self):
            return (2,)

        def data_ptr(self):
            return self._array.address

    x, device = to_device(np.ones(8), cuda), gpu()
    with device.current():
        stream = types.SimpleNamespace(cuda_stream=int(device.call("cuStreamCreate", 1)))
        x.__dlpack__(stream=stream.cuda_stream)
        device.call("cuMemsetD8Async", x.address, 0, x.nbytes, stream.cuda_stream)
    torch = types.SimpleNamespace(Tensor=Tensor, cuda=types.SimpleNamespace(current_stream=lambda _: stream))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert np.asarray(strict(lambda x: x + 2)(Tensor(x))).tolist() == [2] * 4
    for attribute, value, advice in [
        ("lazy_bit", "neg", "resolve_neg"),
        ("lazy_bit", "conj", "resolve_conj"),
        ("ordinal", 3, "on GPU 3"),
        ("dtype", "torch.qint8", "qint8"),
        ("data_ptr", lambda: 0, "no memory"),
    ]:
        setattr(tensor := Tensor(x), attribute, value)
        with pytest.raises(tracejit.DeviceError, match=advice):
            strict(lambda x: x + 2)(tensor)


@pytest.mark.skipif(not has_real_gpu(), reason="it needs a real GPU")
def test_real_tensors_of_any_layout_and_dtype(cuda):
    torch, twice = pytest.importorskip("torch"), strict(lambda x: x + x)
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.complex64):
        x = torch.arange(24, device="cuda").reshape(4, 6).to(dtype)
        for view in (x, x.T, x[1:, 1::2], x[2, 3], x[:0]):
            assert torch.equal(torch.from_dlpack(twice(view)), view + view)
    with pytest.raises(tracejit.DeviceError, match="resolve_conj"):
        twice(x.conj())


@pytest.mark.skipif(not has_real_gpu(), reason="it needs a real GPU")
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_real_libraries_exchange_arrays_without_a_copy(cuda, library):
    module = pytest.importorskip(library)
    x = module.from_dlpack(ours := to_device(np.arange(1000.0), cuda))
    with module.cuda.stream(module.cuda.Stream()) if library == "torch" else module.cuda.Stream(non_blocking=True):
        module.cuda.synchronize() if library == "torch" else module.cuda.Device().synchronize()
        x *= 2
        total = module.from_dlpack(strict(lambda x: increment(x).sum())(x))
        assert float(total) == 1000 * 1000
    assert np.asarray(ours)[1] == 3


def test_threads_share_the_device(cuda):
    compiled = strict(lambda x: (x - x.mean()) @ x.T, cuda)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(compiled.function, normal(9, 30, seed=n), compiled=compiled), range(16)))


def test_running_out_of_memory_says_so_and_changes_nothing(cuda):
    x = to_device(np.zeros(1 << 19), cuda)
    with pytest.raises(MemoryError, match="smaller batch"):
        strict(lambda x: increment(x)[:, None] * x)(x)
    assert not np.asarray(x).any()


@without_gpu
def test_the_pool_gives_memory_back_before_failing(cuda, emulator, monkeypatch):
    tracejit.empty_cache()
    monkeypatch.setattr(emulator, "memory_limit", 256 << 20)
    sizes = [len(to_device(np.zeros(megabytes << 20, np.uint8), cuda)) >> 20 for megabytes in (100, 120, 140)]
    assert sizes == [100, 120, 140]


def test_mistakes_about_devices(cuda):
    x = to_device(np.ones(3), cuda)
    with pytest.raises(tracejit.DeviceError, match=r"test_runtime\.py.*to_device"):
        strict(np.sin, "cpu")(x)
    with pytest.raises(tracejit.TraceError, match=r"numpy\.load"):
        tracejit.compile(lambda x: x * np.load("scale.npy"))(x)
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        to_device(x, "gpu")
    with pytest.raises(TypeError, match="freeze takes NumPy arrays"):
        tracejit.freeze(x)


@pytest.mark.parametrize(
    ("status", "advice"),
    [("NOT_INITIALIZED", "spawn"), ("STREAM_CAPTURE_ISOLATION", "captur"), ("ILLEGAL_ADDRESS", "compute-sanitizer")],
)
def test_a_drivers_error_says_what_to_do(cuda, monkeypatch, status, advice):
    api = gpu().api
    monkeypatch.setattr(api, "cuInit", lambda _: (getattr(api.CUresult, f"CUDA_ERROR_{status}"),))
    with pytest.raises(tracejit.DeviceError, match=f"{status}.*{advice}"):
        gpu().call("cuInit", 0)


def test_a_forked_child_is_not_offered_the_gpu(cuda, monkeypatch):
    x = to_device(np.ones(3), cuda)
    monkeypatch.setattr(gpu(), "is_forked", True)
    assert tracejit.devices() == ("cpu",)
    with pytest.raises(tracejit.DeviceError, match="spawn"):
        np.asarray(x)


WITHOUT = """
import sys
import numpy as np
import tracejit

for name in sys.argv[1:]:
    sys.modules[name] = None
f = tracejit.compile(np.exp, device="cuda")
print(tracejit.devices(), len(f.explain(np.ones(3)).kernels))
try:
    f(np.ones(3))
except tracejit.DeviceError as error:
    print(error)
"""


@without_gpu
@pytest.mark.parametrize(("hidden", "advice"), [([], "nvidia-smi"), (["cuda"], "`cuda` extra")])
def test_without_a_driver_or_the_extra_the_error_says_what_to_do(hidden, advice):
    first, message = run_python(WITHOUT, *hidden).stdout.splitlines()
    assert first == "('cpu',) 1"
    assert advice in message and 'device="cpu"' in message


SECOND_PROCESS = """
import sys
import numpy as np
import tracejit
from tests.emulator import install
from tests.support import has_real_gpu
from tracejit import nn

has_real_gpu() or install(capability=eval(sys.argv[1]))
f = tracejit.compile(lambda x, w: nn.conv(x, w, padding=1).sum(), device="cuda", strict=True)
assert f(np.ones((1, 8, 4, 4), "f"), np.ones((8, 8, 3, 3), "f")) == 100 * 64
print(f.cache_info().compiled, "numba.cuda" in sys.modules)
"""


@pytest.mark.parametrize("capability", [(7, 5), (8, 6)])
def test_a_second_process_loads_cubins_without_numba(tmp_path, capability):
    runs = [run_python(SECOND_PROCESS, capability, TRACEJIT_CACHE_DIR=tmp_path).stdout for _ in range(2)]
    assert runs == ["2 True\n", "0 False\n"]
