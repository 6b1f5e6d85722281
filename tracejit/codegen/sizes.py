"""Emits symbolic sizes as 64-bit integers, each once, at the start of the function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from llvmlite import ir

from tracejit.ir.sizes import Factor, Size, Symbol, lowest

_INT64 = ir.IntType(64)


class _Prologue:
    """The block in which a function computes its sizes, and those that it has computed, by their text."""

    def __init__(self, block: ir.Block, symbols: Mapping[str, ir.Value]) -> None:
        self._block, self.symbols, self._values = block, symbols, dict(symbols)

    def value(self, size: int) -> ir.Value:
        if type(size) is not Size:
            return _INT64(size)
        if size.text not in self._values:
            builder = ir.IRBuilder()
            builder.position_before(self._block.terminator)
            total = _INT64(size.terms.get((), 0))
            for monomial in sorted(filter(None, size.terms), key=lambda factors: [each.text for each in factors]):
                term = _INT64(size.terms[monomial])
                for value in [self._factor(factor) for factor in monomial]:
                    builder.position_before(builder.block.terminator)
                    term = builder.mul(term, value)
                total = builder.add(total, term)
            self._values[size.text] = total
        return self._values[size.text]

    def _factor(self, factor: Factor) -> ir.Value:
        if factor.text not in self._values:
            assert not isinstance(factor, Symbol), f"the kernel is not given {factor.text}"
            left, right = map(self.value, factor.operands)
            builder = ir.IRBuilder()
            builder.position_before(self._block.terminator)
            if factor.name != "//":
                value = builder.select(
                    builder.icmp_signed(">" if factor.name == "max" else "<", left, right), left, right
                )
            elif lowest(factor.operands[0]) >= 0:
                value = builder.udiv(left, right)
            else:  # a negative number's floor is the complement of its complement's
                sign = builder.ashr(left, _INT64(63))
                value = builder.xor(builder.udiv(builder.xor(left, sign), right), sign)
            self._values[factor.text] = value
        return self._values[factor.text]


def bind_symbols(builder: ir.IRBuilder, symbols: Mapping[str, ir.Value]) -> None:
    """Give the symbols these 64-bit values in all the code that `builder` goes on to write."""
    if symbols:
        builder.function.size_prologue = _Prologue(builder.block, symbols)
        builder.branch(body := builder.append_basic_block())
        builder.position_at_end(body)


@contextmanager
def renamed_symbols(builder: ir.IRBuilder, sizes: Mapping[str, int]) -> Iterator[None]:
    """Enclose code with symbols of its own, which stand for these sizes."""
    outer = getattr(builder.function, "size_prologue", None)
    values = {name: emit_size(builder, x) if type(x) is Size else opaque(builder, x) for name, x in sizes.items()}
    bind_symbols(builder, values)
    yield
    builder.function.size_prologue = outer


@contextmanager
def sizes_from_here(builder: ir.IRBuilder) -> Iterator[None]:
    """Enclose a branch that computes its own sizes, so that calls which do not take it do not pay for them."""
    outer = getattr(builder.function, "size_prologue", None)
    bind_symbols(builder, outer.symbols if outer else {})
    yield
    builder.function.size_prologue = outer


def opaque(builder: ir.IRBuilder, number: int) -> ir.Value:
    """Return a number that LLVM cannot fold, since the masks that come of a symbol must not be partly constant."""
    return builder.asm(ir.FunctionType(_INT64, [_INT64]), "", "=r,0", [_INT64(number)], side_effect=False)


def emit_size(builder: ir.IRBuilder, size: int) -> ir.Value:
    return builder.function.size_prologue.value(size)
