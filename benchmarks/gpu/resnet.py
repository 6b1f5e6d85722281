"""A training step of the examples' ResNet, against its twin in PyTorch."""

from functools import cache
from typing import Any

from benchmarks.gpu.programs import TF32_TOLERANCE, WITHOUT_JAX, Compile, GpuProgram
from benchmarks.networks import Training
from benchmarks.programs import Arrays, TorchForm, from_tensor, named, to_float64, torch_step
from benchmarks.training import MOMENTUM, RATE, VELOCITY


@cache
def _initial(step: Training) -> tuple[Arrays, Arrays]:
    parameters, statistics = step.model.initialise()
    # Blocks that start near the identity, as in the usual recipes, keep TF32's rounding from swamping the gradients.
    for name in parameters:
        if name.endswith("bn3.weight"):
            parameters[name] *= 0.1
    return parameters, statistics


class ResNetStep(Training, GpuProgram):
    precision = "fast"
    tolerance = TF32_TOLERANCE
    gradient_tolerance = 0.3
    compiles_slowly = True
    peers = WITHOUT_JAX

    def arrays(self) -> tuple[Arrays, Arrays]:
        return _initial(self)

    def torch_form_on(self, torch: Any, device: str, compile: Compile, state: dict[str, Any]) -> TorchForm:
        """Return the usual training loop's step: a compiled module, `backward` and the optimiser."""
        return self._step_of(torch, self.twin(torch).to(device), compile)

    def _step_of(self, torch: Any, twin: Any, compile: Compile) -> TorchForm:
        from benchmarks.twins import running_statistics

        names, statistics = self.arrays()
        parameters = dict(zip(names, twin.train().parameters()))
        loss = compile(lambda x, labels: torch.nn.functional.cross_entropy(twin(x), labels))
        optimiser = torch.optim.SGD(parameters.values(), RATE, MOMENTUM)
        velocities = {VELOCITY + name: torch.zeros_like(value) for name, value in parameters.items()}
        for parameter, velocity in zip(parameters.values(), velocities.values()):
            optimiser.state[parameter]["momentum_buffer"] = velocity
        step = torch_step(torch, loss, optimiser)
        return TorchForm(step, parameters | velocities | dict(zip(statistics, running_statistics(twin))))

    def expected(self) -> Arrays:
        """Run the twin in float64, on the GPU if there is one."""
        import torch

        from benchmarks.twins import twin

        device = "cuda" if torch.cuda.is_available() else "cpu"
        step, state = self._step_of(torch, twin(self.name, *self.arrays()).to(device, torch.float64), lambda loss: loss)
        value = step(*(torch.from_numpy(to_float64(array)).to(device) for array in self.inputs()))
        outcome = {name: from_tensor(torch, tensor) for name, tensor in (named(value) | state).items()}
        return self.observed(outcome)
