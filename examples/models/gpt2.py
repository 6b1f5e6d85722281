"""GPT-2 in plain NumPy: its loss, and two kinds of key-value cache. Its arrays are named as in OpenAI's files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .layers import Array, Arrays, Shape
from .transformer import attention, block, block_count, block_shapes, layer_norm, self_attention

Cache = list[tuple[Array, Array]]  # each layer's keys and values, as (heads, length, width of a head)
Remember = Callable[[int, Array, Array], tuple[Array, Array]]  # from a layer's new keys and values to all of them


def shapes(vocabulary: int, positions: int, width: int, layers: int) -> dict[str, Shape]:
    """Return the shape of each array of a model."""
    return {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width), **block_shapes(width, layers)}


def all_logits(weights: Arrays, tokens: Array, heads: int) -> Array:
    """Return the logits of what follows each token, for a batch of sequences."""
    length = tokens.shape[1]
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    attend = partial(self_attention, heads=heads, seen=np.tri(length, dtype=bool))
    for layer in range(block_count(weights)):
        x = block(weights, f"h.{layer}", x, attend)
    return layer_norm(weights, "ln_f", x) @ weights["wte.weight"].T


def loss(weights: Arrays, tokens: Array, targets: Array, heads: int) -> Array:
    """Return the mean cross-entropy of `targets`, which are the tokens that do follow."""
    logits = all_logits(weights, tokens, heads)
    logits = logits - logits.max(axis=-1, keepdims=True)
    chosen = np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return np.mean(np.log(np.exp(logits).sum(axis=-1)) - chosen)


def next_logits(weights: Arrays, cache: Cache, tokens: Array, position: int, remember: Remember) -> Array:
    """Return the logits of the token that follows `tokens`, the first of which stands at `position`."""
    n, heads = len(tokens), len(cache[0][0])

    def attend(layer: int, projected: Array) -> Array:
        q, k, v = projected.reshape(n, 3, heads, -1).transpose(1, 2, 0, 3)
        keys, values = remember(layer, k, v)
        length = keys.shape[1]  # the queries are those of the last keys
        return attention(q, keys, values, np.tri(n, length, length - n, dtype=bool)).transpose(1, 0, 2).reshape(n, -1)

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][position : position + n]
    for layer in range(len(cache)):
        x = block(weights, f"h.{layer}", x, partial(attend, layer))
    return weights["wte.weight"] @ layer_norm(weights, "ln_f", x[-1])


def concatenating_step(weights: Arrays, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
    """Return the next token's logits, and a new cache that is longer by `tokens`."""
    longer: Cache = []

    def remember(layer: int, k: Array, v: Array) -> tuple[Array, Array]:
        keys, values = cache[layer]
        longer.append((np.concatenate([keys, k], axis=1), np.concatenate([values, v], axis=1)))
        return longer[-1]

    return next_logits(weights, cache, tokens, cache[0][0].shape[1], remember), longer


def preallocated_step(weights: Arrays, cache: Cache, tokens: Array, position: int) -> Array:
    """Return the next token's logits, and write the keys and values of `tokens` into the cache at `position`."""
    end = position + len(tokens)

    def remember(layer: int, k: Array, v: Array) -> tuple[Array, Array]:
        keys, values = cache[layer]
        keys[:, position:end], values[:, position:end] = k, v
        return keys[:, :end], values[:, :end]

    return next_logits(weights, cache, tokens, position, remember)


STEPS: dict[str, Callable[..., Any]] = {"concatenated": concatenating_step, "preallocated": preallocated_step}


def new_cache(weights: Arrays, heads: int, length: int) -> Cache:
    shape = heads, length, len(weights["ln_f.bias"]) // heads
    return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in range(block_count(weights))]


def continuation(
    step: Callable[..., Any],
    kind: str,
    weights: Arrays,
    heads: int,
    prompt: Sequence[int],
    count: int,
    choose: Callable[[Array], Any] = np.argmax,
) -> Iterator[int]:
    """Yield the `count` tokens that follow a prompt. `step` is `STEPS[kind]`, compiled or not."""
    cache = new_cache(weights, heads, 0 if kind == "concatenated" else len(prompt) + count)
    tokens, position = np.array(prompt), 0
    for _ in range(count):
        if kind == "concatenated":
            logits, cache = step(weights, cache, tokens)
        else:
            logits = step(weights, cache, tokens, position)
        position += len(tokens)
        tokens = np.array([choose(logits)])
        yield int(tokens[0])
