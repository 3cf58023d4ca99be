"""One clock for all inputs; which sensor covers which device; which range launched which work."""

from collections.abc import Sequence
from math import hypot

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align import (
    clocks,
    device_matching,
    devices,
    hosts,
    launches,
    modules,
    names,
    processes,
    regions,
    sensors,
)
from tracemerge.align.hosts import by_host, is_timeless
from tracemerge.align.launches import lost_launches
from tracemerge.align.processes import neighbours
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import by_start, coded, codes_of, compact, concat, distinct, take, with_columns
from tracemerge.model.options import AlignOptions
from tracemerge.model.timeline import Input, Timeline

__all__ = ["align", "by_host"]


def align(host: str | None, captures: Sequence[Capture], options: AlignOptions, trust_delay: bool = True) -> Timeline:
    """Put one host's captures on one clock and one list of devices, and link each piece of work to its region.

    Without `trust_delay`, as when that delay is to be measured, a small offset of the power is not taken for a skew.
    """
    timeless = [capture for capture in captures if is_timeless(capture)]
    placed = clocks.stated_clocks([capture for capture in captures if not is_timeless(capture)], options)
    captures = [placement.capture for placement in placed]
    inventory = devices.inventory_of(captures)
    traced = devices.traced_devices(captures, inventory, options.device_map)
    placed = clocks.resolve_clocks(placed, inventory, traced, trust_delay)
    matched = device_matching.match([placement.capture for placement in placed], inventory, traced)
    power = sensors.join(matched.captures, inventory, _traced(placed))
    uncertainty_ns = max((placement.uncertainty_ns for placement in placed), default=0)
    captures = [*processes.distinct_pids(regions.single_ranges(matched.captures, uncertainty_ns)), *timeless]

    first_calls = np.cumsum([0, *(len(capture.calls) for capture in captures)])
    work = concat([launches.linked(c.work, c.calls, first) for c, first in zip(captures, first_calls, strict=False)])
    work = by_start(work)
    calls = concat([with_columns(c.calls, correlation=None, tid=compact(c.calls.tid.to_numpy())) for c in captures])
    threads = {key: name for capture in captures for key, name in capture.threads.items()}

    ranges = launches.labelled(concat([capture.ranges for capture in captures]), traced=bool(len(work)))
    ranges = launches.with_nvtx_arguments(ranges).assign(
        folded=names.folded(ranges.name, options.renames, options.keep)
    )
    source = text.listed((c.source for c in captures if len(c.ranges)), 3)
    tree = regions.build_tree(ranges, calls, threads, source)
    region, label = launches.origins(work, calls, tree)
    region, by_time = launches.by_time(work, tree, region)
    work = with_columns(
        work,
        short_name=names.short(work.name),
        range=region,
        path=take(tree.path.astype(np.int32), region),
        label=coded(take(codes_of(ranges.folded), label), ranges.folded.cat.categories),
        operator=launches.calls_of(ranges, region, label),
    )
    model = modules.of_work(work, ranges, calls, source)
    work = with_columns(work, module=model.of_work, backward=model.backward)
    work = launches.renamed(work, ranges, label)
    lost, missing = lost_launches(work, calls, host)
    lost_in = launches.origins(pd.DataFrame({"launch": lost}), calls, tree)[0] if len(lost) else lost
    return Timeline(
        host=host,
        devices=matched.devices,
        sensors=power.sensors,
        processes=processes.processes_of(captures),
        threads=threads,
        work=work,
        ranges=ranges.assign(parent=tree.parent, path=tree.path),
        calls=calls,
        readings=power.readings,
        requests=hosts.joined(captures),
        launch_shapes=concat([c.launch_shapes for c in captures]).drop_duplicates(["name", "shape"], ignore_index=True),
        gpu_metrics=sensors.join_gpu_metrics(captures),
        paths=tree.paths,
        modules=model.tree,
        windows=_windows(captures),
        inputs=(
            *(placement.input for placement in placed),
            *(Input(c.source, c.format, c.host, method="untimed") for c in timeless),
        ),
        clock_uncertainty_ns={sensor: _uncertainty_ns(placed, origins) for sensor, origins in power.origins.items()},
        about=processes.about_of(captures),
        warnings=(
            *(caveat for capture in captures for caveat in capture.warnings),
            *dict.fromkeys(caveat for placement in placed for caveat in placement.warnings),
            *matched.warnings,
            *power.warnings,
            *tree.warnings,
            *by_time,
            *missing,
            *regions.doubts(ranges, tree.parent, region),
        ),
        delay_ns={sensor: placed[origins[0]].delay_ns for sensor, origins in power.origins.items() if origins},
        neighbours=neighbours([placement.capture for placement in placed]),
        lost_paths=take(tree.path.astype(np.int32), lost_in),
        replays=tuple(names.with_short_names(capture.replay) for capture in timeless if capture.replay),
    )


def _traced(placed: Sequence[clocks.Placement]) -> tuple[int, int] | None:
    """Return the traced time. A power file's own ranges count only where there is no other trace."""
    traces = [one for one in placed if len(one.capture.work) or not one.measured]
    spans = [one.active for one in traces if one.active] or [one.active for one in placed if one.active]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None


def _uncertainty_ns(placed: Sequence[clocks.Placement], origins: Sequence[int]) -> int:
    """Return the standard deviation of a sensor's clock against the traces'. Within one file there is none."""
    apart = [
        hypot(placed[origin].uncertainty_ns, trace.uncertainty_ns)
        for origin in origins
        for at, trace in enumerate(placed)
        if trace.active and at != origin
    ]
    return round(max(apart, default=0))


def _windows(captures: Sequence[Capture]) -> pd.DataFrame:
    rows = [
        (device, *span)
        for capture in captures
        if len(capture.work) and (span := capture.traced_span)
        for device in distinct(capture.work.device)
    ]
    return pd.DataFrame(rows, columns=["device", "start_ns", "end_ns"], dtype="int64")
