"""Builds loops and branches over tangents or cotangents that have masks. A mask that varies is one more value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tracejit.ir.graph import BOOL, ArrayType, Builder, Value, building, current_builder
from tracejit.ir.ops import Reach
from tracejit.ir.ops.looping import Cond, Scan
from tracejit.passes.autodiff.masks import Mask, Masked, Masks

Body = Callable[[Sequence[Masked]], list[Masked]]


def _varies(mask: Mask | None) -> bool:
    return mask is not None and isinstance(mask.kept, Value)


def _parameter(type: ArrayType, reach: Reach | None) -> Masked:
    return Value(type), None if reach is None else Mask(Value(ArrayType(type.shape, BOOL)), reach)


def _shared(value: Value, mask: Mask | None) -> Masked:
    """The parameter for an operand that a body sees whole."""
    return _parameter(value.type, mask.reach) if mask and _varies(mask) else (Value(value.type), mask)


def _row(value: Value, mask: Mask | None) -> Masked:
    row = value.type.with_shape(value.shape[1:])
    if mask is not None and isinstance(kept := mask.kept, np.ndarray) and len(kept) and (kept == kept[0]).all():
        return Value(row), Mask(kept[0, ...], mask.reach)
    return _parameter(row, mask and mask.reach)


def _flat(items: Sequence[Masked], pattern: Sequence[Masked], masks: Masks) -> list[Value]:
    """The values, each followed by its mask if that varies in `pattern`."""
    values = []
    for (value, mask), (_, like) in zip(items, pattern, strict=True):
        values += [value, masks.value(mask, value.shape)] if _varies(like) else [value]
    return values


def _grouped(values: Sequence[Value], pattern: Sequence[Masked]) -> list[Masked]:
    """The inverse of `_flat`. A known mask is repeated for the rows of a stack."""
    remaining, found = iter(values), []
    for _, mask in pattern:
        value = next(remaining)
        if mask is not None:
            kept = next(remaining) if isinstance(mask.kept, Value) else np.broadcast_to(mask.kept, value.shape)
            mask = Mask(kept, mask.reach)
        found.append((value, mask))
    return found


def _widest(*masks: Mask | None) -> Reach | None:
    return max([mask.reach for mask in masks if mask is not None], default=None)


def _reach_of_sides(*masks: Mask | None) -> Reach | None:
    """What one side of a branch leaves out altogether is followed as far as the side itself would be."""
    is_unused = any(mask is not None and isinstance(mask.kept, np.ndarray) and not mask.kept.any() for mask in masks)
    return Reach.CONVOLUTIONS if is_unused else _widest(*masks)


def _between_iterations(mask: Mask | None) -> Mask | None:
    """Following it into a loop's products would copy their weights in every turn. Only a branch's is worth that."""
    return mask if mask is None or mask.reach is Reach.CONVOLUTIONS else mask._replace(reach=Reach.ELEMENTS)


def masked_scan(form: Scan, iteration: Body, operands: Sequence[Masked], masks: Masks) -> list[Masked]:
    """The results of a loop like `form` whose body is `turn`."""
    first, shared, sequences = form.parts([(value, _between_iterations(mask)) for value, mask in operands])
    reaches, same, rows = (
        [_widest(mask) for _, mask in first],
        [_shared(*x) for x in shared],
        [_row(*x) for x in sequences],
    )
    while True:  # a carried value has a mask if it has one in any turn
        carried = [_parameter(value.type, reach) for (value, _), reach in zip(first, reaches)]
        with building(Builder(current_builder().source)) as builder:
            results = iteration(inputs := [*carried, *same, *rows])
            found = [_widest(before, _between_iterations(after)) for (_, before), (_, after) in zip(carried, results)]
            if found == reaches:
                pattern, own = [*carried, *results[form.carried :]], Masks()
                body = builder.finish(_flat(inputs, inputs, own), _flat(results, pattern, own))
                break
        reaches = found
    counts = [len(part) + sum(_varies(mask) for _, mask in part) for part in (carried, same)]
    loop = replace(form, body=body, carried=counts[0], shared=counts[1])
    last = _grouped(loop.results(*_flat(operands, inputs, masks)), pattern)
    for n, (_, mask) in enumerate(results[: form.carried] if form.length else ()):
        if not _varies(mask):  # it is the same after every turn
            last[n] = last[n][0], mask
    return last


def masked_cond(choice: Value, sides: Sequence[Body], operands: Sequence[Masked], masks: Masks) -> list[Masked]:
    """The results of a branch between two bodies."""
    builders, inputs = (
        [Builder(current_builder().source) for _ in sides],
        [[_shared(*x) for x in operands] for _ in sides],
    )
    results = []
    for builder, side, given in zip(builders, sides, inputs):
        with building(builder):
            results.append(side(given))
    pattern = [_parameter(value.type, _reach_of_sides(first, second)) for (value, first), (_, second) in zip(*results)]
    graphs = []
    for builder, given, found in zip(builders, inputs, results):
        with building(builder):
            graphs.append(builder.finish(_flat(given, given, own := Masks()), _flat(found, pattern, own)))
    return _grouped(Cond((graphs[0], graphs[1])).results(choice, *_flat(operands, inputs[0], masks)), pattern)
