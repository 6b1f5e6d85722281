"""Works out the graph's outputs from the arrays and scalars that traced code returned or stored.

An array that shares memory in NumPy, with an argument or with another result, is no output itself. The guard function
makes it as a view, once the program has run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.core import strides
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Origin, Storage, Tracer
from tracejit.frontend.core.views import BasicView, ViewStep
from tracejit.frontend.records import Records, field_at, fields_of
from tracejit.ir import ops
from tracejit.ir.graph import Shape, Value
from tracejit.ir.index import dense_strides, overlaps_itself
from tracejit.ir.sizes import Size
from tracejit.ir.specialize import sizes_in, specialized


def array_results(
    environment: Environment, results: dict[str, Tracer | Records], existing: dict[Storage, str]
) -> tuple[dict[str, tuple[Value, Shape]], list[str]]:
    """Return the graph's results by name, and the lines that make the tracers' counterparts from them.

    The memory of the `existing` storages is there already, under these expressions.
    """
    tracers = {name: x for name, x in results.items() if type(x) is Tracer}
    arrays = _ResultArrays(environment, list(tracers.values()), existing)
    for name, x in results.items():
        if type(x) is Records:
            arrays.assemble(name, x)
    for name, tracer in tracers.items():
        arrays.define(name, tracer)
    return arrays.outputs, arrays.lines


class _ResultArrays:
    def __init__(self, environment: Environment, tracers: Sequence[Tracer], existing: dict[Storage, str]) -> None:
        self._guard_function, self._on_device = environment.guard_function, environment.has_device_arrays
        self.outputs: dict[str, tuple[Value, Shape]] = {}
        self.lines: list[str] = []
        self._arguments = {tracer.storage.identity: (name, tracer) for name, tracer in environment.arrays.items()}
        self._wholes = {storage.identity: expression for storage, expression in existing.items()}
        self._wholes |= {identity: name for identity, (name, _) in self._arguments.items()}
        self._users = Counter([*self._wholes, *[tracer.storage.identity for tracer in tracers]])
        self._remade: dict[Any, str] = {}  # the results of each library call that the guard function repeats

    def assemble(self, name: str, records: Records) -> None:
        """Bind `name` to a new record array. Results that show one of its fields become views of it."""
        constant = self._guard_function.constant
        blank = f"{constant(np.zeros)}({records.outline.shape}, {constant(records.dtype)})"
        self.lines.append(
            f"{name} = {blank}" + ("" if records.kind is np.ndarray else f".view({constant(records.kind)})")
        )
        for path in fields_of(records.dtype):
            if type(field := records.field(path)) is Tracer:
                whole = self._wholes[field.storage.identity] = f"{constant(field_at)}({name}, {path!r})"
                self._users[field.storage.identity] += 1
                self.lines.append(f"{whole}[...] = {self._output(field.read(), dense_strides(field.shape))}")

    def define(self, name: str, tracer: Tracer) -> None:
        """Bind `name` to the real counterpart of `tracer`."""
        storage, is_array = tracer.storage, tracer.python_type is np.ndarray
        is_shared = self._users[storage.identity] > 1 or self._is_linked(storage)
        if is_array and (is_shared or (tracer.writable and overlaps_itself(tracer.shape, tracer.element_strides))):
            self.lines.append(f"{name} = {self._view(tracer, remakes=self._is_linked(storage))}")
            return
        self.outputs[name] = tracer.read(), strides.compact(tracer.shape, tracer.element_strides)
        if tracer.python_type in (float, bool, int, complex):
            self.lines.append(f"{name} = {name}.item()")
        elif not is_array and not self._on_device:  # a device array serves as a scalar too
            self.lines.append(f"{name} = {name}[()]")
        elif is_array and not tracer.writable:
            self.lines.append(f"{name}.flags.writeable = False")

    def _is_linked(self, storage: Storage) -> bool:
        """Return whether a library call has made it share memory with an argument or with another result."""
        others = [reference() for reference in storage.untracked_views]
        return any(type(other) is Storage and self._users[other.identity] for other in others)

    def _view(self, tracer: Tracer, remakes: bool) -> str:
        """Return an expression for the tracer as a view of its storage."""
        whole = self._whole(tracer.storage, remakes)
        if tracer.storage.identity in self._arguments and not self._arguments[tracer.storage.identity][1].writable:
            self._guard_function.require(f"not {whole}.flags.writeable", "{} becomes writable")
        return spelled_view(tracer, whole, lambda x: self._output(x, ()), lambda size: size.source, self._on_device)

    def _output(self, value: Value, element_strides: Shape) -> str:
        self.outputs[name := self._guard_function.fresh()] = value, strides.compact(value.shape, element_strides)
        return name

    def _whole(self, storage: Storage, remakes: bool) -> str:
        """Return the name of the array that a storage stands for."""
        if storage.identity not in self._wholes:
            if remakes and storage.origin is not None:
                self._wholes[storage.identity] = f"{self._results_of(storage.origin)}[{storage.origin.number}]"
            else:
                self._wholes[storage.identity] = self._output(storage.value, storage.strides)
        return self._wholes[storage.identity]

    def _results_of(self, origin: Origin) -> str:
        """Repeat the call on the real arrays. Nothing can have written to those that its results show."""
        if origin.repeat is None or (self._on_device and origin.name != "view"):
            refuse(
                f"{origin.subject} shares memory with an argument or another result, so it cannot be "
                "returned or stored. Use a copy of it.",
                origin.source,
            )
        if origin.repeat not in self._remade:
            operands = [
                self._output(x, dense_strides(x.shape)) if isinstance(x, Value) else self._view(x, remakes=True)
                for x in origin.operands
            ]
            call = [self._guard_function.constant(origin.repeat), *operands]
            call = [self._guard_function.constant(_repeat_on_device), *call] if self._on_device else call
            self._remade[origin.repeat] = name = self._guard_function.fresh()
            self.lines.append(f"{name} = {call[0]}({', '.join(call[1:])})")
        return self._remade[origin.repeat]


def spelled_view(
    tracer: Tracer, whole: str, position: Callable[[Value], str], size: Callable[[Size], str], on_device: bool = False
) -> str:
    """Return an expression for a tracer as a view of `whole`. The two functions spell the integers that it needs."""
    constant, views = current_trace().guard_function.constant, [_without_values(view) for view in tracer.views]
    computed = [x for view in tracer.views if isinstance(view, BasicView) for _, x in view.computed]
    positions, spelled = "".join(f", {position(x)}" for x in computed), constant(views)
    if sizes := sizes_in(views):
        spelled = f"{constant(_with_values)}({spelled}, {{{', '.join(f'{n.text!r}: {size(n)}' for n in sizes)}}})"
    return f"{constant(_replay_on_device if on_device else _replay)}({whole}, {spelled}, {tracer.writable}{positions})"


def _without_values(view: ViewStep) -> Any:
    """Return a view that holds no graph values.

    A cached guard function must not keep the graph alive, so each computed position is replaced by a blank.
    """
    if not isinstance(view, BasicView):
        return view
    return view._replace(computed=tuple((axis, Value(position.type)) for axis, position in view.computed))


def _with_values(views: list[Any], values: dict[str, int]) -> list[Any]:
    return specialized(views, lambda size: values[size.text])


def _replay(array: np.ndarray, views: Sequence[Any], is_writable: bool, *positions: Any) -> np.ndarray:
    remaining = iter(positions)
    for view in views:
        if type(view) is BasicView and view.computed:
            array = view.at([int(next(remaining)) for _ in view.computed]).evaluate(array)
        elif type(view) is ops.Window or type(view) is ops.Broadcast:  # which `as_strided` leaves writable
            repeated = view.evaluate(array)
            array = as_strided(array, repeated.shape, repeated.strides)
        else:
            array = view.evaluate(array)
    if not is_writable:
        array = array.view()
        array.flags.writeable = False
    return array


def _replay_on_device(array: Any, views: Sequence[Any], is_writable: bool, *positions: Any) -> Any:
    """Make views of an array, on whichever device it lies.

    Some of the arguments of a call on the GPU may be NumPy's.
    """
    if isinstance(array, np.ndarray):
        return _replay(array, views, is_writable, *positions)
    return array.view_at(_replay(array.address_map(), views, is_writable, *positions))


def _repeat_on_device(repeat: Any, array: Any) -> list[Any]:
    return repeat(array) if isinstance(array, np.ndarray) else [*map(array.view_at, repeat(array.address_map()))]
