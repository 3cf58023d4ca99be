"""Lists of GPUs as people write them in an option or a log's column: `0,1`, `4-7`, `cuda:0`, `node2:0` or UUIDs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tracemerge.model.hardware import Device, canonical_bus

_HOST = r"(?:(?!cuda:|gpu:)(?P<host>[a-z\d][\w.-]*):)??"
_NUMBERS = r"(?:(?:cuda|gpu)[:_]?)?(?P<first>\d{1,3})(?:\.0+|-(?P<last>\d{1,3}))?"
_UUID = r"(?:gpu-|(?=[\da-f]{8}-))(?P<uuid>[\da-f][\da-f-]{3,35})"
_BUS = r"(?P<bus>(?:[\da-f]{4,8}:)?[\da-f]{2}:[\da-f]{2}\.\d)"
_NAME = re.compile(f"{_HOST}(?:{_BUS}|{_NUMBERS}|{_UUID})")


class GpuName(NamedTuple):
    """One GPU: by the index that nvidia-smi or amd-smi shows, by the start of its UUID, or by its PCI address."""

    host: str  # "" for any
    gpu: str

    def __str__(self) -> str:
        return f"{self.host}:{self.gpu}" if self.host else self.gpu

    def positions(self, host: str | None, devices: Sequence[Device]) -> list[int]:
        """Find the devices of this name on a host. Where the files give no indices, their order stands in."""
        if self.host and self.host.partition(".")[0] != (host or "").lower().partition(".")[0]:
            return []
        if self.gpu.isdecimal():
            indices = [device.index for device in devices]
            numbers = indices if any(index is not None for index in indices) else range(len(devices))
            return [position for position, number in enumerate(numbers) if number == int(self.gpu)]
        return [
            position
            for position, device in enumerate(devices)
            if device.pci_bus_id == self.gpu or (device.uuid or "").startswith(self.gpu)
        ]


def parse_gpus(words: str) -> list[GpuName]:
    """Read a list of GPUs, in which a host holds for the numbers that follow it. Anything else gives an empty list."""
    names, host = set(), ""
    for word in re.findall(r"[^\s,;+|\[\]()'\"]+", re.sub(r"\bgpu\s+(?=\d)", "", words.lower())):
        if not (found := _NAME.fullmatch(word)):
            return []
        host = found["host"] or host
        if found["first"]:
            numbers = range(int(found["first"]), int(found["last"] or found["first"]) + 1)
            names |= {GpuName(host, str(number)) for number in numbers}
        else:
            names.add(GpuName(found["host"] or "", canonical_bus(found["bus"]) or f"GPU-{found['uuid']}"))
    return sorted(names, key=lambda name: (name.host, len(name.gpu), name.gpu))


def spell_gpus(names: Sequence[GpuName]) -> str:
    """Write a list in one way, which `parse_gpus` reads back."""
    return ",".join(map(str, names))
