"""Kernels at real sizes, assembled for real cards and read. `make assemble` takes more of both."""

import re
import subprocess
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests.passes.kernels.test_fusion import adam, layer_norm, softmax
from tracejit import nn, pipeline
from tracejit.frontend.capture.environment import Environment
from tracejit.ir.target import H100, CudaTarget
from tracejit.runtime.cuda import driver

TARGETS = {
    "sm_75": CudaTarget((7, 5), 40, 64 << 10),
    "sm_80": CudaTarget((8, 0), 108, 163 << 10),
    "sm_86": CudaTarget((8, 6), 84, 99 << 10),
    "sm_89": CudaTarget((8, 9), 128, 99 << 10),
    "sm_90": H100,
    "sm_90a": replace(H100, warpgroups=True),
    "sm_100": CudaTarget((10, 0), 148, 227 << 10),
    "sm_120": CudaTarget((12, 0), 170, 99 << 10),
}


def array(*shape, channels_last=False):
    """Its pages are never touched."""
    if channels_last:
        return np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)
    return np.empty(shape, np.float32)


def block(x, w, *statistics):
    return nn.leaky_relu(nn.batch_norm(nn.conv(x, w, padding=1), *statistics), 0.1)


def training_block(x, w, scale, bias):
    y, _, _ = nn.batch_norm_train(nn.conv(x, w, stride=2, padding=1), scale, bias)
    return nn.max_pool(nn.leaky_relu(y, 0.1), 2).sum()


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


PRODUCTS = "conv", "matmul"
WIDE = [r"LDG\.E\.128", r"STG\.E\.128"]
TENSOR = [r"HG?MMA\.\w+\.F32\.TF32", r"LDGSTS\.E\.BYPASS\.128"]
IMAGES, FILTERS, CHANNELS = (32, 128, 52, 52), array(256, 128, 3, 3), [array(256) for _ in range(4)]

# The program, its arguments, and instructions that one of its kernels must have.
PROGRAMS = {
    "gelu": (gelu, [array(4096, 1000)], WIDE),
    "gelu of an odd size": (gelu, [array(777, 1003)], WIDE),
    "adam": (adam, [array(1 << 20) for _ in range(4)], WIDE),
    "softmax": (softmax, [array(4096, 1024)], [*WIDE, r"SHFL\.BFLY"]),
    "layer norm": (layer_norm, [array(4096, 4096), array(4096)], [*WIDE, r"SHFL\.BFLY", "STS"]),
    "column sum": (lambda x: x.sum(0), [array(1 << 16, 256)], [WIDE[0]]),
    "transpose": (lambda x: x.T.copy(), [array(4000, 3000)], ["STS", "LDS"]),
    "gather": (lambda x, i: x[i], [array(5000, 512), np.empty(9000, int)], WIDE),
    "matmul": (np.matmul, [array(4096, 4096), array(4096, 4096)], [*TENSOR, WIDE[1]]),
    "direct matmul": (np.matmul, [array(4096, 4096), array(4096, 4096)], ["FFMA", r"LDS\.128", TENSOR[1], WIDE[1]]),
    "conv": (block, [array(*IMAGES, channels_last=True), FILTERS, *CHANNELS], [*TENSOR, "LDSM"]),
    "conv in float32": (block, [array(*IMAGES, channels_last=True), FILTERS, *CHANNELS], TENSOR),
    "conv from channels first": (block, [array(*IMAGES), FILTERS, *CHANNELS], TENSOR),
    "conv, odd": (block, [array(3, 37, 45, 45), array(50, 37, 3, 3), *[array(50) for _ in range(4)]], TENSOR[:1]),
    "training": (tracejit.grad(training_block, (0, 1, 2, 3)), [array(*IMAGES), FILTERS, *CHANNELS[:2]], TENSOR[:1]),
}
PRECISIONS = {"matmul": "default", "conv in float32": "default", "direct matmul": "highest"}


