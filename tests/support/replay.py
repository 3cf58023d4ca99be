"""Stand-in GPUs that run kernels, with stand-ins for the CUDA driver and CUPTI, for `tracemerge replay`.

They have the settings of tests/support/gpus.py, and these:

| setting | |
|---|---|
| free_mib | the memory that is free |
| pageable | if present, kernels can use ordinary host memory |
| after_w | the after-effect of kernels named `tensor`, which comes and goes with a lag of 0.15 s |
| fail | also: restore, subscribe, combine |
| harmless_bursts | how many bursts pass before a `flagged` kernel hangs |
| signal, signal_alone | sent once, in the next burst, to the process group; if present, to the program alone |
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, environment, printed, run
from tests.support.files import uuid
from tests.support.gpus import SOURCES, Gpus

LIBRARY_SOURCES = ROOT / "tracemerge/replay/inject/c"
CACHE = Path(tempfile.gettempdir(), f"tracemerge-stand-in-{os.getuid()}-replay")
UNTIL_LET_GO = "bursts=9999"


@functools.cache
def _built():
    """The stand-in library and a module for it, which are built once for each state of their source."""
    inputs = [SOURCES / "cupti.c", SOURCES / "state.h", LIBRARY_SOURCES / "nvidia.h"]
    folder = CACHE / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    sources = {
        "driver.so": (
            '#include "cupti.c"',
            ["-O2", "-shared", "-fPIC", "-I", SOURCES, "-I", LIBRARY_SOURCES, "-lm", "-ldl"],
        ),
        "module.cubin": ('__attribute__((section(".nv.global"))) long variable;', ["-c"]),  # ELF, as a real one is
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (code, options) in sources.items():
        if not (folder / name).exists():
            partial = folder / f"{os.getpid()}.partial"
            subprocess.run(["cc", "-o", partial, "-xc", "-", *options], input=code, text=True, check=True)
            partial.replace(folder / name)
    return [folder / name for name in sources]


class CudaGpu(Gpus):
    def __init__(self, count=1, **settings):
        super().__init__(count, **settings)
        for gpu in range(count):
            self.set(gpu, uuid_digits=uuid(gpu).removeprefix("GPU-").replace("-", ""), tensor_work="0 0")
        self.cuda = Path(".cuda").absolute()
        self.cuda.mkdir()
        driver, module = _built()
        for name, target in {"libcuda.so.1": driver, "libcupti.so.13": driver, "module.cubin": module}.items():
            (self.cuda / name).symlink_to(target)
        self.env["LD_LIBRARY_PATH"] += f":{self.cuda}"
        self.env |= {"XDG_CACHE_HOME": str(CACHE), "CUDA_VISIBLE_DEVICES": "0", "OPENBLAS_NUM_THREADS": "1"}

    def replay(self, *arguments, check=True, **env):
        return run("replay", "--cupti", self.cuda, *arguments, env=self.env | env, check=check)

    def repeated(self):
        """The names of the kernels that replay has launched since this was last asked."""
        log = self.folder / "0/repeated"
        names = {line.split()[0] for line in log.read_text().splitlines()} if log.exists() else set()
        log.unlink(missing_ok=True)
        return names

    def plain_output(self, output, *words):
        """What the program prints without replay, after as many steps as `output` shows. Its kernels take no time."""
        instant = [re.sub(r":[\d.]+:[\d.]+:", f":{self.watts}:0:", word) for word in words]
        return subprocess.check_output(program(output.split()[0], *instant), env=environment(**self.env), text=True)


def program(steps, *words):
    return [sys.executable, "-S", str(Path(__file__).with_name("cuda_program.py")), str(steps), *words]


def table(path="replay.parquet"):
    """What `inspect` says of a replay, with its kernels by name."""
    found = json.loads(printed("inspect", "--json", path))["replay"]
    return found | {"kernels": {row["name"]: row for row in found["kernels"]}}


def trials(path="replay.parquet"):
    return sum(row["trials"] for row in table(path)["kernels"].values())
