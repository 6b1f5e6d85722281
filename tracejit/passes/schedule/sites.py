"""Decides which nodes of a loop can share a kernel, although their shapes differ from one iteration to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence

from tracejit.ir import ops
from tracejit.ir.graph import Node, Shape
from tracejit.passes.graph.formulas import LongFormula
from tracejit.passes.graph.repeats import Site, find_sites

_MOST_FORMS = 12  # of one operation, each with a kernel of its own
_ANY_SHAPE = (ops.Map, ops.Cast, ops.Transpose, ops.Reduce, ops.Gather, ops.Scatter, ops.Snapshot)


def _units(shape: Shape) -> tuple[bool, ...]:
    return tuple([extent == 1 for extent in shape])


def _squeezed(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _shapeless(node: Node) -> Hashable | None:
    """Return what the node does, if one kernel could do that for any extents."""
    op, kind = node.op, type(node.op)
    if kind in _ANY_SHAPE or (isinstance(op, ops.Store) and not op.path):
        return op
    if kind is ops.Recall:
        return kind
    result = node.outputs[0]
    if kind is ops.Iota:
        return (kind, result.dtype, _units(result.shape)) if len(_squeezed(result.shape)) <= 1 else None
    if kind is ops.Broadcast:
        return kind, tuple([old != new for old, new in zip(node.inputs[0].shape, result.shape)])
    if kind is ops.Reshape and _squeezed(result.shape) == _squeezed(node.inputs[0].shape):
        return kind, _units(node.inputs[0].shape), _units(result.shape)
    if isinstance(op, ops.Contract):
        extents = op.extents(*[operand.shape for operand in node.inputs])
        own = [set(op.left) - set(op.right), set(op.right) - set(op.left), set(extents) - set(op.result)]
        return op if any(all(extents[label] == 1 for label in labels) for labels in own) else None
    return None


def takes_any_strides(node: Node) -> bool:
    """Return whether it holds no extent of its own, so that one kernel can do it for any shapes and strides."""
    return _shapeless(node) is not None or isinstance(node.op, ops.Contract | ops.Cumulative)


def _exact(node: Node) -> Hashable:
    return node.op, *[operand.shape for operand in node.inputs]


class Sites:
    """The loops of a graph, and the form of each node."""

    def __init__(self, nodes: Sequence[Node], is_network: bool = False, apart: Container[Node] = ()) -> None:
        """Find the loops among a graph's nodes `with_formulas`. A formula is in a loop as a whole, or not at all."""
        self.looping = find_sites(nodes, is_network, apart)
        for formula in [node for node in self.looping if isinstance(node, LongFormula)]:
            group, copy = self.looping.pop(formula)
            self.looping |= {node: Site((group, number), copy) for number, node in enumerate(formula.members)}
        self._forms: dict[tuple, set[Hashable]] = defaultdict(set)
        for node, site in self.looping.items():
            kind = type(node.op)
            if kind not in _ANY_SHAPE and kind not in (ops.Slice, ops.Update, ops.Store, ops.Full, ops.Broadcast):
                forms = self._forms[site.group, kind]
                if len(forms) <= _MOST_FORMS and _shapeless(node) is None:
                    forms.add(_exact(node))

    def form(self, node: Node) -> Hashable | None:
        """Return what two nodes must have in common to share code, or None if the site would need too many kernels."""
        if (shapeless := _shapeless(node)) is not None:
            return shapeless
        op, site = node.op, self.looping.get(node)
        if site is None or len(self._forms[site.group, type(op)]) <= _MOST_FORMS:
            return _exact(node)
        return op if takes_any_strides(node) else None
