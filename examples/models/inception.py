"""Inception-v4."""

from typing import Any

from tracejit import nn

from .layers import Array, Layers, concat

# A convolution is (channels, kernel), which keeps the size of the maps, or (channels, kernel, stride, padding).
VALID, HALVE = (1, 0), (2, 0)
ROW3, COLUMN3, ROW7, COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)


def chain(net: Layers, x: Array, *convolutions: tuple[Any, ...]) -> Array:
    for convolution in convolutions:
        x = nn.relu(net.norm(net.conv(x, *convolution)))
    return x


def smoothed(x: Array) -> Array:
    return nn.avg_pool(x, 3, stride=1, padding=1)


def halved(x: Array) -> Array:
    return nn.max_pool(x, 3, stride=2)


def stem_1(net: Layers, x: Array) -> Array:
    x = chain(net, x, (32, 3, *HALVE), (32, 3, *VALID), (64, 3))
    return concat(halved(x), chain(net, x, (96, 3, *HALVE)))


def stem_2(net: Layers, x: Array) -> Array:
    return concat(
        chain(net, x, (64, 1), (96, 3, *VALID)),
        chain(net, x, (64, 1), (64, COLUMN7), (64, ROW7), (96, 3, *VALID)),
    )


def stem_3(net: Layers, x: Array) -> Array:
    return concat(halved(x), chain(net, x, (192, 3, *HALVE)))


def block_a(net: Layers, x: Array) -> Array:
    return concat(
        chain(net, x, (96, 1)),
        chain(net, x, (64, 1), (96, 3)),
        chain(net, x, (64, 1), (96, 3), (96, 3)),
        chain(net, smoothed(x), (96, 1)),
    )


def reduction_a(net: Layers, x: Array) -> Array:
    return concat(
        chain(net, x, (384, 3, *HALVE)),
        chain(net, x, (192, 1), (224, 3), (256, 3, *HALVE)),
        halved(x),
    )


def block_b(net: Layers, x: Array) -> Array:
    return concat(
        chain(net, x, (384, 1)),
        chain(net, x, (192, 1), (224, ROW7), (256, COLUMN7)),
        chain(net, x, (192, 1), (192, COLUMN7), (224, ROW7), (224, COLUMN7), (256, ROW7)),
        chain(net, smoothed(x), (128, 1)),
    )


def reduction_b(net: Layers, x: Array) -> Array:
    return concat(
        chain(net, x, (192, 1), (192, 3, *HALVE)),
        chain(net, x, (256, 1), (256, ROW7), (320, COLUMN7), (320, 3, *HALVE)),
        halved(x),
    )


def block_c(net: Layers, x: Array) -> Array:
    def forked(x: Array, *kernels: tuple[int, int]) -> list[Array]:
        return [chain(net, x, (256, kernel)) for kernel in kernels]

    return concat(
        chain(net, x, (256, 1)),
        *forked(chain(net, x, (384, 1)), ROW3, COLUMN3),
        *forked(chain(net, x, (384, 1), (448, ROW3), (512, COLUMN3)), COLUMN3, ROW3),
        chain(net, smoothed(x), (256, 1)),
    )


def inception_v4(net: Layers, x: Array, classes: int = 1000, repeats: tuple[int, int, int] = (4, 7, 3)) -> Array:
    a, b, c = repeats
    for block in [stem_1, stem_2, stem_3, *[block_a] * a, reduction_a, *[block_b] * b, reduction_b, *[block_c] * c]:
        x = block(net, x)
    return net.dense(net.dropout(x.mean(axis=(2, 3)), 0.2), classes)
