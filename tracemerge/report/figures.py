"""Numbers as reports write them, with no more digits than their bounds support."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import is_resolved
from tracemerge.model.schema.energy import EnergyRow
from tracemerge.report.document import Figure

MISSING = Figure("–")
_PLAIN_J = (0.1, 100_000)  # energies in this range are written without a prefix
Row = TypeVar("Row", bound=tuple[Any, ...])


def typed_rows(row: type[Row], frame: pd.DataFrame) -> list[Row]:
    """List the rows of a frame that has no schema, as a NamedTuple whose fields are some of its columns."""
    make: Callable[[Iterable[Any]], Row] = row._make  # type: ignore[attr-defined]
    return [make(values) for values in frame[list(row.__annotations__)].to_numpy(object).tolist()]


def number(value: float | None, form: str = ",.0f") -> Figure:
    """Write a number by a format specification. The default suits a count."""
    return MISSING if value is None or math.isnan(value) else Figure(format(value, form), value)


def seconds(value: float) -> Figure:
    return Figure(text.seconds(value), value)


def rounded(value: float, half_width: float | None = None, unit: str = "") -> Figure:
    """Write a figure that has no bounds of its own, to the digits that a half-width supports."""
    return MISSING if math.isnan(value) else Figure(f"{text.rounded(value, half_width)} {unit}".rstrip(), value)


def bounded(value: float, low: float, high: float, unit: str = "", scale: float = 1) -> Figure:
    """Write a figure with its bounds. `scale` is what the unit's prefix stands for."""
    written = f"{text.bounded(value / scale, low / scale, high / scale)} {unit}".rstrip()
    return MISSING if math.isnan(value) else Figure(written, value, low, high)


def work(row: EnergyRow, unit: str = "") -> Figure:
    """Write the energy of a row's work, which is resolved if the result says so."""
    if row.high_j == 0:
        return Figure(f"0 {unit}".rstrip(), 0)
    figure = bounded(row.energy_j, row.low_j, row.high_j, unit)
    return replace(figure, unresolved=is_unresolved(row), by_replay=row.resolved_by == "replay")


def is_unresolved(row: EnergyRow) -> bool:
    """A row that did no work has nothing to resolve."""
    return not row.resolved and row.energy_j >= 0 and row.high_j > 0


@dataclass(frozen=True)
class PowerLimits:
    """The watts that a reader takes for the most that one GPU can draw. Either may be NaN."""

    cap_w: float = math.nan
    peak_w: float = math.nan  # the highest reading

    def explained(self, watts: Figure) -> Figure:
        """Add to a power that exceeds a limit the note that says how it can."""
        if watts.value > self.cap_w:
            note = f"The {self.cap_w:,.0f} W cap limits only the mean power, so brief work can draw more."
            return replace(watts, note=note)
        if math.isnan(self.cap_w) and watts.value > 1.05 * self.peak_w:
            return replace(watts, note="A kernel can exceed the highest reading, which is a mean over many.")
        return watts


NO_LIMITS = PowerLimits()


def power(row: EnergyRow, unit: str = "", limits: PowerLimits = NO_LIMITS) -> Figure:
    """Write the mean power while a row's work ran."""
    if not row.time_s > 0:
        return MISSING
    return limits.explained(bounded(row.power_w, row.low_j / row.time_s, row.high_j / row.time_s, unit))


def joules(value: float, low: float, high: float) -> Figure:
    """Write an energy that has no `resolved` column, in a unit that suits even a token or an instruction."""
    if math.isnan(value):
        return MISSING
    prefix, scale = ("", 1) if _PLAIN_J[0] <= abs(value) < _PLAIN_J[1] else text.prefix(value)
    if math.isnan(low):
        return Figure(f"{text.rounded(value / scale, value / scale / 10)} {prefix}J", value, unresolved=True)
    return replace(bounded(value, low, high, f"{prefix}J", scale), unresolved=not is_resolved(value, low, high))


def cost_half_width(cost_j: Any, low_j: Any, high_j: Any) -> Any:
    """Give the half-width for costs, single or in arrays. Idle energy has no bounds, so alone it gets few digits."""
    return np.where(high_j == 0, cost_j / 10, np.fmax((high_j - low_j) / 2, cost_j / 100))[()]


def share(part: float, whole: float, half_width: float = math.inf) -> Figure:
    """Write a percentage, with a decimal only where the part's half-width supports it."""
    if not whole > 0 or math.isnan(part):
        return MISSING
    fraction, decimals = part / whole, 0 if half_width >= 0.015 * whole else 1
    least = 10.0**-decimals
    written = f"<{least:g}%" if 0 < 100 * fraction < least / 2 else f"{fraction:.{decimals}%}"
    return Figure(written, fraction, is_share=True)


def excess(fraction: float) -> Figure:
    """Write how far a figure lies above or below another, as a signed percentage."""
    if not math.isfinite(fraction):
        return MISSING
    return Figure(f"{fraction:+.0%}" if abs(fraction) > 0.005 else "0%", fraction)
