"""Finds the parts of a graph's arrays that are only padding, so that a routine need not compute them.

It starts from each `Prefix`. Forwards, it follows the arrays that hold one known number outside a box. Backwards, it
follows the box of each array that anything reads. Wherever it loses track, an array counts as a whole.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.sizes import same

Lengths: TypeAlias = dict[int, Value]  # a box, as a length for some axes. The others are whole
_WHERE, _AND = ops.Map("where"), ops.Map("bitwise_and")


class Outside(NamedTuple):
    """The number that an array holds everywhere outside a box."""

    number: Any
    box: Lengths


def _common(first: Lengths, second: Lengths) -> Lengths:
    """Return a box that holds both."""
    return {axis: length for axis, length in first.items() if second.get(axis) is length}


def _moved_axes(node: Node) -> dict[int, int]:
    """Return the operand's axis for each axis of a movement's result that is one of those, unchanged."""
    op, (before, after) = node.op, (node.inputs[0].shape, node.outputs[0].shape)
    if isinstance(op, ops.Transpose):
        return dict(enumerate(op.order))
    old, new = ([axis for axis, extent in enumerate(shape) if not same(extent, 1)] for shape in (before, after))
    if isinstance(op, ops.Broadcast):
        return dict(zip(old, old))
    keeps_axes = len(old) == len(new) and all(same(before[a], after[b]) for a, b in zip(old, new))
    return dict(zip(new, old)) if isinstance(op, ops.Reshape) and keeps_axes else {}


def labels_of(node: Node) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    """Return the labels of the axes of a reduction's or a product's operands, and those of its result."""
    op = node.op
    if isinstance(op, ops.Contract):
        return [op.left, op.right], op.result
    assert isinstance(op, ops.Reduce)
    axes = tuple(range(len(node.inputs[0].shape)))
    return [axes], tuple(axis for axis in axes if axis not in op.axes)


def is_run(index: Value) -> bool:
    """Return whether an array of indices repeats the positions of a `Run`."""
    while isinstance(index.op, ops.Reshape | ops.Broadcast):
        (index,) = index.operands
    return isinstance(index.op, ops.Run)


class Padding:
    """The analysis of one graph, without its regions."""

    def __init__(self, graph: Graph) -> None:
        self._outside: dict[Value, Outside] = {}
        self._needed: dict[Value, Lengths] = {}
        if not any(isinstance(node.op, ops.Prefix) for node in graph.nodes):
            return
        for node in graph.nodes:
            if node.inputs and (found := self._outside_of(node)) is not None and found.box:
                self._outside[node.outputs[0]] = found
        self._needed = {value: {} for value in graph.outputs}
        for node in reversed(graph.nodes):
            for value, box in zip(node.inputs, self._read_by(node)):
                self._needed[value] = _common(self._needed.get(value, box), box)

    def needed(self, value: Value) -> Lengths:
        """Return the box outside which the elements of a value make no difference."""
        return self._needed.get(value, {})

    def only_masks(self, value: Value) -> bool:
        """Return whether a value is made of `Prefix` ops alone, or puts a constant in another's padding."""
        if value.op == _WHERE and isinstance(value.operands[2].op, ops.Full):
            value = value.operands[0]
        if value.op == _AND or isinstance(value.op, ops.Reshape | ops.Broadcast | ops.Transpose):
            return all(x.op != _WHERE and self.only_masks(x) for x in value.operands)
        return isinstance(value.op, ops.Prefix)

    def summed(self, node: Node) -> Lengths:
        """Return the lengths beyond which the terms of a reduction or product add nothing, by their labels."""
        labels, kept = labels_of(node)
        neutral = ops.identity(node.op.combine, node.inputs[0].dtype) if isinstance(node.op, ops.Reduce) else 0
        boxes = [
            {own[axis]: length for axis, length in self._where_not(value, neutral).items() if own[axis] not in kept}
            for value, own in zip(node.inputs, labels)
        ]
        return _common(boxes[0], boxes[-1])

    def stored(self, scatter: Node) -> Lengths:
        """Return the box of a scatter's part outside which it changes nothing."""
        op, (base, part, *indices) = scatter.op, scatter.inputs
        assert isinstance(op, ops.Scatter)
        if op.accumulate:
            return self._where_not(part, ops.identity(op.combine, part.dtype))
        if part.op != _WHERE or not isinstance((old := part.operands[2]).op, ops.Gather):
            return {}
        # Where indices may repeat, a store of what was there could undo an earlier one.
        axes = {axis for index in indices for axis in self._axes_of_runs(index)}
        box = self._where_not(part.operands[0], False) if old.operands == (base, *indices) else {}
        return {axis: length for axis, length in box.items() if op.distinct or axis in axes}

    def _axes_of_runs(self, index: Value) -> set[int]:
        """Return the axes of an array of indices along which a `Run` lies."""
        if index.node is not None and isinstance(index.op, ops.Reshape | ops.Broadcast):
            inner = self._axes_of_runs(index.operands[0])
            return {axis for axis, source in _moved_axes(index.node).items() if source in inner}
        return {0} if isinstance(index.op, ops.Run) else set()

    def _where_not(self, value: Value, number: Any) -> Lengths:
        found = self._outside.get(value)
        return found.box if found is not None and found.number == number else {}

    def _outside_of(self, node: Node) -> Outside | None:
        op, operands = node.op, node.inputs
        if isinstance(op, ops.Prefix):
            return Outside(np.False_, {0: operands[0]})
        if isinstance(op, ops.Movement) and (found := self._outside.get(operands[0])):
            return found._replace(box={a: found.box[b] for a, b in _moved_axes(node).items() if b in found.box})
        if op == _AND:
            return Outside(
                node.outputs[0].dtype.type(0), self._where_not(operands[0], 0) | self._where_not(operands[1], 0)
            )
        if op == _WHERE:
            box, otherwise = self._where_not(operands[0], False), operands[2]
            if isinstance(otherwise.op, ops.Full):
                return Outside(otherwise.op.number, box)
            found = self._outside.get(otherwise)
            return found and found._replace(box=_common(found.box, box))
        if not isinstance(op, ops.Map | ops.Cast):
            return None
        numbers, shared = [], None
        for value in operands:
            if (found := self._outside.get(value)) is not None:
                shared = found.box if shared is None else _common(shared, found.box)
            elif not isinstance(value.op, ops.Full):
                return None
            numbers.append(np.array(found.number if found else value.op.number, value.dtype))  # type: ignore[union-attr]
        with np.errstate(all="ignore"):
            return Outside(np.asarray(op.evaluate(*numbers))[()], shared) if shared else None

    def _read_by(self, node: Node) -> list[Lengths]:
        """Return the box of each operand that a node reads, in order to compute what is needed of its result."""
        op, box = node.op, self.needed(node.outputs[0])
        if op == _WHERE:
            return [box, self._where_not(node.inputs[0], False) | box, box]
        if isinstance(op, ops.Map | ops.Cast | ops.Cumulative):
            return [box] * len(node.inputs)
        if isinstance(op, ops.Movement):
            return [{source: box[axis] for axis, source in _moved_axes(node).items() if axis in box}]
        if isinstance(op, ops.Reduce | ops.Contract):
            labels, kept = labels_of(node)
            lengths = self.summed(node) | {kept[axis]: length for axis, length in box.items()}
            return [{axis: lengths[label] for axis, label in enumerate(own) if label in lengths} for own in labels]
        if isinstance(op, ops.Gather):
            rank, count = len(node.inputs[1].shape), len(node.inputs) - 1
            rows = {axis - rank + count: length for axis, length in box.items() if axis >= rank}
            return [rows, *[{axis: length for axis, length in box.items() if axis < rank}] * count]
        if isinstance(op, ops.Scatter):
            part, rank = self.stored(node), len(node.inputs[2].shape)
            return [box, part, *[{axis: n for axis, n in part.items() if axis < rank}] * (len(node.inputs) - 2)]
        return [box, {}] if isinstance(op, ops.Update) else [{}] * len(node.inputs)
