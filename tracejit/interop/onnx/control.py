"""ONNX's branches and loops. Each is a region of the graph if its arrays keep their shapes, and otherwise unrolled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.core import regions
from tracejit.frontend.core.trace import current_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import Immutable
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators.values import array, sizes, sizes_of
from tracejit.ir.sizes import maximum
from tracejit.transforms.control import cond, scan, while_loop

implements = OnnxTable()

Subgraph = Callable[..., list[Any]]


def _may_be_region(*values: Any) -> bool:
    """Return whether the node may be a region. It may not if its body has raised in an earlier attempt."""
    return all(type(x) is Tracer for x in values) and run_operation("region", regions.may_open)


def _in_region(graph: Subgraph, *inputs: Any) -> list[Any]:
    """Return a graph's outputs. If a region cannot have them, as when a shape varies, the call is traced again."""
    region = current_trace().region
    try:
        return graph(*inputs)
    except TraceError as error:
        if region is None:
            raise
        region.give_up(error.args[0].rstrip("."), error.source)


def _like(values: Sequence[Any], earlier: Sequence[Any]) -> list[Any]:
    """Return the values. Inside a region, raising here has the call traced again without it."""
    for new, old in zip(values, earlier, strict=True):
        if type(new) is not Tracer or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError("a value changes its shape or type.")
    return [*values]


class _MatchingBranches(Immutable):
    """Holds the second side of a branch to the shapes of the first. The region does not watch what it remembers."""

    _first: list[Any] | None = None

    def run(self, graph: Subgraph) -> list[Any]:
        results = _in_region(graph)
        self._first = self._first or results
        return _like(results, self._first)


@implements("If")
def branch(condition: Any, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    known = sizes_of(condition := condition.reshape(()))
    if known is not None or not _may_be_region():
        return (*(then_branch if (condition if known is None else known[0]) else else_branch)(),)
    sides = _MatchingBranches()
    return (*cond(condition, lambda: sides.run(then_branch), lambda: sides.run(else_branch)),)


@implements("Loop")
def loop(limit: Any, condition: Any, *carried: Any, body: Subgraph, outputs: int) -> tuple[Any, ...]:
    limit, count = None if limit is None else limit.reshape(()), len(carried)
    start = [array(0), array(True) if condition is None else condition.reshape(()), *carried]

    def goes_on(state: Sequence[Any]) -> Any:
        return state[1] if limit is None else state[1] & (state[0] < limit)

    def iteration(state: Sequence[Any], run: Subgraph = body) -> tuple[list[Any], list[Any]]:
        again, *results = run(state[0], state[1].reshape(() if condition is None else condition.shape), *state[2:])
        again = state[1] if condition is None else again.reshape(())  # without one, the body's is ignored
        return [array(state[0] + 1), again, *results[:count]], results[count:]

    def steady(state: Sequence[Any], _: None = None) -> tuple[list[Any], list[Any]]:
        new, rows = iteration(state := [*map(array, state)], functools.partial(_in_region, body))
        return _like(new, state), rows

    if not _may_be_region(*carried):
        state, collected = start, []
        while goes_on(state):
            state, rows = iteration(state)
            collected.append(rows)
        if outputs > count and not collected:
            raise ValueError("it makes no iteration, so the shapes of its stacked outputs are unknown.")
        return (*state[2:], *map(np.stack, zip(*collected)))
    if condition is None and limit is not None:
        (length,) = sizes(limit)
    else:
        last = while_loop(goes_on, lambda state: steady(state)[0], start)
        if outputs <= count:
            return (*last[2:],)
        (length,) = sizes(array(last[0]))  # stacking needs the length first
    last, stacked = scan(steady, start, length=maximum(length, 0))
    return (*last[2:], *stacked)


@implements("Scan")
def scanned(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    count = len(inputs) - num_scan_inputs

    def step(state: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = _in_region(body, *state, *rows)
        return results[:count], results[count:]

    ins: Any = itertools.zip_longest(inputs[count:], scan_input_axes, scan_input_directions, fillvalue=0)
    state, stacked = scan(step, [*inputs[:count]], [np.moveaxis(x, axis, 0)[:: 1 - 2 * back] for x, axis, back in ins])
    outs: Any = itertools.zip_longest(stacked, scan_output_axes, scan_output_directions, fillvalue=0)
    return (*state, *[np.moveaxis(y[:: 1 - 2 * back], 0, axis) for y, axis, back in outs])
