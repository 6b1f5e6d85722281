"""The primitives. Everything else, batch norm and softmax included, is composed from these."""

from tracejit.ir.ops.constants import Const, Full, Iota, constant, full, or_zeros
from tracejit.ir.ops.contraction import Bilinear, Contract, Conv, Geometry
from tracejit.ir.ops.control import Call, CustomRule, Independent, Length, LinearCall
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
    concat,
    inverse,
    move_axis,
    permute,
    reshape,
)
from tracejit.ir.ops.reduction import Cumulative, Reduce, identity, neutral
from tracejit.ir.ops.scalar import FUNCTIONS, Cast, Map, apply, cast, scale, sigmoid, where, widen
from tracejit.ir.ops.selection import Kink, Reach, Select
from tracejit.ir.ops.stores import Snapshot, Store
