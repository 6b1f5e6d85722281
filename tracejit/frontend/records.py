"""The stand-in for a record array, which a trace holds as one ordinary array for each field.

Indexing a record array indexes its fields, so they are views wherever NumPy's are. A field of another dtype than the
compiled ones, such as strings or dates, has a stand-in of the same kind: it can be indexed and returned, but not read.
Every other use is refused as opaque.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED
from tracejit.frontend.core.numbers import with_numbers
from tracejit.frontend.core.poison import Poison, contents_of
from tracejit.frontend.core.trace import current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, from_array, python_type, shape_of
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import BOOL, ArrayType, Shape, Value
from tracejit.ir.index import dense_strides

FieldPath = tuple[str, ...]  # the names that lead through nested records to a field that has none

_MESSAGE = "this use of a record array cannot be compiled. Use its fields, which are ordinary arrays."
_KINDS = (np.ndarray, np.recarray)


def fields_of(dtype: np.dtype) -> dict[FieldPath, np.dtype]:
    """Return the dtype of the elements of each innermost field."""
    if dtype.names is None:
        return {(): dtype}
    return {(name, *path): inner for name in dtype.names for path, inner in fields_of(dtype[name].base).items()}


def field_at(array: np.ndarray, path: FieldPath) -> np.ndarray:
    """Return an innermost field of a real record array."""
    array = np.asarray(array)
    for name in path:
        array = array[name]
    return array


def copy_other_fields(target: np.ndarray, source: np.ndarray) -> None:
    """Copy the fields that cannot be compiled from one real record array to another."""
    for path, dtype in fields_of(target.dtype).items():
        if dtype not in DTYPES:
            field_at(target, path)[...] = field_at(source, path)


def has_separate_fields(dtype: np.dtype) -> bool:
    """Return whether it is a record whose fields share no bytes."""
    if not (dtype.names and dtype.fields and dtype.itemsize):
        return False
    spans = sorted((dtype.fields[name][1], dtype[name].itemsize) for name in dtype.names)
    inner = [dtype[name].base for name in dtype.names if dtype[name].base.names is not None]
    are_apart = all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))
    return are_apart and all(map(has_separate_fields, inner))


def spaced(reach: int) -> int:
    """Return the stride in elements that stands for one in bytes which leaves a gap after `reach` elements.

    A tracer's strides decide what is a view. No slice of those elements reaches this far, so the gap never closes.
    """
    return 2 * reach + 1


def refuse_strides() -> None:
    """Refuse code that asks for strides, now that some tracer's come from `spaced`."""
    message = "`strides` cannot be compiled beside a field of a packed record. Pass a copy of the field."
    current_trace().mentions.when(["strides"], partial(refuse, message))


@dataclass(frozen=True, eq=False)
class Records:
    """What a `RecordArray` stands for.

    `outline` is a traced array of its shape, whose contents are never used. `field` gives the tracer of an innermost
    field, which has the field's own axes after those, or a poison value.

    `origin` is a function and its arguments, which give the real array once the program has run. If the stand-in
    `owns` its memory, that gives only the fields that cannot be compiled, and without it they are zeros.
    """

    dtype: np.dtype
    kind: type
    outline: Any
    field: Callable[[FieldPath], Any]
    origin: tuple[Callable[..., Any], tuple] | None = None
    owns: bool = False
    literal_at: Source | None = None  # the line that has made it from constants, and could leave it a real array

    @property
    def is_scalar(self) -> bool:
        return issubclass(self.kind, np.void)

    def sample(self) -> Any:
        """Return a real one with a single record, to ask NumPy what it would do."""
        array = np.zeros((), self.dtype)
        return array[()] if self.is_scalar else array.view(np.recarray) if self.kind is np.recarray else array

    def refuse(self) -> NoReturn:
        fields = map(self.field, fields_of(self.dtype))
        if self.literal_at is not None and all(type(field) is not Tracer or field.known for field in fields):
            current_trace().verdict.misjudged.add(self.literal_at)
        refuse_opaque(_MESSAGE if self.dtype.names else f"a field of dtype {self.dtype} cannot be compiled.")


