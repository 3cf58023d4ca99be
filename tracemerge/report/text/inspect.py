"""What `inspect` found, as text."""

from typing import Any

from rich.text import Text

from tracemerge import text
from tracemerge.report.text.terminal import plain


def render(found: dict[str, Any]) -> Text:
    lines = [f"Format: {found['format']}"]
    if found["hosts"]:
        lines.append(f"Hosts: {', '.join(found['hosts'])}")
    first = found["first_kernel_unix_ns"]
    timing = f", {text.seconds(found['kernel_ns'] / 1e9)} in all" * bool(found["kernels"])
    lines.append(f"Kernels: {found['kernels']:,}{timing}{f', the first at {text.date(first)}' if first else ''}")
    lines += [f"Ranges: {found['ranges']:,}", f"API calls: {found['calls']:,}"]
    if found["requests"]:
        lines.append(f"Requests: {found['requests']:,}")
    if metrics := found["counters"]:
        counts = f"{text.count(len(metrics), 'metric')} of {text.count(found['counted_launches'], 'kernel call')}"
        lines.append(f"Hardware counters: {counts}: {text.listed(metrics)}")
    for gpu in found["gpus"]:
        known = " ".join(filter(None, (gpu["name"], gpu["pci_bus_id"], gpu["uuid"]))) or "not identified"
        lines.append(f"GPU: {known}: {text.count(gpu['kernels'], 'kernel')}")
    for series in found["series"]:
        joules = "" if series["energy_j"] is None else f", {series['energy_j']:,.1f} J"
        lines.append(
            f"Series: {series['device']} {series['signal']}: {text.count(series['readings'], 'reading')}{joules}"
        )
    lines += [f"{one['level'].title()} [{one['code']}] {one['message']}" for one in found["warnings"]]
    return plain("\n".join(lines))
