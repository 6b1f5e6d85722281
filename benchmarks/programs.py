"""What a timed computation must provide, and the single operations: products, activations, a convolution block.

The engines' libraries are imported where they are used, so that a worker loads only its own engine.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ml_dtypes import bfloat16

Arrays = dict[str, np.ndarray]

NUMPY, TORCH, TORCH_COMPILE, JAX = "numpy", "torch", "torch.compile", "jax.jit"
ONNX_RUNTIME, OPENVINO = "onnxruntime", "openvino"
TRAINING_PEERS = TORCH, TORCH_COMPILE, JAX
INFERENCE_PEERS = *TRAINING_PEERS, ONNX_RUNTIME, OPENVINO
PEERS = NUMPY, *INFERENCE_PEERS
NUMBA = "numba.njit"  # a peer for whole programs and loops only
NUMBA_PARALLEL = "numba.prange"  # and for the loops that are marked for it


class Reference(NamedTuple):
    outcome: Arrays  # what `observed` makes of a call in float64
    operation_count: int | None


class TorchForm(NamedTuple):
    function: Callable[..., Any]  # of the inputs
    state: dict[str, Any]  # the tensors that it updates, under the names of the program's state


def torch_step(torch: Any, loss: Callable[..., Any], optimiser: Any) -> Callable[..., Any]:
    """Return a training step in PyTorch, which takes the inputs of `loss` and returns its value."""

    def step(*inputs: Any) -> Any:
        with torch.enable_grad():
            value = loss(*inputs)
            value.backward()
        optimiser.step()
        optimiser.zero_grad()
        return value.detach()

    return step


def torch_both_ways(torch: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function from the inputs of `forward` and a cotangent to its result and their gradients."""

    def both_ways(*inputs: Any) -> Any:
        with torch.enable_grad():
            leaves = [leaf.detach().requires_grad_() for leaf in inputs[:-1]]
            output = forward(*leaves)
            return output.detach(), *torch.autograd.grad(output, leaves, inputs[-1])

    return both_ways


class Program(ABC):
    """A function of `inputs`, which are passed on every call, and of either fixed `weights` or changing `state`.

    Whichever it has is the `held` argument of its forms. `held[name] += ...` writes in place in NumPy and PyTorch.
    In JAX it rebinds, and the engine returns the dictionary. The result is an array, a tuple of arrays or None.
    """

    # The largest error allowed, as a share of the reference's norm, which by default is its largest magnitude.
    tolerance: ClassVar[float] = 1e-5
    norm: ClassVar[float] = np.inf
    dtype: ClassVar[type | None] = np.float32  # of every array checked; None for the reference's own
    peers: ClassVar[tuple[str, ...]] = PEERS
    reports_memory: ClassVar[bool] = False  # whether its peak is measured, beside PyTorch's

    @abstractmethod
    def inputs(self) -> list[np.ndarray]: ...

    def weights(self) -> Arrays:
        return {}

    def state(self) -> Arrays:
        """Return the arrays that every call updates."""
        return {}

    def stored(self, folder: Path) -> Self:
        """Return the same program, reading from `folder` whatever is too costly for each engine to make."""
        return self

    @abstractmethod
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        """Compute the result in array notation. `library` is `numpy`, `jax.numpy` or `torch`."""

    def in_tracejit(self) -> Callable[..., Any]:
        """Return the function of `held` and the inputs that a user would compile."""
        return partial(self.apply, np)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        """Compute the result in JAX.

        Images are (N, H, W, C) here, which is how JAX spells channels-last, and kernels are (H, W, C, F).
        """
        return self.apply(jax.numpy, held, *inputs)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return self.apply(torch, held, *inputs)

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        """Return the PyTorch form of the program. `compile` is torch.compile or the identity."""
        weights, state = (
            {name: torch.from_numpy(value) for name, value in arrays.items()}
            for arrays in (self.weights(), self.state())
        )
        held = weights | state
        return TorchForm(compile(lambda *inputs: self.in_torch(torch, held, *inputs)), state)

    def onnx_form(self, torch: Any) -> Any:
        """Return the PyTorch module or function that is exported for ONNX Runtime and OpenVINO."""
        return self.torch_form(torch, lambda function: function).function

    def observed(self, outcome: Arrays) -> Arrays:
        """Return what is checked, given the `named` results and the state after one call."""
        return outcome

    def tolerance_of(self, name: str) -> float:
        return self.tolerance

    def reference(self) -> Reference:
        weights, state = (
            {name: to_float64(value) for name, value in arrays.items()} for arrays in (self.weights(), self.state())
        )
        result = self.apply(np, weights | state, *map(to_float64, self.inputs()))
        return Reference(self.observed(named(result) | state), self.operation_count())

    def operation_count(self) -> int | None:
        """Return the floating-point operations of the textbook algorithm, if arithmetic is the bottleneck."""
        return None

    def bytes_moved(self) -> int | None:
        """Return the bytes of the inputs and outputs, if memory is the bottleneck."""
        return None


def named(result: Any) -> dict[str, Any]:
    if isinstance(result, tuple | list):
        return {f"result{position}": value for position, value in enumerate(result)}
    return {} if result is None else {"result": result}


def to_float64(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def to_tensor(torch: Any, array: np.ndarray) -> Any:
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_tensor(torch: Any, tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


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

    passes: ClassVar[int] = 2  # over memory of the matrix's size

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.rows, self.columns).astype(self.dtype, copy=False)]

    def bytes_moved(self) -> int:
        return self.passes * np.dtype(self.dtype).itemsize * self.rows * self.columns

    def in_tracejit(self) -> Callable[..., Any]:
        """Return a plain function, as the peers get.

        Given a method, each call would check this whole class for changes.
        """
        apply: Any = type(self).apply
        return lambda held, *inputs: apply(None, np, held, *inputs)


class Gelu(MatrixFunction):
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (x,) = inputs
        # np.sqrt would give a float64 scalar, which promotes the whole expression; a Python float does not.
        return 0.5 * x * (1.0 + library.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch.nn.functional.gelu(*inputs, approximate="tanh")


class Softmax(MatrixFunction):
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (x,) = inputs
        exponentials = library.exp(x - x.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch.softmax(*inputs, -1)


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
    peers: ClassVar[tuple[str, ...]] = INFERENCE_PEERS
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

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        steps, margins = (self.stride,) * 2, [(self.padding,) * 2] * 2
        x = jax.lax.conv_general_dilated(
            inputs[0], held["kernel"], steps, margins, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        factor = held["scale"] * jax.lax.rsqrt(held["variance"] + self.epsilon)
        return jax.nn.leaky_relu((x - held["mean"]) * factor + held["bias"], self.slope)

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        return TorchForm(compile(self.torch_module().eval().to(memory_format=torch.channels_last)), {})

    def reference(self) -> Reference:
        return Reference(named(self.reference_for(self.inputs()[0])), self.operation_count())

    def reference_for(self, images: np.ndarray) -> np.ndarray:
        """Compute the reference in plain NumPy, because `apply` would check tracejit against itself."""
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
