"""VisualBackProp: which pixels a network responds to, from its feature maps alone and without any gradient.

Usage: python examples/visual_backprop.py [--data DIR] [--epochs N] [--output FILE]
"""

from collections.abc import Sequence

import numpy as np
from mnist_data import load_or_exit
from mnist_training import one_of_each, parse_options, train
from models.layers import Array, Arrays, Layers, Model
from pictures import write_grid
from train_mnist import to_input

import tracejit
from tracejit import nn

# (channels, kernel size, stride, padding). No digit belongs to the eleventh class.
LAYERS = [(96, 4, 2, 1), (256, 4, 2, 1), (384, 3, 1, 1), (11, 3, 1, 1)]


def channel_mean(maps: Array) -> Array:
    return maps.mean(axis=1, keepdims=True)


def rescaled(masks: Array) -> Array:
    """Scale each example to run from 0 to 1. A constant one becomes 0."""
    masks = masks - masks.min(axis=(1, 2, 3), keepdims=True)
    return masks / np.maximum(masks.max(axis=(1, 2, 3), keepdims=True), np.finfo(masks.dtype).tiny)


def general_mask(maps: Sequence[Array], windows: Sequence[tuple[int, int]]) -> Array:
    """Return the mask for any chain of convolutions and poolings.

    Layer i turns maps[i] into maps[i + 1] with (stride, padding) i.
    """
    mask = channel_mean(maps[-1])
    for below, (stride, padding) in reversed(list(zip(maps[:-1], windows, strict=True))):
        sides = below.shape[2:]
        kernel = [side + 2 * padding - stride * (count - 1) for side, count in zip(sides, mask.shape[2:])]
        ones = np.ones((1, 1, *kernel), mask.dtype)
        mask = nn.conv_transpose(mask, ones, stride=stride, padding=padding, output_size=sides) * channel_mean(below)
    return rescaled(mask)


def fixed_mask(maps: Sequence[Array]) -> Array:
    """Return the mask for the network of LAYERS.

    It is spread only where a layer halved the maps, and leaves the input out.
    """

    def doubled(mask: Array) -> Array:
        return nn.conv_transpose(mask, np.ones((1, 1, 4, 4), mask.dtype), stride=2, padding=1)

    first, second, third, fourth = (channel_mean(layer) for layer in maps[1:])
    return doubled(doubled(fourth * third * second) * first)


def feature_maps(net: Layers, x: Array) -> list[Array]:
    """Return the input, and then each layer's output."""
    maps = [x]
    for layer in LAYERS:
        maps.append(nn.leaky_relu(net.conv(maps[-1], *layer, bias=True), 0.2))
    return maps


MODEL = Model(lambda net, x: feature_maps(net, x)[-1].mean(axis=(2, 3)), (1, 28, 28))


@tracejit.compile(strict=True)
def masks(parameters: Arrays, x: Array) -> tuple[Array, Array]:
    maps = feature_maps(Layers(parameters, {}), x)
    return general_mask(maps, [(stride, padding) for _, _, stride, padding in LAYERS]), rescaled(fixed_mask(maps))


def main() -> None:
    options = parse_options("Train a classifier on MNIST, and draw what it looks at.", epochs=1, output="masks.png")
    training, held_out = load_or_exit(options.data)
    parameters, _ = train(MODEL, to_input(training.images), training.labels, options.epochs, rate=0.002)
    x = to_input(held_out.images[one_of_each(held_out)])
    write_grid([x, *masks(parameters, x)], options.output)
    print(f"Wrote {options.output}: digits, the general form's masks, the fixed variant's masks")


if __name__ == "__main__":
    main()
