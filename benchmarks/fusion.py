"""Computations whose speed comes from fusing loops. GELU and softmax are in `programs`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.programs import (
    NUMPY,
    TRAINING_PEERS,
    Arrays,
    MatrixFunction,
    Program,
    Reference,
    normal,
)

# ONNX Runtime and OpenVINO run only what an exported model would hold as one operator or a few.
WITHOUT_ONNX = (NUMPY, *TRAINING_PEERS)
EPSILON = 1e-5


def layer_norm(library: ModuleType, x: Any, scale: Any, bias: Any) -> Any:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred * (1 / library.sqrt(variance + EPSILON)) * scale + bias


class LayerNorm(MatrixFunction):
    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), 1 + 0.2 * normal(1, self.columns), 0.2 * normal(2, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return layer_norm(library, *inputs)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        x, scale, bias = inputs
        return torch.nn.functional.layer_norm(x, (self.columns,), scale, bias, EPSILON)


class LayerNormGradient(LayerNorm):
    """The backward pass of layer norm: the gradients of the input, the scale and the bias."""

    passes = 3
    peers = WITHOUT_ONNX

    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), normal(3, self.rows, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        x, scale, _, cotangent = inputs
        centred = x - x.mean(axis=-1, keepdims=True)
        factor = 1 / library.sqrt((centred * centred).mean(axis=-1, keepdims=True) + EPSILON)
        unit, scaled = centred * factor, cotangent * scale
        along = scaled.mean(axis=-1, keepdims=True) + unit * (scaled * unit).mean(axis=-1, keepdims=True)
        return (scaled - along) * factor, (cotangent * unit).sum(axis=0), cotangent.sum(axis=0)

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        def gradients(_: Any, x: Any, scale: Any, bias: Any, cotangent: Any) -> Any:
            return tracejit.vjp(lambda *arguments: layer_norm(np, *arguments), x, scale, bias)[1](cotangent)

        return gradients

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return jax.vjp(lambda *arguments: layer_norm(jax.numpy, *arguments), *inputs[:3])[1](inputs[3])

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        """Run the two operators that autograd would call. Called directly, they compile as one graph."""
        x, scale, bias, cotangent = inputs
        _, mean, factor = torch.native_layer_norm(x, (self.columns,), scale, bias, EPSILON)
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(cotangent, x, (self.columns,), mean, factor, scale, bias, [True] * 3)


class Rrelu(MatrixFunction):
    """Randomised leaky ReLU, with fresh slopes on every call.

    Each library draws its own, so their quantiles are checked.
    """

    peers = WITHOUT_ONNX
    lower: ClassVar[float] = 1 / 8
    upper: ClassVar[float] = 1 / 3
    levels: ClassVar[np.ndarray] = np.linspace(0, 1, 11)

    def state(self) -> Arrays:
        """Return the random key. Only JAX uses it, since its generators have no state of their own."""
        return {"calls": np.zeros((), np.int32)}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (x,) = inputs
        slopes = _GENERATOR.random(x.shape, np.float32) * (self.upper - self.lower) + self.lower
        return np.where(x >= 0, x, slopes * x)

    def in_tracejit(self) -> Callable[..., Any]:
        from tracejit import nn

        generator, lower, upper = np.random.default_rng(1), self.lower, self.upper
        return lambda _, x: nn.rrelu(x, lower, upper, rng=generator)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        (x,) = inputs
        held["calls"] += 1
        slopes = jax.random.uniform(jax.random.key(held["calls"]), x.shape, x.dtype, self.lower, self.upper)
        return jax.numpy.where(x >= 0, x, slopes * x)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch.nn.functional.rrelu(*inputs, self.lower, self.upper, training=True)

    def observed(self, outcome: Arrays) -> Arrays:
        (x,), y = self.inputs(), outcome["result"]
        return {"kept": y[x >= 0], "slopes": np.quantile(y[x < 0] / x[x < 0], self.levels).astype(y.dtype)}

    def reference(self) -> Reference:
        (x,) = self.inputs()
        return Reference({"kept": x[x >= 0], "slopes": self.lower + (self.upper - self.lower) * self.levels}, None)

    def tolerance_of(self, name: str) -> float:
        # This is about seven standard deviations of the median of that many draws.
        return 3 / (self.rows * self.columns) ** 0.5 if name == "slopes" else 0


_GENERATOR = np.random.default_rng(1)


class Adam(MatrixFunction):
    """One step of Adam in place, with bias correction. The input is the gradient."""

    passes = 7
    peers = WITHOUT_ONNX
    rate: ClassVar[float] = 0.01
    beta1: ClassVar[float] = 0.9
    beta2: ClassVar[float] = 0.999
    epsilon: ClassVar[float] = 1e-8

    def state(self) -> Arrays:
        parameters, mean, root = normal(1, 3, self.rows, self.columns)
        return {"parameters": parameters, "mean": mean, "square": root * root + 0.1, "step": np.array(9, np.float32)}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> None:
        (gradient,), state = inputs, weights
        state["step"] += 1
        state["mean"] += (1 - self.beta1) * (gradient - state["mean"])
        state["square"] += (1 - self.beta2) * (gradient * gradient - state["square"])
        stride = self.rate / (1 - self.beta1 ** state["step"])
        gain = 1 / library.sqrt(1 - self.beta2 ** state["step"])
        state["parameters"] -= stride * state["mean"] / (library.sqrt(state["square"]) * gain + self.epsilon)

    def in_tracejit(self) -> Callable[..., Any]:
        from tracejit import optim

        factors = {"rate": self.rate, "beta1": self.beta1, "beta2": self.beta2, "eps": self.epsilon}

        def update(state: Any, gradient: Any) -> None:
            slots = {name: state[name] for name in ("step", "mean", "square")}
            optim.adam(state["parameters"], gradient, slots, **factors)

        return update

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return self.apply(torch, held, *inputs)
        # This is the one kernel behind torch.optim.Adam(fused=True).
        tensors: Any = [held["parameters"]], inputs, [held["mean"]], [held["square"]], [], [held["step"].add_(1)]
        factors = {"lr": self.rate, "beta1": self.beta1, "beta2": self.beta2, "eps": self.epsilon}
        torch._fused_adam_(*tensors, **factors, weight_decay=0, amsgrad=False, maximize=False)


class Stencil(MatrixFunction):
    """One explicit step of the heat equation on a grid's interior."""

    dtype = np.float64
    tolerance = 1e-13
    peers = WITHOUT_ONNX

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (u,) = inputs
        centre = u[1:-1, 1:-1]
        return centre + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


