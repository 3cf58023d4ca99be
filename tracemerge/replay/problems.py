"""Word the reasons for which a replay stops early or measures nothing, each with its remedy."""

from enum import IntEnum

from tracemerge import text
from tracemerge.model.errors import TracemergeError

_NO_RESTORE = "--no-restore does without, but that run's outputs are then not to be used."
_UNABLE = {
    "driver": "Replay needs NVIDIA's driver 550 or later ({}). Run it on a host with a newer one.",
    "cupti": "CUPTI did not load ({}). Name a copy for CUDA 12.4 or later with --cupti.",
    "surface": "The program writes to CUDA arrays through surfaces, which replay cannot restore. " + _NO_RESTORE,
    "subscribe": "CUPTI refused to trace the program ({}). It serves one tool at a time, and must be no newer than the "
    "driver: switch the program's own profiler off, or name another copy with --cupti.",
    "thread": "The replay library could not start its thread. Raise the limit on processes.",
    "host memory": "The replay library ran out of the host's memory. Give the job more.",
    "save": "The GPU's memory could not be saved ({}). Leave more of it free. " + _NO_RESTORE,
    "memory": "There is too little memory free on the GPU to put back what a repeat changes. Leave 1 GB or more free, "
    "as with vLLM's --gpu-memory-utilization or SGLang's --mem-fraction-static. " + _NO_RESTORE,
    "shared": "The program shares its GPU's memory with {}, whose writes a restore would undo. Replay one rank by "
    "itself on one GPU, and merge that with the whole job. " + _NO_RESTORE,
    "crowded": "Several of the program's processes use the same GPU at once, so the others' power would be taken for "
    "the repeated kernel's. Run one process on each GPU.",
    "undrained": "The program's work does not end while it is held, so it has a kernel that waits for the host or "
    "for a peer. Replay a version without that kernel.",
}


class Reached(IntEnum):
    """How far a run of the program got towards being measured."""

    NOTHING = 0
    CUDA = 1  # it loaded the library
    WORK = 2  # it used the GPU
    START = 3  # it did so after --start-after
    STEADY_WORK = 4  # its warm-up ended


_STOPPED_AT = {
    Reached.NOTHING: "The program did not start CUDA, or it cleared its environment. In a container, run replay "
    "inside it.",
    Reached.CUDA: "CUPTI showed no work on the GPU. If the program starts a profiler of its own, switch that off.",
    Reached.WORK: "The program's work ended before replay was to start. Lower --start-after.",
    Reached.START: "The program ended before its work was steady for a second. Have it run more steps.",
    Reached.STEADY_WORK: "The program ended before a kernel could be repeated. Add --rerun, or have it run more steps.",
}


class RunSpoiled(TracemergeError):
    """A trial cost the program its state, so it must not go on."""


class KernelFailed(RunSpoiled):
    """One kernel is to blame, so another run can go on without it."""


def unable(cause: str, detail: str = "") -> TracemergeError:
    """Explain why replay cannot go on. The program is unharmed."""
    return TracemergeError(_UNABLE[cause].format(detail))


def restore_failed(error: str) -> RunSpoiled:
    return RunSpoiled(f"The GPU's memory could not be restored ({error}), so the program was ended. {_NO_RESTORE}")


def kernel_failed(name: str, what: str) -> KernelFailed:
    return KernelFailed(f"The kernel '{text.printable(name)}' {what}, so the program was ended.")


def nothing_measured(status: int, reached: Reached, *, time_is_up: bool, complete: bool) -> str:
    """Explain a replay that met no problem, and yet made no trial. `status` is the program's."""
    if status:
        why = f"The program {text.ending(status)}."
    elif time_is_up:
        why = "The time was up before a kernel could be repeated. Raise --seconds."
    elif complete:
        why = (
            "None of the program's kernels can be repeated: they communicate, use the host's memory, or are no longer "
            "launched. Loop the kernel that you want for a few seconds under `tracemerge record --profile nsys`."
        )
    else:
        why = _STOPPED_AT[reached]
    return f"Nothing was measured. {why}"
