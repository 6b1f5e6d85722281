"""The table of what is timed."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import loops, products
from benchmarks.checkpointing import ResidualGradient
from benchmarks.fusion import Adam, LayerNorm, LayerNormGradient, LongFormula, PairwiseDistances, Rrelu, Stencil, Tiny
from benchmarks.networks import Inference, Training
from benchmarks.programs import NUMBA, NUMBA_PARALLEL, NUMPY, ConvBlock, Gelu, Matmul, Program, Softmax
from benchmarks.science import APPLICATIONS
from benchmarks.training import Mlp
from benchmarks.transformers import Attention, AttentionGradient, Bert, GptStep, LongAttentionGradient, Vit
from benchmarks.transforms import Hessian, HessianProduct, Jacobian, OdeGradient, PerExampleGradients, RecurrentGradient
from benchmarks.whole_programs import LoopProgram, WholeProgram

WHOLE_PROGRAMS, LOOPS = "programs", "loops"
# These suites have a ratio to each of two peers. The others have one, to the fastest.
COMPARED_APART = {WHOLE_PROGRAMS: (NUMPY, NUMBA), LOOPS: (NUMBA, NUMBA_PARALLEL)}


class Workload(NamedTuple):
    name: str
    suite: str
    program: Program


def _sized(suite: str, name: str, kind: Callable[..., Program], *shapes: tuple[int, ...]) -> list[Workload]:
    return [Workload(f"{name}-{'x'.join(map(str, shape))}", suite, kind(*shape)) for shape in shapes]


def _block(size: int, channels_in: int, channels_out: int, side: int, batch: int, stride: int = 1) -> Workload:
    strided = f"s{stride}" if stride > 1 else ""
    name = f"conv{size}x{size}{strided}-{channels_in}to{channels_out}-{side}x{side}-n{batch}"
    return Workload(name, "inference", ConvBlock(size, channels_in, channels_out, side, batch, stride))


def _network(suite: str, model: str, side: int, batch: int) -> Workload:
    name = f"{model.removeprefix('imagenet_')}-{side}-n{batch}"
    if suite == "training":
        return Workload(f"train-{name}", suite, Training(model, side, batch))
    return Workload(name, suite, Inference(model, side, batch))


def _mlp(batch: int) -> Workload:
    return Workload(f"train-mlp-n{batch}", "training", Mlp(batch))


def _transforms(batch: int, width: int, steps: int) -> list[Workload]:
    programs = {
        **{f"per-example-{model}-n{batch}": PerExampleGradients(model, batch) for model in ("mlp", "convnet")},
        **{f"clipped-{model}-n{batch}": PerExampleGradients(model, batch, True) for model in ("mlp", "convnet")},
        f"hvp-mlp-n{4 * batch}": HessianProduct("mlp", 4 * batch),
        f"hvp-convnet-n{batch}": HessianProduct("convnet", batch),
        f"jacobian-{width}x{width}-n16": Jacobian(width, 16),
        f"hessian-{16 * batch}x{width}": Hessian(16 * batch, width),
        f"scan-rnn-{steps}x32": RecurrentGradient(steps, 32),
        f"scan-ode-{steps}": OdeGradient(steps),
    }
    return [Workload(name, "transforms", program) for name, program in programs.items()]


def _products(square: tuple[int, ...], narrow: tuple[int, ...], large: int) -> list[Workload]:
    return [
        *_sized("matmul", "matmul-f64", products.MatmulFloat64, square),
        *_sized("matmul", "matmul-tn", products.LeftTransposed, square),
        *_sized("matmul", "matmul-nt", products.RightTransposed, square),
        *_sized("matmul", "matvec", products.MatrixVector, (large, large)),
        *_sized("matmul", "vecmat", products.VectorMatrix, (large, large)),
        *_sized("matmul", "gram", products.Gram, (large, large // 4)),
        *_sized("matmul", "matmul-bf16", products.MatmulBfloat16, narrow),
        *_sized("matmul", "matmul-int8", products.MatmulInt8, narrow),
    ]


def _attention(*lengths: int, heads: int = 8) -> list[Workload]:
    found = []
    for length in lengths:
        gradient = AttentionGradient if length < 8192 else LongAttentionGradient
        for name, kind in ("attention", Attention), ("attention-grad", gradient):
            found.append(Workload(f"{name}-{length}", "transformers", kind(length, False, heads)))
            found.append(Workload(f"{name}-causal-{length}", "transformers", kind(length, True, heads)))
    return found


def _transformer(name: str, kind: Callable[..., Program], size: int, batch: int, **sizes: int) -> Workload:
    return Workload(f"{name}-{size}-n{batch}", "transformers", kind(size, batch, **sizes))


def _checkpointing(blocks: int, rows: int, width: int) -> list[Workload]:
    return [
        Workload(f"blocks{blocks}-{name}-n{rows}", "checkpoint", ResidualGradient(rows, checkpointed, blocks, width))
        for name, checkpointed in (("kept", False), ("recomputed", True))
    ]


_MATRIX_FUNCTIONS = {
    "gelu": Gelu,
    "softmax": Softmax,
    "layernorm": LayerNorm,
    "layernorm-grad": LayerNormGradient,
    "rrelu": Rrelu,
    "adam": Adam,
    "stencil": Stencil,
}
# One that fits the second-level caches, an odd one that fits the third, and one that streams from memory.
_MATRICES = (128, 512), (777, 1003), (4096, 4096)
_SIDES = {"darknet19": 416, "yolov2": 416, "vgg16": 224, "imagenet_resnet50": 224, "inception_v4": 299}

WORKLOADS = [
    *(each for name, kind in _MATRIX_FUNCTIONS.items() for each in _sized("fusion", name, kind, *_MATRICES)),
    *_sized("fusion", "pairwise", PairwiseDistances, (2048, 2048, 3), (701, 1003, 37)),
    *_sized("fusion", "formula", LongFormula, (2**18, 150)),
    *_sized("fusion", "tiny", Tiny, (8,)),
    *_sized("matmul", "matmul", Matmul, (1024, 1024, 1024), (701, 513, 1001)),
    *_products(square=(1024, 1024, 1024), narrow=(512, 1536, 1536), large=4096),
    _block(3, 128, 256, side=52, batch=1),
    _block(3, 128, 256, side=52, batch=8),
    _block(1, 512, 256, side=26, batch=1),
    _block(3, 512, 1024, side=13, batch=1),
    _block(3, 3, 32, side=208, batch=1),
    _block(3, 37, 50, side=45, batch=3, stride=2),
    *(_network("inference", model, side, batch) for model, side in _SIDES.items() for batch in (1, 8)),
    _mlp(1000),
    _mlp(77),
    _network("training", "autoencoder", 28, 128),
    _network("training", "darknet19", 224, 8),
    _network("training", "imagenet_resnet50", 224, 8),
    *_transforms(batch=64, width=128, steps=10_000),
    *_attention(512, 2048, 8192),
    *(_transformer("vit-base", Vit, 224, batch) for batch in (1, 4)),
    *(_transformer("bert-base", Bert, 128, batch) for batch in (1, 4)),
    _transformer("train-gpt", GptStep, 2048, 1),
    _transformer("train-gpt", GptStep, 128, 16),
    *_checkpointing(blocks=12, rows=4096, width=128),
    *(Workload(name, WHOLE_PROGRAMS, WholeProgram(name)) for name in APPLICATIONS),
    *(Workload(name, LOOPS, LoopProgram(name)) for name in loops.APPLICATIONS),
]

# Each kind of program once, to show that everything works. VGG16's dense layer fixes its side.
_SMALL_SIDES = {"darknet19": 64, "yolov2": 64, "vgg16": 224, "imagenet_resnet50": 64, "inception_v4": 75}
SMALL = [
    *(each for name, kind in _MATRIX_FUNCTIONS.items() for each in _sized("fusion", name, kind, (67, 101))),
    *_sized("fusion", "pairwise", PairwiseDistances, (19, 33, 5)),
    *_sized("fusion", "formula", LongFormula, (67, 10)),
    *_sized("fusion", "tiny", Tiny, (8,)),
    *_sized("matmul", "matmul", Matmul, (9, 20, 13)),
    *_products(square=(9, 20, 13), narrow=(17, 24, 16), large=28),
    _block(3, 5, 7, side=9, batch=3, stride=2),
    *(_network("inference", model, side, 1 if model == "vgg16" else 3) for model, side in _SMALL_SIDES.items()),
    _mlp(5),
    _network("training", "autoencoder", 28, 5),
    _network("training", "darknet19", 64, 4),
    _network("training", "imagenet_resnet50", 64, 4),
    *_transforms(batch=3, width=5, steps=20),
    *_attention(37, heads=2),
    _transformer("vit", Vit, 32, 3, heads=2, layers=1),
    _transformer("bert", Bert, 11, 3, heads=2, layers=1, vocabulary=50),
    _transformer("train-gpt", GptStep, 11, 3, heads=2, layers=1, vocabulary=50),
    *_checkpointing(blocks=2, rows=9, width=4),
    *(Workload(name, WHOLE_PROGRAMS, WholeProgram(name, small=True)) for name in APPLICATIONS),
    *(Workload(name, LOOPS, LoopProgram(name, small=True)) for name in loops.APPLICATIONS),
]
