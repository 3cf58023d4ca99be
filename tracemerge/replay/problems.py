"""Word the reasons for which a replay stops early, each with its remedy."""

from tracemerge.model.errors import TracemergeError

_NO_RESTORE = "--no-restore does without, but that run's outputs are then not to be used."
_UNABLE = {
    "driver": "Replay needs NVIDIA's driver 550 or later ({}). Run it on a host with a newer one.",
    "cupti": "CUPTI did not load ({}). Name a copy for CUDA 12.4 or later with --cupti.",
    "surface": "The program writes to CUDA arrays through surfaces, which replay cannot restore. " + _NO_RESTORE,
    "subscribe": "CUPTI refused to trace the program ({}). It serves one tool at a time, and must be no newer than the "
    "driver: switch the program's own profiler off, or name another copy with --cupti.",
    "thread": "The replay library could not start its thread. Raise the limit on processes.",
    "save": "The GPU's memory could not be saved ({}). Leave more of it free. " + _NO_RESTORE,
    "memory": "There is too little memory for a copy of the GPU's: {}. Have the program reserve under half of it, as "
    "with vLLM's --gpu-memory-utilization 0.45. " + _NO_RESTORE,
    "shared": "The program shares its GPU's memory with {}, whose writes a restore would undo. Run it on one GPU. "
    + _NO_RESTORE,
    "crowded": "Several of the program's processes use the same GPU at once, so the others' power would be taken for "
    "the repeated kernel's. Run one process on each GPU.",
    "undrained": "The program's work does not end while it is held, so it has a kernel that waits for the host or "
    "for a peer. Replay a version without that kernel.",
}


class RunSpoiled(TracemergeError):
    """A trial cost the program its state, so it must not go on."""


class KernelFailed(RunSpoiled):
    """A repeated kernel hung or faulted. Another run can go on without it."""


def unable(cause: str, detail: str = "") -> TracemergeError:
    """Explain why replay cannot go on. The program is unharmed."""
    if cause == "memory":
        detail = "{:.1f} GiB are in use and {:.1f} free".format(*(int(size) / 2**30 for size in detail.split()))
    return TracemergeError(_UNABLE[cause].format(detail))


def unrestored(error: str) -> RunSpoiled:
    return RunSpoiled(f"The GPU's memory could not be restored ({error}), so the program was ended. {_NO_RESTORE}")
