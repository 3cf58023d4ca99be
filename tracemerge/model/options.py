"""The choices that a merge takes, by the stage that reads them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tracemerge.model.errors import TracemergeError

_METERS = ("meter", "gpowerSAMPLER")
_TAKEN_BY = dict.fromkeys(("time_column", "power_column", "power_unit", "sensor"), _METERS) | {
    "time_unit": (*_METERS, "intervals", "nvidia-smi"),
    "job": ("omnistat",),
}


@dataclass(frozen=True)
class ReadOptions:
    """What a meter's CSV does not say in its header."""

    time_column: str | None = None
    time_unit: str | None = None
    power_column: str | None = None
    power_unit: str | None = None
    sensor: str | None = None  # KIND or KIND:ID
    omnistat: str | None = None  # the URL of a server to read
    job: str | None = None  # the Omnistat job to keep

    def require_used(self, formats: Collection[str]) -> None:
        """An option that no input takes is a slip, such as --job for --jobs."""
        for name, takers in _TAKEN_BY.items():
            if getattr(self, name) is not None and not any(form.startswith(takers) for form in formats):
                what = "Omnistat's data" if name == "job" else "a meter's CSV"
                raise TracemergeError(f"--{name.replace('_', '-')} is for {what}, and no input is that. Leave it out.")


@dataclass(frozen=True)
class AlignOptions:
    """Mappings are by input file, and the key "" stands for every file that needs the value."""

    offsets: Mapping[str, float] = field(default_factory=dict)  # seconds to add to the file's times
    timezone: str | None = None
    hosts: Mapping[str, str] = field(default_factory=dict)
    device_map: Mapping[str, str] = field(default_factory=dict)  # a trace's device -> a sensor's
    renames: tuple[tuple[str, str], ...] = ()  # (regular expression, replacement) for range names
