"""Which products are computed tile by tile, and the memory and code that come of it. Nothing here runs a kernel."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests.codegen.cuda.test_chains import attention, causal, gradients, softmax
from tracejit import nn, pipeline
from tracejit.codegen.choice import choose_kernels
from tracejit.codegen.cpu.machine import host_target
from tracejit.ir.observers import observing_passes
from tracejit.ir.plan import Launch, Loop, Plan
from tracejit.ir.target import H100, CudaTarget
from tracejit.passes.order import make_plan


def planned(function, args, target=H100, device="cuda"):
    """The plan of a call, and its report."""
    plans = []

    def prepare(boundary, placement, *args, **options):
        card = target if placement.device == "cuda" else host_target()
        return choose_kernels(make_plan(boundary, card), card)

    with (
        mock.patch.object(pipeline, "prepare", prepare),
        observing_passes(lambda name, program: plans.append(program) if isinstance(program, Plan) else None),
    ):
        report = tracejit.compile(function, device=device, strict=True).explain(*args)
    return plans[-1], report


def chains_of(plan):
    return [step.kernel.chain for step in plan.steps() if isinstance(step, Launch) and step.kernel.chain]


def heads(length, dtype=np.float32, width=64):
    return [np.empty((2, 8, length, width), dtype) for _ in "qkv"]


def matrices(rows, width, hidden):
    return [np.empty(shape, np.float32) for shape in ((rows, width), (width, hidden), (hidden, width))]


def additive(q, k, v):
    return softmax(q @ k.mT / 8 + np.triu(np.ones((q.shape[-2],) * 2, np.float32), 1) * -1e9) @ v


def windowed(q, k, v):
    places = np.arange(q.shape[-2])
    return nn.softmax(np.where(np.abs(places[:, None] - places) < 128, q @ k.mT, np.finfo(np.float32).min)) @ v


def alibi(q, k, v):
    places, slopes = np.arange(q.shape[-2], dtype=np.float32), 0.5 ** np.arange(1, 9, dtype=np.float32)
    return nn.softmax(q @ k.mT - slopes[:, None, None] * np.abs(places[:, None] - places)) @ v


def grouped(q, k, v):
    return nn.attention(q, k[:, :2], v[:, :2], causal=True)


def twelve_layers(q, k, v):
    for _ in range(12):
        q = q + np.tanh(nn.attention(q, k * q, v + q, causal=True))
    return q


@pytest.mark.parametrize("function", [attention, causal, additive, windowed, alibi, grouped, twelve_layers])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("where", ["cpu", "cuda"], ids=["on the CPU", "on a GPU"])
def test_memory_is_linear_in_length(function, backwards, where):
    length, layers = 2048, 12 if function is twelve_layers else 1
    plan, _ = planned(partial(gradients, function) if backwards else function, heads(length, width=16), device=where)
    buffers = [*[x for each in plan.plans() for x in each.offsets], *plan.constants(with_setup=True), *plan.inputs]
    arenas = [step.arena for each in plan.plans() for step in each.launches if isinstance(step, Loop)]
    assert max(buffer.type.size for buffer in buffers if buffer not in arenas) < length**2 * layers**backwards
    assert plan.arena_bytes <= 8 * layers * heads(length, width=16)[0].nbytes
    assert len(chains_of(plan)) <= (3 if backwards else 1) * layers


def surprise(x, weights, labels):
    logits = x @ weights
    logits = logits - logits.max(-1, keepdims=True)
    return np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(labels)), labels])


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, a, b: nn.gelu(x @ a) @ b, matrices(4096, 768, 3072)),
        (partial(gradients, lambda x, a, b: nn.gelu(x @ a) @ b), matrices(16384, 256, 4096)),
        (tracejit.value_and_grad(surprise, (0, 1)), [*matrices(4096, 512, 32000)[:2], np.zeros(4096, int)]),
    ],
    ids=["hidden layer", "its gradient", "logits"],
)
def test_large_deep_products_are_not_stored_on_the_cpu(function, args):
    assert planned(function, args, device="cpu")[0].arena_bytes <= 2 * args[0].nbytes


@pytest.mark.parametrize("function", [causal, additive, windowed])
def test_masks_of_indices_rule_out_tiles(function):
    plan, _ = planned(function, heads(2048))
    assert all(chain.live and chain.usual for chain in chains_of(plan))


def test_a_finite_mask_that_could_be_the_maximum_rules_out_nothing():
    plan, _ = planned(lambda q, k, v: np.where(np.tri(2048, k=-1, dtype=bool), q @ k.mT, 0).max(-1), heads(2048))
    assert [chain.live for chain in chains_of(plan)] == [()]


@pytest.mark.parametrize(
    ("function", "args", "device"),
    [
        (lambda q, k, v: attention(q[..., :1, :], k, v), heads(512), "cpu"),
        (partial(gradients, lambda x, a, b: np.tanh(x @ a) @ b), matrices(4096, 256, 1024), "cpu"),
        (lambda x, a, b: (x @ a).argmax(1), matrices(2048, 64, 2048), "cpu"),
        (attention, heads(512, width=256), "cuda"),
        (lambda q, k, v: attention(q[..., :1, :], k, v), heads(512), "cuda"),
        (lambda q, k, v: ((weights := softmax(q @ k.mT)) @ v, weights), heads(512), "cuda"),
    ],
    ids=["one query on the CPU", "deep and small", "slower to repeat", "too wide", "one query", "weights returned"],
)
def test_other_products_are_stored(function, args, device):
    assert not chains_of(planned(function, args, device=device)[0])


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (H100, bfloat16, "mma.sync"),
        (replace(H100, warpgroups=True), bfloat16, "wgmma"),
        (CudaTarget((12, 0), 170, 99 << 10), bfloat16, "mma.sync"),
        (CudaTarget((7, 5), 40, 64 << 10), np.float32, "fma.rn"),
    ],
    ids=["sm_90", "sm_90a", "sm_120", "sm_75"],
)
def test_attention_keeps_to_registers(target, dtype, instruction):
    from tracejit.codegen.cuda.compiler import assemble

    (kernel,) = planned(nn.attention, heads(4096, dtype), target)[1].kernels
    assembled = assemble(kernel.ptx, target.capability)
    assert instruction in kernel.ptx and "serialized" not in assembled.log
    assert (assembled.spilled_bytes, assembled.stack_bytes) == (0, 0)
