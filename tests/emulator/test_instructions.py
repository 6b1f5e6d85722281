"""Single instructions, against answers worked out from the PTX ISA."""

import numpy as np
import pytest

from tests.emulator.support import kernel_text, run

LANES = np.arange(32, dtype=np.uint32)
STORE = "mul.wide.u32 %rd9, %r0, 4; add.s64 %rd9, %rd1, %rd9; st.global.u32 [%rd9], %r2;"


def result_of(body, header=""):
    """What each lane of one warp leaves in %r2. %rd0 points at the numbers 0 to 31."""
    return run(kernel_text(body + ";" + STORE, header=header), [LANES], LANES, block_size=32, shared=512)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r2, -7, 2", -3),
        ("rem.s32 %r2, -7, 2", -1),
        ("div.s32 %r2, -2147483648, 3", -715827882),
        ("mul.hi.s32 %r2, -2, 0x7fffffff", -1),
        ("mul.hi.s64 %rd2, -3, 0x4000000000000000; cvt.u32.u64 %r2, %rd2", -1),
        ("mul.hi.u64 %rd2, -1, -1; cvt.u32.u64 %r2, %rd2", -2),
        ("shl.b32 %r2, 1, 32", 0),
        ("shr.s32 %r2, -8, -1", -1),
        ("shr.u16 %h0, 0x8000, 65536; cvt.u32.u16 %r2, %h0", 0),
        ("bfe.s32 %r2, 0xf0, 4, 4", -1),
        ("bfe.s32 %r2, 0x80000000, 28, 8", -8),
        ("bfe.u32 %r2, 0xabcd, 4, 8", 0xBC),
        ("bfi.b32 %r2, 0xff, 0x1001, 4, 4", 0x10F1),
        ("prmt.b32 %r2, 0x33221100, 0x87665544, 0xf407", 0xFF440087),
        ("lop3.b32 %r2, 0xf0, 0xcc, 0xaa, 0x1a", 0x1A),
        ("shf.l.wrap.b32 %r2, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r2, 5, 7, 40", 7),
        ("clz.b64 %r2, 5", 61),
        ("bfind.shiftamt.u32 %r2, 5", 29),
        ("brev.b32 %r2, 6", 0x60000000),
        ("mov.b32 {%h0, %h1}, 0x12345678; mov.b32 %r2, {%h1, %h0}", 0x56781234),
        ("set.ltu.u32.f32 %r2, 0f7FC00000, 0f00000000", -1),
        ("set.ne.u32.f32 %r2, 0f7FC00000, 0f00000000", 0),
        ("min.f32 %r2, 0f00000000, 0f80000000", -0.0),
        ("max.f32 %r2, 0f7FC00000, 0f3F800000", 1.0),
        ("max.NaN.f32 %r2, 0f3F800000, 0f7FC00000", np.nan),
        ("fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002", 2.0**-46),
        ("fma.rm.f32 %r2, 0f00000001, 0f80000001, 0f3F800000", 0x3F7FFFFF),
        ("add.rp.f32 %r2, 0f3F800000, 0f00000001", 0x3F800001),
        ("mul.rz.f32 %r2, 0f7F000000, 0f7F000000", 0x7F7FFFFF),
        ("mov.b32 %r3, 0x180; cvt.s32.s8 %r2, %r3", -128),
        ("cvt.sat.u8.s32 %r2, 300", 255),
        ("cvt.rzi.s32.f32 %r2, 0f7F000000", 2**31 - 1),
        ("cvt.rzi.u32.f32 %r2, 0fC0000000", 0),
        ("cvt.rzi.s32.f32 %r2, 0f7FC00000", 0),
        ("cvt.rni.s32.f32 %r2, 2.5", 2),
        ("cvt.rn.f32.s64 %r2, 0x4000004000000001", 2.0**62 + 2.0**39),
        ("cvt.rz.f32.u32 %r2, -1", 2.0**32 - 256),
        ("cvt.rna.tf32.f32 %r2, 0fBF801000", 0xBF802000),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("cvt.rn.f16x2.f32 %r2, 65520.0, 0f33800000", 0x7C000001),
        ("cvt.rz.f16.f32 %h0, 70000.0; cvt.f32.f16 %r2, %h0", 65504.0),
        ("shfl.sync.idx.b32 %r2, %r0, 3, 0x181f, -1", LANES // 8 * 8 + 3),
        ("shfl.sync.down.b32 %r2, %r0, 4, 31, -1", np.where(LANES < 28, LANES + 4, LANES)),
        ("shfl.sync.up.b32 %r2, %r0, 1, 0, -1", np.maximum(LANES, 1) - 1),
        ("setp.lt.u32 %p0, %r0, 3; vote.sync.ballot.b32 %r2, %p0, -1", 7),
        ("atom.global.add.u32 %r3, [%rd0], %r0; ld.global.u32 %r2, [%rd0]", 496),
        ("mov.u32 %r2, 0; again: add.s32 %r2, %r2, 2; setp.le.u32 %p0, %r2, %r0; @%p0 bra again", LANES // 2 * 2 + 2),
    ],
)
def test_instruction(body, expected):
    if isinstance(expected, float):
        expected = np.float32(expected).view(np.uint32)
    np.testing.assert_array_equal(result_of(body), np.int64(expected) % 2**32)


