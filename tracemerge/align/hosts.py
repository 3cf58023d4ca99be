"""Which host each capture belongs to."""

from collections.abc import Sequence

from tracemerge.model.capture import Capture
from tracemerge.model.errors import ONE_RUN, TracemergeError
from tracemerge.model.options import AlignOptions


def by_host(captures: Sequence[Capture], options: AlignOptions) -> dict[str | None, list[Capture]]:
    """A GPU's UUID outranks the host name, which differs inside a container."""
    owners = {
        device.uuid: capture.host
        for capture in sorted(captures, key=lambda capture: bool(capture.sensors))
        for device in capture.devices
        if device.uuid and capture.host
    }
    hosts = [
        next((owners[device.uuid] for device in capture.devices if device.uuid in owners), capture.host)
        for capture in captures
    ]
    named = sorted({host for host in hosts if host})
    grouped: dict[str | None, list[Capture]] = {}
    for capture, host in zip(captures, hosts, strict=True):
        if host is None and len(named) > 1:
            raise TracemergeError(f"{capture.source} names no host, and the other inputs name {', '.join(named)}.")
        grouped.setdefault(host or next(iter(named), None), []).append(capture)
    if any(c.sensors for c in captures) and any(c.traced_span for c in captures):
        _require_common_host(grouped)
    return grouped


def _require_common_host(grouped: dict[str | None, list[Capture]]) -> None:
    traced = {host: c.source for host, captures in grouped.items() for c in captures if c.traced_span}
    measured = {host: c.source for host, captures in grouped.items() for c in captures if c.sensors}
    if not traced.keys() & measured.keys():
        (trace_host, trace), (power_host, power) = next(iter(traced.items())), next(iter(measured.items()))
        raise TracemergeError(
            f"{trace} comes from host {trace_host} and {power} from {power_host}, with no GPU in common. {ONE_RUN}"
        )
