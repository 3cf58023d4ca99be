"""What a run cost in all, in the terms that runs are compared in. A cost is the energy of work plus idle energy.

The tables of costs here and in `breakdown` have the columns FIGURES, for one run or for one unit of its work:

    cost_j, work_j, idle_j   the cost, and its two parts
    self_j                   what of the cost lies in no other row of its table
    time_s, calls            the time over which it accrued, and the calls that it covers
    noise_sd_j               the standard deviation from the readings' noise
    shared_sd_j              that of the attribution, which like work on the same GPU repeats
    hidden_sd_j              that of what neither averages out nor cancels, such as time with no readings
    spread_sd_j              the standard error from the spread among steps, where there are several
    resolved                 whether the run's own readings tell its energy apart from that of other rows
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.codes import INCIDENTAL, Code, Level
from tracemerge.model.comparison import GPU, NODE, RUN, STEP, TAG, number
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat, TracemergeError, by_code
from tracemerge.model.result import Result, covered, repeats, runs_of, work_plus_idle
from tracemerge.totals.headline import node_sensors

ERRORS = ["noise_sd_j", "shared_sd_j", "hidden_sd_j"]
ADDITIVE = ["cost_j", "work_j", "idle_j", "self_j", "time_s", "calls", *ERRORS, "spread_sd_j"]
FIGURES = [*ADDITIVE, "resolved"]
_SERVED_PARTS = {"request": "requests", "input_token": "prefill", "output_token": "decode"}  # by unit
_REST_OF_NODE_VARIES = 0.5  # by this share at most, between the parts of a run; judgement
_SAME_SAMPLING_W = 1


def why_failed(result: Result) -> str | None:
    if code := result.about.get("exit_code"):
        return f"exit status {code}"
    return "its recording was cut short" if "recording_cut_short" in by_code(result.warnings) else None


def used_sensors(result: Result) -> pd.DataFrame:
    """Select the primary sensors: those whose GPUs were traced, or all if none was."""
    primary = result.sensors[result.sensors.primary]
    return primary[primary.traced_s > 0] if primary.traced_s.any() else primary


def primary_kind(result: Result) -> str | None:
    """Name the kind of sensor that a result's tables are for."""
    return next(iter(used_sensors(result).kind), None)


def sensor_shares(sensors: pd.DataFrame) -> pd.Series:
    """Return each sensor's share of their energy, by a name that is the same in every run."""
    names = [
        name if name.startswith("GPU-") else f"{host}/{name}"
        for host, name in zip(sensors.host, sensors.id, strict=True)
    ]
    return pd.Series(sensors.measured_j / sensors.measured_j.sum()).groupby(names).sum()


def whole_runs(result: Result, nodes: bool = False) -> pd.DataFrame:
    """Give the whole cost to the primary sensors, or to those of the nodes, over the time that `covered` names.

    There is a row for each run of `record --repeat` where their costs are known apart, or else one for their mean.
    """
    chosen, count = node_sensors(result) if nodes else result.sensors[result.sensors.primary], repeats(result)
    work_j = idle_j = np.nan
    foreign_j = 0.0
    if covered(result) == "traced":
        traced = used_sensors(result)
        if not nodes:
            work_j, idle_j, foreign_j = traced.attributed_j.sum(), traced.idle_j.sum(), traced.foreign_j.sum()
        cost_j = chosen.in_trace_j.sum(min_count=1) if nodes else work_j + idle_j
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
    # Time with no readings hides up to the peak power. What the trace does not explain may be the program's too.
    hidden_j = max(result.processes.unmeasured_s.sum(), unseen_s(result, chosen)) * np.nan_to_num(chosen.peak_w.max())
    return rows.reset_index(drop=True).assign(
        work_j=work_j / count,
        idle_j=idle_j / count,
        self_j=np.nan,
        calls=1,
        noise_sd_j=edges_j / 6,
        shared_sd_j=0.0,
        hidden_sd_j=(hidden_j + abs(foreign_j)) / Z95 / count,
        spread_sd_j=np.nan,
        resolved=True,
    )[FIGURES]


