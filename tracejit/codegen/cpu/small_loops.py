"""A loop with a small body as one kernel, which runs `task + 1` iterations of it.

A launch takes longer than such a body's arithmetic, and so does a trip through memory from one iteration to the next.
Here the body's kernels follow one another in line. Its temporaries and what it carries are on the stack, from where
LLVM promotes them to registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.access import stack_array
from tracejit.codegen.cpu.kernel import NumbaKernel
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scratch
from tracejit.codegen.sizes import renamed_symbols
from tracejit.codegen.vectors import Vector, leaving, loop
from tracejit.ir.assumptions import assuming, choice
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import BOOL
from tracejit.ir.listing import format_launch
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Launch, Loop, View
from tracejit.ir.sizes import Size, holds, named, same, substituted
from tracejit.ir.target import CpuTarget

_MOST_POINTS = 1 << 12  # of an iteration
_MOST_LAUNCHES = 32
_MOST_STACK_BYTES = 1 << 14
_MOST_CARRIED_BYTES = 256  # of one array, beyond which registers would not hold it anyway
_BYTE = np.dtype(np.uint8)


@choice
def is_small(step: Loop) -> bool:
    """Return whether a loop is small enough to be one kernel.

    A branch has nothing to gain by itself, but may be part of a loop.
    """
    inner = list(step.body.steps())
    return (
        (step.count is None or not same(step.count, 1))
        and len(inner) <= _MOST_LAUNCHES
        and all(
            type(launch) is Launch and type(launch.kernel) is Kernel and not launch.kernel.product for launch in inner
        )
        and step.points <= _MOST_POINTS
        and step.body.arena_bytes <= _MOST_STACK_BYTES
    )


class _LoopAddress(NamedTuple):
    """An address in bytes from the start of an argument or, after the last of those, of a temporary."""

    memory: int
    offset: int = 0
    moves: tuple[tuple[int, int], ...] = ()  # the depth of a loop, and the bytes for each of its iterations

    def moved(self, buffer: Buffer, offset: int, depth: int = 0, step: int = 0) -> _LoopAddress:
        size = buffer.type.dtype.itemsize
        moves = self.moves if same(step, 0) else (*self.moves, (depth, step * size))
        return _LoopAddress(self.memory, self.offset + offset * size, moves)

    def __repr__(self) -> str:
        return f"m{self.memory} + {self.offset}" + "".join(
            f" + {step} * iteration{depth}" for depth, step in self.moves
        )


class _Inlined(NamedTuple):
    launch: Launch  # without its arguments, which hold constants' data
    addresses: tuple[_LoopAddress, ...]


class _Iterations(NamedTuple):
    length: int | None  # None for the outermost, whose length is up to the caller
    flag: _LoopAddress | None
    runs_if: bool
    steps: tuple[_Inlined | _Iterations, ...]

    def listing(self) -> Iterator[str]:
        yield f"for {'task + 1' if self.length is None else self.length} iterations" + (
            f", while {self.flag} is {self.runs_if}" if self.flag else ""
        )
        for step in self.steps:
            if isinstance(step, _Iterations):
                lines = list(step.listing())
            else:
                lines = [f"on {step.addresses} with {step.launch.sizes}", *format_launch(step.launch).splitlines()]
            yield from ("    " + line for line in lines)


class _Frame:
    def __init__(self, outer: Loop) -> None:
        views, constants = outer.views, outer.body.constants()
        self._constants = {buffer: _LoopAddress(number) for number, buffer in enumerate(constants, len(views))}
        self.arguments = len(views) + len(constants)
        self.temporaries: list[int] = []  # their bytes
        starts = [*map(_LoopAddress, range(len(views)))]
        flag = outer.flag and starts[views.index(outer.flag)]
        self.iterations = self._iterations(outer, starts, flag, 0)._replace(length=None)
        # Nothing else views the memory that a loop writes, so a copy can stand in for it.
        self.carried = {
            number: size
            for number, (view, step) in enumerate(zip(views, outer.steps))
            if view.buffer in outer.written
            and view.buffer not in outer.in_place
            and same(step, 0)
            and 0 < (size := _dense_bytes(view)) <= _MOST_CARRIED_BYTES
        }

    def _iterations(
        self, outer: Loop, starts: Sequence[_LoopAddress], flag: _LoopAddress | None, depth: int
    ) -> _Iterations:
        body, known = outer.body, dict(self._constants)
        for buffer, start, step in zip(body.inputs + body.outputs, starts, outer.steps):
            known[buffer] = start.moved(buffer, 0, depth, step)

        def find(buffer: Buffer, offset: int) -> _LoopAddress:
            if buffer not in known:
                known[buffer] = _LoopAddress(self.arguments + len(self.temporaries))
                self.temporaries.append(buffer.type.size * buffer.type.dtype.itemsize)
            return known[buffer].moved(buffer, offset)

        steps: list[_Inlined | _Iterations] = []
        for inner in body.launches:
            if isinstance(inner, Loop):
                views = [find(view.buffer, view.offset) for view in inner.views]
                steps.append(self._iterations(inner, views, inner.flag and find(*inner.flag[:2]), depth + 1))
            else:
                assert isinstance(inner, Launch)
                addresses = tuple(find(*argument) for argument in inner.arguments)
                steps.append(_Inlined(Launch(inner.kernel, inner.parameters, (), sizes=inner.sizes), addresses))
        return _Iterations(outer.count, flag, outer.runs_if, tuple(steps))


def _dense_bytes(view: View) -> int:
    """Return how many bytes a view covers.

    Zero if it has gaps, which may be another array's, or if its layout is symbolic.
    """
    if Size in map(type, view.shape + view.strides):
        return 0
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    return view.is_dense(order) * math.prod(view.shape) * view.buffer.type.dtype.itemsize


class SmallLoop(NumbaKernel):
    """A small loop, compiled as one kernel.

    Its arguments are the loop's views, its constants, and then the values of its symbols.
    """

    def __init__(self, step: Loop, target: CpuTarget) -> None:
        layout = _Frame(step)
        self._arguments, self._temporaries = layout.arguments, layout.temporaries
        self._carried, self._iterations = layout.carried, layout.iterations
        super().__init__(target, tuple((name, named(name)) for name in step.symbols))

    def listing(self) -> str:
        memory = f"{self._arguments} arguments, of which {self._carried} are carried; temporaries {self._temporaries}"
        return "\n".join([memory, *self._iterations.listing()])

    def emit(self, scope: CpuScope, table: ir.Value, task: Vector) -> int:
        builder = scope.builder
        on_the_stack = partial(stack_array, builder, _BYTE, alignment=32)
        words = self.addresses(builder, table, self._arguments + len(self.values))
        self.bind_symbols(builder, words[self._arguments :])
        given = [Pointer(builder, address, _BYTE) for address in words[: self._arguments]]
        copies = {number: on_the_stack(size) for number, size in self._carried.items()}
        memories = [copies.get(number, pointer) for number, pointer in enumerate(given)]
        for size in self._temporaries:
            memories.append(scope.scratch.take(_BYTE, size) if type(size) is Size else on_the_stack(size))

        def emit_iterations(iterations: _Iterations, counters: list[Vector]) -> None:
            count = task + 1 if iterations.length is None else iterations.length
            with leaving(builder) as leave_unless, loop(builder, 0, count) as iteration:
                if iterations.flag:
                    leave_unless(_pointer(iterations.flag, BOOL, memories, counters).load().equal(iterations.runs_if))
                for step in iterations.steps:
                    if isinstance(step, _Iterations):
                        emit_iterations(step, [*counters, iteration])
                    else:
                        pointers = {
                            parameter: _pointer(address, parameter.type.dtype, memories, [*counters, iteration])
                            for parameter, address in zip(step.launch.parameters, step.addresses)
                        }
                        _emit_launch(replace(scope.nested(), pointers=pointers), step.launch)

        for number, size in self._carried.items():
            _copy(given[number], copies[number], size)
        emit_iterations(self._iterations, [])
        for number, size in self._carried.items():
            _copy(copies[number], given[number], size)
        return 1


def _emit_launch(scope: CpuScope, launch: Launch) -> None:
    """Emit a kernel in line. It has symbols of its own, so its guards and its scratch are restated in the loop's."""
    from tracejit.codegen.cpu.templates import LoopTemplate  # which a warm start never needs

    sizes, scratch = dict(launch.sizes), Scratch(scope.builder, scope.scratch.take(_BYTE, 0).value)
    with renamed_symbols(scope.builder, sizes), assuming(launch.values) as assumptions:
        LoopTemplate(launch.kernel, scope.target, is_task=False).emit(replace(scope, scratch=scratch))
    scope.scratch.take(_BYTE, substituted(scratch.size, sizes))
    is_suited = not sizes or (holds(assumptions.hard_guards, sizes) and choice(holds)(assumptions.guards, sizes))
    assert is_suited


def _pointer(
    address: _LoopAddress, dtype: np.dtype, memories: Sequence[Pointer], counters: Sequence[Vector]
) -> Pointer:
    pointer = memories[address.memory] + address.offset
    for depth, step in address.moves:
        pointer += counters[depth] * step
    return replace(pointer, dtype=dtype)


def _copy(source: Pointer, target: Pointer, size: int) -> None:
    """Copy `size` bytes.

    LLVM takes this apart along the lines of the other accesses, whatever their types.
    """
    builder, length = source.builder, ir.IntType(64)
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [target.value.type, source.value.type, length])
    builder.call(memcpy, [target.value, source.value, length(size), ir.IntType(1)(0)])
