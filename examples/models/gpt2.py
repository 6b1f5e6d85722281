"""GPT-2 in plain NumPy, with two kinds of key-value cache. Its arrays are named as in OpenAI's checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .layers import Array, Arrays, Shape

Cache = list[tuple[Array, Array]]  # each layer's keys and values, as (heads, length, width of a head)
Remember = Callable[[int, Array, Array], tuple[Array, Array]]  # from a layer's new keys and values to all of them


def shapes(vocabulary: int, positions: int, width: int, layers: int) -> dict[str, Shape]:
    """Return the shape of each array of a model."""
    weights: dict[str, Shape] = {"ln_f": (width,)}
    for layer in range(layers):
        weights |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    found: dict[str, Shape] = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    for name, shape in weights.items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found


def dense(weights: Arrays, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights: Arrays, name: str, x: Array) -> Array:
    unit = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attention(q: Array, keys: Array, values: Array) -> Array:
    """Let each query see the keys up to its own. The queries are those of the last keys."""
    n, length = q.shape[1], keys.shape[1]
    scores = q @ keys.transpose(0, 2, 1) / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(n, length, length - n, dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True) @ values


def next_logits(weights: Arrays, cache: Cache, tokens: Array, position: int, remember: Remember) -> Array:
    """Return the logits of the token that follows `tokens`, the first of which stands at `position`."""
    n, heads = len(tokens), len(cache[0][0])
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][position : position + n]
    for layer in range(len(cache)):
        projected = dense(weights, f"h.{layer}.attn.c_attn", layer_norm(weights, f"h.{layer}.ln_1", x))
        q, k, v = projected.reshape(n, 3, heads, -1).transpose(1, 2, 0, 3)
        mixed = attention(q, *remember(layer, k, v)).transpose(1, 0, 2).reshape(n, -1)
        x = x + dense(weights, f"h.{layer}.attn.c_proj", mixed)
        hidden = gelu(dense(weights, f"h.{layer}.mlp.c_fc", layer_norm(weights, f"h.{layer}.ln_2", x)))
        x = x + dense(weights, f"h.{layer}.mlp.c_proj", hidden)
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
    layers = sum(name.endswith(".ln_1.bias") for name in weights)
    shape = heads, length, len(weights["ln_f.bias"]) // heads
    return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in range(layers)]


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
