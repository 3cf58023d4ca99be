"""Run one program's steps: python -m benchmarks.programs.run MODULE.NAME SECONDS [GATE]

The steps after the warm-up are marked for `nsys --capture-range cudaProfilerApi`. With a GATE, the program loads its
libraries, leaves the GPU alone until that file exists, and removes it when it is done. See capture.py.
"""

import ctypes
import os
import sys
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from cupy.cuda import nvtx, runtime


def load(name):
    """Import a program, and return the function that builds its step."""
    module, _, function = name.partition(".")
    if module == "kokkos":
        return lambda: getattr(ctypes.CDLL(os.environ["KOKKOS_PROGRAMS"]), function)
    build = getattr(import_module(f"{__package__}.{module}"), function)
    if "torch" not in sys.modules:
        return build
    import torch

    for library in (
        "torch._inductor.compile_fx",
        "transformers.modeling_utils",
        "transformers.generation.utils",
        "timm",
    ):
        import_module(library)  # these take seconds, which should pass before the gate

    def on_gpu():
        torch.manual_seed(0)
        with torch.device("cuda"):
            return build()

    return on_gpu


def repeat(step, seconds):
    """Run steps for so long, at least one, and count them."""
    end, count = time.monotonic() + seconds, 0
    while not count or time.monotonic() < end:
        nvtx.RangePush("step")
        step()
        runtime.deviceSynchronize()
        nvtx.RangePop()
        count += 1
    return count


def operator_ranges():
    """With OPERATORS in the environment, give each PyTorch operator an NVTX range that states its inputs' sizes."""
    if os.environ.get("OPERATORS") and "torch" in sys.modules:
        return sys.modules["torch"].autograd.profiler.emit_nvtx(record_shapes=True)
    return nullcontext()


def main(name, seconds, gate=None):
    build = load(name)
    while gate and not Path(gate).exists():
        time.sleep(0.02)
    step = build()
    repeat(step, 0)
    repeat(step, min(0.4, float(seconds)))
    runtime.profilerStart()
    with operator_ranges():
        print(name, repeat(step, float(seconds)), "steps", flush=True)
    if gate:
        Path(gate).unlink()
    runtime.profilerStop()


if __name__ == "__main__":
    main(*sys.argv[1:])
