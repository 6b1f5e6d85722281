"""The gradient of a deep network, whose blocks either keep their activations or compute them again."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.programs import JAX, TORCH, Program, Reference, TorchForm, named, normal, to_float64


def _block(library: ModuleType, x: Any, first: Any, second: Any) -> Any:
    return x + library.tanh(x @ first) @ second


def _loss(block: Callable[..., Any], weights: Any, x: Any) -> Any:
    for first, second in zip(weights[::2], weights[1::2]):
        x = block(x, first, second)
    return (x * x).mean()


@dataclass(frozen=True)
class ResidualGradient(Program):
    """The gradient in the weights of residual perceptrons. With `checkpointed`, each block is a checkpoint."""

    rows: int
    checkpointed: bool
    blocks: int = 12
    width: int = 128

    widening: ClassVar[int] = 8
    peers = (TORCH, JAX)
    reports_memory = True

    def inputs(self) -> list[np.ndarray]:
        shapes = [(self.width, self.widening * self.width), (self.widening * self.width, self.width)] * self.blocks
        weights = [0.5 * normal(1 + seed, *shape) / shape[0] ** 0.5 for seed, shape in enumerate(shapes)]
        return [normal(0, self.rows, self.width), *weights]

    def _gradient(self, transforms: Any, library: ModuleType) -> Callable[..., Any]:
        """Return the function in tracejit or in JAX, whose transforms have the same names."""
        block = transforms.checkpoint(partial(_block, library)) if self.checkpointed else partial(_block, library)
        return lambda _, x, *weights: transforms.grad(partial(_loss, block))(weights, x)

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        return self._gradient(tracejit, np)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return self._gradient(jax, jax.numpy)(held, *inputs)

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        """Compute the gradient in PyTorch."""
        from torch.utils.checkpoint import checkpoint

        block = partial(_block, library)
        if self.checkpointed:
            block = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
        with library.enable_grad():
            leaves = [leaf.detach().requires_grad_() for leaf in inputs[1:]]
            return library.autograd.grad(_loss(block, leaves, inputs[0]), leaves)

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        # PyTorch's first checkpoint imports its compiler, which is no part of a call's memory.
        importlib.import_module("torch._dynamo")
        return super().torch_form(torch, compile)

    def reference(self) -> Reference:
        import torch

        kept = replace(self, checkpointed=False)
        results = kept.apply(torch, None, *(torch.from_numpy(to_float64(array)) for array in self.inputs()))
        return Reference({name: tensor.numpy() for name, tensor in named(results).items()}, None)
