"""Checks the invariants that every pass may assume and must keep, in graphs, kernels and plans."""

import bisect
from collections.abc import Iterable
from itertools import permutations
from typing import Any

from tracejit.ir.dtypes import DTYPES
from tracejit.ir.expressions import TRUE, Apply, Buffer, Dot, Expression, Load, Read, Role, is_masked, walk
from tracejit.ir.graph import BOOL, ArrayType, Graph
from tracejit.ir.index import Variable
from tracejit.ir.loops import Kernel
from tracejit.ir.observers import AddedNodes
from tracejit.ir.ops import Map
from tracejit.ir.plan import Boundary, Launch, Plan
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Locate,
    Register,
    Require,
    RoutineKernel,
    SwapBuffers,
    bodies_of,
    operands_of,
    registers_in,
    targets_of,
)


class VerificationError(Exception):
    """A fault of the compiler's, never of the user's."""


def verify_pass(name: str, program: Any) -> None:
    """Verify the result of the pass called `name`. This is an observer for `checkpoints.observing_passes`."""
    try:
        if isinstance(program, Boundary):
            verify_boundary(program)
        elif isinstance(program, AddedNodes):
            _verify_fragment(program)
        elif isinstance(program, Plan):
            verify_plan(program)
        else:
            for kernel in program:
                verify_kernel(kernel)
    except VerificationError as error:
        raise VerificationError(f"after {name}: {error}") from error


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise VerificationError(fault)


def _verify_fragment(fragment: AddedNodes) -> None:
    defined = {value for node in fragment.nodes for value in node.outputs}
    outside = {value: None for node in fragment.nodes for value in node.inputs if value not in defined}
    verify(Graph(tuple(outside), tuple(fragment.nodes), ()))
    for value, promised in zip(fragment.outputs, fragment.types, strict=True):
        _require(value is None or value.type == promised, f"a result is not the {promised} that was promised")


def verify_boundary(boundary: Boundary) -> None:
    """Check a graph, and that there are strides for each of its inputs and results."""
    graph = boundary.graph
    verify(graph)
    _require(len(boundary.input_strides) == len(graph.inputs), "an input has no strides")
    _require(len(graph.outputs) == len(boundary.result_strides) + len(boundary.written), "an output has no place")
    for position, value in zip(boundary.written, graph.outputs[len(boundary.result_strides) :]):
        _require(value.type == graph.inputs[position].type, "an input is written with another type")


def verify(graph: Graph) -> None:
    """Check that each value is defined once, before it is used, with the type that its op infers."""
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise VerificationError("an input is listed twice")
    for node in graph.nodes:
        where = f"{node.op} at {node.source}"
        if not defined.issuperset(node.inputs):
            raise VerificationError(f"{where} uses a value before its definition")
        try:
            types = node.op.infer(*[value.type for value in node.inputs])
        except (AssertionError, ValueError) as error:
            raise VerificationError(f"{where} has operands of the wrong types") from error
        if [v.type for v in node.outputs] != ([types] if isinstance(types, ArrayType) else list(types)):
            raise VerificationError(f"{where} has results of the wrong types")
        for value in node.outputs:
            if value in defined or value.node is not node:
                raise VerificationError(f"{where} defines a value twice")
            if value.dtype not in DTYPES:
                raise VerificationError(f"{where} makes the unsupported dtype {value.dtype}")
            defined.add(value)
        for region in node.op.regions:
            verify(region)
    if not defined.issuperset(graph.outputs):
        raise VerificationError("an output is never defined")


def verify_kernel(kernel: Kernel) -> None:
    """Check that a kernel's expressions are well typed, and use only the variables of the loops around them."""
    if isinstance(kernel, RoutineKernel):
        _verify_types(kernel.expressions)
        _verify_body(kernel, kernel.body, set(), frozenset())
        return
    axes, inner = frozenset(kernel.axes), frozenset(kernel.inner)
    _require(len(axes | inner) == len(kernel.axes) + len(kernel.inner), "a loop variable is used twice")
    if product := kernel.product:
        points = frozenset((*product.batch, *product.rows, product.column, *product.depth))
        _require(product.left.variables <= set(product.left_axes), "a product's left operand has a free variable")
        _require(product.right.variables <= points, "a product's right operand has a free variable")
        _require(all(index.variables <= points for index in product.left_index), "a product reads at a free variable")
        _verify_types(walk([product.left, product.right]))
    for step in kernel.steps:
        for target, value, combine in step.statements:
            in_scope = axes | inner if step.inner_loops else axes
            _require(value.variables <= in_scope, "a value has a free variable")
            _require(target.variables <= (axes if combine else in_scope), "a store has a free variable")
            _require(target.dtype == value.dtype, f"a {value.dtype} is stored as {target.dtype}")
            _require(combine is None or step.inner_loops, "a reduction has no inner loop")
    _verify_types(kernel.expressions)
    for collective in kernel.collectives:
        _require(kernel.ordered and kernel.inner == (collective.iteration.atom,), "a collective has no loop of its own")
    for dot in (expression for expression in kernel.expressions if isinstance(expression, Dot)):
        chain, (left, right) = kernel.chain, dot.operands
        _require(left.dtype == right.dtype, "a dot has operands of two types")
        sides = [
            chain and inner.isdisjoint(a.variables) and chain.row not in b.variables
            for a, b in permutations(dot.operands)
        ]
        _require(any(sides), "a dot cannot be computed in tiles")
    for other in kernel.nests[1:]:
        verify_kernel(other)
    whole = {statement.value for statement in kernel.statements}
    _require(all(value in whole for value in kernel.expressions if is_masked(value)), "a mask is inside a value")


