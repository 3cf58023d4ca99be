"""Hardware counters: read them in a run of their own, and put them beside a result's energy."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from tracemerge.align import names
from tracemerge.export.folder import cleanup_on_signal, writing_to
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import codes_of, concat
from tracemerge.model.counter_metrics import SEPARATOR
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.result import Result
from tracemerge.readers import ncu
from tracemerge.readers.source import opened
from tracemerge.recorder import ncu as nsight
from tracemerge.totals.counters import join
from tracemerge.totals.counters_alone import summed


def with_counters(result: Result, captures: Sequence[Capture], options: AlignOptions) -> Result:
    passes = [capture.counters for capture in captures if len(capture.counters)]
    if not passes:
        return result
    rows = concat([rows.assign(launch=rows.launch * len(passes) + number) for number, rows in enumerate(passes)])
    rows = rows.assign(name=names.short(rows.kernel), path=_paths(rows.region, options))
    if result.basis == "none" and not len(result.sensors):
        table, caveats = summed(rows.assign(**{"pass": rows.launch % len(passes)})), list[Caveat]()
    else:
        table, caveats = join(result, rows)
    own = [caveat for capture in captures if len(capture.counters) for caveat in capture.warnings]
    return replace(result, counters=table, warnings=tuple(dict.fromkeys([*result.warnings, *own, *caveats])))


def _paths(stacks: pd.Series, options: AlignOptions) -> np.ndarray:
    """Fold each range's name as the trace's were."""
    split: list[list[str]] = [stack.split(SEPARATOR) if stack else [] for stack in stacks.cat.categories]
    given = pd.Series([name for stack in split for name in stack], dtype=str).astype("category")
    folded = iter(names.folded(given, options.renames, options.keep))
    paths = pd.Series([tuple(next(folded) for _ in stack) for stack in split], dtype=object)
    return np.asarray(paths.to_numpy()[codes_of(stacks)])


def collect(
    command: Sequence[str],
    output: Path,
    metrics: Sequence[str] = (),
    launches: int | None = None,
    force: bool = False,
    regions: Sequence[str] = (),
) -> tuple[Capture, int]:
    """Run `command` under Nsight Compute and keep the CSV. Also return the exit status."""
    if os.path.lexists(output) and not force:
        raise TracemergeError(f"{output} exists. Name another file with -o, or replace it with --force.")
    if output.exists() and not output.is_file():
        raise TracemergeError(f"{output} is not a file. Name one with -o, such as counters.csv.")
    with (
        cleanup_on_signal(),
        writing_to(output.parent, "name another file with -o"),
        TemporaryDirectory(prefix=".partial-", dir=output.parent) as stage,
    ):
        log = Path(stage, "counters.csv").resolve()
        status = nsight.profile(command, log, metrics, launches, regions)
        said = log.read_text("utf-8", "replace") if log.exists() else ""
        if '"Kernel Name"' not in said:
            named = " --region takes the exact name of an NVTX range." * bool(regions)
            raise TracemergeError(f"Nsight Compute read no counters. {nsight.error_summary(said)}{named}")
        log.replace(output)
    with opened(output) as source:
        return ncu.read(source, ReadOptions())[0], status
