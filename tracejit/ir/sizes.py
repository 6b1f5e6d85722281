"""Symbolic sizes: integers that differ from call to call, as polynomials over symbols.

A `Size` stands in for an `int` wherever the compiler has one: in shapes, strides, indices and task counts. Arithmetic
builds a new size. A comparison answers for the present values of the symbols, and records a guard that other values
must pass too. Whatever needs the integer itself pins it. So code that knows nothing of sizes is right, if specialised.

Equal polynomials are one object, and a constant one is an `int`. A set or a dict tells sizes apart by their form
alone, with no guard: to it, two sizes that are equal only on this call are different.
"""

from __future__ import annotations

import ast
import hashlib
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracejit.ir.assumptions import SizeGuard, conjunction, current_assumptions

_SMALLEST_EXTENT = 2  # an axis of 0 or 1 elements broadcasts, and has strides, by other rules
_LONGEST_TEXT = 200  # of an operation. Nested ones repeat their operands, so a longer one is named by its hash
_DEEPEST = 64  # nested operations, beyond which a size is pinned, since all that reads one recurses
_LONGEST_SUM = 32  # terms without parentheses, since Python's compiler recurses over them


class Symbol(NamedTuple):
    """An integer that each call supplies. Its name is n<number> if it is at least 2, and m<number> if it is any."""

    text: str

    @property
    def low(self) -> float:
        return _SMALLEST_EXTENT if self.text[0] == "n" else -math.inf


class Operation(NamedTuple):
    """What no polynomial expresses: "//" by a positive divisor, "max" or "min". Its text identifies it."""

    text: str
    name: str
    operands: tuple[int, int]
    low: float
    depth: int


Factor = Symbol | Operation
Monomial = tuple[Factor, ...]  # sorted
Terms = dict[Monomial, int]

# For arithmetic that leaves no guard. The layers of a network repeat the same sums and products many times.
_remembered = lru_cache(maxsize=8192)
_interned: weakref.WeakValueDictionary[frozenset, Size] = weakref.WeakValueDictionary()


