"""Warnings about one host's figures: what was not measured, what the regions rest on, and each sensor's faults."""

from collections.abc import Iterator

import pandas as pd

from tracemerge import text
from tracemerge.attribute.assign.energy import HostEnergy, SensorEnergy
from tracemerge.model.columns.tables import NONE
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import COUNTER_SLACK, sensor_label
from tracemerge.model.schema.sensors import SENSORS, SensorRow
from tracemerge.model.timeline import Timeline
from tracemerge.response.signal import FEW_READINGS
from tracemerge.totals.queued import find_waiting

_NOTABLE = 0.02  # of the time or the energy
_TELLING = 0.1  # of the energy: less that is unresolved changes no decision
_LOOSE_PRIOR = 0.5  # bounds wider than this share of the energy give no figure to go by
_BASIS = "Each region gets the energy drawn while it was open, idle included"


def host_warnings(timeline: Timeline, assigned: HostEnergy, sensors: pd.DataFrame) -> Iterator[Caveat]:
    """Give every warning that one host's attribution calls for."""
    yield from _coverage(timeline, assigned)
    yield from _basis(timeline, assigned)
    yield from (caveat for part in assigned.by_item.sensors for caveat in part.warnings)
    if assigned.basis == "launches":
        for part in assigned.by_item.sensors:
            yield from _misfit(part, timeline)
    for sensor in SENSORS.rows(sensors):
        yield from _sensor(sensor, assigned.basis)


def _coverage(timeline: Timeline, assigned: HostEnergy) -> Iterator[Caveat]:
    """Warn of work that no sensor measured."""
    where = f" on {timeline.host}" if timeline.host else ""
    usable = {channel.sensor.id for channel in assigned.channels}
    if dead := [sensor_label(sensor, timeline.devices) for sensor in timeline.sensors if sensor.id not in usable]:
        yield Caveat(
            "unusable_sensor",
            f"{', '.join(dead)}{where} gave fewer than two readings of power, or only zeros, and measures nothing. "
            "Record for longer, and check that the device reports its power.",
        )
    total = assigned.by_bundle.time_s.sum()
    missing = total - assigned.by_bundle.measured_s.sum()
    if not assigned.channels:
        yield Caveat(
            "no_power",
            f"No input holds power readings{where}, so there are only times. For joules, run the profiler under "
            "`tracemerge record --` and merge both files.",
        )
    elif missing > 1e-3 * total:
        yield Caveat(
            "unmeasured_work",
            f"{text.seconds(missing)} of {text.seconds(total)} of the work{where} ran outside the recording, or on a "
            "device with no sensor. Its energy is left out, and only the upper bounds allow for it. "
            "Record every GPU, for the whole run.",
        )


def _basis(timeline: Timeline, assigned: HostEnergy) -> Iterator[Caveat]:
    """Warn where the link from work to regions, or from power to work, rests on an assumption."""
    seconds, bundles = assigned.by_bundle.time_s, assigned.bundles
    if timeline.replays and assigned.basis != "launches" and assigned.channels:
        message = (
            f"{timeline.replays[0].source} is not used, since no input traces the kernels. Add a profiler's trace."
        )
        yield Caveat("replay_unused", message, "untraced")
    if assigned.basis == "spans" and assigned.channels:
        yield _spans(timeline, assigned)
    if assigned.basis != "launches" and (timeline.ranges.role == "launch").any():
        yield Caveat(
            "launch_times",
            "Kernels were timed without fences, so their rows are launch times and have no energy. "
            "Turn fencing on, or add a profiler's trace.",
        )
    if assigned.basis != "launches":
        return
    unlinked = assigned.by_item.time_s[(timeline.work.launch.to_numpy() == NONE) & (assigned.range == NONE)].sum()
    if len(timeline.paths) and unlinked > _NOTABLE * seconds.sum() and not timeline.is_summed:
        yield Caveat(
            "unlinked_work",
            f"{unlinked / seconds.sum():.0%} of the device time has no launch in the trace, so it belongs to no "
            "region, and their bounds allow for it. Trace the GPU's API calls too, from before the first launch.",
        )
    if assigned.channels and (shared := seconds[bundles.sharing].sum()) > _NOTABLE * seconds.sum():
        yield Caveat(
            "concurrent_work",
            f"{shared / seconds.sum():.0%} of the device time ran beside other work. Such kernels split the idle power "
            "equally, which is a convention; their sum is measured. Run them on one stream to measure each.",
        )


