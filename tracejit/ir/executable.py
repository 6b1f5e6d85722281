"""What both runtimes run and `explain` describes: a plan, the code for its steps, and the addresses of its buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from tracejit.ir.expressions import Buffer
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan
from tracejit.ir.target import Target

# A call has a list of base addresses: its arena, then its inputs and outputs. The last base is zero, for constants.
ARENA, FIRST_ARRAY, ABSOLUTE = 0, 1, -1
STOP_WORD = "<stop>"  # among a GPU kernel's sizes: the address of the word that the host sets in order to end it


class Code(NamedTuple):
    """A compiled kernel. `symbol` runs one of its `tasks`, which on a GPU are blocks of `threads`.

    `scratch_bytes` is for each thread of a CPU, and for the whole grid of a GPU. Both it and `tasks` may be sizes
    over the kernel's symbols. The code is right for values that pass `hard_guards`, and is the code that would be
    generated for those that pass `guards`.
    """

    object_code: bytes
    symbol: str
    tasks: int
    scratch_bytes: int
    threads: int = 1
    shared_bytes: int = 0
    guards: Sequence[str] = ()
    hard_guards: Sequence[str] = ()
    sizes: Sequence[str] = ()  # the text of each size that a GPU kernel takes by value, before its pointers


class Compilable(Protocol):
    """Something that becomes code on demand, such as a kernel.

    One with symbols is also a `Generic`.
    """

    @property
    def description(self) -> str:
        """All that decides the code, and therefore its key in the cache."""

    def compile(self, fetch: Fetch = ...) -> Code:
        """Generate the code. `fetch` supplies any part that other kernels share."""


class Generic(Compilable, Protocol):
    """A kernel that may have symbols. It is compiled for their `values`, and serves all that pass the code's guards."""

    sizes: tuple[tuple[str, int], ...]  # as in `Launch`
    values: Mapping[str, int]

    def for_launch(self, launch: Launch) -> Generic:
        """Return the same kernel, to be compiled for the sizes of another of its launches."""


Fetch = Callable[[Compilable], Code]


def compile_now(part: Compilable) -> Code:
    """Fetch a shared part without a cache."""
    return part.compile()


class Executable(NamedTuple):
    """A plan with the code chosen for each of its steps. Nothing has been compiled or loaded yet."""

    plan: Plan
    target: Target
    kernels: Mapping[Kernel | Loop, Compilable]  # a loop that is listed here runs as one kernel

    def steps(self, plan: Plan | None = None) -> Iterator[tuple[Launch | LibraryCall, Compilable | None]]:
        """Yield the steps of a call in the order of `Plan.steps`, each with the code that it is a part of."""
        for step in (plan or self.plan).launches:
            if not isinstance(step, Loop):
                yield step, self.kernels[step.kernel] if isinstance(step, Launch) else None
            elif step in self.kernels:
                yield from ((inner, self.kernels[step]) for inner in step.body.steps())
            else:
                yield from self.steps(step.body)


class Addresses:
    """Where the buffers of a plan lie, each as the number of a base address and an offset in bytes from it."""

    def __init__(self, plan: Plan, constants: Mapping[Buffer, int]) -> None:
        """Place a plan's buffers. `constants` has the absolute address of each constant."""
        starts = {buffer: (base, 0) for base, buffer in enumerate(plan.inputs + plan.outputs, FIRST_ARRAY)}
        starts |= {buffer: (ARENA, offset) for buffer, offset in plan.offsets.items()}
        self._starts = starts | {buffer: (ABSOLUTE, address) for buffer, address in constants.items()}

    def of(self, buffer: Buffer, offset: int = 0) -> tuple[int, int]:
        """Return the base and the byte offset of a buffer's element number `offset`."""
        base, start = self._starts[buffer]
        return base, start + offset * buffer.type.dtype.itemsize


def iterations(loop: Loop, read_flag: Callable[[], bool], count: int | None) -> Iterator[int]:
    """Yield the number of each iteration of a loop that Python drives, reading its flag, if it has one, before each."""
    for iteration in itertools.count() if count is None else range(count):
        if loop.flag is not None and read_flag() != loop.runs_if:
            return
        yield iteration
