"""Sentences on the job as a whole, and on its GPUs' state, which the terminal and the page share."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.model.result import Result
from tracemerge.report.views.totals import RunTotals, hosts
from tracemerge.report.views.wording import NOUNS

_MEASURED = {"gpu": "GPUs", "cpu": "CPUs", "memory": "memory", "rest_of_nodes": "nodes, beyond their other sensors"}


def sentences(result: Result) -> list[str]:
    accounting = result.about.get("accounting")
    return [*map(_interval, result.about.get("intervals", ())), *(_accounting(accounting) if accounting else ())]


def has_only_counters(result: Result) -> bool:
    return bool(len(result.counters)) and result.basis == "none" and not len(result.sensors)


def longest_host(result: Result, totals: RunTotals) -> str:
    """Give the longest host's time, where hosts that start apart make the run longer than that."""
    apart = len(hosts(result)) > 1 and (result.end_ns - result.start_ns) / 1e9 > 1.01 * totals.seconds
    return f"at most {text.seconds(totals.seconds)} on one host" if apart else ""


def state(sensors: pd.DataFrame) -> str:
    """Describe the utilisation and temperature of one sensor's GPUs, or the means and peaks of several."""
    parts = []
    if (mean := sensors.utilization_mean.mean()) >= 0:
        parts.append(f"utilisation {mean:.0%} (peak {sensors.utilization_peak.max():.0%})")
    if pd.notna(mean := sensors.temperature_mean_c.mean()):
        start, peak = sensors.temperature_start_c.mean(), sensors.temperature_peak_c.max()
        parts.append(f"temperature {mean:.0f} °C (start {start:.0f}, peak {peak:.0f})")
    return ", ".join(parts)


def _interval(row: Mapping[str, Any]) -> str:
    where = f"Interval {row['name']}, {text.count(row['sensors'], NOUNS[row['kind']])}"
    if row["energy_j"] is None:
        return f"{where}: no readings."
    seconds = (row["end_s"] - row["start_s"]) * row["coverage"]
    watts = f"{text.rounded(row['energy_j'] / seconds)} W{' summed' * (row['sensors'] > 1)}"
    edge = f" Its ends may be off by {text.rounded(row['edge_j'], row['edge_j'])} J."
    edge = edge if row["edge_j"] > row["energy_j"] / 200 else ""
    return f"{where}: {text.rounded(row['energy_j'])} J in {text.seconds(seconds)}, {watts}.{edge}"


def _accounting(found: Mapping[str, Any]) -> Iterator[str]:
    total, parts = found["energy_j"], found["parts_j"]
    if total is None:
        yield f"Slurm has no energy for job {found['job']}: the job still runs, or this cluster does not gather it."
        return

    def joules(value: float) -> str:
        return f"{text.rounded(value, total / 100)} J"

    elapsed = f" in {text.seconds(found['elapsed_s'])}" if found["elapsed_s"] else ""
    measured = ", ".join(f"{name} {joules(parts[part])}" for part, name in _MEASURED.items() if parts[part])
    yield (
        f"Slurm counts {joules(total)}{elapsed} for job {found['job']}. The whole recording has "
        f"{joules(found['measured_j'])} ({found['measured_j'] / total:.0%}) "
        f"in {text.seconds(found['recorded_s'])}: {measured}."
    )
    reasons = {
        "the time that was not recorded, at the recorded power": parts["unrecorded_time"],
        f"{text.count((found['nodes'] or 0) - found['hosts'], 'node')} with no readings": parts["unrecorded_nodes"],
    }
    gap = [f"about {joules(value)} for {reason}" for reason, value in reasons.items() if value >= total / 200]
    if (left := found["unexplained_j"]) < -total / 200:
        cause = "Slurm may count only the CPUs, or the unrecorded time drew less"
        gap.append(f"{joules(-left)} by which Slurm's figure is the lower ({cause})")
    elif left >= total / 200:
        unseen = (
            "the meters differ"
            if found["whole_nodes"]
            else "no sensor here covers whole nodes, with their fans and supplies"
        )
        gap.append(f"{joules(left)} not accounted for ({unseen})")
    if gap:
        yield f"The gap: {'; '.join(gap)}."
