"""One launch as a numba function `kernel(arguments, task, scratch, watch)`, which runs one task of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from llvmlite import ir

from tracejit.codegen.cpu.machine import object_code, optimized
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.shell import in_shell
from tracejit.codegen.keys import describe, kernel_name
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scratch
from tracejit.codegen.sizes import bind_symbols
from tracejit.codegen.vectors import INT32, Vector
from tracejit.ir.assumptions import assuming
from tracejit.ir.executable import Code, Fetch, compile_now
from tracejit.ir.graph import INT64
from tracejit.ir.index import volume
from tracejit.ir.listing import format_launch
from tracejit.ir.plan import Launch
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import value_of
from tracejit.ir.target import CpuTarget


class NumbaKernel(ABC):
    """Code for the CPU: vector loops inside the numba shell."""

    def __init__(self, target: CpuTarget, sizes: tuple[tuple[str, int], ...] = ()) -> None:
        self.target, self.sizes = target, sizes
        self.values = {name: value_of(size) for name, size in sizes}

    @property
    def is_scalar(self) -> bool:
        """Whether the code is left to LLVM to optimise."""
        return False

    @abstractmethod
    def listing(self) -> str:
        """Return all that decides what `emit` writes, as text."""

    @cached_property
    def description(self) -> str:
        return describe(self.listing(), self.target)

    @property
    def _name(self) -> str:
        return kernel_name(self.description)

    @abstractmethod
    def emit(self, scope: CpuScope, table: ir.Value, task: Vector) -> int:
        """Writes the code of a task, and returns how many there are."""

    @staticmethod
    def addresses(builder: ir.IRBuilder, table: ir.Value, count: int) -> list[ir.Value]:
        return [builder.load(builder.gep(table, [INT32(number)])) for number in range(count)]

    def bind_symbols(self, builder: ir.IRBuilder, words: Sequence[ir.Value]) -> None:
        """Give the symbols their values, which lie in the table in the place of addresses."""
        bind_symbols(builder, {name: builder.ptrtoint(word, ir.IntType(64)) for name, word in zip(self.values, words)})

    def lower(self, fetch: Fetch = compile_now) -> tuple[str, Code]:
        """Return the LLVM module as text, and the kernel's `Code` without its object code."""
        codes = []

        def vector_loops(builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
            table, task, memory, watch = arguments
            scratch = Scratch(builder, memory)
            scope = CpuScope(builder=builder, pointers={}, target=self.target, scratch=scratch, watch=watch)
            tasks = self.emit(scope, table, Vector(builder, task, INT64))
            codes.append(Code(b"", self._name, tasks, scratch.size))

        with assuming(self.values) as assumptions:
            text = in_shell(self._name, vector_loops, fetch)
        return text, codes[0]._replace(guards=assumptions.guards, hard_guards=assumptions.hard_guards)

    def llvm(self, fetch: Fetch = compile_now) -> str:
        """Return the LLVM module from which the machine code is generated."""
        return str(optimized(self.lower(fetch)[0], self.target, self.is_scalar))

    def compile(self, fetch: Fetch = compile_now) -> Code:
        text, code = self.lower(fetch)
        return code._replace(object_code=object_code(text, self.target, self.is_scalar))


class CpuKernel(NumbaKernel):
    def __init__(self, launch: Launch, target: CpuTarget) -> None:
        super().__init__(target, launch.sizes)
        self._launch = launch

    @property
    def is_scalar(self) -> bool:
        return isinstance(self._launch.kernel, RoutineKernel)

    def for_launch(self, launch: Launch) -> CpuKernel:
        return CpuKernel(launch, self.target)

    def listing(self) -> str:
        return format_launch(self._launch)

    def __reduce__(self) -> tuple:
        """Pickle the kernel, so that another process can compile it.

        For another process to compile. The arguments, which hold constants' data, play no part in that.
        """
        return CpuKernel, (self._launch._replace(arguments=(), sizes=tuple(self.values.items())), self.target)

    def emit(self, scope: CpuScope, table: ir.Value, task: Vector) -> int:
        from tracejit.codegen.cpu.templates import template_for  # which a warm start never needs

        template, parameters = template_for(self._launch.kernel, self.target), self._launch.parameters
        addresses = self.addresses(scope.builder, table, len(parameters) + len(self.values))
        self.bind_symbols(scope.builder, addresses[len(parameters) :])
        pointers = {p: Pointer(scope.builder, address, p.type.dtype) for p, address in zip(parameters, addresses)}
        template.emit(replace(scope, pointers=pointers).enter(template.task_axes, task))
        return volume(template.task_axes)
