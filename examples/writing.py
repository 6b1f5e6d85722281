"""How a language model's next token is chosen, and how its text is printed."""

import sys

import numpy as np

LIKELIEST = 40  # tokens, among which one is drawn


def draw(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    """Draw one of the likeliest tokens. At a temperature of 0 it is the likeliest of all."""
    logits = np.asarray(logits)
    candidates = np.argpartition(-logits, min(LIKELIEST, len(logits)) - 1)[:LIKELIEST]
    return candidates[np.argmax(logits[candidates] + temperature * rng.gumbel(size=len(candidates)))]


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # which may lack some characters
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