def _pinning(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        return function(*others, size.pin()) if is_reflected else function(size.pin(), *others)

    return method


def _operator(
    symbolic: Callable[[int, int], Any], plain: Callable[[Any, Any], Any], is_reflected: bool = False
) -> Callable[..., Any]:
    """Return a method that is `symbolic` for an integer operand, and pins the size for a float, array or sequence."""

    def method(size: Size, other: Any) -> Any:
        if type(other) is not int and type(other) is not Size:
            if isinstance(other, float | complex | np.inexact | np.ndarray | list | tuple) and plain is not operator.eq:
                return plain(other, size.pin()) if is_reflected else plain(size.pin(), other)
            if type(other) is float:
                return other.is_integer() and symbolic(size, int(other))
            if not issubclass(type(other), int | np.integer | np.bool_):
                return NotImplemented
            other = int(other)
        return symbolic(other, size) if is_reflected else symbolic(size, other)

    return method


def _ordering(sign: int, margin: int, plain: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Return the comparison that holds if sign * (size - other) >= margin."""
    with_integer = _operator(lambda a, b: _is_nonnegative((a - b) * sign - margin), plain)

    def method(size: Size, other: Any) -> Any:
        if type(other) is int and size.low >= other + (margin if sign > 0 else 1 - margin):
            return sign > 0
        if type(other) is float and not math.isfinite(other):
            return plain(0, other)
        if type(other) is float:
            other = math.ceil(other) if (sign > 0) != bool(margin) else math.floor(other)
        return with_integer(size, other)

    return method


def _terms(x: int) -> Terms:
    return x.terms if type(x) is Size else {(): x}


def _polynomial(terms: Terms) -> int:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    if (size := _interned.get(key := frozenset(terms.items()))) is None:
        size = _interned[key] = object.__new__(Size)
        # Sizes with one hash would be compared. Integers may hash alike, as -1 and -2 do, or 4 and 2**63.
        size.terms, size._hash = terms, hash(frozenset([(monomial, hex(factor)) for monomial, factor in key]))
    return size


@_remembered
def _add(a: int, b: int, sign: int = 1) -> int:
    if type(b) is int and not b:
        return a
    terms = dict(_terms(a))
    for monomial, factor in _terms(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return _polynomial(terms)


def _subtract(a: int, b: int) -> int:
    return _add(a, b, -1)


@_remembered
def _multiply(a: int, b: int) -> int:
    if type(b) is int and b == 1:
        return a
    terms: Terms = {}
    for first, x in _terms(a).items():
        for second, y in _terms(b).items():
            monomial = tuple(sorted(first + second, key=_text)) if first and second else first or second
            terms[monomial] = terms.get(monomial, 0) + x * y
    return _polynomial(terms)


_text = operator.itemgetter(0)


def _written(x: int, name: Callable[[Factor], str]) -> str:
    parts = [
        "*".join([str(factor)] * (factor != 1 or not monomial) + [*map(name, monomial)])
        for monomial, factor in sorted(_terms(x).items(), key=lambda term: [*map(_text, term[0])])
    ]
    return written_sum(sorted(parts, key=lambda part: (part.lstrip("-").isdigit(), part))).replace("+ -", "- ")


def written_sum(parts: list[str]) -> str:
    while len(parts) > _LONGEST_SUM:
        parts = [f"({' + '.join(parts[at : at + _LONGEST_SUM])})" for at in range(0, len(parts), _LONGEST_SUM)]
    return " + ".join(parts)


def _leading(x: int) -> tuple[Monomial, int]:
    return max(_terms(x).items(), key=lambda term: (len(term[0]), [*map(_text, term[0])]))


def divide(numerator: int, divisor: int) -> tuple[int, int]:
    """Return (whole, rest) such that numerator == whole * divisor + rest, judging by their form and with no guard.

    For integers it is `divmod`. Otherwise `rest` has whatever terms do not divide, and may be of any size.
    """
    if type(divisor) is not Size:
        if type(numerator) is not Size:
            return divmod(numerator, divisor)
        whole = _polynomial({key: x // divisor for key, x in numerator.terms.items() if not key or x % divisor == 0})
        return whole, numerator - whole * divisor
    whole, rest, (factors, coefficient) = 0, 0, _leading(divisor)
    while not same(numerator, 0):
        monomial, factor = _leading(numerator)
        if factor % coefficient or any(monomial.count(each) < factors.count(each) for each in factors):
            term = _polynomial({monomial: factor})
            rest, numerator = rest + term, numerator - term
            continue
        left = list(monomial)
        for each in factors:
            left.remove(each)
        part = _polynomial({tuple(left): factor // coefficient})
        whole, numerator = whole + part, numerator - part * divisor
    return whole, rest


def exact_quotient(numerator: int, divisor: int) -> int | None:
    """Return the quotient if the division leaves no remainder whatever the symbols are. It has no guard."""
    whole, rest = divide(numerator, divisor)
    return whole if same(rest, 0) else None


def _text_of(x: int) -> str:
    return x.text if type(x) is Size else str(x)


def _as_factor(x: int, text: str) -> str:
    """Return a size's text, in parentheses unless it can be a factor as it is."""
    is_bare = type(x) is not Size or [(len(key), factor) for key, factor in x.terms.items()] == [(1, 1)]
    return text if is_bare else f"({text})"


def _operation(name: str, a: int, b: int, low: float) -> int:
    inner = [each for x in (a, b) for monomial in _terms(x) for each in monomial if type(each) is Operation]
    depth = 1 + max([0, *[each.depth for each in inner]])
    if depth > _DEEPEST:
        return _FUNCTIONS[name](int(a), int(b))
    left, right = (_as_factor(x, _text_of(x)) for x in (a, b))
    text = f"({left} // {right})" if name == "//" else f"{name}({left}, {right})"
    if len(text) > _LONGEST_TEXT:
        text = f"#{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return _polynomial({(Operation(text, name, (a, b), low, depth),): 1})


def _floor_divide(numerator: int, divisor: int) -> int:
    if divisor > 0:
        return _quotient(numerator, divisor)
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    return _quotient(-numerator, -divisor)


def _quotient(numerator: int, divisor: int) -> int:
    """Return the floor division by what is known to be positive."""
    whole, rest = divide(numerator, divisor)
    if type(divisor) is Size:
        if same(rest, 0) or (lowest(rest) >= 0 and lowest(divisor - rest) > 0):
            return whole
        if same(rest, -1) or (lowest(-rest) > 0 and lowest(divisor + rest) >= 0):
            return whole - 1
        low = 1 if lowest(numerator - divisor) >= 0 else 0 if lowest(numerator) >= 0 else -math.inf
        return _operation("//", numerator, divisor, low)
    if type(rest) is not Size:
        return whole
    if (common := math.gcd(divisor, *[factor for key, factor in rest.terms.items() if key])) > 1:
        return whole + _polynomial({key: factor // common for key, factor in rest.terms.items()}) // (divisor // common)
    for monomial, factor in rest.terms.items():
        inner = monomial[0] if factor == len(monomial) == 1 else None
        if type(inner) is Operation and inner.name == "//" and type(inner.operands[1]) is int:
            top, bottom = inner.operands  # (a + n // d) // e is (a * d + n) // (d * e)
            return whole + ((rest - _polynomial({monomial: 1})) * bottom + top) // (bottom * divisor)
    low = lowest(rest)
    return whole + _operation("//", rest, divisor, low // divisor if low > -math.inf else low)


def _remainder(numerator: int, divisor: int) -> int:
    return numerator - numerator // divisor * divisor


def _is_nonnegative(x: int) -> bool:
    if type(x) is not Size:
        return x >= 0
    if x.low >= 0 or lowest(-x) > 0:
        return x.low >= 0
    core, scale, constant = x.normal_form
    holds = value_of(x) >= 0
    bound = -(constant // scale) if scale > 0 else constant // -scale  # where `core` leaves x >= 0
    if not holds:
        bound -= 1 if scale > 0 else -1
    current_assumptions().add(SizeGuard(core.source, ">=" if holds == (scale > 0) else "<=", bound))
    return holds


def _are_equal(a: int, b: int) -> bool:
    if a is b or (type(b) is int and lowest(a) > b):
        return a is b
    if type(x := a - b) is not Size:
        return x == 0
    core, scale, constant = x.normal_form
    if constant % scale or x.low > 0 or lowest(-x) > 0:
        return False
    holds = value_of(x) == 0
    current_assumptions().add(SizeGuard(core.source, "==" if holds else "!=", -constant // scale))
    return holds


class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """A polynomial that is not constant. `isinstance(size, int)` holds, so test for one with `type(x) is Size`."""

    terms: Terms
    _hash: int

    __array_ufunc__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @cached_property
    def text(self) -> str:
        """The size's name. It is a Python expression too, unless it has the hash of a long operation."""
        return _written(self, _text)

    @cached_property
    def source(self) -> str:
        """The size as a Python expression. A long one names each operation and computes it once."""
        if "#" not in self.text:
            return self.text
        names: dict[str, str] = {}
        steps = []

        def name(factor: Factor) -> str:
            if isinstance(factor, Operation) and factor.text not in names:
                a, b = (f"({_written(x, name)})" for x in factor.operands)
                names[factor.text] = f"_{len(names)}"
                value = f"{a} // {b}" if factor.name == "//" else f"{factor.name}({a}, {b})"
                steps.append(f"{names[factor.text]} := {value}")
            return names.get(factor.text, factor.text)

        result = _written(self, name)
        return f"[{', '.join([*steps, result])}][-1]"

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        factors = {factor for monomial in self.terms for factor in monomial}
        inner = [symbols_of(factor.operands) for factor in factors if type(factor) is Operation]
        return frozenset([factor for factor in factors if type(factor) is Symbol]).union(*inner)

    @cached_property
    def low(self) -> float:
        """A number that it is never below, if it has no negative term over each factor's excess over its least."""
        shifted: Terms = {}
        for monomial, factor in self.terms.items():
            if any(each.low == -math.inf for each in monomial):
                return -math.inf
            parts: list[tuple[Monomial, int]] = [((), factor)]
            for each in monomial:
                parts = [part for key, x in parts for part in (((*key, each), x), (key, x * int(each.low)))]
            for key, x in parts:
                shifted[key] = shifted.get(key, 0) + x
        return -math.inf if any(x < 0 for key, x in shifted.items() if key) else shifted.get((), 0)

    @cached_property
    def normal_form(self) -> tuple[Size, int, int]:
        """(core, scale, constant) such that this is core * scale + constant, so that guards on one core can merge."""
        varying = {monomial: factor for monomial, factor in self.terms.items() if monomial}
        scale = math.gcd(*varying.values()) * (1 if _leading(self)[1] > 0 else -1)
        core: Any = _polynomial({monomial: factor // scale for monomial, factor in varying.items()})
        return core, scale, self.terms.get((), 0)

    def pin(self) -> int:
        """Return the present value, and guard it."""
        _are_equal(self, value := value_of(self))
        return value

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple:
        return parse, (self.source,)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return self.__reduce__()

    def __repr__(self) -> str:
        return _as_factor(self, self.source)

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification.replace(",", ""))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pin(), dtype)

    def __bool__(self) -> bool:
        return not _are_equal(self, 0)

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if type(exponent) is int and 0 <= exponent < 8 else self.pin() ** exponent

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    __add__, __radd__ = _operator(_add, operator.add), _operator(_add, operator.add, True)
    __sub__, __rsub__ = _operator(_subtract, operator.sub), _operator(_subtract, operator.sub, True)
    __mul__ = _operator(_multiply, operator.mul)
    __rmul__ = _operator(lambda a, b: _multiply(b, a), operator.mul, True)
    __floordiv__ = _operator(_floor_divide, operator.floordiv)
    __rfloordiv__ = _operator(_floor_divide, operator.floordiv, True)
    __mod__, __rmod__ = _operator(_remainder, operator.mod), _operator(_remainder, operator.mod, True)
    __eq__ = _operator(_are_equal, operator.eq)
    __ge__, __gt__ = _ordering(1, 0, operator.ge), _ordering(1, 1, operator.gt)
    __le__, __lt__ = _ordering(-1, 0, operator.le), _ordering(-1, 1, operator.lt)
    __index__ = __int__ = __trunc__ = __floor__ = __ceil__ = pin
    __float__, __round__, bit_length = _pinning(float), _pinning(round), _pinning(int.bit_length)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, True)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, True)
    __rshift__, __rpow__ = _pinning(operator.rshift), _pinning(operator.pow, True)


def symbol(number: int, is_extent: bool = True) -> Size:
    """Return the symbol of that number. One that `is_extent` may only be given values of 2 or more."""
    return named(f"{'n' if is_extent else 'm'}{number}")


def named(name: str) -> Size:
    size: Any = _polynomial({(Symbol(name),): 1})
    return size


def same(a: int, b: int) -> bool:
    """Return whether two sizes are equal whatever the symbols are. It has no guard."""
    return a is b or (type(a) is not Size and type(b) is not Size and a == b)


def lowest(x: int) -> float:
    """Return a number that a size is never below."""
    return x.low if type(x) is Size else x


def assume_at_most(a: int, b: int) -> bool:
    """Return whether a <= b may be relied on. Only True has a guard, so False must be the safe answer."""
    return (value_of(b - a) >= 0 and b >= a) if type(a) is Size or type(b) is Size else a <= b


def assume_equal(a: int, b: int) -> bool:
    """Return whether a == b may be relied on. Only True has a guard, so False must be the safe answer."""
    return (value_of(b - a) == 0 and a == b) if type(a) is Size or type(b) is Size else a == b


def maximum(*sizes: int) -> int:
    """Return the largest, with no guard on which that is."""
    return _pairwise(_larger, sizes)


def minimum(*sizes: int) -> int:
    """Return the smallest, with no guard on which that is."""
    return _pairwise(_smaller, sizes)


def _pairwise(combine: Callable[[int, int], int], sizes: tuple[int, ...]) -> int:
    """Combine sizes as a balanced tree, which stays shallow however many they are."""
    if not (half := len(sizes) // 2):
        return sizes[0]
    return combine(_pairwise(combine, sizes[:-half]), _pairwise(combine, sizes[-half:]))


def _larger(a: int, b: int) -> int:
    if lowest(a - b) >= 0 or lowest(b - a) >= 0:
        return a if lowest(a - b) >= 0 else b
    first, second = sorted((a, b), key=_text_of)
    return _operation("max", first, second, max(lowest(a), lowest(b)))


def _smaller(a: int, b: int) -> int:
    if lowest(a - b) >= 0 or lowest(b - a) >= 0:
        return b if lowest(a - b) >= 0 else a
    first, second = sorted((a, b), key=_text_of)
    return _operation("min", first, second, min(lowest(a), lowest(b)))


def symbols_of(sizes: Iterable[int]) -> frozenset[Symbol]:
    return frozenset().union(*[size.symbols for size in sizes if type(size) is Size])


def value_of(x: int) -> int:
    """Return a size's value on the present call. It has no guard, so nothing that is compiled may rest on it."""
    if type(x) is not Size:
        return x
    known = current_assumptions().known
    if (value := known.get(x.text)) is None:
        value = known[x.text] = sum(
            math.prod([_factor_value(each, known) for each in monomial], start=factor)
            for monomial, factor in x.terms.items()
        )
    return value


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "max": max, "min": min}


def _factor_value(factor: Factor, known: dict[str, int]) -> int:
    if isinstance(factor, Symbol):
        return known[factor.text]
    return _FUNCTIONS[factor.name](*map(value_of, factor.operands))


class _SymbolScope(dict[str, Any]):
    def __missing__(self, name: str) -> Size:
        if not name[1:].isdigit():  # debuggers look for names of their own
            raise KeyError(name)
        return named(name)


class _TrustingDivisors(ast.NodeTransformer):
    """Makes each division one that needs no guard, since it had its guard when the text was written."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_division = isinstance(node.op, ast.FloorDiv)
        return ast.Call(ast.Name("quotient", ast.Load()), [node.left, node.right], []) if is_division else node


@lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    tree = _TrustingDivisors().visit(ast.parse(text, mode="eval"))
    return compile(ast.fix_missing_locations(tree), "<tracejit size>", "eval")


def parse(text: str, sizes: Mapping[str, int] | None = None) -> Any:
    """Evaluate the text of a size or a guard. `sizes` replaces symbols, by name, with integers or other sizes."""
    return eval(_compiled(text), {}, _SymbolScope(sizes or (), max=maximum, min=minimum, quotient=_quotient))


def holds(guards: Iterable[str], sizes: Mapping[str, int]) -> bool:
    """Return whether guards hold for these values of their symbols. Values that are sizes leave guards in turn."""
    return bool(parse(conjunction(guards), sizes))


def substituted(x: int, sizes: Mapping[str, int]) -> int:
    """Return a size with some of its symbols replaced, by name."""
    if type(x) is not Size or all(same(sizes.get(each.text, size := named(each.text)), size) for each in x.symbols):
        return x
    return parse(x.source, sizes)
