"""Loops and branches under `vmap`. Where the examples part ways, all go both ways, and each keeps its own result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Value, current_builder, inline
from tracejit.ir.ops.looping import Cond, Scan
from tracejit.ir.regions import graph_of, types_of
from tracejit.passes.graph.batch import (
    Flags,
    batch_rule,
    batched,
    batched_graph,
    for_each_example,
    has_rule_per_example,
)


@batch_rule(Scan)
def _scan(op: Scan, operands: Sequence[Value], is_batched: Flags, size: int) -> tuple[Sequence[Value], Flags]:
    flags = [*is_batched]
    while True:  # a carried value is batched if it is in any turn
        body, results = batched_graph(op.body, flags, size, flags[: op.carried])
        carried = [True] * op.carried if op.length is None and results[0] else results[: op.carried]
        if carried == flags[: op.carried]:
            break
        flags[: op.carried] = carried
    first, shared, sequences = op.parts(
        [for_each_example(x, old, size) if new else x for x, old, new in zip(operands, is_batched, flags)]
    )
    if op.length is None and flags[0]:
        return _until_all_end(replace(op, body=body), first, shared), results
    sequences = [ops.move_axis(x, 0, 1) if flag else x for x, flag in zip(sequences, op.parts(flags)[2])]
    found = [*replace(op, body=body).results(*first, *shared, *sequences)]
    found[op.carried :] = [
        ops.move_axis(y, 0, 1) if flag else y for y, flag in zip(found[op.carried :], results[op.carried :])
    ]
    return found, results


def _until_all_end(op: Scan, first: list[Value], shared: list[Value]) -> Sequence[Value]:
    """The body has a flag for each example. One that has ended keeps its values."""

    def iteration(_: Value, *inputs: Value) -> list[Value]:
        new = [_selected(inputs[0], after, before) for after, before in zip(inline(op.body, inputs), inputs)]
        return [some(new[0]), *new]

    some = ops.Reduce("maximum", (0,))
    operands = [some(first[0]), *first, *shared]
    body = graph_of(iteration, types_of(operands), current_builder().source)
    return replace(op, body=body, carried=op.carried + 1).results(*operands)[1:]


def _selected(choices: Value, chosen: Value, otherwise: Value) -> Value:
    choices = ops.reshape(choices, choices.shape + (1,) * (len(chosen.shape) - 1))
    return ops.where(ops.broadcast(choices, chosen.shape), chosen, otherwise)


def _apart(op: Cond, choices: Value, operands: Sequence[Value], size: int) -> tuple[Sequence[Value], Flags]:
    """An example's derivative cannot leave the side that it does not take, whatever a rule there makes of zero."""
    sides, everything = [], [True] * len(operands)
    for taken, branch in zip((ops.apply("invert", choices), choices), op.branches):
        held = [_selected(taken, x, ops.apply("stop_gradient", x)) if is_inexact(x.dtype) else x for x in operands]
        sides.append([for_each_example(y, flag, size) for y, flag in zip(*batched(branch, held, everything, size))])
    return [_selected(choices, chosen, otherwise) for otherwise, chosen in zip(*sides)], [True] * len(sides[0])


@batch_rule(Cond)
def _cond(op: Cond, operands: Sequence[Value], is_batched: Flags, size: int) -> tuple[Sequence[Value], Flags]:
    (choice, *given), (varies, *flags) = operands, is_batched
    if varies and has_rule_per_example(op):
        return _apart(op, choice, [for_each_example(x, flag, size) for x, flag in zip(given, flags)], size)
    if varies:
        otherwise, chosen = (
            [for_each_example(y, flag, size) for y, flag in zip(*batched(branch, given, flags, size))]
            for branch in op.branches
        )
        return [_selected(choice, *pair) for pair in zip(chosen, otherwise)], [True] * len(chosen)
    results = [any(pair) for pair in zip(*[batched_graph(branch, flags, size)[1] for branch in op.branches])]
    first, second = (batched_graph(branch, flags, size, results)[0] for branch in op.branches)
    return Cond((first, second)).results(*operands), results
