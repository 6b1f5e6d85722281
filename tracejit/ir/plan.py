"""A whole program as data: which kernels run, in what order, on which memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import Graph, Op, Shape, Value
from tracejit.ir.index import dense_strides, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import named, substituted, symbols_of, value_of
from tracejit.ir.updates import versions

# A signal does not break off a plan this early, so that a short call writes all of its arguments or none.
UNBROKEN_SECONDS = 0.5
# The most work, in additions, between two chances to notice a signal. It usually takes some milliseconds.
POLLED_WORK = 1 << 24
ACCESS_BYTES = 16  # of a GPU's widest load, which must be aligned to as many


@dataclass(frozen=True)
class Boundary:
    """A graph, and how the caller's arrays meet it. Strides are in elements.

    The graph's outputs are the results, then the new contents of the inputs listed in `written`.
    """

    graph: Graph
    input_strides: tuple[tuple[int, ...], ...]
    result_strides: tuple[tuple[int, ...], ...]
    written: tuple[int, ...]
    # The symbols' values on the traced call, by name. The program takes them as integers, after the inputs.
    symbols: Mapping[str, int] = field(default_factory=dict)
    # Only if the graph defines sizes, and so runs in stages: the results that count its tests and give their culprit.
    outcome: tuple[int, ...] = ()

    def stores(self) -> dict[int, list[Value]]:
        """Return the results of the updates that lead from each input to its new contents, by its position.

        They must touch no other element of the input, even inside a loop. One that is replaced as a whole is left out.
        """
        found = {}
        for position, value in zip(self.written, self.graph.outputs[len(self.result_strides) :], strict=True):
            first, *updates = versions(value)
            if first is self.graph.inputs[position]:
                found[position] = updates
        return found


class Launch(NamedTuple):
    """A kernel written over `parameters`, each bound to a buffer at an offset in elements.

    Since the offsets are arguments, the iterations of a loop over shifting slices share their code.
    """

    kernel: Kernel
    parameters: tuple[Buffer, ...]
    arguments: tuple[tuple[Buffer, int], ...]
    renamed: Mapping[Source, Source] | None = None  # if the kernel was planned for other lines: this launch's for each
    moving: frozenset[int] = frozenset()  # once it is placed: the positions of the arguments that a loop moves
    sizes: tuple[tuple[str, int], ...] = ()  # each of the kernel's symbols, and its value in terms of the plan's

    @property
    def values(self) -> dict[str, int]:
        """The present values of the kernel's symbols."""
        return {name: value_of(size) for name, size in self.sizes}


class View(NamedTuple):
    """A strided part of a buffer. The offset and strides are in elements, and strides may be zero or negative."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Return whether it has no gaps, with its axes from outermost to innermost as in `order`."""
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense_strides(self.shape, order)))


