"""The driver's entry points for modules, launches and graphs."""

import ctypes
import re
import struct
from ctypes import c_int, c_uint, c_uint64
from dataclasses import dataclass, field

from .device import DEFAULT_SHARED_LIMIT, Function, Launch
from .driver import CONTEXT, entry, put
from .errors import Fault
from .program import Module

MARKER = b"\0PTX\0"
MOST_PADDING = 64
# The driver supplies this function. Here a condition is a word of device memory, and its handle is that word's address.
SET_CONDITIONAL = """.func cudaGraphSetConditional(.param .b64 handle, .param .b32 value) {
    .reg .b64 %address; .reg .b32 %value;
    ld.param.b64 %address, [handle]; ld.param.b32 %value, [value]; st.global.b32 [%address], %value; ret;
}"""
CONDITIONAL_NODE, IF, WHILE = 13, 0, 1


@dataclass
class LoadedModule:
    module: Module
    functions: dict = field(default_factory=dict)  # name: handle


@dataclass
class Graph:
    nodes: dict = field(default_factory=dict)  # node: its launch, or a Conditional
    dependencies: dict = field(default_factory=dict)  # node: nodes
    conditions: dict = field(default_factory=dict)  # handle: whether a node has taken it
    is_body: bool = False


@dataclass
class Conditional:
    condition: int
    repeats: bool
    body: Graph
    handles: ctypes.Array  # of the body, which the driver owns


@dataclass
class ExecutableGraph:
    launches: dict  # node: launch, at any depth
    steps: list  # in the order of execution: a kernel's node, or (Conditional, the steps of its body)


class ConditionalNodeParameters(ctypes.Structure):
    _fields_ = (
        ("node_type", c_int),
        ("reserved", c_int * 3),
        ("condition", c_uint64),
        ("type", c_int),
        ("size", c_uint),
        ("bodies", c_uint64),
        ("context", c_uint64),
    )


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
    is_ptx = ctypes.string_at(image, 8) == b".version"  # which the driver assembles for any later card
    ptx = ctypes.string_at(image).decode() if is_ptx else embedded_ptx(image)
    module = Module(re.sub(r"\.extern \.func cudaGraphSetConditional[^;]*;", SET_CONDITIONAL, ptx), device.memory)
    major, minor = module.source.target
    if (major, minor) > device.capability or (major != device.capability[0] and not is_ptx):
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


def add_node(device, handle, earlier, contents):
    graph = device.get(handle, Graph)
    if len(graph.nodes.keys() & earlier) != len(earlier):
        raise Fault("a dependency is repeated, or is not a node of this graph", "INVALID_VALUE")
    node = device.add(contents)
    graph.nodes[node], graph.dependencies[node] = contents, earlier
    return node


@entry("cuGraphAddKernelNode", "ppppp")
def add_kernel_node(device, result, handle, dependencies, count, parameters):
    put(result, add_node(device, handle, words(dependencies, count), prepare_node(device, parameters)))


@entry("cuGraphConditionalHandleCreate", "pppuu")
def create_condition(device, result, handle, context, default, flags):
    if context != CONTEXT or flags:
        raise Fault("a condition needs the context, and default values are not emulated", "INVALID_VALUE")
    condition = device.memory.allocate_table(b"", 4)
    device.get(handle, Graph).conditions[condition] = False
    put(result, condition)


@entry("cuGraphAddNode", "pppppp")
def add_conditional_node(device, result, handle, dependencies, edges, count, pointer):
    given, graph = ConditionalNodeParameters.from_address(pointer), device.get(handle, Graph)
    if (given.node_type, given.size, given.context, edges) != (CONDITIONAL_NODE, 1, CONTEXT, 0) or given.type > WHILE:
        raise Fault("only `if` and `while` nodes with one body and plain edges are emulated", "NOT_SUPPORTED")
    if graph.conditions.get(given.condition, True):
        raise Fault("the condition belongs to another graph or node", "INVALID_VALUE")
    graph.conditions[given.condition], body = True, Graph(is_body=True)
    conditional = Conditional(given.condition, given.type == WHILE, body, (c_uint64 * 1)(device.add(body)))
    given.bodies = ctypes.addressof(conditional.handles)
    put(result, add_node(device, handle, words(dependencies, count), conditional))


def in_order(graph, launches):
    """Runs the newest node that is ready first: the order of insertion would hide a missing dependency."""
    if not all(graph.conditions.values()):
        raise Fault("a condition has no node", "INVALID_VALUE")
    steps, waiting = [], dict(graph.dependencies)
    while waiting:
        node = next(node for node in reversed(waiting) if waiting.keys().isdisjoint(waiting[node]))
        if isinstance(contents := graph.nodes[node], Conditional):
            steps.append((contents, in_order(contents.body, launches)))
        else:
            steps.append(node)
            launches[node] = contents
        del waiting[node]
    return steps


@entry("cuGraphInstantiateWithFlags", "ppp")
def instantiate_graph(device, result, handle, flags):
    if (graph := device.get(handle, Graph)).is_body:
        raise Fault("the body of a conditional node cannot be instantiated", "INVALID_VALUE")
    launches = {}
    put(result, device.add(ExecutableGraph(launches, in_order(graph, launches))))


@entry("cuGraphExecKernelNodeSetParams", "ppp")
def update_kernel_node(device, handle, node, parameters):
    launches = device.get(handle, ExecutableGraph).launches
    # The real driver reads the node itself, which dies with its graph.
    if node not in launches or node not in device.objects:
        raise Fault("the node is not in this graph, or the graph that owns it was destroyed", "INVALID_VALUE")
    launches[node] = prepare_node(device, parameters)


def take_condition(device, condition):
    """Reads a condition, and forgets it, so that it is a fault to test one that no kernel has set since."""
    holds = device.memory.read(condition, 4).any()
    device.memory.forget(condition, 4)
    return holds


def run_steps(device, launches, steps):
    for step in steps:
        if isinstance(step, int):
            device.run(launches[step])
            continue
        conditional, body = step
        while take_condition(device, conditional.condition):
            run_steps(device, launches, body)
            if not conditional.repeats:
                break


@entry("cuGraphLaunch", "pp")
def launch_graph(device, handle, stream):
    graph = device.get(handle, ExecutableGraph)
    with device.operation(stream):
        run_steps(device, graph.launches, graph.steps)


@entry("cuGraphDestroy", "p")
def destroy_graph(device, handle):
    for node, contents in device.remove(handle, Graph).nodes.items():
        del device.objects[node]
        if isinstance(contents, Conditional):
            destroy_graph(device, contents.handles[0])


@entry("cuGraphExecDestroy", "p")
def destroy_executable_graph(device, handle):
    device.remove(handle, ExecutableGraph)
