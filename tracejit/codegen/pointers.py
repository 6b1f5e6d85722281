"""Typed addresses. A boolean is a byte in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.lines import define, perform, typed
from tracejit.codegen.vectors import Vector, constant, joined, llvm_type, on_device, on_stack
from tracejit.ir.dtypes import is_half
from tracejit.ir.graph import BOOL, INT64
from tracejit.ir.sizes import Size

_WORD = np.dtype(np.uint32)


@dataclass(frozen=True)
class Pointer:
    builder: ir.IRBuilder
    value: ir.Value  # to bytes
    dtype: np.dtype

    @property
    def stored(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __add__(self, elements: Vector | int) -> Pointer:
        if type(elements) is Size:
            elements = constant(self.builder, elements, INT64)
        if not isinstance(elements, Vector) and elements == 0:
            return self
        step = typed(elements.value) if isinstance(elements, Vector) else f"i64 {elements}"
        start = self._typed(1)
        moved = define(self.builder, start.type, f"getelementptr {llvm_type(self.stored)}, {typed(start)}, {step}")
        return Pointer(self.builder, self.builder.bitcast(moved, self.value.type), self.dtype)

    def anchored(self) -> Pointer:
        """Return the same address, as a base that LLVM's loop passes need not analyse, for many at fixed distances."""
        return replace(self, value=define(self.builder, self.value.type, f"freeze {typed(self.value)}"))

    def opaque(self) -> Pointer:
        """Return the same address, of which LLVM knows nothing.

        What is read through it stays a load, where it is written.
        """
        slot = on_stack(self.builder, kind := self.value.type)
        self.builder.store(self.value, slot)
        return replace(self, value=define(self.builder, kind, f"load volatile {kind}, {typed(slot)}"))

    def _typed(self, lanes: int) -> ir.Value:
        """Return the pointer, typed for a vector of `lanes`.

        Only NVVM tells one type of pointer from another.
        """
        if not on_device(self.builder):
            return self.value
        return self.builder.bitcast(self.value, llvm_type(self.stored, lanes).as_pointer())

    def _alignment(self, lanes: int, aligned: bool) -> int:
        """Return the alignment that an access may assume, in bytes.

        An `aligned` vector starts at a multiple of its size or of 16. On the host, even an element may not.
        """
        return min(self.dtype.itemsize * (lanes if aligned else 1), 16) if on_device(self.builder) else 1

    def _moves_in_words(self, lanes: int, aligned: bool) -> bool:
        """Return whether an access has to move 16-bit floats as 32-bit words.

        A GPU's widest access has four elements, so eight 16-bit floats must travel in pairs.
        """
        return on_device(self.builder) and is_half(self.dtype) and aligned and lanes > 4

    def load(self, lanes: int = 1, aligned: bool = False) -> Vector:
        if self._moves_in_words(lanes, aligned):
            words = replace(self, dtype=_WORD).load(lanes // 2, aligned)
            pairs = [words.shuffle([number]) for number in range(words.lanes)]
            return joined([part.convert(np.uint16) for pair in pairs for part in (pair, pair >> 16)]).view(self.dtype)
        kind, alignment = llvm_type(self.stored, lanes), self._alignment(lanes, aligned)
        value = define(self.builder, kind, f"load {kind}, {typed(self._typed(lanes))}, align {alignment}")
        return Vector(self.builder, value, self.stored, lanes).convert(self.dtype)

    def store(self, vector: Vector, aligned: bool = False) -> None:
        if self._moves_in_words(vector.lanes, aligned):
            parts = [vector.shuffle([lane]).view(np.uint16).convert(_WORD) for lane in range(vector.lanes)]
            words = joined([low | high << 16 for low, high in zip(parts[::2], parts[1::2])])
            replace(self, dtype=_WORD).store(words, aligned)
            return
        value, alignment = vector.convert(self.stored).value, self._alignment(vector.lanes, aligned)
        perform(self.builder, f"store {typed(value)}, {typed(self._typed(vector.lanes))}, align {alignment}")
