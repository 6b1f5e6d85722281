"""Inlining, constant folding, algebraic rewrites, common subexpressions and dead code, in one pass.

Rewrites of arithmetic are exact, NaN and signed zero included, so there is no x * 0 or x - x here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.ir import ops
from tracejit.ir.dtypes import has_exact_reciprocal, is_float, is_half
from tracejit.ir.graph import (
    INT64,
    ArrayType,
    Builder,
    Graph,
    Node,
    Op,
    Shape,
    Value,
    building,
    has_sizes,
    inline,
    same_shape,
)
from tracejit.ir.index import ceil_divide, round_up
from tracejit.ir.interpret import evaluate
from tracejit.ir.ops import Control
from tracejit.ir.ops.rotation import Rotate
from tracejit.ir.ops.rounding import rounds_otherwise
from tracejit.ir.sizes import maximum
from tracejit.passes.graph.counters import picked_axis

# Larger constants are computed by kernels, once, when the program is loaded.
_FOLDED_ELEMENTS = 4096
_MOST_FOLDED_ELEMENTS = 1 << 22  # or a long loop would leave a constant behind at every step
_WORTH_A_GATHER = 256  # elements of a row, which would otherwise be compared in vectors

# For comparing ways to convolve, in multiplications.
_LANES, _FOLDING_COST, _LARGE_PRODUCT = 8, 32, 1 << 23

# rule(op, *operands) gives the replacement, or None to decline.
Rule = Callable[..., Value | None]
_RULES: dict[type, list[Rule]] = defaultdict(list)


def simplify(graph: Graph) -> Graph:
    inputs = [Value(value.type) for value in graph.inputs]
    with building(_Simplifier()) as builder:
        return builder.finish(inputs, inline(graph, inputs))


class _Simplifier(Builder):
    """Simplifies each node as it is added. What a rule builds comes through here too."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple, tuple[Value, ...]] = {}
        self._folded: set[Value] = set()  # the small constants
        self._folded_elements = 0

    def add(self, op: Op, inputs: tuple[Value, ...], result: ArrayType | None = None) -> tuple[Value, ...]:
        if (outputs := self._seen.get(key := (op, inputs))) is None:
            outputs = self._seen[key] = self._simplified(Node(op, inputs, self.source, result))
        return outputs

    def _simplified(self, node: Node) -> tuple[Value, ...]:
        op, kind, operands, result = node.op, type(node.op), node.inputs, node.outputs[0]
        if isinstance(op, ops.Call):
            return tuple(inline(op.body, operands))
        if isinstance(op, ops.SparseProduct):
            return (op.expanded(*operands),)
        if op.is_library or isinstance(op, Control):
            pass
        elif not operands:
            if kind in (ops.Const, ops.Full) and result.known and result.type.size <= _FOLDED_ELEMENTS:
                self._folded.add(result)
        elif 0 in result.shape:
            return (ops.full(0, result.type),)
        else:
            for rule in _RULES[kind]:
                if (replacement := rule(op, *operands)) is not None:
                    return (replacement,)
            if self._folded.issuperset(operands) and _can_fold(node) and (constant := self._fold(node)):
                return (constant,)
        self.nodes.append(node)
        return node.outputs

    def _fold(self, node: Node) -> Value | None:
        size = node.outputs[0].type.size
        if size > _FOLDED_ELEMENTS or self._folded_elements > _MOST_FOLDED_ELEMENTS:
            return None
        if isinstance(node.op, ops.Broadcast) or (isinstance(node.op, ops.Movement) and node.inputs[0].operands):
            # A broadcast stays a view, as it does at symbolic sizes. A copy's layout would sway the order of a sum.
            self._folded.add(node.outputs[0])
            return None
        self._folded_elements += size
        return ops.constant(np.array(_contents(node)))


def _contents(node: Node) -> np.ndarray:
    return evaluate(node, [_contents(value.node) for value in node.inputs if value.node])[0]


def _can_fold(node: Node) -> bool:
    """Return whether NumPy gives the bits that a kernel would. In another trace, its operands may not be constants."""
    return not rounds_otherwise(node) and not has_sizes(node.op)


def _number(value: Value) -> Any:
    node = value.node
    return node.op.number if node is not None and type(node.op) is ops.Full else None


def rule(*kinds: type) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for kind in kinds:
            _RULES[kind].append(function)
        return function

    return register


@rule(ops.Select)
def select_with_where(op: ops.Select, *operands: Value) -> Value:
    return ops.where(*operands)


@rule(ops.Checkpoint, ops.Independent, ops.Kink, ops.Reserve, ops.Map)
def drop_derivative_markers(op: Op, x: Value, *_: Value) -> Value | None:
    """Remove the ops that only steer differentiation. That happens while tracing, so they have done their work."""
    return x if type(op) is not ops.Map or op.name == "stop_gradient" else None


