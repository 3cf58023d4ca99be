"""Measure a power sensor's response, and keep it for later recordings."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from tracemerge import __version__, text
from tracemerge.align import align
from tracemerge.api.record import record
from tracemerge.attribute.calibration import calibrations
from tracemerge.export.folder import staging_folder
from tracemerge.formats import profile
from tracemerge.model.calibration import PULSE, Calibration
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.timeline import Timeline
from tracemerge.pipeline.discover import read_hosts
from tracemerge.pipeline.plan import MergeOptions
from tracemerge.recorder import pulses
from tracemerge.recorder.selection import select
from tracemerge.recorder.sensors import probe
from tracemerge.recorder.sensors.base import Gpu
from tracemerge.recorder.settings import Settings

_POLL_S, _WAKE_S = 0.005, 1.0
_DURATIONS_S = (3, 600)
_FROM_FILES = "Calibrate from a trace and its power instead: tracemerge calibrate TRACE power.parquet"


def calibrate(
    *inputs: str | PathLike[str],
    device: str | None = None,
    duration: float = 20,
    output: str | PathLike[str] | None = None,
    save: bool = True,
    offset: Mapping[str, float] | None = None,
    timezone: str | None = None,
    reading: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    progress: Callable[[str], None] = lambda stage: None,
) -> list[Calibration]:
    """Measure each GPU's sensor from one run's files or, with no inputs, by driving the GPU with pulses of work.

    `output` is a folder in which to keep the pulses' times and their recording.
    """
    if inputs:
        if device or output:
            raise TracemergeError("--device and -o are for driving a GPU, not for calibrating from files. Drop them.")
        progress("Fitting")
        aligning = AlignOptions(offsets=offset or {}, timezone=timezone)
        found = _fit([Path(given) for given in inputs], MergeOptions(read=reading, align=aligning))
    else:
        if not _DURATIONS_S[0] <= duration <= _DURATIONS_S[1]:
            raise TracemergeError(f"--duration {duration:g} is out of range. Give 3 to 600 seconds.")
        gpus, found = _gpus_to_drive(device or "visible"), []
        with ExitStack() as stack:
            if output:
                folder = stack.enter_context(staging_folder(Path(output), "calibrate"))
            else:
                folder = Path(stack.enter_context(TemporaryDirectory()))
            for gpu in gpus:
                progress(f"Driving GPU {gpu.index} for {text.seconds(duration)}")
                found += _fit(_drive_with_pulses(gpu, duration, folder), MergeOptions())
    return [_save_profile(calibration) if save else calibration for calibration in found]


def _gpus_to_drive(wanted: str) -> list[Gpu]:
    families = probe(Settings())
    sensors = [sensor for family in families for sensor in family.sensors]
    if not any(sensor.gpu and sensor.gpu.vendor == "nvidia" for sensor in sensors):
        raise TracemergeError(" ".join(["The pulses need an NVIDIA GPU.", *families[0].missing, _FROM_FILES]))
    gpus = [sensor.gpu for sensor in select(sensors, [wanted]) if sensor.gpu]
    for gpu in gpus:
        if gpu.vendor != "nvidia" or gpu.aliases:
            raise TracemergeError(f"The pulses need a whole NVIDIA GPU, which GPU {gpu.index} is not. {_FROM_FILES}")
    return gpus


def _drive_with_pulses(gpu: Gpu, duration_s: float, folder: Path) -> list[Path]:
    """Record a GPU under a train of pulses. Return the recording, and a table of the pulses' times."""
    power, table = folder / f"gpu{gpu.index}-power.parquet", folder / f"gpu{gpu.index}-pulses.csv"
    with pulses.pulse_kernel(gpu) as kernel:
        kernel.pulse(_WAKE_S)  # brings the clocks up
        with record(power, devices=gpu.id, interval=_POLL_S):
            played = kernel.play(pulses.train(duration_s))
    rows = ["start_unix_ns,end_unix_ns,name", *(f"{start},{end},{PULSE}" for start, end in played)]
    table.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return [power, table]


def _fit(paths: list[Path], options: MergeOptions) -> list[Calibration]:
    hosts, unread = read_hosts(paths, options)
    found: list[Calibration] = []
    for host, own in hosts.items():
        timeline = align(host, own, options.align, trust_delay=False)
        found += [_with_doubts(one, timeline, unread) for one in calibrations(timeline) if one.signals]
    if not found:
        raise TracemergeError(
            f"{', '.join(map(str, paths))}: there is nothing to calibrate. It takes at least 40 readings of a GPU's "
            "own sensor, together with a trace of its kernels or a meter's CSV of the same time."
        )
    return found


def _with_doubts(calibration: Calibration, timeline: Timeline, unread: list[Caveat]) -> Calibration:
    """Add the inputs' warnings, and mark the signals as unfit if a clock was placed by assuming their delay."""
    signals = calibration.signals
    if any(given.offset_is_fitted for given in timeline.inputs):
        reason = "the files' clocks were matched by their contents, which hides the delay; use `tracemerge record`"
        signals = tuple(replace(signal, unfit=reason) for signal in signals)
    return replace(calibration, signals=signals, warnings=(*unread, *timeline.warnings))


def _save_profile(calibration: Calibration) -> Calibration:
    """Save the profile. Signals that were not measured well this time keep what an earlier calibration found."""
    fit = {signal.signal: asdict(signal) for signal in calibration.signals if not signal.unfit}
    if not fit or not calibration.device:
        return calibration
    try:
        earlier = profile.load(calibration.device) or {}
    except TracemergeError:  # calibrating again is that error's remedy
        earlier = {}
    signals = earlier["signals"] if earlier and earlier.get("driver") == calibration.driver else {}
    for name, fields in fit.items():
        signals[name] = {key: value for key, value in fields.items() if key != "signal" and value is not None}
    about = {"name": calibration.name, "driver": calibration.driver, "version": __version__}
    saved = profile.save(calibration.device, {**about, "date": text.date(time.time_ns()), "signals": signals})
    return replace(calibration, saved=saved)
