"""What a result cost, in the terms that runs are compared in. A cost is the energy of work plus idle energy.

The tables of costs here have the columns FIGURES, for one run of the program or for one unit of its work:

    cost_j, work_j, idle_j   the cost, and its two parts
    time_s, calls            the time over which it accrued, and the calls that it covers
    sd_j                     the standard deviation of its measurement
    shared_sd_j              the part of that which is systematic, and so does not average out over runs
    resolved                 whether the readings tell its energy apart from that of other rows
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.codes import INCIDENTAL, Code, Level
from tracemerge.model.comparison import RUN, STEP, TAG, number
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat, TracemergeError, by_code
from tracemerge.model.result import RegionPath, Result, covered, repeats, runs_of, work_plus_idle

_ADDITIVE = ["cost_j", "work_j", "idle_j", "time_s", "calls", "sd_j", "shared_sd_j"]
FIGURES = [*_ADDITIVE, "resolved"]
_SERVED_PARTS = {"request": "requests", "input_token": "prefill", "output_token": "decode"}  # by unit


def why_failed(result: Result) -> str | None:
    if code := result.about.get("exit_code"):
        return f"exit status {code}"
    return "its recording was cut short" if "recording_cut_short" in by_code(result.warnings) else None


def used_sensors(result: Result) -> pd.DataFrame:
    """Select the primary sensors: those whose GPUs were traced, or all if none was."""
    primary = result.sensors[result.sensors.primary]
    return primary[primary.traced_s > 0] if primary.traced_s.any() else primary


def sensor_shares(result: Result) -> pd.Series:
    """Return each used sensor's share of the energy, by a name that is the same in every run."""
    used = used_sensors(result)
    names = [
        name if name.startswith("GPU-") else f"{host}/{name}" for host, name in zip(used.host, used.id, strict=True)
    ]
    return pd.Series(used.measured_j / used.measured_j.sum()).groupby(names).sum()


def of_runs(result: Result, kind: str | None = None) -> pd.DataFrame:
    """Give the whole cost to the primary sensors, or to those of `kind`, over the time that `covered` names.

    There is a row for each run of `record --repeat` where their costs are known apart, or else one for their mean.
    """
    sensors, count = result.sensors, repeats(result)
    chosen = sensors[sensors.primary] if kind is None else sensors[sensors.kind == kind]
    work_j = idle_j = np.nan
    if covered(result) == "traced":
        traced = used_sensors(result)
        if kind is None:
            work_j, idle_j = traced.attributed_j.sum(), traced.idle_j.sum()
        cost_j = work_j + idle_j if kind is None else chosen.in_trace_j.sum(min_count=1)
        rows = pd.DataFrame({"cost_j": [cost_j / count], "time_s": traced.traced_s.max() / count})
    elif len(runs := runs_of(result, chosen)):
        by_host = runs.groupby(["run", "host"], dropna=False).agg(cost_j=("energy_j", "sum"), time_s=("time_s", "max"))
        rows = by_host.groupby("run").agg({"cost_j": "sum", "time_s": "max"})
        if count == 1:  # these are not repeats, but several ranks' programs that ran one after another
            rows = rows.sum().to_frame().T
    else:
        rows = pd.DataFrame({"cost_j": [chosen.measured_j.sum(min_count=1)], "time_s": chosen.recorded_s.max()})

    # The readings at either end are blurred with what came before and after, by at most this much.
    blur_s = chosen.period_s + chosen.lag_s + chosen.window_s
    edges_j = np.hypot.reduce((blur_s * chosen.peak_w).to_numpy(float), initial=0)
    # Time with no readings hides up to the peak power.
    unseen_s = max(result.processes.unmeasured_s.sum(), _unseen_s(result, chosen))
    hidden_sd_j = unseen_s * np.nan_to_num(chosen.peak_w.max()) / Z95 / count
    return rows.reset_index(drop=True).assign(
        work_j=work_j / count,
        idle_j=idle_j / count,
        calls=1,
        sd_j=np.hypot(edges_j / 6, hidden_sd_j),
        shared_sd_j=hidden_sd_j,
        resolved=not hidden_sd_j,
    )[FIGURES]


