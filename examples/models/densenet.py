"""ReNom's DenseNet-like encoder, and the dense network that goes with it."""

from tracejit import nn

from .layers import Array, Layers, concat, flatten


def dense_encoder(
    net: Layers,
    x: Array,
    blocks: int = 2,
    depth: int = 3,
    growth: int = 12,
    dropout: float = 0,
    keep_vertical: bool = False,
) -> Array:
    """Encode images by a densely connected network. With `keep_vertical` only the width shrinks."""
    stride = (1, 2) if keep_vertical else (2, 2)
    x = net.dropout(net.conv(x, 8, 5, stride, bias=True), dropout)
    x = nn.max_pool(x, 3, stride=1, padding=1)
    for _ in range(blocks):
        for _ in range(depth):
            grown = net.conv(nn.leaky_relu(net.norm(x, per_pixel=True)), growth, 3, bias=True)
            x = concat(x, net.dropout(grown, dropout))
        x = net.dropout(net.conv(x, x.shape[1] // 2, 1, bias=True), dropout)
        x = nn.avg_pool(x, 3, stride=stride, padding=1)
    return flatten(x)


def perceptron(net: Layers, x: Array, widths: tuple[int, ...] = (256, 64, 10)) -> Array:
    for width in widths[:-1]:
        x = nn.leaky_relu(net.dense(x, width))
    return net.dense(x, widths[-1])
