"""Describe a process by its name, rank and visible GPUs. No other variable is ever read from an environment."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracemerge.formats import launcher

VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def describe(name: str, environment: Mapping[str, str]) -> dict[str, Any]:
    visible = next((environment[variable] for variable in VISIBLE if variable in environment), None)
    if (outer := environment.get("ROCR_VISIBLE_DEVICES")) and (inner := environment.get("HIP_VISIBLE_DEVICES")):
        left = {str(place): entry for place, entry in enumerate(outer.split(","))}  # HIP chooses among these
        visible = ",".join(left.get(entry.strip(), entry) for entry in inner.split(","))
    return {"name": name, "rank": launcher.rank(environment.get), "visible_devices": visible}


def look_up(pid: int) -> dict[str, Any] | None:
    """Describe a running process from /proc. Another user's stays nameless, and one that is not there is None."""
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        variables = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    except PermissionError:
        return {"name": None, "rank": None, "visible_devices": None}
    except OSError:
        return None
    return describe(name, dict(variable.split("=", 1) for variable in variables if "=" in variable))


def is_last_slurm_task() -> bool:
    """Whether every other task of this Slurm step has ended on this host. False where that cannot be seen."""
    with suppress(OSError):
        task = os.getpid()
        while (parent := status_of(task).parent) > 1 and not status_of(parent).name.startswith("slurmstepd"):
            task = parent
        if parent > 1:
            pids = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal()]
            return not any(pid != task and _lives_under(pid, parent) for pid in pids)
    return False


def _lives_under(pid: int, parent: int) -> bool:
    with suppress(OSError):
        status = status_of(pid)
        return status.parent == parent and status.state != "Z"  # a zombie has ended
    return False


class Status(NamedTuple):
    name: str
    state: str
    parent: int


def status_of(pid: int) -> Status:
    before, _, after = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    state, parent, *_ = after.split()
    return Status(before.partition("(")[2], state, int(parent))
