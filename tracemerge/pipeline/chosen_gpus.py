"""Apply `--gpu`: keep only some of the GPUs, and bind the requests of a log to theirs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracemerge import text
from tracemerge.align.devices import measured_name
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import coded
from tracemerge.model.errors import TracemergeError
from tracemerge.model.gpu_lists import GpuName, parse_gpus, spell_gpus
from tracemerge.model.options import given_for, require_known
from tracemerge.model.outline import Outline
from tracemerge.model.timeline import Timeline


def hosts_with_gpus(hosts: dict[str | None, list[Outline]], gpus: Mapping[str, str]) -> dict[str | None, list[Outline]]:
    """Check the option against all hosts' files, and leave out the hosts that have none of the chosen GPUs."""
    logs = {capture.source for own in hosts.values() for capture in own if "requests" in capture.holds}
    if any(gpus) and not logs:
        raise TracemergeError("--gpu FILE=GPUS binds a log of requests, and no input is one. Leave out FILE=.")
    require_known("--gpu", gpus, logs)

    def has(host: str | None, name: GpuName) -> bool:
        return any(capture.sensors and name.positions(host, capture.devices) for capture in hosts[host])

    for words in gpus.values():
        names = parse_gpus(words)
        if unknown := [str(name) for name in names if not any(has(host, name) for host in hosts)] if names else [words]:
            measured = (
                device for own in hosts.values() for capture in own if capture.sensors for device in capture.devices
            )
            raise TracemergeError(
                f"--gpu names '{unknown[0]}', which is no measured GPU. Write numbers such as 0,1 or 0-3 or node2:0, "
                f"or UUIDs. The measured GPUs are: {text.listed(map(measured_name, measured)) or 'none'}."
            )
    names = parse_gpus(gpus.get("", ""))
    kept = {host: own for host, own in hosts.items() if not names or any(has(host, name) for name in names)}
    # Hardware counters are of the whole run, and only stand with some host.
    counters = [one for host in hosts.keys() - kept.keys() for one in hosts[host] if one.holds == {"counters"}]
    next(iter(kept.values()), []).extend(counters)
    return kept


def with_bound_requests(captures: Sequence[Capture], gpus: Mapping[str, str]) -> list[Capture]:
    """Bind all requests of each log that the option names, whatever the log itself says."""

    def bind(capture: Capture, words: str | None) -> Capture:
        if not words:
            return capture
        gpu = coded(np.zeros(len(capture.requests), np.int8), [spell_gpus(parse_gpus(words))])
        return replace(capture, requests=capture.requests.assign(gpu=gpu))

    return [bind(capture, given_for(capture.source, gpus)) for capture in captures]


def only_chosen_gpus(timeline: Timeline, gpus: Mapping[str, str]) -> Timeline:
    """Drop the other GPUs' sensors and work. A sensor that covers several GPUs keeps them all."""
    if not (words := gpus.get("")):
        return timeline
    chosen = {at for name in parse_gpus(words) for at in name.positions(timeline.host, timeline.devices)}
    of_gpus = [sensor for sensor in timeline.sensors if sensor.kind == "gpu" and sensor.devices]
    chosen.update(*(sensor.devices for sensor in of_gpus if chosen.intersection(sensor.devices)))
    dropped = {sensor.id for sensor in of_gpus if not chosen.intersection(sensor.devices)}
    work, windows, gpu_metrics = (
        rows[rows.device.isin(chosen)].reset_index(drop=True)
        for rows in (timeline.work, timeline.windows, timeline.gpu_metrics)
    )
    if len(timeline.work) and not len(work):
        traced = text.listed(measured_name(timeline.devices[at]) for at in timeline.work.device.unique())
        raise TracemergeError(f"--gpu {words} leaves out all traced work, which ran on {traced}. Name those GPUs too.")
    return replace(
        timeline,
        sensors=tuple(sensor for sensor in timeline.sensors if sensor.id not in dropped),
        readings=timeline.readings[~timeline.readings.sensor.isin(dropped)].reset_index(drop=True),
        work=work,
        windows=windows,
        gpu_metrics=gpu_metrics,
    )
