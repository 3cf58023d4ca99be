"""Hardware and libraries that are newer than those at hand: GH200, MIG's rights, and calls that vendors remove."""

import os
import sys
from pathlib import Path

import pytest

import tracemerge
from tests.support import codes, refusal
from tests.support.folders import lay_out
from tests.support.gpus import Gpus
from tests.support.reading import read, values
from tracemerge.formats import launcher
from tracemerge.recorder import processes
from tracemerge.recorder.sensors import amd


def without(module, *names):
    """The environment of a Python whose bindings lack these calls."""
    Path("patch").mkdir()
    Path("patch/sitecustomize.py").write_text(f"import {module}\n" + "".join(f"del {module}.{n}\n" for n in names))
    return f"{Path('patch').absolute()}:"


def test_a_gh200s_counter_is_its_modules_and_grace_has_a_meter():
    gpus = Gpus(name="NVIDIA GH200 480GB", watts=200, noise_w=0, counter_gain=1.5)
    for number, label in enumerate(("Grace Power Socket 0", "CPU Power Socket 0")):
        meter = gpus.folder / f"sys/class/hwmon/hwmon{number}/device"
        meter.mkdir(parents=True)
        (meter / "power1_oem_info").write_text(f"{label}\n")
        (meter / "power1_average").write_text("90000000\n")
    gpus.record("sleep", "1")
    result = tracemerge.merge("power.parquet")
    watts = (result.sensors.measured_j / result.sensors.recorded_s).groupby(result.sensors.kind).sum()
    assert watts.to_dict() == pytest.approx({"gpu": 200, "node": 300, "cpu": 90}, rel=0.1)
    gpu, module = (sensor for sensor in read().sensors if sensor.kind != "cpu")
    assert (gpu.inside, values(read(), "energy", gpu.id), "counter_mismatch" in codes(result)) == (module.id, [], False)
    assert values(read(), "energy", module.id)


def test_two_gb200s_share_a_module_and_vera_has_a_meter():
    gpus = Gpus(count=5, name="NVIDIA GB200", watts=200, noise_w=0, counter_gain=2.5, unsupported="energy")
    sockets = {f"bus/pci/devices/0000:0{gpu + 1}:00.0/numa_node": node for gpu, node in enumerate((0, 0, 1, 1, -1))}
    labels = ("Total Power in uW socket 0", "CPU Rail Power in uW socket 0", "Total Input Power in uW socket 1")
    meters = {f"class/hwmon/hwmon{n}/device/power1_oem_info": label for n, label in enumerate(labels)}
    lay_out(
        gpus.folder / "sys", sockets | meters | {name.replace("oem_info", "average"): 90_000_000 for name in meters}
    )
    gpus.record("sleep", "1")
    sensors = tracemerge.merge("power.parquet").sensors
    watts = (sensors.measured_j / sensors.recorded_s).groupby(sensors.kind).sum()
    assert watts.to_dict() == pytest.approx({"gpu": 1000, "node": 1000, "cpu": 180}, rel=0.02)
    inside = [sensor.inside for sensor in read().sensors if sensor.kind == "gpu"]
    assert inside == ["module:socket-0", "module:socket-0", "module:socket-1", "module:socket-1", None]


def test_processes_are_listed_through_mig_instances_and_without_the_calls_that_cuda_14_removes():
    gpus = Gpus(mig=2, pids=os.getpid())
    gpus.env["PYTHONPATH"] = without("pynvml", "nvmlDeviceGetTemperature", "nvmlDeviceGetCurrentClocksThrottleReasons")
    gpus.record("--tail", 0, "true")
    assert os.getpid() in read().devices[0].pids
    assert values(read(), "power_sample")


def test_a_refused_clock_gets_its_advice_where_the_older_call_is_gone():
    gpus = Gpus(vendor="amd", no_permission=1)
    gpus.env["PYTHONPATH"] = without("amdsmi", "amdsmi_set_gpu_clk_range") + gpus.env["PYTHONPATH"]
    assert "no permission" in refusal("sweep", "--clock", "900,1200", "true", env=gpus.env)


def test_amdsmi_is_found_in_a_rocm_that_pip_installed(monkeypatch):
    package = Path("site/_rocm_sdk_core/share/amd_smi/amdsmi").absolute()
    package.mkdir(parents=True)
    Path("site/_rocm_sdk_core/__init__.py").touch()
    (package / "__init__.py").write_text("def amdsmi_init(): pass\n")
    monkeypatch.setattr(sys, "path", [str(Path("site").absolute())])
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.setitem(sys.modules, "amdsmi", None)  # so that it is put back
    del sys.modules["amdsmi"]
    assert Path(amd.load().__file__).parent == package


def test_hips_numbers_are_recorded():
    gpus = Gpus(count=2, vendor="amd")
    for gpu in (0, 1):
        gpus.set(gpu, hip_id=1 - gpu)
    gpus.record("--tail", 0, "true")
    assert [(device.index, device.hip_index) for device in read().devices] == [(0, 1), (1, 0)]
    both = {"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1"}
    assert processes.describe("app", both)["visible_devices"] == "6"


def test_flux_gives_its_ranks_for_each_host():
    assert launcher.ranks_here({"FLUX_JOB_SIZE": "8", "FLUX_JOB_NNODES": "2"}.get) == 4
