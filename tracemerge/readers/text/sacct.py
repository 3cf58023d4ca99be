"""What Slurm's `sacct` says of a job's energy, in its aligned or its parsable form."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import Floats
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.job import Accounting
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import HEAD_BYTES, Source, open_source
from tracemerge.readers.text.cells import BadCell
from tracemerge.readers.text.rows import SPACES, find_header
from tracemerge.readers.text.table import TextTable, read_table

COMMAND = "sacct -j JOB -P -o JobIDRaw,ElapsedRaw,NNodes,ConsumedEnergyRaw"
_PREFIXES = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNKNOWN_J = 2**63  # Slurm's marks for no value lie above this
_ENERGY, _OTHERS = r"consumed\w*", r"job_?name|elapsed\w*|n_?nodes|state"


def _has(keys: Sequence[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, key) for key in keys)


def _fits(keys: Sequence[str]) -> bool:
    return _has(keys, "job_?id(_?raw)?") and _has(keys, f"{_ENERGY}|{_OTHERS}")


def recognises(source: Source) -> bool:
    """Say whether a file is from sacct. If it was saved again, only its energy tells it from a log that names a job."""
    header = find_header(source, _fits)
    if header is None:
        return False
    as_written = header.separator in ("|", SPACES) and re.fullmatch(r"[A-Za-z+]+", "".join(header.names))
    return bool(as_written) or _has(header.keys, _ENERGY)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Refuse to read accounting alone. A merge takes it through `read_jobs`."""
    raise TracemergeError(f"{source.name} is from sacct, and has no readings. Merge it with the job's files.")


def read_jobs(path: Path) -> tuple[dict[str, Accounting], tuple[Caveat, ...]]:
    """Return each job by its id. Steps are left out: they overlap one another, and a job's own row covers them."""
    with open_source(path) as source:
        content = _with_bars(source.text())
    source = replace(source, head=content[:HEAD_BYTES].encode())
    listed = read_table(source, find_header(source, _fits), loose="JobName", content=content)
    if not (energy := listed.first_present("ConsumedEnergyRaw", "ConsumedEnergy")):
        raise TracemergeError(f"{path} is from sacct, but has no ConsumedEnergy. Save the output of:\n  {COMMAND}")
    ids = np.asarray(listed.text(listed.first_present("JobIDRaw") or "JobID"))
    is_job = np.array([bool(re.fullmatch(r"\d[^.]*", job)) for job in ids], bool)
    if not len(rows := listed.where(is_job)):
        raise TracemergeError(
            f"{path} lists {text.count(len(listed), 'step')} and no job. Save the output of:\n  {COMMAND}"
        )
    elapsed, nodes = rows.first_present("ElapsedRaw", "Elapsed"), rows.first_present("NNodes", "AllocNodes")
    unknown = np.full(len(rows), np.nan)
    times_s, counts = _seconds(rows, elapsed) if elapsed else unknown, _figures(rows, nodes) if nodes else unknown
    jobs = {
        job: Accounting(
            str(path),
            job,
            float(joules) if 0 < joules < _UNKNOWN_J else None,
            None if np.isnan(seconds) else float(seconds),
            None if np.isnan(count) else round(count),
        )
        for job, joules, seconds, count in zip(ids[is_job], _figures(rows, energy), times_s, counts, strict=True)
    }
    return jobs, rows.warnings


def _with_bars(content: str) -> str:
    """Put bars between the aligned form's columns, which the dashes below its header mark."""
    if not (rule := re.search(r"(?m)^-+( -+)+ *$", content)):
        return content
    spans = [slice(*dashes.span()) for dashes in re.finditer("-+", rule[0])]
    return "\n".join("|".join(line[span] for span in spans) for line in content.split("\n"))


def _figures(rows: TextTable, column: str) -> Floats:
    """Read figures such as 10.25K, whose prefix may differ from row to row."""
    cells, name = list(rows.text(column)), f"{rows.name(column)} figure"
    numbers = [re.sub(r"(?<=\d)[KMGT]$", "", cell) for cell in cells]
    plain = rows.with_column(name, pa.array(numbers, pa.large_string()))
    if plain.unit_in_cells(name):
        raise TracemergeError(
            f"{rows.source}: column '{rows.name(column)}' has a unit. Save the output of:\n  {COMMAND}"
        )
    factors = [_PREFIXES[cell[len(number) :]] for cell, number in zip(cells, numbers, strict=True)]
    return plain.numbers(name) * factors


def _seconds(rows: TextTable, column: str) -> Floats:
    """Read seconds, or [DAYS-][HH:]MM:SS."""
    cells = list(rows.text(column))
    if not any(":" in cell for cell in cells):
        return rows.numbers(column)
    seconds = np.full(len(rows), np.nan)
    with rows.locating_errors(column):
        for row in np.flatnonzero(~rows.missing(column)).tolist():
            if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)", cells[row])):
                raise BadCell(row, "is not a duration. Write it as 1-02:30:00")
            seconds[row] = np.dot([float(part) for part in found.groups("0")], [86400, 3600, 60, 1])
    return seconds
