"""Which host each capture belongs to. Only a capture's source, host, devices and sensors decide."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import PurePath

import pandas as pd

from tracemerge import text
from tracemerge.align.devices import require_mapped
from tracemerge.model.capture import Capture, Clock, overlap_ns
from tracemerge.model.columns.tables import concat
from tracemerge.model.errors import ONE_RUN, TracemergeError
from tracemerge.model.options import AlignOptions, given_for, require_known

_ADDRESS = re.compile(r"[\d.]+|.*:.*")


def by_host(captures: Sequence[Capture], options: AlignOptions) -> dict[str | None, list[Capture]]:
    sources = [capture.source for capture in captures]
    require_known("--host", options.hosts, sources)
    require_known("--offset", options.offsets, sources)
    logs = [capture for capture in captures if len(capture.requests)]
    timed = [capture for capture in captures if not is_timeless(capture) and not len(capture.requests)]
    require_mapped(timed, options.device_map)
    grouped: dict[str | None, list[Capture]] = {None: []} if logs and not timed else {}
    for capture, host in zip(timed, _hosts(timed, options), strict=True):
        grouped.setdefault(host, []).append(capture)
    _require_common_host(grouped)
    for log in logs:  # a server may span all hosts
        for own in grouped.values():
            own.append(log)
    if timeless := [capture for capture in captures if is_timeless(capture)]:
        grouped.setdefault(min(grouped, key=str, default=None), []).extend(timeless)
    return grouped


def is_timeless(capture: Capture) -> bool:
    """Whether a capture holds only hardware counters or a replay, which have a run of their own and join by name."""
    has_either = bool(len(capture.counters) or capture.replay)
    return has_either and not any(map(len, (capture.work, capture.ranges, capture.readings)))


def _hosts(captures: Sequence[Capture], options: AlignOptions) -> list[str | None]:
    given = [given_for(capture.source, options.hosts) for capture in captures]
    stated = [chosen or capture.host or None for chosen, capture in zip(given, captures, strict=True)]
    # A GPU's UUID outranks the host's name, which differs inside a container. The meter's name is the likelier.
    by_trust = sorted(range(len(captures)), key=lambda n: (given[n] is not None, bool(captures[n].sensors)))
    owners = {device.uuid: stated[n] for n in by_trust for device in captures[n].devices if device.uuid and stated[n]}
    hosts = [
        chosen or next((owners[device.uuid] for device in capture.devices if device.uuid in owners), host)
        for chosen, capture, host in zip(given, captures, stated, strict=True)
    ]
    hosts = [host or options.hosts.get("") for host in hosts]
    spelling = _spellings([host for n in reversed(by_trust) if (host := hosts[n])])
    hosts = [host and spelling[host] for host in hosts]
    candidates = _Candidates(captures, hosts)
    return [host or candidates.host_of(capture) for capture, host in zip(captures, hosts, strict=True)]


def _spellings(hosts: Sequence[str]) -> dict[str, str]:
    """Give each host one spelling: `Node1`, `node1.cluster` and `node1:8001` are one, unless there is `node1.other`."""
    bare = {host: re.sub(r"^([^:]+):\d+$", r"\1", host.strip().lower()) for host in hosts}
    families: dict[str, set[str]] = {}
    for name in bare.values():
        if "." in name and not _ADDRESS.fullmatch(name):
            families.setdefault(name.partition(".")[0], set()).add(name)
    short = {next(iter(names)): label for label, names in families.items() if len(names) == 1}
    first: dict[str, str] = {}
    return {host: first.setdefault(short.get(name, name), host) for host, name in bare.items()}


class _Candidates:
    """The named hosts, indexed so that a file's look-up does not grow with their number."""

    def __init__(self, captures: Sequence[Capture], hosts: Sequence[str | None]) -> None:
        self._named = sorted({host for host in hosts if host})
        self._by_label: dict[str, set[str]] = {}
        self._by_pid: dict[int, set[str]] = {}
        for name in self._named:
            label = name if _ADDRESS.fullmatch(name) else name.partition(".")[0].lower()
            self._by_label.setdefault(label, set()).add(name)
        for host, capture in zip(hosts, captures, strict=True):
            if host and capture.sensors:
                for pid in _pids(capture):
                    self._by_pid.setdefault(pid, set()).add(host)

    def host_of(self, capture: Capture) -> str | None:
        """Pick the only candidate; else the only host in the file's path; else the only one that ran its processes."""
        if len(self._named) <= 1:
            return next(iter(self._named), None)
        path = "/".join(PurePath(capture.source).parts[-2:]).lower()
        starts, ends = ([at.start() for at in re.finditer(edge, path)] for edge in (r"(?<![a-z\d])", r"(?![a-z\d])"))
        in_path = {host for start in starts for end in ends for host in self._by_label.get(path[start:end], ())}
        by_pid = {host for pid in _pids(capture) for host in self._by_pid.get(pid, ())}
        for found in (in_path, by_pid):
            if len(found) == 1:
                return found.pop()
        raise TracemergeError(
            f"{capture.source} names no host, and the other inputs name {text.listed(self._named)}. "
            f"Say which it is with --host {PurePath(capture.source).name}=HOST."
        )


