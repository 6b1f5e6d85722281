"""The operands of a product, and how a GPU multiplies them. The product and the card decide that, never a timing.

Split TF32 writes each float32 as the sum of two TF32 numbers, and adds three of the four products of those parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import FLOAT32, is_half
from tracejit.ir.expressions import Access, Apply, Expression, Rewriter, Role, accesses, literal, select
from tracejit.ir.graph import BOOL
from tracejit.ir.index import Variable, volume
from tracejit.ir.loops import Product
from tracejit.ir.target import CudaTarget

# Operands are multiplied by this before they are split, so that no part of any float32 is subnormal.
SPLIT_SCALE = 2.0**24
WARPGROUP_LINE = 128  # bytes in a line of a tile that wgmma reads

_WORTH_SPLITTING = 1 << 22  # multiply-adds
_SHALLOWEST_SPLIT = 16
_NARROWEST_WARPGROUP = 32
_LONG_RUN = 8


class Arithmetic(Enum):
    FMA = "fused multiply-adds"
    DOUBLE = "float64 on tensor cores"
    SPLIT = "split TF32"
    TF32 = "TF32"
    HALF = "16-bit floats on tensor cores"


def multiplications(product: Product) -> int:
    return volume((*product.batch, *product.rows, product.column, *product.depth))


@choice
def arithmetic(product: Product, target: CudaTarget) -> Arithmetic:
    if target.capability < (8, 0):
        return Arithmetic.FMA
    if is_half(product.left.dtype):
        return Arithmetic.HALF
    if product.left.dtype == FLOAT32 and product.precision == "fast":
        return Arithmetic.TF32
    # Only the tensor cores of data-centre cards have float64, or are over three times as fast as FMA in TF32.
    if target.capability not in ((8, 0), (9, 0), (10, 0)):
        return Arithmetic.FMA
    if product.left.dtype != FLOAT32:
        return Arithmetic.DOUBLE
    if product.precision != "default" or multiplications(product) < _WORTH_SPLITTING:
        return Arithmetic.FMA
    return Arithmetic.SPLIT if volume(product.depth) >= _SHALLOWEST_SPLIT else Arithmetic.FMA


def packs_by_depth(product: Product, target: CudaTarget) -> bool:
    """Return whether packing the right operand prepares it for wgmma.

    That instruction reads TF32 straight from shared memory, and only along the depth.
    """
    in_tf32 = target.warpgroups and arithmetic(product, target) in (Arithmetic.TF32, Arithmetic.SPLIT)
    return in_tf32 and product.column.extent >= _NARROWEST_WARPGROUP


def left_matrix(product: Product) -> Expression:
    """Return the left operand over the product's own variables."""
    return Rewriter(dict(zip(product.left_axes, product.left_index)))(product.left)


def constant_weights(right: Expression, column: Variable, depth: Sequence[Variable]) -> Access | None:
    """Return the largest constant that a right operand reads, if it is a matrix. The rest may be its scales."""
    constants = [read for read in accesses([right]) if read.buffer.role is Role.CONSTANT]
    matrices = [read for read in constants if column in read.variables and not read.variables.isdisjoint(depth)]
    return max((read for read in matrices if not read.offset.lookups()), key=lambda x: x.buffer.type.size, default=None)


@choice
def contiguous_last(variables: Sequence[Variable], *operands: Expression) -> list[Variable]:
    """Return the variables with the contiguous one last.

    The order of a flattened axis is free, so the variable that memory runs along goes innermost.
    """

    def merit(variable: Variable) -> list[bool]:
        strides = [[read.offset.stride(variable) for read in accesses([operand])] for operand in operands]
        return [1 in found and variable.extent >= _LONG_RUN for found in strides]

    return sorted(variables, key=merit) if variables[1:] else [*variables]


def _apply(name: str, *operands: Expression | float) -> Expression:
    return Apply(name, FLOAT32, tuple(literal(x, FLOAT32) if isinstance(x, float) else x for x in operands))


def _is_finite(x: Expression) -> Expression:
    return Apply("less", BOOL, (_apply("absolute", x), literal(float("inf"), FLOAT32)))


def _leading_bits(x: Expression) -> Expression:
    """Return x rounded to TF32's 11 bits by Veltkamp's method, which gives NaN near overflow."""
    shifted = _apply("multiply", x, 2.0**13 + 1)
    return _apply("subtract", shifted, _apply("subtract", shifted, x))


def rounded_to_tf32(x: Expression) -> Expression:
    """Return x with the digits of TF32. A tensor core would truncate it, which biases long sums."""
    return select(_is_finite(high := _leading_bits(x)), high, x)


def split(x: Expression) -> tuple[Expression, Expression]:
    """Return the high and low parts of x * SPLIT_SCALE. Where that is too large, they are NaN and x itself."""
    high = _leading_bits(scaled := _apply("multiply", x, SPLIT_SCALE))
    return high, select(_is_finite(high), _apply("subtract", scaled, high), x)


def rejoined(high: Expression, low: Expression) -> Expression:
    """Return exactly the number that was `split`."""
    return select(_is_finite(high), _apply("multiply", _apply("add", high, low), 1 / SPLIT_SCALE), low)