@rule(ops.Recall)
def recall_constant(op: ops.Recall, x: Value) -> Value | None:
    """Drop the `Recall` of a constant, which takes no memory that a call could save."""
    return x if x.known or (x.node is not None and not x.operands and x.node.op.foldable) else None


@rule(ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Window)
def move_uniform(op: Op, x: Value) -> Value | None:
    if isinstance(x.op, ops.Full):
        return ops.Full(x.op.bits, Node(op, (x,), x.node.source).outputs[0].type)()  # type: ignore[union-attr]
    return None


@rule(ops.Reshape, ops.Broadcast)
def merge_reshapes(op: ops.Reshape | ops.Broadcast, x: Value) -> Value | None:
    if same_shape(op.shape, x.shape):
        return x
    return op(*x.operands) if type(x.op) is type(op) else None


@rule(ops.Transpose)
def merge_transposes(op: ops.Transpose, x: Value) -> Value | None:
    if op.order == tuple(range(len(op.order))):
        return x
    return ops.Transpose(ops.permute(x.op.order, op.order))(*x.operands) if type(x.op) is ops.Transpose else None


@rule(ops.Slice)
def merge_slices(op: ops.Slice, x: Value) -> Value | None:
    if op.section.covers(x.shape):
        return x
    if isinstance(x.op, ops.Update | ops.Pad) and same_shape(x.op.section, op.section):
        return x.operands[-1]
    return ops.Slice(x.op.section.narrowed(op.section))(*x.operands) if isinstance(x.op, ops.Slice) else None


@rule(ops.Update)
def drop_trivial_update(op: ops.Update, base: Value, part: Value) -> Value | None:
    if op.section.covers(base.shape):
        return part
    is_put_back = part.operands == (base,) and type(part.op) is ops.Slice and same_shape(part.op.section, op.section)
    return base if is_put_back or part.type.size == 0 else None


@rule(ops.Pad)
def drop_trivial_pad(op: ops.Pad, x: Value) -> Value | None:
    if x.type.size == 0:
        return ops.full(op.fill, x.type.with_shape(op.shape))
    return x if op.section.covers(op.shape) else None


@rule(ops.Concat)
def drop_empty_parts(op: ops.Concat, *parts: Value) -> Value | None:
    if len(parts) == 1:
        return parts[0]
    return ops.concat([part for part in parts if part.type.size], op.axis) if 0 in op.extents else None


@rule(ops.Concat)
def rotate_swapped_halves(op: ops.Concat, *parts: Value) -> Value | None:
    """Turn two swapped slices into a `Rotate`, which fuses into its readers, where a concatenation is stored."""
    if len(parts) != 2 or parts[0].operands != parts[1].operands:
        return None
    late, early = parts[0].op, parts[1].op
    if not (isinstance(late, ops.Slice) and isinstance(early, ops.Slice)):
        return None
    counts, first = op.infer(parts[0].type, parts[1].type).shape, op.extents[1]
    whole, rotation = early.section._replace(counts=counts), Rotate(op.axis, first)
    if [whole.narrowed(section) for section, _ in rotation.pieces(counts)] != [late.section, early.section]:
        return None
    return rotation(ops.Slice(whole)(*parts[0].operands))


@rule(ops.Scatter, ops.Store)
def drop_empty_scatter(op: Op, base: Value, part: Value, *_: Value) -> Value | None:
    return base if part.type.size == 0 else None


@rule(ops.Reduce)
def reduce_nothing(op: ops.Reduce, x: Value) -> Value | None:
    return ops.full(ops.identity(op.combine, x.dtype), op.infer(x.type)) if x.type.size == 0 else None


def _hot_positions(chosen: Value, axis: int) -> Value | None:
    """Return where a one-hot mask is set along `axis`, if it compares each position there with one index."""
    if chosen.op != ops.Map("equal"):
        return None
    sides = [side.operands[0] if isinstance(side.op, ops.Broadcast) else side for side in chosen.operands]
    for counter, index in (sides, sides[::-1]):
        source = counter.operands[0] if isinstance(counter.op, ops.Reshape) else counter
        counts = isinstance(source.op, ops.Iota) and counter.type.size == counter.shape[axis] == chosen.shape[axis]
        if counts and index.dtype == INT64 and index.shape[axis] == 1:
            kept = chosen.shape[:axis] + chosen.shape[axis + 1 :]
            return ops.broadcast(ops.reshape(index, index.shape[:axis] + index.shape[axis + 1 :]), kept)
    return None


