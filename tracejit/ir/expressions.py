"""The scalar expressions of the loop IR, and the buffers that they read.

Until `flatten`, a buffer is addressed by logical coordinates (`Load`), so that layout stays a property of the buffer.
After it, by an offset and a mask (`Read`).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.ir.dtypes import FLOAT32, is_float, is_half, working_dtype
from tracejit.ir.graph import BOOL, INT64, ArrayType
from tracejit.ir.index import Coordinates, Index, Variable, reach, weighted_sum
from tracejit.ir.size_classes import changes_sign, divides_by_size
from tracejit.ir.sizes import Size

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """Without the lock that Python 3.11's takes, which costs more than most of these values."""

        def __init__(self, compute):
            self._compute, self._name = compute, compute.__name__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._compute(instance)
            return value


class Role(Enum):
    """Where a buffer lives, and for how long."""

    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    TEMPORARY = "temporary"  # in the arena, between kernels
    LOCAL = "local"  # private to one point of a kernel's parallel axes


@dataclass(eq=False)
class Buffer:
    """An array in memory that kernels read or write."""

    type: ArrayType
    role: Role = Role.TEMPORARY
    strides: tuple[int, ...] | None = None  # in elements; None until layout assignment
    data: np.ndarray | None = None  # of a constant that needs no kernel to compute it
    span: tuple[int, int] | None = None  # of a parameter with masked reads: its least and greatest offsets

    @property
    def reach(self) -> tuple[int, int]:
        """The least and greatest offset of an element."""
        return reach(self.type.shape, self.strides or ())


_interned: weakref.WeakValueDictionary[tuple, Any] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        if (found := _interned.get((cls, fields))) is None:
            found = _interned[cls, fields] = super().__call__(*fields)
            found.variables  # noqa: B018 (cached now, bottom up, so that no later use recurses)
        return found


class Expression(metaclass=_Interned):
    """A scalar. Expressions are interned: equal ones are one object, and compare by identity."""

    dtype: np.dtype
    operands: tuple[Expression, ...] = ()

    def __reduce__(self) -> tuple:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]

    @property
    def indices(self) -> Coordinates:
        return ()

    @cached_property
    def children(self) -> tuple[Expression, ...]:
        return (*self.operands, *(value for index in self.indices for value in index.lookups()))

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*[o.variables for o in self.operands], *[i.variables for i in self.indices])

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return self


@dataclass(eq=False)
class Literal(Expression):
    """A constant, held as its bits."""

    bits: bytes
    dtype: np.dtype = field()

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(eq=False)
class Position(Expression):
    """An index as a number."""

    index: Index
    dtype = INT64

    @property
    def indices(self) -> Coordinates:
        return (self.index,)

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Position(*indices)


@dataclass(eq=False)
class Within(Expression):
    """The test 0 <= index < extent."""

    index: Index
    extent: int
    dtype = BOOL

    @property
    def indices(self) -> Coordinates:
        return (self.index,)

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        if divides_by_size(indices[0].high):  # whether tiles that are sized at run time overhang is not worth a guard
            return Within(indices[0], self.extent)
        return within(indices[0], self.extent)


@dataclass(eq=False)
class Apply(Expression):
    """A function of the scalar table, "cast", or "view", which reads the same bits as another dtype."""

    name: str
    dtype: np.dtype = field()
    operands: tuple[Expression, ...] = field()

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Apply(self.name, self.dtype, operands)


@dataclass(eq=False)
class Dot(Expression):
    """The sum over `depth` of the product of two operands: one element of a matrix product that is never stored.

    It is float32 for 16-bit operands. Only a kernel with a `Chain` holds any.
    """

    depth: Variable
    operands: tuple[Expression, ...] = field()

    def __post_init__(self) -> None:
        self.dtype = working_dtype(self.operands[0].dtype)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*[operand.variables for operand in self.operands]) - {self.depth}

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Dot(self.depth, operands)


@dataclass(eq=False)
class Access(Expression):
    """An element of a buffer. Outside the buffer a read gives zero and a store does nothing.

    That makes every kernel memory-safe by construction, whatever a pass does to its indices.
    """

    buffer: Buffer

    def __post_init__(self) -> None:
        self.dtype = self.buffer.type.dtype

    @property
    def offset(self) -> Index:
        raise NotImplementedError


@dataclass(eq=False)
class Load(Access):
    """An access by logical coordinates, before layouts are fixed."""

    coordinates: Coordinates

    @property
    def indices(self) -> Coordinates:
        return self.coordinates

    @cached_property
    def offset(self) -> Index:
        assert self.buffer.strides is not None
        return weighted_sum(self.coordinates, self.buffer.strides).recombined()

    @cached_property
    def mask(self) -> Expression:
        return inside(self.coordinates, self.buffer.type.shape)

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Load(self.buffer, indices)


@dataclass(eq=False)
class Read(Access):
    """An access by a flat offset, which happens only where `mask` is true."""

    index: Index
    mask: Expression

    def __post_init__(self) -> None:
        self.dtype, self.operands = self.buffer.type.dtype, (self.mask,)

    @property
    def indices(self) -> Coordinates:
        return (self.index,)

    @property
    def offset(self) -> Index:
        return self.index

    def rebuilt(self, operands: tuple[Expression, ...], indices: Coordinates) -> Expression:
        return Read(self.buffer, indices[0].recombined(), operands[0])


