"""What a job launcher tells a process through its environment."""

from collections.abc import Callable

Variables = Callable[[str], str | None]  # looks one up by name, as `os.environ.get` does

# The innermost launcher first: torchrun or mpirun may run inside srun.
RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "SLURM_PROCID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")
_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")


def _first_number(variable: Variables, names: tuple[str, ...]) -> int | None:
    return next((int(value) for name in names if (value := variable(name)) and value.isdecimal()), None)


def rank(variable: Variables) -> int | None:
    return _first_number(variable, RANK)


def job(variable: Variables) -> str | None:
    """Return the scheduler's id of the job."""
    return next(filter(None, map(variable, _JOB)), None)


def ranks_are_slurm_tasks(variable: Variables) -> bool:
    """Say whether srun started this rank itself, and not through another launcher."""
    return (
        bool(variable("SLURM_STEP_TASKS_PER_NODE")) and _first_number(variable, (*_LOCAL_SIZE, "FLUX_JOB_SIZE")) is None
    )


def ranks_here(variable: Variables) -> int:
    """Return how many ranks the launcher starts on this host; 1 if it does not say."""
    if (size := _first_number(variable, _LOCAL_SIZE)) is not None:
        return size
    if (tasks := _first_number(variable, ("FLUX_JOB_SIZE",))) and (
        nodes_in_job := _first_number(variable, ("FLUX_JOB_NNODES",))
    ):
        return max(tasks // nodes_in_job, 1)  # it states no count for one host
    try:  # Slurm writes 4(x2),3 for two nodes of four tasks and one of three
        groups = [part.rstrip(")").partition("(x") for part in (variable("SLURM_STEP_TASKS_PER_NODE") or "").split(",")]
        sizes = [int(size) for size, _, nodes in groups for _ in range(int(nodes or 1))]
        return sizes[int(variable("SLURM_NODEID") or 0)]
    except (LookupError, ValueError):
        return 1
