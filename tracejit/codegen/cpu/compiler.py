"""Lowers a kernel's source with numba. This is the only module that imports it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

_BYTES = CPointer(types.uint8)
_ARGUMENTS = (CPointer(_BYTES), types.int64, _BYTES)


class _KeptModule(JITCodeLibrary):
    """Keeps the lowered module instead of optimising and loading it.

    numba would compile it for this process alone. We need object code that outlives the process, for any
    target, and O3 has nothing to add to explicit vectors but time.
    """

    text = ""

    def add_ir_module(self, module: ir.Module) -> None:
        self.text = str(module)


def lower_with_numba(
    source: str, name: str, emit: Callable[[ir.IRBuilder, Sequence[ir.Value]], None]
) -> tuple[str, str]:
    """The LLVM text of the function `name` in `source`, and its symbol. `emit` is its one intrinsic."""

    @intrinsic
    def vector_loops(typing_context, *arguments):  # type: ignore[no-untyped-def]
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> Any:
            emit(builder, [builder.extract_value(values[0], number) for number in range(len(arguments))])
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), generate

    namespace: dict[str, Any] = {"__name__": __name__, "numba": numba, "vector_loops": vector_loops}
    exec(compile(source, "<tracejit kernel>", "exec"), namespace)
    function = namespace[name]
    if not isinstance(function, numba.core.dispatcher.Dispatcher):
        raise RuntimeError("tracejit needs numba's compiler. Unset NUMBA_DISABLE_JIT, or set TRACEJIT_DISABLE=1.")
    flags = compiler.Flags()
    function.targetdescr.options.parse_as_flags(flags, function.targetoptions)
    flags.no_compile, flags.debuginfo, flags.boundscheck = True, False, False
    library = _KeptModule(function.targetctx.codegen(), name)
    result = compiler.compile_extra(
        function.typingctx, function.targetctx, function.py_func, _ARGUMENTS, types.void, flags, {}, library
    )
    return library.text, result.fndesc.mangled_name
