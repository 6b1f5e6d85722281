"""Clocks that time the work. They are read before the program or after it, so they cannot steer it."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable
from typing import Any

from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import Poison, trip
from tracejit.frontend.core.special_methods import text_method
from tracejit.frontend.core.trace import Trace, current_trace, refuse

_NAMES = [f"{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_MESSAGE = "a clock's reading can only be subtracted, scaled, printed or stored in compiled code. Read it outside."


class Clocks(Effect):
    """The effect of reading a clock after some operation, which is done once the whole program has run."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.lines: list[str] = []  # that read a clock, or compute with what it showed
        self.operations: int | None = None  # how many had been traced at the first reading

    def epilogue(self) -> list[str]:
        return self.lines


def _spelled(x: Any) -> str:
    if type(x) is Reading:
        return name_of_reading(x)
    if type(x) is Number:
        return x.name
    return current_trace().guard_function.literal(x) if type(x) in (int, float) else refuse(_MESSAGE)


def _method(function: Callable[..., Any], order: int = 1) -> Callable[..., Reading]:
    return lambda *args: _afterwards(
        f"{current_trace().guard_function.constant(function)}({', '.join(map(_spelled, args[::order]))})"
    )


class Reading(Poison):
    """A number that the guard function has by `name` once the program has run."""

    outranks_tracers = True  # whose operators defer to its own

    def __init__(self, name: str) -> None:
        super().__init__(None, _MESSAGE, is_opaque=False)
        object.__setattr__(self, "name", name)

    __add__, __radd__ = _method(operator.add), _method(operator.add, -1)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, -1)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, -1)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, -1)
    __round__ = _method(round)
    __str__, __repr__, __format__ = (text_method(function, trip) for function in (str, repr, format))


def name_of_reading(x: Reading) -> str:
    return object.__getattribute__(x, "name")


def _afterwards(expression: str) -> Reading:
    trace = current_trace()
    trace.effect(Clocks).lines.append(f"{(name := trace.guard_function.fresh())} = {expression}")
    return Reading(name)


def _reader(clock: Callable[[], float]) -> Callable[[], Reading]:
    def read() -> Reading:
        trace = current_trace()
        expression = f"{trace.guard_function.constant(clock)}()"
        if not trace.operations:
            return Reading(trace.guard_function.assign(expression))
        if (clocks := trace.effect(Clocks)).operations not in (None, trace.operations):
            refuse("compiled code runs as a whole, so a part of it cannot be timed. Time the call instead.")
        clocks.operations = trace.operations
        return _afterwards(expression)

    return read


CLOCKS = {getattr(time, name): _reader(getattr(time, name)) for name in _NAMES}
