"""The table in which a module files its ATen operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tracejit.interop.operators.values import Operator, array, require

SomeAtenOperator = TypeVar("SomeAtenOperator", bound=Operator)


class AtenTable(dict[str, Operator]):
    """Functions by their operator's name: "max" for all its overloads, or "max.dim" for one.

    A function takes the arguments of the operator's schema, less those that place a result in memory. Its results are
    then cast to the dtypes that PyTorch has inferred. It may ask for more by having these keyword parameters:

    - `dtype`, that of its first result, or `dtypes`, those of them all;
    - `common`, the dtype to which PyTorch promotes its two operands;
    - `order`, the axes of its first operand from outermost to innermost in memory.
    """

    def __call__(self, *names: str) -> Callable[[SomeAtenOperator], SomeAtenOperator]:
        def register(function: SomeAtenOperator) -> SomeAtenOperator:
            self.update(dict.fromkeys(names, function))
            return function

        return register


def converted(x: Any, dtype: np.dtype) -> Any:
    """Return a tensor or a number in a dtype. A number that does not fit wraps round, as in PyTorch."""
    return None if x is None else array(array(x), dtype)


def axes_of(x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the axes that a reduction takes, which are all if it names none."""
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(axis % x.ndim for axis in chosen) if x.ndim else ()


def natural(indices: Any) -> Any:
    """Return indices of an operator that does not count from the end, once it is checked that none is negative."""
    require(indices < 0, indices, IndexError, "index {} is out of range")
    return indices
