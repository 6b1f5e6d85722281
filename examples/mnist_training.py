"""The command line and the training loop that the autoencoder and VisualBackProp share."""

import argparse
import sys
from pathlib import Path

import numpy as np
from mnist_data import SUBSET, Digits
from models.layers import Arrays, Model
from pictures import png_path
from tqdm import tqdm

import tracejit
from tracejit import optim

BATCH = 50


def parse_options(description: str, epochs: int, output: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=SUBSET, metavar="DIR", help="the four idx files (default: a subset)"
    )
    parser.add_argument("--epochs", type=int, default=epochs, metavar="N", help="default: %(default)s")
    parser.add_argument("--output", type=png_path, default=output, metavar="FILE", help="default: %(default)s")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    return options


def train(model: Model, x: np.ndarray, targets: np.ndarray, epochs: int, rate: float) -> tuple[Arrays, Arrays]:
    """Return frozen parameters and statistics, after Adam at a rate that falls from `rate` to 0."""
    parameters, statistics = model.initialise()
    state, rng, size = optim.adam_state(parameters), np.random.default_rng(0), min(BATCH, len(x))

    @tracejit.compile(strict=True)
    def step(x: np.ndarray, targets: np.ndarray, rate: float) -> np.ndarray:
        value, gradients = tracejit.value_and_grad(model.loss)(parameters, statistics, x, targets)
        optim.adam(parameters, gradients, state, rate=rate)
        return value

    # Only whole batches are used, so that one compiled program serves every step.
    batches = np.concatenate([rng.permutation(len(x))[len(x) % size :] for _ in range(epochs)]).reshape(-1, size)
    with tqdm(batches, unit="step", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
        for number, batch in enumerate(bar):
            value = step(x[batch], targets[batch], rate * (1 - number / len(batches)))
            bar.set_postfix_str(f"loss {value:.3f}", refresh=False)
    return tracejit.freeze((parameters, statistics))


def one_of_each(digits: Digits) -> np.ndarray:
    """Return the positions of the first 0, the first 1 and so on."""
    return np.unique(digits.labels, return_index=True)[1]
