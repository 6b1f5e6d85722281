"""Writes the body of a routine as plain Python."""

from __future__ import annotations

from contextlib import nullcontext

from tracejit.codegen.source import scalars
from tracejit.codegen.source.function import BodyWriter
from tracejit.ir.expressions import TRUE, Expression, Load
from tracejit.ir.graph import INT64
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Locate,
    Register,
    Require,
    RoutineKernel,
    SwapBuffers,
    local_uses,
)
from tracejit.ir.sizes import value_of


class RoutineWriter(BodyWriter):
    """Writes one routine's body, for the present values of its symbols."""

    _kernel: RoutineKernel

    def _body(self) -> None:
        for buffer in local_uses(self._kernel.plain):
            size, kind = value_of(buffer.type.size), scalars.storage_type(buffer.type.dtype)
            allocate = "cuda.local.array" if self._on_gpu else "np.empty"
            self._locals[buffer] = self._assign(f"{allocate}({max(size, 1)}, {kind})", "local")
        body, spread = self._kernel.plain, self._kernel.last_spread
        with self._threads([spread.variable] if spread else []) if self._on_gpu else nullcontext():
            self._block((*body[:-1], *spread.body) if spread and self._on_gpu else body, indent=0)

    def _block(self, body: Body, indent: int = 1) -> None:
        self._depth += indent
        for instruction in body:
            self._instruction(instruction)
        if not body:
            self._write("pass")
        self._depth -= indent

    def _instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Assign(target, value):
                self._values = {}
                self._define([*target.children, *value.children])
                self._write(f"{self._spell(target)} = {self._values.get(value) or self._outermost(value)}")
            case Require(condition):
                self._require(self._text(condition))
            case Locate(target, subscript, extent):
                operands, name = [self._text(subscript), self._text(extent)], self._spell(target)
                self._write(f"{name} = {self._apply('position', operands, INT64)}")
                self._require(f"{name} >= 0")
            case SwapBuffers():
                first, second = (self._locals.get(buffer) or self.arrays[buffer].name for buffer in instruction)
                self._write(f"for k in range(len({first})):  # the tuned form exchanges their addresses")
                self._write(f"    {first}[k], {second}[k] = {second}[k], {first}[k]")
            case If(condition, chosen, otherwise):
                self._write(f"if {self._text(condition)}:")
                self._block(chosen)
                if otherwise:
                    self._write("else:")
                    self._block(otherwise)
            case For(variable, iterations, body, condition):
                self._write(f"for {self._variable(variable)} in range({self._text(iterations)}):")
                if condition is not TRUE:
                    self._write(f"    if not {self._text(condition)}:")
                    self._write("        break")
                self._block(body)
            case _:
                self._write(f"while {self._text(instruction.condition)}:")
                self._block(instruction.body)

    def _require(self, condition: str) -> None:
        assert self._kernel.flag is not None
        self._write(f"if not {condition}:")
        self._write(f"    {self._spell(self._kernel.flag)} = False")
        self._write("    return")

    def _text(self, expression: Expression) -> str:
        self._values = {}
        self._define([expression])
        return self._values[expression]

    def _outermost(self, expression: Expression) -> str:
        """Return an expression whose children are defined, without giving it a name."""
        return self._atom(expression) or self._spell(expression)

    def _atom(self, expression: Expression) -> str | None:
        return self._spell(expression) if isinstance(expression, Register) else super()._atom(expression)

    def _spell(self, expression: Expression) -> str:
        if isinstance(expression, Register):
            return f"r{expression.number}"
        if not isinstance(expression, Load):
            return super()._spell(expression)
        if (array := self.arrays.get(expression.buffer)) is not None:
            return f"{array.name}[{self._index(expression.offset - array.origin)}]"
        return f"{self._locals[expression.buffer]}[{self._index(expression.offset)}]"
