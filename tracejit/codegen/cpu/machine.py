"""The host's description, and LLVM's code generator for any target."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from tracejit import config
from tracejit.ir.target import CpuTarget


@cache
def host_target() -> CpuTarget:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return CpuTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, config.thread_count())


@cache
def _machine(target: CpuTarget) -> llvm.TargetMachine:
    if target.triple != host_target().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # The vectors are explicit, so a processor's preference for narrower ones must not split them.
    features = target.features + ",-prefer-256-bit" * target.has("avx512f")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.processor, features=features, opt=2, jit=True
    )


def optimized(text: str, target: CpuTarget, is_scalar: bool = False) -> llvm.ModuleRef:
    """Return the module after LLVM's passes.

    The emitter has already vectorised, unrolled and hoisted, so a few clean-up passes are enough. Code that
    `is_scalar` has had none of that, and gets LLVM's usual pipeline.
    """
    machine, module = _machine(target), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if is_scalar:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.slp_vectorization = True
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return module
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, target: CpuTarget, is_scalar: bool = False) -> bytes:
    return _machine(target).emit_object(optimized(text, target, is_scalar))


def assembly(text: str, target: CpuTarget) -> str:
    return _machine(target).emit_assembly(optimized(text, target))
