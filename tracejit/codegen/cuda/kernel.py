"""One launch as a numba.cuda kernel `kernel(p0, p1, ..., scratch)` over a one-dimensional grid.

If a loop moves any of its arguments, a cursor for each follows. That is null, or points at a distance in bytes to add.
The symbolic sizes that its code uses are further parameters, which come first.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
from llvmlite import ir

from tracejit import migrations
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.cuda.sizes import SizeParameters
from tracejit.codegen.cuda.templates import Configuration, Template, choose_template, configurations
from tracejit.codegen.keys import describe, kernel_name
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scratch
from tracejit.codegen.vectors import Vector
from tracejit.ir.assumptions import assuming
from tracejit.ir.executable import Code, Fetch, compile_now
from tracejit.ir.expressions import walk
from tracejit.ir.index import volume
from tracejit.ir.listing import format_launch
from tracejit.ir.plan import ACCESS_BYTES, Launch
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import holds, same
from tracejit.ir.target import CudaTarget

# An image is the cubin followed by the PTX that it was assembled from. The driver reads only the first.
_PTX_MARKER = b"\0PTX\0"
_NARROW = 1 << 30
_REGISTERS = 1 << 16  # of a multiprocessor

_SHELL = """\
def {name}({parameters}):
    shared = cuda.shared.array(0, uint8, alignment=16)
    thread_code({parameters}, shared, cuda.blockIdx.x, cuda.threadIdx.x)
"""
# The packages of the compilers, and the library of a CUDA toolkit that is used where one is missing.
_COMPILERS = {"numba-cuda": None, "nvidia-nvvm": "nvvm", "nvidia-nvjitlink": "nvJitLink"}


@cache
def _toolchain() -> str:
    """Return the installed compilers' versions, without the seconds that importing them takes."""
    from importlib import metadata  # a tenth of the time that importing tracejit would take

    found = []
    for package, library in _COMPILERS.items():
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found += [_library_identity(library)] if library else []
    return ", ".join(found)


def _library_identity(name: str) -> str:
    """Return the file name and size of a toolkit's library, which tell its releases apart."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = os.path.realpath(load_nvidia_dynamic_lib(name).abs_path or "")
        return f"{os.path.basename(path)} {os.path.getsize(path)}"
    except (ImportError, OSError, RuntimeError):  # `explain` needs no compiler
        return f"no {name}"


def _moved(builder: ir.IRBuilder, address: ir.Value, cursor: ir.Value) -> ir.Value:
    word, before = ir.IntType(64), builder.block
    with builder.if_then(builder.icmp_unsigned("!=", cursor, cursor.type(None))):
        loaded, inside = builder.load(builder.bitcast(cursor, word.as_pointer()), align=8), builder.block
    distance = builder.phi(word)
    distance.add_incoming(word(0), before)
    distance.add_incoming(loaded, inside)
    return builder.gep(address, [distance])


def _with_blocks(ptx: str, count: int) -> str:
    """Return a kernel's PTX, asking that a multiprocessor have registers for `count` of its blocks."""
    return re.sub(r"(\.maxntid[^\n]*)(\n\.minnctapersm \d+)?", rf"\1\n.minnctapersm {count}", ptx)


def ptx_of(code: Code) -> str | None:
    """Return the PTX that a kernel was assembled from. A call of cuBLASLt has none."""
    _, marker, ptx = code.object_code.rpartition(_PTX_MARKER)
    return ptx.rstrip(b"\0").decode() if marker else None


@contextmanager
def choosing_for(launch: Launch) -> Iterator[None]:
    """Enclose a choice that rests on a kernel's own symbols. Its guards become the plan's."""
    if not launch.sizes:
        yield
        return
    with assuming(launch.values) as assumptions:
        yield
    is_suited = holds(assumptions.guards, dict(launch.sizes))
    assert is_suited


