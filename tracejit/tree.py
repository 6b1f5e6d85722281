"""Nested tuples, lists, dicts, named tuples and dataclasses, and their frozen form."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracejit import foreign


class FrozenDict(Mapping):
    def __init__(self, items: dict) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"freeze({self._items!r})"

    def __reduce__(self) -> tuple:
        return freeze, (self._items,)


OPAQUE: set[type] = set()  # the types of leaves that must not be asked for their class
_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))


def _is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(type(node)) and not foreign.is_dlpack_type(type(node))


def _fields(record: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that have been set."""
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def map_leaves(function: Callable[[Any], Any], tree: Any, frozen: bool = False) -> Any:
    """Return a tree of the same structure holding function(leaf). With `frozen`, its containers are immutable.

    A container's other attributes are kept. Where one refers to a part of the old tree, it gets that of the new one.
    """
    mapper = _Mapper(function, frozen)
    mapped = mapper.visit(tree)
    for own, name in mapper.attributes:
        own[name] = mapper.relinked(own[name])
    return mapped


class _Mapper:
    """The state of one `map_leaves`. Recursive closures would form a cycle, which keeps arrays until a collection."""

    def __init__(self, function: Callable[[Any], Any], frozen: bool) -> None:
        self._function, self._frozen = function, frozen
        self._images: dict[int, Any] = {}  # by the id of the old node
        self.attributes: list[tuple[dict[str, Any], str]] = []  # of the new containers, other than their fields

    def visit(self, node: Any) -> Any:
        image = self._function(node) if type(node) in OPAQUE else self._rebuild(node)
        # Equal numbers and strings are often one object by chance, so they cannot be followed by identity.
        if not issubclass(type(node), _SCALARS) and not issubclass(type(image), int):
            self._images[id(node)] = image
        return image

    def _rebuild(self, node: Any) -> Any:
        fields: dict[str, Any] = {}
        rebuilt: Any
        if isinstance(node, tuple):
            rebuilt = tuple.__new__(type(node), [self.visit(item) for item in node])
            getattr(rebuilt, "__dict__", {}).update(getattr(node, "__dict__", {}))
        elif isinstance(node, list):
            if self._frozen:
                return tuple([self.visit(item) for item in node])
            list.__init__(rebuilt := copy.copy(node), [self.visit(item) for item in node])
        elif isinstance(node, dict | FrozenDict):
            items = {key: self.visit(item) for key, item in node.items()}
            if self._frozen or isinstance(node, FrozenDict):
                return FrozenDict(items) if self._frozen else items
            (rebuilt := copy.copy(node)).update(items)
            if getattr(node, "__dict__", None) is node:  # its entries are its attributes
                object.__setattr__(rebuilt, "__dict__", rebuilt)
                return rebuilt
        elif _is_record(node):
            rebuilt, fields = copy.copy(node), _fields(node)
            for name, item in fields.items():
                object.__setattr__(rebuilt, name, self.visit(item))
        else:
            return self._function(node)
        own = getattr(rebuilt, "__dict__", {})
        self.attributes += [(own, name) for name in own if name not in fields]
        return rebuilt

    def relinked(self, item: Any) -> Any:
        """Return an item's image. A plain container without one is copied if something inside it has one."""
        kind, images = type(item), self._images
        if id(item) not in images and kind in (tuple, list, dict):
            images[id(item)] = item  # in case it holds itself
            old = list(item.values() if kind is dict else item)
            new = [self.relinked(part) for part in old]
            if any(map(operator.is_not, old, new)):
                images[id(item)] = kind(zip(item, new) if kind is dict else new)
        return images.get(id(item), item)


def branches(node: Any) -> Mapping | None:
    """Return the children by key, position or field name. None for a leaf."""
    if type(node) in OPAQUE:
        return None
    if _is_record(node):
        return _fields(node)
    return dict(enumerate(node)) if isinstance(node, tuple | list) else node if isinstance(node, Mapping) else None


