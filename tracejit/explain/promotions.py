"""Finds where a stray float64 makes a program of narrower floats compute in double precision.

One pass over the graph as it was traced gives every wide value a state. A narrow array that an operation widens is
`_Widened`. If that operation then combines it with a wide value, the `Cause` of that value is to blame, and all that
follows belongs to one `Promotion`. What the user widens on purpose has no state, and nor does anything made from it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.explain.words import line_of, placed
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact, part_dtype
from tracejit.ir.graph import Graph, Node, Value

_CONVERSIONS = frozenset(
    "astype asarray asanyarray array ascontiguousarray asfortranarray require float64 complex128".split()
)
_TAKE_A_DTYPE = frozenset(
    "zeros ones empty full eye identity tri linspace logspace geomspace arange array asarray".split()
)

_WIDE_DTYPE = re.compile(r"""dtype\s*=\s*["']?(\w+\.)?(float|float64|double|f8|complex|complex128|c16)\b""")


def _names_a_wide_dtype(source: Source) -> bool:
    """Return whether a line of source asks for a wide dtype.

    The graph does not tell a `dtype=` that was asked for from a promotion, but the line does.
    """
    return _WIDE_DTYPE.search(line_of(source).text) is not None


@cache
def is_wide(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" and part_dtype(dtype).itemsize == 8


class Cause(NamedTuple):
    """Where a wide value first came from."""

    kind: str  # "input", "scalar", "constant", "integers", "made" or "returned"
    dtype: np.dtype  # its own, which is not wide for "integers"
    source: Source | None = None
    name: str | None = None

    def explained(self, narrow: np.dtype) -> tuple[str, str]:
        """Say what it is, and what to do about it."""
        wanted = np.promote_types(part_dtype(narrow), np.complex64) if self.dtype.kind == "c" else part_dtype(narrow)
        spelled = f"{'np' if wanted.kind in 'fc' else 'ml_dtypes'}.{wanted}"
        convert, source = f"`.astype({spelled})`", self.source or Source()
        match self.kind:
            case "input" if self.name:
                return (
                    f"`{self.name}` is a {self.dtype} array",
                    f"Convert it with {convert}, once, outside the function.",
                )
            case "input":
                return f"an operand, such as a random draw, is a {self.dtype} array", f"Convert it with {convert}."
            case "scalar":
                origin = f"that comes from `{self.name}`" if self.name else f"at {source}"
                number = "complex" if self.dtype.kind == "c" else "float"
                return (
                    f"an np.{self.dtype} scalar {origin}. Even `np.sqrt(2)` is one",
                    f"Wrap it in `{number}(...)`, since Python's numbers take the dtype of the array.",
                )
            case "constant":
                what = "a frozen array" if self.name else f"a constant at {source}, such as a list of floats,"
                return f"{what} is {self.dtype}", f"Make it an array of dtype `{spelled}`."
            case "integers":
                return (
                    f"{placed(source)} has an operand of {self.dtype}, which NumPy promotes to float64",
                    f"Convert that operand with {convert} first.",
                )
            case "made" if source.operation == "astype" or source.operation.endswith("_like"):
                return f"{placed(source)} makes a {self.dtype} array", f"Ask it for `{spelled}` instead."
            case "made" if source.operation in _TAKE_A_DTYPE:
                return (
                    f"{placed(source)} makes a {self.dtype} array"
                    + ", as it does by default" * (not _names_a_wide_dtype(source)),
                    f"Give it `dtype={spelled}`.",
                )
            case "returned" if source.operation in ("assign", "copyto"):
                return f"the array that it writes into is {self.dtype}", f"Make that array with `dtype={spelled}`."
        return f"{placed(source)} returns {self.dtype}", f"Convert its result with {convert}."


@dataclass(eq=False)
class Promotion:
    source: Source  # where a narrow array is first widened
    narrow: np.dtype
    cause: Cause
    sources: dict[Source, None] = field(default_factory=dict)  # of all that then works on wide arrays
    others: dict[Cause, None] = field(default_factory=dict)  # wide arrays that join in, and would promote it too


class _Widened(NamedTuple):
    narrow: np.dtype
    beside: Cause | None = None  # a constant of the same operation, which is ours unless the result stays wide


_Provenance = Cause | Promotion | _Widened | None


def find_promotions(graph: Graph, names: Mapping[Value, str | None], frozen: Sequence[np.ndarray]) -> list[Promotion]:
    """Find where narrow floats are promoted to wide ones.

    `names` has the inputs, with the numbers that were packed into one of them.
    """
    if all(is_wide(dtype) or not is_inexact(dtype) for dtype in _dtypes(graph)):
        return []
    search = _PromotionSearch(names, {array.ctypes.data for array in frozen})
    search.inner_loop(graph, [search.of_input(value) for value in graph.inputs])
    return list(search.found.values())


def _dtypes(graph: Graph) -> set[np.dtype]:
    found = {value.dtype for value in graph.inputs} | {value.dtype for node in graph.nodes for value in node.outputs}
    return found.union(*[_dtypes(region) for node in graph.nodes for region in node.op.regions])


class _PromotionSearch:
    def __init__(self, names: Mapping[Value, str | None], frozen: set[int]) -> None:
        self._names, self._frozen = names, frozen
        self.found: dict[Cause, Promotion] = {}
        self._states: dict[Value, _Provenance] = {}
        self._deliberate: set[Value] = set()
        # By operation: the wide value that it was given. Its derivative has the same source, and widens again.
        self._given: dict[int, _Provenance] = {}

    def of_input(self, value: Value) -> _Provenance:
        kind = "input" if value.shape else "scalar"
        return Cause(kind, value.dtype, None, self._names.get(value)) if is_wide(value.dtype) else None

    def inner_loop(self, graph: Graph, inputs: Sequence[_Provenance]) -> list[_Provenance]:
        self._states.update(zip(graph.inputs, inputs))
        for node in graph.nodes:
            if any(is_wide(value.dtype) for value in (*node.inputs, *node.outputs)) or node.op.regions:
                self._visit(node)
        return [self._handed_on(value) for value in graph.outputs]

    def _visit(self, node: Node) -> None:
        states = [self._operand(value, node) for value in node.inputs]
        if regions := node.op.regions:
            # A body takes its node's last operands, since a branch has its choice in front, and gives its results.
            for region in regions[:1] if isinstance(node.op, ops.Call) else regions:
                taken = slice(len(states) - len(region.inputs), None)
                self._deliberate.update(
                    new for new, old in zip(region.inputs, node.inputs[taken]) if old in self._deliberate
                )
                for value, state in zip(node.outputs, self.inner_loop(region, states[taken])):
                    self._states[value] = self._states.get(value) or state
            return
        wide = [(value, state) for value, state in zip(node.inputs, states) if is_wide(value.dtype)]
        if node.outputs[0] in self._names:
            state = self.of_input(node.outputs[0])
        elif any(value in self._deliberate for value, _ in wide):
            state = None
            self._deliberate.update(value for value in node.outputs if is_wide(value.dtype))
        else:
            state = self._combined(node, wide) if wide else self._first(node)
        if isinstance(state, Promotion) and any(value.type.size > 1 for value in (*node.inputs, *node.outputs)):
            state.sources[node.source] = None
        self._states.update({value: state for value in node.outputs if is_wide(value.dtype)})

    def _operand(self, value: Value, node: Node) -> _Provenance:
        if not is_wide(value.dtype):
            return None
        if value.node is not None and value.node.source is node.source and value not in self._names:
            return self._states.get(value)
        state = self._handed_on(value)
        self._given.setdefault(id(node.source), state)
        return state

    def _first(self, node: Node) -> _Provenance:
        """Return the state of a wide value that is made from no other."""
        op, source, dtype = node.op, node.source, next(v.dtype for v in node.outputs if is_wide(v.dtype))
        if isinstance(op, ops.Const) and op.array.ctypes.data in self._frozen:
            return Cause("constant", dtype, None, "frozen")
        if isinstance(op, ops.Full | ops.Const):
            return Cause("constant" if isinstance(op, ops.Const) and op.array.ndim else "scalar", dtype, source)
        narrow = [value for value in node.inputs if is_inexact(value.dtype)]
        if narrow and not op.is_library:
            return _Widened(narrow[0].dtype) if narrow[0].type.size > 1 else None
        if narrow:
            return _Widened(narrow[0].dtype)
        if isinstance(op, ops.Cast) and source.operation not in _CONVERSIONS and node.inputs[0].dtype.itemsize > 2:
            return Cause("integers", node.inputs[0].dtype, source)
        return Cause("made", dtype, source)

    def _combined(self, node: Node, operands: list[tuple[Value, _Provenance]]) -> _Provenance:
        states = [state for _, state in operands]
        # Beside a wide value a Python float becomes wide too, so a scalar is blamed only if nothing else can be.
        causes = sorted((s for s in states if isinstance(s, Cause)), key=lambda cause: cause.kind == "scalar")
        promotion = next((state for state in states if isinstance(state, Promotion)), None)
        widened = next((state for state in states if isinstance(state, _Widened)), None)
        if promotion is None and widened is None:
            return causes[0] if causes else None
        if promotion is None and widened is not None:
            if not causes or widened.beside or causes[0].source is node.source:
                return _Widened(widened.narrow, widened.beside or next(iter(causes), None))
            promotion = self._promotion(node.source, widened.narrow, causes[0])
        assert promotion is not None
        arrays = [cause for cause in causes if cause.kind in ("input", "made") and cause.source is not node.source]
        promotion.others.update({cause: None for cause in arrays if cause != promotion.cause})
        return promotion

    def _promotion(self, source: Source, narrow: np.dtype, cause: Cause) -> Promotion:
        key = cause._replace(source=cause.source and cause.source._replace(expression=0))  # one for a line
        promotion = self.found.setdefault(key, Promotion(source, narrow, cause))
        promotion.sources[source] = None
        return promotion

    def _handed_on(self, value: Value) -> _Provenance:
        """Return the state of a value that has left the operation that made it, which shows that it is not one of our
        own.
        """
        state, node = self._states.get(value), value.node
        if node is None:
            return state
        source = node.source
        if isinstance(state, _Widened):
            if state.beside is None and id(source) in self._given:
                state = self._given[id(source)]
            elif source.operation in _CONVERSIONS or _names_a_wide_dtype(source):
                state = None
                self._deliberate.add(value)
            else:
                blames_operand = state.beside is not None and _is_elementwise(source.operation)
                cause = state.beside if state.beside and blames_operand else Cause("returned", value.dtype, source)
                state = self._promotion(source, state.narrow, cause) if value.type.size > 1 else cause
        elif isinstance(state, Cause) and state.source is source and value.type.size > 1:
            is_made = state.kind != "integers" or source.operation in _TAKE_A_DTYPE
            state = Cause("made", value.dtype, source) if is_made else state
        self._states[value] = state
        return state


def _is_elementwise(operation: str) -> bool:
    """Return whether its result's dtype follows from its operands', as against being float64 whatever they are."""
    return isinstance(getattr(np, operation, None), np.ufunc) or operation in ("where", "clip", "dot")
