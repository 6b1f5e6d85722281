"""Object code on disk, one file per kernel: a SHA-256 checksum, a line of JSON, then the code.

An entry is executed as it stands, so the folder must be the user's alone. Nothing that goes wrong here
may stop a program: a damaged entry is a miss, and an unusable folder is a warning.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import warnings
from pathlib import Path

from tracejit.ir.plan import Code

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned: set[Path] = set()


def _checksum(key: str, body: bytes) -> bytes:
    """It covers the key, so a sound entry under another's name is damaged too."""
    return hashlib.sha256(key.encode() + body).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _warn(root: Path, problem: OSError) -> None:
    if root not in _warned:
        _warned.add(root)
        warnings.warn(
            f"tracejit cannot use its kernel cache in {root} ({problem}), so each process will compile afresh. "
            "Set TRACEJIT_CACHE_DIR to a folder that only you can write to.",
            RuntimeWarning,
            stacklevel=2,
        )


def _folder(root: Path) -> Path:
    """The user's own folder under `root`, which may itself be shared, as /tmp is."""
    folder = root / f"kernels-{os.geteuid()}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"others can write to {folder}")
    return folder


def has(root: Path, key: str) -> bool:
    """Whether there is an entry, which may yet prove damaged."""
    try:
        return (_folder(root) / f"{key}.kernel").exists()
    except OSError:
        return False


def read(root: Path, key: str) -> Code | None:
    try:
        # Without O_NONBLOCK, a pipe in an entry's place would hang the program.
        with open(os.open(_folder(root) / f"{key}.kernel", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            data = file.read() if stat.S_ISREG(status.st_mode) and _is_private(status) else b""
    except OSError:
        return None  # writing the entry will warn, if the folder is to blame
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, body):
        return None
    header, _, object_code = body.partition(b"\n")
    return Code(object_code, *json.loads(header))


def write(root: Path, key: str, code: Code) -> None:
    body = json.dumps(code[1:]).encode() + b"\n" + code.object_code
    try:
        folder = _folder(root)
        descriptor, name = tempfile.mkstemp(suffix=".partial", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, body) + body)
            os.replace(name, folder / f"{key}.kernel")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
    except OSError as problem:
        _warn(root, problem)
