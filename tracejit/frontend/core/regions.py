"""Traces a function once, on parameters that stand for many values: a loop's body, a branch, a mapped function.

Its nodes go into the surrounding trace like any others, so it can use whatever is in scope. They are then copied into a
closed graph, and the originals die. What one closed graph cannot express (a random draw, a change to a Python
object, an exception) makes the region give up. The call is then traced again, with that construct as plain Python.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from tracejit.errors import Source, TraceError
from tracejit.frontend.core.interfaces import ChangeDetector
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Storage
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Value, current_builder, inline
from tracejit.ir.ops import Cond, Parameter, Scan
from tracejit.ir.ops.library import OpaqueStep
from tracejit.ir.regions import closed, graph_of, types_of
from tracejit.ir.stages import DefineSizes

FLAG = ArrayType((), BOOL)


def rebind(storage: Storage, contents: Value) -> None:
    """Give an array what a region has written to it."""
    if storage.trace.region is not None:
        storage.trace.region.note_write(storage)
    storage.rebound[contents], storage.value = storage.value, contents


class Body(NamedTuple):
    """The closed graph of a region.

    `graph` maps (holds, *parameters, *captured) to (holds, *outputs).

    `holds` says that no test of the call has failed so far: no index was out of range, say. Once it is false, values
    are nonsense, and neither a library nor a `while_loop` is let loose on them. It comes from `gate`, and goes to
    `Region.require`.
    """

    graph: Graph
    captured: list[Value]


def may_open() -> bool:
    """Return whether this line may open a region, which it may not if one has given up there in an earlier trace."""
    return current_trace().may_roll(current_builder().source)


def gate() -> Value:
    """Return whether every test has held so far."""
    return current_trace().gate() or ops.full(True, FLAG)


class Region:
    """The body of a loop, branch or `vmap` while it is traced.

    It is a context manager, opened within an operation. The user's operations in it count as their own.

    Arrays from outside that it writes are listed in `written` with their new contents, and get their old ones back when
    the context ends. `advice` says what to write instead of a branch on a parameter. `body` has the user's functions
    and what they are given besides parameters, for a construct that has a plain form. `title` is what refusals call it.
    """

    rule: Hashable = None  # if it is a backward rule of the user's: the key by which that can be made an opaque step

    def __init__(
        self, name: str, advice: str = "Select with np.where, or branch with tracejit.cond.", body: Sequence[Any] = ()
    ) -> None:
        self._trace, self._builder = current_trace(), current_builder()
        self.name, self.advice, self.source = name, advice, self._builder.source
        self.title = f"`{name}`"
        self.outer, self.is_open, self._body = self._trace.region, False, body
        self._start, self._depth = len(self._builder.nodes), self._trace.depth
        self._resumed: list[Node] = []
        self.written: dict[Storage, Value] = {}
        self._before: dict[Storage, Value] = {}
        self._parameters: list[Value] = []
        self._dependent: set[Value] = set()
        self._surveyed = self._stop = self._start
        self.holds = self.parameter(ops.full(True, FLAG))

    def __enter__(self) -> Region:
        self._trace.region, self._trace.depth, self.is_open = self, 0, True
        self._trace.regions.append(self)
        self._state: Any = self._body and self.watch(self._body)
        return self

    def watch(self, roots: Sequence[Any]) -> ChangeDetector:
        """Require that the Python objects which `roots` reach are as they are now when the region ends."""
        self._body, self._state = roots, self._trace.environment.snapshot(roots)
        return self._state

    def abandon(self) -> None:
        """End the region, without looking at what it has done."""
        if self.is_open:
            self._trace.region, self._trace.depth, self.is_open = self.outer, self._depth, False
            self._builder.source, self._stop = self.source, len(self._builder.nodes)
            for storage, contents in self._before.items():
                self.written[storage], storage.value = storage.value, contents

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Open the region again, to read what it has left."""
        start, self._trace.region, self.is_open = len(self._builder.nodes), self, True
        for storage, contents in self.written.items():
            storage.value = contents
        try:
            yield
        finally:
            self._trace.region, self.is_open = self.outer, False
            self._resumed += self._builder.nodes[start:]
            for storage, contents in self._before.items():
                storage.value = contents

    def release(self) -> None:
        """Let go of the arrays and objects that it has seen, so that their lifetimes are the user's."""
        self._body, self._state, self._before, self.written = (), None, {}, {}

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self.abandon()
        if self._state and error is None and not self._state.is_same_as(self._trace.environment.snapshot(self._body)):
            self.give_up("a change to a Python object")
        is_users = isinstance(error, Exception) and not isinstance(error, TraceError)
        if (
            self._state and is_users and error is not self._trace.verdict.usage_error
        ):  # plain Python might never get there
            self.give_up(f"raising {kind.__name__}")

    def parameter(self, sample: Value) -> Value:
        """Stand for any value of that type. `sample` is what a library step is tried on."""
        self._parameters.append(value := Parameter(self)(sample))
        self._dependent.add(value)
        return value

    @property
    def has_tests(self) -> bool:
        return self.holds is not self._parameters[0]

    def spans(self, position: int) -> bool:
        """Return whether the builder's node at `position` was made in it."""
        return self._start <= position and (self.is_open or position < self._stop)

    def note_write(self, storage: Storage) -> None:
        if storage.region is not self:
            self._before.setdefault(storage, storage.value)

    def contents_before(self, storage: Storage) -> Value | None:
        """Return what an array held when it began, if it has written to that."""
        return self._before.get(storage)

    def varies(self, value: Value) -> bool:
        """Return whether it depends on a parameter."""
        for node in self._builder.nodes[self._surveyed :]:
            if not self._dependent.isdisjoint(node.inputs):
                self._dependent.update(node.outputs)
        self._surveyed = len(self._builder.nodes)
        return value in self._dependent

    def give_up(self, cause: str, source: Source | None = None) -> NoReturn:
        self._trace.verdict.deferred.add(self.source)
        self._trace.verdict.misjudged.add(self.source)
        refuse(f"{cause} cannot be compiled inside {self.title}.", source)

    def close(self, outputs: Sequence[Value]) -> Body:
        """Finish the region and return its body as a closed graph. Call it once the `with` block has ended."""
        own = set(self._parameters)
        nodes = self._builder.nodes[self._start : self._stop] + self._resumed
        nodes = [node for node in nodes if node.outputs[0] not in own]
        nodes = [node for node in nodes if type(node.op) not in (DefineSizes, OpaqueStep)]  # which happen only once
        graph = Builder(nodes=nodes).finish(self._parameters, [self.holds, *outputs])
        return Body(*closed(graph))

    def require(self, holds: Value) -> None:
        """Pass on what the region's tests found, from all iterations or examples.

        Call it once the `with` block has ended.

        A call that fails here is traced again as plain Python, which raises the error where it belongs.
        """
        trace = self._trace
        if trace.region is None and self.has_tests:
            trace.lengths.settle(max(region._stop for region in trace.regions[trace.regions.index(self) :]))
        trace.loops.test_capacities()  # first, since the other tests may fail for want of room
        if not self.has_tests:
            return
        holds = ops.Reduce("minimum", tuple(range(len(holds.shape))))(holds) if holds.shape else holds
        if (holds.known or (trace.options.single_use and trace.region is None)) and not trace.actual(holds):
            for region in trace.regions[trace.regions.index(self) :]:
                if region.has_tests:
                    trace.verdict.deferred.add(region.source)
                    trace.verdict.misjudged.add(region.source)
            self.give_up("an error in the data")
        wrong = ops.apply("equal", holds, False)
        trace.check(wrong, wrong, AssertionError, "")


