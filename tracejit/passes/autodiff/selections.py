"""Decides how far a derivative follows each selection of a graph. Ordinary networks must not pay for that."""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.ops import Control, Reach

# NumPy's ways to leave elements out. Other operations select too, but only to compute.
_MASKING = ("where", "select", "assign", "sum", "mean", "var", "std", "nan")
_WHERE, _COMPARISONS = ops.Map("where"), (ops.Map("less"), ops.Map("less_equal"))
# At a finite point these have finite values and slopes, short of overflow.
_GENTLE = frozenset(
    "add subtract negative multiply multiply_add scale where maximum minimum tanh sin cos erf erfc arctan arcsinh "
    "stop_gradient sign floor ceil trunc rint less less_equal equal not_equal".split()
)


class Selections:
    """Tells a network's activations from other selections.

    An activation is a selection after a product, with no steep function between it and the products around it.

    What it leaves out meets an infinite slope only if the network's numbers are not finite, so it is not followed.
    """

    def __init__(self, graph: Graph) -> None:
        self._after_product: set[Value] = set()
        self._before_steep: set[Value] = set()
        if any([isinstance(node.op, ops.Bilinear) for node in graph.nodes]):
            self._survey(graph)

    def _survey(self, graph: Graph) -> None:
        after_steep: set[Value] = set()
        steep = set(filter(_is_steep, graph.nodes))
        for node in graph.nodes:
            if isinstance(node.op, ops.Bilinear):
                self._after_product.update(node.outputs)
            elif isinstance(node.op, ops.Broadcast):
                pass  # the statistics of a normalisation take a root, but every element shares them
            elif node in steep or not after_steep.isdisjoint(_used(node)):
                after_steep.update(node.outputs)
            elif not self._after_product.isdisjoint(_used(node)):
                self._after_product.update(node.outputs)
        for node in reversed(graph.nodes):
            is_barrier = isinstance(node.op, ops.Bilinear | ops.Broadcast)
            if not is_barrier and (node in steep or not self._before_steep.isdisjoint(node.outputs)):
                self._before_steep.update(_used(node))

    def reach(self, node: Node) -> Reach:
        """Return the reach of the selections in the derivative of `node`."""
        if node.op is _WHERE and node.source.operation == "cond":
            return Reach.CONVOLUTIONS
        if node.op is _WHERE and node.source.operation.startswith(_MASKING) and not _compares_its_choice(node):
            return Reach.PRODUCTS
        result = node.outputs[0]
        return Reach.NOWHERE if result in self._after_product and result not in self._before_steep else Reach.ELEMENTS


def _used(node: Node) -> tuple[Value, ...]:
    return node.inputs[:1] if type(node.op) is ops.Checkpoint else node.inputs


def _compares_its_choice(selection: Node) -> bool:
    """Return whether a selection tests the very value that it chooses.

    `where(h > 0, h, 0.1 * h)` is an activation rather than a mask.
    """
    condition, *choices = selection.inputs
    return condition.op in _COMPARISONS and not set(condition.operands).isdisjoint(choices)


def has_steep_slopes(graph: Graph) -> bool:
    """Return whether any slope in it could be infinite at a finite point."""
    return any(map(_is_steep, graph.nodes))


def _is_steep(node: Node) -> bool:
    op = node.op
    if isinstance(op, Control):
        return any(map(has_steep_slopes, op.regions))
    if not isinstance(op, ops.Map):
        return op.is_library or isinstance(op, ops.Length | ops.CustomRule)
    if op.name in _GENTLE or node.outputs[0].dtype.kind in "biu":
        return False
    last = node.inputs[-1].op
    if op.name == "power":
        return not (isinstance(last, ops.Full) and last.number in (1, 2, 3, 4))
    return op.name != "divide" or not isinstance(last, ops.Full | ops.Broadcast)
