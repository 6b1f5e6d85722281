"""The plan as a small graph: its distinct steps, and what they hand each other through memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from tracejit.explain.items import Handover, Item, Obstacle
from tracejit.explain.promotions import is_wide
from tracejit.explain.reasons import Reasons
from tracejit.explain.steps import KernelReport, StepReport, sources_of, type_text
from tracejit.explain.words import placed
from tracejit.ir.assumptions import memoized
from tracejit.ir.expressions import TRUE, Buffer, Load, Read, Role
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import reach, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Launch, LibraryCall, Loop, Plan, PlanStep, View
from tracejit.ir.sizes import minimum, same, substituted
from tracejit.ir.specialize import specialized

_MOST_WRITERS = 64  # of one array, that a reader is compared with


class Birth(NamedTuple):
    """A buffer's first use, with the type that it has there."""

    item: Item
    type: str
    position: int


class _Touch(NamedTuple):
    """How a step uses one of its arguments. Offsets are in elements, from the argument's own."""

    slot: int
    is_write: bool
    low: int
    high: int
    elements: int
    is_dense: bool  # it certainly touches every element from `low` to `high`
    type: str


class _Written(NamedTuple):
    low: int
    high: int
    touch: _Touch
    position: int  # of the latest launch


def _touches_of_kernel(kernel: Kernel, parameters: tuple[Buffer, ...]) -> list[_Touch]:
    slots, found = {parameter: slot for slot, parameter in enumerate(parameters)}, dict[tuple, _Touch]()
    for is_write, accesses in ((False, kernel.reads), (True, kernel.writes)):
        for access in accesses:
            if isinstance(access, Read) and (slot := slots.get(access.buffer)) is not None:
                offset, type = access.offset, access.buffer.type
                count = minimum(volume(offset.variables), type.size)
                is_dense = access.mask is TRUE and not (kernel.dynamic_bounds or offset.lookups())
                is_dense = is_dense and same(count, offset.high - offset.low + 1)
                touch = _Touch(slot, is_write, offset.low, offset.high, count, is_dense, type_text(type))
                found[slot, is_write, offset.low, offset.high] = touch
            elif isinstance(access, Load) and (slot := slots.get(access.buffer)) is not None:  # a routine's
                type = access.buffer.type
                found[slot, is_write] = _Touch(slot, is_write, *access.buffer.reach, type.size, False, type_text(type))
    return [touch for touch in found.values() if not same(touch.elements, 0)]


def _touch_of_view(slot: int, view: View, is_write: bool, iterations: int = 1, step: int = 0) -> _Touch:
    shape, strides = ((iterations, *view.shape), (step, *view.strides)) if step else (view.shape, view.strides)
    return _touch_of_layout(slot, is_write, view.buffer.type.with_shape(shape), strides)


@memoized
def _touch_of_layout(slot: int, is_write: bool, type: ArrayType, strides: tuple[int, ...]) -> _Touch:
    low, high = reach(type.shape, strides)
    return _Touch(slot, is_write, low, high, type.size, type.size == high - low + 1, str(specialized(type)))


def _touches_of_loop(loop: Loop) -> list[_Touch]:
    """Return how a loop or branch uses its arguments.

    A branch may not be taken, so none of its writes is certain.
    """
    iterations, inputs, touches = loop.count or 1, len(loop.body.inputs), []
    if loop.flag is not None:
        touches.append(_touch_of_view(1 + len(loop.views), loop.flag, False))
    for is_write in (False, True):
        for place, (view, step) in enumerate(zip(loop.views, loop.steps)):
            if view.buffer in loop.written if is_write else place < inputs:
                touch = _touch_of_view(1 + place, view, is_write, iterations, step)
                touches.append(touch._replace(is_dense=False) if loop.name == "cond" else touch)
    return [*touches, _Touch(0, False, 0, 0, loop.arena.type.size, False, "the body's temporaries")]


