"""The driver's entry points. Each takes the device and the C arguments, and returns None or the name of an error.

Returning an error is for conditions that a correct program meets and handles. Misuse raises a Fault, which is recorded.
"""

import ctypes
import sys
import traceback
from ctypes import c_float, c_int, c_uint, c_uint64

import numpy as np

from .device import DEFAULT_SHARED_LIMIT
from .errors import Fault
from .streams import Event, Stream, join

STATUSES = {
    "SUCCESS": 0,
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "INVALID_DEVICE": 101,
    "INVALID_IMAGE": 200,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "INVALID_HANDLE": 400,
    "NOT_FOUND": 500,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "LAUNCH_TIMEOUT": 702,
    "MISALIGNED_ADDRESS": 716,
    "LAUNCH_FAILED": 719,
    "NOT_SUPPORTED": 801,
    "UNKNOWN": 999,
}
NAMES = {code: (f"CUDA_ERROR_{name}" if code else "CUDA_SUCCESS").encode() for name, code in STATUSES.items()}
DESCRIPTIONS = {code: name.lower().replace("_", " ").encode() for name, code in STATUSES.items()}
ARGUMENT_TYPES = {"p": c_uint64, "u": c_uint, "i": c_int}
ENTRY_POINTS = {}
CONTEXT = 0x100


def entry(name, arguments, needs="context"):
    """`arguments` has a letter for each: p for a pointer, handle or size, u for unsigned int and i for int."""

    def register(function):
        ENTRY_POINTS[name] = (function, arguments, needs)
        return function

    return register


def callbacks(device):
    return {name: callback(device, name, *definition) for name, definition in ENTRY_POINTS.items()}


def callback(device, name, function, arguments, needs):
    reported = name.removesuffix("WithFlags")  # the name that cuda.h and cuda.bindings give it

    def call(*values):
        with device.lock:
            device.calls[reported] += 1
            try:
                if needs and not device.initialized:
                    return STATUSES["NOT_INITIALIZED"]
                if needs == "context" and not device.thread.contexts:
                    raise Fault("this thread has no current context", "INVALID_CONTEXT")
                return STATUSES[function(device, *values) or "SUCCESS"]
            except Fault as fault:
                message, status = f"{reported}: {fault}", fault.status
            except BaseException:  # ctypes would swallow it and return an arbitrary status
                message, status = f"{reported}: the emulator failed\n{traceback.format_exc()}", "UNKNOWN"
            device.faults.append(message)
            print(f"emulator fault in {message}", file=sys.stderr)
            return STATUSES[status]

    return ctypes.CFUNCTYPE(c_int, *[ARGUMENT_TYPES[letter] for letter in arguments])(call)


