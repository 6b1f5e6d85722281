"""Clocks that time the work. They are read before the program or after it, so they cannot steer it."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable
from typing import Any

from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.trace import current_trace, refuse

_NAMES = [f"{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_MESSAGE = "a clock's reading can only be subtracted, scaled, printed or stored in compiled code. Read it outside."


class Reading(Poison):
    """A number that the script has by `name` once the program has run."""

    outranks_tracers = True  # whose operators defer to its own

    def __init__(self, name: str) -> None:
        super().__init__(None, _MESSAGE)
        object.__setattr__(self, "name", name)


def name_of_reading(x: Reading) -> str:
    return object.__getattribute__(x, "name")


def _afterwards(expression: str) -> Reading:
    trace = current_trace()
    trace.readings.append(f"{(name := trace.guard_function.fresh())} = {expression}")
    return Reading(name)


def _reader(clock: Callable[[], float]) -> Callable[[], Reading]:
    def read() -> Reading:
        trace = current_trace()
        expression = f"{trace.guard_function.constant(clock)}()"
        if not trace.operations:
            return Reading(trace.guard_function.assign(expression))
        if trace.timed_operations not in (None, trace.operations):
            refuse("compiled code runs as a whole, so a part of it cannot be timed. Time the call instead.")
        trace.timed_operations = trace.operations
        return _afterwards(expression)

    return read


CLOCKS = {getattr(time, name): _reader(getattr(time, name)) for name in _NAMES}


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


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Reading, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Reading, f"__r{_name}__", _method(getattr(operator, _name), -1))
Reading.__round__ = _method(round)  # type: ignore[attr-defined]
