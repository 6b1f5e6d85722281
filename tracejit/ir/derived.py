"""Tells a derivative's nodes from those that it was taken of, whose sources they share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tracejit.errors import Source


class DerivedSource(Source):
    """Of a node in a derivative. It is equal to the source of the operation itself."""

    original: Source


# By the id of the original, which each holds so that the id is not reused.
_marked: ContextVar[dict[int, DerivedSource] | None] = ContextVar("marked", default=None)


@contextmanager
def marking_derivatives() -> Iterator[None]:
    """For reports and debugging. Marks cost time, and do not change the program."""
    token = _marked.set({})
    try:
        yield
    finally:
        _marked.reset(token)


def derived(source: Source) -> Source:
    """The source for the derivative of a node that has `source`."""
    if (marked := _marked.get()) is None or type(source) is DerivedSource:
        return source
    if id(source) not in marked:
        marked[id(source)] = DerivedSource(*source)
        marked[id(source)].original = source
    return marked[id(source)]


def unmarked(source: Source) -> Source:
    """The very object that there would be without marks. Loops are found by counting those."""
    return getattr(source, "original", source)
