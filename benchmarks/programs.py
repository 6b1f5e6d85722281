"""The computations that are timed, each with its seeded inputs and a float64 reference.

Libraries other than NumPy are imported where they are used, so that a worker loads only its own engine.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

Arrays = dict[str, np.ndarray]


class Program(ABC):
    """A float32 function of `inputs`, which are passed on every call, and of fixed `weights`."""

    # The largest error allowed, as a share of the reference's largest magnitude.
    tolerance: ClassVar[float] = 1e-5

    @abstractmethod
    def inputs(self) -> list[np.ndarray]: ...

    def weights(self) -> Arrays:
        return {}

    @abstractmethod
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        """The computation as a tracejit user writes it. `library` is `numpy` or `jax.numpy`."""

    def reference(self) -> np.ndarray:
        weights = {name: value.astype(np.float64) for name, value in self.weights().items()}
        return self.apply(np, weights, *(value.astype(np.float64) for value in self.inputs()))

    def operation_count(self) -> int | None:
        """Floating-point operations of the textbook algorithm, where arithmetic is the bottleneck."""
        return None

    def torch_module(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no PyTorch form")

    def onnx_nodes(self) -> list[Any]:
        """Nodes that compute "output" from "input0", "input1", ... and the weights, by name."""
        raise NotImplementedError(f"{type(self).__name__} has no ONNX form")


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Matmul(Program):
    rows: int
    depth: int
    columns: int

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.rows, self.depth), normal(1, self.depth, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        left, right = inputs
        return left @ right

    def operation_count(self) -> int:
        return 2 * self.rows * self.depth * self.columns


@dataclass(frozen=True)
class MatrixFunction(Program):
    rows: int
    columns: int

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.rows, self.columns)]


class Gelu(MatrixFunction):
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (x,) = inputs
        # np.sqrt would give a float64 scalar, which promotes the whole expression; a Python float does not.
        return 0.5 * x * (1.0 + library.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Softmax(MatrixFunction):
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (x,) = inputs
        exponentials = library.exp(x - x.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class ConvBlock(Program):
    """Convolution, inference batch norm and leaky_relu on square NCHW images, padded by half the kernel."""

    size: int
    channels_in: int
    channels_out: int
    side: int
    batch: int = 1
    stride: int = 1

    # Winograd convolution, which engines may choose, rounds several times worse than the direct sum.
    tolerance: ClassVar[float] = 1e-4
    slope: ClassVar[float] = 0.1
    epsilon: ClassVar[float] = 1e-5

    @property
    def padding(self) -> int:
        return self.size // 2

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.batch, self.channels_in, self.side, self.side)]

    def weights(self) -> Arrays:
        kernel = normal(1, self.channels_out, self.channels_in, self.size, self.size)
        scale, bias, mean, log_variance = 0.2 * normal(2, 4, self.channels_out)
        return {
            "kernel": kernel / math.sqrt(kernel[0].size),
            "scale": 1 + scale,
            "bias": bias,
            "mean": mean,
            "variance": np.exp(log_variance),
        }

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        from tracejit import nn

        x = nn.conv(inputs[0], weights["kernel"], stride=self.stride, padding=self.padding)
        x = nn.batch_norm(x, weights["scale"], weights["bias"], weights["mean"], weights["variance"], eps=self.epsilon)
        return nn.leaky_relu(x, self.slope)

    def reference(self) -> np.ndarray:
        return self.reference_for(self.inputs()[0])

    def reference_for(self, images: np.ndarray) -> np.ndarray:
        """Plain NumPy, because `apply` would check tracejit against itself."""
        weights = {name: value.astype(np.float64) for name, value in self.weights().items()}
        margin = (self.padding, self.padding)
        padded = np.pad(images.astype(np.float64), [(0, 0), (0, 0), margin, margin])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (self.size, self.size), axis=(2, 3))
        x = np.tensordot(windows[:, :, :: self.stride, :: self.stride], weights["kernel"], ([1, 4, 5], [1, 2, 3]))
        x = (x - weights["mean"]) / np.sqrt(weights["variance"] + self.epsilon)
        x = x * weights["scale"] + weights["bias"]
        return np.where(x > 0, x, self.slope * x).transpose(0, 3, 1, 2)

    def operation_count(self) -> int:
        side_out = (self.side + 2 * self.padding - self.size) // self.stride + 1
        return 2 * self.batch * side_out**2 * self.channels_out * self.channels_in * self.size**2

    def torch_module(self) -> Any:
        import torch

        conv = torch.nn.Conv2d(self.channels_in, self.channels_out, self.size, self.stride, self.padding, bias=False)
        norm = torch.nn.BatchNorm2d(self.channels_out, eps=self.epsilon)
        tensors = {
            "kernel": conv.weight,
            "scale": norm.weight,
            "bias": norm.bias,
            "mean": norm.running_mean,
            "variance": norm.running_var,
        }
        for name, value in self.weights().items():
            tensors[name].data.copy_(torch.from_numpy(value))
        return torch.nn.Sequential(conv, norm, torch.nn.LeakyReLU(self.slope))

    def onnx_nodes(self) -> list[Any]:
        from onnx.helper import make_node

        geometry = {"kernel_shape": [self.size] * 2, "strides": [self.stride] * 2, "pads": [self.padding] * 4}
        norm_inputs = ["convolved", "scale", "bias", "mean", "variance"]
        return [
            make_node("Conv", ["input0", "kernel"], ["convolved"], **geometry),
            make_node("BatchNormalization", norm_inputs, ["normalised"], epsilon=self.epsilon),
            make_node("LeakyRelu", ["normalised"], ["output"], alpha=self.slope),
        ]
