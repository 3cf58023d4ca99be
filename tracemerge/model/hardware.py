"""Devices, and the sensors that measure them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SensorKind = Literal["gpu", "cpu", "memory", "node"]
PRIMARY_FIRST = ("gpu", "node", "cpu", "memory")  # with no GPU sensor, the widest other kind is primary
POWER_SIGNALS = ("power_sample", "power_instant", "power", "power_average")  # the sharpest first
UNSUPPORTED = (2**16 - 1, 2**32 - 1, 2**64 - 1)  # what AMD's libraries give for a figure that the chip lacks
COUNTER_SLACK = 0.05  # how far an energy counter may differ from integrated power


@dataclass(frozen=True)
class Device:
    """One GPU, as far as one file identifies it."""

    uuid: str | None = None  # as `canonical_uuid` writes it
    pci_bus_id: str | None = None  # as `canonical_bus` writes it
    index: int | None = None  # the host-wide number that nvidia-smi or amd-smi shows
    ordinal: int | None = None  # the number that one process or profiler uses; says nothing about `index`
    name: str | None = None
    vendor: str | None = None  # "nvidia" or "amd"
    driver: str | None = None
    pids: tuple[int, ...] = ()  # processes known to use it
    hip_index: int | None = None  # the host-wide number that HIP gives it when no list hides any GPU
    summed_ns: int | None = None  # if its rows of work are not single calls, but sums over bins of this length
    # Each process that the driver showed on it, with when it was first seen and when it was gone. None if not recorded.
    seen: tuple[tuple[int, int, int], ...] | None = None

    @property
    def label(self) -> str:
        number = self.ordinal if self.index is None else self.index
        return self.uuid or self.pci_bus_id or ("GPU" if number is None else f"GPU {number}")

    @property
    def short_name(self) -> str:
        """What a warning calls it."""
        return self.label if self.index is None else f"GPU {self.index}"


@dataclass(frozen=True)
class MatchDoubt:
    """What aligning has left open about whether a sensor's readings are those of the traced work."""

    mistimed: bool = False  # they may be of another time
    # By what share the power differs of another GPU that fits the work as well: an untraced one, or another rank's.
    untraced_rival: float = 0
    traced_rival: float = 0


@dataclass(frozen=True)
class Sensor:
    """One meter. A GPU sensor that lists no device does not say which GPUs it covers."""

    id: str
    kind: SensorKind = "gpu"
    devices: tuple[int, ...] = ()  # positions in the `devices` beside it
    inside: str | None = None  # the id of a sensor that includes this one
    external: bool = False  # a physical meter, to which no GPU's response applies
    may_lag: bool = False  # it passes for a physical meter, but the file may be a log of the GPU's own sensor
    foreign: bool = False  # its GPUs are not the program's
    doubt: MatchDoubt = MatchDoubt()
    # Measured responses by signal, each with the fields of response.Response.
    profile: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def sensor_label(sensor: Sensor, devices: Sequence[Device]) -> str:
    """Call a GPU's own sensor by the number that nvidia-smi or amd-smi shows, if that is known and says which it is."""
    own = [devices[position] for position in sensor.devices]
    numbers = [device.index for device in devices]
    is_own = any(sensor.id in (device.uuid, device.pci_bus_id) for device in own)
    if is_own and all(device.index is not None and numbers.count(device.index) == 1 for device in own):
        return f"GPU {'+'.join(str(device.index) for device in own)}"
    return sensor.id


def canonical_uuid(text: str | None) -> str | None:
    """Write a UUID as NVML does, `GPU-<uuid>`. Profilers write it bare."""
    bare = (text or "").strip().lower().removeprefix("gpu-")
    return f"GPU-{bare}" if bare.strip("0-") else None


def canonical_bus(text: str | None) -> str | None:
    """Write a bus one way: `00000000:0A:00.0` and `0a:00.0` are both `0000:0a:00.0`."""
    *domain, bus, slot = ["0", *(text or "").strip().lower().split(":")]
    if not domain:
        return None
    try:
        return f"{int(domain[-1], 16):04x}:{int(bus, 16):02x}:{slot if '.' in slot else slot + '.0'}"
    except ValueError:
        return None
