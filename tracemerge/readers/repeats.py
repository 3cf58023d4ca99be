"""Count a run once if it was copied or is there in two formats, and tell apart hosts that no file names."""

import hashlib
import re
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath

from tracemerge.model.capture import Capture, Clock, overlap_ns
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Sensor
from tracemerge.model.outline import Outline, Traits
from tracemerge.readers.readings import ENERGY_SIGNALS

_SAME_BOOT_NS = 20_000_000  # the wall clock and the boot clock are slewed alike, so only a step moves their difference
_NEAR_BOOT_NS = 10**9  # allows for a small step of the wall clock between two recordings
_COPIED = 0.99  # the least share of their readings that two copies of a growing log have in common
_NODE_IN_PATH = re.compile(r"(?i)(?<![a-z])(?:node|nid|host|server|worker)[-_]?\d+")


def outline_of(capture: Capture) -> Outline:
    """Reduce a capture to what is needed to give it to a host."""
    holds = {name for name in ("work", "ranges", "readings", "counters", "requests") if len(getattr(capture, name))}
    return Outline(
        capture.source,
        capture.format,
        frozenset({"replay"} if capture.replay else holds),
        host=capture.host,
        clock=one_pair_per_boot(capture.clock),
        devices=capture.devices,
        sensors=tuple(Sensor(sensor.id) for sensor in capture.sensors),
        traced_span=capture.traced_span,
        measured_span=capture.measured_span,
        traits=_traits(capture),
    )


