"""Computes values of a graph that is still growing, on demand, in NumPy.

Nobody knows yet which values will be used again, so the evaluator guesses: it forgets the oldest, and lets an update
overwrite its base. A wrong guess costs a recomputation and is not made again, which keeps the total time linear.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tracejit.errors import Source
from tracejit.ir.graph import Node, Op, Value
from tracejit.ir.interpret import evaluate, evaluating
from tracejit.ir.ops import Scan
from tracejit.ir.sizes import value_of
from tracejit.ir.specialize import specialized

_FIRST_BUDGET = 32 << 20  # in bytes
_ENTRY_BYTES = 300  # what holding any array costs
_OVERWRITTEN_FROM = 32 << 10  # a smaller array is copied sooner than it is kept track of
_MOST_INTERPRETED = 5000  # nodes, which take about as long as compiling a loop

LoopRunner = Callable[[Op, Sequence[np.ndarray]], list[np.ndarray]]


class Evaluator:
    """Computes a growing graph's values in NumPy, on demand.

    `nodes` is the graph so far, in order. `read_input` gives the contents of a value that has no node.
    A long loop is left to `run_loop`.
    """

    def __init__(
        self, nodes: Sequence[Node], read_input: Callable[[Value], np.ndarray], run_loop: LoopRunner | None = None
    ) -> None:
        self._nodes, self._read_input, self._run_loop = nodes, read_input, run_loop
        self._positions: dict[Node, int] = {}
        self._given: dict[Value, np.ndarray] = {}  # never forgotten
        self._arrays: dict[Value, np.ndarray] = {}  # the least recently used first
        self._bytes, self._budget, self._evict_at = 0, _FIRST_BUDGET, _FIRST_BUDGET
        # For each value in memory that an update made, and so may overwrite, all the values in that memory.
        self._sharers: dict[Value, list[Value]] = {}
        self._lost: dict[Value, Source | None] = {}  # to the update on that line, or else to the budget
        self._copying: set[Source] = set()  # the lines whose updates turned out to need their bases

    def give(self, value: Value, array: np.ndarray, keep: bool = True) -> None:
        """Supply the contents of a value. Without `keep` it may be forgotten, and computed from its node."""
        if keep:
            self._arrays.pop(value, None)
            self._sharers.pop(value, None)
            self._given[value] = array
        else:
            self._store(value, array)
            self._make_room(Counter([value]))

    def arrays(self, values: Sequence[Value]) -> list[np.ndarray]:
        """Return the contents of these values. They never change, and the caller must not change them either."""
        nodes = self._missing(values)
        uses = Counter([*values, *[operand for node in nodes for operand in node.inputs]])
        for node in nodes:
            self._compute(node, uses)
            self._make_room(uses)
        return [self._use(value).copy("K") if value in self._sharers else self._use(value) for value in values]

    def _missing(self, values: Iterable[Value]) -> list[Node]:
        """Return the nodes to run, each after its operands."""
        found: dict[Node, None] = {}
        pending, seen = [(value, False) for value in values], set()
        is_short_of_room = overwrites = False
        while pending:
            value, is_ready = pending.pop()
            if (node := value.node) is None:
                if value not in self._given:
                    self._given[value] = self._read_input(value)
            elif is_ready:
                found[node] = None
            elif value not in self._arrays and value not in self._given and node not in seen:
                seen.add(node)
                pending += [(value, True), *[(operand, False) for operand in node.inputs]]
                overwrites = overwrites or _may_overwrite(node)
                if value in self._lost:
                    line = self._lost.pop(value)
                    is_short_of_room = is_short_of_room or line is None
                    self._copying.update([line] if line else [])
        if is_short_of_room:
            self._budget = self._evict_at = 2 * max(self._budget, self._bytes)
        if overwrites:  # in the program's own order, most reads of a base come before its update
            known = len(self._positions)
            self._positions.update((node, number) for number, node in enumerate(self._nodes[known:], known))
            if all(node in self._positions for node in found):
                return sorted(found, key=self._positions.__getitem__)
        return list(found)

    def _use(self, value: Value) -> np.ndarray:
        if (array := self._arrays.pop(value, None)) is None:
            return self._given[value]
        self._arrays[value] = array
        return array

    def _store(self, value: Value, array: np.ndarray) -> None:
        self._arrays[value] = array
        self._bytes += _cost(array)

    def _forget(self, value: Value, cause: Source | None) -> None:
        self._bytes -= _cost(self._arrays.pop(value))
        self._sharers.pop(value, None)
        self._lost[value] = cause

    def _compute(self, node: Node, uses: Counter[Value]) -> None:
        operands = [self._use(operand) for operand in node.inputs]
        for operand in node.inputs:
            uses[operand] -= 1
        if _may_overwrite(node):
            (value,) = node.outputs
            base = operands[0] if self._vacate(node, uses) else operands[0].copy()
            with np.errstate(all="ignore"):
                specialized(node.op).overwrite(base, *operands[1:])  # type: ignore[attr-defined]
            self._store(value, base)
            self._sharers[value] = [value]
            return
        results = evaluate_quickly(self._run_loop, node, operands)
        for value, array in zip(node.outputs, results):
            if value in self._arrays or value in self._given:
                continue
            self._store(value, array)
            for operand, contents in zip(node.inputs, operands):
                if operand in self._sharers and np.may_share_memory(array, contents):
                    self._sharers[value] = self._sharers[operand]
                    self._sharers[value].append(value)
                    break

    def _vacate(self, update: Node, uses: Counter[Value]) -> bool:
        """Clear the base's memory of other values, if that is cheaper than copying the base."""
        base = update.inputs[0]
        if (sharers := self._sharers.get(base)) is None or update.source in self._copying:
            return False
        size = _size(sharers[0])
        present = [value for value in sharers if self._sharers.get(value) is sharers]
        if _size(base) != size or not self._arrays[base].flags.writeable:
            return False
        if any(uses[value] and _size(value) >= size for value in present):
            return False
        for value in dict.fromkeys(present):
            if _size(value) < size:
                self._bytes -= _cost(array := self._arrays[value])
                self._store(value, array.copy("K"))
                del self._sharers[value]
            else:
                self._forget(value, update.source)
        return True

    def _make_room(self, uses: Counter[Value]) -> None:
        if self._bytes > self._evict_at:
            for value in list(self._arrays):
                if self._bytes > self._budget // 2 and not uses[value]:
                    self._forget(value, None)
            self._evict_at = max(self._budget, 2 * self._bytes)


