"""Tells a derivative's nodes from those that it was taken of, whose sources they share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tracejit.errors import Source


class DerivedSource(Source):
    """The source of a node in a derivative. It is equal to the source of the operation itself."""


_is_marking: ContextVar[bool] = ContextVar("is_marking", default=False)


@contextmanager
def marking_derivatives() -> Iterator[None]:
    """Mark the nodes of derivatives within the block, for reports and debugging.

    Marks cost time, and do not change the program.
    """
    token = _is_marking.set(True)
    try:
        yield
    finally:
        _is_marking.reset(token)


def derived(source: Source) -> Source:
    """Return the source for the derivative of a node that has `source`."""
    return DerivedSource(*source) if _is_marking.get() else source
