"""The constants that the segments of a program read from memory, so that they can share their kernels."""

from __future__ import annotations

import numpy as np

from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType


class ConstantPool:
    """A pool of the constants that kernels read rather than contain."""

    def __init__(self) -> None:
        self._pools: dict[np.dtype, tuple[Buffer, dict[bytes, int], bytearray]] = {}

    def place(self, bits: bytes, dtype: np.dtype) -> tuple[Buffer, int]:
        if dtype not in self._pools:
            self._pools[dtype] = Buffer(ArrayType((0,), dtype), Role.CONSTANT, (1,)), {}, bytearray()
        buffer, offsets, memory = self._pools[dtype]
        if bits not in offsets:
            offsets[bits] = len(memory) // dtype.itemsize
            memory += bits
        return buffer, offsets[bits]

    def publish(self) -> None:
        """Give the buffers all that has been placed so far."""
        for dtype, (buffer, _, memory) in self._pools.items():
            buffer.data = np.frombuffer(memory, dtype).copy()
            buffer.type = ArrayType(buffer.data.shape, dtype)