def unseen_s(result: Result, sensors: pd.DataFrame) -> float:
    """Sum the sensors' time with no true readings: gaps, frozen values, and any of the run that they missed."""
    seconds = sensors.gap_s.sum() + sensors.frozen_s.sum() + (sensors.program_s - sensors.recorded_s).clip(0).sum()
    if "unmeasured_work" in by_code(result.warnings):
        missed_s = (result.end_ns - result.start_ns) / 1e9 - sensors.traced_s[sensors.traced_s > 0]
        seconds += missed_s.clip(lower=0).sum()
    return float(seconds)


def with_hidden(rows: pd.DataFrame, sd_j: "pd.Series | np.ndarray | float") -> pd.DataFrame:
    return rows.assign(hidden_sd_j=np.hypot(rows.hidden_sd_j, sd_j))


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
        else:  # only the count is needed, by which `total` divides the whole run
            added = pd.DataFrame({"count": [amount * repeats(result)], "energy_j": np.nan})
        parts = [rows[rows.unit != unit], added.assign(unit=unit)]
        rows = pd.concat([part for part in parts if len(part)], ignore_index=True)
    return replace(result, per_unit=rows) if work else result


def counted(result: Result) -> dict[str, float]:
    """Return how many of each unit the figures per unit rest on."""
    return dict(zip(result.per_unit.unit, result.per_unit["count"].astype(float), strict=True))


def amounts(result: Result) -> dict[str, float]:
    """Return how many of each unit one run did, its warm-up included."""
    counts = counted(result)
    with_warm_up = len(result.steps) / counts[STEP] if STEP in counts else 1
    return {unit: count * with_warm_up / repeats(result) for unit, count in counts.items()}


def require_unit(result: Result, unit: str | None, source: str) -> None:
    """Refuse to compare per a unit that the run does not count."""
    known = amounts(result)
    if unit in (None, RUN) or known.get(str(unit), 0) > 0:
        return
    if unit in known:
        raise TracemergeError(f"--per {unit}: {source} has no figure for it. Its warnings say why, and what to do.")
    remedy = "Merge it with --step PATTERN" if unit == STEP else f"Give --work {unit}=N"
    if unit in _SERVED_PARTS:
        remedy = "Merge it with its log of requests"
    counts = f" It counts {', '.join(known)}." if known else ""
    raise TracemergeError(f"--per {unit}: {source} does not say how many it did.{counts} {remedy}.")


def require_scope(result: Result, unit: str | None, scope: str | None, source: str) -> None:
    """Refuse to compare the GPUs' or the node's energy where a run lacks it."""
    if scope == NODE and node_total(result, unit) is None:
        lacks = (
            f"does not divide its node's energy per {unit}" if len(node_sensors(result)) else "lacks a node's sensor"
        )
        raise TracemergeError(f"--scope node: {source} {lacks}. Leave the option out, or see `tracemerge sensors`.")
    if scope == GPU and primary_kind(result) != GPU:
        raise TracemergeError(f"--scope gpu: {source} has no GPU's power. Leave the option out.")


def divide_costs(rows: pd.DataFrame, by: float) -> pd.DataFrame:
    return rows.assign(**{name: rows[name] / by for name in ADDITIVE})


def per_unit(rows: pd.DataFrame, result: Result, unit: str | None) -> pd.DataFrame:
    """Divide the costs of a whole run by all the units that it did."""
    return rows if unit is None or unit == RUN else divide_costs(rows, amounts(result)[unit])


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
    """Name the time that `total` covers: a served part, the `steps`, or else what `covered` says."""
    has_steps = unit not in (None, RUN) and len(result.steps)
    return served_part(result, unit) or ("steps" if has_steps else covered(result))


def counted_steps(result: Result, unit: str | None) -> pd.DataFrame:
    """Give the steps that `total` averages, each with its `cost_j` and `node_j` for one unit. There may be none."""
    steps = result.steps[~result.steps.skipped & (time_covered(result, unit) == "steps")]
    units = counted(result)[str(unit)] / len(steps) if len(steps) else 1
    steps = steps.assign(cost_j=work_plus_idle(steps))
    return steps.assign(**{name: steps[name] / units for name in ("cost_j", "idle_j", "node_j", "time_s")})


