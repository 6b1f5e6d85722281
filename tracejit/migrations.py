"""Opens the pickles of release 9eea3a6, which name modules, classes and fields that have since moved."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

# For each module that is gone: where each of its names is now, as "module" or "module:name".
_GONE = {
    "benchmarking": {"Benchmark": "commands.benchmark"},
    "compiled": {"Compiled": "migrations:_compiled", "CacheInfo": "jit.compiled", "_Method": "jit.compiled"},
    "ir.ops.control": {
        **dict.fromkeys(["Call", "CustomRule", "LinearCall"], "ir.ops.calls"),
        "Independent": "ir.ops.selection",
    },
    "ir.ops.looping": {"Cond": "ir.ops.cond", "Scan": "ir.ops.scan"},
    "measuring": {},
    "measuring.profile": {"Profile": "debug.profile", "Timing": "debug.profile"},
    "frontend.numpy_api.stacked_steps": {"_solve": "frontend.library.vectorizing:solve_examples"},
    "passes.batch": dict.fromkeys(["_EachExample", "_tangents", "_cotangent"], "passes.graph.batch"),
    "pytorch": {"TorchFunction": "interop.torch"},
}
# The same for names that have left a module which still exists. It needs `__getattr__ = finder(__name__)`.
_LEFT = {
    "codegen.cuda.kernel": {"TunedKernel": "codegen.cuda.tuning"},
    "ir.loops": dict.fromkeys(
        ["Role", "Buffer", "Literal", "Position", "Within", "Apply", "Load", "Read"], "ir.expressions"
    ),
    "runtime.cuda.launch": {"time_kernel": "runtime.cuda.tuning:trials"},
    "frontend.library.patterns": {
        "Fixed": "frontend.library.patterns:FixedPart",
        "Nested": "frontend.library.patterns:NestedPart",
    },
    "frontend.numpy_api.special": dict.fromkeys(["InSciPy", "_tangent"], "frontend.numpy_api.special_derivatives"),
    "frontend.numpy_api.step_derivatives": {
        "_adjugate_tangent": "frontend.numpy_api.linalg.determinants",
        "_SparseProduct": "migrations:_StoredSparseProduct",
        **dict.fromkeys(["_sparse_tangent", "_sparse_transposed"], "migrations:_no_rule"),
        "_solve_tangent": "frontend.numpy_api.linalg.systems:_tangent",
        "_solve_transposed": "frontend.numpy_api.linalg.systems:_cotangent",
        "adjugate_of": "frontend.numpy_api.linalg.determinants:_Adjugate",
        "solution": "frontend.library.linalg",
    },
}


def finder(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` by which `pickle` finds the names that a module once had."""
    homes = (_GONE | _LEFT)[module.removeprefix("tracejit.")]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _resolve(homes[name] if ":" in homes[name] else f"{homes[name]}:{name}")

    return find


def install() -> None:
    """Let `pickle` find the modules that are gone."""
    for name in _GONE:
        module = types.ModuleType(f"tracejit.{name}")
        vars(module)["__getattr__"] = finder(module.__name__)
        sys.modules[module.__name__] = module


def _resolve(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"tracejit.{module}"), name)


def _compiled(function: Any, *options: Any) -> Any:
    """Rebuild a compiled function whose options were stored one by one."""
    return _resolve("jit.compiled:Compiled")(function, _resolve("jit.options:Options")(*options))


class _StoredSparseProduct:
    """The function of a step that multiplied by a sparse matrix, which a kernel does today."""

    matrix: Any
    transposed: bool
    takes_out = is_gated = False

    def run(self, *operands: Any) -> Any:
        matrix = self.matrix.build(operands)
        return (matrix.T if self.transposed else matrix) @ operands[-1]

    def _no_other_form(self, *_: Any) -> None:
        return None

    on_device = vectorized = decomposed = in_loop = _no_other_form


_no_rule = None


def library_step(state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored state of a `Library` op in today's form, in which a plain function has become a routine."""
    if (function := state.pop("function", None)) is None:
        return state
    if hasattr(function, "at_once"):  # a batched step, which is as right when it takes its examples one by one
        vars(function)["at_once"] = None
    if function is _resolve("frontend.library.linalg:solution"):
        function = _resolve("frontend.numpy_api.linalg.systems:General")
    return state | {"routine": function() if isinstance(function, type) else function}


def kernel_report(state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored state of a `KernelReport` in today's form."""
    if (code := state.pop("_generated", None)) is None:
        return state
    code = vars(code).get("candidates", [code])[0]
    code._launch = code._launch._replace(renamed=code._launch.moving, moving=frozenset())  # a field before has gone
    vars(code).update(sizes=(), values={})
    kernel = vars(code._launch.kernel)
    if "limits" in kernel:
        kernel["dynamic_bounds"] = kernel.pop("limits")
    if kernel["product"] and "tolerant" in (product := vars(kernel["product"])):
        product["precision"] = "default" if product.pop("tolerant") else "highest"
    vars(code).pop("_template", None)  # the emitter is made again when it is needed
    if "_tiles" in vars(code):  # a GPU's configurations have changed, and so has its packing of operands
        if kernel["product"]:
            vars(kernel["product"])["packed"] = False
        code = type(code)(code._launch, code._target)
    return state | {"_launch": code._launch, "_code": code}
