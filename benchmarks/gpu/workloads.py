"""The table of what is timed on the GPU, and the targets."""

from typing import NamedTuple

from benchmarks.gpu.programs import (
    Adam,
    ColumnSum,
    ConvBlock,
    ConvBlockTf32,
    Gelu,
    LayerNorm,
    Matmul,
    MatmulTf32,
    Softmax,
    Transpose,
)
from benchmarks.gpu.training import DemoNetwork, Mlp
from benchmarks.workloads import Workload


class Target(NamedTuple):
    """What tracejit aims for on an H100."""

    ratio: float | None = None  # over the faster mode of torch.compile
    copy_share: float | None = None


TARGETS = {"memory": Target(1.0, 0.85), "inference": Target(1.0), "training": Target(1.5), "matmul": Target()}

# Each workload has a tiny twin for dry runs. The suite with no target is last, where the time budget cuts first.
_TABLE = [
    ("gelu-8192x8192", "memory", Gelu(8192, 8192), Gelu(9, 20)),
    ("softmax-16384x4096", "memory", Softmax(16384, 4096), Softmax(9, 20)),
    ("layernorm-16384x4096", "memory", LayerNorm(16384, 4096), LayerNorm(9, 20)),
    ("adam-4096x4096", "memory", Adam(4096, 4096), Adam(9, 20)),
    ("transpose-8192x8192", "memory", Transpose(8192, 8192), Transpose(9, 20)),
    ("columnsum-16384x8192", "memory", ColumnSum(16384, 8192), ColumnSum(9, 20)),
    ("conv3x3-128to256-52x52-n1", "inference", ConvBlockTf32(3, 128, 256, 52), ConvBlockTf32(3, 8, 16, 6)),
    ("conv3x3-128to256-52x52-n32", "inference", ConvBlockTf32(3, 128, 256, 52, 32), ConvBlockTf32(3, 8, 16, 6, 3)),
    ("conv1x1-512to256-26x26-n32", "inference", ConvBlockTf32(1, 512, 256, 26, 32), ConvBlockTf32(1, 8, 16, 6, 3)),
    ("conv3x3s2-37to50-45x45-n32", "inference", ConvBlockTf32(3, 37, 50, 45, 32, 2), ConvBlockTf32(3, 5, 7, 7, 3, 2)),
    ("conv3x3-f32-128to256-n32", "inference", ConvBlock(3, 128, 256, 52, 32), ConvBlock(3, 8, 16, 6, 3)),
    ("mlp-784-512-256-10-n128", "training", Mlp(128, (512, 256)), Mlp(4, (12,))),
    ("demo-network-n50", "training", DemoNetwork(50), DemoNetwork(2)),
    ("matmul-4096x4096x4096", "matmul", Matmul(4096, 4096, 4096), Matmul(9, 20, 12)),
    ("matmul-701x513x1001", "matmul", Matmul(701, 513, 1001), Matmul(7, 5, 11)),
    ("matmul-tf32-4096x4096x4096", "matmul", MatmulTf32(4096, 4096, 4096), MatmulTf32(9, 20, 12)),
]

WORKLOADS = [Workload(name, suite, program) for name, suite, program, _ in _TABLE]
TINY = [
    Workload(f"tiny-{row}-{type(program).__name__.lower()}", suite, program)
    for row, (_, suite, _, program) in enumerate(_TABLE)
]
