"""The code for other processors. What this one can run is run; the rest is assembled and read."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tracejit
from tests.cases import CASES
from tests.support import check, normal, strict
from tracejit import nn, pipeline
from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.machine import assembly, host_target
from tracejit.ir.target import CpuTarget

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx2": (CpuTarget(X86, "haswell", "+avx,+avx2,+fma", 2), r"vfmadd\d+p[sd].*ymm", r"\(%r[sb]p\)"),
    "avx512": (CpuTarget(X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f", 2), r"vfmadd\d+p[sd].*zmm", r"\(%r[sb]p\)"),
    "neon": (CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 2), r"fmla\s+v", r"\[(sp|x29)"),
}


def assembled(monkeypatch, target, function, *args):
    plans, make_plan = [], pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda graph, *_: plans.append(make_plan(graph, target)) or plans[-1])
    strict(function).explain(*args)
    return [assembly(CpuKernel(launch, target).lower()[0], target) for launch in plans[0].launches]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 3])
def test_the_register_tile_uses_whole_vectors_and_never_spills(monkeypatch, name, dtype, size):
    target, multiply_add, stack = TARGETS[name]
    w = tracejit.freeze(normal(128, 64, size, size, dtype=dtype))
    (text,) = assembled(monkeypatch, target, lambda x: nn.conv(x, w), normal(1, 64, 26, 26, dtype=dtype))
    blocks = re.findall(r"^(\.LBB\w+):((?:(?!\.LBB).*\n)*?\s+(?:j|b\.|cb)\w+\s.*\1\n)", text, re.MULTILINE)
    # Winograd's transforms multiply too, and hold more values than there are registers, but they are less dense.
    long = [body for _, body in blocks if len(re.findall(multiply_add, body)) >= 32]
    hottest = max(long, key=lambda body: len(re.findall(multiply_add, body)) / body.count("\n"))
    assert not re.search(stack, hottest)


@pytest.mark.parametrize("name", TARGETS)
def test_math_is_vector_code(monkeypatch, name):
    target, multiply_add, _ = TARGETS[name]
    (text,) = assembled(monkeypatch, target, lambda x: np.exp(x) * np.tanh(x), normal(4096, dtype=np.float32))
    assert re.search(multiply_add, text)
    assert not re.search(r"\b(callq?|bl|blr)\b", text)


class Pretending(CpuTarget):
    """Another processor's tile shapes, in instructions that this one has. LLVM splits the wider vectors."""

    registers = 32


def pretend(monkeypatch, vector_bytes):
    kind = type("Pretending", (Pretending,), {"vector_bytes": vector_bytes})
    host = host_target()
    # The kernel cache tells targets apart by their fields, so a feature is repeated to mark this one.
    target = replace(kind(**vars(host)), features=",".join([host.features, *host.features.split(",")[:vector_bytes]]))
    monkeypatch.setattr(pipeline, "host_target", lambda: target)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("name", ["block", "conv strided", "matmul transposed", "softmax", "long sums", "transpose"])
def test_other_vector_widths_give_the_same_answers(monkeypatch, vector_bytes, name):
    pretend(monkeypatch, vector_bytes)
    (case,) = [case for case in CASES if case.name == name]
    check(case.function, *case.arguments(np.float32), reference=case.reference)


def test_the_guard_sees_every_column_of_a_panel_of_three_vectors(monkeypatch):
    pretend(monkeypatch, 64)
    x, convolve = normal(2, 64, 22, 22, dtype=np.float32), strict(nn.conv)
    for column in range(48):
        w = np.ones((48, 64, 3, 3), np.float32)
        w[column, 0, 1, 1] = np.inf
        np.testing.assert_array_equal(convolve(x, w)[:, column], x[:, 0, 1:-1, 1:-1] * np.inf)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_masked_store_assembles(monkeypatch, name, dtype):
    def clear(x, mask):
        x[mask] = 0

    (text,) = assembled(monkeypatch, TARGETS[name][0], clear, np.ones(1003, dtype), np.ones(1003, bool))
    assert not re.search(r"\b(callq?|bl|blr)\b", text)
