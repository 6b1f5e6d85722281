"""Every GPU instruction that the kernels use by name. A move to another compiler starts and ends here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tracejit.codegen.halves import Conversions
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, Vector, call, joined, llvm_type
from tracejit.ir.dtypes import FLOAT16, FLOAT32, is_half

WARP = 32
_WORD = np.dtype(np.int32)
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f"}


def _assembly(builder: ir.IRBuilder, text: str, results: Sequence[np.dtype], *operands: ir.Value) -> list[Vector]:
    """Emit one PTX statement, which stays where it is among the other memory operations."""
    kinds = [llvm_type(dtype) for dtype in results]
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in kinds] + [_CONSTRAINTS[str(o.type)] for o in operands]
    result = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else ir.VoidType()
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    value = builder.asm(signature, text, ",".join([*constraints, "~{memory}"]), operands, side_effect=True)
    values = [builder.extract_value(value, n) for n in range(len(kinds))] if len(kinds) > 1 else [value]
    return [Vector(builder, part, dtype) for part, dtype in zip(values, results)]


def _computed(text: str, dtype: np.dtype, *operands: Vector) -> Vector:
    """Emit one PTX statement on scalars. It has no effects, so the compiler may move, merge or drop it."""
    result, values = llvm_type(dtype), [operand.value for operand in operands]
    constraints = [f"={_CONSTRAINTS[str(result)]}", *[_CONSTRAINTS[str(value.type)] for value in values]]
    signature, first = ir.FunctionType(result, [value.type for value in values]), operands[0]
    return first.like(first.builder.asm(signature, text, ",".join(constraints), values, side_effect=False), dtype)


def _half_name(dtype: np.dtype) -> str:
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
        return joined([_computed("cvt.f32.f16 $0, $1;", FLOAT32, x.shuffle([lane])) for lane in range(x.lanes)])

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        lanes = [x.shuffle([lane]) for lane in range(x.lanes)]
        if self._rounds_pairs:
            text = f"cvt.rn.{_half_name(dtype)}x2.f32 $0, $1, $2;"
            words = [_computed(text, _WORD, high, low) for low, high in zip(lanes[::2], [*lanes[1::2], lanes[-1]])]
            parts = [part.convert(np.uint16) for word in words for part in (word, word >> 16)]
            return joined(parts[: x.lanes]).view(dtype)
        if dtype != FLOAT16:
            return super().narrow(x, dtype)
        return joined([_computed("cvt.rn.f16.f32 $0, $1;", dtype, lane) for lane in lanes])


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
    word = x.view(_WORD) if x.dtype == FLOAT32 else x.convert(_WORD)
    butterfly, result = INT32(3), ir.LiteralStructType([INT32, ir.IntType(1)])
    operands = [INT32(-1), butterfly, word.value, INT32(distance), INT32(WARP - 1)]
    word = word.like(x.builder.extract_value(call(x.builder, "llvm.nvvm.shfl.sync.i32", result, operands), 0))
    return word.view(FLOAT32) if x.dtype == FLOAT32 else word.convert(x.dtype)


def _address(pointer: Pointer, shared: bool) -> ir.Value:
    space, bits = (3, 32) if shared else (1, 64)
    builder = pointer.builder
    return builder.ptrtoint(builder.addrspacecast(pointer.value, ir.IntType(8).as_pointer(space)), ir.IntType(bits))


def copy_async(target: Pointer, source: Pointer, count: int, present: Vector) -> None:
    """Start copying `count` elements to shared memory. Unless `present`, nothing is read and zeros arrive."""
    size = count * source.dtype.itemsize
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    wanted = present.convert(_WORD) * size
    _assembly(source.builder, text, [], _address(target, shared=True), _address(source, shared=False), wanted.value)


def commit_copies(builder: ir.IRBuilder) -> None:
    _assembly(builder, "cp.async.commit_group;", [])


def wait_for_copies(builder: ir.IRBuilder, leaving: int) -> None:
    """Wait until at most `leaving` of this thread's groups of copies are still in flight."""
    _assembly(builder, f"cp.async.wait_group {leaving};", [])


def load_matrices(row: Pointer, transposed: bool = False) -> list[Vector]:
    """Load four matrices of 8 rows of 16 bytes. Thread t names row t % 8 of matrix t // 8.

    Of each matrix it receives word t % 4 of row t // 4, which is the layout that `multiply` takes.
    Only matrices of 16-bit elements can be `transposed` on the way.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return _assembly(row.builder, text, [_WORD] * 4, _address(row, shared=True))


def to_tf32(x: Vector) -> Vector:
    """Return x as TF32, rounded to nearest. The tensor core would truncate, which biases long sums."""
    return _assembly(x.builder, "cvt.rna.tf32.f32 $0, $1;", [_WORD], x.value)[0]


def multiply(dtype: np.dtype, left: Sequence[Vector], right: Sequence[Vector], sums: Sequence[Vector]) -> list[Vector]:
    """Return a warp's 16 x 8 float32 sums, plus the product of fragments of 16 rows and of 8 columns, 32 bytes deep."""
    kind = _half_name(dtype) if is_half(dtype) else "tf32"
    text = (
        f"mma.sync.aligned.m16n8k{32 // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return _assembly(sums[0].builder, text, [FLOAT32] * 4, *[part.value for part in (*left, *right, *sums)])
