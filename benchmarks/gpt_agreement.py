"""Train the character-level GPT of the examples beside a twin in PyTorch, and compare their losses step by step."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.transformer_twins import gpt_loss, torch_operators
from benchmarks.worker import ROOT
from tracejit import optim

sys.path.insert(0, str(ROOT / "examples"))
example = importlib.import_module("train_gpt")


def losses(text: str, settings: Any, dtypes: tuple[Any, ...] = (torch.float32,)) -> np.ndarray:
    """Return a row of each step's loss for the example, and one for the twin in each of `dtypes`.

    All start from the same weights and see the same batches.
    """
    alphabet, rng = sorted(set(text)), np.random.default_rng(0)
    weights = example.initialise(len(alphabet), settings, rng)
    lessons = list(example.lessons(example.encode(text, alphabet), settings, rng))
    theirs = [_twin_losses(weights, lessons, settings.heads, dtype) for dtype in dtypes]
    state = optim.adam_state(weights)
    return np.array([[example.train_step(weights, state, *lesson, settings.heads) for lesson in lessons], *theirs])


@torch.enable_grad()
def _twin_losses(weights: dict[str, np.ndarray], lessons: list[Any], heads: int, dtype: Any) -> list[float]:
    parameters = {name: torch.tensor(array, dtype=dtype, requires_grad=True) for name, array in weights.items()}
    optimiser = torch.optim.AdamW(parameters.values(), weight_decay=example.WEIGHT_DECAY, fused=True)
    found = []
    for tokens, targets, rate in lessons:
        loss = gpt_loss(torch_operators(torch), parameters, torch.tensor(tokens), torch.tensor(targets).long(), heads)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), example.GRADIENT_LIMIT)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt_agreement", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a text in UTF-8")
    parser.add_argument("--steps", type=int, default=300, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    settings = example.Settings(steps=options.steps)
    try:
        text = example.read_text(options.file, "utf-8")
    except example.TextError as error:
        sys.exit(f"error: {error}")
    if options.steps < 1 or len(text) <= settings.context:
        parser.error(f"--steps must be at least 1, and FILE must have more than {settings.context} characters")
    ours, theirs, truth = losses(text, settings, (torch.float32, torch.float64))
    print("The largest differences so far are from PyTorch's loss in float32 and in float64.")
    print(f"{'step':>6}{'loss':>10}{'tracejit, from float32':>26}{'tracejit, from float64':>26}{'PyTorch':>10}")
    for step in sorted({1, *np.linspace(0, options.steps, 7).astype(int)} - {0}):
        gaps = [np.abs(one - other)[:step].max() for one, other in ((ours, theirs), (ours, truth), (theirs, truth))]
        print("{:6}{:10.4f}{:26.1e}{:26.1e}{:10.1e}".format(step, ours[step - 1], *gaps))


if __name__ == "__main__":
    main()
