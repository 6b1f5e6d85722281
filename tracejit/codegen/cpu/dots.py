"""One step of a register tile: a multiply-add of numbers, or of words that hold two or four narrow ones.

A word has the dtype of the sums, whatever it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tracejit.codegen.cpu.masks import first_lanes, load_masked
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.vectors import StackSlot, Vector, call, constant, fma, intrinsic, known, llvm_type, loop
from tracejit.ir.dtypes import FLOAT32
from tracejit.ir.expressions import Apply, Expression, Read, Rewriter, cast, literal
from tracejit.ir.index import Index, Variable
from tracejit.ir.loops import Kernel

# multiply_add(left, right, total)
MultiplyAdd = Callable[[Vector, Vector, Vector], Vector]

_HALF_BITS = np.dtype(np.uint16)
_WORD_BITS = np.dtype(np.uint32)
_MOST_UNROLLED = 4
_PAIRS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}

# A bfloat16 with the exponent field e is a multiple of 2**(e - 134), and the least normal float32 is 2**-126.
_LEAST_EXPONENTS = 2 * 134 - 126


def as_words(kernel: Kernel) -> tuple[Kernel, Variable | None]:
    """Return a product whose depth counts words, if it has any, and the variable that is left free in its operands."""
    product = kernel.product
    if product is None or not product.in_words:
        return kernel, None
    term = product.depth[-1]
    words = replace(
        product,
        depth=product.depth[:-1],
        left_axes=product.left_axes[:-1],
        left_index=product.left_index[:-1],
        left=Rewriter({product.left_axes[-1]: Index.of(term)})(product.left),
    )
    return replace(kernel, product=words), term


def joined_terms(value: Expression, term: Variable, dtype: np.dtype) -> Expression:
    """Return the word that holds `value` at each `term`, the first in its lowest bits."""
    bits, word = Apply("view", np.dtype(f"u{value.dtype.itemsize}"), (value,)), None
    for number in range(term.extent):
        part = cast(Rewriter({term: Index(number)})(bits), _WORD_BITS)
        shift = literal(8 * value.dtype.itemsize * number, _WORD_BITS)
        word = Apply("bitwise_or", _WORD_BITS, (word, Apply("left_shift", _WORD_BITS, (part, shift)))) if word else part
    assert word is not None
    return Apply("view", dtype, (word,))


def multiply_add(left: Vector, right: Vector, total: Vector) -> Vector:
    return intrinsic("fmuladd", left, right, total) if total.dtype.kind == "f" else left * right + total


def dot_instruction(left: np.dtype, has_vnni: bool) -> MultiplyAdd:
    """Return the instruction for a left operand of this dtype. That for bfloat16 flushes subnormal numbers."""
    if left.itemsize == 1:
        return partial(_accumulating, "avx512.vpdpbusd", left.kind == "i")
    if left.kind != "i":
        return partial(_accumulating, "avx512bf16.dpbf16ps", False)
    return partial(_accumulating, "avx512.vpdpwssd", False) if has_vnni else _pairs_of_shorts


def _accumulating(name: str, is_swapped: bool, left: Vector, right: Vector, total: Vector) -> Vector:
    words = [x.view(np.int32).value for x in ((right, left) if is_swapped else (left, right))]
    return total.like(
        call(total.builder, f"llvm.x86.{name}.{32 * total.lanes}", total.value.type, [total.value, *words])
    )


def _pairs_of_shorts(left: Vector, right: Vector, total: Vector) -> Vector:
    shorts = [total.builder.bitcast(x.value, llvm_type(_HALF_BITS, 2 * x.lanes)) for x in (left, right)]
    return total.like(call(total.builder, f"llvm.x86.{_PAIRS[32 * total.lanes]}", total.value.type, shorts)) + total


def widening_dot(left: Vector, right: Vector, total: Vector) -> Vector:
    """Multiply words of bfloat16 as the dot instruction does, the high halves first, but with subnormal numbers.

    Wherever the instruction is right, the two give the same bits.
    """
    first, second = left.view(_WORD_BITS), right.view(_WORD_BITS)
    total = fma((first & 0xFFFF0000).view(FLOAT32), (second & 0xFFFF0000).view(FLOAT32), total)
    return fma((first << 16).view(FLOAT32), (second << 16).view(FLOAT32), total)


def least_magnitude(scope: CpuScope, words: Read, counts: Mapping[Variable, Vector | int]) -> Vector:
    """Return twice the bits of the least bfloat16 other than zero in some words, less one.

    The loops over the words run for their `counts`, and one of them must be contiguous unless there is one word.
    """
    builder, lanes = scope.builder, scope.target.vector_bytes // _HALF_BITS.itemsize
    along = next((variable for variable in counts if words.offset.is_contiguous(variable)), Variable(1))
    length, least = scope.number(counts.get(along, 1)) * 2, StackSlot(constant(builder, 0xFFFF, _HALF_BITS, lanes))
    with scope.loops({v: count for v, count in counts.items() if v is not along}) as inside:
        start = scope.pointers[words.buffer] + inside.bind(along, 0).first(words.offset)

        def take(bits: Vector) -> None:
            least.set(intrinsic("umin", least.get(), (bits << 1) - 1))

        start, whole = replace(start, dtype=_HALF_BITS), length & -lanes
        if known(whole) in range(_MOST_UNROLLED * lanes + 1):
            for first in range(0, known(whole) or 0, lanes):
                take((start + first).load(lanes))
        else:
            with loop(builder, 0, whole, lanes) as counter:
                take((start + counter).load(lanes))
        with builder.if_then((whole < length).value):
            take(load_masked(start + whole, first_lanes(length - whole, lanes), least.get().constant(0)))
    return least.get().reduced("umin")


def needs_subnormals(left: Vector, right: Vector) -> Vector:
    """Return whether operands of which these are the `least_magnitude` may meet a subnormal number.

    Otherwise every product is a multiple of the least normal number, and so is every sum.
    """
    first, second = ((least.convert(np.int32) + 1) >> 8 for least in (left, right))
    return (intrinsic("smin", first, second) < 1) | (first + second < _LEAST_EXPONENTS)
