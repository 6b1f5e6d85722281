"""A plan with its kernels loaded: a table that one native call walks, without the GIL."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from tracejit.ir.loops import Buffer, Role
from tracejit.ir.plan import Launch, Plan
from tracejit.runtime.loader import LoadedCode
from tracejit.runtime.memory import aligned_bytes, allocator, give_back_arena, take_arena
from tracejit.runtime.pool import ThreadPool

_ABSOLUTE = -1
_NO_ARENA = aligned_bytes(0)


def _constants(launches: Sequence[Launch]) -> set[Buffer]:
    return {buffer for launch in launches for buffer, _ in launch.arguments if buffer.role is Role.CONSTANT}


class _Table:
    """Its layout is given beside `run` in codegen/cpu/scheduler.py. The arena is the first array."""

    def __init__(
        self,
        plan: Plan,
        launches: Sequence[Launch],
        kernels: Sequence[LoadedCode],
        constants: dict[Buffer, np.ndarray],
        pool: ThreadPool,
    ) -> None:
        places = {buffer: (number, 0) for number, buffer in enumerate(plan.inputs + plan.outputs, 1)}
        places |= {buffer: (0, offset) for buffer, offset in plan.offsets.items()}
        places |= {buffer: (_ABSOLUTE, array.ctypes.data) for buffer, array in constants.items()}
        scratch = max((kernel.scratch_bytes for kernel in kernels), default=0)
        words = [max((len(launch.arguments) for launch in launches), default=0), scratch, 0, plan.arena_bytes]
        for launch, kernel in zip(launches, kernels, strict=True):
            words += [kernel.address, kernel.tasks, len(launch.arguments)]
            for buffer, offset in launch.arguments:
                words += [places[buffer][0], places[buffer][1] + offset * buffer.type.dtype.itemsize]
        self.arena_bytes = plan.arena_bytes + scratch * pool.threads
        self.run = pool.runner([*words, 0])
        self._pointed_to = kernels, [constants[buffer] for buffer in _constants(launches)]


class Program:
    def __init__(self, plan: Plan, kernels: Sequence[LoadedCode], pool: ThreadPool) -> None:
        self._allocators = [allocator(buffer.type, buffer.strides or ()) for buffer in plan.outputs]
        constants = {
            buffer: aligned_bytes(buffer.type.size * buffer.type.dtype.itemsize) if buffer.data is None else buffer.data
            for buffer in _constants(plan.setup + plan.launches)
        }
        first = len(plan.setup)
        setup = _Table(plan, plan.setup, kernels[:first], constants, pool)
        setup.run(arena := take_arena(setup.arena_bytes))
        give_back_arena(arena)
        self._table = _Table(plan, plan.launches, kernels[first:], constants, pool)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The inputs must have the types and strides that the plan was made for."""
        outputs, table = [*map(operator.call, self._allocators)], self._table
        arena = take_arena(table.arena_bytes) if table.arena_bytes else _NO_ARENA
        table.run(arena, *inputs, *outputs)
        if table.arena_bytes:
            give_back_arena(arena)
        return outputs
