"""Say what a photograph shows, with a pretrained ResNet.

Usage: python examples/classify.py PHOTO [--model NAME_OR_FILE] [--labels FILE] [--top N] [--device cpu|cuda]
"""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np
from models.layers import Arrays, Creator, Layers
from models.resnet import BLOCKS, imagenet_resnet
from pictures import PictureError, read_photo
from PIL import Image
from pretrained import ModelError, download
from safetensors import SafetensorError
from safetensors.numpy import load_file

import tracejit
from tracejit import nn

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
# Some of timm's other networks have the same arrays but other layers, which the weights alone would not reveal.
PLAIN_RESNET = re.compile(rf"timm/resnet({'|'.join(map(str, BLOCKS))})\.\w+")
LABELS_FROM, IMAGENET_CLASSES = "microsoft/resnet-50", 1000  # timm's own repositories do not name the classes

SIDE, CROP = 224, 0.95
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def to_input(photo: Image.Image) -> np.ndarray:
    """Return the central square, scaled and normalised as in training, as a batch of one."""
    (width, height), side = photo.size, CROP * min(photo.size)
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    pixels = np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def network(net: Layers, x: np.ndarray, weights: Arrays) -> np.ndarray:
    """Return the ResNet of the size that `weights` has."""
    convolutions = sum(name.startswith("layer") and ".conv" in name for name in weights)
    depth = min(BLOCKS, key=lambda depth: abs(depth - 2 - convolutions))
    return imagenet_resnet(net, x, depth, classes=len(weights["fc.bias"]), width=len(weights["conv1.weight"]))


def logits(weights: Arrays, x: np.ndarray) -> np.ndarray:
    return network(Layers(weights, weights), x, weights)


def read_weights(source: str) -> Arrays:
    """Read weights from a safetensors file, or by name from Hugging Face."""
    path = download(source, "model.safetensors") if PLAIN_RESNET.fullmatch(source) else Path(source)
    way_out = f"Give the safetensors file of a torchvision or timm ResNet, or a name such as {DEFAULT_MODEL}."
    if not path.is_file():
        raise ModelError(f"{source}: neither a file nor the name of one of timm's plain ResNets. {way_out}")
    try:
        stored = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise ModelError(f"{source}: cannot be read as safetensors ({error}). {way_out}") from error
    weights = {name: array.astype(np.float32) for name, array in stored.items() if "num_batches_tracked" not in name}
    if fault := first_fault(weights):
        raise ModelError(f"{source}: {fault}. {way_out}")
    return weights


def first_fault(weights: Arrays) -> str | None:
    """Describe the first way in which the weights do not fit the network.

    An array left over is a fault too, for it belongs to a layer that would be skipped.
    """
    for name in ("conv1.weight", "fc.bias"):
        if name not in weights or weights[name].ndim == 0 or weights[name].size == 0:
            return f"has no array {name}"
    network(blank := Creator(), np.zeros((0, 3, SIDE, SIDE), np.float32), weights)
    needed = blank.parameters | blank.statistics
    for name in needed | weights:
        if name not in weights:
            return f"has no array {name}"
        if name not in needed:
            return f"has an array {name}, which a plain ResNet does not"
        if weights[name].shape != needed[name].shape:
            return f"{name} has shape {weights[name].shape}, not {needed[name].shape}"
        if not np.isfinite(weights[name]).all():
            return f"{name} holds NaN or infinity"
    return None


def read_labels(path: Path, count: int) -> list[str]:
    try:
        labels = json.loads(path.read_bytes())["id2label"]
        if len(labels) != count:
            raise ModelError(f"{path}: names {len(labels)} classes, but the model has {count}. Give the model's own.")
        return [str(labels[str(number)] or f"class {number}") for number in range(count)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(
            f"{path}: cannot be read as labels ({type(error).__name__}: {error}). "
            'Give a JSON file like {"id2label": {"0": "cat", "1": "dog"}}.'
        ) from error


def class_names(path: Path | None, count: int) -> list[str]:
    """Return the name of each class.

    Without a file, they are ImageNet's if those fit and can be had, or else numbers.
    """
    if path:
        return read_labels(path, count)
    if count == IMAGENET_CLASSES:
        try:
            return read_labels(download(LABELS_FROM, "config.json"), count)
        except ModelError as error:
            print(f"note: the classes have no names. {error}", file=sys.stderr)
    return [f"class {number}" for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Say what a photograph shows, with a pretrained ResNet.")
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face name or a safetensors file (default: %(default)s)"
    )
    parser.add_argument("--labels", type=Path, metavar="FILE", help="a config.json with id2label (default: ImageNet's)")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="classes to list (default: %(default)s)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    options = parser.parse_args()
    if options.top < 1:
        parser.error("--top must be at least 1")

    try:
        x = to_input(read_photo(options.photo))
        weights = tracejit.freeze(read_weights(options.model))
        names = class_names(options.labels, len(weights["fc.bias"]))
        predict = tracejit.compile(lambda x: nn.softmax(logits(weights, x))[0], device=options.device, strict=True)
        probabilities = predict(x)
    except (PictureError, ModelError, tracejit.DeviceError) as error:
        sys.exit(f"error: {error}")
    encoding = sys.stdout.encoding or "utf-8"  # which may lack some of a name's characters
    for number in np.argsort(-probabilities, kind="stable")[: options.top]:
        print(f"{probabilities[number]:6.1%}  {names[number].encode(encoding, 'backslashreplace').decode(encoding)}")


if __name__ == "__main__":
    main()
