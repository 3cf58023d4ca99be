"""Make one host's capture from the events of its locations in an OTF2 trace."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, NONE, RANGES, WORK, Floats, Ints, named, table
from tracemerge.model.errors import Caveat
from tracemerge.model.exchange import exchange_column
from tracemerge.model.hardware import Device
from tracemerge.readers.columns import names_by_id
from tracemerge.readers.otf2 import metrics
from tracemerge.readers.otf2.events import FROM_DEVICE, OPEN, TO_DEVICE, Events

_RUNTIMES = ("CUDA", "HIP", "OPENCL", "OPENACC", "OPENMP_TARGET")
_PROGRAM = ("USER", "COMPILER", "SAMPLING", "KOKKOS", "NONE", "UNKNOWN")  # paradigms of the program's own regions
_COPIES = {TO_DEVICE: "memcpy HtoD", FROM_DEVICE: "memcpy DtoH"}
_LAUNCHES = {"kernel": r"(cuda|hip)\w*Launch\w*Kernel", "copy": r"(cuda|hip)Memcpy"}
_EARLIEST_NS = 1_000_000  # how long before its launch a kernel may seem to start, since devices have their own clocks


@dataclass(frozen=True)
class Archive:
    """What all hosts of a trace share."""

    source: str
    definitions: Any
    clock: Clock
    origin_ns: int  # the time of the trace's first tick
    ranks: Mapping[Any, int]  # by process

    def ns(self, ticks: Any) -> Ints:
        """Convert unsigned ticks to nanoseconds."""
        clock = self.definitions.clock_properties
        elapsed = (np.asarray(ticks, np.uint64) - np.uint64(clock.global_offset)).view(np.int64)
        return np.asarray(self.origin_ns + np.round(elapsed * (1e9 / clock.timer_resolution)).astype(np.int64))


def word(constant: Any) -> str:
    """Spell one of the library's constants without its type, as `HIP` for `Paradigm.HIP`."""
    return str(constant).rpartition(".")[2]


def process_of(location: Any) -> Any:
    """Find a location's process. A device's streams belong to a context, which a process created."""
    return location.group.creating_location_group or location.group


def members_of(metric: Any) -> Sequence[Any]:
    """List what each value of a metric's samples is."""
    return list(getattr(metric, "metric_class", metric).members)


def capture_of(archive: Archive, host: str | None, locations: Sequence[Any], events: Events) -> Capture:
    """Build the capture. A process whose pid the trace does not give is numbered from 1."""
    stated = {process_of(one): events.pids[one._ref] for one in locations if one._ref in events.pids}
    pids = {process: stated.get(process, process._ref + 1) for process in map(process_of, locations)}
    places, devices = _places(archive, locations, pids)
    clock = archive.definitions.clock_properties
    last_tick = clock.global_offset + clock.trace_length
    rows = _visits(archive, events.visits, last_tick).join(places, on="location")
    on_device = rows.device != NONE
    work, on_host = rows[on_device & rows.kind.notna()], rows[~on_device & rows.role.notna()]
    calls, ranges = on_host[on_host.role == "call"], on_host[on_host.role != "call"]
    found = metrics.hardware(archive.source, devices, _series(archive, events))
    threads = places[places.thread != ""]
    return Capture(
        archive.source,
        "otf2",
        host=host,
        clock=archive.clock,
        window=(archive.origin_ns, int(archive.ns([last_tick])[0])),
        devices=found.devices,
        sensors=found.sensors,
        processes={pid: Process(rank=archive.ranks.get(process)) for process, pid in pids.items()},
        threads={(pid, tid): name for pid, tid, name in threads[["pid", "tid", "thread"]].to_numpy().tolist()},
        work=_table(WORK, work.assign(stream=work.tid, correlation=_launches(work, calls))),
        ranges=_table(RANGES, ranges.assign(exchange=_exchanges(archive, ranges, events.exchanges))),
        calls=_table(CALLS, calls.assign(correlation=calls.index)),
        readings=found.readings,
        world_size=len(archive.ranks),
        warnings=(*found.warnings, *_warn_of_unclosed(archive.source, ranges)),
    )