def put(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def host_bytes(pointer, size):
    if not 0 < pointer < 1 << 48:
        raise Fault(f"{pointer:#x} is not a host address", "INVALID_VALUE")
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


# Devices and contexts


@entry("cuInit", "u", needs=None)
def initialize(device, flags):
    device.initialized = True


@entry("cuDriverGetVersion", "p", needs=None)
def version(device, result):
    put(result, 13000, c_int)


@entry("cuGetErrorName", "ip", needs=None)
def error_name(device, status, result, texts=NAMES):
    put(result, texts.get(status), ctypes.c_char_p)
    return None if status in texts else "INVALID_VALUE"


@entry("cuGetErrorString", "ip", needs=None)
def error_description(device, status, result):
    return error_name(device, status, result, DESCRIPTIONS)


@entry("cuDeviceGetCount", "p", needs="driver")
def device_count(device, result):
    put(result, device.count, c_int)


@entry("cuDeviceGet", "pi", needs="driver")
def get_device(device, result, ordinal):
    put(result, ordinal, c_int)
    return None if 0 <= ordinal < device.count else "INVALID_DEVICE"


@entry("cuDeviceGetName", "pii", needs="driver")
def device_name(device, result, length, ordinal):
    name = b"tracejit emulator"[: length - 1] + b"\0"
    ctypes.memmove(result, name, len(name))


@entry("cuDeviceGetAttribute", "pii", needs="driver")
def device_attribute(device, result, attribute, ordinal):
    values = {
        1: 1024,  # MAX_THREADS_PER_BLOCK
        8: DEFAULT_SHARED_LIMIT,  # MAX_SHARED_MEMORY_PER_BLOCK
        10: 32,  # WARP_SIZE
        16: device.multiprocessors,  # MULTIPROCESSOR_COUNT
        75: device.capability[0],  # COMPUTE_CAPABILITY_MAJOR
        76: device.capability[1],  # COMPUTE_CAPABILITY_MINOR
        97: device.shared_limit,  # MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    }
    if attribute not in values:
        return "NOT_SUPPORTED"
    put(result, values[attribute], c_int)


@entry("cuDevicePrimaryCtxRetain", "pi", needs="driver")
def retain_context(device, result, ordinal):
    put(result, CONTEXT)
    device.ordinal = ordinal
    return None if 0 <= ordinal < device.count else "INVALID_DEVICE"


@entry("cuCtxGetCurrent", "p", needs="driver")
def current_context(device, result):
    put(result, CONTEXT if device.thread.contexts else 0)


@entry("cuCtxSetCurrent", "p", needs="driver")
def set_context(device, context):
    del device.thread.contexts[-1:]
    if context:
        push_context(device, context)


@entry("cuCtxPushCurrent", "p", needs="driver")
def push_context(device, context):
    if context != CONTEXT:
        raise Fault(f"{context:#x} is not a context", "INVALID_CONTEXT")
    device.thread.contexts.append(context)


@entry("cuCtxPopCurrent", "p")
def pop_context(device, result):
    context = device.thread.contexts.pop()
    if result:
        put(result, context)


@entry("cuCtxSynchronize", "")
def synchronize_context(device):
    device.timeline.wait_on_host(device.timeline.issued)


@entry("cuCtxRecordEvent", "pp")
def record_context(device, context, handle):
    event = device.get(handle, Event)
    event.clock, event.time = dict(device.timeline.issued), device.instructions


# Memory


@entry("cuMemAlloc", "pp")
def allocate(device, result, size):
    if size == 0:
        raise Fault("cannot allocate zero bytes", "INVALID_VALUE")
    if device.memory.used + size > device.memory_limit:
        return "OUT_OF_MEMORY"
    put(result, device.memory.allocate(size))


@entry("cuMemFree", "p")
def free(device, address):
    if address:
        device.memory.free(address)


@entry("cuMemHostAlloc", "ppu")
def allocate_page_locked(device, result, size, flags):
    allocation = device.memory.find(device.memory.allocate_table(b"", size))
    device.page_locked[allocation.data.ctypes.data] = allocation
    put(result, allocation.data.ctypes.data)


@entry("cuMemHostGetDevicePointer", "ppu")
def map_page_locked(device, result, address, flags):
    if address not in device.page_locked:
        raise Fault(f"{address:#x} is not the start of page-locked memory", "INVALID_VALUE")
    put(result, device.page_locked[address].address)


@entry("cuMemFreeHost", "p")
def free_page_locked(device, address):
    allocation = device.page_locked.pop(address)
    require_read(device, address, allocation.size)
    device.memory.free(allocation.address)


def require_read(device, start, size):
    """A copy reads page-locked memory at any time until the host has waited for it."""
    device.unread = [copy for copy in device.unread if not device.timeline.is_finished({copy[2]: copy[3]})]
    if any(start < stop and begin < start + size for begin, stop, *_ in device.unread):
        raise Fault(f"page-locked memory at {start:#x} is reused while a copy may yet read it", "INVALID_VALUE")


@entry("cuPointerGetAttribute", "pip", needs="driver")
def pointer_attribute(device, result, attribute, address):
    if attribute != 9:  # DEVICE_ORDINAL
        return "NOT_SUPPORTED"
    try:
        allocation = device.memory.find(address)
    except Fault:
        return "INVALID_VALUE"
    put(result, device.ordinal, c_int)
    return None if 0 <= address - allocation.address < allocation.size else "INVALID_VALUE"


@entry("cuMemcpyHtoDAsync", "pppp")
def upload(device, destination, source, size, stream):
    with device.operation(stream):
        if size:
            device.memory.write(destination, host_bytes(source, size))
    device.uploaded_bytes += size
    if any(0 <= source - start <= block.size - size for start, block in device.page_locked.items()):
        require_read(device, source, size)
        device.unread.append((source, source + size, queue := device.stream(stream), queue.clock[queue]))
    else:  # the driver may wait for the stream before it stages pageable memory
        device.calls["pageable upload"] += 1


@entry("cuMemcpyDtoHAsync", "pppp")
def download(device, destination, source, size, stream):
    with device.operation(stream):
        if size:
            host_bytes(destination, size)[:] = device.memory.read(source, size)


@entry("cuMemcpyDtoDAsync", "pppp")
def copy(device, destination, source, size, stream):
    if 0 < abs(destination - source) < size:
        raise Fault("the source and the destination overlap", "INVALID_VALUE")
    with device.operation(stream):
        if size:
            data, state = device.memory.span(destination, size, writing=True)
            data[:], state[:] = device.memory.span(source, size, writing=False)


@entry("cuMemsetD8Async", "pupp")
def fill(device, destination, value, size, stream):
    with device.operation(stream):
        if size:
            device.memory.write(destination, np.broadcast_to(np.uint8(value & 255), size))


# Streams and events


@entry("cuStreamCreate", "pu")
def create_stream(device, result, flags):
    handle = device.add(stream := Stream(""))
    stream.name = f"stream {handle:#x}"
    put(result, handle)


@entry("cuStreamDestroy", "p")
def destroy_stream(device, stream):
    device.remove(stream, Stream)


@entry("cuStreamSynchronize", "p")
def synchronize_stream(device, stream):
    device.timeline.wait_on_host(device.timeline.now(device.stream(stream)))


@entry("cuStreamQuery", "p")
def query_stream(device, stream):
    """Work is as late as it can be: only what the host has waited for is done. To keep on asking is to wait."""
    device.timeline.queries += 1
    if device.timeline.queries >= 100:
        synchronize_stream(device, stream)
    return None if device.timeline.is_finished(device.timeline.now(device.stream(stream))) else "NOT_READY"


@entry("cuStreamWaitEvent", "ppu")
def wait_for_event(device, stream, event, flags):
    join(device.stream(stream).clock, device.get(event, Event).clock or {})


@entry("cuEventCreate", "pu")
def create_event(device, result, flags):
    put(result, device.add(Event(timed=not flags & 2)))  # DISABLE_TIMING


@entry("cuEventRecord", "pp")
def record_event(device, handle, stream):
    event = device.get(handle, Event)
    event.clock, event.time = dict(device.timeline.now(device.stream(stream))), device.instructions


@entry("cuEventSynchronize", "p")
def synchronize_event(device, event):
    device.timeline.wait_on_host(device.get(event, Event).clock or {})


@entry("cuEventQuery", "p")
def query_event(device, event):
    return None if device.timeline.is_finished(device.get(event, Event).clock or {}) else "NOT_READY"


@entry("cuEventElapsedTime", "ppp")
def elapsed_time(device, result, *handles):
    """A nanosecond for each instruction of each warp."""
    start, end = (device.get(handle, Event) for handle in handles)
    if any(event.clock is None or not event.timed for event in (start, end)):
        raise Fault("both events must be recorded, with timing enabled", "INVALID_HANDLE")
    if any(time > device.timeline.finished.get(stream, 0) for stream, time in end.clock.items()):
        raise Fault("nothing has waited for the last event, so it may not be ready", "INVALID_VALUE")
    put(result, (end.time - start.time) * 1e-6, c_float)


@entry("cuEventDestroy", "p")
def destroy_event(device, event):
    device.remove(event, Event)
