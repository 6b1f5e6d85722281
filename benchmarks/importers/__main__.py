"""Time models from PyTorch and from ONNX files. The exit status is 1 if a result is wrong."""

import argparse
import datetime
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.engines import KEEP_FREED_MEMORY, environment, usable_cores
from benchmarks.importers import report
from benchmarks.report import describe_machine
from benchmarks.results import Row
from benchmarks.worker import EngineError

_PACKAGES = "onnx", "onnxruntime", "torch", "tracejit", "transformers"


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.importers", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="parts of the models' names")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument("--no-inductor", action="store_true", help="leave out the peer that takes long to compile")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also keep the measurements here, beside its other rows"
    )
    options = parser.parse_args()
    os.environ.update(TRACEJIT_CACHE_DIR=str(folder / "tracejit"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    import transformers

    from benchmarks.importers import from_onnx, from_torch

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def chosen(names: dict) -> list[str]:
        return [name for name in names if any(part in name for part in options.only)]

    recorded: Row = {
        "date": str(datetime.date.today()),
        "processor": describe_machine()["processor"],
        "packages": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES),
        "command": f"`python -m benchmarks.importers --rounds {options.rounds}`",
        "rows": json.loads(options.json.read_text())["rows"] if options.json and options.json.exists() else [],
    }
    rows = {(row["name"], row["mode"]): row for row in recorded["rows"]}
    from_torch.start_compilers(not options.no_inductor)
    runs = [from_onnx.measure(name, options.rounds, len(usable_cores()), folder) for name in chosen(from_onnx.JOBS)]
    runs += [
        from_torch.measure(name, options.rounds, not options.no_inductor) for name in chosen(from_torch.ARCHITECTURES)
    ]
    for row in (row for run in runs for row in run):
        rows[row["name"], row["mode"]] = row
        recorded["rows"] = [*rows.values()]
        print(f"{row['name']}, {row['mode']}: {report.ratio(row):.2f}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(recorded, indent=1) + "\n")
    print(*report.tables(recorded).values(), sep="\n\n")


if __name__ == "__main__":
    # Inductor keeps its default, since frozen parameters would go stale.
    wanted = environment(len(usable_cores())) | KEEP_FREED_MEMORY | {"TORCHINDUCTOR_FREEZING": "0"}
    if not wanted.items() <= os.environ.items():  # which are read as a process starts
        os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], os.environ | wanted)
    with tempfile.TemporaryDirectory(prefix="tracejit-importers-") as temporary:
        try:
            main(Path(temporary))
        except EngineError as error:
            sys.exit(f"error: {error}")