def of_regions(result: Result) -> pd.DataFrame:
    """Give each region's cost in one run, with its `path`. Its time includes that in which it left the GPUs idle."""
    rows, primary = result.regions, result.sensors[result.sensors.primary]
    idle_w = primary.idle_w.mean()
    idle_s = rows.idle_j.fillna(0) / idle_w if idle_w > 0 else 0
    unseen_s = np.minimum(rows.host_s.fillna(0), _unseen_s(result, primary))
    rows = rows.assign(cost_j=work_plus_idle(rows), time_s=rows.time_s + idle_s)
    return _per_run(result, rows, list(rows.path), unseen_s * np.nan_to_num(idle_w))


def of_kernels(result: Result) -> pd.DataFrame:
    """Give each kernel's cost in one run, with its name as a `path`. No idle energy belongs to a kernel."""
    rows = result.kernels
    return _per_run(result, rows.assign(cost_j=rows.energy_j, idle_j=np.nan), [(name,) for name in rows.name])


def _unseen_s(result: Result, sensors: pd.DataFrame) -> float:
    """Sum the sensors' time with no readings: their gaps, and any of the trace that the recording missed."""
    seconds = sensors.gap_s.sum()
    if "unmeasured_work" in by_code(result.warnings):
        missed_s = (result.end_ns - result.start_ns) / 1e9 - sensors.traced_s[sensors.traced_s > 0]
        seconds += missed_s.clip(lower=0).sum()
    return float(seconds)


def _per_run(
    result: Result, rows: pd.DataFrame, paths: list[RegionPath], unseen_idle_j: pd.Series | float = 0.0
) -> pd.DataFrame:
    """Widen the rows' errors by the energy that time with no readings may hide, and divide by the number of runs."""
    # A result's standard deviations leave that out. For work it shows only as the excess of the upper bound.
    unseen_work_j = np.where(rows.unmeasured_s > 0, rows.high_j + rows.low_j - 2 * rows.energy_j, 0)
    hidden_sd_j = (unseen_work_j + unseen_idle_j) / Z95
    resolved = rows.resolved & ~(hidden_sd_j > rows.shared_sd_j)
    rows = _with_error(rows.assign(work_j=rows.energy_j), hidden_sd_j)
    return (rows[_ADDITIVE] / repeats(result)).assign(resolved=resolved, path=pd.Series(paths, dtype=object))


def _with_error(rows: pd.DataFrame, systematic_sd_j: np.ndarray | float) -> pd.DataFrame:
    return rows.assign(**{name: np.hypot(rows[name], systematic_sd_j) for name in ("sd_j", "shared_sd_j")})


def with_work(result: Result, work: Mapping[str, str], source: str) -> Result:
    """Add rows to `per_unit` for amounts of work, as `merge --work` does. An amount may name one of the run's tags."""
    rows, tags = result.per_unit, result.about.get("tags") or {}
    step = rows[rows.unit == STEP]
    for unit, given in work.items():
        amount = number(tags.get(tag[1]) if (tag := TAG.fullmatch(given)) else given)
        if not 0 < amount < math.inf:
            raise TracemergeError(f"--work {unit}={given}: {source} has no such tag with a positive number. Tag it.")
        if len(step):
            added = (step.drop(columns="unit").astype(float) / amount).assign(count=step["count"] * amount)
        else:  # only the count is needed, by which `of_unit` divides the whole run
            added = pd.DataFrame({"count": [amount * repeats(result)], "energy_j": np.nan})
        parts = [rows[rows.unit != unit], added.assign(unit=unit)]
        rows = pd.concat([part for part in parts if len(part)], ignore_index=True)
    return replace(result, per_unit=rows) if work else result


def amounts(result: Result) -> dict[str, float]:
    """Return how many of each unit one run did, its warm-up included."""
    counts = dict(zip(result.per_unit.unit, result.per_unit["count"].astype(float), strict=True))
    with_warm_up = len(result.steps) / counts[STEP] if STEP in counts else 1
    return {unit: count * with_warm_up / repeats(result) for unit, count in counts.items()}