def _sensor(sensor: SensorRow, basis: str) -> Iterator[Caveat]:
    """Warn of one sensor's gaps and faults, and of what slowed its GPU."""
    name = f"{sensor.label} on {sensor.host}" if sensor.host else sensor.label
    if sensor.gap_s:
        yield Caveat(
            "gap",
            f"{name} has no readings for {text.seconds(sensor.gap_s)}. That time's energy is estimated from what ran "
            "and the readings around it. Check that what read the sensor was not stopped or starved of a core.",
        )
    if abs(sensor.counter_ratio - 1) > COUNTER_SLACK and sensor.signal != "energy":
        yield Caveat(
            "counter_mismatch",
            f"The energy counter of {name} gives {sensor.counter_ratio:.2f} times the energy of {sensor.signal}, which "
            "is the signal used. The bounds reach the counter's figure, if that is within a factor of 3. "
            "Check against a meter.",
        )
    if sensor.signal != "energy" and (sensor.traced_s or sensor.recorded_s) < FEW_READINGS * sensor.period_s:
        yield Caveat(
            "few_readings",
            f"{name} gives a reading every {text.seconds(sensor.period_s)}, so its figures rest on fewer than "
            f"{FEW_READINGS} of them, and what happened in between is a guess. Run for longer, or read it more often.",
        )
    if not sensor.traced_s:
        return
    if sensor.frozen_s > 0:
        yield Caveat(
            "frozen_sensor",
            f"{name} gave one value for {text.seconds(sensor.frozen_s)}, while the load changed. That time "
            "is estimated from the rest, or has wide bounds. Check the sensor with `tracemerge sensors`.",
        )
    if basis == "launches" and sensor.primary and sensor.foreign_j > _NOTABLE * (sensor.attributed_j + sensor.idle_j):
        yield Caveat(
            "untraced_load",
            f"{name} drew {text.rounded(sensor.foreign_j)} J above idle while the trace shows no work. If another "
            "process shares the GPU, it is in the work around those times too, whose bounds are therefore wide. "
            "Trace it too, or run alone.",
        )
    if sensor.power_capped_s > _NOTABLE * sensor.traced_s:
        yield Caveat(
            "power_cap",
            f"{name} was at its power cap for {sensor.power_capped_s / sensor.traced_s:.0%} of the traced time. "
            "There the clock falls to hold the power, so joules follow time: compare runs by core clock too.",
        )
    elif sensor.throttled_s > _NOTABLE * sensor.traced_s:
        yield Caveat(
            "throttled",
            f"{name} was slowed by heat or its supply for {text.seconds(sensor.throttled_s)} of "
            f"{text.seconds(sensor.traced_s)}. Check its cooling before you compare runs.",
        )


