"""Neural-network operators on arrays laid out (N, C, *spatial). Each also works outside `compile`."""

from tracejit.nn.activations import (
    gelu,
    leaky_relu,
    log_softmax,
    power_law,
    rectified_sigmoid,
    relu,
    sigmoid,
    silu,
    softmax,
)
from tracejit.nn.attending import attention
from tracejit.nn.convolution import conv, conv_transpose
from tracejit.nn.losses import binary_cross_entropy, cross_entropy, l1_loss, l2_loss, softmax_cross_entropy
from tracejit.nn.matching import border_rectification, patch_correlation, pixel_norm
from tracejit.nn.noise import dropout, rrelu
from tracejit.nn.normalization import batch_norm, batch_norm_train, group_norm, layer_norm, rms_norm, spectral_norm
from tracejit.nn.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from tracejit.nn.resizing import resize
from tracejit.nn.shapes import one_hot, reorg, reshape
from tracejit.nn.sparse import sparse_conv

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "binary_cross_entropy",
    "border_rectification",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "l1_loss",
    "l2_loss",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "one_hot",
    "patch_correlation",
    "pixel_norm",
    "power_law",
    "rectified_sigmoid",
    "relu",
    "reorg",
    "reshape",
    "resize",
    "rms_norm",
    "rrelu",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "sparse_conv",
    "spectral_norm",
]
