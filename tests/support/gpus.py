"""Stand-in GPUs behind the real Python bindings of NVML and amdsmi.

    gpus = Gpus(count=2, watts=100)    # in the test's own folder
    gpus.record(*gpus.load(300, 0.5))  # the command
    gpus.install(monkeypatch)          # for tracemerge.record(...) in this process

Each GPU's state is a folder of one-line files, which the libraries read at every call, so `set` works mid-run and a
test's program can read them too (its folder is $STAND_IN_GPUS/<number>). None removes a setting.

| setting | |
|---|---|
| name, temperature, utilization, clock_mhz, throttle, pids | what it reports |
| delay_s, lag_s, window_s, refresh_s, noise_w | the sensor; by default an H100's |
| counter_start_j, counter_gain | the energy counter. The gain also gives the power of NVML's module scope |
| unsupported, fail, crash | lists of calls, or "all": samples, instant, power, energy, set_clock, set_cap... |
| locked_min_mhz, locked_max_mhz, cap_w | written by the calls that set limits; a reset removes the first two |
| no_permission | if present, those calls are refused |
| queue_s | how late each pulse of `with_cuda` starts |
| architecture, mig, buffer_stops | NVML's number for the chip; how many instances; when the buffer falls silent |
| power_key, absent, counter_32_bits | AMD: current, average or zero; what the other key holds; if present, it wraps |
| jitter_s, stale | AMD: the most that a call waits before and after it reads the counter; the share of cached reads |
| stamp_offset_s, firmware_hz | AMD: how far the driver's stamps are from the time since boot; the firmware's clock |
| cap_scale | AMD: units of the reported cap in a watt |
| bus, function, device_id, hip_id, perf_level | AMD: where and what it is; the level that goes with its clock limits |
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.support import ROOT, run

SOURCES = Path(__file__).with_name("stand_ins")
_LIBRARIES = {"nvidia": ("nvml.c", "libnvidia-ml.so.1"), "amd": ("amdsmi.c", "libamd_smi.so")}
_LOAD = """
import os, sys, time
def draw(watts):
    with open(f"{os.environ['STAND_IN_GPUS']}/{sys.argv[1]}/power", "a") as file:
        file.write(f"{time.time():.6f} {watts}\\n")
draw(sys.argv[2]); time.sleep(float(sys.argv[3])); draw(sys.argv[4])
"""


@functools.cache
def library(vendor):
    """The folder of a vendor's stand-in, which is built once for each state of its source."""
    source, name = _LIBRARIES[vendor]
    inputs = [SOURCES / source, SOURCES / "state.h", *([_amdsmi() / "amdsmi_wrapper.py"] if vendor == "amd" else [])]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"tracemerge-stand-in-{os.getuid()}-{digest}", "lib")
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{os.getpid()}.partial"
        code = _amdsmi_code() if vendor == "amd" else '#include "nvml.c"'
        command = ["cc", "-shared", "-fPIC", "-I", SOURCES, "-o", partial, "-xc", "-", "-lm"]
        subprocess.run(command, input=code, text=True, check=True)
        partial.replace(folder / name)
    return folder


def _amdsmi():
    """The package's folder. To test another version, put that first on the PYTHONPATH."""
    return Path(importlib.util.find_spec("amdsmi").origin).parent


def _amdsmi_code():
    path = _amdsmi() / "amdsmi_wrapper.py"
    with mock.patch("ctypes.CDLL"), mock.patch.dict(os.environ, ROCM_PATH="/"):
        wrapper = runpy.run_path(str(path))
    listed = wrapper["amdsmi_get_gpu_process_list"].argtypes[2]._type_
    lines = [f"#define PROCESSES_ARE_HANDLES {int(listed is ctypes.c_uint32)}"]
    for name in ("asic_info", "driver_info", "enumeration_info", "gpu_metrics", "power_info", "proc_info"):
        if layout := wrapper.get(f"amdsmi_{name}_t"):
            lines.append(f"#define SIZE_{name} {ctypes.sizeof(layout)}")
            lines += [f"#define AT_{name}_{field} {getattr(layout, field).offset}" for field, *_ in layout._fields_]
    written = set(re.findall(r"^int (\w+)\(", (SOURCES / "amdsmi.c").read_text(), re.M))
    others = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", path.read_text())) - written
    return "\n".join([*lines, '#include "amdsmi.c"', *(f"int {call}() {{ return UNSUPPORTED; }}" for call in others)])


class Gpus:
    """NVIDIA GPU n has the UUID `files.uuid(n)`. Any vendor's GPU n is at 0000:<n + 1>:00.0."""

    def __init__(self, count=1, watts=100, vendor="nvidia", folder=".gpus", **settings):
        self.folder, self.watts = Path(folder).absolute(), watts
        for gpu in range(count):
            (self.folder / str(gpu)).mkdir(parents=True)
            self.set(gpu, vendor=vendor, power=f"{time.time() - 10:.6f} {watts}", **settings)
        self.env = {
            "STAND_IN_GPUS": str(self.folder),
            "LD_LIBRARY_PATH": str(library(vendor)),
            "ROCM_PATH": str(library(vendor).parent),
            "TRACEMERGE_SYSFS": str(self.folder / "sys"),  # this machine's own sensors stay out
            "XDG_CONFIG_HOME": str(self.folder / "config"),
        }
        if vendor == "amd":
            self.env["PYTHONPATH"] = f"{ROOT}:{_amdsmi().parent}"

    def install(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def record(self, *arguments, check=True):
        return run("record", *arguments, env=self.env, check=check)

    def set(self, gpu=0, **settings):
        for name, value in settings.items():
            file = self.folder / str(gpu) / name
            if value is None:
                file.unlink(missing_ok=True)
                continue
            line = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            file.with_suffix(".new").write_text(f"{line}\n")
            file.with_suffix(".new").replace(file)

    def get(self, name, gpu=0):
        file = self.folder / str(gpu) / name
        return float(file.read_text()) if file.exists() else None

    def draw(self, watts, gpu=0, at=None):
        """From now on, or from the Unix time `at`. Steps must come in order."""
        with (self.folder / str(gpu) / "power").open("a") as file:
            file.write(f"{time.time() if at is None else at:.6f} {watts}\n")

    def load(self, watts, seconds, gpu=0):
        """A command that makes a GPU draw this much for about this long."""
        return [sys.executable, "-S", "-c", _LOAD, str(gpu), str(watts), str(seconds), str(self.watts)]

    def joules(self, start_ns, end_ns, gpu=0):
        """The truth."""
        steps = [
            tuple(map(float, line.split())) for line in (self.folder / str(gpu) / "power").read_text().splitlines()
        ]
        ends = [at for at, _ in steps[1:]] + [float("inf")]
        return sum(
            watts * max(0, min(end, end_ns / 1e9) - max(at, start_ns / 1e9))
            for (at, watts), end in zip(steps, ends, strict=True)
        )


def with_cuda(gpus):
    """The environment of these GPUs, with a stand-in for libcuda whose pulses they draw."""
    folder = Path(".cuda").absolute()
    folder.mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", SOURCES / "cuda.c", "-lm"], check=True)
    return gpus.env | {"LD_LIBRARY_PATH": f"{folder}:{gpus.env['LD_LIBRARY_PATH']}"}
