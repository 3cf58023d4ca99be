"""The inputs' hashes, and the script that makes a paper's folder again."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

HASHES, SCRIPT = "inputs.sha256", "reproduce.sh"
_SCRIPT = """#!/bin/sh
# Checks the inputs, makes this folder again, and compares the tables. Usage: sh reproduce.sh [NEW_FOLDER]
set -eu
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd -P)
new=${{1:-reproduced}}
case $new in /*) ;; *) new=$PWD/$new ;; esac
cd "$here"/{directory}
sha256sum --check --quiet "$here/{hashes}"
{commands}
for table in "$here"/*-table.tex; do cmp "$table" "$new/${{table##*/}}"; done
echo "The tables in $new are the same."
"""


class Merge(NamedTuple):
    """How a stored result is made again."""

    result: str  # its folder
    directory: str  # where the command runs
    arguments: Sequence[str]


@dataclass(frozen=True)
class Provenance:
    """Paths are as seen from where the command ran, and that `directory` is as seen from the paper's folder."""

    inputs: pd.DataFrame  # `run`, `file`, `format`, `host`, `sha256`
    checked: Mapping[str, str]  # the hashes of the files that the script starts from
    directory: str
    merges: Sequence[Merge]
    command: Sequence[str]  # empty if no command does the same
    lacks: Sequence[str]


def write(origin: Provenance, folder: Path) -> None:
    _write(folder / HASHES, "".join(map(_hash_line, origin.checked.items())))
    if origin.command:
        merges = [
            f"[ -e {shlex.quote(f'{merge.result}/summary.json')} ] || "
            f"({f'cd ./{shlex.quote(merge.directory)} && ' * (merge.directory != '.')}"
            f"tracemerge merge {shlex.join(merge.arguments)})"
            for merge in origin.merges
        ]
        output = ' -o "$new/compared"' * (origin.command[0] == "compare")
        commands = "\n".join([*merges, f'tracemerge {shlex.join(origin.command)}{output} --paper "$new"'])
        _write(
            folder / SCRIPT, _SCRIPT.format(directory=shlex.quote(origin.directory), hashes=HASHES, commands=commands)
        )


def _hash_line(entry: tuple[str, str]) -> str:
    """Write a line as sha256sum does, which marks one whose name is escaped."""
    file, sha256 = entry
    name = file.replace("\\", r"\\").replace("\n", r"\n").replace("\r", r"\r")
    return "\\" * (name != file) + f"{sha256}  {name}\n"


def _write(path: Path, words: str) -> None:
    path.write_text(words, encoding="utf-8", errors="surrogateescape")  # a file's name may be any bytes
