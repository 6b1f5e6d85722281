"""Compare random programs with NumPy. The exit status is 1 if any failed.

A program that crashes or hangs costs only its own process. With --log, a run goes on from where it stopped.
"""

import argparse
import faulthandler
import json
import multiprocessing
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tests.random_programs.compare import ENGINES, Fault, expectations, find_fault, runnable
from tests.random_programs.generate import generate
from tests.random_programs.python_loops import compare as loop_compare
from tests.random_programs.python_loops import shrink as loop_shrink
from tests.random_programs.rounding import Undetermined
from tests.random_programs.shrink import shrink
from tests.support import careful_emulator, verifying

MOST_SECONDS = 900  # for one program, with its shrinking
PASSED, UNDETERMINED = "passed", "undetermined"
# How each kind of program is written, run in plain Python, compared and shrunk.
KINDS = {
    "arrays": (generate, expectations, find_fault, shrink),
    "loops": (loop_compare.generate, loop_compare.expectations, loop_compare.find_fault, loop_shrink.shrink),
}


def check(subject, engines, shrinks, kind="arrays"):
    """The outcome for a seed or a program's text: that of the first engine to fail."""
    generate, expectations, find_fault, shrink = KINDS[kind]
    faulthandler.enable()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    emulator = careful_emulator() if "cuda" in engines else None
    start = time.perf_counter()
    source, expected = generate(subject) if isinstance(subject, int) else (subject, expectations(subject))
    record = {"outcome": PASSED, "seconds": {"writing": round(time.perf_counter() - start, 3)}, "counts": {}}
    with verifying():
        for engine in engines:
            start = time.perf_counter()
            try:
                fault = find_fault(expected, engine, record["counts"].setdefault(engine, {}))
            except Undetermined:
                return record | {"outcome": UNDETERMINED}
            record["seconds"][engine] = round(time.perf_counter() - start, 3)
            if engine == "cuda" and emulator and emulator.faults:
                fault, emulator.faults[:] = fault or Fault("device fault", str(emulator.faults[0])), []
            if fault:
                source, fault = shrink(source, engine, fault) if shrinks else (source, fault)
                report = {"engine": engine, "message": fault.message, "source": runnable(source, engine)}
                return record | {"outcome": fault.kind} | report
    return record


def engines_of(seed, options):
    return [engine for engine in options.engines if engine != "cuda" or seed % options.cuda_every == 0]


def outcomes(seeds, options):
    """Each seed with its record, as they finish."""

    def new_worker():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    idle, running, waiting = [new_worker() for _ in range(options.jobs)], {}, seeds[::-1]
    while waiting or running:
        while idle and waiting:
            worker, seed = idle.pop(), waiting.pop()
            running[worker.submit(check, seed, engines_of(seed, options), options.shrink, options.kind)] = worker, seed
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            worker, seed = running.pop(future)
            try:
                record = future.result()
            except BrokenProcessPool:
                worker, source = new_worker(), runnable(KINDS[options.kind][0](seed)[0], "cpu")
                record = {"outcome": "crash", "engine": "an engine", "message": "its process ended", "source": source}
            idle.append(worker)
            yield seed, record


def show(title, record):
    if record["outcome"] not in (PASSED, UNDETERMINED):
        message = record["message"].replace("\n", "\n# ")
        print(f"# {title}: {record['outcome']} on {record['engine']}\n# {message}\n{record['source']}", flush=True)


def logged(options):
    """The latest record of each seed that was run on all its engines."""
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    records = map(json.loads, lines)
    return {each["seed"]: each for each in records if set(engines_of(each["seed"], options)) <= set(each["engines"])}


def show_traces(records, engine):
    """Print how many programs took each number of traces, the seeds that took one for every call, and why
    loops were not rolled.
    """
    counts = {seed: found for seed, each in records.items() if (found := each.get("counts", {}).get(engine))}
    if not counts:
        return
    reasons = {seed: each.pop("reasons", ()) for seed, each in counts.items()}
    totals = sum(map(Counter, counts.values()), Counter())
    tally = sorted(Counter(each["traces"] for each in counts.values()).items())
    always = sorted(seed for seed, each in counts.items() if each["traces"] >= each["calls"])
    print(f"# {engine}: {len(counts)} programs, " + ", ".join(f"{total} {name}" for name, total in totals.items()))
    print("#   programs by their traces: " + ", ".join(f"{count} with {traces}" for traces, count in tally))
    print(f"#   a trace for every call: seeds {always[:20]}")
    for reason, count in Counter(reason for each in reasons.values() for reason in each).most_common(20):
        print(f"#   {count} {reason} (seeds {[seed for seed, each in reasons.items() if reason in each][:3]})")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs", description=__doc__)
    add = parser.add_argument
    add("--kind", choices=KINDS, default="arrays", help="of program; default: %(default)s")
    add("--start", type=int, default=0, metavar="SEED", help="default: %(default)s")
    add("--count", type=int, default=100, metavar="N", help="default: %(default)s")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="beside NumPy; default: all")
    add("--cuda-every", type=int, default=1, metavar="N", help="run only every Nth seed on CUDA, which is slowest")
    add("--jobs", type=int, default=1, metavar="N", help="processes; default: %(default)s")
    add("--log", type=Path, metavar="FILE", help="a line of JSON for each seed; those that passed are not run again")
    add("--no-shrink", dest="shrink", action="store_false", help="print failing programs whole")
    add("--file", type=Path, help="check a program that was printed earlier, in this process")
    options = parser.parse_args()
    if options.start < 0 or min(options.count, options.jobs, options.cuda_every) < 1:
        parser.error("--start must be at least 0, and --count, --jobs and --cuda-every at least 1")
    if options.file:
        text = options.file.read_text().partition('\n\nif __name__ == "__main__":')[0]
        show(options.file, record := check(text, options.engines, options.shrink, options.kind))
        print(record["outcome"])
        return int(record["outcome"] not in (PASSED, UNDETERMINED))

    seeds, earlier = range(options.start, options.start + options.count), logged(options)
    records = {seed: each for seed, each in earlier.items() if seed in seeds and each["outcome"] == PASSED}
    for seed, record in outcomes([seed for seed in seeds if seed not in records], options):
        records[seed] = record
        show(f"seed {seed}", record)
        if options.log:
            with options.log.open("a") as log:
                log.write(json.dumps({"seed": seed, "engines": engines_of(seed, options), **record}) + "\n")
    counts = Counter(record["outcome"] for record in records.values())
    seconds = sum((Counter(record.get("seconds")) for record in records.values()), Counter())
    print(f"# {len(records)} programs: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    print("# seconds: " + ", ".join(f"{engine} {total:.0f}" for engine, total in seconds.items()))
    for engine in options.engines:
        show_traces(records, engine)
    return int(bool(counts.keys() - {PASSED, UNDETERMINED}))
