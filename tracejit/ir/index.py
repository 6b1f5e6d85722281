"""Integer index arithmetic: affine sums over loop variables, with floor division and known ranges.

Every movement of data is a rewrite of these, so what simplifies here decides what vectorises later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tracejit.ir.sizes import Size, divide, exact_quotient, lowest, maximum, same, value_of

if TYPE_CHECKING:
    from tracejit.ir.expressions import Expression


@dataclass(frozen=True, eq=False)
class Variable:
    """A loop counter in range(extent)."""

    extent: int


@dataclass(frozen=True)
class Quotient:
    """The floor division of an index by a positive size."""

    numerator: Index
    divisor: int


@dataclass(frozen=True)
class Remainder:
    """The remainder of an index by a positive size."""

    numerator: Index
    divisor: int


@dataclass(frozen=True)
class Lookup:
    """A computed int64, clamped into range(extent), so that no data can lead outside a buffer."""

    value: Expression
    extent: int


Atom: TypeAlias = Variable | Quotient | Remainder | Lookup


def _bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Quotient):
        return atom.numerator.low // atom.divisor, atom.numerator.high // atom.divisor
    return 0, (atom.divisor if isinstance(atom, Remainder) else atom.extent) - 1


def variables_of(atom: Atom) -> frozenset[Variable]:
    if isinstance(atom, Variable):
        return frozenset([atom])
    return atom.value.variables if isinstance(atom, Lookup) else atom.numerator.variables


class Index:
    """An immutable affine expression, constant + sum(coefficient * atom), whose value lies in [low, high].

    Any of its numbers may be a symbolic size.
    """

    __slots__ = ("_hash", "constant", "high", "low", "terms", "variables")

    def __init__(self, constant: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.constant = self.low = self.high = constant
        self.terms: dict[Atom, int] = {atom: x for atom, x in (terms or {}).items() if type(x) is Size or x}
        self.variables: frozenset[Variable] = frozenset()
        for atom, factor in self.terms.items():
            low, high = _bounds(atom)
            low, high = (low, high) if factor >= 0 else (high, low)
            self.low += factor * low
            self.high += factor * high
            self.variables |= variables_of(atom)
        self._hash = hash((constant, frozenset(self.terms.items())))

    @staticmethod
    def of(atom: Atom) -> Index:
        low, high = _bounds(atom)
        return Index(low) if same(low, high) else Index(0, {atom: 1})

    def __reduce__(self) -> tuple:
        return _restored_index, (self.constant, self.terms, self.low, self.high)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self._hash != other._hash:  # so sizes are compared by their form
            return False
        return self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms) if type(other) is Size or other else self
        return weighted_sum([self, other], [1, 1])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return self if same(factor, 1) else weighted_sum([self], [factor])

    def _separate(self, divisor: int) -> tuple[Index, Index]:
        """Return (whole, rest) such that self == whole * divisor + rest."""
        whole = {atom: x for atom, factor in self.terms.items() if (x := exact_quotient(factor, divisor)) is not None}
        rest = {atom: factor for atom, factor in self.terms.items() if atom not in whole}
        upper, lower = divide(self.constant, divisor)
        return Index(upper, whole), Index(lower, rest)

    def _fixed_quotient(self, divisor: int) -> int | None:
        """Return the floor division of this index, if that is the same throughout its range."""
        if not self.terms:
            return self.constant // divisor
        if Size in (type(self.low), type(self.high), type(divisor)):
            return 0 if self.within(divisor) else None
        return self.low // divisor if self.low // divisor == self.high // divisor else None

    def _common_step(self, divisor: int) -> int:
        """Return a factor of `divisor` below which the lower digits of this index cannot carry, or 1."""
        for step in sorted({_common_factor(x, divisor) for x in self.terms.values()} - {1}, key=value_of, reverse=True):
            if self._separate(step)[1].within(step):
                return step
        return 1

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._separate(divisor)
        if (fixed := rest._fixed_quotient(divisor)) is not None:
            return whole + fixed
        if not same(step := rest._common_step(divisor), 1):
            return whole + rest._separate(step)[0] // (divisor // step)
        for inner, factor in rest.terms.items():
            if isinstance(inner, Quotient) and same(factor, 1):  # (a + n // d) // e is (a * d + n) // (d * e)
                return whole + ((rest - Index.of(inner)) * inner.divisor + inner.numerator) // (inner.divisor * divisor)
        return whole + Index.of(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        rest = self._separate(divisor)[1]
        if (fixed := rest._fixed_quotient(divisor)) is not None:
            return rest - fixed * divisor
        if not same(step := rest._common_step(divisor), 1):
            upper, lower = rest._separate(step)
            return upper % (divisor // step) * step + lower
        if isinstance(inner := rest.atom, Remainder) and exact_quotient(inner.divisor, divisor) is not None:
            return inner.numerator % divisor
        return Index.of(Remainder(rest, divisor))

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is nothing more."""
        if same(self.constant, 0) and len(self.terms) == 1 and same(next(iter(self.terms.values())), 1):
            return next(iter(self.terms))
        return None

    @property
    def magnitude(self) -> int:
        """The largest number met in computing this, which may be a numerator."""
        numerators = [atom.numerator for atom in self.terms if isinstance(atom, Quotient | Remainder)]
        return maximum(-self.low, self.high, *[numerator.magnitude for numerator in numerators])

    def within(self, extent: int) -> bool:
        return self.low >= 0 and self.high < extent

    def stride(self, variable: Variable) -> int | None:
        """Return how far this moves when `variable` grows by one, or None if that is not constant."""
        if variable not in self.variables:
            return 0
        if any(atom is not variable and variable in variables_of(atom) for atom in self.terms):
            return None
        return self.terms[variable]

    def is_contiguous(self, variable: Variable) -> bool:
        """Return whether this grows by one with `variable`, whatever the symbols are. It has no guard."""
        return same(self.terms.get(variable, 0), 1) and self.stride(variable) is not None

    def wrap(self, variable: Variable) -> Remainder | None:
        """Return the remainder at which this index starts again, if it otherwise grows by one with `variable`."""
        moving = [atom for atom in self.terms if variable in variables_of(atom)]
        if len(moving) == 1 and isinstance(atom := moving[0], Remainder) and self.terms[atom] == 1:
            return atom if atom.numerator.stride(variable) == 1 else None
        return None

    def substitute(
        self, mapping: Mapping[Variable, Index], rewrite: Callable[[Expression], Expression] | None = None
    ) -> Index:
        """Replace variables, and pass looked-up values through `rewrite`."""
        parts = []
        for atom in self.terms:
            if isinstance(atom, Variable):
                parts.append(mapping.get(atom) or Index.of(atom))
            elif isinstance(atom, Lookup):
                parts.append(Index.of(Lookup(rewrite(atom.value), atom.extent) if rewrite else atom))
            else:
                inner = atom.numerator.substitute(mapping, rewrite)
                parts.append(inner // atom.divisor if isinstance(atom, Quotient) else inner % atom.divisor)
        return weighted_sum(parts, self.terms.values()) + self.constant

    def lookups(self) -> list[Expression]:
        found = []
        for atom in self.terms:
            if not isinstance(atom, Variable):
                found += [atom.value] if isinstance(atom, Lookup) else atom.numerator.lookups()
        return found

    def numbers(self) -> list[int]:
        """Return its constant, coefficients, divisors and clamping extents."""
        found = [self.constant, *self.terms.values()]
        for atom in self.terms:
            if not isinstance(atom, Variable):
                found += [atom.extent] if isinstance(atom, Lookup) else [atom.divisor, *atom.numerator.numbers()]
        return found

    def recombined(self) -> Index:
        """Join digits that a reshape took apart: (i // n) * n + i % n is i."""
        if not any(isinstance(atom, Remainder) for atom in self.terms):
            return self
        parts = [
            atom.numerator.recombined() - atom.numerator // atom.divisor * atom.divisor
            if isinstance(atom, Remainder)
            else Index.of(atom)
            for atom in self.terms
        ]
        joined = weighted_sum(parts, self.terms.values()) + self.constant
        return joined if joined._divisions() < self._divisions() else self

    def _divisions(self) -> int:
        return sum(isinstance(atom, Quotient | Remainder) for atom in self.terms)


def _restored_index(constant: int, terms: dict[Atom, int], low: int, high: int) -> Index:
    """Unpickle an index, whose hash is another in another process, without comparing its sizes."""
    index = object.__new__(Index)
    index.constant, index.terms, index.low, index.high = constant, terms, low, high
    index.variables = frozenset().union(*map(variables_of, terms))
    index._hash = hash((constant, frozenset(terms.items())))
    return index


def _common_factor(a: int, b: int) -> int:
    """Return the greatest common divisor, or for sizes one that their forms show."""
    if type(a) is not Size and type(b) is not Size:
        return math.gcd(a, b)
    if type(a) is Size and lowest(a) >= 0 and exact_quotient(b, a) is not None:
        return a
    return math.gcd(*[x for each in (a, b) for x in (each.terms.values() if type(each) is Size else [each])])


Coordinates: TypeAlias = tuple[Index, ...]
ZERO = Index()


def weighted_sum(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    constant = 0
    terms: dict[Atom, int] = {}
    for index, weight in zip(indices, weights, strict=True):
        constant += index.constant * weight
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    return Index(constant, terms)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Return strides, in elements, with the axes laid out from outermost to innermost as in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Return the least and greatest offset of an element from the first, in the strides' own unit."""
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides) if extent]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether two elements of a layout may share memory.

    It may answer True for a strange layout that does not.
    """
    covered = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(strides, shape) if extent > 1):
        if stride <= covered:
            return 0 not in shape
        covered += stride * (extent - 1)
    return False


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(coordinates, dense_strides(shape)).recombined()


def position(variables: Sequence[Variable]) -> Index:
    """Return the number of a point of these loops, in row-major order."""
    return ravel([Index.of(variable) for variable in variables], [variable.extent for variable in variables])


def unravel(number: Index, shape: Sequence[int]) -> Coordinates:
    """Return the inverse of `ravel`. The leading digit does not wrap, so a number outside stays outside."""
    coordinates, leading = [], True
    for extent, stride in zip(shape, dense_strides(shape)):
        coordinates.append(ZERO if extent == 1 else number // stride if leading else number // stride % extent)
        leading = leading and extent == 1
    return tuple(coordinates)


def fresh_axes(shape: Sequence[int]) -> tuple[tuple[Variable, ...], Coordinates]:
    """Return loop variables that cover `shape`, and the coordinates they form. Unit axes get no variable."""
    variables = [Variable(extent) for extent in shape]
    kept = tuple(variable for variable in variables if variable.extent != 1)
    return kept, tuple(Index.of(v) if v in kept else ZERO for v in variables)


def volume(variables: Iterable[Variable]) -> int:
    return math.prod(variable.extent for variable in variables)


def ceil_divide(numerator: int, divisor: int) -> int:
    if type(numerator) is Size or type(divisor) is Size:  # in this form, its least value is known
        return (numerator + divisor - 1) // divisor
    return -(-numerator // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def power_of_two(at_least: int) -> int:
    """Return the least power of two that is no smaller. A symbolic size is guarded to give the same one."""
    power = 1 << max(value_of(at_least) - 1, 0).bit_length()
    is_least = at_least <= power and (power == 1 or at_least > power // 2)
    assert is_least
    return power
