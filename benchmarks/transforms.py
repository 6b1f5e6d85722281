"""Compositions of transforms. Each is written once, over a `Toolkit` that spells it in tracejit, JAX or torch.func."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from benchmarks.programs import JAX, TORCH, Program, Reference, named, normal, to_float64

Function = Callable[..., Any]


class Toolkit(NamedTuple):
    grad: Function
    vmap: Function  # of a function and its in_axes
    jvp: Function
    jacobian: Function
    hessian: Function
    scan: Function
    tanh: Function
    relu: Function
    conv: Function  # 3 x 3, padded, with a bias
    max_pool: Function  # 2 x 2
    flatten: Function  # in the order (C, H, W)
    cross_entropy: Function  # the mean over rows


def _tracejit_toolkit() -> Toolkit:
    import tracejit
    from tracejit import nn

    return Toolkit(
        *(tracejit.grad, tracejit.vmap, tracejit.jvp, tracejit.jacobian, tracejit.hessian, tracejit.scan),
        np.tanh,
        nn.relu,
        partial(nn.conv, padding=1),
        partial(nn.max_pool, size=2),
        lambda x: x.reshape(len(x), -1),
        lambda logits, labels: nn.softmax_cross_entropy(logits, labels).mean(),
    )


def _jax_toolkit(jax: Any) -> Toolkit:
    from benchmarks import jax_nn

    lax, window = jax.lax, (1, 2, 2, 1)
    return Toolkit(
        *(jax.grad, jax.vmap, jax.jvp, jax.jacobian, jax.hessian, lax.scan),
        jax.numpy.tanh,
        jax.nn.relu,
        lambda x, w, b: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC")) + b,
        lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"),
        lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1),
        lambda logits, labels: jax_nn.softmax_cross_entropy(logits, labels).mean(),
    )


def _python_scan(step: Function, carry: Any, xs: Any) -> tuple[Any, None]:
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def _torch_toolkit(torch: Any) -> Toolkit:
    func, functional = torch.func, torch.nn.functional
    return Toolkit(
        *(func.grad, func.vmap, func.jvp, func.jacrev, func.hessian, _python_scan),
        torch.tanh,
        torch.relu,
        partial(functional.conv2d, padding=1),
        partial(functional.max_pool2d, kernel_size=2),
        lambda x: x.flatten(1),
        functional.cross_entropy,
    )


def _layers(*widths: int) -> list[np.ndarray]:
    pairs = enumerate(itertools.pairwise(widths))
    return [x for n, (a, b) in pairs for x in (normal(10 + n, a, b) / math.sqrt(a), 0.1 * normal(20 + n, b))]


def _dense(activation: Function, parameters: Any, x: Any) -> Any:
    for w, b in zip(parameters[:-2:2], parameters[1::2]):
        x = activation(x @ w + b)
    return x @ parameters[-2] + parameters[-1]


class Model(NamedTuple):
    parameters: Callable[[], list[np.ndarray]]
    example: tuple[int, ...]
    logits: Function  # of a toolkit, the parameters and a batch

    def batch(self, size: int) -> list[np.ndarray]:
        return [normal(0, size, *self.example), np.random.default_rng(1).integers(10, size=size)]


def _convolutional_parameters() -> list[np.ndarray]:
    first, second = normal(2, 32, 3, 3, 3) / math.sqrt(27), normal(3, 64, 32, 3, 3) / math.sqrt(288)
    return [first, 0.1 * normal(4, 32), second, 0.1 * normal(5, 64), *_layers(64 * 8 * 8, 10)]


def _convolutional_logits(kit: Toolkit, parameters: Any, x: Any) -> Any:
    for w, b in parameters[:2], parameters[2:4]:
        x = kit.max_pool(kit.relu(kit.conv(x, w, b)))
    return _dense(kit.relu, parameters[4:], kit.flatten(x))


MODELS = {
    "mlp": Model(partial(_layers, 784, 256, 100, 10), (784,), lambda kit, *rest: _dense(kit.relu, *rest)),
    "convnet": Model(_convolutional_parameters, (3, 32, 32), _convolutional_logits),
}


class Transformed(Program):
    """A derivative, or a mapped function, to time.

    Parameters are inputs, since they change from step to step. The reference is torch.func in float64.
    """

    # As in training: an activation that rounds across zero moves a whole term of a gradient.
    norm: ClassVar[float] = 2
    tolerance: ClassVar[float] = 0.01
    peers: ClassVar[tuple[str, ...]] = (TORCH, JAX)

    @abstractmethod
    def function(self, kit: Toolkit) -> Function:
        """Return the transformed function of the inputs."""

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return self.function(_torch_toolkit(library))(*inputs)

    def in_tracejit(self) -> Function:
        function = self.function(_tracejit_toolkit())
        return lambda _, *inputs: function(*inputs)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return self.function(_jax_toolkit(jax))(*inputs)

    def reference(self) -> Reference:
        import torch

        results = self.apply(torch, None, *[torch.from_numpy(to_float64(x)) for x in self.inputs()])
        return Reference({name: value.numpy() for name, value in named(results).items()}, None)


@dataclass(frozen=True)
class PerExampleGradients(Transformed):
    """The gradient of each example's loss.

    With `clipped`, each is scaled to a length of at most 1 and they are summed, as in private training.
    """

    model: str
    batch: int
    clipped: bool = False

    def inputs(self) -> list[np.ndarray]:
        return [*MODELS[self.model].batch(self.batch), *MODELS[self.model].parameters()]

    def function(self, kit: Toolkit) -> Function:
        logits, clipped = MODELS[self.model].logits, self.clipped

        def loss(parameters: Any, x: Any, label: Any) -> Any:
            return kit.cross_entropy(logits(kit, parameters, x[None]), label[None])

        def gradients(x: Any, labels: Any, *parameters: Any) -> tuple:
            found = kit.vmap(kit.grad(loss), (None, 0, 0))(parameters, x, labels)
            if clipped:
                lengths = sum((g * g).sum(tuple(range(1, g.ndim))) for g in found) ** 0.5
                factors = 1 / lengths.clip(min=1)
                return tuple((g * factors.reshape(-1, *[1] * (g.ndim - 1))).sum(0) for g in found)
            # With four axes, kernels are brought into one layout before they are checked.
            return tuple(g.reshape(-1, *g.shape[2:]) if g.ndim == 5 else g for g in found)

        return gradients


@dataclass(frozen=True)
class HessianProduct(Transformed):
    model: str
    batch: int

    def inputs(self) -> list[np.ndarray]:
        parameters = MODELS[self.model].parameters()
        direction = [0.01 * normal(30 + n, *x.shape) for n, x in enumerate(parameters)]
        return [*MODELS[self.model].batch(self.batch), *parameters, *direction]

    def function(self, kit: Toolkit) -> Function:
        logits = MODELS[self.model].logits

        def product(x: Any, labels: Any, *arrays: Any) -> tuple:
            gradient = kit.grad(lambda parameters: kit.cross_entropy(logits(kit, parameters, x), labels))
            half = len(arrays) // 2
            return kit.jvp(gradient, (arrays[:half],), (arrays[half:],))[1]

        return product


@dataclass(frozen=True)
class Jacobian(Transformed):
    """The Jacobian of a dense network's outputs in its inputs, at each of a few points."""

    width: int
    points: int

    tolerance: ClassVar[float] = 1e-5

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.points, self.width), *_layers(self.width, 2 * self.width, 2 * self.width, self.width)]

    def function(self, kit: Toolkit) -> Function:
        return lambda x, *parameters: kit.vmap(kit.jacobian(partial(_dense, kit.tanh, parameters)), 0)(x)


