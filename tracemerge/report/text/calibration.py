"""A calibration, for people and for scripts."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from tracemerge import text
from tracemerge.model.calibration import Calibration, MeasuredResponse
from tracemerge.model.confidence import Z95
from tracemerge.report.text.blocks import Line, Listing, Row, Section, warning_lines


def as_json(calibrations: Sequence[Calibration]) -> str:
    sensors = [asdict(one) | {"warnings": [caveat.stored() for caveat in one.warnings]} for one in calibrations]
    return json.dumps({"format": 1, "sensors": sensors}, indent=1, default=str)


def section(calibration: Calibration) -> Section:
    signals = calibration.signals
    parts: Section = [
        Line(" ".join(filter(None, (calibration.name, calibration.sensor))), "title"),
        Listing("Signal", [_row(signal) for signal in signals], ("Residual",)),
        Line("± is a 95% interval. A lag is a first-order time constant, and a mean is over that long a time.", "note"),
    ]
    if gain := next((signal.gain for signal in signals if signal.gain), None):
        error = f"{abs(gain - 1):.1%} {'low' if gain < 1 else 'high'}"
        words = f"Under load it reads {error}, if the meter is right. Merge does not correct for that."
        parts.append(Line(words, "finding"))
    for reason in dict.fromkeys(signal.unfit for signal in signals if signal.unfit):
        names = ", ".join(signal.signal for signal in signals if signal.unfit == reason)
        parts.append(Line(f"Not for the profile: {names}, as {reason}.", "finding"))
    parts += warning_lines(calibration.warnings)
    if calibration.saved:
        parts.append(Line(f"Saved {calibration.saved}. Later recordings of this GPU carry it, and merge uses it."))
    elif calibration.device:
        parts.append(Line("Nothing was saved."))
    else:
        parts.append(Line("Nothing was saved: the files do not say which GPU this is. Log its UUID with its power."))
    return parts


def _row(signal: MeasuredResponse) -> Row:
    shapes = {"lag": signal.lag_s, "mean": signal.window_s}
    smoothing = [f"{_ms(width, width * signal.shape_sd)} {name}" for name, width in shapes.items() if width]
    cells = {
        "Period": text.seconds(signal.period_s),
        "Delay": _ms(signal.delay_s, signal.delay_sd_s),
        "Smoothing": "unclear" if Z95 * signal.shape_sd > 1 else ", ".join(smoothing) or "none",
        "Residual": f"{signal.residual_w:.1f} W",
    }
    if signal.gain and signal.gain_sd is not None:
        cells["Gain"] = f"{signal.gain:.3f} ± {Z95 * signal.gain_sd:.3f}"
    return Row(signal.signal, cells)


def _ms(seconds: float, sd_s: float) -> str:
    if sd_s > 1:
        return "unclear"
    return f"{text.bounded(1e3 * seconds, 1e3 * (seconds - Z95 * sd_s), 1e3 * (seconds + Z95 * sd_s))} ms"
