"""The state of random generators, so that a call that is abandoned can take its draws back."""

from __future__ import annotations

import contextlib
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from tracejit.frontend.library.locks import lock_of

_undoing: ContextVar[contextlib.ExitStack | None] = ContextVar("undoing", default=None)
_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def entropy() -> np.random.Generator:
    """Return this thread's source of seeds, which unlike the system's can be rewound.

    A call that starts again on another path must draw the same numbers, or the first path tried would be favoured.
    """
    if not hasattr(_local, "generator"):
        _local.generator = np.random.default_rng()
    return _local.generator


def global_generator() -> np.random.RandomState:
    """Return the generator behind `np.random.rand` and `np.random.seed`."""
    return np.random.random.__self__  # type: ignore[attr-defined]


def shared_generators() -> tuple[Any, Any]:
    """Return the generators that any code can draw from, without being handed them."""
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
    """Return a function that puts the generators back as they are now."""
    states = [*map(state_of, generators)]

    def rewind() -> None:
        for generator, state in zip(generators, states):
            set_state(generator, state)

    return rewind


@contextlib.contextmanager
def taken_back() -> Iterator[None]:
    """Enclose code whose draws from NumPy's global generator are to be undone.

    Only the thread that compiles may use it.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_undoing.reset, _undoing.set(stack))
        take_back_too(global_generator())
        yield


def take_back_too(generator: Any) -> None:
    """Undo the draws from this generator as well, inside `taken_back`.

    Other threads' wait, or they would be undone with them.
    """
    if (stack := _undoing.get()) is not None:
        stack.enter_context(lock_of(generator))
        stack.callback(checkpoint(generator))
