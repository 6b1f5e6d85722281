"""The version, and settings that come from the environment."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracejit import launcher

VERSION = "0.1.0"
MOST_THREADS = 256
_USUAL_CACHE_LIMIT = 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+) ?(?:([KMGT])(?:I?B)?|B?)", re.ASCII)


def cache_directory() -> Path:
    if chosen := os.environ.get("TRACEJIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)) / "tracejit"


def cache_limit() -> int:
    """In bytes."""
    if not (text := os.environ.get("TRACEJIT_CACHE_SIZE", "").strip()):
        return _USUAL_CACHE_LIMIT
    if not (size := _SIZE.fullmatch(text.upper())):
        raise ValueError(
            f"TRACEJIT_CACHE_SIZE is {text!r}. Set it to a size such as 500M or 2G, or to 0 to keep nothing, "
            "or unset it for 1G."
        )
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))


def thread_count() -> int:
    text = os.environ.get("TRACEJIT_NUM_THREADS", "").strip()
    if not text:
        return min(launcher.share_of_cores(), MOST_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise ValueError(
            f"TRACEJIT_NUM_THREADS is {text!r}. Set it to a whole number from 1 to {MOST_THREADS}, "
            "or unset it to use every core."
        )
    return int(text)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def disabled() -> bool:
    return _is_on("TRACEJIT_DISABLE")


def debugs_nans() -> bool:
    return _is_on("TRACEJIT_DEBUG_NANS")


@contextmanager
def few_collections() -> Iterator[None]:
    """Compiling makes millions of objects that stay alive. At the usual pace, collections take a fifth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 5_000_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
