"""The constants of programs, each prepared once and shared by all the programs that read it.

A constant is named by a hash of what determines its bytes. For a frozen array that is its identity, and for other data
its contents. For the result of a set-up kernel it is the kernel and the names of its operands. So packed weights have
one name under every shape and in every function. A constant lives for as long as some program holds it.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tracejit.ir.executable import Executable
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.plan import Launch, Plan
from tracejit.tree import frozen_location

Array = TypeVar("Array")

_prepared: weakref.WeakValueDictionary[tuple[Hashable, bytes], Any] = weakref.WeakValueDictionary()


class Device(NamedTuple, Generic[Array]):
    """How a runtime makes constants."""

    key: Hashable  # equal for programs that can read each other's memory
    allocate: Callable[[Buffer], Array]
    upload: Callable[[np.ndarray], Array]
    run: Callable[[Plan, Sequence[Launch], dict[Buffer, Array]], None]  # some of a plan's set-up, on these constants


def prepare_constants(executable: Executable, device: Device[Array]) -> dict[Buffer, Array]:
    """Return the constants that a call reads. Only the set-up that leads to a missing one is run."""
    plan, wanted = executable.plan, executable.plan.constants()
    if not wanted:
        return {}
    names = _names(executable)
    found = {buffer: array for buffer in names if (array := _prepared.get((device.key, names[buffer]))) is not None}

    needed, launches = dict.fromkeys(wanted), set()
    for launch in reversed([launch for each in plan.plans() for launch in each.setup]):
        if any(buffer in needed and buffer not in found for buffer in _written(launch)):
            launches.add(id(launch))
            needed |= dict.fromkeys(buffer for buffer, _ in launch.arguments)
            for buffer in _written(launch):
                found.pop(buffer, None)  # another program may be reading it

    made: dict[bytes, Array] = {}
    for buffer in needed:
        if buffer.role is Role.CONSTANT and buffer not in found:
            if buffer.data is None:
                found[buffer] = device.allocate(buffer)
            else:
                found[buffer] = made[names[buffer]] if names[buffer] in made else device.upload(buffer.data)
            made[names[buffer]] = found[buffer]
    for each in plan.plans():
        if steps := [launch for launch in each.setup if id(launch) in launches]:
            device.run(each, steps, found)
    return {buffer: _prepared.setdefault((device.key, names[buffer]), found[buffer]) for buffer in wanted}


def _written(launch: Launch) -> list[Buffer]:
    written = {access.buffer for access in launch.kernel.writes}
    return [buffer for parameter, (buffer, _) in zip(launch.parameters, launch.arguments) if parameter in written]


def _names(executable: Executable) -> dict[Buffer, bytes]:
    """Name the constants of a program, and the temporaries of its set-up."""
    plan = executable.plan
    names = {b: _name_of_data(b.data) for b in plan.constants(with_setup=True) if b.data is not None}
    for each in plan.plans():
        for launch in each.setup:
            operands = [(names.get(buffer), offset) for buffer, offset in launch.arguments]
            name = _hashed(executable.kernels[launch.kernel].description, operands)
            for number, buffer in enumerate(_written(launch)):
                names[buffer] = _hashed(name, number, buffer.type.size)
    return names


def _name_of_data(data: np.ndarray) -> bytes:
    """Name an array by its memory. The kernels that read it say what its dtype and its shape are."""
    layout = data.nbytes if data.flags.forc else (data.shape, data.strides, data.itemsize)
    return _hashed(frozen_location(data) or hashlib.sha256(data.ravel("K").view(np.uint8).data).digest(), layout)


def _hashed(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
