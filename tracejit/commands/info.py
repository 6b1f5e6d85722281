"""What `tracejit info` finds out about this machine. Whatever is broken is a finding, and never an error.

A broken compiler or driver can crash or hang a process, so each is tried in a process of its own.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tracejit import config
from tracejit.codegen.cpu.machine import host_target
from tracejit.errors import DeviceError
from tracejit.jit import api
from tracejit.runtime import disk_cache
from tracejit.runtime.cuda.driver import gpu

_PATIENCE_SECONDS = 60
_PROBE = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_ANSWER = "\ntracejit found: "
_REQUIRED = ("NumPy", "numba", "llvmlite")
_CUDA_EXTRA = 'pip install ".[cuda]" in a checkout'
# By module: the package's name, what it is for, and how to get it.
_OPTIONAL = {
    "numba_cuda": ("numba-cuda", "NVIDIA GPUs", _CUDA_EXTRA),
    "mpi4py": ("mpi4py", "tracejit.distributed", 'pip install ".[mpi]" in a checkout'),
    "scipy": ("SciPy", "nn.sparse_conv", "pip install scipy"),
    "ml_dtypes": ("ml_dtypes", "bfloat16", "pip install ml_dtypes"),
    "torch": ("torch", "tracejit.to_torch", "pip install torch"),
}
_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}


@dataclass
class Diagnosis:
    rows: list[tuple[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def add(self, name: str, describe: Callable[[], str], advice: str = "") -> None:
        try:
            text = describe()
        except Exception as error:
            text = "not usable: see below"
            self.problems.append(f"{name}: {_reason(error).rstrip('.')}. {advice}".strip())
        self.rows.append((name, text))


def _reason(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if type(error) in (ValueError, DeviceError, _ProbeFailed) else f"{type(error).__name__}: {text}"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} bytes"


def usage_text(usage: disk_cache.Usage) -> str:
    return f"{usage.kernels} kernel{'s' * (usage.kernels != 1)} ({size_text(usage.size)})"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "version unknown" if _is_installed(package.lower().replace("-", "_")) else "not installed"


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except Exception:
        return False


def describe_processor() -> str:
    target = host_target()
    name = next((name for feature, name in _INSTRUCTION_SETS.items() if target.has(feature)), "generic")
    lanes = target.lanes(np.dtype(np.float32))
    return f"{target.processor}, {name}: vector width {8 * target.vector_bytes} bits ({lanes} float32)"


def _threads() -> str:
    return f"{config.thread_count()} ({os.cpu_count()} cores in the machine)"


def _cache() -> str:
    root = config.cache_directory()
    text = f"{root}: {usage_text(disk_cache.usage(root))}"
    nearest = next(folder for folder in (root.absolute(), *root.absolute().parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        return f"{text}, read-only"
    return text


def _try_compiling(device: str) -> None:
    if api.compile(lambda x: -x, device=device, strict=True)(np.ones(2)).tolist() != [-1, -1]:
        raise RuntimeError("a test kernel gave the wrong answer")


def describe_compiler() -> str:
    _try_compiling("cpu")
    return "works"


def describe_gpu() -> str:
    try:
        device = gpu()
    except DeviceError:
        if _is_installed("cuda.bindings") and (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
            raise
        return "none found" if _is_installed("cuda.bindings") else "none usable without the cuda extra"
    _try_compiling("cuda")
    (major, minor), driver = device.target.capability, device.call("cuDriverGetVersion")
    return (
        f"{device.name}, compute capability {major}.{minor}, {device.target.multiprocessors} multiprocessors, "
        f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
    )


class _ProbeFailed(Exception):
    pass


def serve() -> None:
    """Answer a `_probe`, in the process that it has started."""
    try:
        answer = True, globals()[sys.argv[2]]()
    except BaseException as error:
        answer = False, _reason(error)
    print(_ANSWER + json.dumps(answer), flush=True)


def _probe(describe: Callable[[], str]) -> str:
    """Run `describe()` in another process, with an empty cache and none of our settings, which are judged apart."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TRACEJIT_")}
    command = [sys.executable, "-P", "-c", _PROBE, json.dumps(sys.path), describe.__name__]
    with tempfile.TemporaryDirectory() as cache:
        variables |= {"TRACEJIT_CACHE_DIR": cache, "TRACEJIT_NUM_THREADS": "1"}
        try:
            run = subprocess.run(command, env=variables, capture_output=True, timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise _ProbeFailed(f"a trial did not end within {_PATIENCE_SECONDS} seconds") from None
    _, found, answer = run.stdout.decode(errors="replace").rpartition(_ANSWER)
    if not found:
        ending = signal.strsignal(-run.returncode) if run.returncode < 0 else f"exit status {run.returncode}"
        last_words = run.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise _ProbeFailed(": ".join([f"a trial crashed ({ending})", *last_words]))
    succeeded, text = json.loads(answer.splitlines()[0])
    if not succeeded:
        raise _ProbeFailed(text)
    return text


def examine() -> Diagnosis:
    findings = Diagnosis([("tracejit", config.VERSION), ("Python", f"{platform.python_version()} ({sys.executable})")])
    add = findings.add
    for package in _REQUIRED:
        add(package, lambda: _version(package))  # noqa: B023
    for module, (package, purpose, command) in _OPTIONAL.items():
        if _is_installed(module):
            add(package, lambda: _version(package))  # noqa: B023
        else:
            findings.missing.append(f"{package}, for {purpose}: {command}")
    if _is_installed("mpi4py") and not shutil.which("mpiexec", path=os.pathsep.join(_program_folders())):
        findings.missing.append("mpiexec, to start several ranks: pip install mpich, or install your system's MPI")
    add("System", lambda: f"{platform.system()} {platform.release()}, {platform.machine()}")
    add("Processor", lambda: _probe(describe_processor))
    add("Threads", _threads)
    add("Compiler", lambda: _probe(describe_compiler), "If numba is at fault: pip install --force-reinstall numba")
    add("GPU", lambda: _probe(describe_gpu))
    add("Cache", _cache, "Set TRACEJIT_CACHE_DIR to a folder that only you can write to.")
    add("Cache limit", lambda: size_text(config.cache_limit()))
    if settings := [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("TRACEJIT_")]:
        findings.rows.append(("Environment", " ".join(settings)))
    if ("GPU", "none found") in findings.rows:
        findings.missing.append('an NVIDIA GPU with a driver for CUDA 13, for device="cuda": see if `nvidia-smi` works')
    return findings


def _program_folders() -> list[str]:
    return [os.path.dirname(sys.executable), *os.get_exec_path()]
