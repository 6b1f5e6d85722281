"""Symbolic sizes in a GPU's kernels.

The host evaluates each size that a kernel uses, and passes it by value. So a size costs no instruction, lies in
constant memory instead of a register, and can be the reciprocal by which a thread divides.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from tracejit.codegen.vectors import Vector, constant
from tracejit.ir.assumptions import choice
from tracejit.ir.index import Variable, ceil_divide
from tracejit.ir.sizes import Size, assume_equal, same

_INT64 = ir.IntType(64)
_RECIPROCAL_BITS = 62


class SizeParameters:
    """The sizes that a kernel's code asks for, each of which becomes a parameter. It stands in for `bind_symbols`."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._start, self._values = builder.block, dict[str, ir.Value]()
        builder.function.size_prologue = self
        builder.branch(body := builder.append_basic_block())
        builder.position_at_end(body)

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(self._values)

    def value(self, size: int) -> ir.Value:
        if type(size) is not Size:
            return _INT64(size)
        return self.parameter(size.source)

    def parameter(self, text: str) -> ir.Value:
        """Return the word that the host computes from this text."""
        if text not in self._values:
            (builder := ir.IRBuilder()).position_before(self._start.terminator)
            load = f"ld.param.u64 $0, [size{len(self._values)}];"
            self._values[text] = builder.asm(ir.FunctionType(_INT64, []), load, "=l", [], side_effect=False)
        return self._values[text]

    def declared(self, ptx: str) -> str:
        """Return a kernel's PTX with these parameters before its own."""
        parameters = "".join(f"\n\t.param .u64 size{number}," for number in range(len(self._values)))
        return re.sub(r"\.entry\s+[\w$]+\(", lambda match: match[0] + parameters, ptx)


def by_reciprocal(numerator: Vector, divisor: int) -> Vector:
    """Return the quotient of a number below 2**32 by a positive size below 2**30, in three instructions."""
    reciprocal = constant(numerator.builder, (2**_RECIPROCAL_BITS - 1) // divisor + 1, np.uint64)
    wide = numerator.convert(np.uint32).convert(np.uint64)
    product = wide * (reciprocal >> 32) + (wide * (reciprocal & 2**32 - 1) >> 32)
    return (product >> _RECIPROCAL_BITS - 32).convert(numerator.dtype)


def is_multiple(size: int, factor: int) -> bool:
    """Return whether `factor` divides a size. False must be the safe answer, so its guard is soft."""
    return assume_equal(size % factor, 0) or choice(lambda: size % factor == 0)()


def is_ragged(size: int, step: int) -> bool:
    """Return whether a size may end within a step. It has no guard."""
    return not same(size % step, 0)


@dataclass(frozen=True, eq=False)
class TileCounter(Variable):
    """The counter of `count` tiles.

    If that is symbolic, its extent is one more. No index then simplifies because there happens to be a single tile,
    or a whole last one, and so none is guarded on that.
    """

    count: int


def tile_counter(length: int, size: int) -> TileCounter:
    """Return the counter of the tiles of this size that cover a length."""
    count = ceil_divide(length, size)
    return TileCounter(count + (type(count) is Size), count)
