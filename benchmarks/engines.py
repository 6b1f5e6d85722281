"""How each library runs a program, set up as its experts would. Nothing here reads a clock.

tracejit gets what its users get: contiguous NumPy arrays in, and new ones out.
Each peer gets its inputs in the container and layout that it prefers, outside the timed call.
"""

import copy
import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.programs import (
    JAX,
    NUMBA,
    NUMBA_PARALLEL,
    NUMPY,
    ONNX_RUNTIME,
    OPENVINO,
    TORCH,
    TORCH_COMPILE,
    Arrays,
    Program,
    from_tensor,
    named,
    to_tensor,
)
from benchmarks.whole_programs import WholeProgram, outcome

OURS = "tracejit"

# Engines are commonly deployed with a caching allocator. These settings make glibc keep freed memory too, so
# that none is charged for page faults that such an allocator would spare it. Only the first arena can keep a
# block of 64 MB, and JAX allocates on other threads, so they all share that one.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
# By default glibc comes to serve blocks of up to 32 MB from a heap, whose holes can be most of a peak. With this,
# an array's pages go back when it is freed, so that a peak is what the engine holds at one time.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
_THREAD_VARIABLES = (
    "TRACEJIT_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)


class Prepared(NamedTuple):
    call: Callable[[], Any]  # timed; returns only once the result is complete
    fetch: Callable[[Any], Arrays]  # a call's result and the present state
    restore: Callable[[], None] = lambda: None  # brings back the initial state
    spends_state: bool = False  # so that it must be restored before every call
    compiled: Any = None  # the function that tracejit calls
    held: tuple[Any, ...] = ()  # its arguments before the inputs


# Whatever an engine does with the weights before its first call. It counts as compiling.
Start = Callable[[], Prepared]


class Engine(NamedTuple):
    load: Callable[[Program, int], Start]  # makes the arrays, given the program and the number of threads
    packages: tuple[str, ...]
    use_cache: Callable[[Path], None] = lambda _: None  # forgets compiled code, except what this folder has
    compiles: bool = True


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def environment(threads: int) -> dict[str, str]:
    """Return the settings that libraries read once, as they load, and so must be there when the worker starts."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TORCHINDUCTOR_FREEZING": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",  # or importing it would report to its makers
        "ORT_DISABLE_TELEMETRY": "1",
    }


def _restorer(state: Arrays) -> Callable[[], None]:
    initial = {name: value.copy() for name, value in state.items()}

    def restore() -> None:
        for name, value in initial.items():
            state[name][...] = value

    return restore


def _load_whole(program: WholeProgram, compile: Callable[[Any], Any]) -> Start:
    initial = program.inputs()
    arguments = copy.deepcopy(initial)

    def restore() -> None:
        arguments[:] = copy.deepcopy(initial)

    def start() -> Prepared:
        function = compile(program.application.function)
        return Prepared(lambda: function(*arguments), partial(outcome, arguments=arguments), restore, True, function)

    return start


def load_tracejit(program: Program, threads: int) -> Start:
    import tracejit

    if isinstance(program, WholeProgram):
        return _load_whole(program, tracejit.compile(strict=True))
    function, weights, state, inputs = program.in_tracejit(), program.weights(), program.state(), program.inputs()
    restore = _restorer(state)

    def fetch(result: Any) -> Arrays:
        # A transposed view would leave the cost of the layout change out of our time.
        for value in named(result).values():
            if not isinstance(value, np.ndarray | np.generic) or not value.flags.c_contiguous:
                raise TypeError("the result is not a contiguous NumPy array")
        return named(result) | state

    def start() -> Prepared:
        if held := tracejit.freeze(weights) or state:
            call = partial(tracejit.compile(function, strict=True), held, *inputs)
        else:
            call = partial(tracejit.compile(lambda *arrays: function(None, *arrays), strict=True), *inputs)
        return Prepared(call, fetch, restore, compiled=call.func, held=(held,) if held else ())

    return start


def use_tracejit_cache(folder: Path) -> None:
    """Make tracejit compile into this folder. Code in memory is looked up by its folder too."""
    os.environ["TRACEJIT_CACHE_DIR"] = str(folder)


def load_numpy(program: Program, threads: int) -> Start:
    if isinstance(program, WholeProgram):
        return _load_whole(program, lambda function: function)
    state = program.state()
    call = partial(program.apply, np, program.weights() | state, *program.inputs())
    return partial(Prepared, call, lambda result: named(result) | state, _restorer(state))


def load_numba(program: Program, threads: int, parallel: bool = False) -> Start:
    import numba

    from benchmarks.science.for_numba import jitted, with_prange

    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    if isinstance(program, WholeProgram):
        return _load_whole(program, with_prange if parallel else jitted)
    # Nothing else is timed, but the compiler is started on a trivial function.
    return partial(Prepared, partial(numba.njit(lambda x: x + x, parallel=parallel), program.inputs()[0]), named)


def load_jax(program: Program, threads: int) -> Start:
    import jax

    jax.config.update("jax_enable_x64", program.dtype is np.float64)
    images, kernels = (0, 2, 3, 1), (2, 3, 1, 0)

    def place(arrays: Any, axes: tuple[int, ...]) -> Any:
        # JAX may adopt an array's memory, and a donated state is then overwritten.
        return jax.device_put(jax.tree.map(lambda x: (x.transpose(axes) if x.ndim == 4 else x).copy(), arrays))

    def retrieve(arrays: dict[str, Any], axes: tuple[int, ...]) -> Arrays:
        return {name: np.array(x.transpose(np.argsort(axes)) if x.ndim == 4 else x) for name, x in arrays.items()}

    inputs, weights, initial = place(program.inputs(), images), place(program.weights(), kernels), program.state()
    state = place(initial, kernels)

    def updating(held: Any, *inputs: Any) -> Any:
        return program.in_jax(jax, held, *inputs), held

    step, pure = jax.jit(updating, donate_argnums=0), jax.jit(partial(program.in_jax, jax))

    def call_step() -> Any:
        nonlocal state
        result, state = jax.block_until_ready(step(state, *inputs))
        return result

    def call_pure() -> Any:
        result = pure(weights, *inputs)
        # One computation makes every result, and the method is quicker than jax.block_until_ready.
        (result[0] if type(result) is tuple else result).block_until_ready()
        return result

    def restore() -> None:
        nonlocal state
        state = jax.block_until_ready(place(initial, kernels))

    def fetch(result: Any) -> Arrays:
        return retrieve(named(result), images) | retrieve(state, kernels)

    return partial(Prepared, call_step if initial else call_pure, fetch, restore)


def forget_jax(folder: Path) -> None:
    import jax

    jax.clear_caches()


def load_torch(program: Program, threads: int, compiled: bool = False) -> Start:
    import torch

    torch.set_num_threads(threads)
    # The same as `no_grad` around every call, without the cost of entering it. A training step turns it back on.
    torch.set_grad_enabled(False)
    compile = partial(torch.compile, fullgraph=True, dynamic=False) if compiled else lambda function: function
    function, tensors = program.torch_form(torch, compile)
    inputs = [to_tensor(torch, value) for value in program.inputs()]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    state = {name: tensor.detach().numpy() for name, tensor in tensors.items()}

    def fetch(result: Any) -> Arrays:
        return {name: from_tensor(torch, tensor) for name, tensor in named(result).items()} | state

    prepared = Prepared(partial(function, *inputs), fetch, _restorer(state))
    return lambda: prepared


def use_inductor_cache(folder: Path) -> None:
    import torch
    from torch._inductor.utils import clear_caches

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    # Earlier workloads would also count towards the limit on recompiles.
    torch.compiler.reset()
    clear_caches()


def export_to_onnx(program: Program) -> bytes:
    import torch

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return function(*inputs)

    function = program.onnx_form(torch)
    module = function if isinstance(function, torch.nn.Module) else Wrapper()
    inputs, file = tuple(map(torch.from_numpy, program.inputs())), io.BytesIO()
    # The tracing exporter takes a second or two, where the newer one takes as long as torch.compile.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module.eval(), inputs, file, opset_version=20, dynamo=False)
    return file.getvalue()


def onnxruntime_session(model: bytes | str, threads: int) -> Any:
    """Load an ONNX model, or the file of one, with every graph optimisation."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def load_onnxruntime(program: Program, threads: int) -> Start:
    import onnxruntime

    model, inputs = export_to_onnx(program), program.inputs()

    def start() -> Prepared:
        session = onnxruntime_session(model, threads)
        # With both ends bound, a call neither converts its inputs nor allocates its result.
        binding, (result,) = session.io_binding(), session.get_outputs()
        for declared, value in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_cpu_input(declared.name, value)
        binding.bind_output(result.name)
        session.run_with_iobinding(binding)
        output = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(binding.get_outputs()[0].numpy()))
        binding.bind_ortvalue_output(result.name, output)
        return Prepared(partial(session.run_with_iobinding, binding), lambda _: named(output.numpy().copy()))

    return start


