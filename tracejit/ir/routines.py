"""Routines: kernels of structured scalar statements, which is what a loop over elements becomes.

They use the expressions of the loop IR, with two differences. An expression is evaluated when its statement runs, since
registers and memory change. And every access lies inside its buffer, so a `Load` has no mask and a `Lookup` no clamp.

No buffer that a routine writes shares memory with another of its buffers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracejit.ir.expressions import TRUE, Access, Buffer, Expression, Literal, Load, Position, Role, accesses, walk
from tracejit.ir.index import ZERO, Index, Variable
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import symbols_of

MOST_ITERATIONS = 1 << 60  # the extent of a counter whose count comes from the data


@dataclass(eq=False)
class Register(Expression):
    """A scalar variable. It is assigned once, unless a loop carries it or it is the result of a branch.

    It names no `variables`, although what was assigned to it may vary with any loop around it.
    """

    number: int
    dtype: np.dtype = field()


class Assign(NamedTuple):
    """The statement `target = value`."""

    target: Register | Load
    value: Expression


class Require(NamedTuple):
    """A check. If `condition` is false, the routine clears its `flag` and ends, and no other result counts."""

    condition: Expression


class Locate(NamedTuple):
    """The statement `target = position(subscript, extent)`, which requires that the subscript is in range."""

    target: Register
    subscript: Expression
    extent: Expression


class SwapBuffers(NamedTuple):
    """An exchange of the contents of two dense buffers of one type. A back end exchanges their addresses."""

    first: Buffer
    second: Buffer


class If(NamedTuple):
    """A branch."""

    condition: Expression
    chosen: Body
    otherwise: Body


class Spread(Enum):
    """What runs the iterations of a loop at once. Such a loop has no condition, and carries no register."""

    THREADS = "threads"  # an iteration is a task on the CPU, and a thread on a GPU
    LANES = "lanes"  # all the iterations are one vector


class For(NamedTuple):
    """A loop over `range(count)`, which ends early if `condition` is false before an iteration.

    The count is evaluated once, and is at most the variable's extent. A loop `is_ragged` if it runs between two
    positions that were read from memory, as over a sparse matrix's row. It is then likely to be far shorter than that.
    """

    variable: Variable
    iterations: Expression
    body: Body
    condition: Expression = TRUE
    spread: Spread | None = None
    is_ragged: bool = False


class While(NamedTuple):
    """A loop that ends when `condition` is false before an iteration."""

    condition: Expression
    body: Body


Instruction: TypeAlias = Assign | Require | Locate | SwapBuffers | If | For | While
Body: TypeAlias = tuple[Instruction, ...]


def bodies_of(instruction: Instruction) -> tuple[Body, ...]:
    """Return the bodies that are nested directly in an instruction."""
    if isinstance(instruction, If):
        return instruction.chosen, instruction.otherwise
    return (instruction.body,) if isinstance(instruction, For | While) else ()


def with_bodies(instruction: Instruction, change: Callable[[Body], Body]) -> Instruction:
    """Return an instruction with each body that is nested directly in it changed."""
    if isinstance(instruction, If):
        return If(instruction.condition, change(instruction.chosen), change(instruction.otherwise))
    return instruction._replace(body=change(instruction.body)) if isinstance(instruction, For | While) else instruction


def rewritten(body: Body, rewrite: Callable[[Any], Any]) -> Body:
    """Return a body with every expression rewritten, targets included."""

    def one(old: Any) -> Instruction:
        new = old._make(rewrite(part) if isinstance(part, Expression) else part for part in old)
        return with_bodies(new, lambda inner: rewritten(inner, rewrite))

    return tuple(map(one, body))


def instructions(body: Body) -> Iterator[Instruction]:
    """Yield the instructions at every depth, in the order in which they are written."""
    for instruction in body:
        yield instruction
        for inner in bodies_of(instruction):
            yield from instructions(inner)


def operands_of(instruction: Instruction) -> tuple[Expression, ...]:
    """Return the expressions that an instruction evaluates by itself. An exchange counts as reading two elements."""
    match instruction:
        case Assign(target, value):
            return value, *target.children
        case Locate(_, subscript, extent):
            return subscript, extent
        case SwapBuffers():
            return targets_of(instruction)
        case For(_, iterations, _, condition):
            return iterations, condition
    return (instruction.condition,)


def targets_of(instruction: Instruction) -> tuple[Register | Load, ...]:
    """Return what an instruction assigns by itself. For an exchange, each buffer's first element stands for all."""
    if isinstance(instruction, SwapBuffers):
        return tuple(Load(buffer, (ZERO,) * len(buffer.type.shape)) for buffer in instruction)
    return (instruction.target,) if isinstance(instruction, Assign | Locate) else ()


