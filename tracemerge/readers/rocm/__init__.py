"""What the formats of AMD's profilers have in common: GPUs, their power, and the host's calls and ranges."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.columns.nesting import Nesting
from tracemerge.model.columns.tables import (
    CALLS,
    NONE,
    RANGES,
    READINGS,
    WORK,
    Floats,
    Ints,
    Schema,
    coded,
    codes_of,
    concat,
    group_ids,
    named,
    table,
    take,
)
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import POWER_SIGNALS, UNSUPPORTED, Device, Sensor
from tracemerge.readers import columns

_LAUNCH_FACTS = ("blocks", "threads", "registers", "shared_bytes", "bytes")
AMD_WORK: Schema = {**WORK, **dict.fromkeys(_LAUNCH_FACTS, ("float32", np.nan))}  # until LAUNCH_SHAPES is made of it
GpuSeries = Mapping[tuple[int, str], tuple[Ints, Floats]]  # (AMD SMI's GPU number, signal) -> (times, values)
# By category in lower case. Each profiler has its own spelling.
_ROLES = (
    ("call", r"(rocm_)?(hip|hsa)(_\w*api\w*)?"),
    ("region", r"(rocm_)?(roctx|marker_api|marker_core\w*)|user|host|kokkos"),
    ("label", r"(rocm_)?(mpi|rccl|ompt|openmp|python|ucx|shmem|rocshmem)(_api\w*)?"),
)
_KOKKOS_OPERATION = r".*\[(for|reduce|scan|fence|deep_copy|allocate|deallocate)\]"
_MARKS = r"roctx(Mark|Profiler|Name|GetThreadId)"


def build_capture(
    known: Capture,
    work: Sequence[pd.DataFrame],
    agents: Mapping[int, Device] | None = None,
    series: GpuSeries | None = None,
) -> Capture:
    """Add device work and power to a capture that has its ranges and calls.

    Args:
        work: Tables of AMD_WORK, in which `device` is the profiler's number for a GPU.
        agents: What the profiler says of the GPUs, by that number.
        series: What AMD SMI sampled.
    """
    rows = concat([table(AMD_WORK), *work])
    devices, positions = _used_devices(rows, agents or {})
    devices, sensors, readings, caveats = _sensors(known.source, series or {}, devices)
    return replace(
        known,
        devices=devices,
        sensors=sensors,
        processes=known.processes or columns.processes_in(rows, known.ranges, known.calls),
        work=rows[list(WORK)].assign(device=positions, correlation=_own_launches(rows, known.calls)),
        launch_shapes=columns.launch_shapes(rows, **{name: rows[name] for name in _LAUNCH_FACTS}),
        readings=concat([readings, known.readings]),
        warnings=(*known.warnings, *caveats),
    )


def launch_columns(grid: Sequence[Ints], workgroup: Sequence[Ints]) -> dict[str, Any]:
    """Return a kernel's `shape`, `blocks` and `threads`. AMD gives a grid's x, y and z in threads, not in blocks."""
    blocks = math.prod(np.ceil(size / np.maximum(part, 1)) for size, part in zip(grid, workgroup, strict=True))
    return {"shape": columns.launch_shape(*grid, *workgroup), "blocks": blocks, "threads": math.prod(workgroup)}


def copy_columns(directions: "pd.Categorical[Any]", size_bytes: Ints) -> dict[str, Any]:
    """Return a copy's `name`, `kind`, `shape` and `bytes`."""
    name = coded(directions.codes, [copy_name(text) for text in directions.categories])
    return {"name": name, "kind": "copy", "shape": columns.transfer_shape(size_bytes), "bytes": size_bytes}


def bus(domain: int, location: int) -> str | None:
    """Write the kernel driver's location id as a PCI bus."""
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}" if location else None


def copy_name(direction: str) -> str:
    """Name a copy as other profilers do: MEMORY_COPY_HOST_TO_DEVICE and CopyHostToDevice are `memcpy HtoD`."""
    found = re.search(r"(H)?(?:OST|DEVICE)_?TO_?(H|D)", direction.upper())
    return f"memcpy {found[1] or 'D'}to{found[2]}" if found else direction


def _used_devices(work: pd.DataFrame, known: Mapping[int, Device]) -> tuple[tuple[Device, ...], Ints]:
    """Return the devices that `work.device` numbers, and each row's position among them."""
    numbers, positions = np.unique(work.device.to_numpy(), return_inverse=True)
    users = work.groupby("device").pid.unique()
    devices = tuple(
        replace(
            known.get(number, Device(ordinal=number if number >= 0 else None)), vendor="amd", pids=tuple(pids.tolist())
        )
        for number, pids in zip(numbers.tolist(), users, strict=True)
    )
    return devices, positions.astype(np.int16)


def second_dies(live: set[int], silent: set[int]) -> set[int]:
    """Find the second dies of MI250s, which report no power while the first reports the whole card's."""
    return {gpu for gpu in silent if gpu % 2 and gpu - 1 in live}


