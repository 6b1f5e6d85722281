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
_SHUFFLES = {"idx": 0, "up": 1, "bfly": 3}  # NVVM's numbers for the modes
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


def warp_barrier(builder: ir.IRBuilder) -> None:
    assembly(builder, "bar.warp.sync -1;", [])


def shuffle(x: Vector, mode: str, operand: Vector | int) -> Vector:
    """Return what another thread of the warp holds. The whole warp must take part.

    Its number is `operand` for "idx", this one's minus that for "up", and this one's xor that for "bfly".
    """
    if x.lanes > 1:
        return joined([shuffle(x.shuffle([lane]), mode, operand) for lane in range(x.lanes)])
    number = operand.convert(WORD).value if isinstance(operand, Vector) else INT32(operand)
    result, limit = ir.LiteralStructType([INT32, ir.IntType(1)]), INT32(0 if mode == "up" else WARP - 1)
    moved = []
    for word in to_words(x):
        operands = [INT32(-1), INT32(_SHUFFLES[mode]), word.value, number, limit]
        moved.append(
            word.like(x.builder.extract_value(call(x.builder, "llvm.nvvm.shfl.sync.i32", result, operands), 0))
        )
    return from_words(moved, x.dtype)


def exchange(x: Vector, distance: int) -> Vector:
    """Return what the thread whose number is this one's xor `distance` holds. The whole warp must take part."""
    return shuffle(x, "bfly", distance)


def agreeing(word: Vector, bit: int) -> Vector:
    """Return a mask of the warp's threads whose words have the same `bit` as this one's. All must take part."""
    test = f"and.b32 $0, $1, {1 << bit}; setp.ne.b32 p, $0, 0;"
    text = f"{{ .reg .pred p; {test} vote.sync.ballot.b32 $0, p, -1; @!p not.b32 $0, $0; }}"
    return assembly(word.builder, text, [WORD], word.value)[0]


def count_bits(word: Vector) -> Vector:
    return computed("popc.b32 $0, $1;", WORD, word)


def to_words(x: Vector) -> list[Vector]:
    """Return a scalar as one or two 32-bit words."""
    if x.dtype.itemsize == 8:
        bits = x.view(np.uint64)
        return [bits.convert(WORD), (bits >> 32).convert(WORD)]
    return [x.view(WORD) if x.dtype.itemsize == 4 else x.convert(WORD)]


def from_words(words: Sequence[Vector], dtype: np.dtype) -> Vector:
    if dtype.itemsize == 8:
        low, high = (word.view(np.uint32).convert(np.uint64) for word in words)
        return (low | high << 32).view(dtype)
    return words[0].view(dtype) if dtype.itemsize == 4 else words[0].convert(dtype)
