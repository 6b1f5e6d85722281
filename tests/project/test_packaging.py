import importlib.metadata
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT
from tracejit.commands import cli

PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np
import tracejit
from tracejit import nn

assert tracejit.__file__.startswith(sys.argv[1])
gradient = tracejit.grad(lambda w, x: nn.conv(x, w).sum())(np.ones((4, 2, 3, 3)), np.ones((3, 2, 5, 6)))
print(np.unique(gradient))
"""


def test_the_wheel_differentiates_a_convolution_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "tracejit", source / "tracejit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    assert (installed / "tracejit" / "py.typed").exists()
    script, backend = next(importlib.metadata.distributions(path=[str(installed)])).entry_points
    assert (script.group, script.name, script.load()) == ("console_scripts", "tracejit", cli.main)
    assert (backend.group, backend.name) == ("torch_dynamo_backends", "tracejit")
    shutil.rmtree(source)
    modules = [{path.relative_to(root) for path in root.glob("tracejit/**/*.py")} for root in (ROOT, installed)]
    assert modules[0] == modules[1]
    command = [sys.executable, "-I", "-c", PROGRAM, installed]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[36.]\n"
