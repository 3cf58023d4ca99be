"""The list, in an output folder, of the files that tracemerge wrote there."""

import json
from pathlib import Path

NAME = ".tracemerge-files.json"
FORMAT = 1
Files = dict[str, list[str]]  # a path in the folder -> the fingerprints of what we have put there


def read(folder: Path) -> dict[str, Files]:
    """Read the list, by kind of output. With no list, or a damaged one, no file counts as ours."""
    try:
        kinds = json.loads((folder / NAME).read_text(encoding="utf-8"))["kinds"]
        return {kind: {name: list(prints) for name, prints in files.items()} for kind, files in kinds.items()}
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        return {}


def write(kinds: dict[str, Files], path: Path) -> None:
    path.write_text(json.dumps({"format": FORMAT, "kinds": kinds}), encoding="utf-8")
