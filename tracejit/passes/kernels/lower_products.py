"""Contractions and the three modes of convolution, lowered to one form: `Product`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tracejit.ir import ops
from tracejit.ir.arithmetic import constant_weights
from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import Apply, Buffer, Expression, Load, Role, widened
from tracejit.ir.graph import Node, Value
from tracejit.ir.index import Coordinates, Index, Variable, ceil_divide, fresh_axes, round_up, volume
from tracejit.ir.loops import Kernel, Product, single
from tracejit.ir.sizes import Size, exact_quotient, maximum, minimum
from tracejit.ir.target import CpuTarget, Parallelism, Target
from tracejit.passes.kernels.lower_integers import lower_integers
from tracejit.passes.kernels.narrow_operands import in_half

# element(value, coordinates), which is zero outside the value.
PaddedElement = Callable[[Value, Coordinates], Expression]

_SHORTEST_PART = 1024
_TILE_DEPTH = 32
_LONGEST_PART = 1 << 19  # three times as many equal terms can be 1e-4 off in float32
_STREAMED_WEIGHTS = 1 << 18  # elements
_STREAMED_COLUMNS = 256  # enough panels for several threads
_FEWEST_SMALL_PRODUCTS = 16
_SMALL_PRODUCT = 2048  # multiplications


@dataclass(frozen=True)
class _Einsum:
    """A product in index notation: result[output] = sum over depth of left[left_index] * right[right_index]."""

    batch: list[Variable]
    rows: list[Variable]
    column: Variable
    depth: list[Variable]
    left: Value
    left_index: Coordinates
    right: Value
    right_index: Coordinates
    output: Coordinates
    dynamic_bounds: dict[Variable, Index] = field(default_factory=dict)
    precision: str = "highest"
    half_operands: bool = False


def lower_product(node: Node, buffer: Buffer, element: PaddedElement, target: Target, precision: str) -> list[Kernel]:
    op, parallelism, dtype = node.op, target.parallelism, buffer.type.dtype
    if isinstance(op, ops.Conv):
        form = _convolution(op, *node.inputs)
        form = replace(form, batch=_looping(form.batch), rows=_looping(form.rows), depth=_looping(form.depth))
    else:
        assert isinstance(op, ops.Contract)
        form = _contraction(op, _last_label, *node.inputs)
    is_streamed = isinstance(op, ops.Contract) and not parallelism.teams and _streams_weights(form, element)
    is_tiled = is_float(dtype) or (dtype.kind in "iu" and isinstance(target, CpuTarget))
    if not is_tiled or not (_has_reuse(form) or is_streamed):
        return [_as_reduction(form, buffer, element)]
    if isinstance(op, ops.Contract):
        if _are_small_products(form):
            return [_as_reduction(form, buffer, element)]
        form = _contraction(op, _fullest_label, *node.inputs)
    if isinstance(target, CpuTarget) and not is_float(dtype):
        return lower_integers(_as_product(form, buffer, element), target)
    if precision == "default" and isinstance(op, ops.Conv) and op.geometry.exact:
        precision = "highest"
    form = replace(form, precision=precision, half_operands=parallelism.half_operands)
    parts = (_parts_for_teams if parallelism.teams else _parts_for_threads)(op, form, buffer, parallelism)
    if isinstance(op, ops.Conv) and op.mode == "w" and _is_too_long(form):
        parts = maximum(parts, minimum(ceil_divide(volume(form.depth), _LONGEST_PART), parallelism.most_parts))
    if parts < 2:
        return [_as_product(form, buffer, element)]
    split, total = _in_parts(form, parts, buffer, element, _TILE_DEPTH if parallelism.teams else 1)
    return [replace(split, whole=_as_product(form, buffer, element)) if parallelism.teams else split, total]


@choice
def _is_too_long(form: _Einsum) -> bool:
    return volume(form.depth) > _LONGEST_PART


@choice
def _parts_for_threads(op: ops.Bilinear, form: _Einsum, buffer: Buffer, parallelism: Parallelism) -> int:
    """Return into how many parts a CPU cuts the sum. They cost a second kernel, which only many examples repay."""
    shortest = _SHORTEST_PART if isinstance(op, ops.Conv) else 4 * _SHORTEST_PART
    if (isinstance(op, ops.Conv) and op.mode != "w") or volume(form.depth) < 2 * shortest:
        return 1
    if buffer.type.size >= parallelism.product_outputs:
        return 1
    parts = minimum(4 * parallelism.product_outputs // buffer.type.size, volume(form.depth) // shortest)
    return maximum(minimum(parts, parallelism.most_parts // 4), 2)


@choice
def _parts_for_teams(op: ops.Bilinear, form: _Einsum, buffer: Buffer, parallelism: Parallelism) -> int:
    """Return into how many parts a GPU cuts the sum. A second launch takes as long as a block's 2,000 terms.

    A forward convolution stays whole, so that it is one kernel with its normalisation and activation.
    """
    is_forward = isinstance(op, ops.Conv) and op.mode == "y"
    if form.dynamic_bounds or is_forward or volume(form.depth) < 2 * _SHORTEST_PART:
        return 1
    filling = 4 * parallelism.product_outputs // buffer.type.size
    return minimum(filling, volume(form.depth) // (_SHORTEST_PART // 4), parallelism.most_parts // 2)


def _has_reuse(form: _Einsum) -> bool:
    return bool(form.rows and form.depth) and form.column.extent > 1


def _streams_weights(form: _Einsum, element: PaddedElement) -> bool:
    """Return whether one row meets a constant matrix that outgrows the cache, and is summed down its columns.

    Packed, as it is for any other number of rows, the matrix is read as one stream, and its sums need no parts.
    """
    size = volume([form.column, *form.depth])
    if form.rows or form.batch or not form.depth or type(size) is Size or size < _STREAMED_WEIGHTS:
        return False
    weights = constant_weights(element(form.right, form.right_index), form.column, form.depth)
    return bool(weights and form.column.extent >= _STREAMED_COLUMNS and weights.offset.is_contiguous(form.column))


@choice
def _are_small_products(form: _Einsum) -> bool:
    """Return whether it is a stack of products, as `vmap` makes, each cheaper to compute than to stage as a tile."""
    if not form.batch or volume([*form.rows, form.column, *form.depth]) >= _SMALL_PRODUCT:
        return False
    return volume(form.batch) >= _FEWEST_SMALL_PRODUCTS


def _counter(extent: int) -> Variable:
    """Return a loop's variable. A symbolic extent that is 1 is pinned, since such a loop is left out."""
    return Variable(1 if extent == 1 else extent)


