"""Write a paper's folder, with the hashes of its inputs and the commands that lead from them to it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.api.arguments import as_options
from tracemerge.export.folder import staged
from tracemerge.formats.result import PARQUET, SUMMARY
from tracemerge.model.result import Result
from tracemerge.pipeline.per_host import digest
from tracemerge.report import paper
from tracemerge.report.paper.contents import Contents
from tracemerge.report.paper.provenance import Merge, Provenance


def command(name: str, given: Iterable[object], **keywords: object) -> list[str]:
    """Write a call as its command. One that was given lists or results has none."""
    paths = list(given)
    if not all(isinstance(path, str | PathLike) for path in paths):
        return []
    return [name, *map(_as_argument, paths), *as_options(**keywords)]


def write(
    folder: str | PathLike[str],
    contents: Contents,
    runs: Mapping[str, Result],
    command: Sequence[str],
    others: Sequence[Path] = (),
) -> None:
    """Write the folder. `runs` are by their sources, and `others` are the files that were read besides."""
    rows: list[dict[str, Any]] = [{"file": str(path), "sha256": digest(path)} for path in others]
    checked = {row["file"]: row["sha256"] for row in rows}
    merges: list[Merge] = []
    reasons: dict[str, list[str]] = {}
    for source, result in runs.items():
        about, stored = result.about.get("merge", {}), getattr(result, "folder", None)
        directory = Path(os.path.relpath(Path(stored or "", about.get("directory", "")).resolve()))
        own = list(_inputs(result, directory))
        rows += [{"run": source, **row} for row in own]
        files = {str(directory / row["file"]): row["sha256"] for row in own}
        if stored and (why := _why_not_again(about, directory, files)):
            reasons.setdefault(why, []).append(source)
            kept = [stored / SUMMARY, *sorted((stored / PARQUET).glob("*.parquet"))]
            files = {os.path.relpath(path): digest(path) for path in kept}
        elif stored:
            output = _as_argument(os.path.relpath(stored.resolve(), directory.resolve()))
            arguments = [*map(_as_argument, about["inputs"]), *about["options"], "-o", output]
            merges.append(Merge(_as_argument(os.path.relpath(stored)), str(directory), arguments))
        checked |= files
    lacks = [
        f"{text.listed(sources, 3)} cannot be merged again, since {why}. The script starts from the stored result, so "
        "publish that, or merge the inputs anew."
        for why, sources in reasons.items()
    ]
    if unhashed := [row["file"] for row in rows if not row["sha256"]]:
        lacks.append(f"There is no hash of {text.listed(unhashed, 3)}.")
    if not command:
        lacks.append("There is no script, since no command takes lists or results in memory. Publish your own program.")
    inputs = pd.DataFrame(rows, columns=["run", "file", "format", "host", "sha256"], dtype=object)
    origin = Provenance(
        inputs.where(inputs.notna(), None),
        {str(file): sha256 for file, sha256 in checked.items() if sha256},
        os.path.relpath(Path.cwd(), Path(folder).resolve()),
        merges,
        command,
        lacks,
    )
    with staged(Path(folder), "paper") as stage:
        paper.write(contents, origin, stage)


def _inputs(result: Result, directory: Path) -> Iterator[dict[str, Any]]:
    """List a result's files. Those that the merge did not hash, such as folders of marks, are hashed now."""
    later = result.about.get("merge", {}).get("unhashed", [])
    for given in result.inputs:
        if given.sha256 or not later:
            yield {"file": given.source, "format": given.format, "host": given.host, "sha256": given.sha256}
    yield from ({"file": file, "sha256": digest(directory / file)} for file in later)


def _why_not_again(about: Mapping[str, Any], directory: Path, files: Mapping[str, str | None]) -> str | None:
    if "inputs" not in about:
        return "the release that stored it did not keep its command"
    if "--omnistat" in about["options"]:
        return "it was read from a server"
    if not directory.is_dir() or any(digest(Path(file)) != sha256 or not sha256 for file, sha256 in files.items()):
        return "its inputs have moved or changed"
    return None


def _as_argument(path: Any) -> str:
    words = os.fspath(path)
    return f"./{words}" if words.startswith("-") else str(words)
