"""Turn one host's captures, each with its own clock and its own numbers for GPUs, into one `Timeline`.

hosts             says which host each capture belongs to. The steps below then see one host's.
clocks/           puts all captures on one clock.
devices           lists the measured GPUs, and those of them that each traced device may be.
device_matching   chooses among those.
correlation       scores how well power follows work, where the files leave a clock or a GPU open.
sensors           joins the readings of a sensor that several files hold.
unfolding         reads a long recording's single readings, where a trace needs them.
processes         joins what the files say of processes.
owners            tells the program's GPUs and processes from those of others.
regions           nests the ranges into the tree of regions.
launches          links each piece of work to the call that launched it, and so to its region.
modules           links it to a module of a PyTorch or JAX model.
names             shortens the names of kernels and ranges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import hypot
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align import launches, names, processes, regions
from tracemerge.align.clocks import resolve_clocks
from tracemerge.align.clocks.evidence import Hardware
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.clocks.stated import stated_clocks
from tracemerge.align.device_matching import match_devices
from tracemerge.align.devices import inventory_of, traced_devices
from tracemerge.align.hosts import is_timeless, join_request_logs
from tracemerge.align.modules import find_modules
from tracemerge.align.owners import find_owners
from tracemerge.align.sensors import join_gpu_metrics, join_sensors
from tracemerge.align.unfolding import with_traced_readings
from tracemerge.model.capture import Capture, Span
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import concat, distinct, with_columns
from tracemerge.model.hardware import MatchDoubt, Sensor
from tracemerge.model.options import AlignOptions
from tracemerge.model.timeline import Input, Timeline


def align(host: str | None, captures: Sequence[Capture], options: AlignOptions, trust_delay: bool = True) -> Timeline:
    """Put one host's captures on one clock and one list of devices, and link each piece of work to its region.

    A small offset between power and work may be a clock's or the sensor's own delay. With `trust_delay`, the delay is
    taken to be as assumed, so the clock is blamed. Calibration, which is to measure that delay, turns it off.
    """
    # Clocks and devices. Placing a clock needs to know roughly which sensors cover the work, and choosing among those
    # needs the clock.
    timeless = [capture for capture in captures if is_timeless(capture)]
    placements = stated_clocks([capture for capture in captures if not is_timeless(capture)], options)
    inventory = inventory_of(_captures(placements))
    traced = traced_devices(_captures(placements), inventory, options.device_map)
    placements = resolve_clocks(placements, Hardware(inventory, traced), trust_delay)
    matched = match_devices(_captures(placements), inventory, traced)
    power = join_sensors(matched.captures, inventory, _traced_span(placements))
    owners = find_owners(_captures(placements), inventory, power.sensors, chosen="" in options.gpus)

    # One table each of work, calls and ranges.
    uncertainty_ns = max((placement.uncertainty_ns for placement in placements), default=0)
    captures = regions.drop_duplicate_ranges(matched.captures, uncertainty_ns)
    captures = [*processes.with_distinct_pids(captures), *timeless]
    work, calls = launches.link_to_calls(captures)
    ranges = launches.with_kokkos_labels(concat([capture.ranges for capture in captures]), traced=len(work) > 0)
    ranges = launches.with_nvtx_arguments(ranges).assign(folded=names.fold(ranges.name, options.renames, options.keep))
    threads = {key: name for capture in captures for key, name in capture.threads.items()}

    # Where each piece of work comes from.
    source = text.listed((capture.source for capture in captures if len(capture.ranges)), 3)  # for errors
    tree = regions.build_tree(ranges, calls, threads, source)
    work, origin_warnings = launches.with_origins(work, calls, ranges, tree)
    if any(device.summed_ns for device in matched.devices):  # sums have no launches, and a note that says so
        origin_warnings = ()
    modules = find_modules(work, ranges, calls, source)
    work = with_columns(work, module=modules.of_work, backward=modules.backward)
    lost_paths, lost_warnings = launches.find_lost_launches(work, calls, tree, host)

    timeline = Timeline(
        host=host,
        devices=matched.devices,
        sensors=tuple(
            _with_doubt(one, matched.doubts, [placements[n] for n in power.origins[one.id]]) for one in owners.sensors
        ),
        processes=processes.join_processes(captures),
        threads=threads,
        work=work,
        ranges=ranges.assign(parent=tree.parent, path=tree.path),
        calls=calls,
        readings=power.readings,
        folds=power.folds,
        requests=join_request_logs(captures),
        launch_shapes=launches.with_labelled_shapes(concat([capture.launch_shapes for capture in captures]), work),
        gpu_metrics=join_gpu_metrics(captures),
        paths=tree.paths,
        modules=modules.tree,
        windows=_traced_windows(captures),
        inputs=(
            *(placement.input for placement in placements),
            *(Input(capture.source, capture.format, capture.host, method="untimed") for capture in timeless),
        ),
        clock_uncertainty_ns={sensor: _uncertainty_ns(placements, files) for sensor, files in power.origins.items()},
        delay_ns={sensor: placements[files[0]].delay_ns for sensor, files in power.origins.items() if files},
        about=_join_about(captures),
        neighbours=owners.neighbours,
        lost_paths=lost_paths,
        replays=tuple(capture.replay for capture in timeless if capture.replay),
        warnings=(
            *(caveat for capture in captures for caveat in capture.warnings),
            *dict.fromkeys(caveat for placement in placements for caveat in placement.warnings),
            *matched.warnings,
            *power.warnings,
            *owners.warnings,
            *tree.warnings,
            *origin_warnings,
            *lost_warnings,
            *modules.warnings,
            *regions.task_warnings(ranges, tree.parent, work["range"].to_numpy()),
        ),
    )
    return with_traced_readings(timeline)


def _captures(placements: Sequence[Placement]) -> list[Capture]:
    return [placement.capture for placement in placements]


def _with_doubt(sensor: Sensor, by_device: Mapping[int, MatchDoubt], origins: Sequence[Placement]) -> Sensor:
    doubt = next((by_device[device] for device in sensor.devices if device in by_device), MatchDoubt())
    rival, mistimed = max(doubt.untraced_rival, sensor.doubt.untraced_rival), any(one.mistimed for one in origins)
    return replace(sensor, doubt=replace(doubt, untraced_rival=rival, mistimed=mistimed))


def _traced_span(placements: Sequence[Placement]) -> Span | None:
    """Return the traced time. A power file's own ranges count only where there is no other trace."""
    traces = [placement for placement in placements if not placement.is_power_only]
    spans = [one.active for one in traces if one.active] or [one.active for one in placements if one.active]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None


