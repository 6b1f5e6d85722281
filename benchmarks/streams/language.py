"""Pretrained language models: GPT-2 writes text, and MiniLM embeds sentences. Their files come from Hugging Face."""

import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.engines import onnxruntime_session, openvino_request
from benchmarks.programs import NUMPY, ONNX_RUNTIME, OPENVINO, TORCH, Arrays
from benchmarks.streams.stream import Function, Meter, Stream

HEADS = 12  # in both models
GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
MINILM_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
# "Alan Turing theorized that computers would one day become"
PROMPT = 36235, 39141, 18765, 1143, 326, 9061, 561, 530, 1110, 1716


def _download(repository: str, filename: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, filename)


def _read(file: str) -> Arrays:
    from safetensors.numpy import load_file

    return load_file(file)


def _torch_step(weights: Arrays, kind: str) -> Function:
    """Return GPT-2's step in PyTorch's own operators. It takes the same arguments as the step in NumPy."""
    import torch
    from torch.nn import functional

    held, width = {name: torch.from_numpy(array) for name, array in weights.items()}, len(weights["ln_f.bias"])
    own: list[list[Any]] = []  # the cache, as tensors

    def dense(name: str, x: Any) -> Any:
        return torch.addmm(held[f"{name}.bias"], x, held[f"{name}.weight"])

    def layer_norm(name: str, x: Any) -> Any:
        return functional.layer_norm(x, (width,), held[f"{name}.weight"], held[f"{name}.bias"])

    @torch.inference_mode()
    def step(_: Any, cache: Any, tokens: np.ndarray, position: int | None = None) -> Any:
        if not own:
            own.extend([torch.from_numpy(array)[None] for array in pair] for pair in cache)
        n, start = len(tokens), own[0][0].shape[2] if position is None else position
        x = held["wte.weight"][torch.from_numpy(tokens)] + held["wpe.weight"][start : start + n]
        for layer, pair in enumerate(own):
            projected = dense(f"h.{layer}.attn.c_attn", layer_norm(f"h.{layer}.ln_1", x))
            q, *new = projected.view(1, n, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            if kind == "concatenated":
                seen = pair[:] = [torch.cat(both, dim=2) for both in zip(pair, new)]
            else:
                pair[0][:, :, start : start + n], pair[1][:, :, start : start + n] = new
                seen = [each[:, :, : start + n] for each in pair]
            mixed = functional.scaled_dot_product_attention(q, seen[0], seen[1], is_causal=start == 0)
            x = x + dense(f"h.{layer}.attn.c_proj", mixed.transpose(1, 2).reshape(n, -1))
            hidden = dense(f"h.{layer}.mlp.c_fc", layer_norm(f"h.{layer}.ln_2", x))
            x = x + dense(f"h.{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
        logits = torch.mv(held["wte.weight"], layer_norm("ln_f", x[-1])).numpy()
        return (logits, cache) if kind == "concatenated" else logits

    return step


@dataclass(frozen=True)
class Generation(Stream):
    """The example's GPT-2 continues a prompt with its likeliest tokens, one call for each."""

    kind: str  # of the key-value cache
    tokens: int
    file: str = ""

    peers = (NUMPY, TORCH)

    def stored(self, folder: Path) -> Self:
        return replace(self, file=_download(GPT2, "model.safetensors"))

    def run(self, meter: Meter) -> None:
        gpt2 = importlib.import_module("examples.models.gpt2")
        # Besides its weights, the file holds each layer's causal mask.
        weights = meter.frozen({name: array for name, array in _read(self.file).items() if array.ndim < 4})
        step = meter.timed(_torch_step(weights, self.kind) if meter.engine == TORCH else gpt2.STEPS[self.kind])
        meter.kept.append(np.array(list(gpt2.continuation(step, self.kind, weights, HEADS, PROMPT, self.tokens))))


def _pooled(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the mean of each sentence's states, scaled to a length of 1."""
    total = (states * mask[..., None].astype(np.float32)).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def _bert() -> Function:
    """Return the sentence encoder in plain NumPy: a function of the weights, the tokens and their mask."""
    bert = importlib.import_module("examples.models.encoders").bert
    return lambda weights, tokens, mask: _pooled(bert(weights, tokens, mask, HEADS), mask)


@dataclass(frozen=True)
class Embedding(Stream):
    """MiniLM embeds batches of 1 to 32 sentences, each padded to its longest. Loading the model counts."""

    sentences: int
    file: str = ""
    onnx_file: str = ""

    peers = (ONNX_RUNTIME, OPENVINO)
    tolerance = 1e-4
    is_warm = True

    def stored(self, folder: Path) -> Self:
        file, onnx_file = _download(MINILM, "model.safetensors"), _download(MINILM_IN_ONNX, "onnx/model.onnx")
        return replace(self, file=file, onnx_file=onnx_file)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield tokens and their mask. Lengths are log-normal, with a median of 16 tokens."""
        rng, left = np.random.default_rng(0), self.sentences
        while left:
            lengths = rng.lognormal(math.log(16), 0.45, min(left, int(rng.integers(1, 33)))).astype(int).clip(4, 128)
            mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            left -= len(lengths)
            yield rng.integers(2000, 30_000, mask.shape) * mask, mask

    def _exported(self, engine: str, threads: int) -> Function:
        """Return the encoder as ONNX Runtime or OpenVINO runs it."""
        if engine == ONNX_RUNTIME:
            run = partial(onnxruntime_session(self.onnx_file, threads).run, None)
        else:
            run = partial(openvino_request(self.onnx_file, threads).infer, share_inputs=True, share_outputs=True)

        def embed(_: Any, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
            inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
            return _pooled(run(inputs)[0], mask)

        return embed

    def run(self, meter: Meter) -> None:
        with meter.setting_up():
            if meter.engine in self.peers:
                function, weights = self._exported(meter.engine, meter.threads), {}
            else:
                function, weights = _bert(), _read(self.file)
        embed, weights = meter.timed(function), meter.frozen(weights)
        for tokens, mask in self.batches():
            meter.kept.append(embed(weights, tokens, mask))
