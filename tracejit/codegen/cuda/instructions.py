"""Inline PTX, and the instructions for conversions, barriers and shuffles that the kernels use by name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tracejit.codegen.halves import Conversions
from tracejit.codegen.vectors import INT32, Vector, call, joined, llvm_type
from tracejit.ir.dtypes import FLOAT16, FLOAT32

WARP = 32
WORD = np.dtype(np.int32)
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f"}


def assembly(builder: ir.IRBuilder, text: str, results: Sequence[np.dtype], *operands: ir.Value) -> list[Vector]:
    """Emit one PTX statement, which stays where it is among the other memory operations."""
    kinds = [llvm_type(dtype) for dtype in results]
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in kinds] + [_CONSTRAINTS[str(o.type)] for o in operands]
    result = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else ir.VoidType()
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    value = builder.asm(signature, text, ",".join([*constraints, "~{memory}"]), operands, side_effect=True)
    values = [builder.extract_value(value, n) for n in range(len(kinds))] if len(kinds) > 1 else [value]
    return [Vector(builder, part, dtype) for part, dtype in zip(values, results)]


def computed(text: str, dtype: np.dtype, *operands: Vector) -> Vector:
    """Emit one PTX statement on scalars. It has no effects, so the compiler may move, merge or drop it."""
    result, values = llvm_type(dtype), [operand.value for operand in operands]
    constraints = [f"={_CONSTRAINTS[str(result)]}", *[_CONSTRAINTS[str(value.type)] for value in values]]
    signature, first = ir.FunctionType(result, [value.type for value in values]), operands[0]
    return first.like(first.builder.asm(signature, text, ",".join(constraints), values, side_effect=False), dtype)


def half_name(dtype: np.dtype) -> str:
    return "f16" if dtype == FLOAT16 else "bf16"


class DeviceConversions(Conversions):
    """The GPU's conversions of 16-bit floats.

    Every card converts float16. From 8.0 on, one instruction rounds two numbers to either type.
    """

    def __init__(self, capability: tuple[int, int]) -> None:
        self._rounds_pairs = capability >= (8, 0)

    def widen(self, x: Vector) -> Vector:
        if x.dtype != FLOAT16:
            return super().widen(x)
        return joined([computed("cvt.f32.f16 $0, $1;", FLOAT32, x.shuffle([lane])) for lane in range(x.lanes)])

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        lanes = [x.shuffle([lane]) for lane in range(x.lanes)]
        if self._rounds_pairs:
            text = f"cvt.rn.{half_name(dtype)}x2.f32 $0, $1, $2;"
            words = [computed(text, WORD, high, low) for low, high in zip(lanes[::2], [*lanes[1::2], lanes[-1]])]
            parts = [part.convert(np.uint16) for word in words for part in (word, word >> 16)]
            return joined(parts[: x.lanes]).view(dtype)
        if dtype != FLOAT16:
            return super().narrow(x, dtype)
        return joined([computed("cvt.rn.f16.f32 $0, $1;", dtype, lane) for lane in lanes])


def barrier(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.nvvm.barrier0", ir.VoidType(), [])


def exchange(x: Vector, distance: int) -> Vector:
    """Return what the thread whose number is this one's xor `distance` holds. The whole warp must take part."""
    if x.lanes > 1:
        return joined([exchange(x.shuffle([lane]), distance) for lane in range(x.lanes)])
    if x.dtype.itemsize == 8:
        bits = x.view(np.uint64)
        low, high = (exchange(half.convert(np.uint32), distance).convert(np.uint64) for half in (bits, bits >> 32))
        return (low | high << 32).view(x.dtype)
    word = x.view(WORD) if x.dtype == FLOAT32 else x.convert(WORD)
    butterfly, result = INT32(3), ir.LiteralStructType([INT32, ir.IntType(1)])
    operands = [INT32(-1), butterfly, word.value, INT32(distance), INT32(WARP - 1)]
    word = word.like(x.builder.extract_value(call(x.builder, "llvm.nvvm.shfl.sync.i32", result, operands), 0))
    return word.view(FLOAT32) if x.dtype == FLOAT32 else word.convert(x.dtype)
