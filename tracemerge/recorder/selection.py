"""Find the GPUs that --device names, and those that a program's environment lets it see."""

import os
from collections.abc import Mapping, Sequence

from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import canonical_bus
from tracemerge.recorder.sensors.base import Gpu, LiveSensor


def select(sensors: Sequence[LiveSensor], wanted: Sequence[str]) -> list[LiveSensor]:
    """Keep the GPUs named, those that share a sensor with them, and every sensor that is no GPU's."""
    names = [name.strip() for given in wanted for name in given.split(",")]
    if not names or "all" in names:
        return list(sensors)
    gpus = [sensor.gpu for sensor in sensors if sensor.gpu]
    chosen = {gpu.id for name in names for gpu in _gpus_named(name, gpus)}
    chosen |= {other for sensor in sensors if chosen.intersection(sensor.covers) for other in sensor.covers}
    return [sensor for sensor in sensors if not sensor.gpu or sensor.gpu.id in chosen]


def _gpus_named(name: str, gpus: list[Gpu]) -> list[Gpu]:
    if name == "visible":
        found = visible(gpus, os.environ)
    elif name.startswith("opencl:"):
        bus = _opencl_bus(name)
        found = [gpu for gpu in gpus if gpu.pci_bus_id == bus]
    elif name.isdecimal():
        found = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        found = [gpu for gpu in gpus if gpu.pci_bus_id and gpu.pci_bus_id == canonical_bus(name)] or _by_id(name, gpus)
    if len(found) == 1 or (found and name == "visible"):
        return found
    here = "; ".join(f"{gpu.index}: {gpu.id} at {gpu.pci_bus_id}" for gpu in gpus) or "none"
    raise TracemergeError(
        f"--device {name} matches {f'{len(found)} GPUs' if found else 'no GPU'}. Give an index, a UUID, a PCI address, "
        f"`visible` or opencl:PLATFORM:DEVICE. The GPUs here are: {here}."
    )


def _by_id(name: str, gpus: list[Gpu]) -> list[Gpu]:
    """Find GPUs by the start of a UUID. A MIG instance (MIG-GPU-<uuid>/1/0 in older drivers) stands for its GPU."""

    def bare(uuid: str) -> str:
        return uuid.lower().removeprefix("mig-").removeprefix("gpu-").partition("/")[0]

    start = bare(name)
    return [gpu for gpu in gpus if start and any(bare(other).startswith(start) for other in (gpu.id, *gpu.aliases))]


def visible(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that a program with this environment may use: all of them, if its numbers are ambiguous."""
    nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    amd = [gpu for gpu in gpus if gpu.vendor == "amd"]
    # CUDA numbers unlike GPUs fastest first, which NVML does not reveal, and MIG instances take numbers too.
    by_bus = len({gpu.name for gpu in nvidia}) < 2 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    nvidia = _apply_list(nvidia, environment.get("CUDA_VISIBLE_DEVICES"), by_bus and not any(g.aliases for g in nvidia))
    # HIP chooses among the GPUs that ROCr leaves.
    ordered = len(amd) < 2 or all(gpu.ordinal is not None for gpu in amd)
    amd.sort(key=lambda gpu: gpu.ordinal or 0)
    amd = _apply_list(amd, environment.get("ROCR_VISIBLE_DEVICES"), ordered)
    amd = _apply_list(amd, environment.get("HIP_VISIBLE_DEVICES") or environment.get("CUDA_VISIBLE_DEVICES"), ordered)
    return nvidia + amd


def _apply_list(gpus: list[Gpu], listed: str | None, ordered: bool) -> list[Gpu]:
    """Apply a *_VISIBLE_DEVICES list as the runtimes do, stopping at the first entry that names no GPU.

    Numbers in it can be followed only if the GPUs are `ordered` as the runtime has them. Otherwise all may be meant.
    """
    if listed is None:
        return gpus
    found: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal() and not ordered:
            return gpus
        named = gpus[int(entry) : int(entry) + 1] if entry.isdecimal() else _by_id(entry, gpus)
        if len(named) != 1:
            break
        found += [gpu for gpu in named if gpu not in found]
    return found


def _opencl_bus(name: str) -> str | None:
    try:
        import pyopencl as cl
    except ImportError:
        raise TracemergeError(f"--device {name} needs pyopencl: pip install 'tracemerge[opencl]'") from None
    try:
        _, platform, number = name.split(":")
        device = cl.get_platforms()[int(platform)].get_devices()[int(number)]
    except (ValueError, IndexError, cl.Error):
        raise TracemergeError(f"--device {name} names no OpenCL device. `clinfo -l` lists their numbers.") from None
    if "cl_nv_device_attribute_query" in device.extensions:
        slot = device.pci_slot_id_nv
        return canonical_bus(f"{device.pci_domain_id_nv:x}:{device.pci_bus_id_nv:x}:{slot >> 3:02x}.{slot & 7}")
    if "cl_amd_device_attribute_query" in device.extensions:
        at = device.topology_amd
        return canonical_bus(f"{at.bus & 255:x}:{at.device:02x}.{at.function}")
    raise TracemergeError(f"--device {name} is {device.name}, which gives no PCI address. Name an NVIDIA or AMD GPU.")
