"""Read MNIST from idx files: the subset beside this module, or the full set from any folder.

An idx file is two zero bytes, a type code, the number of axes, one big-endian 32-bit size per axis,
and then the elements in row-major order.
"""

import gzip
import math
import re
import struct
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

SUBSET = Path(__file__).resolve().parent / "data"
SIDE = 28
CLASSES = 10

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE_MAGIC = b"\x00\x00\x08"
_CONTENTS_BY_AXES = {1: "labels", 3: "images"}
_DOWNLOAD_AGAIN = "Download it again."
_SAME_DOWNLOAD = "Check that the training and test files are not swapped, and come from one download."


class DataError(Exception):
    """Unusable data. The message is one line that gives the file, the cause and the way out."""


class Digits(NamedTuple):
    images: np.ndarray  # uint8, (count, 28, 28); 0 is background
    labels: np.ndarray  # int64, (count,)


def load(folder: Path = SUBSET) -> tuple[Digits, Digits]:
    """Return the training digits and the test digits in `folder`."""
    training, test = _load_split(folder, "train"), _load_split(folder, "t10k")
    # Exchanging both pairs leaves each one consistent, so only the sizes can reveal it.
    if len(training.labels) < len(test.labels):
        raise DataError(
            f"{find_file(folder, 'train-images-idx3-ubyte')}: holds {len(training.labels)} images, "
            f"fewer than the {len(test.labels)} test images. {_SAME_DOWNLOAD}"
        )
    return training, test


def load_or_exit(folder: Path) -> tuple[Digits, Digits]:
    """`load` for a command line, where a bad file deserves a message and no traceback."""
    try:
        return load(folder)
    except DataError as error:
        sys.exit(f"error: {error}")


def find_file(folder: Path, name: str) -> Path:
    """Find `name` in `folder`, whatever its case and separators, with or without `.gz`.

    Some mirrors and archive tools put each file in a folder of the same name, so those are searched too.
    """
    try:
        if not folder.is_dir():
            cause = "is not a folder" if folder.exists() else "no such folder"
            raise DataError(f"{folder}: {cause}. Give the folder that holds the four MNIST idx files.")
        matches = _entries_named(folder, name)
        nested = [entry for match in matches if match.is_dir() for entry in _entries_named(match, name)]
        for path in matches + nested:
            if path.is_file():
                return path
    except OSError as error:
        raise _unreadable(folder, error) from error
    raise DataError(f"{folder / name}: not found. Put the four MNIST idx files there, gzipped or not.")


def read_idx(path: Path, axes: int) -> np.ndarray:
    """Read an idx file of unsigned bytes that has `axes` axes: 3 for images, 1 for labels."""
    content = _read_bytes(path)
    header_size = 4 + 4 * axes
    if not _UNSIGNED_BYTE_MAGIC.startswith(content[:3]):
        raise DataError(
            f"{path}: not an idx file of unsigned bytes (it starts with {content[:8]!r}). {_DOWNLOAD_AGAIN}"
        )
    if len(content) >= 4 and content[3] != axes:
        found = _CONTENTS_BY_AXES.get(content[3], f"an array with {content[3]} axes")
        raise DataError(
            f"{path}: holds {found} where {_CONTENTS_BY_AXES[axes]} belong. "
            "Check that the image and label files are not swapped."
        )
    if len(content) < header_size:
        raise DataError(f"{path}: truncated after {len(content)} bytes, within its header. {_DOWNLOAD_AGAIN}")
    shape = struct.unpack_from(f">{axes}I", content, 4)
    promised, present = math.prod(shape), len(content) - header_size
    if promised == 0:
        raise DataError(f"{path}: holds no digits (its header gives the shape {shape}). {_DOWNLOAD_AGAIN}")
    if present != promised:
        raise DataError(
            f"{path}: {'truncated' if present < promised else 'corrupt'}: its header promises "
            f"{promised} bytes of data and {present} follow. {_DOWNLOAD_AGAIN}"
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _load_split(folder: Path, prefix: str) -> Digits:
    images_path = find_file(folder, f"{prefix}-images-idx3-ubyte")
    labels_path = find_file(folder, f"{prefix}-labels-idx1-ubyte")
    images, labels = read_idx(images_path, axes=3), read_idx(labels_path, axes=1)
    if images.shape[1:] != (SIDE, SIDE):
        raise DataError(
            f"{images_path}: holds {images.shape[1]}x{images.shape[2]} images. "
            f"Use MNIST's own files, whose images are {SIDE}x{SIDE}."
        )
    if len(images) != len(labels):
        raise DataError(
            f"{labels_path}: holds {len(labels)} labels, but {images_path.name} holds {len(images)} images. "
            f"{_SAME_DOWNLOAD}"
        )
    if labels.max() >= CLASSES:
        raise DataError(f"{labels_path}: corrupt: the label {labels.max()} is not a digit. {_DOWNLOAD_AGAIN}")
    return Digits(images, labels.astype(np.int64))


def _entries_named(folder: Path, name: str) -> list[Path]:
    pattern = re.compile(name.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    return sorted(entry for entry in folder.iterdir() if pattern.fullmatch(entry.name))


def _read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error
    # Browsers unpack downloads and keep the `.gz`, so the name says nothing about the content.
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        return gzip.decompress(content)
    except EOFError as error:
        raise DataError(f"{path}: truncated: its gzip stream ends early. {_DOWNLOAD_AGAIN}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path}: corrupt gzip data ({error}). {_DOWNLOAD_AGAIN}") from error


def _unreadable(path: Path, error: OSError) -> DataError:
    return DataError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.")
