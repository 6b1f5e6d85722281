"""Extents and strides that a kernel reads when it runs.

The passes know only numbers, so each unknown is planned as a number that nothing else can be: a bound on the extent
that no other loop has, or a stride far beyond any address. The stand-ins are then replaced by reads.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.graph import INT64, ArrayType, Shape
from tracejit.ir.index import ZERO, Atom, Index, Lookup, round_up
from tracejit.ir.loops import TRUE, Apply, Buffer, Expression, Kernel, Load, Position, Read, Rewriter, Role, literal

_BOUND_STEP = 16  # lowering unrolls shorter loops, which then could not stop; and similar sizes share kernels
_RADIX = 1 << 56  # the stand-ins of strides are its powers, so an offset's digits tell them apart


class SymbolicSizes:
    """The extents and strides that a shared plan reads from memory at each launch."""

    def __init__(self, taken: frozenset[int] = frozenset()) -> None:
        """Start with no symbolic size. `taken` holds the extents of the fixed loops."""
        self.buffer = Buffer(ArrayType((0,), INT64), Role.INPUT, (1,))  # has the sizes, in the order they were made
        self.bounds: dict[int, int] = {}  # each one's place in the buffer
        self.extents_met: set[int] = set()
        self._taken, self._strides = taken, list[tuple[int, int]]()  # place and sign

    def _next_place(self) -> int:
        self.buffer.type = ArrayType((self.buffer.type.size + 1,), INT64)
        return self.buffer.type.size - 1

    def extent(self, most: int) -> int:
        bound = round_up(most, _BOUND_STEP)
        while bound in self._taken or bound in self.bounds:
            bound += _BOUND_STEP
        self.bounds[bound] = self._next_place()
        return bound

    def stride(self, sign: int) -> int:
        """Return a number that stands for a new symbolic stride.

        The buffer holds its magnitude. Only reads without a mask may use it.
        """
        self._strides.append((self._next_place(), sign))
        return sign * _RADIX ** len(self._strides)

    def affects(self, shape: Shape) -> bool:
        """Return whether an array of this shape may have an unknown extent or stride."""
        return bool(self._strides) or any(extent in self.bounds for extent in shape)

    def varies(self, kernel: Kernel) -> bool:
        extents = {variable.extent for variable in kernel.axes + kernel.inner}
        self.extents_met |= extents
        return not extents.isdisjoint(self.bounds)

    def bounded(self, kernel: Kernel) -> Kernel:
        """Give dynamic bounds to a kernel's loops over symbolic extents.

        Call it before loops are merged or split, while their extents still tell which they are.
        """
        if not self.varies(kernel):
            return kernel
        loops = [variable for variable in kernel.axes + kernel.inner if variable.extent in self.bounds]
        lengths = {v: Lookup(Load(self.buffer, (Index(self.bounds[v.extent]),)), v.extent + 1) for v in loops}
        return replace(
            kernel, dynamic_bounds={**kernel.dynamic_bounds, **{v: Index.of(length) for v, length in lengths.items()}}
        )

    def addressed(self, kernel: Kernel) -> Kernel:
        """Replace the symbolic strides in a flat kernel's addresses with reads of their values."""
        return kernel.rewritten(Rewriter(on_access=self._located)) if self.buffer.type.size else kernel

    def _read(self, place: int) -> Read:
        return Read(self.buffer, Index(place), TRUE)

    def _clamped(self, atom: Atom) -> Atom:
        """Clamp a computed index to the real extent, and not just to its bound."""
        if not isinstance(atom, Lookup) or atom.extent not in self.bounds:
            return atom
        last = Apply("subtract", INT64, (self._read(self.bounds[atom.extent]), literal(1, INT64)))
        return Lookup(Apply("minimum", INT64, (atom.value, last)), atom.extent)

    def _located(self, read: Read) -> Expression:
        terms = {self._clamped(atom): factor for atom, factor in read.index.terms.items()}
        offset, rest = _lowest_digits(Index(read.index.constant, terms))
        for place, sign in self._strides:
            steps, rest = _lowest_digits(rest)
            if steps != ZERO:
                factors = Position(steps * sign), self._read(place)
                offset += Index.of(Lookup(Apply("multiply", INT64, factors), _RADIX)) * sign
        return Read(read.buffer, offset, read.mask)


def _lowest_digits(index: Index) -> tuple[Index, Index]:
    """Return (low, high) such that index == low + high * _RADIX, where the numbers in `low` are small and of either
    sign.
    """
    low: dict[Atom, int] = {}
    high: dict[Atom, int] = {}
    for atom, factor in index.terms.items():
        high[atom] = (factor + _RADIX // 2) // _RADIX
        low[atom] = factor - high[atom] * _RADIX
    carried = (index.constant + _RADIX // 2) // _RADIX
    return Index(index.constant - carried * _RADIX, low), Index(carried, high)
