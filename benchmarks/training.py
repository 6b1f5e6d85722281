"""A training step, which is the forward pass, the backward pass and SGD with momentum, and the MNIST MLP's."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.fusion import WITHOUT_ONNX
from benchmarks.programs import Arrays, Program, TorchForm, normal, torch_step

RATE = 0.01
MOMENTUM = 0.9
VELOCITY = "velocity."
CHECKED_ELEMENTS = 4096  # of each array

Tensors = dict[str, Any]


def split(state: Any) -> tuple[Any, Any, Any]:
    """Split a state into the parameters, their velocities under the same names, and the running statistics."""
    velocities = {name.removeprefix(VELOCITY): state[name] for name in state if name.startswith(VELOCITY)}
    others = {name: state[name] for name in state if name not in velocities and not name.startswith(VELOCITY)}
    return {name: state[name] for name in velocities}, velocities, others


def descend(state: Any, gradients: Any) -> None:
    for name, gradient in gradients.items():
        state[VELOCITY + name] *= MOMENTUM
        state[VELOCITY + name] += gradient
        state[name] -= RATE * state[VELOCITY + name]


def sampled(array: np.ndarray) -> np.ndarray:
    """Return some elements of an array: the same ones for every array of its size."""
    return array.flat[np.random.default_rng(0).choice(array.size, min(array.size, CHECKED_ELEMENTS), replace=False)]


class TrainingStep(Program):
    """One training step of a network. The inputs are a batch and its targets, and the result is the loss."""

    tolerance: ClassVar[float] = 1e-4
    # An activation that rounds across zero, or a pooling window with another winner, moves a whole term of a gradient.
    # That is much for a few elements, and little in the Euclidean norm.
    norm: ClassVar[float] = 2
    gradient_tolerance: ClassVar[float] = 0.03
    reports_memory = True

    @abstractmethod
    def arrays(self) -> tuple[Arrays, Arrays]:
        """Return the initial parameters and running statistics."""

    @abstractmethod
    def tracejit_loss(self) -> Callable[..., Any]:
        """Return the loss as a function of the parameters, the statistics (which it updates) and the inputs."""

    @abstractmethod
    def jax_loss(self, parameters: Any, statistics: Any, x: Any, targets: Any) -> tuple[Any, Any]:
        """Return the loss and the new statistics."""

    @abstractmethod
    def torch_loss(self, torch: Any) -> tuple[Callable[..., Any], Tensors, Tensors]:
        """Return the loss as a function of the inputs, with the parameters and the statistics that it uses."""

    def state(self) -> Arrays:
        """Return the parameters, velocities and statistics.

        Velocities start at zero, so after one step they are the gradients, which the check then sees undiluted.
        """
        parameters, statistics = self.arrays()
        return parameters | {VELOCITY + name: np.zeros_like(value) for name, value in parameters.items()} | statistics

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        loss = self.tracejit_loss()

        def step(state: Any, x: Any, targets: Any) -> Any:
            parameters, velocities, statistics = split(state)
            value, gradients = tracejit.value_and_grad(loss)(parameters, statistics, x, targets)
            tracejit.optim.sgd(parameters, gradients, {"velocity": velocities}, rate=RATE, momentum=MOMENTUM)
            return value

        return step

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        parameters, _, statistics = split(held)
        (value, moved), gradients = jax.value_and_grad(self.jax_loss, has_aux=True)(parameters, statistics, *inputs)
        held.update(moved)
        descend(held, gradients)
        return value

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        """Return the PyTorch form of the step.

        Compiling the loss compiles its backward pass too. The optimiser is one fused kernel already.
        """
        loss, parameters, statistics = self.torch_loss(torch)
        loss = compile(loss)
        optimiser = torch.optim.SGD(parameters.values(), RATE, MOMENTUM, fused=True)
        velocities = {VELOCITY + name: torch.zeros_like(value) for name, value in parameters.items()}
        for parameter, velocity in zip(parameters.values(), velocities.values()):
            optimiser.state[parameter]["momentum_buffer"] = velocity
        step = torch_step(torch, loss, optimiser)
        return TorchForm(step, parameters | velocities | statistics)

    def observed(self, outcome: Arrays) -> Arrays:
        """Return the arrays to check.

        Vectors are checked together, because the gradient of a bias before batch norm is nothing but rounding.
        """
        parameters, gradients, statistics = split({name: outcome[name] for name in sorted(outcome.keys() - {"result"})})
        initial, _ = self.arrays()
        groups = {
            **{f"gradient of {name}": [sampled(value)] for name, value in gradients.items() if value.ndim > 1},
            "gradients of vectors": [value for value in gradients.values() if value.ndim == 1],
            "updates": [sampled(value) - sampled(initial[name]) for name, value in parameters.items()],
            "statistics": list(statistics.values()),
        }
        return {"result": outcome["result"]} | {name: np.concatenate(parts) for name, parts in groups.items() if parts}

    def tolerance_of(self, name: str) -> float:
        return self.tolerance if name in ("result", "statistics") else self.gradient_tolerance


@dataclass(frozen=True)
class Mlp(TrainingStep):
    batch: int

    widths: ClassVar[tuple[int, ...]] = (784, 256, 100, 10)
    peers: ClassVar[tuple[str, ...]] = WITHOUT_ONNX

    def inputs(self) -> list[np.ndarray]:
        labels = np.random.default_rng(1).integers(self.widths[-1], size=self.batch)
        return [normal(0, self.batch, self.widths[0]), labels]

    def arrays(self) -> tuple[Arrays, Arrays]:
        parameters = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            parameters[f"weights{layer}"] = normal(2 + layer, inputs, outputs) / inputs**0.5
            parameters[f"bias{layer}"] = 0.1 * normal(20 + layer, outputs)
        return parameters, {}

    def _activations(self, parameters: Any, x: Any, relu: Any, affine: Any = lambda b, x, w: x @ w + b) -> list[Any]:
        """Return each layer's input, and last the logits."""
        values, last = [x], len(self.widths) - 2
        for layer in range(last + 1):
            y = affine(parameters[f"bias{layer}"], values[-1], parameters[f"weights{layer}"])
            values.append(y if layer == last else relu(y))
        return values

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        """Take one step in NumPy, with the backward pass written out."""
        (x, labels), state = inputs, weights
        *values, logits = self._activations(state, x, lambda y: np.maximum(y, 0, out=y))
        rows, logits = np.arange(self.batch), logits - logits.max(axis=1, keepdims=True)
        powers = np.exp(logits)
        totals = powers.sum(axis=1, keepdims=True)
        cotangent = powers / (totals * self.batch)
        cotangent[rows, labels] -= 1 / self.batch
        gradients = {}
        for layer, value in reversed(list(enumerate(values))):
            gradients[f"weights{layer}"], gradients[f"bias{layer}"] = value.T @ cotangent, cotangent.sum(axis=0)
            if layer:
                cotangent = (cotangent @ state[f"weights{layer}"].T) * (value > 0)
        descend(state, gradients)
        return np.mean(np.log(totals[:, 0]) - logits[rows, labels])

    def tracejit_loss(self) -> Callable[..., Any]:
        from tracejit import nn

        def loss(parameters: Any, _: Any, x: Any, labels: Any) -> Any:
            return nn.softmax_cross_entropy(self._activations(parameters, x, nn.relu)[-1], labels).mean()

        return loss

    def jax_loss(self, parameters: Any, statistics: Any, x: Any, targets: Any) -> tuple[Any, Any]:
        from benchmarks import jax_nn

        return jax_nn.softmax_cross_entropy(self._activations(parameters, x, jax_nn.relu)[-1], targets).mean(), {}

    def torch_loss(self, torch: Any) -> tuple[Callable[..., Any], Tensors, Tensors]:
        parameters = {name: torch.nn.Parameter(torch.tensor(value)) for name, value in self.arrays()[0].items()}

        def loss(x: Any, labels: Any) -> Any:
            logits = self._activations(parameters, x, torch.relu_, torch.addmm)[-1]
            return torch.nn.functional.cross_entropy(logits, labels)

        return loss, parameters, {}

    def operation_count(self) -> int:
        """Count three products for each layer, less the gradient of the first one's input, which nothing needs."""
        sizes = [inputs * outputs for inputs, outputs in itertools.pairwise(self.widths)]
        return 2 * self.batch * (3 * sum(sizes) - sizes[0])
