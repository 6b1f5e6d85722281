"""How much memory a plan takes, and for what."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.explain.flow import Flow
from tracejit.explain.items import Item
from tracejit.explain.words import placed
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import Value
from tracejit.ir.plan import Plan

_MOST_LISTED = 5
_ROLES = {Role.TEMPORARY: "temporary", Role.OUTPUT: "result", Role.CONSTANT: "constant"}


class Large(NamedTuple):
    bytes: int
    role: str
    type: str
    item: Item  # that writes it, or that first reads a constant

    @property
    def origin(self) -> str:
        sources = self.item.sources or (Source(),)
        return f"for {placed(sources[0])}" if self.role == "constant" else f"from {placed(sources[-1])}"


class Memory(NamedTuple):
    arguments: int
    results: int
    constants: int
    arena: int  # in which the temporaries take turns
    temporaries: int  # what they would take if they did not
    busiest: Item | None  # at which the most temporaries are alive
    largest: list[Large]

    @property
    def peak(self) -> int:
        """The most memory that a call holds, beyond the arguments, which the caller holds anyway."""
        return self.results + self.constants + self.arena

    def parts(self) -> list[tuple[str, int, str]]:
        """Return the parts of the memory, each with a remark."""
        fullest = f"in one arena, which is fullest at step {self.busiest.number}" if self.busiest else ""
        return [
            ("temporaries", self.arena, fullest),
            ("results", self.results, "allocated on each call" * bool(self.results)),
            ("constants", self.constants, "kept with the program" * bool(self.constants)),
        ]


def _bytes(buffers: Iterable[Buffer | Value]) -> int:
    return sum(buffer.type.size * buffer.type.dtype.itemsize for buffer in buffers)


def measure_memory(plan: Plan, flow: Flow) -> Memory:
    temporaries = [buffer for buffer in flow.births if buffer.role is Role.TEMPORARY]
    changes = [0] * (len(flow.order) + 1)
    for buffer in temporaries:
        changes[flow.births[buffer].position] += (count := _bytes([buffer]))
        changes[flow.deaths[buffer] + 1] -= count
    alive = list(accumulate(changes))
    # The iterations of a loop each have temporaries of their own, which would fill the list.
    distinct = {
        (life.item, life.type, buffer.role): buffer for buffer, life in flow.births.items() if buffer.role in _ROLES
    }
    candidates = [Large(_bytes([buffer]), _ROLES[role], type, item) for (item, type, role), buffer in distinct.items()]
    return Memory(
        arguments=_bytes(plan.inputs),
        results=_bytes(plan.outputs),
        constants=_bytes(buffer for buffer in flow.births if buffer.role is Role.CONSTANT),
        arena=plan.arena_bytes,
        temporaries=_bytes(temporaries),
        busiest=flow.order[alive.index(max(alive))] if temporaries else None,
        largest=heapq.nlargest(_MOST_LISTED, candidates, key=lambda large: large.bytes),
    )


def in_turn(stages: Sequence[Memory], arguments: Sequence[Value]) -> Memory:
    """Return the memory of a program's stages together. What one hands to the next counts among the results."""
    fullest, largest = (
        max(stages, key=lambda stage: stage.arena),
        [large for stage in stages for large in stage.largest],
    )
    return fullest._replace(
        arguments=_bytes(arguments),
        results=sum(stage.results for stage in stages),
        constants=sum(stage.constants for stage in stages),
        temporaries=sum(stage.temporaries for stage in stages),
        largest=heapq.nlargest(_MOST_LISTED, largest, key=lambda large: large.bytes),
    )
