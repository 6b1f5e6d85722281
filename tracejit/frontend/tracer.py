"""The stand-in for an array. Views and mutation end here, and never reach the graph.

A tracer is a storage cell and a chain of views. A read replays the chain on the cell's current value. A write
inverts the chain and rebinds the cell, so every alias sees it. `numpy_api.protocols` adds the methods.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracejit.errors import Source, TraceError
from tracejit.frontend.trace import Trace, current_trace, refuse
from tracejit.ir import ops
from tracejit.ir.graph import Shape, Value, current_builder
from tracejit.ir.index import dense_strides


@dataclass(eq=False)
class Storage:
    value: Value
    strides: Shape
    trace: Trace
    written_at: Source | None = None
    uses: int = 0  # reads and writes so far
    # Weak references to arrays that NumPy would have made views of this memory, but that are copies.
    untracked_views: list[Callable[[], object]] = field(default_factory=list)


@dataclass(frozen=True)
class Row:
    """The view at a computed position of the first axis."""

    position: Value


View = ops.Reshape | ops.Transpose | ops.Slice | ops.Broadcast | Row


def _look(view: View, base: Value) -> Value:
    return ops.Gather()(base, view.position) if isinstance(view, Row) else view(base)


def _put(view: View, base: Value, seen: Value) -> Value:
    """`base`, changed so that `view` shows `seen`."""
    match view:
        case Row(position):
            return ops.Scatter(accumulate=False)(base, seen, position)
        case ops.Slice(section):
            return ops.Update(section)(base, seen)
        case ops.Transpose(order):
            return ops.Transpose(ops.inverse(order))(seen)
    return ops.reshape(seen, base.shape)


def _extended(views: tuple[View, ...], view: View) -> tuple[View, ...]:
    """Slices of slices are merged, so that a write through them updates no more than it must."""
    if views and isinstance(view, ops.Slice) and isinstance(views[-1], ops.Slice):
        return (*views[:-1], ops.Slice(views[-1].section.narrowed(view.section)))
    if views and isinstance(view, ops.Reshape) and isinstance(views[-1], ops.Reshape):
        return (*views[:-1], view)
    return (*views, view)


class Tracer:
    """`python_type` is what it stands for: ndarray, a NumPy scalar type, bool, or float (which is weakly typed)."""

    __slots__ = ("_seen", "dtype", "element_strides", "python_type", "shape", "storage", "views", "writable")

    storage: Storage
    views: tuple[View, ...]
    shape: Shape
    dtype: np.dtype
    element_strides: Shape
    python_type: type
    writable: bool
    _seen: tuple[Value, Value] | None

    def __init__(self, **fields: Any) -> None:
        for name, value in {"_seen": None, **fields}.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def holding(
        value: Value, strides: Shape | None = None, python_type: type = np.ndarray, writable: bool = True
    ) -> Any:
        """A tracer with memory of its own."""
        strides = dense_strides(value.shape) if strides is None else strides
        return Tracer(
            storage=Storage(value, strides, current_trace()),
            views=(),
            shape=value.shape,
            dtype=value.dtype,
            element_strides=strides,
            python_type=python_type,
            writable=writable,
        )

    def viewed(self, view: View, shape: Shape, strides: Shape) -> Any:
        if self.python_type is not np.ndarray:  # a scalar's views are of a copy
            return Tracer.holding(self.read()).viewed(view, shape, strides)
        return Tracer(
            storage=self.storage,
            views=_extended(self.views, view),
            shape=shape,
            dtype=self.dtype,
            element_strides=strides,
            python_type=np.ndarray,
            writable=self.writable and not isinstance(view, ops.Broadcast),
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the user's `isinstance(x, np.ndarray)` holds. Our own code must use `type(x)`."""
        return self.python_type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> bool:
        return self.storage.value.known and all(v.position.known for v in self.views if isinstance(v, Row))

    def _current(self) -> Value:
        if self.storage.trace is not current_trace():
            raise TraceError("a traced value was kept from an earlier call. Pass it in as an argument instead.")
        self.storage.uses += 1
        return self.storage.value

    def read(self) -> Value:
        base = value = self._current()
        if self._seen and self._seen[0] is base:
            return self._seen[1]
        for view in self.views:
            value = _look(view, value)
        object.__setattr__(self, "_seen", (base, value))
        return value

    def write(self, value: Value) -> None:
        assert (value.shape, value.dtype) == (self.shape, self.dtype)
        if not self.writable:
            raise ValueError("assignment destination is read-only")
        if any(view() is not None for view in self.storage.untracked_views):
            refuse("this array shares memory with one that NumPy made from it. Copy one of them before writing.")
        bases = [self._current()]
        for view in self.views[:-1]:
            bases.append(_look(view, bases[-1]))
        for view, base in reversed(list(zip(self.views, bases))):
            value = _put(view, base, value)
        self.storage.value, self.storage.written_at = value, current_builder().source

    def concrete(self, purpose: str) -> Any:
        """A copy of the contents, which must not depend on the function's inputs."""
        if not self.known:
            refuse(
                f"{purpose} needs the contents of a {self.dtype}{list(self.shape)} array, which are not known until "
                "the call runs. Select with np.where rather than branching, or move this outside the function."
            )
        array = np.array(current_trace().array(self.read()))
        return array if self.python_type is np.ndarray else self.python_type(array[()])

    def __repr__(self) -> str:
        return f"Tracer({self.dtype}{list(self.shape)})"
