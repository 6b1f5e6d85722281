"""The `tracejit` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from tracejit import config
from tracejit.commands import info
from tracejit.errors import printable
from tracejit.runtime import disk_cache


def _print_rows(rows: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        print(f"{name:{width}}  {printable(text)}")


def _info() -> None:
    findings = info.examine()
    _print_rows(findings.rows)
    for heading, notes in (("Problems", findings.problems), ("Missing, and optional", findings.missing)):
        if notes:
            print(f"\n{heading}:", *map(printable, notes), sep="\n- ")


def _cache_info() -> None:
    root = config.cache_directory()
    limit, usage = config.cache_limit(), disk_cache.usage(root)
    sizes = [("Size", info.size_text(usage.size)), ("Limit", info.size_text(limit))]
    _print_rows([("Directory", str(root)), ("Kernels", str(usage.kernels)), *sizes])


def _cache_clear() -> None:
    removed = disk_cache.clear(root := config.cache_directory())
    print(f"Removed {info.usage_text(removed)} from {printable(str(root))}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tracejit", description="A tracing JIT compiler for unmodified NumPy code.")
    parser.add_argument("--version", action="version", version=f"tracejit {config.VERSION}")
    parser.set_defaults(run=parser.print_help)

    def add(commands: argparse._SubParsersAction, name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")

    commands = parser.add_subparsers(title="commands")
    add(commands, "info", "show versions, processor, threads, cache, GPU and what is missing").set_defaults(run=_info)
    cache = add(commands, "cache", "show or clear the disk cache of compiled kernels")
    cache.epilog = "TRACEJIT_CACHE_DIR chooses the directory, and TRACEJIT_CACHE_SIZE (such as 500M) the limit."
    actions = cache.add_subparsers(title="commands", required=True)
    add(actions, "info", "show its directory, contents and limit").set_defaults(run=_cache_info)
    add(actions, "clear", "remove tracejit's own files from it, and no others").set_defaults(run=_cache_clear)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a path need not be text in the terminal's encoding
    try:
        _parser().parse_args(arguments).run()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, and Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError) as error:
        print(f"tracejit: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
