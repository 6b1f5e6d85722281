"""Graph to loop IR: one statement for each stored value, with its producers inlined.

Each statement is a kernel of its own, except that those of a long formula share one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.dtypes import is_half, working_dtype
from tracejit.ir.expressions import (
    TRUE,
    Access,
    Apply,
    Buffer,
    ElementAt,
    Expression,
    Literal,
    Load,
    Position,
    Role,
    accesses,
    cast,
    every,
    inside,
    literal,
    masked,
    select,
    widened,
    within,
)
from tracejit.ir.graph import ArrayType, Node, Op, Shape, Value
from tracejit.ir.index import Coordinates, Index, Lookup, fresh_axes, ravel
from tracejit.ir.loops import Kernel, Statement, Step, single
from tracejit.ir.plan import Boundary
from tracejit.ir.target import CudaTarget, Target
from tracejit.ir.updates import STORING
from tracejit.passes.graph.formulas import LongFormula, gather_formulas
from tracejit.passes.kernels.lower_cumulative import lower_cumulative
from tracejit.passes.kernels.lower_products import lower_product
from tracejit.passes.kernels.lower_scatter import ScatterLoops, lower_at_once
from tracejit.passes.kernels.lower_sort import lower_sort, search
from tracejit.passes.kernels.materialize import choose_storage, is_inlinable

Recalled = dict[Buffer, dict[Buffer, int]]  # for a buffer, the scope of each that is read through a `Recall` to make it
_Addressing = Callable[[Coordinates], Coordinates]  # from a view to its buffer


class Lowered(NamedTuple):
    """A graph as kernels that are yet to be fused, with its input and output buffers."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    kernels: list[Kernel]  # in an order that gives the program's meaning
    recalled: Recalled


def lower(boundary: Boundary, target: Target, precision: str) -> Lowered:
    """Return the kernels of a graph."""
    return _Lowering(boundary, target, precision).run()