class RecordArray(Poison):
    """The stand-in for a record array, for one of its records, or for one of its fields that cannot be compiled."""

    def __init__(self, records: Records) -> None:
        Poison.__init__(self, None, _MESSAGE)
        object.__setattr__(self, "contents", records)

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        records = contents_of(self)
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self, records)
        if name == "tripped" or hasattr(records.kind, name):
            records.refuse()
        if not _has_attribute(records, name):
            raise AttributeError(f"'{records.kind.__name__}' object has no attribute '{name}'")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr((records := contents_of(self)).kind, name) or not _has_attribute(records, name):
            records.refuse()
        self[name] = value

    def __getitem__(self, key: Any) -> Any:
        part = run_operation("index", _part, self, key)
        if type(part) is not Tracer:
            return part
        return part[() if contents_of(self).is_scalar and not part.ndim else ...]  # a new object each time, as in NumPy

    def __setitem__(self, key: Any, value: Any) -> None:
        run_operation("assign", _assign, self, key, value)

    def __len__(self) -> int:
        return len(records.dtype) if (records := contents_of(self)).is_scalar else len(records.outline)

    def __iter__(self) -> Iterator[Any]:
        if (shape := contents_of(self).outline.shape) and (type(shape[0]) is not int or shape[0] >= FEWEST_ROLLED):
            current_trace().loops.notice(over_arrays=True)
        return (self[position] for position in range(len(self)))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: tuple, kwargs: dict) -> Any:
        records = contents_of(self)
        if function not in _FUNCTIONS or len(args) != 1 or args[0] is not self or kwargs or records.is_scalar:
            records.refuse()
        return run_operation(function.__name__, _FUNCTIONS[function], self)


def _has_attribute(records: Records, name: str) -> bool:
    return records.kind in (np.recarray, np.record) and name in (records.dtype.fields or ())


def outline_of(shape: Shape, strides: Shape | None = None) -> Any:
    return Tracer.holding(ops.full(False, ArrayType(shape, BOOL)), strides)


def _view(array: RecordArray, function: Callable[..., Any], argument: Any, **changes: Any) -> RecordArray:
    """Return the stand-in for function(array, argument), which shows the same memory."""
    return RecordArray(replace(contents_of(array), origin=(function, (array, argument)), owns=False, **changes))


def _names_in(records: Records, key: Any) -> Any:
    """Return the field or the list of fields that a subscript asks for, or None if it picks records."""
    if records.dtype.names is None:
        return None
    if records.is_scalar and issubclass(python_type(key), int | np.integer):
        return records.dtype.names[operator.index(key)]
    if type(key) is list and key and all(type(name) is str for name in key):
        return [*key]
    return str(key) if issubclass(type(key), str) else None


def _part(array: RecordArray, key: Any) -> Any:
    """Return `array[key]`, except that a number in a single record is an array without axes."""
    records = contents_of(array)
    if (names := _names_in(records, key)) is None:
        return _rows(array, key)
    sample = records.sample()[names]
    kind = np.memmap if records.kind is np.memmap else type(sample)
    if type(names) is list:
        return _view(array, operator.getitem, names, dtype=sample.dtype, kind=kind)
    name = next(name for name in records.dtype.names if records.dtype.fields[name] == records.dtype.fields[names])
    dtype = records.dtype[name]
    if dtype.base.names is None and dtype.base.newbyteorder("=") in DTYPES:
        return records.field((name,))
    if not issubclass(kind, np.ndarray | np.void):
        refuse_opaque(f"a field of dtype {dtype} cannot be compiled.")
    return _view(
        array,
        operator.getitem,
        names,
        dtype=sample.dtype,
        kind=kind,
        outline=outline_of((*records.outline.shape, *dtype.shape)),
        field=lambda path: records.field((name, *path)),
    )


def _fixed(item: Any) -> Any:
    """Return an item of a subscript as it is now, whatever is written to its arrays later."""
    if type(item) is slice:
        return slice(*[x[()] if isinstance(x, np.ndarray) else x for x in (item.start, item.stop, item.step)])
    return np.copy(as_array(item)) if isinstance(item, np.ndarray) or (isinstance(item, list) and item) else item