class LoopCollective(Expression):
    """A value that depends on other iterations of an ordered kernel's one inner loop. See `ir/collectives.py`."""

    name: str
    iteration: Index  # that loop's counter

    @property
    def indices(self) -> Coordinates:
        return (self.iteration,)


ElementAt = Callable[[Coordinates], Expression]  # an array, as the expression for each of its elements


def literal(number: Any, dtype: np.dtype) -> Literal:
    return Literal(np.array(number, dtype).tobytes(), dtype)


def size_value(size: int, dtype: np.dtype) -> Expression:
    """Return a size as a number, which is a literal unless it is symbolic."""
    return cast(Position(Index(size)), dtype) if type(size) is Size else literal(size, dtype)


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def within(index: Index, extent: int) -> Expression:
    if index.high < 0 or index.low >= extent:
        return FALSE
    return TRUE if not changes_sign(extent - 1 - index.high) and index.within(extent) else Within(index, extent)


def every(conditions: Iterable[Expression]) -> Expression:
    result: Expression = TRUE
    for condition in conditions:
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            result = condition if result is TRUE else Apply("bitwise_and", BOOL, (result, condition))
    return result


def inside(coordinates: Coordinates, shape: Iterable[int]) -> Expression:
    return every(within(index, extent) for index, extent in zip(coordinates, shape, strict=True))


def select(condition: Expression, chosen: Expression, otherwise: Expression) -> Expression:
    if condition is FALSE:
        return otherwise
    is_zero = isinstance(otherwise, Literal) and not any(otherwise.bits)
    if condition is TRUE or (is_zero and isinstance(chosen, Load) and chosen.mask is condition):
        return chosen
    return Apply("where", chosen.dtype, (condition, chosen, otherwise))


def masked(mask: Expression, value: Expression, target: Access) -> Expression:
    """Return the value for a statement that leaves `target` untouched wherever `mask` is false.

    It computes what `select` does, so passes treat it alike. It may only be the whole value of such a statement.
    """
    return value if mask is TRUE else Apply("masked", value.dtype, (mask, value, target))


def is_masked(value: Expression) -> bool:
    return type(value) is Apply and value.name == "masked"


def cast(x: Expression, dtype: np.dtype) -> Expression:
    return x if x.dtype == dtype else Apply("cast", dtype, (x,))


def widened(x: Expression) -> Expression:
    """Return a 16-bit float as float32, and anything else as it is."""
    return cast(x, FLOAT32) if is_half(x.dtype) else x


def unwidened(x: Expression) -> Expression:
    """Return the 16-bit float that `x` only widens, or else `x`."""
    widens = type(x) is Apply and x.name == "cast" and x.dtype == FLOAT32 and is_half(x.operands[0].dtype)
    return x.operands[0] if widens else x


def is_rounding(x: Expression) -> bool:
    """Return whether `x` converts one float to another."""
    return isinstance(x, Apply) and x.name == "cast" and is_float(x.dtype) and is_float(x.operands[0].dtype)


def unrounded(x: Expression) -> Expression:
    """Return the float that `x` only rounds or widens, or else `x`."""
    while is_rounding(x):
        x = x.operands[0]
    return x


def replaced(root: Expression, replacement: Callable[[Expression], Expression]) -> Expression:
    """Rebuild an expression from its leaves up, passing each part through `replacement`. Indices stay as they are."""
    done: dict[Expression, Expression] = {}
    for old in walk([root]):
        operands = tuple([done[operand] for operand in old.operands])
        done[old] = replacement(old if operands == old.operands else old.rebuilt(operands, old.indices))
    return done[root]


def walk(roots: Iterable[Expression], skip: Container[Expression] = ()) -> Iterator[Expression]:
    """Yield each distinct subexpression once, children first, without recursion."""
    seen: set[Expression] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expression, ready = stack.pop()
        if ready:
            yield expression
        elif expression not in seen and expression not in skip:
            seen.add(expression)
            if children := expression.children:
                stack.append((expression, True))
                for child in reversed(children):
                    stack.append((child, False))
            else:
                yield expression


def accesses(roots: Iterable[Expression]) -> list[Access]:
    return [expression for expression in walk(roots) if isinstance(expression, Access)]


class Rewriter:
    """Substitutes variables and the expressions in `replacing`, then passes each access through `on_access`."""

    def __init__(
        self,
        mapping: Mapping[Variable, Index] | None = None,
        on_access: Callable[[Any], Expression] | None = None,
        replacing: Mapping[Any, Expression] | None = None,
    ) -> None:
        self._mapping, self._on_access = mapping or {}, on_access
        self._done: dict[Expression, Expression] = dict(replacing or {})

    def index(self, index: Index) -> Index:
        if index.variables.isdisjoint(self._mapping) and not index.lookups():
            return index
        return index.substitute(self._mapping, self)

    def __call__(self, root: Expression) -> Any:
        for old in () if root in self._done else walk([root], self._done):
            operands = tuple([self._done[operand] for operand in old.operands])
            if old.indices:
                new = old.rebuilt(operands, tuple(map(self.index, old.indices)))
            else:
                new = old if operands == old.operands else old.rebuilt(operands, ())
            self._done[old] = self._on_access(new) if self._on_access and isinstance(new, Access) else new
        return self._done[root]
