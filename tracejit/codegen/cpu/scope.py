"""A place in a CPU kernel's loops."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from llvmlite import ir

from tracejit.codegen import scalars
from tracejit.codegen.cpu import vector_math
from tracejit.codegen.cpu.access import Place
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scope
from tracejit.ir.graph import INT64
from tracejit.ir.index import round_up
from tracejit.ir.loops import TRUE, Read
from tracejit.ir.target import CpuTarget


class Scratch:
    """A thread's private memory, handed out as the kernel is emitted."""

    def __init__(self, builder: ir.IRBuilder, start: ir.Value) -> None:
        self._start, self.size = Pointer(builder, start, np.dtype(np.uint8)), 0

    def take(self, dtype: np.dtype, count: int) -> Pointer:
        pointer = replace(self._start + self.size, dtype=dtype)
        self.size += round_up(count * dtype.itemsize, 64)
        return pointer


@dataclass(frozen=True, kw_only=True)
class CpuScope(Scope):
    elementary: ClassVar[scalars.Table] = {name: getattr(vector_math, name) for name in scalars.ELEMENTARY}

    target: CpuTarget
    scratch: Scratch

    def place(self, read: Read) -> Place:
        offset, span = read.offset, read.buffer.span or (0, 0)
        mask = None if read.mask is TRUE else self.evaluate(read.mask)
        stride = offset.stride(self.axis) if self.axis else 0
        if stride is None:
            dtype = self.narrowest(offset) if max(map(abs, span)) < 2**31 else INT64
            offsets = self.across(offset, dtype).splat(self.lanes)
        else:
            offsets = self.first(offset)
        return Place(self.pointers[read.buffer], offsets, stride, self.lanes, self.active, mask, span)
