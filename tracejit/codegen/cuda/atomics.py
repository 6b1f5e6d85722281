"""The template for a scatter that accumulates integers. Any order gives the same bits, so it uses atomic instructions.

Where many iterations share few elements, as in a histogram, each block first accumulates its part in shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tracejit.codegen.cuda.instructions import barrier
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import is_ragged
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, constant, intrinsic, llvm_type, loop
from tracejit.ir.assumptions import choice
from tracejit.ir.collectives import is_atomic
from tracejit.ir.expressions import TRUE, Apply, Expression, Read, accesses, every, is_masked
from tracejit.ir.index import Index, Variable, ceil_divide, round_up, variables_of, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.ops import identity
from tracejit.ir.sizes import Size, maximum

_THREADS = 256
_TRIPS = 16  # terms that a thread loads before it accumulates any
_MOST_PRIVATE_BYTES = 32 << 10
_LEAST_SHARING = 4  # iterations for each element of a block's own table


class AtomicUpdate(NamedTuple):
    """The statement `if mask: target = combine(target, term)`."""

    target: Read
    combine: str
    term: Expression
    mask: Expression


def atomic_update(kernel: Kernel) -> AtomicUpdate | None:
    """Return the update that a kernel makes, if it is a scatter whose iterations may run in any order."""
    if not kernel.ordered or not kernel.inner or kernel.dynamic_bounds or len(kernel.statements) > 1:
        return None
    ((target, value, _),) = kernel.statements
    mask, value = value.operands[:2] if is_masked(value) else (TRUE, value)
    if not isinstance(value, Apply) or not is_atomic(value.name, value.dtype) or value.operands[0] is not target:
        return None
    assert isinstance(target, Read)
    update = AtomicUpdate(target, value.name, value.operands[1], every([mask, target.mask]))
    return None if any(read.buffer is target.buffer for read in accesses([update.term, update.mask])) else update


class AtomicTemplate:
    threads = _THREADS

    def __init__(self, kernel: Kernel, update: AtomicUpdate) -> None:
        self._kernel, self._update, offset = kernel, update, update.target.offset
        moving = Index(0, {atom: n for atom, n in offset.terms.items() if variables_of(atom) & set(kernel.inner)})
        self._bin, length = moving - moving.low, volume(kernel.inner)
        self._bins = self._bin.high + 1
        is_shared = choice(lambda: length >= maximum(_LEAST_SHARING * self._bins, _THREADS))()
        self._is_private = is_shared and self._bins * update.term.dtype.itemsize <= _MOST_PRIVATE_BYTES
        if self._is_private:
            self._rows, self._spread = kernel.axes, kernel.inner
            self._trips = _TRIPS if type(length) is Size else min(_TRIPS, ceil_divide(length, _THREADS))
            self._rounds = ceil_divide(_LEAST_SHARING * self._bins, self._trips * _THREADS)
        else:
            across = tuple(axis for axis in kernel.axes if offset.stride(axis) == 1)
            self._rows, self._spread = (), (*[v for v in kernel.axes + kernel.inner if v not in across], *across)
            self._trips = self._rounds = 1
        self._part = Variable(ceil_divide(volume(self._spread), self._rounds * self._trips * _THREADS))
        self.blocks = volume(self._rows) * self._part.extent

    def emit(self, scope: CudaScope) -> None:
        target, combine, term, _ = self._update
        scope, builder = scope.enter([*self._rows, self._part], scope.block), scope.builder
        if not self._is_private:
            self._accumulate(scope, scope.number(0), scope.pointers[target.buffer], target.offset)
            return
        size, nothing = round_up(self._bins, _THREADS), constant(builder, identity(combine, term.dtype), term.dtype)
        table = scope.shared.take(term.dtype, size)
        with loop(builder, scope.number(0), size, _THREADS) as start:
            (table + (start + scope.thread)).store(nothing)
        barrier(builder)
        with loop(builder, scope.number(0), self._rounds) as number:
            self._accumulate(scope, number, table, self._bin)
        barrier(builder)
        row = target.offset - self._bin
        for value in row.lookups():
            scope.evaluate(value)
        with loop(builder, scope.number(0), size, _THREADS) as start:
            total = (table + (start + scope.thread)).load()
            place = scope.pointers[target.buffer] + (scope.first(row) + start + scope.thread)
            _atomic(combine, place, total, total.not_equal(nothing))

    def _points(self, scope: CudaScope, number: Vector) -> Iterator[tuple[CudaScope, Vector | None]]:
        """Yield this thread's points in one round: each one's scope, clamped into the loops, and whether it exists."""
        count, size = volume(self._spread), self._trips * _THREADS
        start = (scope.counters[self._part] * self._rounds + number) * size + scope.thread
        for counter in (start + trip * _THREADS for trip in range(self._trips)):
            if is_ragged(count, self._rounds * size):
                yield scope.enter(self._spread, intrinsic("smin", counter, count - 1)), counter < count
            else:
                yield scope.enter(self._spread, counter), None

    def _accumulate(self, scope: CudaScope, number: Vector, memory: Pointer, offset: Index) -> None:
        _, combine, term, mask = self._update
        updates = [
            (memory + at.first(offset), at.evaluate(term), both(exists, None if mask is TRUE else at.evaluate(mask)))
            for at, exists in self._points(scope, number)
        ]
        for update in updates:
            _atomic(combine, *update)


def _atomic(combine: str, place: Pointer, term: Vector, condition: Vector | None) -> None:
    builder, name = term.builder, combine[:3] if combine == "add" or term.dtype.kind == "i" else f"u{combine[:3]}"
    address = builder.bitcast(place.value, llvm_type(term.dtype).as_pointer())
    if condition is None:
        builder.atomic_rmw(name, address, term.value, "monotonic")
        return
    with builder.if_then(condition.value):
        builder.atomic_rmw(name, address, term.value, "monotonic")
