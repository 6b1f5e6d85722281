"""The pattern of a sparse matrix, as rectangular tables that kernels of a fixed shape can walk.

Rows of like length form a group, and are padded to its longest. So a table has about as many slots as the
matrix has entries, however uneven its rows are.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

_SLOTS_PER_ENTRY = 1.25  # more padding than this costs more than another group's kernel


class Outline(NamedTuple):
    """What a program is compiled for. Patterns with one outline differ only in the contents of their tables."""

    shape: tuple[int, int]
    entries: int
    by_row: tuple[tuple[int, int], ...]  # the shape of each group: (rows, slots in each)
    by_column: tuple[tuple[int, int], ...]  # likewise for the transpose


class SparsityPattern(NamedTuple):
    """The positions of a sparse matrix's entries.

    `tables` holds these, end to end, so that they are one input:

    the row of each entry, and its column; then, for the matrix and for its transpose, each row's place in the order
    of the groups, and for each group the entry in every slot (-1 for padding) and that entry's column.
    """

    outline: Outline
    tables: np.ndarray


_patterns: dict[
    int, tuple[tuple, SparsityPattern]
] = {}  # by the id of a live matrix, with what the pattern was made from


def pattern_of(matrix: Any) -> SparsityPattern:
    """Return the sparsity pattern of a CSR or BSR matrix.

    A pattern is reused only after all of the structure has been compared.
    """
    indices, pointers = matrix.indices, matrix.indptr
    structure = (matrix.shape, matrix.data.shape, indices.dtype, pointers.dtype, indices.tobytes(), pointers.tobytes())
    known = _patterns.get(id(matrix))
    if known is not None and known[0] == structure:
        return known[1]
    rows, columns = _coordinates(matrix)
    by_row, row_tables = _grouped(rows, columns, matrix.shape[0])
    by_column, column_tables = _grouped(columns, rows, matrix.shape[1])
    tables = np.concatenate([rows, columns, *row_tables, *column_tables], axis=None, dtype=np.int64)
    pattern = SparsityPattern(Outline(matrix.shape, len(rows), by_row, by_column), tables)
    if known is None:
        weakref.finalize(matrix, _patterns.pop, id(matrix), None)
    _patterns[id(matrix)] = structure, pattern
    return pattern


def _coordinates(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of each stored value, in the order of `matrix.data.ravel()`.

    SciPy checks no index unless asked to, and nothing after an edit in place.
    """
    shape, block = matrix.shape, matrix.data.shape[1:] or (1, 1)
    if len(shape) != 2:
        raise ValueError(f"matrix must have two axes, but has shape {shape}.")
    side = block[0]
    if block != (side, side) or shape[0] % side or shape[1] % side:
        raise ValueError(
            f"matrix, of shape {shape}, must be tiled by square blocks, but its blocks have shape {block}. "
            "Convert it with tocsr()."
        )
    pointers, stored = matrix.indptr.astype(np.int64), min(len(matrix.indices), len(matrix.data))
    lengths = np.diff(pointers)
    if len(lengths) != shape[0] // side or pointers[0] != 0 or pointers[-1] > stored or (lengths < 0).any():
        raise ValueError(
            f"matrix, of shape {shape}, needs an indptr of {shape[0] // side + 1} numbers that rise from 0 to at "
            f"most {stored}, but has {np.array2string(pointers, threshold=12)}."
        )
    rows, columns = np.repeat(np.arange(len(lengths)), lengths), matrix.indices[: pointers[-1]].astype(np.int64)
    if (wrong := (columns < 0) | (columns >= shape[1] // side)).any():
        raise IndexError(
            f"matrix, of shape {shape}, has the index {columns[wrong][0]} in its indices, which must be at least 0 "
            f"and less than {shape[1] // side}."
        )
    down, across = np.divmod(np.arange(side * side), side)
    return (rows[:, None] * side + down).ravel(), (columns[:, None] * side + across).ravel()


def _grouped(rows: np.ndarray, columns: np.ndarray, count: int) -> tuple[tuple[tuple[int, int], ...], list[np.ndarray]]:
    """Return the shapes of the groups, and the tables. A lone group has its rows in their own order."""
    lengths, entries = np.bincount(rows, minlength=count), np.argsort(rows, kind="stable")
    starts, waiting = np.cumsum(lengths) - lengths, np.argsort(-lengths, kind="stable")
    places, placed = np.empty(count, np.int64), 0
    shapes, tables = [], [places]
    while len(waiting):
        width = int(lengths[waiting[0]])
        # Writing a row's result costs as much as one more entry.
        allowed = _SLOTS_PER_ENTRY * np.cumsum(lengths[waiting] + 1)
        taken = int(np.count_nonzero(width * np.arange(1, len(waiting) + 1) <= allowed))
        members, waiting = np.sort(waiting[:taken]), waiting[taken:]
        places[members], placed = placed + np.arange(taken), placed + taken
        present = np.arange(width) < lengths[members, None]
        slots = entries[np.where(present, starts[members, None] + np.arange(width), 0)]
        shapes.append((taken, width))
        tables += [np.where(present, slots, -1), columns[slots]]
    return tuple(shapes), tables
