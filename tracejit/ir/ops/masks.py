"""Masks: which elements of a tangent or cotangent no selection has left out.

An element that is left out is zero, and stays zero whatever slope it meets. Any other zero times an infinite slope is
NaN, since the product could be anything. So a mask that keeps too much is safe: it gives NaN at worst.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Shape, Value, building, current_builder, has_sizes
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.complex import Complex, Component
from tracejit.ir.ops.constants import Full, Iota, constant, full
from tracejit.ir.ops.contraction import Bilinear, Contract, Conv
from tracejit.ir.ops.half_spaces import holds_everywhere
from tracejit.ir.ops.indexing import Scatter
from tracejit.ir.ops.library import Library
from tracejit.ir.ops.movement import (
    Broadcast,
    Movement,
    Pad,
    Reshape,
    Section,
    Transpose,
    broadcast,
    broadcast_shapes,
    reshape,
)
from tracejit.ir.ops.reduction import Reduce
from tracejit.ir.ops.scalar import Cast, Map, cast
from tracejit.ir.ops.selection import Independent, Kink, Reach, Select
from tracejit.ir.sizes import same

_MOST_EVALUATED = 100  # nodes
_LARGEST_EVALUATED = 1 << 20  # elements
_LARGEST_TABLE = 4096  # elements of a known condition. A larger one is used by its formula, which may need no memory
_AND, _INVERT = Map("bitwise_and"), Map("invert")
_SCALING = frozenset(map(Map, ("multiply", "divide", "scale", "multiply_add")))
ELEMENTWISE = Map, Cast, Independent, Kink, Component, Complex


class Mask(NamedTuple):
    """Where a mask is expected, None keeps every element."""

    kept: Value | np.ndarray  # an array if it is known while tracing
    reach: Reach


Masked = tuple[Value, Mask | None]


def nothing(shape: Shape) -> Mask:
    """Return the mask of an array of zeros."""
    return uniform(False, shape, Reach.ELEMENTS)


def uniform(keeps: bool, shape: Shape, reach: Reach) -> Mask:
    """Return a mask that keeps every element or none, even where None would not do."""
    return Mask(full(keeps, ArrayType(shape, BOOL)) if has_sizes(shape) else np.broadcast_to(keeps, shape), reach)


def counted(index: Value) -> Value | None:
    """Return what `index` is a broadcast of, if that holds 0, 1, 2, ... as `np.arange` does."""
    line = source = index.operands[0] if isinstance(index.op, Broadcast) else index
    while isinstance(source.op, Reshape):
        source = source.operands[0]
    return line if isinstance(source.op, Iota) else None


def keeps_all(kept: Value) -> bool:
    """Return whether a mask is true everywhere, whatever the sizes. It goes by how the mask is made."""
    while isinstance(kept.op, Movement) or (isinstance(kept.op, Reduce) and 0 not in kept.operands[0].shape):
        kept = kept.operands[0]
    if not isinstance(kept.op, Scatter):
        return isinstance(kept.op, Full) and bool(kept.op.number)
    base, part, *indices = kept.operands
    lines = [(counted(index), extent) for index, extent in zip(indices, base.shape) if extent != 1]
    if not all(line is not None and same(line.type.size, extent) for line, extent in lines) or 0 in part.shape:
        return False
    grid = broadcast_shapes(*[line.shape for line, _ in lines if line is not None])
    return same(math.prod(grid), math.prod(base.shape[: len(indices)])) and keeps_all(part)


def varying(kept: Value, reach: Reach) -> Mask | None:
    """Return the mask of a value that is not known. One that would be, but for its sizes, may keep everything."""
    return None if has_symbols() and (keeps_all(kept) or holds_everywhere(kept)) else Mask(kept, reach)


def nonzero(direction: Value) -> Mask:
    """Return the mask of a direction that is itself never differentiated. Its zeros hold their elements constant."""
    return Mask(cast(direction, BOOL), Reach.ELEMENTS)


def fixed(kept: np.ndarray, reach: Reach) -> Mask | None:
    return None if _narrowed(kept).all() else Mask(kept, reach)


def _mask_of(kept: Value, reach: Reach) -> Mask | None:
    """Return the mask that keeps these elements. A known mask is computed now, unless it is long or large."""
    nodes: dict[Node, None] = {}
    pending = [kept.node] if kept.known else []
    while pending and len(nodes) + len(pending) < _MOST_EVALUATED:
        assert pending[-1] is not None
        if missing := [x.node for x in pending[-1].inputs if x.node not in nodes]:
            pending += missing
        else:
            nodes[pending.pop()] = None  # type: ignore[index]
    if pending or not kept.known:
        return varying(kept, reach)
    if any(x.type.size > _LARGEST_EVALUATED for node in nodes for x in node.outputs):
        return None if keeps_all(kept) or holds_everywhere(kept) else Mask(kept, reach)
    return fixed(interpret(Graph((), tuple(nodes), (kept,)), [])[0], reach)


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Return a view without the repeats of a broadcast."""
    return array[(*[slice(None if stride else 1) for stride in array.strides], ...)]


