"""Object code on disk, one file per kernel: a SHA-256 checksum, a line of JSON, then the code.

An entry is executed as it stands, so the folder must be the user's alone. Nothing that goes wrong here
may stop a program: a damaged entry is a miss, and an unusable folder is a warning.

Every name ends in a checksum of its beginning, so no file of anyone else's is taken for ours and removed.
An entry's modification time is that of its last use. No process ever waits for another.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from tracejit import config
from tracejit.errors import printable
from tracejit.ir.executable import Code
from tracejit.ir.sizes import Size, parse

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NAME = re.compile(r"(?P<key>\w+)-(?P<mark>[0-9a-f]{8})\.(?P<kind>kernel|shell|tally|\w+\.partial)", re.ASCII)
_UNIT = 1024  # bytes of entries, for each of which the tally is one byte longer
_ROOM = 8  # an eviction frees this fraction of the limit, so that the next one is far off
_ABANDONED_SECONDS = 3600
_warned: set[Path] = set()


class Usage(NamedTuple):
    kernels: int
    size: int  # in bytes


class _File(NamedTuple):
    used: float
    size: int
    path: str
    kind: str


def _checksum(key: str, body: bytes) -> bytes:
    """Return the checksum of an entry. It covers the key, so a sound entry under another name counts as damaged."""
    return hashlib.sha256(key.encode() + body).digest()


def _mark(key: str) -> str:
    return f"{zlib.crc32(f'tracejit {key}'.encode()):08x}"


def _path(folder: Path, key: str, kind: str = "kernel") -> Path:
    return folder / f"{key}-{_mark(key)}.{kind}"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _warn(root: Path, problem: OSError) -> None:
    if root not in _warned:
        _warned.add(root)
        warnings.warn(
            f"tracejit cannot use its kernel cache in {printable(f'{root} ({problem})')}, so each process will compile "
            "afresh. Set TRACEJIT_CACHE_DIR to a folder that only you can write to.",
            RuntimeWarning,
            stacklevel=2,
        )


def _folder(root: Path, create: bool = False) -> Path:
    """Return the user's own folder under `root`, which may itself be shared, as /tmp is."""
    folder = root / f"kernels-{os.geteuid()}"
    if create:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"others can write to {folder}")
    return folder


def has(root: Path, key: str) -> bool:
    """Return whether there is an entry, which may yet prove damaged."""
    try:
        return _path(_folder(root), key).exists()
    except OSError:
        return False


def read(root: Path, key: str, kind: str = "kernel") -> Code | None:
    config.cache_limit()  # so that a mistake in it does not wait for the next compilation
    try:
        # Without O_NONBLOCK, a pipe in an entry's place would hang the program.
        with open(os.open(_path(_folder(root), key, kind), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            data = file.read() if stat.S_ISREG(status.st_mode) and _is_private(status) else b""
            checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum != _checksum(key, body):
                return None
            _note_use(file.fileno())
    except OSError:
        return None  # writing the entry will warn, if the folder is to blame
    header, _, object_code = body.partition(b"\n")
    return Code(object_code, *map(_parsed, json.loads(header)))


def _parsed(field: Any) -> Any:
    return parse(field["size"]) if type(field) is dict else tuple(field) if type(field) is list else field


def _spelled(field: object) -> object:
    return {"size": field.source} if type(field) is Size else field


def _note_use(file: int | str) -> None:
    """Stamp an entry with the time of its use.

    The system's own stamps are coarser than the time between two loads.
    """
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now := time.time_ns(), now))


def write(root: Path, key: str, code: Code, kind: str = "kernel") -> None:
    body = json.dumps([_spelled(field) for field in code[1:]]).encode() + b"\n" + code.object_code
    limit = config.cache_limit()
    data = _checksum(key, body) + body
    try:
        if _units(len(data)) * _UNIT > limit:
            data = b""
        if data or os.path.isdir(root / f"kernels-{os.geteuid()}"):
            folder = _folder(root, create=True)
            if data:
                _store(folder, key, kind, data)
            _keep_within(folder, limit, len(data))
    except OSError as problem:
        _warn(root, problem)


def _store(folder: Path, key: str, kind: str, data: bytes) -> None:
    descriptor, name = tempfile.mkstemp(".partial", _path(folder, key, "").name, folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        _note_use(name)
        with contextlib.suppress(FileNotFoundError):  # the cache has just been cleared
            os.replace(name, _path(folder, key, kind))
    finally:
        _remove(name)


def _units(size: int) -> int:
    return -(-size // _UNIT)


def _keep_within(folder: Path, limit: int, added: int) -> None:
    """Evict entries until the cache is within its limit.

    Listing a full cache takes longer than compiling a kernel, so a tally says when it is worth while.

    The count is the tally's length, since appending is the one way to add to it without a lock. Races and files
    that others delete make it drift, and each listing puts it right.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    most, units = limit // _UNIT, _units(added)
    try:
        descriptor = os.open(_path(folder, "size", "tally"), flags, 0o600)
    except OSError:
        _tidy(folder, most, is_full=False)
        return
    with open(descriptor, "wb", buffering=0) as tally:
        tally.write(bytes(units))
        count, interval = os.fstat(descriptor).st_size, max(most // _ROOM, 1)
        # A new tally knows nothing of what is there. An old one is checked now and then, which finds abandoned files.
        if count > most or count == units or count // interval != (count - units) // interval:
            kept = _tidy(folder, most, is_full=count > most)
            tally.truncate(kept + max(os.fstat(descriptor).st_size - count, 0))


def _tidy(folder: Path, most: int, is_full: bool) -> int:
    """Remove what is abandoned, and then what has gone unused for longest. Returns the units that are left."""
    files, long_ago = _files(folder), time.time() - _ABANDONED_SECONDS
    for file in files:
        if file.kind == "partial" and file.used < long_ago:
            _remove(file.path)
    entries = sorted(file for file in files if file.kind in ("kernel", "shell"))
    total = sum(_units(entry.size) for entry in entries)
    goal = most - most // _ROOM if is_full or total > most else most
    for entry in entries:
        if total <= (most if entry is entries[-1] else goal):
            break
        _remove(entry.path)
        total -= _units(entry.size)
    return total


def _files(folder: Path) -> list[_File]:
    """List the cache's own files, without links."""
    files = []
    with os.scandir(folder) as listing:
        for item in listing:
            if (name := _NAME.fullmatch(item.name)) and name["mark"] == _mark(name["key"]):
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG((status := item.stat(follow_symlinks=False)).st_mode):
                        files.append(_File(status.st_mtime, status.st_size, item.path, name["kind"].split(".")[-1]))
    return files


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process was quicker
        os.unlink(path)


def _existing_files(root: Path) -> list[_File]:
    try:
        return _files(_folder(root))
    except FileNotFoundError:
        return []


def _usage_of(files: list[_File]) -> Usage:
    sizes = [file.size for file in files if file.kind == "kernel"]
    return Usage(len(sizes), sum(sizes))


def usage(root: Path) -> Usage:
    """Return how much the cache holds.

    Unlike reading and writing, this and `clear` raise OSError if the folder cannot be used.
    """
    return _usage_of(_existing_files(root))


def clear(root: Path) -> Usage:
    """Return what it has removed."""
    files = _existing_files(root)
    for file in files:
        _remove(file.path)
    return _usage_of(files)
