"""A paragraph of methods for one result or for several, which says only what they know."""

from collections.abc import Iterator, Sequence

import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import FLOOR, RESOLVED
from tracemerge.model.result import Result, repeats
from tracemerge.report.names import one_line, sensor_count
from tracemerge.totals.headline import footprint, node_sensors, run_totals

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
    "otf2": "Score-P",
}
# By the beginning of a sensor's id.
_METERS = {"cray:": "HPE Cray's pm_counters", "rapl:": "RAPL"}
_MOST_MODELS = 4


def hardware(sensors: pd.DataFrame) -> str:
    """Describe the sensors, as in `4 × NVIDIA H200` or `1 node sensor`."""
    models = list(sensors.fillna({"name": ""}).groupby(["kind", "name"]).devices)
    parts = []
    for key, devices in models[:_MOST_MODELS]:
        kind, name = map(str, key)
        words = f"{len(devices):,} × {one_line(name)}" if name and kind == "gpu" else sensor_count(len(devices), kind)
        dies = devices.map(len).sum()  # one card may be several, as an MI250X is
        parts.append(f"{words} ({dies:,} devices)" if name and kind == "gpu" and dies > len(devices) else words)
    return ", ".join(parts) + (" and others" if len(models) > _MOST_MODELS else "")


def versions(results: Sequence[Result], name: str = "tracemerge") -> list[str]:
    """List the versions of a package that merged the results, as far as they say."""
    return sorted({result.about.get("merge", {}).get("versions", {}).get(name) or "" for result in results} - {""})


def extent(values: pd.Series, unit: str) -> str:
    """Write the range of some figures, as in `40 to 55 °C`."""
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (values.min(), values.max()))) + f" {unit}"


def roughly(value: float) -> str:
    """Write a figure to 2%, since a sensor's gain supports no more digits."""
    return text.rounded(value, value / 50)


def for_result(result: Result) -> str:
    """Write the paragraph for one result. It is empty if nothing measured power."""
    totals = run_totals(result)
    if totals.window == "none":
        return ""
    sentences = list(measurement([result]))
    if repeats(result) > 1:
        sentences.append(f"The program ran {repeats(result):,} times, and totals are sums over all of those runs.")
    if totals.attributed:
        sentences.append(
            "Intervals are 95% bounds from the fit's covariance, widened for correlated residuals and timing error, "
            f"and at least ±{FLOOR:.0%}. They cover the attribution within one recording, and not the spread between "
            f"runs. A figure is called resolved if its half-width is at most {RESOLVED:.0%}."
        )
    elif result.requests.energy_j.notna().any():
        sentences.append(
            "Intervals are 95% bounds on that attribution within one recording, and not the spread between runs."
        )
    return " ".join([*sentences, text.sentence_case(gain([result]))])


def measurement(results: Sequence[Result]) -> Iterator[str]:
    """Say what measured the power, and how the energy was attributed. The results must have power."""
    totals = [run_totals(result) for result in results]
    sensors = pd.concat([one.counted for one in totals], ignore_index=True)
    distinct = sensors.drop_duplicates(["host", "id"])
    usual = max((rows for _, rows in sensors.groupby(["signal", "response_origin"])), key=len)
    typical = usual[["period_s", "delay_s", "lag_s", "window_s"]].median()
    source = hardware(distinct)
    if distinct.host.nunique() > 1:
        source += f" on {distinct.host.nunique():,} hosts"
    if len(distinct) > max(len(one.counted) for one in totals):
        source += " over all runs"
    signal = f"{SIGNALS.get(usual.signal.iloc[0], 'power')}, one reading per {text.seconds(typical.period_s)}"
    if len(usual) < len(sensors):
        signal += f"; {len(usual):,} of the {len(sensors):,} series of readings, the others differing"
    merged_by = f"tracemerge {', '.join(versions(results))}".strip()
    yield f"Power was read from {source} through {_meter(sensors)} ({signal}) and analysed with {merged_by}."
    if len(nodes := pd.concat(map(node_sensors, results))) and (sensors.kind != "node").all():
        yield (
            f"The whole node's energy was read from {_meter(nodes)} ({SIGNALS.get(nodes.signal.iloc[0], 'power')}, one "
            f"reading per {text.seconds(nodes.period_s.median())}), and includes the GPUs'."
        )
    yield from _conditions(sensors[sensors.kind == "gpu"])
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
        yield f"Figures per step leave out {steps} of warm-up{' in some runs' if len(skipped) < len(results) else ''}."


def _meter(sensors: pd.DataFrame) -> str:
    """Name what measured. A GPU's own sensor is the one that has its model's name."""
    names = []
    for sensor, kind, model in zip(sensors.id, sensors.kind, sensors.name.notna(), strict=True):
        known = next((name for start, name in _METERS.items() if sensor.startswith(start)), None)
        names.append(known or ("the on-board sensor" if kind == "gpu" and model else f"the meter “{one_line(sensor)}”"))
    return text.listed(names, 2)


