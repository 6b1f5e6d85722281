"""The SSA graph: typed values, multi-result nodes, nested regions and no mutation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from tracejit.errors import Source
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import DTYPES as DTYPES
from tracejit.ir.sizes import Size

Shape: TypeAlias = tuple[int, ...]

BOOL = np.dtype(bool)
INT64 = np.dtype(np.int64)


class ArrayType(NamedTuple):
    """The shape and dtype of a value."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_shape(self, shape: Sequence[int]) -> ArrayType:
        return tuple.__new__(ArrayType, (tuple(shape), self.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def same_shape(a: tuple, b: tuple) -> bool:
    """Return whether two shapes, or sections, are equal whatever the symbols are. Unlike `==`, it has no guard."""
    return hash(a) == hash(b) and a == b


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Value:
        from tracejit.ir.ops.scalar import apply  # the ops are defined in terms of Value

        return apply(name, *(operands[::-1] if reflected else operands))

    return method


class Value:
    """A graph input (`node` is None) or one result of a node. `known` values depend on no input and no size."""

    __slots__ = ("dtype", "known", "node", "shape", "type")

    def __init__(self, type: ArrayType, node: Node | None = None, known: bool = False) -> None:
        self.type, self.node, self.known = type, node, known
        self.shape, self.dtype = type

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __repr__(self) -> str:
        return f"<{self.type} from {self.op or 'input'}>"

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __neg__ = _operator("negative")
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("less", reflected=True)
    __ge__ = _operator("less_equal", reflected=True)


class Node:
    """One application of an op, with its operands, its results and the user's line."""

    __slots__ = ("inputs", "op", "outputs", "source")

    def __init__(self, op: Op, inputs: tuple[Value, ...], source: Source, result: ArrayType | None = None) -> None:
        """Create a node and its results. `result` spares the type rule, for the copy of a node."""
        self.op, self.inputs, self.source = op, inputs, source
        known, operands = op.foldable, []
        for value in inputs:
            known = known and value.known
            operands.append(value.type)
        known = known and not (has_symbols() and has_sizes(op))
        types = result or op.infer(*operands)
        self.outputs: tuple[Value, ...] = (
            (Value(types, self, known),)
            if type(types) is ArrayType
            else tuple([Value(each, self, known) for each in types])  # type: ignore[arg-type]
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed SSA graph, in which each node follows its operands."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


@dataclass
class Builder:
    """Collects the nodes that ops create while it is current."""

    source: Source = field(default_factory=Source)
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: Op, inputs: tuple[Value, ...], result: ArrayType | None = None) -> tuple[Value, ...]:
        node = Node(op, inputs, self.source, result)
        self.nodes.append(node)
        return node.outputs

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """Return the graph of the nodes that `outputs` need; dead code ends here."""
        live, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or node.op.has_effects:
                kept.append(node)
                live.update(node.inputs)
        return Graph(tuple(inputs), tuple(reversed(kept)), tuple(outputs))


_builder: ContextVar[Builder] = ContextVar("builder")
current_builder = _builder.get


@contextmanager
def building(builder: Builder | None = None) -> Iterator[Builder]:
    builder = builder or Builder()
    token = _builder.set(builder)
    try:
        yield builder
    finally:
        _builder.reset(token)


def inline(graph: Graph, arguments: Sequence[Value], keep_sources: bool = True) -> list[Value]:
    """Copy `graph` into the current builder. Values from outside the graph are used as they are."""
    builder = current_builder()
    copies, outer_source = dict(zip(graph.inputs, arguments, strict=True)), builder.source
    for node in graph.nodes:
        builder.source = node.source if keep_sources else outer_source
        operands, results = tuple(map(copies.get, node.inputs, node.inputs)), node.outputs
        if len(results) == 1:
            (copies[results[0]],) = builder.add(node.op, operands, results[0].type)
        else:
            copies.update(zip(results, builder.add(node.op, operands)))
    builder.source = outer_source
    return [copies.get(value, value) for value in graph.outputs]


def has_sizes(x: Any) -> bool:
    """Return whether an op, a type or a graph holds a symbolic size."""
    if isinstance(x, tuple | list):
        return any(map(has_sizes, x))
    if type(x) is Graph:
        return any(has_sizes(value.shape) for value in x.inputs) or any(has_sizes(node.op) for node in x.nodes)
    return type(x) is Size or (is_dataclass(x) and any(has_sizes(getattr(x, each.name)) for each in fields(x)))


class Op:
    """A primitive. Subclasses are frozen dataclasses, so equal ops on equal operands are one value.

    Every rule of an op lives in its class. A tangent or cotangent of None is a symbolic zero.
    """

    foldable: ClassVar[bool] = True
    is_library: ClassVar[bool] = False  # compiled programs call `evaluate` too

    def __call__(self, *inputs: Value) -> Value:
        (output,) = current_builder().add(self, inputs)
        return output

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether the op's node is kept even if nothing uses its results."""
        return any(node.op.has_effects for region in self.regions for node in region.nodes)

    def infer(self, *args: Any, **kwargs: Any) -> ArrayType | Sequence[ArrayType]:
        """Return the result types for these operand types. It asserts what the op requires of them."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Return the results in NumPy. Operands are never modified."""
        raise NotImplementedError

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        """Return the tangents of the results, linear in `tangents`, of which at least one is not None."""
        raise NotImplementedError(f"{self} has no derivative")

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        """Return the cotangent of operand `position`, in which this node is linear."""
        raise NotImplementedError(f"{self} is not linear")

    def batch(self, *args: Any, **kwargs: Any) -> Value:
        """Return the result for many examples, which lie along a new first axis of it and of every operand."""
        raise NotImplementedError(f"{self} takes one example at a time")

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value | None:
        """Return the result for many examples that share some operands.

        None has those broadcast and given to `batch`.
        """
        return None
