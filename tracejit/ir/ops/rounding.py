"""Which ops a kernel may round otherwise than NumPy.

An array that is a constant at one size, such as `np.linspace(0, 1, len(x))`, is computed anew once that size changes.
For the same bits both ways, kernels run these ops on it even while it is a constant.
"""

from __future__ import annotations

from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Node
from tracejit.ir.ops.contraction import Bilinear
from tracejit.ir.ops.indexing import Scatter
from tracejit.ir.ops.movement import Fold
from tracejit.ir.ops.reduction import Cumulative, Reduce
from tracejit.ir.ops.scalar import FUNCTIONS, Map


def is_unordered(node: Node) -> bool:
    """Return whether a node adds or multiplies several floats, in an order that is the kernel's to choose."""
    op = node.op
    if isinstance(op, Reduce | Cumulative):
        combines = op.combine in ("add", "multiply")
    elif isinstance(op, Scatter):
        combines = op.accumulate and not op.distinct and op.combine in ("add", "multiply")
    else:
        combines = isinstance(op, Bilinear | Fold)
    return combines and is_inexact(node.outputs[0].dtype)


def rounds_otherwise(node: Node) -> bool:
    """Return whether a node's kernel may differ from NumPy in the last bits."""
    if type(node.op) is Map:
        return FUNCTIONS[node.op.name].is_approximate and is_inexact(node.outputs[0].dtype)
    return is_unordered(node)
