"""Evaluates all the sizes of a program on each call, as one generated function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import itemgetter

from tracejit.ir.sizes import Factor, Operation, Size, written_sum

Numbers = Sequence[int]  # the value of each size on one call, by its place


class Formulas:
    """The sizes that a program needs, each with its place among the numbers of a call."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols = symbols
        self._places: dict[str, int] = {}  # by expression
        self._operations: dict[str, str] = {}  # the variable that holds each, by expression
        self._variables: dict[str, str] = {}  # and by its text

    def place(self, size: int) -> int:
        assert "evaluate" not in vars(self)
        return self._places.setdefault(self._expression(size), len(self._places))

    def getter(self, sizes: Iterable[int]) -> Callable[[Numbers], tuple[int, ...]]:
        """Return the function that gives these sizes as a tuple, from a call's numbers."""
        sizes = tuple(sizes)
        if Size not in map(type, sizes):
            return lambda numbers: sizes
        places = [*map(self.place, sizes)]
        return itemgetter(*places) if len(places) > 1 else lambda numbers: (numbers[places[0]],)

    def _expression(self, size: int) -> str:
        if type(size) is not Size:
            return str(size)
        parts = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [*map(self._variable, monomial)])
            for monomial, factor in size.terms.items()
        ]
        return written_sum(parts)

    def _variable(self, factor: Factor) -> str:
        if not isinstance(factor, Operation):
            return factor.text
        if factor.text not in self._variables:
            left, right = map(self._expression, factor.operands)
            expression = f"({left}) // ({right})" if factor.name == "//" else f"{factor.name}({left}, {right})"
            self._variables[factor.text] = self._operations.setdefault(expression, f"v{len(self._operations)}")
        return self._variables[factor.text]

    @cached_property
    def evaluate(self) -> Callable[..., Numbers]:
        """The function from the values of the symbols to a call's numbers. No size may be added after this."""
        lines = [f"{name} = {expression}" for expression, name in self._operations.items()]
        lines = [f"def evaluate({', '.join(self._symbols)}):", *lines, f"return [{', '.join(self._places)}]"]
        exec(compile("\n    ".join(lines), "<tracejit sizes>", "exec"), namespace := {})  # type: ignore[var-annotated]
        return namespace["evaluate"]
