"""Whether a traced scalar is in a set, as a traced boolean."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from tracejit.frontend.core.trace import run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array

_NUMBERS = (bool, int, float, complex)
_NO_NUMBERS = (type(None), str, bytes, tuple, frozenset, type)  # which never equal one


def _exactly_as(dtype: np.dtype, members: Iterable[Any]) -> np.ndarray:
    """Return the members that are numbers which this dtype holds. No others are found by a scalar of that dtype."""
    found = []
    numbers = [x.item() for x in members if isinstance(x, np.number | np.bool_)]
    for number in (*numbers, *[x for x in members if type(x) in _NUMBERS]):
        with contextlib.suppress(OverflowError, ValueError), warnings.catch_warnings(action="ignore"):
            if (converted := dtype.type(number if dtype.kind == "c" else number.real)).item() == number:
                found.append(converted)
    return np.array(sorted(found), dtype)


def traced_membership(key: Any, members: Iterable[Any]) -> Any:
    """Return `key in members` without a guard. None unless the key is a traced scalar and the members are plain."""
    if type(key) is not Tracer or key.python_type is np.ndarray:
        return None
    if not all(
        type(x) in (*_NUMBERS, *_NO_NUMBERS) or issubclass(type(x), np.number | np.bool_ | np.dtype) for x in members
    ):
        return None
    numbers = _exactly_as(key.dtype, members)
    return run_operation("in", lambda: Tracer.holding(as_array((as_array(key) == numbers).any()).read(), (), bool))
