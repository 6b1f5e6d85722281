"""Attention, two encoders and a GPT's training step.

tracejit compiles the plain NumPy of `examples/models`. The peers run `transformer_twins`, on their fused attention,
and the twin in PyTorch's float64 is the reference.
"""

import importlib
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks import transformer_twins as twins
from benchmarks.programs import (
    INFERENCE_PEERS,
    JAX,
    TRAINING_PEERS,
    Arrays,
    Program,
    Reference,
    TorchForm,
    named,
    normal,
    to_float64,
    torch_both_ways,
    torch_step,
)
from benchmarks.training import sampled
from benchmarks.transformer_twins import Operators

HEAD_WIDTH = 64


def _example(name: str) -> Any:
    """Import a module of `examples/models`. That imports tracejit, which a warm start must be the first to do."""
    return importlib.import_module(f"examples.models.{name}")


def random_weights(shapes: dict[str, tuple[int, ...]], width: int) -> Arrays:
    """Return weights that keep activations near 1, so that attention is far from uniform and every bias matters."""
    generator, weights = np.random.default_rng(1), {}
    for name, shape in shapes.items():
        array = weights[name] = generator.random(shape, np.float32)
        array -= 0.5
        array *= math.sqrt(12 / width) if len(shape) > 1 else 0.4
        if len(shape) == 1 and name.endswith(".weight"):
            array += 1
    return weights


def _blocks_count(batch: int, length: int, width: int, layers: int, causal: bool = False) -> int:
    """Count the operations of the products of a forward pass, with only the scores that a causal mask keeps."""
    return 2 * batch * length * layers * width * (12 * width + (1 if causal else 2) * length)