def evaluate_quickly(run_loop: LoopRunner | None, node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a node's results. A long loop is left to `run_loop`."""
    if not (run_loop and node.op.regions) or (steps := _steps(node)) <= _MOST_INTERPRETED:
        return evaluate(node, operands)
    if steps == math.inf and not _has_library_steps(node):  # a `while` may well end soon
        with contextlib.suppress(_TooLong), evaluating(partial(_counting, itertools.count())):
            return evaluate(node, operands)
    return run_loop(specialized(node.op), operands)


class _TooLong(Exception):
    """Raised when a loop has been interpreted for about as long as compiling it would take."""


def _counting(counter: Iterator[int], node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    if next(counter) > _MOST_INTERPRETED or any(x.size > _MOST_INTERPRETED for x in operands):
        raise _TooLong
    return evaluate(node, operands)


def _has_library_steps(node: Node) -> bool:
    """Return whether it has any, and so may draw random numbers, which must not be begun twice."""
    return node.op.is_library or any(_has_library_steps(each) for region in node.op.regions for each in region.nodes)


def _steps(node: Node) -> float:
    """Return how many nodes the interpreter may have to run for this one."""
    inner = sum(_steps(each) for region in node.op.regions for each in region.nodes)
    if not isinstance(node.op, Scan):
        return 1 + inner
    return math.inf if node.op.length is None else value_of(node.op.length) and value_of(node.op.length) * inner


def _cost(array: np.ndarray) -> int:
    """Return what it costs to keep an array.

    A view is charged for what it shows, since it keeps at least that alive. Repeats are free.
    """
    return _ENTRY_BYTES + (array.nbytes if all(array.strides) else 0)


def _size(value: Value) -> int:
    """Return the number of elements on this call, without a guard."""
    return value_of(value.type.size)


def _may_overwrite(node: Node) -> bool:
    if not hasattr(node.op, "overwrite"):
        return False
    return _size(node.inputs[0]) * node.inputs[0].dtype.itemsize >= _OVERWRITTEN_FROM
