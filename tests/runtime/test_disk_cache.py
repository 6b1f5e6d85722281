import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import run_python
from tracejit import config
from tracejit.ir.executable import Code
from tracejit.runtime import disk_cache

CODE = Code(b"\x7fELF\nwith a newline", "symbol", 3, 64)

PROGRAM = """
import json, sys
import numpy as np
import tracejit

f = tracejit.compile(lambda x, w: np.tanh(x @ w).sum(0) * SCALE, strict=True)
x, w, SCALE = np.ones((20, 30)), np.full((30, 40), 0.01), int(sys.argv[1])
assert np.allclose(f(x, w), np.tanh(x @ w).sum(0) * SCALE)
print(json.dumps({**f.cache_info()._asdict(), "numba": "numba" in sys.modules}))
"""


def run(folder, scale=2):
    result = run_python(PROGRAM, scale, TRACEJIT_CACHE_DIR=folder)
    report = json.loads(result.stdout)
    return report["compiled"], report["loaded"], report["numba"], result.stderr


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_rebuilt(tmp_path):
    assert run(tmp_path) == (2, 0, True, "")
    assert run(tmp_path) == (0, 2, False, "")
    assert run(tmp_path, scale=3) == (1, 1, False, "")
    for entry in tmp_path.rglob("*.kernel"):
        entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert run(tmp_path) == (2, 0, False, "")  # numba's part of every kernel is in the cache too
    for entry in [*tmp_path.rglob("*.kernel"), *tmp_path.rglob("*.shell")]:
        entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert run(tmp_path) == (2, 0, True, "")
    assert run(tmp_path) == (0, 2, False, "")


def test_an_unusable_folder_warns_once(tmp_path):
    (tmp_path / "file").touch()
    compiled, _, _, errors = run(tmp_path / "file" / "cache")
    assert compiled == 2
    assert errors.count("cannot use its kernel cache") == 1


def test_entries_are_private_and_whole(tmp_path):
    disk_cache.write(tmp_path / "new", "key", CODE)
    (folder,) = (tmp_path / "new").iterdir()
    (entry,) = folder.glob("*.kernel")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, entry)] == [0o700, 0o700, 0o600]
    assert disk_cache.read(tmp_path / "new", "key") == CODE


DAMAGE = {
    "empty": lambda entry: entry.write_bytes(b""),
    "truncated": lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
    "one bit": lambda entry: entry.write_bytes(entry.read_bytes().replace(b"3, 64", b"2, 64")),
    "another's": lambda entry: next(entry.parent.glob("other-*.kernel")).replace(entry),
    "writable by others": lambda entry: entry.chmod(0o666),
    "a pipe": lambda entry: (entry.unlink(), os.mkfifo(entry)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_a_miss(tmp_path, kind):
    disk_cache.write(tmp_path, "key", CODE)
    disk_cache.write(tmp_path, "other", CODE)
    DAMAGE[kind](next(tmp_path.rglob("key-*.kernel")))
    assert disk_cache.read(tmp_path, "key") is None
    disk_cache.write(tmp_path, "key", CODE)
    assert disk_cache.read(tmp_path, "key") == CODE


def test_a_folder_that_others_can_write_is_not_trusted(tmp_path):
    disk_cache.write(tmp_path, "key", CODE)
    next(tmp_path.iterdir()).chmod(0o777)
    assert disk_cache.read(tmp_path, "key") is None
    with pytest.warns(RuntimeWarning, match="others can write"):
        disk_cache.write(tmp_path, "key", CODE)


LARGE = CODE._replace(object_code=bytes(10_000))  # which counts as 10K


def kept(root, keys):
    return [key for key in keys if disk_cache.has(root, key)]


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 1 << 30), ("500M", 500 << 20), (" 2g ", 2 << 30), ("1.5 GiB", 3 << 29), ("64kb", 1 << 16), ("0", 0)],
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", text)
    assert config.cache_limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "1e9", "G", "nan", "5 M B", "1,5G", "9" * 400])
def test_a_size_that_is_nonsense_is_an_error_even_on_a_warm_start(tmp_path, monkeypatch, text):
    disk_cache.write(tmp_path, "key", CODE)
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", text)
    with pytest.raises(ValueError, match=r"TRACEJIT_CACHE_SIZE.*500M"):
        disk_cache.read(tmp_path, "key")


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "40K")
    for key in "abcd":
        disk_cache.write(tmp_path, key, LARGE)
    assert disk_cache.read(tmp_path, "a") == LARGE
    assert kept(tmp_path, "abcd") == list("abcd")
    disk_cache.write(tmp_path, "e", LARGE)
    assert kept(tmp_path, "abcde") == list("ade")


