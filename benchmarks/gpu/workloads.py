"""The table of what is timed on the GPU."""

from benchmarks.gpu.attention import Attention, AttentionBfloat16
from benchmarks.gpu.irregular import Argsort, Cumsum, EmbeddingGradient, HeatLoop, Recurrence, TopK
from benchmarks.gpu.programs import (
    Adam,
    ColumnSum,
    ConvBlock,
    ConvBlockBfloat16,
    ConvBlockTf32,
    CrossEntropyGradient,
    Gelu,
    GpuProgram,
    LayerNorm,
    Matmul,
    MatmulBfloat16,
    MatmulFloat64,
    MatmulTf32,
    Softmax,
    Transpose,
)
from benchmarks.gpu.resnet import ResNetStep
from benchmarks.gpu.training import DemoNetwork, Mlp
from benchmarks.workloads import Workload

Entry = tuple[str, str, GpuProgram, GpuProgram]  # a name, a suite, the program and a tiny twin for dry runs


def _matmul(name: str, kind: type[Matmul], shape: tuple[int, int, int] = (4096, 4096, 4096)) -> Entry:
    return f"matmul-{name}-{'x'.join(map(str, shape))}", "matmul", kind(*shape), kind(9, 20, 12)


def _conv(name: str, kind: type[ConvBlock], size: int, *shape: int, batch: int = 32, stride: int = 1) -> Entry:
    channels_in, channels_out, side = shape
    strided = f"s{stride}" if stride > 1 else ""
    title = f"conv{size}x{size}{strided}-{name}-{channels_in}to{channels_out}-{side}x{side}-n{batch}"
    tiny = kind(size, 8, 16, 6, min(batch, 3), stride)
    return title, "conv", kind(size, channels_in, channels_out, side, batch, stride), tiny


def _attention(name: str, kind: type[Attention], causal: bool = False, grad: bool = False, nn: bool = False) -> Entry:
    words = ["attention", name, *(word for word, is_on in (("nn", nn), ("causal", causal), ("grad", grad)) if is_on)]
    program, tiny = (kind(*shape, causal, grad, nn) for shape in ((4, 12, 2048, 64), (2, 2, 9, 8)))
    return f"{'-'.join(words)}-4x12x2048x64", "attention", program, tiny


# Workloads start in this order, so a run that is cut short has measured one of each kind first.
_TABLE: list[Entry] = [
    _matmul("bf16", MatmulBfloat16),
    _matmul("f32", Matmul),
    ("softmax-16384x4096", "memory", Softmax(16384, 4096), Softmax(9, 20)),
    _attention("bf16", AttentionBfloat16),
    _conv("tf32", ConvBlockTf32, 3, 128, 256, 52),
    ("mlp-784-512-256-10-n128", "training", Mlp(128, (512, 256)), Mlp(4, (12,))),
    ("demo-network-n50", "training", DemoNetwork(50), DemoNetwork(2)),
    ("resnet50-step-n32", "training", ResNetStep("imagenet_resnet50", 224, 32), ResNetStep("imagenet_resnet18", 64, 4)),
    ("embedding-grad-16384-50257x768", "indexing", EmbeddingGradient(16384, 50257, 768), EmbeddingGradient(30, 11, 8)),
    ("argsort-16777216", "indexing", Argsort(1 << 24), Argsort(50)),
    ("scan-rnn-1000x32x256", "loops", Recurrence(1000, 32, 256), Recurrence(20, 2, 8)),
    ("stencil-loop-100x1024x1024", "loops", HeatLoop(100, 1024), HeatLoop(10, 9)),
    _attention("bf16", AttentionBfloat16, causal=True, grad=True, nn=True),
    _attention("f32", Attention, grad=True),
    ("cross-entropy-grad-2048x50257", "memory", CrossEntropyGradient(2048, 50257), CrossEntropyGradient(9, 21)),
    ("cumsum-67108864", "memory", Cumsum(1 << 26), Cumsum(50)),
    ("top50-256x50257", "indexing", TopK(50, 256, 50257), TopK(3, 4, 21)),
    _matmul("f64", MatmulFloat64),
    _matmul("tf32", MatmulTf32),
    _conv("bf16", ConvBlockBfloat16, 3, 128, 256, 52),
    ("softmax-2048x50257", "memory", Softmax(2048, 50257), Softmax(4, 21)),
    ("gelu-8192x8192", "memory", Gelu(8192, 8192), Gelu(9, 20)),
    ("layernorm-16384x4096", "memory", LayerNorm(16384, 4096), LayerNorm(9, 20)),
    ("adam-4096x4096", "memory", Adam(4096, 4096), Adam(9, 20)),
    ("transpose-8192x8192", "memory", Transpose(8192, 8192), Transpose(9, 20)),
    ("columnsum-16384x8192", "memory", ColumnSum(16384, 8192), ColumnSum(9, 20)),
    _attention("bf16", AttentionBfloat16, causal=True),
    _attention("f32", Attention),
    _conv("f32", ConvBlock, 3, 128, 256, 52),
    _conv("tf32", ConvBlockTf32, 3, 128, 256, 52, batch=1),
    _conv("tf32", ConvBlockTf32, 1, 512, 256, 26),
    _conv("tf32", ConvBlockTf32, 3, 37, 50, 45, stride=2),
    _matmul("f32", Matmul, (701, 513, 1001)),
]

WORKLOADS = [Workload(name, suite, program) for name, suite, program, _ in _TABLE]
TINY = [Workload(name, suite, program) for name, suite, _, program in _TABLE]