def disassembled(cubin, folder):
    from cuda import pathfinder

    (path := folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.check_output(
        [pathfinder.find_nvidia_binary_utility("nvdisasm") or "nvdisasm", "-c", path], text=True
    )


def kernels_for(monkeypatch, target, function, args, precision="default", changing=()):
    """The kernels of a call. Extents that are in `changing` are symbolic, as if earlier calls had had others."""
    if changing:
        monkeypatch.setattr(Environment, "changes_of", lambda self, size, key: 1 if size in changing else None)
    monkeypatch.setattr(driver, "_gpu", None)
    monkeypatch.setattr(driver, "Gpu", mock.Mock(side_effect=tracejit.DeviceError))
    monkeypatch.setattr(pipeline, "H100", target)
    return tracejit.compile(function, device="cuda", strict=True, precision=precision).explain(*args).kernels


def assembled_kernels(monkeypatch, tmp_path, card, function, args, precision="default", changing=()):
    """The kind and the disassembly of each, once it is seen to keep to registers and narrow arithmetic.

    The disassembler takes half a second to start, so the kernels that only serve a product are not read.
    """
    from tracejit.codegen.cuda.compiler import assemble

    kernels = kernels_for(monkeypatch, TARGETS[card], function, args, precision, changing)
    has_product = any(kernel.kind in PRODUCTS for kernel in kernels)
    for kernel in kernels:
        assembled = assemble(kernel.ptx, TARGETS[card].capability)
        assert f".target {card.removesuffix('a')}" in kernel.ptx and "@cuda.jit" in kernel.source
        assert assembled.registers and (assembled.spilled_bytes, assembled.stack_bytes) == (0, 0), kernel.description
        assert "serialized" not in assembled.log
        assert ".f64" not in kernel.ptx or args[0].dtype == float
        assert not re.search(r"\b(div|rem|mul\.hi)\.[su]64", kernel.ptx)
        assert kernel.kind in PRODUCTS or "mma" not in kernel.ptx
        if kernel.kind in PRODUCTS or not has_product:
            yield kernel.kind, disassembled(assembled.cubin, tmp_path)


@pytest.mark.parametrize(("card", "name"), [*[("sm_90", name) for name in PROGRAMS], ("sm_90a", "conv")])
def test_assembled(monkeypatch, tmp_path, card, name):
    function, args, wanted = PROGRAMS[name]
    precision = PRECISIONS.get(name, "fast")
    kernels = list(assembled_kernels(monkeypatch, tmp_path, card, function, args, precision))
    assert all(("MMA." in text) == (kind in PRODUCTS and precision != "highest") for kind, text in kernels)
    assert any(all(re.search(pattern, listing) for pattern in wanted) for _, listing in kernels)


@pytest.mark.parametrize(("name", "changing"), [("softmax", {4096, 1024}), ("gather", {9000}), ("conv", {32, 52})])
def test_generic_kernels_keep_their_instructions(monkeypatch, tmp_path, name, changing):
    function, args, wanted = PROGRAMS[name]
    *_, (_, listing) = assembled_kernels(monkeypatch, tmp_path, "sm_90", function, args, "fast", changing)
    assert all(re.search(pattern, listing) for pattern in wanted)
    ptx = kernels_for(monkeypatch, H100, function, args, "fast", changing)[-1].ptx
    assert ".param .u64 size0" in ptx and len(re.findall(r"\b(?:div|rem)\.u32\s[^;]*, %\w+;", ptx)) <= (name == "conv")


def gradients_of_conv(x, w, cotangent):
    return tracejit.vjp(lambda x, w: nn.conv(x, w, stride=2, padding=1), x, w)[1](cotangent)


STAGED = [TENSOR[1], r"LDSM\.16\.MT88\.4|HGMMA"]
STRIDED = [array(*IMAGES, channels_last=True), FILTERS, array(32, 256, 26, 26, channels_last=True)]
HALF_PROGRAMS = {
    **{name: PROGRAMS[name] for name in ("gelu", "softmax")},
    **{name: (*PROGRAMS[name][:2], STAGED) for name in ("matmul", "conv", "conv from channels first")},
    "gradients of conv": (gradients_of_conv, STRIDED, STAGED),
}


@pytest.mark.parametrize(
    ("card", "dtype", "name"), [*[("sm_90", bfloat16, name) for name in HALF_PROGRAMS], ("sm_90a", bfloat16, "conv")]
)
def test_assembled_in_half_floats(monkeypatch, tmp_path, card, dtype, name):
    function, args, wanted = HALF_PROGRAMS[name]
    args = [np.empty_like(x, dtype) for x in args]
    kernels = list(assembled_kernels(monkeypatch, tmp_path, card, function, args))
    instruction = ("HGMMA", ".BF16") if card == "sm_90a" else ("HMMA", ".BF16")
    for kind, listing in kernels:
        found = set(re.findall(r"(HG?MMA)\.\w+\.F32(\S*)", listing))
        assert found == ({instruction} if kind in PRODUCTS else set())
    assert any(all(re.search(pattern, listing) for pattern in wanted) for _, listing in kernels)


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_120"])
def test_only_cards_with_fast_tensor_cores_use_them_for_float64_and_split_tf32(monkeypatch, tmp_path, card):
    for dtype, instruction in (np.float64, "DMMA"), (np.float32, ".TF32"):
        args = [np.empty((512, 512), dtype)] * 2
        *_, (_, listing) = assembled_kernels(monkeypatch, tmp_path, card, np.matmul, args)
        assert (instruction in listing) == (card in ("sm_80", "sm_90"))


@pytest.mark.parametrize("name", ["softmax", "layer norm", "adam", "conv, odd"])
def test_is_one_kernel(monkeypatch, name):
    function, args, _ = PROGRAMS[name]
    assert len([k for k in kernels_for(monkeypatch, H100, function, args) if k.operations != ("pack",)]) == 1


def test_an_older_card_gets_the_fma_path(monkeypatch):
    function, args, _ = PROGRAMS["conv"]
    ptx = kernels_for(monkeypatch, TARGETS["sm_75"], function, args, "fast")[-1].ptx
    assert "fma.rn.f32" in ptx and "mma." not in ptx and "cp.async" not in ptx
