"""The emulated device: its properties, the objects that handles stand for, and the rules for launching."""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from . import scheduler
from .errors import Fault
from .memory import GlobalMemory
from .program import Kernel
from .streams import Stream, Timeline

DEFAULT_SHARED_LIMIT = 48 * 1024
OPT_IN_KILOBYTES = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}


@dataclass
class Function:
    kernel: Kernel
    dynamic_shared_limit: int
    loaded: bool = True


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: int
    block_size: int
    dynamic_shared: int
    arguments: tuple


class ThreadState(threading.local):
    def __init__(self):
        self.contexts = []


class Device:
    """Tests may set `capability`, `multiprocessors`, `count` and `memory_limit`, and read the counters and `faults`."""

    def __init__(self, capability):
        self.capability = tuple(capability)
        self.multiprocessors = 132
        self.count = 1  # of the cards that it poses as, of which a process may use one
        self.ordinal = 0
        self.memory_limit = 4 << 30
        self.launches = 0
        self.instructions = 0
        self.calls = Counter()
        self.faults = []
        self.uploaded_bytes = 0
        self.page_locked = {}  # host address: the allocation through which kernels reach it
        self.unread = []  # queued copies from page-locked memory: (start, stop, stream, time)
        self.memory = GlobalMemory()
        self.timeline = Timeline()
        self.initialized = False
        self.thread = ThreadState()
        self.objects = {}
        self.handles = itertools.count(0x1000, 0x10)
        # Re-entrant, because the garbage collector may run a finalizer that frees memory in the middle of a call.
        self.lock = threading.RLock()

    @property
    def shared_limit(self):
        return 1024 * OPT_IN_KILOBYTES.get(tuple(self.capability), 99)

    def forget(self, address, size):
        """Marks bytes as unwritten, as a test should when memory is reused for another value."""
        with self.lock, self.tracking():
            self.memory.forget(int(address), size)

    def add(self, thing):
        handle = next(self.handles)
        self.objects[handle] = thing
        return handle

    def get(self, handle, kind):
        if not isinstance(thing := self.objects.get(handle), kind):
            raise Fault(f"{handle:#x} is not the handle of a live {kind.__name__}", "INVALID_HANDLE")
        return thing

    def remove(self, handle, kind):
        self.get(handle, kind)
        return self.objects.pop(handle)

    def stream(self, handle):
        if handle in (0, 1):
            return self.timeline.legacy
        return self.timeline.thread_stream() if handle == 2 else self.get(handle, Stream)

    @contextmanager
    def tracking(self):
        outer, self.memory.touched = self.memory.touched, {}
        try:
            yield self.memory.touched
        finally:
            self.memory.touched = outer

    @contextmanager
    def operation(self, stream_handle):
        """Makes the memory accesses inside it one operation of a stream."""
        stream = self.stream(stream_handle)
        with self.tracking() as touched:
            yield
        self.timeline.submit(stream, touched)

    def check_configuration(self, function, grid, block, dynamic_shared):
        kernel = function.kernel
        problem = None
        if min(*grid, *block) < 1 or grid[0] >= 2**31 or block[0] > 1024:
            problem = f"grid {grid} or block {block} is out of range"
        elif (*grid[1:], *block[1:]) != (1, 1, 1, 1):
            raise Fault("only one-dimensional grids and blocks are emulated", "NOT_SUPPORTED")
        elif block[0] > kernel.most_threads or kernel.required_threads not in (0, block[0]):
            problem = f"{block[0]} threads break the kernel's .maxntid or .reqntid"
        elif dynamic_shared > function.dynamic_shared_limit:
            problem = f"{dynamic_shared} bytes of dynamic shared memory need an opt-in with cuFuncSetAttribute"
        if problem:
            raise Fault(f"{problem}, launching {kernel.name}", "INVALID_VALUE")

    def run(self, launch):
        kernel = launch.function.kernel
        if not launch.function.loaded:
            raise Fault(f"the module of {kernel.name} was unloaded", "INVALID_HANDLE")
        self.launches += 1
        self.instructions += scheduler.launch(
            kernel, self.memory, launch.grid, launch.block_size, launch.arguments, launch.dynamic_shared
        )
