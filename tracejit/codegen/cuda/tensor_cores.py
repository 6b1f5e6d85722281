"""The instructions of tensor cores, and the copies to shared memory that feed them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda.instructions import WORD, assembly, computed, half_name
from tracejit.codegen.lines import define, typed
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector
from tracejit.ir.dtypes import FLOAT32, is_half

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f", "double": "d"}


def _address(pointer: Pointer, shared: bool) -> ir.Value:
    space, bits = (3, 32) if shared else (1, 64)
    builder = pointer.builder
    return builder.ptrtoint(builder.addrspacecast(pointer.value, ir.IntType(8).as_pointer(space)), ir.IntType(bits))


def copy_async(target: Pointer, source: Pointer, count: int, present: Vector) -> None:
    """Start copying `count` elements to shared memory. Unless `present`, nothing is read and zeros arrive."""
    size = count * source.dtype.itemsize
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    wanted = present.convert(WORD) * size
    assembly(source.builder, text, [], _address(target, shared=True), _address(source, shared=False), wanted.value)


def commit_copies(builder: ir.IRBuilder) -> None:
    assembly(builder, "cp.async.commit_group;", [])


def wait_for_copies(builder: ir.IRBuilder, leaving: int) -> None:
    """Wait until at most `leaving` of this thread's groups of copies are still in flight."""
    assembly(builder, f"cp.async.wait_group {leaving};", [])


def load_matrices(row: Pointer, transposed: bool = False) -> list[Vector]:
    """Load four matrices of 8 rows of 16 bytes. Thread t names row t % 8 of matrix t // 8.

    Of each matrix it receives word t % 4 of row t // 4, which is the layout that `multiply` takes.
    Only matrices of 16-bit elements can be `transposed` on the way.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return assembly(row.builder, text, [WORD] * 4, _address(row, shared=True))


def to_tf32(x: Vector, capability: tuple[int, int] = (8, 0)) -> Vector:
    """Return x as TF32, rounded to nearest. The tensor core would truncate, which biases long sums."""
    return computed(f"cvt.{'rn' if capability >= (9, 0) else 'rna'}.tf32.f32 $0, $1;", WORD, x)


def split_tf32(x: Vector) -> tuple[Vector, Vector]:
    """Return the high and low TF32 parts of a float32. If it is not finite, or nearly not, neither is the low part."""
    high = x.view(WORD) + (1 << 12) & -(1 << 13)
    return high, (x - high.view(FLOAT32)).view(WORD)


def _registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(start, start + count)) + "}"


def multiply(dtype: np.dtype, left: Sequence[Vector], right: Sequence[Vector], sums: Sequence[Vector]) -> list[Vector]:
    """Return a warp's 16 x 8 float32 sums, plus the product of fragments of 16 rows and of 8 columns, 32 bytes deep."""
    kind = half_name(dtype) if is_half(dtype) else "tf32"
    return _mma(f"m16n8k{32 // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32", left, right, sums)


def multiply_doubles(
    left: Sequence[Vector], right: Sequence[Vector], sums: Sequence[Vector], capability: tuple[int, int]
) -> list[Vector]:
    """Do as `multiply` does for TF32, in float64. Each term is added by a fused multiply-add."""
    if capability >= (9, 0):
        return _mma("m16n8k8.row.col.f64.f64.f64.f64", left, right, sums)
    halves = [sums[:2], sums[2:]]
    for number, rows in enumerate(left):
        half, step = number % 2, number // 2
        halves[half] = _mma("m8n8k4.row.col.f64.f64.f64.f64", [rows], [right[step]], halves[half])
    return [*halves[0], *halves[1]]


def _mma(form: str, left: Sequence[Vector], right: Sequence[Vector], sums: Sequence[Vector]) -> list[Vector]:
    counts = [len(part) for part in (sums, left, right, sums)]
    operands = ", ".join(_registers(sum(counts[:number]), count) for number, count in enumerate(counts))
    return _statement(f"mma.sync.aligned.{form} {operands};", sums, [*left, *right, *sums], in_place=False)


