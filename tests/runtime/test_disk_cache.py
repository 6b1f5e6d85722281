import json
import os
import stat

import pytest

from tests.support import run_python
from tracejit.ir.plan import Code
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
    assert run(tmp_path, scale=3)[:2] == (1, 1)
    for entry in tmp_path.rglob("*.kernel"):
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
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, entry)] == [0o700, 0o700, 0o600]
    assert disk_cache.read(tmp_path / "new", "key") == CODE


DAMAGE = {
    "empty": lambda entry: entry.write_bytes(b""),
    "truncated": lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
    "one bit": lambda entry: entry.write_bytes(entry.read_bytes().replace(b"3, 64", b"2, 64")),
    "another's": lambda entry: entry.with_name("other.kernel").replace(entry),
    "writable by others": lambda entry: entry.chmod(0o666),
    "a pipe": lambda entry: (entry.unlink(), os.mkfifo(entry)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_a_miss(tmp_path, kind):
    disk_cache.write(tmp_path, "key", CODE)
    disk_cache.write(tmp_path, "other", CODE)
    DAMAGE[kind](next(tmp_path.rglob("key.kernel")))
    assert disk_cache.read(tmp_path, "key") is None
    disk_cache.write(tmp_path, "key", CODE)
    assert disk_cache.read(tmp_path, "key") == CODE


def test_a_folder_that_others_can_write_is_not_trusted(tmp_path):
    disk_cache.write(tmp_path, "key", CODE)
    next(tmp_path.iterdir()).chmod(0o777)
    assert disk_cache.read(tmp_path, "key") is None
    with pytest.warns(RuntimeWarning, match="others can write"):
        disk_cache.write(tmp_path, "key", CODE)
