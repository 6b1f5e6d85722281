"""Keeps the values of a very wide formula in a thread's local memory, between its pieces.

They would not fit the registers anyway, and the assembler takes quadratic time to find that out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda.instructions import assembly
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.pieces import PieceLayout, operations_of
from tracejit.codegen.vectors import Vector, on_stack
from tracejit.ir.expressions import Expression
from tracejit.ir.graph import INT64
from tracejit.ir.locality import LONG_FORMULA

_MOST_IN_REGISTERS = 256  # values that are alive at once


def evaluate_all(scope: CudaScope, roots: Sequence[Expression]) -> list[Vector]:
    """Return the values of some expressions."""
    operations = operations_of(roots, scope.values) if scope.lanes == 1 else ()
    if len(operations) > LONG_FORMULA and (layout := PieceLayout(operations, roots)).count > _MOST_IN_REGISTERS:
        _in_pieces(scope, layout)
    return [*map(scope.evaluate, roots)]


def _in_pieces(scope: CudaScope, layout: PieceLayout) -> None:
    builder, width = scope.builder, max(layout.width, 4)
    memory = builder.ptrtoint(on_stack(builder, ir.ArrayType(ir.IntType(8 * width), layout.count)), ir.IntType(64))
    (start,) = assembly(builder, "cvta.to.local.u64 $0, $1;", [INT64], memory)
    for leaf in layout.leaves:
        scope.evaluate(leaf)
    for piece in layout.pieces:
        inside = scope.nested()
        for operation in piece:
            for x in operation.operands:
                if x not in inside.values and x in layout.rows:
                    inside.values[x] = _load(start, layout.rows[x] * width, x.dtype)
            value = inside.evaluate(operation)
            if operation in layout.results:
                scope.values[operation] = value
            elif operation in layout.rows:
                _store(start, layout.rows[operation] * width, value)


def _word(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{max(dtype.itemsize, 4)}")


def _load(start: Vector, offset: int, dtype: np.dtype) -> Vector:
    """Return a row's value. The accesses are assembly, since NVVM would compare each with all the others."""
    word = _word(dtype)
    (bits,) = assembly(start.builder, f"ld.local.b{8 * word.itemsize} $0, [$1+{offset}];", [word], start.value)
    return bits.convert(f"u{dtype.itemsize}").view(dtype) if dtype.kind != "b" else bits.convert(dtype)


def _store(start: Vector, offset: int, value: Vector) -> None:
    word = _word(value.dtype)
    bits = (value if value.dtype.kind == "b" else value.view(f"u{value.dtype.itemsize}")).convert(word)
    assembly(start.builder, f"st.local.b{8 * word.itemsize} [$0+{offset}], $1;", [], start.value, bits.value)
