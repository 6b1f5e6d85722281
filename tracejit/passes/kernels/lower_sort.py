"""Sorting, selection and searching as kernels for a GPU. All go along the last coordinate.

A short row is one kernel's `Sorted`. A long one takes a pass for each digit, built from that, a histogram and two
running sums. The few least or greatest elements are found without sorting the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tracejit.ir import ops
from tracejit.ir.collectives import DIGIT_BITS, LONGEST_SORTED, Running, Sorted
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import (
    FALSE,
    Apply,
    Buffer,
    ElementAt,
    Expression,
    Load,
    Position,
    cast,
    literal,
    select,
    size_value,
    within,
)
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape
from tracejit.ir.index import (
    Coordinates,
    Index,
    Lookup,
    Variable,
    ceil_divide,
    fresh_axes,
    power_of_two,
    round_up,
)
from tracejit.ir.loops import Kernel, Statement, Step, single
from tracejit.ir.size_classes import all_at_least, estimate
from tracejit.ir.sizes import Size, same
from tracejit.passes.kernels.temporaries import LoadAt, temporary

_UINT32 = np.dtype(np.uint32)
_TILE_STEP = 512  # a tile is a whole number of elements for each thread
_SHORTEST_SELECTED = 512  # of a row, below which sorting all of it takes less than the launches of a selection
_MOST_SELECTED = 16  # times fewer than the row has
_MOST_SELECTED_OF_SHORT = 64  # and than a row has that one kernel could sort


class Column(NamedTuple):
    """An array that a sort permutes: its elements, and where they go by rank, unless only their order is wanted."""

    element: ElementAt
    place: LoadAt | None


def applied(name: str, first: Expression, second: Expression | int) -> Expression:
    """Return a scalar function of two operands. A number takes the dtype of the first."""
    operands = first, size_value(second, first.dtype) if isinstance(second, int) else second
    return Apply(name, BOOL if ops.FUNCTIONS[name].predicate else first.dtype, operands)


def looked_up(position: Expression, extent: int) -> Index:
    return Index.of(Lookup(cast(position, INT64), extent))


def counting_dtype(count: int) -> np.dtype:
    """Return the dtype of positions among `count` elements, and of those in the padding after them."""
    return np.dtype(np.int32) if count + LONGEST_SORTED < 2**31 else INT64


def bits_for(largest: int) -> int:
    """Return the bits of a key that is at most `largest`. For a symbolic bound they are whole digits."""
    if type(largest) is not Size:
        return largest.bit_length()
    return next(bits for bits in itertools.count(DIGIT_BITS, DIGIT_BITS) if largest < 1 << bits)


def positions(length: int) -> ElementAt:
    return lambda index: cast(Position(index[-1]), counting_dtype(length))


def order_key(x: Expression) -> Expression:
    """Return an unsigned integer of at least 32 bits, and below 2**(x's bits), that is ordered as NumPy sorts x."""
    unsigned, middle = np.dtype(f"u{x.dtype.itemsize}"), 1 << 8 * x.dtype.itemsize - 1
    dtype = np.promote_types(unsigned, _UINT32)
    if x.dtype.kind in "bu":
        return cast(x, dtype)
    bits = cast(Apply("view", unsigned, (x,)), dtype)
    if not is_float(x.dtype):
        return applied("bitwise_xor", bits, middle)
    size, infinity = applied("bitwise_and", bits, middle - 1), int(np.array(np.inf, x.dtype).view(unsigned))
    signed = select(applied("less", bits, middle), size, Apply("negative", dtype, (size,)))
    is_number = applied("less_equal", size, infinity)
    return select(is_number, applied("add", signed, middle), literal(2 * middle - 1, dtype))


def _ordered(axes: Sequence[Variable], inner: Sequence[Variable], stores: Sequence[tuple[Load, Expression]]) -> Kernel:
    statements = tuple(Statement(target, cast(value, target.dtype)) for target, value in stores)
    return Kernel(tuple(axes), tuple(inner), (Step(bool(inner), statements),), ordered=bool(inner))


def _itself(key: Expression) -> Expression:
    return key


def sort_rows(
    shape: Shape, columns: Sequence[Column], bits: int, key_of: Callable[[Expression], Expression] = _itself
) -> list[Kernel]:
    """Return the kernels that sort the columns stably, by the keys of the first, which are below 2**bits."""
    if shape[-1] <= LONGEST_SORTED:
        (axes, row), (inner, (step,)) = fresh_axes(shape[:-1]), fresh_axes(shape[-1:])
        index, key = (*row, step), key_of(columns[0].element((*row, step)))
        stores = [
            (place(index), Sorted(bits, key, element(index), step) if inner else element(index))
            for element, place in columns
            if place
        ]
        return [_ordered(axes, inner, stores)]
    kernels: list[Kernel] = []
    width, elements = ceil_divide(bits, ceil_divide(bits, DIGIT_BITS)), [column.element for column in columns]
    dtypes = [element(fresh_axes(shape)[1]).dtype for element in elements]

    def digit_of(shift: int, x: Expression) -> Expression:
        return applied("bitwise_and", cast(applied("right_shift", key_of(x), shift), _UINT32), (1 << width) - 1)

    for shift in range(0, bits, width):
        between = [temporary(shape, dtype) for dtype in dtypes]
        places = between if shift + width < bits else [column.place for column in columns]
        kernels += _radix_pass(shape, [*map(Column, elements, places)], width, partial(digit_of, shift))
        elements = [*between]
    return kernels


def _radix_pass(
    shape: Shape, columns: Sequence[Column], bits: int, digit_of: Callable[[Expression], Expression]
) -> list[Kernel]:
    """Return the kernels that sort long rows by one digit.

    Each tile is sorted by itself. Its elements with one digit are then adjacent, and all move by the same distance.
    """
    *rows, length = shape
    tiles, radix, dtype = ceil_divide(length, LONGEST_SORTED), 1 << bits, counting_dtype(length)
    size = LONGEST_SORTED if type(length) is Size else round_up(ceil_divide(length, tiles), _TILE_STEP)
    counts, reached, distances = (temporary((*rows, tiles, radix), dtype) for _ in range(3))

    def tile_loop() -> tuple[tuple[Variable, ...], Coordinates, Variable, Coordinates, Expression]:
        (axes, tile), inner = fresh_axes((*rows, tiles)), Variable(size)
        index = (*tile[:-1], tile[-1] * size + Index.of(inner))
        digit = select(within(index[-1], length), digit_of(columns[0].element(index)), literal(radix - 1, _UINT32))
        return axes, tile, inner, index, digit

    axes, cell = fresh_axes((*rows, tiles, radix))
    kernels = [single(counts(cell), literal(0, dtype), axes)]
    axes, tile, inner, _, digit = tile_loop()
    count = counts((*tile, looked_up(digit, radix)))
    kernels.append(_ordered(axes, [inner], [(count, applied("add", count, 1))]))

    (axes, (*row, column)), inner = fresh_axes((*rows, radix)), Variable(tiles)
    cell = (*row, Index.of(inner), column)
    kernels.append(_ordered(axes, [inner], [(reached(cell), Running("add", counts(cell), FALSE, cell[-2]))]))

    # An element moves past the other tiles' lower digits, and the earlier tiles' equal ones.
    (axes, tile), inner = fresh_axes((*rows, tiles)), Variable(radix)
    cell, total = (*tile, Index.of(inner)), reached((*tile[:-1], Index(tiles - 1), Index.of(inner)))
    elsewhere = Running("add", applied("subtract", total, counts(cell)), FALSE, cell[-1])
    distance = applied("subtract", elsewhere, applied("subtract", total, reached(cell)))
    kernels.append(_ordered(axes, [inner], [(distances(cell), distance)]))

    axes, tile, inner, index, digit = tile_loop()
    moved = [Sorted(bits, digit, column.element(index), Index.of(inner)) for column in columns]
    distance = distances((*tile, looked_up(digit_of(moved[0]), radix)))
    rank = applied("add", distance, cast(Position(Index.of(inner)), dtype))
    # The padding sorts to the end of the last tile, and is sent outside the row.
    rank = select(within(index[-1], length), rank, size_value(length, dtype))
    destination = (*tile[:-1], looked_up(rank, length + (not same(tiles * size, length))))
    stores = [(place(destination), value) for (_, place), value in zip(columns, moved) if place]
    return [*kernels, _ordered(axes, [inner], stores)]


def _is_worth_selecting(length: int, count: int) -> bool:
    if not all_at_least((length, count * _MOST_SELECTED), (length, _SHORTEST_SELECTED)):
        return False
    return length >= count * _MOST_SELECTED_OF_SHORT or length > LONGEST_SORTED


def _least(shape: Shape, key: ElementAt, bits: int, count: int) -> tuple[LoadAt, list[Kernel]]:
    """Return the positions of each row's `count` least keys, in stable order, and the kernels that find them.

    A long row is cut into groups. Those keys lie in the `count` groups with the least minima, so one pass over the row
    leaves two problems of about sqrt(length * count) keys, whatever the data.
    """
    *rows, length = shape
    dtype = counting_dtype(length)
    found = temporary((*rows, count), dtype)
    if not _is_worth_selecting(length, count):
        return found, sort_rows(shape, [Column(key, None), Column(positions(length), found)], bits)
    size = power_of_two(math.isqrt(estimate(length // count) // 2))
    groups = ceil_divide(length, size)

    def padded(row: Sequence[Index], position: Index) -> Expression:
        value = key((*row, position))
        return select(within(position, length), value, literal(2**bits - 1, value.dtype))

    (axes, (*row, group)), inner = fresh_axes((*rows, groups)), Variable(size)
    term = padded(row, group * size + Index.of(inner))
    minima = temporary((*rows, groups), term.dtype)
    kernels = [single(minima((*row, group)), term, axes, inner=[inner], combine="minimum")]
    best, finding = _least((*rows, groups), minima, bits, count)
    # Candidates must keep their order in the row, for ties.
    chosen = temporary((*rows, count), dtype)
    ascending = Column(lambda index: cast(best(index), np.dtype(f"u{dtype.itemsize}")), chosen)
    kernels += finding + sort_rows((*rows, count), [ascending], bits_for(groups - 1))

    def position(row: Sequence[Index], candidate: Index) -> Index:
        return looked_up(chosen((*row, candidate // size)), groups) * size + candidate % size

    winners, finding = _least((*rows, count * size), lambda i: padded(i[:-1], position(i[:-1], i[-1])), bits, count)
    axes, index = fresh_axes((*rows, count))
    winner = Position(position(index[:-1], looked_up(winners(index), count * size)))
    return found, [*kernels, *finding, single(found(index), cast(winner, dtype), axes)]


def lower_sort(op: ops.Sort, operand: ArrayType, element: ElementAt, result: Buffer) -> list[Kernel]:
    """Return the kernels of a sort, or of a selection if only a few ranks at one end are wanted."""
    axis, start, stop, length = op.axis, op.start, op.start + op.count, operand.shape[op.axis]
    rows = operand.shape[:axis] + operand.shape[axis + 1 :]
    bits = 1 if operand.dtype == BOOL else 8 * operand.dtype.itemsize

    def source(index: Coordinates) -> Expression:
        return element((*index[:axis], index[-1], *index[axis:-1]))

    def place(index: Coordinates) -> Load:
        return Load(result, (*index[:axis], index[-1] - start, *index[axis:-1]))

    from_end = length - start < stop
    count = length - start if from_end else stop
    if not _is_worth_selecting(length, count):
        both = [Column(source, None), Column(positions(length), place)]
        return sort_rows((*rows, length), both if op.gives_positions else [Column(source, place)], bits, order_key)

    def turned(position: Index) -> Index:
        return position * -1 + (length - 1) if from_end else position

    def key(index: Coordinates) -> Expression:
        ascending = order_key(source((*index[:-1], turned(index[-1]))))
        return applied("bitwise_xor", ascending, 2**bits - 1) if from_end else ascending

    found, kernels = _least((*rows, length), key, bits, count)
    axes, (*row, kept) = fresh_axes((*rows, op.count))
    position = turned(looked_up(found((*row, turned(kept + start))), length))
    value = Position(position) if op.gives_positions else source((*row, position))
    return [*kernels, single(place((*row, kept + start)), value, axes)]


def search(op: ops.SearchSorted, row: Callable[[Index], Expression], length: int, value: Expression) -> Expression:
    """Return where a value would go in a sorted row. Every search takes the same steps, so threads never diverge."""
    dtype, key, remaining = counting_dtype(length), order_key(value), length
    position: Expression = literal(0, dtype)
    for _ in range(bits_for(length)):  # a symbolic length may end with steps of zero
        step = ceil_divide(remaining, 2)
        if type(step) is Size:
            probe = order_key(row(looked_up(applied("add", position, step - 1), length)))
        else:
            probe = order_key(row(looked_up(position, length - step + 1) + (step - 1)))
        is_before = applied("less" if op.side == "left" else "less_equal", probe, key)
        remaining //= 2
        position = select(is_before, applied("add", position, step), position)
    return cast(position, INT64)
