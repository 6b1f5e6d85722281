"""Darknet-19 and YOLOv2, which share a trunk."""

from tracejit import nn

from .layers import Array, Layers, concat

# Each stage's convolutions, as (channels, kernel size). Max pooling halves the maps between stages.
STAGES = [
    [(32, 3)],
    [(64, 3)],
    [(128, 3), (64, 1), (128, 3)],
    [(256, 3), (128, 1), (256, 3)],
    [(512, 3), (256, 1), (512, 3), (256, 1), (512, 3)],
    [(1024, 3), (512, 1), (1024, 3), (512, 1), (1024, 3)],
]


def unit(net: Layers, x: Array, channels: int, size: int) -> Array:
    return nn.leaky_relu(net.norm(net.conv(x, channels, size, bias=True)), 0.1)


def trunk(net: Layers, x: Array) -> list[Array]:
    """Return each stage's output."""
    outputs: list[Array] = []
    for stage in STAGES:
        x = nn.max_pool(x, 2) if outputs else x
        for channels, size in stage:
            x = unit(net, x, channels, size)
        outputs.append(x)
    return outputs


def darknet19(net: Layers, x: Array, classes: int = 1000) -> Array:
    return net.conv(trunk(net, x)[-1], classes, 1, bias=True).mean(axis=(2, 3))


def yolov2(net: Layers, x: Array, classes: int = 20, boxes: int = 5) -> Array:
    """Return four coordinates, a confidence and the class scores for each box of each 32x32 cell."""
    if x.shape[2] % 32 or x.shape[3] % 32:
        raise ValueError(f"YOLOv2 needs sides that are multiples of 32, but x has shape {x.shape}. Resize or pad it.")
    *_, fine, coarse = trunk(net, x)
    coarse = unit(net, unit(net, coarse, 1024, 3), 1024, 3)
    joined = unit(net, concat(nn.reorg(fine), coarse), 1024, 3)
    return net.conv(joined, boxes * (5 + classes), 1, bias=True)
