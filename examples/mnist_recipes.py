"""Two MNIST recipes from TinyFlow whose accuracies are known, as an end-to-end check of the gradients.

Usage: python examples/mnist_recipes.py --data DIR

Both train on the first 50,000 training digits in file order and validate on the other 10,000. Logistic
regression reaches 0.9282. The MLP is sensitive to rounding, and reaches at least 0.968.
"""

import argparse
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from mnist_data import CLASSES, SIDE, Digits, load_or_exit

import tracejit
from tracejit import nn

Layers = list[tuple[np.ndarray, np.ndarray]]  # each layer's weights, shaped (in, out), and bias

FULL_SET = 60_000
BATCH = 1000
RATE = 1e-3


def logits(layers: Layers, x: np.ndarray) -> np.ndarray:
    for weights, bias in layers[:-1]:
        x = nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def summed_loss(layers: Layers, x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the loss summed over a batch.

    The rate is meant for the sum over the batch: with the mean, learning is 1,000 times slower.
    """
    return nn.softmax_cross_entropy(logits(layers, x), targets).sum()


@tracejit.compile(strict=True)
def train_step(layers: Layers, x: np.ndarray, targets: np.ndarray, rate: float) -> None:
    gradients = tracejit.grad(summed_loss)(layers, x, targets)
    for (weights, bias), (weights_gradient, bias_gradient) in zip(layers, gradients):
        weights -= rate * weights_gradient
        bias -= rate * bias_gradient


@tracejit.compile(strict=True)
def predict(layers: Layers, x: np.ndarray) -> np.ndarray:
    return logits(layers, x).argmax(axis=1)


def fit(layers: Layers, digits: Digits, epochs: int) -> float:
    """Train `layers` in place on the first five sixths of `digits`, and return the accuracy on the rest."""
    x = digits.images.reshape(-1, SIDE * SIDE) / np.float32(256)
    targets = np.eye(CLASSES, dtype=np.float32)[digits.labels]
    split = len(x) * 5 // 6
    for _ in range(epochs):
        for start in range(0, split - BATCH + 1, BATCH):
            train_step(layers, x[start : start + BATCH], targets[start : start + BATCH], RATE)
    return float(np.mean(predict(layers, x[split:]) == digits.labels[split:]))


def logistic_regression_layers() -> Layers:
    return [(np.zeros((SIDE * SIDE, CLASSES), np.float32), np.zeros(CLASSES, np.float32))]


def mlp_layers() -> Layers:
    # The known accuracy depends on this generator and on the order of the draws: weights, then biases.
    rng = np.random.RandomState(123)
    widths = [SIDE * SIDE, 256, 100, CLASSES]
    weights = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in pairwise(widths)]
    biases = [rng.normal(0, 0.1, width).astype(np.float32) for width in widths[1:]]
    return list(zip(weights, biases))


def logistic_regression(digits: Digits, epochs: int = 30) -> float:
    """Return the validation accuracy, given the training digits."""
    return fit(logistic_regression_layers(), digits, epochs)


def mlp(digits: Digits, epochs: int = 10) -> float:
    """Return the validation accuracy, given the training digits."""
    return fit(mlp_layers(), digits, epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run two MNIST recipes whose accuracies are known.")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the four full idx files")
    folder = parser.parse_args().data
    digits, _ = load_or_exit(folder)
    if len(digits.labels) != FULL_SET:
        sys.exit(
            f"error: {folder}: holds {len(digits.labels):,} training digits, and the recipes are defined on "
            f"{FULL_SET:,}. Give the folder of the full set."
        )
    print(f"Logistic regression, 30 epochs: {logistic_regression(digits):.4f} (expected 0.9282)", flush=True)
    print(f"MLP, 10 epochs: {mlp(digits):.4f} (expected at least 0.968)")


if __name__ == "__main__":
    main()
