"""What the processor can do at best: fused multiply-adds in registers, and copies. Each is the best of a few tries."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

TRIES = 5
# Enough independent sums to hide the latency of two units, and few enough for sixteen registers.
CHAINS = 12
ITERATIONS = 200_000
# Below this, a copy's time is mostly the call that starts it.
SMALLEST_COPY = 128 << 10


def _best_rate(tasks: list[Callable[[], object]], seconds: float) -> float:
    """Return the calls per second, with each task repeated on a thread of its own. The tasks must release the GIL."""

    def repeat(task: Callable[[], object], deadline: float) -> int:
        count = 0
        while not count or time.perf_counter() < deadline:
            task()
            count += 1
        return count

    rates = []
    with ThreadPoolExecutor(len(tasks)) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            count = sum(pool.map(repeat, tasks, [start + seconds / TRIES] * len(tasks)))
            rates.append(count / (time.perf_counter() - start))
    return max(rates)


def _multiply_add_loop(lanes: int) -> str:
    """Compile a loop of nothing but multiply-adds.

    The sums come from memory and return to it, so that none can be folded, merged or dropped.
    """
    vector, fma, chains = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32", range(CHAINS)
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        f'define void @spin(ptr %memory) "min-legal-vector-width"="{32 * lanes}" {{',
        "entry:",
        f"%factor = load volatile {vector}, ptr %memory, align 4",
        *(f"%first{chain} = load volatile {vector}, ptr %memory, align 4" for chain in chains),
        "br label %loop",
        "loop:",
        "%done = phi i64 [0, %entry], [%count, %loop]",
        *(f"%old{chain} = phi {vector} [%first{chain}, %entry], [%new{chain}, %loop]" for chain in chains),
        *(f"%new{c} = call {vector} {fma}({vector} %factor, {vector} %factor, {vector} %old{c})" for c in chains),
        "%count = add i64 %done, 1",
        f"%more = icmp ult i64 %count, {ITERATIONS}",
        "br i1 %more, label %loop, label %exit",
        "exit:",
        *(f"store volatile {vector} %new{chain}, ptr %memory, align 4" for chain in chains),
        "ret void",
        "}",
    ]
    return "\n".join(lines)


def peak_operations(threads: int, seconds: float) -> float:
    """Return the processor's peak in float32 operations per second, with a multiply-add as two."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=llvm.get_host_cpu_name(), features=features.flatten(), jit=True)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_multiply_add_loop(lanes)), machine) as engine:
        engine.finalize_object()
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
        zeros = (ctypes.c_float * lanes)()
        return 2 * lanes * CHAINS * ITERATIONS * _best_rate([lambda: spin(zeros)] * threads, seconds)


def copy_bandwidth(bytes_moved: int, threads: int, seconds: float) -> float | None:
    """Return the bytes read plus bytes written per second, by a copy that moves as many and so fits the same cache."""
    size = bytes_moved // (2 * threads)
    if size < SMALLEST_COPY:
        return None

    def copier() -> Callable[[], None]:
        source, target = np.ones((2, size), np.uint8)
        return lambda: np.copyto(target, source)

    return 2 * size * _best_rate([copier() for _ in range(threads)], seconds)
