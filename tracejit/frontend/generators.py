"""The state of random generators, so that a call that is abandoned can take its draws back."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np


def global_generator() -> np.random.RandomState:
    """The one behind `np.random.rand` and `np.random.seed`."""
    return np.random.random.__self__  # type: ignore[attr-defined]


def shared_generators() -> tuple[Any, Any]:
    """The ones that any code can draw from, without being handed them."""
    return global_generator(), random.random.__self__  # type: ignore[attr-defined]


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def checkpoint(*generators: Any) -> Callable[[], None]:
    """A function that puts the generators back as they are now."""
    states = [*map(state_of, generators)]

    def rewind() -> None:
        for generator, state in zip(generators, states):
            set_state(generator, state)

    return rewind
