"""Source to PTX with numba.cuda, and PTX to a cubin with nvJitLink. Neither needs a driver or a GPU."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.errors import missing_cuda_extra

if importlib.util.find_spec("numba_cuda") is None:
    raise missing_cuda_extra()

# NumPy 2.5 removed this name, and numba-cuda 0.30 looks it up at its first compile.
if not hasattr(np, "row_stack"):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.cuda.extending import intrinsic

_REPORTED = ("registers", "bytes spill stores", "bytes stack frame")


def to_ptx(
    source: str,
    name: str,
    emit: Callable[[ir.IRBuilder, Sequence[ir.Value]], None],
    threads: int,
    capability: tuple[int, int],
) -> tuple[str, str]:
    """The PTX of the function `name` in `source`, and its symbol. `emit` is its one intrinsic."""

    @intrinsic
    def thread_code(typing_context, *arguments):  # type: ignore[no-untyped-def]
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> Any:
            *pointers, shared, block, thread = (builder.extract_value(values[0], n) for n in range(len(arguments)))
            start = context.make_array(arguments[-3])(context, builder, shared).data
            # No element is ever written through one parameter and reached through another.
            for parameter in builder.function.args[-len(pointers) :]:
                parameter.add_attribute("noalias")
            emit(builder, [*pointers, start, block, thread])
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), generate

    namespace: dict[str, Any] = {"__name__": "tracejit", "cuda": cuda, "uint8": types.uint8, "thread_code": thread_code}
    exec(compile(source, "<tracejit kernel>", "exec"), namespace)
    function = namespace[name]
    signature = (types.CPointer(types.uint8),) * function.__code__.co_argcount
    ptx, _ = cuda.compile_ptx(function, signature, cc=capability, debug=False, opt=True, launch_bounds=threads)
    (symbol,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return ptx, symbol


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int


def assemble(ptx: str, capability: tuple[int, int]) -> Assembled:
    """Drivers load a cubin of any toolkit of their major version, but reject PTX that is newer than they are."""
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-no-cache"]
    linker, data = nvjitlink.create(len(options), options), ptx.encode() + b"\0"

    def fetched(size: Callable[..., int], fill: Callable[..., None]) -> bytes:
        fill(linker, contents := bytearray(size(linker)))
        return bytes(contents)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel")
        nvjitlink.complete(linker)
        log = fetched(nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode()
        usage = [max(map(int, re.findall(rf"(\d+) {what}", log)), default=0) for what in _REPORTED]
        return Assembled(fetched(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin), *usage)
    except nvjitlink.nvJitLinkError as error:
        log = fetched(nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode()
        raise RuntimeError(f"a kernel could not be assembled for {options[0]}: {log}") from error
    finally:
        nvjitlink.destroy(linker)
