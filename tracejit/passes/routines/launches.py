"""Decides which loops are routines on a target, and makes their launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import Node, Value
from tracejit.ir.index import dense_strides
from tracejit.ir.ops import Scan
from tracejit.ir.plan import Launch, View
from tracejit.ir.routines import Body, If, Locate, Require, RoutineKernel, instructions, local_uses, stored_buffers
from tracejit.ir.sizes import named, value_of
from tracejit.ir.target import CpuTarget, Target
from tracejit.passes.graph.element_loops import can_lower, is_element_loop
from tracejit.passes.routines.lower import LoweredLoop, lower_routine
from tracejit.passes.routines.order import without_dead_code
from tracejit.passes.routines.parallel import spread_on_cpu
from tracejit.passes.routines.phases import is_better_nested, phases, thread_work

_MOST_SCRATCH = 1 << 16  # elements. A larger array lies in the arena, since every thread has scratch memory


def is_routine(node: Node, staying: Collection[Value], target: Target) -> bool:
    """Return whether a loop or branch becomes a routine, rather than a plan of its own."""
    if not (isinstance(node.op, Scan) and can_lower(node.op) and is_element_loop(node.op)):
        return False
    if isinstance(target, CpuTarget):
        return True
    operands, results = (
        [View(Buffer(x.type), 0, x.shape, dense_strides(x.shape)) for x in values]
        for values in (node.inputs, node.outputs)
    )
    return not is_better_nested(lower_routine(node, operands, results, staying).body)


def launches_of(routine: LoweredLoop, target: Target) -> list[Launch]:
    """Return the launches that run a routine. One that only updates empty slices has none."""
    if not stored_buffers(routine.body) & routine.places.keys():
        return []
    for buffer in local_uses(routine.body):
        if value_of(buffer.type.size) > _MOST_SCRATCH:
            _move_to_arena(buffer, routine)
    if isinstance(target, CpuTarget):
        spread = without_dead_code(spread_on_cpu(routine.body, routine.builder, target))
        return [_launch(spread, routine.body, routine)]
    bodies = phases(routine.body, routine.builder, routine.flag)
    if routine.flag and routine.clearing and any(isinstance(x, Require | Locate) for x in instructions(routine.body)):
        bodies.append((If(routine.flag, (), routine.clearing),))  # later kernels run regardless, and read them
    for buffer, count in Counter(buffer for body in bodies for buffer in local_uses(body)).items():
        if count > 1:
            _move_to_arena(buffer, routine)
    return [_launch(body, body, routine, thread_work(body)) for body in bodies]


def _move_to_arena(buffer: Buffer, routine: LoweredLoop) -> None:
    routine.places[buffer], buffer.role = (replace(buffer, role=Role.TEMPORARY), 0), Role.INPUT


def _launch(body: Body, plain: Body, routine: LoweredLoop, work: int | None = 0) -> Launch:
    sources, places = routine.sources, routine.places
    kernel = RoutineKernel(
        (), (), (), sources, group=sources[-1], body=body, flag=routine.flag, thread_work=work, plain=plain
    )
    for buffer in kernel.buffers:
        if buffer.role is Role.CONSTANT:
            places[buffer] = replace(buffer), 0
            buffer.role, buffer.data = Role.INPUT, None
    parameters = tuple(buffer for buffer in kernel.buffers if buffer in places)
    sizes = tuple((name, named(name)) for name in kernel.symbols)
    return Launch(kernel, parameters, tuple(places[buffer] for buffer in parameters), sizes=sizes)
