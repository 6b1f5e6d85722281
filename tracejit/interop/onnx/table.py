"""The table in which a module files its ONNX operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tracejit.interop.operators.values import Operator

SomeOnnxOperator = TypeVar("SomeOnnxOperator", bound=Operator)


class OnnxTable(dict[str, dict[int, Operator]]):
    """Functions by their operator's name, and by the first opset that each serves.

    A function takes the node's inputs in order, with None for an absent one, and its attributes by name. So an
    attribute that later became an input needs no second form. One with a parameter `outputs` is told their number.
    """

    def __call__(self, *names: str, since: int = 1) -> Callable[[SomeOnnxOperator], SomeOnnxOperator]:
        def register(function: SomeOnnxOperator) -> SomeOnnxOperator:
            for name in names:
                self.setdefault(name, {})[since] = function
            return function

        return register
