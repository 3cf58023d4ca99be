"""Say which host each capture belongs to. That takes none of a capture's events, so an outline of it will do."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import PurePath

import pandas as pd

from tracemerge import text
from tracemerge.align.devices import check_device_map
from tracemerge.model.capture import Capture, Clock, Span, overlap_ns
from tracemerge.model.columns.tables import concat
from tracemerge.model.errors import ONE_RUN, TracemergeError
from tracemerge.model.options import AlignOptions, given_for, require_known
from tracemerge.model.outline import Outline

Hosts = dict[str | None, list[Outline]]  # by name, which is None where no file gives one
_TIMELESS = ({"counters"}, {"replay"})  # what the outline of a timeless capture holds
_ADDRESS = re.compile(r"[\d.]+|.*:.*")  # IPv4 or IPv6
_SERVER_LOGS = ("otel", "sglang_metrics")  # formats that list every client's requests


def by_host(captures: Sequence[Outline], options: AlignOptions) -> Hosts:
    """Group the captures by host. Every host gets the logs of requests, and the first gets the timeless captures."""
    sources = [capture.source for capture in captures]
    require_known("--host", options.hosts, sources)
    require_known("--offset", options.offsets, sources)
    logs = [capture for capture in captures if "requests" in capture.holds]
    of_one_host = [
        capture for capture in captures if capture.holds not in _TIMELESS and "requests" not in capture.holds
    ]
    check_device_map(of_one_host, options.device_map)
    hosts: Hosts = {None: []} if logs and not of_one_host else {}
    for capture, host in zip(of_one_host, _host_names(of_one_host, options), strict=True):
        hosts.setdefault(host, []).append(capture)
    _require_common_host(hosts)
    for own in hosts.values():  # a server may span all hosts
        own += logs
    if timeless := [capture for capture in captures if capture.holds in _TIMELESS]:
        hosts.setdefault(min(hosts, key=str, default=None), []).extend(timeless)
    return hosts


def is_timeless(capture: Capture) -> bool:
    """Say whether a capture holds only hardware counters or a replay. Those have a run of their own, and no clock."""
    has_either = bool(len(capture.counters) or capture.replay)
    return has_either and not any(map(len, (capture.work, capture.ranges, capture.readings)))


def _host_names(captures: Sequence[Outline], options: AlignOptions) -> list[str | None]:
    """Name each capture's host: by --host for its file, its GPUs' UUIDs, its own word, a plain --host, or a guess."""
    given = [given_for(capture.source, options.hosts) for capture in captures]
    stated = [name or capture.host or None for name, capture in zip(given, captures, strict=True)]
    # Files that share a GPU are of one host, though a container gives that another name. The user's name for it is
    # trusted most, and next that of a file with sensors.
    by_trust = sorted(range(len(captures)), key=lambda n: (given[n] is not None, bool(captures[n].sensors)))
    machines = _machines(captures)
    name_of = {machines[n]: stated[n] for n in by_trust if stated[n]}
    # A file that identifies no GPU goes with those of its name that do, if they are all of one machine.
    renamed: dict[str | None, set[str | None]] = {}
    for capture, machine, name in zip(captures, machines, stated, strict=True):
        if name and any(gpu.uuid for gpu in capture.devices):
            renamed.setdefault(name, set()).add(name_of[machine])
    names = []
    for capture, machine, given_name in zip(captures, machines, given, strict=True):
        name = name_of.get(machine)
        if not any(gpu.uuid for gpu in capture.devices) and len(renamed.get(name, ())) == 1:
            (name,) = renamed[name]
        names.append(given_name or name or options.hosts.get(""))
    spelling = _spellings([name for n in reversed(by_trust) if (name := names[n])])
    names = [spelling[name] if name else None for name in names]
    known = _KnownHosts(captures, names)
    return [name or known.guess(capture) for capture, name in zip(captures, names, strict=True)]


def _machines(captures: Sequence[Outline]) -> list[int]:
    """Number the captures so that those which share a GPU, directly or through others, have one number."""
    joined_to, first_with = list(range(len(captures))), dict[str, int]()

    def root(file: int) -> int:
        while joined_to[file] != file:
            file = joined_to[file]
        return file

    for file, capture in enumerate(captures):
        for uuid in filter(None, (gpu.uuid for gpu in capture.devices)):
            joined_to[root(file)] = root(first_with.setdefault(uuid, file))
    return [root(file) for file in range(len(captures))]


def _spellings(names: Sequence[str]) -> dict[str, str]:
    """Map each name to its host's first spelling.

    `Node1`, `node1:8001` and `node1.cluster` are one host, unless there is also a `node1.other`.
    """
    plain = {name: re.sub(r"^([^:]+):\d+$", r"\1", name.strip().lower()) for name in names}
    full_names: dict[str, set[str]] = {}  # by the part before the first dot
    for name in plain.values():
        if "." in name and not _ADDRESS.fullmatch(name):
            full_names.setdefault(name.partition(".")[0], set()).add(name)
    shortened = {min(own): short for short, own in full_names.items() if len(own) == 1}
    first: dict[str, str] = {}
    return {name: first.setdefault(shortened.get(own, own), name) for name, own in plain.items()}


class _KnownHosts:
    """The hosts that some file names, indexed so that placing another file does not take longer with their number."""

    def __init__(self, captures: Sequence[Outline], names: Sequence[str | None]) -> None:
        self._names = sorted({name for name in names if name})
        self._by_short_name: dict[str, set[str]] = {}
        self._by_pid: dict[int, set[str]] = {}
        for host in self._names:
            short = host if _ADDRESS.fullmatch(host) else host.partition(".")[0].lower()
            self._by_short_name.setdefault(short, set()).add(host)
        for name, capture in zip(names, captures, strict=True):
            if name and capture.sensors:
                for pid in _pids(capture):
                    self._by_pid.setdefault(pid, set()).add(name)

    def guess(self, capture: Outline) -> str | None:
        """Pick the only host; else the only one in the file's path; else the only one that ran its processes."""
        if len(self._names) <= 1:
            return next(iter(self._names), None)
        path = "/".join(PurePath(capture.source).parts[-2:]).lower()
        # A host's name may hold punctuation, so every stretch from a word's start to a word's end is tried.
        starts, ends = ([at.start() for at in re.finditer(edge, path)] for edge in (r"(?<![a-z\d])", r"(?![a-z\d])"))
        by_path = {host for start in starts for end in ends for host in self._by_short_name.get(path[start:end], ())}
        by_pid = {host for pid in _pids(capture) for host in self._by_pid.get(pid, ())}
        for found in (by_path, by_pid):
            if len(found) == 1:
                return found.pop()
        raise TracemergeError(
            f"{capture.source} names no host, and the other inputs name {text.listed(self._names)}. "
            f"Say which it is with --host {PurePath(capture.source).name}=HOST."
        )


