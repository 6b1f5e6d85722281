"""The version, and the settings that come from the environment: the user's variables and an MPI launcher's."""

import gc
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

# This cannot wait for the first call: it registers an exit handler, which fails once the main thread has ended.
import loky

SomeJob = TypeVar("SomeJob")

VERSION = "0.1.0"
MOST_THREADS = 256
_USUAL_CACHE_LIMIT = 1 << 30
_SIZE = r"(\d{1,20}(?:\.\d*)?|\.\d+) ?(?:([KMGT])(?:I?B)?|B?)"

# How many ranks there are, in all and on this host. Slurm's come last, since another launcher may run inside its job.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "4(x2),3"
)
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
# Children inherit the launcher's variables, and by this one they know that those were meant for another process.
RANK_PROCESS = "_TRACEJIT_RANK_PROCESS"


def cache_directory() -> Path:
    """Return the folder of the disk cache of compiled kernels, which need not exist yet."""
    if chosen := os.environ.get("TRACEJIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)) / "tracejit"


def cache_limit() -> int:
    """Return the size, in bytes, that the disk cache may grow to."""
    text = os.environ.get("TRACEJIT_CACHE_SIZE", "").strip()
    if not text:
        return _USUAL_CACHE_LIMIT
    size = re.fullmatch(_SIZE, text.upper(), re.ASCII)
    if not size:
        raise ValueError(
            f"TRACEJIT_CACHE_SIZE is {text!r}. Set it to a size such as 500M or 2G, or to 0 to keep nothing, "
            "or unset it for 1G."
        )
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))


def thread_count() -> int:
    """Return how many threads run CPU kernels: the user's choice, or else this process's share of the cores."""
    text = os.environ.get("TRACEJIT_NUM_THREADS", "").strip()
    if not text:
        return min(_share_of_cores(), MOST_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise ValueError(
            f"TRACEJIT_NUM_THREADS is {text!r}. Set it to a whole number from 1 to {MOST_THREADS}, "
            "or unset it to use every core."
        )
    return int(text)


def _share_of_cores() -> int:
    """Return the cores that affinity and a container's CPU quota allow, divided among the ranks on this host."""
    usable = shared = loky.cpu_count()
    ranks = _ranks_on_host()
    if ranks > 1 and hasattr(os, "sched_getaffinity") and usable == len(os.sched_getaffinity(0)):
        # The limit is the affinity, and the launcher may have bound each rank to its share, though not itself.
        with suppress(OSError, ValueError):
            shared = len(os.sched_getaffinity(0) | os.sched_getaffinity(_launcher_process()))
    return max(min(usable, shared // ranks), 1)


def _launcher_process() -> int:
    """Return the launcher's process id. It makes each rank, or a script that starts one, lead a process group."""
    return int(Path(f"/proc/{os.getpgrp()}/stat").read_text().rpartition(")")[2].split()[1])


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def disabled() -> bool:
    """Return whether TRACEJIT_DISABLE asks for every function to run in plain NumPy."""
    return _is_on("TRACEJIT_DISABLE")


def debugs_nans() -> bool:
    """Return whether TRACEJIT_DEBUG_NANS turns `debug_nans` on for every function."""
    return _is_on("TRACEJIT_DEBUG_NANS")


def _first_number(variables: tuple[str, ...]) -> int | None:
    """Return the number at the start of the first of these variables that has one."""
    for variable in variables:
        if number := re.match(r"\d+", os.environ.get(variable, "")):
            return int(number[0])
    return None


def _ranks_on_host() -> int:
    return _first_number(_LOCAL_SIZES) or 1


def local_rank() -> int:
    """Return this rank's number among those on its host, or 0 if no launcher has started it."""
    return _first_number(_LOCAL_RANKS) or 0


def announced_size() -> int | None:
    """Return the number of ranks in the job, if a launcher such as `mpiexec` has announced it."""
    return _first_number(_SIZES)


def is_child_of_a_rank() -> bool:
    """Return whether this process only inherited the launcher's variables, and is not a rank itself."""
    return os.environ.get(RANK_PROCESS) not in (None, str(os.getpid()))


def may_have_peers() -> bool:
    """Return whether a launcher started this process as one of several ranks, or did not say of how many."""
    size = announced_size()
    return not is_child_of_a_rank() and ("PMIX_RANK" in os.environ if size is None else size > 1)


def staggered(work: Sequence[SomeJob]) -> list[SomeJob]:
    """Return `work` rotated so that each rank on a host starts elsewhere, and finds the rest in the disk cache."""
    start = len(work) * local_rank() // _ranks_on_host()
    return [*work[start:], *work[:start]]


@contextmanager
def few_collections() -> Iterator[None]:
    """Make garbage collections rare within the block.

    Compiling makes millions of objects that stay alive. At the usual pace, collections take a fifth of its time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 5_000_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
