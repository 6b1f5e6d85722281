"""Loaded cubins, and calls of them with their arguments."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tracejit import migrations
from tracejit.ir.executable import Code
from tracejit.ir.sizes import Size
from tracejit.runtime.cuda.driver import gpu

_SHARED_WITHOUT_ASKING = 48 << 10

# A call's base addresses end with its numbers (see `Formulas`), the kernels' scratch memory, and zero.
NUMBERS, SCRATCH = -3, -2


class Computed(NamedTuple):
    """A size that differs from call to call, by its place among a call's numbers."""

    place: int


LaunchNumber = int | Computed
LaunchArgument = tuple[int, LaunchNumber]  # the number of a base address, and an offset in bytes from it
Bases = list[Any]


class LoadedCubin:
    def __init__(self, code: Code) -> None:
        self.code, device = code._replace(object_code=b""), gpu()
        with device.current():
            module = device.call("cuModuleLoadData", code.object_code)
            weakref.finalize(self, device.release, ("cuModuleUnload", module)).atexit = False
            self.function = device.call("cuModuleGetFunction", module, code.symbol.encode())
            most = device.target.shared_bytes if type(code.shared_bytes) is Size else code.shared_bytes
            if most > _SHARED_WITHOUT_ASKING:
                limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                device.call("cuFuncSetAttribute", self.function, limit, most)


class KernelCall:
    """A kernel with its arguments, each of which is a 64-bit word.

    A kernel that a loop moves takes a cursor for each of its pointers, after the others. Those not given are null.
    `grid` has the blocks and the shared bytes of a kernel with symbols.
    """

    def __init__(
        self, kernel: LoadedCubin, arguments: Sequence[LaunchArgument], grid: Sequence[LaunchNumber] = ()
    ) -> None:
        self.kernel, self.arguments, code = kernel, arguments, kernel.code
        self.words = array("Q", bytes(16 * len(arguments)))
        first, count = self.words.buffer_info()
        self._pointers = array("Q", range(first, first + 8 * count, 8))
        self._table = self._pointers.buffer_info()[0]
        blocks, shared_bytes = grid or (code.tasks, code.shared_bytes)
        self._configuration: list[Any] = [kernel.function, blocks, 1, 1, code.threads, 1, 1, shared_bytes]

        self._signed_words = memoryview(self.words).cast("B").cast("q")
        self._fixed = [(n, slot, x) for n, (slot, x) in enumerate(arguments) if not isinstance(x, Computed)]
        self._computed = [(n, slot, x.place) for n, (slot, x) in enumerate(arguments) if isinstance(x, Computed)]
        self._computed_grid = [(n, x.place) for n, x in enumerate(self._configuration) if isinstance(x, Computed)]
        places = [entry[-1] for entry in (*self._computed, *self._computed_grid)]
        self.own_numbers = itemgetter(*places) if places else None  # picks those that it uses from a call's

    def bind(self, bases: Bases) -> None:
        words = self.words
        for position, slot, offset in self._fixed:
            words[position] = bases[slot] + offset
        if self.own_numbers:
            signed_words, numbers = self._signed_words, bases[NUMBERS]
            for position, slot, place in self._computed:
                signed_words[position] = bases[slot] + numbers[place]
            for position, place in self._computed_grid:
                self._configuration[position] = numbers[place]

    def launch(self, bases: Bases, stream: int) -> None:
        """Launch the kernel by itself. The context must be current."""
        self.bind(bases)
        self.submit(stream)

    def submit(self, stream: int) -> None:
        """Launch the kernel with the words that it has."""
        device = gpu()
        (status,) = device.api.cuLaunchKernel(*self._configuration, device.handle_of(stream), self._table, 0)
        if status:
            device.fail("cuLaunchKernel", status)

    def node_parameters(self) -> Any:
        """Return the driver's description of the call, as it is bound, as a node of a graph. It refers to `words`."""
        node = gpu().api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams, node.gridDimY, node.gridDimZ = self.kernel.function, self._table, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self.kernel.code.threads, 1, 1
        self.resize(node)
        return node

    def resize(self, node: Any) -> None:
        """Give a node's description the grid that was last bound."""
        node.gridDimX, node.sharedMemBytes = self._configuration[1], self._configuration[-1]


__getattr__ = migrations.finder(__name__)
