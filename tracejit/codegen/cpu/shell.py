"""The numba function that wraps every CPU kernel, and gives it its calling convention.

Kernels differ only in the one intrinsic that the shell calls. So numba lowers the shell once, and each kernel's loops
are written with llvmlite and inlined into a copy of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from tracejit.codegen.keys import describe
from tracejit.ir.executable import Code, Fetch, compile_now

_SOURCE = """\
@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
def kernel(arguments, task, scratch, watch):
    vector_loops(arguments, task, scratch, watch)
"""
_ADDRESS = ir.IntType(8).as_pointer()
_BODY_TYPE = ir.FunctionType(ir.VoidType(), [_ADDRESS.as_pointer(), ir.IntType(64), _ADDRESS, _ADDRESS])

Emitter = Callable[[ir.IRBuilder, Sequence[ir.Value]], None]


class Shell:
    """The shell as something to cache. Its code is LLVM text, which suits every processor."""

    @property
    def description(self) -> str:
        return describe(_SOURCE, None)

    def compile(self, fetch: Fetch = compile_now) -> Code:
        from tracejit.codegen.cpu.compiler import lower_shell

        text, symbol = lower_shell(_SOURCE)
        return Code(text.encode(), symbol, 0, 0)


def in_shell(name: str, emit: Emitter, fetch: Fetch) -> str:
    """Return the LLVM text of a kernel called `name`, whose loops `emit` writes."""
    shell, module = fetch(Shell()), ir.Module(name)
    body = ir.Function(module, _BODY_TYPE, "vector_loops")
    body.linkage = "internal"
    body.attributes.add("alwaysinline")
    emit(builder := ir.IRBuilder(body.append_basic_block()), body.args)
    builder.ret_void()
    return f"{module}\n{shell.object_code.decode().replace(shell.symbol, name)}"
