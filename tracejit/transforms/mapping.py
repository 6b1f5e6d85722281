"""`vmap`: a function is traced on one example, and its graph is batched."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tracejit import tree
from tracejit.errors import Source, printable
from tracejit.frontend.core import regions
from tracejit.frontend.core.extents import are_all_equal
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.trace import active_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects.keys import RegionWithKeys
from tracejit.frontend.operands import as_array, python_type
from tracejit.frontend.scalars.choices import Choice
from tracejit.frontend.scalars.forms import form_of
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.jit.api import Function, require_callable, wrapping
from tracejit.jit.compiled import Compiled, Parameters
from tracejit.jit.options import Options
from tracejit.passes.graph.batch import batched, for_each_example
from tracejit.transforms.forms import Rows, is_number_or_array, reject, stacked
from tracejit.transforms.tape import is_numeric


def vmap(fn: Callable[Parameters, Any], in_axes: Any = 0, out_axes: Any = 0) -> Compiled[Parameters, Any]:
    """Return a function that runs `fn` for each example along an axis of its arguments, and stacks the results.

    `in_axes` is an axis, None for an argument that all examples share, or a tuple with such an entry for each
    positional argument, which may be nested as that is. Keyword arguments are mapped along axis 0. `out_axes` says in
    the same way where the results have their examples.
    """
    require_callable("vmap", fn)
    if tree.branches(in_axes) is not None and not isinstance(in_axes, tuple | list):
        found = printable(python_type(in_axes).__name__)
        raise TypeError(f"in_axes must be an int, None, or a tuple with an entry for each argument, not {found}.")
    mapped = functools.partial(_mapped, fn, _checked("in_axes", in_axes), _checked("out_axes", out_axes))
    functools.update_wrapper(mapped, fn, updated=())
    return wrapping(fn, mapped, Options())


def _checked(option: str, axes: Any) -> Any:
    def checked(axis: Any) -> int | None:
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
            raise TypeError(
                f"{option} must be made of ints and None, but has a {printable(python_type(axis).__name__)}."
            )
        return axis if axis is None else operator.index(axis)

    return tree.map_leaves(checked, axes)


class _MappedLeaf(NamedTuple):
    item: Any
    axis: int | None
    name: str


def _with_axes(option: str, items: Any, axes: Any, name: str) -> list[_MappedLeaf]:
    """Return the leaves of `items`. An entry of `axes` holds for the whole branch that it stands at."""
    try:
        pairs = tree.match(items, axes, covers=lambda axis: True, place=name)
    except tree.Mismatch as mismatch:
        pairs = [mismatch.args[0]]
    for item, axis, place in pairs:
        if (given := tree.branches(axis)) is not None:
            branches = tree.branches(item)
            found = f"is a single {python_type(item).__name__}" if branches is None else f"has {list(branches)}"
            raise ValueError(f"{option} has the entries {list(given)} for {place}, which {found}.")
    return [_MappedLeaf(item, None if item is None else axis, place) for item, axis, place in pairs]


def _arguments(in_axes: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[list[_MappedLeaf], int]:
    """Return the leaves of (args, kwargs), with their axes counted from the front, and the number of examples."""
    each = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
    if len(each) != len(args):
        raise ValueError(
            f"in_axes needs an entry for each positional argument, but has {len(each)} for {len(args)} of them."
        )
    named = [*zip(range(len(args)), args, each), *[(key, item, 0) for key, item in kwargs.items()]]
    leaves = [leaf for key, item, axes in named for leaf in _with_axes("in_axes", item, axes, f"argument {key}")]
    leaves = [leaf if leaf.axis is None else _mappable(leaf) for leaf in leaves]
    sizes = {leaf.item.shape[leaf.axis]: leaf for leaf in reversed(leaves) if leaf.axis is not None}
    if not sizes:
        raise ValueError("vmap needs an array to map over, but in_axes leaves none.")
    if not are_all_equal([*sizes]):
        found = ", ".join(f"{x.name} has {size} along axis {x.axis}" for size, x in reversed(sizes.items()))
        raise ValueError(f"vmap needs as many examples in every mapped argument, but {found}.")
    return leaves, next(iter(sizes))


def _mappable(leaf: _MappedLeaf) -> _MappedLeaf:
    item, axis, name = leaf
    assert axis is not None
    refuse_if_poison(item)
    if not isinstance(item, np.ndarray) or not -item.ndim <= axis < item.ndim:
        found = f"has shape {item.shape}" if isinstance(item, np.ndarray) else f"is a {python_type(item).__name__}"
        raise (ValueError if is_numeric(item) else TypeError)(
            f"vmap cannot map over axis {axis} of {name}, which {found}. Pass an array with that axis. To share it "
            "among the examples, give it None in in_axes, or bind a keyword with functools.partial."
        )
    return _MappedLeaf(item, axis % item.ndim, name)


def _called(fn: Function, args: tuple, kwargs: dict[str, Any], leaves: list[_MappedLeaf], examples: list[Any]) -> Any:
    """Call the function on one example.

    An argument of which nothing is mapped is passed as itself.
    """
    remaining, pairs = iter(examples), iter(leaves)

    def example_of(argument: Any) -> Any:
        own = [next(pairs) for _ in tree.leaves(argument)]
        if all(leaf.axis is None for leaf in own):
            return argument
        return tree.with_leaves(argument, [leaf.item if leaf.axis is None else next(remaining) for leaf in own])

    positional = [*map(example_of, args)]
    return fn(*positional, **{key: example_of(item) for key, item in kwargs.items()})


def _results(out_axes: Any, result: Any) -> list[_MappedLeaf]:
    leaves = []
    for item, axis, name in _with_axes("out_axes", result, out_axes, "the result"):
        if not (is_number_or_array(item) or item is None or (axis is None and isinstance(item, str))):
            found = python_type(item).__name__
            raise TypeError(f"vmap needs a result of nested arrays and numbers, but {name} is a {found}.")
        if axis is not None:
            rank = len(form_of(item).variants[0].type.shape) + 1
            if not -rank <= axis < rank:
                raise ValueError(f"out_axes is {axis} for {name}, which has {rank} axes once it is stacked.")
            axis %= rank
        leaves.append(_MappedLeaf(item, axis, name))
    return leaves


def _reject_unshared(leaf: _MappedLeaf) -> NoReturn:
    reject(f"out_axes is None for {leaf.name}, which differs between the examples. Give it an axis.", ValueError)


def _mapped(fn: Function, in_axes: Any, out_axes: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves, size = _arguments(in_axes, args, kwargs)
    call, mapped = functools.partial(_called, fn, args, kwargs, leaves), [x for x in leaves if x.axis is not None]
    if active_trace.get() is not None and run_operation("vmap", regions.may_open):
        return run_operation("vmap", _all_at_once, call, mapped, size, out_axes)
    if not size and active_trace.get() is not None:
        reject(
            "vmap has no examples, and cannot find the shapes of the results of a function with effects.", ValueError
        )
    return _one_by_one(call, mapped, size, out_axes)


def _one_by_one(call: Function, mapped: list[_MappedLeaf], size: int, out_axes: Any) -> Any:
    """Run the loop that `vmap` stands for, on arrays or tracers.

    With no examples, one of zeros shows the results' form.
    """
    stacks = [np.moveaxis(leaf.item, leaf.axis or 0, 0) for leaf in mapped]
    stacks = stacks if size else [np.zeros_like(stack, shape=(1, *stack.shape[1:])) for stack in stacks]
    results = [call([stack[n] for stack in stacks]) for n in range(max(size, 1))]

    def joined(first: _MappedLeaf, *others: _MappedLeaf) -> Any:
        items = [leaf.item for leaf in (first, *others)]
        if first.axis is not None:
            return _with_axis(stacked("vmap", items)[:size], first.axis)
        differing = [item for item in items if item is not first.item and is_numeric(item)]
        if not all(np.array_equal(first.item, item, equal_nan=True) for item in differing):
            _reject_unshared(first)
        return first.item

    columns = zip(*[_results(out_axes, result) for result in results], strict=True)
    return tree.with_leaves(results[0], [joined(*column) for column in columns])


def _with_axis(stack: Any, axis: int) -> Any:
    """Return a new array, with the examples along `axis`."""
    return np.moveaxis(stack, 0, axis).copy() if axis else stack


class _Example(NamedTuple):
    """The function, traced on one example."""

    region: RegionWithKeys
    result: Any
    leaves: list[_MappedLeaf]
    traced: list[int]  # the leaves that `outputs` starts with
    written: list[int]  # the mapped arrays whose new contents follow those
    overwritten: list[int]  # those of them that have every element written
    outputs: list[Value]


def _trace_example(call: functools.partial, mapped: list[_MappedLeaf], samples: list[Value], out_axes: Any) -> _Example:
    arrays = [as_array(leaf.item) for leaf in mapped]
    uses = [array.storage.uses for array in arrays]
    region = RegionWithKeys("vmap", body=call.args[:3])
    with region:
        examples = [_indexed(x, leaf.axis or 0, region.parameter(y)) for x, leaf, y in zip(arrays, mapped, samples)]
        leaves = _results(out_axes, result := call(examples))
        traced = [n for n, leaf in enumerate(leaves) if leaf.axis is not None or type(leaf.item) in (Tracer, Choice)]
        written = [n for n, example in enumerate(examples) if example.storage.written_at]
        items = [*[leaves[n].item for n in traced], *[examples[n] for n in written]]
        outputs = [value for item in items for value in form_of(item).read(item)]
    if region.written:
        region.give_up("a write to an array that the examples share")
    for n in written:
        has_twin = [array.storage for array in arrays].count(arrays[n].storage) > 1
        if has_twin or arrays[n].storage.uses != uses[n] or type(mapped[n].item) is not Tracer:
            region.give_up("a write to a mapped array that has another name")
    overwritten = [n for n in written if examples[n].storage.is_overwritten]
    return _Example(region, result, leaves, traced, written, overwritten, outputs)


def _all_at_once(call: functools.partial, mapped: list[_MappedLeaf], size: int, out_axes: Any) -> Any:
    stacks = [ops.move_axis(as_array(leaf.item).read(), leaf.axis or 0, 0) for leaf in mapped]
    samples = [*map(_first_of, stacks)]
    region, result, leaves, traced, written, overwritten, outputs = _trace_example(call, mapped, samples, out_axes)
    graph, captured = region.close(outputs)
    varying = [*stacks, *region.keys(size)]
    is_batched = [False, *[True] * len(varying), *[False] * len(captured)]
    (holds, *values), (_, *flags) = batched(graph, [regions.gate(), *varying, *captured], is_batched, size)
    region.require(holds)
    found, items = zip(values, flags), [leaf.item for leaf in leaves]
    for n in traced:
        items[n] = _stacked(leaves[n], form_of(items[n]).take(found), size, region.source)
    for n, (value, flag) in zip(written, found):
        write = mapped[n].item.write if n in overwritten else mapped[n].item.write_changes
        write(ops.move_axis(for_each_example(value, flag, size), 0, mapped[n].axis or 0))
    return tree.with_leaves(result, items)


def _first_of(stack: Value) -> Value:
    if not stack.shape[0]:
        return ops.full(0, stack.type.with_shape(stack.shape[1:]))
    return ops.reshape(ops.Slice(ops.Section.along(stack.shape, 0, 0, 1))(stack), stack.shape[1:])


def _indexed(array: Tracer, axis: int, contents: Value) -> Any:
    """Return what indexing along `axis` gives: a view, or a scalar."""
    strides = array.element_strides[:axis] + array.element_strides[axis + 1 :]
    return Tracer.holding(contents, strides, np.ndarray if strides else array.dtype.type, array.writable or not strides)


def _stacked(leaf: _MappedLeaf, found: list[tuple[Value, bool]], size: int, source: Source) -> Any:
    """Return a leaf of the result, with its axis of examples.

    `found` has each of the leaf's values, and whether that has an axis of examples.
    """
    form = form_of(leaf.item)
    if leaf.axis is not None:
        return _with_axis(stacked("vmap", [Rows(form, [for_each_example(*pair, size) for pair in found])]), leaf.axis)
    if any(is_batched for _, is_batched in found):
        _reject_unshared(leaf)
    return form.holding([value for value, _ in found], source._replace(operation="the result of `vmap`"))