def _looping(variables: Iterable[Variable]) -> list[Variable]:
    return [variable for variable in variables if variable.extent > 1]


def _at(variables: Iterable[Variable]) -> Coordinates:
    return tuple(map(Index.of, variables))


def _last_label(op: ops.Contract, extents: Mapping[int, int]) -> int:
    """Return the column by which a contraction is judged. No extent plays a part, so the verdict needs few guards."""
    return [*extents][-1]


def _fullest_label(op: ops.Contract, extents: Mapping[int, int]) -> int:
    """Return the label with the largest share of vector lanes at work, with a bonus for the result's contiguous axis.

    It changes no bit of the result. A symbolic extent is taken to fill its vectors.
    """

    def merit(label: int) -> float:
        extent = extents[label]
        return (1 if type(extent) is Size else extent / round_up(extent, 16)) * (2 if label == op.result[-1] else 1)

    return max(reversed([*extents]), key=merit)


def _contraction(
    op: ops.Contract, choose_column: Callable[[ops.Contract, Mapping[int, int]], int], left: Value, right: Value
) -> _Einsum:
    """Return a contraction whose column is chosen among the labels of one operand alone, given with their extents."""
    variables = {label: _counter(extent) for label, extent in op.extents(left.shape, right.shape).items()}
    free = [label for label in op.result if (label in op.left) != (label in op.right)]
    extents = {label: variables[label].extent for label in free if variables[label].extent > 1}
    column = choose_column(op, extents) if extents else None
    left_labels, right_labels = op.left, op.right
    if column in op.left:
        left, right, left_labels, right_labels = right, left, op.right, op.left
    return _Einsum(
        batch=_looping(variables[label] for label in op.result if label in right_labels and label != column),
        rows=_looping(variables[label] for label in op.result if label not in right_labels),
        column=Variable(1) if column is None else variables[column],
        depth=_looping(variables[label] for label in left_labels if label not in op.result),
        left=left,
        left_index=_at(variables[label] for label in left_labels),
        right=right,
        right_index=_at(variables[label] for label in right_labels),
        output=_at(variables[label] for label in op.result),
    )


