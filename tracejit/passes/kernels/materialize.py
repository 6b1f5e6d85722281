"""Decides which values get a buffer. Every other value is recomputed inside the kernels that use it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import FLOAT32, is_half
from tracejit.ir.graph import Node, Value
from tracejit.ir.plan import Boundary
from tracejit.ir.regions import independent_values
from tracejit.ir.updates import STORING
from tracejit.passes.graph.formulas import LongFormula

_CHEAP = 12  # the most that is worth recomputing, in additions
_TRIVIAL = 2
_MOST_USES = 8
_MOST_INLINED = 96  # nodes in one statement, which bounds compile time and the depth of lowering
_MOST_UNROLLED = 9
_LONGEST_INLINED_REDUCTION = 4
_FEW_ELEMENTS = 16  # times fewer than its operand has


class StorageChoice(NamedTuple):
    """Which values are stored in memory, and which are computed inside the kernels that use them."""

    stored: set[Value]
    in_place: set[Node]  # updates that take over their first operand's buffer


class _Reuse(Enum):
    """Why one element may be asked for many times."""

    NEVER = 0
    EPILOGUE = 1  # broadcast into the epilogue of a product, where a little work is free
    BROADCAST = 2
    WINDOW = 3  # by a sliding window or a product


class _Consumer(NamedTuple):
    sink: Node | None  # the stored node that the value would be inlined into; None for a final copy
    path: tuple[ops.Movement | Node, ...] = ()  # the movements between, so equal paths mean equal indices
    repeat: _Reuse = _Reuse.NEVER
    copies: int = 1


@dataclass(frozen=True)
class _Recipe:
    """What recomputing a value from buffers would take."""

    work: frozenset[Node] | None = frozenset()  # None once that is no longer cheap
    buffers: frozenset[Value] = frozenset()
    product: int = -1  # the position of the latest product that it follows element for element
    barrier: int = -1  # and of the latest other kernel that it waits for

    @property
    def cost(self) -> float:
        return math.inf if self.work is None else sum(map(_cost, self.work))

    @property
    def is_epilogue(self) -> bool:
        return self.product > self.barrier


def _copies(node: Node) -> int:
    """Return how many elements of its operand one element takes, if the node is inlined."""
    if isinstance(node.op, ops.Reduce):
        return math.prod(node.op.extents(node.inputs[0].shape))
    return math.prod(node.op.overlaps) if isinstance(node.op, ops.Fold) else 1


def _cost(node: Node) -> int:
    return ops.FUNCTIONS[node.op.name].cost if isinstance(node.op, ops.Map) else _copies(node) ** 2


def _widens_integer(node: Node) -> bool:
    """Return whether a node widens an integer of 8 or 16 bits, or takes a zero point from one that was widened."""
    if isinstance(node.op, ops.Map) and node.op.name == "subtract":
        first, second = (operand.node for operand in node.inputs)
        is_zero_point = second is not None and isinstance(second.op, ops.Broadcast | ops.Full)
        return is_zero_point and first is not None and isinstance(first.op, ops.Cast) and _widens_integer(first)
    if not isinstance(node.op, ops.Cast):
        return False
    narrow, wide = node.inputs[0].dtype, node.outputs[0].dtype
    return narrow.kind in "iu" and wide.kind in "iu" and narrow.itemsize < min(wide.itemsize, 4)


def _only_moves(node: Node) -> bool:
    """Return whether a node computes nothing.

    Widening a 16-bit float or a small integer counts, so that what is stored is its operand, which is smaller.
    """
    widens = (node.op == ops.Cast(FLOAT32) and is_half(node.inputs[0].dtype)) or _widens_integer(node)
    return widens or isinstance(node.op, ops.Movement | ops.Pad | ops.Full | ops.Iota | ops.SizeValue | ops.Const)


def is_inlinable(node: Node) -> bool:
    if isinstance(node.op, ops.Reduce):
        return node.inputs[0].type.size == node.outputs[0].type.size
    if isinstance(node.op, ops.Fold):
        return _copies(node) <= _MOST_UNROLLED
    return _only_moves(node) or isinstance(node.op, ops.Map | ops.Cast | ops.Gather)


def _recipes(boundary: Boundary) -> dict[Value, _Recipe]:
    recipes = {value: _Recipe(buffers=frozenset([value])) for value in boundary.graph.inputs}
    for position, node in enumerate(boundary.graph.nodes):
        (value,), parts = node.outputs, [recipes[operand] for operand in node.inputs]
        product = max((part.product for part in parts), default=-1)
        barrier = max((part.barrier for part in parts), default=-1)
        if isinstance(node.op, ops.Bilinear):
            recipe = _Recipe(buffers=frozenset([value]), product=position)
        elif not is_inlinable(node):
            recipe = _Recipe(buffers=frozenset([value]), barrier=position)
        elif isinstance(node.op, ops.Recall) and (parts[0].buffers or parts[0].work is None):
            recipe = _Recipe(buffers=frozenset(node.inputs), barrier=position)  # its operand has been kept
        elif isinstance(node.op, ops.Broadcast):
            recipe = _Recipe(barrier=max(product, barrier))  # its operand is small, or stored if costly
        else:
            if not isinstance(node.op, ops.Map | ops.Cast | ops.Reshape | ops.Transpose):
                product, barrier = -1, max(product, barrier)
            recipe = _Recipe(None, product=product, barrier=barrier)
            if all(part.work is not None for part in parts):
                work = frozenset([] if _only_moves(node) else [node]).union(*[part.work or () for part in parts])
                buffers = frozenset().union(*[part.buffers for part in parts])
                if sum(map(_cost, work)) <= _CHEAP:
                    recipe = _Recipe(work, buffers, product, barrier)
        recipes[value] = recipe
    return recipes


def _worth_storing(value: Value, recipe: _Recipe, uses: set[_Consumer], fixed: set[Value]) -> bool:
    repeats = {use.repeat for use in uses}
    cheap = recipe.work is not None and len(recipe.buffers) <= 1
    if value in fixed and recipe.work is None and any(use.sink and use.sink.outputs[0] not in fixed for use in uses):
        return True  # it is then computed once, when the program is loaded, or first in a call if its sizes change
    reductions = [use.sink.outputs[0] for use in uses if use.sink and isinstance(use.sink.op, ops.Reduce)]
    if cheap and not recipe.buffers and _Reuse.WINDOW not in repeats and not fixed.isdisjoint(reductions):
        return False  # a mask made of indices, say, which would have to exist whole for the sake of its reduction
    if _Reuse.WINDOW in repeats and (recipe.is_epilogue or not cheap):
        return True
    if value.type.size > 1 and _Reuse.BROADCAST in repeats and recipe.cost > _TRIVIAL:
        return True
    if value.type.size > 1 and _Reuse.EPILOGUE in repeats and recipe.work is None:
        return True
    return len(uses) > (_MOST_USES if cheap else 1)


def _unrolls_into_reduction(node: Node, uses: set[_Consumer]) -> bool:
    """Return whether to unroll a short reduction inside the one that uses it.

    A kernel has one set of inner axes, so a short reduction can only join a longer one by being unrolled.
    """
    (sink, _, repeat, _), *others = uses
    feeds_one = not others and repeat is _Reuse.NEVER and sink is not None and isinstance(sink.op, ops.Reduce)
    return feeds_one and isinstance(node.op, ops.Reduce) and _copies(node) <= _LONGEST_INLINED_REDUCTION


def _repeats_work(node: Node, operand: Value) -> bool:
    """Return whether a broadcast or a gather asks for more elements than a computed operand has."""
    is_computed = operand.node is not None and bool(operand.node.inputs)
    return is_computed and node.outputs[0].type.size > operand.type.size


def _operand_use(node: Node, operand: Value, use: _Consumer, recipe: _Recipe) -> _Consumer:
    op, repeat = node.op, use.repeat
    if isinstance(op, ops.Bilinear | ops.Window):
        repeat = _Reuse.WINDOW
    elif isinstance(op, ops.Broadcast | ops.Gather) and _repeats_work(node, operand):
        repeat = _Reuse.EPILOGUE if repeat is _Reuse.EPILOGUE else _Reuse.BROADCAST
    elif isinstance(op, ops.Map) and isinstance(operand.op, ops.Broadcast) and recipe.is_epilogue:
        repeat = _Reuse.EPILOGUE
    path = use.path
    if not isinstance(op, ops.Map | ops.Cast):
        path += (op if isinstance(op, ops.Movement) else node,)
    return _Consumer(use.sink, path, repeat, use.copies * (1 if use.sink is node else _copies(node)))


def _readers(boundary: Boundary) -> dict[Value, set[Value]]:
    """Return the values that read, however indirectly, contents that an argument is about to lose, with those."""
    found = {y.operands[0]: {y.operands[0]} for values in boundary.stores().values() for y in values}
    for node in filter(is_inlinable, boundary.graph.nodes if found else ()):
        if bases := set().union(*[found.get(operand, ()) for operand in node.inputs]):
            found[node.outputs[0]] = bases
    return found


def _picks_few(node: Node) -> bool:
    """Return whether storing a node's result would spare the copy of a much larger operand."""
    return bool(node.inputs) and node.outputs[0].type.size * _FEW_ELEMENTS <= node.inputs[0].type.size


