"""Inputs whose strides are no multiple of their item size, as those of a packed record's fields are.

Kernels address whole elements, so the program is given a dense copy, and what it writes there is stored back.
"""

from __future__ import annotations

import numpy as np

from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.trace import Trace
from tracejit.ir.graph import Graph


def _store_changes(array: np.ndarray, copy: np.ndarray, before: np.ndarray) -> None:
    """Store the elements whose bits have changed, since other threads may be at work on the rest."""
    bits = f"V{array.itemsize}" if array.itemsize > 8 else f"u{array.itemsize}"
    np.copyto(array, copy, where=copy.view(bits) != before.view(bits))


class PackedFields(Effect):
    """The copies of such inputs. While the program runs, each is in its original's variable of the guard function."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.names: list[str] = []
        self._before: list[str] = []
        self._after: list[str] = []

    def rewrite(self, graph: Graph) -> Graph:
        trace, guard_function = self.trace, self.trace.guard_function
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)} if self.names else ()
        for name in self.names:
            storage, original = trace.environment.arrays[name].storage, guard_function.fresh()
            if trace.inputs[name][0] not in used and storage.written_at is None:
                continue
            self._before.append(f"{original}, {name} = {name}, {name}.copy()")
            if storage.is_overwritten:
                self._after.append(f"{original}[...] = {name}")
            elif storage.written_at is not None:
                self._before.append(f"{(before := guard_function.fresh())} = {name}.copy()")
                self._after.append(f"{guard_function.constant(_store_changes)}({original}, {name}, {before})")
            self._after.append(f"{name} = {original}")
        return graph

    def prologue(self) -> list[str]:
        return self._before

    def epilogue(self) -> list[str]:
        return self._after
