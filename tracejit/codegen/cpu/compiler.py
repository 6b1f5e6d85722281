"""Lowers a kernel's source with numba. Nothing else in the CPU back end imports it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numba
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

_BYTES = CPointer(types.uint8)
_ARGUMENTS = (CPointer(_BYTES), types.int64, _BYTES)

Emitter = Callable[[ir.IRBuilder, Sequence[ir.Value]], None]
_emitter: ContextVar[Emitter] = ContextVar("emitter")


class _KeptModule(JITCodeLibrary):
    """Keeps the lowered module instead of optimising and loading it.

    numba would compile it for this process alone. We need object code that outlives the process, for any
    target, and O3 has nothing to add to explicit vectors but time.
    """

    text = ""

    def add_ir_module(self, module: ir.Module) -> None:
        self.text = str(module)


@intrinsic
def vector_loops(typing_context, arguments, task, scratch):  # type: ignore[no-untyped-def]
    """One intrinsic serves every kernel, because each new one makes numba refresh its registries."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> Any:
        _emitter.get()(builder, values)
        return context.get_dummy_value()

    return types.void(arguments, task, scratch), generate


def lower_with_numba(source: str, name: str, emit: Emitter) -> tuple[str, str]:
    """The LLVM text of the function `name` in `source`, and its symbol. `emit` is its one intrinsic."""

    namespace: dict[str, Any] = {"__name__": __name__, "numba": numba, "vector_loops": vector_loops}
    exec(compile(source, "<tracejit kernel>", "exec"), namespace)
    function = namespace[name]
    if not isinstance(function, numba.core.dispatcher.Dispatcher):
        raise RuntimeError("tracejit needs numba's compiler. Unset NUMBA_DISABLE_JIT, or set TRACEJIT_DISABLE=1.")
    flags = compiler.Flags()
    function.targetdescr.options.parse_as_flags(flags, function.targetoptions)
    flags.no_compile, flags.debuginfo, flags.boundscheck = True, False, False
    library = _KeptModule(function.targetctx.codegen(), name)
    token = _emitter.set(emit)
    try:
        result = compiler.compile_extra(
            function.typingctx, function.targetctx, function.py_func, _ARGUMENTS, types.void, flags, {}, library
        )
    finally:
        _emitter.reset(token)
    return library.text, result.fndesc.mangled_name
