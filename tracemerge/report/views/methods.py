"""A paragraph of methods for one result or for several, which says only what they know."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import FLOOR, RESOLVED
from tracemerge.model.result import Result, repeats
from tracemerge.report.views.ranking import each_row
from tracemerge.report.views.totals import run_totals
from tracemerge.report.views.wording import NOUNS, clipped

SIGNALS = {
    "power_sample": "buffered power samples",
    "power_instant": "instantaneous power",
    "power_average": "averaged power",
    "energy": "energy counter",
}
_ORIGINS = {
    "measured": "based on measurements of this family of GPU",
    "calibrated": "based on a calibration of this device",
    "published": "based on published figures",
    "assumed": "which was assumed and not measured",
}
# By the beginning of an input's format.
_PROFILERS = {
    "nsys": "Nsight Systems",
    "kineto": "the PyTorch profiler",
    "xplane": "the JAX profiler",
    "xla": "the JAX profiler",
    "rocp": "a ROCm profiler",
    "kokkos": "Kokkos Tools",
}


def hardware(sensors: pd.DataFrame) -> str:
    """Describe the sensors, as in `4 × NVIDIA H200` or `1 node sensor`."""
    counts = sensors.devices.map(len).groupby([sensors.kind, sensors.name.fillna("")]).agg(["size", "sum"])
    parts = [
        f"{devices:,} × {clipped(name)}" if name and kind == "gpu" else text.count(number, NOUNS[kind])
        for (kind, name), number, devices in each_row(counts.head(4))
    ]
    return ", ".join(parts) + " and others" * (len(counts) > len(parts))


def joined(parts: Iterable[str]) -> str:
    """List distinct parts, as in `a, b and c`."""
    *first, last = dict.fromkeys(parts)
    return f"{', '.join(first)} and {last}" if first else last


def versions(results: Sequence[Result], name: str = "tracemerge") -> list[str]:
    """List the versions of a package that merged the results, as far as they say."""
    return sorted({result.about.get("merge", {}).get("versions", {}).get(name) or "" for result in results} - {""})


def methods(result: Result) -> str:
    """Write the paragraph for one result. It is empty if nothing measured power."""
    if run_totals(result).window == "none":
        return ""
    return " ".join([*measurement([result]), *_bounds(result), gain([result])])


def measurement(results: Sequence[Result]) -> Iterator[str]:
    """Say what measured the power, and how the energy was attributed. The results must have power."""
    totals = [run_totals(result) for result in results]
    sensors = pd.concat([one.counted for one in totals], ignore_index=True)
    distinct = sensors.drop_duplicates(["host", "id"])
    usual = max((rows for _, rows in sensors.groupby(["signal", "response_origin"])), key=len)
    typical = usual[["period_s", "delay_s", "lag_s", "window_s"]].astype(float).median()
    most = f"; {len(usual):,} of the {len(sensors):,} series of readings, the others differing"
    hosts = distinct.host.nunique()
    in_all = " over all runs" * (len(distinct) > max(len(one.counted) for one in totals))
    merged_by = " ".join(["tracemerge", ", ".join(versions(results))]).strip()
    yield (
        f"Power was read from {hardware(distinct)}{f' on {hosts:,} hosts' * (hosts > 1)}{in_all} "
        f"({SIGNALS.get(usual.signal.iloc[0], 'power')}, one reading per {text.seconds(typical.period_s)}"
        f"{most * (len(usual) < len(sensors))}) and analysed with {merged_by}."
    )
    yield from _conditions(sensors)
    attributed = [result for result, one in zip(results, totals, strict=True) if one.attributed]
    served = any(result.requests.energy_j.notna().any() for result in results)
    if attributed or served:
        origin = _ORIGINS.get(usual.response_origin.iloc[0], "of unknown origin")
        yield f"The sensor's response was modelled as {_response(typical)}, {origin}."
    if len(attributed) < len(results):
        which = "In runs with no trace, energy" if attributed else "Total energy" if served else "Energy"
        yield f"{which} is the integral of the readings over time, idle power included."
    yield from _attribution(attributed)
    if served:
        yield (
            "Each prompt's time was estimated from how it delayed the requests then decoding, and the readings were "
            "regressed on the resulting schedule through the sensor's response. Decode was shared equally among the "
            "requests in it."
        )
    if skipped := [int(result.steps.skipped.sum()) for result in results if result.steps.skipped.any()]:
        steps = text.count(skipped[0], "step") if len(set(skipped)) == 1 else "the steps"
        yield f"Figures per step leave out {steps} of warm-up{' in some runs' * (len(skipped) < len(results))}."


def gain(results: Sequence[Result]) -> str:
    gains = pd.concat([run_totals(result).counted.gain_uncertainty.astype(float) for result in results])
    size = f"of about {gains.max():.0%}" if gains.notna().all() else "which is not known"
    return f"The sensor's gain error, {size}, is not included."


def extent(values: pd.Series, unit: str) -> str:
    """Write the range of some figures, as in `40 to 55 °C`."""
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (values.min(), values.max()))) + f" {unit}"


def _conditions(sensors: pd.DataFrame) -> Iterator[str]:
    gpus = sensors[sensors.kind == "gpu"]

    def partly(column: str) -> str:
        return " (where recorded)" * bool(gpus[column].isna().any())

    parts = []
    if drivers := sorted(set(gpus.driver.dropna())):
        parts.append(f"the driver version was {clipped(text.listed(drivers, 3))}{partly('driver')}")
    for column, what, unit in (
        ("power_cap_w", "power cap", "W"),
        ("temperature_start_c", "starting temperature", "°C"),
    ):
        if gpus[column].notna().any():
            parts.append(f"the {what} was {extent(gpus[column].dropna(), unit)}{partly(column)}")
    if parts:
        yield f"T{joined(parts)[1:]}."
    if len(gpus) and not drivers:
        yield "The driver version is not known."


def _response(sensor: pd.Series) -> str:
    parts = {"a delay": sensor.delay_s, "a first-order lag": sensor.lag_s, "an averaging window": sensor.window_s}
    named = [f"{part} of {text.seconds(float(f'{value:.2g}'))}" for part, value in parts.items() if abs(value) > 1e-5]
    return joined(named or ["immediate"])


def _attribution(results: Sequence[Result]) -> Iterator[str]:
    traced = [result for result in results if result.basis == "launches"]
    formats = {given.format for result in results for given in result.inputs}
    if profilers := [name for form, name in _PROFILERS.items() if any(one.startswith(form) for one in formats)]:
        yield f"The program was traced with {joined(profilers)}."
    if traced:
        yield (
            "The readings were regressed on each kernel's traced activity, passed through the sensor's response, and "
            "the residuals were returned to the work then running, so that energy is conserved. A kernel's energy "
            "includes the idle power drawn while it ran."
        )
    if any(len(result.regions) for result in traced):
        yield "A region is charged with the work launched inside it, and its cost adds the idle energy meanwhile."
    if len(traced) < len(results):
        yield (
            f"{'Where there was' if traced else 'With'} no trace of device activity, each region was charged with the "
            "energy drawn while it was open, idle included, which assumes that it waits for its device work."
        )
    sums = [result.sensors[["replayed_j", "replayed_measured_j"]].astype(float).sum() for result in results]
    if replayed := [one for one in sums if one.replayed_measured_j > 0]:
        replayed_j, measured_j = pd.DataFrame(replayed).sum()
        yield (
            f"{'For some runs, k' if len(replayed) < len(results) else 'K'}ernels' powers were also measured by "
            "replay, which repeats their launches in place, and entered the regression as a Gaussian prior. Before any "
            f"scaling, the replayed kernels' energy was {abs(replayed_j / measured_j - 1):.1%} "
            f"{'above' if replayed_j > measured_j else 'below'} that measured for them in the traced run."
        )


def _bounds(result: Result) -> Iterator[str]:
    if repeats(result) > 1:
        yield f"The program ran {repeats(result):,} times, and totals are sums over all of those runs."
    if run_totals(result).attributed:
        yield (
            "Intervals are 95% bounds from the fit's covariance, widened for correlated residuals and timing error, "
            f"and at least ±{FLOOR:.0%}. They cover the attribution within one recording, and not the spread between "
            f"runs. A figure is called resolved if its half-width is at most {RESOLVED:.0%}."
        )
    elif result.requests.energy_j.notna().any():
        yield "Intervals are 95% bounds on that attribution within one recording, and not the spread between runs."
