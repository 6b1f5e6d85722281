"""New row-major buffers, for the kernels that a pass adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tracejit.errors import Source
from tracejit.ir.expressions import Buffer, Load
from tracejit.ir.graph import ArrayType, Shape
from tracejit.ir.index import Coordinates, Index, Variable, dense_strides
from tracejit.ir.loops import Kernel

LoadAt = Callable[[Coordinates], Load]


def temporary(shape: Shape, dtype: np.dtype) -> LoadAt:
    """Return the elements of a new row-major buffer."""
    return partial(Load, Buffer(ArrayType(shape, dtype), strides=dense_strides(shape)))


def element_of_temporary(axes: Sequence[Variable], dtype: np.dtype) -> Load:
    """Return the element of a new row-major buffer that has one for each point of `axes`."""
    return temporary(tuple(variable.extent for variable in axes), dtype)(tuple(map(Index.of, axes)))


def packing_sources(kernel: Kernel) -> tuple[Source, ...]:
    """Return the sources of a kernel that only rearranges an operand for this one."""
    return tuple(source._replace(operation="pack") for source in kernel.sources[:1])