class Flow:
    def __init__(
        self,
        plan: Plan,
        reasons: Reasons,
        reports: Sequence[KernelReport | StepReport],
        names: Mapping[Buffer, str | None],
    ) -> None:
        """Follow the data through a plan.

        `reports` describe the plan's steps, and `names` has its inputs.
        """
        self.items: list[Item] = []  # each loop is followed by its body
        self.order: list[Item] = []  # of every launch
        # Of the buffers outside any loop, and of all constants.
        self.births: dict[Buffer, Birth] = {}
        self.deaths: dict[Buffer, int] = {}
        self._names, self._reasons = dict(names), reasons
        self._known: dict[tuple, Item] = {}
        self._writers: dict[Buffer, dict[Item, _Written]] = {}
        self._touches_of_kernel = cache(_touches_of_kernel)
        self._walk(plan, iter(reports), None, 1)

    def obstacles(self) -> list[Obstacle]:
        """Return the obstacles to fusion, those that cost the most memory traffic first."""
        groups: dict[tuple[str, str, str], list[Handover]] = {}
        for item in self.items:
            for each in item.incoming.values():
                groups.setdefault((placed(each.made_by), placed(each.used_by), each.reason), []).append(each)
        return sorted((Obstacle(*key[:2], group) for key, group in groups.items()), key=lambda found: -found.bytes)

    def _walk(
        self, plan: Plan, reports: Iterator[KernelReport | StepReport], parent: Item | None, iterations: int
    ) -> None:
        for step in plan.launches:
            item = self._item(step, None if isinstance(step, Loop) else next(reports), parent)
            position = len(self.order)
            self._run(item, step, iterations)
            if isinstance(step, Loop):
                self._carry(item, step, position, iterations)
                for inner, view in zip(step.body.inputs + step.body.outputs, step.views):
                    self._names[inner] = self._names.get(view.buffer)
                self._walk(step.body, reports, item, iterations * (step.count or 1))
            self._reasons.has_run(item, position)

    def _item(self, step: PlanStep, report: KernelReport | StepReport | None, parent: Item | None) -> Item:
        key: tuple = parent, id(step.body if isinstance(step, Loop) else report)
        if isinstance(step, LibraryCall) and isinstance(report, StepReport) and step.source in self._reasons.looping:
            key = parent, step.source, report.operation  # whatever its shapes
        if (item := self._known.get(key)) is None:
            sources = (step.source,) if isinstance(step, Loop) else sources_of(step)
            item = self._known[key] = Item(len(self.items) + 1, report, step, sources, parent)
            self.items.append(item)
            if parent is not None:
                parent.children.append(item)
        return item

    def _touches(self, step: PlanStep) -> list[_Touch]:
        """Return how a step uses its arguments.

        The reads come first.
        """
        if isinstance(step, Launch):
            touches, sizes = self._touches_of_kernel(step.kernel, step.parameters), step.values
            return specialized(touches, lambda size: substituted(size, sizes)) if sizes else touches
        if isinstance(step, Loop):
            touches = _touches_of_loop(step)
        else:
            views = enumerate(step.operands + step.results)
            touches = [_touch_of_view(slot, view, slot >= len(step.operands)) for slot, view in views]
        return [touch for touch in touches if touch.elements]

    def _run(self, item: Item, step: PlanStep, iterations: int) -> None:
        position, arguments = len(self.order), step.arguments
        self.order.append(item)
        item.runs += 1
        touches = self._touches(step)
        for touch in touches:
            if name := self._names.get(arguments[touch.slot][0]):
                (item.updates if touch.is_write else item.reads)[name] = None
        charged: dict[tuple[Item, Buffer], int] = {}  # in elements. A stencil reads one array many times
        for touch in touches:
            buffer, start = arguments[touch.slot]
            if item.parent is None or buffer.role is Role.CONSTANT:
                if buffer not in self.births:
                    self.births[buffer] = Birth(item, touch.type, position)
                self.deaths[buffer] = position
            if is_wide(dtype := buffer.type.dtype) and item.report is not None:
                item.wide_bytes += min(touch.elements, buffer.type.size) * dtype.itemsize * iterations
            low, high = start + touch.low, start + touch.high
            if touch.is_write:
                item.writes_a_result |= buffer.role is Role.OUTPUT and item.parent is None
                self._write(item, buffer, _Written(low, high, touch, position))
            elif buffer in self._writers:
                for handover, written in self._sources(item, buffer, low, high):
                    before = charged.get(key := (handover.producer, buffer), 0)
                    charged[key] = min(before + touch.elements, written.elements, buffer.type.size)
                    handover.types[written.type] = None
                    handover.bytes += (charged[key] - before) * dtype.itemsize * iterations

    def _write(self, item: Item, buffer: Buffer, new: _Written) -> None:
        writers = self._writers.setdefault(buffer, {})
        if (old := writers.pop(item, None)) is not None and old[:2] != new[:2]:
            is_dense = new.touch.is_dense and old.touch.is_dense and new.low <= old.high + 1 and old.low <= new.high + 1
            touch = new.touch._replace(is_dense=is_dense, elements=new.touch.elements + old.touch.elements)
            new = _Written(min(new.low, old.low), max(new.high, old.high), touch, new.position)
        writers[item] = new

    def _sources(self, item: Item, buffer: Buffer, low: int, high: int) -> Iterator[tuple[Handover, _Touch]]:
        """Return the writes that a read of these offsets may see, the latest first."""
        writers = islice(reversed(self._writers[buffer].items()), _MOST_WRITERS)
        for age, (producer, written) in enumerate(writers):
            if written.low <= high and low <= written.high:
                yield self._handover(producer, item, buffer, written.position, wrote_last=not age), written.touch
                if written.touch.is_dense and written.low <= low and high <= written.high:
                    return

    def _handover(self, producer: Item, consumer: Item, buffer: Buffer, written_at: int, wrote_last: bool) -> Handover:
        if producer not in consumer.incoming:
            consumer.incoming[producer] = self._reasons.handover(producer, consumer, buffer, written_at, wrote_last)
        return consumer.incoming[producer]

    def _carry(self, item: Item, loop: Loop, position: int, iterations: int) -> None:
        """Record what a loop hands from each iteration to the next."""
        for view, step in zip(loop.views[: len(loop.body.inputs)], loop.steps):
            if loop.count != 1 and not step and view.buffer in loop.written:
                handover, type = (
                    self._handover(item, item, view.buffer, position, True),
                    view.buffer.type.with_shape(view.shape),
                )
                handover.types[str(type)] = None
                handover.bytes += type.size * type.dtype.itemsize * iterations * (loop.count or 1)
