"""Neural-network operators on arrays laid out (N, C, *spatial). Each also works outside `compile`."""

from tracejit.nn.activations import leaky_relu, log_softmax, relu, sigmoid, softmax
from tracejit.nn.convolution import conv
from tracejit.nn.losses import softmax_cross_entropy
from tracejit.nn.normalization import batch_norm, batch_norm_train
from tracejit.nn.pooling import avg_pool, max_pool

__all__ = [
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "conv",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
]
