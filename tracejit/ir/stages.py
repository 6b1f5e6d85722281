"""Sizes that come from the data, and the stages that a graph with such sizes runs in.

A kernel needs its sizes before it starts. So the graph is cut wherever one is defined, and each stage is a program of
its own. Between two stages the new sizes are read, and the trace's guards on them are tested.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.graph import BOOL, ArrayType, Op
from tracejit.ir.ops.library import Routine
from tracejit.ir.plan import Boundary


class DataSize(NamedTuple):
    """A symbol whose value comes from the data."""

    name: str
    traced: int  # its value on the traced call
    result: int = 0  # if it is an extent of a library step's result: which result, and which axis
    axis: int = 0


@dataclass(frozen=True, eq=False)
class DefineSizes(Op):
    """The test that gives symbols their values: (subject, *outcome) -> whether `guards` hold for them.

    The subject is an integer, which is the one symbol's value. Or it is the flag of a library step, which says that the
    step's results have the expected form, and the symbols are extents of those.

    `outcome` is the count of the tests that have held so far, and then their culprit if they have one. It is empty if
    the previous test is such a definition too. A program stops here if this test or an earlier one has failed, so the
    rest of it sees only True.
    """

    lengths: tuple[DataSize, ...]
    position: int = field(repr=False)  # among the trace's tests
    guards: list[str] = field(repr=False)  # which grows for as long as the function is traced

    foldable, is_library = False, True

    def infer(self, subject: ArrayType, *outcome: ArrayType) -> ArrayType:
        assert not subject.shape
        return ArrayType((), BOOL)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.array(True)


@dataclass(frozen=True, eq=False)
class SetAside(Routine):
    """The routine of a step whose results no plan has room for, since their lengths come from the data.

    Its only result is the flag. It sets all of them aside, for the calling thread to `take` once the stage has ended.
    """

    routine: Routine
    flag: int  # its place among the results
    _kept: threading.local = field(default_factory=threading.local)

    def run(self, *operands: np.ndarray) -> list[Any]:
        results = self.routine.run(*operands)
        self._kept.results = [_dense(np.asarray(x)) for x in results]
        return [results[self.flag]]

    def take(self) -> list[np.ndarray]:
        return vars(self._kept).pop("results")


def _dense(x: np.ndarray) -> np.ndarray:
    """Return a result as a row-major array that shows no operand, whose memory is about to be used again."""
    flags = x.flags
    return x if flags.owndata and flags.c_contiguous and flags.writeable else np.array(x, order="C")


class Definition(NamedTuple):
    """What follows a stage, for one `DefineSizes`. A slot is the number of a value that passes between stages."""

    op: DefineSizes
    operands: tuple[int, ...]  # their slots
    step: SetAside | None
    results: tuple[int, ...]  # the slots of the step's


class Stage(NamedTuple):
    """A part of a graph, whose sizes are all known when it starts. The graph's own inputs have the first slots."""

    boundary: Boundary
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # none for the last stage, which gives the graph's results
    definitions: tuple[Definition, ...]


def all_symbols(boundary: Boundary) -> dict[str, int]:
    """Return the value on the traced call of each symbol that a graph is given or defines."""
    definitions = [node.op for node in boundary.graph.nodes if isinstance(node.op, DefineSizes)]
    return {**boundary.symbols, **{length.name: length.traced for op in definitions for length in op.lengths}}