@rule(ops.Reduce)
def pick_one_hot(op: ops.Reduce, x: Value) -> Value | None:
    """Turn a reduction over a one-hot selection into a gather of its one term."""
    if len(op.axes) != 1:
        return None
    (axis,), negates = op.axes, x.op == ops.Map("negative")
    selection = x.operands[0] if negates else x
    is_sum = op.combine == "add" and selection.op == ops.Map("where") and _number(selection.operands[2]) == 0
    if not is_sum and op.combine != "maximum":
        return None
    if (index := _hot_positions(selection.operands[0] if is_sum else x, axis)) is None:
        return None
    if x.shape[axis] < _WORTH_A_GATHER:
        return None
    present = ops.apply("less", ops.cast(index, np.dtype(np.uint64)), x.shape[axis])  # a negative one wraps
    if not is_sum:
        return present
    places = [ops.Reduce("add", (number,)).positions(index.shape) for number in range(len(index.shape))]
    term = ops.where(present, ops.Gather()(selection.operands[1], *places[:axis], index, *places[axis:]), 0)
    return (-term if negates else term) + 0  # a sum starts from 0.0, so it is never -0.0


@rule(ops.Scatter)
def select_one_in_each_row(op: ops.Scatter, base: Value, part: Value, *indices: Value) -> Value | None:
    """Turn a scatter of one element into each row of a new array into a selection.

    A selection fuses, where a scatter needs its base in memory. It costs little beside making a new base. A base that
    is itself a selection is left alone, or each of a long run of scatters would take a whole pass.
    """
    is_new = isinstance(base.op, ops.Full) or (isinstance(base.op, ops.Map) and base.op.name != "where")
    if not is_new or op.combine != "add" or (axis := picked_axis(base.shape, indices)) is None:
        return None
    line = ops.Reduce("add", (axis,))
    index = ops.apply("minimum", ops.apply("maximum", indices[axis], 0), base.shape[axis] - 1)
    is_hit = ops.apply("equal", line.positions(base.shape), line.spread(index, base.shape))
    part = line.spread(part, base.shape)
    return ops.where(is_hit, base + part if op.accumulate else part, base)


@rule(ops.Contract, ops.Conv)
def contract_nothing(op: ops.Contract | ops.Conv, left: Value, right: Value) -> Value | None:
    return ops.full(0, op.infer(left.type, right.type)) if 0 in left.shape + right.shape else None


@rule(ops.Contract)
def multiply_without_sum(op: ops.Contract, left: Value, right: Value) -> Value | None:
    """Turn an outer product, such as one example's gradient of a weight, into a map that its readers recompute."""
    extents, shape = op.extents(left.shape, right.shape), op.infer(left.type, right.type).shape
    if any(extent != 1 for label, extent in extents.items() if label not in op.result):
        return None

    def spread(x: Value, labels: Shape) -> Value:
        x = ops.Transpose(tuple(sorted(range(len(labels)), key=lambda a: (*op.result, *labels).index(labels[a]))))(x)
        return ops.broadcast(ops.reshape(x, [extents[label] if label in labels else 1 for label in op.result]), shape)

    return spread(left, op.left) * spread(right, op.right) + 0  # a sum starts from 0.0, so it is never -0.0


@rule(ops.Conv)
def absorb_padding(op: ops.Conv, x: Value, other: Value) -> Value | None:
    """Fold the zeros around an image into its convolution, which reads zeros beyond its input anyway."""
    if op.mode == "x" or not isinstance(pad := x.op, ops.Pad) or pad.fill != 0:
        return None
    (image,), (starts, steps, counts) = x.operands, pad.section
    if not same_shape(counts[:2], x.shape[:2]) or has_sizes((starts, steps)) or {*steps} != {1} or 0 in counts:
        return None
    before = tuple(own + start for own, start in zip(op.geometry.before, starts[2:]))
    return ops.Conv(op.mode, op.geometry._replace(x=counts, before=before))(image, other)


