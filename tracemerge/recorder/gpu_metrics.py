"""Have Nsight Systems sample GPU metrics: of which GPUs, with which options, and why it cannot."""

import os
import re
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tracemerge import text
from tracemerge.model.hardware import canonical_bus
from tracemerge.recorder.profilers import ask_nsys

FREQUENCY_HZ = 20_000
_REMEDIES = {  # by nsys's words
    "Insufficient privilege|ERR_NVGPUCTRPERM": "The driver lets only root read its counters (ERR_NVGPUCTRPERM). An "
    "administrator can load it with NVreg_RestrictProfilingToAdminUsers=0, and a container needs --cap-add SYS_ADMIN.",
    "Already under profiling": "Another tool holds its counters. Pause DCGM with `dcgmi profile --pause`, and "
    "leave out --activity.",
}


class Sampling(NamedTuple):
    options: Sequence[str] = ()  # for `nsys profile`
    problem: str | None = None  # why some GPUs, or all, go without


@contextmanager
def sampling(buses: Sequence[str]) -> Iterator[Sampling]:
    """Give the options that sample the GPUs at these PCI addresses, but for those that another rank has taken.

    A GPU's counters serve one profiler at a time, so each is held until the block ends.
    """
    with ExitStack() as held:
        ours = [bus for bus in buses if _take(bus, held)]
        yield Sampling() if buses and not ours else _try_sampling(ours)


def _take(bus: str, held: ExitStack) -> bool:
    """Take a GPU unless another process has it. The name of an abstract socket is a lock that leaves no file."""
    try:
        held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0tracemerge {os.getuid()} metrics of {bus}")
    except OSError:
        return False
    return True


def _try_sampling(buses: Sequence[str]) -> Sampling:
    """Choose the options and try them, since an nsys that cannot sample does not start the program at all."""
    # Older versions spell it without the last s.
    flag = "--gpu-metrics-devices" if "--gpu-metrics-devices" in ask_nsys("--help").stdout else "--gpu-metrics-device"
    listing = ask_nsys(f"{flag}=help").stdout
    supported = re.split("Some GPUs are not supported|None of the installed GPUs", listing)[0]
    numbers = {canonical_bus(bus): number for number, bus in re.findall(r"(?m)^\s*(\d+): .*PCI\[(.+?)\]", supported)}
    devices, lacking = [numbers[bus] for bus in buses if bus in numbers], [bus for bus in buses if bus not in numbers]
    if not devices:
        return Sampling(problem=_explain(buses, listing))
    options = [flag, ",".join(devices), "--gpu-metrics-frequency", str(FREQUENCY_HZ)]
    with tempfile.TemporaryDirectory(prefix="tracemerge-") as folder:
        trial = ask_nsys(*options, "-t", "none", "-s", "none", "--cpuctxsw", "none", "-o", f"{folder}/trial", "true")
    if trial.returncode:
        return Sampling(problem=_explain(buses, trial.stdout))
    return Sampling(options, _explain(lacking, listing.removeprefix(supported)) if lacking else None)


def _explain(buses: Sequence[str], said: str) -> str:
    quoted = " ".join(said.partition("usage: nsys")[0].split())[:400]
    why = next((remedy for words, remedy in _REMEDIES.items() if re.search(words, said)), f'It said: "{quoted}"')
    gpus = f"the GPU at {text.listed(buses)}" if buses else "any GPU that the program sees"
    return f"nsys cannot sample the metrics of {gpus}, so the program is traced without them. {why}"
