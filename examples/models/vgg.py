"""VGG16 with batch norm."""

from tracejit import nn

from .layers import Array, Layers, flatten

STAGES = [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]  # channels, and the number of convolutions


def vgg16(net: Layers, x: Array, classes: int = 10, width: int = 4096) -> Array:
    """Return probabilities. Training needs a batch of several, or the dense layers' batch norm erases its input."""
    for channels, count in STAGES:
        for _ in range(count):
            x = nn.relu(net.norm(net.conv(x, channels, 3)))
        x = nn.max_pool(x, 2)
    x = flatten(x)
    for _ in range(2):
        x = net.dropout(nn.relu(net.norm(net.dense(x, width))), 0.5)
    return nn.softmax(net.dense(x, classes))
