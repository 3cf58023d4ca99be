"""From input files to a result and its output folder."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from tracemerge.align import by_host
from tracemerge.api.counters import with_counters
from tracemerge.api.hosts import Plan, merge_host
from tracemerge.api.load import published
from tracemerge.attribute.combine import combine
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.outputs import OutputOptions, UnitOptions
from tracemerge.model.result import Result
from tracemerge.readers import read_all
from tracemerge.readers.siblings import newer_recordings
from tracemerge.writers import calls, html, perfetto, summary, tables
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
    step: str | None = None,
    skip: int = 0,
    work: Mapping[str, float] | None = None,
    window: tuple[float, float] | None = None,
    ranks: Collection[int] | None = None,
    calls_as: Collection[str] = (),
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Attribute one run's energy to its kernels and regions. Files are written only if `output` names a folder."""
    if not inputs and not omnistat:
        raise TracemergeError("There is nothing to merge. Name a recording, a trace, or both.")
    paths = [Path(given) for given in inputs]
    options = AlignOptions(offset or {}, timezone, host or {}, device_map or {}, tuple((rename or {}).items()))
    units = UnitOptions(step, skip, work or {})
    outputs = OutputOptions(window, None if ranks is None else frozenset(ranks), frozenset(calls_as))
    progress("Reading")
    captures, warnings = read_all(
        paths, ReadOptions(time_column, time_unit, power_column, power_unit, sensor, omnistat, job)
    )
    hosts = by_host(captures, options)
    with ExitStack() as stack:
        folder = None if output is None else stack.enter_context(staged(Path(output)))
        parts = folder and Path(stack.enter_context(TemporaryDirectory(dir=folder)))
        plan = Plan(options, units, outputs, len(hosts), parts)
        rows = []
        for number, name in enumerate(sorted(hosts, key=str)):
            progress(f"Attributing energy{f' on {name}' if name else ''}")
            rows.append(merge_host(name, number, hosts[name], plan))
        result = with_counters(combine(rows, units, [*warnings, *newer_recordings(paths)]), captures)
        if folder and parts:
            progress("Writing")
            summary.write(result, folder)
            tables.write(result, folder)
            calls.join(parts, folder, outputs.calls)
            perfetto.join(parts, folder)
            html.write(result, folder)
    return published(result, None if output is None else Path(output))


def default_output(*inputs: Path) -> Path:
    """A folder in the working directory, named after the recording."""
    if not inputs:
        return Path("omnistat.merged")
    named = next((path for path in inputs if path.suffix == ".parquet"), inputs[0]).resolve()
    return Path(f"{(named.name if named.is_dir() else named.stem) or 'run'}.merged")
