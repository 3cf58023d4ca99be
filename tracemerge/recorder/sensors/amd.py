"""AMD GPUs, through amdsmi 6.0 and later."""

import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tracemerge.model.hardware import UNSUPPORTED, canonical_bus
from tracemerge.recorder.sensors.amd_counter import CounterReader
from tracemerge.recorder.sensors.base import Gpu, LiveSensor, Poll, ProbeResult, Readings, timed_poll
from tracemerge.recorder.settings import Settings

_COUNTER_S, _POWER_S = 0.02, 0.05  # between polls. Without a counter, power is polled as often as that would be
_TRACED_COUNTER_S = 0.004  # simulated kernels of 2 ms came out no better at twice the rate
_OFF_BEAT_S = 1.3e-4  # added, so that polls fall on all phases of the counter's millisecond
_SLOWEST_S = 10  # a 32-bit counter goes round in about two minutes
_POWER_KEYS = {"power_instant": "current_socket_power", "power_average": "average_socket_power"}
_MODELS = {0x7408: "MI250X", 0x740C: "MI250X / MI250", 0x74A0: "MI300A"}  # names can be missing, or just this number
_DIE_BUSES = 7  # an MI250's second die lies this many PCI buses after its first, at most


def load() -> Any:
    """Import and start amdsmi. If it is not installed, try ROCm's own copy, which matches its library."""
    given = os.environ.get("ROCM_PATH")
    rocm = os.environ["ROCM_PATH"] = given or _installed_rocm()  # 6.0 and 6.1 need it
    sys.path.append(f"{rocm}/share/amd_smi")
    try:
        with redirect_stdout(io.StringIO()):  # it prints if it finds no library
            smi = import_module("amdsmi")
    finally:
        sys.path.pop()
        if given is None:
            del os.environ["ROCM_PATH"]
    smi.amdsmi_init()
    return smi


def _installed_rocm() -> str:
    """Return the folder of a ROCm that pip installed, or else the usual one."""
    package = find_spec("_rocm_sdk_core")
    return next(iter((package and package.submodule_search_locations) or ()), "/opt/rocm")


def probe(settings: Settings) -> ProbeResult:
    found = ProbeResult("AMD")
    try:
        smi = load()
        handles = smi.amdsmi_get_processor_handles()
    except Exception as problem:
        found.missing.append(_why_not_loaded(problem))
        return found
    for index, handle in enumerate(handles):
        try:
            found.sensors.append(_sensor(smi, handle, _identify(smi, handle, index, found.sensors), settings))
        except smi.AmdSmiException as problem:
            found.missing.append(f"GPU {index} does not answer ({_one_line(problem)}). Check it with amd-smi.")
    if not handles:
        found.missing.append("amdsmi shows no GPU. Ask the scheduler or the container for one.")
    _mark_shared_sensors(found.sensors)
    return found


def _one_line(problem: Exception) -> str:
    return " ".join(str(problem).split())


def _why_not_loaded(problem: Exception) -> str:
    if isinstance(problem, ImportError):
        return "The amdsmi package is missing. On an AMD node, load ROCm or set ROCM_PATH: ROCm has a copy."
    if isinstance(problem, KeyError | OSError):
        return "amdsmi cannot find libamd_smi.so. On an AMD node, load ROCm or set ROCM_PATH."
    if isinstance(problem, AttributeError):
        return f"amdsmi does not match its library ({problem}). Run `pip uninstall amdsmi`, so that ROCm's own is used."
    return (
        f"amdsmi did not start ({_one_line(problem)}). Check that amd-smi works, and that you are in the render group."
    )


def _optional(call: Callable[..., Any] | None, *arguments: Any) -> Any:
    """Call, and return None on any error: versions and chips report a missing feature in many ways."""
    try:
        return call(*arguments) if call else None
    except Exception:
        return None


def _number(value: Any) -> float | None:
    """Return a value, or None for what amdsmi gives in place of one: "N/A", or all bits set."""
    return value if isinstance(value, int | float) and value not in UNSUPPORTED else None


def _identify(smi: Any, handle: Any, index: int, earlier: list[LiveSensor]) -> Gpu:
    bus = canonical_bus(smi.amdsmi_get_gpu_device_bdf(handle))
    chip = _optional(smi.amdsmi_get_gpu_asic_info, handle) or {}
    runtime = _optional(getattr(smi, "amdsmi_get_gpu_enumeration_info", None), handle) or {}
    number, name = _optional(int, str(chip.get("device_id")), 0), str(chip.get("market_name") or "AMD GPU")
    if number in _MODELS and "MI" not in name:
        name = f"AMD Instinct {_MODELS[number]}"
    uuid = _optional(smi.amdsmi_get_gpu_device_uuid, handle)
    gpu_id = f"GPU-{uuid or os.uname().nodename}"
    if not uuid or any(sensor.id == gpu_id for sensor in earlier):  # the partitions of one GPU may share it
        gpu_id = f"{gpu_id}@{bus}"
    # ROCR_VISIBLE_DEVICES names a GPU by its serial number. Profilers do not know amdsmi's UUID, so the bus matches.
    serial = _optional(int, chip.get("asic_serial"), 16)
    aliases = tuple(filter(None, (runtime.get("hip_uuid"), serial and f"GPU-{serial:016x}")))
    driver = (_optional(smi.amdsmi_get_gpu_driver_info, handle) or {}).get("driver_version")
    ordinal = runtime.get("hip_id") if _number(runtime.get("hip_id")) is not None else None
    return Gpu(
        id=gpu_id, vendor="amd", name=name, index=index, pci_bus_id=bus, driver=driver, aliases=aliases, ordinal=ordinal
    )


