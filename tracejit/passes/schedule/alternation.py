"""Double buffering for a loop that would copy a large carried array back to its place after each iteration.

That happens if the new contents need the old ones, as a stencil's do, or if arrays swap names. Instead the array stays
where the iteration has left it, and the next one is launched with its addresses exchanged.

A *slot* is a place in the list of a body's inputs and then its outputs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Buffer, Read
from tracejit.ir.graph import Graph, Value, current_builder, same_shape
from tracejit.ir.index import reach, volume
from tracejit.ir.plan import Boundary, Launch, Plan, View
from tracejit.ir.regions import graph_of, types_of
from tracejit.ir.sizes import substituted
from tracejit.ir.updates import versions

_WORTH_ALTERNATING = 1 << 10  # elements
_LONGEST_PERIOD = 6


@choice
def copied_back(body: Plan, carried: Sequence[View]) -> list[int]:
    """Return the positions of the large carried arrays that a body's plan fills, for the most part, by a copy."""
    found = set()
    for launch in body.launches:
        if not isinstance(launch, Launch):
            continue
        bound = {parameter: buffer for parameter, (buffer, _) in zip(launch.parameters, launch.arguments)}
        targets = [bound.get(x.target.buffer) for x in launch.kernel.statements if isinstance(x.value, Read)]
        for position, (buffer, view) in enumerate(zip(body.inputs, carried)):
            if buffer in targets and (size := buffer.type.size) >= _WORTH_ALTERNATING:
                points = substituted(volume(launch.kernel.axes + launch.kernel.inner), dict(launch.sizes))
                low, high = reach(view.shape, view.strides)
                if 2 * points >= size and high - low < 2 * size:  # a spare has the same gaps
                    found.add(position)
    return sorted(found)


def spare_for(view: View) -> View:
    """Return new memory with a view's layout."""
    low, high = reach(view.shape, view.strides)
    return View(Buffer(view.buffer.type.with_shape((high - low + 1,)), strides=(1,)), -low, view.shape, view.strides)


@dataclass
class Alternation:
    """A body that leaves some of its carried arrays in other slots than it has found them in."""

    boundary: Boundary
    source: Source
    # The carried array that each new slot is a spare for. The inputs among them must start as copies.
    spare_inputs: list[int]
    spare_outputs: list[int]
    following: list[int]  # for each slot, the one whose memory it has in the next iteration
    carried: int
    sections: dict[int, list[ops.Section]] = field(default_factory=dict)  # all that changes of those with spare inputs

    def phases(self) -> list[list[int]]:
        """Return where each slot lies in each iteration, until all are back in place."""
        found = [[*range(len(self.following))]]
        while (phase := [found[-1][slot] for slot in self.following]) != found[0]:
            found.append(phase)
        return found

    def settling(self, phase: Sequence[int]) -> Boundary:
        """Return the program that takes the carried arrays from a phase to their own slots. Each slot is an input."""
        graph, moved = self.boundary.graph, [slot for slot in range(self.carried) if phase[slot] != slot]

        def settled(*slots: Value) -> list[Value]:
            return [
                _with_sections(slots[n], slots[phase[n]], self.sections[n]) if n in self.sections else slots[phase[n]]
                for n in moved
            ]

        types = types_of([*graph.inputs, *graph.outputs[: len(self.boundary.result_strides)]])
        strides = self.boundary.input_strides + self.boundary.result_strides
        return Boundary(graph_of(settled, types, self.source), strides, (), tuple(moved))


def _with_sections(target: Value, source: Value, sections: Collection[ops.Section]) -> Value:
    for section in sections:
        target = ops.Update(section)(target, ops.Slice(section)(source))
    return target


