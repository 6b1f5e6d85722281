"""Python's own uses of a traced scalar: as a truth value, as an integer, and in `math`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.frontend.numpy_api import protocols  # noqa: F401
from tracejit.frontend.operands import as_value, specimen
from tracejit.frontend.trace import current_trace, operation, refuse
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float
from tracejit.ir.graph import BOOL, INT64

_FLOAT = np.dtype(float)
_LARGEST_INTEGER = 2.0**63


def _truth(x: Tracer) -> bool:
    if x.size != 1:
        return bool(specimen(x))  # which raises
    return bool(current_trace().guard(as_value(x, BOOL)))


def _integer(convert: Callable[[Any], int], rounding: str) -> Callable[[Tracer], int]:
    """The guard is on the integer, so every number that rounds to it shares the trace."""

    def method(x: Tracer) -> int:
        convert(specimen(x))  # for its errors
        if x.known or not is_float(x.dtype):
            return convert(x.concrete("`int`"))
        trace, value = current_trace(), ops.apply(rounding, as_value(x, _FLOAT))
        if trace.guard(ops.apply("absolute", value) < _LARGEST_INTEGER):
            return trace.guard(ops.cast(value, INT64)).item()
        if trace.guard(ops.apply("absolute", value) < math.inf):
            refuse("an integer of more than 64 bits cannot be compiled. Keep the number as a float.")
        return convert(math.nan if trace.guard(ops.apply("not_equal", value, value)) else math.inf)

    return method


def _round(x: Any, digits: Any = None) -> Any:
    if digits is None:
        return _integer(round, "rint")(x)
    round(specimen(x), specimen(digits))
    return round(x.concrete("`round`"), digits) if x.python_type is float or x.known else np.round(x, digits)


for _name, _method in {
    "bool": operation("branch", _truth),
    "int": operation("int", _integer(int, "trunc")),
    "round": operation("round", _round),
}.items():
    setattr(Tracer, f"__{_name}__", _method)
