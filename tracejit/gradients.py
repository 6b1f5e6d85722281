"""`grad`, `value_and_grad` and `vjp`: they differentiate a stretch of the trace that they run in."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.api import Function, require_callable, wrapping
from tracejit.compiled import Compiled
from tracejit.frontend import strides
from tracejit.frontend.capture.libraries import is_tripwire
from tracejit.frontend.operands import as_array, as_value, is_weak, python_type
from tracejit.frontend.trace import current_trace, refuse, run_operation
from tracejit.frontend.tracer import Storage, Tracer
from tracejit.frontend.wrapper import Immutable
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float, is_inexact
from tracejit.ir.graph import Graph, Value, current_builder, inline
from tracejit.passes.differentiate import Linearization, linearize, pullback_graph, transpose


def value_and_grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Compiled:
    """Like `grad`, but the function returns (value, gradient), or ((value, aux), gradient)."""
    return _gradient_function(fn, argnums, has_aux, with_value=True)


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Compiled:
    """The gradient of a scalar function in the arguments at `argnums`, which may be nested.

    With `has_aux`, `fn` returns (value, aux) and the new function returns (gradient, aux).
    For a complex argument x + iy it is df/dx - i df/dy, as in JAX, so its conjugate is the way uphill.
    """
    return _gradient_function(fn, argnums, has_aux, with_value=False)


def _gradient_function(fn: Function, argnums: Any, has_aux: bool, with_value: bool) -> Compiled:
    require_callable("grad", fn)
    argnums = tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
    gradient = functools.partial(_gradient, fn, argnums, bool(has_aux), with_value)
    functools.update_wrapper(gradient, fn, updated=())
    return wrapping(fn, gradient, strict=True, needs_trace=True, device=None, precision="default")


def _gradient(fn: Function, argnums: Any, has_aux: bool, with_value: bool, /, *args: Any, **kwargs: Any) -> Any:
    positions = _positions(argnums, len(args))
    tape = _Tape([args[position] for position in positions])
    replaced = dict(zip(positions, tape.arguments))
    result = fn(*[replaced.get(position, argument) for position, argument in enumerate(args)], **kwargs)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return a pair: the value, and anything else.")
    value = result[0] if has_aux else result

    def backward() -> list[Any]:
        scalar = as_array(value) if _is_numeric(value) else None
        if scalar is None or scalar.shape or (not is_float(scalar.dtype) and not scalar.known):
            found = python_type(value).__name__ if scalar is None else f"{scalar.dtype} of shape {scalar.shape}"
            raise TypeError(
                f"grad needs a function that returns a floating-point scalar, but it returned {found}. "
                "Reduce the result with sum, or use vjp."
            )
        output = scalar.read()
        return _gradients(tape.layout, transpose(tape.close([output]), [ops.full(1, output.type)]))

    gradients = run_operation("grad", backward)
    gradient = tuple(gradients) if isinstance(argnums, tuple) else gradients[0]
    return (result, gradient) if with_value else (gradient, result[1]) if has_aux else gradient


def _positions(argnums: int | tuple[int, ...], count: int) -> list[int]:
    wanted = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= position < count for position in wanted):
        raise TypeError(f"argnums={argnums} needs more positional arguments than the {count} given.")
    positions = [position % count for position in wanted]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice.")
    return positions


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | int | float | complex)


class _Leaf(Immutable):
    """Where a gradient goes in a tree, and the form it takes there. As a dataclass it would be a branch."""

    def __init__(self, strides: tuple[int, ...], is_array: bool) -> None:
        self.strides, self.is_array = strides, is_array


def _gradients(layout: Any, values: Sequence[Value]) -> Any:
    remaining = iter(values)

    def filled(leaf: Any) -> Any:
        if type(leaf) is not _Leaf:
            return leaf
        value = next(remaining)
        return Tracer.holding(value, leaf.strides, np.ndarray if leaf.is_array else value.dtype.type)

    return tree.map_leaves(filled, layout)


class _Tape:
    """The stretch of the current trace in which a function runs on its own copies of some arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        current_trace().differentiates = True
        self._copies: list[tuple[Any, Tracer]] = []
        self._inputs: list[Value] = []
        self._borrowed: dict[Storage, tuple[Value, int]] = {}  # each original's contents and uses when first copied
        self.arguments = run_operation("grad", tree.map_leaves, self._independent, list(arguments))
        self.layout = tree.map_leaves(self._describe, self.arguments)
        self._start = len(current_builder().nodes)

    def _independent(self, leaf: Any) -> Any:
        if is_tripwire(leaf):
            bool(leaf)  # which refuses, and says why
        if leaf is None or isinstance(leaf, str | bool) or callable(leaf):
            return leaf
        if not _is_numeric(leaf) or as_array(leaf).dtype.kind == "b":
            raise TypeError(
                f"cannot differentiate with respect to {getattr(leaf, 'dtype', python_type(leaf).__name__)}. Use "
                "arrays and numbers, nested in tuples, lists, dicts, named tuples or dataclasses."
            )
        array = as_array(leaf)
        value = ops.Independent()(as_value(array, array.dtype if is_inexact(array.dtype) else np.dtype(float)))
        weak = complex if array.dtype.kind == "c" else float
        kind = np.ndarray if isinstance(leaf, np.ndarray) else weak if is_weak(leaf) else value.dtype.type
        self._inputs.append(value)
        self._borrowed.setdefault(array.storage, (array.storage.value, array.storage.uses))
        self._copies.append((leaf, Tracer.holding(value, array.element_strides, kind, array.writable)))
        return self._copies[-1][1]

    @staticmethod
    def _describe(leaf: Any) -> Any:
        if type(leaf) is not Tracer:
            return None
        return _Leaf(strides.compact(leaf.shape, leaf.element_strides), leaf.python_type is np.ndarray)

    def close(self, outputs: Sequence[Value]) -> Linearization:
        builder = current_builder()
        recorded = type(builder)(nodes=builder.nodes[self._start :]).finish(self._inputs, outputs)
        self._write_back()
        return linearize(recorded)

    def _write_back(self) -> None:
        """The copies behaved as the originals would have, unless one was written and also had another name."""
        shared = "this writes to an array that is being differentiated and also has another name. Pass a copy of it."
        changed = [pair for pair in self._copies if type(pair[0]) is Tracer and pair[1].storage.written_at]
        for storage, (contents, _) in self._borrowed.items():
            if storage.value is not contents:
                refuse(shared, storage.written_at)
        for original, copy in changed:
            if original.storage.uses != self._borrowed[original.storage][1]:
                refuse(shared, copy.storage.written_at)
            if original.dtype != copy.dtype:
                message = "this writes to an integer array that is being differentiated. Pass it as floats."
                refuse(message, copy.storage.written_at)
        for original, copy in changed:
            original.write(copy.read())


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward(Immutable):
    graph: Graph  # from (*residuals, *cotangents)


