"""Decides which of the user's objects are opaque to a trace, and notes what the trace has read of the others."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from tracejit.errors import frames_of
from tracejit.frontend.capture.classes import is_clonable
from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.capture.holders import NamespaceHolder
from tracejit.frontend.capture.modules import Globals
from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.opaque import Opaque, Referent
from tracejit.frontend.core.poison import Poison, is_opaque_poison, refuse_if_poison
from tracejit.frontend.core.trace import Trace, refuse, refuse_opaque
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.library.generators import state_of
from tracejit.frontend.recording.opaque import blame
from tracejit.frontend.recording.opaque.running import OpaqueCall
from tracejit.frontend.recording.opaque.stores import PossibleStores
from tracejit.frontend.recording.opaque.watching import WITH_CONTENTS, Watch, owner_of
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Value
from tracejit.ir.ops.library import no_derivative

_CHANGED = (
    "an opaque call changes `{}`, which this function uses too, and would not see the change. "
    "Have the call return the new value instead, or leave the variable to it alone."
)


def _generator_state(generator: Any) -> bytes:
    return pickle.dumps(state_of(generator))


class OpaqueCapture(Effect):
    """The part of `OpaqueSteps` that capture and the attempts at tracing deal with."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.is_revised = False  # something has turned out to be opaque, so the call is to be traced again
        self.captured: list[Opaque] = []
        self.names: list[str] = []  # by which traced code knows those
        self._read: list[tuple[str, str, bool]] = []  # expression, label, and whether the trace has copied the contents
        self._of_scipy: set[type] = set()  # the classes that traced code has, or has instances of
        # By id, where steps may have put differentiated values. With each array are such a step's flag and mark.
        self._exposed: dict[int, tuple[Value, Value]] = {}
        self._stored: dict[int, str] = {}  # the refusal for each other item
        self._untainted: dict[Value, Value] = {}
        self._raised: BaseException | None = None  # by the latest step

    @property
    def environment(self) -> Environment:
        return self.trace.environment  # type: ignore[return-value]

    @cached_property
    def run(self) -> OpaqueCall:
        """What all the traces and runs of this call share."""
        return OpaqueCall.of(self.trace.guard_function.evaluate("kwargs"))

    @property
    def has_run(self) -> bool:
        """Whether the call has made a step, so that NumPy can no longer run it from the start."""
        return self.trace.options.calls_opaque and bool(self.run.outcomes)

    def claims(self, real: Any) -> bool:
        """Return whether an earlier attempt has found that this function, class or object is to be opaque."""
        if not self.trace.options.calls_opaque:
            return False
        kind = real if issubclass(type(real), type) else type(real)
        if str(kind.__module__).startswith("scipy."):
            self._of_scipy.add(kind)
        if not (unopened := self.run.unopened) or issubclass(kind, BaseException):
            return False
        return kind in unopened or not unopened.isdisjoint(blame.packages_of(real))

    def capture(self, real: Any, expression: str, name: str, label: str) -> Any:
        """Return the copy of something, with an `Opaque` in the place of a poison value."""
        environment, is_class = self.environment, issubclass(type(real), type)
        if label in self.run.changed:
            environment.require_type(name, real)
            copy = Poison(real, _CHANGED.format(label.rpartition(".")[2]), is_opaque=False)
            if not self.run.changed[label]:  # it is still the same object, which a step may be given
                environment.note_origin(real, name, copy)
        elif environment.copy_of(real) is None and id(real) in self._stored:
            copy = Poison(real, self._stored[id(real)], is_opaque=False)
        elif environment.copy_of(real) is None and type(real) is np.ndarray and real.dtype.kind in "MmOSTU":
            environment.require_type(name, real)
            environment.guard_function.require(f"{name}.dtype.kind == {real.dtype.kind!r}")
            copy = self._stand_in(real, name)
        elif environment.copy_of(real) is None and self.claims(real):
            (environment.require_same if is_class else environment.require_type)(name, real)
            copy = self._stand_in(real, name)
        elif is_opaque_poison(copy := environment.capture_plainly(real, name, label)):
            copy = real if is_class and issubclass(real, BaseException) else self._stand_in(real, name)
        if self._exposed and type(copy) is Tracer:
            self._taint_if_exposed(copy, real)
        self.names += [label.rpartition(".")[2]] * (type(copy) is Opaque)
        is_copied = type(copy) not in (Opaque, Poison) and issubclass(type(real), WITH_CONTENTS)
        if is_copied or expression != name:
            self._read.append((expression, label, is_copied))
        return copy

    def _note_stores(self, name: str, stores: PossibleStores, step: tuple[Value, Value], operands: list[tuple]) -> None:
        """Keep the derivative from taking anything for a constant in which a step may have stored a varying value.

        `operands` has the tracer and the real array of each of the step's that had no derivative.
        """
        self._stored |= dict.fromkeys(stores.items, no_derivative(name, "in what it stores"))
        self._exposed |= dict.fromkeys(stores.arrays, step)
        captured = [(x, self.environment.original_of(x)) for x in self.environment.arrays.values()]
        for x, real in [*operands, *captured] if stores.arrays else ():
            self._taint_if_exposed(x, real)

    def _taint_if_exposed(self, x: Tracer, real: Any) -> None:
        """Make an array depend on the mark of a step that may have filled it. Its value stays as it is."""
        storage, step = x.storage, self._exposed.get(id(owner_of(real)))
        if step is not None and is_inexact((value := storage.value).dtype) and value not in self._untainted:
            self.trace.require_no_region("reading what an opaque call may have stored")
            flag, mark = (ops.broadcast(each, value.shape) for each in (step[0], ops.cast(step[1], value.dtype)))
            storage.value, storage.has_plain_writes = ops.where(flag, value, mark), False
            self._untainted[storage.value] = value

    def contents_of(self, storage: Storage) -> Value:
        return self._untainted.get(storage.value, storage.value)

    def _stand_in(self, real: Any, name: str) -> Opaque:
        self.captured.append(stand_in := Opaque(Referent(real, name)))
        return self.environment.remember(real, name, stand_in)

    def class_of(self, real: Any) -> type:
        """Return the class that traced code takes a real object to have."""
        kind = type(real)
        return self.environment.capture_constant(kind) if is_clonable(kind) and not self.claims(kind) else kind

    def watch(self) -> Watch:
        """Return what the trace has read so far."""
        state = self.trace.guard_function.constant(_generator_state)
        others = [f"{state}({name})" for name in self.trace.effect(Draws).generators]
        for holder in self.environment.holders:
            if isinstance(holder, NamespaceHolder):
                others += [f"{key!r} in {holder.name}" for key in holder.absent]
        return Watch(
            f"({''.join(f'{each}, ' for each in [*[read[0] for read in self._read], *others])})",
            (*[label for _, label, _ in self._read], *[None] * len(others)),
            tuple(position for position, (_, _, is_copied) in enumerate(self._read) if is_copied),
        )

    def written_arrays(self) -> list[str]:
        """Return the names of the user's arrays in main memory that traced code has written to."""
        arrays, on_device = self.environment.arrays, self.environment.on_device
        return [name for name, x in arrays.items() if x.storage.written_at and name not in on_device]

    def unseen_changes(self) -> list[str]:
        """Return the arguments of `Reachable.has` for each real object whose copy traced code has changed."""
        environment, found = self.environment, [f"({name},)" for name in self.written_arrays()]
        for holder in [*environment.holders]:
            if (changes := holder.changes()) and type(holder.copy) is Globals:
                found += [f"({holder.name}, {change.objects[0]!r})" for change in changes]
            elif changes:
                found.append(f"({holder.name},)")
        return found

    def start_again(self) -> NoReturn:
        self.is_revised = True
        refuse("this call is to be traced again.")

    def stop_opening(self, culprit: Hashable) -> None:
        """Start again with a package, a class or a rule opaque, unless it is so already."""
        if culprit not in self.run.unopened:
            self.run.unopened.add(culprit)
            self.start_again()

    def require_users_frame(self) -> None:
        """Start again if it is an installed package that wants a step, so that the call into it becomes the step."""
        if package := blame.called_package(blame.library_frames(sys._getframe(), self.trace.first_frame)):
            self.stop_opening(package)

    def blames(self, error: BaseException | None) -> bool:
        """Return whether the attempt has failed in something that the next one will take for opaque."""
        trace, verdict = self.trace, self.trace.verdict
        if self.is_revised or not trace.options.calls_opaque:
            return self.is_revised
        if (error := verdict.refusal or error) is None or error is self._raised or error.__traceback__ is None:
            return False
        if verdict.misjudged or verdict.is_too_long or verdict.is_spoiled or trace.loops.is_revised:
            return False
        frames = blame.library_frames([*frames_of(error)][-1][0], trace.first_frame)
        if package := blame.called_package(frames):
            has_other_ways = trace.sizes.values or trace.loops.blamed or verdict.deferred - trace.options.eager
            is_certain = blame.has_passed(error, refuse_opaque) or not has_other_ways
            suspects: list[set[Any]] = [{package}] * is_certain
        else:
            dense = {kind for kind in self._of_scipy if not kind.__module__.startswith("scipy.sparse")}
            suspects = [{blame.numeric_class(frames)} - {None}]
            suspects += [dense] * bool(verdict.refusal and blame.is_in_scipy(frames))
            is_use = blame.has_passed(error, refuse_opaque) and not blame.has_passed(error, refuse_if_poison)
            suspects += [self._of_scipy] * is_use
        culprits = next((each for each in suspects if not each <= self.run.unopened), set())
        self.run.unopened |= culprits
        return bool(culprits)
