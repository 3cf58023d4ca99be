"""NVIDIA GPUs, through NVML."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml as nvml

from tracemerge.model.hardware import canonical_bus
from tracemerge.recorder.sensors import sysfs
from tracemerge.recorder.sensors.base import EnergyCounter, Gpu, LiveSensor, Poll, ProbeResult, Readings, timed_poll
from tracemerge.recorder.settings import Settings

_DRAIN_S = 0.5  # the buffer holds about 2.4 s
_POLL_S = 0.02
_COUNTER_S = 10  # a call takes 4 ms, and frequent ones make the counter read high
_SILENT_NS = 10**9  # a buffer with nothing newer has stopped
_LEAD_NS = 50_000_000  # the buffer remembers, so readings start before the program without delaying it
_MODULE_SCOPE = 1
_ACTIVITY_S = 0.2  # NVML wants its samples more than 100 ms apart
_ACTIVITY = {
    "sm": "SM_UTIL",
    "occupancy": "SM_OCCUPANCY",
    "tensor": "ANY_TENSOR_UTIL",
    "fp64": "FP64_UTIL",
    "fp32": "FP32_UTIL",
    "fp16": "FP16_UTIL",
    "memory_bandwidth": "DRAM_BW_UTIL",
}
_REMEDIES = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 comes with the driver: run on a GPU node, and start a "
    "container with --gpus all or --nv",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while loaded: the host needs a restart",
}


def probe(settings: Settings) -> ProbeResult:
    found, since_ns = ProbeResult("NVIDIA"), time.time_ns() - _LEAD_NS
    try:
        nvml.nvmlInit()
        count, driver = nvml.nvmlDeviceGetCount(), nvml.nvmlSystemGetDriverVersion()
    except nvml.NVMLError as problem:
        remedy = _REMEDIES.get(problem.value, "Check that nvidia-smi works")
        found.missing.append(f"NVML did not start ({problem}). {remedy}.")
        return found
    if not count:
        found.missing.append("The driver shows no GPU. Ask the scheduler or the container for one.")
    for index in range(count):
        try:
            sensors = _sensors(nvml.nvmlDeviceGetHandleByIndex(index), index, driver, settings, since_ns)
        except nvml.NVMLError as problem:
            found.missing.append(f"GPU {index} does not answer ({problem}). Check it with nvidia-smi.")
        else:  # two GPUs may give one module
            found.sensors += [new for new in sensors if all(new.id != known.id for known in found.sensors)]
    return found


def _sensors(handle: Any, index: int, driver: str, settings: Settings, since_ns: int) -> list[LiveSensor]:
    """Return the GPU's sensor and, on a superchip, that of its module."""
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    bus = canonical_bus(_optional(lambda: nvml.nvmlDeviceGetPciInfo(handle).busId))
    instances = _mig_instances(handle)
    gpu = Gpu(
        id=uuid,
        vendor="nvidia",
        name=name,
        index=index,
        pci_bus_id=bus,
        driver=driver,
        uuid=uuid,
        aliases=tuple(instances),
    )
    sensor = LiveSensor(uuid, name, "gpu", gpu=gpu, covers=(uuid,))
    # On Hopper the buffer follows the load within 0.1 s. Other readings may be means over a second.
    is_quick = _optional(nvml.nvmlDeviceGetArchitecture, handle) == nvml.NVML_DEVICE_ARCH_HOPPER
    power, buffer = _power_poll(handle, settings), _SampleBuffer(sensor, handle, since_ns)
    if buffer.works():
        sensor.polls.append(Poll("power_sample", _DRAIN_S, buffer.drain))
        sensor.delay_s = 0.3 if is_quick else 1.2
        if power and not settings.interval_s:  # it is then only a fallback, and can be slow until it is needed
            power.period_s, buffer.fallback = settings.state_period_s, power
    else:
        sensor.delay_s = 0.4 if is_quick and power and power.name == "power_instant" else 1.2
    if power:
        sensor.polls.append(power)
    module = _module_sensor(handle, gpu, settings)
    if _optional(nvml.nvmlDeviceGetTotalEnergyConsumption, handle) is not None:
        counted = module if module and "GH200" in name else sensor  # only of that chip is it known to be the module's
        counter, period_s = EnergyCounter(counted, None), _COUNTER_S if counted.polls else settings.power_period_s(0.1)
        counted.polls.append(
            timed_poll(
                "energy", period_s, lambda: counter.update(nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3)
            )
        )
    if not sensor.polls:
        sensor.kind = None
        sensor.warn("no_sensor", f"{sensor.label} does not report its power, so it is not measured. Use another GPU.")
    sensor.polls += _state_polls(handle, settings.state_period_s)
    if settings.activity:
        _add_activity(sensor, handle, max(settings.power_period_s(_ACTIVITY_S), 0.11))
    # Under MIG only root may list the whole GPU's processes.
    sensor.pids = lambda: [
        process.pid
        for part in (handle, *instances.values())
        for process in _optional(nvml.nvmlDeviceGetComputeRunningProcesses, part) or ()
    ]
    if module and module.polls:
        sensor.inside = module.id
        return [sensor, module]
    return [sensor]


