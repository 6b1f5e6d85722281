"""What a place may hold where paths meet, at the head of a loop or the end of a branch, and its values in the graph."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.numbers import is_number_type
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.operands import as_value, python_type
from tracejit.frontend.rolling.places import UNBOUND
from tracejit.frontend.scalars import choices
from tracejit.frontend.scalars.choices import Choice, sides_of
from tracejit.frontend.scalars.forms import Form, form_of
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape, Value

LARGEST_CARRIED = 2**61  # Python integer. Three of them can be added without a check
_BY_VALUE = (type(None), bool, int, str)


class Irregular(Exception):
    """Raised when two things cannot be one value of the graph. Its text follows the name of their place."""


@dataclass(frozen=True, eq=False)
class MaybeBound:
    """The contents of a variable that only some paths have assigned."""

    is_bound: Any
    value: Any


def is_scalar(x: Any) -> bool:
    if type(x) is Choice:
        return all(map(is_scalar, sides_of(x)[1:3]))
    kind = python_type(x)
    return (is_number_type(kind) or kind in (bool, np.bool_)) and (type(x) is not int or abs(x) <= LARGEST_CARRIED)


def _is_array(x: Any) -> bool:
    return type(x) is Tracer and x.python_type is np.ndarray and not is_selected(x)


def _entries(x: Any) -> dict[Any, Any] | None:
    """Return the items of a container that can be built again from them."""
    kind = type(x)
    if kind is dict:
        return x if all(type(key) in _BY_VALUE for key in x) else None
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields") and not hasattr(x, "__dict__")
    return dict(enumerate(x)) if kind in (tuple, list) or is_record else None


def _described(x: Any) -> str:
    if is_scalar(x) or _is_array(x):
        return str(form_of(x))
    if type(x) is int:
        return "a very large integer"
    if type(x) is Tracer:
        return "a masked selection"
    if (entries := _entries(x)) is not None:
        return _container(type(x), tuple(entries))
    return repr(x) if x is None or type(x) is str else f"an object of type `{python_type(x).__name__}`"


def _container(kind: type, keys: tuple) -> str:
    return f"a dict with the keys {[*keys]}" if kind is dict else f"a {kind.__name__} of length {len(keys)}"


def _irregular(first: object, second: Any) -> Irregular:
    return Irregular(f"is sometimes {first} and sometimes {_described(second)}")


@dataclass(frozen=True, eq=False)
class Scalars:
    """A number of one or two types.

    It is a flag if there are two, and then a value for each dtype. A float always holds the number, whichever type that
    has, so that adding an array's element to it need not look at the flag.
    """

    form: Form

    def admitting(self, x: Any) -> Scalars:
        if not is_scalar(x) or not (form := self.form | form_of(x)).is_traceable:
            raise _irregular(self.form, x)
        return self if form == self.form else Scalars(form)

    @property
    def types(self) -> list[ArrayType]:
        return [ArrayType((), dtype) for dtype in [BOOL] * (len(self.form.variants) - 1) + self.form.dtypes]

    @property
    def integer(self) -> int | None:
        """The position of the value that holds a Python integer and nothing else, if one does."""
        kinds = [variant.kind for variant in self.form.variants if variant.type.dtype == INT64]
        return [each.dtype for each in self.types].index(INT64) if kinds == [int] else None

    def read(self, x: Any) -> list[Value]:
        flags = [choices.has_type(x, variant.kind) for variant in self.form.variants[:-1]]
        return [*flags, *[self._as(x, dtype) for dtype in self.form.dtypes]]

    def _as(self, x: Any, dtype: np.dtype) -> Value:
        if type(x) is Choice:
            if (known := choices.casts_of(x).get(dtype)) is not None:
                return known
            is_first, *sides, _ = sides_of(x)
            return choices.select_values(is_first, *[self._as(side, dtype) for side in sides])
        own = form_of(x).dtypes[0]
        return ops.cast(as_value(x, own), dtype) if own == dtype or self._holds_all(dtype) else as_value(0, dtype)

    def _holds_all(self, dtype: np.dtype) -> bool:
        return is_inexact(dtype) and (dtype.kind == "c" or all(own.kind != "c" for own in self.form.dtypes))

    def build(self, values: Sequence[Value], line: Source) -> Any:
        identity = current_trace().identity
        for kind in {bool, np.bool_}.intersection(variant.kind for variant in self.form.variants):
            if kind in identity.identified_booleans:
                refuse("a boolean that depends on the data may be compared with `is`.")
            identity.traced_booleans.add(kind)
        built, dtypes = self.form.holding(values, line), self.form.dtypes
        if type(built) is Choice:
            pairs = zip(dtypes, values[1:])
            choices.casts_of(built).update((dtype, x) for dtype, x in pairs if self._holds_all(dtype))
        return built

    def narrowed(self, values: Sequence[Value], form: Form) -> Any:
        """Return the number, given that it is sure to have the one type of `form`."""
        (variant,), dtypes = form.variants, self.form.dtypes
        return Scalars(form).build([values[dtypes.index(variant.type.dtype) - len(dtypes)]], Source())


@dataclass(frozen=True, eq=False)
class Arrays:
    """An array of one type and layout. Which memory it lies in is the business of `aliases`."""

    type: ArrayType
    strides: Shape
    writable: bool

    def admitting(self, x: Any) -> Arrays:
        if not _is_array(x) or (x.shape, x.dtype) != self.type:
            raise _irregular(self.type, x)
        strides = zip(x.shape, x.element_strides, self.strides)
        if x.writable != self.writable or any(extent != 1 and a != b for extent, a, b in strides):
            raise Irregular("holds arrays that are laid out differently in memory")
        return self

    @property
    def types(self) -> list[ArrayType]:
        return [self.type]

    def read(self, x: Any) -> list[Value]:
        return [ops.reshape(x.read(), self.type.shape)]

    def build(self, values: Sequence[Value], line: Source) -> Any:
        return Tracer.holding(values[0], self.strides, writable=self.writable)


@dataclass(frozen=True, eq=False)
class Fixed:
    """One object, on every path."""

    item: Any

    def admitting(self, x: Any) -> Pattern:
        item = self.item
        if x is item or (type(x) is type(item) and type(x) in _BY_VALUE and x == item):
            return self
        if (entries := _entries(item)) is None:
            return pattern_of(item).admitting(x) if type(item) not in _BY_VALUE or is_scalar(item) else _differ(item, x)
        return Nested(type(item), tuple(entries), tuple(map(Fixed, entries.values()))).admitting(x)


@dataclass(frozen=True, eq=False)
class Nested:
    """A tuple, list or dict with the same keys on every path."""

    kind: Any
    keys: tuple
    parts: tuple[Pattern, ...]

    def admitting(self, x: Any) -> Nested:
        if type(x) is not self.kind or (entries := _entries(x)) is None or tuple(entries) != self.keys:
            raise _irregular(_container(self.kind, self.keys), x)
        parts = tuple(part.admitting(item) for part, item in zip(self.parts, entries.values()))
        return self if parts == self.parts else Nested(self.kind, self.keys, parts)


@dataclass(frozen=True, eq=False)
class Optional:
    """A variable that some path leaves unbound."""

    inner: Pattern

    def admitting(self, x: Any) -> Optional:
        inner = self.inner if x is UNBOUND else self.inner.admitting(x.value if type(x) is MaybeBound else x)
        return self if inner is self.inner else Optional(inner)


Leaf: TypeAlias = Scalars | Arrays
Pattern: TypeAlias = Leaf | Fixed | Nested | Optional
FLAG = Scalars(form_of(True))


def _differ(first: Any, second: Any) -> Pattern:
    raise _irregular(_described(first), second)


def pattern_of(x: Any) -> Pattern:
    """Return the pattern in which every number and array of `x` is a value of the graph."""
    if type(x) is MaybeBound:
        return Optional(pattern_of(x.value))
    if is_scalar(x):
        return Scalars(form_of(x))
    if _is_array(x):
        return Arrays(ArrayType(x.shape, x.dtype), x.element_strides, x.writable)
    if (entries := _entries(x)) is not None:
        return Nested(type(x), tuple(entries), tuple(map(pattern_of, entries.values())))
    if type(x) in (type(None), str):
        return Fixed(x)
    raise Irregular(f"is {_described(x)}, and not always the same one")


def numbers_in(x: Any) -> Pattern:
    """Return the pattern with which a loop begins: the numbers of `x` may change, and all else is fixed."""
    if issubclass(type(x), tuple) and (entries := _entries(x)) is not None:
        return Nested(type(x), tuple(entries), tuple(map(numbers_in, entries.values())))
    return Scalars(form_of(x)) if is_scalar(x) else Fixed(x)


def _keeping_arrays(x: Any, outer: Container[Any]) -> Pattern:
    """Return `pattern_of(x)`, but with the whole arrays of the `outer` regions fixed, as `return grid` needs them."""
    x = x.value if type(x) is MaybeBound else x
    if _is_array(x) and not x.views and x.storage.region in outer:
        return Fixed(x)
    if issubclass(type(x), tuple) and (entries := _entries(x)) is not None:
        return Nested(type(x), tuple(entries), tuple(_keeping_arrays(part, outer) for part in entries.values()))
    return pattern_of(x)


def widened(pattern: Pattern, x: Any, outer: Container[Any]) -> Pattern:
    """Return a pattern that admits `x` too. It is the same object if it did already.

    `outer` has the regions around the loop or branch, and None.
    """
    if type(pattern) is Fixed and pattern.item is x:
        return pattern
    if type(pattern) is Fixed and pattern.item is UNBOUND:
        return Optional(_keeping_arrays(x, outer))
    is_unsure = x is UNBOUND or type(x) is MaybeBound
    if type(pattern) is Fixed and (is_unsure or type(pattern.item) is MaybeBound):
        pattern = Optional(_keeping_arrays(pattern.item, outer))
    elif is_unsure and type(pattern) is not Optional:
        pattern = Optional(pattern)
    return pattern.admitting(x)


def split(pattern: Pattern, x: Any) -> Iterator[tuple[Leaf, Any]]:
    """Yield each leaf of a pattern, with the part of `x` that is there or else UNBOUND."""
    if isinstance(pattern, Optional):
        yield FLAG, x.is_bound if type(x) is MaybeBound else x is not UNBOUND
        yield from split(pattern.inner, x.value if type(x) is MaybeBound else x)
    elif isinstance(pattern, Nested):
        for key, part in zip(pattern.keys, pattern.parts):
            yield from split(part, x if x is UNBOUND else x[key])
    elif not isinstance(pattern, Fixed):
        yield pattern, x


def mutable_parts(pattern: Pattern, x: Any) -> Iterator[Any]:
    """Yield the lists and dicts of `x` that the pattern takes apart, and that so lose their identity."""
    if isinstance(pattern, Optional) and x is not UNBOUND:
        yield from mutable_parts(pattern.inner, x.value if type(x) is MaybeBound else x)
    elif isinstance(pattern, Nested):
        yield from [x] * (pattern.kind in (list, dict))
        for key, part in zip(pattern.keys, pattern.parts):
            yield from mutable_parts(part, x[key])


def assembled(pattern: Pattern, leaves: Iterator[Any], is_checked: bool | None) -> Any:
    """Return the object that has these leaves. Only a variable that `is_checked` keeps its flag."""
    if isinstance(pattern, Optional):
        is_bound, value = next(leaves), assembled(pattern.inner, leaves, is_checked)
        return MaybeBound(is_bound, value) if is_checked and is_bound is not True else value
    if isinstance(pattern, Nested):
        items = [assembled(part, leaves, is_checked) for part in pattern.parts]
        if pattern.kind is dict:
            return dict(zip(pattern.keys, items))
        return items if pattern.kind is list else tuple.__new__(pattern.kind, items)
    return pattern.item if isinstance(pattern, Fixed) else next(leaves)


def values_of(leaf: Leaf, x: Any) -> list[Value]:
    return [ops.full(0, type) for type in leaf.types] if x is UNBOUND else leaf.read(x)
