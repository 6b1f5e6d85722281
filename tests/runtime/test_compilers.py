"""Other processes help to compile, and can never hold a program up."""

import os
import pickle
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support import normal, strict
from tracejit import grad, nn
from tracejit.ir.executable import Code
from tracejit.runtime.compilers import compilers


@dataclass(frozen=True)
class Signed:
    """Its code is the number of the process that compiled it."""

    description: str
    parent: int
    trouble: str = ""

    def compile(self, fetch=None):
        if os.getpid() != self.parent:
            exec(self.trouble, {"os": os, "time": time})
        return Code(b"", self.description, os.getpid(), 0)


def compiled(trouble="", patience=0.0):
    kernels = [Signed(str(number), os.getpid(), trouble) for number in range(20)]
    with compilers(kernels) as shared:
        deadline = time.monotonic() + patience
        while not shared._done and time.monotonic() < deadline:
            time.sleep(0.02)
        codes = [shared.compile(kernel) for kernel in kernels]
    assert [code.symbol for code in codes] == [kernel.description for kernel in kernels]
    return [code.tasks == os.getpid() for code in codes]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("TRACEJIT_NUM_THREADS", "2")
    monkeypatch.setattr("tracejit.runtime.compilers._MOST_PROCESSES", 1)


def test_another_process_starts_from_the_back():
    assert not compiled("print('noise')", patience=120)[-1]


@pytest.mark.parametrize("trouble", ["os._exit(1)", "1 / 0", "time.sleep(1000)"])
def test_a_broken_process_is_done_without(trouble):
    assert all(compiled(trouble, patience=1.5))


@pytest.mark.parametrize("executable", ["", "/missing/python"])
def test_no_interpreter_is_needed(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert all(compiled())


def test_kernels_survive_the_journey():
    def loss(w, x, index):
        return nn.max_pool(nn.conv(x[index], w, stride=2, padding=1), 2).reshape(-1, 5).var(0).sum()

    report = strict(grad(loss, (0, 1))).explain(normal(5, 3, 3, 3), normal(4, 3, 9, 9), np.array([2, 0]))
    assert len(report.kernels) > 5
    for kernel in report.kernels:
        assert pickle.loads(pickle.dumps(kernel._code)).description == kernel._code.description
