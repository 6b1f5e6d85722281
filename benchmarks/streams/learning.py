"""Networks of the other suites, on batches and pictures whose sizes change."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.engines import OURS
from benchmarks.networks import Inference
from benchmarks.programs import NUMPY, TORCH, normal
from benchmarks.streams.stream import Function, Meter, Stream
from benchmarks.training import Mlp


def _on_tensors(function: Function) -> Function:
    """Return a PyTorch form as a function of the arguments that tracejit's takes."""
    import torch

    return lambda _, *inputs: function(*map(torch.from_numpy, inputs)).detach().numpy()


@dataclass(frozen=True)
class RaggedTraining(Stream):
    """Epochs of the MNIST MLP. Each leaves out some examples at random, so its last batch has another size."""

    epochs: int
    examples: int
    batch: int

    peers = (NUMPY, TORCH)
    tolerance = 0.02  # of the losses, which drift apart as activations round across zero

    def _step(self, engine: str) -> Function:
        program = Mlp(self.batch)
        if engine == TORCH:
            import torch

            return _on_tensors(program.torch_form(torch, lambda loss: loss).function)
        if engine == OURS:
            return program.in_tracejit()
        return lambda state, x, labels: Mlp(len(x)).apply(np, state, x, labels)

    def run(self, meter: Meter) -> None:
        x, rng = normal(0, self.examples, Mlp.widths[0]), np.random.default_rng(0)
        labels = x[:, : Mlp.widths[-1]].argmax(axis=1)
        step, state = meter.timed(self._step(meter.engine)), Mlp(self.batch).state()
        for _ in range(self.epochs):
            order = rng.permutation(self.examples)[rng.integers(self.batch) :]
            for chosen in np.split(order, range(self.batch, len(order), self.batch)):
                meter.keep(step(state, x[chosen], labels[chosen]))


@dataclass(frozen=True)
class Pictures(Stream):
    """ResNet-18 with frozen weights, on single pictures that each have another height and width."""

    count: int
    sides: range
    network: Any = Inference("imagenet_resnet18", 224, 1)  # noqa: RUF009

    peers = (TORCH,)
    tolerance = Inference.tolerance

    def stored(self, folder: Path) -> Self:
        return replace(self, network=self.network.stored(folder))

    def run(self, meter: Meter) -> None:
        if meter.engine == TORCH:
            import torch

            twin = self.network.twin(torch).requires_grad_(False)
            function, weights = _on_tensors(lambda x: twin(x.contiguous(memory_format=torch.channels_last))), {}
        else:
            function, weights = self.network.in_tracejit(), meter.frozen(self.network.weights())
        predict, rng = meter.timed(function), np.random.default_rng(0)
        heights, widths = (rng.choice(self.sides, self.count, replace=False) for _ in range(2))
        for number, sides in enumerate(zip(heights, widths)):
            meter.kept.append(predict(weights, normal(number, 1, 3, *sides)))