def alternation(plain: Boundary, copied: Collection[int], source: Source) -> Alternation | None:
    """Return the form of a loop's body that need not copy those arrays, or None if there is none.

    `plain` is the body with each carried array written in its own place.
    """
    graph, stacks, strides = plain.graph, len(plain.result_strides), plain.input_strides
    histories = [versions(value) for value in graph.outputs[stacks:]]
    stencils, holders, replaced = _homes(plain, histories, copied)
    if not stencils and not replaced and all(slot == position for slot, position in holders.items()):
        return None

    def body(*inputs: Value) -> list[Value]:
        builder, copies = current_builder(), dict(zip(graph.inputs, inputs))
        # An update goes to the spare instead of its base. The spare is brought up to date as soon as that is known.
        waiting = {stencil.base: (spare, stencil) for spare, stencil in zip(inputs[len(graph.inputs) :], stencils)}
        bases: dict[Value, Value] = {}
        for node in (None, *graph.nodes):
            if node is not None:
                builder.source, operands = node.source, [copies[value] for value in node.inputs]
                operands[:1] = [bases[node.outputs[0]]] if node.outputs[0] in bases else operands[:1]
                copies.update(zip(node.outputs, builder.add(node.op, tuple(operands))))
            for value in filter(waiting.__contains__, node.outputs if node else graph.inputs):
                spare, stencil = waiting[value]
                bases[stencil.update] = _with_sections(spare, copies[value], stencil.stale)
        finals = {slot: histories[position][-1] for slot, position in holders.items()}
        finals |= {stencil.position: stencil.base for stencil in stencils}
        outputs = [*graph.outputs[:stacks], *[histories[position][-1] for position in replaced], *finals.values()]
        return [copies[value] for value in (*outputs, *[histories[stencil.position][-1] for stencil in stencils])]

    spares, first_spare = [stencil.position for stencil in stencils], len(graph.inputs)
    boundary = Boundary(
        graph_of(body, types_of([*graph.inputs, *[graph.inputs[n] for n in spares]]), source),
        (*strides, *[strides[n] for n in spares]),
        (*plain.result_strides, *[strides[n] for n in replaced]),
        (*holders, *range(first_spare, first_spare + len(spares))),
    )
    following = [*range(len(boundary.input_strides) + len(boundary.result_strides))]
    for slot, position in holders.items():
        following[position] = slot
    for slot, position in enumerate(spares, first_spare):
        following[position], following[slot] = slot, position
    for slot, position in enumerate(replaced, first_spare + len(spares) + stacks):
        following[position] = slot
        while position in holders:
            position = holders[position]
        following[slot] = position
    sections = {stencil.position: stencil.sections for stencil in stencils}
    found = Alternation(boundary, source, spares, replaced, following, len(histories), sections)
    return found if len(found.phases()) <= _LONGEST_PERIOD else None


def _homes(
    plain: Boundary, histories: list[list[Value]], copied: Collection[int]
) -> tuple[list[_Stencil], dict[int, int], list[int]]:
    """Return the stencils, the array that each carried slot is to hold, and the arrays that are made in a spare."""
    inputs, strides = plain.graph.inputs, plain.input_strides
    moving = [n for n in copied if histories[n][0] is not inputs[n]]
    holders = {n: n for n in range(len(histories)) if n not in moving}
    stencils = [found for n in copied if n in holders and (found := _stencil(plain.graph, n, histories[n]))]
    for position in moving:
        for slot in moving:
            if histories[position][0] is inputs[slot] and same_shape(strides[slot], strides[position]):
                holders.setdefault(slot, position)
    for position in moving:
        if histories[position][0].node is None and position not in holders.values():  # it is a copy in any case
            holders.setdefault(position, position)
    return stencils, holders, [position for position in moving if position not in holders.values()]


@dataclass
class _Stencil:
    """A carried array of which only sections change, and whose largest update is made in a spare."""

    position: int
    base: Value
    update: Value
    sections: list[ops.Section]
    stale: list[ops.Section]  # where the spare has to catch up before that update


@choice
def _stencil(body: Graph, position: int, history: list[Value]) -> _Stencil | None:
    sections = [value.op.section for value in history[1:] if isinstance(value.op, ops.Update)]
    distinct = list(dict.fromkeys(sections))
    if not sections or len(sections) < len(history) - 1 or len(distinct) > 1 + 2 * len(history[0].shape):
        return None
    largest = max(range(len(sections)), key=lambda number: history[number + 1].operands[1].type.size)
    uses = Counter([*body.outputs, *[value for node in body.nodes for value in node.inputs]])
    is_unread = all(uses[value] == 1 for value in history[largest + 1 : -1])
    overwritten = sections[largest:] if is_unread else [sections[largest]]
    stale = [section for section in distinct if section not in overwritten]
    return _Stencil(position, history[largest], history[largest + 1], distinct, stale)