def _table(schema: Mapping[str, Any], rows: pd.DataFrame) -> pd.DataFrame:
    known = {name: rows[name] for name in schema if name in rows}
    used = {name: one.cat.remove_unused_categories() for name, one in known.items() if one.dtype == "category"}
    return table(schema, **known | used)


def _visits(archive: Archive, visits: pd.DataFrame, last_tick: int) -> pd.DataFrame:
    """Time and name the visits. `role` is what each is on a thread, and `kind` what it is on a device, or null."""
    ids, regions = visits.region.to_numpy(), archive.definitions.regions
    used = {number: regions[number] for number in np.unique(ids[ids >= 0]).tolist()}
    roles = {number: _role(region) for number, region in used.items()}
    kinds = {number: "kernel" for number, region in used.items() if word(region.region_role) != "ARTIFICIAL"}
    is_open = visits.end.to_numpy() == OPEN
    return visits.assign(
        start_ns=archive.ns(visits.start),
        end_ns=archive.ns(np.where(is_open, np.uint64(last_tick), visits.end)),
        is_open=is_open,
        name=names_by_id(ids, {number: region.name for number, region in used.items()} | _COPIES),
        domain=names_by_id(ids, {number: word(region.paradigm) for number, region in used.items()}),
        role=visits.region.map(roles).astype("category"),
        kind=visits.region.map(kinds | dict.fromkeys(_COPIES, "copy")).astype("category"),
    )


def _role(region: Any) -> str:
    paradigm, role = word(region.paradigm), word(region.region_role)
    if role == "ARTIFICIAL" or "__device_stub__" in region.name:  # the compiler wraps each launch in a stub
        return "other"
    if paradigm in _RUNTIMES:  # ranges of NVTX and roctx are written as the runtime's functions
        return "region" if role in ("FUNCTION", "CODE") else "call"
    return "region" if paradigm in _PROGRAM else "label"


def _places(archive: Archive, locations: Sequence[Any], pids: Mapping[Any, int]) -> tuple[pd.DataFrame, list[Device]]:
    """Give each location's `pid`, `tid`, `thread` name and `device`. A process's first thread has its pid as tid."""
    facts: dict[Any, dict[str, str]] = {}
    for fact in archive.definitions.system_tree_node_properties:
        facts.setdefault(fact.system_tree_node, {})[fact.name] = str(getattr(fact.value, "value", fact.value))
    devices: dict[Device, list[int]] = {}
    rows, lanes = {}, dict.fromkeys(pids.values(), 0)
    for location in sorted(locations, key=lambda one: word(one.type) != "CPU_THREAD"):
        pid, kind, position = pids[process_of(location)], word(location.type), NONE
        if kind in ("GPU", "ACCELERATOR_STREAM"):
            device = _device(location, facts.get(location.group.system_tree_parent, {}), pid)
            devices.setdefault(device, []).append(pid)
            position = list(devices).index(device)
        rows[location._ref] = pid, pid + lanes[pid], location.name if kind == "CPU_THREAD" else "", position
        lanes[pid] += 1
    places = pd.DataFrame(rows.values(), np.array(list(rows), np.uint64), ["pid", "tid", "thread", "device"])
    found = [replace(device, pids=tuple(dict.fromkeys(users))) for device, users in devices.items()]
    if len({device.index for device in found}) < len(found):  # each rank saw only its own GPU, as number 0
        found = [replace(device, index=None) for device in found]
    return places, found


def _device(stream: Any, facts: Mapping[str, str], pid: int) -> Device:
    """Describe a stream's GPU. Before Score-P 8 only the stream's name has it, as in `CUDA[0:7]`."""
    node, number = stream.group.system_tree_parent, re.search(r"\[(\d{1,6}):", stream.name)
    vendor = "amd" if stream.name.startswith("HIP") else "nvidia" if stream.name.startswith("CUDA") else None
    address = [facts.get(f"PCI {part} ID", "") for part in ("Domain", "Bus", "Device")]
    if not all(part.isdecimal() for part in address):  # the process's own number may mean another GPU in the next
        return Device(ordinal=int(number[1]) if number else None, vendor=vendor, pids=(pid,))
    bus = "{:04x}:{:02x}:{:02x}.0".format(*map(int, address))
    # Where Score-P has found the UUID through ROCm SMI, it names the node by that library's number.
    index = int(node.name) if vendor == "amd" and "UUID" in facts and node.name.isdecimal() else None
    ordinal = int(node.name) if node.name.isdecimal() else None
    return Device(pci_bus_id=bus, index=index, ordinal=ordinal, name=facts.get("Device name"), vendor=vendor)


