"""Keeps NumPy's sharing of memory when a loop or branch passes arrays by value.

After `x = y`, both names show one array. The graph has only contents, which is right as long as nothing writes through
one name and reads through the other, and the two are not both returned. So arrays that may overlap are linked, as a
library's views are. A write to a linked array is refused, and then the loop is unrolled.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.regions import FLAG, Region
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Origin, Storage, Tracer
from tracejit.frontend.operands import traced_within
from tracejit.frontend.rolling.patterns import is_scalar
from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.graph import Value
from tracejit.ir.ops.complex import imaginary_part, real_part

# The origin of an array that may be one of those it is linked to, and of one that may be a view of them.
_SAME, _VIEW = "=", "[...]"
_ITEMS = Origin("a list", Source())  # of a storage that stands for the arrays in a list


def _memory_of(x: Any) -> set[Storage]:
    """Return the storages that an array may overlap in NumPy."""
    if type(x) is not Tracer:
        return set()
    others = [reference() for reference in x.storage.untracked_views]
    return {x.storage, *[other for other in others if type(other) is Storage]}


def _lists_holding(x: Any) -> set[Storage]:
    return {storage for storage in _memory_of(x) if storage.origin is _ITEMS}


def _overlap(x: Any, y: Any) -> bool:
    return type(x) is Tracer and x.storage in _memory_of(y)


def _is_whole(x: Any) -> bool:
    """Return whether any array that `x` overlaps is just what `x` shows."""
    if type(x) is not Tracer:
        return True
    origin = x.storage.origin
    return not x.views and (
        len(_memory_of(x) - _lists_holding(x)) == 1 or (origin is not None and origin.name == _SAME)
    )


def _outlives_its_region(storage: Storage) -> bool:
    return storage.region is None or storage.region.is_open or storage.value.known


def _pair(first: Storage, second: Storage) -> None:
    first.untracked_views.append(weakref.ref(second))
    second.untracked_views.append(weakref.ref(first))


def _link(result: Tracer, others: Iterable[Storage], is_whole: bool, loop: Source) -> None:
    storage = result.storage
    for other in others:
        storage.origin = Origin(_SAME if is_whole else _VIEW, loop)
        _pair(storage, other)


def link_branches(results: Sequence[Tracer], sides: Sequence[Sequence[Any]], loop: Source) -> None:
    """Link the arrays that come out of a branch, given what each of them is on either side."""
    memories = [set().union(*map(_memory_of, own)) for own in zip(*sides)]
    are_whole = all(_is_whole(x) for side in sides for x in side)
    pairs = [(m, n) for m, n in combinations(range(len(results)), 2) if any(_overlap(x[m], x[n]) for x in sides)]
    for result, memory in zip(results, memories):
        current_trace().loops.moves_arrays = loop
        _link(result, filter(_outlives_its_region, memory), are_whole, loop)
    for m, n in pairs:
        _link(results[m], [results[n].storage], are_whole, loop)


def _arrays_in(item: Any) -> list[Tracer]:
    return [x for x in traced_within(item) if type(x) is Tracer and x.python_type is np.ndarray]


class ItemMemory:
    """The memory of a list's arrays, of which its stand-in has only the contents. So none of them may be written."""

    def __init__(self) -> None:
        # One stands for the items from before there were columns, and one for the rest.
        trace, blank = current_trace(), ops.full(False, FLAG)
        self._first, self._later = (Storage(blank, (), trace, None, origin=_ITEMS) for _ in range(2))
        self._are_fresh, self._loop = True, trace.builder.source

    def hold_first(self, items: Sequence[Any]) -> None:
        for storage in {
            storage for item in items if not is_scalar(item) for x in _arrays_in(item) for storage in _memory_of(x)
        }:
            _pair(storage, self._first)

    def hold(self, item: Any) -> None:
        """Note an item that has been appended."""
        loops = current_trace().loops
        self._loop = loops.open[-1] if loops.open else self._loop
        start = max((n for n, block in enumerate(loops.scopes) if not block.is_branch), default=None)
        for x in [] if is_scalar(item) else _arrays_in(item):
            is_new = start is None or any(x.storage.region is block.region for block in loops.scopes[start:])
            self._are_fresh &= is_new and not x.views and len(_memory_of(x)) == 1
            for storage in _memory_of(x) - {self._later}:
                _pair(storage, self._later)

    def show(self, item: Any, may_be_first: bool) -> None:
        """Link the arrays of an item that has been read to those that they may be."""
        for x in [] if is_scalar(item) else _arrays_in(item):
            owners = [self._later, *[self._first] * may_be_first]
            others = [reference() for owner in owners for reference in owner.untracked_views]
            _link(x, {*owners, *[other for other in others if type(other) is Storage]}, False, self._loop)

    def shared(self) -> ItemMemory:
        """Return the memory of another list that has some of these items."""
        self._are_fresh = False
        return self

    def is_among(self, storages: Iterable[object]) -> bool:
        return any(storage is self._first or storage is self._later for storage in storages)

    @property
    def is_private(self) -> bool:
        """Whether each appended array is one that nothing else shows."""
        is_named = any(reference() is not None for reference in self._later.untracked_views)
        return self._are_fresh and not is_named and self._later.written_at is None


