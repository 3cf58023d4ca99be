"""Count a trace once, when it was copied or is present in two formats."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat


def once(captures: Sequence[Capture]) -> tuple[list[Capture], list[Caveat]]:
    """Keep the fullest of each set of repeats. Readings that repeat are left for alignment, which knows the sensors."""
    kept = dict(enumerate(captures))
    alike: dict[Hashable, list[int]] = {}
    caveats = []
    for number in sorted(kept, key=lambda number: _fullness(captures[number]), reverse=True):
        capture = captures[number]
        if (events := _fingerprint(capture)) is None:
            continue
        first = next((other for other in alike.setdefault(events, []) if _same(kept[other], capture)), None)
        if first is None:
            alike[events].append(number)
            continue
        kept[first] = _completed(kept[first], kept.pop(number))
        caveats.append(repeated(capture.source, kept[first].source))
    return list(kept.values()), caveats


def repeated(left_out: str, used: str) -> Caveat:
    return Caveat("repeated_trace", f"{left_out} is the same run as {used}, so it counts once.")


def _fullness(capture: Capture) -> tuple[int, ...]:
    return len(capture.sensors), int((capture.ranges.role == "region").sum()), len(capture.calls), len(capture.work)


def _fingerprint(capture: Capture) -> Hashable | None:
    """No two runs agree in these to the nanosecond. Sums do not serve: some writers trim kernels that overlap."""
    kernels = capture.work.kind == "kernel"
    rows = capture.work.loc[kernels, ["start_ns", "end_ns"]] if kernels.any() else capture.work
    if not len(rows):
        rows = capture.ranges
    if not len(rows):
        return None
    return rows is capture.ranges, len(rows), int(rows.start_ns.min()), int(rows.end_ns.max())


def _same(one: Capture, other: Capture) -> bool:
    if one.host and other.host and one.host != other.host:
        return False
    if not {sensor.id for sensor in other.sensors} <= {sensor.id for sensor in one.sensors}:
        return False
    if one.format != other.format:  # they number devices differently, and some have no pids
        return bool(len(one.work)) and one.clock.kind == other.clock.kind == "boottime"
    return _identity(one) == _identity(other)


def _identity(capture: Capture) -> tuple[object, ...]:
    """What tells ranks in lockstep apart, where times are coarse."""
    rows = capture.work if len(capture.work) else capture.ranges
    return (
        {capture.devices[number].label for number in capture.work.device.unique() if number < len(capture.devices)},
        {pid: process.rank for pid, process in capture.processes.items()},
        set(rows.pid.unique()),
        set(rows.name.unique()),
        int((rows.end_ns - rows.start_ns).sum()),
    )


def _completed(kept: Capture, repeat: Capture) -> Capture:
    """One format may know the wall clock, another the host or the GPUs' buses."""
    devices = list(kept.devices)
    if len(kept.work) and len(repeat.work):
        ours, theirs = (
            capture.work[capture.work.kind == "kernel"].groupby("device").start_ns.min() for capture in (kept, repeat)
        )
        began = {start: repeat.devices[number] for number, start in zip(theirs.index, theirs, strict=True)}
        for number, start in zip(ours.index, ours, strict=True):
            if (other := began.get(start)) and len(began) == len(theirs):
                known = devices[number]
                bus = known.pci_bus_id or other.pci_bus_id
                devices[number] = replace(known, pci_bus_id=bus, name=known.name or other.name)
    clock = kept.clock if kept.clock.pairs else replace(kept.clock, pairs=repeat.clock.pairs)
    return replace(kept, host=kept.host or repeat.host, clock=clock, devices=tuple(devices))
