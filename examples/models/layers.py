"""The layers that every model is written in, and `Model`, which creates, runs and trains one."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracejit import nn

Array = np.ndarray
Arrays = dict[str, Array]
Shape = tuple[int, ...]
PerAxis = int | tuple[int, int]


class Layers:
    """One pass through a network. Each layer looks its arrays up by name: conv0, conv1, ... unless it is given one.

    In training, batch norm uses the batch's statistics and moves `statistics` towards them, and dropout is on.
    """

    def __init__(
        self, parameters: Arrays, statistics: Arrays, train: bool = False, rng: np.random.Generator | None = None
    ) -> None:
        self.parameters, self.statistics, self.train, self.rng = parameters, statistics, train, rng
        self.counts: Counter[str] = Counter()

    def numbered(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"{kind}{self.counts[kind] - 1}"

    def array(self, arrays: Arrays, name: str, shape: Shape, fill: float | None = None) -> Array:
        """Return a layer's array. `fill` is the value that the array starts from, or None for random weights."""
        if name not in arrays or arrays[name].shape != shape:
            found = f"it has shape {arrays[name].shape}" if name in arrays else "there is none"
            raise ValueError(f"the model needs an array {name!r} of shape {shape}, but {found}.")
        return arrays[name]

    def conv(
        self,
        x: Array,
        channels: int,
        size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | None = None,
        bias: bool = False,
        name: str = "",
    ) -> Array:
        """Apply a convolution. The padding defaults to half of the kernel, on both sides and at any stride."""
        name, kernel = name or self.numbered("conv"), (size, size) if isinstance(size, int) else size
        w = self.array(self.parameters, f"{name}.weight", (channels, x.shape[1], *kernel))
        b = self.array(self.parameters, f"{name}.bias", (channels,), 0) if bias else None
        return nn.conv(x, w, b, stride=stride, padding=(kernel[0] // 2, kernel[1] // 2) if padding is None else padding)

    def dense(self, x: Array, width: int, name: str = "") -> Array:
        name = name or self.numbered("dense")
        w = self.array(self.parameters, f"{name}.weight", (width, x.shape[1]))
        return x @ w.T + self.array(self.parameters, f"{name}.bias", (width,), 0)

    def norm(self, x: Array, per_pixel: bool = False, name: str = "") -> Array:
        """Batch norm, with statistics for each channel or, `per_pixel`, for each pixel of each channel."""
        name, shape = name or self.numbered("norm"), x.shape[1:] if per_pixel else x.shape[1:2]
        scale = self.array(self.parameters, f"{name}.weight", shape, 1)
        bias = self.array(self.parameters, f"{name}.bias", shape, 0)
        mean = self.array(self.statistics, f"{name}.running_mean", shape, 0)
        var = self.array(self.statistics, f"{name}.running_var", shape, 1)
        if self.train:
            return nn.batch_norm_train(x, scale, bias, axes=0 if per_pixel else None, running=(mean, var))[0]
        return nn.batch_norm(x, scale, bias, mean, var)

    def dropout(self, x: Array, ratio: float) -> Array:
        return nn.dropout(x, ratio, rng=self.rng) if self.train and ratio else x


class Creator(Layers):
    """A pass that creates each array as a layer asks for it. An empty batch gives the shapes without any arithmetic."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__({}, {})
        self.generator = np.random.default_rng(seed)

    def array(self, arrays: Arrays, name: str, shape: Shape, fill: float | None = None) -> Array:
        if fill is None:
            arrays[name] = self.generator.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
        else:
            arrays[name] = np.full(shape, fill, np.float32)
        return arrays[name]


def flatten(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def concat(*branches: Array) -> Array:
    return np.concatenate(branches, axis=1)


@dataclass(frozen=True)
class Model:
    """A network with its input size and its loss. `dataclasses.replace` gives it another input size."""

    network: Callable[[Layers, Array], Array]
    input_shape: Shape  # of one example
    classifier: bool = True  # its outputs are logits and its targets class numbers; otherwise the loss is l2

    def initialise(self, seed: int = 0) -> tuple[Arrays, Arrays]:
        """Return float32 parameters and batch norm's running statistics, each in the order of first use."""
        creator = Creator(seed)
        self.network(creator, np.zeros((0, *self.input_shape), np.float32))
        return creator.parameters, creator.statistics

    def random_batch(self, size: int, seed: int = 0) -> tuple[Array, Array]:
        """Return inputs and targets that fit the model."""
        rng = np.random.default_rng(seed)
        shape = self.network(Creator(), np.zeros((0, *self.input_shape), np.float32)).shape[1:]
        x = rng.standard_normal((size, *self.input_shape), np.float32)
        return x, rng.integers(shape[0], size=size) if self.classifier else rng.random((size, *shape), np.float32)

    def forward(
        self,
        parameters: Arrays,
        statistics: Arrays,
        x: Array,
        train: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Array:
        return self.network(Layers(parameters, statistics, train, rng), x)

    def loss(
        self, parameters: Arrays, statistics: Arrays, x: Array, targets: Array, rng: np.random.Generator | None = None
    ) -> Array:
        """The mean training loss of a batch. It updates `statistics` in place."""
        return self.criterion(self.forward(parameters, statistics, x, True, rng), targets)

    def criterion(self, y: Array, targets: Array) -> Array:
        return (nn.softmax_cross_entropy if self.classifier else nn.l2_loss)(y, targets).mean()
