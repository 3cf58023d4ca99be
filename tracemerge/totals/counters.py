"""Hardware counters beside energy. They come from another run, so they join by name and scale by launches.

A cell is one kernel in one innermost region. Its count is the mean of its profiled launches times its launches in the
energy run. Scaling by time instead gives a second estimate, and the bounds hold both: where launches took as long in
both runs the two agree, and where they are far apart the runs did different work and the cell is left out.
The bounds also allow for the scatter among the profiled launches.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
import scipy  # loads its parts on first use

from tracemerge import text
from tracemerge.model.codes import Code
from tracemerge.model.columns.tables import NONE
from tracemerge.model.counter_metrics import DURATION, FLOPS, PAIRED_FLOPS
from tracemerge.model.errors import Caveat
from tracemerge.model.result import RegionPath, Result
from tracemerge.model.schema.energy import COUNTERS

_METRIC = ["metric", "unit"]
_FIGURES = ["calls", "time_s", "energy_j", "low_j", "high_j"]
_PER_UNIT = ("inst", "byte", "flop", "op")
_LEAST_PER_S = 1e8  # a GPU does billions of each a second, so joules per unit of a rarer one mean nothing
_UNLIKE = 2.0  # launches whose times differ by this factor do not do the same work
_OVERHEAD_S = 5e-6  # what profiling may add to a launch
_NOTABLE, _DIFFERENT = 0.02, 0.1


def join(result: Result, counters: pd.DataFrame) -> tuple[pd.DataFrame, list[Caveat]]:
    """Make the result's table of counters, and its warnings.

    `counters` is a capture's table of them, with each launch's `name` and `path` as the result would write them.
    """
    kernels = result.kernels[result.kernels.kind == "kernel"]
    cells = _cells(result)
    samples = _samples(counters, cells)
    known = samples[samples.name.isin(kernels.name)]
    if not len(known):
        example = f", such as '{counters['name'].iloc[0]}'," if len(counters) else ""
        message = (
            f"None of the kernels with counters{example} is in the trace, so there are no counters beside energy. "
            "Merge a device trace and a counter pass of the same program."
        )
        return COUNTERS.empty(), [Caveat("counters_unmatched", message)]

    pairs = _pairs(cells, known)
    by_kernel, kernel_parts = _by_kernel(pairs, cells, kernels)
    frames = [by_kernel.assign(by="kernel"), _by_region(pairs, cells, result).assign(by="region")]
    table = pd.concat([COUNTERS.conform(frame[list(COUNTERS.columns)]) for frame in frames], ignore_index=True)
    return table, list(_caveats(kernel_parts, result.kernels[result.kernels.kind.isin(["kernel", "graph"])]))


def _cells(result: Result) -> pd.DataFrame:
    """List the result's cells. Copies are listed too: they have no counters, but count in a region's time."""
    cells = result.region_kernels if result.basis == "launches" else result.kernels.assign(path=result.kernels.region)
    return cells[["path", "name", *_FIGURES]].reset_index(drop=True).rename_axis("cell")


def _by_kernel(pairs: pd.DataFrame, cells: pd.DataFrame, kernels: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make the kernels' rows, with their parts. Cells that the counter pass cannot tell apart are pooled."""
    rest = pairs[~pairs.own].groupby(["name", *_METRIC])
    pooled = rest[["mean", "mean_s", "seen", "error", "borrowed"]].first().join(rest[_FIGURES].sum(min_count=1))
    parts = _scale_to_run(pd.concat([pairs[pairs.own], pooled.reset_index()], ignore_index=True))
    parts["row"] = pd.Index(kernels.name).get_indexer(pd.Index(parts.name))
    held = cells.groupby("name")[["low_j", "high_j"]].sum().add_prefix("cells_")
    no_path = pd.Series([()] * len(kernels), kernels.index, dtype=object)
    return _totals(parts, kernels.join(held, on="name").assign(path=no_path)), parts


