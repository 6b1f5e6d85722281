"""Python's `sum`, which from version 3.12 on adds Python floats with compensation for rounding."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.conversions import to_float
from tracejit.frontend.operands import is_weak, python_type

IS_COMPENSATED = sys.version_info >= (3, 12)
_COMPENSATES_INTEGERS = sys.version_info >= (3, 14)  # those that come after a float


def traced_sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    """Return `sum(items, start)`. Python compensates until it meets something that is not one of its own numbers."""
    if not is_weak(start):
        return sum(items, start)
    numbers, remaining = [start], iter(items)
    for item in remaining:
        if not is_weak(item):
            return sum(itertools.chain([item], remaining), _sum_of_numbers(numbers))
        numbers.append(item)
    return _sum_of_numbers(numbers)


def _add_up(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


def _sum_of_numbers(numbers: list[Any]) -> Any:
    kinds = {*map(type, numbers)}
    if Tracer not in kinds:
        return compute(_add_up, *numbers) if Number in kinds else _add_up(*numbers)
    total, error = numbers[0], np.float64(0)
    for number in numbers[1:]:
        previous, total = total, total + number
        is_compensated = python_type(number) is float or _COMPENSATES_INTEGERS
        if python_type(previous) is python_type(total) is float and is_compensated:
            added = total - previous
            error = error + ((previous - (total - added)) + (number - added))
    if python_type(total) is not float:
        return total
    return to_float(np.where(np.isfinite(error) & (error != 0), total + error, total)[()])