def openvino_request(model: bytes | str, threads: int) -> Any:
    """Compile an ONNX model, or the file of one, for the lowest latency in float32."""
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it would leave out a core's second thread, which the others use
    }
    core = openvino.Core()
    return core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()


def load_openvino(program: Program, threads: int) -> Start:
    import openvino

    model, inputs = export_to_onnx(program), program.inputs()

    def start() -> Prepared:
        request = openvino_request(model, threads)
        # With both ends shared, a call copies neither its inputs nor its result.
        for position, value in enumerate(inputs):
            request.set_input_tensor(position, openvino.Tensor(value, shared_memory=True))
        return Prepared(partial(request.infer, share_outputs=True), lambda outputs: named(outputs[0].copy()))

    return start


ENGINES = {
    OURS: Engine(load_tracejit, ("tracejit", "llvmlite", "numba"), use_tracejit_cache),
    NUMPY: Engine(load_numpy, ("numpy",), compiles=False),
    NUMBA: Engine(load_numba, ("numba", "scipy")),
    NUMBA_PARALLEL: Engine(partial(load_numba, parallel=True), ("numba",)),
    TORCH: Engine(load_torch, ("torch",), compiles=False),
    TORCH_COMPILE: Engine(partial(load_torch, compiled=True), ("torch",), use_inductor_cache),
    JAX: Engine(load_jax, ("jax", "jaxlib"), forget_jax),
    ONNX_RUNTIME: Engine(load_onnxruntime, ("onnxruntime", "onnx", "torch")),
    OPENVINO: Engine(load_openvino, ("openvino", "onnx", "torch")),
}