def _convolution(op: ops.Conv, first: Value, second: Value) -> _Einsum:
    form = op.geometry
    window = [int(size) for size in form.w[2:]]  # pinned, since the loops over taps are written out
    image, group = _counter(form.x[0]), Variable(form.groups)
    channel, feature = Variable(form.w[1]), Variable(form.w[0] // form.groups)
    n, g, c, f = _at([image, group, channel, feature])
    x_channel, y_channel = g * channel.extent + c, g * feature.extent + f
    if op.mode != "x":
        places, taps = [_counter(extent) for extent in form.y[2:]], [Variable(size) for size in window]
        axes = zip(_at(places), form.strides, _at(taps), form.dilations, form.before)
        x = (n, x_channel, *[o * stride + k * dilation - before for o, stride, k, dilation, before in axes])
        w, y = (y_channel, c, *_at(taps)), (n, y_channel, *_at(places))
        if op.mode == "y":
            return _Einsum([group], [image, *places], feature, [channel, *taps], first, x, second, w, y)
        return _Einsum([group], [channel, *taps], feature, [image, *places], first, x, second, y, w)

    # Stride and dilation are coprime, so the taps k = phase + stride * j are exactly those that reach one
    # residue class of inputs. Each phase is a dense convolution, and no inserted zero is ever multiplied.
    phases = [Variable(stride) for stride in form.strides]
    places = [_counter(ceil_divide(extent, stride)) for extent, stride in zip(form.x[2:], form.strides)]
    taps = [Variable(ceil_divide(size, stride)) for size, stride in zip(window, form.strides)]
    x, w, y, dynamic_bounds = (n, x_channel), (y_channel, c), (n, y_channel), {}
    for axis, (r, q, j) in enumerate(zip(_at(phases), _at(places), _at(taps))):
        stride, dilation, size = form.strides[axis], form.dilations[axis], window[axis]
        if form.x[2 + axis] == 1:  # such an axis has no coordinate by which to mask the phases that miss it
            phases[axis], r = Variable(1), Index(form.before[axis] * pow(dilation, -1, stride) % stride)
        shift = r * dilation - form.before[axis]
        x += (q * stride + shift % stride,)
        w += (r + j * stride,)
        y += (q - shift // stride - j * dilation,)
        if size % stride:
            dynamic_bounds[taps[axis]] = (r * -1 + size + stride - 1) // stride
    # A lone tap that some phase lacks must keep its loop, since its dynamic bound is what skips it.
    for tap in [tap for tap in dynamic_bounds if tap.extent == 1]:
        taps[taps.index(tap)] = longer = Variable(2)
        dynamic_bounds[longer] = dynamic_bounds.pop(tap)
    return _Einsum(
        [group, *phases], [image, *places], channel, [feature, *taps], second, y, first, w, x, dynamic_bounds
    )


def _as_reduction(form: _Einsum, buffer: Buffer, element: PaddedElement) -> Kernel:
    """Return a product as a plain reduction.

    This is for products with no reuse to exploit (vectors, depthwise filters), for booleans, and for a GPU's integers.
    """
    factors = (widened(element(form.left, form.left_index)), widened(element(form.right, form.right_index)))
    axes = _looping([*form.batch, *form.rows, form.column])
    term = Apply("multiply", buffer.type.dtype, factors)
    return single(
        Load(buffer, form.output), term, axes, inner=form.depth, combine="add", dynamic_bounds=form.dynamic_bounds
    )


def _as_product(form: _Einsum, buffer: Buffer, element: PaddedElement) -> Kernel:
    left_axes, left_index, source = [], [], []
    for seen in form.left_index:
        # Positions that are skipped are not staged. A part's symbolic step is a multiple of that within it.
        step = math.gcd(*[factor for factor in seen.terms.values() if type(factor) is not Size]) or 1
        axis = _counter((seen.high - seen.low) // step + 1)
        source.append(Index.of(axis) * step + seen.low)
        if axis.extent > 1:
            left_axes.append(axis)
            left_index.append((seen - seen.low) // step)
    operands = [widened(element(form.left, tuple(source))), widened(element(form.right, form.right_index))]
    left, right = in_half(operands) if form.half_operands else operands
    axes, index = fresh_axes(buffer.type.shape)
    product = Product(
        batch=tuple(form.batch),
        rows=tuple(form.rows),
        column=form.column,
        depth=tuple(form.depth),
        left_axes=tuple(left_axes),
        left_index=tuple(left_index),
        left=left,
        right=right,
        result=Buffer(buffer.type, Role.LOCAL, (0,) * len(index)),
        coordinates=tuple(place for place, extent in zip(form.output, buffer.type.shape) if extent != 1),
        precision=form.precision,
    )
    return single(
        Load(buffer, index), Load(product.result, index), axes, product=product, dynamic_bounds=form.dynamic_bounds
    )


def _in_parts(form: _Einsum, parts: int, buffer: Buffer, element: PaddedElement, unit: int) -> list[Kernel]:
    """Split a long sum with a small result, as a weight gradient is, and add the parts in a fixed order.

    A long axis is cut at multiples of `unit`, which keeps the parts aligned.
    """
    depth, outer = list(form.depth), []
    while len(depth) > 1 and depth[0].extent <= parts:
        parts = maximum(parts // depth[0].extent, 1)
        outer.append(depth.pop(0))
    mapping, dynamic_bounds, whole = {}, {}, depth[0]
    unit = unit if unit > 1 and whole.extent >= 4 * unit else 1
    within = Variable(round_up(maximum(2, ceil_divide(whole.extent, parts)), unit))
    if within.extent < whole.extent:
        outer.append(Variable(maximum(ceil_divide(whole.extent, within.extent), 2)))
        start, depth[0] = Index.of(outer[-1]) * within.extent, within
        mapping[whole] = start + Index.of(within)
        if exact_quotient(whole.extent, within.extent) is None:
            dynamic_bounds[within] = start * -1 + whole.extent
    split = replace(
        form,
        batch=[*outer, *form.batch],
        depth=depth,
        left_index=tuple(index.substitute(mapping) for index in form.left_index),
        right_index=tuple(index.substitute(mapping) for index in form.right_index),
        output=(*_at(outer), *form.output),
        dynamic_bounds=dynamic_bounds,
    )
    partial = Buffer(buffer.type.with_shape((*[part.extent for part in outer], *buffer.type.shape)))
    axes, index = fresh_axes(buffer.type.shape)
    total = single(Load(buffer, index), Load(partial, (*_at(outer), *index)), axes, inner=outer, combine="add")
    return [_as_product(split, partial, element), total]