def _sensors(
    source: str, series: GpuSeries, devices: tuple[Device, ...]
) -> tuple[tuple[Device, ...], tuple[Sensor, ...], pd.DataFrame, list[Caveat]]:
    """Make sensors and readings of AMD SMI's series. It numbers GPUs in its own way, so it adds devices of its own."""
    valid = {
        key: (times, values, ~np.isin(values, np.array(UNSUPPORTED, float))) for key, (times, values) in series.items()
    }
    power = {key: values[sound] for key, (_, values, sound) in valid.items() if key[1] in POWER_SIGNALS}
    live = {gpu for (gpu, _), values in power.items() if values.any()}
    silent = {gpu for gpu, _ in power} - live
    seconds = second_dies(live, silent)
    found = []
    for gpu in sorted(live):
        dies = [gpu, gpu + 1] if gpu + 1 in seconds else [gpu]
        found.append(Sensor(f"GPU {gpu}", devices=tuple(range(len(devices), len(devices) + len(dies)))))
        devices += tuple(Device(index=die, vendor="amd") for die in dies)
    parts = [
        table(READINGS, time_ns=times[sound], sensor=f"GPU {gpu}", signal=signal, value=values[sound])
        for (gpu, signal), (times, values, sound) in valid.items()
        if signal not in POWER_SIGNALS or values[sound].any()
    ]
    unmeasured = sorted(silent - seconds)
    # They are listed so that their work is not taken for that of a GPU with readings.
    devices += tuple(Device(index=gpu, vendor="amd") for gpu in unmeasured)
    caveats = []
    if unmeasured:
        message = (
            f"{source}: the power of GPU {', '.join(map(str, unmeasured))} is always 0 or 65535, so it was not "
            "measured. On an MI250, sample the card's first die too; otherwise record with `tracemerge record`."
        )
        caveats.append(Caveat("no_sensor", message))
    return devices, tuple(found), concat([table(READINGS), *parts]), caveats


def ranges_and_calls(parts: Sequence[pd.DataFrame], programs: Collection[str] = ()) -> dict[str, Any]:
    """Split the host's slices, which have the columns of CALLS and a `category`, into a capture's two tables.

    A slice that is named after one of the `programs` only spans its process, and is no region.
    """
    slices = concat([table({**CALLS, "category": ("category", "")}), *parts])
    categories = slices.category.cat.categories.str.lower()
    roles = [next((role for role, pattern in _ROLES if re.fullmatch(pattern, name)), "other") for name in categories]
    role = pd.Categorical(coded(codes_of(slices.category), roles), ["call", "region", "label", "other"])
    role[(slices.category == "kokkos").to_numpy() & named(slices.name, _KOKKOS_OPERATION)] = "label"
    role[((slices.category == "host") & slices.name.isin(list(programs))).to_numpy()] = "other"
    role[(role == "region") & ((slices.start_ns == slices.end_ns).to_numpy() | named(slices.name, _MARKS))] = "other"
    # A roctxRangeStart belongs to no thread.
    slices = slices.assign(tid=slices.tid.where(slices.tid != 0, slices.pid), role=role, domain=slices.category)
    return {"ranges": _table(RANGES, slices[role != "call"]), "calls": _table(CALLS, slices[role == "call"])}


def _table(schema: Schema, rows: pd.DataFrame) -> pd.DataFrame:
    known = [name for name in schema if name in rows]
    used = {name: rows[name].cat.remove_unused_categories() for name in known if rows[name].dtype == "category"}
    return table(schema, **{name: used.get(name, rows[name]) for name in known})


def call_of(work: pd.DataFrame, calls: pd.DataFrame) -> Ints:
    """Return for each piece of work the row in `calls` that launched it, or NONE."""
    rows = np.flatnonzero(~calls.duplicated(["pid", "correlation"]) & (calls.correlation != NONE))
    keys = [pd.MultiIndex.from_arrays([side.pid, side.correlation]) for side in (calls.iloc[rows], work)]
    return take(rows, keys[0].get_indexer(keys[1]))


def _own_launches(work: pd.DataFrame, calls: pd.DataFrame) -> Ints:
    """Find the correlation id of the program's own call. If HSA is traced, work names an HSA call inside that."""
    inner = named(calls.name, "hsa_")
    if not inner.any():
        return work.correlation.to_numpy()
    lanes = group_ids(calls.pid.to_numpy(), calls.tid.to_numpy())[0]
    parents = Nesting(lanes, calls.start_ns.to_numpy(), calls.end_ns.to_numpy()).parents()
    at = call_of(work, calls)
    while (nested := take(inner, at, False) & (take(parents, at) != NONE)).any():
        at[nested] = parents[at[nested]]
    outer = take(calls.correlation.to_numpy(), at)
    return np.where(outer == NONE, work.correlation, outer)