@rule(ops.Conv)
def separate_common_stride(op: ops.Conv, left: Value, right: Value) -> Value | None:
    """Make a transposed convolution's stride and dilation coprime, which its lowering relies on.

    If they share a factor, it writes only every such element. So it becomes a dense one, padded with zeros between.
    """
    form = op.geometry
    # A single tap has any dilation that one likes.
    dilations = [step if size == 1 else gap for size, step, gap in zip(form.w[2:], form.strides, form.dilations)]
    common = tuple(map(math.gcd, form.strides, dilations))
    if op.mode != "x" or max(common) == 1:
        return None
    starts = tuple(-before % step for before, step in zip(form.before, common))
    counts = tuple(ceil_divide(extent - start, step) for start, extent, step in zip(starts, form.x[2:], common))
    dense = form._replace(
        x=form.x[:2] + counts,
        strides=tuple(stride // step for stride, step in zip(form.strides, common)),
        dilations=tuple(gap // step for gap, step in zip(dilations, common)),
        before=tuple((before + start) // step for before, start, step in zip(form.before, starts, common)),
    )
    return ops.Pad(ops.Section((0, 0, *starts), (1, 1, *common), dense.x), form.x)(ops.Conv("x", dense)(left, right))


@rule(ops.Conv)
def spread_from_inputs(op: ops.Conv, w: Value, y: Value) -> Value | None:
    """Rewrite a transposed convolution as a matmul that makes every window, and a fold that adds them up.

    Gathering into each output wastes vector lanes if there are few channels, and multiplies padding if the input
    is smaller than the kernel. Only a large saving repays the second kernel.
    """
    form, rank = op.geometry, len(op.geometry.strides)
    if op.mode != "x" or max(form.dilations) > 1 or is_half(w.dtype):
        return None
    (images, _, *places), (channels, *sizes), features = form.y, form.w[1:], form.w[0] // form.groups
    stamp = channels * math.prod(sizes)
    phases = math.prod(form.strides)  # both costs are multiplied by it, to stay whole numbers
    gathering = math.prod(form.x[2:]) * math.prod(sizes) * features
    gathering *= round_up(channels, _LANES) * (2 if channels == 1 else 1)
    spreading = phases * math.prod(places) * (round_up(stamp, _LANES) * features + stamp * _FOLDING_COST)
    if gathering < 3 * spreading or gathering * images * form.groups < phases * _LARGE_PRODUCT:
        return None
    stamps = ops.Contract((0, 1, 2, 3), (1, 2, 4), (0, 1, 3, 4))(
        ops.reshape(y, (images, form.groups, features, math.prod(places))),
        ops.reshape(w, (form.groups, features, stamp)),
    )
    stamps = ops.reshape(stamps, (images, form.groups, *places, channels, *sizes))
    order = (0, 1, 2 + rank, *range(2, 2 + rank), *range(3 + rank, 3 + 2 * rank))
    steps = tuple(size if count == 1 else step for size, count, step in zip(sizes, places, form.strides))
    window, leading = ops.Window(tuple(sizes), steps), (images, form.groups, channels)
    folded = ops.reshape(ops.Fold(window, leading + form.reach)(ops.Transpose(order)(stamps)), form.x[:2] + form.reach)
    whole = form.x[:2] + tuple(maximum(reach, n + p) for reach, n, p in zip(form.reach, form.x[2:], form.before))
    padded = ops.Pad(ops.Section.box((0,) * (2 + rank), folded.shape), whole)(folded)
    return ops.Slice(ops.Section.box((0, 0, *form.before), form.x))(padded)


@rule(ops.Map, ops.Cast)
def map_before_broadcast(op: Op, *operands: Value) -> Value | None:
    """Compute once what a broadcast would repeat."""
    for value in operands:
        if value.node is None or type(value.node.op) not in (ops.Broadcast, ops.Full):
            return None
    shape, spread = operands[0].shape, [value for value in operands if not isinstance(value.op, ops.Full)]
    small = ops.broadcast_shapes((1,) * len(shape), *[value.operands[0].shape for value in spread])
    if all(extent != 1 or whole == 1 for extent, whole in zip(small, shape)):
        return None
    narrowed = [
        ops.Full(value.op.bits, value.type.with_shape(small))()
        if isinstance(value.op, ops.Full)
        else ops.broadcast(value.operands[0], small)
        for value in operands
    ]
    return ops.Broadcast(shape)(op(*narrowed))


@rule(ops.Map)
def use_known_operand(op: ops.Map, *operands: Value) -> Value | None:
    if op.name == "where" and operands[1] is operands[2]:
        return operands[1]
    first, last = _number(operands[0]), _number(operands[-1])
    if first is None and last is None:
        return None
    if op.name == "where" and first is not None:
        return operands[1 if first else 2]
    if op.name == "scale" and (first == 0 or first == 1):
        return operands[int(first)]
    if op.name == "scale" and (first is not None or (last is not None and np.isfinite(last))):
        return operands[0] * operands[1]
    if op.name in ("multiply", "divide", "power") and last == 1:
        return operands[0]
    if op.name == "multiply" and first == 1:
        return operands[1]
    if op.name == "divide" and last is not None and has_exact_reciprocal(last):
        return operands[0] * (1 / last)  # the reciprocal of a power of two is exact
    return None


@rule(ops.Map)
def expand_small_power(op: ops.Map, base: Value, *rest: Value) -> Value | None:
    """Turn a small whole power into products.

    Up to the fourth power, products stay within the error allowed to `power`. Integers are exact.
    """
    exponent = _number(rest[0]) if op.name == "power" else None
    if exponent is None or exponent not in (range(-1, 5) if is_float(base.dtype) else range(65)):
        return None
    if exponent <= 0:
        return 1 / base if exponent else ops.full(1, base.type)
    half = ops.apply("power", base, int(exponent) // 2)
    return half * half * base if exponent % 2 else half * half