def _has_cotangent(leaf: Any) -> bool:
    """An object that might hide arrays is an error: skipping it would drop their derivatives."""
    if leaf is None or isinstance(leaf, str):
        return False
    if not _is_numeric(leaf):
        raise TypeError(f"vjp needs a result of nested arrays and numbers, but found {python_type(leaf).__name__}.")
    return is_inexact(as_array(leaf).dtype)


def _seeds(wanted: Any, cotangent: Any) -> list[Any]:
    """The cotangent's parts where the tree `wanted` holds True, in that tree's order of keys."""
    if (branches := tree.branches(wanted)) is None:
        return [cotangent] if wanted else []
    given = tree.branches(cotangent)
    if given is None or set(given) != set(branches):
        found = f"is of type {python_type(cotangent).__name__}" if given is None else f"has {list(given)}"
        raise ValueError(f"the cotangent must match the result, with the entries {list(branches)}, but {found}.")
    return [seed for key in branches for seed in _seeds(branches[key], given[key])]


def _pull_back(backward: _Backward, layout: Any, wanted: Any, residuals: list[Any], cotangent: Any) -> tuple:
    def run() -> tuple:
        given = _seeds(wanted, cotangent)
        needed = [seed.shape for seed in backward.graph.inputs[len(residuals) :]]
        if (shapes := [None if seed is None else as_array(seed).shape for seed in given]) != needed:
            raise ValueError(f"the cotangent must match the result, with shapes {needed}, but has {shapes}.")
        values = [as_value(x, slot.dtype) for x, slot in zip([*residuals, *given], backward.graph.inputs)]
        return tuple(_gradients(layout, inline(backward.graph, values)))

    return run_operation("vjp", run)


def _vjp(fn: Function, *args: Any) -> tuple[Any, Function]:
    tape = _Tape(args)
    result = fn(*tape.arguments)

    def backward() -> Function:
        outputs = [as_array(leaf).read() for leaf in tree.leaves(result) if _has_cotangent(leaf)]
        graph, residuals = pullback_graph(tape.close(outputs), [Value(output.type) for output in outputs])
        saved = [Tracer.holding(residual) for residual in residuals]
        wanted = tree.map_leaves(_has_cotangent, result)
        return functools.partial(_PULL_BACK, _Backward(graph), tape.layout, wanted, saved)

    return result, run_operation("vjp", backward)


_PULL_BACK = Compiled(_pull_back, strict=True, needs_trace=True)
_VJP = Compiled(_vjp, strict=True, needs_trace=True)


def vjp(fn: Function, *args: Any) -> tuple[Any, Function]:
    """(fn(*args), pullback). The pullback maps a cotangent of the result to one for each argument.

    The cotangent is nested like the result. What it holds for integer and boolean results is ignored.
    """
    require_callable("vjp", fn)
    return _VJP(fn, *args)