def require_unit(result: Result, unit: str | None, source: str) -> None:
    """Refuse to compare per a unit that the run does not count."""
    known = amounts(result)
    if unit not in (None, RUN, *known):
        remedy = "Merge it with --step PATTERN" if unit == STEP else f"Give --work {unit}=N"
        counts = f" It counts {', '.join(known)}." if known else ""
        raise TracemergeError(f"--per {unit}: {source} does not say how many it did.{counts} {remedy}.")


def per_unit(rows: pd.DataFrame, result: Result, unit: str | None) -> pd.DataFrame:
    """Divide the costs of a whole run by all the units that it did."""
    if unit is None or unit == RUN:
        return rows
    return rows.assign(**{name: rows[name] / amounts(result)[unit] for name in _ADDITIVE})


def served_part(result: Result, unit: str | None) -> str | None:
    """Name the part of an inference server's load that `merge` charged to this unit: requests, prefill or decode.

    None if the unit does not come from a log of requests, as when the user gave its name to --work.
    """
    if unit not in _SERVED_PARTS or not len(result.requests):
        return None
    row = result.per_unit[result.per_unit.unit == unit]
    # A row from a log has idle energy and no spread between steps, and a token has no time of its own.
    is_from_log = row.idle_j.notna() & row.spread_j.isna() & (row.time_s.isna() | (unit == "request"))
    return _SERVED_PARTS[str(unit)] if is_from_log.any() else None


def time_covered(result: Result, unit: str | None) -> str:
    """Name the time that `of_unit` covers: a served part, the `steps`, or else what `covered` says."""
    has_steps = unit not in (None, RUN) and len(result.steps)
    return served_part(result, unit) or ("steps" if has_steps else covered(result))


def of_unit(result: Result, unit: str | None) -> pd.DataFrame:
    """Give each run's cost for one unit. With steps or requests that is `merge`'s figure, without the start-up."""
    rows, part = per_unit(of_runs(result), result, unit), served_part(result, unit)
    merged = result.per_unit[result.per_unit.unit == unit]
    if not len(merged) or not (STEP in amounts(result) or part):
        return rows
    row = merged.iloc[0]
    figures = {"cost_j": row.energy_j, "work_j": row.energy_j - row.idle_j, "idle_j": row.idle_j, "time_s": row.time_s}
    if part:
        # How a load divides into phases, and what its log leaves open, do not cancel between runs.
        half_j = max(row.high_j - row.energy_j, row.energy_j - row.low_j)
        rows = _with_error(rows, max(half_j**2 - (FLOOR * row.energy_j) ** 2, 0) ** 0.5 / Z95)
    if part in ("prefill", "decode"):
        rows = rows.assign(resolved=False)
        requests = result.per_unit[result.per_unit.unit == "request"]
        figures["time_s"] = (requests.time_s * requests["count"]).sum() / row["count"]
    return rows.head(1).assign(**{name: float(value) for name, value in figures.items()})


def conditions(result: Result, runs: int) -> dict[str, object]:
    """Give, as columns for a result's runs, the sweep's round and the GPUs' state.

    Of the temperatures at which the runs started, only the first is known.
    """
    sensors = used_sensors(result)
    caps_w = sensors.power_cap_w.dropna()
    return {
        "round": number((result.about.get("tags") or {}).get("round")),
        "start_temperature_c": np.where(np.arange(runs) == 0, sensors.temperature_start_c.max(), np.nan),
        "driver": " ".join(sorted(set(sensors.driver.dropna()))) or None,
        "power_cap_w": caps_w.iloc[0] if caps_w.nunique() == 1 else np.nan,
    }


def inherited_warnings(results: Iterable[tuple[str, Result]]) -> Iterator[Caveat]:
    """Pass on the warnings that bear on the runs' energy: one for each code and level. Runs come with their sources."""
    messages: dict[tuple[Code, Level], dict[int, str]] = {}  # by run
    for run, (source, result) in enumerate(results):
        for caveat in result.warnings:
            messages.setdefault((caveat.code, caveat.level), {}).setdefault(run, f"{source}: {caveat.message}")
    for (code, level), by_run in messages.items():
        if code not in INCIDENTAL:
            yield Caveat(code, f"In {text.count(len(by_run), 'run')}, such as {by_run[min(by_run)]}", level=level)
