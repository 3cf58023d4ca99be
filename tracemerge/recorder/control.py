"""Change a GPU's clock cap or power cap, or a setting of the site's. No other code changes a machine's settings."""

import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pynvml as nvml

from tracemerge.formats.sweep import CLOCK, SweepPlan, fill_in
from tracemerge.model import redact
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.selection import select
from tracemerge.recorder.sensors import amd, missing_gpus, probe
from tracemerge.recorder.sensors.base import Gpu
from tracemerge.recorder.settings import Settings

State = dict[str, float]  # what a control needs to put its setting back
_AMD_NOT_SUPPORTED, _AMD_NO_PERMISSION = 2, 10  # amdsmi_status_t
_SITE_TIMEOUT_S = 300


class Refused(TracemergeError):
    """The setting is not allowed or not supported, so the call changed nothing."""


class Control(ABC):
    """Changes one setting of one GPU, or of the site."""

    id: str
    label: str  # for messages

    def state(self) -> State:
        """Return what `restore` needs to bring back the present setting: by default, nothing."""
        return {}

    def check(self, value: str) -> None:  # noqa: B027
        """Raise if the value is known to be out of range. By default only `apply` finds that out."""

    @abstractmethod
    def apply(self, value: str) -> str | None:
        """Set the value, and return what is then read back, if anything can be."""

    @abstractmethod
    def restore(self, state: State) -> None: ...


def controls_for(plan: SweepPlan, directory: str, devices: Sequence[str]) -> list[Control]:
    """Return the controls that apply a plan of one setting.

    `devices` names the GPUs, for a setting of the driver. `directory` is where the site's commands run.
    """
    if plan.through != "driver":
        return [SiteCommands(plan, directory)] if plan.set_command else []
    families = probe(Settings())
    sensors = select([sensor for family in families for sensor in family.sensors if sensor.gpu], devices)
    if not sensors:
        raise TracemergeError(" ".join(["There is no GPU to set.", *(reason for _, reason in missing_gpus(families))]))
    controls: list[Control] = []
    for sensor in sensors:
        assert sensor.gpu
        if sensor.gpu.vendor == "nvidia":
            controls.append(_NvidiaClock(sensor.gpu) if plan.name == CLOCK else _NvidiaPowerCap(sensor.gpu))
        elif plan.name == CLOCK:
            controls.append(_AmdClock(sensor.gpu))
        elif sensor.kind:  # an MI250's first die, which has the sensor, holds the cap of both
            controls.append(_AmdPowerCap(sensor.gpu))
    return controls


class _GpuControl(Control):
    setting: str  # as messages name it

    def __init__(self, gpu: Gpu) -> None:
        self.id, self.label, self._gpu = gpu.id, f"GPU {gpu.index}", gpu

    def _failure(self, problem: Exception, *, denied: bool, unsupported: bool) -> TracemergeError:
        if denied:
            return Refused(
                f"You have no permission to change the {self.setting} of {self.label}. Run as root, or use your "
                "site's own way: see --set and --launcher in `tracemerge sweep --help`."
            )
        if unsupported:
            return Refused(
                f"{self.label} ({self._gpu.name}) does not let its {self.setting} be changed. Sweep another setting."
            )
        reason = " ".join(str(problem).split())
        return TracemergeError(
            f"The {self.setting} of {self.label} cannot be reached ({reason}). Check the GPU and its driver."
        )

    def _require_within(self, value: str, least: float, most: float, unit: str) -> None:
        if not least <= float(value) <= most:
            raise TracemergeError(
                f"{self.label} takes {least:g} to {most:g} {unit}, not {value}. Leave that value out."
            )


class _NvidiaControl(_GpuControl):
    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(nvml.nvmlDeviceGetHandleByIndex(self._gpu.index), *arguments)
        except nvml.NVMLError as problem:
            unsupported = problem.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            denied = problem.value == nvml.NVML_ERROR_NO_PERMISSION
            raise self._failure(problem, denied=denied, unsupported=unsupported) from None


class _NvidiaClock(_NvidiaControl):
    """Caps the SM clock by locking it. NVML cannot read a lock back, so restoring means unlocking."""

    setting = "clock"

    def check(self, value: str) -> None:
        highest_mhz = self._call(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)
        self._require_within(value, self._lowest_mhz(), highest_mhz, "MHz")

    def apply(self, value: str) -> None:
        self._call(nvml.nvmlDeviceSetGpuLockedClocks, self._lowest_mhz(), int(value))

    def restore(self, state: State) -> None:
        self._call(nvml.nvmlDeviceResetGpuLockedClocks)

    def _lowest_mhz(self) -> int:
        with suppress(Refused):  # some GPUs list no clocks
            memory_mhz = self._call(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_MEM)
            return int(min(self._call(nvml.nvmlDeviceGetSupportedGraphicsClocks, memory_mhz), default=0))
        return 0


