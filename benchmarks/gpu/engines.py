"""How each library runs a program on `device`, which is "cuda", or "cpu" in a dry run. Nothing here reads a clock.

Every engine gets its data on the device, its images channels-last, and the same leave to use TF32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import OURS
from benchmarks.gpu import card
from benchmarks.gpu.programs import GpuProgram
from benchmarks.programs import Arrays

REFERENCE = "reference"  # not an engine, but it too is given a process
TORCH_COMPILE = ("torch.compile", "reduce-overhead")


class Prepared(NamedTuple):
    place: Callable[[np.ndarray], Any]  # makes a new copy of an input on the device
    call: Callable[..., Any]  # takes placed inputs, and may return before the work is done
    wait: Callable[[Any], object]  # takes the last call's result, and returns once every call is complete
    fetch: Callable[[Any], np.ndarray]  # takes a result
    set_state: Callable[[Arrays], object]
    get_state: Callable[[], Arrays]


class Engine(NamedTuple):
    prepare: Callable[[GpuProgram, str], Prepared]
    packages: tuple[str, ...]
    device_name: Callable[[], str]  # raises if the library cannot use the GPU


def environment(engine: str, device: str) -> dict[str, str]:
    return {
        # The engines share the card, and JAX would take three quarters of it.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_PLATFORMS": device,
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
        "TRACEJIT_DISABLE": "1" if engine == REFERENCE else "0",
    }


def prepare_tracejit(program: GpuProgram, device: str) -> Prepared:
    import tracejit

    weights, state = tracejit.freeze(program.weights()), {}

    @tracejit.compile(strict=True, device=device, precision=program.precision)
    def function(state: Any, *inputs: Any) -> Any:
        return program.apply(np, state or weights, *inputs)

    def place(array: np.ndarray) -> Any:
        if array.ndim == 4:
            array = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
        return tracejit.to_device(array, device)

    def fetch(result: Any) -> np.ndarray:
        array = np.asarray(result)
        # A transposed view would leave the cost of the layout change out of our time.
        if array.ndim == 2 and not array.flags.c_contiguous:
            raise TypeError("the result is not contiguous")
        return array

    def set_state(arrays: Arrays) -> None:
        state.update(tracejit.to_device({name: value.copy() for name, value in arrays.items()}, device))

    wait = card.wait if device == "cuda" else lambda _: None
    return Prepared(place, partial(function, state), wait, fetch, set_state, lambda: tracejit.to_device(state, "cpu"))


def prepare_torch(mode: str | None, program: GpuProgram, device: str) -> Prepared:
    """Prepare a program to run in PyTorch. `mode` is that of torch.compile, or None to run eagerly."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = program.precision == "fast"

    def place(array: np.ndarray) -> Any:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.from_numpy(array).to(device, memory_format=layout, copy=True)

    state = {name: place(value) for name, value in program.state().items()}
    function = program.torch_function(torch, device)
    if mode:
        import torch._inductor.config

        # Earlier workloads would count towards the limit on recompiles, and keep their CUDA graphs' memory.
        torch.compiler.reset()
        # Freezing folds batch norm into the convolution, as tracejit.freeze does.
        torch._inductor.config.freezing = bool(program.weights())
        for tensor in state.values():
            # A function that writes to its arguments gets a CUDA graph only if they never move.
            torch._dynamo.mark_static_address(tensor)
        function = torch.compile(function, mode=mode, fullgraph=True, dynamic=False)
    if device == "cuda":
        torch.cuda.empty_cache()

    def call_as_step(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return function(state, *inputs)

    def fetch(tensor: Any) -> np.ndarray:
        return tensor.detach().cpu().numpy()

    return Prepared(
        place,
        call_as_step if mode == "reduce-overhead" else partial(function, state),
        lambda _: getattr(torch, device).synchronize(),
        fetch,
        lambda arrays: [state[name].copy_(torch.from_numpy(value)) for name, value in arrays.items()],
        lambda: {name: fetch(tensor) for name, tensor in state.items()},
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


ENGINES = {
    OURS: Engine(prepare_tracejit, ("tracejit", "numpy"), tracejit_device),
    "torch eager": Engine(partial(prepare_torch, None), ("torch",), torch_device),
    "torch.compile": Engine(partial(prepare_torch, "default"), ("torch",), torch_device),
    "reduce-overhead": Engine(partial(prepare_torch, "reduce-overhead"), ("torch",), torch_device),
    "jax.jit": Engine(prepare_jax, ("jax", "jaxlib"), jax_device),
}
