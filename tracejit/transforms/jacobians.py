"""Forward mode, and whole matrices of derivatives: `jvp`, `jacobian` and `hessian`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.errors import printable
from tracejit.frontend.core import strides
from tracejit.frontend.core.trace import run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, as_value, python_type
from tracejit.frontend.scalars.choices import as_numpy
from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.graph import Value, inline
from tracejit.ir.ops.compound import Linearization
from tracejit.jit.api import Function, require_callable
from tracejit.jit.compiled import Compiled, Parameters
from tracejit.passes.autodiff.differentiate import pullback_graph
from tracejit.passes.autodiff.forward import pushforward_graph, require_known_tangents
from tracejit.passes.autodiff.unit_vectors import on_unit_vectors, starts_of
from tracejit.transforms.opaque_rules import run_backward
from tracejit.transforms.tape import (
    Slot,
    Tape,
    compiled_like,
    counterparts,
    derivative_function,
    filled,
    has_derivative,
    is_numeric,
    kind_of,
    main_result,
    run_on_tape,
)

Blocks = list[list[Value]]  # for each output and input, in the shape of the one followed by that of the other


def jvp(fn: Function, args: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple:
    """Return (fn(*args), its derivative along `tangents`).

    Both are tuples with an entry for each argument, nested alike.

    A tangent of None holds its argument constant. With `has_aux`, `fn` returns (value, aux), and aux comes third.
    """
    require_callable("jvp", fn)
    for name, given in ("arguments", args), ("tangents", tangents):
        if not isinstance(given, tuple | list):
            found = printable(python_type(given).__name__)
            raise TypeError(f"jvp takes the {name} as a tuple, not {found}. For one, write jvp(fn, (x,), (v,)).")
    return compiled_like(fn, _jvp)(fn, tuple(args), tuple(tangents), bool(has_aux))


def _jvp(fn: Function, args: tuple, tangents: tuple, has_aux: bool) -> tuple:
    leaves, changes = tree.leaves(args), counterparts(args, tangents, "the tangents must match the arguments")
    varied = [n for n, change in enumerate(changes) if change is not None and not _is_boolean(leaves[n])]
    tape = Tape("jvp", [leaves[n] for n in varied], goes_forward=True)
    for n, copy in zip(varied, tape.arguments):
        leaves[n] = copy
    moving = [changes[n] for n, slot in zip(varied, tape.layout) if slot is not None]
    seeds = [run_operation("jvp", _seed, change, x) for change, x in zip(moving, tape.inputs)]
    tape.copied = tree.with_leaves(args, leaves)
    result = tape.run(fn, tape.copied, {})
    value = run_operation("jvp", tree.map_leaves, as_numpy, returned := main_result(result, has_aux))

    def forward() -> Any:
        outputs = [as_array(leaf).read() for leaf in tree.leaves(value) if has_derivative("jvp", leaf)]
        derivative = tape.close(outputs)
        graph = pushforward_graph(derivative, outputs, are_directions=tape.is_steep and not tape.is_nested)
        require_known_tangents(graph)
        found = iter(inline(graph, seeds))

        def tangent_of(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return None
            array = as_array(leaf)
            change = next(found) if has_derivative("jvp", leaf) else as_value(0, array.dtype, array.shape)
            layout = strides.compact(array.shape, array.element_strides)
            return Tracer.holding(change, layout, kind_of(leaf, array.dtype))

        return tree.map_leaves(tangent_of, value)

    return returned, run_operation("jvp", forward), *(result[1:] if has_aux else ())


def _is_boolean(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == bool


def _seed(tangent: Any, argument: Value) -> Value:
    array = as_array(tangent) if is_numeric(tangent) else None
    if array is None or array.shape != argument.shape or (is_complex(array.dtype) and not is_complex(argument.dtype)):
        found = python_type(tangent).__name__ if array is None else f"{array.dtype} of shape {array.shape}"
        raise (ValueError if array is not None and array.shape != argument.shape else TypeError)(
            f"the tangents must match the arguments, but {argument.dtype} of shape {argument.shape} is given {found}."
        )
    return as_value(array, argument.dtype)


def jacobian(
    fn: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Compiled[Parameters, Any]:
    """Return the derivative of every element of the result in every element of the arguments at `argnums`.

    It is nested like the result, and within each leaf of that like the arguments. A block has the shape of its
    result followed by that of its argument. With `has_aux`, `fn` returns (value, aux) and this (jacobian, aux).
    """
    return derivative_function("jacobian", _jacobian, fn, argnums, has_aux)


def hessian(
    fn: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Compiled[Parameters, Any]:
    """Return the `jacobian` of the `jacobian`, taken forwards over backwards."""
    return derivative_function("hessian", _hessian, fn, argnums, has_aux)


def _jacobian(fn: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    return _matrix("jacobian", fn, argnums, has_aux, False, *args, **kwargs)


def _hessian(fn: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    first = functools.partial(_matrix, "hessian", fn, argnums, has_aux, False)
    return _matrix("hessian", first, argnums, has_aux, True, *args, **kwargs)


def _matrix(
    name: str, fn: Function, argnums: Any, has_aux: bool, goes_forward: bool, /, *args: Any, **kwargs: Any
) -> Any:
    tape, result = run_on_tape(name, fn, argnums, args, kwargs, goes_forward)
    value = run_operation(name, tree.map_leaves, as_numpy, main_result(result, has_aux))

    def block(slot: Slot, item: tuple[Value, bool]) -> Any:
        entries, is_of_array = item
        return Tracer.holding(entries, None, np.ndarray if slot.is_array or is_of_array else entries.dtype.type)

    def differentiate() -> Any:
        outputs = [_real_output(name, leaf) for leaf in tree.leaves(value) if leaf is not None]
        rows = iter(_blocks(name, tape, outputs))

        def row(leaf: Any) -> Any:
            if leaf is None:
                return None
            parts = filled(tape.layout, [(entries, isinstance(leaf, np.ndarray)) for entries in next(rows)], block)
            return tuple(parts) if isinstance(argnums, tuple) else parts[0]

        return tree.map_leaves(row, value)

    matrix = run_backward(name, differentiate)
    return (matrix, result[1]) if has_aux else matrix


def _real_output(name: str, leaf: Any) -> Value:
    if has_derivative(name, leaf):
        return as_array(leaf).read()
    if is_numeric(leaf) and as_array(leaf).make_known():
        return as_value(leaf, np.dtype(float))
    found = as_array(leaf).dtype if is_numeric(leaf) else python_type(leaf).__name__
    raise TypeError(f"{name} needs floating-point results, but found {found}. Return other results with has_aux=True.")


def _blocks(name: str, tape: Tape, outputs: list[Value]) -> Blocks:
    """Compute a Jacobian column by column or row by row, whichever there are fewer of."""
    inputs = tape.inputs
    has_complex_input, has_complex_output = (any(is_complex(x.dtype) for x in side) for side in (inputs, outputs))
    if has_complex_input and has_complex_output:
        raise TypeError(
            f"{name} cannot tell whether a complex function of complex numbers has a derivative. "
            "Give it real arguments, or use jvp or vjp."
        )
    is_tall = sum(x.type.size for x in inputs) < sum(y.type.size for y in outputs)
    tape.goes_forward |= has_complex_output or (is_tall and not (has_complex_input or tape.has_custom_rule))
    derivative = tape.close(outputs)
    if tape.goes_forward:
        return _by_columns(derivative, inputs, outputs)
    graph, residuals = pullback_graph(derivative, [Value(y.type) for y in outputs], are_directions=True)
    stacks = on_unit_vectors(graph, residuals)
    return [[_block(stack, start, y.shape) for stack in stacks] for y, start in zip(outputs, starts_of(outputs))]


def _by_columns(derivative: Linearization, inputs: list[Value], outputs: list[Value]) -> Blocks:
    graph = pushforward_graph(derivative, outputs, are_directions=True)
    require_known_tangents(graph)

    def block(stack: Value, x: Value, start: int) -> Value:
        columns = ops.move_axis(_block(stack, start, (x.type.size,)), 0, len(stack.shape) - 1)
        dtype = np.result_type(x.dtype, np.complex64) if is_complex(stack.dtype) else x.dtype
        return ops.cast(ops.reshape(columns, stack.shape[1:] + x.shape), dtype)

    stacks = on_unit_vectors(graph, [])
    return [[block(stack, x, start) for x, start in zip(inputs, starts_of(inputs))] for stack in stacks]


def _block(stack: Value, start: int, shape: tuple[int, ...]) -> Value:
    section = ops.Section.along(stack.shape, 0, start, math.prod(shape))
    return ops.reshape(ops.Slice(section)(stack), shape + stack.shape[1:])
