"""The programs of `science` and `loops`, as workloads. Every call gets a new copy of their arguments."""

import copy
import inspect
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks import loops
from benchmarks.programs import NUMBA, NUMBA_PARALLEL, NUMPY, Arrays, Program, Reference
from benchmarks.science import APPLICATIONS
from benchmarks.science.application import Application

# Their classes and nested dictionaries would have to be designed anew for numba.
WITHOUT_NUMBA = "network-epoch", "gpt"
PRANGE = "  # prange"


@dataclass(frozen=True)
class WholeProgram(Program):
    name: str
    small: bool = False

    dtype = None

    @property
    def application(self) -> Application:
        return APPLICATIONS[self.name]

    @property
    def peers(self) -> tuple[str, ...]:  # type: ignore[override]
        return (NUMPY,) if self.name in WITHOUT_NUMBA else (NUMPY, NUMBA)

    def inputs(self) -> list[Any]:
        return list(self.application.arguments(self.small))

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        return self.application.function(*inputs)

    def tolerance_of(self, name: str) -> float:
        return self.application.tolerance

    def reference(self) -> Reference:
        arguments = self.inputs()
        return Reference(outcome(self.apply(np, None, *arguments), arguments), None)


@dataclass(frozen=True)
class LoopProgram(WholeProgram):
    """A program of `loops`. At full size Python would take minutes, so its reference is numba's result."""

    @property
    def application(self) -> Application:
        return loops.APPLICATIONS[self.name]

    @property
    def peers(self) -> tuple[str, ...]:  # type: ignore[override]
        return (NUMBA, NUMBA_PARALLEL) if PRANGE in inspect.getsource(self.application.function) else (NUMBA,)

    def reference(self) -> Reference:
        from benchmarks.science.for_numba import jitted

        function, arguments = self.application.function, self.inputs()
        return Reference(outcome((function if self.small else jitted(function))(*arguments), arguments), None)


def outcome(result: Any, arguments: list[Any]) -> Arrays:
    """Collect every number that a call leaves behind: in its result, its arguments, their attributes and their next
    draws.
    """
    found: Arrays = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, np.random.Generator):
            found[name] = copy.deepcopy(value).random(2)
        elif isinstance(value, np.ndarray | np.generic | float | int):
            found[name] = np.array(value)
        elif isinstance(value, tuple | list):
            visit(name, dict(enumerate(value)))
        elif value is not None:
            for key, item in (value if isinstance(value, dict) else vars(value)).items():
                visit(f"{name}.{key}", item)

    visit("result", result)
    visit("arguments", arguments)
    return found
