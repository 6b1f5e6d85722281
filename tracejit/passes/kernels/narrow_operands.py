"""Finds the products whose operands are narrower than their sums, and groups their terms for a CPU's dot instructions.

Such an instruction takes a *word* of 32 bits in each lane, which holds two or four neighbouring terms of the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracejit.ir.dtypes import FLOAT32, is_half
from tracejit.ir.expressions import Apply, Expression, Literal, Rewriter, literal, select, walk, within
from tracejit.ir.index import Index, Variable, ceil_divide
from tracejit.ir.loops import Kernel, Product
from tracejit.ir.sizes import exact_quotient, maximum
from tracejit.ir.target import CpuTarget

_WORD_BYTES = 4


def in_half(operands: Sequence[Expression]) -> Sequence[Expression]:
    """Return the operands as 16-bit floats, if that is all they hold. NumPy itself widens bfloat16 before a matmul."""
    if operands[0].dtype == FLOAT32:
        for dtype in dict.fromkeys(e.dtype for e in walk(operands) if is_half(e.dtype)):
            left, right = (_narrowed(operand, dtype) for operand in operands)
            if left and right:
                return [left, right]
    return operands


def _narrowed(x: Expression, dtype: np.dtype) -> Expression | None:
    """Return the same numbers in `dtype`, or None if it might not hold them."""
    match x:
        case Apply(name="cast", operands=(operand,)) if operand.dtype == dtype:
            return operand
        case Apply(name="where", operands=(condition, *choices)):
            chosen, otherwise = (_narrowed(choice, dtype) for choice in choices)
            return select(condition, chosen, otherwise) if chosen and otherwise else None
        case Literal(number=number):
            with np.errstate(all="ignore"):
                narrow = literal(number, dtype)
            return narrow if float(narrow.number) == float(number) else None
    return None


def in_words(kernel: Kernel, target: CpuTarget) -> Kernel:
    """Return a product with one loop of its depth cut into words, if the processor has an instruction for them.

    The last word is filled up with zeros in both operands.
    """
    product = kernel.product
    assert product is not None
    left, right = in_half([product.left, product.right])
    if not target.has_dot(left.dtype) or _suits_winograd(product):
        return kernel
    terms, whole = _WORD_BYTES // left.dtype.itemsize, _loop_to_cut(product)
    word, term = Variable(ceil_divide(whole.extent, terms)), Variable(terms)
    position = Index.of(word) * terms + Index.of(term)
    dynamic_bounds, ends = dict(kernel.dynamic_bounds), []
    if exact_quotient(whole.extent, terms) is None:
        ends.append(within(position, whole.extent))
    if limit := dynamic_bounds.pop(whole, None):
        ends.append(within(limit - position - 1, maximum(limit.high, 1)))
        dynamic_bounds[word] = (limit + terms - 1) // terms

    # The left operand's axis along that loop gives way to one for each variable that moves it.
    axes = dict(zip(product.left_axes, product.left_index))
    kept = {axis: index for axis, index in axes.items() if whole not in index.variables}
    opened = {axis: index for axis, index in axes.items() if axis not in kept}
    left, right = (Rewriter({whole: position})(x) for x in (Rewriter(opened)(left), right))
    for end in ends:
        left, right = (select(end, x, literal(0, x.dtype)) for x in (left, right))
    loops = [*product.batch, *product.rows, *product.depth, word]
    twins = {v: Variable(v.extent) for v in loops if v is word or v in left.variables} | {term: Variable(terms)}
    left_index = kept | {twin: Index.of(variable) for variable, twin in twins.items()}
    product = replace(
        product,
        depth=(*[word if variable is whole else variable for variable in product.depth], term),
        left_axes=tuple(left_index),
        left_index=tuple(left_index.values()),
        left=Rewriter({variable: Index.of(twin) for variable, twin in twins.items()})(left),
        right=right,
        in_words=True,
    )
    return replace(kernel, product=product, dynamic_bounds=dynamic_bounds)


def _suits_winograd(product: Product) -> bool:
    """Return whether a window slides by one over floats, where Winograd's method saves more than words would."""
    if product.left.dtype != FLOAT32 or product.precision == "highest":
        return False
    moving = [[v for v in index.variables if index.stride(v) in (1, -1)] for index in product.left_index]
    return any(set(each) & set(product.rows) and set(each) & set(product.depth) for each in moving)


def _loop_to_cut(product: Product) -> Variable:
    """Return the last loop of the depth that slides no window, or else the last. It fixes the order of the sum."""
    windows = [index.variables for index in product.left_index if not index.variables.isdisjoint(product.rows)]
    plain = [variable for variable in product.depth if not any(variable in window for window in windows)]
    return (plain or product.depth)[-1]
