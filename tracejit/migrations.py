"""Opens the pickles of release 9eea3a6, which name modules and fields that have since moved."""

import importlib
import sys
import types
from functools import partial
from typing import Any

# For each module that such a pickle may name: the module where each of its names is now.
_MOVED = {
    "tracejit.benchmarking": {"Benchmark": "commands.benchmark"},
    "tracejit.compiled": {"Compiled": "migrations", "CacheInfo": "jit.compiled", "_Method": "jit.compiled"},
    "tracejit.ir.ops.control": {
        **dict.fromkeys(["Call", "CustomRule", "LinearCall"], "ir.ops.calls"),
        "Independent": "ir.ops.selection",
    },
    "tracejit.ir.ops.looping": {"Cond": "ir.ops.cond", "Scan": "ir.ops.scan"},
    "tracejit.measuring": {},
    "tracejit.measuring.profile": {"Profile": "debug.profile", "Timing": "debug.profile"},
    "tracejit.pytorch": {"TorchFunction": "interop.torch"},
}


def _find(module: str, name: str) -> Any:
    if (home := _MOVED[module].get(name)) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _compiled if home == "migrations" else _find_current(home, name)


def install() -> None:
    """Let `pickle` find the modules that have moved."""
    for name in _MOVED:
        sys.modules[name] = module = types.ModuleType(name)
        vars(module)["__getattr__"] = partial(_find, name)


def _compiled(function: Any, *options: Any) -> Any:
    """Rebuild a compiled function whose options were stored one by one."""
    return _find_current("jit.compiled", "Compiled")(function, _find_current("jit.options", "Options")(*options))


def _find_current(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"tracejit.{module}"), name)


def kernel_report(state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored state of a `KernelReport` in today's form."""
    if (code := state.pop("_generated", None)) is None:
        return state
    kernel = vars(code._launch.kernel)
    if "limits" in kernel:
        kernel["dynamic_bounds"] = kernel.pop("limits")
    if kernel["product"] and "tolerant" in (product := vars(kernel["product"])):
        product["precision"] = "default" if product.pop("tolerant") else "highest"
    vars(code).pop("_template", None)  # the emitter is made again when it is needed
    return state | {"_launch": code._launch, "_code": code}
