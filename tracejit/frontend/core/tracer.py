"""The stand-in for an array. Views and mutation end here, and never reach the graph.

A tracer is a storage cell and a chain of views. A read replays the chain on the cell's current value. A write
inverts the chain and rebinds the cell, so every alias sees it.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import PACKAGE_FOLDER, Source, TraceError
from tracejit.frontend.core.host_values import pin_contents
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.special_methods import OperatorMixin, special, text_method
from tracejit.frontend.core.trace import Trace, current_trace, refuse, refuse_opaque
from tracejit.frontend.core.views import BasicView, ViewStep, Write, look, put, stored_part, whole
from tracejit.ir import ops
from tracejit.ir.dtypes import part_dtype
from tracejit.ir.graph import BOOL, ArrayType, Shape, Value, current_builder, has_sizes
from tracejit.ir.index import dense_strides
from tracejit.ir.ops.complex import Component
from tracejit.ir.sizes import Size


def reads_sizes(frame: FrameType, attribute: str) -> bool:
    """Return whether this package's own code is reading an attribute, and not on behalf of a caller that names it."""
    return frame.f_code.co_filename.startswith(PACKAGE_FOLDER) and attribute in frame.f_code.co_names


class Origin(NamedTuple):
    """The library call that returned an array which NumPy made a view, and which the trace holds as a copy."""

    name: str
    source: Source
    repeat: Callable[..., list[Any]] | None = None  # gives the call's results again, if that is possible
    operands: tuple[Tracer | Value, ...] = ()  # for `repeat`. The tracers are those whose memory the results show
    number: int = 0  # of this one among the results

    @property
    def subject(self) -> str:
        """The array, as a refusal speaks of it."""
        is_carried = self.source.operation == "loop"
        return "an array that it rebinds" if is_carried else f"what `{self.name}` returns here"


@dataclass(eq=False)
class Storage:
    value: Value
    strides: Shape
    trace: Trace
    region: Any  # that it was made in
    written_at: Source | None = None
    uses: int = 0  # reads and writes so far
    # Weak references to arrays that NumPy would have made views of this memory, but that are copies.
    untracked_views: list[Callable[[], object]] = field(default_factory=list)
    # What has been read from it and checked, in some region, as an index into an axis of some extent, made positive.
    positions: dict[tuple[Value, int, Any], Value] = field(default_factory=dict)
    writes: dict[Value, Write] = field(default_factory=dict)  # by the contents that each has left
    rebound: dict[Value, Value] = field(default_factory=dict)  # the contents before each region, by those after it
    has_plain_writes: bool = True  # each so far has been one update or scatter of just the elements that it wrote
    origin: Origin | None = None  # until it is written to
    _stand_in: Storage | None = None

    @property
    def identity(self) -> Storage:
        """A key that is what it has in common with its stand-in, and with no other storage."""
        return self._stand_in or self

    def stand_in(self) -> Storage:
        """Return a storage for the same memory as it is now, to refer to without keeping this one alive."""
        if self._stand_in is None:
            self._stand_in = Storage(self.value, self.strides, self.trace, self.region, origin=self.origin)
        return self._stand_in

    def share_memory(self, other: Storage, apart: Container[Storage] = ()) -> None:
        """Note that in NumPy it is a view of `other`, and so may overlap the other views of that, except `apart`.

        Neither of two such arrays may be written while the other is alive.
        """
        other.untracked_views = [reference for reference in other.untracked_views if reference() is not None]
        for array in [other, *[reference() for reference in other.untracked_views]]:
            if type(array) is Storage and array is not self and array not in apart:
                array.untracked_views.append(weakref.ref(self))
                self.untracked_views.append(weakref.ref(array))

    @property
    def is_overwritten(self) -> bool:
        """Whether every element is known to have been written."""
        write = self.writes.get(self.value)
        while write is not None and not write.is_whole:
            write = self.writes.get(write.before)
        return write is not None


