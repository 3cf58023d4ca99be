"""Describe a process by its name, rank and visible GPUs. No other variable of an environment is ever kept."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracemerge.formats import launcher, marks

VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def describe(name: str, environment: Mapping[str, str]) -> dict[str, Any]:
    visible = next((environment[variable] for variable in VISIBLE if variable in environment), None)
    if (outer := environment.get("ROCR_VISIBLE_DEVICES")) and (inner := environment.get("HIP_VISIBLE_DEVICES")):
        left = {str(place): entry for place, entry in enumerate(outer.split(","))}  # HIP chooses among these
        visible = ",".join(left.get(entry.strip(), entry) for entry in inner.split(","))
    return {"name": name, "rank": launcher.rank(environment.get), "visible_devices": visible}


def look_up(pid: int, recorder: int, marks_folder: Path) -> dict[str, Any] | None:
    """Describe a running process from /proc. Another user's stays nameless, and one that is not there is None.

    It is the program's `own` if it descends from the `recorder`, has inherited its folder of markers, as through srun,
    or is another rank of the same launcher.
    """
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        variables = _environment(pid)
    except PermissionError:
        return {"name": None, "rank": None, "visible_devices": None}
    except OSError:
        return None
    has_marks = variables.get(marks.ENV) == str(marks_folder)
    is_own = has_marks or recorder in lineage(pid) or _is_fellow_rank(pid, recorder)
    return describe(name, variables) | ({"own": True} if is_own else {})


def _environment(pid: int) -> dict[str, str]:
    variables = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    return dict(variable.split("=", 1) for variable in variables if "=" in variable)


def lineage(pid: int) -> Iterator[int]:
    """Yield a process and its ancestors, as far as they can be seen."""
    with suppress(OSError):
        while pid > 0:
            yield pid
            pid = status_of(pid).parent


def _rank(pid: int) -> int | None:
    with suppress(OSError):
        return launcher.rank(_environment(pid).get)
    return None


def _is_fellow_rank(pid: int, other: int) -> bool:
    """Say whether two processes have different ranks from one launcher: their nearest ancestor that has none."""
    launchers = {next((above for above in lineage(one) if _rank(above) is None), None) for one in (pid, other)}
    return len({_rank(pid), _rank(other)} - {None}) == 2 and len(launchers) == 1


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
