"""The transformers of `examples/models`, written again on the peers' own operators. They share no code with them.

Each is written once, over `Operators` that spell it in PyTorch or in JAX.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Operators(NamedTuple):
    linear: Function  # of x, a matrix with a row for each output, and a bias or None
    layer_norm: Function  # of x, the scale, the bias and epsilon
    gelu: Function  # of x, and whether to approximate it
    attention: Function  # of (batch, length, width) queries, keys and values, the heads, `causal` and a padding `mask`
    thirds: Function  # of the last axis
    embed: Function  # of a table and tokens
    patches: Function  # of pictures, a matrix and a bias
    prepend: Function  # of one token's state and a batch
    cross_entropy: Function  # the mean over rows


def torch_operators(torch: Any) -> Operators:
    functional = torch.nn.functional

    def attention(q: Any, k: Any, v: Any, heads: int, causal: bool = False, mask: Any = None) -> Any:
        batch, length, width = map(int, q.shape)
        parts = [x.view(batch, length, heads, width // heads).transpose(1, 2) for x in (q, k, v)]
        seen = None if mask is None else mask[:, None, None, :] > 0
        mixed = functional.scaled_dot_product_attention(*parts, seen, is_causal=causal)
        return mixed.transpose(1, 2).reshape(batch, length, width)

    def patches(pictures: Any, matrix: Any, bias: Any) -> Any:
        side = math.isqrt(int(matrix.shape[0]) // 3)
        return functional.conv2d(pictures, matrix.T.reshape(-1, 3, side, side), bias, side).flatten(2).transpose(1, 2)

    return Operators(
        functional.linear,
        lambda x, scale, bias, eps: functional.layer_norm(x, [int(x.shape[-1])], scale, bias, eps),
        lambda x, approximate: functional.gelu(x, approximate="tanh" if approximate else "none"),
        attention,
        lambda x: x.split(int(x.shape[-1]) // 3, dim=-1),
        lambda table, tokens: functional.embedding(tokens, table),
        patches,
        lambda token, x: torch.cat([token.expand(int(x.shape[0]), 1, -1), x], dim=1),
        functional.cross_entropy,
    )


def onnx_operators(torch: Any) -> Operators:
    """Return PyTorch's operators, with an attention that is exported as the fastest of ONNX Runtime's fused ones.

    The exporter's own is separate products and a softmax, which ONNX Runtime does not fuse. OpenVINO fuses either.
    """
    operators = torch_operators(torch)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, q: Any, *others: Any) -> Any:
            return q.clone()  # the export needs only the shape

        @staticmethod
        def symbolic(graph: Any, q: Any, k: Any, v: Any, heads: int, causal: bool, mask: Any) -> Any:
            absent = graph.op("prim::Constant")
            absent.setType(torch.OptionalType.ofTensor())
            if causal:
                batch, length, _ = q.type().sizes()
                ends = [graph.op("Constant", value_t=torch.tensor(x).int()) for x in ([length - 1] * batch, length)]
                counts = {"num_heads_i": heads, "kv_num_heads_i": heads, "outputs": 3}
                mixed, *_ = graph.op("com.microsoft::GroupQueryAttention", q, k, v, absent, absent, *ends, **counts)
            else:
                masks = [] if mask is None else [absent, mask]
                mixed = graph.op("com.microsoft::MultiHeadAttention", q, k, v, *masks, num_heads_i=heads)
            return mixed.setType(q.type())

    def attention(q: Any, k: Any, v: Any, heads: int, causal: bool = False, mask: Any = None) -> Any:
        return Fused.apply(q, k, v, heads, causal, None if mask is None else mask.int())

    return operators._replace(attention=attention)


def jax_operators(jax: Any) -> Operators:
    from benchmarks import jax_nn

    def attention(q: Any, k: Any, v: Any, heads: int, causal: bool = False, mask: Any = None) -> Any:
        parts = [x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v)]
        seen = None if mask is None else mask[:, None, None, :] > 0
        return jax.nn.dot_product_attention(*parts, mask=seen, is_causal=causal).reshape(q.shape)

    def patches(pictures: Any, matrix: Any, bias: Any) -> Any:
        side, (batch, height, width, _) = math.isqrt(len(matrix) // 3), pictures.shape
        cut = pictures.reshape(batch, height // side, side, width // side, side, 3).transpose(0, 1, 3, 5, 2, 4)
        return cut.reshape(batch, -1, len(matrix)) @ matrix + bias

    return Operators(
        lambda x, matrix, bias: x @ matrix.T if bias is None else x @ matrix.T + bias,
        lambda x, scale, bias, eps: jax.nn.standardize(x, epsilon=eps) * scale + bias,
        jax.nn.gelu,
        attention,
        lambda x: jax.numpy.split(x, 3, axis=-1),
        lambda table, tokens: table[tokens],
        patches,
        lambda token, x: jax.numpy.concatenate([jax.numpy.tile(token, (len(x), 1, 1)), x], axis=1),
        lambda logits, labels: jax_nn.softmax_cross_entropy(logits, labels).mean(),
    )


def _pair(weights: Any, name: str) -> tuple[Any, Any]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _blocks(ops: Operators, weights: Any, x: Any, heads: int, is_gpt: bool) -> Any:
    """Apply blocks that normalise before each half, and the last layer norm."""

    def dense(name: str, x: Any) -> Any:
        matrix, bias = _pair(weights, name)
        return ops.linear(x, matrix.T, bias)

    def norm(name: str, x: Any) -> Any:
        return ops.layer_norm(x, *_pair(weights, name), 1e-5)

    for layer in range(sum(name.endswith("c_fc.bias") for name in weights)):
        q, k, v = ops.thirds(dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)))
        x = x + dense(f"h.{layer}.attn.c_proj", ops.attention(q, k, v, heads, causal=is_gpt))
        hidden = ops.gelu(dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x)), is_gpt)
        x = x + dense(f"h.{layer}.mlp.c_proj", hidden)
    return norm("ln_f", x)


def gpt_loss(ops: Operators, weights: Any, tokens: Any, targets: Any, heads: int) -> Any:
    x = ops.embed(weights["wte.weight"], tokens) + weights["wpe.weight"][: tokens.shape[1]]
    logits = ops.linear(_blocks(ops, weights, x, heads, is_gpt=True), weights["wte.weight"], None)
    return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))


def vit(ops: Operators, weights: Any, pictures: Any, heads: int) -> Any:
    x = ops.prepend(weights["class_token"], ops.patches(pictures, *_pair(weights, "patches")))
    return _blocks(ops, weights, x + weights["positions"], heads, is_gpt=False)


def bert(ops: Operators, weights: Any, tokens: Any, mask: Any, heads: int) -> Any:
    def dense(name: str, x: Any) -> Any:
        return ops.linear(x, *_pair(weights, name))

    def norm(name: str, x: Any) -> Any:
        return ops.layer_norm(x, *_pair(weights, f"{name}.LayerNorm"), 1e-12)

    words, positions, types = (
        weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
    )
    x = norm("embeddings", ops.embed(words, tokens) + (positions[: int(tokens.shape[1])] + types[0]))
    for number in range(sum(name.endswith("key.bias") for name in weights)):
        layer = f"encoder.layer.{number}"
        q, k, v = (dense(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value"))
        mixed = dense(f"{layer}.attention.output.dense", ops.attention(q, k, v, heads, mask=mask))
        x = norm(f"{layer}.attention.output", mixed + x)
        hidden = ops.gelu(dense(f"{layer}.intermediate.dense", x), False)
        x = norm(f"{layer}.output", dense(f"{layer}.output.dense", hidden) + x)
    return x
