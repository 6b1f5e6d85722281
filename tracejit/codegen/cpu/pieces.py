"""Evaluates a long formula in pieces, each a small function that passes its values on through scratch memory.

LLVM's time for one function grows faster than its length. And a step of the loop nest is several registers wide, which
a piece takes in turn: their chains of operations overlap, with the code of only one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pieces import PieceLayout, operations_of
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, loop
from tracejit.ir.expressions import Expression, is_masked
from tracejit.ir.graph import INT64
from tracejit.ir.locality import LONG_FORMULA
from tracejit.ir.loops import Step, evaluated

_BYTE = np.dtype(np.uint8)
_PIECE = ir.FunctionType(ir.VoidType(), [ir.IntType(8).as_pointer(), ir.IntType(64)])  # the rows, and the lanes to do


class FormulaPieces:
    """The pieces of a kernel's steps. A loop's ragged end calls the same ones as its whole steps."""

    def __init__(self, lanes: int, register: int) -> None:
        self._lanes, self._register = lanes, min(lanes, register)
        self._formulas: dict[tuple[Expression, ...], _PieceFunctions] = {}

    def evaluate(self, scope: CpuScope, step: Step) -> None:
        """Give the scope the values of a step's statements."""
        roots = [x for root in evaluated(step.statements) for x in (root.operands[:2] if is_masked(root) else [root])]
        operations = operations_of(roots, scope.values)
        if len(operations) > LONG_FORMULA:
            if operations not in self._formulas:
                self._formulas[operations] = _PieceFunctions(
                    scope, PieceLayout(operations, roots), self._lanes, self._register
                )
            self._formulas[operations].call(scope)


class _PieceFunctions:
    """The functions that evaluate some pieces, on rows of scratch memory that each hold a value's lanes."""

    def __init__(self, scope: CpuScope, layout: PieceLayout, lanes: int, register: int) -> None:
        self._leaves, self._results = layout.leaves, layout.results
        self._operations = [operation for piece in layout.pieces for operation in piece]
        self._rows = {value: row * lanes * layout.width for value, row in layout.rows.items()}  # in bytes
        self._functions = [self._function(scope, piece, register) for piece in layout.pieces]
        self._start = scope.scratch.size
        scope.scratch.take(_BYTE, layout.count * lanes * layout.width)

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
        varying = set[Expression]()  # from lane to lane, as a finished reduction does without having any variable
        for leaf in self._leaves:
            self._row(memory, leaf).store((value := scope.evaluate(leaf)).splat(scope.lanes))
            if value.lanes > 1:
                varying.add(leaf)
        for operation in self._operations:
            if not varying.isdisjoint(operation.operands):
                varying.add(operation)
        for function in self._functions:
            scope.builder.call(function, [memory.value, scope.number(scope.lanes).value])
        for result in self._results:
            scope.values[result] = self._row(memory, result).load(scope.lanes if result in varying else 1)
