"""The runtime's own three kernels. They are so short that they are written in PTX, which the driver assembles."""

from __future__ import annotations

from functools import cache

from tracejit.ir.executable import Code
from tracejit.runtime.cuda.launch import LoadedCubin

WARP = 32
STORED_WORDS = 32

_HEADER = ".version 7.0\n.target sm_75\n.address_size 64\n"

# Begins an iteration of a loop: the first if `carries_on` is 0, and the next if it is 1. Each thread has a row of
# `rows`: [cursor, iteration, stride, the address of an outer loop's cursor or 0].
#     iteration = carries_on ? iteration + 1 : 0
#     cursor = (outer ? *outer : 0) + iteration * stride
# The first thread then sets the condition, for which `flag` is moved by `*flag_cursor` unless that is null.
#     iteration < count && (!flag || (*flag != 0) == runs_if)
_ADVANCE = """
.extern .func cudaGraphSetConditional(.param .b64 condition, .param .b32 value);

.visible .entry advance(
    .param .u64 condition, .param .u64 rows, .param .u64 carries_on, .param .u64 count,
    .param .u64 flag, .param .u64 flag_cursor, .param .u64 runs_if
) {
    .reg .pred %given, %goes_on;
    .reg .b32 %number, %block, %value;
    .reg .b64 %row, %iteration, %cursor, %stride, %address, %word, %flag;

    mov.u32 %number, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %number, %block, 32, %number;
    ld.param.u64 %row, [rows];
    mul.wide.u32 %word, %number, 32;
    add.u64 %row, %row, %word;
    ld.global.u64 %iteration, [%row+8];
    ld.global.v2.u64 {%stride, %address}, [%row+16];
    ld.param.u64 %word, [carries_on];
    mad.lo.u64 %iteration, %iteration, %word, %word;
    mov.u64 %cursor, 0;
    setp.ne.u64 %given, %address, 0;
    @%given ld.global.u64 %cursor, [%address];
    mad.lo.u64 %cursor, %iteration, %stride, %cursor;
    st.global.v2.u64 [%row], {%cursor, %iteration};
    setp.ne.u32 %given, %number, 0;
    @%given ret;

    ld.param.u64 %word, [count];
    setp.lt.u64 %goes_on, %iteration, %word;
    ld.param.u64 %flag, [flag];
    setp.eq.u64 %given, %flag, 0;
    @%given bra decided;
    ld.param.u64 %address, [flag_cursor];
    mov.u64 %cursor, 0;
    setp.ne.u64 %given, %address, 0;
    @%given ld.global.u64 %cursor, [%address];
    add.u64 %flag, %flag, %cursor;
    ld.global.u8 %word, [%flag];
    min.u64 %flag, %word, 1;
    ld.param.u64 %word, [runs_if];
    setp.eq.u64 %given, %flag, %word;
    and.pred %goes_on, %goes_on, %given;
decided:
    selp.u32 %value, 1, 0, %goes_on;
    ld.param.u64 %word, [condition];
    {
        .param .b64 first;
        .param .b32 second;
        st.param.b64 [first], %word;
        st.param.b32 [second], %value;
        call cudaGraphSetConditional, (first, second);
    }
    ret;
}
"""

# *target = *source, where the host is watching the target.
_PUBLISH = """
.visible .entry publish(.param .u64 target, .param .u64 source) {
    .reg .pred %idle;
    .reg .b32 %number;
    .reg .b64 %address, %word;

    mov.u32 %number, %tid.x;
    setp.ne.u32 %idle, %number, 0;
    @%idle ret;
    ld.param.u64 %address, [source];
    ld.global.u64 %word, [%address];
    ld.param.u64 %address, [target];
    st.volatile.global.u64 [%address], %word;
    ret;
}
"""

# target[n] = word n, for each of the parameters after the first.
_STORE = """
.visible .entry store(.param .u64 target{parameters}) {{
    .reg .pred %chosen;
    .reg .b32 %number;
    .reg .b64 %address, %word, %other;

    mov.u32 %number, %tid.x;
    mov.u64 %word, 0;
{choices}
    ld.param.u64 %address, [target];
    mul.wide.u32 %other, %number, 8;
    add.u64 %address, %address, %other;
    st.global.u64 [%address], %word;
    ret;
}}
"""
_CHOICE = "ld.param.u64 %other, [word{0}]; setp.eq.u32 %chosen, %number, {0}; selp.u64 %word, %other, %word, %chosen;\n"

SOURCES = {
    "advance": _HEADER + _ADVANCE,
    "publish": _HEADER + _PUBLISH,
    "store": _HEADER
    + _STORE.format(
        parameters="".join(f", .param .u64 word{number}" for number in range(STORED_WORDS)),
        choices="".join(map(_CHOICE.format, range(STORED_WORDS))),
    ),
}


@cache
def control_kernel(name: str, warps: int = 1) -> LoadedCubin:
    """Return one of the kernels in `SOURCES`, for a grid of single warps."""
    return LoadedCubin(Code(SOURCES[name].encode() + b"\0", name, warps, 0, WARP))
