"""Writes the body of a kernel as plain Python loops and subscripts."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracejit.codegen.source import scalars
from tracejit.ir.assumptions import assuming
from tracejit.ir.collectives import Running, Sorted
from tracejit.ir.dtypes import FLOAT64
from tracejit.ir.expressions import (
    TRUE,
    Access,
    Apply,
    Buffer,
    Dot,
    Expression,
    Literal,
    Position,
    Read,
    Rewriter,
    Role,
    Within,
    is_masked,
    walk,
)
from tracejit.ir.index import Index, Lookup, Quotient, Variable, dense_strides, volume
from tracejit.ir.loops import Product, Statement, Step, evaluated
from tracejit.ir.ops import identity
from tracejit.ir.plan import Launch
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import value_of


class FlatArray(NamedTuple):
    """A parameter of the source: a flat array whose first element is `origin` elements from the launch's address."""

    name: str
    dtype: np.dtype
    origin: int
    length: int
    is_read: bool
    is_written: bool


def flat_arrays(launch: Launch) -> dict[Buffer, FlatArray]:
    """Return the array for each of a launch's parameters, which just covers the elements that it may reach."""
    kernel, arrays = launch.kernel, {}
    bounds = walk(value for bound in kernel.dynamic_bounds.values() for value in bound.lookups())
    reads = [*kernel.reads, *[value for value in bounds if isinstance(value, Access)]]
    for number, buffer in enumerate(launch.parameters):
        read, written = ([a.offset for a in group if a.buffer is buffer] for group in (reads, kernel.writes))
        with assuming(launch.values):
            span = buffer.reach if isinstance(kernel, RoutineKernel) else buffer.span
            ends = [value_of(end) for end in span or [end for o in read + written for end in (o.low, o.high)]]
        low, high = min(ends), max(ends)
        arrays[buffer] = FlatArray(f"p{number}", buffer.type.dtype, low, high - low + 1, bool(read), bool(written))
    return arrays


