"""Who a process is in its job. Only these few variables are ever read from an environment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The innermost launcher first: torchrun or mpirun may run inside srun.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "SLURM_PROCID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")
VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _number(environment: Mapping[str, str], names: tuple[str, ...]) -> int | None:
    return next((int(environment[name]) for name in names if environment.get(name, "").isdecimal()), None)


def rank(environment: Mapping[str, str]) -> int | None:
    return _number(environment, _RANK)


def ranks_here(environment: Mapping[str, str]) -> int:
    """How many ranks the launcher starts on this host; 1 if it does not say."""
    if (size := _number(environment, _LOCAL_SIZE)) is not None:
        return size
    try:  # Slurm writes 4(x2),3 for two nodes of four tasks and one of three
        groups = [part.rstrip(")").partition("(x") for part in environment["SLURM_STEP_TASKS_PER_NODE"].split(",")]
        sizes = [int(size) for size, _, nodes in groups for _ in range(int(nodes or 1))]
        return sizes[int(environment.get("SLURM_NODEID", 0))]
    except (LookupError, ValueError):
        return 1


def describe(name: str, environment: Mapping[str, str]) -> dict[str, Any]:
    visible = next((environment[name] for name in VISIBLE if name in environment), None)
    return {"name": name, "rank": rank(environment), "visible_devices": visible}


def look_up(pid: int) -> dict[str, Any] | None:
    """None for another user's process, or one that has gone."""
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        variables = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    except OSError:
        return None
    return describe(name, dict(variable.split("=", 1) for variable in variables if "=" in variable))
