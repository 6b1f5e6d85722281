"""Random numbers inside kernels: a key drawn on each call, scrambled with each element's position.

An element's number depends on nothing else, so it is the same on every device, under any tiling, and in a backward
pass that computes it again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.libraries import NO_DRAWS, Tripwire
from tracejit.frontend.operands import as_value, python_type
from tracejit.frontend.trace import current_trace
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Shape, Value

GENERATORS = (np.random.Generator, np.random.RandomState)
_WORD = np.dtype(np.uint32)
_KEY = ArrayType((2,), _WORD)


class CapturedGenerator(Tripwire):
    """The user's generator, which the script reaches by `name`. Traced code can only pass it on."""

    def __init__(self, real: Any, name: str) -> None:
        super().__init__(real, NO_DRAWS)
        object.__setattr__(self, "name", name)


def draw_key(rng: Any) -> np.ndarray:
    """None stands for NumPy's global state, which `np.random.seed` sets."""
    return ((rng or np.random).random(_KEY.shape) * 2.0**32).astype(_KEY.dtype)  # five times as quick as `integers`


def _key(rng: Any) -> Value:
    if rng is None or type(rng) is CapturedGenerator:
        trace = current_trace()
        name = "None" if rng is None else object.__getattribute__(rng, "name")
        return trace.draw(f"{trace.script.constant(draw_key)}({name})", _KEY, (1,))
    if not isinstance(rng, GENERATORS):
        raise TypeError(f"rng must be a Generator, such as np.random.default_rng(0), not {python_type(rng).__name__}.")
    return as_value(draw_key(rng), _WORD)  # it was seeded inside the function, so every call draws the same


def random_words(rng: Any, shape: Shape) -> Value:
    """Independent, uniform uint32 numbers."""
    key, words = _key(rng), ArrayType(shape, _WORD)
    first, second = (ops.broadcast(ops.reshape(ops.Slice(ops.Section.box([n], [1]))(key), ()), shape) for n in (0, 1))
    if words.size > 1 << 32:
        lap = ops.cast(ops.apply("right_shift", ops.Iota(ArrayType(shape, INT64))(), 32), _WORD)
        second = ops.apply("scramble", lap, first, second)
    return ops.apply("scramble", ops.Iota(words)(), first, second)
