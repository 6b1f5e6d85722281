"""Loaded cubins, and the CUDA graph that runs a list of them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.ir.executable import Code
from tracejit.runtime.cuda.driver import gpu

_SHARED_WITHOUT_ASKING = 48 << 10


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


class CudaGraph:
    """A CUDA graph of kernels in a chain. Argument n of the whole chain is bases[slots[n]] + offsets[n].

    The graph is instantiated once. When bases move between runs, only the nodes that use them are patched.
    """

    def __init__(self, kernels: Sequence[LoadedCubin], arguments: Sequence[Sequence[tuple[int, int]]]) -> None:
        flat = np.array([argument for row in arguments for argument in row], np.int64).reshape(-1, 2)
        self._kernels, (self._slots, self._offsets) = kernels, flat.T
        self._owners = np.repeat(np.arange(len(kernels)), [len(row) for row in arguments])
        self._values = np.zeros(len(flat), np.int64)
        self._pointers = self._values.ctypes.data + 8 * np.arange(len(flat))
        self._parameters = [
            self._describe(k, n) for k, n in zip(kernels, np.searchsorted(self._owners, range(len(kernels))))
        ]
        self._bases: list[int] = []
        self._nodes: list[Any] = []

    def _describe(self, kernel: LoadedCubin, first_argument: int) -> Any:
        node = gpu().api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = kernel.function, kernel.code.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = kernel.code.tasks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = kernel.code.threads, 1, 1
        node.kernelParams = self._pointers.ctypes.data + 8 * int(first_argument)
        return node

    def _instantiate(self) -> None:
        device = gpu()
        nodes: list[Any] = []
        graph = device.call("cuGraphCreate", 0)
        for parameters in self._parameters:
            nodes.append(device.call("cuGraphAddKernelNode", graph, nodes[-1:] or None, len(nodes[-1:]), parameters))
        self._executable, self._nodes = device.call("cuGraphInstantiate", graph, 0), nodes
        ending = ("cuGraphExecDestroy", self._executable), ("cuGraphDestroy", graph)
        weakref.finalize(self, device.release, *ending).atexit = False

    def launch(self, bases: list[int], stream: int) -> None:
        """Launch the graph.

        The context must be current.
        """
        if not self._kernels:
            return
        device = gpu()
        if bases != self._bases:
            values = np.array(bases, np.int64)[self._slots] + self._offsets
            moved = np.unique(self._owners[values != self._values]) if self._bases else range(len(self._nodes))
            self._values[:], self._bases = values, []  # unknown until every patch has gone through
            if self._nodes:
                for n in moved:
                    device.call("cuGraphExecKernelNodeSetParams", self._executable, self._nodes[n], self._parameters[n])
            else:
                self._instantiate()
            self._bases = bases
        device.call("cuGraphLaunch", self._executable, stream)
