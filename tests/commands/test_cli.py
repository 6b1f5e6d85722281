"""The `tracejit` command."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tracejit
from tests.support import ROOT, strict
from tracejit.commands import cli, info
from tracejit.errors import DeviceError


def rows(text):
    return {name: value.strip() for name, _, value in (line.partition("  ") for line in text.splitlines())}


def command(*arguments, path=(), **environment):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))} | environment
    run = subprocess.run([sys.executable, "-m", "tracejit", *arguments], env=variables, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_info_on_a_sound_machine(cache):
    text = command("info", TRACEJIT_NUM_THREADS="3", TRACEJIT_CACHE_SIZE="500M")
    found = rows(text)
    assert (found["tracejit"], found["NumPy"], found["Compiler"]) == (tracejit.__version__, np.__version__, "works")
    assert (found["Cache"], found["Cache limit"]) == (f"{cache}: 0 kernels (0 bytes)", "500.0 MiB")
    assert found["Threads"].startswith("3 ") and "vector width" in found["Processor"]
    assert "Problems" not in text and not cache.exists()


def test_info_reports_whatever_is_broken(tmp_path):
    (tmp_path / "numba.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "__init__.py").write_text("raise OSError('a broken driver')")
    settings = {"TRACEJIT_NUM_THREADS": "many", "TRACEJIT_CACHE_SIZE": "\udcff"}
    text = command("info", path=[tmp_path], TRACEJIT_CACHE_DIR=str(tmp_path / "numba.py"), **settings)
    problems = text.partition("Problems:")[2]
    for words in ("a trial crashed", "reinstall numba", "a broken driver", "Not a directory", *settings):
        assert words in problems
    assert "vector width" in rows(text)["Processor"]


def test_what_is_missing_comes_with_a_way_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(info, "_probe", lambda describe: "")
    assert any("mpi4py" in note and '".[mpi]"' in note for note in info.examine().missing)


def test_the_gpu_is_described(cuda):
    assert "compute capability" in info.describe_gpu()


def test_a_gpu_that_is_there_and_fails_is_a_problem(monkeypatch):
    def broken():
        raise DeviceError("the driver is too old")

    monkeypatch.setattr(info, "gpu", broken)
    monkeypatch.setattr(info, "_is_installed", lambda _: True)
    monkeypatch.setattr(info.shutil, "which", lambda name: name)
    (findings := info.Diagnosis()).add("GPU", info.describe_gpu)
    assert findings.problems == ["GPU: the driver is too old."]


def test_cache_info_and_clear(cache, capsys):
    assert cli.main(["cache", "clear"]) == 0 and not cache.exists()
    strict(np.negative)(np.ones(7))
    (cache / "notes.txt").touch()
    kernels = [*cache.rglob("*.kernel")]
    capsys.readouterr()
    assert cli.main(["cache", "info"]) == 0
    size = info.size_text(sum(path.stat().st_size for path in kernels))
    expected = {"Directory": str(cache), "Kernels": str(len(kernels)), "Size": size, "Limit": "1.0 GiB"}
    assert kernels and rows(capsys.readouterr().out) == expected
    assert cli.main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith(f"Removed {len(kernels)} kernel")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_a_failure_is_one_line_and_a_status(cache, capsys, monkeypatch):
    cache.touch()
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "big")
    for action, words in (("info", "TRACEJIT_CACHE_SIZE"), ("clear", "Not a directory")):
        assert cli.main(["cache", action]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--version"], 0, f"tracejit {tracejit.__version__}"),
        (["--help"], 0, "cache"),
        (["cache"], 2, "clear"),
        (["nonsense"], 2, "invalid choice"),
    ],
)
def test_usage(capsys, arguments, status, words):
    with pytest.raises(SystemExit) as stopped:
        cli.main(arguments)
    assert stopped.value.code == status
    assert words in "".join(capsys.readouterr())
