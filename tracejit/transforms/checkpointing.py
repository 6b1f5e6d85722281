"""`checkpoint`, which trades the memory of a backward pass for a second forward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tracejit import tree
from tracejit.frontend.core.trace import run_operation
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.core.views import Write
from tracejit.frontend.core.wrapper import WrappedAnnotations, Wrapper
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Node, Value, current_builder
from tracejit.jit import pickling
from tracejit.jit.api import Function, require_callable
from tracejit.transforms.tape import running_tapes

SomeFunction = TypeVar("SomeFunction", bound=Callable[..., Any])


def checkpoint(fn: SomeFunction) -> SomeFunction:
    """Return `fn`, whose intermediate values are computed again in the backward pass instead of being kept.

    Its Python code runs once, so its effects happen once, and both passes see the same random numbers.
    """
    require_callable("checkpoint", fn)
    return cast(SomeFunction, Checkpointed(fn))


class Checkpointed(Wrapper):
    """A function that keeps only its inputs for a backward pass. Unless it is being differentiated, it is just that."""

    __annotations__ = WrappedAnnotations()

    def __init__(self, fn: Function) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._definition = fn
        super().__init__(functools.partial(_call, fn))

    def __reduce__(self) -> str | tuple:
        return pickling.reduced(self, self._definition)

    def __repr__(self) -> str:
        return f"<checkpoint {getattr(self, '__qualname__', self._definition)}>"


def _call(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not running_tapes():
        return fn(*args, **kwargs)
    start = len(current_builder().nodes)
    result = fn(*args, **kwargs)
    # An argument that it has overwritten is a result too.
    run_operation("checkpoint", _mark, [*tree.leaves(result), *args, *kwargs.values()], start)
    return result


def _mark(results: Sequence[Any], start: int) -> None:
    """Put a marker on each array that the builder's nodes from `start` on have computed.

    The arrays stay the same objects, so whatever shares their memory still does.
    """
    nodes = current_builder().nodes
    inside = {node: None for node in nodes[start:] if type(node.op) is not ops.Parameter}
    tracers = [x if x.selection is None else x.selection.full for x in results if type(x) is Tracer]
    marker, (kept, needs) = ops.Checkpoint(len(nodes)), _kept_values([*inside])
    for storage in dict.fromkeys(tracer.storage for tracer in tracers):
        value = storage.value
        if value in needs and is_inexact(value.dtype) and _may_replace(storage, inside):
            storage.value = marked = marker(value, *[x for n, x in enumerate(kept) if needs[value] >> n & 1])
            if storage.written_at is not None:
                storage.writes[marked] = Write(value, marked, (), value, marked, marked, None)


def _kept_values(nodes: Sequence[Node]) -> tuple[list[Value], dict[Value, int]]:
    """Return the values that `nodes` take from outside, and for each of their results a bit for each that it needs."""
    kept: dict[Value, int] = {}
    needs: dict[Value, int] = {}
    for node in nodes:
        bits = 0
        for value in node.inputs:
            if not value.known:
                bits |= needs[value] if value in needs else 1 << kept.setdefault(value, len(kept))
        needs |= {value: bits for value in node.outputs if not value.known}
    return [*kept], needs


def _may_replace(storage: Storage, inside: dict[Node, None]) -> bool:
    """Return whether an array may count as written throughout. The caller's may not, if it was written in part."""
    if storage.written_at is None or storage.is_overwritten:
        return True
    first = storage.value
    while first.node in inside and (first in storage.writes or first in storage.rebound):
        first = storage.writes[first].before if first in storage.writes else storage.rebound[first]
    return first.node in inside