def _module_sensor(handle: Any, gpu: Gpu, settings: Settings) -> LiveSensor | None:
    """Make the sensor of a superchip's module, which holds the CPU and memory too.

    On a GB200 or GB300, the GPUs of one CPU share it. Where those are not known there is none, as it would count twice.
    """
    if "GH200" in gpu.name:
        sensor_id = f"module:{gpu.id}"
    elif re.search(r"\bGB[23]00", gpu.name) and (socket := sysfs.numa_node(gpu.pci_bus_id)) is not None:
        sensor_id = f"module:socket-{socket}"
    else:
        return None
    read = partial(_instant_mw, handle, _MODULE_SCOPE)
    polls = [timed_poll("power_instant", settings.power_period_s(0.1), read, 1e-3)] if _optional(read) else []
    return LiveSensor(sensor_id, f"{gpu.name} module", "node", polls, delay_s=0.4)


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """Call NVML, and return None if this GPU or driver cannot answer."""
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


def _mig_instances(handle: Any) -> dict[str, Any]:
    """Return the handles of a GPU's MIG instances, by UUID."""
    if not (_optional(nvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        return {}
    found = {}
    for number in range(_optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        with suppress(nvml.NVMLError):  # an empty place
            instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
            found[nvml.nvmlDeviceGetUUID(instance)] = instance
    return found


def _instant_mw(handle: Any, scope: int = 0) -> int:
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [(nvml.NVML_FI_DEV_POWER_INSTANT, scope)])
    if field.nvmlReturn != nvml.NVML_SUCCESS:
        raise nvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


def _power_poll(handle: Any, settings: Settings) -> Poll | None:
    """Poll the instant power, or else use the older call, which gives a mean on some chips and drivers."""
    for signal, call in (("power_instant", _instant_mw), ("power", nvml.nvmlDeviceGetPowerUsage)):
        if _optional(call, handle) is not None:
            return timed_poll(signal, settings.power_period_s(_POLL_S), partial(call, handle), 1e-3)
    return None


class _SampleBuffer:
    """The readings that the driver keeps, each with its own time."""

    def __init__(self, sensor: LiveSensor, handle: Any, since_ns: int) -> None:
        self._sensor, self._handle, self._newest_us = sensor, handle, since_ns // 1000
        self.fallback: Poll | None = None  # polled quickly if the buffer falls silent

    def _samples_since(self, time_us: int) -> list[tuple[int, int]]:
        try:
            _, samples = nvml.nvmlDeviceGetSamples(self._handle, nvml.NVML_TOTAL_POWER_SAMPLES, time_us)
        except nvml.NVMLError as problem:
            if problem.value == nvml.NVML_ERROR_NOT_FOUND:  # nothing new
                return []
            raise
        return sorted({sample.timeStamp: sample.sampleValue.uiVal for sample in samples}.items())

    def works(self) -> bool:
        """Say whether the buffer is fresh and stamped in Unix time."""
        samples = _optional(self._samples_since, 0)
        if samples == []:  # the driver has only just woken
            time.sleep(0.05)
            samples = _optional(self._samples_since, 0)
        return bool(samples) and abs(samples[-1][0] * 1000 - time.time_ns()) < _SILENT_NS

    def drain(self) -> Readings:
        now_us = time.time_ns() // 1000
        self._newest_us = min(self._newest_us, now_us)  # the clock may have been set back
        try:
            samples = [sample for sample in self._samples_since(self._newest_us) if sample[0] > self._newest_us]
            if samples:
                self._newest_us = samples[-1][0]
        finally:
            silent = (now_us - self._newest_us) * 1000 > _SILENT_NS
            if self.fallback and silent:
                self.fallback.period_s = _POLL_S
        if silent:
            self._sensor.warn(
                "sensor_failed",
                f"The driver stopped buffering the power of {self._sensor.label}, so from then on there are only "
                "polled readings, which are coarser. Check the device with `tracemerge sensors`.",
            )
        return [("power_sample", time_us * 1000, milliwatts / 1e3) for time_us, milliwatts in samples]


def _first_that_works(names: tuple[str, ...], *arguments: Any) -> Callable[[], Any]:
    """Choose the first call that both the bindings and the driver have. CUDA 14 removes the older ones."""
    calls = (partial(call, *arguments) for name in names if (call := getattr(nvml, f"nvmlDeviceGet{name}", None)))
    return next((call for call in calls if _optional(call) is not None), lambda: None)


def _state_polls(handle: Any, period_s: float) -> list[Poll]:
    """Make the polls of temperature, clocks, cap, throttling and utilization that this GPU answers."""

    def utilization() -> Readings:
        rates, now = nvml.nvmlDeviceGetUtilizationRates(handle), time.time_ns()
        return ("utilization", now, rates.gpu / 100), ("memory_utilization", now, rates.memory / 100)

    clock = partial(nvml.nvmlDeviceGetClockInfo, handle)
    temperature = _first_that_works(("TemperatureV", "Temperature"), handle, nvml.NVML_TEMPERATURE_GPU)
    reasons = _first_that_works(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"), handle)
    polls = [
        timed_poll("temperature", period_s, temperature),
        timed_poll("core_clock", period_s, partial(clock, nvml.NVML_CLOCK_SM), 1e6),
        timed_poll("memory_clock", 4 * period_s, partial(clock, nvml.NVML_CLOCK_MEM), 1e6),
        timed_poll("power_limit", 4 * period_s, partial(nvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1e-3),
        timed_poll("throttle_reasons", period_s, reasons),
        Poll("utilization", period_s, utilization),
    ]
    return [poll for poll in polls if _optional(poll.read)]


def _add_activity(sensor: LiveSensor, handle: Any, period_s: float) -> None:
    """Poll GPM's activity metrics. Each is a mean between two samples, and is stamped with their midpoint."""
    try:
        if not nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
        nvml.nvmlGpmSampleGet(handle, samples[0])
    except nvml.NVMLError as problem:
        sensor.warn(
            "no_activity",
            f"{sensor.label} gives no activity metrics ({problem}). They need Hopper or later, and no other profiler "
            "holding its counters. Leave out --activity.",
        )
        return
    taken_ns = time.time_ns()
    request = nvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(_ACTIVITY)
    for metric, name in zip(request.metrics, _ACTIVITY.values(), strict=False):
        metric.metricId = getattr(nvml, f"NVML_GPM_METRIC_{name}")

    def read() -> Readings:
        nonlocal taken_ns
        if 0 <= time.time_ns() - taken_ns <= 10**8:
            return ()
        nvml.nvmlGpmSampleGet(handle, samples[1])
        before_ns, taken_ns = taken_ns, time.time_ns()
        request.sample1, request.sample2 = samples
        samples.reverse()
        nvml.nvmlGpmMetricsGet(request)
        return [
            (f"activity_{name}", (before_ns + taken_ns) // 2, metric.value / 100)
            for name, metric in zip(_ACTIVITY, request.metrics, strict=False)
            if metric.nvmlReturn == nvml.NVML_SUCCESS
        ]

    sensor.polls.append(Poll("activity", period_s, read))
