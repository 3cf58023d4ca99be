"""A replay's own table of kernels, from KernelPowers.as_data."""

from collections.abc import Iterator, Mapping
from typing import Any

from tracemerge import text
from tracemerge.model.errors import Caveat
from tracemerge.report.text.blocks import Line, Listing, Row, Section, warning_lines

_SHOWN = 20
_NOTABLE = 0.02  # of a kernel's power, which its after-effect must surely exceed to be named


def section(found: Mapping[str, Any]) -> Section:
    kernels = found["kernels"]
    total_j, trials = (sum(row[key] for row in kernels) for key in ("energy_j", "trials"))

    def share(rows: list[Any]) -> str:
        return f"{sum(row['energy_j'] for row in rows) / total_j:.1%}"

    counts = f"{text.count(len(kernels), 'kernel')}, {text.count(trials, 'trial')} in {text.seconds(found['spent_s'])}"
    rows = [Row(row["name"], {"Share": share([row])} | _cells(row)) for row in kernels[:_SHOWN]]
    parts: Section = [Line(f"Replay on {found['gpu']}: {counts}", "title"), Listing("Kernel", rows, ("Trials", "Time"))]
    if rest := kernels[_SHOWN:]:
        parts.append(Line(f"{len(rest):,} more have {share(rest)} of the energy. `inspect --json` lists all.", "note"))
    parts.append(Line(f"{found['resolved_share']:.1%} of the kernels' energy is in resolved rows.", "finding"))
    if found["closure"] is not None:
        words = (
            f"Closure: the kernels add up to {found['closure']:+.1%} from what was measured while they ran as usual."
        )
        parts.append(Line(words, "finding"))
    for note in dict.fromkeys(row["note"] for row in kernels if row["note"]):
        left = [row for row in kernels if row["note"] == note]
        names = text.listed((row["name"] for row in left), 3)
        parts.append(Line(f"Not measured, as {note}: {names} (about {share(left)} of the energy)."))
    if "after_effects" in found:
        parts.extend(_after_effects(found["after_effects"], {row["name"]: row["power_w"] for row in kernels}))
    parts.append(Line("Bounds are 95%, without the sensor's gain error. ? marks rows not resolved to 10%.", "note"))
    return [*parts, *warning_lines([Caveat(**caveat) for caveat in found["warnings"]])]


def _after_effects(rows: list[Any], power_w: Mapping[str, float]) -> Iterator[Line]:
    """Name the after-effects that change the picture, and say how far the long bursts got."""
    measured = [row for row in rows if row["long_bursts"]]
    notable = [
        row for row in measured if max(row["after_low_w"], -row["after_high_w"]) > _NOTABLE * power_w[row["name"]]
    ]
    for row in notable:
        watts = text.bounded(row["after_w"], row["after_low_w"], row["after_high_w"])
        share = row["after_w"] / power_w[row["name"]]
        yield Line(f"{row['name']} has an after-effect of {watts} W, or {share:+.0%} on its power above.", "finding")
    if not measured:
        yield Line("No long burst showed an after-effect's size.")
    elif len(measured) > len(notable):
        kernels = text.count(len(measured) - len(notable), "other kernel" if notable else "kernel")
        yield Line(f"Long bursts found no sure after-effect in {kernels}. `inspect --json` gives the bounds.", "note")
    for note in dict.fromkeys(row["note"] for row in rows if row["note"]):
        names = text.listed((row["name"] for row in rows if row["note"] == note), 3)
        yield Line(f"After-effect not measured, as {note}: {names}.")


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    prefix, scale = text.prefix(row["launch_j"])
    launch = text.bounded(*(row[key] / scale for key in ("launch_j", "launch_low_j", "launch_high_j")))
    return {
        "Power W": "? " * (not row["resolved"]) + text.bounded(row["power_w"], row["low_w"], row["high_w"]),
        "Energy per launch": f"{launch} {prefix}J",
        "Time": text.seconds(row["time_s"] / row["launches"]),
        "Trials": f"{row['trials']:,}",
    }
