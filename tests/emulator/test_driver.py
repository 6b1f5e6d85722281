"""The rules of the stand-in driver, through the real cuda.bindings."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.emulator import install
from tests.emulator.library import real_driver_present
from tests.emulator.support import kernel_text

driver = pytest.importorskip("cuda.bindings.driver")
nvjitlink = pytest.importorskip("cuda.bindings.nvjitlink")

INCREMENT = """
    mul.wide.u32 %rd2, %r0, 4; add.s64 %rd0, %rd0, %rd2; add.s64 %rd1, %rd1, %rd2;
    ld.global.u32 %r2, [%rd0]; add.s32 %r2, %r2, 1; st.global.u32 [%rd1], %r2;"""
NUMBERS = np.arange(64, dtype=np.uint32)
SIZE = NUMBERS.nbytes


def check(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS
    return values[0] if values else None


@pytest.fixture
def device(monkeypatch):
    if real_driver_present():
        pytest.skip("a real driver is in use")
    device = install()
    monkeypatch.setattr(device, "capability", (9, 0))
    monkeypatch.setattr(device, "faults", [])
    check(driver.cuInit(0))
    check(driver.cuCtxPushCurrent(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(0))))))
    yield device
    check(driver.cuCtxPopCurrent())
    assert not device.faults


def assert_fault(device, result, words):
    assert result[0] != driver.CUresult.CUDA_SUCCESS
    assert words in device.faults.pop()


@cache
def image():
    ptx = kernel_text(INCREMENT, directives=".maxntid 64, 1, 1").encode() + b"\0"
    linker = nvjitlink.create(1, ["-arch=sm_90"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
    nvjitlink.complete(linker)
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    nvjitlink.destroy(linker)
    return bytes(cubin) + b"\0PTX\0" + ptx


@pytest.fixture
def function(device):
    module = check(driver.cuModuleLoadData(image()))
    yield check(driver.cuModuleGetFunction(module, b"kernel"))
    check(driver.cuModuleUnload(module))


def allocate():
    return int(check(driver.cuMemAlloc(SIZE)))


def upload(stream=1):
    address = allocate()
    check(driver.cuMemcpyHtoDAsync(address, NUMBERS, SIZE, stream))
    return address


def download(address):
    result = np.empty_like(NUMBERS)
    check(driver.cuMemcpyDtoHAsync(result, address, SIZE, 1))
    check(driver.cuStreamSynchronize(1))
    return result.tolist()


class Arguments:
    def __init__(self, *addresses):
        self.values = np.array(addresses, np.uint64)
        self.pointers = self.values.ctypes.data + 8 * np.arange(len(addresses), dtype=np.uint64)

    def launch(self, function, grid=1, block_size=64, shared=0, stream=1):
        return driver.cuLaunchKernel(
            function, grid, 1, 1, block_size, 1, 1, shared, stream, self.pointers.ctypes.data, 0
        )

    def node(self, function):
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams, node.blockDimX = function, self.pointers.ctypes.data, 64
        node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return node


def test_properties(device):
    def attribute(name):
        return check(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), 0))

    assert install() is device
    assert check(driver.cuDeviceGetName(64, 0)).startswith(b"tracejit emulator\0")
    assert check(driver.cuDriverGetVersion()) == 13000
    assert (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")) == (9, 0)
    assert attribute("MULTIPROCESSOR_COUNT") == device.multiprocessors
    assert attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") == 227 * 1024
    assert driver.cuMemAllocHost(8)[0] == driver.CUresult.CUDA_ERROR_NOT_SUPPORTED


def test_statuses_have_their_real_numbers(device):
    from tests.emulator.driver import STATUSES

    for status in map(driver.CUresult, STATUSES.values()):
        assert check(driver.cuGetErrorName(status)).decode() == status.name
        assert check(driver.cuGetErrorString(status))


def test_launch_and_timing(device, function):
    start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
    output, launches = allocate(), device.launches
    check(driver.cuEventRecord(start, 1))
    check(Arguments(upload(), output).launch(function))
    check(driver.cuEventRecord(end, 1))
    assert_fault(device, driver.cuEventElapsedTime(start, end), "not be ready")
    check(driver.cuEventSynchronize(end))
    assert check(driver.cuEventElapsedTime(start, end)) > 0
    assert download(output) == list(NUMBERS + 1)
    assert device.launches == launches + 1


def test_launch_limits(device, function):
    arguments = Arguments(upload(), allocate())
    assert_fault(device, arguments.launch(function, grid=0), "out of range")
    assert_fault(device, arguments.launch(function, block_size=128), ".maxntid")
    assert_fault(device, arguments.launch(function, shared=50_000), "opt-in")
    opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert_fault(device, driver.cuFuncSetAttribute(function, opt_in, 300_000), "exceed")
    check(driver.cuFuncSetAttribute(function, opt_in, 50_000))
    check(arguments.launch(function, shared=50_000))
    device.capability = (8, 0)
    assert_fault(device, driver.cuModuleLoadData(image()), "sm_90")


def test_the_context_belongs_to_a_thread(device):
    with ThreadPoolExecutor(1) as pool:
        assert_fault(device, pool.submit(driver.cuMemAlloc, 8).result(), "no current context")


def test_memory_rules(device, function, monkeypatch):
    source, copy, host = upload(), allocate(), np.empty_like(NUMBERS)
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    assert check(driver.cuPointerGetAttribute(ordinal, source + 4)) == 0
    assert driver.cuPointerGetAttribute(ordinal, host.ctypes.data)[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE
    device.forget(source + 8, 4)
    check(driver.cuMemcpyDtoDAsync(copy, source, SIZE, 1))
    assert_fault(device, driver.cuMemcpyDtoHAsync(host, copy, SIZE, 1), "unwritten memory: offset 8 ")
    check(driver.cuMemsetD8Async(copy + 8, 255, 4, 1))
    assert download(copy)[:4] == [0, 1, 2**32 - 1, 3]
    assert_fault(device, driver.cuMemsetD8Async(copy + 1, 0, SIZE, 1), "out-of-bounds")
    check(driver.cuMemFree(source))
    assert_fault(device, Arguments(source, copy).launch(function), "use after free")
    assert_fault(device, driver.cuMemFree(source), "use after free")
    monkeypatch.setattr(device, "memory_limit", device.memory.used + SIZE)
    allocate()
    assert driver.cuMemAlloc(1)[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


@pytest.mark.parametrize("order", ["none", "early event", "event", "stream", "context"])
@pytest.mark.parametrize("hazard", ["read after write", "write after read"])
def test_stream_order(device, function, hazard, order):
    stream, event = check(driver.cuStreamCreate(1)), check(driver.cuEventCreate(2))
    source, middle = upload(), allocate()
    check(driver.cuEventRecord(event, 1))
    check(Arguments(source, middle).launch(function))
    if order == "event":
        check(driver.cuEventRecord(event, 1))
    if "event" in order:
        check(driver.cuStreamWaitEvent(stream, event, 0))
    elif order != "none":
        check(driver.cuStreamSynchronize(0) if order == "stream" else driver.cuCtxSynchronize())
    if hazard == "read after write":
        result = Arguments(middle, allocate()).launch(function, stream=stream)
    else:
        result = driver.cuMemsetD8Async(source, 0, SIZE, stream)
    if order in ("none", "early event"):
        assert_fault(device, result, "stream race")
    check(driver.cuStreamDestroy(stream))
    check(driver.cuEventDestroy(event))


@pytest.mark.parametrize("connected", [True, False])
def test_graphs(device, function, connected):
    middle, output, other_output = allocate(), allocate(), allocate()
    graph, arguments = check(driver.cuGraphCreate(0)), Arguments(upload(), middle)
    first = check(driver.cuGraphAddKernelNode(graph, None, 0, arguments.node(function)))
    arguments.values[:] = middle, output
    second = check(driver.cuGraphAddKernelNode(graph, [first], int(connected), arguments.node(function)))
    executable = check(driver.cuGraphInstantiate(graph, 0))
    if not connected:
        assert_fault(device, driver.cuGraphLaunch(executable, 1), "unwritten")
        return
    check(driver.cuGraphLaunch(executable, 1))
    arguments.values[1] = other_output
    check(driver.cuGraphExecKernelNodeSetParams(executable, second, arguments.node(function)))
    check(driver.cuGraphDestroy(graph))
    assert_fault(device, driver.cuGraphExecKernelNodeSetParams(executable, second, arguments.node(function)), "node")
    arguments.values[:] = 0
    check(driver.cuGraphLaunch(executable, 1))
    assert download(output) == download(other_output) == list(NUMBERS + 2)
    check(driver.cuGraphExecDestroy(executable))
    assert_fault(device, driver.cuGraphLaunch(executable, 1), "handle")


@pytest.mark.parametrize("faulty", [False, True])
def test_command_line(tmp_path, faulty):
    (tmp_path / "neighbour.py").write_text("from cuda.bindings import driver\ndriver.cuInit(0)")
    (tmp_path / "script.py").write_text(
        "import sys\nfrom neighbour import driver\nprint(__name__, sys.argv[1:], driver.cuDeviceGetCount()[1])\n"
        + "driver.cuMemAlloc(8)" * faulty
    )
    command = [sys.executable, "-m", "tests.emulator", tmp_path / "script.py", "--flag"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.stdout == "__main__ ['--flag'] 1\n"
    assert finished.returncode == faulty