def _launches(work: pd.DataFrame, calls: pd.DataFrame) -> Ints:
    """Find the call that launched each piece of work. OTF2 has no id for that, so they are paired in order.

    That is done for each call site where the trace has those, and otherwise for a process that uses only one stream.
    """
    launch = pd.Series(NONE, work.index)
    on_one_stream = work.groupby("pid").location.transform("nunique") == 1
    pairs = [(work[work.site != NONE], calls[calls.site != NONE])]
    for kind, pattern in _LAUNCHES.items():
        own = on_one_stream & (work.site == NONE) & (work.kind == kind)
        pairs.append((work[own], calls[named(calls.name, pattern)].assign(site=NONE)))
    keys = ["pid", "site"]
    for sides in pairs:
        ran, asked = (side[[*keys, "start_ns"]].sort_values("start_ns", kind="stable") for side in sides)
        for side in ran, asked:
            by_site = side.groupby(keys).start_ns
            side["order"], side["count"], side["row"] = by_site.cumcount(), by_site.transform("size"), side.index
        # If the counts differ, something was not recorded, and the order says nothing.
        both = ran.merge(asked, on=[*keys, "count", "order"], suffixes=("", "_call"))
        in_time = (both.start_ns > both.start_ns_call - _EARLIEST_NS).groupby([both.pid, both.site]).transform("all")
        launch[both.row[in_time]] = both.row_call[in_time].to_numpy()
    return launch.to_numpy()


def _exchanges(archive: Archive, ranges: pd.DataFrame, exchanges: pd.DataFrame) -> pd.Categorical:
    """Say with whom each of MPI's calls communicates. Peers and ranks count within the communicator."""
    definitions, event = archive.definitions, ranges.index.get_indexer(pd.Index(exchanges.visit))
    parts = exchanges[event != NONE].assign(location=ranges.location.to_numpy()[event[event != NONE]])
    pairs = parts[["communicator", "location"]].drop_duplicates()
    members = {number: _members(definitions.comms[number]) for number in pairs.communicator.unique().tolist()}
    ranks = [
        members[number].get(process_of(definitions.locations[location]), NONE)
        for number, location in zip(pairs.communicator.tolist(), pairs.location.tolist(), strict=True)
    ]
    parts = parts.merge(pairs.assign(rank=np.array(ranks, np.int64)), "left").assign(
        operation=lambda rows: rows.operation.map({n: definitions.regions[n].name for n in set(rows.operation)}),
        group=lambda rows: rows.communicator.astype(str),
        size=lambda rows: rows.communicator.map({number: len(own) for number, own in members.items()}),
    )
    return exchange_column(len(ranges), event[event != NONE], parts)


def _members(communicator: Any) -> dict[Any, int]:
    """Give the rank of each process in a communicator. One between two groups has none."""
    members = communicator.group.members if hasattr(communicator, "group") else ()
    return {process_of(location): rank for rank, location in enumerate(members)}


def _series(archive: Archive, events: Events) -> dict[metrics.Meaning, tuple[Ints, Floats]]:
    """Gather the known metrics. Where several ranks or threads read one, the fullest series is kept."""
    series = {}
    for (_, metric), (ticks, values) in sorted(events.samples.items(), key=lambda item: len(item[1][0])):
        for member, column in zip(members_of(archive.definitions.metrics[metric]), values.T, strict=True):
            if meaning := metrics.meaning_of(member.name):
                series[meaning] = archive.ns(ticks), column
    return series


def _warn_of_unclosed(source: str, ranges: pd.DataFrame) -> list[Caveat]:
    names = ranges.name[ranges.is_open & (ranges.role == "region")]
    if not len(names):
        return []
    message = (
        f"{source} never leaves {text.count(len(names), 'region')}, such as '{names.iloc[0]}'; each is taken to end "
        "with the trace. Let the program end normally."
    )
    return [Caveat("unclosed_ranges", message)]
