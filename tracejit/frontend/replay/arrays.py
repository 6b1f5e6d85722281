"""Works out the graph's outputs from the arrays and scalars that traced code returned or stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.frontend import strides
from tracejit.frontend.capture.world import World
from tracejit.frontend.tracer import Tracer
from tracejit.frontend.views import View, is_computed
from tracejit.ir.graph import Shape, Value


def _replay(array: np.ndarray, views: Sequence[Any]) -> np.ndarray:
    for view in views:
        array = view.evaluate(array)
    return array


def array_results(world: World, tracers: dict[str, Tracer]) -> tuple[dict[str, tuple[Value, Shape]], list[str]]:
    """The graph's results by name, and the lines that make the tracers' counterparts from them.

    Arrays that share memory in NumPy, with an argument or with each other, are rebuilt as views.
    """
    script, outputs, lines = world.script, {}, []
    on_device = world.has_device_arrays  # device arrays have no views, and serve as scalars too
    bases = {tracer.storage: name for name, tracer in world.arrays.items()}
    users = Counter(tracer.storage for tracer in tracers.values())
    for name, tracer in tracers.items():
        storage = tracer.storage
        views: Sequence[View] = tracer.views
        replayable = not on_device and not any(map(is_computed, views))
        if (storage in bases or users[storage] > 1) and replayable:
            if storage not in bases:
                bases[storage] = script.fresh()
                outputs[bases[storage]] = storage.value, strides.compact(storage.value.shape, storage.strides)
            lines.append(f"{name} = {script.constant(_replay)}({bases[storage]}, {script.constant(views)})")
        else:
            outputs[name] = tracer.read(), strides.compact(tracer.shape, tracer.element_strides)
        if tracer.python_type in (float, bool, int, complex):
            lines.append(f"{name} = {name}.item()")
        elif tracer.python_type is not np.ndarray and not on_device:
            lines.append(f"{name} = {name}[()]")
    return outputs, lines