class CudaKernel:
    def __init__(self, launch: Launch, target: CudaTarget, tiles: Configuration | None = None) -> None:
        self._launch, self._target, kernel = launch, target, launch.kernel
        self.sizes, self.values = launch.sizes, launch.values
        with choosing_for(launch):
            self._tiles = tiles or next(iter(configurations(kernel, target)), None)
        # A product's padded window starts at an offset that its width decides. That is not worth a size class.
        remainders = [offset * buffer.type.dtype.itemsize % ACCESS_BYTES for buffer, offset in launch.arguments]
        aligned = [same(remainder, 0) if kernel.product else remainder == 0 for remainder in remainders]
        self._aligned = frozenset(parameter for parameter, is_aligned in zip(launch.parameters, aligned) if is_aligned)
        details = f"{aligned} {sorted(launch.moving)} {self._tiles} {_toolchain()}"
        self.description = describe(f"{format_launch(launch)}\n{details}", target)
        self._name = kernel_name(self.description)

    def for_launch(self, launch: Launch) -> CudaKernel:
        """Return the kernel for the sizes of another launch. Its arguments are still the least aligned of all."""
        return CudaKernel(self._launch._replace(sizes=launch.sizes), self._target)

    def _template(self, tiles: Configuration | None = None) -> Template:
        return choose_template(self._launch.kernel, tiles or self._tiles, self._target, self._aligned)

    def _index_dtype(self) -> np.dtype:
        """Return the dtype of indices.

        A GPU has no 64-bit integer unit, so indices are 32 bits wherever they fit.
        """
        kernel, product = self._launch.kernel, self._launch.kernel.product
        if isinstance(kernel, RoutineKernel):  # whose counters are Python's integers
            return np.dtype(np.int64)
        expressions = [*kernel.expressions, *walk([product.left, product.right] if product else [])]
        bounds = [index.magnitude for expression in expressions for index in expression.indices]
        bounds += [
            volume(kernel.axes + (() if kernel.chain else kernel.inner)),
            volume(product.depth) if product else 0,
        ]
        spans = [parameter.span for parameter in self._launch.parameters if parameter.span]
        bounds += [bound * sign for span in spans for bound in span for sign in (1, -1)]
        return np.dtype(np.int32 if all(bound < _NARROW for bound in set(bounds)) else np.int64)

    def _shell(self) -> str:
        """Return the numba.cuda function whose one intrinsic is the kernel's code."""
        numbers = range(len(self._launch.parameters))
        cursors = [f"cursor{number}" for number in numbers if self._launch.moving]
        parameters = [*[f"p{number}" for number in numbers], "scratch", *cursors]
        return _SHELL.format(name=self._name, parameters=", ".join(parameters))

    def _lighter(self, own: Configuration | None) -> Configuration | None:
        """Return the best configuration that needs fewer registers and gives the same bits, if there is one.

        Whether a kernel spills differs between its generic and its specialised code, so it must decide no rounding.
        """
        return next((t for t in configurations(self._launch.kernel, self._target) if own and t.is_lighter(own)), None)

    def compile(self, fetch: Fetch = compile_now) -> Code:
        with assuming(self.values) as assumptions:
            code = self._compiled(self._tiles)
        return code._replace(guards=assumptions.guards, hard_guards=assumptions.hard_guards)

    def _compiled(self, tiles: Configuration | None) -> Code:
        from tracejit.codegen.cuda import compiler

        template, parameters, dtype = self._template(tiles), self._launch.parameters, self._index_dtype()
        scopes, sizes = [], []

        def thread_code(builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
            sizes.append(SizeParameters(builder))
            addresses = list(arguments[: len(parameters)])
            scratch, *cursors, shared, block, thread = arguments[len(parameters) :]
            for position in sorted(self._launch.moving):
                addresses[position] = _moved(builder, addresses[position], cursors[position])
            scope = CudaScope(
                builder=builder,
                pointers={p: Pointer(builder, address, p.type.dtype) for p, address in zip(parameters, addresses)},
                index_dtype=dtype,
                block=Vector(builder, block, np.dtype(np.int32)).convert(dtype),
                thread=Vector(builder, thread, np.dtype(np.int32)).convert(dtype),
                shared=Scratch(builder, shared),
                scratch=Scratch(builder, scratch),
                aligned=self._aligned,
                capability=self._target.capability,
            )
            scopes.append(scope)
            template.emit(scope)

        capability = self._target.capability
        ptx = compiler.to_ptx(self._shell(), self._name, thread_code, template.threads, capability)
        assembled = compiler.assemble(ptx := sizes[0].declared(ptx), capability)
        if assembled.spilled_bytes:  # perhaps only because the assembler wished for more blocks at a time
            assembled = compiler.assemble(ptx := _with_blocks(ptx, 1), capability)
        if assembled.spilled_bytes and (lighter := self._lighter(tiles)):
            return self._compiled(lighter)
        # A few registers too many would leave one block to a multiprocessor, and nothing to run at its barriers.
        alone = 2 * assembled.registers * template.threads > _REGISTERS
        if alone and 2 * scopes[0].shared.size < self._target.shared_bytes:
            paired = _with_blocks(ptx, 2)
            if not (tighter := compiler.assemble(paired, capability)).spilled_bytes:
                ptx, assembled = paired, tighter
        image = assembled.cubin + _PTX_MARKER + ptx.encode() + b"\0"
        scratch_bytes, shared_bytes = scopes[0].scratch.size, scopes[0].shared.size
        return Code(
            image, self._name, template.blocks, scratch_bytes, template.threads, shared_bytes, sizes=sizes[0].texts
        )


__getattr__ = migrations.finder(__name__)
