"""The series that Omnistat and dcgm-exporter store in Prometheus or VictoriaMetrics, from a file or from the server."""

import json
import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from http.client import HTTPException
from itertools import pairwise
from typing import Any, TypeVar
from unicodedata import normalize
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import numpy as np

from tracemerge import text
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.documents import documents
from tracemerge.readers.source import MALFORMED, Source
from tracemerge.readers.text.cells import SECOND
from tracemerge.readers.text.rows import rows_dropped

JOBS, MARKERS, MODELS = "rmsjob_info", "rmsjob_annotations", "rocm_version_info"
KERNEL_TIME, KERNEL_CALLS = "omnistat_kernel_total_duration_ns", "omnistat_kernel_dispatch_count"
DROPPED = "omnistat_kernel_dropped_dispatches"
# By name: what it describes, its signal, and the factor to SI units. A GPU is Omnistat's card, or DCGM's gpu.
MEASURED = {
    "rocm_average_socket_power_watts": ("card", "power", 1.0),  # on an MI300 it is not an average
    "rocm_energy_joules": ("card", "energy", 1.0),
    "rocm_sclk_clock_mhz": ("card", "core_clock", 1e6),
    "rocm_utilization_percentage": ("card", "utilization", 0.01),
    "rocm_temperature_celsius": ("card", "temperature", 1.0),
    "DCGM_FI_DEV_POWER_USAGE": ("gpu", "power", 1.0),
    "DCGM_FI_DEV_POWER_USAGE_INSTANT": ("gpu", "power_instant", 1.0),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("gpu", "energy", 1e-3),
    "DCGM_FI_DEV_SM_CLOCK": ("gpu", "core_clock", 1e6),
    "DCGM_FI_DEV_GPU_UTIL": ("gpu", "utilization", 0.01),
    "DCGM_FI_DEV_GPU_TEMP": ("gpu", "temperature", 1.0),
} | {
    f"omnistat_vendor_{'' if part == 'node' else part + '_'}{signal}_{unit}": (part, signal, 1.0)
    for part in ("node", "cpu", "memory", "accel")
    for signal, unit in (("power", "watts"), ("energy", "joules"))
}
_HOST_LABELS = ("Hostname", "hostname", "instance", "kubernetes_node", "node", "UUID")
EXPORTED = {*MEASURED, KERNEL_TIME, KERNEL_CALLS}  # those that Omnistat's CSV files can hold
USED = (*MEASURED, KERNEL_TIME, KERNEL_CALLS, DROPPED, JOBS, MARKERS, MODELS)
_PIECE = 5000  # samples of each series in one request
_TIMEOUT_S = 120
_MOST_BYTES = 1 << 30
T = TypeVar("T")


@dataclass(frozen=True)
class Metric:
    """One series: a metric's samples under one set of labels."""

    name: str
    labels: Mapping[str, str]
    ns: Ints
    values: Floats

    def where(self, rows: Flags | Ints) -> "Metric":
        """Select samples."""
        return replace(self, ns=self.ns[rows], values=self.values[rows])


def split_by_host(metrics: Sequence[Metric]) -> dict[str, list[Metric]]:
    """Group series by host, going by the first label under which no two GPUs of one host have the same number.

    dcgm-exporter names the host, but can give every node the same name, and one address can stand for many nodes.
    """
    for label in _HOST_LABELS:
        hosts: dict[str, list[Metric]] = {}
        uuids: dict[tuple[str, str], set[str]] = {}
        for metric in metrics:
            host = re.sub(r"(?<=.):\d+$", "", metric.labels.get(label) or metric.labels.get("instance", ""))
            hosts.setdefault(host, []).append(metric)
            if "UUID" in metric.labels:
                uuids.setdefault((host, metric.labels.get("gpu", "")), set()).add(metric.labels["UUID"])
        if any(label in metric.labels for metric in metrics) and all(len(found) == 1 for found in uuids.values()):
            break
    return hosts


