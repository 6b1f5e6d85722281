"""Library steps of a program on the GPU."""

from __future__ import annotations

import numpy as np

from tracejit.ir.executable import ABSOLUTE, Addresses
from tracejit.ir.plan import LibraryCall, View
from tracejit.runtime.cuda.arrays import DeviceArray, copy_span, download, span_of


def located(view: View, addresses: Addresses, bases: list[int]) -> DeviceArray:
    dtype = view.buffer.type.dtype
    slot, start = addresses.of(view.buffer, view.offset) if all(view.shape) else (ABSOLUTE, 0)
    strides = tuple(stride * dtype.itemsize for stride in view.strides)
    return DeviceArray(bases[slot] + start, view.shape, dtype, strides, None)


def library_step(call: LibraryCall, addresses: Addresses, bases: list[int], stream: int) -> None:
    operands = [download(located(view, addresses, bases), stream) for view in call.operands]
    for operand in operands:
        operand.flags.writeable = False
    with np.errstate(all="ignore"):
        values = call.op.evaluate(*operands)
    for view, value in zip(call.results, values if type(values) is list else [values]):
        if (target := located(view, addresses, bases)).size:
            offset, size = span_of(target)
            dense = np.ndarray(target.shape, target.dtype, np.empty(size, np.uint8), -offset, target.strides)
            staged = dense if size == target.nbytes else download(target, stream)  # gaps keep what they hold
            staged[...] = value
            copy_span(target, staged, stream)
