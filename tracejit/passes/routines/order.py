"""Orders the nodes of a body so that an array is read before it is overwritten, and drops unused instructions."""

from __future__ import annotations

from collections import defaultdict

from tracejit.ir.expressions import TRUE
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Register,
    While,
    instructions,
    operands_of,
    registers_in,
)
from tracejit.passes.graph.element_loops import is_single, only_shows, reused_operand


def reads_first(graph: Graph) -> list[Node]:
    """Return the nodes in their order, except that one which overwrites an array waits for its readers if it can."""
    shown: dict[Value, Value] = {}
    readers: dict[Value, set[Node]] = defaultdict(set)
    overwritten: dict[Node, list[Value]] = {}
    for node in graph.nodes:
        operands = [shown.get(value, value) for value in node.inputs]
        for value in operands:
            readers[value].add(node)
        arrays = [] if only_shows(node) else [n for n, value in enumerate(node.outputs) if not is_single(value)]
        overwritten[node] = [operands[p] for n in arrays if (p := reused_operand(node, n)) is not None]
        if only_shows(node) and not is_single(node.outputs[0]):
            shown[node.outputs[0]] = operands[0]
    pending, order = dict.fromkeys(graph.nodes), []

    def is_ready(node: Node) -> bool:
        return not any(value.node in pending for value in node.inputs)

    def waits(node: Node) -> bool:
        return any(other in pending and other is not node for value in overwritten[node] for other in readers[value])

    while pending:
        order.append(next((node for node in pending if is_ready(node) and not waits(node)), next(iter(pending))))
        del pending[order[-1]]
    return order


def without_dead_code(body: Body) -> Body:
    """Return the body without the assignments to registers that nothing needs, and the loops that this empties."""
    needs: dict[Register, list[Register]] = defaultdict(list)
    pending: list[Register] = []
    for each in instructions(body):
        is_pure = isinstance(each, Assign) and isinstance(each.target, Register)
        (needs[each.target] if is_pure else pending).extend(registers_in(operands_of(each)))  # type: ignore[union-attr,index]
    live: set[Register] = set()
    while pending:
        live.add(register := pending.pop())
        pending += needs.pop(register, ())
    return _pruned(body, live)


def _pruned(body: Body, live: set[Register]) -> Body:
    kept: list[Instruction] = []
    for each in body:
        if isinstance(each, If):
            each = If(each.condition, _pruned(each.chosen, live), _pruned(each.otherwise, live))
            is_needed = bool(each.chosen or each.otherwise)
        elif isinstance(each, For | While):
            each = each._replace(body=_pruned(each.body, live))
            is_needed = bool(each.body) or isinstance(each, While) or each.condition is not TRUE
        else:
            is_needed = not (isinstance(each, Assign) and isinstance(each.target, Register)) or each.target in live
        if is_needed:
            kept.append(each)
    return tuple(kept)
