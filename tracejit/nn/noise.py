"""Operators that draw random numbers. Each call in training takes one key from `rng`, whatever x's size."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects.keys import random_words
from tracejit.frontend.operands import as_array, as_result, as_value
from tracejit.ir import ops
from tracejit.ir.dtypes import working_dtype
from tracejit.nn.arguments import constant, floating, like, operator_function

_BITS = 24  # all that a float32 holds


def _draw(rng: Any, x: Any) -> Any:
    """Return int32 numbers below 2 ** _BITS, which every processor converts to floats in one instruction."""
    words = ops.apply("right_shift", random_words(rng, x.shape), 32 - _BITS)
    return Tracer.holding(ops.cast(words, np.dtype(np.int32)), like(x))


@operator_function
def dropout(x: Any, ratio: Any = 0.5, *, rng: Any = None, train: bool = True) -> Any:
    """Zero each element with probability `ratio`, and divide the rest by 1 - ratio. Outside training it is x."""
    x = floating("x", x)
    if not 0 <= ratio < 1:
        raise ValueError(f"ratio is the probability of dropping, at least 0 and less than 1, but is {ratio}.")
    if not train:
        return as_result(x.read(), like(x))
    kept = _draw(rng, x) >= as_array(ratio * (1 << _BITS)).astype(np.int32)
    y: Any = np.where(kept, x * as_array(1 / (1 - ratio), x.dtype), 0)
    return as_result(y.read(), like(x))


@operator_function
def rrelu(
    x: Any,
    lower: Any = 1 / 8,
    upper: Any = 1 / 3,
    *,
    rng: Any = None,
    r: Any = None,
    train: bool = True,
    return_r: bool = False,
) -> Any:
    """Return x if x >= 0, else r * x.

    In training r is given or uniform in [lower, upper); otherwise it is their mean.
    """
    x = floating("x", x)
    if not 0 <= lower < upper < 1:
        raise ValueError(f"the slopes need 0 <= lower < upper < 1, but lower is {lower} and upper is {upper}.")
    if r is not None:
        r = as_array(r)
        if (r.shape, r.dtype) != (x.shape, x.dtype):
            raise (TypeError if r.shape == x.shape else ValueError)(
                f"r must be {x.dtype} of shape {x.shape}, as x is, but is {r.dtype} of shape {r.shape}."
            )
    if not train:
        r = Tracer.holding(as_value((lower + upper) / 2, x.dtype, x.shape))
    elif r is None:
        wide = working_dtype(x.dtype)
        r = _draw(rng, x).astype(wide) * as_array((upper - lower) / (1 << _BITS), wide) + as_array(lower, wide)
    r = constant(as_array(r, x.dtype))
    y = as_result(np.where(x >= 0, x, r * x).read(), like(x))
    return (y, as_result(r.read(), like(x))) if return_r else y
