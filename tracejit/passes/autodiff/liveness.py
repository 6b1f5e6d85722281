"""The masks of a backward pass's cotangents, which follow the cotangents themselves step by step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import Node, Shape, Value, has_sizes, same_shape
from tracejit.ir.ops import Reach, Section
from tracejit.ir.ops.masks import (
    ELEMENTWISE,
    Mask,
    Masks,
    any_along,
    boolean_twin,
    fixed,
    nothing,
    scales,
    uniform,
    varying,
)
from tracejit.ir.ops.movement import Linear
from tracejit.ir.ops.region_rules import varies
from tracejit.ir.sizes import Size, same
from tracejit.passes.autodiff.cotangents import Cotangents


class Liveness:
    """A backward analysis of the elements of each value that some use of it has kept.

    As with cotangents, a step costs what it touches.

    Only the masks that may yet meet a slope are `wanted`: those of the `inputs` that are given, and of later products.
    """

    def __init__(self, nodes: Sequence[Node], linear: set[Value], inputs: Iterable[Value]) -> None:
        self.masks, self.wanted, self._linear = Masks(), set(inputs), linear
        for node in nodes:
            only_moves = isinstance(node.op, (*ELEMENTWISE, Linear, ops.Reduce, ops.Cumulative))
            if not only_moves or scales(node, linear) or not self.wanted.isdisjoint(node.inputs):
                self.wanted.update(node.outputs)
        # A mask is the union of its entries in these.
        self._whole: set[Value] = set()
        self._plain: dict[Value, Mask] = {}
        self._sections: dict[Value, np.ndarray] = {}  # what is known of slices and updates, changed in place
        # There a symbolic axis has one element, which stands for all.
        self._running = Cotangents(nodes, linear)  # and what is not known
        self._reach: dict[Value, Reach] = {}  # of those two
        self._read: dict[Value, int] = {}  # how many elements its slices have

    def _is_open(self, value: Value) -> bool:
        return value in self.wanted and value not in self._whole

    def add(self, value: Value, mask: Mask | None) -> None:
        if self._is_open(value):
            if value in self._plain:
                mask = self.masks.either(self._plain.pop(value), mask)
            if mask is None:
                self._whole.add(value)
            else:
                self._plain[value] = mask

    def _extend(self, value: Value, reach: Reach) -> None:
        self._reach[value] = max(self._reach.get(value, reach), reach)

    def through_slice(self, node: Node, mask: Mask | None) -> None:
        """Add the mask of a slice to that of the array which it was taken from."""
        assert isinstance(node.op, ops.Slice)
        self._add_at(node, node.inputs[0], node.op.section, mask)

    def _add_at(self, node: Node, value: Value, section: Section, mask: Mask | None) -> None:
        if not self._is_open(value):
            return
        self._extend(value, mask.reach if mask else Reach.ELEMENTS)
        self._read[value] = self._read.get(value, 0) + math.prod(section.counts)
        known = _without_sizes(section, value.shape)
        if is_element := same(math.prod(section.counts), 1):
            self._set_running(value)
        if known is None or varies(mask) or (is_element and self._running.has_running(value)):
            self._running.add_at(node, value, section, self.masks.value(mask, section.counts))
            return
        if value not in self._sections:
            self._sections[value] = np.zeros([1 if type(extent) is Size else extent for extent in value.shape], bool)
        self._sections[value][known.slices] |= True if mask is None else mask.kept

    def _take_reach(self, value: Value) -> Reach:
        """Remove and return how far a value's mask reaches.

        Slices select, unless they only split an array into parts that have masks of their own.
        """
        reach, read = self._reach.pop(value, Reach.ELEMENTS), self._read.pop(value, None)
        is_split = read is None or (read >= value.type.size and value in self._running)
        return reach if is_split else max(reach, Reach.PRODUCTS)

    def take(self, value: Value) -> Mask | None:
        if not self._is_open(value):
            return None
        reach = self._take_reach(value)
        parts: list[Mask | None] = [self._plain.pop(value)] if value in self._plain else []
        if value in self._sections:
            known = fixed(self._sections.pop(value), reach)
            if known is not None and has_sizes(value.shape):
                known = Mask(ops.broadcast(self.masks.value(known, known.kept.shape), value.shape), reach)
            parts.append(known)
        if value in self._running:
            parts.append(varying(self._running.take(value), reach))
        mask = parts[0]
        for part in parts[1:]:
            mask = self.masks.either(mask, part)
        return mask

    def take_sum(self, value: Value) -> Mask | None:
        """Remove and return the mask of a cotangent that is yet to be added to."""
        if not self._is_open(value):
            return None
        self._set_running(value)
        is_begun = self._running.has_running(value) or value in self._plain or value in self._sections
        return self.take(value) if is_begun else nothing(value.shape)

    def _set_running(self, value: Value) -> None:
        """Let elements be added in place to the mask that an array has so far, or that it is a reshape of."""
        owner = value
        while (
            owner not in self._plain
            and owner not in self._running
            and isinstance(owner.op, ops.Reshape | ops.Transpose)
        ):
            (owner,) = owner.operands
        if (mask := self._plain.get(owner)) is not None and isinstance(mask.kept, Value):
            del self._plain[owner]
            self._running.add(owner, mask.kept)
            self._extend(owner, mask.reach)
            self._extend(value, mask.reach)

    def through_update(self, node: Node) -> None:
        """Pass the running masks from an update's result to its base, without the overwritten section."""
        assert isinstance(node.op, ops.Update)
        (base, part), (result,), section = node.inputs, node.outputs, node.op.section
        if result not in self.wanted:
            return
        if has_sizes((result.shape, section)):
            mask = self.take(result)
            reach = mask.reach if mask else Reach.ELEMENTS
            self._running.add(result, self.masks.value(mask, result.shape))
            self._running.through_update(node)
            if mask is None:
                self.add(part, None)
            self._extend(part, reach)
            return self._extend(base, max(reach, Reach.PRODUCTS))
        if result in self._whole:
            self._sections[result] = np.ones(result.shape, bool)
        elif (plain := self._plain.pop(result, None)) is not None:
            self._add_at(node, result, Section.box((0,) * len(result.shape), result.shape), plain)
        reach, known = self._take_reach(result), self._sections.pop(result, None)
        if known is not None:
            self.add(part, fixed(known[section.slices].copy(), reach))
            known[section.slices] = False
            if self._is_open(base):
                self._sections[base] = known | self._sections[base] if base in self._sections else known
        if result in self._running and result not in self._whole:
            self._running.through_update(node)
            self._extend(part, reach)
        self._extend(base, max(reach, Reach.PRODUCTS))

    def through(self, node: Node, mask: Mask | None, position: int) -> None:
        """Pass a mask from the result of a node without slopes to one of its operands."""
        op, operand = node.op, node.inputs[position]
        if not self._is_open(operand):
            return
        if isinstance(op, ops.Select):
            return self.add(operand, self.masks.chosen(mask, node, position))
        if isinstance(op, ops.SparseProduct):
            return self.add(operand, None)
        has_gaps = isinstance(op, ops.Gather | ops.Window) or (isinstance(op, ops.Scatter) and not op.accumulate)
        if isinstance(op, ELEMENTWISE) or (mask is None and not has_gaps):
            return self.add(operand, mask)
        if mask is None and isinstance(op, ops.Window) and _is_covered(op, operand):
            return self.add(operand, None)
        mask = mask or uniform(True, node.outputs[0].shape, Reach.ELEMENTS)
        reach = max(mask.reach, Reach.NEAREST_PRODUCT) if isinstance(op, ops.Gather | ops.Scatter) else mask.reach
        if isinstance(op, ops.Broadcast):
            axes = [axis for axis, extent in enumerate(operand.shape) if extent == 1]
            return self.add(operand, self.masks.computed(lambda kept: any_along(kept, axes), [mask], reach))
        twin = boolean_twin(node, self._linear)
        found = self.masks.computed(lambda kept: op.adjoint(twin, kept, position), [mask], reach)
        if found is not None and isinstance(found.kept, Value) and (has_gaps or operand in self._running):
            self._set_running(operand)
            self._running.add(operand, found.kept)
            self._extend(operand, reach)
        else:
            self.add(operand, found)


def _without_sizes(section: Section, shape: Shape) -> Section | None:
    """Return a section with one element for each symbolic axis. None unless it takes those whole, and has no others."""
    runs = [
        (0, 1, 1) if type(extent) is Size and same_shape(run, (0, 1, extent)) else run
        for run, extent in zip(zip(*section), shape)
        if type(extent) is not Size or same(run[2], extent)
    ]
    return None if len(runs) < len(shape) or has_sizes(runs) else Section(*zip(*runs)) if runs else section


def _is_covered(op: ops.Window, x: Value) -> bool:
    """Return whether every element is known to be in some window."""
    axes = zip(x.shape[-len(op.sizes) :], op.sizes, op.strides)
    return all(step <= size and same((extent - size) % step, 0) for extent, size, step in axes)
