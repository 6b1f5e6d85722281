"""Train the tied autoencoder on MNIST, and draw held-out digits above their reconstructions.

Usage: python examples/autoencoder.py [--data DIR] [--epochs N] [--output FILE]
"""

import numpy as np
from mnist_data import load_or_exit
from mnist_training import one_of_each, parse_options, train
from models import MODELS
from pictures import write_grid
from train_mnist import to_input

import tracejit


def main() -> None:
    options = parse_options("Train a tied autoencoder on MNIST.", epochs=8, output="reconstructions.png")
    training, held_out = load_or_exit(options.data)
    model, seen, x = MODELS["autoencoder"], to_input(training.images), to_input(held_out.images)
    weights = train(model, seen, seen, options.epochs, rate=0.01)
    y = tracejit.compile(model.forward, strict=True)(*weights, x)
    error, baseline = np.mean((y - x) ** 2), np.mean((seen.mean(axis=0) - x) ** 2)
    print(f"Held-out squared error per pixel: {error:.4f} (the average digit gives {baseline:.4f})")
    shown = one_of_each(held_out)
    write_grid([x[shown], y[shown]], options.output)
    print(f"Wrote {options.output}: digits above, their reconstructions from 32 numbers below")


if __name__ == "__main__":
    main()
