"""The example models. Every peer but JAX runs their PyTorch twins, and a twin in float64 is the reference."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from benchmarks.programs import (
    INFERENCE_PEERS,
    TRAINING_PEERS,
    Arrays,
    Program,
    Reference,
    TorchForm,
    named,
    normal,
    to_float64,
)
from benchmarks.training import Tensors, TrainingStep

PACKAGE = "examples.models"


@dataclass(frozen=True)
class Network(Program):
    name: str  # in MODELS
    side: int
    batch: int
    file: Path | None = field(default=None, repr=False)  # of the arrays, once they are stored

    @property
    def model(self) -> Any:
        model = importlib.import_module(PACKAGE).MODELS[self.name]
        return replace(model, input_shape=(model.input_shape[0], self.side, self.side))

    def images(self) -> np.ndarray:
        return normal(0, self.batch, *self.model.input_shape)

    def stored(self, folder: Path) -> Self:
        """Return the program with its arrays saved in `folder`.

        Creating a model's arrays runs tracejit, which no timed process may do before its clock starts.
        """
        file = folder / f"{self.name}-{self.side}.npz"
        if not file.exists():
            parameters, statistics = self.model.initialise()
            arrays, generator = parameters | statistics, np.random.default_rng(1)
            # A new batch norm is nearly the identity, which would hide mistakes in folding it.
            for value in arrays.values():
                if value.ndim == 1:
                    value += generator.uniform(-0.2, 0.2, value.shape)
            np.savez(unfinished := folder / "unfinished.npz", **arrays)
            unfinished.rename(file)
        return replace(self, file=file)

    def arrays(self) -> tuple[Arrays, Arrays]:
        assert self.file, "call `stored` first"
        with np.load(self.file) as archive:
            statistics = {name: archive[name] for name in archive if ".running_" in name}
            return {name: archive[name] for name in archive if name not in statistics}, statistics

    def twin(self, torch: Any) -> Any:
        from benchmarks.twins import twin

        return twin(self.name, *self.arrays()).to(memory_format=torch.channels_last)

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        raise NotImplementedError("a network has no form in plain array notation")


class Inference(Network):
    # Winograd convolution's rounding adds up over the layers.
    tolerance = 3e-4
    peers = INFERENCE_PEERS

    def inputs(self) -> list[np.ndarray]:
        return [self.images()]

    def weights(self) -> Arrays:
        parameters, statistics = self.arrays()
        return parameters | statistics

    def in_tracejit(self) -> Callable[..., Any]:
        model = self.model
        return lambda weights, x: model.forward(weights, weights, x)

    def in_jax(self, jax: Any, held: Any, *inputs: Any) -> Any:
        from benchmarks import jax_nn

        model = self.model
        with jax_nn.standing_in(PACKAGE):
            return jax_nn.plain(model.forward(jax_nn.as_kernels(held), held, jax_nn.Maps(*inputs)))

    def torch_form(self, torch: Any, compile: Callable[[Any], Any]) -> TorchForm:
        return TorchForm(compile(self.twin(torch)), {})

    def _ends(self, batch: np.ndarray) -> np.ndarray:
        """Return the first and the last example. Checking only those keeps the float64 reference quick."""
        return batch[:: max(1, self.batch - 1)]

    def observed(self, outcome: Arrays) -> Arrays:
        return named(self._ends(outcome["result"]))

    def reference(self) -> Reference:
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        images, twin = torch.from_numpy(to_float64(self._ends(self.images()))), self.twin(torch).double()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            result = twin(images).numpy()
        return Reference(named(result), counter.get_total_flops() * self.batch // len(images))


class Training(Network, TrainingStep):
    # Flipped activations add up over the layers: in ResNet-50, every engine in float32 is a few percent from float64.
    gradient_tolerance: ClassVar[float] = 0.2
    peers: ClassVar[tuple[str, ...]] = TRAINING_PEERS

    def inputs(self) -> list[np.ndarray]:
        """Return a batch and its targets.

        A classifier gets labels among its first few classes, and an autoencoder reconstructs its input.
        """
        generator = np.random.default_rng(1)
        if self.model.classifier:
            return [self.images(), generator.integers(5, size=self.batch)]
        images = generator.random((self.batch, *self.model.input_shape), np.float32)
        return [images, images.copy()]

    def tracejit_loss(self) -> Callable[..., Any]:
        return self.model.loss

    def jax_loss(self, parameters: Any, statistics: Any, x: Any, targets: Any) -> tuple[Any, Any]:
        from benchmarks import jax_nn

        model, running = self.model, {name: jax_nn.Running(value) for name, value in statistics.items()}
        with jax_nn.standing_in(PACKAGE):
            value = model.loss(jax_nn.as_kernels(parameters), running, jax_nn.Maps(x), targets)
        return value, {name: statistic.array for name, statistic in running.items()}

    def torch_loss(self, torch: Any) -> tuple[Callable[..., Any], Tensors, Tensors]:
        from benchmarks.twins import loss, running_statistics

        twin, (parameters, statistics) = self.twin(torch).train(), self.arrays()
        tensors = dict(zip(parameters, twin.parameters())), dict(zip(statistics, running_statistics(twin)))
        return lambda x, targets: loss(twin(x), targets), *tensors

    def reference(self) -> Reference:
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        step, state = self.torch_form(torch, lambda function: function)
        # Tensors are widened where they are, so that the module and the optimiser keep hold of them.
        for tensor in state.values():
            tensor.data = tensor.data.double()
        with FlopCounterMode(display=False) as counter:
            value = step(*(torch.from_numpy(to_float64(array)) for array in self.inputs()))
        outcome = {name: tensor.detach().numpy() for name, tensor in (named(value) | state).items()}
        return Reference(self.observed(outcome), counter.get_total_flops())
