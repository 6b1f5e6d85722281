"""Source to PTX with numba.cuda, and PTX to a cubin with nvJitLink. Neither needs a driver or a GPU."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.errors import DeviceError, missing_cuda_extra

if importlib.util.find_spec("numba_cuda") is None:
    raise missing_cuda_extra()

try:
    from cuda.bindings import nvjitlink
    from numba import cuda, types
    from numba.cuda.codegen import CUDA_TRIPLE
    from numba.cuda.compiler import _compile_pyfunc_with_fixup
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.extending import intrinsic
except ImportError as error:
    raise DeviceError(f"the CUDA packages do not fit together ({error}). Upgrade tracejit's `cuda` extra.") from error

_BODY = "thread_code"
_REPORTED = ("registers", "bytes spill stores", "bytes stack frame")


class _CudaShell(NamedTuple):
    """A kernel as numba lowers it, with its intrinsic left as a call."""

    modules: list[str]
    call: ir.FunctionType


# numba takes longer over the shell than NVVM over the whole kernel, and shells differ only in these two numbers.
_shells: dict[tuple[int, int], _CudaShell] = {}


@contextlib.contextmanager
def row_stack_restored() -> Iterator[None]:
    """Give NumPy its `row_stack` within the block. NumPy 2.5 removed it, and numba-cuda 0.30 looks it up."""
    is_missing = not hasattr(np, "row_stack")
    if is_missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        if is_missing:
            del vars(np)["row_stack"]


def _lower_shell(function: Callable[..., None], threads: int, capability: tuple[int, int]) -> _CudaShell:
    calls = []

    @intrinsic
    def thread_code(typing_context, *arguments):  # type: ignore[no-untyped-def]
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> Any:
            *pointers, shared, block, thread = (builder.extract_value(values[0], n) for n in range(len(arguments)))
            passed = [*pointers, context.make_array(arguments[-3])(context, builder, shared).data, block, thread]
            # No element is ever written through one parameter and reached through another.
            for parameter in builder.function.args[-len(pointers) :]:
                parameter.add_attribute("noalias")
            calls.append(ir.FunctionType(ir.VoidType(), [value.type for value in passed]))
            builder.call(ir.Function(builder.module, calls[0], _BODY), passed)
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), generate

    function.__globals__["thread_code"] = thread_code
    signature = (types.CPointer(types.uint8),) * function.__code__.co_argcount
    options = {"device": False, "abi": "numba", "debug": False, "opt": True, "cc": capability, "launch_bounds": threads}
    with row_stack_restored():
        library, _ = _compile_pyfunc_with_fixup(function, signature, **options)
    return _CudaShell(library.llvm_strs, calls[0])


def _new_module(name: str) -> ir.Module:
    module = ir.Module(name)
    module.triple, module.data_layout = CUDA_TRIPLE, nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    return module


def to_ptx(
    source: str,
    name: str,
    emit: Callable[[ir.IRBuilder, Sequence[ir.Value]], None],
    threads: int,
    capability: tuple[int, int],
) -> str:
    """Return the PTX of the function `name` in `source`, which is also its symbol. `emit` is its one intrinsic."""
    namespace: dict[str, Any] = {"__name__": "tracejit", "cuda": cuda, "uint8": types.uint8}
    exec(compile(source, "<tracejit kernel>", "exec"), namespace)
    if (key := (namespace[name].__code__.co_argcount, threads)) not in _shells:
        _shells[key] = _lower_shell(namespace[name], threads, capability)

    module = _new_module(name)
    body = ir.Function(module, _shells[key].call, _BODY)
    body.linkage = "linkonce_odr"  # so that no copy is left once it is inlined
    body.attributes.add("alwaysinline")
    emit(builder := ir.IRBuilder(body.append_basic_block()), body.args)
    builder.ret_void()
    modules = [*_shells[key].modules, str(module)]
    ptx = nvvm.compile_ir(modules, arch="compute_{}{}".format(*capability), opt=3).decode().strip("\0").strip()
    (symbol,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    if "wgmma" in ptx:  # which only the target for Hopper alone has, and whose tiles start at multiples of 1,024 bytes
        ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx)
        ptx = re.sub(r"\.extern \.shared \.align \d+", ".extern .shared .align 1024", ptx)
    return ptx.replace(symbol, name)


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int
    log: str


def _for_whole_program(ptx: str, architecture: str) -> bytes:
    """Return PTX wrapped as input for link-time optimisation.

    nvJitLink assembles plain PTX as relocatable code. There the slow path of a division is a call to another unit,
    which costs registers, and makes every wgmma of the kernel wait for the one before.
    """
    body = re.split(r"\.address_size 64", ptx, maxsplit=1)[1]
    escaped = re.sub(r'[\\"\n]', lambda match: f"\\{ord(match[0]):02X}", body)
    module = f'{_new_module("wrapper")}\nmodule asm "{escaped}"\n'
    return nvvm.compile_ir([module], arch=f"compute_{architecture}", gen_lto=None)


def assemble(ptx: str, capability: tuple[int, int]) -> Assembled:
    """Assemble PTX into a cubin.

    Drivers load a cubin of any toolkit of their major version, but reject PTX that is newer than they are.
    """
    architecture = "{}{}".format(*capability) + "a" * (".target sm_90a" in ptx)
    options = [f"-arch=sm_{architecture}", "-lto", "-Xptxas=-v", "-no-cache"]
    data = _for_whole_program(ptx, architecture)
    linker = nvjitlink.create(len(options), options)

    def fetched(size: Callable[..., int], fill: Callable[..., None]) -> bytes:
        fill(linker, contents := bytearray(size(linker)))
        return bytes(contents)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, data, len(data), "kernel")
        nvjitlink.complete(linker)
        log = fetched(nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode()
        registers, spilled, stack = (max(map(int, re.findall(rf"(\d+) {what}", log)), default=0) for what in _REPORTED)
        cubin = fetched(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return Assembled(cubin, registers, spilled, stack, log)
    except nvjitlink.nvJitLinkError as error:
        log = fetched(nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode()
        raise RuntimeError(f"a kernel could not be assembled for {options[0]}: {log}") from error
    finally:
        nvjitlink.destroy(linker)
