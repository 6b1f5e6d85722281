"""Attention and its gradient: plain NumPy for tracejit, and `scaled_dot_product_attention` for PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.gpu.programs import WITHOUT_JAX, Compile, GpuProgram, noise
from benchmarks.programs import Arrays, TorchForm, named, torch_both_ways


def probabilities(q: Any, k: Any, causal: bool) -> Any:
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def attend(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """Return attention's output. NumPy's `@` widens bfloat16, hence the casts."""
    return (probabilities(q, k, causal).astype(v.dtype) @ v).astype(v.dtype)


@dataclass(frozen=True)
class Attention(GpuProgram):
    """Attention's output and, with `gradient`, the cotangents of the queries, keys and values."""

    batch: int
    heads: int
    length: int
    width: int
    causal: bool = False
    gradient: bool = False
    # Whether to call `nn.attention`. It rounds the gradient of the scores to bfloat16, as PyTorch does. NumPy does not.
    is_operator: bool = False

    tolerance = 3e-5
    has_images = False
    peers = WITHOUT_JAX

    def inputs(self) -> list[np.ndarray]:
        shape = self.batch, self.heads, self.length, self.width
        return [noise(seed, *shape, dtype=self.dtype) for seed in range(4 if self.gradient else 3)]

    def sample(self, array: np.ndarray) -> np.ndarray:
        return array[[0, -1], [0, -1]]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return self.in_tracejit()(weights, *inputs)

    def in_tracejit(self) -> Callable[..., Any]:
        import tracejit

        forward: Any = partial(tracejit.nn.attention if self.is_operator else attend, causal=self.causal)

        def both_ways(_: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Any:
            output, pull_back = tracejit.vjp(forward, q, k, v)
            return output, *pull_back(cotangent)

        return both_ways if self.gradient else lambda _, q, k, v: forward(q, k, v)

    def expected(self) -> Arrays:
        q, k, v, *rest = (self.sample(value).astype(np.float64) for value in self.inputs())
        p = probabilities(q, k, self.causal)
        output = p @ v
        if not self.gradient:
            return named(output)
        (cotangent,) = rest
        by_scores = p * (cotangent @ v.mT - (cotangent * output).sum(axis=-1, keepdims=True)) / math.sqrt(self.width)
        return named((output, by_scores @ k, by_scores.mT @ q, p.mT @ cotangent))

    def torch_form_on(self, torch: Any, device: str, compile: Compile, state: dict[str, Any]) -> TorchForm:
        causal = self.causal
        forward = compile(lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal))
        return TorchForm(torch_both_ways(torch, forward) if self.gradient else forward, state)

    def operation_count(self) -> int:
        """Count two products forwards and four backwards, and only the scores that a causal mask keeps."""
        scores = self.batch * self.heads * self.length**2 // (2 if self.causal else 1)
        return 2 * scores * self.width * (6 if self.gradient else 2)


class AttentionBfloat16(Attention):
    dtype = bfloat16
    tolerance = 4e-2
