"""The types of what a loop carries and a branch returns. They must agree, but Python's numbers adapt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tracejit import tree
from tracejit.frontend.capture.tripwire import refuse_if_tripwire
from tracejit.frontend.operands import as_value, python_type, specimen, supported
from tracejit.frontend.scalars.choices import Choice, as_dtype, sides_of
from tracejit.frontend.trace import active_trace
from tracejit.frontend.tracer import Tracer
from tracejit.ir.graph import ArrayType, Value
from tracejit.transforms.tape import is_numeric

_PYTHON_NUMBERS = (bool, int, float, complex)  # each adapts to those after it


class Form(NamedTuple):
    type: ArrayType
    kind: Any  # ndarray, a NumPy scalar type, or one of Python's

    def holding(self, value: Value) -> Any:
        return Tracer.holding(value, None, self.kind)

    def read(self, leaf: Any) -> Value:
        return as_value(leaf, supported(self.type.dtype))

    def __str__(self) -> str:
        return f"a Python {self.kind.__name__}" if self.kind in _PYTHON_NUMBERS else str(self.type)


def form_of(leaf: Any) -> Form:
    kind = python_type(leaf)
    if issubclass(kind, np.ndarray | np.generic):
        return Form(ArrayType(leaf.shape, leaf.dtype), np.ndarray if issubclass(kind, np.ndarray) else kind)
    kind = next(number for number in _PYTHON_NUMBERS if issubclass(kind, number))
    return Form(ArrayType((), np.dtype(kind)), kind)


def common_form(first: Form, second: Form) -> Form | None:
    if first.kind in _PYTHON_NUMBERS and second.kind in _PYTHON_NUMBERS:
        return max(first, second, key=lambda form: _PYTHON_NUMBERS.index(form.kind))
    for fixed, other in (first, second), (second, first):
        adapts = other.kind in _PYTHON_NUMBERS and np.result_type(fixed.type.dtype, other.kind(0)) == fixed.type.dtype
        if fixed.kind not in _PYTHON_NUMBERS and (other.type == fixed.type or (adapts and not fixed.type.shape)):
            return fixed
    return None


class Nest:
    """The arrays and numbers in a tree, and the way to put others in their places. `role` names it in errors."""

    def __init__(self, items: Any, role: str) -> None:
        self.role = role
        self.items = tree.map_leaves(self._checked, _without_choices(items))
        self.leaves = [leaf for leaf in tree.leaves(self.items) if leaf is not None]

    def _checked(self, leaf: Any) -> Any:
        refuse_if_tripwire(leaf)
        if leaf is not None and not is_numeric(leaf):
            raise TypeError(
                f"{self.role} must be arrays and numbers, nested in tuples, lists, dicts, named tuples or dataclasses, "
                f"but has a {python_type(leaf).__name__}."
            )
        return leaf

    def holding(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        return tree.map_leaves(lambda leaf: None if leaf is None else next(remaining), self.items)

    def matched(self, other: Nest, forms: Sequence[Form]) -> tuple[list[Any], list[Form]]:
        """The leaves of `other` in this one's order, and the forms that hold both them and `forms`."""
        demand = f"{other.role} must match {self.role}"
        pairs = _pairs(self.items, other.items, demand, "")
        common = [common_form(form, form_of(leaf)) for form, (leaf, _) in zip(forms, pairs, strict=True)]
        for form, found, (leaf, place) in zip(forms, common, pairs):
            if found is None:
                _mismatch(
                    f"{demand}, but has {form_of(leaf)} in place of {form}{place and ' at ' + place}. "
                    "Give both the same shape and dtype, with astype or np.zeros, say."
                )
        return [leaf for leaf, _ in pairs], [*filter(None, common)]


def _mismatch(message: str) -> NoReturn:
    error = TypeError(message)
    if (trace := active_trace.get()) is not None:
        trace.data_error = error  # plain Python runs one branch alone, and would find nothing wrong
    raise error


def _pairs(pattern: Any, other: Any, demand: str, place: str) -> list[tuple[Any, str]]:
    branches, given = tree.branches(pattern), tree.branches(other)
    if (wanted := _outline(pattern, branches)) != (found := _outline(other, given)):
        _mismatch(f"{demand}, but has {found} in place of {wanted}{place and ' at ' + place}.")
    if branches is None or given is None:
        return [] if pattern is None else [(other, place)]
    return [pair for key in branches for pair in _pairs(branches[key], given[key], demand, f"{place}[{key!r}]")]


def _outline(node: Any, branches: Any) -> str:
    if branches is None:
        return "None" if node is None else "one array or number"
    return f"a sequence of {len(node)}" if isinstance(node, tuple | list) else f"the keys {sorted(map(str, branches))}"


def _without_choices(items: Any) -> Any:
    """`max(0, x)` is of one type or another, depending on the data. Here it gets the type that holds both."""
    if type(items) is Choice:
        sides = sides_of(items)
        dtype = np.result_type(specimen(sides.first), specimen(sides.second))
        return Tracer.holding(as_dtype(items, dtype), (), dtype.type)
    if type(items) in (tuple, list):
        return type(items)(map(_without_choices, items))
    return {key: _without_choices(item) for key, item in items.items()} if type(items) is dict else items
