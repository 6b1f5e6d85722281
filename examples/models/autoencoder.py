"""An autoencoder whose decoder runs the encoder's convolutions transposed, with the very same weights."""

from tracejit import nn

from .layers import Array, Layers

# (channels, kernel size, stride, padding). A 28x28 digit shrinks to 14x14, 12x12, 5x5 and a code of 32 numbers.
ENCODER = [(16, 6, 2, 2), (32, 3, 1, 0), (64, 4, 2, 0), (32, 5, 1, 0)]


def tied_autoencoder(net: Layers, x: Array) -> Array:
    """Return the reconstruction of x, with values between 0 and 1."""
    sizes = []
    for layer, convolution in enumerate(ENCODER):
        sizes.append(x.shape[2:])
        x = net.norm(net.conv(nn.relu(x) if layer else x, *convolution, name=f"tied{layer}"))
    for layer, (_, _, stride, padding) in reversed(list(enumerate(ENCODER))):
        w = net.parameters[f"tied{layer}.weight"]
        x = nn.conv_transpose(x, w, stride=stride, padding=padding, output_size=sizes[layer])
        x = nn.relu(net.norm(x)) if layer else nn.sigmoid(x)
    return x
