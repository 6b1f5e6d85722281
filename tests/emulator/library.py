"""Builds and loads the stand-in libcuda.so.1, and connects its entry points to Python functions."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

NAME = "libcuda.so.1"


def real_driver_present():
    """Whether asking for libcuda gives NVIDIA's. This loads it if so, after which `install` is impossible."""
    try:
        return not hasattr(ctypes.CDLL(NAME), "emulator_connect")
    except OSError:
        return False


def load(functions):
    """Makes `functions`, a dictionary of ctypes callbacks by name, the CUDA driver of this process."""
    try:
        ctypes.CDLL(NAME, os.RTLD_NOLOAD)
    except OSError:
        pass
    else:
        raise RuntimeError(f"{NAME} is already loaded: install the emulator before anything uses the CUDA driver")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, NAME)
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", "-o", path, source], check=True)
        # The loader matches later requests by soname, so neither the file nor a search path is needed again.
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    addresses = {name.encode(): ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}
    finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(addresses.get)
    library.emulator_connect(finder)
    # Finalizers may free device memory while the interpreter shuts down, so the callbacks must never be collected.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((functions, finder)))
