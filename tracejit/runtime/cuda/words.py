"""The words that cross between the host and a call without a copy: scalars, the outcome of tests, and a stop."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tracejit.errors import DeviceError
from tracejit.ir.executable import ABSOLUTE
from tracejit.ir.expressions import Buffer
from tracejit.ir.index import dense_strides, round_up
from tracejit.ir.sizes import symbols_of
from tracejit.runtime.cuda import interrupts
from tracejit.runtime.cuda.control import STORED_WORDS, control_kernel
from tracejit.runtime.cuda.driver import ALIGNMENT, gpu
from tracejit.runtime.cuda.graph import Extent, KernelNode
from tracejit.runtime.cuda.launch import Bases, KernelCall
from tracejit.runtime.cuda.memory import Allocation
from tracejit.runtime.cuda.staging import PageLocked
from tracejit.runtime.steps import Piece

_STORED_BYTES = 8 * STORED_WORDS
_PENDING = -1


class ScalarInputs:
    """A program's smallest inputs from the host, which go by value: as the arguments of a kernel that stores them.

    They have memory of their own, so nothing is sent while they stay the same. The context must be current.
    """

    def __init__(self, candidates: Mapping[int, Buffer]) -> None:
        """Take as many of the inputs `candidates`, which are by position and never written, as there is room for."""
        self._memory, self._sent = Allocation(_STORED_BYTES), b""
        self.addresses: dict[int, int] = {}
        self._sizes: list[tuple[int, int]] = []
        used = 0
        fixed = [(n, b) for n, b in candidates.items() if not symbols_of([*b.type.shape, *(b.strides or ())])]
        for position, buffer in sorted(fixed, key=lambda entry: entry[1].type.size):
            size = round_up(buffer.type.size * buffer.type.dtype.itemsize, ALIGNMENT)
            if used + size <= _STORED_BYTES and buffer.strides == dense_strides(buffer.type.shape):
                self.addresses[position] = self._memory.address + used
                self._sizes.append((position, size))
                used += size
        if self.addresses:
            self._call = KernelCall(control_kernel("store"), [(ABSOLUTE, 0)] * (1 + STORED_WORDS))
            self._call.words[0] = self._memory.address
            self._arguments = memoryview(self._call.words).cast("B")[8 : 8 + used]

    def send(self, inputs: Sequence[Any], stream: int) -> None:
        contents = b"".join([inputs[position].tobytes().ljust(size, b"\0") for position, size in self._sizes])
        if contents != self._sent:
            self._sent, self._arguments[:] = b"", contents
            self._call.submit(stream)
            self._sent = contents


class Mailbox:
    """A word of host memory, to which a kernel copies a count as soon as it is known. The context must be current."""

    def __init__(self) -> None:
        self._memory = PageLocked(8)
        self._word = ctypes.c_int64.from_address(self._memory.address)
        self._word.value = 0

    def node(self, source: Extent) -> KernelNode:
        """Return the node that posts the int64 at `source`, which is never negative."""
        arguments = [(ABSOLUTE, self._memory.device_address), (source.slot, source.start)]
        return KernelNode(KernelCall(control_kernel("publish"), arguments), [source], [])

    def clear(self, stream: int) -> None:
        if self._word.value == _PENDING:  # a call was interrupted, and its count may be yet to come
            gpu().call("cuStreamSynchronize", stream)
        self._word.value = _PENDING

    def wait(self, stream: int) -> int:
        """Return the count, without waiting for the rest of what the stream holds."""
        device, word = gpu(), self._word
        while word.value == _PENDING:
            # Asking the driver lets other threads run, and raises if a kernel has faulted.
            if device.is_done("cuStreamQuery", device.handle_of(stream)) and word.value == _PENDING:
                raise DeviceError("the GPU has finished a call without reporting the outcome of its checks.")
        return word.value


class StopWord:
    """A word of host memory that a long routine polls, and ends if it is set. The context must be current."""

    def __init__(self) -> None:
        self._memory = PageLocked(8)
        self.address, self.word = self._memory.device_address, ctypes.c_int64.from_address(self._memory.address)
        self.word.value = 0

    def watch(self, launch: Piece, bases: Bases, stream: int) -> None:
        """Launch a routine and wait for it. If a signal's handler raises, stop the routine first."""
        device = gpu()
        try:
            launch(bases, stream)
            while not device.is_done("cuStreamQuery", device.handle_of(stream)):
                interrupts.deliver_overdue()
        except BaseException:
            self.word.value = 1
            try:
                device.call("cuStreamSynchronize", stream)
            finally:
                self.word.value = 0
            raise


stop_word = cache(StopWord)
mailbox = cache(Mailbox)  # one call at a time uses it, since a call holds the GPU's lock while it waits
