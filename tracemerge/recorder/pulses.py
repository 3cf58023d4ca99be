"""Pulses of work on an NVIDIA GPU, for calibration. They need only the driver's libcuda, which compiles burn.ptx."""

import ctypes
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.sensors.base import Gpu

_SHORT_S, _LONG_S = (4e-3, 0.25), (0.5, 1.2)  # for quick sensors, and for means over a second
_LONG_EVERY = 25
_THREADS = 1024
_MULTIPROCESSOR_COUNT = 16  # CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
_LATE_NS = 5_000_000  # by which a pulse may typically end late


def train(duration_s: float) -> list[tuple[float, float]]:
    """Return each pulse's seconds on and off. They are irregular, so that no sensor's grid can lock onto them."""
    draw, pulses, total = random.Random(0), list[tuple[float, float]](), 0.0
    while total < duration_s:
        is_long = (len(pulses) + 1) % _LONG_EVERY == 0
        least, most = map(math.log, _LONG_S if is_long else _SHORT_S)
        pulses.append((math.exp(draw.uniform(least, most)), math.exp(draw.uniform(least, most))))
        total += sum(pulses[-1])
    return pulses


class PulseKernel:
    """The kernel, loaded on one GPU."""

    def __init__(self, driver: "_Driver", device: ctypes.c_int, label: str) -> None:
        self._call, self._label = driver, label
        module, self._kernel, units = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        driver("cuModuleLoadData", ctypes.byref(module), Path(__file__).with_name("burn.ptx").read_bytes())
        driver("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"burn")
        driver("cuDeviceGetAttribute", ctypes.byref(units), _MULTIPROCESSOR_COUNT, device)
        # All blocks start at once, and half of the GPU stays clear of the power cap, which would bend the pulses.
        self._blocks = max(units.value // 2, 1)

    def pulse(self, seconds: float) -> tuple[int, int, int]:
        """Run one pulse. Return, in Unix ns, when it began, when it was to end, and when it was seen to end."""
        values = ctypes.c_uint64(round(seconds * 1e9)), ctypes.c_uint64(0)
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        before = time.time_ns()
        self._call("cuLaunchKernel", self._kernel, self._blocks, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
        start = (before + time.time_ns()) // 2
        self._call("cuCtxSynchronize")
        return start, start + values[0].value, time.time_ns()

    def play(self, pulses: Sequence[tuple[float, float]]) -> list[tuple[int, int]]:
        """Run the pulses, and return each one's start and end in Unix ns."""
        played = []
        for on_s, off_s in pulses:
            played.append(self.pulse(on_s))
            time.sleep(off_s)
        if statistics.median(abs(seen - end) for _, end, seen in played) > _LATE_NS:
            raise TracemergeError(
                f"The pulses on {self._label} did not run on time, so another program probably uses it. "
                "Calibrate while it is free."
            )
        return [(start, end) for start, end, _ in played]


class _Driver:
    """Calls the CUDA driver's functions by name, and raises their errors."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as problem:
            raise TracemergeError(
                f"The CUDA driver cannot be loaded ({problem}). Run on a GPU node, and start a container with "
                "--gpus all or --nv."
            ) from None

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(reason))
            raise TracemergeError(
                f"The pulses cannot run: {name} gave {(reason.value or b'error').decode()} ({status}). Check that "
                "the GPU is free and that CUDA_VISIBLE_DEVICES shows it, or calibrate from a trace and its power."
            )


@contextmanager
def pulse_kernel(gpu: Gpu | None) -> Iterator[PulseKernel]:
    """Load the kernel on this GPU, or else on CUDA's first."""
    driver, device, context = _Driver(), ctypes.c_int(), ctypes.c_void_p()
    driver("cuInit", 0)
    if gpu:
        driver("cuDeviceGetByPCIBusId", ctypes.byref(device), (gpu.pci_bus_id or "").encode())
    else:
        driver("cuDeviceGet", ctypes.byref(device), 0)
    driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        driver("cuCtxPushCurrent_v2", context)
        yield PulseKernel(driver, device, f"GPU {gpu.index if gpu else 0}")
        driver("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        driver("cuDevicePrimaryCtxRelease", device)


def one_pulse() -> None:
    """Launch one brief kernel, for a profiler to look at."""
    with pulse_kernel(None) as kernel:
        kernel.pulse(1e-4)
