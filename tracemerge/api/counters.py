"""Read a program's hardware counters with Nsight Compute. That takes a run of its own, since it distorts power."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tracemerge.export.folder import cleanup_on_signal, writing_to
from tracemerge.formats.atomic import scratch_folder
from tracemerge.model.capture import Capture
from tracemerge.model.counter_metrics import DURATION, FLOPS, PAIRED_FLOPS
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file

GROUPS = {  # patterns, since chips differ in their metrics, and ncu refuses a name that this one lacks
    "instructions": [re.escape("sm__inst_executed.sum")],
    "bytes": [re.escape("dram__bytes.sum")],
    "flops": [re.escape(metric) for weights in (*FLOPS.values(), PAIRED_FLOPS) for metric in weights],
    "tensor": [r"sm__ops_path_tensor_src(_(fp|bf|tf|int)[0-9]+)+(_dst_fp[0-9]+)?\.sum"],
}
DEFAULT_GROUPS = ("instructions", "bytes", "flops")
_PASSES = "profiler__replayer_passes"
_ONE_KERNEL = "from tracemerge.recorder.pulses import one_pulse; one_pulse()"
_REMEDIES = {  # by a word of Nsight Compute's error
    "ERR_NVGPUCTRPERM": "Counters are closed to your account: ask an administrator to open them.",
    "Failed to find metric": "`tracemerge counters --list` shows this GPU's metrics.",
    "driver": "Run this on a machine with an NVIDIA GPU, and with DCGM's profiling paused.",
}


def collect(
    command: Sequence[str],
    output: Path,
    *,
    metrics: Sequence[str] = (),
    launches: int | None = None,
    regions: Sequence[str] = (),
    force: bool = False,
) -> tuple[Capture, int]:
    """Run a program under Nsight Compute, and keep the CSV as `output`. Return its counters and the exit status."""
    if os.path.lexists(output) and not force:
        raise TracemergeError(f"{output} exists. Name another file with -o, or replace it with --force.")
    if output.exists() and not output.is_file():
        raise TracemergeError(f"{output} is not a file. Name one with -o, such as counters.csv.")
    ncu = _ncu_command(metrics or DEFAULT_GROUPS, launches, regions)
    if not shutil.which(command[0]):
        raise TracemergeError(f"Cannot run {command[0]}: there is no such program. Check its path and permissions.")
    with (
        cleanup_on_signal(),
        writing_to(output.parent, "name another file with -o"),
        scratch_folder(output.parent) as stage,
    ):
        log = Path(stage, "counters.csv").resolve()
        with subprocess.Popen([*ncu, "--log-file", str(log).replace("%", "%%"), *command]) as process:
            try:
                status = process.wait()
            finally:
                process.terminate()
                process.wait()
        logged = log.read_text("utf-8", "replace") if log.exists() else ""
        if '"Kernel Name"' not in logged:
            hint = " --region takes the exact name of an NVTX range." if regions else ""
            raise TracemergeError(f"Nsight Compute read no counters. {_explain_errors(logged)}{hint}")
        log.replace(output)
    return read_file(output, ReadOptions())[0], status


def _ncu_command(metrics: Sequence[str], launches: int | None, regions: Sequence[str]) -> list[str]:
    words = [_find_ncu(), "--csv", "--nvtx", "--print-units", "base", "--target-processes", "all"]
    # By default it would lock the clocks and empty the caches, which the energy run does not.
    words += ["--clock-control", "none", "--cache-control", "none"]
    words += ["--metrics", ",".join(_expand_groups(metrics))]
    if launches:
        words += ["--filter-mode", "per-launch-config", "--launch-count", str(launches)]
    for region in regions:
        name = re.sub(r"[@,\[\]/*+\\]", r"\\\g<0>", region)
        words += ["--nvtx-include", f"{name}/", "--nvtx-include", name]  # a pushed range, and a started one
    return words


def _expand_groups(metrics: Sequence[str]) -> list[str]:
    """Write the metrics as ncu takes them. The groups share one pattern with the duration, which always matches."""
    patterns = [re.escape(DURATION), *(pattern for name in metrics for pattern in GROUPS.get(name, ()))]
    others = [name for name in metrics if name not in GROUPS and name != DURATION]
    return [f"regex:^({'|'.join(patterns)})$", *dict.fromkeys(others)]


def shared_passes(metrics: Sequence[str]) -> list[tuple[list[str], int]]:
    """Group the metrics that cost no more passes together than the dearest of them alone. Give each group's passes."""
    alone = {name: _count_passes([name]) for name in metrics}
    groups: list[tuple[list[str], int]] = []
    for name in sorted(alone, key=lambda name: -alone[name]):
        if shared := next((names for names, passes in groups if _count_passes([*names, name]) <= passes), None):
            shared.append(name)
        else:
            groups.append(([name], alone[name]))
    return groups


def _count_passes(metrics: Sequence[str]) -> int:
    """Count how often Nsight Compute must run a kernel to read these, by having it profile one of ours."""
    names = ",".join([*_expand_groups(metrics), _PASSES])
    command = [_find_ncu(), "--csv", "--clock-control", "none", "--metrics", names, sys.executable, "-c", _ONE_KERNEL]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not (found := re.search(rf'"{_PASSES}","\w*","(\d+)', done.stdout)):
        raise TracemergeError(_explain_errors(done.stdout + done.stderr))
    return int(found[1])


def available_metrics() -> str:
    done = subprocess.run([_find_ncu(), "--query-metrics"], capture_output=True, text=True, errors="replace")
    if done.returncode or "==ERROR==" in done.stdout:
        raise TracemergeError(f"Nsight Compute cannot list the metrics. {_explain_errors(done.stdout + done.stderr)}")
    return done.stdout


def _explain_errors(output: str) -> str:
    """Summarise Nsight Compute's own errors, and add what to do about them."""
    lines = re.findall(r"(?m)^==ERROR== (.*)", output) or re.findall(r"(?m)^==WARNING== (?!Note:)(.*)", output)
    said = " ".join(f"{line.strip().rstrip('.')}." for line in list(dict.fromkeys(lines))[:4])
    remedies = (remedy for word, remedy in _REMEDIES.items() if word.lower() in said.lower())
    remedy = next(remedies, "Check that the program runs, and launches CUDA kernels.")
    return f"It says: {said} {remedy}" if said else remedy


def _find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return found
    raise TracemergeError(
        "Nsight Compute's `ncu` is not on the PATH. It comes with the CUDA toolkit: load or add that."
    )
