"""What a boolean mask selects, kept at full length for as long as nothing asks how many elements that is.

`x[mask]` is a tracer without a shape or storage, and a `Selection`. Functions that know of selections work on its
full array, which has a fixed shape. Any other code reaches for the shape, and thereby makes it an ordinary tracer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core import strides
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, specimen
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, ArrayType, Value, current_builder, has_sizes
from tracejit.ir.ops.library import Library, Routine
from tracejit.ir.sizes import maximum

_FEWEST_FOR_NUMPY = 4096  # elements of a mask, from which NumPy finds the true ones sooner than a scan and a scatter


@dataclass(eq=False)
class Selection:
    full: Any  # a tracer with every element of the mask along `axis`, chosen or not
    mask: Value
    axis: int
    coordinate: int | None = None  # it is this result of np.nonzero(mask), unless it has been written to
    is_tamed: bool = False  # `full` began as a `where` that has put ones for what is not chosen
    owner: Tracer | None = None  # the selection whose memory it shares
    views: list[tuple[Tracer, Callable[[Any], Any]]] = field(default_factory=list)  # and how each is made
    source: Source = field(default_factory=lambda: current_builder().source)

    @property
    def chosen(self) -> Value:
        """The mask, in the shape of `full`."""
        trailing = (1,) * (self.full.ndim - 1 - self.axis)
        return ops.broadcast(ops.reshape(self.mask, (self.mask.type.size, *trailing)), self.full.shape)

    def filled(self, number: Any) -> Any:
        """Return the full array, with `number` for what is not chosen."""
        return Tracer.holding(ops.where(self.chosen, self.full.read(), number), self.full.element_strides)

    def traced_shape(self) -> tuple[Any, ...]:
        length, shape = Tracer.holding(count(self.mask), (), int), self.full.shape
        return (*shape[: self.axis], length, *shape[self.axis + 1 :])

    def settle(self, tracer: Tracer) -> None:
        """Give `tracer`, and all that share its memory, their true length."""
        if self.owner is not None:
            self.owner.shape  # noqa: B018
            return
        builder = current_builder()
        user, builder.source = builder.source, self.source
        length = current_trace().lengths.size_of(count(self.mask), is_count=True)
        full = self.full
        if self.is_tamed and full.storage.written_at is None and not current_trace().differentiates:
            full = Tracer.holding(full.read().operands[1], full.element_strides)  # what is not chosen is never read
        moved = np.moveaxis(full, self.axis, 0)
        value = ops.Gather()(moved.read(), _positions(self.mask, length))
        gathered = Tracer.holding(value, strides.selection(value.shape, 0, moved.element_strides[1:]))
        tracer.become(np.moveaxis(gathered, 0, self.axis))
        builder.source = user
        pending = [(tracer, self)]
        while pending:
            owner, selection = pending.pop()
            for view, make in selection.views:
                assert view.selection is not None
                pending.append((view, view.selection))
                view.become(make(owner))


def is_selected(x: Any) -> bool:
    return type(x) is Tracer and type(x.selection) is Selection


def selected(full: Any, mask: Value, axis: int, tame: bool = False) -> Any:
    """Return the selection that a mask makes.

    With `tame`, what is not chosen is replaced by ones, so that no NaN and no derivative passes through it.
    """
    selection = Selection(full, mask, axis)
    if tame and full.dtype.kind not in "biu":
        selection.full = selection.filled(1)
        selection.is_tamed = selection.full.read().op == ops.Map("where")
    return Tracer.selecting(selection)


def count(mask: Value) -> Value:
    return ops.Reduce("add", tuple(range(len(mask.shape))))(ops.cast(mask, INT64))


def ranks(mask: Value) -> Value:
    """Return, flattened, where each chosen element lies in the selection."""
    return ops.Cumulative("add", 0)(ops.cast(ops.reshape(mask, (mask.type.size,)), INT64)) - 1


@dataclass(frozen=True)
class _Positions(Routine):
    """The routine that gives the positions of the true elements of a vector, of which there should be `length`.

    After a failed guard there are not, and then the positions are nonsense.
    """

    def run(self, mask: np.ndarray, length: np.ndarray) -> np.ndarray:
        (found,) = mask.nonzero()
        return found if len(found) == length else np.resize(found, int(length))

    def decomposed(self, *operands: Value) -> list[Value] | None:
        mask, op = operands[0], operands[1].op
        if isinstance(op, ops.SizeValue):
            return [_packed(mask, op.size)]
        return [_packed(mask, int(op.number))] if isinstance(op, ops.Full) else None


def _packed(mask: Value, length: int) -> Value:
    """Return what `_Positions` does, by a scatter. The other positions go after those, each to its own place."""
    everywhere, rank = ops.Iota(ArrayType(mask.shape, INT64))(), ranks(mask)
    places = ops.where(mask, rank, everywhere - rank + (length - 1))
    room = ops.full(0, ArrayType((maximum(mask.type.size, length, 1),), INT64))
    packed = ops.Scatter(accumulate=False, distinct=True)(room, everywhere, places)
    return ops.Slice(ops.Section.box((0,), (length,)))(packed)


def _positions(mask: Value, length: int) -> Value:
    """Return the flat positions of the chosen elements."""
    flat, size = ops.reshape(mask, (mask.type.size,)), mask.type.size
    is_small = not has_sizes((size, length)) and size < _FEWEST_FOR_NUMPY
    if is_small or current_trace().region is not None:
        return _packed(flat, length)
    step = Library("nonzero", _Positions(), (ArrayType((length,), INT64),))
    return step(flat, ops.full(length, ArrayType((), INT64)))


def nonzero(mask: Value) -> tuple[Any, ...]:
    found = []
    for axis, extent in enumerate(mask.shape):
        line = ops.Iota(ArrayType((extent, *[1] * (len(mask.shape) - 1 - axis)), INT64))()
        full = Tracer.holding(ops.reshape(ops.broadcast(line, mask.shape), (mask.type.size,)))
        found.append(Tracer.selecting(Selection(full, mask, 0, coordinate=axis)))
    return tuple(found)


def shared(operands: Sequence[Any]) -> tuple[Value, int] | None:
    """Return the mask and its axis, counted from the end, if the operands broadcast together whatever it holds."""
    shapes = [np.shape(specimen(x)) for x in operands if not is_selected(x)]
    selections = [x.selection for x in operands if is_selected(x)]
    if not selections:
        return None
    mask, axis = selections[0].mask, selections[0].axis - selections[0].full.ndim
    if any(other.axis - other.full.ndim != axis or not are_same(other.mask, mask) for other in selections[1:]):
        return None
    return (mask, axis) if all(len(shape) < -axis or shape[axis] == 1 for shape in shapes) else None


def unselected(x: Any) -> Any:
    return x.selection.full if is_selected(x) else x


def viewed(x: Any, make: Callable[[Any], Any], axis: int) -> Any:
    """Return the view make(x), which must keep the selection's axis whole and put it at `axis`."""
    view = selected(as_array(make(x.selection.full)), x.selection.mask, axis)
    view.selection.owner = x
    x.selection.views.append((view, make))
    return view