def _constant_buffer(array: np.ndarray) -> Buffer:
    data = array if array.flags.c_contiguous or array.flags.f_contiguous else np.ascontiguousarray(array)
    strides = tuple(stride // data.itemsize for stride in data.strides)
    return Buffer(ArrayType(data.shape, data.dtype), Role.CONSTANT, strides, data)


def _apart(first: Coordinates, second: Coordinates) -> bool:
    return any(a.high < b.low or b.high < a.low for a, b in zip(first, second))


def _through(path: Sequence[Op], types: Sequence[ArrayType], index: Coordinates) -> Coordinates:
    """Return where an element of a view lies in its base. `types` has the operand's type for each movement."""
    for op, operand in reversed(list(zip(path, types))):
        assert isinstance(op, ops.Movement)
        index = op.source_index(index, operand.shape)
    return index


def _merged_place(node: Node) -> Callable[[Coordinates], Coordinates] | None:
    """Return where each element of a transposed operand goes, if the node only merges its axes, as attention's heads.

    A loop over the operand's axes needs no division, and may join the kernel that computes it.
    """
    if not isinstance(node.op, ops.Reshape) or not isinstance(node.inputs[0].op, ops.Transpose) or 0 in node.op.shape:
        return None
    place = partial(ops.Reshape(node.inputs[0].shape).source_index, operand_shape=node.op.shape)
    axes, index = fresh_axes(node.inputs[0].shape)
    return place if all(atom in axes for each in place(index) for atom in each.terms) else None


class _Lowering:
    def __init__(self, boundary: Boundary, target: Target, precision: str) -> None:
        graph, self._nodes = gather_formulas(boundary.graph)
        boundary = replace(boundary, graph=graph)
        self._boundary, self._target, self._precision = boundary, target, precision
        self._on_gpu = isinstance(target, CudaTarget)
        self._storage = choose_storage(boundary, [node for node in self._nodes if isinstance(node, LongFormula)])
        self._buffers: dict[Value, Buffer] = {
            value: Buffer(value.type, Role.INPUT, strides)
            for value, strides in zip(boundary.graph.inputs, boundary.input_strides, strict=True)
        }
        self._in_argument = {value.node for values in boundary.stores().values() for value in values}
        self._kernels: list[Kernel] = []
        # Both are per kernel: the elements already built, and the lines that they came from.
        self._elements: dict[tuple[Value, Coordinates], Expression] = {}
        self._sources: dict[Source, None] = {}
        self._scopes: dict[Buffer, int] = {}  # of what the current kernel reads through a `Recall`
        self._recalled: Recalled = {}

    def run(self) -> Lowered:
        boundary, graph = self._boundary, self._boundary.graph
        inputs = list(self._buffers.values())
        for node in self._nodes:
            if isinstance(node, LongFormula):
                self._store_formula(node)
            elif node.outputs[0] in self._storage.stored:
                self._buffers[node.outputs[0]] = self._store(node)
            elif isinstance(node.op, ops.Const):
                self._buffers[node.outputs[0]] = _constant_buffer(node.op.array)
        finals = [self._buffers[value] for value in graph.outputs]
        outputs = [self._claim(buffer, strides) for buffer, strides in zip(finals, boundary.result_strides)]
        # New contents that still lie in another argument are saved before any argument changes.
        pending = [
            (inputs[position], self._copy(buffer, Buffer(buffer.type)) if buffer.role is Role.INPUT else buffer)
            for position, buffer in zip(boundary.written, finals[len(outputs) :], strict=True)
            if buffer is not inputs[position]
        ]
        for argument, contents in pending:
            self._copy(contents, argument)
        return Lowered(inputs, outputs, self._kernels, self._recalled)

    def _claim(self, buffer: Buffer, strides: tuple[int, ...]) -> Buffer:
        """Make `buffer` a result. No two results share memory, and none shares an argument's."""
        if buffer.role is not Role.TEMPORARY:
            buffer = self._copy(buffer, Buffer(buffer.type))
        buffer.role, buffer.strides = Role.OUTPUT, strides
        return buffer

    def _copy(self, source: Buffer, target: Buffer) -> Buffer:
        return self._fill(target, partial(Load, source))

    def _note(self, node: Node) -> None:
        """Record that the current kernel computes a node.

        A kernel's last source is the operation whose result it stores.
        """
        self._sources.pop(node.source, None)
        self._sources[node.source] = None

    def _emit(self, *kernels: Kernel) -> None:
        for kernel in kernels:
            if all(variable.extent for variable in kernel.axes):
                self._kernels.append(replace(kernel, sources=tuple(self._sources)))
                self._recalled |= {access.buffer: self._scopes for access in kernel.writes if self._scopes}
        self._elements, self._sources, self._scopes = {}, {}, {}

    def _fill(self, buffer: Buffer, element: ElementAt) -> Buffer:
        axes, index = fresh_axes(buffer.type.shape)
        if buffer.type.size:
            self._emit(single(Load(buffer, index), element(index), axes))
        return buffer

    def _store(self, node: Node) -> Buffer:
        op, buffer = node.op, Buffer(node.outputs[0].type)
        if (place := _merged_place(node)) and node.outputs[0] in self._boundary.graph.outputs:
            self._assign(node, buffer, place, node.inputs[0])
            return buffer
        if is_inlinable(node):
            return self._fill(buffer, partial(self._inlined, node))
        if isinstance(op, ops.Snapshot):
            return self._fill(buffer, partial(self._element, node.inputs[0]))
        if isinstance(op, STORING):
            buffer = self._memory_for(node)
        if isinstance(op, ops.Update):
            self._assign(node, buffer, op.section.place, node.inputs[1])
        elif isinstance(op, ops.Store):
            base, part, mask, *indices = node.inputs
            types = op.view_types(base.type)
            place = partial(_through, op.path, types)
            if op.scatter:
                self._scatter(node, op.scatter, buffer, place, types[-1].shape, indices, mask)
            else:
                self._assign(node, buffer, place, part, mask)
        elif isinstance(op, ops.Concat):
            for section, part in zip(op.sections(buffer.type.shape), node.inputs):
                self._assign(node, buffer, section.place, part)
        elif isinstance(op, ops.Scatter):
            self._scatter(node, op, buffer, tuple, buffer.type.shape, node.inputs[2:])
        elif isinstance(op, ops.Cumulative):
            kernels = lower_cumulative(op, partial(self._element, node.inputs[0]), buffer, self._on_gpu)
            self._note(node)
            self._emit(*kernels)
        elif isinstance(op, ops.Sort):
            kernels = lower_sort(op, node.inputs[0].type, partial(self._element, node.inputs[0]), buffer)
            self._note(node)
            self._emit(*kernels)
        elif isinstance(op, ops.SearchSorted):
            self._search(node, op, buffer)
        else:
            # Sums of 16-bit floats are float32. Their rounding fuses into the same kernel, like any other map.
            sums = Buffer(ArrayType(buffer.type.shape, working_dtype(buffer.type.dtype)))
            kernels = self._reduction(node, sums)
            self._note(node)
            self._emit(*kernels)
            if not is_half(buffer.type.dtype):
                return sums
            self._note(node)
            self._fill(buffer, lambda index: cast(Load(sums, index), buffer.type.dtype))
        return buffer

    def _store_formula(self, formula: LongFormula) -> None:
        """Add the kernel of a formula. Its members are lowered in order, so that none has to recurse into another."""
        shape, last = formula.outputs[0].shape, formula.members[-1].op
        reduction = last if isinstance(last, ops.Reduce) else ops.Reduce("add", ())
        axes, kept = fresh_axes([extent for axis, extent in enumerate(shape) if axis not in reduction.axes])
        inner, reduced = fresh_axes(reduction.extents(shape))
        index, statements = _interleaved(reduction, kept, reduced), {}
        for node, value in zip(formula.members, formula.outputs):
            if isinstance(node.op, ops.Reduce):
                self._note(node)
                term, combine = self._element(node.inputs[0], index), node.op.combine
                term = term if inner else _combined(combine, [term, *[literal(0, term.dtype)] * (combine == "add")])
                statements[value] = Statement(Load(Buffer(value.type), kept), term, combine if inner else None)
            elif (element := self._element(value, index)) and value in self._storage.stored:
                statements[value] = Statement(Load(Buffer(value.type), index), element)
        self._emit(Kernel(tuple(axes), tuple(inner), (Step(bool(inner), (*statements.values(),)),)))
        self._buffers |= {value: statement.target.buffer for value, statement in statements.items()}

    def _memory_for(self, node: Node) -> Buffer:
        """Return the buffer that an update runs in, which holds its base.

        If the base is still needed and lies in an argument, it is the old contents that move to the copy.
        """
        base = node.inputs[0]
        if node in self._storage.in_place:
            return self._buffers[base]
        buffer = self._fill(Buffer(base.type), partial(self._element, base))
        if node in self._in_argument:
            buffer, self._buffers[base] = self._buffers[base], buffer
        return buffer

    def _reduction(self, node: Node, buffer: Buffer) -> list[Kernel]:
        op, x = node.op, node.inputs[0]
        if isinstance(op, ops.Bilinear):
            return lower_product(node, buffer, self._padded, self._target, self._precision)
        axes, index = fresh_axes(buffer.type.shape)
        if isinstance(op, ops.Fold):
            inner, taps = fresh_axes(op.overlaps)
            combine, value = "add", self._fold_term(op, x, index, taps)
        else:
            assert isinstance(op, ops.Reduce)
            inner, reduced = fresh_axes(op.extents(x.shape))
            combine, value = op.combine, self._element(x, _interleaved(op, index, reduced))
        return [single(Load(buffer, index), widened(value), axes, inner=inner, combine=combine)]

    def _assign(self, node: Node, buffer: Buffer, place: _Addressing, part: Value, mask: Value | None = None) -> None:
        axes, index = fresh_axes(part.shape)
        target = Load(buffer, place(index))

        def clashes(read: Access) -> bool:
            return read.buffer is buffer and read is not target and not _apart(read.indices, target.indices)

        value = self._read_ahead(part, index, clashes)
        if mask is not None:
            value = masked(self._read_ahead(mask, index[: len(mask.shape)], clashes), value, target)
        self._note(node)
        self._emit(single(target, value, axes))

    def _read_ahead(self, value: Value, index: Coordinates, clashes: Callable[[Access], bool]) -> Expression:
        """Return an element of `value`, from a copy if a store could change it first, as in `a[1:] += a[:-1]`."""
        direct = self._element(value, index)
        if not any(map(clashes, accesses([direct]))):
            return direct
        return Load(self._fill(Buffer(value.type), partial(self._element, value)), index)

    def _scatter(
        self,
        node: Node,
        op: ops.Scatter,
        buffer: Buffer,
        place: _Addressing,
        shape: Shape,
        indices: Sequence[Value],
        mask: Value | None = None,
    ) -> None:
        """Add the kernels of a scatter. The indices point into a view of the buffer, which has `shape`."""
        element = partial(self._read_ahead, clashes=lambda read: read.buffer is buffer)
        inner, iteration = fresh_axes(indices[0].shape)
        axes, rest = fresh_axes(shape[len(indices) :])
        picks = tuple(_lookups([element(i, iteration) for i in indices], shape))
        term = element(node.inputs[1], iteration + rest)
        allowed = TRUE if mask is None else element(mask, (iteration + rest)[: len(mask.shape)])
        self._note(node)

        def picked(leading: Coordinates) -> Load:
            return Load(buffer, place((*leading, *rest)))

        # Stores at different values of a counter that is a coordinate by itself never meet. A CPU runs it in order all
        # the same if it is part of a lookup, since its lanes would have to store one by one.
        coordinates = picked(picks).indices
        apart = {v for index in coordinates if len(index.terms) == 1 for v in index.terms}
        if not self._on_gpu:
            apart -= {v for index in coordinates if index.lookups() for v in index.variables}
        apart = {*inner} if op.distinct else apart
        axes, inner = (*[v for v in inner if v in apart], *axes), tuple(v for v in inner if v not in apart)
        combine, base = op.combine if op.accumulate else None, node.inputs[0].op
        initial = Literal(base.bits, term.dtype) if isinstance(base, ops.Full) else None
        loops = ScatterLoops(axes, inner, picks, shape[: len(picks)], picked, term, allowed, combine, initial)
        self._emit(*lower_at_once(loops) if self._on_gpu else [loops.in_order()])

    def _search(self, node: Node, op: ops.SearchSorted, buffer: Buffer) -> None:
        rows, values = node.inputs
        table = self._buffers.get(rows) or self._fill(Buffer(rows.type), partial(self._element, rows))

        def found(index: Coordinates) -> Expression:
            value = self._element(values, index)
            self._note(node)
            return search(op, lambda position: Load(table, (*index[:-1], position)), rows.shape[-1], value)

        self._fill(buffer, found)

    def _element(self, value: Value, index: Coordinates) -> Expression:
        if value in self._buffers:
            return Load(self._buffers[value], index)
        if (value, index) not in self._elements:
            assert value.node is not None
            self._elements[value, index] = self._inlined(value.node, index)
        return self._elements[value, index]

    def _padded(self, value: Value, index: Coordinates) -> Expression:
        """Return an element of a value, or zero outside it.

        The mask comes after any inlined map, since f(0) need not be 0.
        """
        return select(inside(index, value.shape), self._element(value, index), literal(0, value.dtype))

    def _inlined(self, node: Node, index: Coordinates) -> Expression:
        expression = self._formula(node, index)
        # A view is no work of its own, so it is named only when a kernel does nothing but copy it.
        if node.inputs and (not isinstance(node.op, ops.Movement) or node.outputs[0] in self._storage.stored):
            self._note(node)
        return expression

    def _formula(self, node: Node, index: Coordinates) -> Expression:
        op, operands, dtype = node.op, node.inputs, node.outputs[0].dtype
        match op:
            case ops.Full():
                return Literal(op.bits, dtype)
            case ops.Const():
                return Load(_constant_buffer(op.array), index)
            case ops.SizeValue():
                return Apply("cast", dtype, (Position(Index(op.size)),))
            case ops.Iota():
                return Apply("cast", dtype, (Position(ravel(index, op.type.shape)),))
            case ops.Map() | ops.Cast():
                name = op.name if isinstance(op, ops.Map) else "cast"
                return Apply(name, dtype, tuple(self._element(operand, index) for operand in operands))
            case ops.Recall():
                element = self._element(operands[0], index)
                self._scopes |= {read.buffer: op.scope for read in accesses([element])}
                return element
            case ops.Movement():
                return self._element(operands[0], op.source_index(index, operands[0].shape))
            case ops.Pad():
                moved = [(i - start) * (1 if step > 0 else -1) for i, start, step, _ in zip(index, *op.section)]
                source = tuple(i // abs(step) for i, step in zip(moved, op.section.steps))
                aligned = [within(i % abs(step), 1) for i, step in zip(moved, op.section.steps)]
                present = every([inside(source, operands[0].shape), *aligned])
                return select(present, self._element(operands[0], source), literal(op.fill, dtype))
            case ops.Gather():
                x, *indices = operands
                rank = len(indices[0].shape)
                found = _lookups([self._element(i, index[:rank]) for i in indices], x.shape)
                return self._element(x, (*found, *index[rank:]))
            case ops.Fold():
                taps = itertools.product(*[map(Index, range(count)) for count in op.overlaps])
                return _combined("add", [self._fold_term(op, operands[0], index, tap) for tap in taps])
        assert isinstance(op, ops.Reduce)
        places = itertools.product(*[map(Index, range(extent)) for extent in op.extents(operands[0].shape)])
        terms = [self._element(operands[0], _interleaved(op, index, place)) for place in places]
        return _combined(op.combine, terms + [literal(0, dtype)] * (op.combine == "add"))  # sum(-0.0) is 0.0

    def _fold_term(self, op: ops.Fold, windows: Value, index: Coordinates, taps: Coordinates) -> Expression:
        """Return one term of a fold.

        A fold is a gather: element i is entry i % stride + stride * j of window i // stride - j.
        """
        axes = list(zip(index[-len(taps) :], op.window.strides, taps))
        which = [position // step - tap for position, step, tap in axes]
        entry = [position % step + tap * step for position, step, tap in axes]
        return self._padded(windows, (*index[: -len(taps)], *which, *entry))


def _combined(name: str, terms: list[Expression]) -> Expression:
    if len(terms) == 1:
        return terms[0]
    return cast(
        reduce(lambda total, term: Apply(name, total.dtype, (total, term)), map(widened, terms)), terms[0].dtype
    )


def _lookups(values: Sequence[Expression], shape: Sequence[int]) -> list[Index]:
    return [
        index if (index := _affine(value)) is not None and index.within(extent) else Index.of(Lookup(value, extent))
        for value, extent in zip(values, shape)
    ]


def _affine(value: Expression) -> Index | None:
    """Return the int64 `value` as an index, if it is only counters and constants."""
    match value:
        case Literal():
            return Index(int(value.number))
        case Apply("cast", _, (Position(index),)):
            return index
        case Apply("add" | "multiply" as name, _, (operand, Literal() as constant)):
            if (inner := _affine(operand)) is not None:
                return inner + int(constant.number) if name == "add" else inner * int(constant.number)
    return None


def _interleaved(op: ops.Reduce, kept: Coordinates, reduced: Coordinates) -> Coordinates:
    sources = {False: iter(kept), True: iter(reduced)}
    return tuple(next(sources[axis in op.axes]) for axis in range(len(kept) + len(reduced)))
