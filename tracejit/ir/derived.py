"""Tells a derivative's nodes from those that it was taken of, whose sources they share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tracejit.errors import Source


class DerivedSource(Source):
    """Of a node in a derivative. It is equal to the source of the operation itself."""

    __slots__ = ()


# By the id of the original, which is held so that its id is not reused.
_marked: ContextVar[dict[int, tuple[Source, DerivedSource]] | None] = ContextVar("marked", default=None)


@contextmanager
def marking_derivatives() -> Iterator[None]:
    """Only for debugging: loops are found by counting source objects, and marks add to those."""
    token = _marked.set({})
    try:
        yield
    finally:
        _marked.reset(token)


def derived(source: Source) -> Source:
    """The source for the derivative of a node that has `source`."""
    if (marked := _marked.get()) is None:
        return source
    return marked.setdefault(id(source), (source, DerivedSource(*source)))[1]
