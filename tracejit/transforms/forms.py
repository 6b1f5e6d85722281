"""The trees of arrays and numbers that `scan`, `while_loop`, `cond` and `vmap` take and return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from tracejit import tree
from tracejit.errors import Source
from tracejit.frontend.core.extents import are_all_equal
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.trace import active_trace, current_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import python_type, supported
from tracejit.frontend.scalars import choices
from tracejit.frontend.scalars.choices import Choice
from tracejit.frontend.scalars.forms import Form, form_of
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Value
from tracejit.transforms.tape import is_numeric


def split(forms: Iterable[Form], values: Iterable[Value]) -> list[list[Value]]:
    """Return each form's own values, from the front of `values`."""
    remaining = iter(values)
    return [form.take(remaining) for form in forms]


def converted(forms: Sequence[Form], values: Iterable[Value], others: Sequence[Form]) -> list[Value]:
    """Return `values` with those of `forms`, which come first, turned into those of `others`."""
    remaining = iter(values)
    return [*[x for form, other in zip(forms, others) for x in form.converted(form.take(remaining), other)], *remaining]


def is_number_or_array(leaf: Any) -> bool:
    return type(leaf) is Choice or is_numeric(leaf)


class Nest:
    """The arrays and numbers in a tree, and the way to put others in their places. `role` names it in errors."""

    def __init__(self, items: Any, role: str) -> None:
        self.role = role
        self.items = tree.map_leaves(self._checked, items)
        self.leaves = [leaf for leaf in tree.leaves(self.items) if leaf is not None]
        self.forms = [*map(form_of, self.leaves)]

    def _checked(self, leaf: Any) -> Any:
        refuse_if_poison(leaf)
        if leaf is not None and not is_number_or_array(leaf):
            raise TypeError(
                f"{self.role} must be arrays and numbers, nested in tuples, lists, dicts, named tuples or dataclasses, "
                f"but has a {python_type(leaf).__name__}."
            )
        return leaf

    def holding(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        return tree.map_leaves(lambda leaf: None if leaf is None else next(remaining), self.items)

    def copy(self) -> Any:
        """Return the tree, with containers and arrays of its own."""
        return self.holding(map(copied, self.leaves))

    def read(self) -> list[Value]:
        return [value for form, leaf in zip(self.forms, self.leaves) for value in form.read(leaf)]

    def traced(self, forms: Sequence[Form], values: Iterable[Value], line: Source) -> Any:
        """Return the tree with leaves of these forms, made from the first of `values`."""
        return self.holding([form.holding(own, line) for form, own in zip(forms, split(forms, values))])

    def has_containers_of(self, other: Nest) -> bool:
        """Return whether they are of the same types, and have their keys in the same order."""
        return _containers(self.items) == _containers(other.items)

    def arranged(self, other: Nest, leaves: Iterable[Any]) -> list[Any]:
        """Return something for each leaf of `other`, in the order of this one's."""
        return [leaf for leaf, _ in _pairs(self.items, other.holding(leaves), f"{other.role} must keep its form")]

    def require_match(self, other: Nest) -> None:
        demand = f"{other.role} must match {self.role}"
        for form, (leaf, place) in zip(self.forms, _pairs(self.items, other.items, demand), strict=True):
            if not any(own.suits(found) for own in form.variants for found in form_of(leaf).variants):
                reject(
                    f"{demand}, but has {form_of(leaf)} in place of {form}{place and ' at ' + place}. "
                    "Give both the same shape and dtype, with astype or np.zeros, say."
                )


def copied(leaf: Any) -> Any:
    return choices.copied(leaf) if type(leaf) is Choice else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def reject(message: str, kind: Callable[[str], Exception] = TypeError) -> NoReturn:
    """Raise for a mistake that a run in plain Python may miss, as it does one on the side that is not taken."""
    error = kind(message)
    if (trace := active_trace.get()) is not None:
        trace.verdict.usage_error = error
    raise error


def _containers(node: Any) -> Any:
    branches = tree.branches(node)
    return branches and (type(node), [(key, _containers(item)) for key, item in branches.items()])


def _pairs(pattern: Any, other: Any, demand: str) -> list[tuple[Any, str]]:
    """Return what `other` has for each leaf of `pattern` that is not None, and its place. The two must be alike."""
    try:
        pairs = tree.match(pattern, other)
    except tree.Mismatch as mismatch:
        pairs = [mismatch.args[0]]
    for node, counterpart, place in pairs:
        if (wanted := _outline(node)) != (found := _outline(counterpart)) or tree.branches(node) is not None:
            reject(f"{demand}, but has {found} in place of {wanted}{place and ' at ' + place}.")
    return [(counterpart, place) for node, counterpart, place in pairs if node is not None]


def _outline(node: Any) -> str:
    branches = tree.branches(node)
    if branches is None:
        return "None" if node is None else "one array or number"
    return f"a sequence of {len(node)}" if isinstance(node, tuple | list) else f"the keys {sorted(map(str, branches))}"


class Rows:
    """Leaves of one form, from several iterations or examples. Each of the form's values has a first axis for them."""

    def __init__(self, form: Form, values: Sequence[Value]) -> None:
        self.form, self.values = form, values

    @staticmethod
    def of(leaf: Any) -> Rows:
        form = form_of(leaf)
        return Rows(form, [ops.reshape(value, (1, *value.shape)) for value in form.read(leaf)])

    def dtypes(self) -> list[tuple[np.dtype, Value | None]]:
        """Return the rows' dtypes, each with flags for the rows that have it, or with None if it always counts."""
        if len(dtypes := self.form.dtypes) == 1 or not self.values[0].type.size:
            return [(dtype, None) for dtype in dtypes]
        return list(zip(dtypes, (self.values[0], ops.apply("invert", self.values[0]))))

    def cast(self, dtype: np.dtype) -> Value:
        if len(self.form.dtypes) == 1:
            return ops.cast(self.values[-1], dtype)
        return ops.where(self.values[0], *[ops.cast(value, dtype) for value in self.values[1:]])


def stacked(name: str, items: Sequence[Any]) -> Any:
    """Return np.array(items), where an item may be several `Rows`."""
    return np.array(items) if active_trace.get() is None else run_operation(name, _stacked, items)


def _stacked(items: Sequence[Any]) -> Tracer:
    """Stack rows into one array.

    The dtype depends on the data if a Python number may be among the rows. That is guarded, once for them all.
    """
    parts = [item if type(item) is Rows else Rows.of(item) for item in items]
    if not are_all_equal(shapes := [part.values[-1].shape[1:] for part in parts]):
        raise ValueError(f"the results to be stacked must have one shape, but have {sorted(set(shapes))}.")
    found = [pair for part in parts for pair in part.dtypes()]
    dtype = np.result_type(BOOL, *{own for own, flags in found if flags is None})
    for own in sorted({own for own, _ in found}, key=lambda own: (-own.itemsize, own.name)):
        if np.result_type(dtype, own) != dtype:
            flags = ops.concat([flags for other, flags in found if other == own and flags is not None], 0)
            if current_trace().is_usual(ops.Reduce("maximum", (0,))(flags)):
                dtype = np.result_type(dtype, own)
    return Tracer.holding(ops.concat([part.cast(supported(dtype)) for part in parts], 0))