def _sensor(smi: Any, handle: Any, gpu: Gpu, settings: Settings) -> LiveSensor:
    sensor = LiveSensor(gpu.id, gpu.name, "gpu", gpu=gpu, covers=(gpu.id,), delay_s=1.0)

    def power() -> Readings:
        before = time.time_ns()
        reply = smi.amdsmi_get_power_info(handle)
        now = (before + time.time_ns()) // 2
        # A running GPU never draws 0 W: that is a die or a key with no sensor.
        return [(signal, now, watts) for signal, key in _POWER_KEYS.items() if (watts := _number(reply.get(key)))]

    period_s = min(settings.power_period_s(_TRACED_COUNTER_S if settings.traced else _COUNTER_S), _SLOWEST_S)
    # The firmware's time doubles the readings, and is worth that only where a millisecond matters.
    gives_power, counter = _optional(power), _optional(CounterReader, smi, handle, sensor, period_s < _COUNTER_S)
    # An MI250's second die answers, but with no power, and then its counter is not used either.
    silent_die = not gives_power and "MI250" in gpu.name and _optional(smi.amdsmi_get_power_info, handle)
    if counter and not silent_die:
        sensor.polls.append(Poll("energy", period_s + _OFF_BEAT_S, counter.poll))
    if gives_power:
        sensor.polls.append(Poll("power", settings.power_period_s(_POWER_S if sensor.polls else _COUNTER_S), power))
    if not sensor.polls:
        sensor.kind, sensor.covers = None, ()
    sensor.polls += _state_polls(smi, handle, settings.state_period_s)
    sensor.pids = lambda: [
        process["pid"] if isinstance(process, dict) else process.value
        for process in smi.amdsmi_get_gpu_process_list(handle)
    ]
    if "MI300A" in gpu.name and (gpu.pci_bus_id or "").endswith(".0"):  # not once for each partition
        sensor.warn(
            "socket_sensor",
            f"The sensor of {sensor.label} covers its whole socket, with the CPU cores and memory. Do not add the "
            "CPU's energy to it.",
        )
    if settings.activity:
        sensor.warn(
            "no_activity", f"{sensor.label} gives no activity metrics: they are NVIDIA's. Leave out --activity."
        )
    return sensor


def _state_polls(smi: Any, handle: Any, period_s: float) -> list[Poll]:
    """Make the polls of temperature, clocks, cap and utilization that this GPU answers."""

    def clock(kind: Any) -> float | None:
        reply = smi.amdsmi_get_clock_info(handle, kind)
        return _number(reply.get("clk", reply.get("cur_clk")))

    def temperature(place: Any) -> float | None:
        return _number(smi.amdsmi_get_temp_metric(handle, place, smi.AmdSmiTemperatureMetric.CURRENT))

    def utilization() -> Readings:
        reply, now = smi.amdsmi_get_gpu_activity(handle), time.time_ns()
        shares = {"utilization": _number(reply["gfx_activity"]), "memory_utilization": _number(reply["umc_activity"])}
        return [(signal, now, share / 100) for signal, share in shares.items() if share is not None]

    def limit() -> float | None:
        cap = _number(smi.amdsmi_get_power_cap_info(handle)["power_cap"])
        return cap_watts(cap) if cap else None

    places = smi.AmdSmiTemperatureType.JUNCTION, smi.AmdSmiTemperatureType.EDGE
    place = next((place for place in places if _optional(temperature, place)), places[0])
    polls = [
        timed_poll("temperature", period_s, partial(temperature, place)),
        timed_poll("core_clock", period_s, partial(clock, smi.AmdSmiClkType.GFX), 1e6),
        timed_poll("memory_clock", 4 * period_s, partial(clock, smi.AmdSmiClkType.MEM), 1e6),
        timed_poll("power_limit", 4 * period_s, limit),
        Poll("utilization", period_s, utilization),
    ]
    return [poll for poll in polls if _optional(poll.read)]


def _mark_shared_sensors(sensors: list[LiveSensor]) -> None:
    """Mark the GPUs that share a sensor: both dies of an MI250, and all partitions of a partitioned GPU."""
    gpus = [(sensor, sensor.gpu.pci_bus_id or "") for sensor in sensors if sensor.gpu]
    for sensor, bus in gpus:
        if not sensor.kind:
            continue
        domain, number, slot = bus.split(":")
        dies = [f"{domain}:{int(number, 16) + step:02x}:{slot}" for step in range(1, _DIE_BUSES + 1)]
        sensor.mates = tuple(dies) if "MI250" in sensor.name else ()
        for other, other_bus in gpus:
            is_partition = other_bus[:-1] == bus[:-1] and other_bus > bus  # they differ in the PCI function alone
            if is_partition or (other_bus in sensor.mates and not other.kind):
                sensor.covers += (other.id,)
                other.kind, other.covers = None, ()
                other.polls = [poll for poll in other.polls if poll.name not in ("power", "energy")]
                if other_bus in sensor.mates:
                    sensor.mates = ()
        if sensor.mates:
            sensor.warn(
                "shared_sensor",
                f"The sensor of {sensor.label} also covers the card's other die, which this job cannot see. What that "
                "draws is in the figures. Ask the scheduler for both dies.",
            )
    covered = {name for sensor in sensors for name in sensor.covers}
    for sensor in sensors:
        if sensor.id not in covered:
            sensor.warn(
                "no_sensor",
                f"{sensor.label} reports no power, so it is not measured. On an MI250 only a card's first die has a "
                "sensor: ask the scheduler for both dies.",
            )


def cap_watts(cap: float) -> float:
    """Convert a power cap to watts. Caps are read in watts before ROCm 6.1.2, and in microwatts since."""
    return cap / 1e6 if cap >= 1e6 else cap
