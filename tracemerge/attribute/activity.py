"""Find how busy each kernel kept the GPU's units, from a profiler's samples of GPU metrics.

A sample spans 50 µs or more, and often several kernels. So the samples are regressed on what ran in them, much as the
power readings are.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.model.columns.blocks import sum_blocks
from tracemerge.model.columns.intervals import cut
from tracemerge.model.columns.tables import Floats, Ints, codes_of, group_ids, totals_by
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.timeline import Timeline

UNITS = ["active", "issue", "tensor", "memory"]  # the columns of GPU_METRICS that are shares of a peak
_MOST_VARIANTS = 1000  # the rest are fitted as one, and get no figures
_SAMPLE_SD, _VARIANT_SD = 0.05, 0.3  # of a sample about the fit, and of a variant about the samples that it lies in
_LONGEST_SAMPLE = 3  # times the usual spacing. A longer step is a pause in the sampling
# A unit bounds a kernel from this share of its peak on. Few kernels get past 0.9.
_BUSY = 0.5


def kernel_activity(timeline: Timeline) -> pd.DataFrame:
    """Give each kernel in each launch shape its `time_s`, its `clock_hz`, and its mean use of the UNITS."""
    work, metrics = timeline.work, timeline.gpu_metrics
    if not len(metrics) or not len(work):
        return pd.DataFrame(columns=["name", "short_name", "shape", "time_s", "clock_hz", *UNITS])
    start, end = work.start_ns.to_numpy(), work.end_ns.to_numpy()
    variant, first = group_ids(codes_of(work.name), work["shape"].to_numpy())
    time_s = totals_by(variant, len(first), (end - start) / 1e9)
    kept = np.argsort(-time_s, kind="stable")[:_MOST_VARIANTS]
    column = np.full(len(first), len(kept), np.int32)
    column[kept] = np.arange(len(kept))

    parts = []
    for device, samples in metrics.groupby("device"):
        own = (work.device == device).to_numpy()
        if len(samples) > 1:
            parts.append(
                _occupancy(samples.time_ns.to_numpy(), start[own], end[own], column[variant[own]], len(kept) + 1)
            )
        else:
            parts.append(sparse.csr_array((1, len(kept) + 1)))
    occupancy = sparse.csr_array(sparse.vstack(parts, format="csr"))
    figures = {name: _regress(occupancy, metrics[name].to_numpy(float)) for name in UNITS}
    figures["clock_hz"] = _mean_during(occupancy, metrics.clock_hz.to_numpy(float))
    rows = work[["name", "short_name", "shape"]].iloc[first[kept]].reset_index(drop=True).assign(time_s=time_s[kept])
    return rows.assign(**{name: values[:-1] for name, values in figures.items()})


def _occupancy(times_ns: Ints, start: Ints, end: Ints, column: Ints, columns: int) -> sparse.csr_array:
    """Build the matrix of the share of each sample that each column's calls fill."""
    steps = np.diff(times_ns)
    usual = int(np.median(steps))
    edges, lengths = np.append(times_ns, times_ns[-1] + usual), np.append(steps, usual)
    per_ns = np.where(lengths <= _LONGEST_SAMPLE * usual, 1 / np.maximum(lengths, 1), 0)

    def block_occupancy(start: Ints, end: Ints, column: Ints) -> sparse.csr_array:
        rows, sample, since, until = cut(start, end, edges)
        return sparse.csr_array(((until - since) * per_ns[sample], (sample, column[rows])), (len(times_ns), columns))

    return sum_blocks(block_occupancy, start, end, column)


def _mean_during(occupancy: sparse.csr_array, values: Floats) -> Floats:
    """Average the samples that each column lies in. NaN where it lies in none."""
    known = np.isfinite(values)
    weight = known @ occupancy
    return np.asarray(np.where(known, values, 0) @ occupancy / np.where(weight > 0, weight, np.nan))


def _regress(occupancy: sparse.csr_array, values: Floats) -> Floats:
    """Find each column's value while it runs, given that an idle GPU's is zero."""
    blurred, known = _mean_during(occupancy, values), np.flatnonzero(np.isfinite(values))
    prior, design = Gaussian.independent(np.nan_to_num(blurred), _VARIANT_SD), occupancy[known] / _SAMPLE_SD
    residuals = values[known] / _SAMPLE_SD - np.asarray(design @ prior.mean)
    fitted = prior.condition_on_information((design.T @ design).toarray(), np.asarray(design.T @ residuals))
    return np.where(np.isnan(blurred), np.nan, np.clip(fitted.mean, 0, 1))


def bound_by(kernels: pd.DataFrame) -> pd.Series:
    """Say whether `compute`, `memory` or `latency` bounds each kernel: its busiest unit, if that is busy enough.

    Tensor cores and other instructions take turns, as in attention, so their use adds up.
    """
    use = kernels.reindex(columns=["activity_tensor", "activity_issue", "activity_memory_bandwidth"])
    compute, memory = use[["activity_tensor", "activity_issue"]].sum(axis=1, min_count=1), use.activity_memory_bandwidth
    cases = {
        "memory": (memory >= _BUSY) & (memory >= compute),
        "compute": compute >= _BUSY,
        "latency": compute.notna() & memory.notna(),
    }
    found = pd.Series(np.select(list(cases.values()), list(cases), ""), kernels.index)
    return found.where(found != "")
