"""The places that a loop or branch may assign: variables, attributes, and the items of lists and dicts.

A block is traced on the user's own copies of these. Each is put back as it was when the block ends, and the construct
then gives it the value that comes out of the graph.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tracejit.errors import Source, TraceError
from tracejit.frontend.core.regions import Region
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.library.known import is_users_class

UNBOUND: Any = object()


@dataclass(frozen=True)
class Place:
    """A cell, an attribute or an item. Two are equal if they have the very same owner and an equal key."""

    owner: Any = field(compare=False)
    key: Any
    is_item: bool = False
    name: str = field(default="", compare=False)
    # Whether it may be left unbound: None if not, and otherwise whether a later read has to check for that.
    is_checked: bool | None = field(default=None, compare=False)
    identity: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", id(self.owner))

    def get(self) -> Any:
        try:
            return self.owner[self.key] if self.is_item else object.__getattribute__(self.owner, self.key)
        except (AttributeError, LookupError, ValueError):  # an empty cell raises the last
            return UNBOUND

    def set(self, value: Any) -> None:
        if value is not UNBOUND and self.is_item:
            self.owner[self.key] = value
        elif value is not UNBOUND:
            object.__setattr__(self.owner, self.key, value)
        else:
            with contextlib.suppress(AttributeError, LookupError):
                self.owner.__delitem__(self.key) if self.is_item else object.__delattr__(self.owner, self.key)


def cells_of(closure: Callable[[], Any], is_checked: bool = False) -> list[Place]:
    """Return the variables that a lambda mentions."""
    pairs = zip(closure.__closure__ or (), closure.__code__.co_freevars)
    names = {".result": "the result"}
    return [Place(cell, "cell_contents", False, names.get(name, f"`{name}`"), is_checked) for cell, name in pairs]


class Assigned:
    """The variables that a construct assigns, as three lambdas that mention them.

    Those of `sure` are live after it, and bound wherever they are read. Those of `unsure` are live too.
    """

    def __init__(self, sure: Callable[[], Any], unsure: Callable[[], Any], dead: Callable[[], Any]) -> None:
        self._sure, self._unsure, self._dead = sure, unsure, dead

    def live(self) -> list[Place]:
        return cells_of(self._sure) + cells_of(self._unsure, is_checked=True)

    def dead(self) -> list[Place]:
        return cells_of(self._dead)


class Block:
    """One run of a loop's body or of a branch's side, as a region.

    `before` has what each assigned place held when it began, and `after` what each held when it ended.
    """

    def __init__(self, name: str, loop: Source) -> None:
        self._trace = current_trace()
        self._trace.builder.source = loop
        self.region, self.is_branch = Region(name, advice=""), name == "if"
        self.region.title = "a rolled loop"
        self.before: dict[Place, Any] = {}
        self.after: dict[Place, Any] = {}
        self.lists: list[tuple[Hashable, list[Any], int]] = []  # the real ones from before it, with sites and lengths
        self.draws: Any = None  # the `DrawsAhead` of a loop's body
        self._reached: Callable[[Any], bool] = lambda _: False

    def watch(self, places: Iterable[Place]) -> None:
        """Begin the user's code. It may assign `places`, and whatever it assigns through the hooks."""
        self.before = {place: place.get() for place in places}
        loops, snapshot = self._trace.loops, self.region.watch(_visible())
        made = [(loops.sites[id(items)], items) for items in snapshot.lists if id(items) in loops.sites]
        self.lists = [(site, items, len(items)) for site, items in (*made, *loops.captured_lists.items())]
        self._reached = snapshot.reaches

    def note(self, place: Place) -> None:
        if place not in self.before and self._reached(place.owner):
            self.before[place] = place.get()

    def require_new(self, containers: list[Any]) -> None:
        """Give up unless these lists and dicts were made in the block, so that copies can take their place."""
        if any(map(self._reached, containers)) or len({*map(id, containers)}) < len(containers):
            self.region.give_up("choosing among lists or dicts")

    def require_pure_derivative(self) -> None:
        """Give up if it has drawn numbers and is being differentiated, since a derivative may run it again."""
        if self._trace.tapes and self._trace.effect(Draws).storage in self.region.written:
            self.region.give_up("under a derivative, a random draw that is not the same in every iteration")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the block. A driver that is closed in it has met an exception, which the loop is blamed for."""
        trace, loops = self._trace, self._trace.loops
        self.region.__enter__()
        loops.scopes.append(self)
        try:
            yield
            self.restore()
            if trace.verdict.refusal is not None:  # which the user's code has swallowed
                raise trace.verdict.refusal
            while self.lists:
                site, items, length = self.lists.pop()
                if len(items) != length:
                    refuse(f"{loops.buffer(site)}.", self.region.source)
            self.region.__exit__(None, None, None)
        except BaseException:
            self.region.abandon()
            loops.blame(self.region.source)
            if trace.verdict.refusal is None:
                loops.has_raised = True
                trace.verdict.refusal = TraceError(
                    "its body raises an exception when it is traced for all iterations at once.", self.region.source
                )
            raise
        finally:
            loops.scopes.remove(self)

    def restore(self) -> None:
        """End the user's code: fill `after`, and put the places back. It does nothing the second time."""
        if not self.after:
            self.after = {place: place.get() for place in self.before}
            for place, value in reversed(self.before.items()):
                place.set(value)


def _visible() -> list[Any]:
    """Return the values of the variables of the innermost function of the user's."""
    frame: Any = sys._getframe(1)
    while type(frame.f_globals) is dict:
        frame = frame.f_back
    variables = frame.f_locals
    values = [value for name, value in variables.items() if name != ".0"]  # which only its comprehension can advance
    if type(variables) is dict:  # before Python 3.13 it is a copy, which would keep them alive
        variables.clear()
    return values


def note(place: Place) -> None:
    """Tell the open blocks that a place is about to be assigned."""
    for block in current_trace().loops.scopes:
        block.note(place)


def note_attribute(owner: Any, name: str) -> None:
    """Note an assignment to a plain attribute. Any other is left to be found as a change to a Python object."""
    kind = type(owner)
    if not (kind is types.SimpleNamespace or (is_users_class(kind) and kind.__setattr__ is object.__setattr__)):
        return
    current_trace().environment.load_attribute(owner, name)
    inherited = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), UNBOUND)
    is_own = not hasattr(type(inherited), "__set__") and name in (Place(owner, "__dict__").get() or ())
    if inherited is UNBOUND or type(inherited) is types.MemberDescriptorType or is_own:
        note(Place(owner, name, name=f"`.{name}`"))
