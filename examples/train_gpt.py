"""Train a small GPT on the characters of a text file, and let it write.

Usage: python examples/train_gpt.py FILE [--prompt TEXT] [--steps N] [--temperature T] [--seed N] [--encoding NAME]
"""

import argparse
import math
import statistics
import sys
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from models import gpt2
from models.layers import Array, Arrays
from tqdm import tqdm
from writing import draw, show

import tracejit
from tracejit import optim

HEAD_WIDTH = 32
HELD_OUT = 10  # one part in so many, from the end of the text
HELD_OUT_BATCHES = 8
REPORTS = 10
WEIGHT_DECAY = 0.1
GRADIENT_LIMIT = 1.0


class Settings(NamedTuple):
    """The size of the model and of its training, under the names of their options."""

    steps: int = 1500
    batch: int = 16
    context: int = 64
    layers: int = 4
    heads: int = 4
    rate: float = 3e-3


class TextError(Exception):
    """A file that cannot be learnt from."""


def read_text(path: Path, encoding: str) -> str:
    """Return a file's text, without a byte-order mark, and with one spelling of each line end and accent."""
    advice = "If it is text, name its encoding, as in --encoding utf-16 or --encoding latin-1."
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}. Give the name of a text file.") from error
    except UnicodeError as error:
        raise TextError(f"{path} is not {encoding} text ({error}). {advice}") from error
    except LookupError as error:
        raise TextError(f"--encoding {encoding} is not a text encoding. Try utf-8, utf-16 or latin-1.") from error
    if "\0" in text:
        raise TextError(f"{path} has NUL characters, so it is not {encoding} text. {advice}")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


def encode(text: str, alphabet: list[str]) -> Array:
    numbers = {character: number for number, character in enumerate(alphabet)}
    return np.fromiter(map(numbers.__getitem__, text), np.int32, len(text))


def initialise(vocabulary: int, settings: Settings, rng: np.random.Generator) -> Arrays:
    weights = {}
    for name, shape in gpt2.shapes(vocabulary, settings.context, settings.heads * HEAD_WIDTH, settings.layers).items():
        if len(shape) > 1:
            weights[name] = 0.02 * rng.standard_normal(shape, np.float32)
        else:
            weights[name] = np.full(shape, name.endswith(".weight"), np.float32)  # a layer norm's scale, or a bias
    return weights


def windows(tokens: Array, starts: Array, context: int) -> tuple[Array, Array]:
    """Return the runs of tokens that begin at `starts`, and the tokens that follow each of theirs."""
    positions = starts[:, None] + np.arange(context)
    return tokens[positions], tokens[positions + 1]


def lessons(tokens: Array, settings: Settings, rng: np.random.Generator) -> Iterator[tuple[Array, Array, float]]:
    """Yield each step's inputs, targets and learning rate. The rate rises for a tenth of the steps, and then falls."""
    for step in range(settings.steps):
        starts = rng.integers(len(tokens) - settings.context, size=settings.batch)
        rate = np.interp((step + 0.5) / settings.steps, [0, 0.1, 1], [0, settings.rate, 0])
        yield *windows(tokens, starts, settings.context), float(rate)


@tracejit.compile(strict=True)
def train_step(weights: Arrays, state: dict[str, Any], tokens: Array, targets: Array, rate: float, heads: int) -> Array:
    """Forward pass, backward pass, clipping and AdamW. The weights and the state are updated in place."""
    loss, gradients = tracejit.value_and_grad(gpt2.loss)(weights, tokens, targets, heads)
    clipped, _ = optim.clip_by_norm(gradients, GRADIENT_LIMIT)
    optim.adamw(weights, clipped, state, rate=rate, weight_decay=WEIGHT_DECAY)
    return loss


batch_loss = tracejit.compile(gpt2.loss, strict=True)
all_logits = tracejit.compile(gpt2.all_logits, strict=True)


def evaluate(weights: Arrays, tokens: Array, settings: Settings) -> float:
    """Return the mean loss of windows that are spread evenly over a text."""
    starts = np.linspace(0, len(tokens) - settings.context - 1, HELD_OUT_BATCHES * settings.batch).astype(int)
    batches = (windows(tokens, part, settings.context) for part in np.split(starts, HELD_OUT_BATCHES))
    return statistics.fmean(batch_loss(weights, *batch, settings.heads) for batch in batches)


