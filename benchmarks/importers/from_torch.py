"""Models of `transformers` under `torch.compile(backend="tracejit")`, against eager PyTorch and Inductor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.engines import OURS
from benchmarks.importers.turns import in_turns, seconds_of
from benchmarks.programs import TORCH, TORCH_COMPILE
from benchmarks.results import Row
from benchmarks.timing import checked_error

Inputs = dict[str, Any]

# Of the Euclidean norm. A deep network's float32 gradients are that uncertain in PyTorch too.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 5e-2


def _tokens(batch: int, length: int) -> Any:
    return torch.randint(1000, 8000, (batch, length))


def _text(batch: int, length: int, answer: int | None = None) -> Inputs:
    """Return sentences of which the last is padded, and what the model should write."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, 3 * length // 4 :] = 0
    return {"input_ids": _tokens(batch, length), "attention_mask": mask, "labels": _tokens(batch, answer or length)}


def _sentences(batch: int, length: int) -> Inputs:
    return _text(batch, length) | {"labels": torch.randint(2, (batch,))}


def _pictures(batch: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(2, (batch,))}


def _speech() -> Inputs:
    return {"input_features": torch.randn(1, 80, 3000), "labels": _tokens(1, 32)}


class Architecture(NamedTuple):
    """A class of `transformers`, with the name of pretrained weights or the changes to its default configuration."""

    kind: str
    source: str | dict[str, Any]
    inputs: Callable[[], Inputs]

    def built(self) -> Any:
        kind = getattr(transformers, self.kind)
        if isinstance(self.source, str):
            return kind.from_pretrained(self.source, dtype=torch.float32)
        return kind(kind.config_class(**self.source))


_SMALL = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
_BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 2048))}
# Skipping layers and masking times at random would make the steps differ in their work.
_STEADY = {"layerdrop": 0.0, "mask_time_prob": 0.0}
ARCHITECTURES = {
    "resnet-50": Architecture("ResNetForImageClassification", "microsoft/resnet-50", partial(_pictures, 4)),
    "convnext": Architecture("ConvNextForImageClassification", {"depths": [2, 2, 4, 2]}, partial(_pictures, 4)),
    "mobilenet-v2": Architecture(
        "MobileNetV2ForImageClassification", {"initializer_range": 0.1}, partial(_pictures, 4)
    ),
    "vit": Architecture("ViTForImageClassification", _SMALL, partial(_pictures, 4)),
    "minilm": Architecture(
        "BertForSequenceClassification", "sentence-transformers/all-MiniLM-L6-v2", partial(_sentences, 8, 128)
    ),
    "deberta-v2": Architecture(
        "DebertaV2ForSequenceClassification",
        _SMALL
        | {"vocab_size": 8192, "pooler_hidden_size": 512, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        partial(_sentences, 4, 128),
    ),
    "distilgpt2": Architecture("GPT2LMHeadModel", "distilbert/distilgpt2", partial(_text, 2, 128)),
    "llama": Architecture(
        "LlamaForCausalLM", _SMALL | {"vocab_size": 8192, "num_key_value_heads": 2}, partial(_text, 2, 512)
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration", {"num_layers": 2, "decoder_start_token_id": 0}, partial(_text, 4, 128, 32)
    ),
    "bart": Architecture("BartForConditionalGeneration", _BART | {"d_model": 512}, partial(_text, 4, 128, 32)),
    "whisper-tiny": Architecture("WhisperForConditionalGeneration", "openai/whisper-tiny", _speech),
    "wav2vec2": Architecture(
        "Wav2Vec2ForSequenceClassification",
        _SMALL | _STEADY,
        lambda: {"input_values": torch.randn(2, 32_000), "labels": torch.randint(2, (2,))},
    ),
}


def start_compilers(with_inductor: bool) -> None:
    """Compile a trivial layer both ways with each back end, so that no model pays for what is done once."""
    layer = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.GELU())
    for backend in [OURS, "inductor"][: 1 + with_inductor]:
        torch.compile(layer, backend=backend)(torch.ones(9, 9)).sum().backward()


def _infer(function: Any, inputs: Inputs) -> list[Any]:
    with torch.no_grad():
        return [function(**inputs).logits]


def _train(function: Any, inputs: Inputs, optimiser: Any) -> list[Any]:
    """Make one step from a fixed seed, and return the logits and the gradients."""
    torch.manual_seed(0)
    optimiser.zero_grad()
    outputs = function(**inputs)
    outputs.loss.backward()
    optimiser.step()
    return [outputs.logits, *[each.grad for each in optimiser.param_groups[0]["params"] if each.grad is not None]]


def _errors(found: list[Any], expected: list[Any]) -> list[float]:
    """Return the error of the logits, and that of all the gradients. Raises EngineError if either is too large."""

    def joined(tensors: list[Any]) -> np.ndarray:
        return torch.cat([each.detach().flatten() for each in tensors]).numpy()

    parts = [(slice(1), _OUTPUT_TOLERANCE), (slice(1, None), _GRADIENT_TOLERANCE)][: len(expected)]
    return [checked_error(joined(found[part]), joined(expected[part]), most, norm=2) for part, most in parts]


def measure(name: str, rounds: int, with_inductor: bool) -> Iterator[Row]:
    """Yield the figures of inference, and then of a training step. tracejit compiles first, and without a cache."""
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name].built(), ARCHITECTURES[name].inputs()
    # A rate of zero does all the work of an update, and leaves every engine the same parameters.
    train = partial(_train, inputs=inputs, optimiser=torch.optim.SGD(model.parameters(), lr=0, foreach=True))
    # Only a decoder's inputs are made from the labels.
    given = {key: x for key, x in inputs.items() if key != "labels"}
    given |= {"decoder_input_ids": inputs["labels"]} if model.config.is_encoder_decoder else {}
    for mode, run in ("inference", partial(_infer, inputs=given)), ("training", train):
        torch.compiler.reset()
        model.train(mode == "training")
        engines = {OURS: torch.compile(model, backend=OURS, options={"strict": True}), TORCH: model}
        engines |= {TORCH_COMPILE: torch.compile(model)} if with_inductor else {}
        calls = {engine: partial(run, function) for engine, function in engines.items()}
        firsts = {engine: seconds_of(call) for engine, call in calls.items()}
        errors = _errors(calls[OURS](), calls[TORCH]())
        yield {"name": name, "mode": mode, "first": firsts, "seconds": in_turns(calls, rounds, 0.2), "errors": errors}
