"""The table of what is timed, and against whom."""

from typing import NamedTuple

from benchmarks.programs import ConvBlock, Gelu, Matmul, Program, Softmax


class Workload(NamedTuple):
    name: str
    suite: str
    program: Program


# The engines that tracejit is compared with in each suite.
PEERS = {"inference": ("torch.compile", "onnxruntime"), "matmul": ("numpy",), "fusion": ("jax.jit",)}

WORKLOADS = [
    Workload("conv3x3-128to256-52x52-n1", "inference", ConvBlock(3, 128, 256, side=52)),
    Workload("conv3x3-128to256-52x52-n8", "inference", ConvBlock(3, 128, 256, side=52, batch=8)),
    Workload("conv1x1-512to256-26x26-n1", "inference", ConvBlock(1, 512, 256, side=26)),
    Workload("conv3x3-512to1024-13x13-n1", "inference", ConvBlock(3, 512, 1024, side=13)),
    Workload("conv3x3-3to32-208x208-n1", "inference", ConvBlock(3, 3, 32, side=208)),
    Workload("conv3x3s2-37to50-45x45-n3", "inference", ConvBlock(3, 37, 50, side=45, batch=3, stride=2)),
    Workload("matmul-1024x1024x1024", "matmul", Matmul(1024, 1024, 1024)),
    Workload("matmul-701x513x1001", "matmul", Matmul(701, 513, 1001)),
    Workload("gelu-1024x1024", "fusion", Gelu(1024, 1024)),
    Workload("gelu-777x1003", "fusion", Gelu(777, 1003)),
    Workload("softmax-1024x1024", "fusion", Softmax(1024, 1024)),
    Workload("softmax-777x1003", "fusion", Softmax(777, 1003)),
]
