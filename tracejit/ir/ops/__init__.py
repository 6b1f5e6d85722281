"""The primitives. Everything else, batch norm and softmax included, is composed from these."""

from tracejit.ir.ops.calls import Call, CustomRule, Length, LinearCall
from tracejit.ir.ops.compound import Compound, Control, Parameter
from tracejit.ir.ops.cond import Cond
from tracejit.ir.ops.constants import Const, Full, Iota, SizeValue, constant, full, or_zeros
from tracejit.ir.ops.contraction import Bilinear, Contract, Conv, Geometry
from tracejit.ir.ops.indexing import Gather, Scatter
from tracejit.ir.ops.movement import (
    Broadcast,
    Concat,
    Fold,
    Movement,
    Pad,
    Reshape,
    Section,
    Slice,
    Transpose,
    Update,
    Window,
    broadcast,
    broadcast_shapes,
    concat,
    inverse,
    move_axis,
    permute,
    reshape,
)
from tracejit.ir.ops.prefixes import Prefix, Run
from tracejit.ir.ops.recomputing import Checkpoint, Recall
from tracejit.ir.ops.reduction import Cumulative, Reduce, identity, neutral
from tracejit.ir.ops.scalar import FUNCTIONS, Cast, Map, apply, cast, scale, sigmoid, where, widen
from tracejit.ir.ops.scan import Replay, Scan
from tracejit.ir.ops.selection import Independent, Kink, Reach, Reserve, Select
from tracejit.ir.ops.sorting import SearchSorted, Sort
from tracejit.ir.ops.sparse import SparseProduct
from tracejit.ir.ops.stores import Snapshot, Store

__all__ = [
    "FUNCTIONS",
    "Bilinear",
    "Broadcast",
    "Call",
    "Cast",
    "Checkpoint",
    "Compound",
    "Concat",
    "Cond",
    "Const",
    "Contract",
    "Control",
    "Conv",
    "Cumulative",
    "CustomRule",
    "Fold",
    "Full",
    "Gather",
    "Geometry",
    "Independent",
    "Iota",
    "Kink",
    "Length",
    "LinearCall",
    "Map",
    "Movement",
    "Pad",
    "Parameter",
    "Prefix",
    "Reach",
    "Recall",
    "Reduce",
    "Replay",
    "Reserve",
    "Reshape",
    "Run",
    "Scan",
    "Scatter",
    "SearchSorted",
    "Section",
    "Select",
    "SizeValue",
    "Slice",
    "Snapshot",
    "Sort",
    "SparseProduct",
    "Store",
    "Transpose",
    "Update",
    "Window",
    "apply",
    "broadcast",
    "broadcast_shapes",
    "cast",
    "concat",
    "constant",
    "full",
    "identity",
    "inverse",
    "move_axis",
    "neutral",
    "or_zeros",
    "permute",
    "reshape",
    "scale",
    "sigmoid",
    "where",
    "widen",
]
