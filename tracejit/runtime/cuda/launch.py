"""Loaded cubins, and calls of them with their arguments."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from typing import Any

from tracejit import migrations
from tracejit.ir.executable import Code
from tracejit.runtime.cuda.driver import gpu

_SHARED_WITHOUT_ASKING = 48 << 10

Argument = tuple[int, int]  # the number of a base address, and an offset in bytes from it


class LoadedCubin:
    def __init__(self, code: Code) -> None:
        self.code, device = code._replace(object_code=b""), gpu()
        with device.current():
            module = device.call("cuModuleLoadData", code.object_code)
            weakref.finalize(self, device.release, ("cuModuleUnload", module)).atexit = False
            self.function = device.call("cuModuleGetFunction", module, code.symbol.encode())
            if code.shared_bytes > _SHARED_WITHOUT_ASKING:
                limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                device.call("cuFuncSetAttribute", self.function, limit, code.shared_bytes)


class KernelCall:
    """A kernel with its arguments, each of which is a 64-bit word.

    A kernel that a loop moves takes a cursor for each of its pointers, after the others. Those not given are null.
    """

    def __init__(self, kernel: LoadedCubin, arguments: Sequence[Argument]) -> None:
        self.kernel, self.arguments, code = kernel, arguments, kernel.code
        self.words = array("Q", bytes(16 * len(arguments)))
        first, count = self.words.buffer_info()
        self._pointers = array("Q", range(first, first + 8 * count, 8))
        self._table = self._pointers.buffer_info()[0]
        self._configuration = kernel.function, code.tasks, 1, 1, code.threads, 1, 1, code.shared_bytes

    def bind(self, bases: Sequence[int]) -> None:
        words = self.words
        for position, (slot, offset) in enumerate(self.arguments):
            words[position] = bases[slot] + offset

    def launch(self, bases: Sequence[int], stream: int) -> None:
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
        """Return the driver's description of the call as a node of a graph. It refers to `words`."""
        node, code = gpu().api.CUDA_KERNEL_NODE_PARAMS(), self.kernel.code
        node.func, node.sharedMemBytes, node.kernelParams = self.kernel.function, code.shared_bytes, self._table
        node.gridDimX, node.gridDimY, node.gridDimZ = code.tasks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = code.threads, 1, 1
        return node


__getattr__ = migrations.finder(__name__)
