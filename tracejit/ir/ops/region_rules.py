"""The helpers that the rules of `Scan` and `Cond` share.

A region's inputs and outputs are plain values, so a mask that is only known at run time crosses the boundary as one
more value, right after the tangent or cotangent that it belongs to. A mask that is known while tracing is built in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice
from typing import TypeVar

import numpy as np

from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Shape, Value, building, current_builder, has_sizes
from tracejit.ir.ops.compound import Control, Linearizer, LoopTape, Pusher, RegionDerivative
from tracejit.ir.ops.constants import constant, full, or_zeros
from tracejit.ir.ops.library import Tangents
from tracejit.ir.ops.masks import Mask, Masked, Masks, nothing
from tracejit.ir.ops.movement import broadcast, reshape
from tracejit.ir.ops.scalar import where
from tracejit.ir.ops.selection import Reach
from tracejit.ir.regions import dependents, types_of

T = TypeVar("T")
MaskedBody = Callable[[Sequence[Masked]], list[Masked]]  # builds a region's outputs from its inputs


def spread(values: Iterable[T], present: Iterable[bool]) -> list[T | None]:
    """Return `values` at the positions that are `present`, and None at the others. It undoes `compress`."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def select_examples(choices: Value, chosen: Value, otherwise: Value) -> Value:
    """Choose between two batched values, with one boolean of `choices` for each example."""
    choices = reshape(choices, choices.shape + (1,) * (len(chosen.shape) - 1))
    return where(broadcast(choices, chosen.shape), chosen, otherwise)


def with_zeros(tangents: Tangents, like: Iterable[Value], kept: Iterable[bool]) -> list[Value]:
    """Return the tangents that are `kept`, with arrays of zeros for those that are symbolic zeros."""
    return [or_zeros(tangent, value) for tangent, value in compress(zip(tangents, like), kept)]


def tangent_graph(
    inputs: Sequence[Value],
    nodes: Iterable[Node],
    outputs: Sequence[Value],
    derivative: RegionDerivative,
    wanted: Sequence[bool],
) -> Graph:
    """Return the graph of `nodes` that gives the tangents of the `wanted` outputs."""
    with building(Builder(current_builder().source, [*nodes])) as builder:
        return builder.finish(inputs, with_zeros(derivative.outputs, outputs, wanted))


def joint_graph(region: Graph, derivative: RegionDerivative, wanted: Sequence[bool]) -> Graph:
    """Return the graph from (*a region's inputs, *their tangents) to (*its outputs, *the `wanted` tangents)."""
    with building(Builder(current_builder().source, [*derivative.joint])) as builder:
        tangents = with_zeros(derivative.outputs, region.outputs, wanted)
        return builder.finish([*region.inputs, *derivative.inputs], [*region.outputs, *tangents])


def open_tapes(tapes: Sequence[LoopTape], linearizer: Linearizer) -> list[Value]:
    """Return the operands by which a node takes the tapes of its regions."""
    return [value for tape in tapes for value in linearizer.open_tape(types_of(tape.before))]


def close_tapes(
    tapes: Sequence[LoopTape], operands: Iterable[Value], results: Iterable[Value], linearizer: Linearizer
) -> dict[Value, Value]:
    """Hand on the tapes that a node has written to. Return what stands outside it for each of their `full` arrays."""
    before, after, found = iter(operands), iter(results), dict[Value, Value]()
    for tape in tapes:
        count = len(tape.before)
        found.update(
            zip(tape.full, linearizer.close_tape(tape.loop, [*islice(before, count)], [*islice(after, count)]))
        )
    return found


def linear_outputs(graph: Graph, is_linear: Sequence[bool], pusher: Pusher) -> list[bool]:
    """Return which outputs of `graph` are tangents, given which of its inputs are."""
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        linear = dependents(graph, compress(graph.inputs, is_linear))
        return [value in linear for value in graph.outputs]
    # A nested loop may carry tangents beside its own values, and only its rule can tell its results apart.
    with building(Builder(current_builder().source)):
        return pusher.region(graph, [(x, None) for x in graph.inputs], is_linear)[1]


def as_tangents(values: Sequence[Masked], is_linear: Sequence[bool], is_tangent: Sequence[bool]) -> list[Masked]:
    """Replace by zeros the values that have to be tangents but depend on no tangent."""
    return [
        (full(0, x.type), nothing(x.shape)) if wanted and not flag else (x, mask)
        for (x, mask), flag, wanted in zip(values, is_linear, is_tangent, strict=True)
    ]


def varies(mask: Mask | None) -> bool:
    """Return whether `mask` is only known at run time."""
    return mask is not None and isinstance(mask.kept, Value)


def widest_reach(*masks: Mask | None) -> Reach | None:
    """Return the greatest reach of these masks, or None if there is no mask among them."""
    return max([mask.reach for mask in masks if mask is not None], default=None)


def masked_input(type: ArrayType, reach: Reach | None) -> Masked:
    """Return a new input for a region. Unless `reach` is None, it has a mask that is an input too."""
    return Value(type), None if reach is None else Mask(Value(ArrayType(type.shape, BOOL)), reach)


def input_like(value: Value, mask: Mask | None) -> Masked:
    """Return the input by which a region sees the whole of this operand."""
    return masked_input(value.type, mask.reach) if mask and varies(mask) else (Value(value.type), mask)


def flatten_masks(items: Sequence[Masked], pattern: Sequence[Masked], masks: Masks) -> list[Value]:
    """Return the values of `items`, each followed by its mask if the mask of its counterpart in `pattern` varies."""
    values = []
    for (value, mask), (_, like) in zip(items, pattern, strict=True):
        values += [value, masks.value(mask, value.shape)] if varies(like) else [value]
    return values


def _repeated(kept: np.ndarray, shape: Shape) -> Value | np.ndarray:
    return broadcast(constant(np.array(kept)), shape) if has_sizes(shape) else np.broadcast_to(kept, shape)


def regroup_masks(values: Sequence[Value], pattern: Sequence[Masked]) -> list[Masked]:
    """Undo `flatten_masks`. A mask that is known while tracing is repeated for the rows of a stack."""
    remaining, found = iter(values), []
    for _, mask in pattern:
        value = next(remaining)
        if mask is not None:
            kept = next(remaining) if isinstance(mask.kept, Value) else _repeated(mask.kept, value.shape)
            mask = Mask(kept, mask.reach)
        found.append((value, mask))
    return found
