"""What a result keeps of how it was merged, as `about["merge"]`. docs/formats.md describes the keys."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from tracemerge import __version__
from tracemerge.api.arguments import as_options
from tracemerge.model.job import Interval
from tracemerge.model.result import Result
from tracemerge.pipeline.per_host import MergePlan
from tracemerge.readers import Group


def with_provenance(
    result: Result,
    paths: Sequence[Path],
    groups: Sequence[Group],
    plan: MergePlan,
    intervals: Sequence[Interval],
    output: str | PathLike[str] | None,
) -> Result:
    hashed = {given.source for given in result.inputs if given.sha256}
    joint = [str(path) for group in groups if len(group.paths) > 1 or group.role != "input" for path in group.paths]
    libraries = {"NumPy": np.__version__, "SciPy": scipy.__version__, "pandas": pd.__version__}
    merge = {
        "inputs": [str(path) for path in sorted(set(paths))],
        "options": _options(plan, intervals, result.about.get("factors", {})),
        "directory": str(plan.base) if output is None else os.path.relpath(plan.base, Path(output).resolve()),
        "unhashed": [path for path in joint if path not in hashed],
        "versions": {"tracemerge": __version__, "Python": platform.python_version(), **libraries},
    }
    return replace(result, about={**result.about, "merge": merge})


def _options(plan: MergePlan, intervals: Sequence[Interval], factors: Mapping[str, float]) -> list[str]:
    """Spell out the options that shape the figures."""
    align, units, server = plan.align, plan.units, plan.read.omnistat
    return as_options(
        # The command splits at the last "=", so one in the replacement is written as its octal escape.
        rename={pattern: words.replace("=", r"\075") for pattern, words in align.renames},
        keep=align.keep,
        step=units.step,
        skip=units.skip or None,
        work=units.work,
        between={one.name: f"{one.start_s!r},{one.end_s!r}" for one in intervals},
        job_regions=plan.offers_regions,
        offset=align.offsets,
        timezone=align.timezone,
        host=align.hosts,
        device_map=align.device_map,
        **asdict(plan.read) | {"omnistat": server and re.sub(r"^(\w+://)?.*@", r"\1", server)},  # with no password
        **factors,
    )
