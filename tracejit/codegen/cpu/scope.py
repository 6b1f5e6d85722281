"""Evaluates loop-IR expressions at one place in a loop nest.

One loop variable, `axis`, may be spread over the lanes. Whatever does not depend on it stays scalar.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu import scalars
from tracejit.codegen.cpu.access import Place, Pointer
from tracejit.codegen.cpu.vectors import Slot, Vector, constant, intrinsic, lane_numbers
from tracejit.ir.graph import INT64
from tracejit.ir.index import Atom, Index, Lookup, Quotient, Variable, ceil_divide, round_up, variables_of
from tracejit.ir.loops import TRUE, Apply, Buffer, Expression, Literal, Position, Read, Within, walk
from tracejit.ir.target import Target

_INT32 = np.dtype(np.int32)


class Scratch:
    """A thread's private memory, handed out as the kernel is emitted."""

    def __init__(self, builder: ir.IRBuilder, start: ir.Value) -> None:
        self._start, self.size = Pointer(builder, start, np.dtype(np.uint8)), 0

    def take(self, dtype: np.dtype, count: int) -> Pointer:
        pointer = replace(self._start + self.size, dtype=dtype)
        self.size += round_up(count * dtype.itemsize, 64)
        return pointer


@dataclass(frozen=True)
class Scope:
    builder: ir.IRBuilder
    target: Target
    scratch: Scratch
    pointers: dict[Buffer, Pointer]
    counters: dict[Variable, Vector] = field(default_factory=dict)  # outermost first; lane 0's for `axis`
    values: dict[Expression, Vector] = field(default_factory=dict)
    slots: dict[Buffer, Slot] = field(default_factory=dict)
    axis: Variable | None = None
    lanes: int = 1
    active: int = 1

    def nested(self) -> Scope:
        """A scope for code that may not run, or may run again: what it computes is forgotten outside."""
        return replace(self, values=dict(self.values))

    def bind(self, variable: Variable, counter: Vector | int) -> Scope:
        return replace(self.nested(), counters={**self.counters, variable: self.number(counter)})

    def spread(self, axis: Variable, counter: Vector | int, lanes: int, active: int) -> Scope:
        return replace(self.bind(axis, counter), axis=axis if lanes > 1 else None, lanes=lanes, active=active)

    def number(self, number: Vector | int) -> Vector:
        return number if isinstance(number, Vector) else constant(self.builder, number, INT64)

    def count(self, variable: Variable, *limits: Index | None) -> Vector | int:
        """How many times a loop over `variable` runs."""
        count: Vector | int = variable.extent
        for limit in limits:
            if limit is not None and limit.low < variable.extent:
                count = intrinsic("smin", self.first(limit), count)
        return count

    def hoist(self, roots: Iterable[Expression], changing: Container[Buffer]) -> None:
        """Evaluate now what the loops further in would not change."""
        blocked: set[Expression] = set()
        for expression in walk(roots, self.values):
            volatile = isinstance(expression, Read) and expression.buffer in changing
            if (
                volatile
                or not expression.variables <= self.counters.keys()
                or blocked.intersection(expression.children)
            ):
                blocked.add(expression)
            else:
                self.values[expression] = self._emit(expression)

    def evaluate(self, root: Expression) -> Vector:
        for expression in walk([root], self.values):
            self.values[expression] = self._emit(expression)
        return self.values[root]

    def _emit(self, expression: Expression) -> Vector:
        match expression:
            case Literal(number=number, dtype=dtype):
                return constant(self.builder, number, dtype)
            case Position(index=index):
                return self._across(index, INT64)
            case Within(index=index, extent=extent):
                position = self._across(index, self._index_dtype(index))
                return position.like(position.value, f"u{position.dtype.itemsize}") < extent
            case Apply(name="cast", operands=(Position(index=index),), dtype=dtype):
                return self._across(index, self._index_dtype(index)).convert(dtype)
            case Apply(name="cast", operands=(operand,), dtype=dtype):
                return scalars.cast(self.values[operand], dtype, self.target)
            case Apply(name=name, operands=operands):
                return scalars.apply(name, *[self.values[operand] for operand in operands])
        assert isinstance(expression, Read)
        if expression.buffer in self.slots:
            return self.slots[expression.buffer].get()
        return self.place(expression).load()

    def store(self, target: Read, vector: Vector) -> None:
        if target.buffer in self.slots:
            self.slots[target.buffer].set(vector)
        else:
            self.place(target).store(vector)

    def place(self, read: Read) -> Place:
        offset, span = read.offset, read.buffer.span or (0, 0)
        mask = None if read.mask is TRUE else self.evaluate(read.mask)
        stride = offset.stride(self.axis) if self.axis else 0
        if stride is None:
            dtype = self._index_dtype(offset) if max(map(abs, span)) < 2**31 else INT64
            offsets = self._across(offset, dtype).splat(self.lanes)
        else:
            offsets = self.first(offset)
        return Place(self.pointers[read.buffer], offsets, stride, self.lanes, self.active, mask, span)

    def _index_dtype(self, index: Index) -> np.dtype:
        """Narrow indices fit twice as many lanes in a register."""
        parts = [getattr(atom, "numerator", None) for atom in index.terms]
        narrow = max(-index.low, index.high) < 2**30
        return _INT32 if narrow and all(self._index_dtype(p) is _INT32 for p in parts if p) else INT64

    def first(self, index: Index) -> Vector:
        """The index in lane 0. Outer terms are added first, so that LLVM can hoist their sum."""
        depth = {variable: level for level, variable in enumerate(self.counters)}
        total = self.number(0)
        for atom in sorted(index.terms, key=lambda a: max((depth[v] for v in variables_of(a)), default=-1)):
            total = total + self._atom(atom, None) * index.terms[atom]
        return total + index.constant

    def _across(self, index: Index, dtype: np.dtype) -> Vector:
        """The index in every lane."""
        varying = {atom: factor for atom, factor in index.terms.items() if self.axis in variables_of(atom)}
        total = self.first(index - Index(0, varying)).convert(dtype)
        for atom, factor in varying.items():
            total = total + self._atom(atom, dtype) * factor
        return total

    def _atom(self, atom: Atom, across: np.dtype | None) -> Vector:
        """In every lane with the dtype `across`, or else in lane 0."""
        if isinstance(atom, Variable):
            counter = self.counters[atom]
            return (
                counter if across is None else counter.convert(across) + lane_numbers(self.builder, across, self.lanes)
            )
        if isinstance(atom, Lookup):
            clamped = intrinsic("smin", intrinsic("smax", self.evaluate(atom.value), 0), atom.extent - 1)
            return clamped if across is None else clamped.convert(across)
        # Shifted to be non-negative, floor division is the cheap unsigned kind.
        lift = ceil_divide(max(0, -atom.numerator.low), atom.divisor)
        lifted = atom.numerator + lift * atom.divisor
        numerator = self.first(lifted) if across is None else self._across(lifted, across)
        operands = numerator.value, numerator.constant(atom.divisor).value
        if isinstance(atom, Quotient):
            return numerator.like(self.builder.udiv(*operands)) - lift
        return numerator.like(self.builder.urem(*operands))
