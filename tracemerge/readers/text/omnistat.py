"""Omnistat's and dcgm-exporter's telemetry: from a cluster's series to one capture for each host."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import NONE, RANGES, READINGS, concat, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor, SensorKind, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.readers.readings import ENERGY_SIGNALS, LogSeries, readings_table, sound_readings
from tracemerge.readers.source import HEAD_BYTES, Source
from tracemerge.readers.text import prometheus
from tracemerge.readers.text.cells import SECOND
from tracemerge.readers.text.kernel_sums import kernel_sums
from tracemerge.readers.text.prometheus import EXPORTED, JOBS, MARKERS, MEASURED, MODELS, Metric
from tracemerge.readers.text.rows import find_header, key
from tracemerge.readers.text.table import read_table

_MOST_LABELS = 8
_MOST_HEADER_BYTES = 1 << 25
_NODE, _ACCELERATORS = "node", "accelerators"
Parts = Mapping[tuple[str, int], Mapping[str, Metric]]  # by part and number, then by signal


def recognises(source: Source) -> bool:
    """Say whether a file is the database's JSON, or a CSV export."""
    return _is_json(source) or find_header(source, _fits) is not None


def _is_json(source: Source) -> bool:
    return bool(re.match(rb'\W*\{\s*"', source.head))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each host in the file."""
    if _is_json(source):
        return _captures(source.name, *prometheus.read_json(source), options.job)
    return _captures(source.name, *_read_csv(source), job=None)  # an export holds one job, and does not name it


def read_server(url: str, job: str | None) -> list[Capture]:
    """Read a job from a running database, and return one capture for each of its hosts."""
    server = prometheus.Server(url)
    metrics = prometheus.read_job(server, job)
    return _captures(server.name, metrics, list(dict.fromkeys(server.caveats)), job)


def _fits(keys: Sequence[str]) -> bool:
    return "metric" in keys and not EXPORTED.isdisjoint(keys)


def _read_csv(source: Source) -> tuple[list[Metric], list[Caveat]]:
    """Read `omnistat-query --export`: a column for each series, under a row of metrics and a row for each label."""
    with source.path.open("rb") as file:  # with hundreds of nodes, the first row alone outgrows the usual head
        head = file.read(HEAD_BYTES) + file.readline(_MOST_HEADER_BYTES)
    rows = read_table(source, find_header(replace(source, head=head), _fits), units_row=False).with_values_in()
    above = [key(cell) for cell in rows.where(slice(_MOST_LABELS)).text("metric")]
    if "timestamp" not in above or "instance" not in above:
        raise TracemergeError(
            f"{source.name} lacks the rows 'instance' and 'timestamp' below its row of metrics. "
            "Export it again with `omnistat-query --export`."
        )
    labels = {label: rows.row(number) for number, label in enumerate(above[: above.index("timestamp")])}
    firsts = rows.text("metric")
    is_header = firsts.isin(
        [cell for cell in firsts.categories if cell[:1].isalpha() and key(cell) in [*labels, "timestamp"]]
    )
    _require_same_labels(source, [rows.row(n) for n in np.flatnonzero(is_header).tolist()], len(labels) + 1)
    rows = rows.where(~is_header).with_values_in("metric")
    ns = rows.times("metric").ns  # zoneless, but UTC
    metrics = []
    for position, name in enumerate(rows.header.keys):
        if name in EXPORTED:
            own = {label: re.sub(r"^(\d+)\.0+$", r"\1", cells[position]) for label, cells in labels.items()}
            metrics.append(Metric(name, own, ns, rows.numbers(position)))
    # An empty cell is a moment at which that host had no sample.
    metrics = [metric.where(~np.isnan(metric.values)) for metric in metrics]
    return metrics, [*rows.warnings, *prometheus.note_grid(source.name, ns)]


def _require_same_labels(source: Source, found: list[list[str]], count: int) -> None:
    if any(row not in found[:count] for row in found):
        raise TracemergeError(f"{source.name} joins exports of different hosts or cards. Give each as its own file.")


def _captures(source: str, pieces: Sequence[Metric], caveats: Sequence[Caveat], job: str | None) -> list[Capture]:
    hosts = prometheus.split_by_host(prometheus.join_pieces(pieces))
    jobs = sorted({m.labels.get("jobid", "") for ms in hosts.values() for m in ms if m.name in (JOBS, MARKERS)} - {""})
    listed = text.listed(jobs, 10)
    if job is None and len(jobs) > 1:
        raise TracemergeError(f"{source} holds the jobs {listed}. Choose one with --job.")
    if job is not None and jobs and job not in jobs:
        raise TracemergeError(f"{source} does not hold job {job}, but {listed}. Check --job.")
    notes = list(caveats)
    if job is not None and any(metric.name == JOBS for metric in pieces):
        hosts = {host: kept for host, metrics in hosts.items() if (kept := _during(job, metrics))}
    elif job is not None:
        raise TracemergeError(
            f"{source} does not say when job {job} ran, or on which hosts. Export {JOBS} too, or leave out --job to "
            "read all of it."
        )
    about = {"job": job or jobs[0]} if job or jobs else {}
    found = [
        replace(_capture(source, metrics), host=host or None, about=about) for host, metrics in sorted(hosts.items())
    ]
    if not any(len(capture.readings) or len(capture.ranges) or len(capture.work) for capture in found):
        raise TracemergeError(
            f"{source} holds none of Omnistat's power, energy, kernels or annotations, nor dcgm-exporter's. Check the "
            f"job and the time range, and ask for {next(iter(MEASURED))} or DCGM_FI_DEV_POWER_USAGE."
        )
    notes += _warn_of_partial_annotations(source, {capture.host or "": capture for capture in found})
    if len(marked := [capture.ranges for capture in found if len(capture.ranges)]) == 1:
        found = [replace(capture, ranges=marked[0]) for capture in found]
    return [replace(found[0], warnings=(*notes, *found[0].warnings)), *found[1:]]


def _during(job: str, metrics: Sequence[Metric]) -> list[Metric]:
    """Keep one host's samples from the job's first to its last. A host that took no part keeps none."""
    times = [metric.ns for metric in metrics if metric.name == JOBS and metric.labels.get("jobid") == job]
    if not times:
        return []
    first, last = np.concatenate(times).min(), np.concatenate(times).max()
    kept = [m.where((m.ns >= first) & (m.ns <= last)) for m in metrics if m.labels.get("jobid", job) == job]
    return [metric for metric in kept if len(metric.ns)]


def _capture(source: str, metrics: Sequence[Metric]) -> Capture:
    capture = _with_kernels(_hardware(source, metrics), metrics)
    ranges, caveats = _regions(source, [metric for metric in metrics if metric.name == MARKERS])
    return replace(capture, ranges=ranges, warnings=(*capture.warnings, *caveats))


def _with_kernels(capture: Capture, metrics: Sequence[Metric]) -> Capture:
    """Add the sums of kernel times. Their cards are numbered as those of the power are."""
    work, bin_ns, caveats = kernel_sums(capture.source, metrics)
    if not len(work):
        return capture
    cards, measured = set(work.device.tolist()), {device.hip_index for device in capture.devices}
    devices = [
        *capture.devices,
        *(Device(index=card, hip_index=card, vendor="amd") for card in sorted(cards - measured)),
    ]
    positions = {device.hip_index: position for position, device in enumerate(devices)}
    return replace(
        capture,
        devices=tuple(replace(one, summed_ns=bin_ns) if one.hip_index in cards else one for one in devices),
        work=work.assign(device=work.device.map(positions).astype(work.device.dtype)),
        warnings=(*capture.warnings, *caveats),
    )


def _warn_of_partial_annotations(source: str, found: Mapping[str, Capture]) -> list[Caveat]:
    marked = [host for host, capture in found.items() if len(capture.ranges)]
    if not 0 < len(marked) < len(found):
        return []
    message = (
        f"{source}: only {len(marked)} of {len(found)} hosts ({text.listed(marked, 3)}) have annotations, so regions "
        "leave out the other hosts' energy. Run omnistat-annotate on every node, with srun."
    )
    if len(marked) == 1:
        message = (
            f"{source}: only {marked[0]} has annotations, as when the batch script sets them, so they were applied to "
            f"all {len(found)} hosts. For regions of each host's own, run omnistat-annotate with srun."
        )
    return [Caveat("partly_annotated", message)]


def _regions(source: str, markers: Sequence[Metric]) -> tuple[pd.DataFrame, list[Caveat]]:
    """Turn one host's annotations into ranges."""
    steps = np.concatenate([np.zeros(0, np.int64), *(np.diff(marker.ns) for marker in markers)])
    period = int(np.median(steps)) if len(steps) else SECOND
    found = [rows for marker in markers if len(rows := _openings(marker, period))]
    if not found:
        return table(RANGES), []
    rows = pd.concat(found).sort_values("start", kind="stable")
    start, end = rows.start.to_numpy(), rows.end.to_numpy().copy()
    end[:-1] = np.minimum(end[:-1], start[1:])  # a host has one marker at a time
    message = (
        f"{source}: annotations are sampled every {text.seconds(period / 1e9)}, so each region's ends are uncertain by "
        "half of that, which widens its bounds, and shorter regions may be missing. Sample faster for short regions."
    )
    edge_sd_s = period / 1e9 / np.sqrt(12)
    ranges = table(RANGES, start_ns=start, end_ns=end, name=rows["name"], pid=NONE, tid=NONE, edge_sd_s=edge_sd_s)
    return ranges, [Caveat("sampled_regions", message)]