def _by_region(pairs: pd.DataFrame, cells: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Make the regions' rows, each from the cells in it and in its children."""
    numbers = {path: number for number, path in enumerate(result.regions.path)}
    inside = [(cell, numbers[path[:n]]) for cell, path in enumerate(cells.path) for n in range(1, len(path) + 1)]
    holders = pd.DataFrame(inside, columns=["cell", "row"], dtype=np.int64)
    parts = _scale_to_run(pairs).merge(holders)
    parts["seen"] = parts.seen.where(parts.own, 0)
    is_kernel = cells.name.isin(result.kernels.name[result.kernels.kind == "kernel"])
    held = holders.join(cells.assign(calls=cells.calls.where(is_kernel, 0)), on="cell").groupby("row")[_FIGURES].sum()
    if result.basis != "launches":  # a span holds more than its kernels, so its bounds say nothing of theirs
        held[["low_j", "high_j"]] = np.nan
    return _totals(parts, result.regions.assign(calls=held.calls, cells_low_j=held.low_j, cells_high_j=held.high_j))


def _samples(counters: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """List every counter's value, with its launch's `name`, `cell` (or NONE) and duration."""
    launches = counters.drop_duplicates("launch").set_index("launch")
    durations = counters[counters.metric == DURATION].set_index("launch").value
    launches = pd.DataFrame(
        {
            "name": launches.name.astype(str),
            "cell": _cell_of_each(launches, cells),
            "seconds": durations.reindex(launches.index),
        }
    )
    return with_flops(counters).join(launches, on="launch")


def is_count(metric: pd.Series) -> pd.Series:
    """Flag the metrics that add up over launches. The others are rates or settings."""
    return metric.str.endswith(".sum") | metric.isin(FLOPS)


def with_flops(counters: pd.DataFrame) -> pd.DataFrame:
    """List each launch's values, and the floating-point operations that follow from them."""
    values = counters[["launch", *_METRIC, "value"]].astype({"metric": str, "unit": str})
    values.loc[values.metric.str.contains("__ops_path_tensor") & (values.unit == ""), "unit"] = "op"
    return pd.concat([values, *_flops(values)], ignore_index=True)


def _cell_of_each(launches: pd.DataFrame, cells: pd.DataFrame) -> list[int]:
    """Find the cell that each profiled launch belongs to, or NONE.

    Nsight Compute lists one thread's ranges by domain, so its path may lack the start, have more, or be reordered.
    A launch in no range gets no cell, since it may come from a helper thread, whose path the trace continues.
    """
    regions = {name for path in cells.path for name in path}
    exact = {key: cell for cell, key in enumerate(zip(cells.name, cells.path, strict=True)) if key[1]}
    endings: dict[tuple[str, ...], list[int]] = {}
    for (name, path), cell in exact.items():
        for start in range(len(path)):
            endings.setdefault((name, *sorted(path[start:])), []).append(cell)

    @cache
    def cell_of(name: str, ranges: RegionPath) -> int:
        path = tuple(part for part in ranges if part in regions)
        candidates = endings.get((name, *sorted(path)), [])
        return exact.get((name, path), candidates[0] if len(candidates) == 1 else NONE)

    return list(map(cell_of, launches.name, launches.path))


def _flops(values: pd.DataFrame) -> Iterator[pd.DataFrame]:
    metric = values.metric.str.replace(r"^sm__sass", "smsp__sass", regex=True)
    values = values.assign(metric=metric).drop_duplicates(["launch", "metric"])

    def weighted_sum(weights: dict[str, int]) -> pd.Series:
        parts = values[values.metric.isin(weights)]
        return (parts.value * parts.metric.map(weights).astype(float)).groupby(parts.launch).sum(min_count=len(weights))

    for name, weights in FLOPS.items():
        total = weighted_sum(weights).dropna()
        if name == "fp32_flop":
            total += weighted_sum(PAIRED_FLOPS).reindex(total.index).fillna(0)
        if len(total):
            yield total.rename("value").reset_index().assign(metric=name, unit="flop")


def _pairs(cells: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Give each cell and metric the mean of the profiled launches that best stand for it.

    Those are the cell's own launches. Failing that, they are its kernel's launches that belong to no cell, and failing
    those, all launches of its kernel.
    """

    def means(rows: pd.DataFrame, key: str) -> pd.DataFrame:
        grouped = rows.groupby([key, *_METRIC], as_index=False)
        found = grouped.agg(mean=("value", "mean"), mean_s=("seconds", "mean"), seen=("value", "size"))
        # Launches that differ only in length are no less predictable for it.
        spread = (
            grouped[["value", "rate"]].std()[["value", "rate"]] / grouped[["value", "rate"]].mean()[["value", "rate"]]
        )
        error = scipy.special.stdtrit(found.seen - 1, 0.975) * spread.min(axis=1) / np.sqrt(found.seen)
        return found.assign(error=error.fillna(0))

    cells, samples = cells.reset_index(), samples.assign(rate=samples.value / samples.seconds)
    found = [
        cells.merge(means(samples[samples.cell != NONE], "cell")).assign(own=True, borrowed=False),
        cells.merge(means(samples[samples.cell == NONE], "name")).assign(own=False, borrowed=False),
        cells.merge(means(samples, "name")).assign(own=False, borrowed=True),
    ]
    pairs = pd.concat(found).drop_duplicates(["cell", *_METRIC], ignore_index=True)
    # If launches that belong to no cell can stand for only one, they are its own.
    pairs["own"] |= ~pairs.borrowed & ~pairs.duplicated(["name", *_METRIC, "own"], keep=False)
    return pairs


def _scale_to_run(parts: pd.DataFrame) -> pd.DataFrame:
    """Scale each part's mean count to the energy run, by launches and by time, with bounds that hold both."""
    profiled_s = parts.mean_s * parts.calls
    slower = profiled_s > _UNLIKE * parts.time_s + _OVERHEAD_S * parts.calls
    by_launch = parts["mean"] * parts.calls
    # With no durations, nothing shows that some launches are like the rest.
    by_time = (by_launch * parts.time_s / profiled_s).fillna(by_launch.where(parts.seen == parts.calls))
    seen = parts.seen.where(~parts.borrowed.astype(bool), 0)
    error = parts.error * np.sqrt((1 - seen / parts.calls).clip(lower=0))  # of the launches that were not profiled
    return parts.assign(
        alike=~(slower | (profiled_s * _UNLIKE < parts.time_s)),
        total=by_launch,
        least=np.minimum(by_launch, by_time) * (1 - error).clip(lower=0),
        most=np.maximum(by_launch, by_time) * (1 + error),
        unbounded=by_time.isna(),
        weighted=parts["mean"] * parts.time_s,
        profiled_s=profiled_s,
        seen=seen,
    )


def _totals(parts: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Sum the parts of each of `rows`. Joules per unit divide the energy and the count of the same work."""
    keys = ["row", *_METRIC]
    summed = ["time_s", "energy_j", "low_j", "high_j", "total", "least", "most", "unbounded", "weighted"]
    every = parts.groupby(keys)[["seen", "profiled_s", "time_s"]].sum(min_count=1)
    sums = parts[parts.alike].groupby(keys)[summed].sum(min_count=1).reindex(every.index).reset_index()
    whole = rows.iloc[sums.row].reset_index(drop=True)
    # A row's own bounds, less those of what is left out, are often tighter than the sum of its parts' bounds.
    low = np.fmax(sums.low_j, whole.low_j - (whole.cells_high_j - sums.high_j))
    high = np.fmin(sums.high_j, whole.high_j - (whole.cells_low_j - sums.low_j))
    counts = is_count(sums.metric)
    # Energy that the recording missed would be divided by a count that includes its work.
    divides = (
        counts
        & sums.unit.isin(_PER_UNIT)
        & (sums.total >= _LEAST_PER_S * sums.time_s)
        & ~(whole.unmeasured_s > 1e-3 * whole.time_s)
    )
    bounded = divides & (sums.unbounded == 0) & (sums.least > 0)
    return sums.assign(
        name=whole.name,
        path=whole.path,
        calls=whole.calls,
        value=sums.total.where(counts, sums.weighted / sums.time_s),
        profiled=every.seen.to_numpy(),
        coverage=(sums.time_s / whole.time_s).fillna(0).clip(upper=1),
        time_ratio=(every.profiled_s / every.time_s).to_numpy(),
        per_unit_j=(sums.energy_j / sums.total).where(divides),
        per_unit_low_j=(low / sums.most).where(bounded),
        per_unit_high_j=(high / sums.least).where(bounded),
    )


def _caveats(parts: pd.DataFrame, kernels: pd.DataFrame) -> Iterator[Caveat]:
    whole_s = kernels.time_s.sum()
    timed = parts[parts.metric == DURATION].assign(ratio=lambda rows: rows.profiled_s / rows.time_s)
    differs = timed.alike & (
        (timed.profiled_s - timed.time_s).abs() > _DIFFERENT * timed.time_s + _OVERHEAD_S * timed.calls
    )
    unseen = kernels[~kernels.name.isin(parts.name)]

    def share(rows: pd.DataFrame) -> str:
        return (
            f"{text.count(rows.name.nunique(), 'kernel')} with {rows.time_s.sum() / whole_s:.0%} of the kernels' time"
        )

    def largest(rows: pd.DataFrame) -> pd.Series:
        return rows.iloc[int(rows.time_s.argmax())]

    if unseen.time_s.sum() > _NOTABLE * whole_s:
        yield Caveat(
            "counters_partial",
            f"There are no counters for {share(unseen)}, such as '{largest(unseen)['name']}'. A region's counters and "
            "joules per unit leave such kernels out. "
            + (
                "Trace with `nsys profile --cuda-graph-trace=node`."
                if largest(unseen).kind == "graph"
                else "Profile more of the program."
            ),
        )
    kinds: dict[Code, tuple[pd.DataFrame, str]] = {
        "counters_unlike": (timed[~timed.alike], "They did other work there, so their counters are left out"),
        "counters_timing": (timed[differs], "Their bounds are widened to allow for other work"),
    }
    for code, (rows, outcome) in kinds.items():
        if rows.time_s.sum() > _NOTABLE * whole_s:
            yield Caveat(
                code,
                f"Launches of {share(rows)} took another time in the counter pass: those of '{largest(rows)['name']}' "
                f"{largest(rows).ratio:.2g} times as long. {outcome}. Give both runs the same input, and profile "
                "typical launches with `tracemerge counters`, which leaves the clocks alone.",
            )
    if not len(timed):
        yield Caveat(
            "counters_untimed",
            f"The counter pass has no durations, so nothing shows that its launches did the same work. Add {DURATION} "
            "to its metrics.",
        )
