"""From input files to a result and its output folder."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

from tracemerge.align import by_host
from tracemerge.api.hosts import merge_host
from tracemerge.attribute.combine import combine
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.result import Result
from tracemerge.readers import read_all
from tracemerge.readers.siblings import newer_recordings
from tracemerge.writers import summary
from tracemerge.writers.folder import staged


def merge(
    *inputs: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    rename: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Attribute one run's energy to its kernels and regions. Files are written only if `output` names a folder."""
    if not inputs:
        raise TracemergeError("There is nothing to merge. Name a recording, a trace, or both.")
    paths = [Path(given) for given in inputs]
    options = AlignOptions(renames=tuple((rename or {}).items()))
    progress("Reading")
    captures, warnings = read_all(paths, ReadOptions())
    hosts = by_host(captures, options)
    with nullcontext() if output is None else staged(Path(output)) as folder:
        rows = []
        for number, host in enumerate(sorted(hosts, key=str)):
            progress(f"Attributing energy{f' on {host}' if host else ''}")
            rows.append(merge_host(host, number, hosts[host], options, folder))
        result = combine(rows, [*warnings, *newer_recordings(paths)])
        if folder:
            progress("Writing")
            summary.write(result, folder)
    return result


def default_output(*inputs: Path) -> Path:
    """A folder in the working directory, named after the recording."""
    named = next((path for path in inputs if path.suffix == ".parquet"), inputs[0]).resolve()
    return Path(f"{(named.name if named.is_dir() else named.stem) or 'run'}.merged")
