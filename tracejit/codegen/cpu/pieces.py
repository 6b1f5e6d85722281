"""Evaluates a long formula in pieces, each a small function that passes its values on through scratch memory.

LLVM's time for one function grows faster than its length. And a step of the loop nest is several registers wide, which
a piece takes in turn: their chains of operations overlap, with the code of only one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, loop
from tracejit.ir.graph import INT64
from tracejit.ir.locality import LONG_FORMULA, cost_of
from tracejit.ir.loops import Apply, Expression, Literal, Position, Step, evaluated, is_masked, walk

_PIECE_COST = 64  # in additions
_BYTE = np.dtype(np.uint8)
_PIECE = ir.FunctionType(ir.VoidType(), [ir.IntType(8).as_pointer(), ir.IntType(64)])  # the rows, and the lanes to do


def _is_operation(expression: Expression) -> bool:
    """Return whether it is a function of its operands' values alone."""
    return type(expression) is Apply and not is_masked(expression) and type(expression.operands[0]) is not Position


class _Leaves:
    """The expressions that a piece does not compute, as a container."""

    def __init__(self, known: Container[Expression]) -> None:
        self._known = known

    def __contains__(self, expression: object) -> bool:
        return not (isinstance(expression, Expression) and _is_operation(expression)) or expression in self._known


class FormulaPieces:
    """The pieces of a kernel's steps. A loop's ragged end calls the same ones as its whole steps."""

    def __init__(self, lanes: int, register: int) -> None:
        self._lanes, self._register = lanes, min(lanes, register)
        self._formulas: dict[tuple[Expression, ...], _PieceFunctions] = {}

    def evaluate(self, scope: CpuScope, step: Step) -> None:
        """Give the scope the values of a step's statements."""
        roots = [x for root in evaluated(step.statements) for x in (root.operands[:2] if is_masked(root) else [root])]
        operations = tuple(walk(roots, _Leaves(scope.values)))
        if len(operations) > LONG_FORMULA:
            if operations not in self._formulas:
                self._formulas[operations] = _PieceFunctions(scope, operations, roots, self._lanes, self._register)
            self._formulas[operations].call(scope)


def _cut(operations: Sequence[Expression]) -> Iterator[list[Expression]]:
    piece: list[Expression] = []
    cost = 0
    for operation in operations:
        if cost >= _PIECE_COST:
            yield piece
            piece, cost = [], 0
        piece.append(operation)
        cost += cost_of([operation])
    yield piece


class _PieceFunctions:
    """The functions that evaluate some operations, and the *rows* of scratch memory that hold a value's lanes."""

    def __init__(
        self, scope: CpuScope, operations: Sequence[Expression], roots: Sequence[Expression], lanes: int, register: int
    ) -> None:
        own, pieces = set(operations), list(_cut(operations))
        self._leaves = [*{x: None for e in operations for x in e.operands if x not in own and type(x) is not Literal}]
        self._results = [root for root in dict.fromkeys(roots) if root in own]
        last_use = {x: number for number, piece in enumerate(pieces) for e in piece for x in e.operands}
        last_use |= dict.fromkeys(self._results, len(pieces))
        row_bytes = lanes * max(e.dtype.itemsize for e in (*operations, *self._leaves))
        self._rows = {leaf: number * row_bytes for number, leaf in enumerate(self._leaves)}
        size, free, dying = len(self._leaves) * row_bytes, list[int](), defaultdict(list)
        for leaf in self._leaves:
            dying[last_use[leaf]].append(self._rows[leaf])
        self._functions = []
        for number, piece in enumerate(pieces):
            for value in (value for value in piece if last_use[value] > number):
                self._rows[value], size = (free.pop(), size) if free else (size, size + row_bytes)
                dying[last_use[value]].append(self._rows[value])
            self._functions.append(self._function(scope, piece, register))
            free += dying.pop(number, ())
        self._start = scope.scratch.size
        scope.scratch.take(_BYTE, size)

    def _row(self, memory: Pointer, value: Expression) -> Pointer:
        return replace(memory + self._rows[value], dtype=value.dtype)

    def _function(self, outer: CpuScope, piece: Sequence[Expression], register: int) -> ir.Function:
        module = outer.builder.module
        function = ir.Function(module, _PIECE, module.get_unique_name("piece"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        memory, count = Pointer(builder, function.args[0], _BYTE), Vector(builder, function.args[1], INT64)
        scope = replace(outer, builder=builder, values={}, counters={}, lanes=register, active=register, live=None)
        with loop(builder, 0, count, register) as lane:
            # One address for each width of element, so that every row lies at a fixed distance from one.
            widths = {x.dtype.itemsize for e in piece for x in (e, *e.operands) if x in self._rows}
            starts = {width: (memory + lane * width).anchored() for width in sorted(widths)}
            for operation in piece:
                for x in operation.operands:
                    if x not in scope.values and x in self._rows:
                        scope.values[x] = self._row(starts[x.dtype.itemsize], x).load(register)
                value = scope.evaluate(operation)
                if operation in self._rows:
                    self._row(starts[operation.dtype.itemsize], operation).store(value.splat(register))
        builder.ret_void()
        return function

    def call(self, scope: CpuScope) -> None:
        memory = (scope.scratch.start + self._start).anchored()
        for leaf in self._leaves:
            self._row(memory, leaf).store(scope.evaluate(leaf).splat(scope.lanes))
        for function in self._functions:
            scope.builder.call(function, [memory.value, scope.number(scope.lanes).value])
        for result in self._results:
            scope.values[result] = self._row(memory, result).load(scope.lanes if scope.axis in result.variables else 1)
