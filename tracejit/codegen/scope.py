"""Evaluates loop-IR expressions at one place in a loop nest.

One loop variable, `axis`, may be spread over the lanes. Whatever does not depend on it stays scalar.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol, Self

import numpy as np
from llvmlite import ir

from tracejit.codegen import halves, scalars
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, lane_numbers, select
from tracejit.ir.expressions import Apply, Buffer, Expression, Literal, Position, Read, Within, walk
from tracejit.ir.graph import INT64
from tracejit.ir.index import Atom, Index, Lookup, Quotient, Variable, ceil_divide, round_up, variables_of
from tracejit.ir.sizes import Size, lowest, maximum, same

_INT32 = np.dtype(np.int32)
_WORDS = (_INT32, np.dtype(np.uint32))


class Scratch:
    """A region of working memory, handed out as the kernel is emitted."""

    def __init__(self, builder: ir.IRBuilder, start: ir.Value) -> None:
        self.start, self.size = Pointer(builder, start, np.dtype(np.uint8)), 0

    def take(self, dtype: np.dtype, count: int, start: Pointer | None = None) -> Pointer:
        """Return the next free bytes. With the `start` of another thread's region, they are in that one."""
        pointer = replace((start or self.start) + self.size, dtype=dtype)
        self.size += round_up(count * dtype.itemsize, 64)
        return pointer