class LibraryCall(NamedTuple):
    """A step between kernels, which stores `op.evaluate(*operands)` in `results`."""

    op: Op
    operands: tuple[View, ...]
    results: tuple[View, ...]
    source: Source

    @property
    def arguments(self) -> tuple[tuple[Buffer, int], ...]:
        return tuple((view.buffer, view.offset) for view in self.operands + self.results)


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` up to `count` times, while the boolean at `flag` equals `runs_if`. A branch has a count of 1.

    The body's inputs and outputs lie at `views`, which move on by `steps` elements after each iteration.
    """

    name: str  # "scan", "while_loop" or "cond"
    body: Plan
    views: tuple[View, ...]
    steps: tuple[int, ...]
    count: int | None
    flag: View | None
    runs_if: bool
    arena: Buffer  # the body's
    written: tuple[Buffer, ...]  # of those that are viewed
    source: Source
    in_place: tuple[Buffer, ...] = ()  # of those that are written: it may store only where its body does

    @property
    def arguments(self) -> tuple[tuple[Buffer, int], ...]:
        views = self.views if self.flag is None else (*self.views, self.flag)
        return ((self.arena, 0), *[(view.buffer, view.offset) for view in views])

    @property
    def symbols(self) -> tuple[str, ...]:
        """The names of the symbols that an iteration depends on, in order."""
        sizes = [*self.steps]
        for step in self.body.launches:
            sizes += [offset for _, offset in step.arguments]
            sizes += [buffer.type.size for buffer, _ in step.arguments if buffer.role is Role.TEMPORARY]
            if isinstance(step, Loop):
                sizes += [*map(named, step.symbols), *([] if step.count is None else [step.count])]
            elif isinstance(step, Launch):
                sizes += [size for _, size in step.sizes]
        return tuple(sorted(symbol.text for symbol in symbols_of(sizes)))

    @property
    def points(self) -> float:
        """The most that the kernels of one iteration visit."""
        total: float = 0
        for step in self.body.launches:
            if isinstance(step, Loop):
                if step.count is None or (points := step.points) is math.inf:  # a sum with it would pin a size
                    return math.inf
                total += step.count * points
            elif isinstance(step, Launch):
                total += substituted(volume(step.kernel.axes + step.kernel.inner), dict(step.sizes))
        return total

    def placed(self, launch: Launch) -> Iterator[Launch]:
        """Yield a launch of the body with the addresses that it has outside, in the first two iterations."""
        outside = dict(zip(self.body.inputs + self.body.outputs, zip(self.views, self.steps)))
        for iteration in range(1 + any(self.steps)):
            arguments, moving = list(launch.arguments), set(launch.moving)
            for position, (buffer, offset) in enumerate(arguments):
                if buffer in outside:
                    view, step = outside[buffer]
                    arguments[position] = view.buffer, view.offset + offset + iteration * step
                    moving.update([position] if step else [])
            yield launch._replace(arguments=tuple(arguments), moving=frozenset(moving))


PlanStep = Launch | LibraryCall | Loop


class Refusal(NamedTuple):
    """Why a value goes through memory instead of staying in its consumer's kernel."""

    producer: Source
    consumer: Source
    reason: str  # with places for {producer} and {consumer}
    groups: tuple[object, object]  # of the two kernels
    other: object = None  # the group of a kernel that has to run between them


@dataclass(frozen=True)
class Plan:
    """A whole program: its buffers, the launches that prepare its constants, and the steps of one call."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    setup: tuple[Launch, ...]  # run once, to compute constants
    launches: tuple[PlanStep, ...]
    refusals: tuple[Refusal, ...]
    offsets: dict[Buffer, int] = field(default_factory=dict)  # of the temporaries, in bytes from the arena's start
    arena_bytes: int = 0
    symbols: tuple[str, ...] = ()  # their names, in the order in which a call gives their values

    def plans(self) -> Iterator[Plan]:
        """Yield this plan, and the bodies of its loops at any depth."""
        yield self
        for step in self.launches:
            if type(step) is Loop:
                yield from step.body.plans()

    def steps(self) -> Iterator[Launch | LibraryCall]:
        """Yield the launches and library steps of a call, in order. A loop's are given once."""
        for step in self.launches:
            yield from step.body.steps() if isinstance(step, Loop) else (step,)

    def _placed_launches(self) -> Iterator[Launch]:
        for step in self.setup + self.launches:
            if isinstance(step, Launch):
                yield step
            elif isinstance(step, Loop):
                for launch in step.body._placed_launches():
                    yield from step.placed(launch)

    def constants(self, with_setup: bool = False) -> list[Buffer]:
        """Return the constant buffers that the steps use, at any depth."""
        steps = [step for each in self.plans() for step in each.setup * with_setup + each.launches]
        used = {buffer: None for step in steps for buffer, _ in step.arguments}
        return [buffer for buffer in used if buffer.role is Role.CONSTANT]

    def distinct_launches(self) -> dict[Kernel, Launch]:
        """Return one launch of each kernel.

        Its code suits them all: each argument is the least aligned, and moves if it does in any of them.
        """
        groups: dict[Kernel, list[Launch]] = defaultdict(list)
        for launch in self._placed_launches():
            groups[launch.kernel].append(launch)
        return {
            kernel: group[0]._replace(
                arguments=tuple(map(_least_aligned, zip(*[each.arguments for each in group]))),
                moving=frozenset().union(*[each.moving for each in group]),
            )
            for kernel, group in groups.items()
        }


def _least_aligned(arguments: Sequence[tuple[Buffer, int]]) -> tuple[Buffer, int]:
    if len(arguments) == 1:  # which spares a guard
        return arguments[0]
    return min(arguments, key=lambda argument: argument[1] * argument[0].type.dtype.itemsize % ACCESS_BYTES == 0)
