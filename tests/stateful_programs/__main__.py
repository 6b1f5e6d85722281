"""Compare seeded programs that have Python state with plain Python. The exit status is 1 if any differed."""

import argparse
import gc
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.stateful_programs.compare import compare
from tests.stateful_programs.generate import generate
from tests.stateful_programs.shrink import shrink
from tests.support import interpreting
from tracejit.jit import ledger


def cause_of(refusal):
    """Its first sentence, without the line and the names that tell one program from another."""
    reason = re.sub(r"^\S+:\d+ in .*?(, `.*?`)?: ", "", refusal)
    return re.sub(r"`[^`]*_\d[^`]*`|_\d+", "_", reason.partition(". ")[0])[:110]


def run(sources, shrinks):
    """Print each difference as it is found, and then the counts. Return the seeds that differed."""
    agreed, refused, differed = 0, Counter(), []
    for seed, source in sources:
        outcome = compare(source)
        if outcome.difference:
            differed.append(seed)
            source, outcome = shrink(source) if shrinks else (source, outcome)
            refusal = f"# after a refusal: {outcome.refusal}\n" if outcome.refusal else ""
            print(f"# seed {seed}, {' '.join(outcome.difference.split())}\n{refusal}{source}", flush=True)
        elif outcome.refusal:
            refused[cause_of(outcome.refusal)] += 1
        else:
            agreed += 1
    total = agreed + refused.total() + len(differed)
    for cause, count in refused.most_common():
        print(f"# {count:5} refused: {cause}")
    counts = {"agreed compiled": agreed, "refused": refused.total(), "differed": len(differed)}
    print(f"# {total} programs: " + ", ".join(f"{n} {name} ({n / total:.1%})" for name, n in counts.items()))
    return differed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stateful_programs", description=__doc__)
    add = parser.add_argument
    add("start", type=int, nargs="?", default=0, metavar="START", help="the first seed; default: %(default)s")
    add("count", type=int, nargs="?", default=100, metavar="COUNT", help="default: %(default)s")
    add("--shrink", action="store_true", help="shorten each program that differs, which takes some seconds")
    add("--kernels", action="store_true", help="compile kernels, which is slower than interpreting the traced graphs")
    add("--file", type=Path, help="check a program that was printed earlier, in place of the seeds")
    options = parser.parse_args()
    if options.start < 0 or options.count < 1:
        parser.error("START must be at least 0, and COUNT at least 1")
    seeds = range(options.start, options.start + options.count)
    sources = [(options.file, options.file.read_text())] if options.file else ((n, generate(n)) for n in seeds)
    ledger.clock = lambda: 0.0  # so that a seed compiles the same calls on every run
    gc.freeze()  # so that collections pass over the libraries
    # Thousands of kernels that are used once have no place in the user's own cache.
    with tempfile.TemporaryDirectory(prefix="tracejit-stateful-") as cache:
        os.environ.setdefault("TRACEJIT_CACHE_DIR", cache)
        with nullcontext() if options.kernels else interpreting():
            return int(bool(run(sources, options.shrink)))


if __name__ == "__main__":
    sys.exit(main())
