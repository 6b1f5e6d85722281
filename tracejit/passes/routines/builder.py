"""Writes the instructions of a routine, and the plain loops that arrays need."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tracejit.ir import ops
from tracejit.ir.expressions import (
    FALSE,
    TRUE,
    Access,
    Apply,
    Buffer,
    ElementAt,
    Expression,
    Literal,
    Load,
    Position,
    Role,
    accesses,
    literal,
)
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape, Value
from tracejit.ir.index import ZERO, Coordinates, Index, Variable, dense_strides
from tracejit.ir.ranges import IntegerRange
from tracejit.ir.routines import Assign, For, Instruction, Register, as_index
from tracejit.ir.sizes import Size, assume_at_most, lowest, same, value_of

_LARGEST_COEFFICIENT = 1 << 62


class Stop(NamedTuple):
    """Where a loop over an axis may end, since the rest is padding."""

    length: Value
    iterations: Expression  # the length, clamped to the axis


Stops = Mapping[int, Stop]  # by axis


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A value as a formula for its elements. It is valid until one of the buffers that it `reads` is written."""

    element: ElementAt
    reads: frozenset[Buffer] = frozenset()
    depth: int = 0  # of the operations that each use computes again
    is_writable: bool = False  # its elements are distinct loads, and nothing outside the present region needs them
    part_of: tuple[tuple[Value, tuple], ...] = ()  # each array that it was picked from, with the section or indices

    @staticmethod
    def of(buffer: Buffer, is_writable: bool = True) -> LazyArray:
        return LazyArray(partial(Load, buffer), frozenset([buffer]), is_writable=is_writable)

    @staticmethod
    def uniform(expression: Expression) -> LazyArray:
        return LazyArray(lambda _: expression)


def number(index: Index | int) -> Expression:
    """Return an index or a size as an int64."""
    index = index if isinstance(index, Index) else Index(index)
    return Position(index) if index.terms or type(index.constant) is Size else literal(index.constant, INT64)


def applied(name: str, dtype: np.dtype, operands: Sequence[Expression]) -> Expression:
    """Return a scalar function's result. Known flags are folded, and what is affine in the counters stays an index."""
    if name == "where" and operands[0] is TRUE:
        return operands[1]
    if dtype == BOOL and name == "bitwise_and" and any(operand is TRUE for operand in operands):
        return operands[operands[0] is TRUE]
    if dtype == BOOL and all(operand is TRUE or operand is FALSE for operand in operands):
        return literal(ops.FUNCTIONS[name].evaluate(*[np.array(operand is TRUE) for operand in operands]), BOOL)
    if dtype == INT64 and name in ("add", "subtract", "multiply"):
        left, right = map(as_index, operands)
        if left is not None and right is not None and (index := _affine(name, left, right)) is not None:
            is_small = all(abs(value_of(x)) < _LARGEST_COEFFICIENT for x in index.numbers())
            return number(index) if is_small else Apply(name, dtype, tuple(operands))
    return Apply(name, dtype, tuple(operands))


def _affine(name: str, left: Index, right: Index) -> Index | None:
    if name != "multiply":
        return getattr(operator, name[:3])(left, right)
    index, factor = (left, right) if left.terms else (right, left)
    has_sign = lowest(factor.constant) >= 0 or lowest(-factor.constant) >= 0  # or the product would leave a guard
    return index * factor.constant if has_sign and not factor.terms else None


def clamped(value: Expression, bounds: IntegerRange, low: int, high: int) -> Expression:
    """Return an int64 brought within two sizes, given the bounds that it is known to have."""
    value = value if assume_at_most(low, bounds.low) else Apply("maximum", INT64, (value, number(low)))
    return value if assume_at_most(bounds.high, high) else Apply("minimum", INT64, (value, number(high)))


def some_element(shape: Shape) -> Coordinates:
    """Return coordinates with a new variable for each axis that has a choice."""
    return tuple(Index.of(Variable(extent)) for extent in shape)


def is_same_place(first: Expression, second: Expression) -> bool:
    """Return whether two expressions load the same element."""
    if not (isinstance(first, Load) and isinstance(second, Load)):
        return False
    return first.buffer is second.buffer and first.offset == second.offset


