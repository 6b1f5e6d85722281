"""Lowers the shell of CPU kernels with numba. Nothing else in the CPU back end imports it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

_BYTES = CPointer(types.uint8)
_ARGUMENTS = (CPointer(_BYTES), types.int64, _BYTES, _BYTES)


class _KeptModule(JITCodeLibrary):
    """Keeps the lowered module instead of optimising and loading it.

    numba would compile it for this process alone. We need object code that outlives the process, for any
    target, and O3 has nothing to add to explicit vectors but time.
    """

    module: ir.Module

    def add_ir_module(self, module: ir.Module) -> None:
        self.module = module


@intrinsic
def vector_loops(typing_context, arguments, task, scratch, watch):  # type: ignore[no-untyped-def]
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> Any:
        builder.call(
            ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [v.type for v in values]), "vector_loops"),
            values,
        )
        return context.get_dummy_value()

    return types.void(arguments, task, scratch, watch), generate


@cache
def lower_shell(source: str) -> tuple[str, str]:
    """Return the LLVM text of the function in `source`, without its intrinsic's body, and its symbol."""
    namespace: dict[str, Any] = {"__name__": __name__, "numba": numba, "vector_loops": vector_loops}
    exec(compile(source, "<tracejit kernel>", "exec"), namespace)
    function = namespace["kernel"]
    if not isinstance(function, numba.core.dispatcher.Dispatcher):
        raise RuntimeError("tracejit needs numba's compiler. Unset NUMBA_DISABLE_JIT, or set TRACEJIT_DISABLE=1.")
    flags = compiler.Flags()
    function.targetdescr.options.parse_as_flags(flags, function.targetoptions)
    flags.no_compile, flags.debuginfo, flags.boundscheck = True, False, False
    library = _KeptModule(function.targetctx.codegen(), "kernel")
    result = compiler.compile_extra(
        function.typingctx, function.targetctx, function.py_func, _ARGUMENTS, types.void, flags, {}, library
    )
    # Only the function: the body's module brings the rest, and nothing here uses numba's environment.
    return str(library.module.get_global(result.fndesc.mangled_name)), result.fndesc.mangled_name
