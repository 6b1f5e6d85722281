"""What a library step does when it runs. It is generated flat, since a loop may hold thousands of small ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.library.filters import filtered
from tracejit.frontend.library.patterns import Leaf, Nested, Pattern
from tracejit.ir.graph import ArrayType, Shape
from tracejit.ir.index import reach

# Generators take an `out` too, but are no quicker for it, since they store one number at a time.
_TAKE_OUT = (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)


class Copied(NamedTuple):
    """An operand that the function is given a writable copy of, with the strides that it would have had."""

    number: int
    strides: Shape
    is_written: bool = True


def laid_out(array: np.ndarray, element_strides: Shape) -> np.ndarray:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = reach(array.shape, element_strides)
    memory, steps = np.empty(high - low + 1, array.dtype), [stride * array.itemsize for stride in element_strides]
    copy = np.ndarray(array.shape, array.dtype, memory, -low * array.itemsize, steps)
    copy[...] = array
    return copy


class Call(NamedTuple):
    """A function and its arguments, whose leaves are the step's operands."""

    function: Callable[..., Any]
    arguments: Nested
    keywords: Nested
    leaves: tuple[Leaf, ...]
    copied: tuple[Copied, ...] = ()

    @property
    def written(self) -> list[int]:
        return [copy.number for copy in self.copied if copy.is_written]

    def build(self, operands: list[np.ndarray]) -> tuple[tuple, dict]:
        """The arguments, with the operands as they are, without copies."""
        items = [x if leaf.kind is np.ndarray else leaf.kind(x[()]) for leaf, x in zip(self.leaves, operands)]
        return self.arguments.build(items), self.keywords.build(items)


class Raised(NamedTuple):
    kind: type
    message: str


@dataclass(frozen=True)
class Step:
    """Its results are the outcome's leaves, the written operands, and if `checked` whether the outcome was this one.

    If it `draws`, its first operand is a token, and the next token comes last. See `random/draws.py`.
    If it is `gated`, a last operand says whether the call's guards have held so far. After one has failed the
    operands are nonsense, on which a library may run for ever or exhaust the memory, so it is not called.
    """

    call: Call
    outcome: Pattern | Raised
    types: tuple[ArrayType, ...]  # of the leaves and the written operands
    checked: bool
    draws: bool
    gated: bool
    filters: tuple  # of warnings

    def without_results(self, error: Exception | None) -> list[Any]:
        """After an error, or results of another form."""
        if not self.checked:
            raise error or AssertionError(f"the results of {self.call.function} changed their form")
        return [*[np.zeros(*type) for type in self.types], self.outcome == Raised(type(error), str(error))]


def _takes_out(call: Call) -> bool:
    function, count = call.function, len(call.arguments.parts)
    if isinstance(function, np.ufunc):
        return count == function.nin and not call.keywords.parts
    return function in _TAKE_OUT and count <= 3


@lru_cache(maxsize=4096)
def function_of(step: Step) -> Callable[..., list[Any]]:
    """One for equal steps, so that they merge. It has the step as an attribute."""
    guard_function, call, outcome = GuardFunction(), step.call, step.outcome
    constant, operands = guard_function.constant, [leaf.spell(guard_function.constant) for leaf in call.leaves]
    lines = [
        f"{name} = {name}[()]" if issubclass(leaf.kind, np.generic) else f"{name} = {name}.item()"
        for name, leaf in zip(operands, call.leaves)
        if leaf.kind is not np.ndarray
    ]
    lines += [f"{operands[n]} = {constant(laid_out)}({operands[n]}, {strides})" for n, strides, _ in call.copied]
    arguments = [part.spell(constant) for part in call.arguments.parts]
    arguments += [f"**{call.keywords.spell(constant)}"] * bool(call.keywords.parts)
    takes_out = not (step.checked or call.copied) and isinstance(outcome, Leaf) and outcome.kind is np.ndarray
    takes_out = takes_out and "out" not in (call.keywords.keys or ()) and _takes_out(call)
    arguments += ["out=out"] * takes_out
    token = f"[int({operands[0]}) + 1]" if step.draws else "[]"
    lines += [
        "try:",
        f"    result = {constant(filtered(call.function, step.filters))}({', '.join(arguments)})",
        "except Exception as error:",
        f"    return {constant(step.without_results)}(error) + {token}",
    ]
    rest = ", ".join([*[operands[n] for n in call.written], *["True"] * step.checked, *[token[1:-1]] * step.draws])
    if isinstance(outcome, Leaf) and outcome.kind is not int:
        tests = [f"type(result) is {constant(outcome.kind)}"]
        if outcome.kind is np.ndarray:
            tests += [f"result.shape == {outcome.type.shape}", f"result.dtype == {constant(outcome.type.dtype)}"]
        lines.append(f"if {' and '.join(tests)}: return [result, {rest}]")
    elif not isinstance(outcome, Raised):
        lines.append(f"if {constant(outcome.collect)}(result, found := []): return [*found, {rest}]")
    lines.append(f"return {constant(step.without_results)}(None) + {token}")
    gate = [f"if not gate: return {constant(step.without_results)}(None) + {token}"] * step.gated
    parameters = operands + ["gate"] * step.gated + ["out=None"] * takes_out
    source = "\n    ".join([f"def step({', '.join(parameters)}):", *gate, *lines])
    exec(compile(source, "<tracejit step>", "exec"), guard_function.namespace)
    function = guard_function.namespace.pop("step")
    function.step, function.takes_out = step, takes_out
    return function
