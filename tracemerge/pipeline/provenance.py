"""Note in a result how it was made, so that it can be told from others and made again."""

import hashlib
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from tracemerge.model.result import Result
from tracemerge.pipeline.plan import MergeOptions, MergePlan
from tracemerge.readers import Group
from tracemerge.version import exact_version


def with_provenance(
    result: Result, paths: Sequence[Path], groups: Sequence[Group], plan: MergePlan, output: Path | None
) -> Result:
    """Add the result's id, the user's factors and `about["merge"]`: the command's words and the software's versions."""
    hashed = {given.source for given in result.inputs if given.sha256}
    # A host's task hashes only the inputs that are one file each.
    others = [str(path) for group in groups if len(group.paths) > 1 or group.role != "input" for path in group.paths]
    if plan.options.prior:
        others.append(str(plan.options.prior))
    words = _option_words(plan.options)
    about = result.about.copy()
    if plan.options.factors:
        about["factors"] = plan.options.factors
    about["merge"] = {
        "inputs": [str(path) for path in sorted(set(paths))],
        "options": words,
        "directory": str(plan.base) if output is None else os.path.relpath(plan.base, output.resolve()),
        "unhashed": [path for path in others if path not in hashed],
        "versions": {
            "tracemerge": exact_version(),
            "Python": platform.python_version(),
            "NumPy": np.__version__,
            "SciPy": scipy.__version__,
            "pandas": pd.__version__,
        },
    }
    return replace(result, about=about, id=_result_id(result, words))


def _result_id(result: Result, option_words: Sequence[str]) -> str:
    """Digest what decides a result, so that the same merge gives the same id again.

    The times and energies stand in for the inputs that have no hash, such as a server.
    """
    inputs = [(given.source, given.sha256) for given in result.inputs]
    digest = hashlib.sha256(ascii((exact_version(), inputs, option_words, result.start_ns, result.end_ns)).encode())
    for energies in (result.sensors.measured_j, result.regions.energy_j, result.kernels.energy_j):
        digest.update(energies.to_numpy(float).tobytes())
    return digest.hexdigest()[:16]


def _option_words(options: MergeOptions) -> list[str]:
    """Spell out, as words of a command, the options that shape the figures."""
    align, units, read = options.align, options.units, options.read
    if read.omnistat:  # a URL may hold a password
        read = replace(read, omnistat=re.sub(r"^(\w+://)?.*@", r"\1", read.omnistat))
    return as_options(
        # The command splits at the last "=", so one in the replacement is written as its octal escape.
        rename={pattern: replacement.replace("=", r"\075") for pattern, replacement in align.renames},
        keep=align.keep,
        step=units.step,
        skip=units.skip or None,
        work=units.work,
        between={one.name: f"{one.start_s!r},{one.end_s!r}" for one in options.intervals},
        job_regions=options.job_regions,
        prior=options.prior,
        offset=align.offsets,
        timezone=align.timezone,
        host=align.hosts,
        device_map=align.device_map,
        gpu=align.gpus,
        label=read.labels,
        **asdict(read) | {"labels": None},
        **options.factors,
    )


def as_options(**keywords: object) -> list[str]:
    """Write a call's keywords as the options of its command: `skip=2` is `--skip 2`. None and False are left out."""
    words: list[str] = []
    for name, given in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        if given is True:
            words.append(flag)
        elif isinstance(given, Mapping):
            for key, value in given.items():
                words += [flag, f"{key}={_as_word(value)}"]
        elif given is not None and given is not False:
            for value in given if isinstance(given, tuple) else [given]:
                words += [flag, _as_word(value)]
    return words


def _as_word(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def sha256_of(path: Path) -> str | None:
    """Hash a file. None for a source that is no one file, such as a server."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
