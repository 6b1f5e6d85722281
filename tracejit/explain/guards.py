"""What a call must have in common with the traced one for the program to serve it."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from tracejit.explain.words import Line, Names, line_of, listed
from tracejit.frontend.core.guard_function import FIXED_PART_CHANGES, LAYOUT_CHANGES, VALUE_CHANGES
from tracejit.frontend.recording.finishing import Recording
from tracejit.ir.stages import all_symbols

_LISTED = (LAYOUT_CHANGES, VALUE_CHANGES, FIXED_PART_CHANGES)


class Branch(NamedTuple):
    """A line that needed a value from an array to decide how to go on."""

    line: Line
    outcome: str  # completes "The program holds while"


class Guards(NamedTuple):
    branches: list[Branch]
    changes: list[str]  # each completes "It is traced again if"
    retraced: str | None  # completes "It was last traced again because"


def find_guards(recording: Recording, names: Names, retraced: str | None) -> Guards:
    return Guards(_branches(recording), _changes(recording, names), retraced and names.within(retraced))


def describe_symbols(recording: Recording, names: Names) -> tuple[str, ...]:
    """Return the sentence that says which sizes are symbolic, if any are."""
    symbols, labels = all_symbols(recording.boundary) if recording.boundary else {}, recording.guard_function.labels
    given, found = recording.boundary.symbols if recording.boundary else {}, []
    for name, value in symbols.items():
        label = labels.get(name, "")
        found.append(f"{name} = {value:,}" + f" is {names.quoted(label) if name in given else label}" * bool(label))
    return (f"These sizes are symbolic, and the figures are for this call: {listed(found)}.",) if found else ()


def _branches(recording: Recording) -> list[Branch]:
    outcomes: dict[tuple, Counter[str]] = defaultdict(Counter)
    sources = {}
    for guard in filter(None, recording.tests):
        seen = recording.path[guard.number]
        if guard.pins_size:
            outcomes[guard.source[:2]]["the size from the data that this line needs stays the same"] = 1
        elif seen is None and not guard.is_boolean:  # it is a symbolic size
            continue
        elif seen is None:
            outcomes[guard.source[:2]][f"`{guard.source.operation}` comes out as it does now"] = 1
        else:
            outcome = f"the test is {str(bool(seen)).lower()}" if guard.is_boolean else f"the value is {seen}"
            outcomes[guard.source[:2]][outcome] += 1
        sources[guard.source[:2]] = guard.source
    return [Branch(line_of(sources[place]), _spelled(counts)) for place, counts in outcomes.items()]


def _spelled(outcomes: Counter[str]) -> str:
    return listed([outcome + f" ({count:,} times)" * (count > 1) for outcome, count in outcomes.items()], 4)


def _changes(recording: Recording, names: Names) -> list[str]:
    """Guards on the identity of functions and modules, and on the structure of containers, go without saying."""
    subjects: dict[str, dict[str, bool]] = defaultdict(dict)  # whether each is an argument, which goes first
    for reason, label in recording.guard_function.conditions():
        if label and not _is_ours(label) and (reason in _LISTED or " at " in reason):
            subjects[reason][names.quoted(label)] = label.startswith("argument ")
    changes = [
        reason.replace("{}", listed(sorted(found, key=lambda name: not found[name]), last="or"), 1)
        for reason, found in subjects.items()
    ]
    return changes + ["a frozen array is replaced by another"] * bool(recording.frozen)


def _is_ours(label: str) -> bool:
    """Return whether a label names something of tracejit's, not of the user's.

    The options that a transform has bound, and defaults, which nobody changes.
    """
    return label.startswith(("function.args", "function.keywords", "tracejit.")) or "defaults__" in label