def gain(results: Sequence[Result]) -> str:
    """Say that the gain error is left out, in a sentence that starts in lower case."""
    gains = pd.concat([run_totals(result).counted.gain_uncertainty for result in results])
    size = f"of about {gains.max():.0%}" if gains.notna().all() else "which is not known"
    return f"the sensor's gain error, {size}, is not included."


def _conditions(gpus: pd.DataFrame) -> Iterator[str]:
    drivers = sorted(set(gpus.driver.dropna()))
    clauses = {
        "driver": f"the driver version was {one_line(text.listed(drivers, 3))}",
        "power_cap_w": f"the power cap was {extent(gpus.power_cap_w, 'W')}",
        "busy_clock_hz": f"the core clock under load was {extent(gpus.busy_clock_hz / 1e6, 'MHz')}",
        "temperature_start_c": f"the starting temperature was {extent(gpus.temperature_start_c, '°C')}",
    }
    known = [
        clause if gpus[column].notna().all() else f"{clause} (where recorded)"
        for column, clause in clauses.items()
        if gpus[column].notna().any()
    ]
    if known:
        yield f"{text.sentence_case(text.joined(known))}."
    if len(gpus) and not drivers:
        yield "The driver version is not known."


def _response(sensor: pd.Series) -> str:
    parts = {"a delay": sensor.delay_s, "a first-order lag": sensor.lag_s, "an averaging window": sensor.window_s}
    named = [f"{part} of {text.seconds(float(f'{value:.2g}'))}" for part, value in parts.items() if abs(value) > 1e-5]
    return text.joined(named or ["immediate"])


def _attribution(results: Sequence[Result]) -> Iterator[str]:
    traced = [result for result in results if result.basis == "launches"]
    formats = {given.format for result in results for given in result.inputs}
    if profilers := [name for form, name in _PROFILERS.items() if any(one.startswith(form) for one in formats)]:
        yield f"The program was traced with {text.joined(profilers)}."
    if traced:
        yield (
            "The readings were regressed on each kernel's traced activity, passed through the sensor's response, and "
            "the residuals were returned to the work then running, so that energy is conserved. A kernel's energy "
            "includes the idle power drawn while it ran."
        )
    if any(result.sensors.prior_share.max() > 0 for result in traced):
        yield (
            "Where the readings could not tell kernels apart, the split among them rests on a Gaussian-process prior "
            "on their power, learned from replayed kernels by their kind and launch. The intervals include its error."
        )
    if any(result.sensors.sampling_j.sum() > 0 for result in traced):
        yield "The profiler sampled GPU metrics, which itself adds a few percent to the GPU's power."
    if any(len(result.regions) for result in traced):
        yield "A region is charged with the work launched inside it, and its cost adds the idle energy meanwhile."
    if len(traced) < len(results):
        yield (
            f"{'Where there was' if traced else 'With'} no trace of device activity, each region was charged with the "
            "energy drawn while it was open, idle included, which assumes that it waits for its device work."
        )
    sums = [result.sensors[["replayed_j", "replayed_measured_j"]].sum() for result in results]
    if replayed := [one for one in sums if one.replayed_measured_j > 0]:
        replayed_j, measured_j = pd.DataFrame(replayed).sum()
        yield (
            f"{'For some runs, kernels' if len(replayed) < len(results) else 'Kernels'}' powers were also measured by "
            "replay, which repeats their launches in place, and entered the regression as a Gaussian prior. Before any "
            f"scaling, the replayed kernels' energy was {abs(replayed_j / measured_j - 1):.1%} "
            f"{'above' if replayed_j > measured_j else 'below'} that measured for them in the traced run."
        )


def footprint_sentence(result: Result) -> str:
    """Say what the run cost and emitted, and what that leaves out. With no factors, say nothing."""
    if not (factors := result.about.get("factors")):
        return ""
    totals = run_totals(result)
    energy_kwh, facility_kwh, money, grams = footprint(result, totals)
    if energy_kwh is None:
        return ""
    parts = [f"{roughly(energy_kwh)} kWh"]
    if facility_kwh is not None:
        parts.append(f"{roughly(facility_kwh)} kWh at a PUE of {factors['pue']:g}")
    if money is not None:
        parts.append(f"a cost of {roughly(money)} at {factors['price']:g} a kWh")
    if grams is not None:
        mass = f"{roughly(grams / 1000)} kg" if grams >= 1000 else f"{roughly(grams)} g"
        parts.append(f"{mass} of CO2e at {factors['carbon']:g} g a kWh")
    kind = totals.counted.kind.iloc[0]
    rest = "the network and storage" if kind == "node" else "the rest of the machine"
    return (
        f"Footprint: {'; '.join(parts)}. Only the measured devices count ({sensor_count(len(totals.counted), kind)}), "
        f"and not {rest}."
    )