def registers_in(roots: Iterable[Expression]) -> list[Register]:
    return [expression for expression in walk(roots) if isinstance(expression, Register)]


def assignments(body: Body) -> Counter[Register]:
    """Return how many instructions assign each register."""
    return Counter(x for each in instructions(body) for x in targets_of(each) if isinstance(x, Register))


def expressions_of(body: Body) -> Iterator[Expression]:
    """Yield each distinct expression that a body evaluates or assigns."""
    return walk(x for each in instructions(body) for x in (*operands_of(each), *targets_of(each)))


def stored_buffers(body: Body) -> set[Buffer]:
    return {x.buffer for each in instructions(body) for x in targets_of(each) if isinstance(x, Load)}


def local_uses(body: Body) -> Counter[Buffer]:
    """Return how many instructions use each scratch array."""
    used = [{x.buffer: None for x in accesses([*operands_of(each), *targets_of(each)])} for each in instructions(body)]
    return Counter(buffer for buffers in used for buffer in buffers if buffer.role is Role.LOCAL)


def private_buffers(body: Body, everywhere: Counter[Buffer]) -> list[Buffer]:
    """Return the scratch arrays that only this body uses, given the `local_uses` of the whole routine.

    What a loop carries has its first value from outside. So each iteration can have its own copy of these.
    """
    return [buffer for buffer, count in local_uses(body).items() if count == everywhere[buffer]]


def as_index(expression: Expression) -> Index | None:
    """Return an integer as an index, if it is a constant or is affine in the counters."""
    if isinstance(expression, Literal):
        return Index(int(expression.number))
    return expression.index if isinstance(expression, Position) else None


@dataclass(frozen=True, eq=False)
class RoutineKernel(Kernel):
    """A kernel that runs `body` once. It has no axes and no steps.

    Its buffers have strides, and those with the role `LOCAL` are its private scratch arrays.
    """

    body: Body = ()
    flag: Load | None = None  # where a failed check is reported
    thread_work: int | None = 0  # on a GPU, the most additions of one thread. None if it may run long, and so polls
    plain: Body = ()  # for people to read: it computes the same, and on the CPU none of its loops is split

    @cached_property
    def expressions(self) -> list[Expression]:
        return list(walk([*self._operands, *self.writes]))

    @cached_property
    def writes(self) -> list[Access]:
        return [target for each in instructions(self.body) for target in targets_of(each) if isinstance(target, Load)]

    @cached_property
    def reads(self) -> list[Access]:
        return accesses(self._operands)

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The buffers that it uses, in the order of their first uses."""
        return list({each.buffer: None for each in self.expressions if isinstance(each, Access)})

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        numbers = [x for buffer in self.buffers for x in (*buffer.type.shape, *(buffer.strides or ()))]
        numbers += [x for expression in self.expressions for index in expression.indices for x in index.numbers()]
        numbers += [each.variable.extent for each in instructions(self.body) if isinstance(each, For)]
        return tuple(sorted(symbol.text for symbol in symbols_of(numbers)))

    @property
    def last_spread(self) -> For | None:
        """The loop that it ends with, if that is spread. On a GPU, no other is."""
        return next((each for each in self.body[-1:] if isinstance(each, For) and each.spread), None)

    @property
    def _operands(self) -> list[Expression]:
        return [operand for each in instructions(self.body) for operand in operands_of(each)]
