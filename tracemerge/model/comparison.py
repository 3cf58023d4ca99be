"""What several runs say together. docs/reference/outputs.md defines every column."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import UnitOptions

LESS, MORE, UNCLEAR, ONLY_A, ONLY_B = "less", "more", "cannot tell", "only in A", "only in B"
SCOPES = ("gpu", "node")
STEP, RUN = "step", "run"  # the units that need no amount of work
TAG = re.compile(r"\{(.+)\}")  # an amount of work that each run's tag gives
CROSS = " × "  # joins the names, and the values, of two settings that were swept together
# One row for each run of a sweep. `failed` is why the run does not count, or null.
RUN_COLUMNS = {
    "series": "str",
    "setting": "str",
    "source": "str",
    "failed": "object",
    "time_s": "float64",
    "gpu_j": "float64",
    "gpu_sd_j": "float64",
    "node_j": "float64",
    "hosts": "float64",
    "sensors": "object",
    "achieved_mhz": "float64",
    "throttled_share": "float64",
    "start_unix_s": "float64",
    "round": "float64",
    "start_temperature_c": "float64",
    "driver": "object",
    "power_cap_w": "float64",
}


@dataclass(frozen=True)
class PerUnit:
    """The unit that runs are compared per, and how to count it. `step` and `skip` apply to runs yet to be merged."""

    unit: str | None = None
    step: str | None = None
    skip: int = 0
    work: Mapping[str, str] = field(default_factory=dict)  # a number or a TAG, for one step or else the run

    def __post_init__(self) -> None:
        amounts = {unit: 1 if TAG.fullmatch(amount) else number(amount) for unit, amount in self.work.items()}
        UnitOptions(self.pattern, self.skip, amounts)  # refuses what merge would
        if RUN in self.work:
            raise TracemergeError(f"--work cannot be named '{RUN}', which stands for a whole run. Name it otherwise.")

    @property
    def pattern(self) -> str | None:
        return STEP if self.step is None and self.unit == STEP else self.step


def verdicts(low: pd.Series, high: pd.Series) -> np.ndarray:
    """Say of each change, from its bounds, whether it is less, more or neither."""
    return np.select([high < 0, low > 0], [LESS, MORE], UNCLEAR)


def number(words: object) -> float:
    try:
        return float(str(words))
    except ValueError:
        return math.nan


def in_order(settings: Iterable[str]) -> list[str]:
    """Sort distinct settings: numbers by size, and then words, such as `default`, as they came."""
    distinct = list(dict.fromkeys(settings))
    seen = {part: at for at, part in enumerate(dict.fromkeys(p for name in distinct for p in name.split(CROSS)))}

    def key(name: str) -> list[tuple[bool, float]]:
        return [(True, seen[part]) if math.isnan(number(part)) else (False, number(part)) for part in name.split(CROSS)]

    return sorted(distinct, key=key)


def crossed(tags: pd.DataFrame, one: object, other: object) -> bool:
    """Say whether a tag's values each ran with several of another's. A job number, which is only a label, does not."""
    return bool((tags[other].groupby(tags[one]).nunique() > 1).sum() > 1)


def run_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Give a table of runs exactly RUN_COLUMNS. Those that it lacks are missing."""
    return rows.reindex(columns=list(RUN_COLUMNS)).astype(RUN_COLUMNS)


@dataclass(frozen=True, eq=False)
class Difference:
    """B against A."""

    rows: pd.DataFrame  # the total first, then regions, then kernels
    sources: tuple[tuple[str, ...], tuple[str, ...]]  # each side's runs
    warnings: tuple[Caveat, ...]
    per: str | None = None  # the unit that every figure is for
    covers: tuple[str, ...] = ()  # the stretches of time that the runs' totals are for: see `covered`
    unlike: tuple[str, ...] = ()  # how the sides differ, so that no change can be declared
    incomplete: tuple[str, ...] = ()  # what B's total lacks
    renamed: tuple[tuple[str, str], ...] = ()  # A's and B's names of regions that were taken for one
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)  # each run's total, with its `side` and `source`


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found. Its DataFrames have the columns of the CSV files of the same names.

    Attributes:
        by: The name of the setting.
        region: The region that was compared, or None for the whole run.
        objectives: The exponents of energy and of time in each objective, by its name. The chosen one is last.
        max_slowdown: The limit on slowing down, in percent, or None.
        runs: A row for each run, with why it `failed` if it does not count.
        settings: A row for each `series`, `scope` and `setting`: its time and energy, with 95% bounds.
        optima: A row for each `series`, `scope` and `objective`: the `best` setting, and those `tied` with it.
        warnings: What to know before using the figures, each as a `Caveat`.
        per: The unit that every figure is for, or None for a whole run.
    """

    by: str
    region: str | None
    objectives: Mapping[str, tuple[float, float]]
    max_slowdown: float | None
    runs: pd.DataFrame
    settings: pd.DataFrame
    optima: pd.DataFrame
    warnings: tuple[Caveat, ...]
    per: str | None = None