class Transformer(Program):
    """A program whose forms in the peers all come from one twin."""

    peers: ClassVar[tuple[str, ...]] = INFERENCE_PEERS

    @abstractmethod
    def twin(self, ops: Operators, weights: Any, *inputs: Any) -> Any:
        """Compute the forward pass with a peer's operators."""

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return self.in_tracejit()(weights, *inputs)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return self.twin(twins.jax_operators(jax), held, *inputs)

    def module(self, torch: Any, ops: Operators) -> Any:
        """Return the twin as a module, since only a module's parameters are frozen by torch.compile."""
        twin, weights = self.twin, self.weights()
        names = list(weights)

        class Twin(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weights = torch.nn.ParameterList(map(torch.from_numpy, weights.values()))

            def forward(self, *inputs: Any) -> Any:
                return twin(ops, dict(zip(names, self.weights)), *inputs)

        return Twin().eval()

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        return TorchForm(compile(self.module(torch, twins.torch_operators(torch))), {})

    def onnx_form(self, torch: Any) -> Any:
        return self.module(torch, twins.onnx_operators(torch))

    def reference(self) -> Reference:
        import torch

        with torch.no_grad():
            module = self.module(torch, twins.torch_operators(torch)).double()
            result = module(*(torch.from_numpy(to_float64(array)) for array in self.inputs()))
        return Reference(named(result.numpy()), self.operation_count())


@dataclass(frozen=True)
class Attention(Transformer):
    """Attention over one sequence. The heads lie side by side in (1, length, width) arrays, as a model has them."""

    length: int
    causal: bool
    heads: int = 8

    reports_memory = True
    # On longer sequences, only the first and the last head are checked, which keeps the float64 reference quick.
    fully_checked_length: ClassVar[int] = 2048

    def inputs(self) -> list[np.ndarray]:
        return [normal(seed, 1, self.length, self.heads * HEAD_WIDTH) for seed in range(3)]

    def in_tracejit(self) -> Callable[..., Any]:
        attend, heads, causal = _example("transformer").multi_head_attention, self.heads, self.causal
        return lambda _, q, k, v: attend(q, k, v, heads, np.tri(q.shape[1], dtype=bool) if causal else None)

    def twin(self, ops: Operators, weights: Any, *inputs: Any) -> Any:
        return ops.attention(*inputs, int(inputs[0].shape[-1]) // HEAD_WIDTH, causal=self.causal)

    def _checked(self, array: np.ndarray) -> np.ndarray:
        if self.length <= self.fully_checked_length:
            return array
        return np.concatenate([array[..., :HEAD_WIDTH], array[..., -HEAD_WIDTH:]], axis=-1)

    def observed(self, outcome: Arrays) -> Arrays:
        return {name: self._checked(array) for name, array in outcome.items()}

    def reference(self) -> Reference:
        import torch

        function = self.torch_form(torch, lambda function: function).function
        results = named(function(*(torch.from_numpy(to_float64(self._checked(array))) for array in self.inputs())))
        return Reference({name: tensor.numpy() for name, tensor in results.items()}, self.operation_count())

    def operation_count(self) -> int:
        return (2 if self.causal else 4) * self.length**2 * self.heads * HEAD_WIDTH


class AttentionGradient(Attention):
    """Attention's output, and the cotangents of the queries, keys and values."""

    peers: ClassVar[tuple[str, ...]] = TRAINING_PEERS

    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), normal(3, 1, self.length, self.heads * HEAD_WIDTH)]

    def _both_ways(self, vjp: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
        def both_ways(held: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Any:
            output, pull_back = vjp(lambda *arrays: forward(held, *arrays), q, k, v)
            return output, *pull_back(cotangent)

        return both_ways

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        return self._both_ways(tracejit.vjp, super().in_tracejit())

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return self._both_ways(jax.vjp, partial(super().in_jax, jax))(held, *inputs)

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        forward = super().torch_form(torch, compile).function
        return TorchForm(torch_both_ways(torch, forward), {})

    def operation_count(self) -> int:
        return 3 * super().operation_count()


class LongAttentionGradient(AttentionGradient):
    """The same without JAX, which stores every score several times over and would run out of memory."""

    peers = tuple(peer for peer in TRAINING_PEERS if peer != JAX)


@dataclass(frozen=True)
class Vit(Transformer):
    """A vision transformer with patches of 16 pixels. The default is ViT-Base."""

    side: int
    batch: int
    heads: int = 12
    layers: int = 12

    patch: ClassVar[int] = 16

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.batch, 3, self.side, self.side)]

    def weights(self) -> Arrays:
        width = self.heads * HEAD_WIDTH
        return random_weights(_example("encoders").vit_shapes(self.side, self.patch, width, self.layers), width)

    def in_tracejit(self) -> Callable[..., Any]:
        return partial(_example("encoders").vit, heads=self.heads)

    def twin(self, ops: Operators, weights: Any, *inputs: Any) -> Any:
        return twins.vit(ops, weights, inputs[0], self.heads)

    def operation_count(self) -> int:
        patches, width = (self.side // self.patch) ** 2, self.heads * HEAD_WIDTH
        return _blocks_count(self.batch, 1 + patches, width, self.layers) + 2 * self.batch * 3 * self.side**2 * width


@dataclass(frozen=True)
class Bert(Transformer):
    """BERT on sentences that are padded to `length`. The default is BERT-Base."""

    length: int
    batch: int
    heads: int = 12
    layers: int = 12
    vocabulary: int = 30_522

    positions: ClassVar[int] = 512

    def inputs(self) -> list[np.ndarray]:
        lengths = np.linspace(0.9 * self.length, 0.5 * self.length, self.batch)
        mask = (np.arange(self.length) < lengths[:, None]).astype(np.int64)
        return [np.random.default_rng(0).integers(self.vocabulary, size=mask.shape) * mask, mask]

    def weights(self) -> Arrays:
        width = self.heads * HEAD_WIDTH
        shapes = _example("encoders").bert_shapes(self.vocabulary, self.positions, width, self.layers)
        return random_weights(shapes, width)

    def in_tracejit(self) -> Callable[..., Any]:
        return partial(_example("encoders").bert, heads=self.heads)

    def twin(self, ops: Operators, weights: Any, *inputs: Any) -> Any:
        tokens, mask = inputs
        return twins.bert(ops, weights, tokens, mask, self.heads)

    def operation_count(self) -> int:
        return _blocks_count(self.batch, self.length, self.heads * HEAD_WIDTH, self.layers)


@dataclass(frozen=True)
class GptStep(Transformer):
    """One training step of a small GPT-2: the forward pass, the backward pass and AdamW. The result is the loss."""

    length: int
    batch: int
    heads: int = 4
    layers: int = 4
    vocabulary: int = 8192

    peers: ClassVar[tuple[str, ...]] = TRAINING_PEERS
    reports_memory = True
    norm: ClassVar[float] = 2
    # An update is the small difference of two parameters.
    update_tolerance: ClassVar[float] = 1e-3
    rate: ClassVar[float] = 1e-3
    decay: ClassVar[float] = 0.1
    betas: ClassVar[tuple[float, float]] = 0.9, 0.999
    # The gradient of the keys' bias is nothing but rounding, which a smaller epsilon would turn into an update.
    epsilon: ClassVar[float] = 1e-6

    def inputs(self) -> list[np.ndarray]:
        text = np.random.default_rng(0).integers(self.vocabulary, size=(self.batch, self.length + 1))
        return [text[:, :-1].copy(), text[:, 1:].copy()]

    def parameters(self) -> Arrays:
        width = self.heads * HEAD_WIDTH
        return random_weights(_example("gpt2").shapes(self.vocabulary, self.length, width, self.layers), width)

    def state(self) -> Arrays:
        """Return the parameters, AdamW's two moments and its count of steps.

        The moments start at zero, so after one step they hold the gradients, which the check then sees undiluted.
        """
        parameters = self.parameters()
        moments = {f"{kind}:{name}": np.zeros_like(x) for kind in ("mean", "square") for name, x in parameters.items()}
        return {f"parameter:{name}": x for name, x in parameters.items()} | moments | {"step": np.zeros((), np.float32)}

    def twin(self, ops: Operators, weights: Any, *inputs: Any) -> Any:
        tokens, targets = inputs
        return twins.gpt_loss(ops, weights, tokens, targets, self.heads)

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        loss, heads, (beta1, beta2) = _example("gpt2").loss, self.heads, self.betas
        factors = {"rate": self.rate, "beta1": beta1, "beta2": beta2, "eps": self.epsilon, "weight_decay": self.decay}

        def step(state: Any, tokens: Any, targets: Any) -> Any:
            parameters = _group(state, "parameter")
            value, gradients = tracejit.value_and_grad(loss)(parameters, tokens, targets, heads)
            slots = {"step": state["step"], "mean": _group(state, "mean"), "square": _group(state, "square")}
            tracejit.optim.adamw(parameters, gradients, slots, **factors)
            return value

        return step

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        value, gradients = jax.value_and_grad(partial(super().in_jax, jax))(_group(held, "parameter"), *inputs)
        held["step"] += 1
        beta1, beta2 = self.betas
        stride, gain = self.rate / (1 - beta1 ** held["step"]), jax.lax.rsqrt(1 - beta2 ** held["step"])
        for name, gradient in gradients.items():
            mean = held[f"mean:{name}"] = beta1 * held[f"mean:{name}"] + (1 - beta1) * gradient
            square = held[f"square:{name}"] = beta2 * held[f"square:{name}"] + (1 - beta2) * gradient * gradient
            held[f"parameter:{name}"] *= 1 - self.rate * self.decay
            held[f"parameter:{name}"] -= stride * mean / (jax.numpy.sqrt(square) * gain + self.epsilon)
        return value

    def torch_form(self, torch: Any, compile: Callable[[Any], Any], widen: bool = False) -> TorchForm:
        """Return the step. Compiling the loss compiles its backward pass too, and the optimiser is one fused kernel."""
        state = {name: torch.from_numpy(to_float64(x) if widen else x) for name, x in self.state().items()}
        parameters = {name: tensor.requires_grad_() for name, tensor in _group(state, "parameter").items()}
        optimiser = torch.optim.AdamW(parameters.values(), self.rate, self.betas, self.epsilon, self.decay, fused=True)
        del state["step"]  # PyTorch counts for each parameter
        for name, parameter in parameters.items():
            state[f"step:{name}"] = torch.zeros(())
            slots = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "step"}
            optimiser.state[parameter] = {slot: state[f"{kind}:{name}"] for slot, kind in slots.items()}
        ops = twins.torch_operators(torch)
        loss = compile(lambda *inputs: self.twin(ops, parameters, *inputs))
        step = torch_step(torch, loss, optimiser)
        return TorchForm(step, state)

    def observed(self, outcome: Arrays) -> Arrays:
        """Return the loss, a sample of each gradient, and samples of all the second moments and updates."""
        initial = self.parameters()
        updates = [sampled(outcome[f"parameter:{name}"]) - sampled(array) for name, array in initial.items()]
        return {
            "result": outcome["result"],
            **{f"gradient of {name}": sampled(outcome[f"mean:{name}"]) for name in initial},
            "second moments": np.concatenate([sampled(outcome[f"square:{name}"]) for name in initial]),
            "updates": np.concatenate(updates),
        }

    def tolerance_of(self, name: str) -> float:
        return self.update_tolerance if name == "updates" else self.tolerance

    def reference(self) -> Reference:
        import torch

        step, state = self.torch_form(torch, lambda function: function, widen=True)
        tensors = named(step(*map(torch.from_numpy, self.inputs()))) | state
        outcome = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
        return Reference(self.observed(outcome), self.operation_count())

    def operation_count(self) -> int:
        width = self.heads * HEAD_WIDTH
        logits = 2 * self.batch * self.length * width * self.vocabulary
        return 3 * (_blocks_count(self.batch, self.length, width, self.layers, causal=True) + logits)


def _group(state: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the entries of one kind, such as "mean", under the names of their parameters."""
    return {name.removeprefix(f"{kind}:"): array for name, array in state.items() if name.startswith(f"{kind}:")}
