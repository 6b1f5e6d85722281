"""Find the points that two pictures of one scene have in common, with DeepMatching.

Usage: python examples/deep_matching.py IMAGE1 IMAGE2 [--output PNG] [--radius N] [--downscale N] [--device cpu|cuda]

Each line of the output is a match, `x1 y1 x2 y2 score`, in pixels from the top left of the upright pictures.
"""

import argparse
import contextlib
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from deep_matching_network import Pyramid, match
from pictures import PictureError, png_path, read_photo
from PIL import Image, ImageDraw

import tracejit

DOWNSCALES = range(4)
NARROWEST_PANEL = 400  # smaller pictures are enlarged, so that their marks can be told apart
MOST_LINES = 40


def memory_limit() -> int:
    """Return the machine's memory in bytes, or the container's if that is less."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def way_out(pyramid: Pyramid, limit: int) -> str:
    """Suggest options with which the pair fits in `limit` bytes, if there are any."""
    coarser = [replace(pyramid, downscale=downscale) for downscale in DOWNSCALES[pyramid.downscale :]]
    narrower = [replace(other, radius=radius) for other in coarser for radius in (256, 128, 64, 32)]
    advice = []
    for others in (coarser, narrower):
        for other in others:
            if other.memory() <= limit and objection(other) is None:
                radius = "" if other.radius is None else f" --radius {other.radius}"
                advice.append(f"pass --downscale {other.downscale}{radius}")
                break
    return ", or ".join(["Scale both pictures down", *dict.fromkeys(advice)]) + "."


def objection(pyramid: Pyramid) -> str | None:
    if min(pyramid.grid(0)) < 2:
        remedy = "Enlarge them, or lower --downscale" if pyramid.downscale > 0 else "Enlarge them"
        size = f"{pyramid.width} x {pyramid.height}"
        return f"the pictures are {size}, but each side needs at least {2 * pyramid.step} pixels. {remedy}."
    if pyramid.radius is not None and (pyramid.radius < 1 or pyramid.radius % pyramid.factor):
        return f"--radius must be a positive multiple of {pyramid.factor} at this --downscale, not {pyramid.radius}."
    return None


def draw(first: Image.Image, second: Image.Image, matches: np.ndarray, step: int) -> Image.Image:
    """Draw the pictures side by side. Both ends of a match have one colour, and lines join an even sample of them."""
    zoom = -(-NARROWEST_PANEL // max(first.size))
    width, height, dot = zoom * first.width, zoom * first.height, max(zoom * step / 5, 1)
    sheet = Image.new("RGB", (2 * width, height))
    for number, picture in enumerate((first, second)):
        sheet.paste(picture.convert("L").resize((width, height), Image.Resampling.NEAREST), (number * width, 0))
    pen = ImageDraw.Draw(sheet)
    joined = set(np.linspace(0, len(matches) - 1, MOST_LINES).astype(int).tolist())
    for number, (x0, y0, x1, y1, _) in enumerate(matches.tolist()):
        colour = f"hsv({300 * x0 // first.width}, {100 - 50 * y0 // first.height}%, 100%)"
        ends = [(zoom * x0, zoom * y0), (width + zoom * x1, zoom * y1)]
        for x, y in ends:
            pen.ellipse((x - dot, y - dot, x + dot, y + dot), colour)
        if number in joined:
            pen.line(ends, colour)
    return sheet


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Match two pictures of equal size. Prints `x1 y1 x2 y2 score` lines.")
    parser.add_argument("first", type=Path, metavar="IMAGE1")
    parser.add_argument("second", type=Path, metavar="IMAGE2")
    parser.add_argument("--output", type=png_path, default="matches.png", metavar="PNG", help="default: %(default)s")
    parser.add_argument(
        "--radius", type=int, metavar="N", help="search only N pixels each way; a power of two works best"
    )
    parser.add_argument(
        "--downscale", type=int, choices=DOWNSCALES, default=1, help="halve the resolution this often (default: 1)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    options = parser.parse_args()
    if options.output.resolve() in (options.first.resolve(), options.second.resolve()):
        parser.error(f"{options.output} is one of the pictures, and would be overwritten. Choose another --output")
    return options


def main() -> None:
    options = parse_options()
    try:
        first, second = read_photo(options.first), read_photo(options.second)
    except PictureError as error:
        sys.exit(f"error: {error}")
    if first.size != second.size:
        sys.exit(
            f"error: {options.first} is {first.width} x {first.height} and {options.second} is {second.width} x "
            f"{second.height}, once upright. Crop or scale them to one size."
        )
    pyramid, limit = Pyramid(first.height, first.width, options.downscale, options.radius), memory_limit()
    if problem := objection(pyramid):
        sys.exit(f"error: {problem}")
    needs = f"matching {first.width} x {first.height} pictures takes about {pyramid.memory() / 1e9:,.1f} GB"
    if options.device == "cpu" and pyramid.memory() > limit:
        sys.exit(f"error: {needs}, and there are {limit / 1e9:,.1f} GB. {way_out(pyramid, limit // 2)}")

    print(f"Compiling and running a pyramid of {len(pyramid.sides())} levels...", file=sys.stderr)
    try:
        matches = match(np.array([first, second], np.float32), options.downscale, options.radius, options.device)
    except MemoryError:
        sys.exit(f"error: out of memory: {needs}. {way_out(pyramid, min(limit, pyramid.memory()) // 4)}")
    except tracejit.DeviceError as error:
        sys.exit(f"error: {error}")
    try:
        draw(first, second, matches, pyramid.step).save(options.output)
    except OSError as error:
        sys.exit(f"error: {options.output}: cannot be written ({error.strerror}). Choose another --output.")
    print(f"Matches: {len(matches):,}, drawn in {options.output}", file=sys.stderr)
    for x0, y0, x1, y1, score in matches.tolist():
        print(x0, y0, x1, y1, f"{score:.5f}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    main()
