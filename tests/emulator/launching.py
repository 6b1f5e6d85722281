"""The driver's entry points for modules, launches and graphs."""

import ctypes
import struct
from ctypes import c_uint, c_uint64
from dataclasses import dataclass, field

from .device import DEFAULT_SHARED_LIMIT, Function, Launch
from .driver import entry, put
from .errors import Fault
from .program import Module

MARKER = b"\0PTX\0"
MOST_PADDING = 64


@dataclass
class LoadedModule:
    module: Module
    functions: dict = field(default_factory=dict)  # name: handle


@dataclass
class Graph:
    launches: dict = field(default_factory=dict)  # node: launch
    dependencies: dict = field(default_factory=dict)  # node: nodes


@dataclass
class ExecutableGraph:
    launches: dict  # node: launch, in the order of execution


class KernelNodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_uint64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared", c_uint),
        ("arguments", c_uint64),
        ("extra", c_uint64),
    )


def words(pointer, count):
    return list((c_uint64 * count).from_address(pointer)) if count else []


def embedded_ptx(image):
    """An image is a cubin, the marker, and the PTX that it was assembled from. A real driver reads the cubin."""
    if ctypes.string_at(image, 4) != b"\x7fELF":
        raise Fault("the image is not a cubin", "INVALID_IMAGE")
    header = struct.unpack("<32xQQ6xHHHH2x", ctypes.string_at(image, 64))
    segments, sections, segment_size, segment_count, section_size, section_count = header
    end = image + max(segments + segment_size * segment_count, sections + section_size * section_count)
    for start in range(end, end + MOST_PADDING):
        if ctypes.string_at(start, len(MARKER)) == MARKER:
            return ctypes.string_at(start + len(MARKER)).decode()
    raise Fault("no PTX follows the cubin", "INVALID_IMAGE")


@entry("cuModuleLoadData", "pp")
def load_module(device, result, image):
    module = Module(embedded_ptx(image), device.memory)
    major, minor = module.source.target
    if major != device.capability[0] or minor > device.capability[1]:
        raise Fault(f"a cubin for sm_{major}{minor} cannot run on capability {device.capability}", "NO_BINARY_FOR_GPU")
    loaded = LoadedModule(module)
    for name, kernel in module.kernels.items():
        loaded.functions[name] = device.add(Function(kernel, DEFAULT_SHARED_LIMIT - kernel.static_shared))
    put(result, device.add(loaded))


@entry("cuModuleGetFunction", "ppp")
def get_function(device, result, module, name):
    handle = device.get(module, LoadedModule).functions.get(ctypes.string_at(name).decode())
    if handle is None:
        return "NOT_FOUND"
    put(result, handle)


@entry("cuModuleUnload", "p")
def unload_module(device, handle):
    loaded = device.remove(handle, LoadedModule)
    for function in loaded.functions.values():
        device.remove(function, Function).loaded = False
    for address in loaded.module.tables.values():
        device.memory.free(address)


@entry("cuFuncSetAttribute", "pii")
def set_function_attribute(device, handle, attribute, value):
    function = device.get(handle, Function)
    if attribute == 8:  # MAX_DYNAMIC_SHARED_SIZE_BYTES
        if not 0 <= value <= device.shared_limit - function.kernel.static_shared:
            raise Fault(f"{value} bytes of shared memory exceed the device's {device.shared_limit}", "INVALID_VALUE")
        function.dynamic_shared_limit = value
    elif attribute != 9:  # PREFERRED_SHARED_MEMORY_CARVEOUT, which is only a hint
        return "NOT_SUPPORTED"


def prepare(device, handle, grid, block, dynamic_shared, arguments, extra):
    """Checks a launch and copies its arguments, so that the caller may reuse their storage."""
    function = device.get(handle, Function)
    device.check_configuration(function, grid, block, dynamic_shared)
    sizes = function.kernel.parameter_sizes
    if extra or (sizes and not arguments):
        raise Fault("arguments must be passed as kernelParams", "INVALID_VALUE")
    pointers = words(arguments, len(sizes))
    values = tuple(int.from_bytes(ctypes.string_at(*argument), "little") for argument in zip(pointers, sizes))
    return Launch(function, grid[0], block[0], dynamic_shared, values)


def prepare_node(device, pointer):
    node = KernelNodeParameters.from_address(pointer)
    grid, block = tuple(node.grid), tuple(node.block)
    return prepare(device, node.function, grid, block, node.dynamic_shared, node.arguments, node.extra)


@entry("cuLaunchKernel", "puuuuuuuppp")
def launch_kernel(device, function, *rest):
    *extents, dynamic_shared, stream, arguments, extra = rest
    launch = prepare(device, function, extents[:3], extents[3:], dynamic_shared, arguments, extra)
    with device.operation(stream):
        device.run(launch)


@entry("cuGraphCreate", "pu")
def create_graph(device, result, flags):
    put(result, device.add(Graph()))


@entry("cuGraphAddKernelNode", "ppppp")
def add_kernel_node(device, result, handle, dependencies, count, parameters):
    graph, earlier = device.get(handle, Graph), words(dependencies, count)
    if len(graph.launches.keys() & earlier) != count:
        raise Fault("a dependency is repeated, or is not a node of this graph", "INVALID_VALUE")
    launch = prepare_node(device, parameters)
    node = device.add(launch)
    graph.launches[node], graph.dependencies[node] = launch, earlier
    put(result, node)


@entry("cuGraphInstantiateWithFlags", "ppp")
def instantiate_graph(device, result, handle, flags):
    """Runs the newest node that is ready first: the order of insertion would hide a missing dependency."""
    graph = device.get(handle, Graph)
    ordered, waiting = {}, dict(graph.dependencies)
    while waiting:
        node = max(node for node, earlier in waiting.items() if all(other in ordered for other in earlier))
        ordered[node] = graph.launches[node]
        del waiting[node]
    put(result, device.add(ExecutableGraph(ordered)))


@entry("cuGraphExecKernelNodeSetParams", "ppp")
def update_kernel_node(device, handle, node, parameters):
    launches = device.get(handle, ExecutableGraph).launches
    # The real driver reads the node itself, which dies with its graph.
    if node not in launches or node not in device.objects:
        raise Fault("the node is not in this graph, or the graph that owns it was destroyed", "INVALID_VALUE")
    launches[node] = prepare_node(device, parameters)


@entry("cuGraphLaunch", "pp")
def launch_graph(device, handle, stream):
    with device.operation(stream):
        for launch in device.get(handle, ExecutableGraph).launches.values():
            device.run(launch)


@entry("cuGraphDestroy", "p")
def destroy_graph(device, handle):
    for node in device.remove(handle, Graph).launches:
        del device.objects[node]


@entry("cuGraphExecDestroy", "p")
def destroy_executable_graph(device, handle):
    device.remove(handle, ExecutableGraph)
