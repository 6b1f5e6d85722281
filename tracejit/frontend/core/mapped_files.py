"""Finds arrays that lie in different maps of one file, and so may share memory although their addresses differ."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_MAPS = Path("/proc/self/maps")
_FIRST_ADDRESS = 1 << 48  # which stands for the start of a file, since NumPy takes no null pointer


class _FileRange(NamedTuple):
    file: tuple[bytes, bytes] | None  # its device and inode, or None where the system does not tell
    shift: int  # from an address in the map to the position in the file


_placements: weakref.WeakKeyDictionary[mmap.mmap, _FileRange] = weakref.WeakKeyDictionary()


def as_laid_out_in_files(arrays: Sequence[Any]) -> list[dict[int, np.ndarray]]:
    """Returns, for each file that is mapped twice, its arrays by number, with their positions in it as addresses.

    Those serve only for NumPy's reasoning about addresses. Reading one would crash.
    """
    maps = {}
    for number, array in enumerate(arrays):
        owner = array.base
        while owner is not None and type(owner) is not mmap.mmap:
            owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
        if owner is not None and array.size:
            maps[number] = owner
    if len(maps) < 2:
        return []
    files = defaultdict(list)
    for number, owner in maps.items():
        if owner not in _placements:
            _placements[owner] = _placement(arrays[number].ctypes.data)
        files[_placements[owner].file].append(number)
    return [
        {number: _moved(arrays[number], _placements[maps[number]].shift) for number in numbers}
        for numbers in files.values()
        if len({maps[number] for number in numbers}) > 1
    ]


def _placement(address: int) -> _FileRange:
    """Return the part of a file that an address is mapped to.

    Where the system does not tell, every map is taken to begin at the same byte of one file.
    """
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        span, _, offset, device, inode, *_ = line.split()
        start, stop = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < stop:
            return _FileRange((device, inode), int(offset, 16) - start)
    return _FileRange(None, -address)


def _moved(array: np.ndarray, shift: int) -> np.ndarray:
    interface = array.__array_interface__
    data = interface["data"][0] + shift + _FIRST_ADDRESS, True
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": data}))
