"""Makes the small random draws of a counted loop before it begins, so that the loop needs no library step.

That gives the same numbers if every iteration makes the same draws from one generator. Any other draw stays in the
loop, which then carries the token of `effects/draws.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.numbers import Number, number_of
from tracejit.frontend.core.trace import current_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects.batches import SIZE_POSITIONS
from tracejit.frontend.effects.draws import DrawCall, Draws, are_plain, make_draw, symbolic_shape
from tracejit.frontend.operands import traced_within
from tracejit.frontend.rolling.walks import Walk, as_integer
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT64
from tracejit.ir.graph import INT64, Shape, Value

_MOST_EACH, _MOST_IN_ALL = 1 << 10, 1 << 25  # numbers of one iteration, and of the loop
_NAME = "draws"
_FLOATS = {*SIZE_POSITIONS, *"rand randn gauss normalvariate expovariate gamma beta".split(), _NAME}
_INTEGERS = {"integers", "randint", "randrange"}


class _PlannedDraw(NamedTuple):
    """A method with its arguments. Each `...` among them is a number that is given on each call."""

    name: str
    method: Callable[..., Any]
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]


def _with_numbers(x: Any, replace: Callable[[], Any], kind: type) -> Any:
    return (
        tuple(_with_numbers(y, replace, kind) for y in x) if type(x) is tuple else replace() if type(x) is kind else x
    )


@dataclass(frozen=True)
class _DrawTable:
    """The draws of many iterations, as a row of float64 for each."""

    calls: tuple[_PlannedDraw, ...]

    def __call__(self, generator: Any, count: int, width: int, *numbers: Any) -> np.ndarray:
        remaining = iter(numbers)
        filled = _with_numbers(tuple(map(tuple, self.calls)), remaining.__next__, type(...))
        name, method, args, kwargs = filled[0]
        if not count:
            return np.empty((0, width))
        is_numpy = isinstance(generator, np.random.Generator | np.random.RandomState)
        if is_numpy and name in (*SIZE_POSITIONS, "rand", "randn") and all(call == filled[0] for call in filled):
            if name not in SIZE_POSITIONS:
                return method(generator, count, width)
            place, options = SIZE_POSITIONS[name], {key: x for key, x in kwargs if key != "size"}
            sized = (*args[:place], (count, width), *args[place + 1 :]) if place < len(args) else args
            options |= {} if place < len(args) else {"size": (count, width)}
            return method(generator, *sized, **options).astype(FLOAT64, copy=False)
        calls = [(method, args, dict(kwargs)) for _, method, args, kwargs in filled]
        found = (method(generator, *args, **kwargs) for _ in range(count) for method, args, kwargs in calls)
        return np.fromiter(_flattened(found), FLOAT64).reshape(count, width)


def _flattened(results: Any) -> Any:
    for result in results:
        if type(result) is np.ndarray:
            yield from result.ravel().tolist()
        else:
            yield result


class _Request(NamedTuple):
    call: DrawCall
    shape: Shape
    dtype: np.dtype
    kind: type


def _request(call: DrawCall, result: Any) -> _Request | None:
    """Return what a draw gives, if that is the same in every iteration and float64 holds it."""
    given = traced_within([call.args, call.kwargs])
    parts = _with_numbers((*call.args, *call.kwargs.values()), int, Number)
    if type(result) is not Tracer or not are_plain(parts):
        return None
    if call.name in _INTEGERS:
        bounds = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, int | float | np.number)]
        if result.dtype != INT64 or not all(-(2**53) < x < 2**53 for x in bounds):
            return None
    elif call.name not in _FLOATS or result.dtype.kind != "f":
        return None
    shape = symbolic_shape(call.name, call.args, call.kwargs) if given and result.shape else result.shape
    return None if shape is None else _Request(call, shape, result.dtype, result.python_type)


def _template(call: DrawCall) -> _PlannedDraw:
    args, kwargs = (_with_numbers(x, lambda: ..., Number) for x in (call.args, tuple(call.kwargs.items())))
    return _PlannedDraw(call.name, call.method, args, kwargs)


class DrawsAhead:
    """The draws that one loop's body makes itself, outside any branch. `count` is the loop's, if it is counted."""

    def __init__(self, loop: Source, walk: Walk, count: int | None) -> None:
        self._trace, self._loop, self._walk, self._count = current_trace(), loop, walk, count
        self._draws = self._trace.effect(Draws)
        self._requests: list[_Request | None] = []
        self._table: Value | None = None  # once the numbers have been drawn

    def begin(self, counter: Value) -> None:
        """Begin a run of the body."""
        self._counter, self._token, self._taken = counter, self._draws.token, 0
        self._requests = self._requests if self._table is not None else []

    def draw(self, call: DrawCall) -> Any:
        """Trace a draw of the body's."""
        if self._table is not None:
            return self._take(call)
        is_next, result = self._draws.token is self._token, make_draw(call)
        self._requests.append(_request(call, result) if is_next else None)
        self._token = self._draws.token
        return result

    def end(self) -> None:
        """End a run of the body, while its region is still open."""
        if self._table is not None and (self._draws.token is not self._token or self._taken < len(self._requests)):
            self._keep_in_loop()
        self._requests += [None] * (self._draws.token is not self._token)

    def _keep_in_loop(self) -> None:
        self._trace.loops.choices.drawing.add(self._loop)
        self._trace.loops.start_again()

    def _take(self, call: DrawCall) -> Tracer:
        requests: list[Any] = self._requests
        if self._taken == len(requests) or not call.is_like((request := requests[self._taken]).call):
            self._keep_in_loop()
        assert self._table is not None
        start, walk = sum(math.prod(each.shape) for each in requests[: self._taken]), self._walk
        self._taken += 1
        position = ops.apply("floor_divide", self._counter - as_integer(walk.start), as_integer(walk.step))
        row = ops.Gather()(self._table, position)
        part = ops.Slice(ops.Section.along(row.shape, 0, start, math.prod(request.shape)))(row)
        return Tracer.holding(ops.cast(ops.reshape(part, request.shape), request.dtype), None, request.kind)

    def settle(self) -> bool:
        """Draw for all iterations, if the last run has shown that to be right. Return whether nothing has changed."""
        trace, count = self._trace, self._count
        requests: list[Any] = self._requests
        if self._table is not None or not requests or not all(requests) or count is None:
            return True
        generator, width = requests[0].call.generator, sum(math.prod(request.shape) for request in requests)
        if trace.options.single_use or self._loop in trace.loops.choices.drawing:
            return True
        if not all(request.call.shares_generator(requests[0].call) for request in requests) or not count > 0 < width:
            return True
        if not (trace.tapes or (width <= _MOST_EACH and count * width <= _MOST_IN_ALL)):  # a gradient keeps them anyway
            return True
        numbers = traced_within([(request.call.args, request.call.kwargs) for request in requests])
        method = _DrawTable(tuple(_template(request.call) for request in requests))
        call = DrawCall(_NAME, method, generator, (number_of(count), number_of(width), *numbers), {})
        may_fail = any(traced_within([x.call.args, x.call.kwargs]) and not x.shape for x in requests)
        table = run_operation(_NAME, call._replace(shape=None if may_fail else (count, width)).traced)
        if table.shape != (count, width):
            self._keep_in_loop()
        self._table = table.read()
        return False