class _InitialArray:
    """The array that a place holds before a loop, which this does not keep alive."""

    def __init__(self, x: Any) -> None:
        self._memory = [*map(weakref.ref, _memory_of(x))]
        self.contents: Value | None = x.read() if self._memory else None
        self._view: tuple[Any, Any, Any] = (x.views, x.shape, x.element_strides) if self._memory else ((), (), ())
        self._uses = x.storage.uses if self._memory else 0

    def alive(self) -> set[Storage]:
        return {storage for reference in self._memory if (storage := reference()) is not None}

    @property
    def is_untouched(self) -> bool:
        """Whether the body has not reached it by another name."""
        return len(self._memory) == 1 and all(storage.uses == self._uses for storage in self.alive())

    def holding(self, result: Tracer) -> Tracer:
        """Return the array itself, with these contents, if anything can still tell the difference."""
        for storage in self.alive():
            given = [x for x in current_trace().environment.arrays.values() if x.storage is storage]
            array = given[0] if given and not self._view[0] else Tracer(storage, *self._view, np.ndarray, True)
            array.write_changes(result.read())
            return array
        return result


class CarriedArrays:
    """The arrays that a loop carries by value. Each is numbered by its place."""

    def __init__(self, entries: Sequence[Any], loop: Source) -> None:
        self._loop, self._entries = loop, [*map(_InitialArray, entries)]
        self._start_apart = not any(_overlap(*pair) for pair in combinations(entries, 2))

    def note_body(self, region: Region, given: Sequence[Tracer], ends: Sequence[Any]) -> None:
        """Follow the arrays through one iteration, from the body's parameters to what it leaves."""
        parameters, memories = [x.storage for x in given], [*map(_memory_of, ends)]
        self._is_written = [storage.written_at is not None for storage in parameters]
        self._are_whole = all(map(_is_whole, ends))
        self._end_apart = not any(_overlap(*pair) for pair in combinations(ends, 2))
        # The place whose very array each takes over.
        self._takes = [
            parameters.index(x.storage) if type(x) is Tracer and not x.views and x.storage in parameters else None
            for x in ends
        ]
        # The places whose arrays each may come to overlap, in any number of iterations.
        self._sources = [{n for n, storage in enumerate(parameters) if storage in memory} for memory in memories]
        for _ in ends:
            self._sources = [own.union(*[self._sources[n] for n in own]) for own in self._sources]
        self._outside = [set(filter(_outlives_its_region, memory)) - {*parameters} for memory in memories]
        self._lists = set().union(*map(_lists_holding, given))  # which the arrays have been appended to
        self._writes_outside = any(memory & region.written.keys() for memory in self._outside)
        self._writes_entries = any(entry.alive() & region.written.keys() for entry in self._entries)
        self._are_untouched = all(entry.is_untouched for entry, x in zip(self._entries, self._takes) if x is not None)

    def _is_exposed(self, number: int) -> bool:
        """Return whether the array that starts in a place is written in the loop, and has a name outside it."""
        holders = [n for n, sources in enumerate(self._sources) if n == number or number in sources]
        return bool(self._entries[number].alive()) and any(self._is_written[n] for n in holders)

    def _swapped(self) -> set[int]:
        """Return the places that swap exposed arrays in pairs, if nothing else is done with such arrays."""
        exposed = set(filter(self._is_exposed, range(len(self._entries))))
        pairs = {n for n, other in enumerate(self._takes) if other is not None and self._takes[other] == n}
        others = set().union(*[sources for n, sources in enumerate(self._sources) if n not in pairs])
        return pairs if exposed and exposed <= pairs and not others & pairs and self._are_untouched else set()

    @property
    def are_independent(self) -> bool:
        """Whether no write in the loop would be seen through a second name. Ask once the entries have been let go."""
        if self._writes_entries or self._writes_outside:
            return False
        if any(self._is_written) and (any(self._outside) or not (self._start_apart and self._end_apart)):
            return False
        return bool(self._swapped()) or not any(map(self._is_exposed, range(len(self._entries))))

    def results(self, arrays: Sequence[Tracer], is_entered: bool, is_odd: Callable[[], bool]) -> list[Tracer]:
        """Return the arrays that the places hold after the loop, given new ones with the right contents."""
        results, swapped = list(arrays), self._swapped()
        for items in self._lists:
            items.written_at = self._loop  # which says that one array may be several of the items
            shown = [] if self._start_apart and self._end_apart else [array.storage for array in arrays]
            for storage in {*shown}.union(*self._outside, *[entry.alive() for entry in self._entries]) - {items}:
                _pair(storage, items)
        for number, array in enumerate(arrays):
            current_trace().loops.moves_arrays = self._loop
            if number in swapped:
                results[number] = self._entries[(self._takes[number] or 0) if is_odd() else number].holding(array)
                continue
            sources = self._sources[number]
            others = self._outside[number].union(*[self._outside[n] for n in sources])
            if not (self._start_apart and self._end_apart):
                others |= {earlier.storage for earlier in results[:number]}
            for source in sorted(sources if is_entered else sources | {number}):
                others |= self._unless_different(array, self._entries[source])
            _link(array, others, is_whole=False, loop=self._loop)
        return results

    def _unless_different(self, array: Tracer, entry: _InitialArray) -> set[Storage]:
        """Return what a result may overlap of an entry.

        It is hardly ever that very array, and a call can show that it is not, since the loop did not write to it.
        """
        trace, alive, contents = current_trace(), entry.alive(), entry.contents
        may_test = trace.region is None and not trace.options.single_use and self._are_whole
        if not alive or not may_test or contents is None or contents.type != (array.shape, array.dtype):
            return alive
        same = ops.apply("invert", _differ(array.read(), contents))
        trace.check(same, same, AssertionError, "")
        return set()


def _differ(a: Value, b: Value) -> Value:
    pairs = [(part(a), part(b)) for part in (real_part, imaginary_part)] if is_complex(a.dtype) else [(a, b)]
    flags = [ops.apply("bits_differ", *pair) for pair in pairs]
    found = flags[0] | flags[-1]
    return ops.Reduce("maximum", tuple(range(len(a.shape))))(found) if a.shape else found
