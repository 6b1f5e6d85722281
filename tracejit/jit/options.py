"""The options of a compiled function."""

from __future__ import annotations

from typing import NamedTuple


class Options(NamedTuple):
    """What `compile` or a transform was asked for."""

    strict: bool = False  # a call that cannot be compiled raises, rather than running in NumPy
    needs_trace: bool = False  # the function has no meaning in plain NumPy, as a gradient has none
    device: str | None = None  # None for wherever the inputs live
    precision: str = "default"
    debug_nans: bool = False
    fewest_operations: int = 0  # on arrays, below which a piece is left to Python. Only a piece has any

    @property
    def is_piece(self) -> bool:
        """Whether it is a part of a function between graph breaks, which can be divided further."""
        return self.fewest_operations > 0

    def around(self, inner: Options) -> Options:
        """Return these options for a function that wraps a compiled one, whose options stand where none is given."""
        return self._replace(
            needs_trace=self.needs_trace or inner.needs_trace,
            device=self.device or inner.device,
            precision=inner.precision if self.precision == "default" else self.precision,
            debug_nans=self.debug_nans or inner.debug_nans,
        )


ALWAYS_TRACED = Options(strict=True, needs_trace=True)