class Tracer(OperatorMixin):
    """The stand-in for an array, or for a scalar that is computed from arrays.

    `python_type` is what it stands for: ndarray, a NumPy scalar type, or one of Python's weakly typed numbers.

    A symbolic shape is kept in `extents` alone. Reading `shape` then goes by `__getattr__`, which gives sizes to this
    package's code and numbers to any other.
    """

    __slots__ = (
        "_seen",
        "dtype",
        "element_strides",
        "extents",
        "python_type",
        "selection",
        "shape",
        "storage",
        "views",
        "writable",
    )

    storage: Storage
    views: tuple[ViewStep, ...]
    shape: Shape
    extents: Shape
    dtype: np.dtype
    element_strides: Shape
    python_type: type
    writable: bool
    selection: Any  # see `masks` and `padded`. Until it is None, storage, views, shape and strides are missing
    _seen: tuple[Value, Value] | None

    def __init__(
        self,
        storage: Storage,
        views: tuple[ViewStep, ...],
        shape: Shape,
        strides: Shape,
        python_type: type,
        writable: bool,
    ) -> None:
        _set_methods(self, storage.trace.semantics.array_methods)
        _set_storage(self, storage)
        _set_views(self, views)
        _set_extents(self, shape)
        if not (storage.trace.sizes.values and Size in map(type, shape)):
            _set_shape(self, shape)
        dtype = storage.value.dtype
        _set_dtype(self, part_dtype(dtype) if dtype.kind == "c" and Component in map(type, views) else dtype)
        _set_strides(self, strides)
        _set_python_type(self, python_type)
        _set_writable(self, writable)
        _set_selection(self, None)
        _set_seen(self, None)

    @staticmethod
    def holding(
        value: Value, strides: Shape | None = None, python_type: type = np.ndarray, writable: bool = True
    ) -> Any:
        """Return a tracer with memory of its own."""
        strides = dense_strides(value.shape) if strides is None else strides
        trace = current_trace()
        return Tracer(Storage(value, strides, trace, trace.region), (), value.shape, strides, python_type, writable)

    @staticmethod
    def selecting(selection: Any) -> Any:
        tracer = object.__new__(Tracer)
        _set_methods(tracer, selection.full._methods)
        _set_dtype(tracer, selection.full.dtype)
        _set_python_type(tracer, np.ndarray)
        _set_selection(tracer, selection)
        return tracer

    def become(self, other: Tracer) -> None:
        Tracer.__init__(
            self, other.storage, other.views, other.shape, other.element_strides, np.ndarray, other.writable
        )

    @property
    def part(self) -> BasicView:
        """The last view, if basic indexing can go on from it, and otherwise the whole of what that shows."""
        views = self.views
        return views[-1] if views and type(views[-1]) is BasicView else whole(self.shape)

    def viewed(self, view: ViewStep, shape: Shape, strides: Shape) -> Any:
        """Return a tracer for a view of this one.

        A `BasicView` must be derived from `self.part`. Like a reshape of a reshape, it takes the other's place.
        """
        if self.python_type is not np.ndarray:  # a scalar's views are of a copy
            return Tracer.holding(self.read()).viewed(view, shape, strides)
        views, kind = self.views, type(view)
        merges = (kind is BasicView or kind is ops.Reshape) and views and type(views[-1]) is kind
        writable = self.writable and kind is not ops.Broadcast and kind is not ops.Window
        return Tracer(self.storage, (*(views[:-1] if merges else views), view), shape, strides, np.ndarray, writable)

    def read_only(self) -> Any:
        return self.with_writable(False)

    def with_writable(self, writable: bool) -> Any:
        return Tracer(self.storage, self.views, self.shape, self.element_strides, self.python_type, writable)

    def stand_in(self) -> Tracer:
        """Return the same view of its storage's stand-in."""
        return Tracer(self.storage.stand_in(), self.views, self.shape, self.element_strides, np.ndarray, self.writable)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class that the tracer stands for, so that the user's `isinstance(x, np.ndarray)` holds.

        Our own code must use `type(x)`.
        """
        return self.python_type

    @property
    def ndim(self) -> int:
        return len(self.extents if self.selection is None else self.selection.full.extents)

    @property
    def size(self) -> int:
        if self.selection is not None:
            return self._methods["size"](self)
        size = math.prod(self.extents)
        return number_of(size) if type(size) is Size and not reads_sizes(sys._getframe(1), "size") else size

    @property
    def known(self) -> bool:
        if self.selection is not None:
            return False
        parts = [view for view in self.views if isinstance(view, BasicView)]
        positions = [position for view in parts for _, position in view.computed + view.lengths]
        is_known = self.storage.value.known and all(position.known for position in positions)
        return is_known and not (self.storage.trace.sizes.values and has_sizes(self.views))

    def _current(self) -> Value:
        storage = self.storage
        if storage.trace is not current_trace():
            raise TraceError("a traced value was kept from an earlier call. Pass it in as an argument instead.")
        if storage.region is not None and not (storage.region.is_open or storage.value.known):
            storage.region.give_up("keeping a value for later")
        storage.uses += 1
        return storage.value

    def read(self) -> Value:
        base = value = self._current()
        if not self.views:
            return base
        if self._seen and self._seen[0] is base:
            return self._seen[1]
        for view in self.views:
            value = look(view, value)
        _set_seen(self, (base, value))
        return value

    def read_part(self, part: BasicView) -> Value:
        """Return what the view `part` shows, without a tracer for it."""
        value = self._current()
        for view in self._views_before_part():
            value = look(view, value)
        return part.look(value)

    def _views_before_part(self) -> tuple[ViewStep, ...]:
        views = self.views
        return views[:-1] if views and type(views[-1]) is BasicView else views

    def write(self, value: Value, mask: Value | None = None) -> None:
        """Store `value` in every element, or only where `mask` is true."""
        assert value.shape == self.shape and value.dtype == self.dtype
        self._change(self.part.put, value if mask is None else ops.where(mask, value, self.read()), mask)

    def write_changes(self, value: Value) -> None:
        """Take on the contents of a copy in which some elements, nobody knows which, have been written."""
        self._change(self.part.put, value, None, is_exact=False)

    def write_part(self, part: BasicView, value: Value) -> None:
        self._change(part.put, value, None)

    def scatter(self, value: Value, indices: Sequence[Value], combine: str | None, mask: Value | None = None) -> None:
        """Stores or combines at `indices`, one for each leading axis.

        Where `mask` is false, the caller has seen to it that `value` makes no difference, so it need not be stored.
        """
        part = self.part
        self._change(lambda base, new: part.scatter(base, new, indices, combine), value, mask)

    def _change(
        self, change: Callable[[Value, Value], Value], part: Value, mask: Value | None, is_exact: bool = True
    ) -> None:
        """Replace the array that `self.part` is a part of with change(array, part)."""
        storage = self.storage
        if not self.writable:
            raise ValueError("assignment destination is read-only")
        if storage.untracked_views and any(view() is not None for view in storage.untracked_views):
            storage.trace.loops.require_unlisted([view() for view in storage.untracked_views])
            refuse("this array shares memory with another that is in use. Copy one of them before writing.")
        value, steps = self._current(), []
        if (region := storage.trace.region) is not None:
            region.note_write(storage)
        for view in (views := self._views_before_part()):
            if type(view) is ops.Window or type(view) is ops.Broadcast:
                refuse("this writes through a view whose elements may overlap. Write to the array that it shows.")
            steps.append((view, value))
            value = look(view, value)
        storage.written_at, storage.origin, storage._stand_in = current_builder().source, None, None
        if mask is not None:  # it is arranged as the part will be
            blank = ops.full(False, ArrayType(value.shape, BOOL))
            mask = stored_part(blank, change(blank, mask))
        old, new = value, change(value, part)
        if new is old:
            return
        value = new
        for view, base in reversed(steps):
            value = put(view, base, value)
        storage.has_plain_writes &= is_exact and not views and mask is None
        if is_exact:
            storage.writes[value] = Write(storage.value, value, views, old, new, stored_part(old, new), mask)
        storage.value = value

    def make_known(self) -> bool:
        """Return whether its contents depend on nothing but constants and sizes, and if so pin those sizes."""
        return self.known or (self.selection is None and pin_contents(current_trace(), self.read()))

    def concrete(self, purpose: str) -> Any:
        """Return a copy of the contents.

        The sizes that they depend on are pinned. If they depend on the inputs, they must be one integer, which becomes
        a guard.
        """
        trace, is_fixed = current_trace(), self.make_known()
        if not is_fixed and not (self.dtype.kind in "biu" and self.size == 1):
            refuse_opaque(
                f"{purpose} needs the contents of a {self.dtype}{list(self.shape)} array, which are not known until "
                "the call runs. Keep it as an array, or move this outside the function."
            )
        value = self.read()
        array = np.array(trace.array(value) if is_fixed or value.known else trace.guard(value))
        return array if self.python_type is np.ndarray else self.python_type(array[()])

    def _summary(self, specification: str = "") -> str:
        return f"Tracer({self.dtype}{list(self.shape) if self.selection is None else ' selection'})"

    __str__, __repr__, __format__ = (
        text_method(str, _summary),
        text_method(repr, _summary),
        text_method(format, _summary),
    )
    __iadd__, __isub__, __imul__, __itruediv__ = map(special, ("iadd", "isub", "imul", "itruediv"))
    __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(special, ("ifloordiv", "imod", "ipow", "imatmul"))
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(special, ("iand", "ior", "ixor", "ilshift", "irshift"))
    __len__, __iter__, __contains__ = map(special, ("len", "iter", "contains"))
    __setitem__, __delitem__, __setattr__ = map(special, ("setitem", "delitem", "setattr"))
    __doc__ = property(special("doc"))
    __hash__ = property(special("hash"))


def traced_integer(value: Value) -> Any:
    """Return the Python integer that an int64 scalar stands for."""
    return current_trace().array(value).item() if value.known else Tracer.holding(value, (), int)


# Assigning to an attribute is refused, for the user's sake, so the slots are filled through their descriptors.
_set_storage, _set_views, _set_shape, _set_dtype, _set_strides = (
    vars(Tracer)[name].__set__ for name in ("storage", "views", "shape", "dtype", "element_strides")
)
_set_extents = vars(Tracer)["extents"].__set__
_set_methods = vars(OperatorMixin)["_methods"].__set__
_set_python_type, _set_writable, _set_selection, _set_seen = (
    vars(Tracer)[name].__set__ for name in ("python_type", "writable", "selection", "_seen")
)