def one_pair_per_boot(clock: Clock) -> Clock:
    """Thin a clock's pairs to one for each time of boot, to the millisecond. A day's recording has thousands."""
    pairs = {(p["realtime"] - p["boottime"]) // 10**6: p for p in reversed(clock.pairs) if "boottime" in p}
    return Clock(clock.kind, tuple(sorted(pairs.values(), key=lambda pair: pair["realtime"])))


def name_hosts(outlines: Sequence[Outline]) -> list[Outline]:
    """Name the hosts of files that name none, as far as their clocks or their paths tell them apart.

    Without this, every node's `GPU 0` would pass for one sensor.
    """
    outlines = _hosts_by_boot(_split_namesakes(outlines))
    nodes = [None if one.host else _node_in_path(one.source) for one in outlines]
    measured = {node for node, one in zip(nodes, outlines, strict=True) if node and one.sensors}
    if len(measured) < 2 or len({one.host for one in outlines} - {None}) > 1:  # alignment finds named hosts in paths
        return outlines
    return [replace(one, host=node) if node in measured else one for node, one in zip(nodes, outlines, strict=True)]


def _split_namesakes(outlines: Sequence[Outline]) -> list[Outline]:
    """Number the hosts that share a name, such as `localhost`. Other GPUs and another time of boot show them apart."""
    machines: dict[str, list[Outline]] = {}  # by name: the first recording of each
    names: dict[int, str] = {}
    for position, one in enumerate(outlines):
        if one.host and _boot_times(one) and any(device.uuid for device in one.devices):
            known = machines.setdefault(one.host, [])
            number = next((at for at, other in enumerate(known) if _may_be_one_machine(one, other)), len(known))
            if number == len(known):
                known.append(one)
            names[position] = f"{one.host}-{number + 1}" if number else one.host
    # A shared name says nothing of the other files that bear it, so those are placed as if they named no host.
    shared = {name for name, known in machines.items() if len(known) > 1}
    return [replace(one, host=names.get(at)) if one.host in shared else one for at, one in enumerate(outlines)]


def _may_be_one_machine(one: Outline, other: Outline) -> bool:
    same_gpu = {device.uuid for device in one.devices} & {device.uuid for device in other.devices} - {None}
    return bool(same_gpu) or any(abs(a - b) < _NEAR_BOOT_NS for a in _boot_times(one) for b in _boot_times(other))


def _node_in_path(source: str) -> str | None:
    return next(reversed(_NODE_IN_PATH.findall(source)), None)


def _hosts_by_boot(outlines: Sequence[Outline]) -> list[Outline]:
    """Give each file that names no host the host of a file with the same time of boot, or else a numbered one."""
    named = sorted({(boot, one.host) for one in outlines if one.host for boot in _boot_times(one)})
    unnamed = {at: boots[0] for at, one in enumerate(outlines) if not one.host and (boots := _boot_times(one))}
    several = max(unnamed.values(), default=0) - min(unnamed.values(), default=0) > _SAME_BOOT_NS
    found, numbered = list(outlines), 0
    for at, boot in sorted(unnamed.items(), key=lambda item: item[1]):
        first, last = (bisect_left(named, (edge,)) for edge in (boot - _SAME_BOOT_NS, boot + _SAME_BOOT_NS + 1))
        hosts = {host for _, host in named[first:last]}
        if several and not hosts:
            numbered += 1
            hosts = {f"host-{numbered}"}
            insort(named, (boot, f"host-{numbered}"))
        if len(hosts) == 1:
            found[at] = replace(found[at], host=hosts.pop())
    return found


def _boot_times(outline: Outline) -> list[int]:
    return [pair["realtime"] - pair["boottime"] for pair in outline.clock.pairs if "boottime" in pair]


def drop_repeats(captures: Sequence[Capture]) -> tuple[list[Capture], list[Caveat]]:
    """Keep the fullest capture of each run. Readings that repeat are left to alignment, which knows the sensors."""
    captures = _without_repeated_sums(captures)
    # A fingerprint takes a pass over all the work, which a host's only trace can be spared.
    is_only_trace = sum(len(capture.work) > 0 for capture in captures) == 1
    fingerprints = [None if is_only_trace and len(one.work) else _fingerprint(one) for one in captures]
    seen = Counter(fingerprints)
    suspects = [at for at, own in enumerate(fingerprints) if own and seen[own] > 1]
    kept, caveats = dict(enumerate(captures)), []
    for pair in find_repeats([outline_of(captures[at]) for at in suspects]).items():
        repeat, first = (suspects[at] for at in pair)
        kept[first] = _complete(kept[first], kept.pop(repeat))
        message = f"{captures[repeat].source} is the same run as {kept[first].source}, so it counts once."
        caveats.append(Caveat("repeated_trace", message))
    _require_one_machine(kept.values())
    return list(kept.values()), caveats


def _require_one_machine(captures: Iterable[Capture]) -> None:
    """Refuse logs that would be taken for one sensor's, though one tool wrote different readings at the same time.

    Every node has a `GPU 0`, so without a host or a UUID only their contents tell such logs from copies.
    """
    alike: dict[Hashable, list[Capture]] = {}
    for one in captures:
        is_named = one.host or any(device.uuid for device in one.devices)
        if len(one.readings) and not one.traced_span and not is_named and one.clock.kind != "zero":
            alike.setdefault((one.format, tuple(sensor.id for sensor in one.sensors)), []).append(one)
    for logs in alike.values():
        for one, other in pairwise(sorted(logs, key=lambda log: log.measured_span or (0, 0))):
            ours, theirs = (log.readings[log.readings.signal.isin(ENERGY_SIGNALS)] for log in (one, other))
            theirs = theirs[theirs.signal.isin(ours.signal.unique())]
            during = theirs[theirs.time_ns < ours.time_ns.max()]
            is_copied = during.time_ns.isin(ours.time_ns) & during.value.isin(ours.value)
            if len(during) > min(len(ours), len(theirs)) / 2 and is_copied.mean() < _COPIED:
                raise TracemergeError(
                    f"{one.source} and {other.source} name no host, and give different readings of "
                    f"{one.sensors[0].id} at the same time. If they are of different nodes, name each with "
                    "--host FILE=NODE, or put them in folders node1/, node2/ and so on. Otherwise give only one."
                )


def _without_repeated_sums(captures: Sequence[Capture]) -> list[Capture]:
    """Drop sums of kernels' times where another file has single calls, or the same time in bins that are no longer."""
    bins_ns = [max((device.summed_ns or 0 for device in capture.devices), default=0) for capture in captures]
    found, kept = list(captures), list[int]()
    for at in sorted((at for at, one in enumerate(captures) if len(one.work)), key=bins_ns.__getitem__):
        own = captures[at]
        if bins_ns[at] and any(not bins_ns[other] or _work_overlaps(own, captures[other]) for other in kept):
            devices = tuple(replace(device, summed_ns=None) for device in own.devices)
            warnings = tuple(caveat for caveat in own.warnings if caveat.code not in ("summed_kernels", "lost_events"))
            found[at] = replace(own, work=own.work.iloc[:0], devices=devices, warnings=warnings)
        else:
            kept.append(at)
    return found


def _work_overlaps(one: Capture, other: Capture) -> bool:
    first, second = ((int(own.work.start_ns.min()), int(own.work.end_ns.max())) for own in (one, other))
    return overlap_ns(first, second) > 0


def find_repeats(outlines: Sequence[Outline]) -> dict[int, int]:
    """Map the position of each repeat to that of the fullest file of its run."""
    traits = {at: one.traits for at, one in enumerate(outlines) if one.traits}
    originals: dict[Hashable, dict[int, Outline]] = {}
    found = {}
    for at in sorted(traits, key=lambda at: traits[at].fullness, reverse=True):
        outline, alike = outlines[at], originals.setdefault(traits[at].fingerprint, {})
        for first, original in alike.items():
            if _is_repeat(outline, original, _are_copies(traits[at], traits[first])):
                found[at], alike[first] = first, replace(original, host=original.host or outline.host)
                break
        else:
            alike[at] = outline
    return found


def _are_copies(one: Traits, other: Traits) -> bool:
    return one.content == other.content and (one.owner == other.owner or None in (one.owner, other.owner))


def _is_repeat(outline: Outline, original: Outline, is_copy: bool) -> bool:
    if original.host and outline.host and original.host != outline.host:
        return False
    if original.holds.isdisjoint({"work", "ranges"}):  # its fingerprint covers every reading
        return is_copy
    if not {sensor.id for sensor in outline.sensors} <= {sensor.id for sensor in original.sensors}:
        return False
    if original.format != outline.format:  # formats number devices differently, and some have no pids
        return "work" in original.holds and original.clock.kind == outline.clock.kind == "boottime"
    return is_copy


def _traits(capture: Capture) -> Traits | None:
    if (fingerprint := _fingerprint(capture)) is None:
        return None
    rows = capture.work if len(capture.work) else capture.ranges
    content = ascii([sorted(map(str, rows.name.unique())), int((rows.end_ns - rows.start_ns).sum())])
    owner, regions = _owner(capture), int((capture.ranges.role == "region").sum())
    fullness = owner is not None, len(capture.sensors), regions, len(capture.calls), len(capture.work)
    return Traits(fingerprint, hashlib.sha256(content.encode()).digest(), owner, fullness)


def _fingerprint(capture: Capture) -> Hashable | None:
    """Return figures in which no two runs agree. Sums do not serve, since some writers trim kernels that overlap."""
    if len(capture.requests):
        return len(capture.requests), capture.traced_span
    kernels = (capture.work.kind == "kernel").to_numpy()
    work = capture.work[["start_ns", "end_ns"]][kernels] if kernels.any() else capture.work
    for kind, rows in (("work", work), ("ranges", capture.ranges)):
        if len(rows):
            return kind, len(rows), int(rows.start_ns.min()), int(rows.end_ns.max())
    # Sensors that have an identity are recognised by it later.
    if any(device.uuid or device.pci_bus_id for device in capture.devices) or not capture.readings.value.std() > 0:
        return None
    columns = (capture.readings[name].to_numpy().tobytes() for name in ("time_ns", "value"))
    return len(capture.sensors), *(hashlib.sha256(column).digest() for column in columns)


def _owner(capture: Capture) -> str | None:
    """Describe whose a capture is. That tells apart ranks in lockstep whose times are coarse, and nodes' equal logs."""
    rows = capture.work if len(capture.work) else capture.ranges
    name = re.split(r"[.(]|copy", PurePath(capture.source).name)[0]  # without the marks of a copy
    if not len(rows) and (numbers := re.findall(r"\d+", f"{_node_in_path(capture.source)} {name}")):
        return " ".join(numbers)
    used = capture.work.device.unique() if len(rows) else range(len(capture.devices))
    devices = {capture.devices[number].label for number in used if number < len(capture.devices)}
    processes: set[tuple[int, int | None]] = {(int(pid), None) for pid in rows.pid.unique()}
    processes |= {(int(pid), process.rank) for pid, process in capture.processes.items()}
    if len(capture.work) or devices or processes - {(0, None)}:
        return ascii([sorted(map(str, values)) for values in (devices, processes)])
    return None


def _complete(kept: Capture, repeat: Capture) -> Capture:
    """Add to a capture what only its repeat knows: the wall clock, the host or the GPUs' buses."""
    devices = list(kept.devices)
    ours, theirs = (one.work[one.work.kind == "kernel"].groupby("device").start_ns.min() for one in (kept, repeat))
    # The two number GPUs differently, so each is known by the start of its first kernel.
    by_start = {start: repeat.devices[number] for number, start in zip(theirs.index, theirs, strict=True)}
    for number, start in zip(ours.index, ours, strict=True):
        if (other := by_start.get(start)) and theirs.is_unique:
            own = devices[number]
            devices[number] = replace(own, pci_bus_id=own.pci_bus_id or other.pci_bus_id, name=own.name or other.name)
    clock = kept.clock if kept.clock.pairs else replace(kept.clock, pairs=repeat.clock.pairs)
    return replace(kept, host=kept.host or repeat.host, clock=clock, devices=tuple(devices))
