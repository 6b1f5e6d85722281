"""Why a value goes through memory between two steps.

Fusion says why it kept two kernels apart. It never sees the other pairs: those with a library step or a loop, those
that a later pass makes out of one kernel, and those in different segments. Their reasons are read off the plan.
"""

from __future__ import annotations

from tracejit.errors import Source
from tracejit.explain.items import Handover, Item
from tracejit.explain.steps import renaming
from tracejit.explain.words import operation_of, placed
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import BOOL, Graph, Value
from tracejit.ir.ops import Movement
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan, Refusal
from tracejit.ir.routines import RoutineKernel
from tracejit.passes.graph.repeats import find_sites


class Reasons:
    """The reasons why kernels are not fused.

    It must be told of each launch, in order.
    """

    def __init__(self, plan: Plan, graph: Graph, gate: Source | None) -> None:
        """Collect the refusals of a plan.

        `plan` was made from `graph`. `gate` makes the test that arguments wait for before they are changed.
        """
        self._gate = gate
        self.looping: set[Source] = set()  # the operations that are compiled as iterations of a Python loop
        self._feeds: set[tuple[Source, Source]] = set()  # pairs of which the second takes a result of the first
        self._refusals: dict[tuple[object, ...], Refusal] = {}
        self._groups: dict[object, Item] = {}
        # Nothing is fused across these: the latest step that is not a kernel, and the latest kernel of a Python loop.
        self._pause: tuple[int, Item] | None = None
        self._iteration: tuple[int, Item] | None = None
        self._is_repeated: dict[Item, bool] = {}
        self._survey(graph)
        for each in plan.plans():
            for refusal in each.refusals:
                self._refusals.setdefault(refusal.groups, refusal)

    def _survey(self, graph: Graph) -> None:
        self.looping |= {node.source for node in find_sites(graph.nodes)}
        origins: dict[Value, Source] = {}
        for node in graph.nodes:
            source = node.source
            for value in node.inputs:
                if (origin := origins.get(value)) is not None and origin is not node.source:
                    self._feeds.add((origin, node.source))
                    source = origin if isinstance(node.op, Movement) else source  # a view is no work of its own
            for value in node.outputs:
                origins[value] = source
            for region in node.op.regions:
                self._survey(region)

    def has_run(self, item: Item, position: int) -> None:
        if isinstance(item.step, Launch) and not isinstance(item.step.kernel, RoutineKernel):
            self._groups[item.step.kernel.group] = item
            self._iteration = (position, item) if self._repeats(item) else self._iteration
        else:
            self._pause = position, item

    def _repeats(self, item: Item) -> bool:
        if item not in self._is_repeated:
            self._is_repeated[item] = not self.looping.isdisjoint(item.sources)
        return self._is_repeated[item]

    def handover(self, producer: Item, consumer: Item, buffer: Buffer, written_at: int, wrote_last: bool) -> Handover:
        """Return why two steps that share a buffer are not one kernel.

        The producer wrote `buffer` at the position `written_at`, and the consumer is about to.
        """
        first, second = producer.step, consumer.step
        pairs = ((made, used) for made in reversed(producer.sources) for used in consumer.sources)
        made_by, used_by = next(filter(self._feeds.__contains__, pairs), (producer.last_source, consumer.last_source))
        between, other = None, Source()
        if isinstance(first, LibraryCall):
            reason = "{producer} is a library call, which leaves its results in memory"
        elif isinstance(second, LibraryCall):
            reason = "{consumer} is a library call, which takes its operands from memory"
        elif isinstance(first, Loop):
            reason = "the body of {producer} has kernels of its own, which leave its results in memory"
            if producer is consumer:
                reason = "each iteration of {producer} starts from what the iteration before has left in memory"
        elif isinstance(second, Loop):
            reason = "the body of {consumer} has kernels of its own, which take its operands from memory"
        elif isinstance(first.kernel, RoutineKernel):
            made_by, reason = producer.last_source, "{producer} is one kernel, which leaves its results in memory"
        elif isinstance(second.kernel, RoutineKernel):
            used_by, reason = consumer.last_source, "{consumer} is one kernel, which takes its operands from memory"
        elif refusal := self._refusals.get((first.kernel.group, second.kernel.group)):
            made_by, used_by = renaming(first)(refusal.producer), renaming(second)(refusal.consumer)
            reason, between = refusal.reason, self._groups.get(refusal.other) if refusal.other else None
            if made_by == self._gate and buffer.type.size == 1 and buffer.type.dtype == BOOL and consumer.updates:
                reason, between = (
                    "an argument may change only once the call is known to pass the test of {producer}",
                    None,
                )
        elif producer.last_source.operation == "pack":
            used_by = next((source for source in consumer.sources if source[:2] == made_by[:2]), used_by)
            reason = "an operand is first copied into the order in which {consumer} reads it many times"
        elif used_by.operation == "pack":
            reason = "it is copied into the order in which a later kernel reads it many times"
        elif first.kernel.group is second.kernel.group and producer.number < consumer.number:
            made_by = used_by = consumer.sources[0] if consumer.sources else used_by
            reason = "the reduction is long, so its parts are computed in parallel, and then combined"
        elif self._repeats(producer) and self._repeats(consumer) and producer.number >= consumer.number:
            reason = "one iteration of a Python loop hands it to a later one, and iterations are launched one by one"
        elif self._pause and self._pause[0] > written_at:
            between, other = self._pause[1], self._pause[1].last_source
            what = "library call" if between.kind == "library" else "branch" if between.kind == "branch" else "loop"
            reason = f"{{other}} runs between them, and nothing is fused across a {what}"
        elif self._repeats(producer) and self._repeats(consumer):
            reason = "a Python loop is cut at each iteration, assignment and slice, so that iterations share kernels"
        elif self._repeats(producer) or self._repeats(consumer):
            repeated = "{producer}" if self._repeats(producer) else "{consumer}"
            reason = repeated + " is repeated, as in a loop, and so is compiled apart from the code around it"
        elif self._iteration and self._iteration[0] > written_at:
            between, other = self._iteration[1], self._iteration[1].last_source
            reason = "{other} runs between them, and nothing is fused across a Python loop"
        elif not wrote_last:
            reason = "the array is written part by part, and {consumer} has to wait for every part"
        elif producer is consumer or producer.number > consumer.number:
            reason = "the same code runs again, and starts from what it has left in memory"
        else:
            reason = "a program with loops or library calls is cut at assignments and slices, and one is between them"
        names = {"producer": f"`{operation_of(made_by)}`", "consumer": f"`{operation_of(used_by)}`"}
        return Handover(producer, consumer, made_by, used_by, reason.format(**names, other=placed(other)), between)