def total(result: Result, unit: str | None) -> pd.DataFrame:
    """Give each run's cost for one unit. With steps or requests that is `merge`'s figure, without the start-up."""
    rows, part = per_unit(whole_runs(result), result, unit), served_part(result, unit)
    if time_covered(result, unit) == covered(result):
        return rows
    row = result.per_unit[result.per_unit.unit == unit].iloc[0]
    figures = {"cost_j": row.energy_j, "work_j": row.energy_j - row.idle_j, "idle_j": row.idle_j, "time_s": row.time_s}
    if part:
        # How a load divides into phases, and what its log leaves open, do not cancel between runs.
        half_j = max(row.high_j - row.energy_j, row.energy_j - row.low_j)
        rows = with_hidden(rows, max(half_j**2 - (FLOOR * row.energy_j) ** 2, 0) ** 0.5 / Z95)
    else:
        figures["spread_sd_j"] = counted_steps(result, unit).cost_j.sem()
    if part in ("prefill", "decode"):
        requests = result.per_unit[result.per_unit.unit == "request"]
        figures["time_s"] = (requests.time_s * requests["count"]).sum() / row["count"]
    return rows.head(1).assign(**{name: float(value) for name, value in figures.items()})


def node_total(result: Result, unit: str | None) -> pd.DataFrame | None:
    """Give what the whole nodes drew in the time of `total`. None if any was not measured, and for a phase."""
    if primary_kind(result) == NODE:
        return total(result, unit)
    if not len(node_sensors(result)) or served_part(result, unit) in ("prefill", "decode"):
        return None
    rows = per_unit(whole_runs(result, nodes=True), result, unit)
    if time_covered(result, unit) == covered(result):
        return rows
    own, steps = total(result, unit).iloc[0], counted_steps(result, unit)
    first = rows.head(1).assign(time_s=own.time_s)
    if steps.node_j.notna().any():
        return first.assign(cost_j=steps.node_j.mean(), spread_sd_j=steps.node_j.sem())
    # The rest of the node is taken at its mean power, which is the less sure the more of the run lies outside.
    rest_j = rows.cost_j.mean() - per_unit(whole_runs(result), result, unit).cost_j.mean()
    share = own.time_s / rows.time_s.mean()
    doubt_j = _REST_OF_NODE_VARIES * abs(1 - share) * rest_j * share
    first = first.assign(cost_j=own.cost_j + rest_j * share, spread_sd_j=own.spread_sd_j)
    return with_hidden(first, math.hypot(own.hidden_sd_j, doubt_j / Z95))


def sampling_differs(results: Iterable[Result]) -> bool:
    """Say whether a profiler's sampling of GPU metrics added more power to some runs than to others."""
    return bool(np.ptp([_sampling_w(result)[0] for result in results]) > _SAME_SAMPLING_W)


def _sampling_w(result: Result) -> tuple[float, float]:
    """Give the power that sampling added to each GPU while it was traced, and its standard deviation."""
    sensors = used_sensors(result)
    seconds = sensors.traced_s.sum() or math.inf
    return sensors.sampling_j.sum() / seconds, sensors.sampling_sd_j.sum() / seconds


def without_sampling(rows: pd.DataFrame, result: Result, is_total: bool = False) -> pd.DataFrame:
    """Take out the energy of sampling. A total's time passes on all GPUs at once, and a part's is summed over them."""
    watts, sd_w = _sampling_w(result)
    seconds = rows.time_s * (len(used_sensors(result)) if is_total else 1)
    kept = (1 - watts * seconds / rows.cost_j).where(rows.cost_j > 0, 1).clip(lower=0)
    scaled = {name: rows[name] * kept for name in ("cost_j", "work_j", "idle_j", "self_j")}
    return with_hidden(rows.assign(**scaled), sd_w * seconds.fillna(0))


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
    messages: dict[tuple[Code, Level], dict[str, str]] = {}  # by source
    for source, result in results:
        for caveat in result.warnings:
            messages.setdefault((caveat.code, caveat.level), {}).setdefault(source, caveat.message)
    for (code, level), by_source in messages.items():
        if code not in INCIDENTAL and not (level == "note" and (code, "warning") in messages):
            source, message = next(iter(by_source.items()))
            where = source if len(by_source) == 1 else f"{len(by_source):,} runs, such as {source}"
            yield Caveat(code, f"In {where}: {message}", level=level)


SAMPLING_NOTE = Caveat(
    "sampling_removed",
    "The runs did not all sample GPU metrics alike, which adds power. An estimate of that is taken out, and the "
    "intervals allow for its error. Profile all in one way to see small changes.",
)
