"""The types of what a loop carries, a branch returns and `vmap` stacks.

A Python number may stand in the place of a NumPy scalar, and it stays a Python number there. So a place may hold either
of two types, and then a flag goes with its value through the graph and says which.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_value, python_type, supported
from tracejit.frontend.scalars import choices
from tracejit.frontend.scalars.choices import Choice, sides_of
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, ArrayType, Value

_PYTHON_NUMBERS = (bool, int, float, complex)


class Variant(NamedTuple):
    """The type of one array or number."""

    type: ArrayType
    kind: Any  # ndarray, a NumPy scalar type, or one of Python's

    @property
    def is_python(self) -> bool:
        return not issubclass(self.kind, np.ndarray | np.generic)

    def suits(self, other: Variant) -> bool:
        """Return whether one may replace the other: they have one shape and dtype, or a Python number fits."""
        if self.is_python == other.is_python:
            return self.is_python or self.type == other.type
        (_, number), (shape, dtype) = (self.type, other.type) if self.is_python else (other.type, self.type)
        return not shape and np.result_type(dtype, number.type(0).item()) == dtype

    def __str__(self) -> str:
        return f"a Python {self.kind.__name__}" if self.is_python else str(self.type)


def _variant_of(leaf: Any) -> Variant:
    kind = python_type(leaf)
    if issubclass(kind, np.ndarray | np.generic):
        return Variant(ArrayType(leaf.shape, leaf.dtype), np.ndarray if issubclass(kind, np.ndarray) else kind)
    return Variant(ArrayType((), np.dtype(next(base for base in _PYTHON_NUMBERS if issubclass(kind, base)))), kind)


@dataclass(frozen=True)
class Form:
    """The types that one place may hold.

    In the graph, one type is one value. Two are a flag that is set for the first, and then a value for each dtype.
    """

    variants: tuple[Variant, ...]

    @staticmethod
    def of(*variants: Variant) -> Form:
        distinct = [x for n, x in enumerate(variants) if x not in variants[:n]]  # a set would go by the sizes' forms
        return Form(tuple(sorted(distinct, key=lambda variant: (variant.kind.__name__, str(variant.type)))))

    def __or__(self, other: Form) -> Form:
        return Form.of(*self.variants, *other.variants)

    @property
    def is_traceable(self) -> bool:
        """Whether values can stand for it. They cannot for a member of an IntEnum, say."""
        kinds = {x.kind for x in self.variants if x.kind in _PYTHON_NUMBERS or not x.is_python}
        return len(kinds) == len(self.variants) <= 2

    @property
    def dtypes(self) -> list[np.dtype]:
        return list(dict.fromkeys(supported(variant.type.dtype) for variant in self.variants))

    def empty_stack(self) -> ArrayType:
        """Return the type of a stack of no such leaves."""
        return ArrayType((0, *self.variants[0].type.shape), np.result_type(*self.dtypes))

    def take(self, values: Iterator[Any]) -> list[Any]:
        """Take as many values as the form has in the graph."""
        return list(itertools.islice(values, len(self.variants) - 1 + len(self.dtypes)))

    def read(self, leaf: Any) -> list[Value]:
        """Return the values of a leaf that has this very form."""
        if type(leaf) is not Choice:
            return [as_value(leaf, self.dtypes[0])]
        is_first, first, second, _ = sides_of(leaf)
        if _variant_of(first) != self.variants[0]:
            is_first, first, second = ops.apply("invert", is_first), second, first
        if len(self.dtypes) == 1:
            return [is_first, choices.as_dtype(leaf, *self.dtypes)]
        return [is_first, *map(as_value, (first, second), self.dtypes)]

    def converted(self, values: Sequence[Value], other: Form) -> list[Value]:
        """Return its values, in another form. Nothing is lost if that includes this one."""
        if other == self:
            return list(values)
        if len(other.variants) == 1 or self.variants[0] not in other.variants or len(values) > 1:
            flags = [ops.full(True, ArrayType((), BOOL))] * (len(other.variants) - 1)
            return [*flags, *[ops.cast(values[-1], dtype) for dtype in other.dtypes]]
        (value,), is_first = values, ops.full(self.variants[0] == other.variants[0], ArrayType((), BOOL))
        # The side that is not taken has the same number, so that what is computed from it is no wilder.
        unused = ops.apply("stop_gradient", value) if is_inexact(value.dtype) else value
        return [is_first, *[value if dtype == value.dtype else ops.cast(unused, dtype) for dtype in other.dtypes]]

    def holding(self, values: Sequence[Value], line: Source) -> Any:
        """Return the leaf that has these values. `line` stands for the construct that they come from."""
        last = Tracer.holding(values[-1], None, self.variants[-1].kind)
        if len(self.variants) == 1:
            return last
        return choices.either(values[0], Tracer.holding(values[1], None, self.variants[0].kind), last, line)

    def __str__(self) -> str:
        return " or ".join(map(str, self.variants))


def form_of(leaf: Any) -> Form:
    return Form.of(*map(_variant_of, sides_of(leaf)[1:3])) if type(leaf) is Choice else Form((_variant_of(leaf),))
