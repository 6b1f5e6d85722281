"""Moves the results of a loop's body or a branch to the places where the code around it expects them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.ir.expressions import Buffer, Expression, Load
from tracejit.ir.graph import ArrayType, has_sizes, same_shape
from tracejit.ir.index import dense_strides
from tracejit.ir.routines import Register, SwapBuffers, registers_in
from tracejit.passes.routines.builder import LazyArray, RoutineBuilder, is_same_place, some_element

_MOST_IN_REGISTERS = 32  # elements


class ArrayMove(NamedTuple):
    """An array, and the memory that it has to end up in."""

    home: LazyArray
    array: LazyArray
    type: ArrayType


def fits_registers(type: ArrayType) -> bool:
    """Return whether an array is so small that, in scratch memory of its own, it can be promoted to registers."""
    return not has_sizes(type.shape) and type.size <= _MOST_IN_REGISTERS


def move_scalars(builder: RoutineBuilder, values: dict[Register, Expression]) -> None:
    """Assign to several registers at once."""
    values = {register: value for register, value in values.items() if value is not register}
    for register, value in values.items():
        if any(read in values and read is not register for read in registers_in([value])):
            values[register] = builder.copy(value)
    for register, value in values.items():
        builder.assign(register, value)


def move_arrays(builder: RoutineBuilder, moves: Sequence[ArrayMove]) -> None:
    """Store several arrays at once. Their homes lie in different buffers."""
    settled: set[Buffer] = set()
    pending = list(moves)
    while pending:
        if (move := next(filter(_is_done, pending), None)) is None:
            if exchange := next(filter(None, (_exchange_for(each, pending, settled) for each in pending)), None):
                builder.add(exchange)
                other = {exchange.first: exchange.second, exchange.second: exchange.first}
                pending = [_after_exchange(each, other) for each in pending]
                continue
            if (move := next((each for each in pending if not _readers(each, pending)), None)) is None:
                blocking = _readers(pending[0], pending)
                pending = [x._replace(array=builder.stored(x.array, x.type)) if x in blocking else x for x in pending]
                continue
            builder.store(*move)
        settled |= move.home.reads
        pending.remove(move)


def _is_done(move: ArrayMove) -> bool:
    index = some_element(move.type.shape)
    return move.home.reads == move.array.reads and is_same_place(move.home.element(index), move.array.element(index))


def _readers(move: ArrayMove, pending: Sequence[ArrayMove]) -> list[ArrayMove]:
    """Return the other moves that need what this one overwrites."""
    return [other for other in pending if other is not move and other.array.reads & move.home.reads]


def _whole_buffer(array: LazyArray, type: ArrayType) -> Buffer | None:
    """Return the dense buffer that an array is, if it may be overwritten."""
    if not array.is_writable or array.part_of:
        return None
    (buffer,), index = array.reads, some_element(type.shape)
    is_dense = same_shape(buffer.type, type) and same_shape(buffer.strides or (), dense_strides(type.shape))
    return buffer if is_dense and is_same_place(array.element(index), Load(buffer, index)) else None


def _exchange_for(move: ArrayMove, pending: Sequence[ArrayMove], settled: set[Buffer]) -> SwapBuffers | None:
    """Return the exchange that completes a move without a copy, if the other moves can follow it."""
    if fits_registers(move.type):
        return None
    home, source = _whole_buffer(move.home, move.type), _whole_buffer(move.array, move.type)
    if home is None or source is None or source in settled:
        return None
    affected = [other for other in pending if other.array.reads & {home, source}]
    return SwapBuffers(home, source) if all(_whole_buffer(other.array, other.type) for other in affected) else None


def _after_exchange(move: ArrayMove, other: dict[Buffer, Buffer]) -> ArrayMove:
    moved = [other[buffer] for buffer in move.array.reads if buffer in other]
    return move._replace(array=LazyArray.of(moved[0])) if moved else move