def unresolved(regions: pd.DataFrame, kernels: pd.DataFrame, sensors: pd.DataFrame, remedy: str) -> Iterator[Caveat]:
    """Warn if regions or kernels with a notable part of the whole run's energy are unresolved.

    Where the prior gives them usable figures, as in most single runs of a model, that is only a note.
    """
    sensors = sensors[sensors.primary]
    work_j = sensors.attributed_j.sum()
    has_prior = (sensors.prior_share * sensors.attributed_j).sum() > work_j / 2
    remedy = remedy or "Run longer, repeat some more often than others, or loop one alone for a few seconds."
    for noun, rows, energy in (("region", regions, regions.self_j), ("kernel", kernels, kernels.energy_j)):
        is_loose = ~rows.resolved & (energy > 0)
        loose, loose_j = rows[is_loose], energy[is_loose].sum()
        if not loose_j > _NOTABLE * work_j:
            continue
        code = "unresolved_regions" if rows is regions else "unresolved_kernels"
        which = f"{text.count(len(loose), noun)} with {loose_j / work_j:.0%} of the work's energy"
        width = (loose.high_j - loose.low_j).sum() / 2 / loose.energy_j.sum()
        if has_prior and width < _LOOSE_PRIOR:
            yield Caveat(code, f"For {which}, figures rest on a learned prior (±{width:.0%}). {remedy}", level="note")
            continue
        largest = loose.iloc[int(energy[is_loose].argmax())]
        holder = (
            f", which lies in the resolved region '{' > '.join(largest.resolved_in)}'" if largest.resolved_in else ""
        )
        yield Caveat(
            code,
            f"{which} cannot be resolved to 10%. The sensor cannot tell apart work that is brief, or always runs "
            f"together. The largest is '{largest['name']}'{holder}. {remedy}",
            level="warning" if loose_j > _TELLING * work_j else "note",
        )


def _misfit(part: SensorEnergy, timeline: Timeline) -> Iterator[Caveat]:
    """Warn where a sensor's readings are not those of the traced work alone, and say what is the likeliest cause."""
    channel, misfit = part.channel, part.misfit
    name = sensor_label(channel.sensor, timeline.devices) + (f" on {timeline.host}" if timeline.host else "")
    if others := channel.neighbours:
        yield Caveat(
            "other_process",
            f"The recording saw {text.listed(others, 3)} on {name}, which no trace shows. What that drew during "
            "your kernels is in their figures, so their bounds are wide, and power between them above the lowest "
            "readings is untraced. Trace it too, or run alone.",
        )
    elif misfit and misfit.cause == "idle":
        yield Caveat(
            "unexplained_power",
            f"{name} looks idle while the trace shows work, so no figure of it is resolved. It is likely another GPU "
            "than the traced one. Record every GPU, or name the right one with --device-map.",
            misfit.cause,
        )
    elif misfit and misfit.cause in ("work", "load"):
        sign = "draws more between kernels than when it idles"
        if misfit.cause == "load":
            sign = "drew far more for the same kernels in a part of the run"
        elif misfit.untraced_share > 0:
            sign = f"was busy for a further {misfit.untraced_share:.0%} of the time"
        yield Caveat(
            "unexplained_power",
            f"{name} {sign}, so it likely ran work that the trace lacks, as of a child process or a neighbour. Its "
            "energy may be in any kernel's, so the bounds are wide. Trace every process, and run alone on the GPU.",
            misfit.cause,
        )
    elif misfit:
        since, until, seconds = misfit.during
        where = f"for {text.seconds(seconds)}, between {since:.1f} and {until:.1f} s after the first work"
        off, way = text.rounded(misfit.residual_w, misfit.residual_w / 5), "late" if misfit.late_s > 0 else "early"
        why = (
            "Likely the files are of different runs or GPUs, another process shares the GPU, or a clock stepped. "
            "Record and trace one run, alone on its GPU."
        )
        if misfit.cause == "clock":
            why = (
                f"There the readings look about {text.seconds(abs(misfit.late_s))} {way}, "
                "so likely a clock stepped or drifted. Record with `tracemerge record` on the traced host, and have "
                "the time service slew the clock."
            )
        yield Caveat(
            "unexplained_power",
            f"The trace does not explain the readings of {name} {where}: they are {off} W "
            f"off. Work in that time has wide bounds. {why}",
            misfit.cause,
        )


def _spans(timeline: Timeline, assigned: HostEnergy) -> Caveat:
    """With no device trace, give a note if something shows that regions wait for their work, and else a warning."""
    if reason := find_waiting(timeline, assigned).reason:
        return Caveat("spans", f"{_BASIS}. {reason}", level="note")
    return Caveat(
        "spans",
        f"{_BASIS}. Where nothing shows that one waits for the GPU, its bounds allow for a second of queued "
        "work. Wait at both ends, as `region(name, wait=torch.cuda.synchronize)` does, or add a profiler's trace.",
    )
