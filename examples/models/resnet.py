"""Residual networks. Their arrays are named as in torchvision and timm, so those checkpoints load unchanged."""

from tracejit import nn

from .layers import Array, Layers

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}  # by depth


def block(net: Layers, x: Array, width: int, stride: int, bottleneck: bool, name: str) -> Array:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    y = x
    for number, convolution in enumerate(convolutions, 1):
        y = net.conv(nn.relu(y) if number > 1 else y, *convolution, name=f"{name}.conv{number}")
        y = net.norm(y, name=f"{name}.bn{number}")
    if stride > 1 or x.shape[1] != y.shape[1]:
        x = net.norm(net.conv(x, y.shape[1], 1, stride, name=f"{name}.downsample.0"), name=f"{name}.downsample.1")
    return nn.relu(x + y)


def trunk(net: Layers, x: Array, depth: int, width: int, padded: bool) -> Array:
    """Return the last stage's maps. `width` is the stem's number of channels, which doubles from stage to stage."""
    x = net.conv(x, width, 7, stride=2, padding=3 if padded else 0, name="conv1")
    x = nn.max_pool(nn.relu(net.norm(x, name="bn1")), 3, stride=2, padding=1 if padded else 0)
    for stage, count in enumerate(BLOCKS[depth]):
        for index in range(count):
            stride = 2 if stage > 0 and index == 0 else 1
            x = block(net, x, width * 2**stage, stride, bottleneck=depth >= 50, name=f"layer{stage + 1}.{index}")
    return x


def tinyflow_resnet(net: Layers, x: Array, depth: int, classes: int = 6, width: int = 64) -> Array:
    """TinyFlow's ResNet for 230x230 inputs, with no padding in the stem and a hidden layer in the head."""
    features = trunk(net, x, depth, width, padded=False).mean(axis=(2, 3))
    return net.dense(net.dropout(nn.relu(net.dense(features, 50)), 0.5), classes)


def imagenet_resnet(net: Layers, x: Array, depth: int, classes: int = 1000, width: int = 64) -> Array:
    """The ResNet that pretrained weights come in, for 224x224 inputs."""
    return net.dense(trunk(net, x, depth, width, padded=True).mean(axis=(2, 3)), classes, name="fc")