def join_pieces(pieces: Iterable[Metric]) -> list[Metric]:
    """Return one metric for each name and set of labels, in order of time, with each moment once."""
    groups: dict[tuple[str, tuple[tuple[str, str], ...]], list[Metric]] = {}
    for piece in pieces:
        groups.setdefault((piece.name, tuple(sorted(piece.labels.items()))), []).append(piece)
    return [whole for _, group in sorted(groups.items()) if len((whole := stack(group)).ns)]


def stack(pieces: list[Metric]) -> Metric:
    """Join pieces of one series in order of time, with each moment once."""
    ns, first = np.unique(np.concatenate([piece.ns for piece in pieces]), return_index=True)
    return replace(pieces[0], ns=ns, values=np.concatenate([piece.values for piece in pieces])[first])


def read_json(source: Source) -> tuple[list[Metric], list[Caveat]]:
    """Read VictoriaMetrics' export lines, or replies of the Prometheus API."""
    metrics: list[Metric] = []
    caveats: list[Caveat] = []
    damaged = []
    for line, document in documents(source.text()):
        try:
            if "status" in document:
                found, said = _matrix(source.name, document)
                metrics += found
                caveats += [*said, *(note_grid(source.name, found[0].ns) if found else ())]
            else:
                metrics += _metric(source.name, document["metric"], document["timestamps"], document["values"])
        except MALFORMED:
            damaged.append(line)
    if damaged and not metrics:
        raise TracemergeError(f"{source.name} is damaged or cut off at line {damaged[0]}. Export or copy it again.")
    if damaged:
        caveats.append(rows_dropped(source.name, np.array(damaged), "damaged or cut off, so a series may be missing"))
    return metrics, list(dict.fromkeys(caveats))


def _open_reply(source: str, reply: Any) -> tuple[Any, list[Caveat]]:
    """Return the data in a reply of the API, and the server's warnings."""
    if reply["status"] != "success":
        said = str(reply.get("error", "no message"))[:300]
        raise TracemergeError(f"{source}: the server answered with an error: {said}. Correct that and ask again.")
    if reply.get("isPartial"):
        raise TracemergeError(f"{source}: the server's reply is partial, so hosts may be missing. Ask it again.")
    warnings = reply.get("warnings") or ()
    return reply["data"], [
        Caveat("server_warning", f"{source}: the server warned: {str(said)[:300]}. Check that no host is missing.")
        for said in warnings
    ]


def _matrix(source: str, reply: Any) -> tuple[list[Metric], list[Caveat]]:
    data, caveats = _open_reply(source, reply)
    if data["resultType"] != "matrix":
        raise TracemergeError(f"{source} holds one moment, not a series. Save a reply of /api/v1/query_range.")
    metrics = []
    for series in data["result"]:
        pairs = np.array(series["values"], np.float64).reshape(-1, 2)
        metrics += _metric(source, series["metric"], pairs[:, 0] * 1e3, pairs[:, 1])
    return metrics, caveats


def _metric(source: str, labels: Any, times_ms: Any, values: Any) -> list[Metric]:
    name = labels.get("__name__")
    if name is None:
        raise TracemergeError(
            f"{source} holds a series with no name, as arithmetic in a query leaves it. Query the bare metric, "
            "such as rocm_average_socket_power_watts."
        )
    if (name := name.strip()) not in USED:
        return []
    times_ms, values = np.array(times_ms, np.float64), np.array(values, np.float64)
    if times_ms.ndim != 1 or times_ms.shape != values.shape or not np.all((times_ms >= 0) & (times_ms < 9e12)):
        raise ValueError
    if np.any(times_ms < 1e11):
        raise TracemergeError(f"{source}: the times of {name} are not Unix milliseconds. Export the file again.")
    own = {label: normalize("NFC", str(value).strip()) for label, value in labels.items() if label != "__name__"}
    return [Metric(name, own, np.rint(times_ms).astype(np.int64) * 10**6, values)]


def note_grid(source: str, ns: Ints) -> list[Caveat]:
    """Note times that lie on a regular grid, which are a query's and not the samples' own."""
    steps = np.diff(ns)
    if len(steps) < 2 or steps.min() <= 0 or (steps % steps.min()).any():
        return []
    message = (
        f"{source} is a query's grid of {text.seconds(steps.min() / 1e9)}, on which each value is the latest earlier "
        "sample. For the samples themselves, give --omnistat URL or a file from /api/v1/export."
    )
    return [Caveat("resampled", message)]


