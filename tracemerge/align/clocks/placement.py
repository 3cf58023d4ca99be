"""A capture with its offset to the common clock, and the conversion of local times by their zone."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta, timezone, tzinfo
from functools import cached_property
from math import hypot
from pathlib import PurePath
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Span
from tracemerge.model.codes import Code
from tracemerge.model.columns.tables import Flags, Ints, codes_of, group_ids
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.timeline import Input, Method

_MINUTE_NS = 60 * 10**9
_ODD_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
# What turns a local time into Unix time, for every zone in use.
EVERY_ZONE = tuple(-round(hours * 60) * _MINUTE_NS for hours in sorted((*range(-12, 15), *_ODD_HOURS), key=abs))


@dataclass(frozen=True)
class Placement:
    """A capture, with what is known so far of its offset to the common clock."""

    capture: Capture  # with the offset added
    offset_ns: int = 0
    method: Method = "stated"
    uncertainty_ns: int = 0  # one standard deviation
    delay_ns: int = 0  # how much later its readings are than their sensors' assumed response
    known: bool = True  # whether it is on the common clock yet
    given: bool = False  # whether --offset placed it, which nothing overrules
    mistimed: bool = False  # the power does not follow the work where it stays
    zones: tuple[int, ...] = ()  # for local times of an unknown zone: the offsets that may make them Unix time
    warnings: tuple[Caveat, ...] = ()

    @property
    def name(self) -> str:
        """What an option can call the file."""
        return PurePath(self.capture.source).name

    @property
    def input(self) -> Input:
        capture = self.capture
        return Input(capture.source, capture.format, capture.host, self.offset_ns, self.method, self.uncertainty_ns)

    @cached_property
    def active(self) -> Span | None:
        """The time from its first work to its last. With no work, that of its ranges, or else of its requests."""
        rows = next((rows for rows in (self.capture.work, self.capture.ranges) if len(rows)), self.capture.requests)
        return (int(rows.start_ns.min()), int(rows.end_ns.max())) if len(rows) else None

    @cached_property
    def measured(self) -> Span | None:
        """The time from its sensors' first reading to their last."""
        return self.capture.measured_span if self.capture.sensors else None

    @property
    def is_power_only(self) -> bool:
        """Whether it holds power and no device work. A trace's own power says nothing about other files' clocks."""
        return self.measured is not None and not len(self.capture.work)

    def describe(self, span: Span | None) -> str:
        """Describe a span of this file for a message. A clock that is not Unix time shows no date."""
        start, end = span or (0, 0)
        if start < EARLIEST_UNIX_NS:
            length = text.seconds((end - start) / 1e9)
            return f"{self.capture.source} covers {length} from {start / 1e9:.3f} s of its own clock"
        words = text.span(start, end)
        return f"{self.capture.source} covers {words.replace('UTC', 'local time') if self.zones else words}"

    def with_offset(self, offset_ns: int, method: Method, sd_ns: float = 0) -> "Placement":
        """Add an offset to all its times, which puts it on the common clock."""
        capture = convert_times(self.capture, lambda times: times + offset_ns) if offset_ns else self.capture
        moved = replace(self, capture=capture, offset_ns=self.offset_ns + offset_ns, method=method)
        return replace(moved, known=True, zones=()).with_uncertainty(sd_ns)

    def with_uncertainty(self, sd_ns: float) -> "Placement":
        """Add an independent error to that of its offset."""
        return replace(self, uncertainty_ns=round(hypot(self.uncertainty_ns, sd_ns)))

    def with_warning(self, code: Code, message: str) -> "Placement":
        return replace(self, warnings=(*self.warnings, Caveat(code, message)))


