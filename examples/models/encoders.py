"""The encoders BERT and ViT, in plain NumPy. BERT's arrays are named as in Hugging Face's checkpoints."""

import math

import numpy as np
from scipy.special import erf

from .layers import Array, Arrays, Shape
from .transformer import block, block_count, block_shapes, dense, layer_norm, multi_head_attention, self_attention


def exact_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def bert_shapes(vocabulary: int, positions: int, width: int, layers: int) -> dict[str, Shape]:
    """Return the shape of each array of a BERT. A matrix has a row for each of its outputs."""
    weights: dict[str, Shape] = {"embeddings.LayerNorm": (width,)}
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        weights |= {
            **{f"{layer}.attention.self.{part}": (width, width) for part in ("query", "key", "value")},
            f"{layer}.attention.output.dense": (width, width),
            f"{layer}.attention.output.LayerNorm": (width,),
            f"{layer}.intermediate.dense": (4 * width, width),
            f"{layer}.output.dense": (width, 4 * width),
            f"{layer}.output.LayerNorm": (width,),
        }
    tables = {"word": vocabulary, "position": positions, "token_type": 2}
    found: dict[str, Shape] = {f"embeddings.{kind}_embeddings.weight": (rows, width) for kind, rows in tables.items()}
    for name, shape in weights.items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return found


def bert(weights: Arrays, tokens: Array, mask: Array, heads: int) -> Array:
    """Return the state of each token of a batch of sentences. `mask` is 0 where a sentence is padded."""

    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalised(name: str, x: Array) -> Array:
        return layer_norm(weights, f"{name}.LayerNorm", x, eps=1e-12)

    x = weights["embeddings.word_embeddings.weight"][tokens] + weights["embeddings.token_type_embeddings.weight"][0]
    x = normalised("embeddings", x + weights["embeddings.position_embeddings.weight"][: tokens.shape[1]])
    layers = sum(name.endswith(".query.bias") for name in weights)
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        q, keys, values = (linear(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value"))
        mixed = multi_head_attention(q, keys, values, heads, mask[:, None, None, :] > 0)
        x = normalised(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
        hidden = exact_gelu(linear(f"{layer}.intermediate.dense", x))
        x = normalised(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    return x


def vit_shapes(side: int, patch: int, width: int, layers: int) -> dict[str, Shape]:
    """Return the shape of each array of a vision transformer for square colour pictures."""
    return {
        "patches.weight": (3 * patch * patch, width),
        "patches.bias": (width,),
        "class_token": (1, width),
        "positions": (1 + (side // patch) ** 2, width),
        **block_shapes(width, layers),
    }


def vit(weights: Arrays, pictures: Array, heads: int) -> Array:
    """Return the states of the class token and of each patch, for pictures of shape (batch, 3, height, width)."""
    batch, channels, height, width = pictures.shape
    patch = math.isqrt(len(weights["patches.weight"]) // channels)
    patches = pictures.reshape(batch, channels, height // patch, patch, width // patch, patch)
    x = dense(weights, "patches", patches.transpose(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * patch * patch))
    first = np.broadcast_to(weights["class_token"], (batch, 1, x.shape[-1]))
    x = np.concatenate([first, x], axis=1) + weights["positions"]
    for layer in range(block_count(weights)):
        x = block(weights, f"h.{layer}", x, lambda projected: self_attention(projected, heads), exact_gelu)
    return layer_norm(weights, "ln_f", x)
