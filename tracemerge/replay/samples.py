"""Turn replays into the measured kernels from which a prior on kernels' power is learned."""

from collections.abc import Sequence

import pandas as pd

from tracemerge.attribute.activity import kernel_activity
from tracemerge.attribute.fit import parameters
from tracemerge.attribute.prior.features import features, trace_variants
from tracemerge.model.prior import GpuModel
from tracemerge.model.replay import EXTENTS, Replay
from tracemerge.model.timeline import Timeline
from tracemerge.replay.estimate.kernels import site_table
from tracemerge.replay.estimate.trials import clock_ratio

_WORST_LOAD_SD = 0.25  # a kernel that is known no better says nothing
_MOST_VARIANTS = 10_000  # of a trace


def gpu_model(replay: Replay) -> GpuModel | None:
    """Say under what conditions a replay was measured, unless it lacks its cap or its clock."""
    if not replay.power_limit_w or not replay.burst_clock_hz > 0:
        return None
    return GpuModel(replay.power_limit_w - replay.idle_w, replay.burst_clock_hz)


def measured_kernels(replay: Replay, gpu: GpuModel, trace: Timeline | None) -> pd.DataFrame:
    """Make a row for each kernel and launch shape that had a trial: its features, its `name`, `load` and `load_sd`.

    The load is at the clock of `gpu`. A `trace` of the same program adds its operators' counts and its GPU metrics.
    """
    sites = site_table(replay)
    sites = sites.assign(
        blocks=sites[EXTENTS[:3]].astype(float).prod(axis=1),
        threads=sites[EXTENTS[3:]].astype(float).prod(axis=1),
        shared_bytes=sites.static_shared_bytes + sites.dynamic_shared_bytes,
        energy_j=sites.power_w * sites.time_s,
        sd_j=sites.sd_w * sites.time_s,
    ).astype({"name": str, "symbol": str, "short_name": str})
    grouped = sites.groupby(["name", "shape"])
    described = grouped[["symbol", "short_name", "kind", "blocks", "threads", "registers", "shared_bytes", "bytes"]]
    variants = described.first().join(grouped[["launches", "time_s", "energy_j", "sd_j", "trials"]].sum()).reset_index()
    variants = variants[variants.trials > 0]
    if trace is not None:
        variants = _with_trace(variants, trace)
    factor = (clock_ratio(replay) * replay.burst_clock_hz / gpu.clock_hz) ** parameters.CLOCK_EXPONENT
    rows = features(variants).assign(
        name=variants.name,
        load=(variants.energy_j / variants.time_s / factor - replay.idle_w) / gpu.span_w,
        load_sd=variants.sd_j / variants.time_s / factor / gpu.span_w,
    )
    return rows[rows.load_sd < _WORST_LOAD_SD]


def _with_trace(variants: pd.DataFrame, trace: Timeline) -> pd.DataFrame:
    """Add what only a trace says of each variant. It is found by its mangled name, or else by its short one."""
    traced = trace_variants(trace, kernel_activity(trace), _MOST_VARIANTS)
    added = [name for name in traced if name not in variants]

    def keys(rows: pd.DataFrame, by_symbol: bool) -> pd.DataFrame:
        symbol = rows.symbol.astype(object).fillna("")
        return rows.assign(key=symbol.where((symbol != "") & by_symbol, rows.short_name.astype(str)))

    by_symbol = all((rows.symbol.astype(object).fillna("") != "").any() for rows in (variants, traced))
    known = keys(traced, by_symbol).drop_duplicates(["key", "shape"])[["key", "shape", *added]]
    return keys(variants, by_symbol).merge(known, "left", ["key", "shape"])


def pool_samples(replays: Sequence[pd.DataFrame], earlier: pd.DataFrame | None) -> pd.DataFrame:
    """Stack the measured kernels of replays, each with its `program`, after any `earlier` samples.

    Names are dropped, but for those of routines that several programs ran or that the earlier samples have.
    """
    first_run, first_kernel = (0, 0) if earlier is None else (earlier.run.max() + 1, earlier.kernel.max() + 1)
    rows = pd.concat([one.assign(run=first_run + number) for number, one in enumerate(replays)], ignore_index=True)
    rows["kernel"] = first_kernel + rows.groupby(["program", "name"]).ngroup()
    for column in ("routine", "stem"):
        is_shared = rows.groupby(column).program.transform("nunique") > 1
        if earlier is not None:
            is_shared |= rows[column].isin(earlier[column])
        # The digits keep such a name apart from any routine's, which has none.
        own = (first_kernel + rows.groupby(["program", column]).ngroup()).astype(str)
        rows[column] = rows[column].where(is_shared, own)
    rows = rows.drop(columns=["program", "name"])
    return rows if earlier is None else pd.concat([earlier, rows], ignore_index=True)
