"""A capture and its offset to the common clock."""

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
from tracemerge.model.timeline import Input, Method


@dataclass(frozen=True)
class Placement:
    """A capture, with what is known so far of its offset to the common clock."""

    capture: Capture  # with the offset added
    offset_ns: int = 0
    method: Method = "stated"
    uncertainty_ns: int = 0
    delay_ns: int = 0  # how much later its readings are than their sensors' assumed response
    known: bool = True  # on the common clock
    given: bool = False  # by --offset, which nothing overrules
    zones: tuple[int, ...] = ()  # for a local time: the offsets that may make it Unix time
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
        """From the first work to the last; or, with no work, the ranges or the requests."""
        rows = next((rows for rows in (self.capture.work, self.capture.ranges) if len(rows)), self.capture.requests)
        return (int(rows.start_ns.min()), int(rows.end_ns.max())) if len(rows) else None

    @cached_property
    def measured(self) -> Span | None:
        return self.capture.measured_span if self.capture.sensors else None

    def covers(self, span: Span | None) -> str:
        """Describe a span of this file for a message. A clock that is not Unix time shows no date."""
        if span is None or span[0] < EARLIEST_UNIX_NS:
            start, end = span or (0, 0)
            length = text.seconds((end - start) / 1e9)
            return f"{self.capture.source} covers {length} from {start / 1e9:.3f} s of its own clock"
        words = text.span(*span)
        return f"{self.capture.source} covers {words.replace('UTC', 'local time') if self.zones else words}"

    def moved(self, offset_ns: int, method: Method, sd_ns: float = 0) -> "Placement":
        capture = retimed(self.capture, lambda times: times + offset_ns) if offset_ns else self.capture
        placed = replace(
            self, capture=capture, offset_ns=self.offset_ns + offset_ns, method=method, known=True, zones=()
        )
        return placed.widened(sd_ns)

    def widened(self, sd_ns: float) -> "Placement":
        return replace(self, uncertainty_ns=round(hypot(self.uncertainty_ns, sd_ns)))

    def with_warning(self, code: Code, message: str) -> "Placement":
        return replace(self, warnings=(*self.warnings, Caveat(code, message)))


def retimed(capture: Capture, convert: Callable[[Ints], Ints]) -> Capture:
    def intervals(rows: pd.DataFrame) -> pd.DataFrame:
        start = convert(rows.start_ns.to_numpy())
        return rows.assign(start_ns=start, end_ns=np.maximum(start, convert(rows.end_ns.to_numpy())))

    about, window = dict(capture.about), capture.window
    if about.get("runs"):
        about["runs"] = convert(np.array(about["runs"], np.int64).ravel()).reshape(-1, 2).tolist()
    if window:
        since, until = convert(np.array(window, np.int64)).tolist()
        window = since, until
    return replace(
        capture,
        window=window,
        work=intervals(capture.work),
        ranges=intervals(capture.ranges),
        calls=intervals(capture.calls),
        requests=intervals(capture.requests),
        readings=capture.readings.assign(time_ns=convert(capture.readings.time_ns.to_numpy())),
        gpu_metrics=capture.gpu_metrics.assign(time_ns=convert(capture.gpu_metrics.time_ns.to_numpy())),
        about=about,
    )


def passes(readings: pd.DataFrame, back_ns: float) -> tuple[Flags, Flags]:
    """For readings of a time that the clock showed twice: which are of the second pass, and whether that is sure."""
    series = group_ids(codes_of(readings.sensor), codes_of(readings.signal))[0]
    falls = (readings.time_ns.groupby(series).diff() < -back_ns / 2).groupby(series)
    return falls.cumsum().to_numpy() > 0, falls.transform("sum").to_numpy() == 1


_MINUTE_NS = 60 * 10**9
_ODD_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
# What turns a local time into Unix time, for every zone in use.
EVERY_ZONE = tuple(-round(hours * 60) * _MINUTE_NS for hours in sorted((*range(-12, 15), *_ODD_HOURS), key=abs))


def zone_name(offset_ns: int) -> str:
    hours, minutes = divmod(abs(offset_ns) // _MINUTE_NS, 60)
    return f"{'-' if offset_ns > 0 else '+'}{hours:02d}:{minutes:02d}"


def zone_of(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return timezone(timedelta(0))
    if found := re.fullmatch(r"(?i:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", name.strip()):
        return timezone(int(f"{found[1]}1") * timedelta(hours=int(found[2]), minutes=int(found[3] or 0)))
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TracemergeError(
            f"--timezone {name} is not a zone that this machine knows. Write it as Europe/Paris, UTC or +05:30."
        ) from None


def in_zone(placement: Placement, zone: tzinfo) -> Placement:
    """Convert local times, across changes of daylight saving. A run wholly in the repeated hour keeps both offsets."""
    capture, readings = placement.capture, placement.capture.readings

    def offsets(times: Ints, summer: bool = True) -> Ints:
        local = pd.DatetimeIndex(times.astype("datetime64[ns]"))
        zoned = local.tz_localize(zone, ambiguous=np.full(len(times), summer), nonexistent="shift_forward")
        return np.asarray(zoned.tz_convert(None), "datetime64[ns]").astype(np.int64) - times

    times = readings.time_ns.to_numpy()
    ends = np.array(placement.measured or placement.active or (0, 0), np.int64)
    chosen, winter = offsets(times), offsets(times, summer=False)
    if len(twice := np.flatnonzero(chosen != winter)):
        second = passes(readings.iloc[twice], 30 * _MINUTE_NS)[0]
        # A log that begins in the repeated hour and never falls back began in its second pass.
        second |= not second.any() and twice[0] == 0 and len(twice) < len(times)
        chosen[twice[second]] = winter[twice[second]]
        if len(twice) == len(times) and not second.any():
            return replace(placement, known=False, zones=(int(chosen[0]), int(winter[0])))
    events = retimed(replace(capture, readings=readings.iloc[:0]), lambda times: times + offsets(times))
    return replace(
        placement,
        capture=replace(events, readings=readings.assign(time_ns=times + chosen)),
        offset_ns=int(chosen[0] if len(chosen) else offsets(ends)[0]),
        method="timezone",
    )
