"""Hardware counters with no energy run to join them to: the totals of the profiled launches themselves."""

import pandas as pd

from tracemerge.model.counter_metrics import DURATION
from tracemerge.model.schema.energy import COUNTERS
from tracemerge.totals.counters import is_count, with_flops


def sum_counters(counters: pd.DataFrame) -> pd.DataFrame:
    """Sum by kernel and by region, the longest first. `counters` is as for `counters.join`."""
    launches = counters.drop_duplicates("launch").set_index("launch")
    seconds = counters[counters.metric == DURATION].set_index("launch").value.reindex(launches.index).fillna(1)
    by_kernel = pd.DataFrame({"by": "kernel", "name": launches["name"].astype(str), "path": [()] * len(launches)})
    paths = launches.path.map(lambda path: [path[: n + 1] for n in range(len(path))]).explode().dropna()
    by_region = pd.DataFrame({"by": "region", "name": [path[-1] for path in paths], "path": paths})
    owners = pd.concat([by_kernel, by_region]).join(seconds.rename("seconds")).rename_axis("launch").reset_index()
    # Several passes over one program repeat its launches, so each metric is taken from the first that has it.
    values = with_flops(counters).join(launches["pass"], on="launch")
    values = values[values["pass"] == values.groupby("metric")["pass"].transform("min")].merge(owners)
    rows = values.assign(weighted=values.value * values.seconds).groupby(
        ["by", "name", "path", "metric", "unit"], sort=False
    )
    table = rows[["value", "weighted", "seconds"]].sum().assign(calls=rows.size()).reset_index()
    table["value"] = table.value.where(is_count(table.metric), table.weighted / table.seconds)
    table = table.assign(profiled=table.calls, coverage=1.0).sort_values(
        ["by", "seconds"], ascending=[True, False], kind="stable"
    )
    return COUNTERS.conform(table.drop(columns=["weighted", "seconds"])).reset_index(drop=True)
