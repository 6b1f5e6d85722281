"""The printed source of kernels runs, and agrees with their tuned form. `make oracle` does this for the whole table."""

import re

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


@pytest.mark.parametrize("sign", [1, -1])
def test_strides_that_are_read_at_run_time(sign):
    def sums(x, y):
        for i in range(2, 30):
            x[i] = y[:: sign * i][:3].sum()

    source = strict(sums).explain(normal(30), normal(90)).kernels[0].source
    assert run_python(source).stdout == "[3.]\n"
    y, total = normal(90), np.zeros(1)
    arrays = {"int64[1]": np.array([7]), "float64[90]": y, "float64[1]": total}
    oracle.imported(source).kernel(*[arrays[type] for type in re.findall(r"p\d: (\S+),", source)])
    assert total[0] == pytest.approx(y[:: sign * 7][:3].sum())