class Address(Protocol):
    def load(self) -> Vector: ...

    def store(self, vector: Vector) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Where code is being emitted: the values of the loop variables, and the expressions that are already computed.

    A back end adds how memory is reached, its elementary functions, and its conversions of 16-bit floats.
    """

    elementary: ClassVar[scalars.FunctionTable]

    builder: ir.IRBuilder
    pointers: dict[Buffer, Pointer]
    counters: dict[Variable, Vector] = field(default_factory=dict)  # outermost first; lane 0's for `axis`
    values: dict[Expression, Vector] = field(default_factory=dict)
    slots: dict[Buffer, StackSlot] = field(default_factory=dict)
    axis: Variable | None = None
    lanes: int = 1
    active: int = 1
    index_dtype: np.dtype = INT64
    clamps: bool = True  # looked-up indices, which in a routine are in range already

    @property
    def conversions(self) -> halves.Conversions:
        raise NotImplementedError

    def nested(self) -> Self:
        """Return a scope for code that may not run, or may run again: what it computes is forgotten outside."""
        return replace(self, values=dict(self.values))

    def bind(self, variable: Variable, counter: Vector | int) -> Self:
        return replace(self.nested(), counters={**self.counters, variable: self.number(counter)})

    def spread(self, axis: Variable, counter: Vector | int, lanes: int, active: int) -> Self:
        return replace(self.bind(axis, counter), axis=axis if lanes > 1 else None, lanes=lanes, active=active)

    def number(self, number: Vector | int) -> Vector:
        return number if isinstance(number, Vector) else constant(self.builder, number, self.index_dtype)

    def enter(self, variables: Sequence[Variable], number: Vector, units: Mapping[Variable, int] | None = None) -> Self:
        """Bind `variables` to the digits of `number`. One that is in `units` counts in steps of that size."""
        steps = [(units or {}).get(variable, 1) for variable in variables]
        extents = [ceil_divide(variable.extent, step) for variable, step in zip(variables, steps)]
        scope, is_leading = self, True
        for place, (variable, extent, step) in enumerate(zip(variables, extents, steps)):
            if same(extent, 1):
                scope = scope.bind(variable, 0)
                continue
            digit = self.quotient(number, math.prod(extents[place + 1 :]))
            digit = digit if is_leading else self.remainder(digit, extent)  # so a number outside stays outside
            scope, is_leading = scope.bind(variable, digit * step), False
        return scope

    def quotient(self, numerator: Vector, divisor: int) -> Vector:
        """Return the floor division of a number that is not negative by a positive size."""
        if same(divisor, 1):
            return numerator
        return numerator.like(self.builder.udiv(numerator.value, numerator.constant(divisor).value))

    def remainder(self, numerator: Vector, divisor: int) -> Vector:
        if type(divisor) is Size:
            return numerator - self.quotient(numerator, divisor) * divisor
        return numerator.like(self.builder.urem(numerator.value, numerator.constant(divisor).value))

    def count(self, variable: Variable, *dynamic_bounds: Index | None) -> Vector | int:
        """Return how many times a loop over `variable` runs."""
        count: Vector | int = variable.extent
        for limit in dynamic_bounds:
            if limit is not None and lowest(limit.low - variable.extent) < 0:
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
                return self.across(index, INT64)
            case Within(index=index, extent=extent):
                position = self.across(index, self.narrowest(index))
                return position.like(position.value, f"u{position.dtype.itemsize}") < extent
            case Apply(name="cast", operands=(Position(index=index),), dtype=dtype):
                return halves.cast(self.across(index, self.narrowest(index)), dtype, self.conversions)
            case Apply(name="cast", operands=(operand,), dtype=dtype):
                return halves.cast(self.values[operand], dtype, self.conversions)
            case Apply(name="view", operands=(operand,), dtype=dtype):
                return self.values[operand].view(dtype)
            case Apply(name=name, operands=operands):
                values = [self.values[operand] for operand in operands]
                name = "where" if name == "masked" else name
                return halves.apply(name, *values, elementary=self.elementary, conversions=self.conversions)
        assert isinstance(expression, Read)
        if expression.buffer in self.slots:
            return self.slots[expression.buffer].get()
        return self.place(expression).load()

    def store(self, target: Read, vector: Vector) -> None:
        if target.buffer in self.slots:
            self.slots[target.buffer].set(vector)
        else:
            self.place(target).store(vector)

    def place(self, read: Read) -> Address:
        raise NotImplementedError

    def narrowest(self, index: Index) -> np.dtype:
        """Return the narrowest dtype that holds an index. Narrow ones fit twice as many lanes in a register."""
        return _INT32 if index.magnitude < 2**30 else INT64

    def first(self, index: Index) -> Vector:
        """Return the index in lane 0. Outer terms are added first, so that LLVM can hoist their sum."""
        depth = {variable: level for level, variable in enumerate(self.counters)}
        total = self.number(0)
        for atom in sorted(index.terms, key=lambda a: max((depth[v] for v in variables_of(a)), default=-1)):
            total = total + self._atom(atom, None) * index.terms[atom]
        return total + index.constant

    def across(self, index: Index, dtype: np.dtype) -> Vector:
        """Return the index in every lane."""
        varying = {atom: factor for atom, factor in index.terms.items() if self.axis in variables_of(atom)}
        total = self.first(index - Index(0, varying)).convert(dtype)
        for atom, factor in varying.items():
            total = total + self._atom(atom, dtype) * factor
        return total

    def _atom(self, atom: Atom, across: np.dtype | None) -> Vector:
        """Return an atom of an index in every lane with the dtype `across`, or else in lane 0."""
        if isinstance(atom, Variable):
            counter = self.counters[atom]
            return (
                counter if across is None else counter.convert(across) + lane_numbers(self.builder, across, self.lanes)
            )
        if isinstance(atom, Lookup):
            return self._clamped(atom).convert(self.index_dtype if across is None else across)
        # Shifted to be non-negative, floor division is the cheap unsigned kind.
        shift = ceil_divide(maximum(0, -atom.numerator.low), atom.divisor)
        shifted = atom.numerator + shift * atom.divisor
        numerator = self.first(shifted) if across is None else self.across(shifted, across)
        if isinstance(atom, Quotient):
            return self.quotient(numerator, atom.divisor) - shift
        return self.remainder(numerator, atom.divisor)

    def _clamped(self, lookup: Lookup) -> Vector:
        """Return a looked-up index. Where indices are narrow, one that was widened is clamped as it was before."""
        value, last = self.evaluate(lookup.value), lookup.extent - 1
        if not self.clamps:
            return value
        match lookup.value:
            case Apply(name="cast", operands=(narrow,)) if self.index_dtype == _INT32 and narrow.dtype in _WORDS:
                value = value.convert(narrow.dtype)
        if value.dtype.kind == "u":
            return select(value < last, value, last)
        return intrinsic("smin", intrinsic("smax", value, 0), last)
