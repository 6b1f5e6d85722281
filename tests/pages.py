"""Reads the manual's Markdown, and runs the code blocks of a page.

A page runs from top to bottom as one script, in a folder of its own that links to the checkout's `examples`,
`benchmarks`, `tests` and `tools`, with an empty kernel cache. The words after a block's fence say what it is.

    python            a part of the script
    python gpu        the same, and the page runs on the emulator unless there is a GPU
    python file=NAME  saved as NAME, for a later block to run or import
    sh                run by bash, which stops at a failure. Lines that `.ci/run` has word for word are left to it
    text              all that the block before it prints, with `...` for anything that varies
    mermaid           a diagram
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT, empty_cache, has_real_gpu

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
LINKED = "examples", "benchmarks", "tests", "tools"
FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
BETWEEN_BLOCKS = "\x1e\n"


class Block(NamedTuple):
    line: int
    kind: str
    code: str

    @property
    def file(self):
        return self.kind.partition("python file=")[2]

    @property
    def runs(self):
        return self.kind in ("python", "python gpu", "sh")


def blocks_of(text):
    return [
        Block(text.count("\n", 0, found.start()) + 1, found[2].strip(), textwrap.dedent(found[3]))
        for found in FENCED.finditer(text)
    ]


def prose_of(text):
    return FENCED.sub("", text)


def commands_of(script):
    return [line.partition(" #")[0].strip() for line in script.splitlines()]


def unchecked(text):
    """Why each block that nothing would run or compare is left out."""
    blocks = blocks_of(text)
    for number, block in enumerate(blocks):
        if block.file:
            name = rf"\b({re.escape(block.file)}|(import|from|-m) {re.escape(Path(block.file).stem)})\b"
            if not any(later.runs and re.search(name, later.code) for later in blocks[number:]):
                yield f"line {block.line}: no later block runs {block.file}"
        elif block.kind == "text":
            if not (number and blocks[number - 1].runs):
                yield f"line {block.line}: this is not the output of the block before it"
        elif not block.runs and block.kind != "mermaid":
            yield f"line {block.line}: nothing runs a block of kind {block.kind!r}"
    for found in re.findall(r"(?:\n\n {4}|```|~~~|<pre).*", prose_of(text)):
        yield f"code outside a fenced block: {found.strip()}"


def _statement(block):
    """One line for a block that is not part of the script, so that it takes its turn among those that are."""
    if block.file:
        return f"__import__('pathlib').Path({block.file!r}).write_text({block.code!r})"
    left_to_ci = set(commands_of((ROOT / ".ci/run").read_text()))
    lines = [
        line for line, command in zip(block.code.splitlines(), commands_of(block.code)) if command not in left_to_ci
    ]
    return f"__import__('subprocess').run({['bash', '-euo', 'pipefail', '-c', os.linesep.join(lines)]!r}, check=True)"


def _script(blocks):
    lines = []
    for block in blocks:
        steps = [f"print(end={BETWEEN_BLOCKS!r}, flush=True)"]
        if block.kind == "sh" or block.file:
            steps.insert(0, _statement(block))
        elif block.runs:
            lines += block.code.splitlines()
        # A process that `multiprocessing` spawns imports the script again.
        lines.append(f"if __name__ == '__main__': {'; '.join(steps)}  # ends the block at line {block.line}")
    return "\n".join(lines) + "\n"


def _environment(folder):
    """`python` is this interpreter, and `tracejit` is this checkout, whether it is installed or not."""
    (commands := folder / "bin").mkdir()
    for name, arguments in {"python": "", "tracejit": "-m tracejit"}.items():
        (commands / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (commands / name).chmod(0o755)
    return os.environ | {
        "PATH": os.pathsep.join([str(commands), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "PYTHONUTF8": "1",
        "TRACEJIT_CACHE_DIR": str(empty_cache(folder / "cache")),
    }


def shows(expected, printed):
    expected, printed = ("\n".join(map(str.rstrip, text.strip("\n").splitlines())) for text in (expected, printed))
    # Each piece takes its first match and keeps it, so a mismatch is found in linear time.
    first, *rest = map(re.escape, expected.split("..."))
    pattern = first + "".join(f"(?>.*?{piece})" for piece in rest[:-1]) + "".join(f".*{piece}" for piece in rest[-1:])
    return re.fullmatch(pattern, printed, re.DOTALL) is not None


def run(name, blocks, folder):
    """Fails if a block fails, falls back to NumPy, or prints something other than the page shows."""
    (inside := folder / "page").mkdir()
    for linked in LINKED:
        (inside / linked).symlink_to(ROOT / linked)
    (script := inside / f"{name.lower().replace('-', '_')}_page.py").write_text(_script(blocks))
    emulated = any(block.kind == "python gpu" for block in blocks) and not has_real_gpu()
    command = [sys.executable, *["-m", "tests.emulator"] * emulated, script]
    result = subprocess.run(
        command, cwd=inside, env=_environment(folder), stdin=subprocess.DEVNULL, capture_output=True, timeout=900
    )
    outputs, errors = result.stdout.decode().split(BETWEEN_BLOCKS), result.stderr.decode()
    assert len(outputs) > len(blocks), f"the block at line {blocks[len(outputs) - 1].line} failed:\n{errors}"
    assert result.returncode == 0 and "FallbackWarning" not in errors, errors
    wrong = [
        f"the text at line {block.line} should be:\n{printed}"
        for block, printed in zip(blocks[1:], outputs)
        if block.kind == "text" and not shows(block.code, printed)
    ]
    assert not wrong, "\n".join(wrong)
