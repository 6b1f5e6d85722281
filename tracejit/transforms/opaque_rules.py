"""The rules of a `custom_vjp` that use something opaque, and so run in plain Python, each as one step.

A backward rule has no cotangent to run on while it is traced, and needs none: its results are shaped like the
arguments. A step binds it to its residuals, and gives its number. `RuleCall` calls the rule with that number.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from tracejit import tree
from tracejit.errors import TraceError
from tracejit.frontend.core.numbers import with_numbers
from tracejit.frontend.core.opaque import opaque_call
from tracejit.frontend.core.regions import FLAG
from tracejit.frontend.core.trace import current_trace, outside_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.recording.opaque.watching import Reachable
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import ArrayType, Graph, Node, Value, current_builder
from tracejit.ir.ops.compound import Batched, Batcher, Compound
from tracejit.ir.ops.library import Tangents, UnknownTangent
from tracejit.ir.regions import graph_of, types_of
from tracejit.ir.sizes import Size
from tracejit.jit.api import Function
from tracejit.transforms.tape import counterparts, is_numeric

_rules: weakref.WeakValueDictionary[float, BoundRule] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def cotangents_from(name: str, returned: Any, varied: tuple, moving: Sequence[int]) -> list[Any]:
    """Return the arrays that a backward rule has returned for the `moving` leaves of the arguments, or None for one."""
    demand = f"the backward rule of `{name}` must return"
    if not isinstance(returned, tuple | list) or len(returned) != len(varied):
        found = f"{len(returned)}" if isinstance(returned, tuple | list) else f"a {returned.__class__.__name__}"
        raise TypeError(f"{demand} a tuple of {len(varied)}, one for each argument, but returned {found}.")
    parts = counterparts(varied, returned, f"{demand} cotangents that match the arguments")
    leaves = tree.leaves(varied)
    for given, wanted in [(parts[n], leaves[n].shape) for n in moving if parts[n] is not None]:
        if not is_numeric(given):
            raise TypeError(f"{demand} an array for an array, but returned a {given.__class__.__name__}.")
        if (shape := given.shape if type(given) is Tracer else np.shape(given)) != wanted:
            raise ValueError(f"{demand} shape {wanted} for an argument of that shape, but returned {shape}.")
    return [parts[n] for n in moving]


@dataclass(eq=False)
class BoundRule:
    """A backward rule with all but its cotangent. Everything in it is real."""

    name: str
    bwd: Function
    leading: tuple  # the arguments that have no cotangent, and the residuals
    copies: list[np.ndarray]  # the arrays among those that nothing else holds
    result: Any
    varied: tuple
    moving: Sequence[int]

    def __call__(self, *seeds: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the arguments' cotangents. The seeds may have more leading axes, for the rows of a Jacobian."""
        first = next(np.asarray(x) for x in tree.leaves(self.result) if _has_cotangent(x))
        rows, leaves = seeds[0].shape[: seeds[0].ndim - first.ndim], tree.leaves(self.varied)
        stacks = [np.zeros(rows + np.shape(leaves[n]), np.result_type(leaves[n])) for n in self.moving]
        before = [x.tobytes() for x in self.copies]
        for row in np.ndindex(rows):
            returned = self.bwd(*self.leading, self._cotangent([seed[row].copy() for seed in seeds]))
            for stack, part in zip(stacks, cotangents_from(self.name, returned, self._arrays(), self.moving)):
                stack[row] = 0 if part is None else part if stack.dtype.kind == "c" else np.real(part)
        if before != [x.tobytes() for x in self.copies]:
            raise TraceError(f"the backward rule of `{self.name}` writes to a residual. Write to a copy of it.")
        return tuple(stacks)

    def _arrays(self) -> tuple:
        return tree.map_leaves(lambda x: np.asarray(x) if is_numeric(x) else x, self.varied)

    def _cotangent(self, seeds: list[Any]) -> Any:
        def part(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return None
            array = np.asarray(seeds.pop(0)) if _has_cotangent(leaf) else np.zeros_like(leaf)
            return array if isinstance(leaf, np.ndarray) else array[()]

        return tree.map_leaves(part, self.result)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a pullback cannot be pickled, since the backward rule of `{self.name}` runs in Python.")


def _has_cotangent(leaf: Any) -> bool:
    return is_numeric(leaf) and is_inexact(np.result_type(leaf))


@dataclass
class _Residuals:
    """What a forward rule leaves for the backward rule, with its arrays as they were then. No trace looks inside."""

    contents: Any = None
    copies: list[np.ndarray] = field(default_factory=list)

    def copied(self, x: Any, is_own: Callable[[Any], bool] = lambda _: False) -> Any:
        """Return x with copies of the arrays in its tuples, and in those of its lists and dicts that are its own."""
        if (kind := type(x)) is np.ndarray:
            self.copies.append(x.copy(order="K"))
            return self.copies[-1]
        if kind is dict and is_own(x):
            return {key: self.copied(item, is_own) for key, item in x.items()}
        if kind is tuple or (kind is list and is_own(x)):
            return kind(self.copied(item, is_own) for item in x)
        return x


def _forward(fwd: Function, *args: Any) -> Any:
    if not (isinstance(pair := fwd(*args), tuple | list) and len(pair) == 2):
        return None
    users, residuals = functools.cache(lambda: Reachable([fwd, *args])), _Residuals()
    residuals.contents = residuals.copied(pair[1], lambda x: not users().has(x))
    return pair[0], residuals


def _outline(x: Any) -> Any:
    """Return nested arrays with their shapes and dtypes, but without their memory."""
    return tree.map_leaves(lambda a: np.broadcast_to(a.dtype.type(), a.shape) if type(a) is np.ndarray else a, x)


def _bind(
    name: str, bwd: Function, held: tuple, residuals: Any, result: Any, varied: tuple, moving: Sequence[int]
) -> tuple[float, BoundRule]:
    kept = residuals if type(residuals) is _Residuals else _Residuals()
    leading = *kept.copied(held), kept.contents if kept is residuals else kept.copied(residuals)
    rule = BoundRule(name, bwd, leading, kept.copies, _outline(result), _outline(varied), moving)
    _rules[number := float(next(_numbers))] = rule
    return number, rule


def _rule_at(number: Any) -> BoundRule:
    return _rules[float(number)]


def _apply(rule: BoundRule, seeds: tuple, *sizes: int) -> tuple[np.ndarray, ...]:
    """Call a rule. The `sizes` are there only for the formulas of the step's results."""
    return rule(*seeds)


@dataclass(frozen=True)
class RuleCall(Compound):
    """The op of a backward rule that runs in Python: (its number, *the results' cotangents) -> the arguments'."""

    name: str
    types: tuple[ArrayType, ...] = field(repr=False)

    foldable, is_library = False, True

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def evaluate(self, number: np.ndarray, *seeds: np.ndarray) -> list[np.ndarray]:
        return [*outside_trace(_rule_at(number), *seeds)]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        given = [*filter(None, tangents)]
        return [UnknownTangent(self.name, type, node.source)(*given) for type in self.types]

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        assert not is_batched[0], "a rule is never bound inside vmap"
        types = tuple(type.with_shape((batcher.size, *type.shape)) for type in self.types)
        seeds = map(batcher.stack, operands[1:], is_batched[1:])
        return replace(self, types=types).results(operands[0], *seeds), [True] * len(types)


def forward_in_python(name: str, fwd: Function, args: list[Any]) -> Any:
    """Trace a forward rule as one step. Its residuals stay as they are, in an opaque object."""
    return run_operation(name, current_trace().opaque.call, name, _forward, (fwd, *args), {}, is_rule=True)


def backward_in_python(name: str, outputs: list[Value], arguments: list[Value], *parts: Any) -> tuple[Graph, list]:
    """Return the graph and the coefficients of a backward rule that is one step. `parts` are what `_bind` takes."""
    number, rule = opaque_call(name, _bind, name, *parts)
    current_trace().opaque.rules.append(rule)
    op = RuleCall(f"the backward rule of {name}", tuple(types_of(arguments)))
    types = types_of([number.read(), *outputs])
    graph = graph_of(lambda *values: [ops.full(True, FLAG), *op.results(*values)], types, current_builder().source)
    return graph, [number.read()]


def run_backward(name: str, function: Callable[[], Any]) -> Any:
    """Trace a backward pass as one operation, and then make an opaque step of each `RuleCall` that it has added."""
    return run_operation(name, _with_rules_as_steps, function)


def _with_rules_as_steps(function: Callable[[], Any]) -> Any:
    builder = current_builder()
    start, source, result = len(builder.nodes), builder.source, function()
    added = builder.nodes[start:]
    if current_trace().options.calls_opaque and any(type(node.op) is RuleCall for node in added):
        del builder.nodes[start:]
        for node in added:
            builder.source = node.source
            _add_as_step(node) if type(node.op) is RuleCall else builder.nodes.append(node)
        builder.source = source
    return result


def _add_as_step(node: Node) -> None:
    """Add the step that takes a node's place. It takes over the node's results, which other nodes use already."""
    (number, *seeds), op = map(Tracer.holding, node.inputs), node.op
    assert type(op) is RuleCall
    sizes = with_numbers([*dict.fromkeys(n for type in op.types for n in type.shape if isinstance(n, Size))])
    rule = opaque_call(op.name, _rule_at, number)
    for old, new in zip(node.outputs, opaque_call(op.name, _apply, rule, tuple(seeds), *sizes)):
        copy = ops.Independent()(ops.reshape(new.read(), old.shape)).node
        assert copy is not None
        copy.outputs, old.node = (old,), copy