@dataclass(frozen=True)
class Hessian(Transformed):
    """The Hessian of the loss of a nonlinear regression."""

    rows: int
    features: int

    tolerance: ClassVar[float] = 1e-5

    def inputs(self) -> list[np.ndarray]:
        weights = normal(2, self.features) / math.sqrt(self.features)
        return [weights, normal(0, self.rows, self.features), normal(1, self.rows)]

    def function(self, kit: Toolkit) -> Function:
        return kit.hessian(lambda w, x, y: ((kit.tanh(x @ w) - y) ** 2).mean())


@dataclass(frozen=True)
class RecurrentGradient(Transformed):
    """The gradient in the weights of a recurrent network, through every step of one long sequence."""

    steps: int
    width: int

    tolerance: ClassVar[float] = 1e-3
    peers: ClassVar[tuple[str, ...]] = (JAX,)

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.steps, self.width), *_layers(self.width, self.width)]

    def function(self, kit: Toolkit) -> Function:
        def loss(parameters: Any, xs: Any) -> Any:
            def step(carry: Any, x: Any) -> tuple[Any, None]:
                state = kit.tanh(carry[0] @ parameters[0] + parameters[1] + x)
                return (state, carry[1] + (state * state).sum()), None

            return kit.scan(step, (0 * xs[0], 0 * xs[0, 0]), xs)[0][1] / len(xs)

        return lambda xs, *parameters: kit.grad(loss)(parameters, xs)


@dataclass(frozen=True)
class OdeGradient(Transformed):
    """The gradient in the coefficients of a forced scalar equation, through every step of Euler's method."""

    steps: int

    tolerance: ClassVar[float] = 1e-3
    peers: ClassVar[tuple[str, ...]] = (JAX,)

    def inputs(self) -> list[np.ndarray]:
        return [np.array([1.5, 0.5], np.float32), 1 + normal(0, self.steps)]

    def function(self, kit: Toolkit) -> Function:
        def final(coefficients: Any, forces: Any) -> Any:
            def step(y: Any, force: Any) -> tuple[Any, None]:
                return y + 1e-3 * (coefficients[0] * force - coefficients[1] * y * y * y), None

            return kit.scan(step, 0 * forces[0], forces)[0]

        return kit.grad(final)
