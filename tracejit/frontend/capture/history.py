"""What a function's earlier traces found, which lets later ones depend on less."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tracejit.errors import Source
from tracejit.frontend.capture.logs import outline_of
from tracejit.frontend.core.hot_loops import LoopChoices
from tracejit.frontend.core.lengths import LengthHistory


@dataclass
class History:
    """What earlier traces of a function have found out, by label.

    An integer that has changed is traced as a `Number`, so a step counter does not cost a trace for each value.
    An extent that has changed is traced as a symbol.
    A container whose outline has changed is taken for a log, until it is seen to be read whole.
    """

    integers: dict[str, int | None] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # the latest, and what `changes_of` gave
    presumed: dict[str, int] = field(default_factory=dict)  # what stands for `changes_of` a length that has had none
    traces: int = 0
    failures_with_sizes: int = 0  # the latest traces in a row that succeeded only with constant sizes
    read_lists: set[str] = field(default_factory=set)
    lengths: LengthHistory = field(default_factory=LengthHistory)
    loops: LoopChoices = field(default_factory=LoopChoices)
    eager_lines: frozenset[Source] = frozenset()  # see `Trace`

    def has_changed(self, number: int, label: str) -> bool:
        if self.integers.setdefault(label, number) != number:
            self.integers[label] = None
        return self.integers[label] is None

    def changes_of(self, size: int, key: str) -> int | None:
        """Return a digest of how and when a size has changed, or None if it never has.

        Two sizes that have ever been seen to differ have different digests for good.
        """
        latest, changes = self.sizes.setdefault(key, (size, None))
        if latest != size:
            self.sizes[key] = size, (changes := hash((changes or 0, latest, size, self.traces)))
        return changes

    def is_log(self, container: Any, label: str) -> bool:
        return label not in self.read_lists and self.has_changed(outline_of(container), f"length of {label}")

    def presume_varying(self, *labels: str) -> None:
        """Make the lengths of these vectors one symbol from their first trace on."""
        self.presumed.update(dict.fromkeys(labels, hash(labels)))

    def presume_log(self, label: str) -> None:
        self.integers[f"length of {label}"] = None