@choice
def choose_storage(boundary: Boundary, formulas: Sequence[LongFormula]) -> StorageChoice:
    """Decide which values to store.

    It goes from the outputs back, so that every use of a value is known before the value is met. The members of
    a formula are all computed where its last one stands.
    """
    graph, recipes = boundary.graph, _recipes(boundary)
    positions: dict[Node | None, int] = {node: position for position, node in enumerate(graph.nodes)}
    positions[None] = len(graph.nodes)
    writable = {graph.inputs[position] for position in boundary.written}
    outputs, readers = set(graph.outputs), _readers(boundary)
    uses: dict[Value, set[_Consumer]] = defaultdict(set, {value: {_Consumer(None)} for value in outputs})
    inlined: Counter[Node | None] = Counter()
    overwriter: dict[Value, Node] = {}
    stored: set[Value] = set()
    fixed = independent_values(graph)
    heads: dict[Node | None, Node] = {node: formula.members[-1] for formula in formulas for node in formula.members}
    for node in reversed(graph.nodes):
        (value,) = node.outputs
        own = uses.pop(value)
        if head := heads.get(node):
            if any(use.sink is not head for use in own):
                stored.add(value)
            for operand in node.inputs:
                uses[operand].add(_Consumer(head))
            continue
        # A formula may have any number of views and constants for operands.
        counted = [use for use in own if not (use.sink in heads and _only_moves(node) and len(use.path) < _MOST_USES)]
        store = not (is_inlinable(node) or _unrolls_into_reduction(node, own)) or value in outputs
        if node.inputs and not store:
            store = any(inlined[use.sink] > _MOST_INLINED for use in counted)
            store = store or (not _only_moves(node) and _worth_storing(value, recipes[value], own, fixed))
        # A reader that would be inlined past an in-place update takes its copy first, or forbids it.
        for base in filter(overwriter.__contains__, () if store else readers.get(value, ())):
            is_late = max(positions[use.sink] for use in own) > positions[overwriter[base]]
            store = store or (is_late and _picks_few(node))
        for operand in filter(overwriter.__contains__, node.inputs):
            if not store and max(positions[use.sink] for use in own) > positions[overwriter[operand]]:
                store = value.type.size <= operand.type.size
                if not store:
                    del overwriter[operand]
        if isinstance(node.op, STORING):
            base = node.inputs[0]
            has_buffer = base in writable or (base.node is not None and not is_inlinable(base.node))
            if has_buffer and base not in uses:
                overwriter[base] = node
        if store:
            stored.add(value)
            own = {_Consumer(node)}
        for use in own if store else counted:
            inlined[use.sink] += use.copies
        for use in own:
            for operand in node.inputs:
                uses[operand].add(_operand_use(node, operand, use, recipes[value]))
    return StorageChoice(stored, set(overwriter.values()))