def train(weights: Arrays, training: Array, held_out: Array, settings: Settings, rng: np.random.Generator) -> None:
    """Train the weights in place. Each report has the mean training loss since the last, and the held-out loss."""
    state, losses = optim.adam_state(weights), []
    reported = {math.ceil(settings.steps * number / REPORTS) for number in range(1, REPORTS + 1)}
    # A log file keeps every redraw, so off a terminal the bar is redrawn rarely.
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(lessons(training, settings, rng), total=settings.steps, unit="step", mininterval=interval) as bar:
        for step, (tokens, targets, rate) in enumerate(bar, 1):
            losses.append(float(train_step(weights, state, tokens, targets, rate, settings.heads)))
            if not math.isfinite(losses[-1]):
                sys.exit(f"error: the loss is {losses[-1]} at step {step}. Give a lower --rate.")
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if step in reported:
                mean, unseen = statistics.fmean(losses), evaluate(weights, held_out, settings)
                bar.write(f"step {step:>5}: training loss {mean:.3f}, held-out loss {unseen:.3f}")
                losses.clear()


def continuation(
    weights: Arrays, prompt: Array, count: int, settings: Settings, temperature: float, rng: np.random.Generator
) -> Iterator[int]:
    """Yield the `count` tokens that follow a prompt.

    The window always has the model's full length, so one trace serves. No token sees the padding that follows it.
    """
    tokens, window = list(prompt), np.zeros((1, settings.context), np.int32)
    for _ in range(count):
        recent = tokens[-settings.context :]
        window[0, : len(recent)] = recent
        tokens.append(draw(all_logits(weights, window, settings.heads)[0, len(recent) - 1], temperature, rng))
        yield tokens[-1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GPT on the characters of a text, and let it write.")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="plain text, best of 100,000 characters or more")
    add("--encoding", default="utf-8", metavar="NAME", help="of the file (default: %(default)s)")
    add("--prompt", default="", metavar="TEXT", help="what the sample continues (default: the file's first character)")
    add("--length", type=int, default=500, metavar="N", help="characters to write (default: %(default)s)")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--steps", type=int, metavar="N", help="default: %(default)s")
    add("--batch", type=int, metavar="N", help="windows in a step (default: %(default)s)")
    add("--context", type=int, metavar="N", help="characters in a window (default: %(default)s)")
    add("--layers", type=int, metavar="N", help="default: %(default)s")
    add("--heads", type=int, metavar="N", help=f"each adds {HEAD_WIDTH} to the width (default: %(default)s)")
    add("--rate", type=float, metavar="R", help="the highest learning rate (default: %(default)s)")
    parser.set_defaults(**Settings()._asdict())
    options = parser.parse_args()
    for name in Settings._fields:
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    for name in "length", "temperature", "seed":
        if not 0 <= getattr(options, name) < math.inf:
            parser.error(f"--{name} must be 0 or more")
    return options


def main() -> None:
    options, start = parse_arguments(), time.perf_counter()
    settings = Settings(*(getattr(options, name) for name in Settings._fields))
    try:
        text = read_text(options.file, options.encoding)
    except TextError as error:
        sys.exit(f"error: {error}")
    if not text:
        sys.exit(f"error: {options.file} is empty.")
    if len(text) < (needed := HELD_OUT * (settings.context + 1)):
        cause = f"{options.file} has {len(text):,} characters, and --context {settings.context} needs {needed:,}"
        sys.exit(f"error: {cause}. Give a longer text, or a shorter context.")
    alphabet, prompt = sorted(set(text)), unicodedata.normalize("NFC", options.prompt) or text[0]
    if unseen := sorted(set(prompt) - set(alphabet)):
        sys.exit(
            f"error: --prompt has {', '.join(map(repr, unseen))}, which {options.file} never has. Leave those out."
        )

    training, held_out = np.split(encode(text, alphabet), [-(len(text) // HELD_OUT)])
    rng = np.random.default_rng(options.seed)
    weights = initialise(len(alphabet), settings, rng)
    print(f"Text: {len(training):,} characters to train on, {len(held_out):,} held out, {len(alphabet):,} different")
    count = sum(array.size for array in weights.values())
    print(f"Model: {count:,} parameters. Guessing has a loss of {math.log(len(alphabet)):.3f}.", flush=True)
    train(weights, training, held_out, settings, rng)
    print(f"Trained in {time.perf_counter() - start:.1f} s, compilation included\n")

    show(prompt)
    for token in continuation(weights, encode(prompt, alphabet), options.length, settings, options.temperature, rng):
        show(alphabet[token])
    print()


if __name__ == "__main__":
    main()