@pytest.mark.parametrize(("limit", "left"), [("10K", ["new"]), ("5K", []), ("0", [])])
def test_a_lower_limit_holds_from_the_next_compilation(tmp_path, monkeypatch, limit, left):
    disk_cache.write(tmp_path, "old", LARGE)
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", limit)
    disk_cache.write(tmp_path, "new", LARGE)
    assert kept(tmp_path, ["old", "new"]) == left


def test_a_full_cache_is_seldom_listed_and_a_load_never_lists_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "200K")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for number in range(600):
        disk_cache.write(tmp_path, str(number), CODE)
    assert (count := len(listings)) < 50
    assert disk_cache.read(tmp_path, "599") == CODE
    assert len(listings) == count
    assert 175 <= disk_cache.usage(tmp_path).kernels <= 200


@pytest.mark.parametrize("damage", [os.unlink, lambda tally: (tally.unlink(), tally.mkdir())])
def test_the_limit_holds_without_the_tally(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "400K")
    for number in range(80):
        disk_cache.write(tmp_path, str(number), LARGE)
        if number == 39:
            damage(next(tmp_path.rglob("*.tally")))
        assert disk_cache.usage(tmp_path).kernels <= 40


def test_abandoned_files_are_tidied_and_those_being_written_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "80K")
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        killed.setattr(os, "unlink", lambda _: None)
        for key in ("old", "fresh"):
            disk_cache.write(tmp_path, key, CODE)
    os.utime(next(tmp_path.rglob("old-*.partial")), (0, time.time() - 2 * 3600))
    disk_cache.write(tmp_path, "key", LARGE)
    assert [path.name.partition("-")[0] for path in tmp_path.rglob("*.partial")] == ["fresh"]
    assert disk_cache.clear(tmp_path).kernels == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_only_our_own_files_are_ever_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_SIZE", "40K")
    (thesis := tmp_path / "thesis.txt").write_text("mine")
    for key in ("link", "folder", "copied"):
        disk_cache.write(tmp_path, key, CODE)
    folder = tmp_path / f"kernels-{os.geteuid()}"
    link, inner, copied, tally = (next(folder.glob(f"{key}-*")) for key in ("link", "folder", "copied", "size"))
    for path in (link, inner, tally):
        path.unlink()
    link.symlink_to(thesis), tally.symlink_to(thesis), inner.mkdir()
    names = ["notes.kernel", "a.partial", "0" * 64 + "-00000000.kernel", f"my{copied.name}", f"{copied.name}.bak"]
    others = [thesis, tmp_path / copied.name, inner / copied.name, *[folder / name for name in names]]
    for path in others:
        path.write_text("mine")
        os.utime(path, (0, 0))
    for number in range(10):
        disk_cache.write(tmp_path, str(number), LARGE)
    assert not copied.exists()
    assert disk_cache.clear(tmp_path).kernels in (3, 4)
    assert {*tmp_path.rglob("*")} == {folder, link, inner, tally, *others}
    assert {path.read_text() for path in others} == {"mine"}


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    disk_cache.write(tmp_path, "key", CODE)
    for name in ("utime", "mkdir", "unlink", "replace"):  # permissions do not stop the superuser
        monkeypatch.setattr(os, name, refuse)
    assert disk_cache.read(tmp_path, "key") == CODE
    with pytest.warns(RuntimeWarning, match="Read-only"):
        disk_cache.write(tmp_path, "other", CODE)


CROWD = """
import sys, warnings
from pathlib import Path
from tracejit.ir.executable import Code
from tracejit.runtime import disk_cache

warnings.simplefilter("error")
root, name = Path(sys.argv[1]), sys.argv[2]
for number in range(400):
    key = f"{name * (number % 2)}{number % 50}"
    disk_cache.write(root, key, code := Code(key.encode() * 500, key, 1, 0))
    assert disk_cache.read(root, key) in (code, None)
    if name == "c" and number % 100 == 50:
        disk_cache.clear(root)
"""


def test_processes_write_evict_and_clear_at_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: run_python(CROWD, tmp_path, name, TRACEJIT_CACHE_SIZE="40K"), "abc"))
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 40 << 10
