"""Train a small convolutional network on MNIST, with the whole training step as one compiled program.

Usage: python examples/train_mnist.py [--data DIR] [--device cpu|cuda] [--epochs N] [--seed N]

Under `mpiexec -n N`, each rank takes its share of every batch, and the gradients are averaged.
"""

import argparse
import io
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from mnist_data import CLASSES, SIDE, SUBSET, Digits, load_or_exit
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import tqdm

import tracejit
from tracejit import distributed, nn

Arrays = dict[str, np.ndarray]

# Each layer is conv, batch norm, leaky_relu and 2x2 max pooling: (channels in, channels out, kernel size).
LAYERS = [(1, 16, 5), (16, 32, 3), (32, 64, 3)]
FEATURES = 64 * 3 * 3
EPOCHS = 6
BATCH = 50
INFERENCE_BATCH = 250
PEAK_RATE = 0.05
MOMENTUM = 0.9
LARGEST_SHIFT = 2


def initialise(rng: np.random.Generator) -> tuple[Arrays, Arrays, Arrays]:
    """Return the parameters, their velocities and batch norm's running statistics."""
    parameters: Arrays = {"output": np.zeros((FEATURES, CLASSES), np.float32)}
    statistics: Arrays = {}
    for layer, (inputs, outputs, size) in enumerate(LAYERS):
        weights = rng.standard_normal((outputs, inputs, size, size), np.float32)
        parameters[f"weights{layer}"] = 0.5 * weights / (inputs * size * size) ** 0.5
        parameters[f"scale{layer}"] = np.ones(outputs, np.float32)
        parameters[f"bias{layer}"] = np.zeros(outputs, np.float32)
        statistics[f"mean{layer}"] = np.zeros(outputs, np.float32)
        statistics[f"variance{layer}"] = np.ones(outputs, np.float32)
    return parameters, {name: np.zeros_like(value) for name, value in parameters.items()}, statistics


