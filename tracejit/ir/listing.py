"""Flat kernels as text. The listing holds all that code generation reads, so it is also the cache key."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from tracejit.ir.expressions import (
    TRUE,
    Apply,
    Buffer,
    Dot,
    Expression,
    Literal,
    Load,
    LoopCollective,
    Position,
    Read,
    Role,
    Within,
    walk,
)
from tracejit.ir.index import Index, Lookup, Quotient, Variable
from tracejit.ir.loops import Chain, Kernel, Product, evaluated
from tracejit.ir.plan import Launch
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
    While,
    as_index,
)
from tracejit.ir.sizes import same

_INDENT = "    "
_name = cache(str)  # of a dtype, which NumPy works out in Python each time


def format_launch(launch: Launch) -> str:
    return (_RoutineListing if isinstance(launch.kernel, RoutineKernel) else _Listing)(launch).text()


class _Listing:
    def __init__(self, launch: Launch) -> None:
        self._kernel = launch.kernel
        self._buffers: dict[Buffer, str] = {b: f"p{number}" for number, b in enumerate(launch.parameters)}
        written = {access.buffer for access in self._kernel.writes}
        self._lines = [
            f"{name}: {'written ' * (buffer in written)}{_name(buffer.type.dtype)}"
            + (" from {} to {}".format(*buffer.span) if buffer.span else "")
            for buffer, name in self._buffers.items()
        ]
        self._variables: dict[Variable, str] = {}
        self._values: dict[Expression, str] = {}
        self._lengths: dict[Expression, str] = {}  # what the loops' dynamic bounds read

    def text(self) -> str:
        for nest in self._kernel.nests:
            self._nest(nest)
        return "\n".join(self._lines)

    def _nest(self, kernel: Kernel) -> None:
        self._define([value for limit in kernel.dynamic_bounds.values() for value in limit.lookups()], depth=0)
        self._lengths = self._values
        self._lines.append(f"parallel {self._ranges(kernel.axes)}:")
        if kernel.product:
            self._product(kernel.product)
        if kernel.chain:
            self._chain(kernel.chain)
        for step in kernel.steps:
            order = " in order" * (kernel.ordered or kernel.sequential)
            self._lines.append(_INDENT + (f"for {self._ranges(kernel.inner)}{order}:" if step.inner_loops else "once:"))
            self._define(evaluated(step.statements))
            for target, value, combine in step.statements:
                result = f"{combine}.reduce({self._values[value]})" if combine else self._values[value]
                self._lines.append(f"{_INDENT * 2}{self._spell(target)} = {result}")
            if kernel.chain:
                deferred = [x for x in walk(evaluated(step.statements)) if x in kernel.chain.deferred]
                self._lines += [f"{_INDENT * 2}deferred {self._values[x]}" for x in deferred]

    def _product(self, product: Product) -> None:
        self._buffers[product.result] = "product"
        rows = ", ".join(map(self._variable, product.rows))
        self._lines.append(f"{_INDENT}left over {self._ranges(product.left_axes)}:")
        self._define([product.left])
        self._lines.append(f"{_INDENT * 2}left = {self._values[product.left]}")
        self._lines.append(f"{_INDENT}product of rows ({rows}) over {self._ranges(product.depth)}:")
        self._define([product.right])
        left, symmetry = ", ".join(map(self._index, product.left_index)), ", symmetric" * product.symmetric
        right = self._values[product.right] + " (packed)" * product.packed + " (in words)" * product.in_words
        self._lines.append(f"{_INDENT * 2}product += left[{left}] * {right} ({product.precision} precision{symmetry})")

    def _chain(self, chain: Chain) -> None:
        axes = ", ".join(self._variable(variable) for variable in (chain.row, chain.feature) if variable)
        self._lines.append(f"{_INDENT}chain over {axes} ({chain.precision} precision{', weights' * chain.weighs}):")
        self._define([*chain.usual, *chain.live])
        self._lines += [f"{_INDENT * 2}usually {self._values[test]}" for test in chain.usual]
        if chain.live:
            self._lines.append(f"{_INDENT * 2}live from {' to '.join(self._values[end] for end in chain.live)}")

    def _variable(self, variable: Variable) -> str:
        return self._variables.setdefault(variable, f"i{len(self._variables)}")

    def _ranges(self, variables: Iterable[Variable]) -> str:
        dynamic_bounds = self._kernel.dynamic_bounds
        return ", ".join(
            f"{self._variable(v)} < "
            + (f"min({v.extent}, {self._index(dynamic_bounds[v])})" if v in dynamic_bounds else f"{v.extent}")
            for v in variables
        )

    def _index(self, index: Index) -> str:
        terms = []
        for atom, factor in index.terms.items():
            if isinstance(atom, Variable):
                text = self._variable(atom)
            elif isinstance(atom, Lookup):
                text = self._lookup(atom)
            else:
                text = f"(({self._index(atom.numerator)}) {'//' if isinstance(atom, Quotient) else '%'} {atom.divisor})"
            terms.append(text if same(factor, 1) else f"{text}*{factor}")
        return " + ".join(sorted(terms) + [str(index.constant)] * (not (terms and same(index.constant, 0))))

    def _lookup(self, lookup: Lookup) -> str:
        return f"clamp({self._values[lookup.value]}, {lookup.extent})"

    def _define(self, roots: list[Expression], depth: int = 2) -> None:
        self._values = dict(self._lengths)
        for expression in walk(roots):
            text = self._spell(expression)
            if not isinstance(expression, Literal):
                self._lines.append(f"{_INDENT * depth}v{len(self._lines)} = {text}")
                text = f"v{len(self._lines) - 1}"
            self._values[expression] = text

    def _spell(self, expression: Expression) -> str:
        match expression:
            case Literal(number=number, dtype=dtype):
                return f"{_name(dtype)}({number.item() if number == number else 'nan ' + expression.bits.hex()})"
            case Position(index=index):
                return self._index(index)
            case Within(index=index, extent=extent):
                return f"0 <= {self._index(index)} < {extent}"
            case (
                Apply(name=name, dtype=dtype, operands=operands)
                | LoopCollective(name=name, dtype=dtype, operands=operands)
            ):
                return f"{_name(dtype) if name == 'cast' else name}({', '.join(self._values[o] for o in operands)})"
            case Dot(depth=depth, operands=operands):
                return f"sum({' * '.join(self._values[o] for o in operands)} for {self._ranges([depth])})"
        assert isinstance(expression, Read)
        buffer = expression.buffer
        name = self._buffers.setdefault(buffer, f"local{len(self._buffers)}_{_name(buffer.type.dtype)}")
        mask = "" if expression.mask is TRUE else f" if {self._values[expression.mask]}"
        return f"{name}[{self._index(expression.offset)}{mask}]"


class _RoutineListing(_Listing):
    _kernel: RoutineKernel

    def text(self) -> str:
        kernel = self._kernel
        self._registers: dict[Register, str] = {}
        for buffer in kernel.buffers:
            if buffer.role is Role.LOCAL:
                self._buffers[buffer] = name = f"local{len(self._buffers)}"
                self._lines.append(f"{name}: {buffer.type}")
        symbols = f" of {', '.join(kernel.symbols)}" * bool(kernel.symbols) + ", which polls," * (
            kernel.thread_work is None
        )
        self._lines.append(
            f"routine{symbols}" + (f" that reports to {self._text(kernel.flag)}:" if kernel.flag else ":")
        )
        self._block(kernel.body, 1)
        return "\n".join(self._lines)

    def _block(self, body: Body, depth: int) -> None:
        def write(line: str) -> None:
            self._lines.append(_INDENT * depth + line)

        for instruction in body:
            match instruction:
                case Assign(target, value):
                    write(f"{self._text(target)} = {self._text(value)}")
                case Require(condition):
                    write(f"require {self._text(condition)}")
                case Locate(target, subscript, extent):
                    write(f"{self._text(target)} = locate {self._text(subscript)} in {self._text(extent)}")
                case SwapBuffers(first, second):
                    write(f"exchange {self._buffers[first]} and {self._buffers[second]}, each {first.type}")
                case If(condition, chosen, otherwise):
                    write(f"if {self._text(condition)}:")
                    self._block(chosen, depth + 1)
                    if otherwise:
                        write("else:")
                        self._block(otherwise, depth + 1)
                case For(variable, iterations, inner, condition, spread):
                    count = self._text(iterations)
                    limits = f", at most {variable.extent}" * (as_index(iterations) != Index(variable.extent))
                    limits += f", while {self._text(condition)}" * (condition is not TRUE)
                    limits += f", on {spread.value}" if spread else ""
                    write(f"for {self._variable(variable)} < {count}{limits}:")
                    self._block(inner, depth + 1)
                case While(condition, inner):
                    write(f"while {self._text(condition)}:")
                    self._block(inner, depth + 1)

    def _text(self, root: Expression) -> str:
        for expression in walk([root], self._values):
            if isinstance(expression, Register):
                text = self._registers.setdefault(expression, f"r{len(self._registers)}")
            elif isinstance(expression, Load):
                text = f"{self._buffers[expression.buffer]}[{self._index(expression.offset)}]"
            else:
                text = self._spell(expression)
            self._values[expression] = text
        return self._values[root]

    def _lookup(self, lookup: Lookup) -> str:
        return f"inside({self._values[lookup.value]}, {lookup.extent})"
