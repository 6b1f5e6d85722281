"""What a computation on the GPU must provide, and the dense operations, each as a library's user would write it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from ml_dtypes import bfloat16

from benchmarks import programs
from benchmarks.programs import (
    TORCH,
    TORCH_COMPILE,
    Arrays,
    MatrixFunction,
    Program,
    TorchForm,
    named,
    normal,
    to_float64,
)

TF32_TOLERANCE = 3e-3
BFLOAT16_TOLERANCE = 2e-2
WITHOUT_JAX = TORCH, TORCH_COMPILE
# A prime, so that the rows of an array all differ.
_PERIOD = 1_000_003

Compile = Callable[[Any], Any]  # torch.compile or the identity


def noise(seed: int, *shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Return normal numbers that repeat after a million or so. Copying them is far quicker than drawing more."""
    return np.resize(normal(seed, min(math.prod(shape), _PERIOD)).astype(dtype), shape)


def widened(arrays: Arrays) -> Arrays:
    return {name: value.astype(np.float64) for name, value in arrays.items()}


def torch_gradients(torch: Any, loss: Callable[..., Any], leaves: list[Any], *others: Any) -> tuple[Any, Any]:
    """Return the gradients of `loss(leaves, *others)`, and what it returns: the loss and anything else."""
    # Only torch.func lets both passes compile as one graph, but autograd is quicker when run eagerly.
    if torch.compiler.is_compiling():
        return torch.func.grad_and_value(loss, has_aux=True)(leaves, *others)
    with torch.enable_grad():
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        results = loss(leaves, *others)
        return torch.autograd.grad(results[0], leaves), results


class GpuProgram(Program):
    """A computation to time on the GPU."""

    # As in tracejit.compile: "fast" allows every engine TF32, in convolutions and matrix products. "default" does not.
    precision: ClassVar[str] = "default"
    state_tolerance: ClassVar[float] = 1e-5
    # Checking this many rows keeps the float64 reference quick. The first and the last are among them.
    checked_rows: ClassVar[int] = 128
    has_images: ClassVar[bool] = True  # whether arrays with four axes are laid out channels-last
    compiles_slowly: ClassVar[bool] = False  # so that each engine starts on it at once, in a process of its own

    def sample(self, array: np.ndarray) -> np.ndarray:
        return array[np.unique(np.linspace(0, len(array) - 1, self.checked_rows, dtype=int))]

    def observed(self, outcome: Arrays) -> Arrays:
        return {name: self.sample(value) for name, value in outcome.items()}

    def tolerance_of(self, name: str) -> float:
        return self.tolerance if name.startswith("result") else self.state_tolerance

    def expected(self) -> Arrays:
        """Return what `observed` makes of one call in float64. By default, rows are independent."""
        state = widened(self.observed(self.state()))
        return named(self.apply(np, state, *(to_float64(self.sample(value)) for value in self.inputs()))) | state

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        """Return the PyTorch form, as a function of the state and the inputs."""
        return partial(self.in_torch, torch)

    def torch_form_on(self, torch: Any, device: str, compile: Compile, state: dict[str, Any]) -> TorchForm:
        """Return the PyTorch form, given the state on the device. By default, all of it is compiled as one graph."""
        return TorchForm(partial(compile(self.torch_function(torch, device)), state), state)


class MemoryBound(MatrixFunction, GpuProgram):
    def inputs(self) -> list[np.ndarray]:
        return [noise(0, self.rows, self.columns)]


class Gelu(programs.Gelu, MemoryBound):
    pass


class Softmax(programs.Softmax, MemoryBound):
    pass


class CrossEntropyGradient(MemoryBound):
    """The gradient of the mean loss of a batch by its logits, with integer labels."""

    peers = WITHOUT_JAX

    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), np.random.default_rng(1).integers(self.columns, size=self.rows)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        import tracejit

        return tracejit.grad(lambda logits, labels: tracejit.nn.softmax_cross_entropy(logits, labels).mean())(*inputs)

    def expected(self) -> Arrays:
        logits, labels = map(self.sample, self.inputs())
        powers = np.exp(logits.astype(np.float64))
        gradient = powers / powers.sum(axis=1, keepdims=True)
        gradient[np.arange(len(labels)), labels] -= 1
        return named(gradient / self.rows)

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        def loss(leaves: list[Any], labels: Any) -> tuple[Any, Any]:
            return torch.nn.functional.cross_entropy(leaves[0], labels), {}

        return lambda _, logits, labels: torch_gradients(torch, loss, [logits], labels)[0][0]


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
        parameters, mean, root = noise(1, 3, self.rows, self.columns)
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

    def inputs(self) -> list[np.ndarray]:
        return [noise(0, self.rows, self.depth, dtype=self.dtype), noise(1, self.depth, self.columns, dtype=self.dtype)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return library.dot(*inputs)  # NumPy's `@` would widen bfloat16

    def in_tracejit(self) -> Callable[..., Any]:
        return lambda _, left, right: np.dot(left, right)

    def expected(self) -> Arrays:
        left, right = self.inputs()
        return {"result": self.sample(left).astype(np.float64) @ right.astype(np.float64)}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        return lambda _, left, right: left @ right


class MatmulTf32(Matmul):
    precision = "fast"
    tolerance = TF32_TOLERANCE


class MatmulBfloat16(Matmul):
    dtype = bfloat16
    tolerance = BFLOAT16_TOLERANCE


class MatmulFloat64(Matmul):
    dtype = np.float64
    tolerance = 1e-13
    peers = WITHOUT_JAX


def jax_conv(jax: Any, x: Any, kernel: Any, stride: int = 1) -> Any:
    padding = [(size // 2, size // 2) for size in kernel.shape[2:]]
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
    )


@dataclass(frozen=True)
class ConvBlock(programs.ConvBlock, GpuProgram):
    tolerance: ClassVar[float] = 3e-5
    checked_rows: ClassVar[int] = 2

    def inputs(self) -> list[np.ndarray]:
        return [noise(0, self.batch, self.channels_in, self.side, self.side, dtype=self.dtype)]

    def weights(self) -> Arrays:
        return {name: value.astype(self.dtype) for name, value in super().weights().items()}

    def expected(self) -> Arrays:
        return {"result": self.reference_for(self.sample(self.inputs()[0]))}

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        module = programs.ConvBlock(**asdict(self)).torch_module().eval()
        module.to(device, getattr(torch, np.dtype(self.dtype).name), memory_format=torch.channels_last)
        return lambda _, x: module(x)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        scale = held["scale"] / np.sqrt(held["variance"] + self.epsilon)
        x = jax_conv(jax, inputs[0], held["kernel"] * scale[:, None, None, None], self.stride)
        return jax.nn.leaky_relu(x + (held["bias"] - held["mean"] * scale), self.slope)


class ConvBlockTf32(ConvBlock):
    """The convolution block in TF32, which PyTorch and JAX use unless they are told not to."""

    precision = "fast"
    tolerance = TF32_TOLERANCE


class ConvBlockBfloat16(ConvBlock):
    dtype = bfloat16
    tolerance = BFLOAT16_TOLERANCE
    peers = WITHOUT_JAX
