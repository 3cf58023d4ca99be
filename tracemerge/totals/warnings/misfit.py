"""Warn where a sensor's readings are not those of the traced work alone, and say what is the likeliest cause."""

from collections.abc import Iterator

from tracemerge import text
from tracemerge.attribute.assign.energy import SensorEnergy
from tracemerge.model.errors import Caveat


def of_sensor(part: SensorEnergy, host: str | None) -> Iterator[Caveat]:
    channel, misfit = part.channel, part.misfit
    name = f"{channel.sensor.id} on {host}" if host else channel.sensor.id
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
