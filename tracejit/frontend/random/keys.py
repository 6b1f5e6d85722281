"""Random numbers inside kernels: a key drawn on each call, scrambled with each element's position.

An element's number depends on nothing else, so it is the same on every device, under any tiling, and in a backward
pass that computes it again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.operands import as_value, python_type
from tracejit.frontend.random.draws import captured, draw
from tracejit.frontend.random.generators import global_generator
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Shape, Value

_WORD = np.dtype(np.uint32)


def draw_key(rng: Any) -> np.ndarray:
    return (rng.random(2) * 2.0**32).astype(_WORD)  # five times as quick as `integers`


def _key(rng: Any) -> Value:
    """None stands for NumPy's global state, which `np.random.seed` sets."""
    if rng is not None and not isinstance(rng, np.random.Generator | np.random.RandomState):
        raise TypeError(f"rng must be a Generator, such as np.random.default_rng(0), not {python_type(rng).__name__}.")
    return as_value(draw("key", draw_key, captured(global_generator() if rng is None else rng)), _WORD)


def random_words(rng: Any, shape: Shape) -> Value:
    """Independent, uniform uint32 numbers."""
    key, words = _key(rng), ArrayType(shape, _WORD)
    first, second = (ops.broadcast(ops.reshape(ops.Slice(ops.Section.box([n], [1]))(key), ()), shape) for n in (0, 1))
    if words.size > 1 << 32:
        lap = ops.cast(ops.apply("right_shift", ops.Iota(ArrayType(shape, INT64))(), 32), _WORD)
        second = ops.apply("scramble", lap, first, second)
    return ops.apply("scramble", ops.Iota(words)(), first, second)
