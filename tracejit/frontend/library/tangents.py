"""Runs the tangent rule of a library step, and words the refusal where there is none.

A rule is `rule(result, d, *args, **kwargs)`. It gets the step's result, an `ArgumentTangents` and the step's own
arguments, and returns the result's tangents, nested like it. It raises `NoDerivative` for a call that it cannot serve,
and returns one in the place of a single result that has no tangent.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracejit import tree
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library import purity
from tracejit.frontend.operands import as_array, as_value, traced_within
from tracejit.ir.ops.library import Tangents


class NoDerivative(Exception):
    """Raised by a tangent rule, with the words that complete "`name` has no derivative ...".

    They name the option or dtype, as in "for complex matrices" or "with `mode='raw'`". The user sees the error only if
    the derivative is needed.
    """


def require_real(*arrays: Any) -> None:
    """Raise `NoDerivative` if any of the arrays is complex."""
    for array in map(as_array, arrays):
        if array.dtype.kind == "c":
            raise NoDerivative(f"for {array.dtype}")


def require_fixed(**options: Any) -> None:
    """Raise `NoDerivative` if any of the options is computed from the function's arguments."""
    for name, value in options.items():
        if traced_within(value):
            raise NoDerivative(f"when `{name}` is not a constant")


def require_options(given: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Raise `NoDerivative` for an option in `given` that has none of the values that are `allowed` for it.

    An option that `allowed` does not name may have any value.
    """
    for name, value in given.items():
        is_plain = value is None or type(value) in (bool, int, float, str)
        if name in allowed and not (is_plain and value in allowed[name]):
            raise NoDerivative(f"with `{name}={value!r}`" if is_plain else f"with `{name}`")


class ArgumentTangents:
    """The tangents of a step's arguments. `d(x)` is that of the argument x, as an array, and zeros if it has none.

    A derivative with respect to an argument whose tangent the rule never asks for is refused, so a rule that overlooks
    one is not silently wrong.
    """

    def __init__(self, operands: Sequence[Any], tangents: Tangents) -> None:
        self._tangents = {id(x): tangent for x, tangent in zip(operands, tangents) if tangent is not None}
        self._unread = set(self._tangents)

    def __call__(self, x: Any) -> Any:
        return as_array(tree.map_leaves(self._of_leaf, x))

    def _of_leaf(self, x: Any) -> Any:
        self._unread.discard(id(x))
        tangent = self._tangents.get(id(x))
        return Tracer.holding(as_value(0, as_array(x).dtype, as_array(x).shape) if tangent is None else tangent)

    def varies(self, x: Any) -> bool:
        """Return whether an argument has a tangent, so that a rule can leave out the terms that are zero."""
        return any(id(leaf) in self._tangents for leaf in tree.leaves(x))

    def ignore(self, *arguments: Any) -> None:
        """Say that the derivative with respect to these arguments is zero, as it is for a threshold."""
        self._unread -= set(map(id, tree.leaves(arguments)))

    def require_all_read(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise `NoDerivative` if the rule has left out an argument of this call that has a tangent."""
        if not self._unread:
            return
        for name, argument in (*zip(purity.parameter_names(function), args), *kwargs.items()):
            if any(id(leaf) in self._unread for leaf in tree.leaves(argument)):
                raise NoDerivative(f"with respect to `{name}`")
        raise NoDerivative("with respect to one of these arguments")