class BodyWriter:
    """Writes one kernel's body, for the present values of its symbols.

    On the GPU each thread runs one point of the parallel axes.
    """

    def __init__(self, launch: Launch, on_gpu: bool) -> None:
        self._kernel, self._on_gpu = launch.kernel, on_gpu
        self.arrays, self._sizes = flat_arrays(launch), launch.values
        self._lines: list[str] = []
        self._depth = 1
        self._locals: dict[Buffer, str] = {}
        self._variables: dict[Variable, str] = {}
        self._values: dict[Expression, str] = {}  # those that are defined at this point
        self._numbers = itertools.count()
        self._collected: dict[Expression, str] = {}  # the carry of each running result, and each sorted element

    def text(self) -> str:
        """Return the body, indented for a function."""
        with assuming(self._sizes):
            for nest in self._kernel.nests:
                self._kernel = nest
                self._body()
        return "\n".join(self._lines)

    def _body(self) -> None:
        kernel = self._kernel
        self._declare_locals()
        parallel = [axis for axis in kernel.axes if axis is not kernel.serial]
        with (self._threads if self._on_gpu else self._loops)(parallel), self._loops(kernel.axes[len(parallel) :]):
            if kernel.product:
                self._product(kernel.product)
            for step in kernel.steps:
                self._step(step)

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _assign(self, text: str, prefix: str = "v") -> str:
        self._write(f"{(name := f'{prefix}{next(self._numbers)}')} = {text}")
        return name

    def _declare_locals(self) -> None:
        """Declare the values that are private to a point: a variable for each scalar, and an array for each row."""
        for buffer in dict.fromkeys(statement.target.buffer for statement in self._kernel.statements):
            if buffer.role is Role.LOCAL:
                size, kind = value_of(buffer.type.size), scalars.storage_type(buffer.type.dtype)
                allocate = "cuda.local.array" if self._on_gpu else "np.empty"
                self._locals[buffer] = self._assign(
                    f"{allocate}({size}, {kind})" if size > 1 else f"{kind}(0)", "local"
                )

    def _variable(self, variable: Variable) -> str:
        return self._variables.setdefault(variable, f"i{len(self._variables)}")

    def _bound(self, variable: Variable) -> str:
        if (bound := self._kernel.dynamic_bounds.get(variable)) is None:
            return str(value_of(variable.extent))
        self._define(bound.lookups())
        return f"min({value_of(variable.extent)}, {self._index(bound)})"

    @contextlib.contextmanager
    def _loops(self, variables: Sequence[Variable]) -> Iterator[None]:
        """Nest what the block writes in loops. Its values are forgotten afterwards, since stores may change them."""
        self._values = {}
        for variable in variables:
            self._write(f"for {self._variable(variable)} in range({self._bound(variable)}):")
            self._depth += 1
        yield
        self._depth -= len(variables)
        self._values = {}

    @contextlib.contextmanager
    def _threads(self, variables: Sequence[Variable]) -> Iterator[None]:
        self._write("point = cuda.grid(1)")
        self._write(f"if point >= {value_of(volume(variables))}:")
        self._write("    return")
        extents = [value_of(variable.extent) for variable in variables]
        for variable, extent, stride in zip(variables, extents, dense_strides(extents)):
            quotient = "point" if stride == 1 else f"point // {stride}"
            self._write(f"{self._variable(variable)} = {quotient} % {extent}")
        for variable in variables:
            if variable in self._kernel.dynamic_bounds:
                self._write(f"if {self._variable(variable)} >= {self._bound(variable)}:")
                self._write("    return")
        yield

    def _start_total(self, combine: str, dtype: np.dtype) -> tuple[str, np.dtype]:
        """Declare an accumulator, and return its name and dtype. Floats are summed in float64, to stay accurate."""
        dtype = FLOAT64 if combine == "add" and dtype.kind == "f" else dtype
        return self._assign(scalars.literal(identity(combine, dtype), dtype), "total"), dtype

    def _product(self, product: Product) -> None:
        left = Rewriter(dict(zip(product.left_axes, product.left_index)))(product.left)
        total = self._sum_of_products((left, product.right), product.depth, product.result.type.dtype)
        self._locals[product.result] = total

    def _sum_of_products(self, operands: Sequence[Expression], depth: Sequence[Variable], result: np.dtype) -> str:
        total, dtype = self._start_total("add", result)
        defined = self._values
        with self._loops(depth):
            self._define(operands)
            term = self._assign(self._apply("multiply", [self._cast(factor, dtype) for factor in operands], dtype))
            self._write(f"{total} = {self._apply('add', [total, term], dtype)}")
        self._values = defined
        return self._assign(scalars.cast(total, dtype, result), "product")

    def _step(self, step: Step) -> None:
        totals = {s: self._start_total(s.combine, s.value.dtype) for s in step.statements if s.combine}
        self._start_collectives()
        with self._loops(self._kernel.inner if step.inner_loops else ()):
            self._values |= {value: text for value, text in self._collected.items() if isinstance(value, Sorted)}
            self._define(evaluated(step.statements))
            for statement in step.statements:
                if statement.combine:
                    total, dtype = totals[statement]
                    term = self._cast(statement.value, dtype)
                    self._write(f"{total} = {self._apply(statement.combine, [total, term], dtype)}")
                else:
                    self._store(statement)
        self._define(child for statement in totals for child in statement.target.children)
        for (target, value, _), (total, dtype) in totals.items():
            self._store_if(target, scalars.cast(total, dtype, value.dtype), [])

    def _start_collectives(self) -> None:
        """Declare the carries of running results, and sort what the inner loop will take in sorted order."""
        for value in self._kernel.collectives:
            if isinstance(value, Running):
                self._collected[value], _ = self._start_total(value.combine, value.dtype)
            elif isinstance(value, Sorted):
                (variable,), allocate = self._kernel.inner, "cuda.local.array" if self._on_gpu else "np.empty"
                length = value_of(variable.extent)
                keys, values = (
                    self._assign(f"{allocate}({length}, {scalars.storage_type(operand.dtype)})", prefix)
                    for operand, prefix in zip(value.operands, ("keys", "values"))
                )
                with self._loops([variable]):
                    self._define(value.operands)
                    for array, operand in zip((keys, values), value.operands):
                        self._write(f"{array}[{self._variable(variable)}] = {self._values[operand]}")
                self._write(f"sort_by_key({keys}, {values})")
                self._collected[value] = f"{values}[{self._variable(variable)}]"

    def _advance(self, running: Running) -> str:
        """Take this iteration's term into a running result's carry, and return the result."""
        carry, is_sum = self._collected[running], running.combine == "add" and running.dtype.kind == "f"
        dtype = FLOAT64 if is_sum else running.dtype
        term, restart = self._assign(self._cast(running.term, dtype)), self._values[running.restart]
        combined = self._assign(self._apply(running.combine, [carry, term], dtype))
        self._write(f"{carry} = {term} if {restart} or {self._index(running.iteration)} == 0 else {combined}")
        return scalars.cast(carry, dtype, running.dtype)

    def _store(self, statement: Statement) -> None:
        if is_masked(statement.value):
            mask, value, _ = statement.value.operands
            self._store_if(statement.target, self._values[value], [mask])
        else:
            self._store_if(statement.target, self._values[statement.value], [])

    def _store_if(self, target: Access, value: str, masks: list[Expression]) -> None:
        assert isinstance(target, Read)
        conditions = [self._values[mask] for mask in (target.mask, *masks) if mask is not TRUE]
        if conditions:
            self._write(f"if {' and '.join(conditions)}:")
        self._write(f"{'    ' if conditions else ''}{self._element(target)} = {value}")

    def _define(self, roots: Iterable[Expression]) -> None:
        roots = list(roots)
        for dot in [expression for expression in walk(roots, self._values) if isinstance(expression, Dot)]:
            total = self._sum_of_products(dot.operands, [dot.depth], dot.dtype)
            self._values[dot] = total
        for expression in walk(roots, self._values):
            if not is_masked(expression):
                self._values[expression] = self._atom(expression) or self._assign(self._spell(expression))

    def _atom(self, expression: Expression) -> str | None:
        """Return the text of an expression that needs no name."""
        return scalars.literal(expression.number, expression.dtype) if isinstance(expression, Literal) else None

    def _cast(self, value: Expression, dtype: np.dtype) -> str:
        return scalars.cast(self._values[value], value.dtype, dtype)

    def _apply(self, name: str, operands: list[str], dtype: np.dtype, result: np.dtype | None = None) -> str:
        return scalars.apply(name, operands, dtype, dtype if result is None else result, self._on_gpu)

    def _spell(self, expression: Expression) -> str:
        match expression:
            case Position(index=index):
                return f"np.int64({self._index(index)})"
            case Within(index=index, extent=extent):
                return f"0 <= {self._index(index)} < {value_of(extent)}"
            case Apply(name="cast", operands=(operand,), dtype=dtype):
                return self._cast(operand, dtype)
            case Apply(name="view", operands=(operand,), dtype=dtype):
                source, result = scalars.storage_type(operand.dtype), scalars.storage_type(dtype)
                return f"{source}({self._values[operand]})" + ("" if source == result else f".view({result})")
            case Running():
                return self._advance(expression)
            case Apply(name=name, operands=operands, dtype=dtype):
                return self._apply(name, [self._values[operand] for operand in operands], operands[-1].dtype, dtype)
        assert isinstance(expression, Read)
        if expression.mask is TRUE:
            return self._element(expression)
        zero = f"{scalars.storage_type(expression.dtype)}(0)"
        return f"{self._element(expression)} if {self._values[expression.mask]} else {zero}"

    def _element(self, read: Read) -> str:
        if (array := self.arrays.get(read.buffer)) is not None:
            return f"{array.name}[{self._index(read.offset - array.origin)}]"
        name = self._locals[read.buffer]
        is_row = read.buffer.type.size > 1 and not (self._kernel.product and read.buffer is self._kernel.product.result)
        return f"{name}[{self._index(read.offset)}]" if is_row else name

    def _index(self, index: Index) -> str:
        terms, constant = [], value_of(index.constant)
        for atom, factor in sorted(
            zip(index.terms, map(value_of, index.terms.values())), key=lambda term: -abs(term[1])
        ):
            if isinstance(atom, Variable):
                text = self._variable(atom)
            elif isinstance(atom, Lookup):
                text = f"min(max({self._values[atom.value]}, 0), {value_of(atom.extent) - 1})"
            else:
                numerator = self._index(atom.numerator)
                numerator = numerator if numerator.isidentifier() else f"({numerator})"
                text = f"({numerator} {'//' if isinstance(atom, Quotient) else '%'} {value_of(atom.divisor)})"
            terms.append(f"{'-' if factor < 0 else '+'} {text if abs(factor) == 1 else f'{abs(factor)} * {text}'}")
        if constant or not terms:
            terms.append(f"{'-' if constant < 0 else '+'} {abs(constant)}")
        text = " ".join(terms)
        return text[2:] if text.startswith("+") else f"-{text[2:]}"
