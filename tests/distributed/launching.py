"""Starts ranks on this machine, with the `mpiexec` of PyPI's mpich."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

_MPIEXEC = Path(sys.executable).with_name("mpiexec")
_SECONDS = 240


def launch(*arguments, ranks=2, **environment):
    """`python *arguments` on each rank. The launcher itself ends a job that hangs, so no rank is left behind."""
    variables = os.environ | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": str(_SECONDS)} | environment
    command = [_MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    result = subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=2 * _SECONDS, cwd=ROOT
    )
    assert "TIMED OUT" not in result.stdout + result.stderr, result.stderr
    return result
