"""ONNX files under `from_onnx`, against ONNX Runtime and against the same model written in NumPy."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tracejit
from benchmarks.engines import OURS, onnxruntime_session
from benchmarks.importers.turns import in_turns, seconds_of
from benchmarks.networks import Inference
from benchmarks.programs import NUMPY, ONNX_RUNTIME, normal
from benchmarks.results import Row
from benchmarks.streams.language import HEADS, MINILM, MINILM_IN_ONNX, Embedding
from benchmarks.timing import checked_error
from benchmarks.transformers import Vit

_TOLERANCE = 3e-4  # of the largest magnitude
_BATCHES = 1, 4, 2, 7, 3, 1, 5


class OnnxJob(NamedTuple):
    """A file, the inputs of each of its calls, and the same architecture as a NumPy function of those."""

    file: str
    calls: list[list[np.ndarray]]
    written: Callable[..., Any]


def _minilm(folder: Path) -> OnnxJob:
    bert = importlib.import_module("examples.models.encoders").bert
    weights = tracejit.freeze(load_file(hf_hub_download(MINILM, "model.safetensors")))
    calls = [[tokens, mask, np.zeros_like(tokens)] for tokens, mask in Embedding(400).batches()]
    file = hf_hub_download(MINILM_IN_ONNX, "onnx/model.onnx")
    return OnnxJob(file, calls, lambda tokens, mask, _: bert(weights, tokens, mask, HEADS))


def _classifier(repository: str, program: Any, folder: Path) -> OnnxJob:
    """Export a pretrained classifier of pictures, with a batch of any size."""
    model = transformers.AutoModelForImageClassification.from_pretrained(repository).eval()
    options = {"input_names": ["pictures"], "dynamic_axes": {"pictures": {0: "batch"}}, "opset_version": 20}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(model, (torch.ones(2, 3, 224, 224),), file := folder / "model.onnx", dynamo=False, **options)
    program = program.stored(folder)
    calls = [[normal(seed, batch, 3, 224, 224)] for seed, batch in enumerate(_BATCHES)]
    return OnnxJob(str(file), calls, partial(program.in_tracejit(), tracejit.freeze(program.weights())))


JOBS: dict[str, Callable[[Path], OnnxJob]] = {
    "minilm.onnx": _minilm,
    "resnet-50.onnx": partial(_classifier, "microsoft/resnet-50", Inference("resnet50", 224, 1)),
    "vit-base.onnx": partial(_classifier, "google/vit-base-patch16-224", Vit(224, 1)),
}


def measure(name: str, rounds: int, threads: int, folder: Path) -> Iterator[Row]:
    """Yield the figures of a run through all of a job's calls. The first run includes loading and compiling."""
    job, functions, results = JOBS[name](folder), dict[str, Any](), dict[str, list[Any]]()

    def in_onnxruntime() -> Callable[..., Any]:
        session = onnxruntime_session(job.file, threads)
        names = [each.name for each in session.get_inputs()]
        return lambda *inputs: session.run(None, dict(zip(names, inputs)))

    loaders: dict[str, Callable[[], Any]] = {
        OURS: partial(tracejit.from_onnx, job.file, strict=True),
        ONNX_RUNTIME: in_onnxruntime,
        NUMPY: partial(tracejit.compile, job.written, strict=True),
    }

    def run(engine: str) -> None:
        function = functions[engine] = functions.get(engine) or loaders[engine]()
        results[engine] = [function(*inputs) for inputs in job.calls]

    calls = {engine: partial(run, engine) for engine in loaders}
    firsts = {engine: seconds_of(call) for engine, call in calls.items()}
    seconds = in_turns(calls, 3 * rounds, 0)  # since a turn is a single run
    pairs = zip(results[OURS], results[ONNX_RUNTIME], strict=True)
    error = max(checked_error(ours[0], theirs[0], _TOLERANCE) for ours, theirs in pairs)
    yield {"name": name, "mode": "onnx", "first": firsts, "seconds": seconds, "errors": [error]}