def _uncertainty_ns(placements: Sequence[Placement], power_files: Sequence[int]) -> int:
    """Return the standard deviation of a sensor's clock against the traces'. Within one file there is none."""
    pairs = [
        hypot(placements[power_file].uncertainty_ns, trace.uncertainty_ns)
        for power_file in power_files
        for trace_file, trace in enumerate(placements)
        if trace.active and trace_file != power_file
    ]
    return round(max(pairs, default=0))


def _traced_windows(captures: Sequence[Capture]) -> pd.DataFrame:
    rows = [
        (device, *span)
        for capture in captures
        if len(capture.work) and (span := capture.traced_span)
        for device in distinct(capture.work.device)
    ]
    return pd.DataFrame(rows, columns=["device", "start_ns", "end_ns"], dtype="int64")


def _join_about(captures: Sequence[Capture]) -> dict[str, Any]:
    """Join the files' `about`. The first value stands, but for an exit code of 0. Overlapping runs count once."""
    about: dict[str, Any] = {}
    for capture in captures:
        for key, value in capture.about.items():
            known = about.get(key)
            if isinstance(known, Mapping) and isinstance(value, Mapping):
                about[key] = {**value, **known}
            elif known is None or known == [] or (key == "exit_code" and value and not known):
                about[key] = value
    about.pop("chosen", None)  # it only says how to read that recording
    if runs := [run for capture in captures for run in capture.about.get("runs") or ()]:
        starts, ends = np.array(runs, np.int64).T
        about["runs"] = np.column_stack(union(starts, ends)).tolist()
    return about