def convert_times(capture: Capture, convert: Callable[[Ints], Ints], readings: pd.DataFrame | None = None) -> Capture:
    """Convert every time in a capture. If `readings` are given, they are converted already and replace its own."""

    def intervals(rows: pd.DataFrame) -> pd.DataFrame:
        start = convert(rows.start_ns.to_numpy())
        return rows.assign(start_ns=start, end_ns=np.maximum(start, convert(rows.end_ns.to_numpy())))

    def moments(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(time_ns=convert(rows.time_ns.to_numpy()))

    def visits(device: Device) -> Device:
        if not device.seen:
            return device
        pids, first, gone = np.array(device.seen, np.int64).T
        seen = np.column_stack([pids, convert(first), convert(gone)]).tolist()
        return replace(device, seen=tuple(map(tuple, seen)))

    about, window = dict(capture.about), capture.window
    if about.get("runs"):
        about["runs"] = convert(np.array(about["runs"], np.int64).ravel()).reshape(-1, 2).tolist()
    if window:
        since, until = convert(np.array(window, np.int64)).tolist()
        window = since, until
    return replace(
        capture,
        devices=tuple(map(visits, capture.devices)),
        window=window,
        work=intervals(capture.work),
        ranges=intervals(capture.ranges),
        calls=intervals(capture.calls),
        requests=intervals(capture.requests),
        readings=moments(capture.readings) if readings is None else readings,
        gpu_metrics=moments(capture.gpu_metrics),
        about=about,
    )


def find_second_pass(readings: pd.DataFrame, set_back_ns: float) -> tuple[Flags, Flags]:
    """Sort out readings of a time that the clock showed twice, since it was set back by about so much.

    Flag those of the second pass: they follow the fall in their series' times. Also flag those for which that is sure,
    since their series falls exactly once.
    """
    series = group_ids(codes_of(readings.sensor), codes_of(readings.signal))[0]
    falls = (readings.time_ns.groupby(series).diff() < -set_back_ns / 2).groupby(series)
    return falls.cumsum().to_numpy() > 0, falls.transform("sum").to_numpy() == 1


def zone_name(offset_ns: int) -> str:
    """Write the zone whose times become Unix time by adding this offset, as in +05:30."""
    hours, minutes = divmod(abs(offset_ns) // _MINUTE_NS, 60)
    return f"{'-' if offset_ns > 0 else '+'}{hours:02d}:{minutes:02d}"


def parse_zone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return timezone(timedelta(0))
    if found := re.fullmatch(r"(?i:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", name.strip()):
        ahead = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(ahead if found[1] == "+" else -ahead)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TracemergeError(
            f"--timezone {name} is not a zone that this machine knows. Write it as Europe/Paris, UTC or +05:30."
        ) from None


def in_zone(placement: Placement, zone: tzinfo) -> Placement:
    """Convert local times to Unix time, also across a change of daylight saving.

    A run that lies wholly in the hour that is repeated in autumn stays unplaced, with that hour's two offsets.
    """

    def offsets(times: Ints, summer: bool = True) -> Ints:
        local = pd.DatetimeIndex(times.astype("datetime64[ns]"))
        zoned = local.tz_localize(zone, ambiguous=np.full(len(times), summer), nonexistent="shift_forward")
        return np.asarray(zoned.tz_convert(None), "datetime64[ns]").astype(np.int64) - times

    readings = placement.capture.readings
    times = readings.time_ns.to_numpy()
    chosen, winter = offsets(times), offsets(times, summer=False)
    if len(ambiguous := np.flatnonzero(chosen != winter)):
        is_second, _ = find_second_pass(readings.iloc[ambiguous], 30 * _MINUTE_NS)
        if not is_second.any() and len(ambiguous) == len(times):
            return replace(placement, known=False, zones=(int(chosen[0]), int(winter[0])))
        if not is_second.any() and ambiguous[0] == 0:  # it begins in that hour and leaves it without falling back
            is_second = np.ones(len(ambiguous), bool)
        chosen[ambiguous[is_second]] = winter[ambiguous[is_second]]
    capture = convert_times(placement.capture, lambda own: own + offsets(own), readings.assign(time_ns=times + chosen))
    first_offsets = chosen if len(chosen) else offsets(np.array(placement.active or (0, 0), np.int64))
    return replace(placement, capture=capture, offset_ns=int(first_offsets[0]), method="timezone")
