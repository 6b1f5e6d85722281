"""Races between blocks, and the count of sectors."""

import numpy as np
import pytest

from tests.emulator.errors import Fault
from tests.emulator.memory import GlobalMemory
from tests.emulator.program import Module
from tests.emulator.scheduler import launch
from tests.emulator.support import kernel_text

# %rd1 points at this thread's word, and %rd2 at that of its counterpart in the other block.
SETUP = """
    mov.u32 %r9, %ctaid.x; mad.lo.s32 %r9, %r9, 64, %r0; xor.b32 %r8, %r9, 64;
    mul.wide.u32 %rd3, %r9, 4; add.s64 %rd1, %rd0, %rd3; mul.wide.u32 %rd4, %r8, 4; add.s64 %rd2, %rd0, %rd4;"""


def execute(*bodies):
    """Launches each body in turn on the same memory, and returns the sectors that they touched."""
    memory = GlobalMemory()
    memory.write(address := memory.allocate(4096), np.zeros(4096, np.uint8))
    for body in bodies:
        (kernel,) = Module(kernel_text(SETUP + body, parameters=1), memory).kernels.values()
        launch(kernel, memory, 2, 64, [address])
    return memory.sectors


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("st.global.u32 [%rd1], 1;", "ld.global.u32 %r4, [%rd2];", "another block's write"),
        ("st.global.u32 [%rd1], 1;", "st.global.u8 [%rd2+3], 1;", "another block's write"),
        ("ld.global.u32 %r4, [%rd2];", "st.global.u32 [%rd1], 1;", "another block's read"),
        ("ld.global.u32 %r4, [%rd1]; ld.global.u32 %r4, [%rd2];", "st.global.u32 [%rd2], 1;", "another block's read"),
        ("ld.global.nc.u32 %r4, [%rd1];", "st.global.u32 [%rd1], 1;", "ld.global.nc"),
        ("ld.global.nc.u32 %r4, [%rd1];", "red.global.add.u32 [%rd1], 1;", "ld.global.nc"),
        ("st.global.u32 [%rd1], 1;", "ld.global.nc.u32 %r4, [%rd1];", "ld.global.nc"),
    ],
)
def test_accesses_race_only_within_a_launch(first, second, message):
    execute(first, second)
    with pytest.raises(Fault, match=message):
        execute(first + second)


@pytest.mark.parametrize(
    "body",
    [
        "ld.global.u32 %r4, [%rd1]; st.global.u32 [%rd1], 1; ld.global.u32 %r4, [%rd1];",
        "ld.global.u32 %r4, [%rd1]; ld.global.nc.u32 %r4, [%rd2];",
        "st.global.u8 [%rd1], 1; st.global.u8 [%rd2+1], 1;",
        "st.global.u32 [%rd1], 1; fence.acq_rel.gpu; ld.volatile.global.u32 %r4, [%rd2];",
        "st.release.gpu.global.u32 [%rd1], 1; ld.acquire.gpu.global.u32 %r4, [%rd2];",
        "atom.acq_rel.gpu.global.add.u32 %r4, [%rd0], 1;",
    ],
)
def test_what_is_no_race(body):
    execute(body)


@pytest.mark.parametrize(
    ("body", "sectors"),
    [
        ("ld.global.u32 %r4, [%rd1]; st.global.u32 [%rd1], 1;", {"load": 16, "store": 16}),
        ("ld.global.u32 %r4, [%rd1+4];", {"load": 20}),
        ("ld.global.u32 %r4, [%rd0];", {"load": 4}),
        ("mad.wide.u32 %rd5, %r9, 32, %rd0; st.global.u32 [%rd5], 1;", {"store": 128}),
        ("setp.lt.u32 %p0, %r0, 9; @%p0 ld.global.u32 %r4, [%rd1];", {"load": 4}),
    ],
)
def test_sectors_are_counted_for_each_warp(body, sectors):
    assert execute(body) == sectors
