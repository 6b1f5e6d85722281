"""The parts that transformers share, in plain NumPy. Each layer looks its arrays up by name."""

import math
from collections.abc import Callable

import numpy as np

from .layers import Array, Arrays, Shape


def dense(weights: Arrays, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights: Arrays, name: str, x: Array, eps: float = 1e-5) -> Array:
    unit = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + eps)
    return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attention(q: Array, keys: Array, values: Array, seen: Array | None = None) -> Array:
    """Mix the values by how well each key matches each query. `seen` says which keys a query may look at."""
    scores = q @ keys.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if seen is not None:
        scores = np.where(seen, scores, -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True) @ values


def multi_head_attention(q: Array, keys: Array, values: Array, heads: int, seen: Array | None = None) -> Array:
    """Apply attention to each of `heads` equal parts of the width. The arrays are (batch, length, width)."""
    q_parts, key_parts, value_parts = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, keys, values))
    return attention(q_parts, key_parts, value_parts, seen).swapaxes(1, 2).reshape(q.shape)


def self_attention(projected: Array, heads: int, seen: Array | None = None) -> Array:
    """Apply multi-head attention to queries, keys and values that lie side by side."""
    q, keys, values = np.split(projected, 3, axis=-1)
    return multi_head_attention(q, keys, values, heads, seen)


def block(
    weights: Arrays, name: str, x: Array, attend: Callable[[Array], Array], activation: Callable[[Array], Array] = gelu
) -> Array:
    """Add attention and then a perceptron to `x`, with a layer norm before each.

    `attend` is given the queries, keys and values side by side.
    """
    projected = dense(weights, f"{name}.attn.c_attn", layer_norm(weights, f"{name}.ln_1", x))
    x = x + dense(weights, f"{name}.attn.c_proj", attend(projected))
    hidden = activation(dense(weights, f"{name}.mlp.c_fc", layer_norm(weights, f"{name}.ln_2", x)))
    return x + dense(weights, f"{name}.mlp.c_proj", hidden)


def block_shapes(width: int, layers: int) -> dict[str, Shape]:
    """Return the shapes of the arrays of the blocks h.0, h.1, ... and of the layer norm ln_f that follows them."""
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
    found: dict[str, Shape] = {}
    for name, shape in weights.items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found


def block_count(weights: Arrays) -> int:
    return sum(name.endswith(".ln_1.bias") for name in weights)
