"""Double buffering for an update that reads what it overwrites, as a stencil does.

Such an update fills other memory, and copies the rest of the array there. The memory that it leaves still holds that
rest, so the next update can go back to it and copy only what has changed since.
"""

from __future__ import annotations

from typing import NamedTuple

from tracejit.ir.ops import Section
from tracejit.ir.plan import View
from tracejit.passes.schedule import views


class Spare(NamedTuple):
    """Memory that nothing needs, and that holds an array's elements everywhere but in the `stale` sections."""

    view: View
    stale: tuple[Section, ...]

    def after(self, section: Section) -> Spare | None:
        """Return the spare once `section` of the array has changed, or None if it no longer saves any copies."""
        stale = self.stale if section in self.stale else (*self.stale, section)
        return Spare(self.view, stale) if len(stale) <= 2 * len(self.view.shape) else None


def next_memory(spare: Spare | None, fresh: View, filled: Section | None) -> tuple[View, list[Section]]:
    """Return the memory for an array's next contents, and the sections to copy there besides the one to be `filled`."""
    if filled is None:
        return fresh, [Section.box([0] * len(fresh.shape), fresh.shape)]
    if spare is not None and filled in spare.stale:
        return spare.view, [section for section in spare.stale if section != filled]
    return fresh, views.border(filled, fresh.shape)