def join_branches(
    choice: Value, taken: Region, other: Region, chosen: Sequence[Value], otherwise: Sequence[Value]
) -> Sequence[Value]:
    """Add the `Cond` of two regions with these outputs, and return its results. Arrays get what either has written."""
    written = [*(taken.written | other.written)]
    bodies = [
        region.close([*outputs, *[region.written.get(storage, storage.value) for storage in written]])
        for region, outputs in ((other, otherwise), (taken, chosen))
    ]
    # Under vmap both sides run, and each has to know for which examples it counts.
    holds = gate()
    gates = [holds & ops.apply("equal", choice, side) for side in (False, True)]
    operands = list(dict.fromkeys([*gates, *bodies[0].captured, *bodies[1].captured]))

    def branch(side: bool) -> Graph:
        def build(*inputs: Value) -> list[Value]:
            own = dict(zip(operands, inputs))
            return inline(bodies[side].graph, [own[x] for x in (gates[side], *bodies[side].captured)])

        return graph_of(build, types_of(operands), current_builder().source)

    holds, *results = Cond((branch(False), branch(True))).results(choice, *operands)
    for storage, contents in zip(written, results[len(chosen) :]):
        rebind(storage, contents)
    (taken if taken.has_tests else other).require(holds)
    return results[: len(chosen)]


def while_scan(body: Body, is_entered: Value, first: Sequence[Value], halts: bool = True) -> Sequence[Value]:
    """Add a `while` loop, and return whether its tests have held and then its last carry.

    `body` maps (holds, *carry, *captured) to (holds, *carry, again). The loop also ends when a test fails, since on
    nonsense it might not end at all.
    """

    def iteration(goes_on: Value, _: Value, *rest: Value) -> list[Value]:
        holds, *state, again = inline(body.graph, [goes_on, *rest])
        return [holds & again, holds, *state]

    holds = gate()
    operands = [holds & is_entered, holds, *first, *body.captured]
    graph = graph_of(iteration, types_of(operands), current_builder().source)
    return Scan(graph, None, 2 + len(first), len(body.captured), halts=halts).results(*operands)[1:]
