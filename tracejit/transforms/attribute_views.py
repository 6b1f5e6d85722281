"""The check that a differentiated function reads no leaf through a view that its container keeps as an attribute.

After `self.decoder = self.encoder.T` the attribute follows the field's memory, but is no leaf, so its part of the
derivative would be lost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracejit import foreign, tree
from tracejit.frontend.core.overlap import overlapping
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer


@contextmanager
def refusing_attribute_views(copies: Any, originals: Sequence[Any]) -> Iterator[None]:
    """Enclose a function that is given `copies`, whose leaves stand for `originals`. Unread views are harmless."""
    found = list(_attribute_arrays(copies, {id(leaf) for leaf in tree.leaves(copies)}))
    uses = [array.storage.uses for _, array in found]
    yield
    read = [(name, array) for (name, array), count in zip(found, uses) if array.storage.uses != count]
    if read and (views := _views([array for _, array in read], [x for x in originals if type(x) is Tracer])):
        names = " or ".join(sorted({repr(read[n][0]) for n in views}))  # views made in the trace share one count
        refuse(
            f"the attribute {names} shares memory with an array that is being differentiated, so a "
            "part of the derivative would be lost. Take the view inside the function, or make it a property."
        )


def _attribute_arrays(node: Any, seen: set[int]) -> Iterator[tuple[str, Tracer]]:
    """Yield each array that is not in `seen` and that a container of the tree has in an attribute, with its name."""
    if (branches := tree.branches(node)) is not None:
        for child in branches.values():
            yield from _attribute_arrays(child, seen)
        for name, item in getattr(node, "__dict__", {}).items():
            yield from ((name, array) for array in _arrays_in(item, seen))


def _arrays_in(item: Any, seen: set[int]) -> Iterator[Tracer]:
    if id(item) not in seen:
        seen.add(id(item))
        if type(item) is Tracer and item.selection is None:
            yield item
        elif type(item) in (tuple, list, dict):
            for part in item.values() if type(item) is dict else item:
                yield from _arrays_in(part, seen)


def _views(arrays: list[Tracer], leaves: list[Tracer]) -> set[int]:
    """Return the positions of the arrays that share memory with a leaf. For the caller's arrays, guard the answer."""
    trace, storages = current_trace(), {leaf.storage for leaf in leaves}
    if traced := {n for n, array in enumerate(arrays) if array.storage in storages}:
        return traced
    positions = [n for n, array in enumerate(arrays) if trace.environment.original_of(array) is not array]
    given = [leaf for leaf in leaves if trace.environment.original_of(leaf) is not leaf]
    real, expression = trace.environment.counterpart((tuple(arrays[n] for n in positions), tuple(given)))
    sharing = functools.partial(_sharing, trace.environment.device_view)
    found = sharing(*real)
    same = f"{trace.guard_function.constant(sharing)}(*{expression}) == {found}"
    trace.guard_function.require(same, "which of its attributes are views changes")
    return {positions[n] for n in found}


def _sharing(device_view: Callable[[Any], Any], arrays: Sequence[Any], leaves: Sequence[Any]) -> list[int]:
    """Return the positions of the real arrays that overlap one of the real leaves."""
    views = [foreign.as_numpy(x) if (view := device_view(x)) is None else view for x in (*arrays, *leaves)]
    return sorted(n for n in overlapping(dict(enumerate(views)), range(len(arrays), len(views))) if n < len(arrays))
