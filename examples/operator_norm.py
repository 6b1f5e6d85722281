"""The operator norm of a convolution: the most that it can stretch an input, which is its Lipschitz constant.

Usage: python examples/operator_norm.py [--channels N] [--kernel N] [--side N] [--stride N] [--padding N]
"""

import argparse
import math

import numpy as np

import tracejit
from tracejit import nn

SAMPLES = 128
ITERATIONS = 500


def normalise(x: np.ndarray) -> np.ndarray:
    """Scale each sample to length 1 in place, and return the lengths that they had."""
    lengths = np.sqrt(np.square(x).sum(axis=tuple(range(1, x.ndim)), keepdims=True))
    x /= lengths + 1e-20
    return lengths


@tracejit.compile(strict=True)
def iterate(x: np.ndarray, w: np.ndarray, stride: tuple[int, ...], padding: tuple[int, ...]) -> np.ndarray:
    """One power iteration. Without `output_size`, x would lose the edge that the last stride does not reach."""
    y = nn.conv(x, w, stride=stride, padding=padding)
    x[...] = nn.conv_transpose(y, w, stride=stride, padding=padding, output_size=x.shape[2:])
    return normalise(x)


def operator_norm(w: np.ndarray, sides: tuple[int, ...], stride: int = 1, padding: int = 0, seed: int = 0) -> float:
    """Estimate the convolution's norm for inputs with these sides.

    Power iteration approaches from below, so a margin for what remains is added.

    The margin grows as the root of the last step's change, so float32's rounding alone would make it about 1%.
    """
    x = np.random.default_rng(seed).standard_normal((SAMPLES, w.shape[1], *sides))
    w, latest = w.astype(np.float64), normalise(x)
    for _ in range(ITERATIONS):
        previous, latest = latest, iterate(x, w, (stride,) * len(sides), (padding,) * len(sides))
    slack = np.abs(latest - previous) * x[0].size
    return math.sqrt(np.max(latest + (slack + np.sqrt(slack * (4 * latest + slack))) / 2))


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the operator norm of a convolution with random weights.")
    for name, default in {"channels": 8, "kernel": 3, "side": 16, "stride": 1, "padding": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    channels, kernel, side = options.channels, options.kernel, options.side
    if min(channels, kernel, side, options.stride) < 1 or options.padding < 0:
        parser.error("--padding must be at least 0, and the other options at least 1")
    if kernel > side + 2 * options.padding:
        parser.error(f"a kernel of {kernel} does not fit a side of {side} with a padding of {options.padding}")

    w = np.random.default_rng(0).standard_normal((channels, channels, kernel, kernel)) / (kernel * math.sqrt(channels))
    print(f"Operator norm: {operator_norm(w, (side, side), options.stride, options.padding):.4f}")
    print(f"What spectral normalisation divides by: {np.linalg.norm(w.reshape(channels, -1), 2):.4f}")


if __name__ == "__main__":
    main()