@dataclass(frozen=True)
class PairwiseDistances(Program):
    """Each point's mean Euclidean distance to the points of another set."""

    points: int
    others: int
    dimensions: int

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.points, self.dimensions), normal(1, self.others, self.dimensions)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        points, others = inputs
        differences = points[:, None, :] - others[None, :, :]
        return library.sqrt((differences * differences).sum(axis=-1)).mean(axis=1)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        """Compute the distances in the form that is fastest for the engine.

        Inductor fuses the differences away. Without it, the way to avoid them is cdist's matrix product.
        """
        if torch.compiler.is_compiling():
            return self.apply(torch, held, *inputs)
        return torch.cdist(*inputs).mean(dim=1)

    def operation_count(self) -> int:
        return self.points * self.others * (3 * self.dimensions + 1)


@dataclass(frozen=True)
class LongFormula(Program):
    """An elementwise formula of six operations for each of its terms, most of which are needed again at its end."""

    size: int
    terms: int = 150

    dtype = np.float64
    tolerance = 1e-13
    peers = WITHOUT_ONNX

    def inputs(self) -> list[np.ndarray]:
        return [np.random.default_rng(seed).uniform(0.4, 0.6, self.size) for seed in range(2)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        s, t = terms = list(inputs)
        for step in range(self.terms):
            factor = 0.1 + 0.8 * step / (self.terms - 1)
            terms.append(factor * terms[-1] * s + terms[len(terms) * 7 // 11 - 1] * t)
        return sum(a * b for a, b in zip(terms, terms[::-1]))


@dataclass(frozen=True)
class Tiny(Program):
    """A function with so little arithmetic that its time is the cost of a cached call."""

    size: int

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.size), normal(1, self.size)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        x, y = inputs
        return library.tanh(2.0 * x + y) * y

    def in_tracejit(self) -> Callable[..., Any]:
        return lambda _, x, y: np.tanh(2.0 * x + y) * y
