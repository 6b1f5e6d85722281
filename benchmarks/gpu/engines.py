"""How each library runs a program on `device`, which is "cuda", or "cpu" in a dry run. Nothing here reads a clock.

Every engine gets its data on the device, its images channels-last, and the same leave to use TF32.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import OURS
from benchmarks.gpu import card
from benchmarks.gpu.programs import GpuProgram
from benchmarks.programs import JAX, TORCH, TORCH_COMPILE, Arrays, from_tensor, to_tensor

REFERENCE = "reference"  # not a library, but it too is given processes
REDUCE_OVERHEAD = "reduce-overhead"
PYTORCH = TORCH, TORCH_COMPILE, REDUCE_OVERHEAD


class Prepared(NamedTuple):
    place: Callable[[np.ndarray], Any]  # makes a new copy of an input on the device
    call: Callable[..., Any]  # takes placed inputs, and may return before the work is done
    wait: Callable[[Any], object]  # takes the last call's result, and returns once every call is complete
    fetch: Callable[[Any], np.ndarray]  # takes one array of a result
    set_state: Callable[[Arrays], object]
    get_state: Callable[[], Arrays]
    profile: Callable[..., object] | None = None  # takes placed inputs, and returns the time of each kernel


class Library(NamedTuple):
    """What the engines that can share a process have in common."""

    packages: tuple[str, ...]
    device_name: Callable[[], str]  # raises if the library cannot use the GPU
    release: Callable[[], object]  # gives back the device memory of earlier programs


class Engine(NamedTuple):
    prepare: Callable[[GpuProgram, str], Prepared]
    library: str


def environment(library: str, device: str, threads: int) -> dict[str, str]:
    names = "TORCHINDUCTOR_COMPILE_THREADS", "TRACEJIT_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(threads)) | {
        # The engines share the card, and JAX would take three quarters of it.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_PLATFORMS": device,
        "TRACEJIT_DISABLE": "1" if library == REFERENCE else "0",
    }


def prepare_tracejit(program: GpuProgram, device: str) -> Prepared:
    import tracejit

    function = tracejit.compile(program.in_tracejit(), strict=True, device=device, precision=program.precision)
    state: dict[str, Any] = {}
    held = tracejit.freeze(weights) if (weights := program.weights()) else state

    def place(array: np.ndarray) -> Any:
        if array.ndim == 4 and program.has_images:
            array = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
        return tracejit.to_device(array, device) if device == "cuda" else array.copy(order="K")

    def fetch(result: Any) -> np.ndarray:
        array = np.asarray(result)
        # A transposed view would leave the cost of the layout change out of our time.
        if array.ndim == 2 and not array.flags.c_contiguous:
            raise TypeError("the result is not contiguous")
        return array

    return Prepared(
        place,
        partial(function, held),
        card.wait if device == "cuda" else lambda _: None,
        fetch,
        lambda arrays: state.update({name: place(value) for name, value in arrays.items()}),
        lambda: {name: np.asarray(value) for name, value in state.items()},
        partial(function.profile, held),
    )


def prepare_torch(mode: str | None, program: GpuProgram, device: str) -> Prepared:
    """Prepare a program to run in PyTorch. `mode` is that of torch.compile, or None to run eagerly."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = program.precision == "fast"

    def place(array: np.ndarray) -> Any:
        layout = torch.channels_last if array.ndim == 4 and program.has_images else torch.contiguous_format
        return to_tensor(torch, array).to(device, memory_format=layout, copy=True)

    def compile(function: Any) -> Any:
        if mode is None:
            return function
        importlib.import_module("torch._inductor.config")
        # Freezing folds batch norm into the convolution, as tracejit.freeze does.
        torch._inductor.config.freezing = bool(program.weights())
        for tensor in given.values():
            # A function that writes to its arguments gets a CUDA graph only if they never move.
            torch._dynamo.mark_static_address(tensor)
        compiled = torch.compile(function, mode=mode, fullgraph=True, dynamic=False)

        def call_as_step(*arguments: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*arguments)

        return call_as_step if mode == REDUCE_OVERHEAD else compiled

    given = {name: place(value) for name, value in program.state().items()}
    function, state = program.torch_form_on(torch, device, compile, given)
    return Prepared(
        place,
        function,
        lambda _: getattr(torch, device).synchronize(),
        partial(from_tensor, torch),
        lambda arrays: [state[name].copy_(to_tensor(torch, value)) for name, value in arrays.items()],
        lambda: {name: from_tensor(torch, tensor) for name, tensor in state.items()},
    )


def prepare_jax(program: GpuProgram, device: str) -> Prepared:
    import jax

    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if program.precision == "fast" else "highest")
    weights = program.weights()
    state: dict[str, Any] = {}

    # Donating the state lets XLA update it in place.
    @partial(jax.jit, donate_argnums=0)
    def function(state: Any, *inputs: Any) -> Any:
        return program.in_jax(jax, state or weights, *inputs), state

    def call(*inputs: Any) -> Any:
        nonlocal state
        result, state = function(state, *inputs)
        return result

    def fetch(result: Any) -> np.ndarray:
        return np.moveaxis(np.asarray(result), -1, 1) if result.ndim == 4 else np.asarray(result)

    return Prepared(
        lambda array: jax.numpy.array(np.moveaxis(array, 1, -1) if array.ndim == 4 else array),
        call,
        lambda result: jax.block_until_ready((result, state)),
        fetch,
        lambda arrays: state.update({name: jax.numpy.array(value) for name, value in arrays.items()}),
        lambda: {name: np.array(value) for name, value in state.items()},
    )


def tracejit_device() -> str:
    import tracejit

    tracejit.compile(np.negative, device="cuda")(np.zeros(1))  # says what is missing, if anything is
    return card.name()


def torch_device() -> str:
    import torch

    return torch.cuda.get_device_name()


def jax_device() -> str:
    import jax

    return jax.devices("cuda")[0].device_kind


def release_tracejit() -> None:
    import tracejit

    tracejit.empty_cache()


def release_torch() -> None:
    import torch

    # Earlier workloads would count towards the limit on recompiles, and keep their CUDA graphs' memory.
    torch.compiler.reset()
    torch.cuda.empty_cache()


LIBRARIES = {
    OURS: Library(("tracejit", "numpy"), tracejit_device, release_tracejit),
    "PyTorch": Library(("torch",), torch_device, release_torch),
    "JAX": Library(("jax", "jaxlib"), jax_device, lambda: None),
}
ENGINES = {
    OURS: Engine(prepare_tracejit, OURS),
    TORCH: Engine(partial(prepare_torch, None), "PyTorch"),
    TORCH_COMPILE: Engine(partial(prepare_torch, "default"), "PyTorch"),
    REDUCE_OVERHEAD: Engine(partial(prepare_torch, REDUCE_OVERHEAD), "PyTorch"),
    JAX: Engine(prepare_jax, "JAX"),
}
