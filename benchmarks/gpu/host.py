"""The host's time for a cached call on the GPU, measured with a CUDA driver that does nothing.

    python -m benchmarks.gpu.host

It needs the `cuda` extra and a C compiler, but no GPU. A real driver adds its own time for each call that is counted.
"""

import ctypes
import itertools
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tracejit
from tracejit import nn

_DISTINCT = 9  # inputs in turn: more than a program has instances of its graph, so each call is patched

# It poses as an H100, hands out addresses, and reports at once that a call's one test has held.
_DRIVER = r"""
#include <stdlib.h>
#include <string.h>
typedef unsigned long long word;
word calls;
static word next = 1ULL << 46, *mailbox;

static int nothing(void) { return calls++, 0; }
static int context(void) { return 0; }
static int one(int *result) { return *result = 1, 0; }
static int zero(int *result) { return *result = 0, 0; }
static int name(char *result) { return *result = 0, 0; }
static int attribute(int *result, int which) {
    return *result = which == 16 ? 132 : which == 75 ? 9 : which == 97 ? 227 << 10 : 0, 0;
}
static int handle(word *result) { return *result = next += 1ULL << 30, calls++, 0; }
static int page_locked(void **result, size_t size) {
    *result = malloc(size);
    if (size == 8) mailbox = *result;
    return 0;
}
static int conditional(word *result, word graph, word after, word edges, word count, word *parameters) {
    return parameters[4] = (word)&next, handle(result);
}
static int launch(void) {
    if (mailbox) *mailbox = 1;
    return nothing();
}
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

int cuGetProcAddress_v2(const char *wanted, void **function, int version, word flags, int *status) {
    struct { const char *name; void *function; } known[] = {
        {"cuDriverGetVersion", cuDriverGetVersion}, {"cuDeviceGetCount", one}, {"cuDeviceGet", zero},
        {"cuDeviceGetName", name}, {"cuDeviceGetAttribute", attribute}, {"cuMemAlloc", handle},
        {"cuCtxPushCurrent", context}, {"cuCtxPopCurrent", context}, {"cuMemHostAlloc", page_locked},
        {"cuGraphAddNode", conditional}, {"cuGraphLaunch", launch},
    };
    *function = nothing;
    for (size_t n = 0; n < sizeof known / sizeof *known; n++)
        if (!strcmp(wanted, known[n].name)) *function = known[n].function;
    if (status) *status = 0;
    return 0;
}
"""


def load_idle_driver() -> ctypes.c_uint64:
    """Make the idle driver this process's libcuda, and return its count of calls, other than changes of context."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{path.name}", "-o", str(path), "-xc", "-"]
        subprocess.run(command, input=_DRIVER, text=True, check=True)
        return ctypes.c_uint64.in_dll(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL), "calls")


def _on_gpu(*shape: int, dtype: Any = np.float32) -> Any:
    return tracejit.to_device(np.zeros(shape, dtype), "cuda")


def _scale(x: Any, factor: float = 2) -> Any:
    return x * factor


def _increment(x: Any) -> None:
    x += 1


def _recurrence(state: Any, weights: Any, xs: Any) -> Any:
    def step(state: Any, x: Any) -> tuple[Any, Any]:
        state = np.tanh(state @ weights + x)
        return state, state

    return tracejit.scan(step, state, xs)


def _train(weights: Any, x: Any, labels: Any) -> Any:
    loss, gradient = tracejit.value_and_grad(lambda w: nn.softmax_cross_entropy(x @ w, labels).mean())(weights)
    weights -= 0.1 * gradient
    return loss


def cases() -> Iterator[tuple[str, Callable[..., Any], list[tuple]]]:
    """Yield each case's name, its function, and the arguments that its calls take in turn."""
    x, weights = _on_gpu(64, 64), _on_gpu(64, 64)
    others = [(_on_gpu(64, 64),) for _ in range(_DISTINCT)]
    yield "a write in place", _increment, [(x,)]
    yield "one result", _scale, [(x,)]
    yield "one result, and another input each time", _scale, others
    yield "three kernels, and another input each time", lambda x: np.tanh(x @ x) @ x @ x, others
    yield "a Python float that stays", _scale, [(x, 0.5)]
    yield "a Python float that changes", _scale, [(x, 0.5), (x, 0.25)]
    yield "a NumPy input of 16 KB", np.add, [(x, np.zeros((64, 64), np.float32))]
    yield "160 inputs and results", lambda xs: [*map(_scale, xs)], [([_on_gpu(64, 64) for _ in range(160)],)]
    yield "a training step, labels on the host", _train, [(weights, x, np.zeros(64, np.int64))]
    yield "a training step, labels on the GPU", _train, [(weights, x, _on_gpu(64, dtype=np.int64))]
    sequences = [(x, weights, _on_gpu(1000, 64, 64)) for _ in range(_DISTINCT)]
    yield "a scan of 1,000 steps", _recurrence, sequences[:1]
    yield "the same, and another input each time", _recurrence, sequences


def _caller(function: Callable[..., Any], arguments: list[tuple]) -> Callable[[], None]:
    """Return a function that makes one call. It holds each result until the next is made, as a loop would."""
    compiled, turns, held = tracejit.compile(function, strict=True), itertools.cycle(arguments), [None]

    def call() -> None:
        held[0] = compiled(*next(turns))

    return call


def main() -> None:
    driver_calls = load_idle_driver()
    print(f"{'':44}{'us':>8}{'driver calls':>14}")
    for name, function, arguments in cases():
        timeit.timeit(call := _caller(function, arguments), number=10)
        before, repeats, number = driver_calls.value, 40, 50
        seconds = min(timeit.repeat(call, repeat=repeats, number=number)) / number
        print(f"{name:44}{seconds * 1e6:8.1f}{(driver_calls.value - before) / repeats / number:14.0f}", flush=True)


if __name__ == "__main__":
    main()
