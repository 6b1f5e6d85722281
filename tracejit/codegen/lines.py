"""LLVM instructions written as text at once.

llvmlite builds, names, checks and prints an object for each, which took longer than everything else in emitting a
kernel. LLVM itself checks the types when it parses the module.
"""

from __future__ import annotations

import itertools

from llvmlite import ir

_numbers = itertools.count()


class _TextInstruction(ir.Value):
    def __init__(self, kind: ir.Type, reference: str, text: str) -> None:
        self.type, self._reference, self._text = kind, reference, text

    def get_reference(self) -> str:
        return self._reference

    def __str__(self) -> str:
        return self._text


def typed(value: ir.Value) -> str:
    return f"{value.type} {value.get_reference()}"


def define(builder: ir.IRBuilder, kind: ir.Type, text: str) -> ir.Value:
    """Return the result, of type `kind`, of the instruction `text`."""
    reference = f"%v{next(_numbers)}"
    builder._insert(line := _TextInstruction(kind, reference, f"{reference} = {text}"))
    return line


def perform(builder: ir.IRBuilder, text: str) -> None:
    """Emit an instruction with no result."""
    builder._insert(_TextInstruction(ir.VoidType(), "", text))
