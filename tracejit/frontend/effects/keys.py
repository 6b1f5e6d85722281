"""Random numbers inside kernels: a key drawn on each call, scrambled with each element's position.

An element's number depends on nothing else, so it is the same on every device, under any tiling, and in a backward
pass that computes it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.frontend.core.regions import Region
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.effects.draws import CapturedGenerator, captured, draw, name_of
from tracejit.frontend.library.generators import global_generator
from tracejit.frontend.operands import as_value, python_type
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Shape, Value

_WORD = np.dtype(np.uint32)


def draw_key(rng: Any, shape: int | Shape = 2) -> np.ndarray:
    return (rng.random(shape) * 2.0**32).astype(_WORD)  # five times as quick as `integers`


class RegionWithKeys(Region):
    """A region that has a random key for each example of a `vmap`.

    A key is one more parameter, and all are drawn afterwards, in the order that a loop would have.
    """

    def __init__(self, name: str, body: Sequence[Any]) -> None:
        super().__init__(name, body=body)
        self.requests: list[tuple[CapturedGenerator, int]] = []

    def keys(self, size: int) -> list[Value]:
        """Return the keys for `size` examples. Call it once the `with` block has ended."""
        generators = {name_of(generator): generator for generator, _ in self.requests}
        found: dict[int, Value] = {}
        for name, generator in generators.items():
            counts = {n: count for n, (other, count) in enumerate(self.requests) if name_of(other) == name}
            total, start = sum(counts.values()), 0
            block = ops.reshape(_keys(generator, size * total), (size, total, 2))
            for n, count in counts.items():
                found[n], start = ops.Slice(ops.Section.along(block.shape, 1, start, count))(block), start + count
        return [found[n] for n in sorted(found)]


def _keys(generator: CapturedGenerator, count: int) -> Value:
    # A generator that traced code has made may be made anew for each example.
    if isinstance(region := current_trace().region, RegionWithKeys) and generator._name is not None:
        region.requests.append((generator, count))
        return region.parameter(ops.full(0, ArrayType((count, 2), _WORD)))
    return as_value(draw("key", draw_key, generator, (count, 2)), _WORD)


def _key(rng: Any) -> Value:
    """Return a key drawn from `rng`.

    None stands for NumPy's global state, which `np.random.seed` sets.
    """
    if rng is not None and not isinstance(rng, np.random.Generator | np.random.RandomState):
        raise TypeError(f"rng must be a Generator, such as np.random.default_rng(0), not {python_type(rng).__name__}.")
    return ops.reshape(_keys(captured(global_generator() if rng is None else rng), 1), (2,))


def random_words(rng: Any, shape: Shape) -> Value:
    """Return independent, uniform uint32 numbers."""
    key, words = _key(rng), ArrayType(shape, _WORD)
    first, second = (ops.broadcast(ops.reshape(ops.Slice(ops.Section.box([n], [1]))(key), ()), shape) for n in (0, 1))
    if words.size > 1 << 32:
        lap = ops.cast(ops.apply("right_shift", ops.Iota(ArrayType(shape, INT64))(), 32), _WORD)
        second = ops.apply("scramble", lap, first, second)
    return ops.apply("scramble", ops.Iota(words)(), first, second)
