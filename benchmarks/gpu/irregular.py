"""Computations that are neither maps nor products: scatter, sorting, running sums and loops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.gpu.programs import WITHOUT_JAX, Compile, GpuProgram, noise, widened
from benchmarks.programs import Arrays, TorchForm, named, normal, to_float64

# torch.compile unrolls a Python loop, and would take minutes over a long one. It is given this many steps at a time.
RECURRENT_STEPS, STENCIL_STEPS = 10, 2


@dataclass(frozen=True)
class EmbeddingGradient(GpuProgram):
    """The gradient of `table[tokens]` by the table. The tokens follow Zipf's law, as those of a text do."""

    tokens: int
    vocabulary: int
    width: int

    checked_rows = 2048
    peers = WITHOUT_JAX

    def inputs(self) -> list[np.ndarray]:
        tokens = (self.vocabulary ** np.random.default_rng(0).random(self.tokens)).astype(np.int64) - 1
        return [np.zeros((self.vocabulary, self.width), np.float32), tokens, noise(1, self.tokens, self.width)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        import tracejit

        return tracejit.grad(lambda table, tokens, cotangent: (table[tokens] * cotangent).sum())(*inputs)

    def expected(self) -> Arrays:
        _, tokens, cotangent = self.inputs()
        rows = self.sample(np.arange(self.vocabulary))
        return named(np.stack([cotangent[tokens == row].sum(axis=0, dtype=np.float64) for row in rows]))

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        """Call the operator that autograd would, so that PyTorch too is spared the forward pass."""
        table, tokens, cotangent = inputs
        return torch.ops.aten.embedding_dense_backward(cotangent, tokens, table.shape[0], -1, False)


@dataclass(frozen=True)
class VectorFunction(GpuProgram):
    size: int


class Argsort(VectorFunction):
    """A stable sort's indices. PyTorch always finds those, so sorting the values alone would be less work than its."""

    dtype = None
    peers = WITHOUT_JAX

    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.size)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return library.argsort(inputs[0], stable=True)

    def expected(self) -> Arrays:
        """Find the indices of the checked places only, since NumPy's stable sort would take many seconds."""
        (x,) = self.inputs()
        values, places = np.sort(x), self.sample(np.arange(self.size))
        earlier_ties = places - np.searchsorted(values, values[places])
        return named(np.array([np.flatnonzero(x == value)[n] for value, n in zip(values[places], earlier_ties)]))


class Cumsum(VectorFunction):
    tolerance = 1e-4
    checked_rows = 4096

    def inputs(self) -> list[np.ndarray]:
        return [noise(0, self.size)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return library.cumsum(inputs[0], 0)

    def expected(self) -> Arrays:
        return self.observed(named(np.cumsum(self.inputs()[0], dtype=np.float64)))

    def bytes_moved(self) -> int:
        return 2 * 4 * self.size


@dataclass(frozen=True)
class TopK(GpuProgram):
    """The largest logits of each row, found through their indices, as in decoding."""

    count: int
    rows: int
    columns: int

    def inputs(self) -> list[np.ndarray]:
        return [noise(0, self.rows, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (logits,) = inputs
        return library.take_along_axis(logits, library.argsort(-logits, axis=-1)[:, : self.count], axis=-1)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch.topk(inputs[0], self.count).values

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return jax.lax.top_k(inputs[0], self.count)[0]


def _recur(library: Any, scan: Callable[..., Any], first: Any, matrix: Any, sequence: Any) -> Any:
    def step(hidden: Any, x: Any) -> tuple[Any, Any]:
        hidden = library.tanh(x + hidden @ matrix)
        return hidden, hidden

    return scan(step, first, sequence)[1]


@dataclass(frozen=True)
class Recurrence(GpuProgram):
    """Every hidden state of a plain recurrent network. PyTorch runs the same loop, and not cuDNN's fused layer."""

    steps: int
    batch: int
    width: int

    tolerance = 3e-5

    def inputs(self) -> list[np.ndarray]:
        matrix = normal(1, self.width, self.width) / self.width**0.5
        return [normal(0, self.batch, self.width), matrix, noise(2, self.steps, self.batch, self.width)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        import tracejit

        return _recur(library, tracejit.scan, *inputs)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        return _recur(jax.numpy, jax.lax.scan, *inputs)

    def expected(self) -> Arrays:
        hidden, matrix, sequence = map(to_float64, self.inputs())
        return self.observed(named(np.stack([hidden := np.tanh(x + hidden @ matrix) for x in sequence])))

    def torch_form_on(self, torch: Any, device: str, compile: Compile, state: dict[str, Any]) -> TorchForm:
        @compile
        def some_steps(hidden: Any, matrix: Any, sequence: Any) -> Any:
            states = []
            for x in sequence.unbind():
                hidden = torch.tanh(torch.addmm(x, hidden, matrix))
                states.append(hidden)
            return torch.stack(states)

        def all_steps(hidden: Any, matrix: Any, sequence: Any) -> Any:
            states = torch.empty_like(sequence)
            for source, target in zip(sequence.split(RECURRENT_STEPS), states.split(RECURRENT_STEPS)):
                hidden = target.copy_(some_steps(hidden, matrix, source))[-1]
            return states

        return TorchForm(all_steps, state)


def _diffuse(steps: int, state: Any) -> None:
    u = state["u"]
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


@dataclass(frozen=True)
class HeatLoop(GpuProgram):
    """A Python loop that updates the interior of a grid in place. The steps are a multiple of `STENCIL_STEPS`."""

    steps: int
    side: int

    peers: ClassVar[tuple[str, ...]] = WITHOUT_JAX

    def inputs(self) -> list[np.ndarray]:
        return []

    def state(self) -> Arrays:
        return {"u": noise(0, self.side, self.side)}

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> None:
        _diffuse(self.steps, weights)

    def in_tracejit(self) -> Callable[..., Any]:
        return partial(_diffuse, self.steps)

    def expected(self) -> Arrays:
        _diffuse(self.steps, state := widened(self.state()))
        return self.observed(state)

    def torch_form_on(self, torch: Any, device: str, compile: Compile, state: dict[str, Any]) -> TorchForm:
        some_steps = compile(lambda state: _diffuse(STENCIL_STEPS, state))

        def all_steps() -> None:
            for _ in range(self.steps // STENCIL_STEPS):
                some_steps(state)

        return TorchForm(all_steps, state)