def read_job(server: "Server", job: str | None) -> list[Metric]:
    """Fetch a job's series, host by host.

    An instant query for `selector[window]` returns the stored samples themselves. A range query would resample them,
    and is refused beyond a few thousand points.
    """
    if not job:
        raise TracemergeError(f"--omnistat {server.name} needs a job to read. Give --job ID.")
    now_s = int(time.time()) + 86400  # the server's clock may be ahead
    of_job = f"jobid={_quote(job)}"
    instances = server.ask(
        "series",
        {"match[]": f"{JOBS}{{{of_job}}}", "start": 1, "end": now_s},
        lambda name, reply: _instances(*_open_reply(name, reply)),
    )
    if not instances:
        raise TracemergeError(
            f"{server.name} knows no job {job}. Check --job, and the server's retention: VictoriaMetrics drops data "
            "older than a month unless it is started with -retentionPeriod=100y."
        )
    metrics: list[Metric] = []
    for instance in instances:
        on_host = f"instance={_quote(instance)}"
        ran = server.samples(f"{JOBS}{{{of_job},{on_host}}}", 1, now_s)
        metrics += ran
        seconds = np.unique(np.concatenate([np.zeros(0, np.int64), *(metric.ns for metric in ran)])) // SECOND
        wanted = f'{{__name__=~"{"|".join(name for name in USED if name != JOBS)}",{on_host}}}'
        # Versions differ on whether a window holds its first instant, so the pieces overlap.
        for since, until in pairwise([*seconds[::_PIECE].tolist(), *seconds[-1:].tolist()]):
            metrics += server.samples(wanted, since - 1, until + 1)
    return metrics


def _instances(series: Any, caveats: list[Caveat]) -> tuple[list[str], list[Caveat]]:
    return sorted({labels.get("instance", "") for labels in series}), caveats


def _quote(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


class Server:
    """A running Prometheus or VictoriaMetrics. `caveats` gathers its warnings."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise TracemergeError("--omnistat takes the server's address, such as http://localhost:9090.")
        login, _, place = parts.netloc.rpartition("@")
        self.name = f"{parts.scheme}://{place}{parts.path.rstrip('/')}"  # without the password, since it is published
        self._login = b64encode(unquote(login).encode()).decode()
        self.caveats: list[Caveat] = []

    def samples(self, selector: str, since_s: int, until_s: int) -> list[Metric]:
        """Fetch the stored samples of the series that a PromQL selector matches."""
        return self.ask("query", {"query": f"{selector}[{until_s - since_s}s]", "time": until_s}, _matrix)

    def ask(self, call: str, parameters: dict[str, Any], parse: Callable[[str, Any], tuple[T, list[Caveat]]]) -> T:
        """Make one call of the API, and return what `parse` finds in the reply."""
        request = Request(f"{self.name}/api/v1/{call}?{urlencode(parameters)}")
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {self._login}")
        try:
            with urlopen(request, timeout=_TIMEOUT_S) as reply:
                body = reply.read(_MOST_BYTES)
        except HTTPError as problem:
            with problem, suppress(*MALFORMED, OSError, HTTPException):
                _open_reply(self.name, json.loads(problem.read(1 << 16)))  # raises with the server's own words
            raise TracemergeError(
                f"{self.name} answered {problem.code} {problem.reason}. Give the address under which /api/v1/query "
                "is served, with user:password@ if it needs them."
            ) from None
        except (OSError, HTTPException, ValueError) as problem:
            raise TracemergeError(
                f"Cannot read {self.name}: {getattr(problem, 'reason', problem)}. Check that the server is running, "
                "and that no_proxy names it if a proxy is set."
            ) from None
        try:
            found, caveats = parse(self.name, json.loads(body))
        except MALFORMED:
            raise TracemergeError(
                f"{self.name} did not answer as Prometheus does, or its reply was cut off. Check the address."
            ) from None
        self.caveats += caveats
        return found
