"""Planted bugs. Each kernel is right as written, and one small edit must turn it into a named fault."""

import numpy as np
import pytest

from tests.emulator.errors import Fault, Refusal
from tests.emulator.support import kernel_text, run

NUMBERS = np.arange(128, dtype=np.uint32)
# %rd0 and %rd1 point at this thread's elements, %r2 at its shared word and %r3 at that of a thread in the other warp.
SETUP = """
    mov.u32 %r9, %ctaid.x; mad.lo.s32 %r9, %r9, 64, %r0;
    mul.wide.u32 %rd2, %r9, 4; add.s64 %rd0, %rd0, %rd2; add.s64 %rd1, %rd1, %rd2;
    mad.lo.s32 %r2, %r0, 4, %r1; xor.b32 %r3, %r0, 32; mad.lo.s32 %r3, %r3, 4, %r1;
    setp.lt.u32 %p0, %r0, 32; setp.lt.u32 %p1, %r0, 48;"""
COPY = "ld.global.u32 %r4, [%rd0]; st.global.u32 [%rd1], %r4;"
EXCHANGE = """
    ld.global.u32 %r4, [%rd0]; st.shared.u32 [%r2], %r4; bar.sync 0;
    ld.shared.u32 %r4, [%r3]; barrier.sync 0; st.shared.u32 [%r2], 0;
    done: st.global.u32 [%rd1], %r4;"""
PIPELINE = """
    cp.async.ca.shared.global [%r2], [%rd0], 4; cp.async.commit_group; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0; ld.shared.u32 %r4, [%r3]; st.global.u32 [%rd1], %r4;"""
LOCAL = """
    .local .align 4 .b8 depot[8]; cvta.local.u64 %rd3, depot;
    ld.global.u32 %r4, [%rd0]; st.u32 [%rd3+4], %r4; ld.local.u32 %r5, [depot+4]; st.u32 [%rd1], %r5;"""
SHUFFLE = "ld.global.u32 %r4, [%rd0]; shfl.sync.bfly.b32 %r4|%p2, %r4, 1, 31, -1; done: st.global.u32 [%rd1], %r4;"
# One warp reaches the barrier through a block that is laid out after it.
DETOUR = EXCHANGE.replace("bar.sync 0;", "@%p0 bra away; back: bar.sync 0;") + "ret; away: bra back;"


def execute(body, shared=256):
    return run(kernel_text(SETUP + body), [NUMBERS], NUMBERS, grid=2, shared=shared)


@pytest.mark.parametrize(
    ("body", "flipped"), [(COPY, 0), (EXCHANGE, 32), (PIPELINE, 32), (LOCAL, 0), (SHUFFLE, 1), (DETOUR, 32)]
)
def test_correct_kernels_pass(body, flipped):
    np.testing.assert_array_equal(execute(body), NUMBERS ^ flipped)


@pytest.mark.parametrize(
    ("body", "right", "wrong", "message"),
    [
        (COPY, "[%rd0]", "[%rd0+4]", "out-of-bounds.*thread 63 of block 1.*`ld.global.u32"),
        (COPY, "[%rd1]", "[%rd1+-4]", "out-of-bounds.*offset -4.*`st.global.u32"),
        (COPY, "[%rd0]", "[%rd2]", "no allocation"),
        (COPY, "u32 %r4, [%rd0]", "v2.u32 {%r4, %r5}, [%rd0]", "misaligned.*global"),
        (COPY, "[%rd0]", "[%rd1]", "unwritten.*`ld.global"),
        (COPY, "st.global", "@%p1 st.global", "unwritten.*offset 192"),
        (EXCHANGE, "[%r3]", "[%r3+-4]", "out-of-bounds.*shared"),
        (EXCHANGE, "[%r3]", "[%r3+2]", "misaligned.*shared"),
        (EXCHANGE, "st.shared.u32 [%r2], %r4", "@%p1 st.shared.u32 [%r2], %r4", "unwritten.*shared"),
        (EXCHANGE, "bar.sync 0;", "", "missing barrier.*write.*`ld.shared"),
        (EXCHANGE, "barrier.sync 0;", "", "missing barrier.*read.*`st.shared"),
        (EXCHANGE, "[%r2], 0", "[%r1], %r0", "missing barrier.*write.*`st.shared"),
        (EXCHANGE, "bar.sync", "@%p0 bra done; bar.sync", "divergent barrier.*`bar.sync"),
        (EXCHANGE, "bar.sync", "@%p1 bar.sync", "divergent barrier"),
        (PIPELINE, "wait_group 1", "wait_group 2", "not been waited for.*`ld.shared"),
        (PIPELINE, "cp.async.commit_group;", "", "not been waited for"),
        (PIPELINE, "cp.async.wait_group 1; bar.sync 0;", "bar.sync 0; cp.async.wait_group 1;", "missing barrier"),
        (PIPELINE, "[%rd0], 4", "[%rd0+4], 4", "out-of-bounds.*`cp.async"),
        (PIPELINE, "[%rd0], 4", "[%rd0], 4, 8", "source size"),
        (LOCAL, "[%rd3+4]", "[%rd3+8]", "out-of-bounds.*local"),
        (LOCAL, "[depot+4]", "[depot+2]", "misaligned.*local"),
        (LOCAL, "[depot+4]", "[depot]", "unwritten.*local"),
        (SHUFFLE, "shfl", "@%p1 bra done; shfl", "divergent warp.*`shfl"),
        (SHUFFLE, "-1;", "0xffff;", "divergent warp"),
        (COPY, "ld", "@%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r5}, [%r1]; ld", "divergent warp"),
    ],
)
def test_planted_bug(body, right, wrong, message):
    with pytest.raises(Fault, match=message):
        execute(body.replace(right, wrong))


def test_too_little_dynamic_shared_memory():
    with pytest.raises(Fault, match="too little dynamic shared memory"):
        execute(EXCHANGE, shared=252)


@pytest.mark.parametrize(
    "line",
    [
        "barrier.cluster.arrive;",
        "add.sat.s32 %r4, %r0, %r0;",
        "ld.global.acquire.gpu.u32 %r4, [%rd0];",
        "setp.ltu.s32 %p2, %r0, %r0;",
        "fma.rz.f64 %rd3, %rd0, %rd0, %rd0;",
        "mov.u32 %r4, %clock;",
        "bar.sync 1, 32;",
        "cp.async.cg.shared.global [%r1], [%rd0], 8;",
        "call.uni missing, ();",
    ],
)
def test_refuses_what_it_does_not_know(line):
    with pytest.raises(Refusal) as refusal:
        execute(f"{COPY} ret; {line}")
    assert line[:-1] in str(refusal.value)
