"""Write a paper's folder, with the hashes of its inputs and the commands that lead from them to it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from tracemerge import text
from tracemerge.export.folder import staging_folder
from tracemerge.formats.result import PARQUET, SUMMARY, is_in_its_folder
from tracemerge.model.result import Result
from tracemerge.pipeline.provenance import as_options, sha256_of
from tracemerge.report import paper
from tracemerge.report.paper import Contents, Merge, Provenance

_InputRow = dict[str, str | None]  # some of the columns of Provenance.inputs


def as_command(name: str, given: Sequence[object], **keywords: object) -> list[str]:
    """Write a call as the words of its command. One that was given lists, or results in memory, has none."""
    paths = [_as_argument(path) for path in given if isinstance(path, str | PathLike)]
    return [name, *paths, *as_options(**keywords)] if len(paths) == len(given) else []


def write(
    folder: str | PathLike[str],
    contents: Contents,
    runs: Mapping[str, Result],
    command: Sequence[str],
    other_files: Sequence[Path] = (),
) -> None:
    """Write the folder, whose script checks the inputs' hashes, merges any stored results again and runs `command`.

    `runs` are the results by their sources, and `other_files` are those that were read besides.
    """
    hashes = {str(path): sha256_of(path) for path in other_files}  # of the files that the script starts from
    inputs: list[_InputRow] = [{"file": file, "sha256": sha256} for file, sha256 in hashes.items()]
    merges: list[Merge] = []
    not_repeatable: dict[str, list[str]] = {}  # sources, by the reason
    for source, result in runs.items():
        made = result.about.get("merge", {})
        directory = Path(os.path.relpath(Path(result.folder or "", made.get("directory", "")).resolve()))
        own_inputs = list(_input_rows(result, directory))
        inputs += [{"run": source, **row} for row in own_inputs]
        own_hashes = {str(directory / str(row["file"])): row["sha256"] for row in own_inputs}
        if result.folder and is_in_its_folder(result):
            if reason := _why_not_repeatable(result, directory, own_hashes):
                not_repeatable.setdefault(reason, []).append(source)
                stored = [result.folder / SUMMARY, *sorted((result.folder / PARQUET).glob("*.parquet"))]
                own_hashes = {os.path.relpath(path): sha256_of(path) for path in stored}
            else:
                output = _as_argument(os.path.relpath(result.folder.resolve(), directory.resolve()))
                words = [*map(_as_argument, made["inputs"]), *made["options"], "-o", output]
                merges.append(Merge(_as_argument(os.path.relpath(result.folder)), str(directory), words))
        hashes |= own_hashes

    lacks = [
        f"{text.listed(sources, 3)} cannot be merged again, since {reason}. The script starts from the stored result, "
        "so publish that, or merge the inputs anew."
        for reason, sources in not_repeatable.items()
    ]
    if unhashed := [row["file"] for row in inputs if not row["sha256"]]:
        lacks.append(f"There is no hash of {text.listed(unhashed, 3)}.")
    if not command:
        lacks.append("There is no script, since no command takes lists or results in memory. Publish your own program.")
    table = pd.DataFrame(inputs, columns=["run", "file", "format", "host", "sha256"], dtype=object)
    provenance = Provenance(
        inputs=table.where(table.notna(), None),
        checked={file: sha256 for file, sha256 in hashes.items() if sha256},
        directory=os.path.relpath(Path.cwd(), Path(folder).resolve()),
        merges=merges,
        command=command,
        lacks=lacks,
    )
    with staging_folder(Path(folder), "paper") as stage:
        paper.write(contents, provenance, stage)


def _input_rows(result: Result, directory: Path) -> Iterator[_InputRow]:
    """List a result's files. Those that the merge did not hash, such as the parts of one trace, are hashed now."""
    unhashed = result.about.get("merge", {}).get("unhashed", [])
    for given in result.inputs:
        if given.sha256 or not unhashed:
            yield {"file": given.source, "format": given.format, "host": given.host, "sha256": given.sha256}
    for file in unhashed:
        yield {"file": file, "sha256": sha256_of(directory / file)}


def _why_not_repeatable(result: Result, directory: Path, hashes: Mapping[str, str | None]) -> str | None:
    made = result.about.get("merge", {})
    if "inputs" not in made:
        return "the release that stored it did not keep its command"
    if "--omnistat" in made["options"]:
        return "it was read from a server"
    if not directory.is_dir() or any(not sha256 or sha256_of(Path(file)) != sha256 for file, sha256 in hashes.items()):
        return "its inputs have moved or changed"
    return None


def _as_argument(path: str | PathLike[str]) -> str:
    """Write a path so that a command does not take it for an option."""
    word = os.fspath(path)
    return f"./{word}" if word.startswith("-") else word
