"""How each library runs a program, set up as its experts would. Nothing here reads a clock.

tracejit gets what its users get: contiguous NumPy arrays in, a new one out, and the default allocator.
Each peer gets its inputs in the container and layout that it prefers, outside the timed call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.programs import Program

OURS = "tracejit"

# Peers are commonly deployed with a caching allocator. These settings make glibc keep freed memory too, so
# that a peer is not charged for page faults that such an allocator would spare it.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_THREAD_VARIABLES = (
    "TRACEJIT_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)


class Prepared(NamedTuple):
    call: Callable[[], Any]  # timed; returns only once the result is complete
    to_numpy: Callable[[Any], np.ndarray] = np.asarray  # not timed


class Engine(NamedTuple):
    prepare: Callable[[Program, int], Prepared]  # takes the program and the number of threads
    packages: tuple[str, ...]


def environment(engine: str, threads: int) -> dict[str, str]:
    """Settings that libraries read once, as they load, and so must be there when the worker starts."""
    settings = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    if engine == OURS:
        return settings
    return settings | _KEEP_FREED_MEMORY | {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_FREEZING": "1"}


def prepare_tracejit(program: Program, threads: int) -> Prepared:
    import tracejit

    weights = tracejit.freeze(program.weights())

    @tracejit.compile(strict=True)
    def function(*inputs: np.ndarray) -> np.ndarray:
        return program.apply(np, weights, *inputs)

    def require_ordinary(result: Any) -> np.ndarray:
        # A transposed view would leave the cost of the layout change out of our time.
        if type(result) is not np.ndarray or not result.flags.c_contiguous:
            raise TypeError("the result is not a contiguous NumPy array")
        return result

    return Prepared(partial(function, *program.inputs()), require_ordinary)


def prepare_numpy(program: Program, threads: int) -> Prepared:
    return Prepared(partial(program.apply, np, program.weights(), *program.inputs()))


def prepare_jax(program: Program, threads: int) -> Prepared:
    import jax

    function = jax.jit(partial(program.apply, jax.numpy, program.weights()))
    inputs = jax.device_put(program.inputs())
    return Prepared(lambda: function(*inputs).block_until_ready())


def prepare_torch_compile(program: Program, threads: int) -> Prepared:
    import torch

    torch.set_num_threads(threads)
    # The same as `no_grad` around every call, without the cost of entering it.
    torch.set_grad_enabled(False)
    # Earlier workloads would count towards the limit on recompiles, past which PyTorch runs eagerly.
    torch.compiler.reset()
    module = program.torch_module().eval().to(memory_format=torch.channels_last)
    inputs = [torch.from_numpy(value) for value in program.inputs()]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    return Prepared(partial(torch.compile(module, fullgraph=True, dynamic=False), *inputs), torch.Tensor.numpy)


def prepare_onnxruntime(program: Program, threads: int) -> Prepared:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    inputs = {f"input{position}": value for position, value in enumerate(program.inputs())}
    graph = helper.make_graph(
        program.onnx_nodes(),
        "program",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in program.weights().items()],
    )
    # The onnx package defaults to its newest format, which the runtime often cannot read yet.
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    # With both ends bound, a call neither converts its inputs nor allocates its result.
    output = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(session.run(None, inputs)[0]))
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_ortvalue_output("output", output)
    return Prepared(partial(session.run_with_iobinding, binding), lambda _: output.numpy())


ENGINES = {
    OURS: Engine(prepare_tracejit, ("tracejit", "llvmlite", "numba")),
    "numpy": Engine(prepare_numpy, ("numpy",)),
    "jax.jit": Engine(prepare_jax, ("jax", "jaxlib")),
    "torch.compile": Engine(prepare_torch_compile, ("torch",)),
    "onnxruntime": Engine(prepare_onnxruntime, ("onnxruntime", "onnx")),
}
