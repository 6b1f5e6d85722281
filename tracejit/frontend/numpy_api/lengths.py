"""Python's arithmetic on a size that comes from the data, which the guard function cannot redo before the program."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.core.numbers import Number, is_number_type
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.steps import call_step
from tracejit.ir.graph import INT64


def compute_in_program(function: Callable[..., Any], args: tuple, result: Any) -> Any:
    """Return function(*args), of numbers and constants, as a value of the graph. On this call it is `result`."""
    kind, name, numbers = type(result), getattr(function, "__name__", "call"), [x for x in args if type(x) is Number]
    if is_number_type(kind) or kind in (bool, np.bool_):
        if function is kind and len(args) == 1:
            return Tracer.holding(args[0].as_input(np.dtype(kind)), (), kind)
        operands = [Tracer.holding(x.as_input(INT64), (), int) if _is_from_data(x) else x for x in args]
        if function is getattr(operator, name, None) or isinstance(function, np.ufunc):
            return function(*operands)
        verdict = current_trace().verdict
        earlier = verdict.refusal
        try:
            return call_step(name, function, tuple(operands), {}, keeps_integers=True)
        except TraceError:
            verdict.refusal = earlier
    for number in numbers:
        number.pin()
    return result


def _is_from_data(x: Any) -> bool:
    return type(x) is Number and x.comes_from_data
