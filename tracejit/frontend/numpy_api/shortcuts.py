"""The arithmetic that long loops are made of, recorded without asking NumPy what it would do.

Between floats of one dtype there is nothing to promote, so the graph is the one that `ufuncs` would have made.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend import strides
from tracejit.frontend.numbers import Number
from tracejit.frontend.operands import as_result, as_value
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Value

MAPS = {ufunc: ops.Map(ufunc.__name__) for ufunc in (np.add, np.subtract, np.multiply, np.divide)}
_FLOATS = (np.float64, np.float32)


def leader(left: Any, right: Any) -> Tracer | None:
    """The operand whose shape and dtype the result has, if the other has them too or is a scalar that adapts."""
    if type(left) is not Tracer or left.python_type is float or (type(right) is Tracer and right.shape):
        left, right = right, left
    if type(left) is not Tracer or left.python_type is float or (scalar := left.dtype.type) not in _FLOATS:
        return None
    kind = type(right)
    if kind is Tracer:
        fits = (right.dtype.type is scalar or right.python_type is float) and right.shape in (left.shape, ())
    else:
        fits = (type(right.current) if kind is Number else kind) in (float, int, scalar)
    return left if fits else None


def _operand(x: Any, wanted: ArrayType) -> Value:
    if type(x) is Tracer:
        value = x.read()
        return value if value.type == wanted else ops.broadcast(ops.cast(value, wanted.dtype), wanted.shape)
    return as_value(x, wanted.dtype, wanted.shape) if type(x) is Number else ops.full(x, wanted)


def _value(ufunc: np.ufunc, like: Tracer, left: Any, right: Any) -> Value:
    wanted = ArrayType(like.shape, like.dtype)
    return MAPS[ufunc](_operand(left, wanted), _operand(right, wanted))


def arithmetic(ufunc: np.ufunc, like: Tracer, left: Any, right: Any) -> Any:
    value = _value(ufunc, like, left, right)
    if len(like.shape) < 2:
        return as_result(value, (1,))
    arrays = [(x.shape, x.element_strides) for x in (left, right) if type(x) is Tracer]
    return as_result(value, strides.elementwise(like.shape, arrays))


def in_place(ufunc: np.ufunc, target: Tracer, other: Any) -> Tracer:
    target.write(_value(ufunc, target, target, other))
    return target
