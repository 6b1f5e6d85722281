"""Comprehensions, and `sum`, `min`, `max`, `any` and `all`, as loops that may be rolled.

    sum(x[i] for i in range(n) if x[i] > 0)

is rewritten to calls of one `Comprehension`, with the comprehension's own scope kept for its variable:

    fold.each(range(n), lambda item: [fold.when(x[i] > 0, lambda: fold.add(x[i])) for i in (item,)])
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any

from tracejit.errors import Source
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.numpy_api.conversions import traced_max, traced_min
from tracejit.frontend.numpy_api.sums import IS_COMPENSATED
from tracejit.frontend.operands import as_value, python_type
from tracejit.frontend.rolling.branches import both_sides, choose, is_unknown, negation, truth
from tracejit.frontend.rolling.lists import made_list
from tracejit.frontend.rolling.loops import run_loop
from tracejit.frontend.rolling.patterns import MaybeBound
from tracejit.frontend.rolling.places import UNBOUND, Assigned, Place
from tracejit.frontend.scalars.choices import Choice, sides_of
from tracejit.ir import ops
from tracejit.ir.graph import BOOL


class Comprehension(Assigned):
    """The loops of one comprehension, and the result that they build."""

    stops_early = False

    def __init__(self, start: Any) -> None:
        self._result = Place(CellType(), "cell_contents", name="the result", is_checked=True)
        self._result.set(start)

    def live(self) -> list[Place]:
        return [self._result]

    def dead(self) -> list[Place]:
        return []

    def add(self, item: Any) -> None:
        raise NotImplementedError

    def goes_on(self) -> Any:
        return True

    def result(self) -> Any:
        return self._result.get()

    def each(self, items: Any, body: Callable[[Any], Any]) -> Comprehension:
        going = Place(CellType(True), "cell_contents") if self.stops_early else None
        for item in run_loop(items, self, going):
            body(item)
            if going:
                going.set(self.goes_on())
        return self

    def when(self, flag: Any, body: Callable[[], Any]) -> None:
        for side in both_sides(flag.read(), self.live()) if is_unknown(flag) else (flag,):
            if side:
                body()


class ListMaker(Comprehension):
    def __init__(self, site: Source) -> None:
        super().__init__(made_list(site, []))
        self._site, self._region = site, current_trace().region

    def add(self, item: Any) -> None:
        trace = current_trace()
        if type(self._result.get()) is list and trace.region is not self._region:  # no snapshot reaches this list
            refuse(f"{trace.loops.buffer(self._site)}.")
        self._result.get().append(item)


class _SumOf(Comprehension):
    def __init__(self, site: Hashable) -> None:
        super().__init__(0)
        self._site = site

    def add(self, item: Any) -> None:
        if IS_COMPENSATED and float in map(python_type, sides_of(item)[1:3] if type(item) is Choice else (item,)):
            current_trace().loops.keep_plain(self._site, "it adds Python floats with compensation")
        self._result.set(self._result.get() + item)


class _AnyOrAll(Comprehension):
    """`any`, which has its result at the first true item, or `all`, which has it at the first false one."""

    stops_early = True

    def __init__(self, is_any: bool) -> None:
        super().__init__(not is_any)
        self._is_any = is_any

    def add(self, item: Any) -> None:
        self._result.set(truth(item))

    def goes_on(self) -> Any:
        return negation(self.result()) if self._is_any else self.result()


class _MinOrMax(Comprehension):
    def __init__(self, pick: Callable[..., Any]) -> None:
        super().__init__(UNBOUND)
        self._pick = pick

    def add(self, item: Any) -> None:
        if type(best := self._result.get()) is MaybeBound:
            self._result.set(choose(best.is_bound, lambda: self._pick(best.value, item), lambda: item))
        else:
            self._result.set(item if best is UNBOUND else self._pick(best, item))

    def result(self) -> Any:
        if type(best := self._result.get()) is not MaybeBound:
            return self._pick(()) if best is UNBOUND else best
        try:
            self._pick(())
        except ValueError as error:  # for Python's own words
            message = str(error)
        is_empty = ops.apply("invert", as_value(best.is_bound, BOOL))
        current_trace().check(is_empty, is_empty, ValueError, message)
        return best.value


def fold_for(function: Any, site: Hashable) -> Comprehension | None:
    """Return the fold that does what a function does with an iterable, if there is one."""
    real = replaced_by(function) if type(function) is Replacement else function
    if site in current_trace().loops.choices.plain_lists:
        return None
    if real is builtins.any or real is builtins.all:
        return _AnyOrAll(real is builtins.any)
    if real is builtins.max or real is builtins.min:
        return _MinOrMax(traced_max if real is builtins.max else traced_min)
    return _SumOf(site) if real is builtins.sum else None
