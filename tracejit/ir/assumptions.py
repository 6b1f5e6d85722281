"""The present values of the symbols, and the guards that decisions about them have left.

A trace, a plan and a kernel's code are each made under assumptions of their own, and serve every call whose sizes pass
the guards. A guard is *soft* if it only records a choice between two right ways. Soft guards keep the choice the same
as for constant sizes, and so the bits of the result. The iterations of an unrolled loop share code in spite of them.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class SizeGuard(NamedTuple):
    """A comparison of a size, given as text, with a number. As a string it is a Python expression."""

    size: str
    relation: str  # "==", "!=", "<=" or ">="
    bound: int

    def __str__(self) -> str:
        return f"{self.size} {self.relation} {self.bound}"


class _Conjunction:
    """Guards that all hold, without those that others on the same size imply.

    They keep the order in which their sizes were first tested, so the guards on a divisor come before its use.
    """

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[float, float]] = {}
        self._excluded: defaultdict[str, set[int]] = defaultdict(set)

    def implies(self, guard: SizeGuard) -> bool:
        (low, high), bound = self._ranges.get(guard.size, (-math.inf, math.inf)), guard.bound
        if guard.relation == "!=":
            return not low <= bound <= high or bound in self._excluded[guard.size]
        return (guard.relation == "<=" or low >= bound) and (guard.relation == ">=" or high <= bound)

    def add(self, guard: SizeGuard) -> None:
        low, high = self._ranges.get(guard.size, (-math.inf, math.inf))
        if guard.relation in ("==", ">="):
            low = max(low, guard.bound)
        if guard.relation in ("==", "<="):
            high = min(high, guard.bound)
        if guard.relation == "!=":
            self._excluded[guard.size].add(guard.bound)
        self._ranges[guard.size] = low, high

    def __iter__(self) -> Iterator[SizeGuard]:
        for size, (low, high) in self._ranges.items():
            if low == high:
                yield SizeGuard(size, "==", int(low))
                continue
            yield from [SizeGuard(size, ">=", int(low))] if low > -math.inf else []
            yield from [SizeGuard(size, "<=", int(high))] if high < math.inf else []
            yield from [SizeGuard(size, "!=", bound) for bound in sorted(self._excluded[size]) if low <= bound <= high]


class Assumptions:
    """The values of symbols, by name, and the guards so far. `on_guard` sees each that says something new."""

    def __init__(self, values: Mapping[str, int], on_guard: Callable[[SizeGuard], None] | None = None) -> None:
        self.values = dict(values)
        self.known = dict(values)  # and of the sizes that have been evaluated, by their text
        self.is_choosing = False
        self._on_guard, self._all, self._hard = on_guard, _Conjunction(), _Conjunction()

    def define(self, name: str, value: int) -> None:
        if name in self.values:  # what has been evaluated is out of date
            self.known = dict(self.values)
        self.values[name] = self.known[name] = value

    def add(self, guard: SizeGuard) -> None:
        if not self.is_choosing and not self._hard.implies(guard):
            self._hard.add(guard)
        if not self._all.implies(guard):
            self._all.add(guard)
            if self._on_guard:
                self._on_guard(guard)

    @property
    def guards(self) -> tuple[str, ...]:
        """Every guard, as a Python expression."""
        return tuple(map(str, self._all))

    @property
    def hard_guards(self) -> tuple[str, ...]:
        """The guards without which the code would be wrong."""
        return tuple(map(str, self._hard))


_current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)
_memoized: list[Any] = []


def current_assumptions() -> Assumptions:
    if (assumptions := _current.get()) is None:
        raise RuntimeError("a symbolic size was used where its symbols have no values")
    return assumptions


def has_symbols() -> bool:
    return (assumptions := _current.get()) is not None and bool(assumptions.values)


def present_values() -> dict[str, int]:
    """Return the values of the symbols that are in scope, by name."""
    return {} if (assumptions := _current.get()) is None else dict(assumptions.values)


@contextmanager
def assuming(values: Mapping[str, int], on_guard: Callable[[SizeGuard], None] | None = None) -> Iterator[Assumptions]:
    """Give symbols these values within the block, and collect the guards that it leaves. No outer block sees them."""
    token = _current.set(assumptions := Assumptions(values, on_guard))
    _forget(values)
    try:
        yield assumptions
    finally:
        _current.reset(token)
        _forget(assumptions.values)


def _forget(values: Mapping[str, int]) -> None:
    for function in _memoized if values else ():
        function.cache_clear()


def memoized(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Cache a function that may compare sizes. A hit would leave no guard, so other assumptions start afresh."""
    _memoized.append(cached := functools.lru_cache(maxsize=4096)(function))
    return cached  # type: ignore[return-value]


def choice(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a heuristic, whose result is right for any sizes, so that its guards are soft."""
    return _with_guards(function, are_soft=True)


def proof(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark an analysis that the code relies on, so that its guards are hard even if a heuristic asks for it."""
    return _with_guards(function, are_soft=False)


def _with_guards(function: Callable[Parameters, Result], are_soft: bool) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if (assumptions := _current.get()) is None or assumptions.is_choosing == are_soft:
            return function(*args, **kwargs)
        assumptions.is_choosing = are_soft
        try:
            return function(*args, **kwargs)
        finally:
            assumptions.is_choosing = not are_soft

    return marked


def conjunction(guards: Iterable[str]) -> str:
    """Return the expression that holds if all of these do."""
    return " and ".join(guards) or "True"
