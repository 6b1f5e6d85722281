"""Time a cold start and a warm start: the demo's training step in two fresh processes that share a new cache.

The exit status is 1 if the second process compiles a kernel or gets a different result.
"""

import argparse
import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def first_step() -> dict[str, Any]:
    """Run one training step in this process, which must not have imported tracejit yet."""
    sys.path.insert(0, str(ROOT / "examples"))
    # The demo would pay for NumPy, its progress bar and its data with any compiler, or with none.
    import numpy as np

    importlib.import_module("tqdm")
    digits, _ = importlib.import_module("mnist_data").load()
    rng = np.random.default_rng(0)
    assert "tracejit" not in sys.modules

    start = time.perf_counter()
    demo = importlib.import_module("train_mnist")
    state = demo.initialise(rng)
    batch = demo.to_input(digits.images[: demo.BATCH]), digits.labels[: demo.BATCH]
    demo.train_step(*state, *batch, demo.PEAK_RATE)
    seconds = time.perf_counter() - start

    counts = demo.train_step.cache_info()
    updated = b"".join(value.tobytes() for arrays in state for value in arrays.values())
    return {
        "first_result": seconds,
        "compiled": counts.compiled,
        "loaded": counts.loaded,
        "digest": hashlib.sha256(updated).hexdigest(),
    }


def run_process(cache: str) -> dict[str, Any]:
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.start", "--child"],
        cwd=ROOT,
        env=os.environ | {"TRACEJIT_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        text=True,
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"error: the training step's process ended with status {process.returncode}")
    return json.loads(process.stdout.splitlines()[-1]) | {"whole_process": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().child:
        print(json.dumps(first_step()))
        return

    with tempfile.TemporaryDirectory(prefix="tracejit-start-") as cache:
        cold, warm = run_process(cache), run_process(cache)
    print(f"{'':14}{'import to first result':>24}{'whole process':>16}{'kernels compiled':>19}{'loaded':>9}")
    for label, run in ("empty cache", cold), ("warm cache", warm):
        times = f"{run['first_result']:22.3f} s{run['whole_process']:14.3f} s"
        print(f"{label:14}{times}{run['compiled']:19}{run['loaded']:9}")
    first_result, whole_process = (cold[name] / warm[name] for name in ("first_result", "whole_process"))
    print(f"{'ratio':14}{first_result:23.1f}x{whole_process:15.1f}x")
    if warm["compiled"]:
        sys.exit("error: the second process compiled kernels that it should have found in the cache")
    if warm["digest"] != cold["digest"]:
        sys.exit("error: the two processes computed different parameters")


if __name__ == "__main__":
    main()
