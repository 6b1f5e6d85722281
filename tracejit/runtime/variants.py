"""The program of a graph with symbolic sizes: one plan for each size class, built when a call first needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tracejit.ir.assumptions import conjunction

Runner = Callable[..., list[Any]]  # of a graph: it takes the inputs, writes to some, and returns the results

_MOST_VARIANTS = 64  # the least recently used goes first


class PlanVariant(NamedTuple):
    """A program, and the guards on the symbols under which it is right."""

    guards: Sequence[str]
    run: Runner


class Variants:
    """Runs a call on the variant whose guards its sizes pass. The sizes are its last arguments.

    `build` is given the values of the symbols, by name. The list is replaced whole, so that calls need no lock.
    """

    def __init__(
        self, names: Sequence[str], first: PlanVariant, build: Callable[[Mapping[str, int]], PlanVariant]
    ) -> None:
        self._names, self._build = tuple(names), build
        self._variants: tuple[tuple[Callable[..., bool], Runner], ...] = (self._prepared(first),)
        self._sizes, self._latest = slice(-len(names), None), (tuple[Any, ...](), first.run)

    def _prepared(self, variant: PlanVariant) -> tuple[Callable[..., bool], Runner]:
        source = f"lambda {', '.join(self._names)}: {conjunction(variant.guards)}"
        return eval(compile(source, "<tracejit size class>", "eval"), {}), variant.run

    def run(self, *arguments: Any) -> list[Any]:
        known, run = self._latest
        if (sizes := arguments[self._sizes]) != known:
            fits, run = self._variants[0]
            self._latest = sizes, (run := run if fits(*sizes) else self._choose(sizes))
        return run(*arguments)

    def _choose(self, sizes: tuple[int, ...]) -> Runner:
        found = next((variant for variant in self._variants if variant[0](*sizes)), None)
        found = found or self._prepared(self._build(dict(zip(self._names, sizes))))
        self._variants = (found, *[other for other in self._variants if other is not found])[:_MOST_VARIANTS]
        return found[1]
