"""Figures of a whole job: the energy of chosen intervals, and our total beside the scheduler's."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS
from tracemerge.model.errors import Caveat
from tracemerge.model.job import Accounting, Interval
from tracemerge.model.result import Result
from tracemerge.model.schema.about import AccountedEnergy, IntervalEnergy

_GAP_PERIODS = 5


def additive_sensors(sensors: pd.DataFrame) -> pd.DataFrame:
    """Select the sensors whose energies may be added within their kind, since none of them includes another."""
    kinds = dict(zip(zip(sensors.host.fillna(""), sensors.id, strict=True), sensors.kind, strict=True))
    outer = [kinds.get(key) for key in zip(sensors.host.fillna(""), sensors.inside, strict=True)]
    return sensors[sensors.primary | ((sensors.kind != outer) & (sensors.kind != "gpu"))]


def interval_energies(
    result: Result, intervals: Sequence[Interval], powers: Iterable[tuple[str | None, pd.DataFrame]]
) -> tuple[list[IntervalEnergy], list[Caveat]]:
    """Integrate each host's `Detail.power` over each interval, and sum by kind of sensor."""
    sensors, parts = additive_sensors(result.sensors), []
    edges = np.array([[_relative_s(result, end) for end in (one.start_s, one.end_s)] for one in intervals])
    for host, power in powers:
        for sensor in sensors[sensors.host.fillna("") == (host or "")].to_dict("records"):
            own = power[power.sensor == sensor["id"]]
            seconds = (own.time_ns.to_numpy() - result.start_ns) / 1e9
            figures = _integrate(seconds, own, sensor, edges)
            parts.append(figures.assign(interval=range(len(edges)), kind=sensor["kind"], primary=sensor["primary"]))
    if not parts:
        return [], [
            Caveat("interval_uncovered", "No sensor measured power, so --between gives nothing. Add a recording.")
        ]
    sums = pd.concat(parts).assign(sensors=1).groupby(["interval", "primary", "kind"], as_index=False).sum()
    rows, caveats = list[IntervalEnergy](), []
    for row in sums.sort_values(["interval", "primary"], ascending=[True, False]).to_dict("records"):
        (start_s, end_s), name = edges[row["interval"]].tolist(), intervals[row["interval"]].name
        coverage = min(row["measured_s"] / row["sensors"] / (end_s - start_s), 1)
        energy = IntervalEnergy(
            name=name,
            start_s=start_s,
            end_s=end_s,
            kind=row["kind"],
            sensors=row["sensors"],
            energy_j=row["energy_j"] if coverage > 0 else None,
            edge_j=row["edge_j"] if coverage > 0 else None,
            coverage=coverage,
        )
        rows.append(energy)
        if row["primary"] and coverage < 0.99:
            message = (
                f"The sensors have readings for {coverage:.0%} of the interval {name}, and its energy is for that part "
                f"alone. The run is that of {text.span(result.start_ns, result.end_ns)}. Check the interval's ends."
            )
            caveats.append(Caveat("interval_uncovered", message))
    return rows, caveats


def _relative_s(result: Result, seconds: float) -> float:
    return seconds - result.start_ns / 1e9 if seconds * 1e9 > EARLIEST_UNIX_NS else seconds


def _integrate(times: np.ndarray, power: pd.DataFrame, sensor: Any, edges: np.ndarray) -> pd.DataFrame:
    """Sum one sensor's readings, each of which holds until the next. A long silence counts as not measured."""
    times = np.append(times, times[-1:] + sensor["period_s"])
    lengths, watts, folded = np.diff(times), power.measured_w.to_numpy(), power.readings.to_numpy() != 1
    lengths[(lengths > _GAP_PERIODS * sensor["period_s"]) & (sensor["gap_s"] > 0) & ~folded] = 0
    energy_j, measured_s = (
        np.diff(np.interp(edges, times, np.append(0, np.cumsum(values))))[:, 0] for values in (watts * lengths, lengths)
    )
    # The sensor smears power over this long, so a change near an end may have fallen on its other side.
    blur_s = sensor["period_s"] + sensor["window_s"] + 2 * (sensor["lag_s"] + sensor["delay_sd_s"])
    first, last = (np.searchsorted(times, edges.ravel() + side * blur_s, "right") for side in (-1, 1))
    swing_w = [np.ptp(near) if len(near := watts[max(a - 1, 0) : b]) else 0 for a, b in zip(first, last, strict=True)]
    edge_j = np.reshape(swing_w, (-1, 2)).sum(axis=1) * blur_s / 2
    # Within a fold, whose two rows hold only its mean, the energy may lie on either side of an end.
    folded_s = np.pad(np.where(folded, lengths, 0), 1)[np.searchsorted(times, edges, "right")]
    edge_j += folded_s.sum(axis=1) * sensor["peak_w"] / 2
    return pd.DataFrame({"energy_j": energy_j, "measured_s": measured_s, "edge_j": edge_j})


def against_accounting(result: Result, slurm: Accounting) -> AccountedEnergy:
    """Account for the scheduler's energy in parts that add up to it. Slurm counts whole nodes, for the whole job."""
    sensors = additive_sensors(result.sensors)
    sensors = sensors.assign(host=sensors.host.fillna(""))
    by_kind = sensors.pivot_table("measured_j", "host", "kind", "sum").reindex(columns=["gpu", "cpu", "memory", "node"])
    inside_j = by_kind.drop(columns="node").sum(axis=1)
    host_j = by_kind.node.fillna(inside_j)
    parts = {kind: float(by_kind[kind].sum()) for kind in ("gpu", "cpu", "memory")}
    parts["rest_of_nodes"] = float((host_j - inside_j).sum())
    recorded_s = sensors.groupby("host").recorded_s.max()
    unrecorded_s = ((slurm.elapsed_s or 0) - recorded_s).clip(lower=0)
    parts["unrecorded_time"] = float((host_j / recorded_s * unrecorded_s).sum())
    parts["unrecorded_nodes"] = max((slurm.nodes or 0) - len(host_j), 0) * sum(parts.values()) / max(len(host_j), 1)
    return {
        "source": slurm.source,
        "job": slurm.job,
        "energy_j": slurm.energy_j,
        "elapsed_s": slurm.elapsed_s,
        "nodes": slurm.nodes,
        "measured_j": float(host_j.sum()),
        "whole_nodes": bool(by_kind.node.notna().all()),
        "hosts": len(host_j),
        "recorded_s": float(recorded_s.mean()),
        "parts_j": parts,
        "unexplained_j": None if slurm.energy_j is None else slurm.energy_j - sum(parts.values()),
    }
