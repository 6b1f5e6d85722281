"""Read photographs, and write grids of small grey pictures."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

ZOOM = 3
GAP = 4


class PictureError(Exception):
    """An unusable picture. The message is one line that gives the file, the cause and the way out."""


def _unreadable_part(stored: ImageFile.ImageFile) -> str | None:
    """Name the part of a file that Pillow would misread without an error, if there is one."""
    if stored.mode == "F" or (stored.mode == "I" and stored.format != "PPM"):
        return "signed or 32-bit values, which have no fixed white"
    if stored.format == "PNG" and "transparency" in stored.info and ";16" in str(stored.tile[0][3]):
        return "16-bit values with one transparent colour"
    if isinstance(stored, TiffImageFile) and stored.mode.startswith("I;16"):
        if stored.tag_v2.get(PHOTOMETRIC_INTERPRETATION, 0) == 0:
            return "16-bit values in which zero is white"
        if stored.tag_v2[BITSPERSAMPLE][0] != 16:
            return "12-bit values"
    return None


def read_photo(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and white wherever it is transparent."""
    try:
        with Image.open(path) as stored:
            if part := _unreadable_part(stored):
                raise PictureError(f"{path}: cannot be read, as it has {part}. Save it as an 8-bit PNG or a JPEG.")
            picture = ImageOps.exif_transpose(stored)
            # Pillow would clip these, not scale them. It opens a 16-bit PGM file in its 32-bit mode.
            if picture.mode.startswith("I"):
                picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
            colours = picture.convert("RGBA")
    except UnidentifiedImageError as error:
        raise PictureError(f"{path}: not a picture in a known format. Save it as PNG or JPEG.") from error
    except Image.DecompressionBombError as error:
        raise PictureError(f"{path}: too large ({error}). Scale it down.") from error
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        if cause := getattr(error, "strerror", None):
            raise PictureError(f"{path}: cannot be read ({cause}). Check the path and its permissions.") from error
        raise PictureError(f"{path}: damaged ({error}). Copy or export it again.") from error
    return Image.alpha_composite(Image.new("RGBA", colours.size, "white"), colours).convert("RGB")


def png_path(text: str) -> Path:
    """Check the path of a PNG to write. This is an argparse type, so that a bad path is found before the work."""
    path = Path(text)
    if path.suffix.lower() != ".png" or path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a .png file in a folder that exists")
    return path


def write_grid(rows: Sequence[np.ndarray], path: Path) -> None:
    """Save rows of images as one picture. Each row has shape (N, 1, H, W), with 0 for black and 1 for white."""
    cells = np.stack(rows)[:, :, 0].clip(0, 1).repeat(ZOOM, axis=2).repeat(ZOOM, axis=3)
    framed = np.pad(cells, [(0, 0), (0, 0), (GAP // 2, GAP // 2), (GAP // 2, GAP // 2)], constant_values=1)
    grid = np.block([list(row) for row in framed])
    try:
        Image.fromarray(np.rint(255 * grid).astype(np.uint8)).save(path)
    except OSError as error:
        raise SystemExit(f"error: {path}: cannot be written ({error.strerror}). Choose another --output.") from error
