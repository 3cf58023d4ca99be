"""What must be known of a file to give it to a host, which is far less than its events."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tracemerge.model.capture import Clock, Span
from tracemerge.model.hardware import Device, Sensor


@dataclass(frozen=True)
class Traits:
    """What shows two captures to be the same run."""

    fingerprint: Hashable  # equal for one run in any format
    content: bytes  # a hash, equal for copies in one format
    owner: str | None  # the processes, devices or node that it is of, if the file or its name says
    fullness: tuple[int, ...]  # of two repeats, the greater is kept


@dataclass(frozen=True)
class Outline:
    """A capture without its tables. The fields that it shares with Capture mean the same."""

    source: str
    format: str
    holds: frozenset[str]  # which of the capture's work, ranges, readings, counters, requests and replay are not empty
    host: str | None = None
    clock: Clock = field(default_factory=Clock)
    devices: tuple[Device, ...] = ()
    sensors: tuple[Sensor, ...] = ()
    traced_span: Span | None = None
    measured_span: Span | None = None
    traits: Traits | None = None  # only if the file was read whole
