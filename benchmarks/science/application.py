"""One program with its inputs and sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Application(NamedTuple):
    function: Callable[..., Any]
    make: Callable[..., tuple[Any, ...]]  # of the sizes; every call gives equal, new arguments
    sizes: tuple[int, ...]
    small_sizes: tuple[int, ...]
    # The largest error allowed in each array, as a share of the largest magnitude in NumPy's.
    tolerance: float = 1e-10

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    def arguments(self, small: bool = False) -> tuple[Any, ...]:
        return self.make(*(self.small_sizes if small else self.sizes))
