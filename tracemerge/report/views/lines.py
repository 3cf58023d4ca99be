"""Power over time, host by host."""

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import Floats
from tracemerge.model.result import Result
from tracemerge.report.views.ranking import each_row
from tracemerge.report.views.wording import NOUNS, sensor_name


def on_host(rows: pd.DataFrame, host: str) -> pd.DataFrame:
    """Select one host's rows. A host without a name is ""."""
    return rows[rows.host.fillna("") == host]


def plotted_hosts(result: Result) -> list[str]:
    return list(dict.fromkeys([*result.power.host.fillna(""), *result.spans.host.fillna("")]))


def power_lines(result: Result, host: str) -> dict[str, pd.DataFrame]:
    """Return `time_s`, `measured_w` and `reconstructed_w` by label. The first line is all primary sensors."""
    readings, sensors = on_host(result.power, host), on_host(result.sensors, host)
    readings = readings.assign(time_s=(readings.time_ns - result.start_ns) / 1e9)
    lines, primary = {}, []
    for sensor in each_row(sensors.sort_values("primary", ascending=False, kind="stable")):
        own = readings.loc[readings.sensor == sensor.id, ["time_s", "measured_w", "reconstructed_w"]]
        if len(own) > 1:
            label = sensor_name(sensor)
            lines[sensor.id if label in lines else label] = own
            primary += [own] * sensor.primary
    if len(primary) > 1 and len(total := _summed(primary)) > 1:
        return {f"Sum of {text.count(len(primary), NOUNS[sensors.kind[sensors.primary].iloc[0]])}": total} | lines
    return lines


def state_lines(result: Result, host: str) -> dict[str, pd.DataFrame]:
    """Return `time_s`, `utilization` and `temperature_c` of each sensor that has either, by its label."""
    readings, lines = on_host(result.power, host).dropna(subset=["utilization", "temperature_c"], how="all"), {}
    for sensor in each_row(on_host(result.sensors, host).sort_values("primary", ascending=False, kind="stable")):
        if len(own := readings[readings.sensor == sensor.id]) > 1:
            label = sensor_name(sensor)
            lines[sensor.id if label in lines else label] = own.assign(time_s=(own.time_ns - result.start_ns) / 1e9)
    return lines


def _summed(lines: list[pd.DataFrame]) -> pd.DataFrame:
    """Add lines up on the first one's times, while all were recorded. An untraced sensor adds what it measured."""
    times = lines[0].time_s.to_numpy()
    times = times[(times >= max(x.time_s.iloc[0] for x in lines)) & (times <= min(x.time_s.iloc[-1] for x in lines))]
    if len(times) < 2:
        return lines[0].head(0)
    fitted = any(line.reconstructed_w.notna().any() for line in lines)
    parts = [resampled(line.fillna({"reconstructed_w": line.measured_w}), times).to_numpy() for line in lines]
    summed = pd.DataFrame(np.sum(parts, axis=0), columns=lines[0].columns).assign(time_s=times)
    return summed if fitted else summed.assign(reconstructed_w=np.nan)


def resampled(line: pd.DataFrame, times: Floats) -> pd.DataFrame:
    """Resample to the mean power from each time to the next, so that the area under the line is kept."""
    columns = {"time_s": times}
    for name in ("measured_w", "reconstructed_w"):
        so_far = np.append(0, np.cumsum(line[name].to_numpy()[:-1] * np.diff(line.time_s)))
        means = np.diff(np.interp(times, line.time_s, so_far)) / np.diff(times)
        columns[name] = np.append(means, means[-1])
    return pd.DataFrame(columns)