def _is_basic(item: Any) -> bool:
    kind = python_type(item)
    return item is None or item is ... or kind is slice or (issubclass(kind, int | np.integer) and kind is not bool)


def _in_field(records: Records, items: tuple, field: Any) -> tuple:
    """Return the subscript that picks the same records from a field, and always gives an array."""
    if any(item is ... for item in items):
        return (*items, *[slice(None)] * (field.ndim - records.outline.ndim))
    return (*items, ...)


def _rows(array: RecordArray, key: Any) -> RecordArray:
    records, items = contents_of(array), tuple(map(_fixed, key if type(key) is tuple else (key,)))
    if records.is_scalar:
        records.refuse()
    outline = records.outline[_in_field(records, items, records.outline)]
    is_scalar, is_view = not outline.ndim and not any(item is ... for item in items), all(map(_is_basic, items))
    if is_scalar and not (is_view and records.dtype.names):
        records.refuse()

    def field(path: FieldPath) -> Any:
        whole = records.field(path)
        return whole if type(whole) is Poison else whole[_in_field(records, items, whole)]

    kind = records.dtype.type if is_scalar else records.kind
    part = _view(array, operator.getitem, items, kind=kind, outline=outline, field=field)
    return part if is_view else _copy(part)


def _assign(array: RecordArray, key: Any, value: Any) -> None:
    records = contents_of(array)
    if _names_in(records, key) is not None:
        if type(part := _part(array, key)) is not RecordArray:
            part[...] = value
        else:
            _assign(part, ..., value)
        return
    targets, items = _traced_fields(records), key if type(key) is tuple else (key,)
    for target, new in zip(targets, _spread(records, targets, value), strict=True):
        target[_in_field(records, items, target)] = new


def _traced_fields(records: Records) -> list[Any]:
    fields = [records.field(path) for path in fields_of(records.dtype)]
    return fields if all(type(field) is Tracer for field in fields) else records.refuse()


def _nesting(dtype: np.dtype) -> tuple:
    return dtype.shape, *[_nesting(dtype.base[name]) for name in dtype.base.names or ()]


def _spread(records: Records, targets: list[Any], value: Any) -> list[Any]:
    """Return what each field gets when records are assigned: other records, a tuple, or one number for all."""
    if type(value) is RecordArray and _nesting(contents_of(value).dtype) == _nesting(records.dtype):
        return [np.copy(field) for field in _traced_fields(contents_of(value))]
    if type(value) is tuple and [len(path) for path in fields_of(records.dtype)] == [1] * len(value):
        if all(len(shape_of(item)) <= field.ndim - records.outline.ndim for item, field in zip(value, targets)):
            return [*map(_fixed, value)]
    elif issubclass(python_type(value), int | float | complex | np.number):
        return [value] * len(targets)
    records.refuse()