def scales(node: Node, linear: set[Value]) -> bool:
    """Return whether this linear node multiplies element by element with something that may not be finite."""
    return node.op in _SCALING and not all(x in linear or _is_finite(x) for x in node.inputs)


def _is_finite(x: Value) -> bool:
    return isinstance(x.op, Full) and bool(np.isfinite(x.op.number))


def boolean_twin(node: Node, linear: set[Value]) -> Node:
    """Return the same linear node on masks, whose sums are disjunctions."""
    inputs = [Value(ArrayType(x.shape, BOOL)) if x in linear or is_inexact(x.dtype) else x for x in node.inputs]
    return Node(node.op, tuple(inputs), node.source)


def any_along(kept: Value, axes: Sequence[int]) -> Value:
    """Return whether any element is kept along some axes, which remain with one element each."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(kept.shape))
    if isinstance(kept.op, Full) and kept.type.size:
        return full(kept.op.number, kept.type.with_shape(shape))
    if isinstance(kept.op, Broadcast) and kept.type.size:
        return broadcast(any_along(kept.operands[0], axes), shape)
    if isinstance(kept.op, Scatter) and kept.op.accumulate and not kept.known:
        # One pick from each row, as a label makes, keeps the row whichever it is. The mask may then be known.
        base, part, *indices = kept.operands
        indices = [full(0, index.type) if axis in axes else index for axis, index in enumerate(indices)]
        is_made_of_sizes = all(isinstance(x.op, Full) or counted(x) for x in (base, *indices)) and keeps_all(part)
        if is_made_of_sizes or all(x.known for x in (base, part, *indices)):
            front = tuple(axis for axis in axes if axis < len(indices))
            kept = kept.op(any_along(base, front), part, *indices)
    if not (long := tuple(axis for axis in sorted(axes) if kept.shape[axis] != 1)):
        return kept
    return reshape(Reduce("maximum", long)(kept), shape)


def projected(kept: Value, labels: Shape, wanted: Shape, shape: Shape) -> Value:
    """Carry a mask from one array of a product to another, keeping the elements that meet any that is kept."""
    kept = any_along(kept, [axis for axis, label in enumerate(labels) if label not in wanted])
    order = sorted(range(len(labels)), key=lambda axis: (*wanted, *labels).index(labels[axis]))
    kept = reshape(Transpose(tuple(order))(kept), [n if w in labels else 1 for w, n in zip(wanted, shape)])
    return broadcast(kept, shape)


def by_stack(kept: Value, stacked: int, shape: Shape) -> Value:
    """Carry a mask through a step.

    It is for a step that mixes all elements, but does each position of its first `stacked` axes apart.
    """
    axes = tuple(range(max(len(kept.shape), len(shape))))
    others = [axis if axis < stacked else -1 - axis for axis in axes]
    return projected(kept, axes[: len(kept.shape)], tuple(others[: len(shape)]), shape)


def _complement(first: Value, second: Value) -> Value | None:
    """Return the disjunction of two masks, if they are the two sides of one selection."""
    if first.op is second.op is _AND and first.operands[0] is second.operands[0]:
        return first.operands[0] if _are_opposite(first.operands[1], second.operands[1]) else None
    return full(True, first.type) if _are_opposite(first, second) else None


def _keeps_none(kept: Value | np.ndarray) -> bool:
    return not _narrowed(kept).any() if isinstance(kept, np.ndarray) else type(kept.op) is Full and not kept.op.number


def _are_opposite(first: Value, second: Value) -> bool:
    return any(a.op is _INVERT and a.operands[0] is b for a, b in ((first, second), (second, first)))


class Masks:
    """Computes with masks: in NumPy while they are known, and otherwise in the current builder."""

    def __init__(self) -> None:
        self._constants: dict[tuple, np.ndarray] = {}  # so that a loop's iterations share theirs
        self._latest: tuple[np.ndarray, Value] | None = None
        self._formulas: dict[int, tuple[np.ndarray, Value]] = {}  # by the id of the array, which this keeps alive

    def value(self, mask: Mask | None, shape: Shape) -> Value:
        if mask is None:
            return full(True, ArrayType(shape, BOOL))
        if isinstance(kept := mask.kept, Value):
            return kept
        if id(kept) in self._formulas:
            return broadcast(self._formulas[id(kept)][1], shape)
        if self._latest is None or self._latest[0] is not kept:
            self._latest = kept, broadcast(self._constant(kept), shape)
        return self._latest[1]

    def _constant(self, kept: np.ndarray) -> Value:
        """Return a known mask as the smallest constant that can hold it, since a kernel has to read it."""
        kept = _narrowed(kept)
        for axis in range(kept.ndim):
            if kept.shape[axis] > 1 and (kept == (first := kept.take([0], axis))).all():
                kept = first
        if kept.size > 1:
            lines = [np.flatnonzero(kept.any(tuple({*range(kept.ndim)} - {axis}))) for axis in range(kept.ndim)]
            box = Section.box([int(line[0]) for line in lines], [int(line[-1] - line[0]) + 1 for line in lines])
            if kept[box.slices].all():
                return Pad(box, kept.shape)(full(True, ArrayType(box.counts, BOOL)))
        return constant(self._constants.setdefault((kept.shape, kept.tobytes()), kept.copy()))

    def computed(self, function: Callable[..., Value], masks: Sequence[Mask], reach: Reach) -> Mask | None:
        """Return the mask that `function` computes from the values of `masks`.

        If the result is known, it leaves no nodes behind.
        """
        arrays = [mask.kept for mask in masks if isinstance(mask.kept, np.ndarray)]
        if len(arrays) < len(masks):
            return _mask_of(function(*[self.value(mask, mask.kept.shape) for mask in masks]), reach)
        with building(Builder(current_builder().source)) as scratch:
            found = _mask_of(function(*[broadcast(constant(_narrowed(x)), x.shape) for x in arrays]), reach)
        if found is not None and isinstance(found.kept, Value):
            current_builder().nodes += scratch.nodes
        return found

    def either(self, first: Mask | None, second: Mask | None) -> Mask | None:
        if first is None or second is None:
            return None
        (a, b), reach = (first.kept, second.kept), max(first.reach, second.reach)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return fixed(np.broadcast_to(_narrowed(a) | _narrowed(b), a.shape), reach)
        for kept, other in (a, b), (b, a):
            if kept is other or _keeps_none(other):
                return Mask(kept, reach)
        a, b = self.value(first, a.shape), self.value(second, a.shape)
        return _mask_of(_complement(a, b) or a | b, reach)

    def chosen(self, mask: Mask | None, node: Node, position: int) -> Mask | None:
        """Return what a `Select` leaves of `mask` on the side of its operand at `position`."""
        assert isinstance(node.op, Select)
        if not (reach := node.op.reach):
            return mask
        condition = node.inputs[0] if position == 1 else _INVERT(node.inputs[0])
        if mask is not None:
            condition, reach = self.value(mask, condition.shape) & condition, max(reach, mask.reach)
        found = _mask_of(condition, reach)
        if found and isinstance(found.kept, np.ndarray) and _narrowed(found.kept).size > _LARGEST_TABLE:
            self._formulas[id(found.kept)] = found.kept, condition
        return found

    def guarded(self, x: Value, mask: Mask | None) -> Value:
        """Return `x` with zeros where the mask leaves it out."""
        return x if mask is None else Select(mask.reach)(self.value(mask, x.shape), x, full(0, x.type))

    def past_product(self, mask: Mask, function: Callable[[Value], Value]) -> Mask | None:
        return self.computed(function, [mask], Reach.ELEMENTS if mask.reach is Reach.NEAREST_PRODUCT else mask.reach)

    def past_step(self, op: Library, mask: Mask | None, shape: Shape) -> Mask | None:
        if mask is None or mask.reach < Reach.NEAREST_PRODUCT:
            return None
        return self.past_product(mask, lambda kept: by_stack(kept, op.stacked, shape))


def labels_of(op: Bilinear, mask: Mask | None) -> tuple[Shape, Shape, Shape] | None:
    """Return the axes of a product's operands and result, if the mask reaches into it. Matching axes share a label."""
    if isinstance(op, Contract) and mask is not None and mask.reach >= Reach.NEAREST_PRODUCT:
        return op.left, op.right, op.result
    if isinstance(op, Conv) and mask is not None and mask.reach >= Reach.CONVOLUTIONS:
        rank = len(op.geometry.x)  # only the images are told apart
        left, right, result = (
            (0 if role != "w" else -1, *range(n * rank + 1, (n + 1) * rank))
            for n, role in enumerate(op.roles + op.mode)
        )
        return left, right, result
    return None
