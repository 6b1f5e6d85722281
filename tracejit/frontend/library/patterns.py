"""The nested arguments or results of a library call, with the arrays taken out. Patterns compare by content."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracejit import migrations
from tracejit.frontend.library.extents import ANY
from tracejit.ir.graph import ArrayType

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), np.generic, np.dtype)
_INTEGERS = range(-(2**63), 2**63)


class Leaf(NamedTuple):
    """The pattern of the array or scalar at `number` in a list of them. An extent of its type may be `ANY`."""

    number: int
    kind: type
    type: ArrayType

    def build(self, items: Sequence[Any]) -> Any:
        return items[self.number]

    def spell(self, constant: Callable[[Any], str]) -> str:
        """Return an expression that does what `build` does, given a name for each constant."""
        return f"item{self.number}"

    def collect(self, x: Any, found: list[Any]) -> bool:
        """Add the leaves of `x` to `found`, and say whether it has this pattern."""
        found.append(x)
        if type(x) is np.ndarray:
            shape, dtype = self.type
            if self.kind is not np.ndarray or x.dtype != dtype or x.ndim != len(shape):
                return False
            return x.shape == shape or all(wanted in (ANY, extent) for extent, wanted in zip(x.shape, shape))
        return type(x) is self.kind and (self.kind is not int or x in _INTEGERS)


@dataclass(frozen=True)
class FixedPart:
    """The pattern of something that never changes. The `key` tells 1 from 1.0, and one zero from the other."""

    value: Any = field(compare=False)
    key: Any

    @staticmethod
    def of(value: Any) -> FixedPart:
        return FixedPart(value, (type(value), repr(value)) if is_plain(value) else id(value))

    def build(self, items: Sequence[Any]) -> Any:
        return self.value

    def spell(self, constant: Callable[[Any], str]) -> str:
        return constant(self.value)

    def collect(self, x: Any, found: list[Any]) -> bool:
        return x is self.value or FixedPart.of(x) == self


class NestedPart(NamedTuple):
    """The pattern of a tuple or list, or with `keys` a dict."""

    kind: type
    parts: tuple[Any, ...]
    keys: tuple[Any, ...] | None = None

    def build(self, items: Sequence[Any]) -> Any:
        parts = [part.build(items) for part in self.parts]
        if self.keys is not None:
            return dict(zip(self.keys, parts))
        return parts if self.kind is list else tuple.__new__(self.kind, parts)

    def spell(self, constant: Callable[[Any], str]) -> str:
        parts = [f"{part.spell(constant)}, " for part in self.parts]
        if self.keys is not None:
            return f"{{{''.join(f'{key!r}: {part}' for key, part in zip(self.keys, parts))}}}"
        listed = f"[{''.join(parts)}]"
        return listed if self.kind is list else f"tuple.__new__({constant(self.kind)}, {listed})"

    def collect(self, x: Any, found: list[Any]) -> bool:
        kind = type(x)
        if kind is not self.kind or len(x) != len(self.parts) or (self.keys and tuple(x) != self.keys):
            return False
        for part, item in zip(self.parts, x.values() if self.keys else x):  # noqa: SIM110 (a generator is slower)
            if not part.collect(item, found):
                return False
        return True


class Instance(NamedTuple):
    """The pattern of an object that is wholly described by its attributes, and by its `items` if it is a tuple."""

    kind: type
    attributes: NestedPart
    items: NestedPart | None

    def build(self, items: Sequence[Any]) -> Any:
        return made_instance(self.kind, self.attributes.build(items), self.items and self.items.build(items))

    def spell(self, constant: Callable[[Any], str]) -> str:
        items = self.items and self.items.spell(constant)
        return f"{constant(made_instance)}({constant(self.kind)}, {self.attributes.spell(constant)}, {items})"

    def collect(self, x: Any, found: list[Any]) -> bool:
        return (
            type(x) is self.kind
            and self.attributes.collect(attributes_of(x), found)
            and (self.items is None or self.items.collect(x, found))
        )


def made_instance(kind: type, attributes: dict[str, Any], items: tuple | None) -> Any:
    """Return an object with these attributes, without running its constructor."""
    made: Any = object.__new__(kind) if items is None else items
    made.__dict__.update(attributes)
    return made


ValuePattern = Leaf | FixedPart | NestedPart | Instance


def with_leaves(pattern: Any, leaves: Sequence[Leaf]) -> Any:
    """Return a pattern with other leaves, by their numbers."""
    if type(pattern) is Leaf:
        return leaves[pattern.number]
    if type(pattern) is NestedPart:
        return pattern._replace(parts=tuple(with_leaves(part, leaves) for part in pattern.parts))
    if type(pattern) is Instance:
        return Instance(pattern.kind, with_leaves(pattern.attributes, leaves), with_leaves(pattern.items, leaves))
    return pattern


def is_plain(x: Any) -> bool:
    return issubclass(type(x), _PLAIN) and type(x) is not np.void


def attributes_of(x: Any) -> dict[str, Any]:
    """Return the attributes that describe an object.

    A sparse matrix remembers whether its indices are sorted, and works that out again if it is left out.
    """
    return {key: item for key, item in vars(x).items() if not key.startswith("_has_")}


def pattern_of(x: Any, other: Callable[[Any], ValuePattern]) -> ValuePattern:
    """Return the pattern of nested containers.

    `other` describes whatever is no container. Leaves are met in the order in which `collect` finds them.
    """
    kind = type(x)
    if kind is dict and all(type(key) is str for key in x):
        return NestedPart(dict, tuple(pattern_of(item, other) for item in x.values()), tuple(x))
    if kind is not list and not issubclass(kind, tuple):
        return other(x)
    attributes: Any = pattern_of(attributes_of(x), other) if getattr(x, "__dict__", None) else None
    items = NestedPart(kind, tuple(pattern_of(item, other) for item in x))
    return items if attributes is None else Instance(kind, attributes, items)


__getattr__ = migrations.finder(__name__)
