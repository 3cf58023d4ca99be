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
    offset: Mapping[str, float] | None = None,
    timezone: str | None = None,
    host: Mapping[str, str] | None = None,
    device_map: Mapping[str, str] | None = None,
    omnistat: str | None = None,
    job: str | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    power_column: str | None = None,
    power_unit: str | None = None,
    sensor: str | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Attribute one run's energy to its kernels and regions. Files are written only if `output` names a folder."""
    if not inputs and not omnistat:
        raise TracemergeError("There is nothing to merge. Name a recording, a trace, or both.")
    paths = [Path(given) for given in inputs]
    options = AlignOptions(offset or {}, timezone, host or {}, device_map or {}, tuple((rename or {}).items()))
    progress("Reading")
    captures, warnings = read_all(
        paths, ReadOptions(time_column, time_unit, power_column, power_unit, sensor, omnistat, job)
    )
    hosts = by_host(captures, options)
    with nullcontext() if output is None else staged(Path(output)) as folder:
        rows = []
        for number, name in enumerate(sorted(hosts, key=str)):
            progress(f"Attributing energy{f' on {name}' if name else ''}")
            rows.append(merge_host(name, number, hosts[name], options, folder))
        result = combine(rows, [*warnings, *newer_recordings(paths)])
        if folder:
            progress("Writing")
            summary.write(result, folder)
    return result


def default_output(*inputs: Path) -> Path:
    """A folder in the working directory, named after the recording."""
    if not inputs:
        return Path("omnistat.merged")
    named = next((path for path in inputs if path.suffix == ".parquet"), inputs[0]).resolve()
    return Path(f"{(named.name if named.is_dir() else named.stem) or 'run'}.merged")