def test_threads_may_point_into_different_spaces():
    body = """
        cvta.const.u64 %rd2, table; cvta.shared.u64 %rd3, dynamic; st.shared.u32 [dynamic+4], 9;
        setp.lt.u32 %p0, %r0, 8; setp.lt.u32 %p1, %r0, 16;
        selp.b64 %rd2, %rd2, %rd0, %p0; selp.b64 %rd2, %rd2, %rd3, %p1; ld.s8 %r2, [%rd2+4]"""
    result = result_of(body, header=".const .align 4 .s32 table[2] = {5, -6};")
    assert result.view(np.int32).tolist() == [-6] * 8 + [1] * 8 + [9] * 16


def test_short_copies_fill_with_zeros_and_empty_ones_read_nothing():
    body = """
        mad.lo.s32 %r3, %r0, 16, %r1; min.u32 %r4, %r0, 4; shl.b32 %r4, %r4, 2;
        setp.eq.u32 %p0, %r0, 0; selp.b64 %rd2, 0, %rd0, %p0;
        cp.async.cg.shared.global [%r3], [%rd2+16], 16, %r4; cp.async.wait_all;
        ld.shared.v4.u32 {%r4, %r5, %r6, %r7}, [%r3];
        add.s32 %r2, %r4, %r5; add.s32 %r2, %r2, %r6; add.s32 %r2, %r2, %r7"""
    assert result_of(body)[:6].tolist() == [0, 4, 9, 15, 22, 22]


def encode(matrix, kind):
    if kind == "bf16":
        return (matrix.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return matrix.astype(np.float16 if kind == "f16" else np.float32)


@pytest.mark.parametrize(
    ("kind", "load"), [("tf32", "x2"), ("f16", "x2"), ("bf16", "x2"), ("f16", "x2.trans"), ("bf16", "x1.trans")]
)
def test_ldmatrix_feeds_mma(kind, load):
    """The usual addressing, which needs no knowledge of the operands' fragments: the two layouts must agree."""
    depth = 8 if kind == "tf32" else 16
    generator = np.random.default_rng(0)
    left, right = generator.integers(-9, 9, (2, 16, depth)), generator.integers(-9, 9, (2, depth, 8))
    stored = right if "trans" in load else right.transpose(0, 2, 1)
    right_row = "mul.lo.s32 %r5, %r0, 16" if "trans" in load else "bfe.u32 %r5, %r0, 3, 1; bfi.b32 %r5, %r0, %r5, 1, 3"
    right_row += "" if "trans" in load else "; shl.b32 %r5, %r5, 4"
    ldmatrix = f"ldmatrix.sync.aligned.m8n8.{load}.shared.b16"
    load_right = f"{ldmatrix} {{%r14, %r15}}, [%r5+512];"
    if "x1" in load:
        load_right = f"{ldmatrix} {{%r14}}, [%r5+512]; {ldmatrix} {{%r15}}, [%r5+640];"
    body = f"""
        mov.u32 %r9, %ctaid.x; mad.lo.s32 %r9, %r9, 32, %r0;
        mad.wide.u32 %rd0, %r9, 16, %rd0; mad.lo.s32 %r2, %r0, 16, %r1; cp.async.cg.shared.global [%r2], [%rd0], 16;
        mad.wide.u32 %rd1, %r9, 8, %rd1; mad.lo.s32 %r2, %r0, 8, %r1; cp.async.ca.shared.global [%r2+512], [%rd1], 8;
        cp.async.wait_all; bar.sync 0;
        shr.u32 %r4, %r0, 4; bfi.b32 %r4, %r0, %r4, 1, 4; mad.lo.s32 %r4, %r4, 16, %r1;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r10, %r11, %r12, %r13}}, [%r4];
        {right_row}; add.s32 %r5, %r5, %r1; {load_right}
        mov.f32 %f0, 0.5;
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32
            {{%f0, %f1, %f2, %f3}}, {{%r10, %r11, %r12, %r13}}, {{%r14, %r15}}, {{%f0, %f0, %f0, %f0}};
        mov.u32 %r9, %ctaid.x; mad.lo.s32 %r9, %r9, 64, %r0; mad.wide.u32 %rd2, %r9, 8, %rd2;
        st.global.v2.f32 [%rd2], {{%f0, %f1}}; st.global.v2.f32 [%rd2+256], {{%f2, %f3}};"""
    inputs, output = [encode(left, kind), encode(stored, kind)], np.empty((2, 16, 8), np.float32)
    result = run(kernel_text(body, parameters=3), inputs, output, grid=2, block_size=32, shared=768)
    np.testing.assert_array_equal(result, left @ right + 0.5)
