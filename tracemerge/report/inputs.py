"""The reports of one input by itself, before any merge: what a file holds, a replay's kernels, and a calibration."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from tracemerge import text
from tracemerge.model.calibration import Calibration, MeasuredResponse
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.report import figures
from tracemerge.report.document import (
    USEFUL,
    Block,
    Code,
    Column,
    Document,
    Figure,
    Name,
    Paragraph,
    Section,
    Table,
    Warnings,
)

_REPLAYED_ROWS = 20
_NOTABLE = 0.02  # of a kernel's power, which its after-effect must surely exceed to be named
_AS_JSON = Code("inspect --json")


def _one_section(title: str, blocks: Sequence[Block], warnings: Sequence[Mapping[str, Any]]) -> Document:
    caveats = Warnings([Caveat(**caveat) for caveat in warnings])
    return Document(title, [Section("contents", "", [*blocks, caveats], place="opening")])


def describe_file(found: Mapping[str, Any]) -> Document:
    """Describe what `inspect` found."""
    if "replay" in found:
        return describe_replay(found["replay"])
    lines = [f"Hosts: {', '.join(found['hosts'])}"] if found["hosts"] else []
    kernels = f"Kernels: {found['kernels']:,}"
    if found["kernels"]:
        kernels += f", {text.seconds(found['kernel_ns'] / 1e9)} in all"
    if first := found["first_kernel_unix_ns"]:
        kernels += f", the first at {text.date(first)}"
    lines += [kernels, f"Ranges: {found['ranges']:,}", f"API calls: {found['calls']:,}"]
    if found["requests"]:
        lines.append(f"Requests: {found['requests']:,}")
    if metrics := found["counters"]:
        counts = f"{text.count(len(metrics), 'metric')} of {text.count(found['counted_launches'], 'kernel call')}"
        lines.append(f"Hardware counters: {counts}: {text.listed(metrics)}")
    for gpu in found["gpus"]:
        known = " ".join(filter(None, (gpu["name"], gpu["pci_bus_id"], gpu["uuid"]))) or "not identified"
        lines.append(f"GPU: {known}: {text.count(gpu['kernels'], 'kernel')}")
    for one in found["series"]:
        joules = "" if one["energy_j"] is None else f", {one['energy_j']:,.1f} J"
        lines.append(f"Series: {one['device']} {one['signal']}: {text.count(one['readings'], 'reading')}{joules}")
    return _one_section(f"Format: {found['format']}", list(map(Paragraph, lines)), found["warnings"])


class _Replayed(NamedTuple):
    """A row of `KernelPowers.kernels`."""

    name: str
    energy_j: float
    time_s: float
    launches: int
    trials: int
    resolved: bool
    power_w: float
    low_w: float
    high_w: float


def describe_replay(found: Mapping[str, Any]) -> Document:
    """Describe a replay by itself, from `KernelPowers.as_data`."""
    data = pd.DataFrame(found["kernels"])
    rows, total_j = figures.typed_rows(_Replayed, data.head(_REPLAYED_ROWS)), data.energy_j.sum()

    def share(joules: float) -> Figure:
        return figures.share(joules, total_j, 0)

    limits = figures.PowerLimits(found["power_cap_w"] or math.nan)
    watts = [replace(figures.bounded(row.power_w, row.low_w, row.high_w), unresolved=not row.resolved) for row in rows]
    columns = [
        Column("Kernel", [Name(row.name) for row in rows]),
        Column("Share", [share(row.energy_j) for row in rows]),
        Column("Power", list(map(limits.explained, watts)), "W"),
        Column("Energy per launch", list(map(_per_launch, rows))),
        Column("Time", [figures.seconds(row.time_s / row.launches) for row in rows], "", USEFUL),
        Column("Trials", [figures.number(row.trials) for row in rows], "", USEFUL),
    ]
    others = f"The others have {share(data.energy_j.iloc[len(rows) :].sum())} of the energy. {_AS_JSON} lists all."
    blocks: list[Block] = [
        Table("kernels", columns, data, note="Bounds are 95%, without the sensor's gain error.", others=others),
        Paragraph(f"{found['resolved_share']:.1%} of the kernels' energy is in resolved rows.", "finding"),
    ]
    if (closure := found["closure"]) is not None:
        words = f"Closure: the kernels add up to {closure:+.1%} from what was measured while they ran as usual."
        blocks.append(Paragraph(words, "finding"))
    for note, left in data.groupby("note", sort=False):
        names = text.listed(left.name, 3)
        blocks.append(
            Paragraph(f"Not measured, as {note}: {names} (about {share(left.energy_j.sum())} of the energy).")
        )
    if "after_effects" in found:
        blocks += _after_effects(found["after_effects"], dict(zip(data.name, data.power_w, strict=True)))
    counts = f"{text.count(len(data), 'kernel')}, {text.count(data.trials.sum(), 'trial')}"
    return _one_section(
        f"Replay on {found['gpu']}: {counts} in {text.seconds(found['spent_s'])}", blocks, found["warnings"]
    )


def _per_launch(row: _Replayed) -> Figure:
    launch_s = row.time_s / row.launches
    prefix, scale = text.prefix(row.power_w * launch_s)
    return figures.bounded(row.power_w * launch_s, row.low_w * launch_s, row.high_w * launch_s, f"{prefix}J", scale)


def _after_effects(rows: list[dict[str, Any]], power_w: Mapping[str, float]) -> Iterator[Paragraph]:
    """Name the after-effects that change the picture, and say how far the long bursts got."""
    measured = [row for row in rows if row["long_bursts"]]
    notable = [
        row for row in measured if max(row["after_low_w"], -row["after_high_w"]) > _NOTABLE * power_w[row["name"]]
    ]
    for row in notable:
        watts = text.bounded(row["after_w"], row["after_low_w"], row["after_high_w"])
        share = row["after_w"] / power_w[row["name"]]
        yield Paragraph(
            f"{row['name']} has an after-effect of {watts} W, or {share:+.0%} on its power above.", "finding"
        )
    if not measured:
        yield Paragraph("No long burst showed an after-effect's size.")
    elif len(measured) > len(notable):
        kernels = text.count(len(measured) - len(notable), "other kernel" if notable else "kernel")
        yield Paragraph(
            [f"Long bursts found no sure after-effect in {kernels}. ", _AS_JSON, " gives the bounds."], "note"
        )
    for note in dict.fromkeys(row["note"] for row in rows if row["note"]):
        names = text.listed((row["name"] for row in rows if row["note"] == note), 3)
        yield Paragraph(f"After-effect not measured, as {note}: {names}.")


def describe_calibrations(calibrations: Sequence[Calibration]) -> Document:
    return Document("Calibration", [_calibration(one) for one in calibrations])


def _calibration(calibration: Calibration) -> Section:
    signals, title = calibration.signals, " ".join(filter(None, (calibration.name, calibration.sensor)))
    columns = [
        Column("Signal", [row.signal for row in signals]),
        Column("Period", [figures.seconds(row.period_s) for row in signals]),
        Column("Delay", [_milliseconds(row.delay_s, row.delay_sd_s) for row in signals]),
        Column("Smoothing", list(map(_smoothing, signals))),
        Column("Residual", [figures.number(row.residual_w, ".1f") for row in signals], "W", USEFUL),
        Column("Gain", list(map(_gain, signals))),
    ]
    note = "± is a 95% interval. A lag is a first-order time constant, and a mean is over that long a time."
    findings = []
    if gain := next((row.gain for row in signals if row.gain), None):
        error = f"{abs(gain - 1):.1%} {'low' if gain < 1 else 'high'}"
        findings.append(f"Under load it reads {error}, if the meter is right. Merge does not correct for that.")
    for reason in dict.fromkeys(row.unfit for row in signals if row.unfit):
        names = ", ".join(row.signal for row in signals if row.unfit == reason)
        findings.append(f"Not for the profile: {names}, as {reason}.")
    if calibration.saved:
        outcome = f"Saved {calibration.saved}. Later recordings of this GPU carry it, and merge uses it."
    elif calibration.device:
        outcome = "Nothing was saved."
    else:
        outcome = "Nothing was saved: the files do not say which GPU this is. Log its UUID with its power."
    blocks: list[Block] = [Table("signals", columns, pd.DataFrame(signals), title, note=note)]
    blocks += [*(Paragraph(words, "finding") for words in findings), Warnings(calibration.warnings), Paragraph(outcome)]
    return Section("sensor", title, blocks)


def _milliseconds(seconds: float, sd_s: float) -> Figure:
    if sd_s > 1:
        return Figure("unclear", seconds)
    return figures.bounded(seconds, seconds - Z95 * sd_s, seconds + Z95 * sd_s, "ms", 1e-3)


def _smoothing(row: MeasuredResponse) -> str:
    if Z95 * row.shape_sd > 1:
        return "unclear"
    widths = {"lag": row.lag_s, "mean": row.window_s}
    return ", ".join(f"{_milliseconds(s, s * row.shape_sd)} {name}" for name, s in widths.items() if s) or "none"


def _gain(row: MeasuredResponse) -> Figure:
    if not row.gain or row.gain_sd is None:
        return figures.MISSING
    return Figure(f"{row.gain:.3f} ± {Z95 * row.gain_sd:.3f}", row.gain)
