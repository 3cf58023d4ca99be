"""A run's energy in the units that people report: kilowatt-hours, money and carbon, by the user's own factors."""

import math
from typing import Any

from tracemerge import text
from tracemerge.model.result import Result
from tracemerge.report.views.totals import RunTotals
from tracemerge.report.views.wording import NOUNS

_J_PER_KWH = 3.6e6
_LARGE_J = 36_000  # 0.01 kWh


def _rounded(value: float) -> str:
    return text.rounded(value, value / 50)  # a sensor's gain supports no more digits


def in_kwh(joules: float) -> str:
    """Write a large energy again, as in ` (1.25 kWh)`, to follow its joules. A small one gives nothing."""
    return f" ({_rounded(joules / _J_PER_KWH)} kWh)" if joules >= _LARGE_J else ""


def footprint(result: Result, totals: RunTotals) -> dict[str, Any]:
    """Convert the headline's energy. What needs a factor that was not given, or power that was not read, is None."""
    factors, kwh = result.about.get("factors", {}), float(totals.total_j) / _J_PER_KWH
    facility_kwh = kwh * factors.get("pue", 1)
    figures = {
        "energy_kwh": kwh,
        "facility_kwh": kwh * factors.get("pue", math.nan),
        "cost": facility_kwh * factors.get("price", math.nan),
        "carbon_g": facility_kwh * factors.get("carbon", math.nan),
    }
    return {key: value if math.isfinite(value) else None for key, value in figures.items()}


def footprint_words(result: Result, totals: RunTotals) -> str:
    """Say what the run cost and emitted, and what that leaves out. With no factors, say nothing."""
    factors, found = result.about.get("factors"), footprint(result, totals)
    if not factors or found["energy_kwh"] is None:
        return ""
    parts = [f"{_rounded(found['energy_kwh'])} kWh"]
    if found["facility_kwh"] is not None:
        parts.append(f"{_rounded(found['facility_kwh'])} kWh at a PUE of {factors['pue']:g}")
    if found["cost"] is not None:
        parts.append(f"a cost of {_rounded(found['cost'])} at {factors['price']:g} a kWh")
    if (grams := found["carbon_g"]) is not None:
        mass = f"{_rounded(grams / 1000)} kg" if grams >= 1000 else f"{_rounded(grams)} g"
        parts.append(f"{mass} of CO2e at {factors['carbon']:g} g a kWh")
    kind = totals.counted.kind.iloc[0]
    rest = "the network and storage" if kind == "node" else "the rest of the machine"
    return (
        f"Footprint: {'; '.join(parts)}. Only the measured devices count "
        f"({text.count(len(totals.counted), NOUNS[kind])}), and not {rest}."
    )