def _field_strides(shape: Shape, dtype: np.dtype, path: FieldPath) -> Shape:
    """Return the strides of a field, in its elements, where the records are dense and have this shape."""
    sample = field_at(np.zeros(1, dtype), path)
    steps, reach = list[int](), 1
    for extent, stride in reversed([*zip(sample.shape, sample.strides)]):
        if is_packed := bool(stride % sample.itemsize):
            refuse_strides()
        steps.insert(0, spaced(reach) if is_packed else stride // sample.itemsize)
        reach = max(steps[0] * extent, 1)
    return (*[steps[0] * stride for stride in dense_strides(shape)], *steps[1:])


def made(
    shape: Shape, dtype: np.dtype, kind: type, contents: Callable[[FieldPath, ArrayType], Value], **others: Any
) -> RecordArray:
    """Return the stand-in for a new record array in C order. `contents` gives each compiled field its first value."""
    fields: dict[FieldPath, Any] = {}
    for path, inner in fields_of(dtype).items():
        if inner in DTYPES:
            value = contents(path, ArrayType((*shape, *field_at(np.zeros((), dtype), path).shape), inner))
            fields[path] = Tracer.holding(value, _field_strides(shape, dtype, path))
        else:
            fields[path] = Poison(None, f"a field of dtype {inner} cannot be compiled.")
    if all(type(field) is Tracer for field in fields.values()):
        others.pop("origin", None)
    return RecordArray(Records(dtype, kind, outline_of(shape), fields.__getitem__, owns=True, **others))


def zeroed(shape: Shape, dtype: np.dtype, kind: type = np.ndarray) -> RecordArray:
    return made(shape, dtype, kind, lambda _, type: ops.full(0, type))


def adopted_records(array: np.ndarray, source: Source) -> RecordArray:
    """Return the stand-in for a record array that a line has made from constants."""

    def contents(path: FieldPath, _: ArrayType) -> Value:
        return from_array(field_at(array, path)).read()

    origin = np.asarray, (np.array(array),)
    return made(array.shape, array.dtype, type(array), contents, origin=origin, literal_at=source)


def _own_kind(records: Records) -> type:
    return np.ndarray if records.kind is np.memmap else records.kind


def _copy(array: RecordArray) -> RecordArray:
    records = contents_of(array)
    if records.is_scalar:
        records.refuse()
    shape, origin = records.outline.shape, (np.asarray, (array,))

    def contents(path: FieldPath, _: ArrayType) -> Value:
        return as_array(records.field(path)).read()

    copy = contents_of(made(shape, records.dtype, _own_kind(records), contents, origin=origin))

    def field(path: FieldPath) -> Any:
        """Return the copy's field, or else the original's, which no trace can write to."""
        return own if type(own := copy.field(path)) is Tracer else records.field(path)

    return RecordArray(replace(copy, field=field, literal_at=records.literal_at))


def _in_c_order(array: RecordArray) -> Records:
    """Return the records of an array whose copies are in C order, even if they keep its order of axes."""
    records = contents_of(array)
    steps = [abs(stride) for stride in records.outline.element_strides]
    return records if all(map(operator.ge, steps, steps[1:])) else records.refuse()


def _zeros_like(array: RecordArray) -> RecordArray:
    records = _in_c_order(array)
    return zeroed(records.outline.shape, records.dtype, _own_kind(records))


def _like_copy(array: RecordArray) -> RecordArray:
    _in_c_order(array)
    return _copy(array)


def _as_plain(array: RecordArray) -> RecordArray:
    return array if array.__class__ is np.ndarray else _as_kind(array, np.ndarray)


def _as_kind(array: RecordArray, *args: Any, **kwargs: Any) -> RecordArray:
    """Trace the method `view`, if it is only given a class."""
    records, given = contents_of(array), [*args, *kwargs.values()]
    if len(given) != 1 or not any(given[0] is kind for kind in _KINDS) or records.is_scalar:
        records.refuse()
    return _view(array, np.ndarray.view, given[0], kind=given[0], dtype=records.sample().view(given[0]).dtype)


def _copy_method(array: RecordArray, order: str = "C") -> RecordArray:
    return run_operation("copy", _copy, array) if order == "C" else contents_of(array).refuse()


_ATTRIBUTES: dict[str, Callable[[RecordArray, Records], Any]] = {
    "__class__": lambda _, records: records.kind,
    "dtype": lambda _, records: records.dtype,
    "itemsize": lambda _, records: records.dtype.itemsize,
    "ndim": lambda _, records: records.outline.ndim,
    "shape": lambda _, records: with_numbers(records.outline.shape),
    "size": lambda _, records: with_numbers(math.prod(records.outline.shape)),
    "copy": lambda array, _: partial(_copy_method, array),
    "view": lambda array, _: partial(_as_kind, array),
}
_FUNCTIONS: dict[Any, Callable[[Any], Any]] = {
    **{getattr(np, name): operator.attrgetter(name) for name in ("ndim", "shape", "size")},
    **dict.fromkeys((np.zeros_like, np.empty_like), _zeros_like),
    np.asanyarray: lambda array: array,
    np.asarray: _as_plain,
    **dict.fromkeys((np.array, np.copy), lambda array: _like_copy(_as_plain(array))),
}
