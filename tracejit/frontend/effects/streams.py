"""The generators of one call, and the library steps that use them. `draws` records those steps.

A token passes from each draw to the next, which keeps them in order and alive. Its upper half names the call's
`Streams`, where a step finds its generator, and its lower half counts the draws so far.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.regions import Region
from tracejit.frontend.library.generators import set_state, state_of
from tracejit.ir.graph import ArrayType

_open: weakref.WeakValueDictionary[int, Streams] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Streams:
    """The generators of one call, by number. The guard function holds it for as long as the program runs."""

    def __init__(self, generators: dict[int, Any]) -> None:
        serial = next(_serials) % 2**31
        self.generators, self.token, _open[serial] = generators, np.array(serial << 32), self

    def generator_for(self, number: int, token: int) -> Any:
        return self.generators[number]

    def keep(self, number: int, token: int, generator: Any) -> None:
        self.generators[number] = generator


class TracedStreams(Streams):
    """Copies to draw from while tracing, where a step or a loop may be run again and must then give the same numbers.

    Only the draw that comes next moves `generators` on. Any other is made from a copy of a saved state.
    """

    def __init__(self) -> None:
        super().__init__({})
        self.name, self.expressions = "", {}  # type: ignore[var-annotated]
        self.copies: dict[int, Any] = {}  # deepcopy's, so that generators that share their bits still do
        self.spares: dict[int, Any] = {}  # likewise, for the guard function's own copies
        self.numbers: dict[str, int] = {}  # by name: two that are one generator now may be two on the next call
        self.folded_draws = self.folded_bytes = 0
        self.early_draws: list[tuple[Source, ArrayType]] = []  # made by the guard function, before the program
        self.early_bytes = 0
        self.sampler: Region | None = None  # while it is open, draws only give samples for its body
        self._next, self._states = int(self.token), dict[int, dict[int, Any]]()
        self._replayed: dict[int, Any] = {}  # deepcopy's

    def save(self, number: int, token: int) -> None:
        """Save a generator's state, for the step or loop that takes `token`."""
        if token == self._next:
            self._states.setdefault(token, {})[number] = state_of(self.generators[number])

    def _is_next(self, token: int) -> bool:
        is_next = token == self._next and not (self.sampler and self.sampler.is_open)
        self._next += is_next
        return is_next

    def generator_for(self, number: int, token: int) -> Any:
        if self._is_next(token):
            return self.generators[number]
        if token in self._states:
            self._replayed = {}
            for each, state in self._states[token].items():
                set_state(copy.deepcopy(self.generators[each], self._replayed), state)
        return copy.deepcopy(self.generators[number], self._replayed)

    def keep(self, number: int, token: int, generator: Any) -> None:
        if self._is_next(token):
            self.generators[number] = generator


@dataclass(frozen=True)
class DrawStep:
    """The function of a library step that draws from the generator with this number."""

    number: int
    method: Callable[..., Any]

    def __call__(self, token: np.ndarray, /, *args: Any, **kwargs: Any) -> Any:
        position = int(token)
        return self.method(_open[position >> 32].generator_for(self.number, position), *args, **kwargs)


@dataclass(frozen=True)
class MakeStep:
    """The function of a library step that makes a generator, and gives it this number."""

    number: int
    make: Callable[..., Any]
    kind: type

    def __call__(self, token: np.ndarray, /, *args: Any) -> None:
        position = int(token)
        try:
            generator = self.make(*args)
        except Exception:
            # The call is abandoned, but not before its later steps have run.
            spare = np.random.default_rng() if self.kind is np.random.Generator else self.kind()
            _open[position >> 32].keep(self.number, position, spare)
            raise
        _open[position >> 32].keep(self.number, position, generator)