def leaves(tree: Any) -> list[Any]:
    """Return the leaves in the order in which `map_leaves` meets them."""
    children: Iterable[Any]
    if type(tree) in OPAQUE:
        return [tree]
    if isinstance(tree, tuple | list):
        children = tree
    elif isinstance(tree, dict | FrozenDict):
        children = tree.values()
    elif _is_record(tree):
        children = _fields(tree).values()
    else:
        return [tree]
    return [leaf for child in children for leaf in leaves(child)]


def with_leaves(tree: Any, items: Iterable[Any]) -> Any:
    """Return a tree of the same structure that holds `items` in the order of `leaves`."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), tree)


class Match(NamedTuple):
    """A node of one tree, and what another tree has in its place."""

    node: Any
    counterpart: Any
    place: str  # as subscripts, such as "[0]['bias']"


class Mismatch(Exception):
    """Raised when two trees differ in structure. Its argument is the `Match` at which they do."""


def match(tree: Any, other: Any, covers: Callable[[Any], bool] | None = None, place: str = "") -> list[Match]:
    """Pair each leaf of `tree` with what `other` has there, by key, position or field name.

    A leaf of `other` for which `covers` is true stands for every leaf of the branch in its place.
    """
    own, given = branches(tree), branches(other)
    if own is None:
        return [Match(tree, other, place)]
    if given is None and covers is not None and covers(other):
        given = dict.fromkeys(own, other)
    elif given is None or set(given) != set(own) or isinstance(tree, tuple | list) != isinstance(other, tuple | list):
        raise Mismatch(Match(tree, other, place))
    return [pair for key in own for pair in match(own[key], given[key], covers, f"{place}[{key!r}]")]


_frozen_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_snapshots: dict[int, int] = {}  # a serial number, by the id of the base that all views of a frozen array have
_serials = itertools.count()


def is_frozen(array: Any) -> bool:
    return _frozen_arrays.get(id(array)) is array


def frozen_location(array: np.ndarray) -> tuple[int, int] | None:
    """Return the serial number of the snapshot that an array is a view of, and its address, or None if there is none.

    Unlike an address alone, the pair never stands for other data later.
    """
    serial = _snapshots.get(id(array.base))
    return None if serial is None else (serial, array.ctypes.data)


def is_sparse(leaf: Any) -> bool:
    """Return whether it is one of SciPy's sparse matrices or arrays.

    There can be none until SciPy has been imported.
    """
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and issparse(leaf)


def _freeze_leaf(leaf: Any) -> Any:
    if is_sparse(leaf) and hasattr(leaf, "indptr"):
        matrix = copy.copy(leaf)
        matrix.data, matrix.indices, matrix.indptr = map(_freeze_leaf, (leaf.data, leaf.indices, leaf.indptr))
        return matrix
    leaf = foreign.as_numpy(leaf)
    if foreign.is_dlpack_type(type(leaf)) or hasattr(type(leaf), "__cuda_array_interface__"):
        raise TypeError(
            "freeze takes NumPy arrays, or others in main memory, and puts them on the GPU itself. "
            "Use to_device(x, 'cpu') first."
        )
    if type(leaf) not in (np.ndarray, np.memmap) or is_frozen(leaf):
        return leaf
    if leaf.dtype.hasobject:
        raise TypeError("freeze cannot snapshot an array of Python objects. Convert it with astype first.")
    # An array on a read-only memoryview cannot be made writeable. NumPy's own memory, unlike that of `bytes`, gets
    # huge pages, which makes a large copy several times quicker.
    memory = np.array(leaf, order="C").reshape(-1).view(np.uint8).data.toreadonly()
    snapshot = np.frombuffer(memory, leaf.dtype).reshape(leaf.shape)
    _frozen_arrays[id(snapshot)] = snapshot
    _snapshots[id(snapshot.base)] = next(_serials)
    weakref.finalize(snapshot.base, _snapshots.pop, id(snapshot.base))
    return snapshot


def freeze(tree: Any) -> Any:
    """Return an immutable snapshot of nested arrays, indexed and iterated like the original.

    A compiled function treats frozen arrays as constants, so it may fold and pack them once.
    """
    return map_leaves(_freeze_leaf, tree, frozen=True)
