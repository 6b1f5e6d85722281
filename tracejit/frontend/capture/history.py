"""What a function's earlier traces found, which lets later ones depend on less."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tracejit.errors import Source
from tracejit.frontend.capture.logs import outline_of


@dataclass
class History:
    """What earlier traces of a function have found out, by label.

    An integer that has changed is traced as a `Number`, so a step counter does not cost a trace for each value.
    A container whose outline has changed is taken for a log, until it is seen to be read whole.
    """

    integers: dict[str, int | None] = field(default_factory=dict)
    read_lists: set[str] = field(default_factory=set)
    eager_lines: frozenset[Source] = frozenset()  # see `Trace`

    def has_changed(self, number: int, label: str) -> bool:
        if self.integers.setdefault(label, number) != number:
            self.integers[label] = None
        return self.integers[label] is None

    def is_log(self, container: Any, label: str) -> bool:
        return label not in self.read_lists and self.has_changed(outline_of(container), f"length of {label}")

    def presume_log(self, label: str) -> None:
        self.integers[f"length of {label}"] = None
