"""A place in a CPU kernel's loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tracejit.codegen import halves, scalars
from tracejit.codegen.cpu import vector_math
from tracejit.codegen.cpu.access import Place
from tracejit.codegen.cpu.wrapping import WrappingPlace
from tracejit.codegen.scope import Scope, Scratch
from tracejit.ir.graph import INT64
from tracejit.ir.index import Index
from tracejit.ir.loops import TRUE, Read
from tracejit.ir.target import CpuTarget


@dataclass(frozen=True, kw_only=True)
class CpuScope(Scope):
    elementary: ClassVar[scalars.Table] = {name: getattr(vector_math, name) for name in scalars.ELEMENTARY}

    target: CpuTarget
    scratch: Scratch

    @property
    def conversions(self) -> halves.Conversions:
        native = self.target.has("f16c") or self.target.triple.startswith(("aarch64", "arm64"))
        return halves.NativeFloat16() if native else halves.Conversions()

    def place(self, read: Read) -> Place:
        offset, span = read.offset, read.buffer.span or (0, 0)
        mask = None if read.mask is TRUE else self.evaluate(read.mask)
        stride = offset.stride(self.axis) if self.axis else 0
        wrap = offset.wrap(self.axis) if self.axis and stride is None and mask is None else None
        if wrap and wrap.divisor >= self.active:
            start, position = self.first(offset), self.first(Index.of(wrap))
            pointer = self.pointers[read.buffer]
            return WrappingPlace(pointer, start, 1, self.lanes, self.active, position=position, length=wrap.divisor)
        if stride is None:
            dtype = self.narrowest(offset) if max(map(abs, span)) < 2**31 else INT64
            offsets = self.across(offset, dtype).splat(self.lanes)
        else:
            offsets = self.first(offset)
        return Place(self.pointers[read.buffer], offsets, stride, self.lanes, self.active, mask, span)
