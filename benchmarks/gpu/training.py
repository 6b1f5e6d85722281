"""Whole training steps: the forward pass, the backward pass and Nesterov momentum, with integer labels."""

import importlib
import itertools
import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.gpu.programs import TF32_TOLERANCE, GpuProgram, jax_conv, torch_gradients, widened
from benchmarks.programs import Arrays, normal

# The examples are scripts that import their neighbours, not a package.
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
demo = importlib.import_module("train_mnist")

RATE = 0.01
MOMENTUM = 0.9
CLASSES = 10
EPSILON = 1e-5


def parameters_of(state: Any) -> Any:
    return {name: value for name, value in state.items() if f"velocity_{name}" in state}


def with_velocities(parameters: Arrays) -> Arrays:
    """Add a velocity for each parameter.

    They start at zero, so after one step they are the gradients, which the check then sees undiluted.
    """
    return parameters | {f"velocity_{name}": np.zeros_like(value) for name, value in parameters.items()}


def update(state: Any, gradients: Any, measured: Any) -> None:
    for name, gradient in gradients.items():
        state[f"velocity_{name}"] *= MOMENTUM
        state[f"velocity_{name}"] += gradient
        state[name] -= RATE * (gradient + MOMENTUM * state[f"velocity_{name}"])
    for name in measured:
        state[name] += 0.1 * (measured[name] - state[name])


@dataclass(frozen=True)
class TrainingStep(GpuProgram):
    """One training step of a network.

    Each library's network returns the logits, and the batch statistics that it measured.
    """

    batch: int
    example_shape: ClassVar[tuple[int, ...]]

    @abstractmethod
    def network(self, parameters: Any, x: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def torch_network(self, torch: Any, parameters: Any, x: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def jax_network(self, jax: Any, parameters: Any, x: Any) -> tuple[Any, Any]: ...

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.batch, *self.example_shape), np.random.default_rng(1).integers(CLASSES, size=self.batch)]

    def sample(self, array: np.ndarray) -> np.ndarray:
        return array

    def expected(self) -> Arrays:
        """Return the expected outcome of one step.

        The gradients are tracejit's own, interpreted in float64. The peers' agreement with them checks that.
        """
        state, (x, labels) = widened(self.state()), self.inputs()
        loss = self.apply(np, state, x.astype(np.float64), labels)
        return state | {"result": np.asarray(loss)}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        import tracejit

        def loss(parameters: Any, x: Any, labels: Any) -> tuple[Any, Any]:
            logits, measured = self.network(parameters, x)
            return tracejit.nn.softmax_cross_entropy(logits, labels).mean(), measured

        (value, measured), gradients = tracejit.value_and_grad(loss, has_aux=True)(parameters_of(weights), *inputs)
        update(weights, gradients, measured)
        return value

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        def loss(parameters: Any, x: Any, labels: Any) -> tuple[Any, Any]:
            logits, measured = self.jax_network(jax, parameters, x)
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(axis=1).mean(), measured

        (value, measured), gradients = jax.value_and_grad(loss, has_aux=True)(parameters_of(held), *inputs)
        update(held, gradients, measured)
        return value

    def torch_function(self, torch: Any, device: str) -> Callable[..., Any]:
        names = list(parameters_of(self.state()))

        def loss(parameters: list[Any], x: Any, labels: Any) -> tuple[Any, Any]:
            logits, measured = self.torch_network(torch, dict(zip(names, parameters)), x)
            return torch.nn.functional.cross_entropy(logits, labels), measured

        def step(state: Any, x: Any, labels: Any) -> Any:
            parameters, velocities = [state[name] for name in names], [state[f"velocity_{name}"] for name in names]
            gradients, (value, measured) = torch_gradients(torch, loss, parameters, x, labels)
            # These are the calls that torch.optim.SGD makes.
            torch._foreach_mul_(velocities, MOMENTUM)
            torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(parameters, torch._foreach_add(gradients, velocities, alpha=MOMENTUM), alpha=-RATE)
            for name in measured:
                state[name].lerp_(measured[name], 0.1)
            return value.detach()

        return step