def _openings(marker: Metric, period: int) -> pd.DataFrame:
    """Find each time that a marker was open. Its value is its start in whole seconds, and 0 once it ends.

    Each end is put in the middle of the time in which it must lie.
    """
    marker = marker.where(np.isfinite(marker.values))
    changes = np.flatnonzero(np.diff(marker.values, prepend=-1))
    opens = marker.values[changes] > 0
    first, stop = changes[opens], np.append(changes[1:], len(marker.ns))[opens]
    seen, last = marker.ns[first], marker.ns[stop - 1]
    stated = np.minimum(marker.values[first], seen // SECOND).astype(np.int64) * SECOND
    latest = np.minimum(stated + SECOND, seen)
    earliest = np.where(seen - period < latest, np.maximum(stated, seen - period), stated)
    after = np.minimum(marker.ns[np.minimum(stop, len(marker.ns) - 1)] - last, period)
    columns = {"start": earliest + (latest - earliest) // 2, "end": last + after // 2}
    return pd.DataFrame(columns).assign(name=marker.labels.get("marker", "annotation"))


def _hardware(source: str, metrics: Sequence[Metric]) -> Capture:
    """Make a capture of one host's devices, sensors and readings."""
    parts = _parts(source, metrics)
    models = {metric.labels.get("card"): metric.labels for metric in metrics if metric.name == MODELS}
    cards = sorted(number for part, number in parts if part == "card")
    facts = [models.get(str(card), {}) for card in cards]
    # Omnistat numbers cards as HIP does. Only against a file with no such number is that taken for amd-smi's.
    devices = [
        Device(index=card, hip_index=card, name=known.get("type"), vendor="amd", driver=known.get("driver_ver"))
        for card, known in zip(cards, facts, strict=True)
    ]
    second_dies = _second_dies(parts, devices)
    sensors, found = [], []
    for (part, number), signals in sorted(parts.items()):
        name = {"card": f"GPU {number}", "gpu": f"GPU {number}", "accel": f"accel {number}"}.get(part, part)
        silent = part == "card" and number in second_dies
        found += [
            LogSeries(name, signal, metric.ns, metric.values * MEASURED[metric.name][2])
            for signal, metric in signals.items()
            if not (silent and signal in ENERGY_SIGNALS)
        ]
        if silent or signals.keys().isdisjoint(ENERGY_SIGNALS):
            continue
        if part == "card":
            covered = tuple(cards.index(n) for n in (number, number + 1) if n == number or n in second_dies)
            sensors.append(Sensor(name, devices=covered, inside=_NODE if (_NODE, 0) in parts else None))
        elif part == "gpu":
            sensors.append(Sensor(name, devices=(len(devices),)))
            devices.append(_nvidia(number, next(iter(signals.values())).labels))
        elif part == "accel":
            sensors.append(Sensor(name, inside=_ACCELERATORS, external=True))
        else:
            sensors.append(Sensor(name, cast(SensorKind, part), inside=None if part == _NODE else _NODE, external=True))
    form = "dcgm-exporter" if parts and all(part == "gpu" for part, _ in parts) else "omnistat"
    measured, caveats = readings_table(source, found), list[Caveat]()
    if accels := [sensor.id for sensor in sensors if sensor.inside == _ACCELERATORS]:
        measured = sound_readings(measured, sensors, source, caveats)  # counters must be mended before they are summed
        # Cray's numbers need not be ROCm's. One sensor over all GPUs needs no mapping, and is never added to theirs.
        sensors.insert(0, Sensor(_ACCELERATORS, inside=_NODE, external=True))
        measured = concat([measured, _total(measured, accels)])
    return Capture(
        source, form, devices=tuple(devices), sensors=tuple(sensors), readings=measured, warnings=tuple(caveats)
    )


def _nvidia(index: int, labels: Mapping[str, str]) -> Device:
    uuid, bus = canonical_uuid(labels.get("UUID")), canonical_bus(labels.get("pci_bus_id"))
    return Device(uuid, bus, index, name=labels.get("modelName"), vendor="nvidia")


def _parts(source: str, metrics: Sequence[Metric]) -> Parts:
    """Group the series by part and signal. Those that differ only in other labels, as after a restart, are one.

    So are those of a GPU's MIG instances, each of which has the whole card's power.
    """
    pieces: dict[tuple[str, int], dict[str, list[Metric]]] = defaultdict(lambda: defaultdict(list))
    for metric in metrics:
        if metric.name in MEASURED:
            part, signal, _ = MEASURED[metric.name]
            number = metric.labels.get(part, metric.labels.get("card", "")) if part in ("card", "gpu", "accel") else "0"
            if not number.isdecimal():
                raise TracemergeError(
                    f"{source}: a series of {metric.name} has no number in its label '{part}'. "
                    "Export it as it is stored, without summing."
                )
            pieces[part, int(number)][signal].append(metric)
    return {
        part: {
            signal: prometheus.stack(group[:1] if signal == "temperature" and part[0] == "card" else group)
            for signal, group in signals.items()
        }
        for part, signals in pieces.items()
    }


def _second_dies(parts: Parts, devices: Sequence[Device]) -> set[int]:
    """Find the odd cards of MI250s, which report 0 while the even card reports the power of both."""
    draws = {
        number: bool((signals["power"].values > 0).any())
        for (part, number), signals in parts.items()
        if part == "card" and "power" in signals
    }
    odd = {card for device in devices if (card := device.index or 0) % 2 and ("card", card - 1) in parts}
    named = all("MI250" in (device.name or "") for device in devices)
    silent = all(draws.get(card) is False and draws.get(card - 1) for card in odd)
    return odd if silent or (named and not any(draws.get(card) for card in odd)) else set()


def _total(measured: pd.DataFrame, sensors: Sequence[str]) -> pd.DataFrame:
    """Return the sum at each moment at which every one of them was read."""
    rows = measured[measured.sensor.isin(sensors)]
    sums = rows.groupby(["signal", "time_ns"], observed=True).value.agg(["sum", "count"]).reset_index()
    sums = sums[sums["count"] == len(sensors)]
    return table(READINGS, time_ns=sums.time_ns, sensor=_ACCELERATORS, signal=sums.signal, value=sums["sum"])