def _may_read_another(read: Access, target: Access, counters: set[Variable]) -> bool:
    """Return whether one iteration of these loops may read what another has stored."""
    return read.buffer is target.buffer and not all(
        a == b or counters.isdisjoint(a.variables | b.variables) for a, b in zip(read.indices, target.indices)
    )


class RoutineBuilder:
    """Collects instructions into the innermost open body."""

    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self._numbers = itertools.count()
        self._below: set[tuple[Index, Value]] = set()

    def note_stops(self, index: Coordinates, stops: Stops) -> None:
        """Note that these coordinates never reach the stops. A constant one also occurs outside the loop, so it may."""
        self._below.update((index[axis], stop.length) for axis, stop in stops.items() if index[axis].terms)

    def is_below(self, coordinate: Index, length: Value) -> bool:
        """Return whether a coordinate is known to be less than a length."""
        return (coordinate, length) in self._below

    def add(self, instruction: Instruction) -> None:
        self.body.append(instruction)

    def assign(self, target: Expression, value: Expression) -> None:
        assert isinstance(target, Register | Load)
        self.add(Assign(target, value))

    def register(self, dtype: np.dtype) -> Register:
        return Register(next(self._numbers), dtype)

    def copy(self, value: Expression) -> Register:
        """Return a new register that holds the value."""
        self.add(Assign(register := self.register(value.dtype), value))
        return register

    def evaluated(self, value: Expression) -> Expression:
        """Return an expression that keeps the value whatever is stored later, and costs next to nothing."""
        is_fixed = isinstance(value, Literal | Position | Register) and not value.children
        return value if is_fixed else self.copy(value)

    @contextmanager
    def nested(self, body: list[Instruction]) -> Iterator[None]:
        """Enclose code that appends to `body`."""
        outer, self.body = self.body, body
        yield
        self.body = outer

    @contextmanager
    def loop(self, extent: int, iterations: Expression | None = None) -> Iterator[Index]:
        """Enclose the body of a loop, and yield its counter. It has `extent` iterations unless they are given."""
        if iterations is None and same(extent, 1):
            yield ZERO
            return
        variable, body = Variable(extent), list[Instruction]()
        with self.nested(body):
            yield Index.of(variable)
        if not same(extent, 0):
            self.add(For(variable, iterations or number(extent), tuple(body)))

    @contextmanager
    def loops(self, shape: Sequence[int], stops: Stops | None = None) -> Iterator[Coordinates]:
        """Enclose the body of loops over every element of a shape, or up to the stops, and yield the coordinates."""
        counts = {axis: stop.iterations for axis, stop in (stops or {}).items()}
        with ExitStack() as stack:
            index = tuple([stack.enter_context(self.loop(n, counts.get(axis))) for axis, n in enumerate(shape)])
            self.note_stops(index, stops or {})
            yield index

    def scratch(self, type: ArrayType) -> LazyArray:
        """Return a new private array, whose elements have no values yet."""
        return LazyArray.of(Buffer(type, Role.LOCAL, dense_strides(type.shape)))

    def stored(self, array: LazyArray, type: ArrayType, stops: Stops | None = None) -> LazyArray:
        """Return a copy of an array in scratch memory. Beyond the stops its elements have no values."""
        self.store(copy := self.scratch(type), array, type, stops)
        return copy

    def store(self, target: LazyArray, array: LazyArray, type: ArrayType, stops: Stops | None = None) -> None:
        """Store an array, as if all its elements were read before any is written."""
        if not target.reads.isdisjoint(array.reads):
            self.note_stops(index := some_element(type.shape), stops or {})
            place, value = target.element(index), array.element(index)
            assert isinstance(place, Load)
            if is_same_place(place, value):
                return
            counters = {variable for each in index for variable in each.variables}
            if counters and any(_may_read_another(read, place, counters) for read in accesses([value])):
                array = self.stored(array, type, stops)
        with self.loops(type.shape, stops) as index:
            self.assign(target.element(index), array.element(index))
