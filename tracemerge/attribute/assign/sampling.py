"""Allow for the power that a profiler adds by sampling a GPU's metrics.

It stays in every figure, since the GPU drew it. But a replay lacks it, and so does a run that this is compared with.
`python -m benchmarks.programs.sampling` measures it.
"""

import re

import numpy as np

from tracemerge.attribute.assign.channels import POWER_CAP
from tracemerge.attribute.assign.energy import SensorFit
from tracemerge.attribute.fit import parameters
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.timeline import Timeline

# It added 35 W to an idle H100 and 27 W under load, at 1, 10 and 20 kHz alike.
IDLE_W, BUSY_W = 35.0, 27.0
SD_W = 6.0  # between loads, and between the GPUs of _MEASURED
_MEASURED = r"\bG?H[12]00"
_UNMEASURED_SD_W = 15.0  # on other GPUs, and at the power cap, where it costs clock instead; judgement


def sampled_share(timeline: Timeline, fit: SensorFit) -> float:
    """Find the share of the traced time in which the metrics of the sensor's GPUs were sampled."""
    metrics, (start, end) = timeline.gpu_metrics, fit.load.windows
    times_ns = metrics.time_ns[metrics.device.isin(fit.channel.devices)]
    if not len(times_ns):
        return 0
    since, until = covered_until(start, end, fit.channel.seconds(np.array([times_ns.min(), times_ns.max()])))
    return float((until - since) / max((end - start).sum(), 1e-30))


def sampling_cost(timeline: Timeline, fit: SensorFit) -> dict[str, float]:
    """Estimate `sampling_j` and `sampling_sd_j` for the sensor's row. They are 0 if nothing was sampled."""
    if not (share := sampled_share(timeline, fit)):
        return {"sampling_j": 0.0, "sampling_sd_j": 0.0}
    traced_s, busy_s = (float((end - start).sum()) for start, end in (fit.load.windows, fit.load.busy))
    is_capped = fit.channel.throttled_s(POWER_CAP, fit.load.busy) > parameters.THROTTLED_SHARE * busy_s
    is_measured = re.search(_MEASURED, timeline.devices[fit.channel.devices[0]].name or "")
    sd_w = SD_W if is_measured and not is_capped else _UNMEASURED_SD_W
    joules = BUSY_W * busy_s + IDLE_W * (traced_s - busy_s)
    return {"sampling_j": share * joules, "sampling_sd_j": share * sd_w * traced_s}
