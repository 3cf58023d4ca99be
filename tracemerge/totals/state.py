"""A GPU's utilisation and temperature over the time that its headline is for."""

import numpy as np

from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.columns.tables import Floats

COLUMNS = ("utilization_mean", "utilization_peak", "temperature_start_c", "temperature_mean_c", "temperature_peak_c")


def state(channel: Channel, spans: tuple[Floats, Floats]) -> dict[str, float]:
    """Summarise both signals within disjoint spans of the channel's time."""
    _, *utilization = _summary(*channel.series("utilization"), spans)
    return dict(zip(COLUMNS, (*utilization, *_summary(*channel.series("temperature"), spans)), strict=True))


def _summary(times: Floats, values: Floats, spans: tuple[Floats, Floats]) -> tuple[float, float, float]:
    """Return the first value, the mean and the peak. Each reading stands for the time that is nearest to it."""
    if len(times):
        reach = max(float(np.median(np.diff(times))), 1e-3) if len(times) > 1 else 1.0
        edges = np.concatenate([times[:1] - reach, (times[1:] + times[:-1]) / 2, times[-1:] + reach])
        if (within := (weights := np.diff(covered_until(*spans, edges))) > 1e-9).any():
            return values[within][0], float(np.average(values, weights=weights)), values[within].max()
    return np.nan, np.nan, np.nan
