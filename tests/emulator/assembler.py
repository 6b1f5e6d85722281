"""Spares emulated kernels most runs of the assembler, which takes half their compile time. The emulator reads PTX."""

import re
from unittest import mock

INSTRUCTION = re.compile(r"^[ \t{]*(?:@\S+\s+)?([a-z][\w.:]*)", re.MULTILINE)

_accepted = {}  # by target: the instructions that the assembler has seen, and a cubin


def assembling_new_instructions():
    """Return a context in which a kernel is assembled only if it has an instruction that no earlier one had.

    Every kernel is said to fit its registers, so its code does not depend on those that came before. A test's own
    calls of `assemble` are real.
    """
    from tracejit.codegen.cuda import compiler
    from tracejit.codegen.cuda.kernel import CudaKernel

    assemble, compile_kernel = compiler.assemble, CudaKernel.compile

    def assemble_if_new(ptx, capability):
        target, instructions = re.search(r"\.target (\w+)", ptx)[1], set(INSTRUCTION.findall(ptx))
        known, cubin = _accepted.get(target, (set(), None))
        if not instructions <= known:
            cubin = assemble(ptx, capability).cubin
            _accepted[target] = known | instructions, cubin
        return compiler.Assembled(cubin, registers=0, spilled_bytes=0, stack_bytes=0, log="")

    sparing = mock.patch.object(compiler, "assemble", assemble_if_new)(compile_kernel)
    return mock.patch.object(CudaKernel, "compile", sparing)
