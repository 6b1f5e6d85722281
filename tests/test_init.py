"""Importing tracejit, and calling a cached function, load only what they need."""

import pytest

from tests.support import run_python

UNUSED = ("mpi4py", "numba", "cuda", "torch", "tracejit.explain", "tracejit.debug.profile", "tracejit.distributed")
UNUSED += ("tracejit.commands", "tracejit.codegen.cuda", "tracejit.runtime.cuda.program", "tracejit.launcher")
CALL = "assert tracejit.compile(lambda x: np.{}(x).sum(), strict=True, device='cpu')(np.zeros(4)) == 0"


def loaded_by(code, **environment):
    output = run_python(f"import sys, numpy as np, tracejit\n{code}\nprint(*sys.modules)", **environment).stdout
    return output.split()


def unused_among(modules):
    return [name for name in modules if any(f"{name}.".startswith(f"{prefix}.") for prefix in UNUSED)]


def test_the_import_loads_no_compiler():
    modules = loaded_by("")
    assert not unused_among(modules) and not {"llvmlite", "tracejit.frontend", "tracejit.ir"} & {*modules}


def test_only_the_first_compile_on_a_machine_imports_numba(tmp_path):
    assert "numba" in loaded_by(CALL.format("sin"), TRACEJIT_CACHE_DIR=tmp_path)
    assert not unused_among(loaded_by(CALL.format("sin"), TRACEJIT_CACHE_DIR=tmp_path))
    assert not unused_among(loaded_by(CALL.format("tanh"), TRACEJIT_CACHE_DIR=tmp_path))  # a kernel that is new


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tracejit.nn.relu(x - 1)", "[0. 0. 1.]"),
        ("tracejit.grad(lambda y: (y * y).sum())(x)", "[0. 2. 4.]"),
        ("tracejit.distributed.all_reduce(x) + tracejit.distributed.rank()", "[0. 1. 2.]"),
        ("tracejit.vmap(lambda y: tracejit.cond(y > 0, lambda: y, lambda: y - 1))(x)", "[-1.  1.  2.]"),
    ],
)
def test_traced_code_may_be_the_first_to_use_a_name(expression, expected):
    code = f"""
import numpy as np, tracejit
compiled = tracejit.compile(lambda x: {expression}, strict=True)
compiled(np.arange(3.0))
print(compiled(np.arange(3.0)), compiled.cache_info().misses)
"""
    assert run_python(code).stdout == f"{expected} 1\n"
