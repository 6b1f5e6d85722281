"""The code that makes a traced library call at run time.

It is generated as one flat function for each step, since a loop may hold thousands of small ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.library.calls import CallStep, Raised, laid_out
from tracejit.frontend.library.decompositions import decompose_step
from tracejit.frontend.library.device_forms import device_form
from tracejit.frontend.library.filters import filtered
from tracejit.frontend.library.patterns import Leaf
from tracejit.frontend.library.vectorizing import vectorize_step
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Value, building, inline
from tracejit.ir.interpret import evaluate, evaluating, interpret
from tracejit.ir.ops.library import DeviceForm, Routine

# Random generators take an `out` too, but are no quicker for it, since they store one number at a time.
_TRANSFORMS_WITH_OUT = ("fft", "ifft", "rfft", "irfft")


class CallRoutine(Routine):
    """The routine that makes the call which `step` describes. Get one from `routine_for`."""

    def __init__(self, step: CallStep) -> None:
        self.step, self.takes_out, self.is_gated = step, _takes_out(step), step.gated
        self.run = _generate(step, self.takes_out)

    def __reduce__(self) -> tuple[Any, ...]:
        return routine_for, (self.step,)

    @cached_property
    def _device_form(self) -> DeviceForm | None:
        return device_form(self.step)

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        return self._device_form

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        return vectorize_step(self.step, is_batched, size)


@lru_cache(maxsize=4096)
def routine_for(step: CallStep) -> CallRoutine:
    """Return the one routine for all steps that equal `step`, so that they merge and are cheap to compare."""
    return CallRoutine(step)


class DecomposedRoutine(Routine):
    """The routine of a step that a GPU runs as the ops of `graph`. Get one from `decomposed_routine`.

    Those may settle otherwise what NumPy leaves unspecified, such as the order of ties. So the host runs them too, when
    it traces or interprets the step, and a guard sees what the kernels will.
    """

    def __init__(self, step: CallStep, graph: Graph) -> None:
        self.step, self.is_gated, self._graph = step, step.gated, graph

    def run(self, *operands: np.ndarray) -> list[np.ndarray]:
        with evaluating(evaluate):  # the search for a NaN must blame the step, which has the user's line
            return interpret(self._graph, operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return decomposed_routine, (self.step,)

    def decomposed(self, *operands: Value) -> list[Value]:
        return inline(self._graph, operands, keep_sources=False)


@lru_cache(maxsize=4096)
def decomposed_routine(step: CallStep) -> DecomposedRoutine | None:
    """Return the one such routine for all steps that equal `step`, or None if they have no form in ops."""
    operands = [Value(leaf.type) for leaf in step.call.leaves] + [Value(ArrayType((), BOOL))] * step.gated
    with building(Builder(Source())) as builder:
        results = decompose_step(step, operands)
        return None if results is None else DecomposedRoutine(step, builder.finish(operands, results))


def _takes_out(step: CallStep) -> bool:
    """Return whether the call always gives one array, and its function can be told where to put it."""
    call, outcome = step.call, step.outcome
    if step.checked or call.copied or not (isinstance(outcome, Leaf) and outcome.kind is np.ndarray):
        return False
    function, count, name = call.function, len(call.arguments.parts), getattr(call.function, "__name__", "")
    if isinstance(function, np.ufunc):
        return count == function.nin and not call.keywords.parts
    is_transform = name in _TRANSFORMS_WITH_OUT and function is getattr(np.fft, name)
    return is_transform and count <= 3 and "out" not in (call.keywords.keys or ())


def _generate(step: CallStep, takes_out: bool) -> Callable[..., list[Any]]:
    """Compile a function of the step's operands that makes the call, and returns the results that `CallStep` lists."""
    scope, call, outcome = GuardFunction(), step.call, step.outcome
    constant = scope.constant
    operands = [leaf.spell(constant) for leaf in call.leaves]
    token = [f"int({operands[0]}) + 1"] if step.draws else []

    def failure(error: str) -> str:
        return f"return {constant(step.without_results)}({error}) + [{', '.join(token)}]"

    parameters, lines = list(operands), []
    if step.gated:
        parameters.append("gate")
        lines.append(f"if not gate: {failure('None')}")
    for name, leaf in zip(operands, call.leaves):
        if leaf.kind is not np.ndarray:
            lines.append(f"{name} = {name}[()]" if issubclass(leaf.kind, np.generic) else f"{name} = {name}.item()")
    lines += [f"{operands[n]} = {constant(laid_out)}({operands[n]}, {strides})" for n, strides, _ in call.copied]

    arguments = [part.spell(constant) for part in call.arguments.parts]
    if call.keywords.parts:
        arguments.append(f"**{call.keywords.spell(constant)}")
    if takes_out:
        parameters.append("out=None")
        arguments.append("out=out")
    lines += [
        "try:",
        f"    result = {constant(filtered(call.function, step.filters))}({', '.join(arguments)})",
        "except Exception as error:",
        f"    {failure('error')}",
    ]

    as_expected = ["True"] if step.checked else []
    rest = ", ".join([*[operands[n] for n in call.written], *as_expected, *token])
    if isinstance(outcome, Leaf) and outcome.kind is not int:
        tests = [f"type(result) is {constant(outcome.kind)}"]
        if outcome.kind is np.ndarray:
            tests += [f"result.shape == {outcome.type.shape}", f"result.dtype == {constant(outcome.type.dtype)}"]
        lines.append(f"if {' and '.join(tests)}: return [result, {rest}]")
    elif not isinstance(outcome, Raised):
        lines.append(f"if {constant(outcome.collect)}(result, found := []): return [*found, {rest}]")
    lines.append(failure("None"))
    source = "\n    ".join([f"def step({', '.join(parameters)}):", *lines])
    exec(compile(source, "<tracejit step>", "exec"), scope.namespace)
    return scope.namespace.pop("step")