def _pids(capture: Capture) -> set[int]:
    return {pid for device in capture.devices for pid in device.pids if pid > 0}


def _require_common_host(grouped: dict[str | None, list[Capture]]) -> None:
    """Refuse files of power alone that meet a trace on no host, even if a trace has power of its own."""
    traced = {host: c for host, captures in grouped.items() for c in captures if len(c.work) or not c.sensors}
    measured = {host: c for host, captures in grouped.items() for c in captures if c.sensors and not len(c.work)}
    if traced and measured and not traced.keys() & measured.keys():
        (trace_host, trace), (power_host, power) = next(iter(traced.items())), next(iter(measured.items()))
        raise TracemergeError(
            f"{trace.source} comes from host {trace_host}{_when(trace, trace.traced_span)} and {power.source} from "
            f"{power_host}{_when(power, power.measured_span)}, with no GPU in common. If they are one machine, say "
            f"--host {PurePath(trace.source).name}={power_host}. {ONE_RUN}"
        )


def _when(capture: Capture, span: tuple[int, int] | None) -> str:
    return f" ({text.span(*span)})" if span and capture.clock.kind == "unix" else ""


_OF_SERVERS = ("otel", "sglang_metrics")  # formats that list every client's requests


def clock_for_all(log: Capture, hosts: dict[str | None, list[Capture]], options: AlignOptions) -> Clock:
    """Tie a log's steady clock to Unix time for several hosts, by the clock pairs of the one that its client ran on."""
    kind = log.clock.kind
    if kind != "monotonic":
        return log.clock
    given, found = given_for(log.source, options.hosts), {}
    for host, captures in hosts.items():
        for capture, pair in ((c, pair) for c in captures for pair in c.clock.pairs[:1] if kind in pair):
            covers = overlap_ns(log.traced_span, capture.measured_span, pair["realtime"] - pair[kind]) > 0
            if covers and given in (None, host):
                found[host] = pair
    if len(found) != 1:
        raise TracemergeError(
            f"{log.source} counts from the boot of its client's machine, and "
            f"{f'that may be any of {text.listed(found)}' if found else 'no recording of that machine covers it'}. "
            f"Run the client on one of the recorded hosts, and name it with --host {PurePath(log.source).name}=HOST."
        )
    return Clock(kind, tuple(found.values()))


def joined(captures: Sequence[Capture]) -> pd.DataFrame:
    """Join the logs, in the order of their files. A client's log beside the server's would count requests twice."""
    logs = [capture for capture in captures if len(capture.requests)]
    for server, other in product([log for log in logs if log.format in _OF_SERVERS], logs):
        if other.format != server.format and overlap_ns(server.traced_span, other.traced_span) > 0:
            raise TracemergeError(
                f"{server.source} is the server's own log, so it already lists the requests of {other.source}. "
                "Merge only one of them."
            )
    return concat([capture.requests for capture in captures])
