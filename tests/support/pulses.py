"""A stand-in for the CUDA driver, whose pulses the stand-in GPUs of gpus.py draw."""

import subprocess
from pathlib import Path

from tests.support.gpus import SOURCES


def with_cuda(gpus):
    """The environment of these GPUs, with libcuda. Their setting `queue_s` makes each pulse start that late."""
    folder = Path(".cuda").absolute()
    folder.mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", SOURCES / "cuda.c", "-lm"], check=True)
    return gpus.env | {"LD_LIBRARY_PATH": f"{folder}:{gpus.env['LD_LIBRARY_PATH']}"}
