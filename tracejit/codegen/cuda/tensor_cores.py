"""The instructions of tensor cores, and the copies to shared memory that feed them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda.instructions import WORD, assembly, half_name
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector
from tracejit.ir.dtypes import FLOAT32, is_half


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


def to_tf32(x: Vector) -> Vector:
    """Return x as TF32, rounded to nearest. The tensor core would truncate, which biases long sums."""
    return assembly(x.builder, "cvt.rna.tf32.f32 $0, $1;", [WORD], x.value)[0]


def multiply(dtype: np.dtype, left: Sequence[Vector], right: Sequence[Vector], sums: Sequence[Vector]) -> list[Vector]:
    """Return a warp's 16 x 8 float32 sums, plus the product of fragments of 16 rows and of 8 columns, 32 bytes deep."""
    kind = half_name(dtype) if is_half(dtype) else "tf32"
    text = (
        f"mma.sync.aligned.m16n8k{32 // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return assembly(sums[0].builder, text, [FLOAT32] * 4, *[part.value for part in (*left, *right, *sums)])
