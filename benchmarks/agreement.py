"""Check the example models against their PyTorch twins. The exit status is 1 if any disagrees.

python -m benchmarks.agreement [MODEL ...] [--batch N] [--dtype float32|float64] [--device cuda]
python -m benchmarks.agreement --photo PHOTO

Deep batch-norm networks amplify rounding, by a factor that no fixed tolerance could foresee. So the truth is the
twin in float64, and the yardstick is how far the same twin strays from it in float32. That can be a tenth
of a gradient, enough to hide a fault, so tracejit also runs in float64, where it must come far closer.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tracejit
from tracejit import nn, optim

# The examples are scripts that import their neighbours, not a package.
sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import classify
from models import MODELS
from models.layers import Arrays
from pictures import PictureError, read_photo

# How many yardsticks an array may be from the truth. In float64 rounding is 2 ** -29 of float32's.
ALLOWANCE = {"float32": 4, "float64": 1e-6}
PHOTO_TOLERANCE = 1e-3
RATE, MOMENTUM, DROPOUT_SEED = 1e-3, 0.9, 1
LEGEND = """\
Errors are distances from the float64 twin, over its norm: tracejit's, and the float32 twin's.
Worst is the largest ratio of the two for one array, and may reach {float32:g} in float32 and {float64:g} in float64."""

Triple = tuple[str, Any, Any, Any]  # an array's name, then its value by tracejit, the float32 twin and the float64 twin


@dataclass(frozen=True)
class Errors:
    ours: float
    twin: float
    worst: float
    culprit: str


def measure(triples: Iterable[Triple], inherited: float = 0) -> Errors:
    """Measure how far both systems' arrays are from the truth.

    `inherited` is the twin's error in what these arrays were computed from.
    """
    names, rows = [], []
    for name, ours, single, truth in triples:
        names.append(name)
        truth = np.ravel(truth)
        rows.append([np.linalg.norm(array) for array in (np.ravel(ours) - truth, np.ravel(single) - truth, truth)])
    our_errors, twin_errors, norms = np.transpose(rows)
    overall = np.linalg.norm([our_errors, twin_errors], axis=1) / np.linalg.norm(norms)
    # The twin can be lucky on one array, so no yardstick is shorter than its error elsewhere, or than one rounding.
    yardsticks = np.maximum(twin_errors, norms * max(overall[1], inherited, np.finfo(np.float32).eps))
    ratios = our_errors / np.maximum(yardsticks, np.finfo(np.float64).tiny)
    return Errors(overall[0], overall[1], ratios.max(), names[ratios.argmax()])


def perturbed(arrays: Arrays, rng: np.random.Generator) -> Arrays:
    """Add noise to the constant arrays, since biases of 0 and scales of 1 would hide a mistake in their use."""
    return {
        name: array + rng.uniform(-0.2, 0.2, array.shape).astype(np.float32) if np.ptp(array) == 0 else array
        for name, array in arrays.items()
    }


def cast(arrays: Arrays, dtype: str) -> Arrays:
    return {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in arrays.items()}


def compiler(device: str) -> Any:
    """Return the `compile` to use on this device. TF32 is ruled out, being far coarser than the yardstick."""
    return tracejit.compile(strict=True, device=device, precision="highest" if device == "cuda" else "default")


def compare(name: str, batch: int, dtypes: list[str], device: str) -> Iterator[tuple[str, str, Errors]]:
    """Compare a model with its twin in each dtype: inference with frozen weights, then one training step."""
    from benchmarks import twins

    model, adam, rng = MODELS[name], "resnet" in name, np.random.default_rng(0)
    start, start_statistics = (perturbed(arrays, rng) for arrays in model.initialise())
    data = dict(zip(("x", "targets"), model.random_batch(batch)))

    def by_twin(dtype: str) -> tuple[Any, ...]:
        module = twins.twin(name, cast(start, dtype), cast(start_statistics, dtype))
        (x, targets), draws = cast(data, dtype).values(), np.random.default_rng(DROPOUT_SEED)
        y = twins.infer(module, x)
        return y, *twins.differentiate(module, x, targets, lambda ones, ratio: nn.dropout(ones, ratio, rng=draws))

    twin_inferred, twin_y, twin_loss, twin_gradients, twin_statistics = zip(by_twin("float32"), by_twin("float64"))

    def step(parameters: Arrays, statistics: Arrays, state: Any, x: Any, targets: Any, rng: Any) -> Any:
        def objective(parameters: Arrays) -> tuple[Any, Any]:
            y = model.forward(parameters, statistics, x, train=True, rng=rng)
            return model.criterion(y, targets), y

        (loss, y), gradients = tracejit.value_and_grad(objective, has_aux=True)(parameters)
        if adam:
            optim.adam(parameters, gradients, state, rate=RATE)
        else:
            optim.sgd(parameters, gradients, state, rate=RATE, momentum=MOMENTUM)
        return y, loss, gradients

    def updated(key: str, after: np.ndarray, gradient: np.ndarray) -> Triple:
        """Return the twin's parameters after an optimiser step from tracejit's gradient.

        With its own, Adam's first step would blow the rounding of a tiny gradient up to the whole rate.
        """
        single, truth = (twins.optimised(start[key].astype(d), gradient, adam, RATE, MOMENTUM) for d in ALLOWANCE)
        return key, after, single, truth

    def by_tracejit(dtype: str) -> Iterator[tuple[str, Errors]]:
        parameters, statistics, given = cast(start, dtype), cast(start_statistics, dtype), cast(data, dtype)
        inferred = compiler(device)(model.forward)(*tracejit.freeze((parameters, statistics)), given["x"])
        yield "inference", measure([("output", inferred, *twin_inferred)])
        state = optim.adam_state(parameters) if adam else optim.sgd_state(parameters)
        draws = np.random.default_rng(DROPOUT_SEED)
        y, loss, gradients = compiler(device)(step)(parameters, statistics, state, **given, rng=draws)
        yield "training", (outputs := measure([("output", y, *twin_y)]))
        yield "loss", measure([("loss", loss, *twin_loss)], inherited=outputs.twin)
        yield "statistics", measure(zip(statistics, statistics.values(), *twin_statistics, strict=True))
        yield "gradients", measure(zip(gradients, gradients.values(), *twin_gradients, strict=True))
        yield "Adam" if adam else "SGD", measure(updated(key, parameters[key], gradients[key]) for key in parameters)

    for dtype in dtypes:
        yield from ((dtype, quantity, errors) for quantity, errors in by_tracejit(dtype))


def check_models(names: list[str], batch: int, dtypes: list[str], device: str) -> bool:
    print(LEGEND.format(**ALLOWANCE), end="\n\n")
    print(f"{'model':<19}{'input':<13}{'dtype':<9}{'quantity':<11}{'tracejit':>9}{'twin':>9}{'worst':>9}")
    agreed = True
    for name in names:
        shape = "x".join(map(str, (batch, *MODELS[name].input_shape)))
        for dtype, quantity, errors in compare(name, batch, dtypes, device):
            passed = bool(errors.worst <= ALLOWANCE[dtype])
            line = (
                f"{name:<19}{shape:<13}{dtype:<9}{quantity:<11}{errors.ours:9.1e}{errors.twin:9.1e}{errors.worst:9.2g}"
            )
            print(line if passed else f"{line}  DISAGREES in {errors.culprit}", flush=True)
            agreed &= passed
    return agreed


def check_photo(path: Path, device: str) -> bool:
    """Compare the pretrained networks' logits with those of PyTorch in float32."""
    from benchmarks import twins

    x, agreed = classify.to_input(read_photo(path)), True
    for depth in (18, 50):
        name = f"timm/resnet{depth}.a1_in1k"
        weights = classify.read_weights(name)
        ours = compiler(device)(classify.logits)(tracejit.freeze(weights), x)
        theirs = twins.infer(twins.pretrained(depth, weights), x)
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        passed = bool(error <= PHOTO_TOLERANCE and ours.argmax() == theirs.argmax())
        print(
            f"{name}: class {ours.argmax()} (PyTorch: {theirs.argmax()}). The largest difference is {error:.1e} of "
            f"the largest logit, and may reach {PHOTO_TOLERANCE:g}." + ("" if passed else " DISAGREES")
        )
        agreed &= passed
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the example models against their PyTorch twins.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=4, metavar="N", help="default: %(default)s")
    parser.add_argument("--dtype", choices=list(ALLOWANCE), help="tracejit's (default: both)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--photo", type=Path, help="instead, compare the pretrained ResNets on this picture")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}. Choose from {', '.join(MODELS)}")
    if options.batch < 2:
        parser.error("--batch must be at least 2, for batch norm to have something to average")
    if options.photo and (options.models or options.dtype):
        parser.error("--photo runs both pretrained ResNets in float32, so it takes no MODEL and no --dtype")
    try:
        if options.photo:
            agreed = check_photo(options.photo, options.device)
        else:
            dtypes = [options.dtype] if options.dtype else list(ALLOWANCE)
            agreed = check_models(options.models or list(MODELS), options.batch, dtypes, options.device)
    except (PictureError, classify.ModelError, tracejit.DeviceError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
