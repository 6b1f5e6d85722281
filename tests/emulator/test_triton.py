"""The emulator's layouts for tensor cores, against PTX from another compiler. Triton needs no GPU to make it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.emulator import scheduler
from tests.emulator.memory import GlobalMemory
from tests.emulator.program import Module

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

NAMES = {np.float32: "fp32", np.float16: "fp16", bfloat16: "bf16", np.float64: "fp64"}


@triton.jit
def product(a, b, c, a_down: tl.constexpr, a_deep: tl.constexpr, b_deep: tl.constexpr, b_across: tl.constexpr):
    lines, steps = tl.arange(0, 128), tl.arange(0, 64)
    sums = tl.zeros((128, 128), c.dtype.element_ty)
    for start in range(0, 128, 64):
        left = tl.load(a + lines[:, None] * a_down + (start + steps)[None, :] * a_deep)
        right = tl.load(b + (start + steps)[:, None] * b_deep + lines[None, :] * b_across)
        sums = tl.dot(left, right, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + lines[:, None] * 128 + lines[None, :], sums)


@pytest.mark.parametrize(
    ("capability", "dtype", "orders", "instruction"),
    [
        (80, np.float32, "CF", "m16n8k8"),
        (80, bfloat16, "CC", "m16n8k16"),
        (80, np.float64, "CF", "m8n8k4"),
        (90, np.float64, "CF", "f64.f64.f64"),
        (90, np.float32, "CF", "m64n128k8"),
        *[(90, bfloat16, orders, "m64n128k16") for orders in ("CF", "CC", "FF", "FC")],
        (90, np.float16, "CC", "m64n128k16"),
    ],
)
def test_a_product_compiled_by_triton(monkeypatch, tmp_path, capability, dtype, orders, instruction):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    rng, wide = np.random.default_rng(0), np.float64 if dtype is np.float64 else np.float32
    a, b = (np.asarray(rng.integers(-9, 10, (128, 128)), dtype, order=order) for order in orders)
    steps = dict(zip(["a_down", "a_deep", "b_deep", "b_across"], [s // a.itemsize for s in a.strides + b.strides]))
    signature = {name: f"*{NAMES[kind]}" for name, kind in zip("abc", (dtype, dtype, wide))}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source = triton.compiler.ASTSource(product, signature | dict.fromkeys(steps, "constexpr"), steps, aligned)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), {"num_stages": 1})
    assert instruction in compiled.asm["ptx"]

    memory, expected = GlobalMemory(), a.astype(wide) @ b.astype(wide)
    addresses = [memory.allocate(array.nbytes) for array in (a, b, expected)]
    for address, array in zip(addresses, (a, b)):
        memory.write(address, array.ravel("K").view(np.uint8))
    (kernel,) = Module(compiled.asm["ptx"].partition(".section")[0], memory).kernels.values()
    scheduler.launch(kernel, memory, 1, 128, [*addresses, 0, 0], compiled.metadata.shared)
    np.testing.assert_array_equal(memory.read(addresses[2], expected.nbytes).view(wide), expected.ravel())