@dataclass(frozen=True)
class Mlp(TrainingStep):
    hidden: tuple[int, ...]

    example_shape = (784,)
    # One relu input that rounds across zero changes a whole term of a gradient.
    state_tolerance = 5e-2

    def state(self) -> Arrays:
        parameters = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise([*self.example_shape, *self.hidden, CLASSES])):
            parameters[f"weights{layer}"] = normal(2 + layer, inputs, outputs) / inputs**0.5
            parameters[f"bias{layer}"] = 0.1 * normal(20 + layer, outputs)
        return with_velocities(parameters)

    def _layers(self, parameters: Any, x: Any, relu: Callable[..., Any], affine: Any = None) -> tuple[Any, Any]:
        for layer in range(len(self.hidden) + 1):
            x, weights, bias = relu(x) if layer else x, parameters[f"weights{layer}"], parameters[f"bias{layer}"]
            x = affine(bias, x, weights) if affine else x @ weights + bias
        return x, {}

    def network(self, parameters: Any, x: Any) -> tuple[Any, Any]:
        from tracejit import nn

        return self._layers(parameters, x, nn.relu)

    def torch_network(self, torch: Any, parameters: Any, x: Any) -> tuple[Any, Any]:
        return self._layers(parameters, x, torch.relu, torch.addmm)

    def jax_network(self, jax: Any, parameters: Any, x: Any) -> tuple[Any, Any]:
        return self._layers(parameters, x, jax.nn.relu)


class DemoNetwork(TrainingStep):
    example_shape = (1, 28, 28)
    precision = "fast"
    tolerance = TF32_TOLERANCE
    # TF32 changes the winner of some pooling windows, and each moves a whole term of a gradient.
    state_tolerance = 0.25

    def state(self) -> Arrays:
        parameters, _, running = demo.initialise(np.random.default_rng(2))
        # The demo's zeros would make every other gradient zero.
        parameters["output"] = 0.05 * normal(3, *parameters["output"].shape)
        return with_velocities(parameters) | running

    def network(self, parameters: Any, x: Any) -> tuple[Any, Any]:
        return demo.network(parameters, x)

    def torch_network(self, torch: Any, parameters: Any, x: Any) -> tuple[Any, Any]:
        functional, measured = torch.nn.functional, {}
        for layer in range(len(parameters) // 3):
            kernel, scale, bias = (parameters[f"{name}{layer}"] for name in ("weights", "scale", "bias"))
            x = functional.conv2d(x, kernel, padding=kernel.shape[-1] // 2)
            # torch.func forbids the update in place that functional.batch_norm makes.
            x, mean, inverse_deviation = torch.native_batch_norm(x, scale, bias, None, None, True, 0.0, EPSILON)
            measured[f"mean{layer}"] = mean.detach()
            measured[f"variance{layer}"] = inverse_deviation.detach() ** -2 - EPSILON
            x = functional.max_pool2d(functional.leaky_relu(x, 0.1), 2)
        return x.flatten(1) @ parameters["output"], measured

    def jax_network(self, jax: Any, parameters: Any, x: Any) -> tuple[Any, Any]:
        measured: dict[str, Any] = {}
        window = (1, 2, 2, 1)
        for layer in range(len(parameters) // 3):
            kernel, scale, bias = (parameters[f"{name}{layer}"] for name in ("weights", "scale", "bias"))
            x = jax_conv(jax, x, kernel)
            mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
            measured |= {f"mean{layer}": mean, f"variance{layer}": variance}
            x = jax.nn.leaky_relu((x - mean) * (jax.lax.rsqrt(variance + EPSILON) * scale) + bias, 0.1)
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ parameters["output"], measured
