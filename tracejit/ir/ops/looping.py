"""Loops and branches, whose bodies are closed graphs. Their rules are passes, in `passes/control`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tracejit.ir.graph import BOOL, ArrayType, Graph, Op, Value, current_builder
from tracejit.ir.interpret import interpret

Item = TypeVar("Item")


@dataclass(frozen=True)
class Parameter(Op):
    """While a region is traced, any value of its operand's type. None is left in a finished graph."""

    region: Any = field(repr=False)

    foldable = False

    def infer(self, sample: ArrayType) -> ArrayType:
        return sample

    def evaluate(self, sample: np.ndarray) -> np.ndarray:
        return sample


class Control(Op):
    foldable = False  # the interpreter would take far longer than the program

    def results(self, *operands: Value) -> tuple[Value, ...]:
        return current_builder().add(self, operands)


@dataclass(frozen=True)
class Scan(Control):
    """(*carried, *shared, *sequences) -> (*carried, *stacked).

    `body` has the same form, with one row for each sequence and each stack. With `reverse` the last row goes first.
    Without a `length` there are no rows, and the loop runs for as long as the first carried value is true.
    """

    body: Graph = field(repr=False)
    length: int | None
    carried: int
    shared: int
    reverse: bool = False

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def parts(self, operands: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """Of anything that there is one of for each operand: the carried, the shared and the sequences."""
        middle = self.carried + self.shared
        return [*operands[: self.carried]], [*operands[self.carried : middle]], [*operands[middle:]]

    def stacked(self, row: ArrayType) -> ArrayType:
        assert self.length is not None
        return row.with_shape((self.length, *row.shape))

    def infer(self, *operands: ArrayType) -> list[ArrayType]:
        carried, shared, rows = self.parts([value.type for value in self.body.inputs])
        results = [value.type for value in self.body.outputs]
        assert [*operands] == [*carried, *shared, *map(self.stacked, rows)] and results[: self.carried] == carried
        assert self.length is not None or carried[0] == ((), BOOL)
        return [*carried, *map(self.stacked, results[self.carried :])]

    def evaluate(self, *operands: np.ndarray) -> list[np.ndarray]:
        carried, shared, sequences = self.parts(operands)
        stacks = [np.empty(*self.stacked(value.type)) for value in self.body.outputs[self.carried :]]
        iterations = itertools.count() if self.length is None else range(self.length)[:: -1 if self.reverse else 1]
        for iteration in iterations:
            if self.length is None and not carried[0]:
                break
            results = interpret(self.body, [*carried, *shared, *[sequence[iteration, ...] for sequence in sequences]])
            carried = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :]):
                stack[iteration] = row
        return [*carried, *stacks]


@dataclass(frozen=True)
class Cond(Control):
    """(choice, *operands) -> branches[choice](*operands), where the choice is a boolean scalar."""

    branches: tuple[Graph, Graph] = field(repr=False)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.branches

    def infer(self, choice: ArrayType, *operands: ArrayType) -> list[ArrayType]:
        first, second = ([value.type for value in branch.inputs + branch.outputs] for branch in self.branches)
        assert choice == ((), BOOL) and first == second and first[: len(self.branches[0].inputs)] == [*operands]
        return first[len(operands) :]

    def evaluate(self, choice: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
        return interpret(self.branches[bool(choice)], operands)
