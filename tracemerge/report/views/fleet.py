"""A run's energy, host by host."""

import pandas as pd

from tracemerge.report.views.totals import RunTotals


def by_host(totals: RunTotals) -> pd.DataFrame:
    """Sum the headline's sensors by host, the costliest first. With one host there are no rows.

    `excess` sets a host's energy per sensor against the median, since hosts need not have equally many.
    """
    sensors = totals.counted
    if sensors.host.nunique() < 2:
        return pd.DataFrame(columns=["name", "energy_j"])
    parts = {"traced": ["attributed_j", "idle_j", "foreign_j"], "program": ["program_j"], "recorded": ["measured_j"]}
    rows = (
        sensors.assign(name=sensors.host.fillna("(no name)"), energy_j=sensors[parts[totals.window]].sum(axis=1))
        .groupby("name", as_index=False)
        .agg(
            sensors=("id", "size"),
            energy_j=("energy_j", "sum"),
            idle_j=("idle_j", "sum"),
            time_s=(f"{totals.window}_s", "max"),
            utilization=("utilization_mean", "mean"),
            temperature_c=("temperature_peak_c", "max"),
        )
    )
    each = rows.energy_j / rows.sensors
    return rows.assign(
        excess=each / each.median() - 1,
        power_w=rows.energy_j / rows.time_s,
        idle_j=rows.idle_j if totals.idle_j >= 0 else float("nan"),
    ).sort_values("energy_j", ascending=False, kind="stable")


def caution(totals: RunTotals) -> str:
    """Say how small a difference between hosts means nothing."""
    off = f"{totals.gain:.0%}" if totals.gain > 0 else "an unknown amount"
    return f"Each sensor may read high or low by {off}, so small differences between hosts may not be real."
