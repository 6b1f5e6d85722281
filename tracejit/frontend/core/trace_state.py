"""The parts of a trace's state: what it was told, what it has tested, and what it has found out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracejit.errors import Source, TraceError
from tracejit.frontend.core.paths import Guard, Path
from tracejit.ir import ops
from tracejit.ir.evaluator import LoopRunner
from tracejit.ir.graph import INT64, Value

both = ops.Map("bitwise_and")
_SUM, _COUNTED, _WHERE = ops.Map("add"), ops.Cast(INT64), ops.Map("where")


class TraceOptions(NamedTuple):
    """How one call is to be traced."""

    is_called: bool = False  # the user has called the function, rather than asked about it
    asks_for_gpu: bool = False  # the function runs there even if none of its arrays is there
    single_use: bool = False  # the trace serves only this call, so it has no guards on values, and checks raise at once
    calls_opaque: bool = False  # Python cannot run a part of the call, so an opaque call is a step of the program
    is_piece: bool = False  # it lies between graph breaks, where another library's array is that library's business
    home: str = ""  # the function's file. Its own package is the user's code, even if it is installed
    fixes_sizes: bool = False  # every size is a constant, even one that has changed
    forced: Path = ()  # outcomes that compiled code saw at the first guards, which overrule NumPy's rounding
    joined: frozenset[str] = frozenset()  # the labels of arrays that overlap, which are traced as views of their bases
    run_loop: LoopRunner | None = None  # compiles a loop whose results are needed while tracing
    eager: frozenset[Source] = frozenset()  # lines where integers and choices are guarded and regions run as Python


@dataclass
class Tests:
    """The guards on values and the checks for errors that the program makes, in order.

    Tests are ordinary values, and arguments are written only if all have held. They are counted rather than numbered,
    so that every iteration of a loop makes the same nodes.
    """

    sites: list[Guard | None] = field(default_factory=list)  # None for a check
    refusals: dict[int, TraceError] = field(default_factory=dict)  # of the checks whose failure is no error in NumPy
    path: list[int | None] = field(default_factory=list)  # the outcome of each guard
    was_overruled: bool = False  # a forced outcome was not the one that NumPy computes
    holds: Value | None = None  # whether every test has held
    passed: Value | None = None  # how many held before the first that failed
    culprit: Value | None = None  # the integer that the first failing guard saw

    def add(self, guard: Guard | None, holds: Value, culprit: Value | None) -> None:
        self.sites.append(guard)
        if culprit is not None and self.holds is not None and self.culprit is not None:
            self.culprit = _WHERE(self.holds, culprit, self.culprit)
        elif culprit is not None:
            self.culprit = culprit
        self.holds = holds if self.holds is None else both(self.holds, holds)
        self.passed = _COUNTED(self.holds) if self.passed is None else _SUM(self.passed, _COUNTED(self.holds))


@dataclass
class Verdict:
    """What has gone wrong in a trace. It is kept here, so that no `except` in the user's code can hide it."""

    refusal: TraceError | None = None
    late_refusal: TraceError | None = None  # stands unless the function raises an error of its own
    swallowed: int = 0  # how many more there have been since
    unavoidable: list[TraceError] = field(default_factory=list)  # the refusals that any other attempt would meet too
    data_error: Exception | None = None  # what a check has raised
    usage_error: Exception | None = None  # a breach of tracejit's rules, which plain Python might not notice
    is_spoiled: bool = False  # the trace has run past a failed check
    is_too_long: bool = False
    has_raised: bool = False  # an operation has, even if the user's code went on
    is_left_to_numpy: bool = False  # for this call, but not for later ones
    deferred: set[Source] = field(default_factory=set)  # the lines that could be made eager
    misjudged: set[Source] = field(default_factory=set)  # the lines that have to be


@dataclass
class IdentityUses:
    """What traced code compares with `is`. A stand-in does not have its original's identity."""

    compared: set[str] = field(default_factory=set)  # the names on the right of an `is`
    identified_booleans: set[type] = field(default_factory=set)  # the kinds that `is` is asked of, so must be real
    traced_booleans: set[type] = field(default_factory=set)  # the kinds that have been given a stand-in

    @property
    def has_hidden_booleans(self) -> bool:
        """Whether `is` may have been asked of a boolean's stand-in."""
        return not self.identified_booleans.isdisjoint(self.traced_booleans)