def network(parameters: Arrays, x: np.ndarray, running: Arrays | None = None) -> tuple[np.ndarray, Arrays]:
    """Return the logits, and the batch's own statistics unless `running` ones are given."""
    measured: Arrays = {}
    for layer, (_, _, size) in enumerate(LAYERS):
        x = nn.conv(x, parameters[f"weights{layer}"], padding=size // 2)
        scale, bias = parameters[f"scale{layer}"], parameters[f"bias{layer}"]
        if running is None:
            x, measured[f"mean{layer}"], measured[f"variance{layer}"] = nn.batch_norm_train(x, scale, bias)
        else:
            x = nn.batch_norm(x, scale, bias, running[f"mean{layer}"], running[f"variance{layer}"])
        x = nn.max_pool(nn.leaky_relu(x, 0.1), 2)
    return x.reshape(-1, FEATURES) @ parameters["output"], measured


def loss(parameters: Arrays, x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, Arrays]:
    logits, measured = network(parameters, x)
    return nn.softmax_cross_entropy(logits, labels).mean(), measured


@tracejit.compile(strict=True)
def train_step(
    parameters: Arrays, velocities: Arrays, running: Arrays, x: np.ndarray, labels: np.ndarray, rate: float
) -> np.ndarray:
    """Forward pass, backward pass and Nesterov momentum. The three dictionaries are updated in place."""
    (value, measured), gradients = tracejit.value_and_grad(loss, has_aux=True)(parameters, x, labels)
    value, measured, gradients = distributed.all_reduce((value, measured, gradients), "mean")
    for name in parameters:
        velocities[name] *= MOMENTUM
        velocities[name] += gradients[name]
        parameters[name] -= rate * (gradients[name] + MOMENTUM * velocities[name])
    for name in running:
        running[name] += 0.1 * (measured[name] - running[name])
    return value


@tracejit.compile(strict=True)
def predict(parameters: Arrays, running: Arrays, x: np.ndarray) -> np.ndarray:
    return network(parameters, x, running)[0].argmax(axis=1)


def to_input(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 1, SIDE, SIDE) / np.float32(255)


def shift_randomly(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move each image a little, which keeps a few thousand digits from being learnt by heart."""
    margin = (LARGEST_SHIFT, LARGEST_SHIFT)
    windows = sliding_window_view(np.pad(images, [(0, 0), margin, margin]), (SIDE, SIDE), axis=(1, 2))
    rows, columns = rng.integers(2 * LARGEST_SHIFT + 1, size=(2, len(images)))
    return windows[np.arange(len(images)), rows, columns]


def train(digits: Digits, epochs: int, seed: int, device: str) -> tuple[Arrays, Arrays]:
    """Return the trained parameters and running statistics."""
    rng = np.random.default_rng(seed)
    # A compiled function runs where its arguments live, so from here on only the batches travel.
    parameters, velocities, running = tracejit.to_device(initialise(rng), device)
    # Only whole batches are used, so that one shape, and so one compiled program, serves every step.
    rank, ranks = distributed.rank(), distributed.size()
    size = min(max(BATCH, ranks), len(digits.labels)) // ranks * ranks
    if not size:
        sys.exit(f"error: {ranks} ranks cannot share {len(digits.labels)} digits. Start fewer.")
    share = slice(rank * size // ranks, (rank + 1) * size // ranks)
    count = len(digits.labels) // size
    batches = np.concatenate([rng.permutation(len(digits.labels))[: count * size] for _ in range(epochs)])
    steps = epochs * count

    print("Compiling the training step...", flush=True)
    sample = to_input(digits.images[share]), digits.labels[share]
    print(train_step.explain(parameters, velocities, running, *sample, PEAK_RATE).summary(), flush=True)

    # A log file keeps every redraw, so off a terminal the bar is redrawn rarely.
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(batches.reshape(steps, size), unit="step", mininterval=interval, disable=rank > 0) as bar:
        for step, batch in enumerate(bar):
            rate = float(np.interp(step + 0.5, [0, 0.15 * steps, steps], [0, PEAK_RATE, 0]))
            x = to_input(shift_randomly(digits.images[batch], rng)[share])
            value = train_step(parameters, velocities, running, x, digits.labels[batch[share]], rate)
            bar.set_postfix_str(f"epoch {step // count + 1}/{epochs}, loss {value:.3f}", refresh=False)
    return tracejit.to_device((parameters, running), "cpu")


def evaluate(parameters: Arrays, running: Arrays, digits: Digits, device: str) -> float:
    """Return the accuracy. Frozen weights let the compiler fold batch norm into each convolution."""
    parameters, running = tracejit.freeze((parameters, running))
    x = to_input(digits.images)
    batches = [x[start : start + INFERENCE_BATCH] for start in range(0, len(x), INFERENCE_BATCH)]
    batches = tracejit.to_device(batches, device)
    print("\nInference with frozen weights runs these kernels:")
    for kernel in predict.explain(parameters, running, batches[0]).kernels:
        print(f"  {kernel.description}")
    predictions = np.concatenate([np.asarray(predict(parameters, running, batch)) for batch in batches])
    return float(np.mean(predictions == digits.labels))


def choose_device(wanted: str | None) -> str:
    """The fastest device by default. If a GPU is there but cannot be used, say what would put that right."""
    if "cuda" not in tracejit.devices() and (wanted == "cuda" or (not wanted and shutil.which("nvidia-smi"))):
        try:
            tracejit.compile(lambda x: x + 1, device="cuda")(np.zeros(1))
        except tracejit.DeviceError as error:
            if wanted:
                sys.exit(f"error: {error}")
            print(f"Not using the GPU: {error}")
    return wanted or tracejit.devices()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a conv + batch norm + leaky_relu network on MNIST.")
    parser.add_argument(
        "--data", type=Path, default=SUBSET, metavar="DIR", help="the four idx files (default: a subset)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    parser.add_argument("--epochs", type=int, default=EPOCHS, metavar="N", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    if options.epochs < 1 or options.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")

    start = time.perf_counter()
    try:
        if distributed.rank() > 0:
            sys.stdout = io.StringIO()  # rank 0 speaks for all
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    training, held_out = load_or_exit(options.data)
    print(f"MNIST: {len(training.labels):,} training digits, {len(held_out.labels):,} held out")
    device = choose_device(options.device)
    ranks = f", on each of {distributed.size()} ranks" if distributed.size() > 1 else ""
    print(f"Device: {device}{ranks}")
    trained = train(training, options.epochs, options.seed, device)
    if distributed.rank() == 0:  # all have the same weights
        accuracy = evaluate(*trained, held_out, device)
        print(f"\nHeld-out accuracy: {accuracy:.2%} in {time.perf_counter() - start:.1f} s, compilation included")


if __name__ == "__main__":
    main()