class _NvidiaPowerCap(_NvidiaControl):
    setting = "power cap"

    def state(self) -> State:
        return {"cap_w": self._call(nvml.nvmlDeviceGetPowerManagementLimit) / 1e3}

    def check(self, value: str) -> None:
        least_mw, most_mw = self._call(nvml.nvmlDeviceGetPowerManagementLimitConstraints)
        self._require_within(value, least_mw / 1e3, most_mw / 1e3, "W")

    def apply(self, value: str) -> str:
        self._call(nvml.nvmlDeviceSetPowerManagementLimit, round(float(value) * 1e3))
        return f"{self.state()['cap_w']:g}"

    def restore(self, state: State) -> None:
        if self.state() != state:
            self._call(nvml.nvmlDeviceSetPowerManagementLimit, round(state["cap_w"] * 1e3))


class _AmdControl(_GpuControl):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._smi = amd.load()

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            handle = self._smi.amdsmi_get_processor_handles()[self._gpu.index]
            return getattr(self._smi, f"amdsmi_{name}")(handle, *arguments)
        except self._smi.AmdSmiException as problem:
            code = getattr(problem, "err_code", None)
            denied, unsupported = code == _AMD_NO_PERMISSION, code == _AMD_NOT_SUPPORTED
            raise self._failure(problem, denied=denied, unsupported=unsupported) from None


class _AmdClock(_AmdControl):
    """Caps the graphics clock. That may switch the performance level to manual, so the level is restored too.

    It has no `check`: amdsmi shows only the present limits, so the driver judges the range.
    """

    setting = "clock"

    def state(self) -> State:
        level = self._call("get_gpu_perf_level").removeprefix("AMDSMI_DEV_PERF_LEVEL_")
        return {"max_mhz": self._limits()["max_clk"], "level": int(self._smi.AmdSmiDevPerfLevel[level])}

    def apply(self, value: str) -> str:
        self._set_highest(int(value))
        return str(self._limits()["max_clk"])

    def restore(self, state: State) -> None:
        if self.state()["max_mhz"] != state["max_mhz"]:
            self._set_highest(int(state["max_mhz"]))
        if self.state()["level"] != state["level"]:
            self._call("set_gpu_perf_level", self._smi.AmdSmiDevPerfLevel(int(state["level"])))

    def _limits(self) -> Any:
        return self._call("get_clock_info", self._smi.AmdSmiClkType.GFX)

    def _set_highest(self, mhz: int) -> None:
        """Set the highest clock, by the call of newer chips and libraries, or else by the older one."""
        try:
            self._call("set_gpu_clk_limit", "sclk", "max", mhz)
        except (Refused, AttributeError):
            if not hasattr(self._smi, "amdsmi_set_gpu_clk_range"):  # the newest libraries have dropped it
                raise
            self._call("set_gpu_clk_range", self._limits()["min_clk"], mhz, self._smi.AmdSmiClkType.GFX)


class _AmdPowerCap(_AmdControl):
    setting = "power cap"

    def state(self) -> State:
        return {"cap_w": amd.cap_watts(self._call("get_power_cap_info")["power_cap"])}

    def check(self, value: str) -> None:
        info = self._call("get_power_cap_info")
        self._require_within(value, amd.cap_watts(info["min_power_cap"]), amd.cap_watts(info["max_power_cap"]), "W")

    def apply(self, value: str) -> str:
        self._call("set_power_cap", 0, round(float(value) * 1e6))
        return f"{self.state()['cap_w']:g}"

    def restore(self, state: State) -> None:
        if self.state() != state:
            self._call("set_power_cap", 0, round(state["cap_w"] * 1e6))


class SiteCommands(Control):
    """Changes a setting through the commands that the user gave as --set, --get and --reset."""

    id, label = "site", "--get"

    def __init__(self, plan: SweepPlan, directory: str) -> None:
        self._plan, self._directory = plan, directory
        self.values: Mapping[str, str] = {}  # of all swept settings, by name, since --set may take several

    def apply(self, value: str) -> str | None:
        self._run("--set", fill_in(self._plan.set_command, {**self.values, self._plan.name: value}))
        if not self._plan.get_command:
            return None
        lines = self._run("--get", self._plan.get_command).splitlines()  # perhaps one for each GPU or node
        return "\n".join(dict.fromkeys(line.strip() for line in lines if line.strip()))

    def restore(self, state: State) -> None:
        self._run("--reset", self._plan.reset_command)

    def _run(self, option: str, words: list[str]) -> str:
        try:
            done = subprocess.run(
                words,
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SITE_TIMEOUT_S,
                start_new_session=True,  # a second Ctrl-C must not cut a reset short
            )
        except OSError as problem:
            reason = f"cannot run: {problem.strerror}"
        except subprocess.TimeoutExpired:
            reason = f"did not end within {_SITE_TIMEOUT_S} s"
        else:
            if not done.returncode:
                return done.stdout
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            reason = f"exited with status {done.returncode}{f' ({said})' if said else ''}"
        failure = f"{option} `{shlex.join(redact.command(words))}` {redact.text(reason, about=words)}"
        raise TracemergeError(f"{failure}. Check that it works by hand, with no prompt.")
