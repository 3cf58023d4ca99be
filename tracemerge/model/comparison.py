"""What several runs say together. docs/reference/outputs.md defines every column."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pandas as pd

from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import UnitOptions

LESS, MORE, UNCLEAR, ONLY_A, ONLY_B = "less", "more", "cannot tell", "only in A", "only in B"
GPU, NODE = SCOPES = ("gpu", "node")  # whose energy is compared
# A difference's rows: the total, the same for the whole node and without outlying steps, and then the parts.
TOTAL, USUAL_STEP = "total", "usual_step"
PARTS = ("region", "module", "operator", "family", "kernel")
REMAINDER = "(remainder)"  # the name of the row for what a scope's parts leave of the total
MOST_BATCHES = 16  # of consecutive steps, whose means give a part's spread among steps
STEP, RUN = "step", "run"  # the units that need no amount of work
TAG = re.compile(r"\{(.+)\}")  # an amount of work that each run's tag gives
CROSS = " × "  # joins the names, and the values, of two settings that were swept together
EITHER = " or "  # joins the names of settings that different series swept
# One row for each run of a sweep. `failed` is why the run does not count, or null.
RUN_COLUMNS = {
    "series": "str",
    "setting": "str",
    "source": "str",
    "failed": "object",
    "time_s": "float64",
    "gpu_j": "float64",
    "gpu_sd_j": "float64",
    "gpu_shared_sd_j": "float64",
    "node_j": "float64",
    "node_shared_sd_j": "float64",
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
    """The unit that runs are compared per, and how to count it. A stored result must agree with `step` and `skip`."""

    unit: str | None = None
    step: str | None = None
    skip: int | None = None
    work: Mapping[str, str] = field(default_factory=dict)  # a number or a TAG, for one step or else the run

    def __post_init__(self) -> None:
        amounts = {unit: 1 if TAG.fullmatch(amount) else number(amount) for unit, amount in self.work.items()}
        UnitOptions(self.pattern, self.skip or 0, amounts)  # refuses what merge would
        if RUN in self.work:
            raise TracemergeError(f"--work cannot be named '{RUN}', which stands for a whole run. Name it otherwise.")
        if self.skip and self.unit in (None, RUN):
            raise TracemergeError("--skip cannot apply to whole runs. Add --per step, or --per with a unit of --work.")

    @property
    def pattern(self) -> str | None:
        return STEP if self.step is None and self.unit == STEP else self.step


def check_scope(scope: str | None) -> None:
    if scope not in (None, *SCOPES):
        raise TracemergeError(f"--scope takes {' or '.join(SCOPES)}, not '{scope}'.")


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


def are_crossed(tags: pd.DataFrame, one: object, other: object) -> bool:
    """Say whether a tag's values each ran with several of another's. A job number, which is only a label, does not."""
    return bool((tags[other].groupby(tags[one]).nunique() > 1).sum() > 1)


def run_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Give a table of runs exactly RUN_COLUMNS. Those that it lacks are missing."""
    return rows.reindex(columns=list(RUN_COLUMNS)).astype(RUN_COLUMNS)


@dataclass(frozen=True)
class Explanation:
    """Where a change lies. The first two are positions in the difference's rows."""

    culprit: int | None = None  # the smallest part that clearly holds most of the change, or else that changed most
    unclear: int | None = None  # a part whose change is larger still, but within its interval
    share: float = math.nan  # the culprit's, of the total's change, if that is clear
    is_idle: bool = False  # most of the total's change was drawn with nothing running
    went: tuple[str, ...] = ()  # the kernels that the culprit has only in A, the longest first
    came: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Difference:
    """B against A."""

    rows: pd.DataFrame  # by `scope`: TOTAL, then NODE and USUAL_STEP where they apply, then each of PARTS
    sources: tuple[tuple[str, ...], tuple[str, ...]]  # each side's runs
    warnings: tuple[Caveat, ...]
    per: str | None = None  # the unit that every figure is for
    covers: tuple[str, ...] = ()  # the stretches of time that the runs' totals are for: see `covered`
    unlike: tuple[str, ...] = ()  # how the sides differ, so that no change can be declared
    incomplete: tuple[str, ...] = ()  # the codes of the warnings by which B is not a sound and whole measurement
    renamed: tuple[tuple[str, str], ...] = ()  # A's and B's names of regions that were taken for one
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)  # each run's total, with its `side` and `source`
    scope: str = GPU  # the kind of sensor that the total is for
    outliers: pd.DataFrame = field(default_factory=pd.DataFrame)  # steps far from their run's usual one
    explanation: Explanation = Explanation()


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found. Its DataFrames have the columns of the CSV files of the same names.

    Attributes:
        by: The name of the setting. Where the series swept different ones, their names are joined by " or ".
        region: The region that was compared, or None for the whole run.
        objectives: The exponents of energy and of time in each objective, by its name. The chosen one is last.
        max_slowdown: The limit on slowing down, in percent, or None.
        runs: A row for each run, with why it `failed` if it does not count.
        settings: A row for each `series`, `scope` and `setting`: its time and energy, with 95% bounds.
        optima: A row for each `series`, `scope` and `objective`: the `best` setting, and those `tied` with it.
        warnings: What to know before using the figures, each as a `Caveat`.
        per: The unit that every figure is for, or None for a whole run.
        per_node: Whether energy is divided by the number of nodes.
        parts: A row for each large kernel and region of each `series`: its own `best` setting, those `tied` with it,
            and what that would save over the setting that is best for the whole.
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
    per_node: bool = False
    parts: pd.DataFrame = field(default_factory=pd.DataFrame)
