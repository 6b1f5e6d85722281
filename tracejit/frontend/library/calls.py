"""The description of a call that a library step makes: its function, its arguments and its expected outcome."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.library.extents import evaluate, filled
from tracejit.frontend.library.patterns import Leaf, NestedPart, ValuePattern
from tracejit.ir.graph import ArrayType, Shape
from tracejit.ir.index import dense_strides, reach


class Copied(NamedTuple):
    """An operand that the function is given a writable copy of, with the strides that it would have had."""

    number: int
    strides: Shape
    is_written: bool = True
    order: Shape = ()  # in the place of strides, if its sizes vary: its axes from outermost to innermost


def laid_out(array: np.ndarray, element_strides: Shape, order: Shape = ()) -> np.ndarray:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    element_strides = dense_strides(array.shape, order) if order else element_strides
    low, high = reach(array.shape, element_strides)
    memory, steps = np.empty(high - low + 1, array.dtype), [stride * array.itemsize for stride in element_strides]
    copy = np.ndarray(array.shape, array.dtype, memory, -low * array.itemsize, steps)
    copy[...] = array
    return copy


class BoundCall(NamedTuple):
    """A function and its arguments, whose leaves are the step's operands."""

    function: Callable[..., Any]
    arguments: NestedPart
    keywords: NestedPart
    leaves: tuple[Leaf, ...]
    copied: tuple[Copied, ...] = ()

    @property
    def written(self) -> list[int]:
        return [copy.number for copy in self.copied if copy.is_written]

    def build(self, operands: list[np.ndarray]) -> tuple[tuple, dict]:
        """Return the arguments, with the operands as they are, without copies."""
        items = [x if leaf.kind is np.ndarray else leaf.kind(x[()]) for leaf, x in zip(self.leaves, operands)]
        return self.arguments.build(items), self.keywords.build(items)


class Raised(NamedTuple):
    kind: type
    message: str


@dataclass(frozen=True)
class CallStep:
    """The description of a library step.

    Its results are the outcome's leaves, the written operands, and if `checked` whether the outcome was this one.

    If it `draws`, its first operand is a token, and the next token comes last. See `effects/streams.py`.
    If it is `gated`, a last operand says whether the call's guards have held so far. After one has failed the
    operands are nonsense, on which a library may run for ever or exhaust the memory, so it is not called.
    """

    call: BoundCall
    outcome: ValuePattern | Raised
    types: tuple[ArrayType, ...]  # of the leaves and the written operands
    checked: bool
    draws: bool
    gated: bool
    filters: tuple  # of warnings
    formulas: tuple[str, ...] = ()  # for each extent of `types` that is `ANY`. See `extents.py`

    def types_for(self, items: Sequence[Any]) -> list[ArrayType]:
        """Return `types` as they are for these operands, of which formulas read only shapes and integers."""
        return filled(self.types, [evaluate(formula, items) for formula in self.formulas])

    def without_results(self, error: Exception | None, *extents: int) -> list[Any]:
        """Return the step's results after an error, or results of another form. `extents` are its formulas' values."""
        if not self.checked:
            raise error or AssertionError(f"the results of {self.call.function} changed their form")
        zeros = [np.zeros(*type) for type in filled(self.types, extents)]
        return [*zeros, self.outcome == Raised(type(error), str(error))]