def _pids(capture: Outline) -> set[int]:
    return {pid for device in capture.devices for pid in device.pids if pid > 0}


def _require_common_host(hosts: Hosts) -> None:
    """Refuse files of power alone that meet a trace on no host, even if a trace has power of its own."""
    traces = {host: c for host, captures in hosts.items() for c in captures if "work" in c.holds or not c.sensors}
    powers = {host: c for host, captures in hosts.items() for c in captures if c.sensors and "work" not in c.holds}
    if traces and powers and traces.keys().isdisjoint(powers):
        (trace_host, trace), (power_host, power) = next(iter(traces.items())), next(iter(powers.items()))
        raise TracemergeError(
            f"{trace.source} comes from host {trace_host}{_when(trace, trace.traced_span)} and {power.source} from "
            f"{power_host}{_when(power, power.measured_span)}, with no GPU in common. If they are one machine, say "
            f"--host {PurePath(trace.source).name}={power_host}. {ONE_RUN}"
        )


def _when(capture: Outline, span: Span | None) -> str:
    return f" ({text.span(*span)})" if span and capture.clock.kind == "unix" else ""


def clock_for_all(log: Outline, hosts: Hosts, options: AlignOptions) -> Clock:
    """Give a log of requests a clock that holds on every host.

    One that counts from the boot of its client's machine gets a clock pair from that machine's recording.
    """
    if log.clock.kind != "monotonic":
        return log.clock
    given, pairs = given_for(log.source, options.hosts), {}
    for host, captures in hosts.items():
        for capture in captures:
            pair = capture.clock.pairs[0] if capture.clock.pairs else {}
            if "monotonic" not in pair or given not in (None, host):
                continue
            if overlap_ns(log.traced_span, capture.measured_span, pair["realtime"] - pair["monotonic"]) > 0:
                pairs[host] = pair
    if len(pairs) != 1:
        doubt = f"that may be any of {text.listed(pairs)}" if pairs else "no recording of that machine covers it"
        raise TracemergeError(
            f"{log.source} counts from the boot of its client's machine, and {doubt}. "
            f"Run the client on one of the recorded hosts, and name it with --host {PurePath(log.source).name}=HOST."
        )
    return Clock("monotonic", tuple(pairs.values()))


def join_request_logs(captures: Sequence[Capture]) -> pd.DataFrame:
    """Join a host's logs, in the order of their files. A client's beside the server's would count requests twice."""
    logs = [capture for capture in captures if len(capture.requests)]
    for server, other in product([log for log in logs if log.format in _SERVER_LOGS], logs):
        if other.format != server.format and overlap_ns(server.traced_span, other.traced_span) > 0:
            raise TracemergeError(
                f"{server.source} is the server's own log, so it already lists the requests of {other.source}. "
                "Merge only one of them."
            )
    return concat([capture.requests for capture in captures])