def _statement(text: str, results: Sequence[Vector], operands: Sequence[Vector], in_place: bool) -> list[Vector]:
    """Emit PTX whose results have the types of `results`. If `in_place`, it updates those registers themselves."""
    builder, tied = results[0].builder, results if in_place else []
    constraints = [f"={_CONSTRAINTS[str(result.value.type)]}" for result in results]
    constraints += [_CONSTRAINTS[str(operand.value.type)] for operand in operands] + [*map(str, range(len(tied)))]
    kind = "{" + ", ".join(str(result.value.type) for result in results) + "}"
    arguments = ", ".join(typed(operand.value) for operand in (*operands, *tied))
    call = f'call {kind} asm sideeffect "{text}", "{",".join(constraints)},~{{memory}}"({arguments})'
    whole = define(builder, ir.VoidType(), call).get_reference()
    return [r.like(define(builder, r.value.type, f"extractvalue {kind} {whole}, {n}")) for n, r in enumerate(results)]


def any_thread(condition: Vector) -> Vector:
    """Return whether the condition holds for any thread of the block. This is a barrier too."""
    text = "{ .reg .pred p; setp.ne.s32 p, $1, 0; bar.red.or.pred p, 0, p; selp.s32 $0, 1, 0, p; }"
    return assembly(condition.builder, text, [WORD], condition.convert(WORD).value)[0].not_equal(0)


# Hopper's warpgroup instructions. Four warps multiply together, while their threads go on.


def publish_shared(builder: ir.IRBuilder) -> None:
    """Make this thread's writes to shared memory visible to wgmma, once a barrier has followed."""
    assembly(builder, "fence.proxy.async.shared::cta;", [])


def descriptor(start: Pointer, panel_bytes: int) -> Vector:
    """Return wgmma's description of a tile with swizzled lines of 128 bytes, in groups of eight.

    `panel_bytes` is the distance to the next 128 bytes of the same line.
    """
    low = (Vector(start.builder, _address(start, shared=True), WORD) >> 4 & 0x3FFF) | (panel_bytes >> 4 << 16)
    return low.convert(np.uint32).convert(np.int64) | (1024 >> 4 << 32 | 1 << 62)


def begin_products(sums: Sequence[Vector]) -> list[Vector]:
    """Hand the sums over to wgmma, after whatever wrote them and its other operands."""
    return _statement("wgmma.fence.sync.aligned;", sums, [], in_place=True)


def start_product(
    dtype: np.dtype,
    left: Sequence[Vector],
    right: Vector,
    sums: Sequence[Vector],
    adds: bool = True,
    transposed: Sequence[bool] = (False, False),
) -> list[Vector]:
    """Start a warpgroup's product of 64 rows, 32 bytes deep. Each warp has 16 rows of sums, laid out as in `multiply`.

    `right` is a descriptor, and `left` is one too or else a fragment. Only tiles of 16-bit floats may be `transposed`,
    which means that their lines run across the depth. Nothing may touch the sums before `await_products`.
    """
    kind, count, described = half_name(dtype) if is_half(dtype) else "tf32", len(sums), len(left) == 1
    operands = [_registers(0, count), f"${count}" if described else _registers(count, 4), f"${count + len(left)}"]
    flags = [adds, 1, 1, *(transposed[not described :] if is_half(dtype) else [])]
    form = f"m64n{2 * count}k{32 // dtype.itemsize}.f32.{kind}.{kind}"
    text = f"wgmma.mma_async.sync.aligned.{form} {', '.join([*operands, *[str(int(flag)) for flag in flags]])};"
    return _statement(text, sums, [*left, right], in_place=True)


def commit_products(builder: ir.IRBuilder) -> None:
    assembly(builder, "wgmma.commit_group.sync.aligned;", [])


def await_products(held: Sequence[Vector], leaving: int) -> list[Vector]:
    """Wait until at most `leaving` groups of products are in flight. No use of the `held` values comes before that."""
    return _statement(f"wgmma.wait_group.sync.aligned {leaving};", held, [], in_place=True)
