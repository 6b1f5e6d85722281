"""One analysis with the source of its data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

# A fit stops within about 1e-8 of its optimum, at a point that depends on how its data were rounded.
FITTED = 1e-5


@dataclass(frozen=True)
class Analysis:
    function: Callable[..., dict[str, Any]]
    make: Callable[[np.random.Generator, int], tuple[Any, ...]]  # the arguments, for a size
    sizes: range  # each call draws its own
    small_sizes: range
    # The largest error allowed in each array, as a share of the largest magnitude in plain Python's.
    tolerance: float = 1e-9

    suite: ClassVar[str] = "analyses"

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    def arguments(self, call: int) -> tuple[Any, ...]:
        """Return new arguments for the call with this number. The same number gives equal ones."""
        rng = np.random.default_rng(call)
        return self.make(rng, int(rng.choice(self.sizes)))

    def small(self) -> Self:
        return replace(self, sizes=self.small_sizes)