def _verify_body(kernel: RoutineKernel, body: Body, assigned: set[Register], counters: frozenset[Variable]) -> None:
    """Check that a routine's instructions use only counters in scope and registers that are certainly `assigned`."""
    for each in body:
        used = (*operands_of(each), *targets_of(each))
        _require(assigned.issuperset(registers_in(operands_of(each))), "a register is read before it is assigned")
        _require(all(expression.variables <= counters for expression in used), "an instruction has a free variable")
        _require(getattr(each, "condition", TRUE).dtype == BOOL, "a condition is not boolean")
        _require(kernel.flag is not None or not isinstance(each, Require | Locate), "a check has no flag to clear")
        if isinstance(each, Assign):
            _require(each.target.dtype == each.value.dtype, f"a {each.value.dtype} is stored as {each.target.dtype}")
        elif isinstance(each, SwapBuffers):
            layouts = {(buffer.type, buffer.strides) for buffer in each}
            _require(len(layouts) == 1 and each.first is not each.second, "two buffers cannot be exchanged")
        inner = counters | {each.variable} if isinstance(each, For) else counters
        sides = [set(assigned) for _ in bodies_of(each)]
        for nested, side in zip(bodies_of(each), sides):
            _verify_body(kernel, nested, side, inner)
        assigned |= sides[0] & sides[1] if isinstance(each, If) else set()
        assigned.update(target for target in targets_of(each) if isinstance(target, Register))


def _verify_types(expressions: Iterable[Expression]) -> None:
    for expression in expressions:
        if isinstance(expression, Load):
            _require(len(expression.coordinates) == len(expression.buffer.type.shape), "a load has the wrong rank")
        elif isinstance(expression, Read):
            _require(expression.mask.dtype == BOOL, "a mask is not boolean")
        elif isinstance(expression, Apply) and expression.name not in ("cast", "view"):
            name = "where" if expression.name == "masked" else expression.name
            try:
                inferred = Map(name).infer(*[ArrayType((), operand.dtype) for operand in expression.operands])
            except (AssertionError, KeyError) as error:
                raise VerificationError(f"`{name}` has operands of the wrong types") from error
            _require(inferred.dtype == expression.dtype, f"`{name}` has a result of the wrong type")


def verify_plan(plan: Plan) -> None:
    """Check that each step's buffers have a place, and that no two live temporaries share memory."""
    places = {*plan.inputs, *plan.outputs, *plan.offsets}
    steps = plan.setup + plan.launches
    lives: dict[Buffer, tuple[int, int]] = {}
    checked: set[Kernel] = set()
    for number, step in enumerate(steps):
        for buffer, _ in step.arguments:
            _require(buffer in places or buffer.role is Role.CONSTANT or not buffer.type.size, "a buffer has no place")
            if buffer in plan.offsets:
                lives[buffer] = lives.get(buffer, (number,))[0], number
        if isinstance(step, Launch):
            _verify_arguments(step)
            if step.kernel not in checked:
                checked.add(step.kernel)
                _verify_bound_kernel(step)
    _verify_arena(plan, lives)


def _verify_arguments(launch: Launch) -> None:
    _require(len(launch.parameters) == len(launch.arguments), "a launch has the wrong number of arguments")
    for parameter, (buffer, _) in zip(launch.parameters, launch.arguments):
        _require(parameter.type.dtype == buffer.type.dtype, "an argument has the wrong dtype")


def _verify_bound_kernel(launch: Launch) -> None:
    verify_kernel(launch.kernel)
    for access in launch.kernel.reads + launch.kernel.writes:
        is_flat = isinstance(access, Read) or isinstance(launch.kernel, RoutineKernel)
        _require(is_flat, "a planned kernel has not been flattened")
        _require(access.buffer.role is Role.LOCAL or access.buffer in launch.parameters, "a buffer is not a parameter")


def _verify_arena(plan: Plan, lives: dict[Buffer, tuple[int, int]]) -> None:
    """Check that live temporaries lie apart in the arena.

    `lives` has the first and last step that uses each temporary, in order of the first.
    """
    live: list[tuple[int, int, int]] = []  # the first byte, the end and the last step of each, by address
    for buffer, (first, last) in lives.items():
        start = plan.offsets[buffer]
        end = start + buffer.type.size * buffer.type.dtype.itemsize
        _require(start >= 0 and end <= plan.arena_bytes, "a temporary lies outside the arena")
        if end == start:
            continue
        live = [other for other in live if other[2] >= first]
        place = bisect.bisect(live, start, key=lambda other: other[0])
        neighbours = live[max(place - 1, 0) : place + 1]
        _require(all(end <= other[0] or other[1] <= start for other in neighbours), "two live temporaries overlap")
        live.insert(place, (start, end, last))
