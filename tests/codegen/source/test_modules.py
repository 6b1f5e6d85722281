"""The printed source of kernels runs, and agrees with their tuned form. `make oracle` does this for the whole table."""

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests import oracle
from tests.cases import CASES
from tests.support import normal, run_python, strict
from tracejit import nn

REAL = [case for case in CASES if "f" in case.kinds]


PROGRAMS = {
    "convolution": (
        lambda x, w: nn.relu(nn.conv(x, w, padding=1)),
        [normal(2, 3, 6, 5, dtype=np.float32), normal(4, 3, 3, 3, dtype=np.float32)],
    ),
    "float16": (lambda x: (x * x + 1).sum(1), [normal(5, 9, dtype=np.float16)]),
    "bfloat16": (lambda x: x * x - x, [normal(33).astype(ml_dtypes.bfloat16)]),
    "scatter": (tracejit.grad(lambda x: (x[[0, 2, 2]] ** 2).sum()), [normal(4, 3)]),
    "scan": (lambda x: tracejit.scan(lambda total, row: (np.sin(total) + row, total), x[0], x), [normal(7, 4)]),
    "integers": (lambda i: (i // 3 + i % 5) << 2, [np.arange(-9, 9)]),
}


@pytest.mark.parametrize("case", REAL[::8], ids=str)
def test_a_sample_of_the_table_on_the_cpu(case):
    oracle.check_kernels(case.function, *case.arguments(np.float32))


@pytest.mark.parametrize("case", REAL[3::32], ids=str)
def test_a_sample_of_the_table_on_the_gpu(case, cuda):
    oracle.check_kernels(case.function, *case.arguments(np.float32), device=cuda)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_kernel(name, device):
    function, arguments = PROGRAMS[name]
    assert oracle.check_kernels(function, *arguments, device=device)


def test_a_source_that_differs_is_noticed(monkeypatch):
    printed = oracle.cpu_module
    monkeypatch.setattr(oracle, "cpu_module", lambda launch: printed(launch).replace("tanh(", "sinh("))
    with pytest.raises(AssertionError, match="sinh"):
        oracle.check_kernels(lambda x: np.tanh(x), normal(9))


def test_the_source_is_a_program_that_needs_no_tracejit():
    (kernel,) = strict(lambda x: x * 2 + 1).explain(normal(3)).kernels
    assert "@numba.njit" in kernel.source and "tracejit" not in kernel.source
    assert run_python(kernel.source).stdout == "[3. 3. 3.]\n"
    assert "fmul" in kernel.llvm and kernel.ptx is None


def test_a_kernel_with_symbols_is_written_for_its_present_sizes():
    compiled = strict(lambda x: np.roll(x, 1, 1).sum(0))
    compiled(normal(5, 7)), compiled(normal(6, 8))
    x, sums = normal(9, 11), np.zeros(11)
    oracle.imported(compiled.explain(x).kernels[0].source).kernel(sums, x.ravel())
    np.testing.assert_allclose(sums, np.roll(x, 1, 1).sum(0))
