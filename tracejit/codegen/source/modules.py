"""Wraps a kernel's loops in a complete Python module: imports, helpers, the function, and a run on sample arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tracejit.codegen.source.function import BodyWriter, FlatArray
from tracejit.codegen.source.helpers import CPU_FMA, HELPERS
from tracejit.codegen.source.routines import RoutineWriter
from tracejit.codegen.source.scalars import library_function, storage_type
from tracejit.ir.dtypes import FLOAT64, is_half
from tracejit.ir.index import ceil_divide, volume
from tracejit.ir.plan import Launch
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import substituted

_THREADS = 128
_NJIT = '@numba.njit(error_model="numpy")'

_MODULE = '''\
"""A kernel as plain loops over flat arrays. `.{tuned}` shows the tuned form, which computes the same.

{parameters}
"""

{imports}


{definitions}


if __name__ == "__main__":
{run}
'''


def cpu_module(launch: Launch) -> str:
    """Return a module whose `kernel` is a `@numba.njit` function."""
    writer = (RoutineWriter if isinstance(launch.kernel, RoutineKernel) else BodyWriter)(launch, on_gpu=False)
    body, arrays = writer.text(), writer.arrays.values()
    definitions = _helpers(body, _NJIT, on_gpu=False)
    if "fma(" in body:
        definitions.append(CPU_FMA.strip())
    definitions.append(f"{_NJIT}\ndef kernel({_names(arrays)}):\n{body}")
    return _module("llvm", arrays, ["import numba", "import numpy as np"], definitions, f"kernel({_names(arrays)})")


def cuda_module(launch: Launch) -> str:
    """Return a module whose `kernel` is a `@cuda.jit` function, to be launched as `kernel[BLOCKS, THREADS]`."""
    writer = (RoutineWriter if isinstance(launch.kernel, RoutineKernel) else BodyWriter)(launch, on_gpu=True)
    body, arrays = writer.text(), writer.arrays.values()
    definitions = _helpers(body, "@cuda.jit(device=True)", on_gpu=True)
    definitions.append(f"@cuda.jit\ndef kernel({_names(arrays)}):\n{body}")
    imports = ["import numpy as np", "from numba import cuda"]
    if any("libdevice." in definition for definition in definitions):
        imports.append("from numba.cuda import libdevice")
    spread = launch.kernel.last_spread if isinstance(launch.kernel, RoutineKernel) else None
    points = substituted(volume([spread.variable] if spread else launch.kernel.axes), launch.values)
    imports += ["", f"BLOCKS, THREADS = {max(ceil_divide(points, _THREADS), 1)}, {_THREADS}"]
    return _module("ptx", arrays, imports, definitions, f"kernel[BLOCKS, THREADS]({_names(arrays)})")


def _names(arrays: Iterable[FlatArray]) -> str:
    return ", ".join(array.name for array in arrays)


def _helpers(body: str, decorator: str, on_gpu: bool) -> list[str]:
    """Return the definitions of the helpers that a body calls."""
    functions = {name: library_function(name, FLOAT64, on_gpu) for name in ("floor", "rint", "fmod")}
    called = set(re.findall(r"(\w+)\(", body))
    return [decorator + text.format(**functions).rstrip() for name, text in HELPERS.items() if name in called]


def _describe(array: FlatArray) -> str:
    use = "read and written" if array.is_read and array.is_written else "written" if array.is_written else "read"
    bits = ", as uint16 bits" if is_half(array.dtype) else ""
    return f"{array.name}: {array.dtype}[{array.length}], {use}{bits}"


def _module(tuned: str, arrays: Iterable[FlatArray], imports: list[str], definitions: list[str], call: str) -> str:
    if any("math." in definition for definition in definitions):
        imports = ["import math", "", *imports]
    run = [f"{array.name} = np.ones({array.length}, {storage_type(array.dtype)})" for array in arrays]
    run += [call, f"print({_names(array for array in arrays if array.is_written)})"]
    return _MODULE.format(
        tuned=tuned,
        parameters="\n".join(map(_describe, arrays)),
        imports="\n".join(imports),
        definitions="\n\n\n".join(definitions),
        run="\n".join(f"    {line}" for line in run),
    )
