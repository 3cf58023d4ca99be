"""Assign each sensor's energy to items: to device work where a trace shows it, and else to spans of host time."""

import numpy as np
import pandas as pd

from tracemerge.attribute.activity import kernel_activity
from tracemerge.attribute.assign import device_work, kernel_sums, spans
from tracemerge.attribute.assign.channels import channels_of
from tracemerge.attribute.assign.energy import HOST_KINDS, HostEnergy
from tracemerge.attribute.families import families
from tracemerge.model.columns.tables import coded, codes_of, group_ids, take, totals_by, with_columns
from tracemerge.model.timeline import Timeline


def assign_energy(timeline: Timeline, refit: device_work.Refit | None = None) -> HostEnergy:
    """Assign the primary sensors' energy to items, and that of CPU, memory and node sensors to spans."""
    work, ranges = timeline.work, timeline.ranges
    channels = [kernel_sums.with_window_of_a_bin(timeline, channel) for channel in channels_of(timeline)]
    primary = [channel for channel in channels if channel.primary]
    others = {kind: [c for c in channels if c.counted and c.sensor.kind == kind] for kind in HOST_KINDS}
    segments = spans.innermost(ranges if any(others.values()) or not len(work) else ranges.iloc[:0])
    by_kind = {kind: spans.assign(timeline, group, segments) for kind, group in others.items() if group}
    segment_path, sharing = ranges.path.to_numpy()[segments.range], device_work.sharing(work)
    activity = kernel_activity(timeline)
    if len(work):
        basis, by_item = "launches", device_work.assign(timeline, primary, sharing, activity, refit)
        items = with_columns(work, sharing=sharing, inputs=take(codes_of(ranges.inputs), work.operator.to_numpy()))
        keys = ["name", "short_name", "kind", "label", "path", "pid", "device", "sharing"]
        keys += ["module", "backward", "inputs"]
    else:
        kind = primary[0].sensor.kind if primary else "gpu"
        basis = "spans" if len(segments.range) else "none"
        by_item = by_kind[kind] if kind in by_kind else spans.assign(timeline, primary, segments)
        items = ranges.iloc[segments.range].assign(range=segments.range, start_ns=segments.start_ns)
        keys = ["folded", "role", "path", "pid"]
    columns = (items[key] for key in keys)
    bundle, first = group_ids(*(codes_of(c) if c.dtype == "category" else c.to_numpy() for c in columns))
    calls = totals_by(bundle, len(first), work.calls.to_numpy() if timeline.is_summed else None)
    bundles = items.iloc[first].reset_index(drop=True).assign(calls=calls.astype(np.int64))
    if len(work):
        operator = coded(take(codes_of(ranges.folded), bundles.operator.to_numpy()), ranges.folded.cat.categories)
        bundles = bundles.assign(operator_name=operator, family=families(bundles, pd.Series(operator)))
    return HostEnergy(
        basis=basis,
        channels=channels,
        by_item=by_item,
        by_bundle=by_item.sum_bundles(bundle, len(first)),
        bundles=bundles,
        bundle=bundle,
        sharing=sharing,
        by_kind=by_kind,
        segment_path=segment_path,
        range=items["range"].to_numpy(),
        path=items.path.to_numpy(),
        pid=items.pid.to_numpy(),
        start_ns=items.start_ns.to_numpy(),
        activity=activity,
    )
