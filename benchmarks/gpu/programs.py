"""The computations that are timed on the GPU, each in the form that a user of each library would write."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks import programs
from benchmarks.programs import Arrays, MatrixFunction, Program, normal

TF32_TOLERANCE = 3e-3


def widened(arrays: Arrays) -> Arrays:
    return {name: value.astype(np.float64) for name, value in arrays.items()}


class GpuProgram(Program):
    """A computation to time on the GPU.

    It may have `weights` or `state`, and either is the `held` argument of its forms.

    `held[name] += ...` writes in place in NumPy and PyTorch. In JAX it rebinds, and the engine returns the dictionary.
    """

    # As in tracejit.compile: "fast" allows every engine TF32, in convolutions and matrix products. "default" does not.
    precision: ClassVar[str] = "default"
    state_tolerance: ClassVar[float] = 1e-5
    # Checking this many rows keeps the float64 reference quick. The first and the last are among them.
    checked_rows: ClassVar[int] = 128

    def state(self) -> Arrays:
        """Return the arrays that every call updates."""
        return {}

    def bytes_moved(self) -> int | None:
        """Return the bytes of the inputs and outputs, if memory is the bottleneck."""
        return None

    def sample(self, array: np.ndarray) -> np.ndarray:
        return array[np.unique(np.linspace(0, len(array) - 1, self.checked_rows, dtype=int))]

    def expected(self) -> Arrays:
        """Return the `sample` of the "result" and of the state after one call. By default, rows are independent."""
        state = widened({name: self.sample(value) for name, value in self.state().items()})
        result = self.apply(np, state, *(self.sample(value).astype(np.float64) for value in self.inputs()))
        return state if result is None else state | {"result": result}

    @abstractmethod
    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        """Return the PyTorch form, as a function of the state and the inputs."""

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        """Compute the result in JAX. Images are (N, H, W, C) here, which is how JAX spells channels-last."""
        return self.apply(jax.numpy, held, *inputs)


class MemoryBound(MatrixFunction, GpuProgram):
    passes: ClassVar[int] = 2

    def bytes_moved(self) -> int:
        return self.passes * 4 * self.rows * self.columns


class Gelu(programs.Gelu, MemoryBound):
    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, x: torch.nn.functional.gelu(x, approximate="tanh")


class Softmax(programs.Softmax, MemoryBound):
    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, x: torch.softmax(x, -1)


class LayerNorm(MemoryBound):
    def weights(self) -> Arrays:
        return {"scale": 1 + 0.2 * normal(1, self.columns), "bias": 0.2 * normal(2, self.columns)}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        centred = inputs[0] - inputs[0].mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        return centred * (1 / library.sqrt(variance + 1e-5)) * weights["scale"] + weights["bias"]

    def expected(self) -> Arrays:
        return {"result": self.apply(np, widened(self.weights()), self.sample(self.inputs()[0]).astype(np.float64))}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        scale, bias = (torch.tensor(value, device=device) for value in self.weights().values())
        return lambda _, x: torch.nn.functional.layer_norm(x, scale.shape, scale, bias)


class Adam(MemoryBound):
    """One step of Adam in place. The input is the gradient. Bias correction is taken to be folded into the rate."""

    passes = 7

    def state(self) -> Arrays:
        parameters, mean, root = normal(1, 3, self.rows, self.columns)
        return {"parameters": parameters, "mean": mean, "variance": root * root + 0.1}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> None:
        (gradient,), state = inputs, weights
        state["mean"] += 0.1 * (gradient - state["mean"])
        state["variance"] += 0.001 * (gradient * gradient - state["variance"])
        state["parameters"] -= 0.01 * state["mean"] / (library.sqrt(state["variance"]) + 1e-8)

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        def update(state: Any, gradient: Any) -> None:
            state["mean"].lerp_(gradient, 0.1)
            state["variance"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)
            state["parameters"].addcdiv_(state["mean"], state["variance"].sqrt().add_(1e-8), value=-0.01)

        return update


class Transpose(MemoryBound):
    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return inputs[0].T.copy()

    def expected(self) -> Arrays:
        return {"result": self.sample(self.inputs()[0].T).astype(np.float64)}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, x: x.T.contiguous()


class ColumnSum(MemoryBound):
    passes = 1

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return inputs[0].sum(axis=0)

    def expected(self) -> Arrays:
        return {"result": self.sample(self.inputs()[0].sum(axis=0, dtype=np.float64))}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, x: x.sum(0)


class Matmul(programs.Matmul, GpuProgram):
    # Libraries add thousands of terms in one chain. TF32 would still be several times beyond this.
    tolerance = 3e-5

    def expected(self) -> Arrays:
        left, right = self.inputs()
        return {"result": self.sample(left).astype(np.float64) @ right.astype(np.float64)}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, left, right: left @ right


class MatmulTf32(Matmul):
    precision = "fast"
    tolerance = TF32_TOLERANCE


def jax_conv(jax: Any, x: Any, kernel: Any, stride: int = 1) -> Any:
    padding = [(size // 2, size // 2) for size in kernel.shape[2:]]
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
    )


@dataclass(frozen=True)
class ConvBlock(programs.ConvBlock, GpuProgram):
    tolerance: ClassVar[float] = 3e-5
    checked_rows: ClassVar[int] = 2

    def expected(self) -> Arrays:
        return {"result": self.reference_for(self.sample(self.inputs()[0]))}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        module = self.torch_module().eval().to(device, memory_format=torch.channels_last)
        return lambda _, x: module(x)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        scale = held["scale"] / np.sqrt(held["variance"] + self.epsilon)
        x = jax_conv(jax, inputs[0], held["kernel"] * scale[:, None, None, None], self.stride)
        return jax.nn.leaky_relu(x + (held["bias"] - held["mean"] * scale), self.slope)


class ConvBlockTf32(ConvBlock):
    """The convolution block in TF32, which PyTorch and JAX use unless they are told not to."""

    precision = "fast"
    tolerance = TF32_TOLERANCE
